//! Makes tasks of the launches of a one-row step, and sizes the persistent kernel that runs them.
//!
//! Requires that the families have kept to `TaskLimits` where they can. A launch that exceeds them stays a launch.
//!
//! Before: `gemv; delta_step; gemv; sample`. After: `persistent (gemv; delta_step; gemv); sample`.

use super::kernel::{GemvSkeleton, Kernel};
use super::launch::{Launch, PersistentKernel};
use crate::{CompileOptions, WARP};

/// Three for each scheduler. With a fourth, the kernel's own two warps would leave threads only 96 registers.
pub(crate) const TASK_WARPS: usize = 12;
/// Eight records of 4.5 bits a weight, which wider formats also fill well.
pub(crate) const SLOT_BYTES: usize = 4608;
/// `Control` of `task_block.cuh`, with `MAX_SLOTS`.
const CONTROL_BYTES: usize = 1024;
const MAX_SLOTS: usize = 44;
/// On an H200, 14 were up to 12% faster than 8.
const MAX_IN_FLIGHT: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct TaskLimits {
    pub threads: usize,
    pub shared_bytes: usize,
}

impl TaskLimits {
    /// They leave the ring half of shared memory, or as near as gives each warp a whole number of slots.
    pub(crate) fn of(options: &CompileOptions) -> TaskLimits {
        let (all, round) = (options.max_shared_bytes(), TASK_WARPS * SLOT_BYTES);
        TaskLimits { threads: TASK_WARPS * WARP, shared_bytes: all - CONTROL_BYTES - (all / 2 / round).max(1) * round }
    }

    fn admit(&self, launch: &Launch) -> bool {
        // The sampler also runs alone, and fills the card with registers of its own.
        let is_sampler = matches!(launch.kernel, Kernel::Sample(_));
        let fits = launch.threads <= self.threads && launch.shared_bytes <= self.shared_bytes;
        fits && launch.grid.blocks(1)[1] == 1 && !is_sampler
    }
}

/// Unless the options say, the card's tuning decides, by what it found for most of the list's GEMVs.
pub(super) fn is_wanted(launches: &[Launch], options: &CompileOptions) -> bool {
    let shapes = Vec::from_iter(launches.iter().filter_map(|launch| launch.shape.as_ref()));
    let faster = shapes.iter().filter(|&&shape| options.tuning.persistent.get(shape) == Some(&true)).count();
    options.persistent.unwrap_or(2 * faster > shapes.len())
}

pub(super) fn make_tasks(launches: &mut [Launch], options: &CompileOptions) -> Option<PersistentKernel> {
    let limits = TaskLimits::of(options);
    launches.iter_mut().for_each(|launch| launch.is_task = limits.admit(launch));
    let task_bytes = launches.iter().filter(|launch| launch.is_task).map(|launch| launch.shared_bytes).max()?;
    let ring_offset = CONTROL_BYTES + task_bytes.next_multiple_of(128);
    let slots = ((options.max_shared_bytes() - ring_offset) / SLOT_BYTES).min(MAX_SLOTS);
    let bulk_copies = options.sm == 90;
    // `weight_ring.cuh` says why bulk copies need slots to spare.
    let in_flight = MAX_IN_FLIGHT.min(if bulk_copies { slots - TASK_WARPS } else { slots });
    Some(PersistentKernel {
        warps: TASK_WARPS,
        task_offset: CONTROL_BYTES,
        ring_offset,
        slots,
        slot_bytes: SLOT_BYTES,
        in_flight,
        bulk_copies,
    })
}

/// Names the first launch that splits the kernel, or whose weights do not pass through the ring.
pub(super) fn warning(launches: &[Launch]) -> Option<String> {
    let is_slow = |launch: &&Launch| match &launch.kernel {
        Kernel::Sample(_) => false,
        Kernel::Gemv(gemv) => gemv.matmuls.iter().any(|own| own.tiling.skeleton != GemvSkeleton::Streamed),
        _ => !launch.is_task,
    };
    let (first, count) = (&launches.iter().find(is_slow)?.name, launches.iter().filter(is_slow).count());
    Some(format!("{count} launches of a step, such as {first}, fit the persistent kernel only in part or not at all"))
}
