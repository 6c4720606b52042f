//! Grammars of JSON Schemas, held against a plain validator.

use std::sync::LazyLock;

use llguidance::Matcher;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Map, Value, json};

use super::fixtures::*;
use super::parsing::{Case, WHOLE};
use crate::constraint::Demand;
use crate::definitions::{Arguments, Function, Syntax};
use crate::{Cancellation, Conversation, OutputFormat, TextModel, ToolChoice};

static MODEL: LazyLock<TextModel> = LazyLock::new(model);

pub struct Checker<'a> {
    model: &'a TextModel,
    pub matcher: Matcher,
}

impl<'a> Checker<'a> {
    fn new(model: &'a TextModel, chat: Option<&Conversation>, content: Option<&OutputFormat>) -> Result<Self, String> {
        Checker::of_demand(model, &Demand::of(&model.format, chat, content).unwrap())
    }

    pub fn of_demand(model: &'a TextModel, demand: &Demand) -> Result<Self, String> {
        Ok(Checker { model, matcher: model.compiler()?.compile(demand, &model.tokenizer, &Cancellation::default())? })
    }

    pub fn of_calls(model: &'a TextModel, chat: &Conversation) -> Result<Self, String> {
        Checker::new(model, Some(chat), None)
    }

    fn of(schema: &Value) -> Result<Self, String> {
        Checker::of_content(OutputFormat::Json(schema.clone()))
    }

    pub fn of_content(content: OutputFormat) -> Result<Self, String> {
        Checker::new(&MODEL, None, Some(&content))
    }

    pub fn accepts(&self, text: &str) -> bool {
        let (mut matcher, tokens) = (self.matcher.clone(), self.model.tokenizer.encode(text, false).unwrap());
        matcher.consume_tokens(&tokens).is_ok() && matcher.is_accepting().unwrap()
    }

    /// Follows the masks at random, with a liking for tokens that close something. `None` if that does not end.
    pub fn wander(&self, mut seed: u64) -> Option<String> {
        let (mut matcher, mut bytes, tokenizer) = (self.matcher.clone(), Vec::new(), &self.model.tokenizer);
        let closing = match &self.model.format.calls.syntax {
            Syntax::Named(Function { arguments: Arguments::Elements(elements), .. }) => {
                [elements.margin(), &elements.close, &elements.padding].concat()
            }
            Syntax::Named(Function { arguments: Arguments::Quoted { quote, .. }, .. }) => quote.clone(),
            _ => "\"".into(),
        };
        let closing = tokenizer.encode(&closing, false).unwrap();
        for _ in 0..300 {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            let mut allowed = Vec::from_iter(matcher.compute_mask_or_eos().unwrap().iter());
            assert!(!allowed.is_empty(), "a dead end after {:?}", String::from_utf8_lossy(&bytes));
            if allowed.iter().any(|token| tokenizer.end_tokens.contains(token)) {
                return Some(String::from_utf8(bytes).unwrap());
            }
            let closes =
                |token: &u32| matches!(tokenizer.bytes(*token), b"\"" | b"]" | b"}" | b")" | b"=" | b">" | b"," | b":");
            if seed >> 62 > 1 && allowed.iter().any(closes) {
                allowed.retain(closes);
            }
            let can_close = seed >> 63 == 1 && matcher.validate_tokens(&closing).unwrap() == closing.len();
            for &token in if can_close { &closing[..] } else { &allowed[(seed >> 20) as usize % allowed.len()..][..1] }
            {
                matcher.consume_token(token).unwrap();
                bytes.extend(tokenizer.bytes(token));
            }
        }
        None
    }
}

/// A request for one call of a tool `f`.
pub fn forced(parameters: &Value, strict: bool) -> Conversation {
    Conversation {
        tools: vec![json!({"function": {"name": "f", "parameters": parameters}})],
        strict_tools: strict.then(|| "f".into()).into_iter().collect(),
        tool_choice: ToolChoice::Named("f".into()),
        ..Conversation::default()
    }
}

/// JSON Schema's own rules, for the keywords that `schemas` writes.
pub fn is_valid(schema: &Value, value: &Value) -> bool {
    let Value::Object(keywords) = schema else { return schema == true };
    let members = |given: &Value| list(given).iter().filter(|member| is_valid(member, value)).count();
    let (items, map) = (value.as_array(), value.as_object());
    let length = value.as_str().map(|text| text.chars().count());
    keywords.iter().all(|(keyword, given)| {
        let (bound, count) = (given.as_f64().unwrap_or(0.0), given.as_u64().unwrap_or(0) as usize);
        let mut entries = map.into_iter().flatten();
        match keyword.as_str() {
            "type" => list(given).iter().any(|name| match value {
                Value::Null => name == "null",
                Value::Bool(_) => name == "boolean",
                Value::Number(number) => {
                    name == "number" || name == "integer" && number.as_f64().unwrap().fract() == 0.0
                }
                Value::String(_) => name == "string",
                Value::Array(_) => name == "array",
                Value::Object(_) => name == "object",
            }),
            "enum" => list(given).contains(value),
            "minimum" => value.as_f64().is_none_or(|number| number >= bound),
            "exclusiveMaximum" => value.as_f64().is_none_or(|number| number < bound),
            "minLength" => length.is_none_or(|length| length >= count),
            "maxLength" => length.is_none_or(|length| length <= count),
            "pattern" => value.as_str().is_none_or(|text| text.starts_with('a')),
            "minItems" => items.is_none_or(|items| items.len() >= count),
            "maxItems" => items.is_none_or(|items| items.len() <= count),
            "prefixItems" => list(given).iter().zip(list(value)).all(|(schema, item)| is_valid(schema, item)),
            "items" => list(value).iter().skip(list(&schema["prefixItems"]).len()).all(|item| is_valid(given, item)),
            "maxProperties" => map.is_none_or(|map| map.len() <= count),
            "required" => map.is_none_or(|map| list(given).iter().all(|key| map.contains_key(key.as_str().unwrap()))),
            "properties" => entries.all(|(key, item)| given.get(key).is_none_or(|schema| is_valid(schema, item))),
            "additionalProperties" => {
                entries.all(|(key, item)| schema["properties"].get(key).is_some() || is_valid(given, item))
            }
            "anyOf" => members(given) > 0,
            "oneOf" => members(given) == 1,
            "allOf" => members(given) == list(given).len(),
            other => panic!("{other}"),
        }
    })
}

/// No object has two keys, so that the order of properties does not matter.
fn values() -> Vec<Value> {
    let values = json!([null, true, -3, 0, 2, 2.5, 17, "", "a", "ab\"", "é\n", "2", "null", [], [2], ["a", 0], [[], null, 2],
        {}, {"a": 2}, {"a": "a"}, {"b": []}, {"c": {"a": null}}]);
    list(&values).to_vec()
}

pub fn schemas() -> impl Strategy<Value = Value> {
    let entry = |keywords: &[&'static str], given: BoxedStrategy<Value>| (select(keywords.to_vec()), given);
    let names = vec!["null", "boolean", "integer", "number", "string", "array", "object"];
    let plain = prop_oneof![
        3 => entry(&["type"], prop::collection::vec(select(names), 1..3).prop_map(Value::from).boxed()),
        1 => entry(&["enum"], prop::collection::vec(select(values()), 1..5).prop_map(Value::from).boxed()),
        1 => entry(&["minimum", "exclusiveMaximum"], select(vec![-3.0, 0.0, 2.0, 2.25]).prop_map(Value::from).boxed()),
        2 => entry(&["minLength", "maxLength", "minItems", "maxItems", "maxProperties"], (0..3).prop_map(Value::from).boxed()),
        1 => select(vec![("pattern", json!("^a")), ("required", json!(["a"])), ("additionalProperties", json!(false))]),
    ];
    let leaf = prop::collection::vec(plain.clone(), 0..3).prop_map(Value::from_iter);
    leaf.prop_recursive(2, 8, 2, move |inner| {
        let nested = prop_oneof![
            entry(&["items", "additionalProperties"], inner.clone()),
            entry(
                &["prefixItems", "anyOf", "oneOf", "allOf"],
                prop::collection::vec(inner.clone(), 1..3).prop_map(Value::from).boxed()
            ),
            entry(&["properties"], (inner.clone(), inner).prop_map(|(a, b)| json!({"a": a, "b": b})).boxed()),
        ];
        prop::collection::vec(prop_oneof![plain.clone(), nested], 1..4).prop_map(Value::from_iter)
    })
}

#[test]
fn a_grammar_takes_exactly_the_valid_values_and_has_no_dead_end() {
    proptest!(seeded(250), |(schema in schemas(), seed: u64)| match Checker::of(&schema) {
        Err(cause) if cause.contains("oneOf") => {}
        Err(cause) => {
            prop_assert!(cause.contains("no value") && !values().iter().any(|value| is_valid(&schema, value)), "{cause}");
        }
        Ok(checker) => {
            for value in values() {
                prop_assert_eq!(checker.accepts(&value.to_string()), is_valid(&schema, &value), "{}", value);
            }
            if let Some(text) = checker.wander(seed) {
                prop_assert!(is_valid(&schema, &serde_json::from_str(&text).unwrap()), "{text}");
            }
        }
    });
}

#[test]
fn the_parser_reads_valid_arguments_from_whatever_a_strict_grammar_writes() {
    let finished = std::cell::Cell::new(0);
    proptest!(seeded(100), |(first in schemas(), second in schemas(), seed: u64)| {
        let schema = json!({"properties": {"a": first, "b": second}, "required": ["a"]});
        let chat = forced(&schema, true);
        if let Some(output) = Checker::of_calls(&MODEL, &chat).ok().and_then(|checker| checker.wander(seed)) {
            let request = json!({"tools": chat.tools});
            let case = Case { format: MODEL.format.clone(), request: &request, thinking: false, by_end_token: true };
            let arguments = serde_json::from_str(&case.parse(&output, WHOLE).calls[0].1).unwrap();
            prop_assert!(is_valid(&schema, &arguments), "{output}");
            finished.set(finished.get() + 1);
        }
    });
    assert!(finished.get() > 40, "only {} calls were checked", finished.get());
}

#[test]
fn no_exponent_is_beyond_a_double() {
    let checker = Checker::of(&json!({"type": "number"})).unwrap();
    assert_eq!(
        ["9.9e307", "12E+05", "1e-999", "2e308", "88E45797"].map(|text| checker.accepts(text)),
        [true, true, true, false, false]
    );
}

#[test]
fn bounds_are_exact_at_any_size() {
    let wide = prop_oneof![any::<i64>(), -120..120_i64, select(vec![i64::MIN, i64::MAX, (1 << 53) + 1, 0, 1000])];
    let keyword = select(vec!["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]);
    proptest!(seeded(150), |(bound in wide, keyword in keyword, in_hundredths: bool)| {
        let (bound, scale) = if in_hundredths { (i128::from(bound % 1000) * 10, 1000) } else { (i128::from(bound) * 1000, 1) };
        let given = if scale == 1 { json!((bound / 1000) as i64) } else { json!(bound as f64 / 1000.0) };
        let checker = Checker::of(&json!({"type": "number", keyword: given})).unwrap();
        for thousandths in [-1001, -1000, -10, -1, 0, 1, 10, 1000, 1001].map(|step| bound + step).into_iter().chain([0, -bound, bound * 10]) {
            let text = format!("{}{}.{:03}", if thousandths < 0 { "-" } else { "" }, thousandths.abs() / 1000, thousandths.abs() % 1000);
            let is_inside = if keyword.ends_with("inimum") { thousandths > bound } else { thousandths < bound };
            let expected = is_inside || thousandths == bound && keyword.starts_with('m');
            for text in [&text, text.trim_end_matches('0').trim_end_matches('.')] {
                prop_assert_eq!(checker.accepts(text), expected, "{}", text);
            }
        }
    });
}

#[test]
fn ordinary_schemas_are_enforced_as_content_and_as_arguments() {
    let pet = |kind| json!({"type": "object", "properties": {"kind": {"const": kind, "default": kind}}});
    let decimal = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$";
    let rows = json!([
        [{"const": i64::MIN}, i64::MIN, i64::MIN + 1],
        [{"const": (1_u64 << 53) + 1}, (1_u64 << 53) + 1, 1_u64 << 53],
        [{"enum": [u64::MAX, "x"]}, u64::MAX, u64::MAX - 1],
        [{"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}, i64::MAX, 1_u64 << 63],
        [{"type": "number", "exclusiveMinimum": 5e-324, "maximum": f64::MAX}, 0.25, 0],
        [{"type": "number", "multipleOf": 0.25}, -1.75, 1.7],
        [{"type": "string", "format": "date-time"}, "2024-02-29T12:00:00.5+01:00", "2023-02-29T12:00:00Z"],
        [{"type": "string", "format": "uuid4"}, "123e4567-e89b-42d3-a456-426614174000", "123e4567"],
        [{"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083}, "https://a.test/b%20c?d=1#e", "a b"],
        [{"type": "string", "format": "email"}, "a.b@c.test", "a.b"],
        [{"type": "string", "format": "ipv6"}, "fe80::1:2", "1::2::3"],
        [{"type": "string", "format": "duration"}, "P1DT2H", "P"],
        [{"type": "string", "format": "path"}, "a b", 1],
        [{"type": "string", "pattern": "^[a-z]+\"/\\d$"}, "ab\"/1", "ab"],
        [{"anyOf": [{"type": "number"}, {"type": "string", "pattern": decimal}]}, "+1.5", "+."],
        [{"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}, "3 pears", 3],
        [{"type": ["string", "array"], "items": {"type": "integer"}}, [1], [true]],
        [{"oneOf": [pet("cat"), pet("dog")], "discriminator": {"propertyName": "kind"}}, {"kind": "dog"}, {}],
        [{"type": "object", "propertyNames": {"enum": ["x", "y"]}, "minProperties": 1}, {"y": 1}, {"z": 1}],
        [{"type": "object", "patternProperties": {"^n": {"type": "integer"}}}, {"no": 1, "s": ""}, {"no": ""}],
        [{"type": "array", "minItems": 5, "maxItems": 9_007_199_254_740_991_u64}, [1, 2, 3, 4, 5, 6], [1, 2, 3, 4]],
        [{"type": "array", "items": {"$ref": "#"}}, [{"p": []}], [{}]],
    ]);
    for row in list(&rows) {
        let schema = json!({"type": "object", "properties": {"p": row[0]}, "required": ["p"]});
        let (content, call) =
            (Checker::of(&schema).unwrap(), Checker::of_calls(&MODEL, &forced(&schema, true)).unwrap());
        for (value, expected) in [(&row[1], true), (&row[2], false)] {
            assert_eq!(content.accepts(&json!({"p": value}).to_string()), expected, "{row}");
            let raw = value.as_str().map_or_else(|| crate::python::dumps(value), Into::into);
            let output =
                format!("<tool_call>\n<function=f>\n<parameter=p>\n{raw}\n</parameter>\n</function>\n</tool_call>");
            assert_eq!(call.accepts(&output), expected || row[0]["format"] == "path", "{row}");
        }
    }
}

#[test]
fn a_forced_call_has_its_required_arguments_even_if_the_rest_cannot_be_enforced() {
    let odd = json!({"type": "array", "uniqueItems": true, "items": {"$ref": "elsewhere.json"}, "required": true});
    let schema = json!({"properties": {"a": {"type": "string", "pattern": "(a)\\1"}, "b": odd}, "required": ["a"]});
    assert!(Checker::of_calls(&MODEL, &forced(&schema, true)).is_err());
    let checker = Checker::of_calls(&MODEL, &forced(&schema, false)).unwrap();
    let call =
        |key| format!("<tool_call>\n<function=f>\n<parameter={key}>\n[]\n</parameter>\n</function>\n</tool_call>");
    assert!(checker.accepts(&call("a")) && !checker.accepts(&call("b")));
}

#[test]
fn the_widest_object_compiles_and_can_be_written() {
    let wide = |count: usize| json!({"type": "object", "properties": Map::from_iter((0..count).map(|at| (format!("p{at}"), json!({"type": "integer"}))))});
    let mut checker = Checker::of(&wide(5000)).unwrap();
    for token in MODEL.compiler().unwrap().spell(r#"{"p1": 1, "p4999": 2, "x": 3}"#) {
        assert!(checker.matcher.compute_mask().unwrap().is_allowed(token));
        checker.matcher.consume_token(token).unwrap();
    }
    assert!(Checker::of(&wide(5001)).err().unwrap().contains("limit of 5000 properties"));
}

#[test]
fn compiling_ends_at_its_limit_or_when_the_client_leaves() {
    let either = json!({"anyOf": [{"minimum": 1}, {"maximum": 9}]});
    let schema = json!({"allOf": vec![either; 60]});
    assert!(Checker::of(&schema).err().unwrap().contains("steps to compile"));
    let schema = OutputFormat::Json(schema);
    let (demand, cancellation) = (Demand::of(&MODEL.format, None, Some(&schema)).unwrap(), Cancellation::default());
    cancellation.cancel();
    assert_eq!(
        MODEL.compiler().unwrap().compile(&demand, &MODEL.tokenizer, &cancellation).err().unwrap(),
        "the client has left"
    );
}
