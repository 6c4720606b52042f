//! The sequence ops: those that look across tokens, and have kernels of their own. One file to an op.

mod attention;
mod delta_rule;
mod select_blocks;
mod whole_attention;

use std::ops::{Deref, DerefMut};

use super::{DType, Graph, Op, ValueId};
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequenceState {
    /// The floats of a recurrent state, which each token reads and rewrites.
    pub fixed_elements: usize,
    /// The KV cache gains an entry of this many floats with every `entry_tokens` tokens.
    pub entry_elements: usize,
    pub entry_tokens: usize,
    /// The most tokens whose entries one token reads, if it does not read them all.
    pub max_tokens_read: Option<usize>,
}

impl SequenceState {
    pub const NONE: SequenceState =
        SequenceState { fixed_elements: 0, entry_elements: 0, entry_tokens: 1, max_tokens_read: None };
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
