//! The ops that see other tokens, and what each keeps of them. One file to an op.

mod attention;
mod delta_rule;
mod fp8_kv_cache;
mod past;
mod select_blocks;
mod whole_attention;

use std::ops::Range;

use super::{Inputs, Row};
use crate::{Graph, Node, Op, SequenceOp, ValueId};

/// One node's op, with what it has kept of the sequence.
pub(super) trait History: Send + Sync {
    /// The rows of each operand that a step at these positions reads, to compute `rows` and bring the history up to date.
    fn rows_read(&self, rows: &[usize], positions: Range<usize>) -> Vec<(ValueId, Vec<usize>)>;

    /// Takes in the step's tokens, and gives `rows` of the node. They ascend.
    fn advance(&mut self, graph: &Graph, node: &Node, rows: &[usize], inputs: &Inputs) -> Vec<Row>;
}

/// An empty history, or `None` for an op that sees only its own token.
pub(super) fn history_of(node: &Node) -> Option<Box<dyn History>> {
    Some(match &node.op {
        &Op::Past { x, stride, fill } => Box::new(past::Window::new(x, node.shape[0], stride, fill)),
        Op::Sequence(op) => match op {
            SequenceOp::Attention(op) => Box::new(attention::KvCache::new(*op)),
            SequenceOp::DeltaRule(op) => Box::new(delta_rule::Recurrence::new(*op)),
            SequenceOp::SelectBlocks(op) => Box::new(select_blocks::BlockKeys::new(op.clone())),
            SequenceOp::WholeAttention(op) => Box::new(*op),
        },
        _ => return None,
    })
}

/// An operand, with all the rows of the step.
fn every_row(operand: ValueId, positions: &Range<usize>) -> (ValueId, Vec<usize>) {
    (operand, (0..positions.len()).collect())
}

/// The rows of a step that complete a block.
fn block_ends(start: usize, length: usize, block_tokens: usize) -> impl Iterator<Item = usize> {
    (0..length).filter(move |row| (start + row + 1).is_multiple_of(block_tokens))
}
