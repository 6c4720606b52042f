//! Constrained decoding. Where the script's token is not allowed, the executor's logits are flat and the sample random.

use serde_json::{Value, json};

use super::harness::{Live, merged, read_schema};

const CHAT: &str = "/v1/chat/completions";
const THOUGHT: &str = "Plan.\n</think>\n\n";

fn chat(extra: Value) -> Value {
    merged(&json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 600, "temperature": 0}), extra)
}

fn tool(name: &str, parameters: Value, strict: bool) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}})
}

fn formatted(schema: Value) -> Value {
    chat(json!({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}))
}

fn small_schema() -> Value {
    let properties = json!({"n": {"type": "integer", "minimum": 3, "maximum": 9}, "word": {"enum": ["a", "b\n\"é"]}});
    json!({"type": "object", "properties": properties, "required": ["n", "word"], "additionalProperties": false})
}

#[track_caller]
fn assert_small(text: &Value) {
    let value: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
    assert!((3..=9).contains(&value["n"].as_i64().unwrap()) && value.as_object().unwrap().len() == 2, "{value}");
    assert!(value["word"] == "a" || value["word"] == "b\n\"é", "{value}");
}

#[test]
fn schema_holds_the_content_of_every_api_and_leaves_the_reasoning_free() {
    let live = Live::start();
    for seed in 0..4 {
        let request =
            merged(&formatted(small_schema()), json!({"temperature": 1, "seed": seed, "top_k": 0, "top_p": 0.5}));
        let choice = &live.whole(CHAT, &request, &format!("{THOUGHT}Sure, here it is"))["choices"][0];
        assert_eq!(
            (&choice["message"]["reasoning_content"], &choice["finish_reason"]),
            (&json!("Plan."), &json!("stop"))
        );
        assert_small(&choice["message"]["content"]);
    }
    let format = json!({"type": "json_schema", "name": "x", "schema": small_schema()});
    let request = json!({"input": "Hi", "temperature": 0, "text": {"format": format}});
    assert_small(&live.whole("/v1/responses", &request, THOUGHT)["output"][1]["content"][0]["text"]);
    let request =
        chat(json!({"output_config": {"format": format}, "thinking": {"type": "enabled", "budget_tokens": 3}}));
    assert_small(&live.whole("/v1/messages", &request, "It never stops thinking")["content"][1]["text"]);
    let request = merged(&formatted(small_schema()), json!({"prompt": "Hi"}));
    assert_small(&live.whole("/v1/completions", &request, "No")["choices"][0]["text"]);
}

#[test]
fn valid_json_passes_untouched_even_if_it_spells_a_call() {
    let live = Live::start();
    let text = "{\n  \"a\": [1, \"<tool_call><function=read></function></tool_call>\"]\n}";
    let request =
        chat(json!({"response_format": {"type": "json_object"}, "tools": [tool("read", read_schema(), false)]}));
    assert_eq!(live.whole(CHAT, &request, &format!("{THOUGHT}{text}"))["choices"][0]["message"]["content"], text);
    let call = format!("{THOUGHT}<tool_call>\n<function=read>\n</function>\n</tool_call>");
    assert_eq!(live.whole(CHAT, &request, &call)["choices"][0]["finish_reason"], "tool_calls");
}

#[test]
fn end_token_in_the_reasoning_does_not_escape_the_schema() {
    let request = merged(&formatted(small_schema()), json!({"thinking_token_budget": 9}));
    assert_small(&Live::start().whole(CHAT, &request, "Hm")["choices"][0]["message"]["content"]);
}

#[test]
fn a_reply_cannot_be_asked_to_run_on_past_its_constraint() {
    let request = merged(&formatted(small_schema()), json!({"ignore_eos": true}));
    Live::start().client.post(CHAT, &request).assert_error(400, "ignore_eos");
}

#[test]
fn a_regex_keeps_the_tags_of_reasoning_where_the_model_has_none() {
    let (live, text) = (Live::with_template("{{ messages[0].content }}"), "<think>a</think>yes");
    let reply = live.whole(CHAT, &chat(json!({"guided_regex": "<think>[a-z]</think>(yes|no)"})), text);
    assert_eq!(reply["choices"][0]["message"]["content"], text);
}

#[test]
fn forced_calls_name_an_allowed_tool() {
    let live = Live::start();
    let tools = json!([tool("read", read_schema(), false), tool("pick", small_schema(), true)]);
    let own = "<tool_call>\n<function=read>\n<parameter=path>\na</parameter>b\n</parameter>\n</function>\n</tool_call>";
    let calls = |choice: Value, output: &str| {
        let reply =
            live.whole(CHAT, &chat(json!({"tools": tools, "tool_choice": choice})), &format!("{THOUGHT}{output}"));
        assert_eq!(reply["choices"][0]["finish_reason"], "tool_calls", "{reply}");
        Vec::from_iter(
            reply["choices"][0]["message"]["tool_calls"]
                .as_array()
                .unwrap()
                .iter()
                .map(|call| call["function"].clone()),
        )
    };
    let read = json!({"name": "read", "arguments": r#"{"path": "a</parameter>b"}"#});
    assert_eq!(calls("required".into(), &format!("{own}\n{own}")), [read.clone(), read]);
    let [picked] = &calls(json!({"type": "function", "function": {"name": "pick"}}), own)[..] else { panic!() };
    assert_small(&picked["arguments"]);
    let wrong = "Well.\n\n<tool_call>\n<function=pick>\n<parameter=n>\n77\n</parameter>";
    assert_small(&calls("auto".into(), wrong)[0]["arguments"]);
    let reply =
        live.whole(CHAT, &chat(json!({"tools": tools})), &format!("{THOUGHT}Just\n<function=pick>\n</function>"));
    assert_eq!(reply["choices"][0]["message"]["content"], "Just\n<function=pick>\n</function>");
    let tools = json!([{"name": "pick", "input_schema": small_schema(), "strict": true}]);
    let request = chat(
        json!({"tools": tools, "tool_choice": {"type": "tool", "name": "pick"}, "thinking": {"type": "adaptive"}}),
    );
    assert_small(&live.whole("/v1/messages", &request, THOUGHT)["content"][1]["input"].to_string().into());
}

#[test]
fn strict_arguments_keep_raw_text_nulls_and_nested_json() {
    let properties = json!({
        "text": {"type": "string", "maxLength": 40},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "skipped": {"type": ["boolean", "null"]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/small"}},
    });
    let schema =
        json!({"type": "object", "properties": properties, "required": ["text"], "$defs": {"small": small_schema()}});
    let output = format!(
        "{THOUGHT}<tool_call>\n<function=f>\n<parameter=text>\n  a \"<b>\"\n\n</parameter>\n<parameter=note>\nnull\n\
         </parameter>\n<parameter=items>\n[{{\"n\": 4, \"word\": \"a\"}}]\n</parameter>\n</function>\n</tool_call>"
    );
    let reply = Live::start().whole(CHAT, &chat(json!({"tools": [tool("f", schema, true)]})), &output);
    let arguments = &reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"];
    assert_eq!(arguments, r#"{"text": "  a \"<b>\"\n", "note": null, "items": [{"n": 4, "word": "a"}]}"#);
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name() {
    let live = Live::start();
    let strict = |property: Value| chat(json!({"tools": [tool("f", json!({"properties": {"p": property}}), true)]}));
    let link = |at: usize| (at.to_string(), json!({"items": {"$ref": format!("#/$defs/{}", at + 1)}}));
    let chain = json!({"$ref": "#/$defs/0", "$defs": serde_json::Map::from_iter((0..5000).map(link))});
    let cases = [
        (formatted(json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}})), "uniqueItems"),
        (formatted(json!({"type": "integer", "minimum": 2, "maximum": 1})), "cannot be enforced"),
        (formatted(json!({"$ref": "other.json"})), "cannot be enforced"),
        (formatted(json!({"$ref": "#"})), "cannot be enforced"),
        (formatted(chain), "cannot be enforced"),
        (formatted(json!({"description": "x".repeat(300_000)})), "over the limit"),
        (chat(json!({"response_format": {"type": "yaml"}})), "`response_format.type`"),
        (chat(json!({"response_format": {"type": "json_schema"}})), "`response_format.schema` is required"),
        (chat(json!({"tool_choice": "required"})), "no tools"),
        (merged(&strict(json!({})), json!({"tool_choice": {"type": "function", "name": "g"}})), "\"g\""),
        (strict(json!({"type": "string", "pattern": "(a)\\1"})), "parameter \"p\": the `pattern`"),
        (strict(json!({"not": {}})), "the keyword `not`"),
        (formatted(json!({"oneOf": [{"type": "integer"}, {"type": "number"}]})), "oneOf"),
        (formatted(json!({"const": 1e30})), "64 bits"),
    ];
    for (request, cause) in cases {
        live.client.post(CHAT, &request).assert_error(400, cause);
    }
}

#[test]
fn every_name_of_a_text_constraint_holds_the_content_to_its_last_space() {
    let (live, text) = (Live::start(), "\n yes\n");
    let (grammar, quoted) = (r#"root ::= "\n yes" [\n]"#, json!({"const": 7}));
    for (extra, expected) in [
        (json!({"guided_regex": r"^\n ye[s]\n$"}), text),
        (json!({"regex": r"\n yes\n"}), text),
        (json!({"guided_choice": [text]}), text),
        (json!({"guided_grammar": grammar}), text),
        (json!({"grammar": grammar, "response_format": {"type": "text"}}), text),
        (json!({"ebnf": grammar, "thinking_token_budget": 1}), text),
        (json!({"structured_outputs": {"choice": [text], "json": null, "disable_fallback": false}}), text),
        (json!({"structured_outputs": {"regex": r"\n yes\n"}, "enable_thinking": false}), text),
        (json!({"structured_outputs": {"grammar": grammar}}), text),
        (json!({"structured_outputs": {"json": quoted}}), "7"),
        (json!({"guided_json": quoted.to_string()}), "7"),
        (json!({"json_schema": quoted, "grammar": ""}), "7"),
    ] {
        let reply = live.whole(CHAT, &chat(extra.clone()), THOUGHT);
        assert_eq!(reply["choices"][0]["message"]["content"], expected, "{extra}");
    }
    let reply = live.whole("/v1/completions", &json!({"prompt": "a", "guided_choice": ["x", "xy"]}), "\nxyz");
    assert!(["x", "xy"].contains(&reply["choices"][0]["text"].as_str().unwrap()), "{reply}");
}

#[test]
fn a_text_constraint_that_cannot_hold_is_refused() {
    let live = Live::start();
    for (extra, cause) in [
        (json!({"guided_regex": r"(a)\1"}), "regex cannot be enforced"),
        (json!({"guided_regex": r"[^\s\S]"}), "no text matches"),
        (json!({"guided_choice": []}), "one or more strings"),
        (json!({"guided_json": "{"}), "`guided_json` must be a JSON Schema"),
        (json!({"grammar": "start: WORD"}), "grammar cannot be enforced: line 1"),
        (json!({"grammar": "#".repeat(300_000)}), "256 KiB"),
        (json!({"guided_regex": "a", "response_format": {"type": "json_object"}}), "together with `response_format`"),
        (json!({"structured_outputs": {"json_object": true, "whitespace_pattern": " "}}), "whitespace_pattern"),
        (json!({"guided_regex": "a", "tools": [tool("read", read_schema(), false)]}), "`tools` cannot be called"),
    ] {
        live.client.post(CHAT, &chat(extra)).assert_error(400, cause);
    }
}
