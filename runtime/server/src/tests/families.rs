//! An agent's loop in the chat formats that need more than other tags, with templates as strict as the published ones.

use serde_json::{Value, json};

use super::harness::*;

const CHAT: &str = "/v1/chat/completions";
const CHANNEL_TOKENS: &str = "<|channel|> <|constrain|> <|message|> <|start|> <|end|> <|call|>";
const CHANNELS: &str = "{{ tools[0].function.description + '' if tools }}\
    {% for m in messages %}{% if m.tool_calls %}\
    {% if m.content or m.tool_calls[1] %}{{ raise_exception('One thing at a time.') }}{% endif %}\
    <|channel|>analysis {{ m.thinking }} {{ m.tool_calls[0].function.name }}\
    {{ m.tool_calls[0].function.arguments.a }}<|call|>\
    {% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant";
const THOUGHT: &str = "<|channel|>analysis<|message|>Plan.<|end|><|start|>assistant";
const CHANNEL_CALL: &str = r#"<|channel|>commentary to=functions.read <|constrain|>json<|message|>{"limit": 7}"#;

fn asking(extra: Value) -> Value {
    let tools = json!([{"type": "function", "function": {"name": "read", "parameters": read_schema()}}]);
    merged(&json!({"messages": [{"role": "user", "content": "Go"}], "tools": tools, "temperature": 0}), extra)
}

/// Has the model write `output`, and sends its reply back with each call's result and more from the user, as agents
/// do. All three APIs must then give the same prompt, which is returned.
pub fn next_prompt(live: &Live, output: &str) -> String {
    let (question, more) = (json!({"role": "user", "content": "Go"}), json!({"role": "user", "content": "More"}));
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let mut prompts = Vec::new();
    let mut go_on = |path, request: &Value, key: &str, reply: Vec<Value>, results: Vec<Value>| {
        assert!(!results.is_empty(), "no call in {reply:?}");
        let history = [vec![question.clone()], reply, results, vec![more.clone()]].concat();
        live.whole(path, &merged(request, json!({key: history, "max_tokens": 1})), "");
        prompts.push(live.stage.script().prompt.clone());
    };
    let thinking = json!({"thinking": {"type": "adaptive"}});

    let request = asking(thinking.clone());
    let message = live.whole(CHAT, &request, output)["choices"][0]["message"].take();
    let result = |call: &Value| json!({"role": "tool", "tool_call_id": call["id"], "content": "Done"});
    go_on(
        CHAT,
        &request,
        "messages",
        vec![message.clone()],
        items(&message["tool_calls"]).iter().map(result).collect(),
    );

    let request = merged(&request, json!({"tools": [{"name": "read", "input_schema": read_schema()}]}));
    let blocks = live.whole("/v1/messages", &request, output)["content"].take();
    let result = |call: &Value| json!({"type": "tool_result", "tool_use_id": call["id"], "content": "Done"});
    let results = Value::from_iter(items(&blocks).iter().filter(|block| block["type"] == "tool_use").map(result));
    let turns = [json!({"role": "assistant", "content": blocks}), json!({"role": "user", "content": results})];
    go_on("/v1/messages", &request, "messages", turns[..1].into(), turns[1..].into());

    let tools = json!([{"type": "function", "name": "read", "parameters": read_schema()}]);
    let request = merged(&thinking, json!({"input": [question], "tools": tools}));
    let reply = items(&live.whole("/v1/responses", &request, output)["output"]);
    let result = |call: &Value| json!({"type": "function_call_output", "call_id": call["call_id"], "output": "Done"});
    let results = reply.iter().filter(|item| item["type"] == "function_call").map(result).collect();
    go_on("/v1/responses", &request, "input", reply, results);

    let prompts = Vec::from_iter(prompts.iter().map(|tokens| live.model.tokenizer.decode(tokens).unwrap()));
    assert!(prompts.iter().all(|prompt| *prompt == prompts[0]), "{prompts:#?}");
    prompts[0].clone()
}

#[test]
fn a_loop_in_channels_keeps_the_preamble_and_has_one_call_in_each_message() {
    let live = Live::with_controls(CHANNELS, CHANNEL_TOKENS);
    let output =
        format!("{THOUGHT}<|channel|>commentary<|message|>On it.<|end|><|start|>assistant{CHANNEL_CALL}<|call|>");
    assert_eq!(
        next_prompt(&live, &output),
        "<|start|>user<|message|>Go<|end|><|channel|>analysis Plan.\n\nOn it. read<|call|>\
         <|start|>tool<|message|>Done<|end|><|start|>user<|message|>More<|end|><|start|>assistant"
    );
    let call = |id| json!({"id": id, "function": {"name": id, "arguments": "{}"}});
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": id});
    let messages = json!([{"role": "assistant", "tool_calls": [call("a"), call("b")]}, result("b"), result("a")]);
    live.whole(CHAT, &asking(json!({"messages": messages})), "");
    let turn = |id| format!("<|channel|>analysis  {id}<|call|><|start|>tool<|message|>{id}<|end|>");
    assert_eq!(live.prompt(), turn("a") + &turn("b") + "<|start|>assistant");
}

#[test]
fn constraints_and_budgets_hold_in_channels() {
    let live = Live::with_controls(CHANNELS, CHANNEL_TOKENS);
    let message = |extra, output: &str| live.whole(CHAT, &asking(extra), output)["choices"][0]["message"].take();
    for thought in ["", THOUGHT] {
        let reply = message(json!({"tool_choice": "required"}), &format!("{thought}{CHANNEL_CALL}"));
        assert_eq!(reply["tool_calls"][0]["function"]["arguments"], r#"{"limit": 7}"#);
        assert_eq!(reply["reasoning_content"].as_str(), (!thought.is_empty()).then_some("Plan."));
        // With no script, the model takes the first token that it is allowed.
        let reply = message(json!({"guided_choice": [" a"], "tools": null}), &format!("{thought}<|channel|>f"));
        assert_eq!(reply["content"], " a");
        let reply = message(json!({"tool_choice": "none"}), &format!("{thought}{CHANNEL_CALL}"));
        assert!(reply["tool_calls"].is_null() && !reply["content"].to_string().contains("<|"), "{reply}");
    }
    let forced = "9".repeat(live.script("\n<|end|><|start|>assistant"));
    let output = format!("<|channel|>analysis<|message|>12{forced}<|channel|>final<|message|>3");
    let reply = message(json!({"thinking_token_budget": 2}), &output);
    assert_eq!([&reply["reasoning_content"], &reply["content"]], ["12", "3"]);

    let begun = json!([{"role": "user", "content": "Go"}, {"role": "assistant", "content": "1"}]);
    assert_eq!(message(json!({"messages": begun, "tools": null, "guided_regex": "12"}), "2")["content"], "2");
}

#[test]
fn a_template_that_wants_short_ids_alternating_roles_and_reasoning_in_parts_gets_them() {
    let template = "{# tools [/THINK] #}{% for m in messages %}{{ m.role }}:\
        {% if m.content is string %}{{ m.content }}{% else %}{{ m.content | tojson }}{% endif %}{{ m.tool_call_id }}\
        {% for call in m.tool_calls %}[TOOL_CALLS]{{ call.id }}[ARGS]{% endfor %}|{% endfor %}";
    let live = Live::with_controls(template, "[TOOL_CALLS] [ARGS] [THINK] [/THINK]");
    assert_eq!(
        next_prompt(&live, "[THINK]Plan.[/THINK]On it.[TOOL_CALLS]read[ARGS]{}[TOOL_CALLS]read[ARGS]{}"),
        r#"user:Go|assistant:[{"type": "thinking", "thinking": "Plan."}, {"type": "text", "text": "On it."}]"#
            .to_owned()
            + "[TOOL_CALLS]call00000[ARGS][TOOL_CALLS]call00001[ARGS]|tool:Donecall00000|tool:Donecall00001|\
               assistant:Understood.|user:More|"
    );
    let messages = ["user", "user", "assistant", "assistant", "user"].map(|role| json!({"role": role, "content": "a"}));
    live.whole(CHAT, &json!({"messages": messages}), "");
    assert_eq!(live.prompt(), "user:a\n\na|assistant:a\n\na|user:a|");
}

#[test]
fn a_template_without_tools_gets_a_list_of_them_and_its_calls_and_switch_as_it_wants_them() {
    let template = "{% for m in messages %}{{ m.content or '' }}{% for call in m.tool_calls if m.content is none %}\
        {{ '<｜tool▁calls▁begin｜>' + call.function.arguments }}{% endfor %}|{% endfor %}{{ '<think>' if thinking }}";
    let live = Live::with_controls(template, "");
    let call = "<｜tool▁call▁begin｜>read<｜tool▁sep｜>{\"limit\":7}<｜tool▁call▁end｜>";
    let prompt = next_prompt(&live, &format!("Plan.</think><｜tool▁calls▁begin｜>{call}<｜tool▁calls▁end｜>"));
    assert!(prompt.starts_with("## Tools\n\n### read\n") && prompt.contains(r#""limit": {"type""#), "{prompt}");
    assert!(prompt.ends_with("|Go|<｜tool▁calls▁begin｜>{\"limit\": 7}|Done|More|<think>"), "{prompt}");
}

#[test]
fn a_template_that_prints_no_calls_gets_them_in_the_content() {
    let template = "{# <|im_start|> List of tools: #}{% for m in messages %}{{ m.content }}|{% endfor %}";
    let live = Live::with_controls(template, "<|tool_call_start|> <|tool_call_end|>");
    let output = "<|tool_call_start|>[read(path=\"a\", limit=None), read()]<|tool_call_end|>";
    assert_eq!(next_prompt(&live, output), format!("Go|{output}|Done|Done|More|"));
}

#[test]
fn ids_that_hold_the_name_count_through_the_conversation() {
    let template = "{# tools <|tool_calls_section_begin|> #}{% for m in messages %}{{ m.tool_call_id }}\
        {% for call in m.tool_calls %}{{ call.id }} {% endfor %}|{% endfor %}";
    let live = Live::with_controls(template, "");
    let turn = |name| json!({"role": "assistant", "tool_calls": [{"id": "same", "function": {"name": name}}]});
    let result = json!({"role": "tool", "tool_call_id": "same", "content": ""});
    live.whole(CHAT, &asking(json!({"messages": [turn("a"), result, turn("b"), result]})), "");
    assert_eq!(live.prompt(), "functions.a:0 |functions.a:0|functions.b:1 |functions.b:1|");
}

#[test]
fn a_formats_own_end_token_ends_the_turn_after_calls_with_quote_tokens() {
    let tokens = "<|tool_call> <tool_call|> <|\"|> <|tool_response> <|channel> <channel|>";
    let live = Live::with_controls("{# tools <|tool_call><tool_call|> <channel|> #}Go", tokens);
    let output =
        "<|channel>thought\nPlan.\n<channel|><|tool_call>call:read{path:<|\"|>a\"b<|\"|>}<tool_call|><|tool_response>x";
    for choice in ["auto", "required"] {
        let message = live.whole(CHAT, &asking(json!({"tool_choice": choice})), output)["choices"][0]["message"].take();
        assert_eq!(message["tool_calls"][0]["function"]["arguments"], r#"{"path": "a\"b"}"#);
        assert_eq!((&message["reasoning_content"], &message["content"]), (&json!("Plan."), &Value::Null));
    }
}
