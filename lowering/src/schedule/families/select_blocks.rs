//! Sizes the kernel that scores blocks of earlier tokens and chooses the best.

use super::buffers_of;
use crate::KvCache;
use crate::schedule::kernel::{Kernel, Operand, SelectBlocks, SelectShape};
use crate::schedule::launch::{Covers, Grid, Launch, OpLaunches};
use crate::schedule::memory::Bindings;
use crate::schedule::scope::{Context, MMA_COLUMNS, RANKING_BYTES, Scope, check_size};

const THREADS: usize = 512;
/// In decode, a row takes another thread block for each this many of its blocks of tokens.
const PART_BLOCKS: usize = 64;
/// Prefill scores this many rows at a time.
const GROUP_ROWS: usize = MMA_COLUMNS;
const PREFILL_SCRATCH_BYTES: usize = 288 << 20;

pub(super) fn of_node(
    scope: Scope,
    op: &sinter_ir::SelectBlocks,
    launch: &crate::Launch,
    bindings: &Bindings,
) -> Result<OpLaunches, String> {
    let sinter_ir::SelectBlocks { query, block_tokens, ref score, .. } = *op;
    let (node, inputs, output) = buffers_of(launch);
    let (query, count) = (&scope.graph.node(query).shape, scope.graph.node(node).elements());
    let shape = SelectShape { heads: query[0], head_size: query[1], block_tokens, count, score: score.clone() };
    let keys = Operand::Fixed(bindings.kv_caches[&KvCache::BlockKeys(node)].state);
    let operands = [inputs[0], keys, output];
    let op = select_blocks(&scope.context(), &shape, operands)?;
    if !scope.is_prefill() {
        return Ok(op);
    }
    let decoding = scope.context().decoding_rows(1);
    Ok(op.on_chunks_after(select_blocks(&decoding, &shape, operands)?, Covers::DecodingRows(decoding.max_rows)))
}

/// The operands are those of `SelectBlocks`.
pub fn select_blocks(context: &Context, shape: &SelectShape, operands: [Operand; 3]) -> Result<OpLaunches, String> {
    context.check()?;
    let SelectShape { heads, head_size, block_tokens, count, .. } = *shape;
    check_size("the head size of block scores", head_size, 8, 256)?;
    let width = head_size.next_multiple_of(32);
    check_size("the heads of block scores", heads, 1, 4096 / width)?;
    check_size("the tokens of a block", block_tokens, 1, 4096)?;
    check_size("the tokens of a page", context.page_tokens, block_tokens, 1 << 27)?;
    check_size("the count of selected blocks", count, 1, 65_536)?;
    let max_blocks = (context.max_tokens() / block_tokens).next_multiple_of(8);
    check_size("the blocks of a sequence", max_blocks, 1, 1 << 23)?;

    let (grid, scratch_rows) = if context.decode {
        // Blocks that a short row leaves idle still wait for room on a multiprocessor, so there are few of them.
        (Grid::per_row(max_blocks.div_ceil(PART_BLOCKS).min(context.multiprocessors.div_ceil(2))), context.max_rows)
    } else {
        let affordable = PREFILL_SCRATCH_BYTES / (GROUP_ROWS * 4 * max_blocks);
        let workers = context.max_rows.div_ceil(GROUP_ROWS).min(context.multiprocessors).min(affordable);
        (Grid::fixed(workers, 1), workers * GROUP_ROWS)
    };
    let kernel = Kernel::from(SelectBlocks {
        shape: shape.clone(),
        paging: context.paging(),
        decode: context.decode,
        max_blocks,
        part_blocks: PART_BLOCKS,
        operands,
    });
    let launch = Launch::new(kernel, grid, THREADS, RANKING_BYTES + GROUP_ROWS * heads * width * 2);
    let launch = Launch { resident_blocks: if context.decode { 2 } else { 1 }, ..launch };
    Ok(OpLaunches { launches: vec![launch], scratch_bytes: scratch_rows * max_blocks * 4 })
}
