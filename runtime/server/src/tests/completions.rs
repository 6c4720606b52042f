//! Plain completions, and the tokenizer's routes.

use serde_json::{Value, json};

use super::harness::*;

const PATH: &str = "/v1/completions";

#[test]
fn text_is_completed_without_template_or_parsing() {
    let live = Live::start();
    let whole = live.whole(PATH, &json!({"prompt": "<|im_start|>a"}), "\n</think>é");
    assert_eq!(live.stage.script().prompt[0], live.model.tokenizer.id("<|im_start|>").unwrap());
    assert_eq!(
        whole["choices"],
        json!([{"index": 0, "text": "\n</think>é", "logprobs": null, "finish_reason": "stop"}])
    );
    let chunks = live.streamed(PATH, &json!({"prompt": ["a"], "echo": true}), "\n</think>é");
    assert_eq!(joined(&chunks, "/choices/0/text"), "a\n</think>é");
}

#[test]
fn an_echo_scores_the_prompt() {
    let live = Live::start();
    let [a, b] = ["a", "b"].map(|text| live.model.tokenizer.id(text).unwrap());
    let body = json!({"prompt": [[a, a, b]], "echo": true, "logprobs": 1, "max_tokens": 0});
    let reply = live.whole(PATH, &body, "c");
    let logprobs = &reply["choices"][0]["logprobs"];
    assert_eq!((&reply["choices"][0]["text"], &reply["usage"]["completion_tokens"]), (&json!("aab"), &json!(0)));
    assert_eq!((&logprobs["tokens"], &logprobs["text_offset"]), (&json!(["a", "a", "b"]), &json!([0, 1, 2])));
    let other = -(f64::from(FAVOURED_LOGIT).exp() + (VOCABULARY - 1) as f64).ln();
    let scores = &logprobs["token_logprobs"];
    assert_eq!((&scores[0], &logprobs["top_logprobs"][0]), (&Value::Null, &Value::Null));
    assert!((scores[1].as_f64().unwrap() - (other + f64::from(FAVOURED_LOGIT))).abs() < 1e-5);
    assert!((scores[2].as_f64().unwrap() - other).abs() < 1e-5);
    assert_eq!(logprobs["top_logprobs"][2], json!({"a": scores[1], "b": scores[2]}));

    let chunks = live.streamed(PATH, &merged(&body, json!({"max_tokens": 1})), "c");
    let streamed = chunks.iter().filter_map(|chunk| chunk["choices"][0]["logprobs"]["token_logprobs"].as_array());
    assert!(streamed.flatten().eq([&scores[0], &scores[1], &scores[2], &scores[1]]));
}

#[test]
fn generation_ends_where_it_is_told_to() {
    let live = Live::start();
    let [two, nine] = ["2", "9"].map(|text| live.model.tokenizer.id(text).unwrap());
    for (extra, output, text, reason, tokens) in [
        (json!({"stop": ["24", "34"]}), "12345", "12", "stop", 4),
        (json!({"stop": "34", "max_tokens": 3}), "12345", "123", "length", 3),
        (json!({"stop_token_ids": [two]}), "123", "1", "stop", 2),
        (json!({}), "1<|endoftext|>2", "1", "stop", 2),
        (json!({"ignore_eos": true}), "1<|im_end|>2", "12", "length", 16),
        (json!({"logit_bias": {nine.to_string(): 100}, "max_tokens": 2}), "12", "99", "length", 2),
        (json!({"prompt": vec![two; CONTEXT_TOKENS - 2], "max_tokens": 1e18}), "12345", "12", "length", 2),
    ] {
        let reply = live.whole(PATH, &merged(&json!({"prompt": "a"}), extra), output);
        let choice = &reply["choices"][0];
        assert_eq!(
            json!([choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]]),
            json!([text, reason, tokens])
        );
    }
}

#[test]
fn penalties_reach_the_sampler() {
    let live = Live::start();
    let text = |extra| {
        let reply = live.whole(PATH, &merged(&json!({"prompt": "a", "temperature": 0}), extra), "1111111");
        reply["choices"][0]["text"].as_str().unwrap().to_owned()
    };
    assert_eq!(text(json!({})), "1111111");
    assert!(text(json!({"frequency_penalty": 1.9})).starts_with("11111!"));
    assert!(text(json!({"frequency_penalty": 1.9, "presence_penalty": 2})).starts_with("1111!"));
}

#[test]
fn bad_prompts_are_refused() {
    let live = Live::start();
    for (prompt, cause) in [
        (json!(null), "`prompt` is required"),
        (json!(""), "empty"),
        (json!([1, -1]), "list of token ids"),
        (json!([VOCABULARY]), "token 384"),
        (json!(["a", 7]), "list of token ids"),
        (json!(["a", ""]), "`prompt[1]`: the prompt is empty"),
        (json!([[1], [VOCABULARY]]), "`prompt[1]`: the prompt has token 384"),
        (json!(vec!["a"; 2049]), "2048 prompts"),
    ] {
        live.client.post(PATH, &json!({"prompt": prompt})).assert_error(400, cause);
    }
    let answer = live.client.post(PATH, &json!({"prompt": vec![1; CONTEXT_TOKENS]}));
    answer.assert_error(400, "prompt is too long: 4096 tokens > 4095 maximum");
    assert_eq!(answer.json()["error"]["code"], "context_length_exceeded");
}

#[test]
fn a_huge_prompt_is_refused_without_being_counted_to_its_end() {
    let live = Live::start();
    let answer = live.client.post(PATH, &json!({"prompt": "7".repeat(4 << 20)}));
    answer.assert_error(400, "prompt is too long: 65536 tokens > 4095 maximum; the rest");
    assert_eq!(answer.json()["error"]["code"], "context_length_exceeded");
    let long_tokens = "<|object_ref_start|>".repeat(CONTEXT_TOKENS - 1);
    assert_eq!(live.whole(PATH, &json!({"prompt": long_tokens}), "")["usage"]["prompt_tokens"], CONTEXT_TOKENS - 1);
}

#[test]
fn text_survives_tokenising() {
    let live = Live::start();
    let round_trip = |body| {
        let tokens = live.client.post("/tokenize", &body).json();
        assert_eq!(tokens["count"], tokens["tokens"].as_array().unwrap().len());
        live.client.post("/detokenize", &tokens).json()["prompt"].clone()
    };
    assert_eq!(round_trip(json!({"prompt": "é <|im_end|>"})), "é <|im_end|>");
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "enable_thinking": false});
    assert_eq!(round_trip(chat), "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    live.client.post("/detokenize", &json!({"tokens": [99999]})).assert_error(400, "token 99999");
}
