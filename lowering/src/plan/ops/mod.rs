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
    /// In a bf16 buffer, from which the op copies the last rows of each span into this ring.
    Window(KvCache),
}

impl Place {
    pub fn storage(self) -> Option<Storage> {
        match self {
            Place::Buffer(storage) => Some(storage),
            Place::Window(_) => Some(Storage::Bf16),
            Place::KvCache(_) => None,
        }
    }
}

/// A node in one plan.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub graph: &'a Graph,
    pub node: ValueId,
    pub phase: Phase,
    pub context_tokens: usize,
}

impl Site<'_> {
    /// The operands that the node's KV caches hold.
    fn cached_operands(self) -> impl Iterator<Item = (ValueId, Place)> {
        let (owner, caches) =
            (self.graph.cache_owner(self.node), self.graph.sequence_state(self.graph.node(self.node)).caches);
        let Site { phase, context_tokens, .. } = self;
        caches.into_iter().map(move |cache| {
            let is_beside = phase == Phase::Prefill && cache.ring_tokens(context_tokens).is_some();
            let place = if is_beside { Place::Window } else { Place::KvCache };
            (cache.operand, place(KvCache { node: owner, kind: cache.kind }))
        })
    }
}

/// All that the passes know of a sequence op.
pub(crate) trait Planned {
    /// Its name in a printed plan.
    fn label(&self, phase: Phase) -> &'static str;

    /// What has to be stored before the node's launch, unless that is a `Work::Heads`.
    fn operands(&self, site: Site) -> Vec<(ValueId, Place)>;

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
