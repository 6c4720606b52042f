//! Ends a step of a grammar that holds the engine's thread up.
//!
//! llguidance checks its limits between rows of its chart, and a row takes time in the square of its items. So one step
//! of an ambiguous grammar can take minutes.

use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use llguidance::{CancellationHandle, Matcher};

/// A step under way. Its sender is dropped when it ends.
struct Step {
    handle: CancellationHandle,
    limit: Duration,
    ended: Receiver<()>,
}

/// One thread watches the steps in turn, since a process runs one engine at a time.
static STEPS: LazyLock<std::io::Result<Sender<Step>>> = LazyLock::new(|| {
    let (sender, steps) = channel::<Step>();
    let watch = move || {
        for step in steps {
            if step.ended.recv_timeout(step.limit) == Err(RecvTimeoutError::Timeout) {
                step.handle.cancel();
            }
        }
    };
    std::thread::Builder::new().name("grammar deadline".into()).spawn(watch).map(|_| sender)
});

/// Runs one step of a cancellable matcher. Once a step is over `limit`, the matcher fails for good.
pub fn within<T, E: std::fmt::Display>(
    limit: Duration,
    matcher: &mut Matcher,
    step: impl FnOnce(&mut Matcher) -> Result<T, E>,
) -> Result<T, String> {
    let steps = STEPS.as_ref().map_err(|cause| format!("cannot start a thread: {cause}"))?;
    let (_running, ended) = channel();
    if let Some(handle) = matcher.cancellation_handle() {
        _ = steps.send(Step { handle, limit, ended });
    }
    step(matcher).map_err(|error| match matcher.is_cancelled() {
        true => format!("one token takes it over the limit of {limit:?}; make it smaller or less ambiguous"),
        false => error.to_string(),
    })
}
