//! The engine's loop: admit, run one step, retire.
//!
//! A request is admitted with pages for its prompt, and takes more as it grows. When none is left, the prefix cache
//! gives way first, then the youngest request, which goes back to the head of the queue. Any one request fits the KV
//! cache, so the oldest always advances.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use super::batch::{Batch, Outcome, Part};
use super::job::Job;
use super::pacing::{Chunk, Pacing};
use super::persistence::Persistence;
use super::prefix_cache::PrefixCache;
use super::{Health, SchedulerOptions, Shared, Stats};
use crate::speculation::DepthChooser;
use crate::{EngineError, Executor, Limits, Speculation};

/// The most chunks that an executor may overlap. More chunks keep its GPUs busier, but nothing else happens until they end.
const OVERLAPPED_CHUNKS_ALONE: usize = 8;
const OVERLAPPED_CHUNKS: usize = 3;
/// Reading the expert counts waits for the device, so a long reply does it only once in this many steps.
const EXPERT_COUNT_STEPS: u64 = 128;

struct Worker {
    executor: Box<dyn Executor>,
    limits: Limits,
    waiting: VecDeque<Job>,
    /// Oldest first.
    running: Vec<Job>,
    /// The jobs that are owed their last event.
    retired: Vec<Job>,
    cache: PrefixCache,
    caches: bool,
    disk: Option<Persistence>,
    pacing: Pacing,
    /// `None` when nothing is drafted.
    depths: Option<DepthChooser>,
    stats: Stats,
}

pub(super) fn run(
    mut executor: Box<dyn Executor>,
    limits: Limits,
    cache: PrefixCache,
    disk: Option<Persistence>,
    options: SchedulerOptions,
    shared: &Shared,
) {
    let drafts = executor.drafter().is_some() && options.speculation != Speculation::Off;
    let mut worker = Worker {
        pacing: Pacing::new(executor.min_chunk_tokens(), limits.chunk_tokens),
        executor,
        limits,
        waiting: VecDeque::new(),
        running: Vec::new(),
        retired: Vec::new(),
        cache,
        caches: options.prefix_cache_bytes > 0,
        disk,
        depths: drafts.then(|| DepthChooser::new(options.speculation, &limits)),
        stats: shared.lock().stats,
    };
    let failure = match catch_unwind(AssertUnwindSafe(|| worker.serve(shared))) {
        Ok(result) => result.err().map(|error| error.0),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Some(format!("the engine panicked: {}", text.unwrap_or("no message")))
        }
    };
    let mut state = shared.lock();
    if let Some(cause) = &failure {
        tracing::error!("the engine has stopped: {cause}");
        state.health = Health::Failed(cause.clone());
    }
    state.stats = Stats { running: 0, waiting: 0, pages_used: 0, pages_cached: 0, ..state.stats };
    (state.stats.snapshot_bytes, state.stats.pages_spilled) = (0, 0);
    let arrivals = std::mem::take(&mut state.arrivals);
    drop(state);
    for job in worker.retired.into_iter().chain(worker.running).chain(worker.waiting).chain(arrivals) {
        job.abort(failure.as_deref().unwrap_or("the engine was shut down"));
    }
    if let (Some(disk), None) = (&mut worker.disk, failure)
        && let Err(cause) = disk.flush(&worker.cache, worker.executor.as_mut())
    {
        tracing::warn!("the latest prefixes were not saved: {cause}");
    }
}

impl Worker {
    fn serve(&mut self, shared: &Shared) -> Result<(), EngineError> {
        self.stats.experts = self.executor.expert_counts()?;
        while self.collect_arrivals(shared)? {
            self.retire(shared)?;
            while self.admit()? {}
            self.publish(shared);
            match self.step() {
                Err(error) if self.executor.is_sound() => self.fail_running(shared, &error.0),
                outcome => outcome?,
            }
            while let Some(index) = self.running.iter_mut().position(Job::passed_reply_branch) {
                self.remember(index)?;
            }
            self.retire(shared)?;
        }
        Ok(())
    }

    /// After a failed step, the running jobs' state is half written, so none of it is cached.
    fn fail_running(&mut self, shared: &Shared, cause: &str) {
        tracing::error!("the running requests have failed: {cause}");
        let mut failed = std::mem::take(&mut self.running);
        failed.iter_mut().for_each(|job| self.cache.pages.release(std::mem::take(&mut job.pages)));
        self.publish(shared);
        failed.into_iter().for_each(|job| job.abort(cause));
    }

    /// Sleeps while there is no work, and saves prefixes when that is due. False once the engine is to stop.
    fn collect_arrivals(&mut self, shared: &Shared) -> Result<bool, EngineError> {
        let idle_since = (self.running.is_empty() && self.waiting.is_empty()).then(Instant::now);
        loop {
            if let Some(disk) = &mut self.disk
                && disk.due(idle_since).is_some_and(|due| due <= Instant::now())
            {
                disk.save_some(&self.cache, self.executor.as_mut())?;
            }
            let (mut state, disk) = (shared.lock(), self.disk.as_ref());
            state.stats.disk_bytes = disk.map_or(0, Persistence::bytes);
            self.stats.disk_bytes = state.stats.disk_bytes;
            if idle_since.is_none() || !state.arrivals.is_empty() || state.health != Health::Ready {
                self.waiting.append(&mut state.arrivals);
                state.stats.waiting = self.waiting.len();
                return Ok(state.health == Health::Ready);
            }
            let due = disk.and_then(|disk| disk.due(idle_since));
            let patience = due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            drop(shared.wake.wait_timeout(state, patience).unwrap_or_else(PoisonError::into_inner));
        }
    }

    fn publish(&mut self, shared: &Shared) {
        let (pages_used, stored) = (self.cache.pages.held(), self.cache.stored());
        shared.lock().stats = Stats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages_used,
            pages_cached: self.limits.pages - self.cache.pages.free() - pages_used,
            pages_spilled: stored.pages,
            snapshot_bytes: stored.snapshots * stored.snapshot_bytes,
            ..self.stats
        };
    }

    /// The statistics are up to date by the time a request hears that it is over.
    fn retire(&mut self, shared: &Shared) -> Result<(), EngineError> {
        while let Some(index) = self.running.iter().position(Job::is_over) {
            self.stats.experts = self.executor.expert_counts()?;
            self.remember(index)?;
            let mut job = self.running.remove(index);
            self.cache.pages.release(std::mem::take(&mut job.pages));
            self.retired.push(job);
        }
        while let Some(index) = self.waiting.iter().position(Job::is_over) {
            self.retired.extend(self.waiting.remove(index));
        }
        if !self.retired.is_empty() {
            self.publish(shared);
        }
        while let Some(job) = self.retired.pop() {
            job.finish(self.stats.experts);
        }
        Ok(())
    }

    /// Adds what a running job has computed to the prefix cache.
    fn remember(&mut self, index: usize) -> Result<(), EngineError> {
        let job = &mut self.running[index];
        if self.caches && job.writes_cache() && job.computed > 0 {
            job.absorb(self.executor.as_mut(), job.computed - 1)?;
            let keys = job.keys(job.computed);
            self.cache.refresh(&keys, job.snapshot_points());
            self.cache.insert(self.executor.as_mut(), job.sequence, &keys, &job.pages)?;
            if let Some(disk) = &mut self.disk {
                disk.offer(keys, job.snapshot_points());
            }
        }
        Ok(())
    }

    /// Starts the request at the head of the queue, if there is room for it.
    fn admit(&mut self) -> Result<bool, EngineError> {
        let is_free = |sequence: &usize| self.running.iter().all(|job| job.sequence != *sequence);
        let (Some(sequence), Some(job)) = ((0..self.limits.sequences).find(is_free), self.waiting.front()) else {
            return Ok(false);
        };
        let needed = job.tokens.len().div_ceil(self.limits.page_tokens);
        // A spare page for each running request keeps a newcomer from being preempted at once.
        let available = (self.limits.pages - self.cache.pages.held()).saturating_sub(self.running.len());
        if needed > available {
            return Ok(false);
        }
        // The last token always runs, for its logits.
        let keys = job.keys(if self.caches && job.reads_cache() { job.tokens.len() - 1 } else { 0 });
        // Earlier branch points are not passed again, so their snapshots must outlast those of later turns.
        self.cache.refresh(&keys, job.snapshot_points());
        let (hit, matched) = self.cache.find(&keys);
        let pages = self.cache.start(self.executor.as_mut(), sequence, hit, needed)?;
        self.running.extend(self.waiting.pop_front());
        let Some(job) = self.running.last_mut() else { return Ok(false) };
        (job.sequence, job.pages) = (sequence, pages);
        let in_memory = hit.map_or(0, |hit| hit.tokens);
        let computed = match &self.disk {
            Some(disk) => disk.resume(self.executor.as_mut(), sequence, &job.pages, &keys, in_memory)?,
            None => in_memory,
        };
        if job.admit(self.executor.as_mut(), computed, matched.max(computed))? {
            self.stats.disk_tokens += (computed - in_memory) as u64;
            self.stats.prompt_tokens += job.prompt_tokens as u64;
            self.stats.cached_tokens += job.computed as u64;
        }
        Ok(true)
    }

    /// Prompts have their turn when nothing decodes, or when decoding has used up its share of the time.
    fn step(&mut self) -> Result<(), EngineError> {
        let started = Instant::now();
        self.grow_pages()?;
        let prompts_may_run = self.pacing.is_prompts_turn() || !self.running.iter().any(Job::is_decoding);
        let prompts = if prompts_may_run { self.prompts() } else { Vec::new() };
        if prompts.is_empty() {
            self.decode()?;
            self.pacing.after_decoding(started.elapsed());
        } else {
            self.prefill(&prompts)?;
        }
        Ok(())
    }

    /// Gives every running job a page for its last token.
    fn grow_pages(&mut self) -> Result<(), EngineError> {
        let mut index = 0;
        while let Some(job) = self.running.get(index) {
            if job.tokens.len() <= job.pages.len() * self.limits.page_tokens {
                index += 1;
            } else if let Some(page) = self.cache.allocate(self.executor.as_mut())? {
                self.running[index].pages.push(page);
            } else {
                self.preempt_youngest()?;
            }
        }
        Ok(())
    }

    fn preempt_youngest(&mut self) -> Result<(), EngineError> {
        self.remember(self.running.len() - 1)?;
        if let Some(mut job) = self.running.pop() {
            self.cache.pages.release(std::mem::take(&mut job.pages));
            self.stats.preemptions += 1;
            self.waiting.push_front(job);
        }
        Ok(())
    }

    /// The lengths of a job's prompt at which a chunk must end, for a snapshot to be taken.
    fn snapshot_points<'a>(&self, job: &'a Job) -> &'a [usize] {
        if self.caches && self.cache.needs_snapshots() && job.writes_cache() { job.snapshot_points() } else { &[] }
    }

    /// The jobs that are in their prompts, oldest first, each with its next snapshot point or else its length.
    fn prompts(&self) -> Vec<(usize, usize)> {
        let stop = |job: &Job| self.snapshot_points(job).iter().copied().find(|&point| job.computed < point);
        let prompts = self.running.iter().enumerate().filter(|(_, job)| !job.is_decoding());
        prompts.map(|(index, job)| (index, stop(job).unwrap_or(job.tokens.len()))).collect()
    }

    /// The jobs that are decoding, with equally many drafts. Nothing is preempted for the sake of drafts.
    fn decode_rows(&mut self) -> Result<Batch, EngineError> {
        let decoding = Vec::from_iter((0..self.running.len()).filter(|&index| self.running[index].is_decoding()));
        let depths = self.depths.as_ref().filter(|_| !decoding.is_empty());
        let (mut drafts, page_tokens) = (depths.map_or(0, |own| own.choose(decoding.len())), self.limits.page_tokens);
        for &index in &decoding {
            let job = &mut self.running[index];
            let end = job.tokens.len();
            // The draft head starts from a hidden state, and there is none before the first token.
            drafts = if job.computed == 0 { 0 } else { drafts.min(self.limits.context_tokens - end) };
            if end + drafts > job.pages.len() * page_tokens {
                job.pages.extend(self.cache.allocate(self.executor.as_mut())?);
            }
            drafts = drafts.min(job.pages.len() * page_tokens - end);
        }
        let mut batch = Batch::default();
        for job in decoding {
            batch.push(&self.running, Part { job, end: self.running[job].tokens.len(), drafts });
        }
        Ok(batch)
    }

    fn decode(&mut self) -> Result<(), EngineError> {
        let (batch, started) = (self.decode_rows()?, Instant::now());
        let Some(&Part { drafts, .. }) = batch.parts.first() else { return Ok(()) };
        let kept = Vec::from_iter(self.run(&batch)?.iter().map(|outcome| outcome.kept_rows));
        self.depths.iter_mut().for_each(|depths| depths.observe(drafts, &kept, started.elapsed().as_secs_f64()));
        Ok(())
    }

    fn prefill(&mut self, prompts: &[(usize, usize)]) -> Result<(), EngineError> {
        let (started, (oldest, stop)) = (Instant::now(), prompts[0]);
        if self.overlap_chunks(prompts[0])? {
            self.pacing.after_overlapped_chunks(started.elapsed());
        } else {
            let mut batch = self.decode_rows()?;
            let Job { sequence, computed, .. } = self.running[oldest];
            let chunk_tokens = self.pacing.chunk_tokens(sequence, (computed, stop), batch.rows);
            batch.add_chunks(&self.running, prompts, chunk_tokens, &self.limits);
            self.run(&batch)?;
            let end = self.running[oldest].computed;
            self.pacing.after_chunk(Chunk { sequence, end, rows: batch.rows, elapsed: started.elapsed() });
        }
        for &(index, stop) in prompts {
            let job = &self.running[index];
            if job.computed == stop && self.snapshot_points(job).contains(&stop) {
                self.remember(index)?;
            }
        }
        Ok(())
    }

    /// Runs several chunks of a prompt with nothing between them, if the executor gains by that.
    fn overlap_chunks(&mut self, (job, stop): (usize, usize)) -> Result<bool, EngineError> {
        let (start, chunk) = (self.running[job].computed, self.limits.chunk_tokens);
        let chunks = if self.running.len() == 1 { OVERLAPPED_CHUNKS_ALONE } else { OVERLAPPED_CHUNKS };
        let end = stop.min(start + chunks * chunk);
        if end <= start + chunk || !self.executor.overlap_chunks(&self.running[job].span(end)) {
            return Ok(false);
        }
        for start in (start..end).step_by(chunk) {
            let mut batch = Batch::default();
            batch.push(&self.running, Part { job, end: end.min(start + chunk), drafts: 0 });
            self.run(&batch)?;
        }
        Ok(true)
    }

    fn run(&mut self, batch: &Batch) -> Result<Vec<Outcome>, EngineError> {
        let outcomes = batch.run(self.executor.as_mut(), &mut self.running, self.limits.context_tokens)?;
        for (part, outcome) in batch.parts.iter().zip(&outcomes) {
            self.stats.generated_tokens += outcome.new_tokens as u64;
            if part.drafts > 0 {
                self.stats.rounds += 1;
                self.stats.drafted_tokens += part.drafts as u64;
                self.stats.accepted_tokens += outcome.kept_rows as u64 - 1;
            }
        }
        self.stats.steps += 1;
        if self.stats.steps.is_multiple_of(EXPERT_COUNT_STEPS) {
            self.stats.experts = self.executor.expert_counts()?;
        }
        Ok(outcomes)
    }
}
