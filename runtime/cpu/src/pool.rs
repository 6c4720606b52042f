//! Threads that share the tasks of one op at a time.
//!
//! A decode step is hundreds of ops of some microseconds each, so workers spin between ops and sleep only between
//! requests. The caller works too, and never waits for a worker that has not taken a task.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const SPINS_BEFORE_YIELD: u32 = 256;
const IDLE_BEFORE_SLEEP: Duration = Duration::from_micros(500);
/// Below this many elements, handing a task to another core costs more than running it.
const MIN_TASK_ELEMENTS: usize = 8192;

struct Batch<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    count: usize,
    next: AtomicUsize,
    panicked: AtomicBool,
}

impl Batch<'_> {
    fn drain(&self) {
        let claimed = std::iter::repeat_with(|| self.next.fetch_add(1, Relaxed)).take_while(|&task| task < self.count);
        if catch_unwind(AssertUnwindSafe(|| claimed.for_each(self.task))).is_err() {
            self.panicked.store(true, SeqCst);
        }
    }
}

#[derive(Default)]
struct Board {
    batch: AtomicPtr<()>,
    epoch: AtomicUsize,
    readers: AtomicUsize,
    closed: AtomicBool,
}

impl Board {
    fn serve(&self) {
        let mut seen = 0;
        while !self.closed.load(SeqCst) {
            let idle_since = Instant::now();
            let mut spins = 0;
            while self.epoch.load(SeqCst) == seen {
                if spins >= SPINS_BEFORE_YIELD && idle_since.elapsed() > IDLE_BEFORE_SLEEP {
                    std::thread::park();
                } else {
                    relax(&mut spins);
                }
            }
            seen = self.epoch.load(SeqCst);
            self.readers.fetch_add(1, SeqCst);
            // SAFETY: `Pool::run` clears the pointer, then waits for `readers` to reach 0, before its batch goes.
            if let Some(batch) = unsafe { self.batch.load(SeqCst).cast::<Batch>().as_ref() } {
                batch.drain();
            }
            self.readers.fetch_sub(1, SeqCst);
        }
    }
}

fn relax(spins: &mut u32) {
    *spins = spins.saturating_add(1);
    if *spins < SPINS_BEFORE_YIELD { std::hint::spin_loop() } else { std::thread::yield_now() }
}

pub(crate) struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    /// Not `Sync`: there is one batch at a time, and tasks cannot start another.
    one_caller: PhantomData<std::cell::Cell<()>>,
}

impl Pool {
    /// Threads that the system refuses are done without.
    pub fn new(threads: usize) -> Pool {
        let board = Arc::new(Board::default());
        let spawn = |_| {
            let board = board.clone();
            std::thread::Builder::new().name("cpu".into()).spawn(move || board.serve()).ok()
        };
        Pool { workers: (1..threads).filter_map(spawn).collect(), board, one_caller: PhantomData }
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    pub fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(task);
        }
        let batch = Batch { task, count, next: AtomicUsize::new(0), panicked: AtomicBool::new(false) };
        self.board.batch.store(std::ptr::from_ref(&batch).cast_mut().cast(), SeqCst);
        self.wake(count - 1);
        batch.drain();
        self.board.batch.store(std::ptr::null_mut(), SeqCst);
        let mut spins = 0;
        while self.board.readers.load(SeqCst) > 0 {
            relax(&mut spins);
        }
        assert!(!batch.panicked.load(SeqCst), "a CPU task panicked");
    }

    /// Calls `fill(i, piece)` on each `width` elements of `out`. A piece costs about `cost` elements of work.
    pub fn fill<T: Send>(&self, out: &mut [T], width: usize, cost: usize, fill: impl Fn(usize, &mut [T]) + Sync) {
        if out.is_empty() {
            return;
        }
        let (pieces, per_task) = (out.len() / width, MIN_TASK_ELEMENTS.div_ceil(cost.max(1)));
        let out = Disjoint::new(out);
        self.run(pieces.div_ceil(per_task), &|task| {
            for piece in task * per_task..pieces.min((task + 1) * per_task) {
                // SAFETY: each piece belongs to one task.
                fill(piece, unsafe { out.part(piece * width, width) });
            }
        });
    }

    fn wake(&self, workers: usize) {
        self.board.epoch.fetch_add(1, SeqCst);
        self.workers.iter().take(workers).for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        self.wake(usize::MAX);
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

/// A slice of which several tasks each write their own parts.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: elements are reached only through `part`, whose callers promise that no two threads share one.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Disjoint { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No two parts that are alive at once may overlap.
    pub unsafe fn part(&self, offset: usize, len: usize) -> &'a mut [T] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range is in bounds, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_piece_is_filled_once() {
        let pool = Pool::new(4);
        for pieces in 0..300 {
            let mut out = vec![0; pieces * 3];
            pool.fill(&mut out, 3, 4096, |piece, part| part.iter_mut().for_each(|slot| *slot += piece + 1));
            assert!(out.iter().enumerate().all(|(index, &value)| value == index / 3 + 1));
        }
    }

    #[test]
    fn a_panic_in_a_task_reaches_the_caller() {
        let pool = Pool::new(3);
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(64, &|task| assert_ne!(task, 40)))).is_err());
        pool.run(64, &|_| {});
    }
}
