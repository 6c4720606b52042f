//! OpenAI's Responses.

use serde_json::{Value, json};

use super::harness::*;

const PATH: &str = "/v1/responses";

fn request(extra: Value) -> Value {
    let tools = json!([{"type": "function", "name": "read", "parameters": read_schema(), "strict": false}]);
    merged(&json!({"input": "Hi", "tools": tools, "store": false, "include": ["reasoning.encrypted_content"]}), extra)
}

fn done_items(events: &[Value]) -> Value {
    events
        .iter()
        .filter(|event| event["type"] == "response.output_item.done")
        .map(|event| event["item"].clone())
        .collect()
}

#[test]
fn items_stream_in_order_and_come_back_as_one_turn() {
    let live = Live::start();
    let events = live.streamed(PATH, &request(json!({})), TWO_CALLS);
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    let mut order: Vec<_> = events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]).collect();
    order.dedup();
    let text = |kind| {
        format!("output_item.added content_part.added {kind}.delta {kind}.done content_part.done output_item.done")
    };
    let call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    let expected =
        format!("created in_progress {} {} {call} {call} completed", text("reasoning_text"), text("output_text"));
    assert_eq!(order.join(" "), expected);
    let output = &events.last().unwrap()["response"]["output"];
    assert_eq!(&done_items(&events), output);
    assert_eq!(output[0]["content"], json!([{"type": "reasoning_text", "text": "Plan."}]));
    assert_eq!(output[2]["arguments"], FIRST_ARGUMENTS);
    assert_eq!(joined(events.iter().filter(|event| event["item_id"] == output[2]["id"]), "/delta"), FIRST_ARGUMENTS);

    let result = |index: usize| json!({"type": "function_call_output", "call_id": output[index]["call_id"], "output": index.to_string()});
    let user = json!({"role": "user", "content": [{"type": "input_text", "text": "Hi"}]});
    let input = json!([user, output[0], output[1], output[3], result(3)]);
    let reply = live.whole(PATH, &json!({"instructions": "Be good.", "input": input}), "</think>Done");
    let expected = "system\nBe good.|user\nHi|assistant\n<think>Plan.</think>On it.\
        <function=read>{}|tool\n3|assistant\n<think>\n";
    assert_eq!(live.turns(), expected);
    assert_eq!((&reply["status"], &reply["output"][0]["content"][0]["text"]), (&json!("completed"), &json!("Done")));
}

#[test]
fn namespaced_and_custom_tools_return_as_they_were_offered() {
    let live = Live::start();
    let tools = json!([
        {"type": "web_search"},
        {"type": "namespace", "name": "mcp__files__", "tools": [{"type": "function", "name": "read"}]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: LINE"}},
    ]);
    let output = "</think><function=mcp__files__read></function>\n\
        <function=patch><parameter=input>\n12\n\n</parameter></function>";
    let items = done_items(&live.streamed(PATH, &request(json!({"tools": tools})), output));
    assert!(live.prompt().contains("\"name\": \"mcp__files__read\"") && live.prompt().contains("start: LINE"));
    assert_eq!(json!([items[0]["name"], items[0]["namespace"]]), json!(["read", "mcp__files__"]));
    assert_eq!(json!([items[1]["type"], items[1]["input"]]), json!(["custom_tool_call", "12\n"]));
    live.whole(PATH, &json!({"input": items}), "</think>");
    assert!(live.prompt().contains("<function=mcp__files__read>{}<function=patch>{\"input\": \"12\\n\"}"));
}

#[test]
fn an_unfinished_call_is_never_done() {
    let events = Live::start().streamed(PATH, &request(json!({})), CUT_CALL);
    assert_eq!(joined(done_items(&events).as_array().unwrap(), "/type"), "reasoning");
    let last = events.last().unwrap();
    assert_eq!(last["type"], "response.incomplete");
    assert_eq!(last["response"]["incomplete_details"]["reason"], "max_output_tokens");
}

#[test]
fn overflow_is_an_event_and_other_faults_are_statuses() {
    let live = Live::start();
    let too_long = request(json!({"input": "7".repeat(CONTEXT_TOKENS)}));
    live.client.post(PATH, &too_long).assert_error(400, "prompt is too long");
    let last = live.streamed(PATH, &too_long, "").pop().unwrap();
    assert_eq!(
        json!([last["type"], last["response"]["error"]["code"]]),
        json!(["response.failed", "context_length_exceeded"])
    );
    for (extra, cause) in [
        (json!({"previous_response_id": "resp_1"}), "`previous_response_id`"),
        (json!({"background": true}), "`background`"),
        (json!({"text": {"format": {"type": "json_schema"}}}), "`text.format.schema`"),
        (json!({"input": [{"type": "item_reference"}]}), "`input[0].id` is required"),
    ] {
        live.client.post(PATH, &request(extra)).assert_error(400, cause);
    }
}

#[test]
fn a_chain_of_stored_responses_gives_the_prompt_of_the_whole_conversation() {
    let (live, stored) = (Live::start(), |extra| merged(&request(json!({"store": true})), extra));
    let events = live.streamed(PATH, &stored(json!({"instructions": "Old."})), TWO_CALLS);
    let first = &events.last().unwrap()["response"];
    let result =
        |at: usize| json!({"type": "function_call_output", "call_id": first["output"][at]["call_id"], "output": "r"});
    let results = json!([result(2), result(3)]);
    let second = live.whole(PATH, &stored(json!({"previous_response_id": first["id"], "input": results})), "</think>B");
    live.whole(PATH, &stored(json!({"previous_response_id": second["id"], "input": "More"})), "</think>");
    let chained = live.prompt();
    let user = |text| json!([{"role": "user", "content": text}]);
    let parts = [&user("Hi"), &first["output"], &results, &second["output"], &user("More")];
    let whole = Vec::from_iter(parts.into_iter().flat_map(|items| items.as_array().unwrap()));
    live.whole(PATH, &request(json!({"input": whole})), "</think>");
    assert_eq!(chained, live.prompt());
}

#[test]
fn stored_items_count_against_the_limit_on_json_values() {
    let live = Live::start();
    let padded = json!({"input": [{"role": "user", "content": "Hi", "extra": vec![0; 200_000]}]});
    let reference = json!({"type": "item_reference", "id": live.whole(PATH, &padded, "</think>")["id"]});
    live.client.post(PATH, &json!({"input": vec![reference; 11]})).assert_error(400, "stored JSON values");
}
