//! Every built-in chat format, with its tags as ordinary text and as control tokens.

use std::cell::Cell;
use std::sync::LazyLock;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::fixtures::*;
use super::parsing::{Case, Parsed, WHOLE};
use super::schemas::{Checker, forced, is_valid, schemas};
use crate::constraint::Demand;
use crate::definitions::{Arguments, Syntax};
use crate::shield::Shield;
use crate::{Call, Conversation, TextModel, ToolChoice};

/// A text that only this format's templates have, its control tokens, and two calls as its models write them.
const FAMILIES: [[&str; 3]; 21] = [
    [
        XML,
        "<tool_call> </tool_call>",
        "<tool_call>\n<function=f>\n<parameter=n>\n7\n</parameter>\n<parameter=s>\na\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    ],
    [
        JSON,
        "<tool_call> </tool_call>",
        "<tool_call>\n{\"name\": \"f\", \"arguments\": OBJECT}\n</tool_call>\n<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>",
    ],
    [JSON_LIST, "<|tool_call|>", "<|tool_call|>LIST"],
    [BARE_JSON, "<|python_tag|>", r#"{"name": "f", "parameters": OBJECT}"#],
    ["<TOOLCALL>", "", "<TOOLCALL>LIST</TOOLCALL>"],
    ["[TOOL_CALLS]", "[TOOL_CALLS]", "[TOOL_CALLS]LIST"],
    ["[TOOL_CALLS] [", "[TOOL_CALLS]", "[TOOL_CALLS] LIST"],
    ["[TOOL_CALLS][ARGS]", "[TOOL_CALLS] [ARGS]", "[TOOL_CALLS]f[ARGS]OBJECT[TOOL_CALLS]g[ARGS]{}"],
    [
        "[TOOL_CALLS][CALL_ID][ARGS]",
        "[TOOL_CALLS] [CALL_ID] [ARGS]",
        "[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]OBJECT[TOOL_CALLS]g[CALL_ID]123456789[ARGS]{}",
    ],
    [
        "<arg_key></arg_key><arg_value>",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        "<tool_call>f<arg_key>n</arg_key><arg_value>7</arg_value><arg_key>s</arg_key><arg_value>a</arg_value></tool_call><tool_call>g</tool_call>",
    ],
    [
        "<arg_key></arg_key>\n<arg_value>",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>7</arg_value>\n<arg_key>s</arg_key>\n<arg_value>a</arg_value>\n</tool_call>\n<tool_call>g\n</tool_call>",
    ],
    [
        "<minimax:tool_call>",
        "<minimax:tool_call> </minimax:tool_call>",
        "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"n\">7</parameter>\n<parameter name=\"s\">a</parameter>\n</invoke>\n<invoke name=\"g\">\n</invoke>\n</minimax:tool_call>",
    ],
    [
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>OBJECT<｜tool▁call▁end｜><｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ],
    [
        "<｜tool▁calls▁begin｜>```json",
        "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\nOBJECT\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ],
    ["｜DSML｜", "｜DSML｜", DSML],
    [
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|> <|tool_calls_section_end|>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>OBJECT<|tool_call_end|><|tool_call_begin|>functions.g:11<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ],
    [
        GEMMA,
        "<|tool_call> <tool_call|> <|\"|>",
        "<|tool_call>call:f{n:7,s:<|\"|>a<|\"|>}<tool_call|><|tool_call>call:g{}<tool_call|>",
    ],
    [
        HARMONY,
        "<|channel|> <|constrain|> <|message|> <|start|> <|end|>",
        "<|channel|>commentary to=functions.f <|constrain|>json<|message|>OBJECT",
    ],
    [PYTHON, "", "[f(n=7, s=\"a\"), g()]"],
    [
        "<|im_start|>List of tools: ",
        "<|tool_call_start|> <|tool_call_end|>",
        "<|tool_call_start|>[f(n=7, s=\"a\"), g()]<|tool_call_end|>",
    ],
    ["<function_calls></function_calls>", "", "<function_calls>f(n=7, s=\"a\")\ng()</function_calls>"],
];
const DSML: &str = "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n\
    <｜DSML｜parameter name=\"n\" string=\"false\">7</｜DSML｜parameter>\n\
    <｜DSML｜parameter name=\"s\" string=\"true\">a</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
    <｜DSML｜invoke name=\"g\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>";
const GEMMA: &str = "<|tool_call><tool_call|>";
const HARMONY: &str = "<|channel|>analysis<|call|>";
const PYTHON: &str = "[func_name1(";
const ARGUMENTS: &str = r#"{"n": 7, "s": "a"}"#;

struct Family {
    model: TextModel,
    calls: String,
}

static ALL: LazyLock<Vec<Family>> = LazyLock::new(|| {
    let older = DSML.replace("tool_calls", "function_calls");
    let newer = DSML.replace("DSML｜", "DSML｜ ").replace("tool_calls", "calls");
    let relatives = [["｜DSML｜function_calls>", "｜DSML｜", &older], ["｜DSML｜ calls>", "｜DSML｜", &newer]];
    let list = r#"[{"name": "f", "arguments": OBJECT}, {"name": "g", "arguments": {}}]"#;
    let mut all = Vec::new();
    for [template, controls, calls] in FAMILIES.into_iter().chain(relatives) {
        let folder = Folder::new();
        folder.write("chat_template.jinja", template);
        let calls = calls.replace("LIST", list).replace("OBJECT", ARGUMENTS);
        all.push(Family { model: folder.open(), calls: calls.clone() });
        all.push(Family { model: folder.with_controls(controls).open(), calls });
    }
    all
});

fn offered() -> Conversation {
    let properties = json!({"n": {"type": "integer"}, "s": {"type": "string"}, "v w": {"type": ["array", "boolean"]}});
    let tools = [("f", json!({"properties": properties})), ("g", Value::Null)];
    Conversation {
        tools: tools.map(|(name, schema)| json!({"function": {"name": name, "parameters": schema}})).into(),
        strict_tools: ["f".into()].into(),
        tool_choice: ToolChoice::Required,
        ..Conversation::default()
    }
}

fn parse(model: &TextModel, output: &str, lengths: &[usize]) -> Parsed {
    let request = json!({"tools": offered().tools});
    Case { format: model.format.clone(), request: &request, thinking: false, by_end_token: true }.parse(output, lengths)
}

impl Family {
    /// The output that has this content, if the format has a place for it, and then the calls.
    fn after(&self, content: &str) -> String {
        match &self.model.format.content {
            _ if self.model.format.calls.is_bare() => self.calls.clone(),
            Some(tags) => [&tags.open[1].write("", ""), content, &tags.close, &self.calls].concat(),
            None => [content, &self.calls].concat(),
        }
    }

    /// Pieces of the format's markup, and other text that the parser looks at.
    fn fragments(&self) -> Vec<String> {
        let format = &self.model.format;
        let mut tags = format.calls.tags();
        tags.extend(format.reasoning.iter().flat_map(|tags| [tags.open.as_str(), &tags.close]));
        tags.extend(format.content.iter().flat_map(|tags| tags.tags()));
        let others = ["f", "s", "7", " ", "\n", "{", "}", "(", ")", "]", ",", "\"", "'", "\\", "`", "<", "字"];
        tags.into_iter().chain(others).map(String::from).collect()
    }
}

#[test]
fn every_built_in_format_is_chosen_by_some_template() {
    let files = sinter_models::FILES.iter().filter_map(|(path, _)| path.strip_prefix("chat/"));
    let chosen = std::collections::HashSet::<_>::from_iter(ALL.iter().map(|family| &family.model.format.template_has));
    assert_eq!(chosen.len(), files.filter(|name| !name.contains('/')).count());
}

#[test]
fn reasoning_content_and_calls_are_read_as_models_write_them() {
    for family in ALL.iter() {
        let (format, model) = (&family.model.format, &family.model);
        let mut expected = vec![("f".to_owned(), ARGUMENTS.to_owned()), ("g".into(), "{}".into())];
        expected.truncate(if format.calls.single { 1 } else { 2 });
        let tags = format.reasoning.as_ref().unwrap();
        for content in ["", "On it.", "I run `ls`", "See:\n```\nls\n```"] {
            let output = format!("{}Plan.{}{}", tags.open, tags.close, family.after(content));
            for lengths in [WHOLE, &[1]] {
                let parsed = parse(model, &output, lengths);
                let content = if format.calls.is_bare() { "" } else { content };
                assert_eq!((&*parsed.reasoning, &*parsed.content), ("Plan.", content), "{output}");
                assert_eq!(parsed.calls, expected, "{output}");
            }
        }
        // A call that is cut off in its arguments is never given out.
        let cut = &family.calls[..family.calls.find('7').unwrap()];
        assert!(parse(model, cut, WHOLE).calls.is_empty(), "{cut}");
    }
}

#[test]
fn grammars_take_calls_as_models_write_them_and_hold_their_arguments() {
    for family in ALL.iter() {
        let (model, calls) = (&family.model, &family.calls);
        let required = Checker::of_calls(model, &offered()).unwrap();
        assert!(required.accepts(calls), "{calls}");
        assert!(!required.accepts(&calls.replacen('7', "true", 1)) && !required.accepts("Hello"), "{calls}");

        let auto = Checker::of_calls(model, &Conversation { tool_choice: ToolChoice::Auto, ..offered() }).unwrap();
        let answer = model.format.content.as_ref().map(|tags| tags.answer()).unwrap_or_default() + "Go to=a <b>.";
        let output = family.after("On it.");
        assert!(auto.accepts(&answer) && auto.accepts(calls) && auto.accepts(&output), "{output}");
        assert!(!auto.accepts(&output.replacen('7', "true", 1)), "{output}");

        if !model.format.calls.is_bare() {
            let none = Checker::of_demand(model, &Demand::without_calls(&model.format)).unwrap();
            assert!(none.accepts(&answer) && !none.accepts(calls) && !none.accepts(&output), "{output}");
        }
    }
}

#[test]
fn any_mixture_of_a_formats_markup_parses_alike_for_any_split() {
    let choices = prop::collection::vec((any::<prop::sample::Index>(), any::<prop::sample::Index>()), 0..5);
    let lengths = prop::collection::vec(1..9_usize, 1..9);
    proptest!(seeded(4000), |(family in 0..ALL.len(), choices in choices, lengths in lengths, flags: [bool; 3])| {
        let (family, request) = (&ALL[family], json!({"tools": offered().tools}));
        let (mut output, fragments) = (family.after("a"), family.fragments());
        for (at, (place, fragment)) in choices.into_iter().enumerate() {
            let place = output.floor_char_boundary(place.index(output.len() + 1));
            output.insert_str(place, fragment.get::<String>(&fragments));
            if at == 0 && flags[2] {
                output.truncate(place);
            }
        }
        let case = Case { format: family.model.format.clone(), request: &request, thinking: flags[0], by_end_token: flags[1] };
        prop_assert_eq!(case.parse(&output, &lengths), case.parse(&output, WHOLE), "{}", output);
    });
}

/// Whether a raw string holds the markup that ends it, followed by what could come next.
fn is_ambiguous(syntax: &Syntax, text: &str) -> bool {
    let Syntax::Named(function) = syntax else { return false };
    let precedes = |close: &str, next: &[&str]| {
        text.split(close).skip(1).any(|rest| next.iter().any(|tag| rest.trim_start().starts_with(tag)))
    };
    match &function.arguments {
        Arguments::Quoted { quote, .. } => precedes(quote, &[",", ":", "]", "}"]),
        Arguments::Elements(elements) => {
            // Where a closing tag may be missing, the function's own ends a value too.
            precedes(&elements.close, &[elements.header[0].lead(), function.close.lead()])
                || elements.own_lines && text.contains(function.close.lead())
        }
        Arguments::Json | Arguments::Python => false,
    }
}

#[test]
fn arguments_that_hold_the_formats_own_tags_come_back_whole() {
    let checked = Cell::new(0);
    let choices = prop::collection::vec(any::<prop::sample::Index>(), 0..6);
    proptest!(seeded(2000), |(family in 0..ALL.len(), choices in choices, length in 1..40_usize)| {
        let (family, format) = (&ALL[family], &ALL[family].model.format.calls);
        let fragments = family.fragments();
        let text = String::from_iter(choices.iter().map(|choice| choice.get(&fragments).as_str()));
        if !is_ambiguous(&format.syntax, &text) {
            let arguments = json!({"n": -1, "s": text, "v w": [{"a b": null, "c": "é\n"}, true, 1e-7]});
            let output = crate::prompt::calls::write(format, &[Call::new(None, "f", Some(&arguments))], &Shield::new(vec![]));
            let parsed = parse(&family.model, &output, &[length]);
            prop_assert_eq!((parsed.calls.len(), &*parsed.content), (1, ""), "{}", output);
            prop_assert_eq!(serde_json::from_str::<Value>(&parsed.calls[0].1).unwrap(), arguments, "{}", output);
            checked.set(checked.get() + 1);
        }
    });
    assert!(checked.get() > 1900, "only {} calls were checked", checked.get());
}

#[test]
fn the_parser_reads_valid_arguments_from_whatever_a_grammar_forces() {
    for family in ALL.iter() {
        let (model, finished) = (&family.model, Cell::new(0));
        proptest!(seeded(14), |(first in schemas(), second in schemas(), seed: u64)| {
            // Without `strict` or a declared parameter, the arguments may be any.
            let is_strict = !seed.is_multiple_of(8);
            let schema = if is_strict { json!({"properties": {"a": first, "b c": second}, "required": ["a"]}) } else { json!({}) };
            let chat = forced(&schema, is_strict);
            if let Some(output) = Checker::of_calls(model, &chat).ok().and_then(|checker| checker.wander(seed)) {
                let parsed = super::parsing::parse_constrained(model, &chat, &output);
                prop_assert_eq!((parsed.calls.len(), &*parsed.content), (1, ""), "{}", output);
                prop_assert!(is_valid(&schema, &serde_json::from_str(&parsed.calls[0].1).unwrap()), "{output}");
                finished.set(finished.get() + 1);
            }
        });
        assert!(finished.get() >= 4, "only {} calls like {} were checked", finished.get(), family.calls);
    }
}

#[test]
fn the_variants_that_models_write_are_read_too() {
    let (thought, end) = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant");
    let one = r#"{"n": 1}"#;
    for (template, output, expected) in [
        (HARMONY, format!(" to=functions.f<|channel|>commentary json<|message|>{one}"), ["", "", one]),
        (HARMONY, format!("{thought}a{end}<|channel|>analysis to=functions.f code<|message|>{one}"), ["a", "", one]),
        (HARMONY, format!("{thought}a {end}{thought}b{end}<|channel|>final json<|message|>c<|end|>"), ["ab", "c", ""]),
        (
            HARMONY,
            format!("<|channel|>commentary<|message|>a{end}<|channel|>final<|message|>b <"),
            ["", "a\n\nb <", ""],
        ),
        (
            HARMONY,
            format!("{thought}to=functions.f<|message|>{{}}{end}<|channel|>"),
            ["to=functions.f<|message|>{}", "", ""],
        ),
        (GEMMA, "<|tool_call>call:f{ s: \"a\", n: None }<tool_call|>".into(), ["", "", r#"{"s": "a", "n": null}"#]),
        (
            GEMMA,
            "<|tool_call>call:f{o:{a:b:<|\"|>c:d<|\"|>,e:2}}<tool_call|>".into(),
            ["", "", r#"{"o": {"a:b": "c:d", "e": 2}}"#],
        ),
        (GEMMA, "<|tool_call>call:f{s:12:30}<tool_call|>".into(), ["", "<|tool_call>call:f{s:12:30}<tool_call|>", ""]),
        (GEMMA, "<|channel>thought\n<channel|>call:f{}".into(), ["", "call:f{}", ""]),
        (PYTHON, "[f(s='''a\"'b''', n = [True,],)]".into(), ["", "", r#"{"s": "a\"'b", "n": [true]}"#]),
        (PYTHON, "[h(n=1)]".into(), ["", "[h(n=1)]", ""]),
        (PYTHON, "[f(1)] [f()]".into(), ["", "[f(1)] [f()]", ""]),
        ("[TOOL_CALLS][ARGS]", format!("[TOOL_CALLS]f[CALL_ID]abc[ARGS]{one}"), ["", "", one]),
        ("<arg_key><arg_value>", "The <tool_call> tag".into(), ["", "The <tool_call> tag", ""]),
        ("｜DSML｜", DSML.replace("false", "true"), ["", "", r#"{"n": "7", "s": "a"}"#]),
    ] {
        let request = json!({"tools": offered().tools});
        let case = Case { format: format_of(template), request: &request, thinking: false, by_end_token: true };
        for lengths in [WHOLE, &[1]] {
            let parsed = case.parse(&output, lengths);
            let first = parsed.calls.first().map_or("", |call| &call.1);
            assert_eq!([&*parsed.reasoning, &*parsed.content, first], expected, "{output}");
        }
    }
}

#[test]
fn a_forced_call_of_a_name_that_the_header_cannot_hold_is_refused() {
    let model = Folder::new().write("chat_template.jinja", PYTHON).open();
    let chat = Conversation { tools: vec![json!({"function": {"name": "a b"}})], ..offered() };
    assert!(Checker::of_calls(&model, &chat).err().unwrap().contains("cannot hold this name"));
}

#[test]
fn an_effort_becomes_one_that_the_format_lists() {
    let model =
        Folder::new().write("chat_template.jinja", &format!("{{# {HARMONY} #}}{{{{ reasoning_effort }}}}")).open();
    let shown = |effort| text(&model, &json!({"messages": [user("Hi")], "reasoning_effort": effort}));
    assert_eq!(["minimal", "medium", "max"].map(shown), ["low", "medium", "high"]);
}

#[test]
fn the_last_snapshot_comes_before_an_empty_thought_whose_tag_has_several_tokens() {
    let folder = Folder::new();
    folder.write("chat_template.jinja", &format!("{{# {GEMMA} #}}"));
    let model = folder.with_controls("<|channel> <channel|>").open();
    let [opener, close] = ["<|channel>", "<channel|>"].map(|tag| model.tokenizer.id(tag).unwrap());
    assert_eq!(model.prompter.branch_points(&Conversation::default(), &[1, 2, opener, 3, 4, close]), [2]);
}
