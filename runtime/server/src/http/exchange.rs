//! One generating request, from its body to its last byte and its line in the log.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use sinter_chat::{Fields, Generation, Input, Reply, RequestError, catch_panic};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::time::Instant;

use super::body::Received;
use super::models::Lease;
use super::prepare::{lease, off_thread, prepare};
use super::{State, json_response, refusal};
use crate::api::{Events, Exchange, Served, Writer};

/// More scores than this take long enough to write that it happens on another thread.
const MAX_INLINE_SCORES: usize = 32;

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
        if let Input::Chat(conversation) = &mut job.input {
            conversation.thinking_budget = conversation.thinking_budget.or(state.options.thinking_budget);
        }
        let started = Generation::start(&lease.served.model, &engine, job, cancellation);
        Ok((
            started.map(|generation| Running { generation, state: state.clone(), lease, api, failure: None }),
            stream,
            writer,
        ))
    });
    let (sender, receiver) = channel(16);
    match preparing.await? {
        (Ok(mut running), false, mut writer) => {
            while !running.generation.finished {
                running.advance().await;
                running.failure.clone().map_or(Ok(()), Err)?;
                running.generation.reply.take_updates();
            }
            return off_thread(move || Ok(writer.whole(&running.generation.reply))).await.map(json_response);
        }
        (Ok(running), true, writer) => _ = tokio::spawn(stream(running, writer, sender)),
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

async fn stream(mut running: Running, mut writer: Box<dyn Writer>, client: Sender<Event>) {
    let mut out = Events::new();
    writer.begin(&running.generation.reply, &mut out);
    let (mut last_sent, mut scores_sent) = (Instant::now(), 0);
    loop {
        if !out.is_empty() {
            if !send(std::mem::take(&mut out), &client).await {
                return;
            }
            last_sent = Instant::now();
        }
        if running.generation.finished || running.failure.is_some() {
            return;
        }
        tokio::select! {
            biased;
            () = client.closed() => return,
            () = tokio::time::sleep_until(last_sent + running.state.options.keep_alive) => {
                writer.keep_alive(&mut out);
                continue;
            }
            () = running.advance() => {}
        }
        let scores = running.generation.reply.scores.len();
        if running.generation.finished || scores - scores_sent > MAX_INLINE_SCORES {
            let Ok(written) = off_thread(move || Ok((running.write(&mut *writer), running, writer))).await else {
                return;
            };
            (out, running, writer) = written;
        } else {
            out = running.write(&mut *writer);
        }
        if !out.is_empty() {
            scores_sent = scores;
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

/// Accounts for its generation when dropped, which is also what happens when the client leaves.
struct Running {
    generation: Generation,
    state: Arc<State>,
    lease: Lease,
    api: &'static str,
    failure: Option<RequestError>,
}

impl Running {
    async fn advance(&mut self) {
        self.failure = self.generation.advance().await.err();
    }

    /// The events for what has happened since the last ones.
    fn write(&mut self, writer: &mut dyn Writer) -> Events {
        let (Generation { reply, finished, .. }, mut out) = (&mut self.generation, Events::new());
        let written = catch_panic(|| {
            reply.take_updates().iter().for_each(|update| writer.update(reply, update, &mut out));
            if *finished {
                writer.end(reply, &mut out);
            }
            Ok(())
        });
        self.failure = self.failure.take().or(written.err());
        self.failure.iter().for_each(|error| writer.fail(error, &mut out));
        out
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Generation { reply, first_token, finished, finish, .. } = &self.generation;
        let outcome = match &self.failure {
            Some(error) => {
                tracing::error!("{}", error.message);
                "error"
            }
            None if !finished => "abort",
            None if reply.ending.is_cut_off() => "length",
            None => "stop",
        };
        let total = self.generation.started.elapsed();
        self.lease.metrics.record(outcome, *first_token, total);
        let decoding_s = first_token.map(|first| (total - first).as_secs_f64());
        let decoded = reply.usage.completion_tokens.saturating_sub(1) as f64;
        let drafting = finish.filter(|finish| finish.drafted_tokens > 0);
        tracing::info!(
            api = self.api,
            outcome,
            prompt_tokens = reply.usage.prompt_tokens,
            cached_tokens = finished.then_some(reply.usage.cached_tokens),
            cache_miss_at = finish.map(|finish| finish.matched_tokens).filter(|at| at + 1 < reply.usage.prompt_tokens),
            completion_tokens = reply.usage.completion_tokens,
            first_token_ms = first_token.map(|time| time.as_millis()),
            tokens_per_s =
                decoding_s.filter(|_| decoded > 0.0).map(|seconds| (decoded / seconds * 10.0).round() / 10.0),
            drafted_tokens = drafting.map(|finish| finish.drafted_tokens),
            accepted_tokens = drafting.map(|finish| finish.accepted_tokens),
            expert_hit_rate = finish.and_then(|finish| finish.expert_hit_rate).map(|rate| (rate * 1e3).round() / 1e3),
            "request"
        );
    }
}
