//! From a conversation to the text of its prompt.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::calls;
use super::habits::Habits;
use crate::conversation::{Call, Conversation, Message, Role};
use crate::definitions::{ChatFormat, Tags};
use crate::effort::Effort;
use crate::error::{Error, RequestError};
use crate::python;
use crate::shield::{CURSOR, Shield};
use crate::template::Template;

const EFFORT: &str = "reasoning_effort";
const THINKING: &str = "enable_thinking";
const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

pub struct Renderer {
    template: Template,
    /// The template for conversations that have tools, if that is another one.
    tool_template: Option<Template>,
    /// The format's own text for the tools, if the template does not show them.
    tool_listing: Option<Template>,
    habits: Habits,
    pub(super) format: Arc<ChatFormat>,
    /// The efforts that the template accepts, in rising order.
    levels: Vec<(Effort, &'static str)>,
    defaults: Map<String, Value>,
    /// Whether the operator's defaults name the thinking switch themselves, and not through an effort.
    defaults_switch_thinking: bool,
}

/// What stays text in each kind of message. Each has the spellings of the one before it.
pub struct Shields {
    /// Control tokens. A system message may use the other tags, to show the model how to write them.
    controls: Shield,
    /// The reasoning's tags, at which templates cut earlier replies.
    reasoning: Shield,
    /// The template's own tags, with which a tool's result could forge another. A client that sends no tools may be
    /// writing those by hand.
    markup: Shield,
}

/// The state of the assistant's turn at the end of a prompt, where the model takes over.
#[derive(Debug, Default)]
pub struct Handover {
    /// The prompt ends inside the reasoning.
    pub reasoning: bool,
    /// The template knows reasoning, and leaves it to the model to open.
    pub may_reason: bool,
    pub thinking_is_off: bool,
    /// The reasoning or the content that the client has begun.
    pub prefill: String,
    /// The markup that opens that content.
    pub markup: String,
}

impl Renderer {
    pub fn new(template: Template, tool_template: Option<Template>, format: Arc<ChatFormat>) -> Result<Self, Error> {
        let is_listed =
            |name: &str| format.prompt.efforts.as_ref().is_none_or(|all| all.iter().any(|word| word == name));
        let known =
            |(_, name): &(Effort, &str)| is_listed(name) && template.mentions(EFFORT) && template.accepts(EFFORT, name);
        let levels = Effort::LEVELS.into_iter().filter(known).collect();
        let for_tools = tool_template.as_ref().unwrap_or(&template);
        let listing = format.prompt.tools.as_ref().filter(|_| !for_tools.mentions("tools"));
        let tool_listing = (listing.map(|source| Template::compile(source, &[])).transpose())
            .map_err(|cause| Error(format!("the chat format's `prompt.tools` does not compile: {cause}")))?;
        let habits = Habits::of(for_tools);
        Ok(Renderer {
            template,
            tool_template,
            tool_listing,
            habits,
            format,
            levels,
            defaults: Map::new(),
            defaults_switch_thinking: false,
        })
    }

    /// Whether the template writes calls in a way that the format does not read.
    pub fn has_foreign_calls(&self) -> bool {
        let (shown, calls) =
            (self.habits.shown_call(self.tool_template.as_ref().unwrap_or(&self.template)), &self.format.calls);
        shown.is_some_and(|prompt| !calls.is_bare() && !calls.open.iter().any(|tag| prompt.contains(tag)))
    }

    pub fn set_defaults(&mut self, variables: &Map<String, Value>) -> Result<(), RequestError> {
        self.defaults = self.with_effort_mapped(variables)?;
        self.defaults_switch_thinking = variables.get(THINKING).is_some_and(Value::is_boolean);
        Ok(())
    }

    pub fn reasoning_tags(&self) -> Option<&Tags> {
        self.format.reasoning.as_ref()
    }

    /// `added` are the spellings of the tokenizer's added tokens.
    pub fn shields<'a>(&self, controls: &Shield, added: impl Iterator<Item = &'a str>) -> Shields {
        let tags = self.reasoning_tags().into_iter().flat_map(|tags| [tags.open.clone(), tags.close.clone()]);
        let (reasoning, templates) = (controls.with(tags), [Some(&self.template), self.tool_template.as_ref()]);
        let is_tag = |token: &&str| token.starts_with(['<', '[']) && token.ends_with(['>', ']']);
        let markup = added.filter(is_tag).filter(|tag| templates.iter().flatten().any(|own| own.mentions(tag)));
        Shields { controls: controls.clone(), markup: reasoning.with(markup.map(Into::into)), reasoning }
    }

    /// `messages` are the conversation's, tidied. The text still holds the shield's marks.
    pub fn render(
        &self,
        conversation: &Conversation,
        messages: &[Message],
        shields: &Shields,
    ) -> Result<(String, Handover), RequestError> {
        let shield = &shields.controls;
        let uses_tools = !conversation.tools.is_empty() || messages.iter().any(|message| !message.calls.is_empty());
        let template = self.tool_template.as_ref().filter(|_| uses_tools).unwrap_or(&self.template);
        if uses_tools && !template.mentions("tools") && self.tool_listing.is_none() {
            return Err(RequestError::parameter("tools", "cannot be used: this model's chat template has no tools"));
        }
        let is_begun =
            |last: &&Message| conversation.continues && last.role == Role::Assistant && last.calls.is_empty();
        let begun = messages.last().filter(is_begun);
        let begun_reasoning = begun.and_then(|message| self.unfinished_reasoning(message));
        let begun_content = begun.filter(|message| begun_reasoning.is_none() && !message.content.is_empty());

        let mut variables = self.variables(conversation)?;
        if begun_reasoning.is_some() {
            variables.insert(THINKING.into(), true.into());
        }
        if let Some((name, switch)) =
            self.format.prompt.thinking_variable.as_ref().zip(variables.get(THINKING).cloned())
        {
            variables.entry(name).or_insert(switch);
        }
        let thinking_is_off = variables.get(THINKING).is_some_and(|switch| switch == false);
        let mut variables: Map<_, _> =
            variables.iter().map(|(name, value)| (name.clone(), shield.json(value))).collect();
        let history = &messages[..messages.len() - usize::from(begun.is_some())];
        let show = |message: &Message| {
            let for_text = match message.role {
                Role::System => shield,
                Role::Tool => &shields.markup,
                Role::User if uses_tools => &shields.markup,
                Role::User | Role::Assistant => &shields.reasoning,
            };
            self.message(template, message, for_text)
        };
        let mut shown = Vec::from_iter(history.iter().map(show));
        if let Some(message) = begun_content {
            let mut last = show(message);
            last["content"] = (shield.text(&message.content) + CURSOR).into();
            shown.push(last);
        }
        let tools = conversation.tools.iter().map(|tool| self.habits.tool(shield.json(tool))).collect();
        variables.insert("tools".into(), if conversation.tools.is_empty() { Value::Null } else { tools });
        if let Some(listing) = self.tool_listing.as_ref().filter(|_| !conversation.tools.is_empty()) {
            let text = listing.render(&variables).map_err(|cause| RequestError::parameter("tools", cause))?;
            let system = shown.first_mut().filter(|first| first["role"] == Role::System.name());
            match system.map(|system| &mut system["content"]) {
                Some(Value::String(own)) => *own += &format!("\n\n{text}"),
                _ => shown.insert(0, json!({"role": Role::System.name(), "content": text})),
            }
        }
        variables.entry("documents").or_insert(Value::Null);
        variables.insert("messages".into(), shown.into());
        variables.insert("add_generation_prompt".into(), begun_content.is_none().into());
        let mut text = (template.render(&variables))
            .map_err(|cause| RequestError::invalid(format!("the chat template refused the conversation: {cause}")))?;

        let mut handover = Handover { thinking_is_off, ..Handover::default() };
        if let Some(message) = begun_content {
            let dropped = "ends with an assistant message, which this model's chat template does not show";
            text.truncate(text.find(CURSOR).ok_or_else(|| RequestError::parameter("messages", dropped))?);
            handover.prefill = message.content.clone();
            handover.markup = self.format.content.as_ref().map(|tags| tags.answer()).unwrap_or_default();
        } else if let Some(tags) = self.reasoning_tags() {
            let has_messages = self.format.content.is_some();
            handover.reasoning = text.trim_end().ends_with(&tags.open);
            if let Some(reasoning) = begun_reasoning {
                if !std::mem::replace(&mut handover.reasoning, true) {
                    text.extend([tags.open.as_str(), if has_messages { "" } else { "\n" }]);
                }
                text += &shield.text(reasoning);
                handover.prefill = reasoning.into();
            }
            let is_left_open = template.mentions(&tags.close) && !text.trim_end().ends_with(&tags.close);
            handover.may_reason = !handover.reasoning && (has_messages || is_left_open);
        }
        Ok((text, handover))
    }

    /// The reasoning of a message that has not reached its content.
    fn unfinished_reasoning<'a>(&self, message: &'a Message) -> Option<&'a str> {
        let inline = message.content.trim_start().strip_prefix(&self.reasoning_tags()?.open);
        let alone = message.reasoning.as_deref().filter(|text| !text.is_empty() && message.content.is_empty());
        inline.or(alone).map(|text| text.trim_start_matches('\n'))
    }

    /// The operator's defaults, then the request's effort and switch, then its own variables: the later wins.
    fn variables(&self, conversation: &Conversation) -> Result<Map<String, Value>, RequestError> {
        let mut variables = self.defaults.clone();
        if conversation.thinks_only_if_asked && !self.defaults_switch_thinking {
            variables.insert(THINKING.into(), false.into());
        }
        if let Some(effort) = conversation.effort {
            if !conversation.thinks_only_if_asked && !self.defaults_switch_thinking {
                variables.insert(THINKING.into(), true.into());
            }
            self.set_effort(effort, &mut variables);
        }
        if let Some(thinking) = conversation.thinking {
            variables.insert(THINKING.into(), thinking.into());
        }
        variables.extend(self.with_effort_mapped(&conversation.variables)?);
        Ok(variables)
    }

    fn with_effort_mapped(&self, given: &Map<String, Value>) -> Result<Map<String, Value>, RequestError> {
        let mut variables = Map::new();
        let path = |name| format!("chat_template_kwargs.{name}");
        if let Some(word) = given.get(EFFORT).filter(|word| !word.is_null()) {
            let word = word.as_str().ok_or_else(|| RequestError::parameter(&path(EFFORT), "must be a string"))?;
            variables.insert(THINKING.into(), true.into());
            self.set_effort(Effort::named(word, &path(EFFORT))?, &mut variables);
        }
        for (name, value) in given.iter().filter(|(name, value)| *name != EFFORT && !value.is_null()) {
            if RESERVED.contains(&name.as_str()) {
                return Err(RequestError::parameter(&path(name), "is set by the server"));
            }
            if name == THINKING && !value.is_boolean() {
                return Err(RequestError::parameter(&path(name), "must be true or false"));
            }
            variables.insert(name.clone(), value.clone());
        }
        Ok(variables)
    }

    fn set_effort(&self, effort: Effort, variables: &mut Map<String, Value>) {
        if effort == Effort::Off {
            variables.insert(THINKING.into(), false.into());
        } else if let Some((_, name)) = self.levels.iter().find(|(level, _)| *level >= effort).or(self.levels.last()) {
            variables.insert(EFFORT.into(), (*name).into());
        }
    }

    fn message(&self, template: &Template, message: &Message, shield: &Shield) -> Value {
        let mut fields = json!({"role": message.role.name(), "content": content(message, shield)});
        // Templates read the reasoning under either name, and transformers gives them both.
        let optional = [
            ("name", &message.name),
            ("reasoning_content", &message.reasoning),
            ("thinking", &message.reasoning),
            ("tool_call_id", &message.call_id),
        ];
        for (key, text) in optional {
            if let Some(text) = text {
                fields[key] = shield.text(text).into();
            }
        }
        let knows_reasoning = || self.reasoning_tags().is_some_and(|tags| template.mentions(&tags.close));
        if let Some((kind, reasoning)) = self.format.prompt.reasoning_part.as_ref().zip(message.reasoning.as_ref())
            && !reasoning.is_empty()
            && knows_reasoning()
            && !template.mentions("reasoning_content")
        {
            let mut parts = vec![json!({"type": kind, kind: shield.text(reasoning)})];
            match fields["content"].take() {
                Value::Array(others) => parts.extend(others),
                text => parts.push(json!({"type": "text", "text": text})),
            }
            fields["content"] = parts.into();
        }
        if message.calls.is_empty() {
            return fields;
        }
        if template.mentions("tool_calls") {
            let call = |call: &Call| {
                let function = json!({"name": call.name, "arguments": call.arguments});
                let mut call = shield.json(&json!({"id": call.id, "type": "function", "function": function}));
                if self.habits.arguments_as_text {
                    call["function"]["arguments"] = python::dumps(&call["function"]["arguments"]).into();
                }
                call
            };
            fields["tool_calls"] = message.calls.iter().map(call).collect();
            if self.habits.calls_alone && message.attachments.is_empty() {
                fields["content"] = Value::Null;
            }
        } else {
            // Such a template expects earlier calls in the content, as the model wrote them.
            fields["content"] =
                (shield.text(&message.content) + &calls::write(&self.format.calls, &message.calls, shield)).into();
        }
        fields
    }
}

/// A string, unless it has images.
fn content(message: &Message, shield: &Shield) -> Value {
    if message.attachments.is_empty() {
        return shield.text(&message.content).into();
    }
    let text = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": shield.text(text)}));
    let (mut parts, mut start) = (Vec::new(), 0);
    for image in &message.attachments {
        parts.extend(text(&message.content[start..image.offset]).into_iter().chain([json!({"type": "image"})]));
        start = image.offset;
    }
    parts.into_iter().chain(text(&message.content[start..])).collect()
}
