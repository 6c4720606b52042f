//! Shares the matmul groups of a one-row launch out among the blocks of a persistent kernel, for `streamed_gemv.cuh`.
//!
//! The groups of a block have no part in the order of a sum, so the room for an expert cache's copies changes no result.

use sinter_quant::SPAN_RECORDS;

use super::gemv_tiling::{TABLE_BYTES, Tiled, input_vectors, prologue_bytes};
use super::matmul::heads;
use crate::schedule::experts::GEMV_COPY_BLOCKS;
use crate::schedule::kernel::{GemvSkeleton, GemvTiling, ScaledSums};
use crate::schedule::persistent::{SLOT_BYTES, TaskLimits};
use crate::schedule::scope::Scope;
use crate::{MatmulGroup, RECORD_COLS, TILE_ROWS};

/// A warp holds a chunk's records in registers.
const MAX_CHUNK_RECORDS: usize = 8;
/// The sums of a chunk, and `Tile` of the skeleton.
const SUM_BYTES: usize = 4 * TILE_ROWS;
const TILE_BYTES: usize = SUM_BYTES + 4;

/// The tilings with the fewest turns, and then with the fewest bytes in a block. `None` if a group cannot be streamed.
/// The launch has `fusions` further blocks.
pub(super) fn tile(scope: Scope, groups: &[MatmulGroup], fusions: usize, limits: TaskLimits) -> Option<Vec<Tiled>> {
    let is_first_on_route = |group: &MatmulGroup| group.route.is_some() && input_vectors(scope, group) == 1;
    let copies = scope.options.offload_experts && groups.iter().any(is_first_on_route);
    let others = fusions + if copies { GEMV_COPY_BLOCKS } else { 0 };
    let choices = |group: &MatmulGroup| {
        let bytes = scope.resources.layout(group.matrix()).tile_bytes() * group.tiles.len() / group.splits;
        let tilings =
            (1..=group.epilogue.groups()).map_while(|count| Some((count * bytes, tiled(scope, group, count, limits)?)));
        Some(Vec::from_iter(tilings)).filter(|all| !all.is_empty())
    };
    let choices = groups.iter().map(choices).collect::<Option<Vec<_>>>()?;
    let within =
        |bytes: usize| choices.iter().map(move |all| all[all.partition_point(|own| own.0 <= bytes).max(1) - 1].1);
    let turns =
        |bytes| (within(bytes).map(|own| own.blocks).sum::<usize>() + others).div_ceil(scope.options.multiprocessors);
    let best = choices.iter().flatten().map(|own| own.0).min_by_key(|&bytes| (turns(bytes), bytes));
    Some(within(best?).collect())
}

fn tiled(scope: Scope, group: &MatmulGroup, block_groups: usize, limits: TaskLimits) -> Option<Tiled> {
    let (layout, tiles) = (scope.resources.layout(group.matrix()), block_groups * group.tiles.len());
    let (records, span) =
        (layout.tile_records() / group.splits, if layout.shared_bytes() > 0 { SPAN_RECORDS } else { 1 });
    let most = (SLOT_BYTES / layout.record_offset(span) * span).min(MAX_CHUNK_RECORDS);
    let suits = most > 0 && records.is_multiple_of(span) && heads(scope, group) == 1;
    (suits && tiles * TILE_ROWS <= limits.threads).then_some(())?;
    let depth = records.div_ceil(records.div_ceil(most)).next_multiple_of(span);
    let (slices, staged) = (records.div_ceil(depth), input_vectors(scope, group));
    let sums_offset = prologue_bytes(group);
    let input_offset = sums_offset + (tiles * (slices * SUM_BYTES + TILE_BYTES)).next_multiple_of(16);
    let table_offset = input_offset + staged * records * RECORD_COLS * 2;
    let table_bytes = layout.lookup_table().map_or(0, |(entries, entry_bytes)| entries * entry_bytes);
    // Half of a launch's copies leave the ring more room.
    let table_copies = (TABLE_BYTES / 2).checked_div(table_bytes).unwrap_or(0);
    let scales_sums = layout.has_integer_codes() && table_bytes <= TABLE_BYTES / 2;
    let shared_bytes = table_offset + if scales_sums { table_copies * table_bytes } else { 0 };
    let tiling = GemvTiling {
        block_groups,
        splits: group.splits,
        slices,
        depth,
        prefetch: 0,
        rolls: false,
        skeleton: GemvSkeleton::Streamed,
        rows: 1,
        staged,
    };
    (shared_bytes <= limits.shared_bytes).then_some(Tiled {
        blocks: group.epilogue.groups().div_ceil(block_groups) * group.splits,
        tiling,
        sums_offset,
        input_offset,
        scaled_sums: scales_sums.then_some(ScaledSums { table_offset, table_copies }),
        shared_bytes,
    })
}
