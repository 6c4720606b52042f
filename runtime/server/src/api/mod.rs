//! The wire formats. Each reads a request body into a job, and writes the job's reply whole or as events.

pub mod chat_completions;
pub mod completions;
mod constraints;
pub mod infill;
pub mod messages;
mod parameters;
mod parts;
pub mod responses;
pub mod tokens;
mod tools;

use std::sync::Arc;

use axum::response::sse::Event;
use serde_json::{Value, json};
use sinter_chat::{ErrorKind, Job, Reply, RequestError, TextModel, Update};

/// The model that answers, whatever name the request gave.
#[derive(Clone)]
pub struct Served {
    pub name: String,
    pub model: Arc<TextModel>,
    pub responses: Arc<responses::Store>,
}

pub struct Exchange {
    pub job: Job,
    pub stream: bool,
    pub writer: Box<dyn Writer>,
}

pub type Events = Vec<Event>;

/// All but `whole` append server-sent events to `out`. The events of a request's choices are interleaved.
pub trait Writer: Send {
    /// `replies` has every choice, in order.
    fn whole(&mut self, replies: &[Reply]) -> String;

    fn begin(&mut self, _reply: &Reply, _out: &mut Events) {}

    fn update(&mut self, reply: &Reply, update: &Update, out: &mut Events);

    fn end(&mut self, reply: &Reply, out: &mut Events);

    /// Follows the end of the last choice.
    fn close(&mut self, _replies: &[Reply], _out: &mut Events) {}

    fn fail(&mut self, error: &RequestError, out: &mut Events) {
        write_data(openai_error(error), out);
    }

    fn keep_alive(&mut self, out: &mut Events) {
        out.push(Event::default().comment("ping"));
    }

    /// Whether this API's streaming clients look for the error among the events, not in the HTTP status.
    fn streams_error(&self, _error: &RequestError) -> bool {
        false
    }
}

fn write_data(data: impl ToString, out: &mut Events) {
    out.push(Event::default().data(data.to_string()));
}

/// A named event, whose data repeats the name.
fn write_event(name: &str, mut data: Value, out: &mut Events) {
    data["type"] = name.into();
    out.push(Event::default().event(name).data(data.to_string()));
}

/// Adds a field that is JSON text already to the text of an object that has other fields. A `Value` of that text would
/// round long integers, and take many times its size.
fn with_raw_field(object: impl ToString, key: &str, json: &str) -> String {
    let mut text = object.to_string();
    text.pop();
    text.extend([",\"", key, "\":", json, "}"]);
    text
}

/// The JSON text of a list, written an item at a time.
fn raw_list(items: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    let mut text = String::from("[");
    for item in items {
        text.extend([if text.len() > 1 { "," } else { "" }, &item.to_string()]);
    }
    text + "]"
}

fn error_type(error: &RequestError) -> &'static str {
    match error.kind {
        ErrorKind::Unauthorized => "authentication_error",
        ErrorKind::Forbidden => "permission_error",
        ErrorKind::NotFound => "not_found_error",
        ErrorKind::TooLarge => "request_too_large",
        ErrorKind::Unavailable => "overloaded_error",
        ErrorKind::Internal => "api_error",
        _ => "invalid_request_error",
    }
}

pub fn openai_error(error: &RequestError) -> Value {
    json!({"error": {"message": error.message, "type": error_type(error), "param": error.param, "code": error.code}})
}

pub fn anthropic_error(error: &RequestError) -> Value {
    json!({"type": "error", "error": {"type": error_type(error), "message": error.message}})
}
