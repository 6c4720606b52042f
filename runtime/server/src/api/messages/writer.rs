//! Writes a reply as a message, or as the events that build one.

use serde_json::{Value, json};
use sinter_chat::{Block, Ending, Kind, Reply, RequestError, Update, ids};

use crate::api::{Events, Writer, anthropic_error, raw_list, with_raw_field, write_event};

pub struct MessageWriter {
    id: String,
    model: String,
}

impl MessageWriter {
    pub fn new(model: &str) -> Self {
        MessageWriter { id: ids::unique("msg_"), model: model.into() }
    }

    fn without_content(&self, reply: &Reply, stop: Value) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "stop_reason": stop["stop_reason"],
            "stop_sequence": stop["stop_sequence"],
            "usage": usage(reply),
        })
    }
}

fn stop(reply: &Reply) -> Value {
    let (reason, sequence) = match &reply.ending {
        Ending::EndOfTurn => ("end_turn", None),
        Ending::StopString(stop) => ("stop_sequence", Some(stop)),
        Ending::Calls => ("tool_use", None),
        Ending::Length => ("max_tokens", None),
        Ending::ContextFull => ("model_context_window_exceeded", None),
    };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

fn usage(reply: &Reply) -> Value {
    json!({
        "input_tokens": reply.usage.prompt_tokens - reply.usage.cached_tokens,
        "cache_read_input_tokens": reply.usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.usage.completion_tokens,
    })
}

fn whole_block(block: &Block) -> String {
    match &block.kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": block.text, "signature": block.id}).to_string(),
        Kind::Text => json!({"type": "text", "text": block.text}).to_string(),
        Kind::Call { name } => with_raw_field(tool_use(block, name), "input", &block.text),
    }
}

fn tool_use(block: &Block, name: &str) -> Value {
    json!({"type": "tool_use", "id": format!("toolu_{}", block.id), "name": name})
}

impl Writer for MessageWriter {
    fn whole(&mut self, replies: &[Reply]) -> String {
        let reply = &replies[0];
        let blocks = raw_list(reply.usable_blocks().map(whole_block));
        with_raw_field(self.without_content(reply, stop(reply)), "content", &blocks)
    }

    fn begin(&mut self, reply: &Reply, out: &mut Events) {
        let mut message = self.without_content(reply, Value::Null);
        message["content"] = json!([]);
        write_event("message_start", json!({"message": message}), out);
    }

    fn update(&mut self, reply: &Reply, update: &Update, out: &mut Events) {
        let (Update::Open(index) | Update::Delta(index, _) | Update::Close(index)) = update;
        let block = &reply.blocks[*index];
        let mut delta = |delta: Value| write_event("content_block_delta", json!({"index": index, "delta": delta}), out);
        match (update, &block.kind) {
            (Update::Open(_), kind) => {
                let empty = match kind {
                    Kind::Reasoning => json!({"type": "thinking", "thinking": "", "signature": ""}),
                    Kind::Text => json!({"type": "text", "text": ""}),
                    Kind::Call { name } => {
                        let mut call = tool_use(block, name);
                        call["input"] = json!({});
                        call
                    }
                };
                write_event("content_block_start", json!({"index": index, "content_block": empty}), out);
            }
            (Update::Delta(_, text), Kind::Reasoning) => delta(json!({"type": "thinking_delta", "thinking": text})),
            (Update::Delta(_, text), Kind::Text) => delta(json!({"type": "text_delta", "text": text})),
            (Update::Delta(_, text), _) => delta(json!({"type": "input_json_delta", "partial_json": text})),
            (Update::Close(_), kind) => {
                if *kind == Kind::Reasoning {
                    delta(json!({"type": "signature_delta", "signature": block.id}));
                }
                write_event("content_block_stop", json!({"index": index}), out);
            }
        }
    }

    fn end(&mut self, reply: &Reply, out: &mut Events) {
        write_event("message_delta", json!({"delta": stop(reply), "usage": usage(reply)}), out);
        write_event("message_stop", json!({}), out);
    }

    fn fail(&mut self, error: &RequestError, out: &mut Events) {
        write_event("error", anthropic_error(error), out);
    }

    fn keep_alive(&mut self, out: &mut Events) {
        write_event("ping", json!({}), out);
    }
}
