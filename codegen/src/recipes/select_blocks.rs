//! Scoring blocks of earlier tokens and choosing the best.

use super::{Context, Grid, Instance, Recipe, Slot, check_size};

#[derive(Clone, Debug)]
pub struct SelectShape {
    pub heads: usize,
    pub head_size: usize,
    pub block_tokens: usize,
    pub count: usize,
    /// One head's share of a score, as a C expression of `float dot`.
    pub score: String,
}

/// The bytes of `ranking::Workspace`.
pub(super) const RANKING_BYTES: usize = 4 * 2048 + 8 * 32 + 16;

const THREADS: usize = 512;
/// In decode, a row takes another thread block for each this many of its blocks.
const PART_BLOCKS: usize = 64;
/// Prefill scores this many rows at a time: the columns of one product.
const GROUP_ROWS: usize = 8;
const PREFILL_SCRATCH_BYTES: usize = 288 << 20;

/// Operands: 0 query `bf16[row][heads][d]`; 1 keys `bf16[paged token / block_tokens][d]`, with this step's already
/// written; 2 output `i64[row][count]`.
pub fn select_blocks(context: &Context, shape: &SelectShape) -> Result<Recipe, String> {
    context.check()?;
    let SelectShape { heads, head_size, block_tokens, count, ref score } = *shape;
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
    let instance = Instance {
        namespace: "select_blocks",
        constants: &[
            ("DECODE", context.decode.into()),
            ("HEADS", heads),
            ("HEAD_SIZE", head_size),
            ("BLOCK_TOKENS", block_tokens),
            ("COUNT", count),
            ("MAX_BLOCKS", max_blocks),
            ("PART_BLOCKS", PART_BLOCKS),
            ("PAGE_TOKENS", context.page_tokens),
            ("PAGES_PER_SEQUENCE", context.pages_per_sequence),
        ],
        members: &format!("static DEVICE float score(float dot) {{ return {score}; }}"),
        threads: THREADS,
        min_blocks: if context.decode { 2 } else { 1 },
        shared_bytes: RANKING_BYTES + GROUP_ROWS * heads * width * 2,
    };
    let mut args = vec![Slot::Rows, Slot::Step, Slot::Pages, Slot::Scratch, Slot::Tickets];
    args.extend([0, 1, 2].map(Slot::Operand));
    let stages = vec![instance.stage("select_blocks.cuh", grid, args)];
    Ok(Recipe { stages, scratch_bytes: scratch_rows * max_blocks * 4 })
}
