//! Tiles softmax attention among all the rows of one step, with no cache and no mask.

use super::buffers_of;
use crate::schedule::kernel::{AttentionShape, Operand, WholeAttention};
use crate::schedule::launch::{Grid, Launch, OpLaunches};
use crate::schedule::scope::{Context, Scope, check_size, tile_bytes};

/// `TILE_KEYS` and `PANEL_ROW_BYTES` of `attention_panels.cuh`, and `STAGES` of `attention_whole.cuh`.
const TILE_KEYS: usize = 64;
const PANEL_ROW_BYTES: usize = 128;
const STAGES: usize = 3;
/// The widths that `group_mma` has instructions for.
const WGMMA_WIDTHS: [usize; 5] = [32, 64, 72, 96, 128];
/// Up to this head size, a warp's queries and sums fit in the 128 registers that a block of 512 threads leaves it.
const NARROW_HEAD: usize = 72;

pub(super) fn of_node(
    scope: Scope,
    op: &sinter_ir::WholeAttention,
    launch: &crate::Launch,
) -> Result<OpLaunches, String> {
    let (sinter_ir::WholeAttention { key, scale, .. }, (node, inputs, output)) = (*op, buffers_of(launch));
    let (own, kv_heads) = (&scope.graph.node(node).shape, scope.graph.node(key).shape[0]);
    let shape = AttentionShape::plain(own[0], kv_heads, own[1], scale);
    let operands = [inputs[0], inputs[1], inputs[2], output];
    whole_attention(&scope.context(), &shape, operands)
}

/// The operands are those of `WholeAttention`.
pub fn whole_attention(
    context: &Context,
    shape: &AttentionShape,
    operands: [Operand; 4],
) -> Result<OpLaunches, String> {
    context.check()?;
    let AttentionShape { heads, kv_heads, head_size, scale, .. } = *shape;
    check_size("attention's key and value heads", kv_heads, 1, 256)?;
    check_size("attention's query heads", heads, kv_heads, 1024)?;
    check_size("the head size of whole attention", head_size, 8, 128)?;
    if !(shape.log2_scale().is_normal() && scale > 0.0) {
        return Err(format!("the GPU kernels need the scale of whole attention to be above 0, not {scale}"));
    }

    let value_rows = WGMMA_WIDTHS.into_iter().find(|&width| width >= head_size).unwrap_or(head_size);
    let (wgmma, tiles) = (context.wgmma, if context.wgmma { 2 } else { 1 });
    let threads = if wgmma && head_size <= NARROW_HEAD { 512 } else { 256 };
    let (stage_keys, key_panels) = (tiles * TILE_KEYS, (tiles * head_size.div_ceil(16)).div_ceil(4));
    let stage_bytes = (key_panels * TILE_KEYS + tiles * value_rows) * PANEL_ROW_BYTES;
    let kernel = |packs| WholeAttention { shape: *shape, packs, value_rows, tiles, wgmma, operands }.into();
    let pack = Launch::new(kernel(true), Grid::per_rows(kv_heads, stage_keys), 256, tile_bytes(stage_keys, value_rows));
    let attend =
        Launch::new(kernel(false), Grid::per_rows(heads, threads / 2), threads, STAGES * stage_bytes + 8 * threads);
    Ok(OpLaunches {
        launches: vec![Launch { resident_blocks: 4, ..pack }, attend],
        scratch_bytes: kv_heads * context.max_rows.div_ceil(stage_keys) * stage_bytes,
    })
}
