//! The sequence ops. One file to an op.

mod attention;
mod delta_rule;
mod select_blocks;
mod whole_attention;

use sinter_ir::{Data, Graph, SequenceOp, ValueId};

use crate::Isa;
use crate::pool::Pool;
use crate::schedule::{Schedule, Sharing};
use crate::state::{State, Step};
use crate::tensor::{Element, View};

/// What an op may use in one step.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub isa: Isa,
    pub pool: &'a Pool,
    pub graph: &'a Graph,
    pub schedule: &'a Schedule,
    pub values: &'a [Option<Data>],
    pub step: Step<'a>,
    pub sharing: Sharing,
}

impl<'a> Call<'a> {
    fn view<T: Element>(&self, value: ValueId) -> View<'a, T> {
        self.schedule.view(self.graph, self.values, value)
    }
}

pub(crate) fn run(call: Call, op: &SequenceOp, state: &mut State, out: &mut Data) {
    match op {
        SequenceOp::Attention(op) => attention::run(call, op, state, Element::of_mut(out)),
        SequenceOp::DeltaRule(op) => delta_rule::run(call, op, state, Element::of_mut(out)),
        SequenceOp::SelectBlocks(op) => select_blocks::run(call, op, state, Element::of_mut(out)),
        SequenceOp::WholeAttention(op) => whole_attention::run(call, op, Element::of_mut(out)),
    }
}
