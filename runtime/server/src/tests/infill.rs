//! Fill-in-the-middle.

use serde_json::json;

use super::harness::*;

const PATH: &str = "/infill";

#[test]
fn a_suffix_makes_a_gap_whose_text_stays_text() {
    let live = Live::start();
    let body = json!({"prompt": "a<|fim_middle|><|fim_", "suffix": "suffix|><|im_end|>"});
    assert_eq!(live.whole("/v1/completions", &body, "1<|fim_pad|>2")["choices"][0]["text"], "1");
    assert_eq!(live.prompt(), "<|fim_prefix|>a<|fim_middle|><|fim_<|fim_suffix|>suffix|><|im_end|><|fim_middle|>");
    let controls = Vec::from_iter(live.stage.script().prompt.iter().copied().filter(|&token| token >= END_TOKEN));
    let expected =
        ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"].map(|token| live.model.tokenizer.id(token).unwrap());
    assert_eq!(controls, expected);
    live.client.post("/v1/completions", &merged(&body, json!({"prompt": [1]}))).assert_error(400, "`suffix` needs");
}

#[test]
fn other_files_come_first_and_the_reply_has_the_routes_own_fields() {
    let live = Live::start();
    let files = json!([{"filename": "x.py", "text": "X\n"}]);
    let body = json!({"input_prefix": "P", "input_suffix": "S", "prompt": "B", "input_extra": files, "stop": ["3"]});
    let reply = live.whole(PATH, &body, "123");
    let expected =
        "<|repo_name|>project\n<|file_sep|>x.py\nX\n<|file_sep|>file\n<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>B";
    assert_eq!(live.prompt(), expected);
    assert_eq!([&reply["content"], &reply["stop_type"], &reply["stopping_word"]], ["12", "word", "3"]);
    live.client.post(PATH, &json!({"input_prefix": "P"})).assert_error(400, "`input_suffix` is required");
}

#[test]
fn a_gap_ends_with_its_block_its_time_or_its_tokens() {
    let gap = json!({"input_prefix": "P", "input_suffix": ""});
    for (extra, content, stop_type) in [
        (json!({"n_indent": 2}), "a\n  b\n\n\t\tc\n", "eos"),
        (json!({"n_predict": 2}), "a\n", "limit"),
        (json!({"t_max_predict_ms": 600_000}), "a\n  b\n\n\t\tc\n d\n  e\n ", "eos"),
    ] {
        let chunks = Live::start().streamed(PATH, &merged(&gap, extra), "a\n  b\n\n\t\tc\n d\n  e\n ");
        assert_eq!([joined(&chunks, "/content"), joined(&chunks, "/stop_type")], [content, stop_type]);
    }
    let live = Live::start();
    live.script("ab\nc");
    live.stage.allow(Some(1));
    let mut connection = live.client.send(PATH, &merged(&gap, json!({"t_max_predict_ms": 1, "stream": true})));
    connection.read_until("\"a\"", 1);
    std::thread::sleep(std::time::Duration::from_millis(2));
    live.stage.allow(None);
    let chunks = connection.answer().events();
    assert_eq!([joined(&chunks, "/content"), joined(&chunks, "/stop_type")], ["ab\n", "limit"]);
}
