//! Sizes the kernel that scores blocks of earlier tokens and chooses the best.

use super::buffers_of;
use crate::schedule::kernel::{Kernel, Operand, SelectBlocks, SelectShape};
use crate::schedule::launch::{Covers, Grid, Launch, OpLaunches};
use crate::schedule::memory::Bindings;
use crate::schedule::scope::{Context, MMA_COLUMNS, RANKING_BYTES, Scope, check_size};

const THREADS: usize = 512;
/// In decode, a row takes another thread block for each this many of its blocks of tokens.
const PART_BLOCKS: usize = 64;
/// The elements of queries that a column of the `mma` may have in shared memory.
const COLUMN_ELEMENTS: usize = 4096;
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
    let (score, is_weighted) = (score.clone(), op.weights.is_some());
    let shape = SelectShape { heads: query[0], head_size: query[1], block_tokens, count, score, is_weighted };
    let keys = Operand::Fixed(bindings.kv_caches[&launch.kv_caches_read()[0]].state);
    let operands = [inputs[0], keys, output, inputs[inputs.len() - 1]];
    let op = select_blocks(&scope.context(), &shape, operands)?;
    if !scope.is_prefill() {
        return Ok(op);
    }
    let decoding = scope.context().decoding_rows(1);
    Ok(op.on_chunks_after(select_blocks(&decoding, &shape, operands)?, Covers::DecodingRows(decoding.max_rows)))
}

/// The operands are those of `SelectBlocks`.
pub fn select_blocks(context: &Context, shape: &SelectShape, operands: [Operand; 4]) -> Result<OpLaunches, String> {
    context.check()?;
    let SelectShape { heads, head_size, block_tokens, count, .. } = *shape;
    check_size("the head size of block scores", head_size, 8, 256)?;
    let width = head_size.next_multiple_of(32);
    // Prefill fills the columns with rows, which share the keys. Decode has one row, so many heads fill them instead.
    let mut packings = [1, 2, 4, 8].into_iter().filter(|&packed| heads.is_multiple_of(packed));
    let fits = |&packed: &usize| heads / packed * width <= COLUMN_ELEMENTS;
    let packed = if context.decode && heads > MMA_COLUMNS { packings.next_back() } else { packings.find(fits) };
    let (packed_heads, group_rows) = (packed.unwrap_or(1), MMA_COLUMNS / packed.unwrap_or(1));
    check_size("the heads of block scores", heads, packed_heads, packed_heads * (COLUMN_ELEMENTS / width))?;
    check_size("the tokens of a block", block_tokens, 1, 4096)?;
    check_size("the tokens of a page", context.page_tokens, block_tokens, 1 << 27)?;
    check_size("the count of selected blocks", count, 1, 65_536)?;
    let max_blocks = (context.max_tokens() / block_tokens).next_multiple_of(8);
    check_size("the blocks of a sequence", max_blocks, 1, 1 << 23)?;

    let (grid, scratch_rows) = if context.decode {
        // Blocks that a short row leaves idle still wait for room on a multiprocessor, so there are few of them.
        (Grid::per_row(max_blocks.div_ceil(PART_BLOCKS).min(context.multiprocessors.div_ceil(2))), context.max_rows)
    } else {
        let affordable = PREFILL_SCRATCH_BYTES / (group_rows * 4 * max_blocks);
        let workers = context.max_rows.div_ceil(group_rows).min(context.multiprocessors).min(affordable);
        (Grid::fixed(workers, 1), workers * group_rows)
    };
    let kernel = Kernel::from(SelectBlocks {
        shape: shape.clone(),
        paging: context.paging(),
        decode: context.decode,
        packed_heads,
        max_blocks,
        part_blocks: PART_BLOCKS,
        operands,
    });
    let weights_bytes = if shape.is_weighted { 4 * group_rows * heads } else { 0 };
    let threads = context.task_limits.map_or(THREADS, |limits| 1 << limits.threads.ilog2());
    let launch = Launch::new(kernel, grid, threads, RANKING_BYTES + group_rows * heads * width * 2 + weights_bytes);
    // With weights, a thread needs more than the 64 registers that two blocks leave it.
    let launch = Launch { resident_blocks: if context.decode && !shape.is_weighted { 2 } else { 1 }, ..launch };
    Ok(OpLaunches { launches: vec![launch], scratch_bytes: scratch_rows * max_blocks * 4 })
}
