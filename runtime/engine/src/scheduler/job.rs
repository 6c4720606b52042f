//! One request on its way through the engine: its tokens so far, and the events that it is owed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::sampling;
use crate::{EngineError, Event, Executor, Finish, FinishReason, Logprobs, Penalties, Request, Sink, Span};

/// A chat template ends with a few tokens that open the reply, which the next turn's prompt may spell differently.
const REPLY_OPENING_TOKENS: usize = 8;
/// A shorter prefix is quicker to compute again than to snapshot.
const MIN_SNAPSHOT_TOKENS: usize = 32;
/// Each snapshot splits a chunk and copies the state, so only the first and the last few are taken.
const MAX_SNAPSHOTS: usize = 4;

pub(super) struct Job {
    /// Its prompt has moved to `tokens`.
    request: Request,
    sink: Sink,
    cancelled: Arc<AtomicBool>,
    pub tokens: Vec<u32>,
    pub prompt_tokens: usize,
    /// How many of `tokens` the executor's state holds.
    pub computed: usize,
    pub sequence: usize,
    pub pages: Vec<u32>,
    /// Set once nothing more is to be generated.
    outcome: Option<Result<FinishReason, String>>,
    /// `None` once sent, or if not wanted.
    prompt_logprobs: Option<Vec<Logprobs>>,
    cached_tokens: usize,
    submitted: Instant,
    queued: Option<Duration>,
    first_token: Option<Duration>,
}

impl Job {
    pub fn new(mut request: Request, sink: Sink, cancelled: Arc<AtomicBool>) -> Job {
        let tokens = std::mem::take(&mut request.prompt);
        let points = &mut request.snapshot_at;
        if points.is_empty() {
            points.push(tokens.len().saturating_sub(REPLY_OPENING_TOKENS));
        }
        points.retain(|point| (MIN_SNAPSHOT_TOKENS..=tokens.len()).contains(point));
        points.sort_unstable();
        points.dedup();
        if points.len() > MAX_SNAPSHOTS {
            points.drain(1..points.len() + 1 - MAX_SNAPSHOTS);
        }
        Job {
            prompt_logprobs: request.prompt_logprobs.then(Vec::new),
            request,
            sink,
            cancelled,
            prompt_tokens: tokens.len(),
            tokens,
            computed: 0,
            sequence: 0,
            pages: Vec::new(),
            outcome: None,
            cached_tokens: 0,
            submitted: Instant::now(),
            queued: None,
            first_token: None,
        }
    }

    pub fn is_over(&self) -> bool {
        self.outcome.is_some() || self.cancelled.load(Ordering::Relaxed)
    }

    pub fn is_decoding(&self) -> bool {
        self.computed + 1 == self.tokens.len()
    }

    pub fn reads_cache(&self) -> bool {
        self.request.reuse_prefix && self.prompt_logprobs.is_none()
    }

    /// State that led to a failure is not worth resuming.
    pub fn writes_cache(&self) -> bool {
        self.request.reuse_prefix && !matches!(self.outcome, Some(Err(_)))
    }

    pub fn snapshot_points(&self) -> &[usize] {
        &self.request.snapshot_at
    }

    /// Returns whether this is the first time, and not a return after preemption.
    pub fn admit(&mut self, sequence: usize, computed: usize) -> bool {
        (self.sequence, self.computed) = (sequence, computed);
        let first = self.queued.is_none();
        self.cached_tokens = if first { computed } else { self.cached_tokens.min(computed) };
        self.queued.get_or_insert(self.submitted.elapsed());
        first
    }

    pub fn span(&self, end: usize) -> Span<'_> {
        let (sequence, draw) = (self.sequence, self.request.draw);
        Span { sequence, tokens: &self.tokens[..end], start: self.computed, pages: &self.pages, draw }
    }

    /// Takes in a step that ran this job's tokens up to `end`, from `first_row` on, and drew `drawn`.
    pub fn advance(
        &mut self,
        executor: &mut dyn Executor,
        first_row: usize,
        end: usize,
        drawn: u32,
        context_tokens: usize,
    ) -> Result<(), EngineError> {
        let start = std::mem::replace(&mut self.computed, end);
        self.score_prompt(executor, first_row, start)?;
        if end < self.tokens.len() || self.is_over() {
            return Ok(());
        }
        if let Some(scores) = self.prompt_logprobs.take() {
            self.send(Event::PromptLogprobs(scores));
        }
        if self.request.max_tokens == 0 {
            self.outcome = Some(Ok(FinishReason::Length));
            return Ok(());
        }
        let chosen = self.choose(executor, first_row + end - start - 1, drawn)?;
        if let Err(cause) = chosen.and_then(|(token, logprobs)| self.push(token, logprobs, context_tokens)) {
            self.outcome = Some(Err(cause));
        }
        Ok(())
    }

    fn score_prompt(&mut self, executor: &mut dyn Executor, first_row: usize, start: usize) -> Result<(), EngineError> {
        let Some(scores) = &mut self.prompt_logprobs else { return Ok(()) };
        for position in scores.len()..self.computed.min(self.prompt_tokens - 1) {
            if self.cancelled.load(Ordering::Relaxed) {
                break;
            }
            let logits = executor.logits(first_row + position - start)?;
            if !sampling::are_numbers(&logits) {
                self.outcome = Some(Err(sampling::NOT_NUMBERS.into()));
                break;
            }
            scores.push(sampling::logprobs(&logits, self.tokens[position + 1], self.request.logprobs.unwrap_or(0)));
        }
        Ok(())
    }

    /// The outer error is the executor's; the inner one fails this request alone.
    fn choose(
        &mut self,
        executor: &mut dyn Executor,
        row: usize,
        drawn: u32,
    ) -> Result<Result<(u32, Option<Logprobs>), String>, EngineError> {
        let request = &mut self.request;
        let mask = match request.constraint.as_mut().map_or(Ok(None), |constraint| constraint.mask()) {
            Ok(mask) => mask,
            Err(cause) => return Ok(Err(cause)),
        };
        if drawn as usize >= executor.limits().vocabulary {
            return Ok(Err(sampling::NOT_NUMBERS.into()));
        }
        let adjusts = mask.is_some() || request.penalties != Penalties::NONE || !request.logit_bias.is_empty();
        if !adjusts && request.logprobs.is_none() {
            return Ok(Ok((drawn, None)));
        }
        let logits = executor.logits(row)?;
        if !sampling::are_numbers(&logits) {
            return Ok(Err(sampling::NOT_NUMBERS.into()));
        }
        let mut token = drawn;
        if adjusts {
            let mut adjusted = logits.clone();
            sampling::bias(&mut adjusted, &request.logit_bias);
            sampling::penalise(&mut adjusted, request.penalties, &self.tokens, self.prompt_tokens);
            if let Some(mask) = &mask {
                sampling::mask(&mut adjusted, mask);
            }
            match sampling::draw(&adjusted, request.draw, self.tokens.len() - 1) {
                Some(allowed) => token = allowed,
                None => return Ok(Err("the request's constraint and penalties allow no token".into())),
            }
        }
        Ok(Ok((token, request.logprobs.map(|count| sampling::logprobs(&logits, token, count)))))
    }

    fn push(&mut self, token: u32, logprobs: Option<Logprobs>, context_tokens: usize) -> Result<(), String> {
        self.first_token.get_or_insert(self.submitted.elapsed());
        self.tokens.push(token);
        if self.request.stop_tokens.contains(&token) {
            self.outcome = Some(Ok(FinishReason::Stop(token)));
            return Ok(());
        }
        if let Some(constraint) = &mut self.request.constraint {
            constraint.accept(token)?;
        }
        self.send(Event::Token { token, logprobs });
        let is_full = self.tokens.len() >= context_tokens;
        if !self.is_over() && (is_full || self.tokens.len() - self.prompt_tokens >= self.request.max_tokens) {
            self.outcome = Some(Ok(FinishReason::Length));
        }
        Ok(())
    }

    fn send(&mut self, event: Event) {
        if !(self.sink)(event) {
            self.cancelled.store(true, Ordering::Relaxed);
        }
    }

    pub fn finish(mut self) {
        let total = self.submitted.elapsed();
        let event = match self.outcome.take().unwrap_or(Ok(FinishReason::Cancelled)) {
            Err(cause) => Event::Failed(cause),
            Ok(reason) => Event::Finished(Finish {
                reason,
                prompt_tokens: self.prompt_tokens,
                cached_tokens: self.cached_tokens,
                completion_tokens: self.tokens.len() - self.prompt_tokens,
                queued: self.queued.unwrap_or(total),
                first_token: self.first_token,
                total,
            }),
        };
        self.send(event);
    }

    /// A request that had already reached its end keeps it.
    pub fn abort(mut self, cause: &str) {
        self.outcome.get_or_insert_with(|| Err(cause.into()));
        self.finish();
    }
}
