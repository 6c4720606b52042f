//! Fills the slots of the experts that the CPU has multiplied by, on the copy engine and beside later layers.
//!
//! Admissions are numbered by tickets from 1, as on the device, and arrive in that order. Few are with the driver at a
//! time, because a step's own small uploads wait behind them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use sinter_device::{MAX_MOVES, Mover, Transfer};
use sinter_engine::EngineError;

use crate::cpu_share::Rate;

/// The most admissions that may be on their way. They take the link for less than a step.
pub const MAX_PENDING: usize = 32;

struct Admission {
    write_back: Option<Transfer>,
    fetch: Transfer,
    /// The ticket that has to arrive before this one starts.
    after: u64,
    /// Under a limit: when the slower link would begin it and end it.
    due: Option<(Instant, Instant)>,
}

pub struct Admissions {
    mover: Box<dyn Mover>,
    /// The first `started` are with the mover, which has finished the first `finished`.
    queue: VecDeque<Admission>,
    started: usize,
    finished: usize,
    pub arrived: u64,
    link: Rate,
    /// For benchmarks: the least seconds for each byte, and until when such a link is taken.
    limit: Option<(f64, Instant)>,
}

impl Admissions {
    pub fn new(mover: Box<dyn Mover>, link: Rate) -> Admissions {
        Admissions { mover, queue: VecDeque::new(), started: 0, finished: 0, arrived: 0, link, limit: None }
    }

    pub fn limit_to(&mut self, bytes_per_second: f64) {
        self.limit = Some((1.0 / bytes_per_second, Instant::now()));
    }

    pub fn seconds_per_byte(&self) -> f64 {
        self.link.seconds_per_byte.max(self.limit.map_or(0.0, |limit| limit.0))
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn next_ticket(&self) -> u64 {
        self.arrived + self.queue.len() as u64 + 1
    }

    /// Under a limit, puts off what is queued by the time of bytes that kernels have fetched meanwhile.
    pub fn yield_link(&mut self, bytes: u64) {
        let Some((seconds, taken_until)) = self.limit.as_mut().filter(|_| !self.queue.is_empty()) else { return };
        let delay = Duration::from_secs_f64(bytes as f64 * *seconds);
        *taken_until += delay;
        for (begin, end) in self.queue.iter_mut().filter_map(|own| own.due.as_mut()) {
            (*begin, *end) = (*begin + delay, *end + delay);
        }
    }

    pub fn push(&mut self, write_back: Option<Transfer>, fetch: Transfer, after: u64) {
        let due = self.limit.as_mut().map(|(seconds, taken_until)| {
            let begin = Instant::now().max(*taken_until);
            *taken_until = begin + Duration::from_secs_f64(fetch.from.len() as f64 * *seconds);
            (begin, *taken_until)
        });
        self.queue.push_back(Admission { write_back, fetch, after, due });
    }

    /// Notes what has arrived, and starts what can start. It never waits.
    pub fn advance(&mut self) -> Result<(), EngineError> {
        if self.finished < self.started
            && let Some(seconds) = self.mover.finished()?
        {
            self.link.observe(seconds, self.queue[self.finished].fetch.from.len() as f64);
            self.finished += 1;
        }
        let now = Instant::now();
        while self.finished > 0 && self.queue[0].due.is_none_or(|due| due.1 <= now) {
            self.queue.pop_front();
            (self.started, self.finished, self.arrived) = (self.started - 1, self.finished - 1, self.arrived + 1);
        }
        if let Some(next) = self.queue.get(self.started)
            && self.started - self.finished < MAX_MOVES
            && next.after <= self.arrived
            && next.due.is_none_or(|due| due.0 <= now)
        {
            #[rustfmt::skip] static DMA: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| sinter_codegen::knob("X_DMA", 1)); // KNOB
            #[rustfmt::skip] let next = &Admission { fetch: if *DMA == 0 { Transfer { to: next.fetch.to.part(0, 256), from: next.fetch.from.part(0, 256) } } else { next.fetch }, ..*next }; // KNOB
            self.mover.start(next.write_back, next.fetch)?;
            self.started += 1;
        }
        Ok(())
    }

    /// Waits for a ticket, or for all that are queued.
    pub fn await_ticket(&mut self, ticket: u64) -> Result<(), EngineError> {
        while self.arrived < ticket && !self.is_idle() {
            self.advance()?;
            std::thread::yield_now();
        }
        Ok(())
    }
}
