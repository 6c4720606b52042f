//! What Ctrl-C does: it ends the process, unless a command has asked to hear of it.
//!
//! The system drops the signals of a container's first process unless they have a handler, so that process gets one.
//! Any other ends by the default action. No stage needs to tidy up first: every file takes its final name only once it
//! is whole.

use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

const SIGNALS: [libc::c_int; 2] = [libc::SIGINT, libc::SIGTERM];

extern "C" fn leave(signal: libc::c_int) {
    // SAFETY: `_exit` may be called from a signal handler.
    unsafe { libc::_exit(128 + signal) }
}

fn handle_with(handler: libc::sighandler_t) {
    for signal in SIGNALS.into_iter().filter(|_| std::process::id() == 1) {
        // SAFETY: the handler is the default or `leave`, which touches no state.
        unsafe { libc::signal(signal, handler) };
    }
}

pub(crate) fn end_the_process() {
    handle_with(leave as *const () as libc::sighandler_t);
}

/// The server stops gracefully, and its handlers would also call any that they find.
pub(crate) fn leave_to_the_server() {
    handle_with(libc::SIG_DFL);
}

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_interrupt(signal: libc::c_int) {
    if IS_INTERRUPTED.swap(true, Ordering::Relaxed) {
        leave(signal);
    }
}

pub(crate) fn is_interrupted() -> bool {
    IS_INTERRUPTED.load(Ordering::Relaxed)
}

/// While `work` runs, Ctrl-C only sets `is_interrupted`. A second one ends the process.
pub(crate) fn noting_interrupts<T>(work: impl FnOnce() -> T) -> T {
    IS_INTERRUPTED.store(false, Ordering::Relaxed);
    // SAFETY: the handler touches only an atomic flag.
    let previous = unsafe { libc::signal(libc::SIGINT, note_interrupt as *const () as libc::sighandler_t) };
    let outcome = work();
    // SAFETY: this puts back the handler that was there.
    unsafe { libc::signal(libc::SIGINT, previous) };
    outcome
}

/// Runs a child to its end, so that the caller can tidy up after it. The child gets the terminal's Ctrl-C by itself, and
/// is passed the signals that would end this process.
pub(crate) fn run_child(command: &mut Command) -> std::io::Result<ExitStatus> {
    static CHILD: AtomicI32 = AtomicI32::new(0);
    extern "C" fn pass_on(signal: libc::c_int) {
        let child = CHILD.load(Ordering::Relaxed);
        if child > 0 && matches!(signal, libc::SIGHUP | libc::SIGTERM) {
            // SAFETY: `kill` may be called from a signal handler, and the id is that of a running child.
            unsafe { libc::kill(child, signal) };
        }
    }
    let mut child = command.spawn()?;
    CHILD.store(child.id().cast_signed(), Ordering::Relaxed);
    for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP, libc::SIGTERM] {
        // SAFETY: the handler touches only an atomic.
        unsafe { libc::signal(signal, pass_on as *const () as libc::sighandler_t) };
    }
    child.wait().inspect(|_| CHILD.store(0, Ordering::Relaxed))
}
