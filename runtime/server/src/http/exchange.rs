//! One generating request, from its body to its last byte.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use sinter_chat::{Batch, Fields, Input, Reply, RequestError};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::time::Instant;

use super::body::Received;
use super::choices::Choices;
use super::prepare::{lease, off_thread, prepare};
use super::{State, json_response, refusal};
use crate::api::{Events, Exchange, Served, Writer};

/// The parts of a request that its prompt shows, and that may hold whole files.
const SHOWN_IN_PROMPT: [&str; 10] = [
    "messages",
    "input",
    "prompt",
    "suffix",
    "system",
    "instructions",
    "tools",
    "input_prefix",
    "input_suffix",
    "input_extra",
];

pub type ReadExchange = fn(&Fields, &Served) -> Result<Exchange, RequestError>;

pub async fn run(
    state: Arc<State>,
    path: &str,
    api: &'static str,
    read: ReadExchange,
    body: Received,
) -> Result<Response, RequestError> {
    let (lease, body) = lease(&state, body).await?;
    let engine = lease.ready_engine()?.clone();
    let preparing = prepare(state, body, move |fields, state, cancellation| {
        let Exchange { mut job, stream, writer } = read(fields, &lease.served)?;
        job.settings.max_tokens.get_or_insert(state.options.max_output_tokens);
        if let [Input::Chat(conversation)] = &mut job.inputs[..] {
            conversation.thinking_budget = conversation.thinking_budget.or(state.options.thinking_budget);
        }
        let started = Batch::prepare(&lease.served.model, &engine, job, cancellation).and_then(|batch| {
            if state.options.log_requests {
                log_request(api, fields, &batch);
            }
            Choices::start(state.clone(), lease, api, engine, batch)
        });
        Ok((started, stream, writer))
    });
    let (sender, receiver) = channel(16);
    match preparing.await? {
        (Ok(mut choices), false, mut writer) => {
            while !choices.has_ended() {
                choices.advance().await;
                choices.skip_events();
            }
            choices.failure.clone().map_or(Ok(()), Err)?;
            return off_thread(move || Ok(writer.whole(&choices.replies))).await.map(json_response);
        }
        (Ok(choices), true, writer) => _ = tokio::spawn(stream(choices, writer, sender)),
        (Err(error), true, mut writer) if writer.streams_error(&error) => {
            refusal::log(path, &error);
            let mut events = Events::new();
            writer.begin(&Reply::default(), &mut events);
            writer.fail(&error, &mut events);
            send(events, &sender).await;
        }
        (Err(error), ..) => return Err(error),
    }
    Ok(([("x-accel-buffering", "no")], Sse::new(EventStream(receiver))).into_response())
}

/// Returns whether the client is still there.
async fn send(events: Events, client: &Sender<Event>) -> bool {
    for event in events {
        if client.send(event).await.is_err() {
            return false;
        }
    }
    true
}

/// Both texts are escaped, so that they stay on their line and cannot steer a terminal.
fn log_request(api: &str, fields: &Fields, batch: &Batch) {
    let others = fields.map.iter().filter(|(key, _)| !SHOWN_IN_PROMPT.contains(&key.as_str()));
    let parameters = Value::from_iter(others.map(|(key, value)| (key.clone(), value.clone()))).to_string();
    // A batch has thousands of prompts, so only its first line has the parameters.
    let mut parameters = Some(tracing::field::display(parameters.replace(char::is_control, "\u{fffd}")));
    for prompt in batch.rendered_prompts() {
        let parameters = parameters.take();
        tracing::info!(api, parameters, ?prompt, "received");
    }
}

async fn stream(mut choices: Choices, mut writer: Box<dyn Writer>, client: Sender<Event>) {
    let (mut out, mut last_sent) = (choices.write(&mut *writer), Instant::now());
    loop {
        if !out.is_empty() {
            if !send(std::mem::take(&mut out), &client).await {
                return;
            }
            last_sent = Instant::now();
        }
        if choices.has_ended() {
            return;
        }
        tokio::select! {
            biased;
            () = client.closed() => return,
            () = tokio::time::sleep_until(last_sent + choices.state.options.keep_alive) => {
                writer.keep_alive(&mut out);
                continue;
            }
            () = choices.advance() => {}
        }
        if choices.is_slow_to_write() {
            let Ok(written) = off_thread(move || Ok((choices.write(&mut *writer), choices, writer))).await else {
                return;
            };
            (out, choices, writer) = written;
        } else {
            out = choices.write(&mut *writer);
        }
    }
}

struct EventStream(Receiver<Event>);

impl futures_core::Stream for EventStream {
    type Item = Result<Event, Infallible>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_recv(context).map(|event| event.map(Ok))
    }
}
