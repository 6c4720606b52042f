//! Chat completions, and the terminal's conversation.

use std::sync::Arc;

use serde_json::{Value, json};
use sinter_chat::{Chat, ChatOptions, ChatPiece};
use sinter_engine::{SamplingParams, SchedulerOptions};

use super::harness::*;

const PATH: &str = "/v1/chat/completions";

fn request(extra: Value) -> Value {
    merged(&json!({"model": "any", "messages": [{"role": "user", "content": "Hi"}]}), extra)
}

fn with_tools(extra: Value) -> Value {
    let tools = json!([{"type": "function", "function": {"name": "read", "parameters": read_schema()}}]);
    request(merged(&json!({"tools": tools}), extra))
}

#[test]
fn a_stream_adds_up_to_the_whole_reply() {
    let live = Live::start();
    let (reasoning, content) = ("Hm, 五.\n</think>", "\n\nIt is 👩‍💻 <b>");
    let output = [reasoning, content].concat();
    let body = request(json!({"logprobs": true, "top_logprobs": 2, "stream_options": {"include_usage": true}}));
    let whole = live.whole(PATH, &body, &output);
    assert_eq!(live.prompt(), "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n");
    let choice = &whole["choices"][0];
    assert_eq!(
        choice["message"],
        json!({"role": "assistant", "content": "It is 👩‍💻 <b>", "reasoning_content": "Hm, 五."})
    );
    assert_eq!((&choice["finish_reason"], &whole["model"]), (&json!("stop"), &json!("scripted")));
    assert_eq!(whole["usage"]["prompt_tokens"], live.stage.script().prompt.len());
    assert_eq!(whole["usage"]["completion_tokens"], live.script(&output) + 1);
    assert_eq!(whole["usage"]["completion_tokens_details"]["reasoning_tokens"], live.script(reasoning));
    let scores = choice["logprobs"]["content"].as_array().unwrap();
    let bytes = scores.iter().flat_map(|score| serde_json::from_value::<Vec<u8>>(score["bytes"].clone()).unwrap());
    assert_eq!(bytes.collect::<Vec<_>>(), output.as_bytes());
    assert_eq!(scores[0]["top_logprobs"].as_array().unwrap().len(), 2);

    let events = live.streamed(PATH, &body, &output);
    let [chunks @ .., usage, done] = &events[..] else { panic!() };
    assert_eq!((&usage["usage"], &usage["choices"], done), (&whole["usage"], &json!([]), &json!("[DONE]")));
    assert!(chunks.iter().all(|chunk| chunk["id"] == usage["id"] && chunk["object"] == "chat.completion.chunk"));
    assert_eq!(chunks[0]["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], "stop");
    for key in ["content", "reasoning_content"] {
        assert_eq!(joined(chunks, &format!("/choices/0/delta/{key}")), choice["message"][key]);
    }
    let streamed = chunks.iter().flat_map(|chunk| chunk["choices"][0]["logprobs"]["content"].as_array().unwrap());
    assert!(streamed.eq(scores));
}

#[test]
fn calls_stream_as_fragments() {
    let live = Live::start();
    let choice = &live.whole(PATH, &with_tools(json!({})), TWO_CALLS)["choices"][0];
    let calls = &choice["message"]["tool_calls"];
    assert_eq!(calls[0]["function"], json!({"name": "read", "arguments": FIRST_ARGUMENTS}));
    assert_ne!(calls[0]["id"], calls[1]["id"]);
    assert_eq!(choice["finish_reason"], "tool_calls");

    let chunks = live.streamed(PATH, &with_tools(json!({})), TWO_CALLS);
    let deltas: Vec<_> = chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0")).collect();
    assert_eq!(deltas[0]["function"], json!({"name": "read", "arguments": ""}));
    assert_eq!(deltas.iter().filter(|delta| delta["id"].is_string()).count(), 2);
    for index in 0..2 {
        let fragments = deltas.iter().copied().filter(|delta| delta["index"] == index);
        assert_eq!(joined(fragments, "/function/arguments"), calls[index]["function"]["arguments"]);
    }
}

#[test]
fn the_choice_of_tools_is_honoured() {
    let live = Live::start();
    let choice = &live.whole(PATH, &with_tools(json!({"parallel_tool_calls": false})), TWO_CALLS)["choices"][0];
    assert_eq!(choice["message"]["tool_calls"].as_array().unwrap().len(), 1);
    assert_eq!(choice["finish_reason"], "tool_calls");
    let prompt = live.prompt();

    let choice =
        &live.whole(PATH, &with_tools(json!({"tool_choice": "none", "temperature": 0})), TWO_CALLS)["choices"][0];
    assert_eq!((&choice["message"]["tool_calls"], &choice["finish_reason"]), (&Value::Null, &json!("stop")));
    assert!(!choice["message"]["content"].as_str().unwrap().contains("<tool_call>"));
    assert_eq!(live.prompt(), prompt);

    let choice = &live.whole(PATH, &with_tools(json!({})), CUT_CALL)["choices"][0];
    assert_eq!((&choice["message"]["tool_calls"], &choice["finish_reason"]), (&Value::Null, &json!("length")));
}

#[test]
fn sampling_comes_from_the_request_or_else_the_checkpoint() {
    let live = Live::start();
    let sample = |extra| {
        live.whole(PATH, &request(extra), "</think>");
        live.stage.script().sampling.unwrap()
    };
    assert_eq!(
        sample(json!({"seed": 7})),
        SamplingParams { temperature: 1.0, top_k: 20, top_p: 0.95, min_p: 0.0, seed: 7 }
    );
    let asked = json!({"seed": -2, "temperature": 0.5, "top_k": -1, "top_p": 1, "min_p": 0.25, "n": 1, "stop": null});
    assert_eq!(
        sample(asked),
        SamplingParams { temperature: 0.5, top_k: 0, top_p: 1.0, min_p: 0.25, seed: u64::MAX - 1 }
    );
    for unseeded in [json!({}), json!({"seed": -1, "max_tokens": -1})] {
        assert_ne!(sample(unseeded.clone()).seed, sample(unseeded).seed);
    }
}

#[test]
fn reasoning_is_closed_when_its_budget_is_spent() {
    let live = Live::start();
    let body = request(json!({"thinking_token_budget": 3}));
    let forced = "9".repeat(live.script("\n</think>\n\n"));
    let message = &live.whole(PATH, &body, &format!("123{forced}45"))["choices"][0]["message"];
    assert_eq!((&message["reasoning_content"], &message["content"]), (&json!("123"), &json!("45")));
    assert_eq!(live.whole(PATH, &body, "1</think>23456")["choices"][0]["message"]["content"], "23456");
}

#[test]
fn an_end_token_in_the_reasoning_closes_it_instead() {
    let live = Live::start();
    let reply = live.whole(PATH, &request(json!({})), "1<|im_end|>2");
    assert_eq!(reply["choices"][0]["message"], json!({"role": "assistant", "content": "2", "reasoning_content": "1"}));
    assert!(live.prompt().ends_with("<think>\n1</think>"));
    assert_eq!(reply["usage"]["completion_tokens"], 4);
}

#[test]
fn the_next_turn_resumes_at_the_last_replys_header() {
    let live = Live::with(options(), SchedulerOptions::default());
    let question = json!({"role": "user", "content": "7".repeat(300)});
    let first = live.whole(PATH, &json!({"messages": [question], "max_tokens": 1}), "1111");
    let messages =
        json!([question, {"role": "assistant", "content": "No reasoning."}, {"role": "user", "content": "Go on"}]);
    let second = live.whole(PATH, &json!({"messages": messages, "max_tokens": 1}), "1111");
    let header = first["usage"]["prompt_tokens"].as_u64().unwrap() - live.script("<think>\n") as u64;
    assert_eq!(second["usage"]["prompt_tokens_details"]["cached_tokens"], header);
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let live = Live::start();
    let message = |message| json!({"messages": [message]});
    for (extra, cause) in [
        (json!({"n": 0}), "`n` must be"),
        (json!({"n": 2, "best_of": 3}), "`best_of` is not supported"),
        (json!({"tools": [{"function": {"name": "f", "strict": 1}}]}), "`tools[0].function.strict`"),
        (json!({"tools": [{"function": {"name": "a>b"}}]}), "`tools[0].function.name`"),
        (json!({"tools": [{"function": {"name": "f", "parameters": {"title": "x".repeat(300_000)}}}]}), "256 KiB"),
        (json!({"temperature": "hot"}), "`temperature` must be a number"),
        (json!({"dynatemp_range": 0.5}), "`dynatemp_range` is not supported"),
        (json!({"n_probs": 3}), "`n_probs` is not supported"),
        (json!({"cache_salt": 3}), "`cache_salt`"),
        (json!({"top_p": 1.5}), "`top_p`"),
        (json!({"max_tokens": -2}), "`max_tokens`"),
        (json!({"stop": [""]}), "`stop`"),
        (json!({"top_logprobs": 3}), "needs `logprobs`"),
        (json!({"logit_bias": {"999999": 1}}), "logit_bias has token 999999"),
        (json!({"reasoning_effort": "huge"}), "\"huge\""),
        (json!({"chat_template_kwargs": {"messages": []}}), "set by the server"),
        (json!({"messages": []}), "at least one"),
        (message(json!(3)), "`messages[0]` must be an object"),
        (message(json!({"role": "robot", "content": ""})), "`messages[0].role`"),
        (message(json!({"role": "user"})), "`messages[0].content` is required"),
        (
            message(json!({"role": "user", "content": [{"type": "input_audio"}]})),
            "`messages[0].content[0]` is \"audio\"",
        ),
        (message(json!({"role": "user", "content": "refuse"})), "Refused."),
    ] {
        let answer = live.client.post(PATH, &request(merged(&extra, json!({"stream": true}))));
        answer.assert_error(400, cause);
        assert_eq!(answer.json()["error"]["type"], "invalid_request_error");
    }
    let scored = json!({"input": "Hi", "include": ["message.output_text.logprobs"]});
    live.client.post("/v1/responses", &scored).assert_error(400, "`include`");
    assert_eq!(live.stage.script().steps, 0);
}

#[test]
fn a_request_can_keep_its_prefix_apart_or_out_of_the_cache() {
    let live = Live::with(options(), SchedulerOptions::default());
    let base = json!({"messages": [{"role": "user", "content": "7".repeat(300)}], "max_tokens": 1});
    for (extra, is_cached) in [
        (json!({"cache_prompt": false}), false),
        (json!({}), false),
        (json!({"cache_prompt": false}), false),
        (json!({"cache_salt": "a"}), false),
        (json!({"cache_salt": "a"}), true),
        (json!({}), true),
    ] {
        let usage = &live.whole(PATH, &merged(&base, extra.clone()), "1111")["usage"];
        assert_eq!(usage["prompt_tokens_details"]["cached_tokens"] != 0, is_cached, "{extra}");
    }
}

#[test]
fn a_terminal_chat_keeps_its_history() {
    let (stage, text) = (Arc::new(Stage::default()), model());
    let options = ChatOptions { system: Some("Be brief.".into()), ..ChatOptions::default() };
    let mut chat = Chat::new(model(), stage.engine(UNCACHED), options);
    let (mut reasoning, mut content) = (String::new(), String::new());
    for question in ["One?", "Two?"] {
        stage.script().tokens = text.tokenizer.encode("Hm.</think>Yes.", false).unwrap().into();
        let print = |piece: ChatPiece| {
            match piece {
                ChatPiece::Reasoning(text) => reasoning += text,
                ChatPiece::Content(text) => content += text,
            }
            true
        };
        assert!(!chat.send(question, print).unwrap().cut_off);
    }
    assert_eq!((reasoning.as_str(), content.as_str()), ("Hm.Hm.", "Yes.Yes."));
    let prompt = text.tokenizer.decode(&stage.script().prompt).unwrap().replace("<|im_start|>", "");
    let expected = "system\nBe brief.|user\nOne?|assistant\n<think>Hm.</think>Yes.|user\nTwo?|assistant\n<think>\n";
    assert_eq!(prompt.replace("<|im_end|>\n", "|"), expected);
}
