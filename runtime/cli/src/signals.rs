//! Lets SIGINT and SIGTERM end a container's first process, for which the system drops signals that have no handler.
//!
//! Any other process ends by the default action. No stage needs to tidy up first: every file takes its final name only
//! once it is whole.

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
