//! Tool definitions and the choice among them.

use serde_json::{Map, Value, json};

use super::fields::Fields;
use super::parameters::refuse;
use crate::error::ApiError;
use crate::prompt::Conversation;

const MAX_TOOLS: usize = 1024;
const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MAX_NAME_BYTES: usize = 256;

/// Checks a definition whose JSON Schema is under `schema_key`.
pub fn check_tool(tool: &Fields, schema_key: &str) -> Result<(), ApiError> {
    let name = tool.required_text("name")?;
    // The name has to survive being written between the tags of a call.
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(['<', '>', '\n']) {
        return Err(tool.error("name", format!("must be 1 to {MAX_NAME_BYTES} bytes, without <, > or a newline")));
    }
    tool.text("description")?;
    tool.object(schema_key)?;
    if tool.get(schema_key).is_some_and(|schema| schema.to_string().len() > MAX_SCHEMA_BYTES) {
        return Err(tool.error(schema_key, format!("is over the limit of {} KiB", MAX_SCHEMA_BYTES >> 10)));
    }
    refuse(tool, "strict", &["false"])
}

/// A definition in the shape that templates expect.
pub fn function_tool(name: &str, description: Option<&str>, parameters: Option<&Value>) -> Value {
    let mut function = Map::from_iter([("name".into(), name.into())]);
    function.extend(description.map(|text| ("description".into(), text.into())));
    function.extend(parameters.map(|schema| ("parameters".into(), schema.clone())));
    json!({"type": "function", "function": function})
}

/// Puts `tools` into the conversation, with the request's `tool_choice` and its limit on parallel calls.
pub fn offer(fields: &Fields, tools: Vec<Value>, conversation: &mut Conversation) -> Result<(), ApiError> {
    if tools.len() > MAX_TOOLS {
        return Err(fields.error("tools", format!("has {} entries; the limit is {MAX_TOOLS}", tools.len())));
    }
    conversation.tools = tools;
    conversation.single_call = fields.flag("parallel_tool_calls")? == Some(false);
    let choice = match fields.get("tool_choice") {
        None => "auto",
        Some(Value::String(word)) => word,
        Some(_) => {
            let choice = fields.object("tool_choice")?.ok_or_else(|| fields.missing("tool_choice"))?;
            conversation.single_call |= choice.flag("disable_parallel_tool_use")? == Some(true);
            choice.required_text("type")?
        }
    };
    conversation.forbid_calls = match choice {
        "auto" => false,
        "none" => true,
        other => return Err(fields.unexpected("tool_choice", other, "auto or none: it cannot force a call")),
    };
    Ok(())
}
