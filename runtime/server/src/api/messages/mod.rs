//! Anthropic's `/v1/messages`. This file reads requests.

mod writer;

use std::sync::LazyLock;

use serde_json::Value;
use sinter_chat::{Call, Conversation, Effort, Fields, Input, Job, Message, RequestError, Role};
use writer::MessageWriter;

use super::parameters::{read_reasoning, read_settings, refuse_choices};
use super::parts::{add_part, read_content};
use super::tools::{Toolbox, check_tool, function_tool};
use super::{Exchange, Served};

/// A line that one client puts first in its system text. It differs in every request, which would defeat the cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
/// Tools that the client runs, and whose schemas this API leaves to the server, by their types without the date.
static CLIENT_TOOLS: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("client_tools.json")).unwrap_or_default());

pub fn read(fields: &Fields, served: &Served) -> Result<Exchange, RequestError> {
    refuse_choices(fields)?;
    let settings = read_settings(fields)?;
    Ok(Exchange {
        job: Job::new(Input::Chat(read_conversation(fields)?), settings),
        stream: fields.flag("stream")?.unwrap_or(false),
        writer: Box::new(MessageWriter::new(&served.name)),
    })
}

pub fn read_conversation(fields: &Fields) -> Result<Conversation, RequestError> {
    let mut conversation = Conversation { thinks_only_if_asked: true, continues: true, ..read_reasoning(fields)? };
    let system = read_system(fields)?;
    if !system.is_empty() {
        conversation.messages.push(Message::new(Role::System, system));
    }
    let turns = fields.objects("messages")?;
    if turns.is_empty() {
        return Err(fields.error("messages", "must hold at least one message"));
    }
    let mut toolbox = Toolbox::default();
    fields.objects("tools")?.iter().try_for_each(|tool| read_tool(tool, &mut toolbox))?;
    let last_question = turns.iter().rposition(|turn| turn.get("role").is_some_and(|role| role == "user"));
    for (at, turn) in turns.iter().enumerate() {
        let is_past = last_question.is_some_and(|question| at < question);
        let is_cleared = is_past && turn.text("clear_at")? == Some("next_user_message");
        read_turn(turn, is_cleared, &mut conversation, &mut toolbox)?;
    }
    if fields.get("thinking").is_some_and(|thinking| thinking["type"] == "between_tools") {
        let mut since_reply = conversation.messages.iter().rev().take_while(|message| message.role != Role::Assistant);
        // The template's switch stays on, since some templates would change the start of the prompt with it.
        if !since_reply.any(|message| message.role == Role::Tool) {
            conversation.thinking_budget = Some(0);
        }
    }
    toolbox.offer(fields, &mut conversation)?;
    Ok(conversation)
}

fn read_system(fields: &Fields) -> Result<String, RequestError> {
    let mut parts = match fields.get("system") {
        Some(Value::String(text)) => vec![text.as_str()],
        _ => fields.objects("system")?.iter().map(Fields::text_part).collect::<Result<_, _>>()?,
    };
    if let Some(first) = parts.first_mut().filter(|first| first.starts_with(BILLING_HEADER)) {
        *first = first.split_once('\n').map_or("", |(_, rest)| rest);
    }
    Ok(parts.concat())
}

/// A tool with `defer_loading` is shown at once. Adding it when a search finds it would change the start of the prompt.
fn read_tool(tool: &Fields, toolbox: &mut Toolbox) -> Result<(), RequestError> {
    let kind = tool.text("type")?.unwrap_or("custom");
    let family = kind.trim_end_matches(|last: char| last.is_ascii_digit()).trim_end_matches('_');
    let (description, schema) = match CLIENT_TOOLS.get(family) {
        Some(known) => (known["description"].as_str(), known.get("parameters")),
        None if kind == "custom" => (tool.text("description")?, tool.get("input_schema")),
        None if family.starts_with("computer") || family.starts_with("browser") => {
            return Err(tool.unexpected("type", kind, "no tools for a screen; define one with an `input_schema`"));
        }
        None => {
            toolbox.skip(tool.text("name")?.unwrap_or(kind));
            return Ok(());
        }
    };
    let strict = check_tool(tool, "input_schema")?;
    toolbox.add(function_tool(tool.required_text("name")?, description, schema), strict);
    Ok(())
}

/// A turn's tool results become messages of their own, ahead of its text. A cleared turn's text is not shown.
fn read_turn(
    turn: &Fields,
    is_cleared: bool,
    conversation: &mut Conversation,
    toolbox: &mut Toolbox,
) -> Result<(), RequestError> {
    let role = turn.required_text("role")?;
    let role = (Role::named(role).filter(|role| *role != Role::Tool))
        .ok_or_else(|| turn.unexpected("role", role, "user, assistant or system"))?;
    if let Some(output) = turn.object("output_config")?
        && let Some(word) = output.text("effort")?
    {
        conversation.effort = Some(Effort::named(word, &output.path("effort"))?);
    }
    let (mut message, mut blocks, mut may_be_empty) = (Message::new(role, ""), Vec::new(), role != Role::System);
    match turn.get("content") {
        Some(Value::String(text)) => message.content += text,
        None if role != Role::System => return Err(turn.missing("content")),
        _ => blocks = turn.objects("content")?,
    }
    for block in blocks {
        match (block.required_text("type")?, role) {
            ("thinking", Role::Assistant) => {
                *message.reasoning.get_or_insert_default() += block.required_text("thinking")?
            }
            ("tool_use", Role::Assistant) => {
                message.calls.push(Call::new(block.text("id")?, block.required_text("name")?, block.get("input")));
            }
            ("tool_result", Role::User) => {
                conversation.messages.push(read_result(&block)?);
                may_be_empty = false;
            }
            ("tool_addition", _) => {
                block
                    .required_object("tool")?
                    .object("definition")?
                    .iter()
                    .try_for_each(|tool| read_tool(tool, toolbox))?;
                toolbox.enable(block.required_object("tool")?.text("name")?, true);
            }
            ("tool_removal", _) => toolbox.enable(block.required_object("tool")?.text("name")?, false),
            _ => add_part(&block, &mut message)?,
        }
    }
    if !is_cleared && (may_be_empty || !message.content.is_empty() || !message.attachments.is_empty()) {
        conversation.messages.push(message);
    }
    Ok(())
}

/// Templates have no field for a result's state, so the text says it.
fn read_result(block: &Fields) -> Result<Message, RequestError> {
    let state = match (block.flag("is_error")?, block.text("status")?) {
        (Some(true), _) | (_, Some("failed")) => "Error: ",
        (_, Some("running")) => "Still running: ",
        _ => "",
    };
    let mut result = Message { call_id: block.text("tool_use_id")?.map(Into::into), ..Message::new(Role::Tool, state) };
    result.append(&read_content(block, "content", Role::Tool)?);
    Ok(result)
}
