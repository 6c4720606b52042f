//! What one step holds: a token of each request that is decoding, perhaps with drafts, and then chunks of prompts.

use super::job::Job;
use crate::{EngineError, Executor, Limits, MAX_BACKLOG, OPEN_DRAFT, Sampled};

/// A later prompt joins a step only while the step stays this short, since the earlier prompts wait for it. So short a
/// step is bound by reading the weights, and the prompts share that.
const SHARED_PROMPT_ROWS: usize = 512;

/// One request's span in a step.
#[derive(Clone, Copy)]
pub(super) struct Part {
    /// An index into the running jobs.
    pub job: usize,
    /// The span runs the job's tokens up to this length, and then the drafts.
    pub end: usize,
    pub drafts: usize,
}

#[derive(Default)]
pub(super) struct Batch {
    pub parts: Vec<Part>,
    pub rows: usize,
}

/// What a step did for one `Part`.
pub(super) struct Outcome {
    /// The rows of its span that count: all of a chunk, or one more than the drafts that were accepted.
    pub kept_rows: usize,
    pub new_tokens: usize,
}

impl Batch {
    pub fn push(&mut self, jobs: &[Job], part: Part) {
        self.rows += part.end - jobs[part.job].computed + part.drafts;
        self.parts.push(part);
    }

    /// Adds a chunk of the oldest prompt, and later prompts that are short. Each entry of `prompts` is a job and the
    /// length at which its chunk must end at the latest.
    pub fn add_chunks(&mut self, jobs: &[Job], prompts: &[(usize, usize)], chunk_tokens: usize, limits: &Limits) {
        // Decode rows ride with a chunk unless they would crowd it out.
        if 2 * self.rows > limits.step_rows {
            *self = Batch::default();
        }
        for (number, &(job, stop)) in prompts.iter().enumerate() {
            let (start, room) = (jobs[job].computed, chunk_tokens.min(limits.step_rows - self.rows));
            if number > 0 && stop - start > room.min(SHARED_PROMPT_ROWS.saturating_sub(self.rows)) {
                break;
            }
            self.push(jobs, Part { job, end: stop.min(start + room), drafts: 0 });
        }
    }

    /// Runs the step, and hands each job its tokens.
    pub fn run(
        &self,
        executor: &mut dyn Executor,
        jobs: &mut [Job],
        context_tokens: usize,
    ) -> Result<Vec<Outcome>, EngineError> {
        let sampled = self.step(executor, jobs)?;
        let (mut outcomes, mut first_row) = (Vec::new(), 0);
        for (part, sampled) in self.parts.iter().zip(sampled) {
            let job = &mut jobs[part.job];
            let (rows, tokens_before) = (part.end - job.computed, job.tokens.len());
            let kept_rows = match part.drafts {
                0 => job.advance(executor, first_row, part.end, sampled.token(), context_tokens).map(|()| rows)?,
                _ => job.accept(executor, first_row, &sampled, context_tokens)?,
            };
            outcomes.push(Outcome { kept_rows, new_tokens: job.tokens.len() - tokens_before });
            first_row += rows + part.drafts;
        }
        let drafted = self.parts.iter().zip(&outcomes).filter(|(part, _)| part.drafts > 0);
        let kept = Vec::from_iter(drafted.map(|(_, outcome)| outcome.kept_rows));
        if let Some(drafter) = executor.drafter().filter(|_| !kept.is_empty()) {
            drafter.commit(&kept)?;
        }
        // The hidden states of a long chunk last only until the next step.
        for part in self.parts.iter().filter(|part| part.drafts == 0) {
            if part.end - jobs[part.job].absorbed > MAX_BACKLOG {
                jobs[part.job].absorb(executor, part.end - 1)?;
            }
        }
        Ok(outcomes)
    }

    fn step(&self, executor: &mut dyn Executor, jobs: &mut [Job]) -> Result<Vec<Sampled>, EngineError> {
        for &Part { job, end, drafts } in &self.parts {
            let job = &mut jobs[job];
            // The draft head catches up only when this step would overwrite a hidden state that it has yet to see.
            if drafts == 0 && end - job.absorbed > MAX_BACKLOG {
                job.absorb(executor, job.computed)?;
            }
            job.constrain(executor, end)?;
        }
        let drafting = || self.parts.iter().filter(|part| part.drafts > 0);
        drafting().for_each(|part| jobs[part.job].tokens.resize(part.end + part.drafts, OPEN_DRAFT));
        let span = |part: &Part| match part.drafts {
            0 => jobs[part.job].span(part.end),
            _ => jobs[part.job].span_with_drafts(),
        };
        let sampled = executor.step(&Vec::from_iter(self.parts.iter().map(span)));
        drafting().for_each(|part| jobs[part.job].tokens.truncate(part.end));
        sampled.and_then(|sampled| match sampled.len() == self.parts.len() {
            true => Ok(sampled),
            false => Err(EngineError(format!("a step of {} spans sampled {}", self.parts.len(), sampled.len()))),
        })
    }
}
