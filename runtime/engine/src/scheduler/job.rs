//! One request on its way through the engine: its tokens so far, and the events that it is owed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::prefix_tree::Key;
use crate::disk_cache::entry::{Digest, digest};
use crate::logit_processors::is_allowed;
use crate::sampling;
use crate::{
    Drafts, EngineError, Event, Executor, ExpertCounts, Finish, FinishReason, LogitProcessors, Logprobs, Request,
    Sampled, Sink, Span,
};

/// A chat template ends with a few tokens that open the reply, which the next turn's prompt may spell differently.
const REPLY_OPENING_TOKENS: usize = 8;
/// A shorter prefix is quicker to compute again than to snapshot.
const MIN_SNAPSHOT_TOKENS: usize = 32;
/// Each snapshot splits a chunk, so a prompt gets no more than this many: at its first two places, and its last ones.
const MAX_SNAPSHOTS: usize = 16;
/// Where a prompt leaves a known one, a snapshot pays if it would have saved this many tokens.
const MIN_BRANCH_TOKENS: usize = 512;

const NOTHING_ALLOWED: &str = "the request's constraint and penalties allow no token";

pub(super) struct Job {
    /// The request's prompt has moved to `tokens`, and its bias to `processors`.
    request: Request,
    processors: LogitProcessors,
    /// Of `Request::cache_salt`.
    salt: Option<Digest>,
    /// The tokens that the constraint allows next.
    mask: Option<Vec<u32>>,
    /// The executor sampled before the mask was known, as it does after a draft.
    mask_is_late: bool,
    sink: Sink,
    cancelled: Arc<AtomicBool>,
    pub tokens: Vec<u32>,
    pub prompt_tokens: usize,
    /// How many of `tokens` the executor's state holds.
    pub computed: usize,
    /// How many entries the draft head holds.
    pub absorbed: usize,
    drafted_tokens: usize,
    accepted_tokens: usize,
    pub sequence: usize,
    pub pages: Vec<u32>,
    /// Set once nothing more is to be generated.
    outcome: Option<Result<FinishReason, String>>,
    /// The prompt's scores so far. `None` once they are sent, or if they are not wanted.
    prompt_logprobs: Option<Vec<Logprobs>>,
    /// A length within the reply from which a snapshot is due.
    reply_branch: Option<usize>,
    cached_tokens: usize,
    matched_tokens: usize,
    /// The executor's counts when the job first ran.
    experts_before: Option<ExpertCounts>,
    has_started: bool,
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
            points.drain(2..points.len() + 2 - MAX_SNAPSHOTS);
        }
        let processors = LogitProcessors {
            logit_bias: std::mem::take(&mut request.logit_bias),
            penalties: request.penalties,
            prompt_tokens: tokens.len(),
            valid_tokens: request.valid_tokens,
        };
        Job {
            processors,
            salt: request.cache_salt.take().map(|salt| digest(&[salt.as_bytes()])),
            mask: None,
            mask_is_late: false,
            absorbed: 0,
            drafted_tokens: 0,
            accepted_tokens: 0,
            matched_tokens: 0,
            experts_before: None,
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
            reply_branch: None,
            cached_tokens: 0,
            has_started: false,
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

    /// True once, when the state has reached a token of `Request::snapshot_after`.
    pub fn passed_reply_branch(&mut self) -> bool {
        self.reply_branch.take_if(|length| *length <= self.computed).is_some()
    }

    /// What the prefix cache knows the first `length` tokens by.
    pub fn keys(&self, length: usize) -> Vec<Key> {
        let mut keys: Vec<Key> = self.tokens[..length].iter().map(|&token| token.into()).collect();
        for placed in &self.request.images {
            let run = keys.iter_mut().take(placed.tokens().end).skip(placed.start);
            run.zip(placed.image.hash_words()).for_each(|(key, word)| *key = word | 1 << 63);
        }
        if let Some(salt) = self.salt {
            let words = salt.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)).cycle();
            keys.iter_mut().zip(words).for_each(|(key, word)| *key ^= word);
        }
        keys
    }

    /// Starts on `self.sequence`, which holds `computed` tokens where `matched` were known. Returns whether this is
    /// the first time, and not a return after preemption.
    pub fn admit(&mut self, executor: &mut dyn Executor, computed: usize, matched: usize) -> Result<bool, EngineError> {
        (self.computed, self.absorbed) = (computed, computed.saturating_sub(1));
        if let Some(vision) = executor.vision() {
            vision.show_images(self.sequence, &self.request.images);
        }
        if let Some(sampler) = executor.sampler() {
            sampler.set_logit_processors(self.sequence, &self.processors)?;
        }
        if self.has_started {
            self.cached_tokens = self.cached_tokens.min(computed);
            return Ok(false);
        }
        (self.cached_tokens, self.matched_tokens) = (computed, matched);
        (self.has_started, self.experts_before) = (true, executor.expert_counts()?);
        let points = &mut self.request.snapshot_at;
        let next = points.partition_point(|&point| point <= matched);
        if matched >= points[..next].last().map_or(computed, |&before| before.max(computed)) + MIN_BRANCH_TOKENS {
            points.insert(next, matched);
        }
        Ok(true)
    }

    /// Asks the constraint what may follow, if a step that runs up to `end` samples a token.
    pub fn constrain(&mut self, executor: &mut dyn Executor, end: usize) -> Result<(), EngineError> {
        if end == self.tokens.len() {
            self.ask_for_mask(false);
        }
        let masked = self.mask.as_ref().zip(executor.sampler());
        masked.map_or(Ok(()), |(mask, sampler)| sampler.set_token_mask(self.sequence, mask))
    }

    fn ask_for_mask(&mut self, is_late: bool) {
        let Some(constraint) = &mut self.request.constraint else { return };
        self.mask_is_late = is_late;
        match constraint.mask() {
            Ok(Some(mask)) if mask.iter().all(|&word| word == 0) => {
                self.outcome = Some(Err("the request's constraints allow no token".into()));
            }
            Ok(mask) => self.mask = mask,
            Err(cause) => self.outcome = Some(Err(cause)),
        }
    }

    /// Gives the draft head, if there is one, its first `entries`.
    pub fn absorb(&mut self, executor: &mut dyn Executor, entries: usize) -> Result<(), EngineError> {
        let Some(drafter) = executor.drafter().filter(|_| self.absorbed < entries) else { return Ok(()) };
        drafter.absorb(&Span { start: self.absorbed, ..self.span(entries + 1) })?;
        self.absorbed = entries;
        Ok(())
    }

    /// Takes in the rows of a span with drafts for as long as each draft is the token that was chosen. Returns how many.
    pub fn accept(
        &mut self,
        executor: &mut dyn Executor,
        first_row: usize,
        Sampled { drafts, tokens: sampled }: &Sampled,
        context_tokens: usize,
    ) -> Result<usize, EngineError> {
        self.absorbed = self.computed;
        let mut kept = 0;
        loop {
            self.advance(executor, first_row + kept, self.tokens.len(), sampled[kept], context_tokens)?;
            kept += 1;
            if self.is_over() || drafts.get(kept - 1) != self.tokens.last() {
                break;
            }
            self.ask_for_mask(true);
        }
        self.drafted_tokens += drafts.len();
        self.accepted_tokens += kept - 1;
        Ok(kept)
    }

    pub fn span(&self, end: usize) -> Span<'_> {
        let (sequence, sampling) = (self.sequence, self.request.sampling);
        Span { sampling, ..Span::new(sequence, &self.tokens[..end], self.computed, &self.pages) }
    }

    /// The span of the last token and the drafts, which must have been added to `tokens`.
    pub fn span_with_drafts(&self) -> Span<'_> {
        Span { drafts: Some(Drafts { absorbed: self.absorbed }), ..self.span(self.tokens.len()) }
    }

    /// Takes in a step that ran this job's tokens up to `end`, from `first_row` on, and sampled `sampled`.
    pub fn advance(
        &mut self,
        executor: &mut dyn Executor,
        first_row: usize,
        end: usize,
        sampled: u32,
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
        let chosen = self.choose(executor, first_row + end - start - 1, sampled)?;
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
        sampled: u32,
    ) -> Result<Result<(u32, Option<Logprobs>), String>, EngineError> {
        let (request, mask, vocabulary) = (&self.request, self.mask.take(), executor.limits().vocabulary);
        if sampled as usize >= vocabulary {
            return Ok(Err(sampling::NOT_NUMBERS.into()));
        }
        let (mut token, has_sampler) = (sampled, executor.sampler().is_some());
        if let Some((mask, sampler)) = mask.as_deref().filter(|_| self.mask_is_late).zip(executor.sampler()) {
            // The best of all tokens is also the best of those allowed, if it is one of them.
            if request.sampling.temperature > 0.0 || !is_allowed(mask, sampled as usize) {
                token = sampler.resample(row, mask)?;
            }
            if token as usize >= vocabulary {
                return Ok(Err(NOTHING_ALLOWED.into()));
            }
        }
        let adjusts = !has_sampler && (mask.is_some() || !self.processors.is_neutral(vocabulary));
        if !adjusts && request.logprobs.is_none() {
            return Ok(Ok((token, None)));
        }
        let logits = executor.logits(row)?;
        if !sampling::are_numbers(&logits) {
            return Ok(Err(sampling::NOT_NUMBERS.into()));
        }
        if adjusts {
            let mut adjusted = logits.clone();
            self.processors.apply(&mut adjusted, &self.tokens, mask.as_deref());
            match sampling::sample(&adjusted, request.sampling, self.tokens.len() - 1) {
                Some(allowed) => token = allowed,
                None => return Ok(Err(NOTHING_ALLOWED.into())),
            }
        }
        Ok(Ok((token, request.logprobs.map(|count| sampling::logprobs(&logits, token, count)))))
    }

    fn push(&mut self, token: u32, logprobs: Option<Logprobs>, context_tokens: usize) -> Result<(), String> {
        self.tokens.push(token);
        if self.tokens.len() >= self.prompt_tokens + MIN_SNAPSHOT_TOKENS && self.request.snapshot_after.contains(&token)
        {
            self.reply_branch = Some(self.tokens.len());
            self.request.snapshot_after.clear();
        }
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

    /// `experts` are the executor's counts now.
    pub fn finish(mut self, experts: Option<ExpertCounts>) {
        let expert_hit_rate = experts.zip(self.experts_before).and_then(|(now, before)| {
            let (hits, misses) = (now.hits - before.hits, now.misses - before.misses);
            (hits + misses > 0).then(|| hits as f64 / (hits + misses) as f64)
        });
        let event = match self.outcome.take().unwrap_or(Ok(FinishReason::Cancelled)) {
            Err(cause) => Event::Failed(cause),
            Ok(reason) => Event::Finished(Finish {
                reason,
                prompt_tokens: self.prompt_tokens,
                cached_tokens: self.cached_tokens,
                matched_tokens: self.matched_tokens,
                drafted_tokens: self.drafted_tokens,
                accepted_tokens: self.accepted_tokens,
                expert_hit_rate,
                completion_tokens: self.tokens.len() - self.prompt_tokens,
            }),
        };
        self.send(event);
    }

    /// A request that had already reached its end keeps it.
    pub fn abort(mut self, cause: &str) {
        self.outcome.get_or_insert_with(|| Err(cause.into()));
        self.finish(None);
    }
}
