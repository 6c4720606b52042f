//! A conversation as every API describes it, and its tidying into a shape that templates accept.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::definitions::Tags;
use crate::effort::Effort;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

impl Role {
    pub fn named(name: &str) -> Option<Role> {
        Some(match name {
            "system" | "developer" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "tool" => Role::Tool,
            _ => return None,
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// In order of their offsets.
    pub attachments: Vec<Attachment>,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// The call that a tool message answers.
    pub call_id: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Message { role, content: content.into(), ..Message::default() }
    }

    /// Adds the content of `other`, with its attachments.
    pub fn append(&mut self, other: &Message) {
        let moved = |part: &Attachment| Attachment { offset: part.offset + self.content.len(), ..part.clone() };
        self.attachments.extend(Vec::from_iter(other.attachments.iter().map(moved)));
        self.content += &other.content;
    }

    pub(crate) fn join(&mut self, other: &Message) {
        self.content += "\n\n";
        self.append(other);
    }

    /// Replaces the attachments that `is_left_out` picks by a line that tells the model so.
    pub(crate) fn leave_out(&mut self, mut is_left_out: impl FnMut(&Attachment) -> bool) {
        let (old, mut start) = (std::mem::take(&mut self.content), 0);
        for attachment in std::mem::take(&mut self.attachments) {
            self.content += &old[std::mem::replace(&mut start, attachment.offset)..attachment.offset];
            if !is_left_out(&attachment) {
                self.attachments.push(Attachment { offset: self.content.len(), ..attachment });
                continue;
            }
            let what = if let Source::Unreadable(what) = &attachment.source { what } else { "an image" };
            if !self.content.is_empty() && !self.content.ends_with('\n') {
                self.content.push('\n');
            }
            self.content += &format!("[Left out, because you cannot read it: {what}]\n");
        }
        self.content += &old[start..];
    }
}

/// A part of a message that is not text.
#[derive(Clone, Debug)]
pub struct Attachment {
    /// How many bytes of the message's text come before it.
    pub offset: usize,
    /// What an error calls it.
    pub name: String,
    pub source: Source,
}

#[derive(Clone, Debug)]
pub enum Source {
    /// An image from a client, and so subject to `sinter_media::Sources`.
    Url(Arc<str>),
    /// The bytes of an image's file.
    File(Arc<[u8]>),
    /// Something that no model here can read, described as in "a PDF document".
    Unreadable(String),
}

#[derive(Clone, Debug)]
pub struct Call {
    pub id: Option<String>,
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl Call {
    /// Arguments that are not an object, or the text of one, count as none: one bad turn must not fail all later ones.
    pub fn new(id: Option<&str>, name: &str, arguments: Option<&Value>) -> Self {
        let arguments = match arguments {
            Some(Value::Object(map)) => map.clone(),
            Some(Value::String(text)) => serde_json::from_str(text).unwrap_or_default(),
            _ => Map::new(),
        };
        Call { id: id.map(Into::into), name: name.into(), arguments }
    }
}

/// Whatever the choice, the tools stay in the prompt, which keeps its prefix.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// Each is `{type: "function", function: {name, description, parameters}}`, with its keys in the client's order.
    pub tools: Vec<Value>,
    /// The names of those whose arguments are held to their schemas.
    pub strict_tools: HashSet<String>,
    pub tool_choice: ToolChoice,
    /// If given, only the tools with these names may be called.
    pub allowed_tools: Option<HashSet<String>>,
    pub single_call: bool,
    pub effort: Option<Effort>,
    pub thinking: Option<bool>,
    /// Thinking is off unless the request or the operator switches it on.
    pub thinks_only_if_asked: bool,
    pub thinking_budget: Option<usize>,
    /// The reply continues a final assistant message that has no calls, instead of starting a turn.
    pub continues: bool,
    /// The client's own template variables.
    pub variables: Map<String, Value>,
}

/// Leaves at most one system message, at the top, and tool results in the order of their calls. A later system
/// message stays where it is, as the user's, because moving it would change the prefix that earlier turns computed.
pub fn tidy(messages: &[Message], reasoning: Option<&Tags>) -> Vec<Message> {
    let mut tidied: Vec<Message> = Vec::with_capacity(messages.len());
    // Whether the last message stands for system messages alone.
    let mut is_late_system = false;
    for message in messages {
        match (message.role, tidied.last_mut()) {
            (Role::System, Some(last)) if matches!(last.role, Role::System | Role::User) => last.join(message),
            (Role::System, Some(_)) => {
                tidied.push(Message { role: Role::User, ..message.clone() });
                is_late_system = true;
            }
            // Some templates refuse two user messages in a row.
            (Role::User, Some(last)) if is_late_system => last.join(message),
            // A result has to follow its call, or the results before it.
            (Role::Tool, _) if is_late_system => tidied.insert(tidied.len() - 1, message.clone()),
            (Role::Assistant, _) => tidied.push(split_inline_reasoning(message.clone(), reasoning)),
            _ => tidied.push(message.clone()),
        }
        is_late_system &= matches!(message.role, Role::System | Role::Tool);
    }
    for turn in tidied.chunk_by_mut(|_, next| next.role == Role::Tool) {
        if let [caller, results @ ..] = turn {
            sort_results(&caller.calls, results);
        }
    }
    tidied
}

fn split_inline_reasoning(mut message: Message, tags: Option<&Tags>) -> Message {
    let inline = tags.and_then(|tags| message.content.trim_start().strip_prefix(&tags.open)?.split_once(&tags.close));
    if let (None, true, Some((reasoning, content))) = (&message.reasoning, message.attachments.is_empty(), inline) {
        (message.reasoning, message.content) = (Some(reasoning.trim().into()), content.trim_start_matches('\n').into());
    }
    message
}

/// Prompts hold no call ids, so only its place says which call a result answers.
fn sort_results(calls: &[Call], results: &mut [Message]) {
    let places: HashMap<_, _> =
        calls.iter().enumerate().filter_map(|(place, call)| Some((call.id.as_ref()?, place))).collect();
    let place = |result: &Message| places.get(result.call_id.as_ref()?).copied();
    if results.iter().all(|result| place(result).is_some()) {
        results.sort_by_key(place);
    }
}
