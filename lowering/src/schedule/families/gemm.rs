//! Tiles the matmul groups of a prefill launch, for `gemm.cuh`.

use sinter_ir::DType;

use super::fusion::longest_run;
use super::matmul::matmul;
use crate::schedule::kernel::{Gemm, GemmPart, GemmTiling, GroupPicks, Kernel, Part, Rows};
use crate::schedule::launch::{Grid, Launch};
use crate::schedule::scope::{PORTABLE_SHARED_BYTES, Scope};
use crate::{Expr, MatmulGroup, MatmulInput, RECORD_COLS, TILE_ROWS, Target, Var, WARP};

/// `TOKEN_RUN` of `gemm.cuh`.
const TOKEN_RUN: usize = 32;
/// A thread has this many results under way at once, or twice as many loads.
const EPILOGUE_RESULTS: usize = 32;
/// A launch with fewer tiles gives each warp only one, so that a short prompt has twice the blocks.
const FEW_TILES: usize = 32;

/// What the matmul groups of a launch have in common.
#[derive(Clone, Copy)]
struct Block {
    warps: usize,
    min_warp_tiles: usize,
    tokens: usize,
    wgmma: bool,
    max_shared_bytes: usize,
}

impl Block {
    fn warp_tiles(self, group: &MatmulGroup) -> usize {
        group.tiles.len().max(self.min_warp_tiles)
    }

    /// `Pipeline::BYTES` of `gemm.cuh`.
    fn stage_bytes(self, scope: Scope, group: &MatmulGroup) -> usize {
        let weight_bytes = self.warps * self.warp_tiles(group) * scope.resources.layout(group.matrix()).record_bytes;
        (self.tokens * 2 * RECORD_COLS + weight_bytes).next_multiple_of(1024)
    }
}

pub(super) fn gemm(scope: Scope, groups: &[MatmulGroup]) -> Launch {
    let block @ Block { warps, tokens, wgmma, .. } = choose_block(scope, groups);
    let matmuls: Vec<GemmPart> = groups.iter().map(|group| part(scope, group, block)).collect();
    // The sums take the pipeline's place once it has run.
    let bytes =
        |own: &GemmPart| own.tiling.pipeline_bytes.max(tokens * (warps * own.tiling.warp_tiles * TILE_ROWS + 4) * 4);
    let shared_bytes = matmuls.iter().map(bytes).max().unwrap_or(0);
    let resident_blocks = if warps > 4 { 1 } else { 2 };
    let mut grid = Grid::per_rows(matmuls.iter().map(|own| own.part.width()).sum(), tokens);
    let route = matmuls[0].matmul.route.clone();
    (grid.y_per_row, grid.y_extra) = match &route {
        // The last batch of each expert may be partial.
        Some(route) => (route.chosen, route.experts),
        // Extra blocks spread a short prompt over the card.
        None => (1, (resident_blocks * scope.options.multiprocessors / grid.x).clamp(1, 2 * tokens / TOKEN_RUN) - 1),
    };
    let max_batches = grid.blocks(scope.bucket.max_rows)[1] as usize;
    let batches = route.map(|route| GroupPicks { route, tokens, max_batches });
    let kernel = Kernel::Gemm(Gemm { tokens, wgmma, batches, matmuls });
    Launch { resident_blocks, ..Launch::new(kernel, grid, warps * WARP, shared_bytes) }
}

/// A thread has registers for the sums of 256 tile-tokens, or of 192 when it loads the activations too.
fn choose_block(scope: Scope, groups: &[MatmulGroup]) -> Block {
    let is_wide = groups.iter().any(|group| group.tiles.len() > 2);
    let tiles: usize = groups.iter().map(|group| group.epilogue.groups() * group.tiles.len()).sum();
    let min_warp_tiles = if tiles < FEW_TILES { 1 } else { 2 };
    // Two small blocks on a multiprocessor overlap each other's epilogues. The driver keeps a KiB for each.
    let max_bytes = scope.options.max_shared_bytes();
    let with_wgmma = [(4, max_bytes / 2 - 1024), (8, max_bytes)].map(|(warps, max_shared_bytes)| Block {
        warps,
        min_warp_tiles,
        tokens: if is_wide { 64 } else { 128 },
        wgmma: true,
        max_shared_bytes,
    });
    let is_interleaved = |group: &MatmulGroup| matches!(group.input, MatmulInput::Buffer { buffer, .. } if scope.plan.buffer(buffer).interleaved);
    let can_use_wgmma = scope.options.has_wgmma() && groups.iter().all(is_interleaved);
    let tokens = if is_wide || groups[0].route.is_some() { 64 } else { 96 };
    let portable =
        |warps| Block { warps, min_warp_tiles, tokens, wgmma: false, max_shared_bytes: PORTABLE_SHARED_BYTES };
    let fits = |block: &Block| {
        let min_stages = if block.wgmma { 3 } else { 2 };
        groups.iter().all(|group| min_stages * block.stage_bytes(scope, group) <= block.max_shared_bytes)
    };
    with_wgmma.into_iter().filter(|_| can_use_wgmma).chain([portable(4)]).find(fits).unwrap_or(portable(2))
}

fn part(scope: Scope, group: &MatmulGroup, block: Block) -> GemmPart {
    let MatmulInput::Buffer { buffer: input, per_pick } = group.input else { unreachable!("prefill has no prologues") };
    let (matmul, warp_tiles, epilogue) = (matmul(scope, group), block.warp_tiles(group), &group.epilogue);
    let groups = epilogue.groups() / matmul.route.as_ref().map_or(matmul.heads, |route| route.chosen);
    let block_groups = block.warps * warp_tiles / group.tiles.len();
    let max_stages = if block.wgmma { 8 } else { 4 };
    let loads = epilogue.exprs.iter().filter(|(_, scalar)| matches!(scalar.expr, Expr::Load(..)));
    // An integer, such as the expert that picks a row of biases, takes two registers.
    let loads: usize = loads.map(|(_, scalar)| if scalar.dtype == DType::I64 { 2 } else { 1 }).sum();
    let results_per_token = block_groups * TILE_ROWS / WARP;
    let (within, bound) = &matmul.within;
    let allows_run = |run: usize| {
        let stores_buffers = epilogue.stores.iter().all(|store| matches!(store.target, Target::Buffer(_)));
        let ends_with_run = within.keeps_runs(Var::LANE, run) && bound.is_multiple_of(run);
        stores_buffers && ends_with_run && results_per_token.is_multiple_of(run)
    };
    let tiling = GemmTiling {
        run: longest_run(scope.plan, epilogue, Var::LANE, allows_run),
        groups,
        block_groups,
        warp_tiles,
        pipeline_bytes: block.max_shared_bytes.min(max_stages * block.stage_bytes(scope, group)),
        epilogue_tokens: (EPILOGUE_RESULTS / results_per_token / epilogue.stores.len().max(loads / 2)).max(1),
    };
    let part = Part { blocks: matmul.heads * groups.div_ceil(block_groups), rows: Rows::BySkeleton };
    GemmPart { part, matmul, input, per_pick, tiling }
}
