//! Writes a reply as a response object, or as the events that build one.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};
use sinter_chat::{Block, CONTEXT_LENGTH_EXCEEDED, Fields, Kind, Reply, RequestError, Update, ids};

use super::store::{Items, Store};
use super::{Origin, Shape};
use crate::api::tools::custom_input;
use crate::api::{Events, Served, Writer, write_event};

pub struct ResponseWriter {
    /// The response before it has any output.
    opening: Value,
    origins: HashMap<String, Origin>,
    events_sent: usize,
    store: Arc<Store>,
    /// The items that led to this response, unless it is not to be stored.
    input: Option<Items>,
}

impl ResponseWriter {
    pub(super) fn new(
        request: &Fields,
        served: &Served,
        origins: HashMap<String, Origin>,
        input: Option<Items>,
    ) -> Self {
        let repeat = |key, default| request.get(key).cloned().unwrap_or(default);
        let opening = json!({
            "id": ids::unique("resp_"),
            "object": "response",
            "created_at": ids::unix_seconds(),
            "model": served.name,
            "previous_response_id": request.get("previous_response_id"),
            "status": "in_progress",
            "output": [],
            "error": null,
            "incomplete_details": null,
            "usage": null,
            "parallel_tool_calls": repeat("parallel_tool_calls", true.into()),
            "tool_choice": repeat("tool_choice", "auto".into()),
            "tools": repeat("tools", json!([])),
        });
        ResponseWriter { opening, origins, events_sent: 0, store: served.responses.clone(), input }
    }

    fn send(&mut self, name: &str, mut data: Value, out: &mut Events) {
        data["sequence_number"] = self.events_sent.into();
        self.events_sent += 1;
        write_event(&format!("response.{name}"), data, out);
    }

    fn shape(&self, name: &str) -> Shape {
        self.origins.get(name).map_or(Shape::Function, |origin| origin.shape)
    }

    fn item(&self, block: &Block, done: bool) -> Value {
        let text = if done { block.text.as_str() } else { "" };
        let content: Value = done.then(|| part(&block.kind, text)).into_iter().collect();
        let mut item = match &block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { name } => {
                let mut call = match self.shape(name) {
                    Shape::Function => json!({"type": "function_call", "arguments": text}),
                    Shape::Custom => json!({"type": "custom_tool_call", "input": custom_input(text)}),
                    Shape::Search => {
                        let arguments = serde_json::from_str(text).unwrap_or(json!({}));
                        json!({"type": "tool_search_call", "execution": "client", "arguments": arguments})
                    }
                };
                let origin = self.origins.get(name);
                call["call_id"] = format!("call_{}", block.id).into();
                call["name"] = origin.map_or(name, |origin| &origin.name).as_str().into();
                if let Some(namespace) = origin.and_then(|origin| origin.namespace.as_deref()) {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        item["id"] = item_id(block).into();
        item["status"] = if done { "completed" } else { "in_progress" }.into();
        item
    }

    /// The finished response, which also goes into the store.
    fn response(&mut self, reply: &Reply) -> Value {
        let mut response = self.opening.clone();
        response["status"] = status(reply).into();
        if reply.ending.is_cut_off() {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        let output = Vec::from_iter(reply.usable_blocks().map(|block| self.item(block, true)));
        if let Some(mut items) = self.input.take() {
            for (block, item) in reply.usable_blocks().zip(&output) {
                let text = Arc::<str>::from(item.to_string());
                self.store.put(&item_id(block), vec![text.clone()]);
                items.push(text);
            }
            self.store.put(response["id"].as_str().unwrap_or_default(), items);
        }
        response["output"] = output.into();
        let usage = reply.usage;
        response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        response
    }

    /// The events between an item's `added` and its `done`: their names, and their own fields.
    fn inner_events(&self, block: &Block, update: &Update) -> Vec<(&'static str, Value)> {
        let part = |text| json!({"content_index": 0, "part": part(&block.kind, text)});
        let text = |key: &str, text: &str| json!({"content_index": 0, key: text, "logprobs": []});
        match (&block.kind, update) {
            (Kind::Call { .. }, Update::Open(_)) => vec![],
            (_, Update::Open(_)) => vec![("content_part.added", part(""))],
            (Kind::Reasoning, Update::Delta(_, delta)) => vec![("reasoning_text.delta", text("delta", delta))],
            (Kind::Text, Update::Delta(_, delta)) => vec![("output_text.delta", text("delta", delta))],
            (Kind::Reasoning, Update::Close(_)) => {
                vec![("reasoning_text.done", text("text", &block.text)), ("content_part.done", part(&block.text))]
            }
            (Kind::Text, Update::Close(_)) => {
                vec![("output_text.done", text("text", &block.text)), ("content_part.done", part(&block.text))]
            }
            (Kind::Call { name }, _) if self.shape(name) == Shape::Search => vec![],
            (Kind::Call { name }, Update::Delta(..)) if self.shape(name) == Shape::Custom => vec![],
            (Kind::Call { name }, Update::Close(_)) if self.shape(name) == Shape::Custom => {
                let input = custom_input(&block.text);
                vec![
                    ("custom_tool_call_input.delta", json!({"delta": input})),
                    ("custom_tool_call_input.done", json!({"input": input})),
                ]
            }
            (_, Update::Delta(_, delta)) => vec![("function_call_arguments.delta", json!({"delta": delta}))],
            (Kind::Call { name }, Update::Close(_)) => {
                let name = self.origins.get(name).map_or(name, |origin| &origin.name);
                vec![("function_call_arguments.done", json!({"name": name, "arguments": block.text}))]
            }
        }
    }
}

fn status(reply: &Reply) -> &'static str {
    if reply.ending.is_cut_off() { "incomplete" } else { "completed" }
}

fn item_id(block: &Block) -> String {
    let prefix = match block.kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call { .. } => "fc",
    };
    format!("{prefix}_{}", block.id)
}

fn part(kind: &Kind, text: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": []}),
    }
}

impl Writer for ResponseWriter {
    fn whole(&mut self, replies: &[Reply]) -> String {
        self.response(&replies[0]).to_string()
    }

    fn begin(&mut self, _reply: &Reply, out: &mut Events) {
        self.send("created", json!({"response": self.opening}), out);
        self.keep_alive(out);
    }

    fn update(&mut self, reply: &Reply, update: &Update, out: &mut Events) {
        let (Update::Open(index) | Update::Delta(index, _) | Update::Close(index)) = update;
        let block = &reply.blocks[*index];
        match update {
            Update::Open(_) => {
                self.send("output_item.added", json!({"output_index": index, "item": self.item(block, false)}), out);
            }
            // A client runs a call as soon as it is done.
            Update::Close(_) if !block.usable => return,
            _ => {}
        }
        for (name, mut data) in self.inner_events(block, update) {
            data["item_id"] = item_id(block).into();
            data["output_index"] = (*index).into();
            self.send(name, data, out);
        }
        if let Update::Close(_) = update {
            self.send("output_item.done", json!({"output_index": index, "item": self.item(block, true)}), out);
        }
    }

    fn end(&mut self, reply: &Reply, out: &mut Events) {
        let response = self.response(reply);
        self.send(status(reply), json!({"response": response}), out);
    }

    fn fail(&mut self, error: &RequestError, out: &mut Events) {
        let mut response = self.opening.clone();
        response["status"] = "failed".into();
        response["error"] = json!({"code": error.code.unwrap_or("server_error"), "message": error.message});
        self.send("failed", json!({"response": response}), out);
    }

    /// Clients' idle timers count events, not comments.
    fn keep_alive(&mut self, out: &mut Events) {
        self.send("in_progress", json!({"response": self.opening}), out);
    }

    fn streams_error(&self, error: &RequestError) -> bool {
        error.code == Some(CONTEXT_LENGTH_EXCEEDED)
    }
}
