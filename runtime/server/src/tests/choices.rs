//! Several prompts in one request, and several samples of each.

use std::collections::HashSet;

use serde_json::{Value, json};
use sinter_engine::SchedulerOptions;

use super::harness::*;

const COMPLETIONS: &str = "/v1/completions";
const CHAT: &str = "/v1/chat/completions";

fn column(reply: &Value, pointer: &str) -> Value {
    reply["choices"].as_array().unwrap().iter().map(|choice| choice.pointer(pointer).unwrap().clone()).collect()
}

fn of_choice(chunks: &[Value], index: usize) -> impl Iterator<Item = &Value> {
    chunks.iter().filter(move |chunk| chunk["choices"][0]["index"] == index)
}

#[test]
fn a_batch_larger_than_the_queue_is_answered_in_order_whole_or_streamed() {
    let live = Live::start();
    let a = live.model.tokenizer.id("a").unwrap();
    let body = json!({"prompt": ["x", [a, a], "z"], "n": 2, "echo": true, "stream_options": {"include_usage": true}});
    let output = "1<|im_end|>2<|im_end|>3<|im_end|>4<|im_end|>5<|im_end|>67";
    let texts = ["x1", "x2", "aa3", "aa4", "z5", "z67"];
    let whole = live.whole(COMPLETIONS, &body, output);
    assert_eq!([column(&whole, "/text"), column(&whole, "/index")], [json!(texts), json!([0, 1, 2, 3, 4, 5])]);
    assert_eq!([&whole["usage"]["prompt_tokens"], &whole["usage"]["completion_tokens"]], [4, 13]);

    let chunks = live.streamed(COMPLETIONS, &body, output);
    for (index, text) in texts.into_iter().enumerate() {
        assert_eq!(joined(of_choice(&chunks, index), "/choices/0/text"), text);
        assert_eq!(joined(of_choice(&chunks, index), "/choices/0/finish_reason"), "stop");
    }
    assert_eq!(chunks.iter().position(|chunk| chunk == "[DONE]"), Some(chunks.len() - 1));
    assert_eq!(chunks[chunks.len() - 2]["usage"], whole["usage"]);
}

#[test]
fn each_choice_of_a_chat_numbers_its_own_calls_and_has_its_own_scores() {
    let live = Live::start();
    let tools = json!([{"function": {"name": "read", "parameters": read_schema()}}]);
    let body = json!({"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "n": 2, "logprobs": true});
    let body = merged(&body, json!({"temperature": 0}));
    let output = format!("{TWO_CALLS}<|im_end|>{TWO_CALLS}");
    let (whole, chunks) = (live.whole(CHAT, &body, &output), live.streamed(CHAT, &body, &output));
    assert_eq!(column(&whole, "/message/tool_calls/0/function/arguments"), json!([FIRST_ARGUMENTS, FIRST_ARGUMENTS]));
    for index in 0..2 {
        let first_call =
            of_choice(&chunks, index).filter(|chunk| chunk["choices"][0]["delta"]["tool_calls"][0]["index"] == 0);
        assert_eq!(joined(first_call, "/choices/0/delta/tool_calls/0/function/arguments"), FIRST_ARGUMENTS);
        assert_eq!(joined(of_choice(&chunks, index), "/choices/0/delta/role"), "assistant");
        let scores =
            of_choice(&chunks, index).filter_map(|chunk| chunk["choices"][0]["logprobs"]["content"].as_array());
        assert!(scores.flatten().eq(whole["choices"][index]["logprobs"]["content"].as_array().unwrap()));
    }
}

#[test]
fn samples_differ_repeat_with_their_seed_and_share_their_prompt() {
    let live = Live::with(options(), SchedulerOptions { prefix_cache_bytes: 1 << 20, ..UNCACHED });
    let body = json!({"prompt": "7".repeat(40), "guided_regex": "[a-z]{12}", "temperature": 1, "top_k": 0});
    let texts = |extra| column(&live.whole(COMPLETIONS, &merged(&body, extra), ""), "/text");
    let samples = texts(json!({"n": 3, "seed": 5}));
    assert_eq!(live.engine.stats().cached_tokens, 2 * 39);
    assert_eq!(HashSet::<&Value>::from_iter(samples.as_array().unwrap()).len(), 3);
    assert_eq!(texts(json!({"seed": 7}))[0], samples[2]);
}

#[test]
fn a_scored_prompt_keeps_its_last_score_when_the_next_token_ends_the_text() {
    let body = json!({"prompt": ["ab", "cd"], "echo": true, "logprobs": 1, "max_tokens": 1, "temperature": 0});
    let reply = Live::start().whole(COMPLETIONS, &body, "<|im_end|>e");
    let tokens = column(&reply, "/logprobs/tokens");
    assert_eq!(tokens[0].as_array().unwrap().last().unwrap(), "<|im_end|>");
    assert_eq!(
        json!([column(&reply, "/text"), column(&reply, "/finish_reason")]),
        json!([["ab", "cde"], ["stop", "length"]])
    );
}

#[test]
fn a_batch_that_is_too_large_is_refused_before_any_of_it_runs() {
    let live = Live::start();
    for (path, body, cause) in [
        (COMPLETIONS, json!({"prompt": vec!["a"; 17], "n": 128}), "2048 choices"),
        (COMPLETIONS, json!({"prompt": vec![vec![1; 4000]; 3], "n": 100, "echo": true}), "1048576 tokens"),
        (COMPLETIONS, json!({"prompt": [vec![1], vec![1; CONTEXT_TOKENS]]}), "`prompt[1]`: prompt is too long"),
        ("/v1/responses", json!({"input": "a", "n": 2}), "`n` is not supported"),
        ("/tokenize", json!({"prompt": ["a", "b"]}), "several prompts"),
    ] {
        live.client.post(path, &body).assert_error(400, cause);
    }
    assert_eq!(live.stage.script().steps, 0);
}
