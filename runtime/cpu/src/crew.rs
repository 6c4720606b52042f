//! Pinned threads that share jobs of some tens of microseconds, while a GPU waits for them.
//!
//! Each thread has a share of a job's units, and takes from the others' shares when its own is done. So a thread that
//! is asleep, slow or without a core delays nobody until it has claimed something. No cache line is written by all.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::Thread;
use std::time::{Duration, Instant};

use sinter_engine::EngineError;

/// Layers follow each other more closely than this, so only a longer wait lets other threads have the core.
const SPIN_TIME: Duration = Duration::from_micros(400);
/// Steps follow each other more closely than this.
pub const AWAKE_TIME: Duration = Duration::from_millis(10);

/// A thread's share of a miss or two.
const SHORT_SHARE_UNITS: usize = 16;

type Task<'a> = &'a (dyn Fn(Range<usize>) + Sync);

/// A pair of cache lines, which processors fetch together.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

#[derive(Default)]
struct Board {
    /// By thread: the next unit in the high half, and the end in the low one.
    shares: Vec<Padded<AtomicU64>>,
    /// Points to a `Task`, which is valid while any unit is unfinished.
    task: Padded<AtomicPtr<()>>,
    finished_units: Padded<AtomicUsize>,
    wakings: Padded<AtomicUsize>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
    is_crowded: bool,
}

impl Board {
    /// Takes half of what is left of a share, or all but an eighth of a short one. Each run starts by waiting for memory,
    /// so runs should be few, but a slow thread has to leave something to the others.
    fn claim(&self, share: usize) -> Option<Range<usize>> {
        let run = |word: u64| {
            let (next, end) = ((word >> 32) as usize, word as u32 as usize);
            let left = end - next;
            next..next + left.div_ceil(2).max((left - left.div_ceil(8)).min(SHORT_SHARE_UNITS))
        };
        let take = |word| Some(run(word).len() as u64).filter(|&units| units > 0).map(|units| word + (units << 32));
        self.shares[share].0.fetch_update(AcqRel, Acquire, take).ok().map(run)
    }

    /// Returns whether the share had anything left.
    fn drain(&self, share: usize) -> bool {
        let mut units = 0;
        while let Some(run) = self.claim(share) {
            units += run.len();
            // SAFETY: `Crew::run` keeps its task alive until these units are counted as finished.
            let task = unsafe { *self.task.0.load(Acquire).cast::<Task>() };
            if catch_unwind(AssertUnwindSafe(|| task(run))).is_err() {
                self.panicked.store(true, Relaxed);
            }
        }
        if units > 0 {
            self.finished_units.0.fetch_add(units, Release);
        }
        units > 0
    }

    fn drain_others(&self, own: usize) {
        (own + 1..self.shares.len()).chain(0..own).for_each(|share| _ = self.drain(share));
    }

    fn serve(&self, own: usize) {
        let (mut active_at, mut wakings) = (Instant::now(), 0);
        while !self.closed.load(Relaxed) {
            let has_worked = self.drain(own);
            if has_worked {
                self.drain_others(own);
            }
            let latest = self.wakings.0.load(Relaxed);
            if has_worked | (std::mem::replace(&mut wakings, latest) != latest) {
                active_at = Instant::now();
            } else if active_at.elapsed() < AWAKE_TIME {
                self.relax(active_at);
            } else {
                self.sleepers.fetch_add(1, SeqCst);
                std::thread::park();
                self.sleepers.fetch_sub(1, SeqCst);
                active_at = Instant::now();
            }
        }
    }

    fn relax(&self, since: Instant) {
        if self.is_crowded || since.elapsed() > SPIN_TIME { std::thread::yield_now() } else { std::hint::spin_loop() }
    }
}

/// The caller of `run` is one of the threads.
pub struct Crew {
    board: Arc<Board>,
    helpers: Vec<Thread>,
    /// The caller's logical processors, if threads are pinned.
    first_core: Vec<usize>,
    /// Counts jobs, and admits one at a time.
    jobs: Mutex<u64>,
}

impl Crew {
    /// A thread for each physical core, but leaving a logical one to the thread that waits for the GPU.
    pub fn default_threads() -> usize {
        let logical = std::thread::available_parallelism().map_or(1, usize::from);
        Some(physical_cores().len()).filter(|&cores| cores > 0).unwrap_or(logical).min(logical - 1).max(1)
    }

    /// Threads that the system refuses are done without.
    pub fn new(threads: usize) -> Crew {
        let (cores, logical) = (physical_cores(), std::thread::available_parallelism().map_or(1, usize::from));
        // A crew that takes only some of the cores may have neighbours, such as replicas, who would choose the same ones.
        let is_pinned = threads <= cores.len() && 2 * threads > cores.len();
        let core = |own: usize| cores.get(own).filter(|_| is_pinned).cloned().unwrap_or_default();
        let shares = (0..threads.max(1)).map(|_| Padded::default()).collect();
        let board = Arc::new(Board { shares, is_crowded: threads >= logical, ..Board::default() });
        let spawn = |own| {
            let (board, core) = (board.clone(), core(own));
            let serve = move || {
                pin_to(&core);
                board.serve(own);
            };
            Some(std::thread::Builder::new().name("experts".into()).spawn(serve).ok()?.thread().clone())
        };
        Crew { helpers: (1..threads).filter_map(spawn).collect(), first_core: core(0), board, jobs: Mutex::new(0) }
    }

    pub fn threads(&self) -> usize {
        self.board.shares.len()
    }

    /// Gives the calling thread the core that was kept for it.
    pub fn pin_caller(&self) {
        pin_to(&self.first_core);
    }

    /// Keeps the threads ready for `AWAKE_TIME`.
    pub fn wake(&self) {
        self.board.wakings.0.fetch_add(1, Relaxed);
        self.unpark();
    }

    fn unpark(&self) {
        if self.board.sleepers.load(SeqCst) > 0 {
            self.helpers.iter().for_each(Thread::unpark);
        }
    }

    /// Goes between two looks at something that has been awaited `since` then.
    pub fn relax(&self, since: Instant) {
        self.board.relax(since);
    }

    /// Calls `task` on runs of `0..units`, with a number that no other job of this crew has.
    pub fn run(&self, units: usize, task: &(dyn Fn(u64, Range<usize>) + Sync)) -> Result<(), EngineError> {
        let (board, threads) = (&*self.board, self.threads());
        let mut jobs = self.jobs.lock().unwrap_or_else(PoisonError::into_inner);
        *jobs += 1;
        let job = *jobs;
        let task: Task = &|run| task(job, run);
        board.task.0.store(std::ptr::from_ref(&task).cast_mut().cast(), Release);
        board.finished_units.0.store(0, Relaxed);
        for (own, share) in board.shares.iter().enumerate() {
            let [first, end] = [own, own + 1].map(|thread| (units * thread / threads) as u64);
            share.0.store(first << 32 | end, Release);
        }
        self.unpark();
        board.drain(0);
        board.drain_others(0);
        let since = Instant::now();
        while board.finished_units.0.load(Acquire) < units {
            board.relax(since);
        }
        if board.panicked.load(Relaxed) {
            board.panicked.store(false, Relaxed);
            return Err(EngineError("a worker for the experts panicked".into()));
        }
        Ok(())
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        self.helpers.iter().for_each(Thread::unpark);
    }
}

/// The logical processors of each core that the process may use.
fn physical_cores() -> Vec<Vec<usize>> {
    let mut cores = BTreeMap::<usize, Vec<usize>>::new();
    // SAFETY: all zeros are an empty set, the call fills no more than its size, and the indices lie within it.
    let allowed = unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(std::process::id() as i32, size_of_val(&set), &mut set);
        Vec::from_iter((0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)))
    };
    for cpu in allowed {
        let siblings =
            std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
        let first = siblings.ok().and_then(|list| list.split([',', '-', '\n']).next()?.parse().ok());
        cores.entry(first.unwrap_or(cpu)).or_default().push(cpu);
    }
    cores.into_values().collect()
}

/// A thread that cannot be pinned is only slower.
fn pin_to(cpus: &[usize]) {
    if cpus.is_empty() {
        return;
    }
    // SAFETY: as in `physical_cores`, which the indices come from.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        cpus.iter().for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_runs_once_with_more_threads_than_cores() {
        let crew = Crew::new(4 * Crew::default_threads() + 3);
        for units in 0..200 {
            let counts = Vec::from_iter((0..units).map(|_| AtomicUsize::new(0)));
            crew.run(units, &|_, run| run.for_each(|unit| _ = counts[unit].fetch_add(1, Relaxed))).unwrap();
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn a_panic_fails_its_own_job_alone() {
        let crew = Crew::new(3);
        assert!(crew.run(64, &|_, run| assert!(!run.contains(&40))).unwrap_err().0.contains("panicked"));
        crew.run(64, &|_, _| {}).unwrap();
    }

    #[test]
    fn idle_threads_go_to_sleep() {
        let (crew, started) = (Crew::new(3), Instant::now());
        crew.run(64, &|_, _| {}).unwrap();
        while crew.board.sleepers.load(SeqCst) < 2 {
            assert!(started.elapsed() < Duration::from_secs(60), "the threads are still spinning");
            std::thread::sleep(AWAKE_TIME);
        }
    }
}
