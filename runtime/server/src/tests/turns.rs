//! Where a turn starts and ends: prefills, reasoning, stop strings and calls.

use serde_json::{Value, json};
use sinter_chat::{Fields, Input};

use super::harness::*;
use super::{read_json, shared_chat};

const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "/v1/messages";

fn asking(extra: Value) -> Value {
    merged(&json!({"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}), extra)
}

#[test]
fn shared_cases_come_out_of_a_live_server() {
    let Some(folder) = shared_chat() else { return };
    let live = Live::start();
    for case in read_json(&folder.join("parse_cases.json"))["cases"].as_array().unwrap() {
        let (output, expected) = (case["output"].as_str().unwrap(), &case["expect"]);
        let limit = (case["ended_by"] == "length").then(|| live.script(output));
        let messages = json!([{"role": "user", "content": "Go"}]);
        let extra = json!({"messages": messages, "enable_thinking": case["thinking"], "max_tokens": limit});
        let request = merged(&case["request"], extra);
        let choice = &live.whole("/v1/chat/completions", &request, output)["choices"][0];
        let chunks = live.streamed("/v1/chat/completions", &request, output);
        for key in ["reasoning_content", "content"] {
            assert_eq!(choice["message"][key], expected[key], "{}", case["name"]);
            assert_eq!(joined(&chunks, &format!("/choices/0/delta/{key}")), expected[key].as_str().unwrap_or(""));
        }
        let [found, wanted] = [&choice["message"], expected].map(|message| {
            Vec::from_iter(message["tool_calls"].as_array().into_iter().flatten().map(|call| &call["function"]))
        });
        assert_eq!(found, wanted, "{}", case["name"]);
        assert_eq!(choice["finish_reason"], expected["finish_reason"], "{}", case["name"]);
        assert_eq!(joined(&chunks, "/choices/0/finish_reason"), expected["finish_reason"]);
    }
}

#[test]
fn later_sources_of_template_variables_win() {
    let mut model = model();
    model.set_template_defaults(r#"{"reasoning_effort": "max"}"#).unwrap();
    let base = json!({"messages": [{"role": "user", "content": "Hi"}]});
    for (extra, effort, thinks) in [
        (json!({}), "xhigh", true),
        (json!({"reasoning_effort": "minimal"}), "low", true),
        (json!({"reasoning": {"effort": "medium"}, "thinking": {"type": "disabled"}}), "medium", false),
        (json!({"output_config": {"effort": "off"}}), "xhigh", false),
        (json!({"reasoning_effort": "none", "chat_template_kwargs": {"reasoning_effort": "high"}}), "xhigh", true),
        (json!({"enable_thinking": true, "chat_template_kwargs": {"enable_thinking": false}}), "xhigh", false),
    ] {
        let request = merged(&base, extra);
        let conversation =
            crate::api::chat_completions::read_conversation(&Fields::of_body(&request).unwrap()).unwrap();
        let prompt = model.tokenizer.decode(&model.tokenize(&Input::Chat(conversation)).unwrap()).unwrap();
        assert!(prompt.starts_with(&format!("effort {effort}\n")), "{prompt}");
        assert_eq!(prompt.ends_with("<think>\n"), thinks, "{prompt}");
    }
    assert!(model.set_template_defaults("[]").is_err());
}

#[test]
fn an_effort_switches_thinking_on_unless_the_operator_named_the_switch() {
    let request = json!({"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "high"});
    for (defaults, thinks) in [(r#"{"reasoning_effort": "none"}"#, true), (r#"{"enable_thinking": false}"#, false)] {
        let mut model = model();
        model.set_template_defaults(defaults).unwrap();
        let conversation =
            crate::api::chat_completions::read_conversation(&Fields::of_body(&request).unwrap()).unwrap();
        let prompt = model.tokenizer.decode(&model.tokenize(&Input::Chat(conversation)).unwrap()).unwrap();
        assert_eq!(prompt.ends_with("<think>\n"), thinks, "{prompt}");
    }
}

#[test]
fn a_prefill_is_continued_where_the_api_means_that() {
    let live = Live::start();
    let begun = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"}]);
    let item = |status| json!({"type": "message", "role": "assistant", "status": status, "content": [{"type": "output_text", "text": "It is"}]});
    for (path, request, continues) in [
        (MESSAGES, json!({"messages": begun}), true),
        (CHAT, json!({"messages": begun}), true),
        (CHAT, json!({"messages": begun, "continue_final_message": true, "add_generation_prompt": false}), true),
        (CHAT, json!({"messages": begun, "add_generation_prompt": true}), false),
        (CHAT, json!({"messages": begun, "continue_final_message": false}), false),
        ("/v1/responses", json!({"input": begun}), true),
        ("/v1/responses", json!({"input": [begun[0], item("incomplete")]}), true),
        ("/v1/responses", json!({"input": [begun[0], item("completed")]}), false),
    ] {
        let reply = live.whole(path, &request, "\nso").to_string();
        assert_eq!(live.turns() == "user\nHi|assistant\nIt is", continues, "{request}");
        assert_eq!(reply.contains(r#""\nso""#), continues, "{reply}");
    }
    live.client
        .post(CHAT, &asking(json!({"continue_final_message": true})))
        .assert_error(400, "must end with an assistant");

    let format = json!({"type": "json_schema", "schema": {"const": {"a": 1}}});
    let prefilled = |text| {
        asking(
            json!({"messages": [begun[0], {"role": "assistant", "content": text}], "output_config": {"format": format}}),
        )
    };
    assert_eq!(live.whole(MESSAGES, &prefilled("{\"a\":"), "1}")["content"][0]["text"], "1}");
    live.client.post(MESSAGES, &prefilled("Sure")).assert_error(400, "does not allow");
}

#[test]
fn messages_thinks_only_when_it_is_asked_to() {
    let live = Live::start();
    let kinds = |extra, output: &str| {
        joined(live.whole(MESSAGES, &asking(extra), output)["content"].as_array().unwrap(), "/type")
    };
    assert_eq!(kinds(json!({"output_config": {"effort": "high"}}), "a"), "text");
    assert!(live.prompt().ends_with("assistant\n"));
    assert_eq!(kinds(json!({"thinking": {"type": "adaptive"}}), "1</think>2"), "thinkingtext");
    // The closing tag is forced in place of the four nines.
    assert_eq!(kinds(json!({}), "<think>99991"), "text");
    let between = json!({"thinking": {"type": "between_tools"}});
    assert_eq!(kinds(between.clone(), "99991"), "text");
    let result = json!({"messages": [{"role": "user", "content": [{"type": "tool_result", "content": "done"}]}]});
    assert_eq!(kinds(merged(&between, result), "1</think>2"), "thinkingtext");
}

#[test]
fn a_model_opens_its_own_reasoning_before_a_schema_and_within_its_budget() {
    let live = Live::with_template("{# </think> #}{{ messages[0].content }}");
    let format = json!({"response_format": {"type": "json_schema", "schema": {"const": 5}}});
    for (extra, output) in [
        (json!({}), "<think>12</think>5"),
        (format, "<think>12</think>5"),
        (json!({"thinking_token_budget": 2}), "<think>1299995"),
    ] {
        let message = &live.whole(CHAT, &asking(extra), output)["choices"][0]["message"];
        assert_eq!((&message["reasoning_content"], &message["content"]), (&json!("12"), &json!("5")));
    }
}

#[test]
fn a_forced_call_is_made_although_the_reasoning_never_ends() {
    let tools =
        json!([{"function": {"name": "f", "parameters": {"properties": {"a": {"const": 1}}, "required": ["a"]}}}]);
    let request = asking(
        json!({"tools": tools, "tool_choice": {"type": "function", "function": {"name": "f"}}, "max_tokens": 160}),
    );
    let choice = &Live::start().whole(CHAT, &request, &"7".repeat(200))["choices"][0];
    assert_eq!(choice["message"]["tool_calls"][0]["function"]["arguments"], r#"{"a": 1}"#);
    assert_eq!(choice["message"]["reasoning_content"], "7".repeat(80));
}

#[test]
fn a_stop_string_may_hold_a_control_token() {
    let live = Live::start();
    let tools = json!([{"function": {"name": "f"}}]);
    for (stop, text) in [("<|im_start|>", "1 <"), ("<|im_start|>3", "1 <2"), ("<|im_start|>4", "1 <23")] {
        let request = asking(json!({"prompt": "a", "stop": stop, "enable_thinking": false}));
        let output = "1 <<|im_start|>2<|im_start|>3";
        assert_eq!(live.whole("/v1/completions", &request, output)["choices"][0]["text"], text);
        assert_eq!(
            live.whole(CHAT, &merged(&request, json!({"tools": tools})), output)["choices"][0]["message"]["content"],
            text
        );
    }
}

#[test]
fn a_full_context_is_told_from_the_requests_limit() {
    let live = Live::start();
    let messages = json!([{"role": "user", "content": "7".repeat(CONTEXT_TOKENS - 30)}]);
    for (limit, reason) in
        [(32000, "model_context_window_exceeded"), (-1, "model_context_window_exceeded"), (2, "max_tokens")]
    {
        assert_eq!(
            live.whole(MESSAGES, &json!({"messages": messages, "max_tokens": limit}), &"1".repeat(40))["stop_reason"],
            reason
        );
    }
}
