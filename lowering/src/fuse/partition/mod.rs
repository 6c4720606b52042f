//! A graph's structured ops, grouped into launches. Primitives appear only where a pass has fused them into one.

mod print;
mod verify;

use std::collections::BTreeMap;

use sinter_ir::{Graph, ValueId};

use crate::analysis::{Dataflow, Linear, Waves};
use crate::plan::ops::planned;
use crate::{MatmulKind, Phase, Storage};

/// The part of a graph that one plan computes, and the kind of step that it serves.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub phase: Phase,
    pub matmuls: MatmulKind,
    /// A value that the caller provides. Without one, the plan starts from the tokens.
    pub given: Option<(ValueId, Storage)>,
    pub root: (ValueId, Storage),
}

impl Bounds {
    /// A plan that starts from a given value has no exports.
    pub(crate) fn exports(&self, graph: &Graph) -> Vec<ValueId> {
        graph.results().skip(1).filter(|_| self.given.is_none()).collect()
    }

    pub(crate) fn dataflow(&self, graph: &Graph) -> Dataflow {
        Dataflow::new(graph, self.given.map(|(value, _)| value), self.root.0, &self.exports(graph))
    }
}

#[derive(Clone, Debug)]
pub struct Partition {
    pub bounds: Bounds,
    /// The wave of every value, primitives included.
    pub order: Waves,
    /// From wave 1 on.
    pub waves: Vec<Wave>,
}

/// Ops that do not depend on each other. They run in the order of these fields.
#[derive(Clone, Debug)]
pub struct Wave {
    pub number: usize,
    /// A launch for each.
    pub sequence_ops: Vec<SequenceOp>,
    /// `TopK` nodes. They run as fusions: before the matmuls in prefill, and beside them in decode.
    pub top_ks: Vec<ValueId>,
    /// The matmuls of each launch.
    pub launches: Vec<Vec<Matmul>>,
}

/// The launch of an op that looks across tokens.
#[derive(Clone, Debug)]
pub struct SequenceOp {
    pub node: ValueId,
    /// Its own blocks work out its inputs.
    pub has_prologue: bool,
    /// The value that it stores in place of its own result.
    pub epilogue: Option<ValueId>,
}

/// Linears of one input, route and format, whose sums meet in one block.
#[derive(Clone, Debug)]
pub struct Matmul {
    /// In the graph's order. Only an epilogue brings several together.
    pub linears: Vec<ValueId>,
    /// Split-K: the blocks that share a tile, each of which stores its own part.
    pub splits: usize,
    /// Each of its blocks works out the input.
    pub has_prologue: bool,
    pub epilogue: Option<Epilogue>,
    /// `TopK` nodes of its result, which its last block computes.
    pub tails: Vec<ValueId>,
}

#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    /// The value that is stored in place of the linears.
    pub value: ValueId,
    /// How many of its elements each sum feeds, as when the sum is added to each of several residual streams.
    pub fan_out: usize,
}

impl Matmul {
    pub(crate) fn of(linear: ValueId) -> Matmul {
        Matmul { linears: vec![linear], splits: 1, has_prologue: false, epilogue: None, tails: Vec::new() }
    }

    /// The input, route and sizes that its linears share.
    pub(crate) fn operands(&self, graph: &Graph) -> Linear {
        Linear::of(graph, self.linears[0])
    }
}

impl Wave {
    pub fn matmuls(&self) -> impl Iterator<Item = &Matmul> {
        self.launches.iter().flatten()
    }

    pub(crate) fn matmuls_mut(&mut self) -> impl Iterator<Item = &mut Matmul> {
        self.launches.iter_mut().flatten()
    }

    /// The linears that read each input, in the graph's order.
    pub(crate) fn linears_by_input(&self, graph: &Graph) -> BTreeMap<ValueId, Vec<ValueId>> {
        let mut by_input: BTreeMap<ValueId, Vec<ValueId>> = BTreeMap::new();
        for matmul in self.matmuls() {
            by_input.entry(matmul.operands(graph).x).or_default().extend(&matmul.linears);
        }
        by_input.values_mut().for_each(|linears| linears.sort_unstable());
        by_input
    }
}

impl SequenceOp {
    /// Whether its kernel can take a prologue and an epilogue.
    pub(crate) fn has_holes(&self, graph: &Graph, phase: Phase) -> bool {
        phase != Phase::Prefill && planned(graph, self.node).is_some_and(|op| op.decodes_by_heads())
    }
}
