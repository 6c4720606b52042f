//! Lets the last block of a decode GEMV to finish take the top k of its result, with any bias or activation between.
//!
//! Requires a partition that no other pass has changed, since all that follows a tail moves one wave earlier.
//! Guarantees that no `TopK` of a dense linear has a wave of its own in decode.
//!
//! ```text
//! matmul scores; top k ids; matmul experts   =>   matmul scores, then top k ids; matmul experts
//! ```

use sinter_ir::ValueId;

use super::context::Context;
use super::order_ops::order_ops;
use super::partition::Partition;
use crate::analysis::ranked_linear;

pub(super) fn fuse_tails(cx: &Context, partition: Partition) -> Partition {
    // A given value is in wave 0, and has no matmul.
    let is_tail = |&node: &ValueId| ranked_linear(cx.graph, node).is_some_and(|linear| partition.order.of(linear) > 0);
    let tails = Vec::from_iter(partition.waves.iter().flat_map(|wave| &wave.top_ks).copied().filter(is_tail));
    if cx.is_prefill() || tails.is_empty() { partition } else { order_ops(cx, &tails) }
}
