//! The blocks, items and tools of the two SDKs. None of them may end an agent's conversation.

use serde_json::{Value, json};

use super::harness::*;

const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

fn rows(rows: &Value) -> impl Iterator<Item = (&Value, &str)> {
    rows.as_array().unwrap().iter().map(|row| (&row[0], row[1].as_str().unwrap()))
}

#[test]
fn every_block_gives_its_text_or_is_said_to_be_left_out() {
    let live = Live::start();
    let text = json!([{"type": "text", "text": "words"}]);
    let pdf = json!({"type": "document", "title": "a.pdf", "source": {"type": "base64", "data": "JVBERi0xLjQK"}});
    let found = json!([{"type": "web_search_result", "title": "T", "url": "u", "encrypted_content": "SECRET"}]);
    let blocks = json!([
        [pdf, "[Left out, because you cannot read it: a document a.pdf]\n"],
        [{"type": "document", "title": "T", "source": {"type": "text", "data": "words"}}, "T\nwords"],
        [{"type": "document", "source": {"type": "content", "content": text}}, "words"],
        [{"type": "document", "source": {"type": "file", "file_id": "f"}}, "read it: a document]"],
        [{"type": "search_result", "title": "T", "source": "S", "content": text}, "T\nS\nwords"],
        [{"type": "tool_reference", "tool_name": "read"}, "The tool read is available."],
        [{"type": "image", "source": {"type": "base64", "data": "AAAA"}}, "read it: an image]"],
        [{"type": "image", "source": {"type": "file", "file_id": "f"}}, "an image that is stored elsewhere"],
        [{"type": "container_upload", "file_id": "f"}, "read it: a file]"],
        [{"type": "browser_state", "tabs": [{"title": "T"}]}, r#"[browser_state: {"tabs":[{"title":"T"}]}]"#],
        [{"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Q"}}, r#"{"query":"Q"}"#],
        [{"type": "web_search_tool_result", "tool_use_id": "s", "content": found}, r#""title":"T","url":"u"}]"#],
        [{"type": "bash_code_execution_tool_result", "content": {"stdout": "out"}}, r#""stdout":"out""#],
        [{"type": "compaction", "content": "summary"}, "summary"],
        [{"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,77u/d29yZHM="}, "a.txt\nwords"],
        [{"type": "file", "file": {"filename": "a.pdf", "file_data": "JVBERi0xLjQK"}}, "read it: a file that is not UTF-8 text a.pdf]"],
        [{"type": "input_audio", "input_audio": {"data": "AAAA"}}, "read it: audio]"],
        [{"type": "yet_to_come"}, "a part of the type yet_to_come"],
    ]);
    let message = |role, content: Value| json!({"role": role, "content": content});
    for (block, shown) in rows(&blocks) {
        let result = json!([{"type": "tool_result", "tool_use_id": "t", "content": [block]}]);
        for messages in [
            json!([message("user", result)]),
            json!([message("user", json!([block])), message("assistant", "a".into()), message("user", "b".into())]),
        ] {
            live.whole(MESSAGES, &json!({"messages": messages}), "");
            assert!(live.prompt().contains(shown.trim_end()), "{}", live.prompt());
        }
    }
    let question = json!({"messages": [message("user", json!([pdf]))]});
    live.client.post(MESSAGES, &question).assert_error(400, "`messages[0].content[0]` is \"a document a.pdf\"");
    live.whole(MESSAGES, &merged(&question, json!({"tools": [{"name": "read"}]})), "");
    assert!(live.prompt().contains("a document a.pdf]"));
}

#[test]
fn a_failed_result_says_so() {
    let live = Live::start();
    let result = |extra| merged(&json!({"type": "tool_result", "content": "no file"}), extra);
    let results = [json!({"is_error": true}), json!({"is_error": false}), json!({"status": "failed"})].map(result);
    live.whole(MESSAGES, &json!({"messages": [{"role": "user", "content": results}]}), "");
    assert_eq!(live.turns(), "tool\nError: no file|tool\nno file|tool\nError: no file|assistant\n");
}

#[test]
fn hosted_tools_are_skipped_and_a_request_for_one_is_told_so() {
    let live = Live::start();
    let search = json!({"type": "web_search_20250305", "name": "web_search"});
    let request = |extra| merged(&json!({"messages": [{"role": "user", "content": "Hi"}]}), extra);
    live.whole(
        MESSAGES,
        &request(json!({"tools": [search], "tool_choice": {"type": "tool", "name": "web_search"}})),
        "No.",
    );
    assert!(live.turns().starts_with("system\nThese tools are not available here: web_search."), "{}", live.turns());
    let finder = json!({"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"});
    let tools =
        json!([search, finder, {"name": "late", "defer_loading": true}, {"type": "bash_20250124", "name": "bash"}]);
    live.whole(MESSAGES, &request(json!({"tools": tools})), "");
    let prompt = live.prompt();
    assert!(prompt.contains("\"late\"") && prompt.contains("\"restart\"") && !prompt.contains("search"), "{prompt}");
}

#[test]
fn system_messages_change_the_tools_and_can_be_cleared() {
    let live = Live::start();
    let added = json!({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "new"}}});
    let removed = json!({"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}});
    let messages = json!([
        {"role": "user", "content": "a"},
        {"role": "system", "content": "once", "clear_at": "next_user_message"},
        {"role": "system", "content": [added, removed]},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]);
    let request =
        json!({"messages": messages, "tools": [{"name": "old"}], "tool_choice": {"type": "any"}, "temperature": 0});
    let reply = live.whole(MESSAGES, &request, "<tool_call>\n<function=old>\n</function>\n</tool_call>");
    assert_eq!(reply["content"][0]["name"], "new");
    assert!(live.turns().ends_with("|user\na|assistant\nb|user\nc|assistant\n"), "{}", live.turns());
}

#[test]
fn allowed_tools_limit_the_calls_but_not_the_prompt() {
    let live = Live::start();
    let call = "<tool_call>\n<function=a>\n</function>\n</tool_call>";
    let flat = |name| json!({"type": "function", "name": name});
    let nested = |name| json!({"type": "function", "function": {"name": name}});
    for mode in ["auto", "required"] {
        let base = json!({"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "enable_thinking": false, "temperature": 0});
        let choice = json!({"type": "allowed_tools", "mode": mode, "tools": [flat("b")]});
        let request = merged(&base, json!({"tools": [flat("a"), flat("b")], "tool_choice": choice}));
        assert_eq!(live.whole(RESPONSES, &request, call)["output"][0]["name"], "b");
        let choice = json!({"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [nested("b")]}});
        let request = merged(&base, json!({"tools": [nested("a"), nested("b")], "tool_choice": choice}));
        let reply = live.whole("/v1/chat/completions", &request, call);
        assert_eq!(reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"], "b");
        assert!(live.prompt().contains("\"a\""));
    }
}

#[test]
fn a_custom_tool_of_chat_gets_its_text() {
    let live = Live::start();
    let tools = json!([{"type": "custom", "custom": {"name": "patch"}}]);
    let request = json!({"messages": [{"role": "user", "content": "Hi"}], "tools": tools});
    let output = "</think><function=patch><parameter=input>a\"</parameter></function>";
    let message = &live.whole("/v1/chat/completions", &request, output)["choices"][0]["message"];
    assert_eq!(message["tool_calls"][0]["custom"], json!({"name": "patch", "input": "a\""}));
    let chunks = live.streamed("/v1/chat/completions", &request, output);
    assert_eq!(joined(&chunks, "/choices/0/delta/tool_calls/0/custom/input"), "a\"");
    live.whole("/v1/chat/completions", &json!({"messages": [message]}), "</think>");
    assert!(live.prompt().contains(r#"<function=patch>{"input": "a\""}"#));
}

#[test]
fn every_item_is_shown_in_its_turn() {
    let live = Live::start();
    let tools = json!([{"type": "function", "name": "late"}]);
    let items = json!([
        [{"type": "additional_tools", "role": "developer", "tools": tools}, "\"late\""],
        [{"type": "tool_search_call", "call_id": "c", "arguments": {"query": "Q"}}, r#"<function=tool_search>{"query": "Q"}"#],
        [{"type": "tool_search_output", "call_id": "c", "tools": tools}, "tool\nTools found: [\"late\"]"],
        [{"type": "configuration_update", "reasoning": {"effort": "low"}, "tools": {"add": tools}}, "|effort low"],
        [{"type": "web_search_call", "id": "w", "action": {"query": "Q"}}, "assistant\n[web_search_call: {\"action\""],
        [{"type": "image_generation_call", "result": "A".repeat(9000), "status": "completed"}, r#"{"status":"completed"}"#],
        [{"type": "local_shell_call", "call_id": "c", "action": {"command": ["ls"]}}, r#"<function=local_shell>{"command""#],
        [{"type": "local_shell_call_output", "id": "c", "output": "out"}, "tool\nout|"],
        [{"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "out"}]}, r#"{"stdout":"out"}"#],
        [{"type": "apply_patch_call_output", "call_id": "c", "status": "failed"}, "failed"],
        [{"type": "computer_call_output", "call_id": "c", "output": {"type": "computer_screenshot", "file_id": "f"}}, "an image"],
        [{"type": "mcp_call", "name": "n", "output": "out"}, r#""output":"out""#],
        [{"type": "compaction", "encrypted_content": "x"}, "an encrypted summary"],
        [{"type": "current_time_reminder", "current_time": "noon"}, "noon"],
        [{"type": "item_reference", "id": "msg_lost"}, "no longer available"],
    ]);
    for (item, shown) in rows(&items) {
        live.whole(RESPONSES, &json!({"input": [item, {"role": "user", "content": "Go on"}]}), "</think>");
        assert!(live.turns().contains(shown), "{}", live.turns());
    }
    let finder = json!({"type": "tool_search", "execution": "client", "parameters": read_schema()});
    let output = "</think><function=tool_search><parameter=limit>2</parameter></function>";
    let item = &live.whole(RESPONSES, &json!({"input": "Hi", "tools": [finder]}), output)["output"][0];
    assert_eq!(
        json!([item["type"], item["execution"], item["arguments"]]),
        json!(["tool_search_call", "client", {"limit": 2}])
    );
}

#[test]
fn stored_responses_and_their_items_can_be_named() {
    let live = Live::start();
    let first = live.whole(RESPONSES, &json!({"instructions": "Once", "input": "a"}), "Hm</think>b");
    let user = |text| json!({"role": "user", "content": text});
    let references = json!([user("a"), {"type": "item_reference", "id": first["output"][0]["id"]}, {"id": first["output"][1]["id"]}, user("c")]);
    for request in [json!({"input": references}), json!({"input": "c", "previous_response_id": first["id"]})] {
        live.whole(RESPONSES, &request, "</think>d");
        assert_eq!(live.turns(), "user\na|assistant\n<think>Hm</think>b|user\nc|assistant\n<think>\n");
    }
    let unstored = live.whole(RESPONSES, &json!({"input": "a", "store": false}), "</think>b");
    live.client
        .post(RESPONSES, &json!({"input": "c", "previous_response_id": unstored["id"]}))
        .assert_error(400, "no stored response");
}
