//! What a template needs of calls and tools. Templates of one family differ in this, so it is found by trying.

use serde_json::{Map, Value, json};

use crate::template::Template;

#[derive(Clone, Copy, Default)]
pub struct Habits {
    /// A call's arguments must be the text of their JSON.
    pub arguments_as_text: bool,
    /// Calls are shown only if their message's content is null.
    pub calls_alone: bool,
    /// A tool must have a description and parameters.
    whole_tools: bool,
}

impl Habits {
    pub fn of(template: &Template) -> Habits {
        let ways = [(false, false), (true, false), (false, true), (true, true)];
        let mut ways = ways.into_iter().flat_map(|(arguments_as_text, calls_alone)| {
            [false, true].map(|whole_tools| Habits { arguments_as_text, calls_alone, whole_tools })
        });
        ways.find(|habits| habits.shown_call(template).is_some()).unwrap_or_default()
    }

    /// A prompt with a call in it, if the template shows calls.
    pub fn shown_call(self, template: &Template) -> Option<String> {
        let (id, word) = ("call00000", "xylophone");
        let arguments = json!({"a": word});
        let arguments = if self.arguments_as_text { arguments.to_string().into() } else { arguments };
        let call = json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}});
        let messages = json!([
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": (!self.calls_alone).then_some(""), "tool_calls": [call]},
            {"role": "tool", "content": "Done", "tool_call_id": id},
        ]);
        let tools = json!([self.tool(json!({"type": "function", "function": {"name": "f"}}))]);
        let variables = Map::from_iter([("messages".into(), messages), ("tools".into(), tools)]);
        template.render(&variables).ok().filter(|prompt| prompt.contains(word))
    }

    pub fn tool(self, tool: Value) -> Value {
        if self.whole_tools { completed(tool) } else { tool }
    }
}

fn completed(mut tool: Value) -> Value {
    if let Some(function) = tool.get_mut("function").and_then(Value::as_object_mut) {
        for (key, empty) in [("description", json!("")), ("parameters", json!({"type": "object", "properties": {}}))] {
            if function.get(key).is_none_or(Value::is_null) {
                function.insert(key.into(), empty);
            }
        }
    }
    tool
}
