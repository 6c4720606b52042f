//! Sizes the kernel that chooses each row's next token.

use crate::schedule::kernel::{Kernel, Operand, Sample};
use crate::schedule::launch::{Grid, Launch, OpLaunches};
use crate::schedule::memory::Arg;
use crate::schedule::scope::{Context, RANKING_BYTES, check_size};
use crate::{MAX_WIDE_ROWS, WARP};

/// The logits that one warp summarises.
const GROUP_TOKENS: usize = 256;
const WARPS: usize = 32;

/// `step` and the operands are those of `Sample`.
pub fn sample(context: &Context, vocabulary: usize, step: Arg, operands: [Operand; 2]) -> Result<OpLaunches, String> {
    context.check()?;
    let max_rows = context.max_rows;
    check_size("the rows that are sampled", max_rows, 1, MAX_WIDE_ROWS)?;
    check_size("the vocabulary", vocabulary, 1, 1 << 20)?;
    let groups = vocabulary.div_ceil(GROUP_TOKENS);
    let kernel = Kernel::Sample(Sample { vocabulary, groups, max_rows, step, operands });
    let launch = Launch::new(kernel, Grid::per_row(groups.div_ceil(WARPS)), WARPS * WARP, RANKING_BYTES + 16 * groups);
    Ok(OpLaunches { launches: vec![launch], scratch_bytes: max_rows * (16 * groups + 4 * vocabulary) })
}
