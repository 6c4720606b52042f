//! Spreads the matmul groups of a decode launch over the card, for `gemv.cuh` and `routed_gemv.cuh`.

use super::fusion::{self, fusion_parts, reduction_bytes, schedule_fusion};
use super::matmul::{heads, matmul};
use crate::schedule::kernel::{Gemv, GemvInput, GemvPart, GemvTiling, Kernel, Part, Rows};
use crate::schedule::launch::{Grid, Launch};
use crate::schedule::scope::Scope;
use crate::{Fusion, MatmulGroup, MatmulInput, RECORD_COLS, TILE_ROWS, WARP};

const BLOCK_WARPS: usize = 8;
/// Rows are sliced until each multiprocessor has this many warps. Two resident blocks then make one round.
const WARPS_PER_MULTIPROCESSOR: usize = 12;
/// The most records in flight. An input of several rows takes 8 more registers for each.
const MAX_DEPTH: usize = 5;
const MAX_UNSTAGED_DEPTH: usize = 4;
/// A turn that fits the ring may have a record for each column of the mma.
const WHOLE_TURN_DEPTH: usize = 8;
/// The registers in which a thread keeps weights that are on their way.
const RING_WORDS: usize = 32;
/// The weights that a launch asks into L2, beyond its rings. On an H100, 0 and twice this are both about 1% slower.
const PREFETCH_BYTES: usize = 16 << 20;
/// Inputs up to this size are staged in shared memory.
const MAX_STAGED_BYTES: usize = 48 * 1024;
/// Short turns share the work out evenly, but each has a cost of its own.
const MIN_TURN_RECORDS: usize = 8;
/// With no more turns than this, a block of one group has a thread for each of its outputs.
const MAX_TURNS: usize = 16;
/// A larger block of several rows has no registers left for the epilogue's operands while it multiplies.
const MAX_EARLY_THREADS: usize = 256;

/// What the matmul groups of a launch have in common.
#[derive(Clone, Copy)]
struct Block {
    warps: usize,
    resident: usize,
    /// The launch's matmul groups, and their tiles with each split counted.
    matmuls: usize,
    tiles: usize,
}

pub(super) fn gemv(scope: Scope, groups: &[MatmulGroup], fusions: &[Fusion], only_last_rows: bool) -> Launch {
    let warps = groups.iter().map(|group| group.tiles.len()).fold(BLOCK_WARPS, usize::max);
    // Measured on an H100: squeezing registers for a third or fourth resident block costs 13% to 25% of a step.
    let resident = if warps > 10 { 1 } else { 2 };
    let tiles = groups.iter().map(|group| group.epilogue.groups() * group.tiles.len() * group.splits).sum();
    let block = Block { warps, resident, matmuls: groups.len(), tiles };
    let (matmuls, bytes): (_, Vec<usize>) =
        groups.iter().map(|group| part(scope, group, block, only_last_rows)).unzip();
    let rows = if scope.bucket.max_rows == 1 { Rows::One } else { Rows::AlongX(scope.bucket.max_rows) };
    let fusions = fusion_parts(scope, fusions, warps * WARP, rows);
    let shared_bytes = bytes.into_iter().fold(fusion::shared_bytes(&fusions), usize::max);
    let kernel = Kernel::Gemv(Gemv { awaits_copies: false, copy: None, fusions, matmuls });
    let grid = Grid::fixed(kernel.blocks_of_parts(), 1);
    Launch { resident_blocks: resident, ..Launch::new(kernel, grid, warps * WARP, shared_bytes) }
}

/// The blocks of one matmul group, and the shared memory that each needs.
fn part(scope: Scope, group: &MatmulGroup, block: Block, only_last_rows: bool) -> (GemvPart, usize) {
    let (matmul, (blocks, tiling), threads) = (matmul(scope, group), tile(scope, group, block), block.warps * WARP);
    let (input, sums_offset) = match group.input {
        MatmulInput::Buffer { buffer, per_pick } => (GemvInput::Buffer { buffer, per_pick }, 0),
        MatmulInput::Prologue(ref prologue) => {
            (GemvInput::Prologue(schedule_fusion(scope, prologue, threads)), reduction_bytes(prologue))
        }
    };
    let input_offset = sums_offset + block.warps * tiling.rows * TILE_ROWS * 4;
    let staged_bytes = tiling.staged * matmul.layout.cols.next_multiple_of(RECORD_COLS) / group.splits * 2;
    let (is_one_row, outputs) = (scope.bucket.max_rows == 1, tiling.rows * tiling.block_groups * TILE_ROWS);
    let part = GemvPart {
        part: Part { blocks, rows: if is_one_row { Rows::One } else { Rows::BySkeleton } },
        input,
        tiling,
        sums_offset,
        input_offset,
        // `join_launches` decides this.
        early_weights: false,
        early_epilogue: is_one_row || (outputs <= threads && threads <= MAX_EARLY_THREADS),
        only_last_rows: only_last_rows && tiling.takes_turns,
        tails: group.tails.iter().map(|tail| schedule_fusion(scope, tail, WARP)).collect(),
        matmul,
    };
    (part, input_offset + staged_bytes)
}

/// The count of blocks, and what each does.
fn tile(scope: Scope, group: &MatmulGroup, block: Block) -> (usize, GemvTiling) {
    let (layout, multiprocessors) = (scope.resources.layout(group.matrix()), scope.options.multiprocessors);
    let (records, max_rows) = (layout.cols.div_ceil(RECORD_COLS) / group.splits, scope.bucket.max_rows);
    let (takes_turns, tile_warps) = (group.route.is_some() && max_rows > 1, block.warps / group.tiles.len());
    let choices = (1..=tile_warps).filter(|&slices| tile_warps.is_multiple_of(slices) && slices <= records);
    let slices = if takes_turns {
        choices.filter(|slices| records / slices >= MIN_TURN_RECORDS).max()
    } else {
        let fills_card = |slices: &usize| block.tiles * slices >= WARPS_PER_MULTIPROCESSOR * multiprocessors;
        choices.clone().find(fills_card).or(choices.max())
    };
    let slices = slices.unwrap_or(1);
    let block_groups = tile_warps / slices;
    let row_blocks = group.epilogue.groups().div_ceil(block_groups) * group.splits;
    let (blocks, rows) = if takes_turns {
        let items = max_rows * row_blocks;
        let blocks = items.min(block.resident * multiprocessors).max(items.div_ceil(MAX_TURNS));
        (blocks, items.div_ceil(blocks))
    } else {
        (row_blocks, max_rows)
    };

    let vectors = match (&group.input, group.route) {
        (MatmulInput::Buffer { per_pick: true, .. }, Some((route, _))) => scope.graph.node(route).elements(),
        _ => 1,
    };
    // A block needs few of the heads' vectors, so it reads them from L2.
    let is_staged =
        max_rows == 1 && heads(scope, group) == 1 && vectors * records * RECORD_COLS * 2 <= MAX_STAGED_BYTES;
    // A larger block leaves each thread fewer registers, and a launch of many matmul groups spills sooner.
    let is_tight = block.warps > BLOCK_WARPS || (block.matmuls > 3 && is_staged);
    let ring_words = if is_tight { RING_WORDS / 4 * 3 } else { RING_WORDS };
    // The limits allow for one plane beside the codes. Turns leave no registers to spare for more.
    let further_words = if takes_turns { 2 * layout.scale_words().saturating_sub(1) } else { 0 };
    let affordable = ring_words.div_ceil(layout.code_words() + further_words);
    let max_depth = affordable.min(match takes_turns {
        true if records.div_ceil(slices) <= affordable.min(WHOLE_TURN_DEPTH) => WHOLE_TURN_DEPTH,
        false if !is_staged => MAX_UNSTAGED_DEPTH,
        _ => MAX_DEPTH,
    });
    let whole_rounds = (max_depth / 2 + 1..=max_depth).rev().find(|depth| records.is_multiple_of(slices * depth));
    let tiling = GemvTiling {
        block_groups,
        splits: group.splits,
        slices,
        depth: whole_rounds.unwrap_or(max_depth).min(records.div_ceil(slices)),
        prefetch: records.min(PREFETCH_BYTES / (block.tiles * slices * layout.record_bytes)),
        takes_turns,
        rows,
        staged: if is_staged { vectors } else { 0 },
    };
    (blocks, tiling)
}
