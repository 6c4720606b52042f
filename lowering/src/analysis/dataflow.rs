//! What the passes need to know of the graph's shape: users and post-dominators.

use std::collections::BTreeSet;

use petgraph::algo::dominators::{Dominators, simple_fast};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::{Direction, visit::Dfs};
use sinter_ir::{Graph, Op, ValueId};

/// Whether an op is *structured*: it needs a kernel skeleton of its own, where a primitive fuses into one.
pub(crate) fn is_structured(op: &Op) -> bool {
    matches!(op, Op::Linear { .. } | Op::TopK { .. } | Op::Sequence(_))
}

/// Whether an op's result differs from token to token, whatever its operands.
fn reads_the_step(op: &Op) -> bool {
    is_structured(op) || matches!(op, Op::Token | Op::Position | Op::Input { .. } | Op::Past { .. })
}

/// The input of the last dense linear, if the logits depend on the sequence through nothing else.
pub(crate) fn head_input(graph: &Graph) -> Option<ValueId> {
    let mut needed = vec![false; graph.nodes.len()];
    needed[graph.output.0 as usize] = true;
    let mut input = None;
    for value in graph.values().rev() {
        match &graph.node(value).op {
            _ if !needed[value.0 as usize] => {}
            Op::Linear { x, route: None, .. } if input.is_none() => input = Some(*x),
            op if reads_the_step(op) => return None,
            op => op.inputs().into_iter().for_each(|operand| needed[operand.0 as usize] = true),
        }
    }
    input
}

/// The part of a graph between an optional given value and its results.
pub(crate) struct Dataflow {
    /// Edges point from a user to its operand. The last vertex stands for the caller, who uses the results.
    edges: DiGraph<(), ()>,
    dominators: Dominators<NodeIndex>,
    varies: Vec<bool>,
    exports: Vec<ValueId>,
    /// The values that have to be computed, in the graph's order.
    pub values: Vec<ValueId>,
}

fn vertex(value: ValueId) -> NodeIndex {
    NodeIndex::new(value.0 as usize)
}

fn value(vertex: NodeIndex) -> ValueId {
    ValueId(vertex.index() as u32)
}

impl Dataflow {
    pub fn new(graph: &Graph, given: Option<ValueId>, root: ValueId, exports: &[ValueId]) -> Dataflow {
        let count = graph.nodes.len();
        let mut edges = DiGraph::new();
        for _ in 0..count {
            edges.add_node(());
        }
        let mut live = vec![false; count];
        let caller = edges.add_node(());
        for &result in exports.iter().chain([&root]) {
            live[result.0 as usize] = true;
            edges.update_edge(caller, vertex(result), ());
        }
        for user in graph.values().rev().filter(|&user| Some(user) != given) {
            if live[user.0 as usize] {
                for operand in graph.node(user).op.inputs() {
                    live[operand.0 as usize] = true;
                    edges.update_edge(vertex(user), vertex(operand), ());
                }
            }
        }
        let values = Vec::from_iter(graph.values().filter(|&value| live[value.0 as usize] && Some(value) != given));
        let mut varies = vec![true; count];
        for &value in &values {
            let op = &graph.node(value).op;
            varies[value.0 as usize] =
                reads_the_step(op) || op.inputs().iter().any(|operand| varies[operand.0 as usize]);
        }
        Dataflow { dominators: simple_fast(&edges, caller), edges, varies, exports: exports.to_vec(), values }
    }

    pub fn is_exported(&self, value: ValueId) -> bool {
        self.exports.contains(&value)
    }

    fn is_node(&self, vertex: &NodeIndex) -> bool {
        vertex.index() < self.varies.len()
    }

    /// Whether it differs from token to token.
    pub fn varies(&self, value: ValueId) -> bool {
        self.varies[value.0 as usize]
    }

    pub fn users(&self, of: ValueId) -> impl Iterator<Item = ValueId> {
        self.edges.neighbors_directed(vertex(of), Direction::Incoming).filter(|at| self.is_node(at)).map(value)
    }

    /// The values through which every use of `of` passes, nearest first.
    pub fn post_dominators(&self, of: ValueId) -> impl Iterator<Item = ValueId> {
        self.dominators.strict_dominators(vertex(of)).into_iter().flatten().filter(|at| self.is_node(at)).map(value)
    }

    /// The roots and all that they are computed from, short of the values for which `stop` holds.
    pub fn cone(&self, roots: &[ValueId], stop: impl Fn(ValueId) -> bool) -> BTreeSet<ValueId> {
        let open = petgraph::visit::NodeFiltered::from_fn(&self.edges, |at| !stop(value(at)));
        let mut search = Dfs::empty(&open);
        search.stack.extend(roots.iter().filter(|&&root| !stop(root)).map(|&root| vertex(root)));
        std::iter::from_fn(|| search.next(&open)).map(value).collect()
    }
}
