//! Decides how each launch of a list follows the one before, and what it may do before it waits.
//!
//! Requires that the launches are bound to their buffers. Guarantees that nothing is read before the wait unless it was
//! complete when the launch before released this one.
//!
//! A routed GEMV cannot request weights until it knows the route. The first GEMV on a route therefore releases the next
//! launch only after its own wait, and a second GEMV on that route can then start at once.
//!
//! Before: `gemv gate, up; gemv down`. After: `gemv gate, up (releases after inputs); gemv down (early weights)`.

use std::collections::HashMap;

use super::kernel::Kernel;
use super::launch::{Join, Launch, Release};
use crate::BufferId;

/// `join` is for a launch that follows another, where neither is a task.
/// Only `Launch::join` depends on it, so kernels are the same either way.
pub(super) fn join_launches(launches: &mut [Launch], join: Join) {
    let mut writers: HashMap<BufferId, usize> = HashMap::new();
    // The routes that the launch before had waited for when it released this one.
    let mut settled: Vec<BufferId> = Vec::new();
    let mut follows_task = false;
    for (at, launch) in launches.iter_mut().enumerate() {
        launch.join = if at == 0 || launch.is_task || follows_task { Join::Plain } else { join };
        follows_task = launch.is_task;
        let buffers = &launch.bindings.buffers;
        launch.waits_for = crate::sorted_set(buffers.keys().filter_map(|id| writers.get(id).copied()).collect());
        writers.extend(buffers.iter().filter(|(_, bound)| bound.is_written).map(|(&id, _)| (id, at)));

        let known = std::mem::take(&mut settled);
        launch.release = match &mut launch.kernel {
            Kernel::Gemv(gemv) => {
                for part in &mut gemv.matmuls {
                    let awaited = part.matmul.route.as_ref().map(|route| route.buffer).filter(|id| !known.contains(id));
                    part.early_weights = awaited.is_none();
                    settled.extend(awaited);
                }
                if settled.is_empty() { Release::AtStart } else { Release::AfterInputs }
            }
            Kernel::Fusions(_) | Kernel::Gemm(_) | Kernel::ReplayRoute(_) | Kernel::FetchExperts(_) => Release::AtStart,
            _ => Release::BySkeleton,
        };
    }
}
