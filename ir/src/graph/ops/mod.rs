//! The sequence ops: those that look across tokens, and have kernels of their own. One file to an op.

mod attention;
mod delta_rule;
mod select_blocks;
mod whole_attention;

use std::ops::{Deref, DerefMut};

use super::{DType, Graph, Op, ValueId};
pub use attention::Summaries;
pub use select_blocks::Selection;

/// All that the graph knows of a sequence op.
pub trait Definition {
    fn operands(&self) -> Vec<ValueId>;

    /// In the order of `operands`.
    fn operands_mut(&mut self) -> Vec<&mut ValueId>;

    /// The typing rule. `declared` gives the sizes that the operands leave open.
    fn infer(&self, graph: &Graph, declared: &[usize]) -> Result<(DType, Vec<usize>), String>;

    /// Its name and settings, in a printed graph.
    fn describe(&self) -> String;

    /// Every executor sizes its memory and counts its traffic from this.
    fn state(&self, graph: &Graph) -> SequenceState;
}

/// What a sequence op keeps of a sequence's earlier tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SequenceState {
    /// The floats of a recurrent state, which each token reads and rewrites.
    pub fixed_elements: usize,
    pub caches: Vec<Cache>,
}

impl SequenceState {
    pub const NONE: SequenceState = SequenceState { fixed_elements: 0, caches: Vec::new() };
}

/// A KV cache, which gains the operand's value as an entry with every `entry_tokens` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cache {
    pub kind: CacheKind,
    pub operand: ValueId,
    pub entry_tokens: usize,
    /// Only the entries of this many of the last tokens are ever read.
    pub window: Option<usize>,
    /// The most tokens whose entries one token reads, if it does not read them all.
    pub max_tokens_read: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheKind {
    Keys,
    Values,
    Summaries,
    BlockKeys,
}

impl Cache {
    fn of_blocks(kind: CacheKind, operand: ValueId, block_tokens: usize) -> Cache {
        Cache { kind, operand, entry_tokens: block_tokens, window: None, max_tokens_read: None }
    }

    /// The window, if the cache is a ring for each sequence. One that holds a whole context is better kept in pages,
    /// which sequences share and can resume from at any token.
    pub fn ring_tokens(&self, context_tokens: usize) -> Option<usize> {
        self.window.filter(|&window| window < context_tokens)
    }
}

impl Graph {
    /// The first node whose KV caches would hold the same as this node's, which therefore shares them.
    pub fn cache_owner(&self, value: ValueId) -> ValueId {
        let contents = |value| {
            let caches = self.sequence_state(self.node(value)).caches.into_iter();
            Vec::from_iter(caches.map(|cache| Cache { max_tokens_read: None, ..cache }))
        };
        let own = contents(value);
        let from = own.first().map_or(value, |cache| cache.operand);
        (from.0..value.0).map(ValueId).find(|&earlier| contents(earlier) == own).unwrap_or(value)
    }

    /// The KV caches of a node, unless they are an earlier node's.
    pub fn own_caches(&self, value: ValueId) -> Vec<Cache> {
        if self.cache_owner(value) == value { self.sequence_state(self.node(value)).caches } else { Vec::new() }
    }
}

macro_rules! sequence_ops {
    ($($module:ident::$op:ident,)*) => {
        $(pub use $module::$op;)*

        /// It dereferences to the op's `Definition`. Each later stage has one match on it, which picks the op's file.
        #[derive(Clone, Debug, PartialEq)]
        pub enum SequenceOp {
            $($op($op),)*
        }

        impl Deref for SequenceOp {
            type Target = dyn Definition;

            fn deref(&self) -> &Self::Target {
                match self { $(SequenceOp::$op(op) => op,)* }
            }
        }

        impl DerefMut for SequenceOp {
            fn deref_mut(&mut self) -> &mut Self::Target {
                match self { $(SequenceOp::$op(op) => op,)* }
            }
        }

        $(impl From<$op> for Op {
            fn from(op: $op) -> Op {
                Op::Sequence(SequenceOp::$op(op))
            }
        })*
    };
}

sequence_ops! {
    attention::Attention,
    delta_rule::DeltaRule,
    select_blocks::SelectBlocks,
    whole_attention::WholeAttention,
}
