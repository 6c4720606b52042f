//! Makes a launch of the matmul groups of a step with few rows. `gemv_tiling.rs` spreads each group over the card.

use super::fusion::{self, fusion_parts, schedule_fusion};
use super::gemv_tiling::{self, BLOCK_WARPS, Block, SKINNY_WARPS, Tiled};
use super::matmul::{heads, matmul};
use super::{one_wave, streamed_gemv};
use crate::schedule::kernel::{Gemv, GemvInput, GemvPart, GemvSkeleton, Kernel, Part, Rows};
use crate::schedule::launch::{Grid, Launch};
use crate::schedule::scope::{MMA_COLUMNS, Scope};
use crate::{Fusion, MAX_WIDE_ROWS, MatmulGroup, MatmulInput, MatmulKind, TILE_ROWS, TUNED_TILES, Variant, WARP};

/// A larger block of several rows has no registers left for the epilogue's operands while it multiplies.
const MAX_EARLY_THREADS: usize = 256;

pub(super) fn gemv(scope: Scope, groups: &[MatmulGroup], fusions: &[Fusion], only_last_rows: bool) -> Launch {
    if let Some(task) = streamed(scope, groups, fusions) {
        return task;
    }
    let (kind, has_route) = (scope.plan.matmuls, groups.iter().any(|group| group.route.is_some()));
    // A tail gives each row a warp of one block. So its launch takes eight rows at a time, as one with experts does.
    // The dense matrices there are small, and the groups of rows share them through L2.
    // Heads have inputs of their own, which a block of a skinny GEMM could not share.
    let is_plain = |group: &MatmulGroup| group.tails.is_empty() && heads(scope, group) == 1;
    let is_skinny = kind == MatmulKind::SkinnyGemm && !has_route && groups.iter().all(is_plain);
    let group_rows = match kind {
        _ if is_skinny => Some(MAX_WIDE_ROWS),
        MatmulKind::SkinnyGemm => Some(MMA_COLUMNS),
        _ => None,
    };
    // Grouped blocks each start by searching the route, which three others on the multiprocessor hide better than one.
    // Only sm_90 has the shared memory for so many.
    let has_small_blocks = group_rows.is_some()
        && scope.wants_one_wave()
        && groups.iter().all(|group| group.route.is_some() && (BLOCK_WARPS / 2).is_multiple_of(group.tiles.len()));
    let least_warps = match is_skinny {
        true => SKINNY_WARPS,
        false if has_small_blocks => BLOCK_WARPS / 2,
        false => BLOCK_WARPS,
    };
    let warps = groups.iter().map(|group| group.tiles.len()).fold(least_warps, usize::max);
    // Measured on an H100: squeezing registers for a third or fourth resident block costs 13% to 25% of a step.
    let is_alone = warps > 10 || (warps > BLOCK_WARPS && group_rows.is_some());
    let resident = if is_alone { 1 } else { (2 * BLOCK_WARPS / warps).max(2) };
    let tiles = groups.iter().map(|group| group.epilogue.groups() * group.tiles.len() * group.splits).sum();
    let copies = if has_route && kind == MatmulKind::SkinnyGemm { MAX_WIDE_ROWS / MMA_COLUMNS } else { 1 };
    let shape = group_rows.is_none().then(|| shape(scope, groups));
    let tuned = shape.as_ref().filter(|_| scope.options.runs(TUNED_TILES));
    let variant = tuned.map_or(Variant::Formula, |shape| scope.options.tuning.variant(shape));
    let mut block = Block { warps, resident, matmuls: groups.len(), tiles, copies, variant, max_slices: None };
    if is_skinny && scope.wants_one_wave() {
        block = one_wave::fit_skinny(scope, groups, block);
    } else if scope.wants_one_wave() && is_one_row(scope) && matches!(variant, Variant::Formula | Variant::ShallowRing)
    {
        block = one_wave::fit(scope, groups, block, fusions.len());
    }
    let Block { warps, resident, .. } = block;
    let tile = |group: &MatmulGroup| match group.route {
        _ if is_skinny => gemv_tiling::skinny(scope, group, block),
        Some((route, _)) if group_rows.is_some() => {
            gemv_tiling::grouped(scope, group, block, scope.graph.node(route).elements())
        }
        _ => gemv_tiling::gemv(scope, group, block),
    };
    let tiled = Vec::from_iter(groups.iter().map(tile));
    let parts = groups.iter().zip(&tiled).map(|(group, tiled)| part(scope, group, tiled, warps * WARP, only_last_rows));
    let rows = match (group_rows, scope.bucket.max_rows) {
        (Some(rows), _) => Rows::InGroup(rows),
        (None, 1) => Rows::One,
        (None, rows) => Rows::AlongX(rows),
    };
    let fusions = fusion_parts(scope, fusions, warps * WARP, rows);
    let shared_bytes = tiled.iter().map(|own| own.shared_bytes).fold(fusion::shared_bytes(&fusions), usize::max);
    let kernel = Kernel::Gemv(Gemv { group_rows, awaits_copies: false, copy: None, fusions, matmuls: parts.collect() });
    let width = kernel.blocks_of_parts();
    let grid = group_rows.map_or(Grid::fixed(width, 1), |rows| Grid::per_rows(width, rows));
    Launch { shape, resident_blocks: resident, ..Launch::new(kernel, grid, warps * WARP, shared_bytes) }
}

/// A task whose weights the producer of a persistent kernel brings.
fn streamed(scope: Scope, groups: &[MatmulGroup], fusions: &[Fusion]) -> Option<Launch> {
    let limits = scope.task_limits()?;
    let fusions = fusion_parts(scope, fusions, limits.threads, Rows::One);
    let tiled = streamed_gemv::tile(scope, groups, fusions.iter().map(|own| own.part.width()).sum(), limits)?;
    let parts = groups.iter().zip(&tiled).map(|(group, tiled)| part(scope, group, tiled, limits.threads, false));
    let shared_bytes = tiled.iter().map(|own| own.shared_bytes).fold(fusion::shared_bytes(&fusions), usize::max);
    let kernel =
        Kernel::Gemv(Gemv { group_rows: None, awaits_copies: false, copy: None, fusions, matmuls: parts.collect() });
    let grid = Grid::fixed(kernel.blocks_of_parts(), 1);
    Some(Launch::new(kernel, grid, limits.threads, shared_bytes))
}

fn is_one_row(scope: Scope) -> bool {
    scope.bucket.max_rows == 1 && scope.plan.matmuls == MatmulKind::Gemv
}

/// It says nothing of where the experts are, so that offloading changes no sum's order.
fn shape(scope: Scope, groups: &[MatmulGroup]) -> String {
    let of_group = |group: &MatmulGroup| {
        let (id, rows) = (group.matrix(), group.epilogue.groups() * group.tiles.len() * TILE_ROWS);
        let (scheme, cols) = (&scope.resources.weights.format(id).scheme, scope.graph.matrix(id).cols);
        let traits = [
            (group.route.is_some(), " routed"),
            (group.splits > 1, " split"),
            (matches!(group.input, MatmulInput::Prologue(_)), " with a prologue"),
            (!group.tails.is_empty(), " with a tail"),
        ];
        format!("{rows}x{cols} {scheme}{}", String::from_iter(traits.iter().filter(|own| own.0).map(|own| own.1)))
    };
    format!("batch {}: {}", scope.bucket.max_rows, Vec::from_iter(groups.iter().map(of_group)).join(", "))
}

fn part(scope: Scope, group: &MatmulGroup, tiled: &Tiled, threads: usize, only_last_rows: bool) -> GemvPart {
    let (matmul, &Tiled { blocks, tiling, sums_offset, input_offset, scaled_sums, .. }) = (matmul(scope, group), tiled);
    let input = match group.input {
        MatmulInput::Buffer { buffer, per_pick } => GemvInput::Buffer { buffer, per_pick },
        MatmulInput::Prologue(ref prologue) => GemvInput::Prologue(schedule_fusion(scope, prologue, threads)),
    };
    let is_one_row = is_one_row(scope);
    let outputs = tiling.rows * tiling.block_groups * TILE_ROWS;
    let has_registers = matches!(tiling.skeleton, GemvSkeleton::Plain | GemvSkeleton::Turns);
    GemvPart {
        part: Part { blocks, rows: if is_one_row { Rows::One } else { Rows::BySkeleton } },
        input,
        scaled_sums,
        tiling,
        sums_offset,
        input_offset,
        // `join_launches` decides this.
        early_weights: false,
        early_epilogue: is_one_row || (has_registers && outputs <= threads && threads <= MAX_EARLY_THREADS),
        only_last_rows: only_last_rows && tiling.skeleton == GemvSkeleton::Turns,
        tails: group.tails.iter().map(|tail| schedule_fusion(scope, tail, WARP)).collect(),
        matmul,
    }
}
