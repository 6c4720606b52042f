//! The thread that watches the mailbox for a `MissServer`. It spins while steps run, and then sleeps.
//!
//! It never calls the driver, whose locks may be held by a thread that waits for the step.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use sinter_codegen::abi::{HOST_WAIT_SECONDS, HostReply};
use sinter_cpu::{AWAKE_TIME, Crew};
use sinter_engine::EngineError;

use crate::mailbox::Signals;
use crate::miss_server::MissServer;

/// A sleeping thread looks at the mailbox after this share of the time that it has been idle, or after the longest nap.
const NAPS_PER_IDLE_TIME: u32 = 16;
const LONGEST_NAP: Duration = Duration::from_millis(500);
const HOST_WAIT: Duration = Duration::from_secs(HOST_WAIT_SECONDS as u64);

struct Shared {
    server: Mutex<MissServer>,
    signals: Arc<Signals>,
    crew: Option<Arc<Crew>>,
    /// The last request that was served or dismissed. It changes only under the lock.
    seen: AtomicU32,
    is_step_coming: AtomicBool,
    is_closed: AtomicBool,
}

pub struct ServerThread {
    shared: Arc<Shared>,
    /// `None` if the device never has to ask.
    thread: Option<JoinHandle<()>>,
}

impl Shared {
    fn watch(&self) {
        self.crew.iter().for_each(|crew| crew.pin_caller());
        let mut active_at = Instant::now();
        while !self.is_closed.load(Relaxed) {
            let now = Instant::now();
            if self.signals.posted() != self.seen.load(Relaxed) {
                self.serve();
                active_at = Instant::now();
            } else if self.is_step_coming.load(Relaxed) {
                self.is_step_coming.store(false, Relaxed);
                active_at = now;
                self.crew.iter().for_each(|crew| crew.wake());
            } else if now - active_at > AWAKE_TIME {
                std::thread::park_timeout(LONGEST_NAP.min((now - active_at) / NAPS_PER_IDLE_TIME));
            } else if let Some(crew) = &self.crew {
                crew.relax(active_at);
            } else {
                std::thread::yield_now();
            }
        }
    }

    fn serve(&self) {
        let server = &mut *self.server.lock().unwrap_or_else(PoisonError::into_inner);
        let number = self.signals.posted();
        if self.seen.swap(number, Relaxed) == number || server.failure.is_some() || self.is_closed.load(Relaxed) {
            return;
        }
        let panicked = |_| Err(EngineError("a worker for the experts panicked".into()));
        if let Err(error) = catch_unwind(AssertUnwindSafe(|| server.serve())).unwrap_or_else(panicked) {
            server.failure = Some(error);
            self.signals.reply(HostReply { number, failed: 1, ..Default::default() });
        }
    }
}

fn stalled() -> EngineError {
    EngineError(format!("the workers for the experts gave no answer within {HOST_WAIT_SECONDS} s"))
}

impl ServerThread {
    pub fn start(server: MissServer) -> Result<ServerThread, EngineError> {
        let (signals, crew) = (server.mailbox.signals.clone(), server.cpu.as_ref().map(|cpu| cpu.share.crew.clone()));
        let is_needed = crew.is_some() || !server.store.are_all_pinned();
        let (seen, is_step_coming, is_closed) = Default::default();
        let shared = Arc::new(Shared { server: Mutex::new(server), signals, crew, seen, is_step_coming, is_closed });
        let (own, builder) = (shared.clone(), std::thread::Builder::new().name("expert misses".into()));
        let thread = is_needed.then(|| builder.spawn(move || own.watch())).transpose();
        let thread = thread.map_err(|error| EngineError(format!("cannot start a thread for the experts: {error}")))?;
        Ok(ServerThread { shared, thread })
    }

    /// Spares the coming step's first misses the time that threads take to wake.
    pub fn wake(&self) {
        self.shared.is_step_coming.store(true, Relaxed);
        self.thread.iter().for_each(|own| own.thread().unpark());
    }

    fn lock_within(&self, limit: Duration) -> Result<MutexGuard<'_, MissServer>, EngineError> {
        let started = Instant::now();
        loop {
            match self.shared.server.try_lock() {
                Ok(server) => return Ok(server),
                Err(TryLockError::Poisoned(server)) => return Ok(server.into_inner()),
                Err(TryLockError::WouldBlock) if started.elapsed() > limit => return Err(stalled()),
                Err(TryLockError::WouldBlock) if started.elapsed() > AWAKE_TIME => std::thread::sleep(AWAKE_TIME),
                Err(TryLockError::WouldBlock) => std::thread::yield_now(),
            }
        }
    }

    /// No decode step may be running.
    pub fn lock(&self) -> Result<MutexGuard<'_, MissServer>, EngineError> {
        self.lock_within(HOST_WAIT)
    }

    pub fn has_failed(&self) -> bool {
        self.shared.signals.device_gave_up()
    }

    /// Why the device gave up.
    pub fn failure(&self) -> EngineError {
        self.lock_within(LONGEST_NAP).ok().and_then(|server| server.failure.clone()).unwrap_or_else(stalled)
    }

    /// Drops the failure and any request that is left. The caller holds the lock, and the device is idle.
    pub fn start_afresh(&self, server: &mut MissServer) {
        server.failure = None;
        self.shared.seen.store(self.shared.signals.posted(), Relaxed);
        self.shared.signals.clear_failure();
    }
}

impl Drop for ServerThread {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Relaxed);
        self.wake();
        // A thread that is stuck keeps the server's memory alive.
        if self.lock().is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}
