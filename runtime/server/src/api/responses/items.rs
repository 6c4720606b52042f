//! Reads a request's tools and input items into a conversation.

use std::collections::HashMap;

use serde_json::json;
use sinter_chat::{Call, Conversation, Effort, Fields, Message, OutputFormat, RequestError, Role, quoted};

use super::{Origin, Shape};
use crate::api::constraints::read_response_format;
use crate::api::parts::{add_described, add_part, read_content, readable_fields};
use crate::api::tools::{CUSTOM_INPUT, Toolbox, check_tool, custom_tool, flat_name, function_tool};

const TOOL_SEARCH: &str = "tool_search";

pub struct Reader {
    pub conversation: Conversation,
    /// An item can change what the content must be.
    pub format: Option<OutputFormat>,
    pub toolbox: Toolbox,
    pub origins: HashMap<String, Origin>,
}

impl Reader {
    /// Reads the list under `key`, and returns the names of its tools. One that an earlier list had is replaced.
    pub fn read_tools(
        &mut self,
        parent: &Fields,
        key: &str,
        namespace: Option<&str>,
    ) -> Result<Vec<String>, RequestError> {
        let (mut names, mut seen) = (Vec::new(), std::collections::HashSet::new());
        for tool in parent.objects(key)? {
            let (shape, name) = match tool.required_text("type")? {
                "function" => (Shape::Function, tool.required_text("name")?),
                "custom" => (Shape::Custom, tool.required_text("name")?),
                TOOL_SEARCH if tool.text("execution")? == Some("client") => (Shape::Search, TOOL_SEARCH),
                "namespace" if namespace.is_some() => {
                    return Err(tool.error("type", "is a namespace inside a namespace"));
                }
                "namespace" => {
                    check_tool(&tool, "parameters")?;
                    names.extend(self.read_tools(&tool, "tools", tool.text("name")?)?);
                    continue;
                }
                hosted => {
                    self.toolbox.skip(hosted);
                    continue;
                }
            };
            let strict = shape != Shape::Search && check_tool(&tool, "parameters")?;
            let flat = flat_name(namespace, name);
            if !seen.insert(flat.clone()) {
                return Err(tool.error("name", format!("is {}, as an earlier tool's is", quoted(name))));
            }
            let definition = match shape {
                Shape::Custom => custom_tool(&flat, &tool)?,
                _ => function_tool(&flat, tool.text("description")?, tool.get("parameters")),
            };
            self.toolbox.add(definition, strict);
            self.origins
                .insert(flat.clone(), Origin { name: name.into(), namespace: namespace.map(Into::into), shape });
            names.push(flat);
        }
        Ok(names)
    }

    pub fn read_item(&mut self, item: &Fields) -> Result<(), RequestError> {
        let (kind, call_id) = (item.text("type")?.unwrap_or("message"), item.text("call_id")?);
        let result = |message: Message| Message { call_id: call_id.map(Into::into), ..message };
        match kind {
            "message" => {
                let role = item.required_text("role")?;
                match Role::named(role).filter(|role| *role != Role::Tool) {
                    Some(Role::Assistant) => self.assistant().append(&read_content(item, "content", Role::Assistant)?),
                    Some(role) => self.push(read_content(item, "content", role)?),
                    None => return Err(item.unexpected("role", role, "system, developer, user or assistant")),
                }
            }
            "reasoning" => {
                let text = item.content("content", "")?;
                let text = if text.is_empty() { item.content("summary", "\n\n")? } else { text };
                *self.assistant().reasoning.get_or_insert_default() += &text;
            }
            "function_call" | "custom_tool_call" => {
                let arguments = match kind {
                    "function_call" => item.get("arguments").cloned(),
                    _ => Some(json!({CUSTOM_INPUT: item.required_text("input")?})),
                };
                let name = flat_name(item.text("namespace")?, item.required_text("name")?);
                self.assistant().calls.push(Call::new(call_id, &name, arguments.as_ref()));
            }
            "additional_tools" => _ = self.read_tools(item, "tools", None)?,
            "tool_search_output" => {
                let names = self.read_tools(item, "tools", None)?;
                if call_id.is_some() {
                    self.push(result(Message::new(Role::Tool, format!("Tools found: {}", json!(names)))));
                }
            }
            "configuration_update" => self.update(item)?,
            "compaction_trigger" => {}
            // Only the store can resolve these, and it has lost what they named.
            "item_reference" if item.required_text("id")?.starts_with("rs_") => {}
            "item_reference" => self.assistant().content += "[An earlier item is no longer available.]\n",
            "compaction" | "current_time_reminder" | "reasoning_deadline" | "mcp_approval_response" => {
                let mut note = Message::new(Role::System, "");
                add_part(item, &mut note)?;
                self.push(note);
            }
            _ if kind.ends_with("_output") && item.get("output").is_some() => {
                self.push(result(read_content(item, "output", Role::Tool)?));
            }
            _ if kind.ends_with("_output") => {
                let mut output = result(Message::new(Role::Tool, ""));
                add_described(kind, item, &mut output);
                self.push(output);
            }
            // A call of a tool that the client runs, such as a shell, is followed by an item with its output.
            _ if call_id.is_some() => {
                let given = ["arguments", "action", "operation"].into_iter().find_map(|key| item.get(key)).cloned();
                let arguments = given.unwrap_or_else(|| readable_fields(item).into());
                self.assistant().calls.push(Call::new(call_id, kind.trim_end_matches("_call"), Some(&arguments)));
            }
            _ => add_described(kind, item, self.assistant()),
        }
        Ok(())
    }

    fn update(&mut self, item: &Fields) -> Result<(), RequestError> {
        if let Some(reasoning) = item.object("reasoning")?
            && let Some(word) = reasoning.text("effort")?
        {
            self.conversation.effort = Some(Effort::named(word, &reasoning.path("effort"))?);
        }
        if let Some(text) = item.object("text")? {
            self.format = read_response_format(text.required_object("format")?)?;
        }
        let Some(tools) = item.object("tools")? else { return Ok(()) };
        if tools.get("replace").is_some() {
            self.toolbox = Toolbox::default();
        }
        self.read_tools(&tools, "replace", None)?;
        self.read_tools(&tools, "add", None)?;
        for removed in tools.objects("remove")? {
            let namespace = removed.text("namespace")?;
            self.toolbox.enable(removed.text("name")?.map(|name| flat_name(namespace, name)).as_deref(), false);
        }
        Ok(())
    }

    fn push(&mut self, message: Message) {
        self.conversation.messages.push(message);
    }

    /// Adjacent reasoning, text and calls form one turn.
    fn assistant(&mut self) -> &mut Message {
        if self.conversation.messages.last().is_none_or(|last| last.role != Role::Assistant) {
            self.push(Message::new(Role::Assistant, ""));
        }
        let last = self.conversation.messages.len() - 1;
        &mut self.conversation.messages[last]
    }
}
