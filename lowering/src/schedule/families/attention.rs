//! Tiles causal softmax attention over a KV cache: whole, in a window or in selected blocks.

use sinter_ir::CacheKind;

use super::buffers_of;
use crate::schedule::kernel::{Attention, AttentionShape, AttentionTiling, BlockShape, Kernel, Operand, WindowShape};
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
/// Up to this head size, one warp's registers hold 16 queries and their sums.
const WHOLE_HEAD: usize = 256;
/// With this many registers for queries and sums, the scores of 32 keys spill.
const WIDE_TILE_REGISTERS: usize = 192;
/// Sliced decode splits its keys so that this many rows fill the card. Splits for fewer would take too much scratch.
const FILLING_ROWS: usize = 4;
const MAX_STAGES: usize = 4;
const KEEP_THREADS: usize = 256;

pub(super) fn of_node(
    scope: Scope,
    op: &sinter_ir::Attention,
    launch: &crate::Launch,
    bindings: &Bindings,
) -> Result<OpLaunches, String> {
    let (graph, (node, inputs, output)) = (scope.graph, buffers_of(launch));
    let owner = graph.cache_owner(node);
    let cache = |kind| bindings.kv_caches.get(&KvCache { node: owner, kind });
    let (keys, key_shape) = (cache(CacheKind::Keys).expect("attention has keys"), &graph.node(op.key).shape);
    let selection = op.selection(graph);
    let block_tokens = op.summaries.map(|own| own.block_tokens).or(selection.map(|own| own.block_tokens));
    let count = selection.map_or(0, |own| own.count);
    let shape = AttentionShape {
        value_size: graph.node(node).shape[1],
        is_latent: op.value.is_none(),
        soft_cap: op.soft_cap,
        has_sinks: op.sinks.is_some(),
        blocks: block_tokens.map(|block_tokens| BlockShape { block_tokens, count }),
        has_summaries: op.summaries.is_some(),
        window: op.window.zip(keys.ring_entries).map(|(tokens, ring_entries)| WindowShape { tokens, ring_entries }),
        fp8_kv_cache: keys.is_fp8,
        ..AttentionShape::plain(graph.node(node).shape[0], key_shape[0], key_shape[1], op.scale)
    };
    // The inputs are in the order of `plan/ops/attention.rs`. Whatever the shape lacks is never read.
    let (query, windows) = (inputs[0], launch.windows());
    let (step_keys, step_values) = (inputs[windows.len().min(1)], inputs[windows.len()]);
    let (selected, sinks) = (*inputs.get(1 + windows.len()).unwrap_or(&query), inputs[inputs.len() - 1]);
    let [keys, values, summaries] = [CacheKind::Keys, CacheKind::Values, CacheKind::Summaries]
        .map(|kind| Operand::Fixed(cache(kind).unwrap_or(keys).state));
    let operands = [query, keys, values, output, selected, sinks, summaries, step_keys, step_values];
    let mut op = attention(&scope.context(), &shape, operands)?;
    if !scope.is_prefill() {
        return Ok(op);
    }
    // A team has at least 8 heads or a whole KV head's, and 64 columns.
    let max_teams = shape.kv_heads * shape.group().div_ceil(8) * shape.head_size.min(WHOLE_HEAD).div_ceil(64);
    let context = scope.context().decoding_rows(max_teams);
    let mut decoding = attention(&context, &shape, operands)?;
    // Rows that decode enter a ring before its first reader, and those of chunks after its last.
    if let Some(window) = shape.window {
        let readers = scope.plan.launches.iter().filter(|other| other.windows() == windows);
        let readers = Vec::from_iter(readers.map(crate::Launch::sequence_op));
        if readers.first() == Some(&Some(node)) {
            decoding.launches.insert(0, keep(&context, &shape, context.max_rows, operands));
        }
        if readers.last() == Some(&Some(node)) {
            op.launches.push(keep(&scope.context(), &shape, window.tokens, operands));
        }
    }
    Ok(op.on_chunks_after(decoding, Covers::DecodingRows(context.max_rows)))
}

fn kernel(context: &Context, shape: &AttentionShape, tiling: AttentionTiling, operands: [Operand; 9]) -> Kernel {
    let (width, is_chunk) = (shape.head_size.next_multiple_of(64), !context.decode);
    Attention { shape: *shape, paging: context.paging(), width, tiling, is_chunk, operands }.into()
}

fn keep(context: &Context, shape: &AttentionShape, rows: usize, operands: [Operand; 9]) -> Launch {
    let grid = Grid::fixed(1, rows.min(context.max_rows).min(8 * context.multiprocessors));
    Launch::new(kernel(context, shape, AttentionTiling::Keep { rows }, operands), grid, KEEP_THREADS, 0)
}

/// The operands are those of `Attention`.
pub fn attention(context: &Context, shape: &AttentionShape, operands: [Operand; 9]) -> Result<OpLaunches, String> {
    context.check()?;
    check_size("attention's key and value heads", shape.kv_heads, 1, 256)?;
    check_size("attention's query heads", shape.heads, shape.kv_heads, 1024)?;
    check_size("attention's head size", shape.head_size, 8, 576)?;
    check_size("attention's value size", shape.value_size, 8, 512)?;
    if let Some(blocks) = shape.blocks {
        check_size("the tokens of a block", blocks.block_tokens, 1, 4096)?;
        check_size("the count of selected blocks", blocks.count.max(shape.has_summaries.into()), 1, 65_536)?;
    }
    if !shape.log2_scale().is_finite() {
        return Err(format!("attention's scale must be finite, not {}", shape.scale));
    }
    let (width, kernel) = (shape.head_size.next_multiple_of(64), |tiling| kernel(context, shape, tiling, operands));
    if shape.head_size > WHOLE_HEAD || shape.value_size != shape.head_size || shape.has_summaries {
        sliced(context, shape, width, kernel)
    } else if context.decode {
        Ok(decode(context, shape, width, kernel))
    } else {
        prefill(context, shape, width, kernel)
    }
}

/// The most keys that one row sees.
fn max_keys(context: &Context, shape: &AttentionShape) -> usize {
    let tokens = shape.window.map_or(context.max_tokens(), |window| window.tokens);
    match shape.blocks {
        None => tokens,
        Some(BlockShape { block_tokens, count: 0 }) => tokens + context.max_tokens() / block_tokens,
        Some(BlockShape { count, .. }) if shape.has_summaries => tokens + count,
        Some(BlockShape { block_tokens, count }) => (count + 1) * block_tokens - 1,
    }
}

fn sliced(
    context: &Context,
    shape: &AttentionShape,
    width: usize,
    kernel: impl Fn(AttentionTiling) -> Kernel,
) -> Result<OpLaunches, String> {
    let (kv_heads, group, value_width) = (shape.kv_heads, shape.group(), shape.value_size.next_multiple_of(64));
    let (spans, registers) = (!context.decode && shape.blocks.is_none(), width / 4 + value_width / 2);
    // Many queries share the reading of each key. Few leave the block that merges less to read, which decode waits for.
    let (queries, slices) = match group {
        _ if spans && registers < WIDE_TILE_REGISTERS => (128, 1),
        _ if spans => (64, 2),
        33.. if !context.decode => (64, 2),
        17.. if !context.decode || group > 32 => (32, 4),
        _ => (16, 4),
    };
    let (warps, parts) = (queries / 16 * slices, group.div_ceil(queries));
    let columns = if shape.is_latent { width } else { width + value_width };
    let other_bytes = |keys: usize| if slices > 1 { warps } else { 1 } * keys / 8 * WARP * 16 + 32;
    let stages_for = |keys| ((PORTABLE_SHARED_BYTES - other_bytes(keys)) / tile_bytes(keys, columns)).min(MAX_STAGES);
    let tile_keys = if registers / slices < WIDE_TILE_REGISTERS && stages_for(32) >= 2 { 32 } else { 16 };
    let (stages, rows) = (stages_for(tile_keys), context.max_rows);

    let (grid, splits, partials) = if spans {
        let splits = (context.multiprocessors / kv_heads).max(1);
        let y_extra = (splits - 1).div_ceil(parts);
        (
            Grid { x: kv_heads * parts, y_per_row: group, y_rows_per_block: queries * parts, y_extra },
            splits,
            kv_heads * splits,
        )
    } else {
        let (teams, filling) = (kv_heads * parts, context.multiprocessors * rows.min(FILLING_ROWS) / rows);
        let wanted = (filling / teams).min(MAX_SPLITS).min(max_keys(context, shape).div_ceil(tile_keys));
        let splits = if context.decode { wanted.max(1) } else { 1 };
        (Grid::per_row(teams * splits), splits, if splits > 1 { rows * teams * splits } else { 0 })
    };
    check_size("the tiles of a prefill's queries", grid.blocks(rows)[1] as usize, 1, MAX_GRID_Y)?;
    // A block attends to the bytes of a key in about the time that it merges two such lengths of partial results.
    let merge_keys = (if spans { queries } else { queries.min(group) } * value_width / (2 * columns)).max(1);
    let tiling = AttentionTiling::Sliced { spans, queries, slices, value_width, tile_keys, stages, splits, merge_keys };
    let shared_bytes = stages * tile_bytes(tile_keys, columns) + other_bytes(tile_keys);
    Ok(OpLaunches {
        launches: vec![Launch::new(kernel(tiling), grid, warps * WARP, shared_bytes)],
        scratch_bytes: partials * partial_bytes(queries, shape.value_size),
    })
}

fn decode(
    context: &Context,
    shape: &AttentionShape,
    width: usize,
    kernel: impl Fn(AttentionTiling) -> Kernel,
) -> OpLaunches {
    let group = shape.group();
    // A task lacks the registers for more.
    let team_heads = if group > 8 && context.task_limits.is_none() { 16 } else { 8 };
    // Narrower teams would merge sooner, but each of them reads the whole of every key.
    let columns = if width.is_multiple_of(128) { 128 } else { 64 };
    let teams = shape.kv_heads * group.div_ceil(team_heads) * width / columns;
    let fetched_bytes = tile_bytes(8, width + 24) + tile_bytes(16, columns);
    let warp_bytes = fetched_bytes.max(4 * team_heads * (columns + 4)) + 8 * team_heads;
    let other_bytes = tile_bytes(team_heads, width + 24) + 48;
    // Two blocks must fit in a multiprocessor's registers.
    let warps = if team_heads * columns > 1024 { 6 } else { 8 };
    let warps = context.task_limits.map_or(warps, |limits| warps.min((limits.shared_bytes - other_bytes) / warp_bytes));
    let splits =
        (context.multiprocessors / teams).clamp(1, MAX_SPLITS).min(max_keys(context, shape).div_ceil(16 * warps));
    let shared_bytes = other_bytes + warps * warp_bytes;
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
    let (kv_heads, group) = (shape.kv_heads, shape.group());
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
    // `group_tiles.cuh` says why square tiles are left out.
    let wgmma = context.wgmma && width != tile_keys;
    let span = kernel(AttentionTiling::Span { tile_keys, mask_words, workers, wgmma });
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
