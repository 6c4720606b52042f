//! How each sequence op takes its operands and leaves its result. One file to an op.

mod attention;
mod delta_rule;
mod select_blocks;
mod whole_attention;

use sinter_ir::{Graph, Op, SequenceOp, ValueId};

use super::{KvCache, Phase, Storage};

/// Where a kernel finds an operand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    Buffer(Storage),
    KvCache(KvCache),
}

/// All that the passes know of a sequence op.
pub(crate) trait Planned {
    /// Its name in a printed plan.
    fn label(&self, phase: Phase) -> &'static str;

    /// What has to be stored before the launch of `node`, unless that is a `Work::Heads`.
    fn operands(&self, node: ValueId) -> Vec<(ValueId, Place)>;

    fn kv_caches_read(&self, node: ValueId) -> Vec<KvCache> {
        let cached = |(_, place)| if let Place::KvCache(kv_cache) = place { Some(kv_cache) } else { None };
        self.operands(node).into_iter().filter_map(cached).collect()
    }

    fn result(&self) -> Storage {
        Storage::Bf16
    }

    /// Whether it decodes as a `Work::Heads`, whose kernel takes a prologue for each operand, and an epilogue.
    fn decodes_by_heads(&self) -> bool {
        false
    }
}

/// `None` if the node is no sequence op.
pub(crate) fn planned(graph: &Graph, node: ValueId) -> Option<&dyn Planned> {
    let Op::Sequence(op) = &graph.node(node).op else { return None };
    Some(match op {
        SequenceOp::Attention(op) => op,
        SequenceOp::DeltaRule(op) => op,
        SequenceOp::SelectBlocks(op) => op,
        SequenceOp::WholeAttention(op) => op,
    })
}
