//! Tiles causal softmax attention over a paged KV cache, whole or in selected blocks.

use sinter_ir::Selection;

use super::buffers_of;
use crate::schedule::kernel::{Attention, AttentionShape, AttentionTiling, BlockShape, Kernel, Operand};
use crate::schedule::launch::{Covers, Grid, Launch, OpLaunches};
use crate::schedule::memory::Bindings;
use crate::schedule::scope::{Context, MAX_GRID_Y, PORTABLE_SHARED_BYTES, Scope, check_size, tile_bytes};
use crate::{KvCache, WARP};

/// The queries of one block of `attention_span.cuh`: 16 for each of its 8 warps.
const SPAN_QUERIES: usize = 128;
/// The keys whose places `attention_gather.cuh` looks up at a time.
const LISTED_KEYS: usize = 2560;
/// One block merges all of a team's splits, so more of them cost more than they save.
const MAX_SPLITS: usize = 64;

pub(super) fn of_node(
    scope: Scope,
    op: &sinter_ir::Attention,
    launch: &crate::Launch,
    bindings: &Bindings,
) -> Result<OpLaunches, String> {
    let (graph, sinter_ir::Attention { key, scale, .. }) = (scope.graph, *op);
    let (node, inputs, output) = buffers_of(launch);
    let blocks = op.selection(graph).map(|Selection { block_tokens, count }| BlockShape { block_tokens, count });
    let [keys, values] = [KvCache::Keys(node), KvCache::Values(node)].map(|kv_cache| bindings.kv_caches[&kv_cache]);
    let (own, kv_heads) = (&graph.node(node).shape, graph.node(key).shape[0]);
    let shape = AttentionShape { heads: own[0], kv_heads, head_size: own[1], scale, blocks, fp8_kv_cache: keys.is_fp8 };
    let (query, selected) = (inputs[0], *inputs.get(1).unwrap_or(&inputs[0]));
    let operands = [query, Operand::Fixed(keys.state), Operand::Fixed(values.state), output, selected];
    let op = attention(&scope.context(), &shape, operands)?;
    if !scope.is_prefill() {
        return Ok(op);
    }
    // A team has at least 8 heads or a whole KV head's, and 64 columns.
    let max_teams = kv_heads * (shape.heads / kv_heads).div_ceil(8) * shape.head_size.div_ceil(64);
    let decoding = scope.context().decoding_rows(max_teams);
    Ok(op.on_chunks_after(attention(&decoding, &shape, operands)?, Covers::DecodingRows(decoding.max_rows)))
}

/// The operands are those of `Attention`.
pub fn attention(context: &Context, shape: &AttentionShape, operands: [Operand; 5]) -> Result<OpLaunches, String> {
    context.check()?;
    check_size("attention's key and value heads", shape.kv_heads, 1, 256)?;
    check_size("attention's query heads", shape.heads, shape.kv_heads, 1024)?;
    check_size("attention's head size", shape.head_size, 8, 256)?;
    if let Some(blocks) = shape.blocks {
        check_size("the tokens of a block", blocks.block_tokens, 1, 4096)?;
        check_size("the count of selected blocks", blocks.count, 1, 65_536)?;
    }
    if !shape.log2_scale().is_finite() {
        return Err(format!("attention's scale must be finite, not {}", shape.scale));
    }
    let width = shape.head_size.next_multiple_of(64);
    let kernel = |tiling| Attention { shape: *shape, paging: context.paging(), width, tiling, operands }.into();
    if context.decode { Ok(decode(context, shape, width, kernel)) } else { prefill(context, shape, width, kernel) }
}

fn decode(
    context: &Context,
    shape: &AttentionShape,
    width: usize,
    kernel: impl Fn(AttentionTiling) -> Kernel,
) -> OpLaunches {
    let group = shape.heads / shape.kv_heads;
    let team_heads = if group > 8 { 16 } else { 8 };
    // Narrower teams would merge sooner, but each of them reads the whole of every key.
    let columns = if width.is_multiple_of(128) { 128 } else { 64 };
    let teams = shape.kv_heads * group.div_ceil(team_heads) * width / columns;
    // Two blocks must fit in a multiprocessor's registers.
    let warps = if team_heads * columns > 1024 { 6 } else { 8 };
    let max_keys = shape.blocks.map_or(context.max_tokens(), |blocks| (blocks.count + 1) * blocks.block_tokens - 1);
    let splits = (context.multiprocessors / teams).clamp(1, MAX_SPLITS).min(max_keys.div_ceil(16 * warps));
    let fetched_bytes = tile_bytes(8, width + 24) + tile_bytes(16, columns);
    let warp_bytes = fetched_bytes.max(4 * team_heads * (columns + 4)) + 8 * team_heads;
    let shared_bytes = tile_bytes(team_heads, width + 24) + warps * warp_bytes + 48;
    let kernel = kernel(AttentionTiling::Row { team_heads, columns, splits });
    let launch = Launch::new(kernel, Grid::per_row(teams * splits), warps * WARP, shared_bytes);
    OpLaunches {
        launches: vec![Launch { resident_blocks: 2, ..launch }],
        scratch_bytes: context.max_rows * teams * splits * partial_bytes(team_heads, columns),
    }
}

fn prefill(
    context: &Context,
    shape: &AttentionShape,
    width: usize,
    kernel: impl Fn(AttentionTiling) -> Kernel,
) -> Result<OpLaunches, String> {
    let (kv_heads, group) = (shape.kv_heads, shape.heads / shape.kv_heads);
    let tile_keys = if width > 128 { 32 } else { 64 };
    let pipeline_bytes = 5 * tile_bytes(tile_keys, width) + 48;
    // Masking shares each key among many rows but scores every key; gathering reads a row's own keys from L2. On an
    // H100, some 48 heads can use a key in the time that one takes to arrive.
    let span_tokens = SPAN_QUERIES.div_ceil(group) + 1;
    let selected_tokens = shape.blocks.map_or(0, |blocks| blocks.count * blocks.block_tokens);
    let mask_words = (selected_tokens * (48 / group.min(16)))
        .min(context.max_tokens())
        .div_ceil(64)
        .min((PORTABLE_SHARED_BYTES - pipeline_bytes) / (8 * span_tokens))
        * 2;
    let workers = (context.multiprocessors / kv_heads).max(1);
    let grid = Grid { x: kv_heads, y_per_row: group, y_rows_per_block: SPAN_QUERIES, y_extra: workers - 1 };
    check_size("the tiles of a prefill's queries", grid.blocks(context.max_rows)[1] as usize, 1, MAX_GRID_Y)?;
    let span = kernel(AttentionTiling::Span { tile_keys, mask_words, workers });
    let mut launches = vec![Launch::new(span, grid, 2 * SPAN_QUERIES, pipeline_bytes + 4 * span_tokens * mask_words)];
    let first_position = 32 * mask_words;
    if shape.blocks.is_some() && first_position < context.max_tokens() {
        let gather = kernel(AttentionTiling::Gather { tile_keys, first_position, listed_keys: LISTED_KEYS });
        let shared_bytes = tile_bytes(4 * tile_keys + 16, width) + 2 * tile_bytes(16, tile_keys) + 4 * LISTED_KEYS;
        launches.push(Launch::new(gather, Grid::per_row(kv_heads * group.div_ceil(16)), 128, shared_bytes));
    }
    Ok(OpLaunches { launches, scratch_bytes: workers * kv_heads * partial_bytes(SPAN_QUERIES, shape.head_size) })
}

/// The bytes of `Partial` in `attention_tiles.cuh`.
fn partial_bytes(queries: usize, columns: usize) -> usize {
    queries * (2 * columns + 4)
}
