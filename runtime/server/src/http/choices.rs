//! The generations of one request. It has no more of them in the engine than can run at once, so that a large batch
//! neither overflows the queue nor keeps other requests waiting until its end.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use sinter_chat::{Batch, ErrorKind, Generation, Reply, RequestError, catch_panic};
use sinter_engine::{Engine, Health};

use super::State;
use super::models::Lease;
use crate::api::{Events, Writer};

/// How long a request waits when others have filled the queue between two of its choices.
const RETRY: Duration = Duration::from_millis(20);
/// More scores than this take long enough to write that it happens on another thread.
const MAX_INLINE_SCORES: usize = 32;

pub struct Choices {
    pub state: Arc<State>,
    pub failure: Option<RequestError>,
    /// The choices that have ended, in order once all have.
    pub replies: Vec<Reply>,
    api: &'static str,
    engine: Engine,
    batch: Batch,
    running: Vec<Running>,
    /// The last field, so that the model stays loaded until the others have let go of it.
    lease: Lease,
}

struct Running {
    generation: Generation,
    is_announced: bool,
    /// Whether the engine has said anything yet. An echoed prompt waits for that, which brings its scores.
    has_news: bool,
    scores_written: usize,
}

impl Choices {
    /// Starts the first choice, so that a full queue refuses the request as a whole.
    pub fn start(
        state: Arc<State>,
        lease: Lease,
        api: &'static str,
        engine: Engine,
        batch: Batch,
    ) -> Result<Choices, RequestError> {
        let mut choices =
            Choices { state, failure: None, replies: Vec::new(), api, engine, batch, running: Vec::new(), lease };
        choices.start_next().map(|()| choices)
    }

    pub fn has_ended(&self) -> bool {
        self.failure.is_some() || self.replies.len() == self.batch.choices()
    }

    fn start_next(&mut self) -> Result<(), RequestError> {
        let generation = self.batch.start(self.replies.len() + self.running.len())?;
        self.running.push(Running { generation, is_announced: false, has_news: false, scores_written: 0 });
        Ok(())
    }

    /// A prompt's further samples wait until the first has computed it, and then find it in the prefix cache.
    fn may_start_next(&self) -> bool {
        let next = self.replies.len() + self.running.len();
        let is_computing =
            |running: &Running| running.generation.reply.choice == self.batch.first_sample(next) && !running.has_news;
        next < self.batch.choices()
            && self.running.len() < self.engine.limits().sequences
            && !self.running.iter().any(is_computing)
    }

    /// Waits for something to happen. Abandoning the wait loses nothing.
    pub async fn advance(&mut self) {
        while self.may_start_next() {
            match self.start_next() {
                Ok(()) => {}
                Err(error) if error.kind == ErrorKind::Unavailable && self.engine.health() == Health::Ready => break,
                Err(error) => return self.failure = Some(error),
            }
        }
        if self.running.is_empty() {
            return tokio::time::sleep(RETRY).await;
        }
        let poll = |context: &mut std::task::Context| {
            let mut poll = Poll::Pending;
            for running in &mut self.running {
                if let Poll::Ready(outcome) = running.generation.poll_advance(context) {
                    self.failure = self.failure.take().or(outcome.err());
                    (running.has_news, poll) = (true, Poll::Ready(()));
                }
            }
            poll
        };
        std::future::poll_fn(poll).await;
    }

    /// Whether the next `write` could hold the other connections up.
    pub fn is_slow_to_write(&self) -> bool {
        self.running.iter().filter(|running| running.has_news).any(|Running { generation, scores_written, .. }| {
            generation.finished || generation.reply.scores.len() - scores_written > MAX_INLINE_SCORES
        })
    }

    /// The events for what has happened since the last ones.
    pub fn write(&mut self, writer: &mut dyn Writer) -> Events {
        let mut out = Events::new();
        let written = catch_panic(|| {
            for running in &mut self.running {
                let (Generation { reply, finished, .. }, before) = (&mut running.generation, out.len());
                if !std::mem::replace(&mut running.is_announced, true) {
                    writer.begin(reply, &mut out);
                }
                if running.has_news {
                    reply.take_updates().iter().for_each(|update| writer.update(reply, update, &mut out));
                    running.scores_written =
                        if out.len() > before { reply.scores.len() } else { running.scores_written };
                }
                if *finished {
                    writer.end(reply, &mut out);
                }
            }
            self.retire();
            if self.replies.len() == self.batch.choices() {
                writer.close(&self.replies, &mut out);
            }
            Ok(())
        });
        self.failure = self.failure.take().or(written.err());
        self.failure.iter().for_each(|error| writer.fail(error, &mut out));
        out
    }

    /// Stands for `write` when the response is not streamed.
    pub fn skip_events(&mut self) {
        self.running.iter_mut().for_each(|running| _ = running.generation.reply.take_updates());
        self.retire();
    }

    fn retire(&mut self) {
        while let Some(at) = self.running.iter().position(|running| running.generation.finished) {
            let Running { generation, .. } = self.running.remove(at);
            self.account(&generation, None);
            let place = self.replies.partition_point(|reply| reply.choice < generation.reply.choice);
            self.replies.insert(place, generation.reply);
        }
    }

    /// Adds a choice that has ended, in whatever way, to the metrics and the log.
    fn account(&self, generation: &Generation, failure: Option<&RequestError>) {
        let Generation { reply, first_token, finished, finish, .. } = generation;
        let outcome = match failure {
            Some(error) => {
                tracing::error!("{}", error.message);
                "error"
            }
            None if !finished => "abort",
            None if reply.ending.is_cut_off() => "length",
            None => "stop",
        };
        let total = generation.started.elapsed();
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

/// This is also what happens when the client leaves.
impl Drop for Choices {
    fn drop(&mut self) {
        self.running.iter().for_each(|running| self.account(&running.generation, self.failure.as_ref()));
    }
}
