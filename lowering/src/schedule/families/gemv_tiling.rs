//! Shares one matmul group of a step with few rows out among blocks and warps. Each skeleton has a function.

use sinter_quant::Layout;

use super::fusion::reduction_bytes;
use super::matmul::heads;
use crate::schedule::kernel::{GemvSkeleton, GemvTiling, ScaledSums};
use crate::schedule::scope::{MMA_COLUMNS, Scope};
use crate::{MAX_WIDE_ROWS, MatmulGroup, MatmulInput, MatmulKind, RECORD_COLS, TILE_ROWS, Variant};

pub(super) const BLOCK_WARPS: usize = 8;
/// A skinny GEMM's sums leave too few registers for two such blocks, so one of this size runs alone.
pub(super) const SKINNY_WARPS: usize = 12;
/// With this many warps on a multiprocessor, a thread has only 80 registers.
pub(super) const CROWDED_WARPS: usize = 24;
/// Rows are sliced until each multiprocessor has this many warps. Two resident blocks then make one round.
const WARPS_PER_MULTIPROCESSOR: usize = 12;
/// The most records in flight. An input of several rows takes 8 more registers for each.
const MAX_DEPTH: usize = 5;
const MAX_UNSTAGED_DEPTH: usize = 4;
/// The same before sm_90, for formats with several planes of scales. Those cards need more registers to decode them,
/// and fewer bytes in flight.
const MAX_OLDER_DEPTH: usize = 2;
/// A turn that fits the ring may have a record for each column of the mma.
const WHOLE_TURN_DEPTH: usize = 8;
/// The registers in which a thread keeps weights that are on their way.
const RING_WORDS: usize = 32;
/// The weights that a launch asks into L2, beyond its rings. On an H100, 0 and twice this are both about 1% slower.
const PREFETCH_BYTES: usize = 16 << 20;
/// The same with `one_wave.rs`, where a warp asks for more as it goes.
const ROLLING_PREFETCH_BYTES: usize = 8 << 20;
/// A matrix with one in this many of a launch's tiles gets the most slices, and is asked into L2 whole. Such a one is often
/// unquantised, and its few warps would otherwise end last.
const SLIGHT_SHARE: usize = 64;
/// Rings that together hold this much keep memory busy, and prefetching as well would slow it by a tenth.
const SATURATING_BYTES: usize = 8 << 20;
/// Inputs up to this size are staged in shared memory.
const MAX_STAGED_BYTES: usize = 48 * 1024;
/// The shared memory for the copies of a table.
pub(super) const TABLE_BYTES: usize = 32 * 1024;
/// Short turns share the work out evenly, but each has a cost of its own.
const MIN_TURN_RECORDS: usize = 8;
/// With no more turns than this, a block of one group has a thread for each of its outputs.
const MAX_TURNS: usize = 16;
/// A warp of a grouped GEMV takes tiles up to this many records, which pays for its block's search of the route.
/// The many blocks of a short prefill do better with half as many.
const GROUPED_RECORDS: usize = 128;
/// Each tile takes shared memory for its sums, so a warp has more than half of these only beside a staged input.
const MAX_WARP_TILES: usize = 8;
/// The bytes of `Batch` in `grouped_gemv.cuh`, padded.
const BATCH_BYTES: usize = 48;
/// A skinny GEMM then fits beside the next launch in the shared memory that an H100 gives the kernels of a graph.
const MAX_PIPELINE_BYTES: usize = 64 * 1024;

/// What the matmul groups of a launch have in common.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub warps: usize,
    pub resident: usize,
    /// The launch's matmul groups, and their tiles with each split counted.
    pub matmuls: usize,
    pub tiles: usize,
    /// How many blocks with other rows can be counted on to multiply by each tile.
    pub copies: usize,
    pub variant: Variant,
    /// Takes the place of the formula for slices.
    pub max_slices: Option<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Tiled {
    pub blocks: usize,
    pub tiling: GemvTiling,
    /// As those of `GemvPart`.
    pub sums_offset: usize,
    pub input_offset: usize,
    pub scaled_sums: Option<ScaledSums>,
    pub shared_bytes: usize,
}

/// A depth that leaves no partial round, if one is near enough.
fn depth_up_to(scope: Scope, layout: &Layout, max_depth: usize, records: usize, slices: usize) -> usize {
    let max_depth = match scope.options.sm < 90 && layout.scale_words() > 1 {
        true => max_depth.min(MAX_OLDER_DEPTH),
        false => max_depth,
    };
    let whole_rounds = (max_depth / 2 + 1..=max_depth).rev().find(|depth| records.is_multiple_of(slices * depth));
    whole_rounds.unwrap_or(max_depth).min(records.div_ceil(slices))
}

/// The records that fit a ring, in a kernel with few registers to spare.
fn affordable_depth(layout: &Layout, is_tight: bool) -> usize {
    let ring_words = if is_tight { RING_WORDS / 4 * 3 } else { RING_WORDS };
    ring_words.div_ceil(layout.code_words() + 2 * layout.scale_words().saturating_sub(1))
}

/// One, or one for each pick.
pub(super) fn input_vectors(scope: Scope, group: &MatmulGroup) -> usize {
    match (&group.input, group.route) {
        (MatmulInput::Buffer { per_pick: true, .. }, Some((route, _))) => scope.graph.node(route).elements(),
        _ => 1,
    }
}

/// The shared memory that a prologue uses, from its start.
pub(super) fn prologue_bytes(group: &MatmulGroup) -> usize {
    match &group.input {
        MatmulInput::Prologue(prologue) => reduction_bytes(prologue),
        MatmulInput::Buffer { .. } => 0,
    }
}

/// For `gemv.cuh` and `routed_gemv.cuh`.
pub(super) fn gemv(scope: Scope, group: &MatmulGroup, block: Block) -> Tiled {
    let (layout, multiprocessors) = (scope.resources.layout(group.matrix()), scope.options.multiprocessors);
    let (records, max_rows) =
        (layout.cols.div_ceil(RECORD_COLS) / group.splits, scope.bucket.max_rows.min(MMA_COLUMNS));
    let (takes_turns, tile_warps) = (group.route.is_some() && max_rows > 1, block.warps / group.tiles.len());
    let choices = (1..=tile_warps).filter(|&slices| tile_warps.is_multiple_of(slices) && slices <= records);
    let own_tiles = group.epilogue.groups() * group.tiles.len() * group.splits;
    let is_slight = max_rows == 1 && SLIGHT_SHARE * own_tiles <= block.tiles;
    let slices = if is_slight {
        choices.clone().max()
    } else if let Some(most) = block.max_slices {
        choices.clone().filter(|&slices| slices <= most).max()
    } else if takes_turns {
        choices.clone().filter(|slices| records / slices >= MIN_TURN_RECORDS).max()
    } else {
        let fills_card =
            |slices: &usize| block.tiles * block.copies * slices >= WARPS_PER_MULTIPROCESSOR * multiprocessors;
        choices.clone().find(fills_card).or(choices.clone().max())
    };
    let by_formula = slices.unwrap_or(1);
    let varied = match block.variant {
        Variant::FewerSlices => choices.filter(|&slices| slices < by_formula).max(),
        Variant::MoreSlices => choices.filter(|&slices| slices > by_formula).min(),
        Variant::Formula | Variant::ShallowRing => None,
    };
    let slices = varied.unwrap_or(by_formula);
    let block_groups = tile_warps / slices;
    let row_blocks = group.epilogue.groups().div_ceil(block_groups) * group.splits;
    let (blocks, rows) = if takes_turns {
        let items = max_rows * row_blocks;
        let blocks = items.min(block.resident * multiprocessors).max(items.div_ceil(MAX_TURNS));
        (blocks, items.div_ceil(blocks))
    } else {
        (row_blocks, max_rows)
    };

    let vectors = input_vectors(scope, group);
    // A block needs few of the heads' vectors, so it reads them from L2.
    let is_staged =
        max_rows == 1 && heads(scope, group) == 1 && vectors * records * RECORD_COLS * 2 <= MAX_STAGED_BYTES;
    let table_bytes = layout.lookup_table().map_or(0, |(entries, entry_bytes)| entries * entry_bytes);
    let scales_sums = is_staged && layout.has_integer_codes() && table_bytes <= TABLE_BYTES;
    // A larger block leaves each thread fewer registers, and a launch of many matmul groups, or of groups of rows,
    // spills sooner.
    let is_tight =
        block.warps > BLOCK_WARPS || scope.plan.matmuls == MatmulKind::SkinnyGemm || (block.matmuls > 3 && is_staged);
    let ring_words = if is_tight { RING_WORDS / 4 * 3 } else { RING_WORDS };
    // The limits allow for one plane beside the codes. Turns leave no registers to spare for more.
    let further_words = if takes_turns { 2 * layout.scale_words().saturating_sub(1) } else { 0 };
    let affordable = ring_words.div_ceil(layout.code_words() + further_words);
    let scales_by_planes = scales_sums && layout.scale_words() > 1;
    let is_crowded = block.resident > 1 && block.resident * block.warps >= CROWDED_WARPS;
    let max_depth = affordable.min(match takes_turns {
        true if records.div_ceil(slices) <= affordable.min(WHOLE_TURN_DEPTH) => WHOLE_TURN_DEPTH,
        false if !is_staged => MAX_UNSTAGED_DEPTH,
        // Taking the CPU's sums needs registers too.
        _ if scope.options.sm < 90 && scope.options.cpu_experts && block.warps > BLOCK_WARPS => MAX_OLDER_DEPTH,
        // So does scaling sums by several planes.
        _ if scales_by_planes && block.warps > BLOCK_WARPS => MAX_OLDER_DEPTH,
        _ if is_crowded && group.route.is_some() => MAX_UNSTAGED_DEPTH,
        _ if is_crowded => MAX_OLDER_DEPTH,
        _ if scales_by_planes => MAX_DEPTH - 1,
        _ => MAX_DEPTH,
    });
    let max_depth = if block.variant == Variant::ShallowRing { max_depth.div_ceil(2) } else { max_depth };
    let (depth, all_warps) = (depth_up_to(scope, layout, max_depth, records, slices), block.tiles * slices);
    let is_one_wave = scope.wants_one_wave() && max_rows == 1;
    let prefetch_bytes = if is_one_wave { ROLLING_PREFETCH_BYTES } else { PREFETCH_BYTES };
    let prefetch = if is_slight { records } else { records.min(prefetch_bytes / (all_warps * layout.record_bytes)) };
    let may_roll = is_one_wave && all_warps <= block.resident * block.warps * multiprocessors;
    let starves = all_warps * depth * layout.record_bytes < SATURATING_BYTES;
    let tiling = GemvTiling {
        block_groups,
        splits: group.splits,
        slices,
        depth,
        prefetch,
        rolls: may_roll && starves && records > slices * (depth + prefetch),
        skeleton: if takes_turns { GemvSkeleton::Turns } else { GemvSkeleton::Plain },
        rows,
        staged: if is_staged { vectors } else { 0 },
    };
    let sums_offset = prologue_bytes(group);
    let input_offset = sums_offset + block.warps * rows * TILE_ROWS * 4;
    let table_offset = input_offset + tiling.staged * records * RECORD_COLS * 2;
    let table_copies = TABLE_BYTES.checked_div(table_bytes).unwrap_or(0);
    let scaled_sums = scales_sums.then_some(ScaledSums { table_offset, table_copies });
    let shared_bytes = table_offset + if scales_sums { table_copies * table_bytes } else { 0 };
    Tiled { blocks, tiling, sums_offset, input_offset, scaled_sums, shared_bytes }
}

/// For `grouped_gemv.cuh`.
pub(super) fn grouped(scope: Scope, group: &MatmulGroup, block: Block, chosen: usize) -> Tiled {
    let (layout, group_tiles) = (scope.resources.layout(group.matrix()), group.tiles.len());
    let (records, groups) = (layout.cols.div_ceil(RECORD_COLS), group.epilogue.groups() / chosen);
    let max_records = if scope.is_prefill() { GROUPED_RECORDS / 2 } else { GROUPED_RECORDS };
    let fills_blocks = |warp_tiles: &usize| (groups * group_tiles).is_multiple_of(block.warps * warp_tiles);
    let block_groups = |warp_tiles: usize| block.warps * warp_tiles / group_tiles;
    let sums_end =
        |warp_tiles| BATCH_BYTES + MMA_COLUMNS * (block_groups(warp_tiles) * group_tiles * TILE_ROWS + 4) * 4;
    let input_bytes = MMA_COLUMNS * (records * RECORD_COLS + 8) * 2;
    let has_room = |&tiles: &usize| tiles <= MAX_WARP_TILES / 2 || sums_end(tiles) + input_bytes <= MAX_STAGED_BYTES;
    let choices = (1..=(max_records / records).min(MAX_WARP_TILES)).filter(has_room);
    let warp_tiles = choices.rev().find(fills_blocks).unwrap_or(1);
    let (block_groups, input_offset) = (block_groups(warp_tiles), sums_end(warp_tiles));
    let staged_end = input_offset + input_bytes;
    let is_staged = staged_end <= MAX_STAGED_BYTES;
    // On an H100, a deeper ring is no faster.
    let max_depth = affordable_depth(layout, true).min(MAX_UNSTAGED_DEPTH);
    let tiling = GemvTiling {
        block_groups,
        splits: 1,
        slices: 1,
        depth: depth_up_to(scope, layout, max_depth, records, 1),
        prefetch: 0,
        rolls: false,
        skeleton: GemvSkeleton::Grouped { warp_tiles },
        rows: MMA_COLUMNS,
        staged: if is_staged { MMA_COLUMNS } else { 0 },
    };
    let blocks = MMA_COLUMNS * chosen * groups.div_ceil(block_groups);
    let shared_bytes = if is_staged { staged_end } else { input_offset };
    Tiled { blocks, tiling, sums_offset: BATCH_BYTES, input_offset, scaled_sums: None, shared_bytes }
}

/// For `skinny_gemm.cuh`.
pub(super) fn skinny(scope: Scope, group: &MatmulGroup, block: Block) -> Tiled {
    let (layout, tile_warps) = (scope.resources.layout(group.matrix()), block.warps / group.tiles.len());
    let records = layout.cols.div_ceil(RECORD_COLS) / group.splits;
    // A second slice doubles the inputs that are read, so it is only for a launch that would not fill the card.
    let is_sparse = block.tiles.div_ceil(block.warps) < scope.options.multiprocessors;
    let may_slice = is_sparse && block.max_slices != Some(1);
    let slices = if may_slice && tile_warps.is_multiple_of(2) && records.is_multiple_of(2) { 2 } else { 1 };
    let (block_groups, stage_bytes) = (tile_warps / slices, slices * MAX_WIDE_ROWS * RECORD_COLS * 2);
    let stages = (MAX_PIPELINE_BYTES / stage_bytes).min(records / slices + 1);
    let tiling = GemvTiling {
        block_groups,
        splits: group.splits,
        slices,
        depth: depth_up_to(
            scope,
            layout,
            affordable_depth(layout, block.warps > SKINNY_WARPS).min(MAX_UNSTAGED_DEPTH),
            records,
            slices,
        ),
        prefetch: records.min(PREFETCH_BYTES / (block.tiles * slices * layout.record_bytes)),
        rolls: false,
        skeleton: GemvSkeleton::Skinny { stages },
        rows: MAX_WIDE_ROWS,
        staged: 0,
    };
    let blocks = group.epilogue.groups().div_ceil(block_groups) * group.splits;
    let shared_bytes = (stages * stage_bytes).max(MAX_WIDE_ROWS * (block.warps * TILE_ROWS + 4) * 4);
    Tiled { blocks, tiling, sums_offset: 0, input_offset: 0, scaled_sums: None, shared_bytes }
}
