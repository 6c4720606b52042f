//! Tool definitions and the choice among them.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::{Map, Value, json};
use sinter_chat::{Conversation, Fields, Message, RequestError, Role, ToolChoice, quoted};

const MAX_TOOLS: usize = 1024;
pub const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MAX_NAME_BYTES: usize = 256;

/// The one parameter that carries a custom tool's free text.
pub const CUSTOM_INPUT: &str = "input";

pub fn read_schema<'a>(fields: &Fields<'a>, key: &str) -> Result<Option<&'a Value>, RequestError> {
    fields.object(key)?;
    match fields.get(key) {
        Some(schema) if schema.to_string().len() > MAX_SCHEMA_BYTES => {
            Err(fields.error(key, format!("is over the limit of {} KiB", MAX_SCHEMA_BYTES >> 10)))
        }
        schema => Ok(schema),
    }
}

/// Checks a definition whose JSON Schema is under `schema_key`, and returns whether it is strict.
pub fn check_tool(tool: &Fields, schema_key: &str) -> Result<bool, RequestError> {
    let name = tool.required_text("name")?;
    // The name has to survive being written between the tags of a call.
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(['<', '>', '\n']) {
        return Err(tool.error("name", format!("must be 1 to {MAX_NAME_BYTES} bytes, without <, > or a newline")));
    }
    tool.text("description")?;
    read_schema(tool, schema_key)?;
    Ok(tool.flag("strict")? == Some(true))
}

/// The name under which the prompt shows a tool.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.into(),
    }
}

/// A definition in the shape that templates expect.
pub fn function_tool(name: &str, description: Option<&str>, parameters: Option<&Value>) -> Value {
    let mut function = Map::from_iter([("name".into(), name.into())]);
    function.extend(description.map(|text| ("description".into(), text.into())));
    function.extend(parameters.map(|schema| ("parameters".into(), schema.clone())));
    json!({"type": "function", "function": function})
}

/// A tool that takes free text, as a function. The text's grammar, if it has one, is shown but not enforced.
pub fn custom_tool(name: &str, tool: &Fields) -> Result<Value, RequestError> {
    let mut input = json!({"type": "string"});
    let format = tool.get("format").map(|format| format.get("grammar").unwrap_or(format));
    if let Some(grammar) = format.and_then(|format| format["definition"].as_str()) {
        input["description"] = format!("Text in this grammar:\n{grammar}").into();
    }
    let parameters = json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]});
    Ok(function_tool(name, tool.text("description")?, Some(&parameters)))
}

/// If the model used other parameters, the client gets them all, and can tell it what was wrong.
pub fn custom_input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[CUSTOM_INPUT].as_str().unwrap_or(arguments).into()
}

/// A request's tools, as its list and its messages add and remove them.
#[derive(Default)]
pub struct Toolbox {
    /// In the shape that templates expect.
    definitions: Vec<Value>,
    places: HashMap<String, usize>,
    strict: HashSet<String>,
    /// These stay in the prompt, which keeps its prefix, but may not be called.
    disabled: HashSet<String>,
    /// Tools that the API's own servers would run, such as web search. Agents offer them whatever the server.
    hosted: BTreeSet<String>,
}

impl Toolbox {
    /// Replaces any tool of the same name.
    pub fn add(&mut self, definition: Value, strict: bool) {
        let name = definition["function"]["name"].as_str().unwrap_or_default().to_owned();
        self.disabled.remove(&name);
        _ = if strict { self.strict.insert(name.clone()) } else { self.strict.remove(&name) };
        let place = *self.places.entry(name).or_insert(self.definitions.len());
        self.definitions.splice(place..self.definitions.len().min(place + 1), [definition]);
    }

    pub fn skip(&mut self, hosted: &str) {
        self.hosted.insert(hosted.into());
    }

    pub fn enable(&mut self, name: Option<&str>, enabled: bool) {
        if let Some(name) = name {
            _ = if enabled { self.disabled.remove(name) } else { self.disabled.insert(name.into()) };
        }
    }

    /// Puts the tools into the conversation, with the request's `tool_choice` and its limit on parallel calls.
    pub fn offer(self, fields: &Fields, conversation: &mut Conversation) -> Result<(), RequestError> {
        if self.definitions.len() > MAX_TOOLS {
            return Err(
                fields.error("tools", format!("has {} entries; the limit is {MAX_TOOLS}", self.definitions.len()))
            );
        }
        let mut allowed: HashSet<_> =
            self.places.keys().filter(|name| !self.disabled.contains(*name)).cloned().collect();
        conversation.single_call = fields.flag("parallel_tool_calls")? == Some(false);
        let choice = if fields.get("tool_choice").is_some_and(Value::is_string) {
            None
        } else {
            fields.object("tool_choice")?
        };
        let mut word = choice
            .as_ref()
            .map_or_else(|| fields.text("tool_choice"), |choice| choice.required_text("type").map(Some))?;
        let mut named = None;
        if let Some(choice) = &choice {
            conversation.single_call |= choice.flag("disable_parallel_tool_use")? == Some(true);
            if word == Some("allowed_tools") {
                let nested = choice.object("allowed_tools")?;
                let subset = nested.as_ref().unwrap_or(choice);
                let listed = subset
                    .objects("tools")?
                    .iter()
                    .map(|tool| self.name_in(tool))
                    .collect::<Result<HashSet<_>, _>>()?;
                allowed.retain(|name| listed.contains(name));
                word = subset.text("mode")?;
            } else if !matches!(word, Some("auto" | "none" | "required" | "any")) {
                named = Some(self.name_in(choice)?);
            }
        }
        let wants_hosted = named.as_ref().is_some_and(|name| !self.places.contains_key(name));
        conversation.tool_choice = match (named, word.unwrap_or("auto")) {
            (Some(_), _) if wants_hosted => ToolChoice::Auto,
            (Some(name), _) if allowed.contains(&name) => ToolChoice::Named(name),
            (Some(name), _) => {
                return Err(fields.error("tool_choice", format!("is {}, which was removed", quoted(&name))));
            }
            (_, "required" | "any") if allowed.is_empty() && self.hosted.is_empty() => {
                return Err(fields.error("tool_choice", "requires a call, but there are no tools"));
            }
            (_, "none") => ToolChoice::None,
            (_, "auto" | "required" | "any") if allowed.is_empty() => ToolChoice::None,
            (_, "auto") => ToolChoice::Auto,
            (_, "required" | "any") => ToolChoice::Required,
            (_, other) => {
                return Err(fields.unexpected("tool_choice", other, "auto, none, required or one of the tools"));
            }
        };
        // A request that is made for a hosted tool alone, as an agent's web search is, would get invented results.
        if !self.hosted.is_empty() && (wants_hosted || self.definitions.is_empty()) {
            let names = Vec::from_iter(self.hosted).join(", ");
            let note = format!(
                "These tools are not available here: {names}. If one is needed, say so, and do not invent its results."
            );
            let place = conversation.messages.iter().take_while(|message| message.role == Role::System).count();
            conversation.messages.insert(place, Message::new(Role::System, note));
        }
        conversation.allowed_tools = (allowed.len() < self.definitions.len()).then_some(allowed);
        (conversation.tools, conversation.strict_tools) = (self.definitions, self.strict);
        Ok(())
    }

    /// The name of the tool that a choice refers to, in any API's form.
    fn name_in(&self, choice: &Fields) -> Result<String, RequestError> {
        let kind = choice.required_text("type")?;
        let nested = choice.object(kind)?;
        let chosen = nested.as_ref().unwrap_or(choice);
        let name = match kind {
            "function" | "custom" | "tool" => flat_name(chosen.text("namespace")?, chosen.required_text("name")?),
            hosted => hosted.into(),
        };
        if !self.places.contains_key(&name) && !self.hosted.contains(&name) {
            return Err(chosen.error("name", format!("is {}, which is not among the tools", quoted(&name))));
        }
        Ok(name)
    }
}
