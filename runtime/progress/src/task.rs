//! One piece of work, and the words for how far it is.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanDuration};

use crate::display;

pub(crate) struct Task {
    title: String,
    counts_bytes: bool,
    /// 0 if it is not known.
    pub total: u64,
    pub done: AtomicU64,
    /// The part of `done` that an earlier run did, which says nothing of the rate.
    skipped: AtomicU64,
    pub started: Instant,
}

/// Work under way, until this is dropped. Of several, the latest is shown.
pub struct Progress(Arc<Task>);

impl Progress {
    pub fn bytes(title: impl Into<String>, total: u64) -> Progress {
        Progress::start(title.into(), true, total)
    }

    pub fn items(title: impl Into<String>, total: usize) -> Progress {
        Progress::start(title.into(), false, total as u64)
    }

    /// For work that cannot be counted. It shows the time so far.
    pub fn waiting(title: impl Into<String>) -> Progress {
        Progress::items(title, 0)
    }

    fn start(title: String, counts_bytes: bool, total: u64) -> Progress {
        let (done, skipped) = Default::default();
        let task = Arc::new(Task { title, counts_bytes, total, done, skipped, started: Instant::now() });
        display::add(&task);
        Progress(task)
    }

    pub fn advance(&self, count: u64) {
        self.0.done.fetch_add(count, Relaxed);
    }

    /// Counts what turned out to be done already.
    pub fn skip(&self, count: u64) {
        self.0.skipped.fetch_add(count, Relaxed);
        self.advance(count);
    }

    /// Takes back what must be done again.
    pub fn undo(&self, count: u64) {
        self.0.done.fetch_sub(count, Relaxed);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        display::remove(&self.0);
    }
}

impl Task {
    pub fn describe(&self, elapsed: Duration) -> String {
        let (title, total, done) = (&self.title, self.total, self.done.load(Relaxed).min(self.total));
        let rate = done.saturating_sub(self.skipped.load(Relaxed)) as f64 / elapsed.as_secs_f64();
        let count = match self.counts_bytes {
            _ if total == 0 => return format!("{title}: {} s so far", elapsed.as_secs()),
            true => format!("{} of {} at {}/s", HumanBytes(done), HumanBytes(total), HumanBytes(rate as u64)),
            false => format!("{done} of {total}"),
        };
        match Duration::try_from_secs_f64((total - done) as f64 / rate) {
            Ok(left) if done < total => format!("{title}: {count}, about {} left", HumanDuration(left)),
            _ => format!("{title}: {count}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resumed_work_counts_towards_the_whole_but_not_the_rate() {
        let (progress, elapsed) = (Progress::bytes("fetching", 10 << 20), Duration::from_secs(4));
        progress.skip(5 << 20);
        assert_eq!(progress.0.describe(elapsed), "fetching: 5.00 MiB of 10.00 MiB at 0 B/s");
        progress.advance(1 << 20);
        let expected = "fetching: 6.00 MiB of 10.00 MiB at 256.00 KiB/s, about 16 seconds left";
        assert_eq!(progress.0.describe(elapsed), expected);
        assert_eq!(Progress::waiting("planning").0.describe(elapsed), "planning: 4 s so far");
    }
}
