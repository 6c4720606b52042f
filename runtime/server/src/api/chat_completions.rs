//! OpenAI's `/v1/chat/completions`.

use std::collections::HashSet;

use serde_json::{Value, json};
use sinter_chat::{
    Block, Call, Conversation, Fields, Input, Job, Kind, Message, Reply, RequestError, Role, Score, Update,
};

use super::completions::{Envelope, finish_reason, finite};
use super::parameters::{MAX_ALTERNATIVES, read_reasoning, read_samples, read_settings, refuse};
use super::parts::read_content;
use super::tools::{CUSTOM_INPUT, Toolbox, check_tool, custom_input, custom_tool};
use super::{Events, Exchange, Served, Writer, raw_list, with_raw_field, write_data};

const CHUNK: &str = "chat.completion.chunk";

pub fn read(fields: &Fields, served: &Served) -> Result<Exchange, RequestError> {
    let mut settings = read_settings(fields)?;
    refuse(fields, "previous_response_id", &[])?;
    refuse(fields, "suffix", &["\"\""])?;
    refuse(fields, "echo", &["false"])?;
    refuse(fields, "add_special_tokens", &["false"])?;
    settings.logprobs = match (fields.flag("logprobs")?, fields.count("top_logprobs", 0..=MAX_ALTERNATIVES)?) {
        (Some(true), alternatives) => Some(alternatives.unwrap_or(0)),
        (_, None | Some(0)) => None,
        _ => return Err(fields.error("top_logprobs", "needs `logprobs` to be true")),
    };
    let job = Job { samples: read_samples(fields)?, ..Job::new(Input::Chat(read_conversation(fields)?), settings) };
    let envelope = Envelope::new("chatcmpl-", fields, served, &job)?;
    let tools = fields.objects("tools")?;
    let custom = tools.iter().filter_map(|tool| Some(tool.get("custom")?["name"].as_str()?.to_owned())).collect();
    Ok(Exchange {
        stream: fields.flag("stream")?.unwrap_or(false),
        writer: Box::new(ChatWriter { envelope, custom, calls_begun: vec![0; job.samples] }),
        job,
    })
}

pub fn read_conversation(fields: &Fields) -> Result<Conversation, RequestError> {
    let mut conversation = read_reasoning(fields)?;
    conversation.messages = fields.objects("messages")?.iter().map(read_message).collect::<Result<_, _>>()?;
    if conversation.messages.is_empty() {
        return Err(fields.error("messages", "must hold at least one message"));
    }
    let ends_in_text =
        conversation.messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());
    conversation.continues = match (fields.flag("continue_final_message")?, fields.flag("add_generation_prompt")?) {
        (Some(true), _) | (None, Some(false)) if !ends_in_text => {
            return Err(fields.error("messages", "must end with an assistant message without calls, to be continued"));
        }
        (Some(false), Some(false)) => {
            return Err(fields.error("add_generation_prompt", "is false, which needs `continue_final_message`"));
        }
        (asked, new_turn) => asked.unwrap_or(new_turn != Some(true)),
    };
    let mut toolbox = Toolbox::default();
    fields.objects("tools")?.iter().try_for_each(|tool| read_tool(tool, &mut toolbox))?;
    toolbox.offer(fields, &mut conversation)?;
    Ok(conversation)
}

fn read_tool(tool: &Fields, toolbox: &mut Toolbox) -> Result<(), RequestError> {
    match tool.text("type")?.unwrap_or("function") {
        "function" => {
            toolbox.add(tool.map.clone().into(), check_tool(&tool.required_object("function")?, "parameters")?)
        }
        "custom" => {
            let custom = tool.required_object("custom")?;
            check_tool(&custom, "format")?;
            toolbox.add(custom_tool(custom.required_text("name")?, &custom)?, false);
        }
        other => return Err(tool.unexpected("type", other, "function or custom")),
    }
    Ok(())
}

fn read_message(message: &Fields) -> Result<Message, RequestError> {
    let role = message.required_text("role")?;
    // `function` and `function_call` are how this API wrote results and calls before it had tools.
    let role = (Role::named(if role == "function" { "tool" } else { role }))
        .ok_or_else(|| message.unexpected("role", role, "system, developer, user, assistant or tool"))?;
    if role != Role::Assistant && role != Role::Tool && message.get("content").is_none() {
        return Err(message.missing("content"));
    }
    let function_call =
        |id, function: Fields| Ok(Call::new(id, function.required_text("name")?, function.get("arguments")));
    let mut calls = Vec::from_iter(message.object("function_call")?.map(|call| function_call(None, call)).transpose()?);
    for call in message.objects("tool_calls")? {
        calls.push(match call.object("custom")? {
            Some(custom) => {
                let arguments = json!({CUSTOM_INPUT: custom.required_text("input")?});
                Call::new(call.text("id")?, custom.required_text("name")?, Some(&arguments))
            }
            None => function_call(call.text("id")?, call.required_object("function")?)?,
        });
    }
    let mut read = read_content(message, "content", role)?;
    read.content += message.text("refusal")?.unwrap_or_default();
    Ok(Message {
        name: message.text("name")?.map(Into::into),
        reasoning: message.text("reasoning_content")?.or(message.text("reasoning")?).map(Into::into),
        calls,
        call_id: message.text("tool_call_id")?.map(Into::into),
        ..read
    })
}

struct ChatWriter {
    envelope: Envelope,
    /// The names of the tools that take free text.
    custom: HashSet<String>,
    /// For each choice.
    calls_begun: Vec<usize>,
}

impl ChatWriter {
    /// The JSON text of the scores that have not been sent.
    fn logprobs(&mut self, reply: &Reply) -> String {
        let Some(scores) = self.envelope.unsent_scores(reply) else { return "null".into() };
        let entry = |token: u32, logprob: f32| {
            let bytes = self.envelope.served.model.tokenizer.bytes(token);
            json!({"token": String::from_utf8_lossy(bytes), "logprob": finite(logprob), "bytes": bytes})
        };
        let scored = |score: &Score| {
            let logprobs = score.logprobs.as_ref()?;
            let mut scored = entry(score.token, logprobs.chosen);
            scored["top_logprobs"] = logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
            Some(scored)
        };
        format!(r#"{{"content":{}}}"#, raw_list(scores.iter().filter_map(scored)))
    }

    fn chunk(&mut self, reply: &Reply, delta: Value, finish: Option<&str>, out: &mut Events) {
        let choice = with_raw_field(
            json!({"index": reply.choice, "delta": delta, "finish_reason": finish}),
            "logprobs",
            &self.logprobs(reply),
        );
        write_data(self.envelope.wrap(CHUNK, Some(choice), &[]), out);
    }

    fn is_custom(&self, block: &Block) -> bool {
        matches!(&block.kind, Kind::Call { name } if self.custom.contains(name))
    }

    fn call(&self, block: &Block, arguments: &str) -> Option<Value> {
        let Kind::Call { name } = &block.kind else { return None };
        let (kind, body) = match self.is_custom(block) {
            true => ("custom", json!({"name": name, "input": custom_input(arguments)})),
            false => ("function", json!({"name": name, "arguments": arguments})),
        };
        Some(json!({"id": format!("call_{}", block.id), "type": kind, kind: body}))
    }

    /// The delta that begins a call.
    fn begin_call(&mut self, choice: usize, block: &Block, arguments: &str) -> Option<Value> {
        let mut call = self.call(block, arguments)?;
        call["index"] = self.calls_begun[choice].into();
        self.calls_begun[choice] += 1;
        Some(json!({"tool_calls": [call]}))
    }

    fn choice(&mut self, reply: &Reply) -> String {
        let content = Some(reply.joined(&Kind::Text)).filter(|text| !text.is_empty() || !reply.has_calls());
        let mut message = json!({"role": "assistant", "content": content});
        let reasoning = reply.joined(&Kind::Reasoning);
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if reply.has_calls() {
            message["tool_calls"] = reply.usable_blocks().filter_map(|block| self.call(block, &block.text)).collect();
        }
        let choice = json!({"index": reply.choice, "message": message, "finish_reason": finish_reason(reply)});
        with_raw_field(choice, "logprobs", &self.logprobs(reply))
    }
}

impl Writer for ChatWriter {
    fn whole(&mut self, replies: &[Reply]) -> String {
        let choices = Vec::from_iter(replies.iter().map(|reply| self.choice(reply)));
        self.envelope.wrap("chat.completion", choices, replies)
    }

    fn begin(&mut self, reply: &Reply, out: &mut Events) {
        self.chunk(reply, json!({"role": "assistant", "content": ""}), None, out);
    }

    fn update(&mut self, reply: &Reply, update: &Update, out: &mut Events) {
        let (Update::Open(index) | Update::Delta(index, _) | Update::Close(index)) = update;
        let block = &reply.blocks[*index];
        let delta = match (update, &block.kind) {
            // A custom tool's text is known only once its arguments have closed.
            (Update::Close(_), _) if self.is_custom(block) && block.usable => {
                self.begin_call(reply.choice, block, &block.text)
            }
            _ if self.is_custom(block) => None,
            (Update::Open(_), _) => self.begin_call(reply.choice, block, ""),
            (Update::Delta(_, text), Kind::Reasoning) => Some(json!({"reasoning_content": text})),
            (Update::Delta(_, text), Kind::Text) => Some(json!({"content": text})),
            (Update::Delta(_, text), Kind::Call { .. }) => {
                let index = self.calls_begun[reply.choice] - 1;
                Some(json!({"tool_calls": [{"index": index, "function": {"arguments": text}}]}))
            }
            (Update::Close(_), _) => None,
        };
        if let Some(delta) = delta {
            self.chunk(reply, delta, None, out);
        }
    }

    fn end(&mut self, reply: &Reply, out: &mut Events) {
        self.chunk(reply, json!({}), Some(finish_reason(reply)), out);
    }

    fn close(&mut self, replies: &[Reply], out: &mut Events) {
        self.envelope.close_stream(CHUNK, replies, out);
    }
}
