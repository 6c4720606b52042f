//! Returns free memory to the system. Tokenising takes many times a prompt's size, on any thread, and glibc keeps each
//! thread's peak.

use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::State;

const POLL: Duration = Duration::from_millis(500);
/// glibc's own starting value. Setting it stops it from growing with the largest block that was ever freed.
#[cfg(target_env = "gnu")]
const KEPT_BYTES: libc::c_int = 128 << 10;

pub async fn trim_when_idle(state: &State) -> Infallible {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call sets a parameter under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_BYTES);
    }
    loop {
        tokio::time::sleep(POLL).await;
        let stats = state.models.engine().map(|engine| engine.stats()).unwrap_or_default();
        if stats.running + stats.waiting == 0 && state.heap_is_dirty.swap(false, Ordering::Relaxed) {
            trim();
        }
    }
}

pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes the allocator's own locks, and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
