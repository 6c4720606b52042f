//! Turns requests into steps of an executor, on a thread of its own.
//!
//! This file is the handle that callers hold. `worker` has the serving loop, `batch` decides what a step holds,
//! `pacing` how long a chunk is, and `job` follows one request. `prefix_cache` keeps account of state, with `pages`
//! and `prefix_tree`, and `persistence` carries it to the disk and back.

mod batch;
mod job;
#[cfg(test)]
mod mock;
mod pacing;
mod pages;
mod persistence;
mod prefix_cache;
mod prefix_tree;
#[cfg(test)]
mod tests;
mod worker;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use crate::store::HeapStore;
use crate::{
    DiskCache, EngineError, Executor, ExpertCounts, ImageLimits, Limits, PlanSummary, Request, Sink, Speculation,
    Store, SubmitError, images,
};
use job::Job;
use persistence::Persistence;
use prefix_cache::PrefixCache;

#[derive(Clone, Copy, Debug)]
pub struct SchedulerOptions {
    /// Requests that may wait for their turn.
    pub queue_requests: usize,
    /// Host memory for the prefix cache's snapshots and spilled pages. It takes no more than half of what the loaded
    /// model leaves available. 0 switches the cache off.
    pub prefix_cache_bytes: usize,
    pub speculation: Speculation,
}

impl Default for SchedulerOptions {
    fn default() -> SchedulerOptions {
        SchedulerOptions { queue_requests: 256, prefix_cache_bytes: 8 << 30, speculation: Speculation::Auto }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Ready,
    Stopped,
    /// The executor failed, and the engine will not generate again.
    Failed(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    pub pages: usize,
    /// Held by running requests.
    pub pages_used: usize,
    /// Held only by the prefix cache, which gives them up on demand.
    pub pages_cached: usize,
    /// In host memory, and not among `pages`.
    pub pages_spilled: usize,
    pub snapshot_bytes: usize,
    /// The size of the prefix cache on disk.
    pub disk_bytes: u64,
    /// This field and the later ones are totals since the start. Prompt tokens include `cached_tokens`.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    /// The cached tokens that were read from the disk.
    pub disk_tokens: u64,
    pub generated_tokens: u64,
    pub steps: u64,
    /// A round is counted once for each request in it.
    pub rounds: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    /// Times that a request gave up its pages, to be computed again later.
    pub preemptions: u64,
    /// `None` when no expert is offloaded.
    pub experts: Option<ExpertCounts>,
}

struct State {
    arrivals: VecDeque<Job>,
    stats: Stats,
    health: Health,
}

struct Shared {
    state: Mutex<State>,
    wake: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Stops the thread when the last handle goes.
struct Owner {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Owner {
    fn stop(&self) {
        let mut state = self.shared.lock();
        if state.health == Health::Ready {
            state.health = Health::Stopped;
        }
        drop(state);
        self.shared.wake.notify_all();
        let thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take();
        // A sink may hold the last handle, and a thread cannot wait for itself.
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != std::thread::current().id()) {
            let _ = thread.join();
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.stop();
    }
}

#[derive(Clone)]
pub struct Engine {
    owner: Arc<Owner>,
    plan: Option<Arc<PlanSummary>>,
    limits: Limits,
    image_limits: Option<ImageLimits>,
    queue_requests: usize,
}

/// Cancels its request when dropped.
#[must_use = "dropping a ticket cancels its request"]
#[derive(Debug)]
pub struct Ticket(Arc<AtomicBool>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn open_store(executor: &mut dyn Executor, max_bytes: usize) -> Result<Box<dyn Store>, EngineError> {
    let spare_bytes = crate::host_memory::available_bytes().map_or(usize::MAX, |available| (available / 2) as usize);
    let bytes = max_bytes.min(spare_bytes).min(executor.host_room().max_bytes);
    let pages = executor.limits().pages;
    let store = match executor.open_store(bytes) {
        Some(store) => store,
        None => Box::new(HeapStore::within(bytes, executor, pages)?),
    };
    let size = store.size();
    if max_bytes > 0 && size.snapshot_bytes > 0 && size.snapshots == 0 {
        let (snapshot_mib, mib) = (size.snapshot_bytes.div_ceil(1 << 20), bytes >> 20);
        tracing::warn!("no prefix is cached: a snapshot takes {snapshot_mib} MiB, and the cache may have {mib} MiB");
    } else if size.bytes() > 0 {
        let (mib, tokens) = (size.bytes().div_ceil(1 << 20), size.pages * executor.limits().page_tokens);
        tracing::info!("prefix cache: {mib} MiB of host memory for {} snapshots and {tokens} tokens", size.snapshots);
    }
    Ok(store)
}

impl Engine {
    pub fn start(executor: Box<dyn Executor>, options: SchedulerOptions) -> Engine {
        Engine::start_with_disk(executor, options, None)
    }

    /// Only one engine at a time may have a folder.
    pub fn start_with_disk(
        mut executor: Box<dyn Executor>,
        options: SchedulerOptions,
        disk: Option<DiskCache>,
    ) -> Engine {
        let (mut limits, image_limits) = (executor.limits(), executor.vision().map(|vision| vision.image_limits()));
        limits.context_tokens = limits.context_tokens.min(limits.pages.saturating_mul(limits.page_tokens));
        let disk_bytes = disk.as_ref().map_or(0, |disk| disk.folder.bytes());
        let stats = Stats { pages: limits.pages, disk_bytes, ..Stats::default() };
        let state = Mutex::new(State { arrivals: VecDeque::new(), stats, health: Health::Ready });
        let shared = Arc::new(Shared { state, wake: Condvar::new() });
        let (for_thread, mut plan) = (shared.clone(), executor.plan());
        let thread = open_store(executor.as_mut(), options.prefix_cache_bytes).and_then(|store| {
            plan.iter_mut().for_each(|plan| plan.host.0.push(("prefix cache", store.size().bytes() as u64)));
            let disk = disk.map(|disk| Persistence::new(disk, &executor.layout(), store.size(), limits.page_tokens));
            let cache = PrefixCache::new(store, limits.pages, limits.page_tokens);
            let run = move || worker::run(executor, limits, cache, disk, options, &for_thread);
            let thread = std::thread::Builder::new().name("engine".into()).spawn(run);
            thread.map_err(|error| EngineError(format!("cannot start a thread: {error}")))
        });
        let thread = thread.map_err(|error| shared.lock().health = Health::Failed(error.0));
        let owner = Arc::new(Owner { shared, thread: Mutex::new(thread.ok()) });
        Engine { owner, plan: plan.map(Arc::new), limits, image_limits, queue_requests: options.queue_requests }
    }

    pub fn submit(&self, request: Request, sink: Sink) -> Result<Ticket, SubmitError> {
        request.validate(self.limits.vocabulary, self.limits.context_tokens)?;
        images::validate(&request.images, &request.prompt, self.image_limits)?;
        let cancelled = Arc::new(AtomicBool::new(false));
        let job = Job::new(request, sink, cancelled.clone());
        let mut state = self.owner.shared.lock();
        match &state.health {
            Health::Ready => {}
            Health::Stopped => return Err(SubmitError::Unavailable("it was shut down".into())),
            Health::Failed(cause) => return Err(SubmitError::Unavailable(cause.clone())),
        }
        let waiting = state.stats.waiting + state.arrivals.len();
        if waiting >= self.queue_requests + (self.limits.sequences - state.stats.running) {
            return Err(SubmitError::QueueFull(waiting));
        }
        state.arrivals.push_back(job);
        self.owner.shared.wake.notify_all();
        Ok(Ticket(cancelled))
    }

    /// `context_tokens` is what one request can really reach.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// `None` without a vision tower.
    pub fn image_limits(&self) -> Option<ImageLimits> {
        self.image_limits
    }

    /// The executor's memory plan, with the prefix cache added.
    pub fn plan(&self) -> Option<&PlanSummary> {
        self.plan.as_deref()
    }

    pub fn stats(&self) -> Stats {
        let state = self.owner.shared.lock();
        Stats { waiting: state.stats.waiting + state.arrivals.len(), ..state.stats }
    }

    pub fn health(&self) -> Health {
        self.owner.shared.lock().health.clone()
    }

    /// Fails the requests that remain after the current step. Waits for prefixes to be saved, and for the executor to
    /// be released.
    pub fn shutdown(&self) {
        self.owner.stop();
    }
}
