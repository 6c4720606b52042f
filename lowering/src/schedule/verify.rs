//! The invariants of a schedule:
//!
//! - Every launch fits the card, and its parts fill its grid exactly.
//! - Every buffer lies in the arena, and nothing overwrites it between the launch that writes it and those that read it.
//! - A launch reads a route before its wait only if the launch before has waited for that route.
//! - A routed GEMM finds its picks sorted as it expects.
//! - A GEMV that follows one which copies experts waits for those copies.
//! - A task fits its persistent kernel, and no launch overlaps it.
//! - Each logged state has room of its own in the rollback log, and is committed from there.
//!
//! A model can be too large for a card's shared memory. Any other failure is a fault of the compiler.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Schedule;
use super::kernel::{DeltaUpdate, GemvPart, GemvSkeleton, Kernel, SequenceKernel};
use super::launch::{Covers, Join, Launch, LaunchList, Release};
use super::memory::Arg;
use super::rollback::logged_bytes;
use super::scope::{MAX_GRID_Y, MMA_COLUMNS};
use crate::{BufferId, LoweringError, WARP};

const MAX_THREADS: usize = 1024;

pub fn verify(schedule: &Schedule) -> Result<(), LoweringError> {
    for (_, list) in schedule.lists() {
        if let Some(launch) = list.launches.iter().find(|launch| launch.shared_bytes > schedule.max_shared_bytes) {
            let (name, needed, limit) = (&launch.name, launch.shared_bytes, schedule.max_shared_bytes);
            let why = format!("its kernel needs {needed} bytes of shared memory, and {limit} is the limit");
            return Err(LoweringError(format!("{name}: {why}")));
        }
        let mut intact = BTreeMap::new();
        for (at, launch) in list.launches.iter().enumerate() {
            let earlier = &list.launches[..at];
            check_geometry(launch, list.max_rows)
                .and_then(|()| check_buffers(launch, list, &mut intact))
                .and_then(|()| check_joins(launch, earlier))
                .and_then(|()| check_task(launch, list, earlier))
                .and_then(|()| check_experts(launch, earlier))
                .map_err(|what| invalid(&launch.name, what))?;
        }
        check_rollback(list)?;
    }
    Ok(())
}

fn invalid(name: &str, what: &str) -> LoweringError {
    LoweringError(format!("the schedule for {name} is invalid: {what}"))
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(otherwise) }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn check_geometry(launch: &Launch, max_rows: usize) -> Result<(), &'static str> {
    let covered = match launch.covers {
        Covers::Step | Covers::EachChunk => max_rows,
        Covers::DecodingRows(rows) => rows,
        Covers::Spans | Covers::DecodingSpans => 1,
    };
    let ([x, y], parts) = (launch.grid.blocks(covered), launch.kernel.blocks_of_parts());
    let is_whole_warps = launch.threads.is_multiple_of(WARP) && (1..=MAX_THREADS).contains(&launch.threads);
    require(is_whole_warps, "a block must have from 1 to 32 whole warps")?;
    require(x > 0 && (1..=MAX_GRID_Y).contains(&(y as usize)), "its grid is empty or too tall")?;
    require(parts == 0 || parts == launch.grid.x, "its parts do not fill its grid")?;
    let Kernel::Gemv(gemv) = &launch.kernel else { return Ok(()) };
    gemv.matmuls.iter().try_for_each(|GemvPart { tiling, matmul, .. }| {
        let (columns, warp_tiles) = match tiling.skeleton {
            GemvSkeleton::Skinny { .. } => (tiling.rows, 1),
            GemvSkeleton::Grouped { warp_tiles } => (MMA_COLUMNS, warp_tiles),
            GemvSkeleton::Plain | GemvSkeleton::Turns => (MMA_COLUMNS, 1),
            GemvSkeleton::Streamed => return require(launch.is_task, "only a task has a ring to take weights from"),
        };
        require(gemv.group_rows.unwrap_or(max_rows) <= columns, "a GEMV has more rows than an mma has columns")?;
        let tiles = tiling.block_groups * matmul.tiles.len() * tiling.slices;
        require(tiles <= launch.warps() * warp_tiles, "its tiles need more warps than a block has")
    })
}

/// `intact` has the buffers that were written and have not been overwritten since.
fn check_buffers(
    launch: &Launch,
    list: &LaunchList,
    intact: &mut BTreeMap<BufferId, Range<usize>>,
) -> Result<(), &'static str> {
    let in_arena = launch.bindings.buffers.iter().filter_map(|(&id, bound)| match bound.place {
        Arg::Arena(offset) => Some((id, offset..offset + list.max_rows * bound.buffer.row_bytes(), bound.is_written)),
        _ => None,
    });
    let in_arena: Vec<_> = in_arena.collect();
    for (id, bytes, _) in in_arena.iter().filter(|(.., is_written)| *is_written) {
        intact.retain(|_, other| !overlap(other, bytes));
        intact.insert(*id, bytes.clone());
    }
    for (id, bytes, _) in &in_arena {
        require(bytes.end <= list.arena_bytes, "a buffer lies outside the arena")?;
        // The caller fills a list's input before its first launch.
        let is_input = list.input.is_some_and(|input| input.offset == bytes.start);
        require(intact.get(id) == Some(bytes) || is_input, "it uses a buffer that is unwritten or was overwritten")?;
    }
    Ok(())
}

fn check_joins(launch: &Launch, earlier: &[Launch]) -> Result<(), &'static str> {
    require(launch.join == Join::Plain || !earlier.is_empty(), "the first launch has none to depend on")?;
    require(launch.waits_for.iter().all(|&other| other < earlier.len()), "it waits for a later launch")?;
    let Kernel::Gemv(gemv) = &launch.kernel else { return Ok(()) };
    let is_settled = |route: BufferId| {
        earlier.last().is_some_and(|last| {
            let bound = last.bindings.buffers.get(&route);
            last.release == Release::AfterInputs && bound.is_some_and(|bound| !bound.is_written)
        })
    };
    let mut early_routes = gemv.matmuls.iter().filter(|own| own.early_weights).flat_map(|own| &own.matmul.route);
    require(early_routes.all(|route| is_settled(route.buffer)), "it reads a route that may still be being written")
}

fn check_task(launch: &Launch, list: &LaunchList, earlier: &[Launch]) -> Result<(), &'static str> {
    let meets_task = launch.is_task || earlier.last().is_some_and(|last| last.is_task);
    require(launch.join == Join::Plain || !meets_task, "a persistent kernel cannot overlap a launch")?;
    let fits = list.persistent.is_some_and(|kernel| {
        launch.warps() <= kernel.warps && kernel.task_offset + launch.shared_bytes <= kernel.ring_offset
    });
    require(fits || !launch.is_task, "it does not fit its persistent kernel")
}

fn check_experts(launch: &Launch, earlier: &[Launch]) -> Result<(), &'static str> {
    let mut kernels = earlier.iter().rev().map(|launch| &launch.kernel);
    match &launch.kernel {
        Kernel::Gemm(gemm) if let Some(wanted) = &gemm.batches => {
            let sorted = kernels.find_map(|kernel| if let Kernel::GroupPicks(own) = kernel { Some(own) } else { None });
            require(sorted == Some(wanted), "its picks have not been sorted for it")
        }
        Kernel::Gemv(gemv) => {
            let last = kernels.find_map(|kernel| if let Kernel::Gemv(own) = kernel { Some(own) } else { None });
            let is_copying = last.is_some_and(|last| last.copy.is_some());
            require(gemv.awaits_copies || !is_copying, "it may read experts that are still being copied")
        }
        _ => Ok(()),
    }
}

fn check_rollback(list: &LaunchList) -> Result<(), LoweringError> {
    let committed = list.commit.iter().flat_map(|launch| match launch.kernel.sequence() {
        Some(SequenceKernel::DeltaCommit(commit)) => &commit.states[..],
        _ => &[],
    });
    let mut taken_bytes = 0;
    for launch in list.launches.iter().filter(|_| list.log_rows > 0) {
        let (shape, state, offset) = match launch.kernel.sequence() {
            Some(SequenceKernel::DeltaStep(step)) if let DeltaUpdate::Logged { offset, .. } = step.update => {
                (step.shape, step.state, offset)
            }
            Some(SequenceKernel::DeltaStep(_)) => {
                return Err(invalid(&launch.name, "it changes a state in rows that may be taken back"));
            }
            Some(SequenceKernel::DeltaRows(rows)) => (rows.shape, rows.state, rows.log_offset),
            _ => continue,
        };
        let end = offset + logged_bytes(&shape, list.log_rows);
        let has_room = offset >= taken_bytes && launch.bindings.log_offset + end <= list.arena_bytes;
        let commits = committed.clone().filter(|&&own| own == (state, offset)).count();
        require(has_room, "its updates have no room of their own in the rollback log")
            .and(require(commits == 1, "its updates are not committed exactly once"))
            .map_err(|what| invalid(&launch.name, what))?;
        taken_bytes = end;
    }
    Ok(())
}
