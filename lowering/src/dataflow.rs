//! What the passes need to know of the graph's shape: users, waves and post-dominators.

use std::collections::BTreeSet;

use petgraph::algo::dominators::{Dominators, simple_fast};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::{Direction, visit::Dfs};
use sinter_ir::{Graph, Op, ValueId};

use crate::fuse_tails::tail_of;

/// Whether an op needs a skeleton of its own, instead of fusing into one.
pub(crate) fn is_structured(op: &Op) -> bool {
    matches!(
        op,
        Op::Linear { .. }
            | Op::TopK { .. }
            | Op::SelectBlocks { .. }
            | Op::Attention { .. }
            | Op::WholeAttention { .. }
            | Op::DeltaRule { .. }
    )
}

/// How many waves before it is needed a streamed table is gathered. Its projections can then join another launch.
const GATHER_LEAD: usize = 2;

/// The part of a graph between an optional given value and its results.
pub(crate) struct Dataflow {
    /// Edges point from a user to its operand. The last vertex stands for the caller, who uses the results.
    edges: DiGraph<(), ()>,
    dominators: Dominators<NodeIndex>,
    wave: Vec<usize>,
    varies: Vec<bool>,
    exports: Vec<ValueId>,
    /// The values of each wave. A structured op is one wave after its operands; a primitive is in that of its latest.
    pub waves: Vec<Vec<ValueId>>,
}

fn vertex(value: ValueId) -> NodeIndex {
    NodeIndex::new(value.0 as usize)
}

fn value(vertex: NodeIndex) -> ValueId {
    ValueId(vertex.index() as u32)
}

/// For each of `values`, the last wave that puts off no result.
fn latest_waves(graph: &Graph, values: &[ValueId], delay: impl Fn(ValueId) -> usize) -> Vec<usize> {
    let operands = |user| graph.node(user).op.inputs().into_iter().map(|operand| operand.0 as usize);
    let mut earliest = vec![0; graph.nodes.len()];
    for &user in values {
        earliest[user.0 as usize] = operands(user).map(|operand| earliest[operand]).max().unwrap_or(0) + delay(user);
    }
    let mut latest = vec![earliest.into_iter().max().unwrap_or(0); graph.nodes.len()];
    for &user in values.iter().rev() {
        let needed_by = latest[user.0 as usize] - delay(user);
        operands(user).for_each(|operand| latest[operand] = latest[operand].min(needed_by));
    }
    latest
}

impl Dataflow {
    /// With `tails`, a node that can be a tail joins the wave of its operand.
    pub fn new(graph: &Graph, given: Option<ValueId>, root: ValueId, exports: &[ValueId], tails: bool) -> Dataflow {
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
        let (mut wave, mut varies, mut waves) = (vec![0; count], vec![true; count], vec![Vec::new()]);
        let users = || graph.values().filter(|&user| live[user.0 as usize] && Some(user) != given);
        let is_tail = |user| tails && tail_of(graph, user).is_some_and(|x| Some(x) != given);
        let delay = |user| usize::from(is_structured(&graph.node(user).op) && !is_tail(user));
        let latest = latest_waves(graph, &users().collect::<Vec<_>>(), delay);
        for user in users() {
            let (op, at) = (&graph.node(user).op, user.0 as usize);
            let operands = || op.inputs().into_iter().map(|operand| operand.0 as usize);
            wave[at] = operands().map(|operand| wave[operand]).max().unwrap_or(0) + delay(user);
            // The host fetches such rows while earlier waves run.
            if matches!(*op, Op::Gather { table, .. } if graph.matrix(table).streamed) {
                wave[at] = wave[at].max(latest[at].saturating_sub(GATHER_LEAD));
            }
            varies[at] = is_structured(op)
                || matches!(op, Op::Token | Op::Position | Op::Input { .. } | Op::Past { .. })
                || operands().any(|operand| varies[operand]);
            waves.resize(waves.len().max(wave[at] + 1), Vec::new());
            waves[wave[at]].push(user);
        }
        Dataflow { dominators: simple_fast(&edges, caller), edges, wave, varies, exports: exports.to_vec(), waves }
    }

    pub fn is_exported(&self, value: ValueId) -> bool {
        self.exports.contains(&value)
    }

    fn is_node(&self, vertex: &NodeIndex) -> bool {
        vertex.index() < self.wave.len()
    }

    pub fn wave(&self, value: ValueId) -> usize {
        self.wave[value.0 as usize]
    }

    /// Whether it differs from token to token.
    pub fn varies(&self, value: ValueId) -> bool {
        self.varies[value.0 as usize]
    }

    pub fn users(&self, of: ValueId) -> impl Iterator<Item = ValueId> {
        self.edges.neighbors_directed(vertex(of), Direction::Incoming).filter(|at| self.is_node(at)).map(value)
    }

    /// The primitives of the same wave through which every use of `of` passes, nearest first.
    pub fn funnels(&self, of: ValueId) -> Vec<ValueId> {
        let chain = self.dominators.strict_dominators(vertex(of)).into_iter().flatten();
        let chain = chain.filter(|at| self.is_node(at)).map(value);
        chain.take_while(|&later| self.wave(later) == self.wave(of)).collect()
    }

    /// The roots and all that they are computed from, short of the values for which `stop` holds.
    pub fn cone(&self, roots: &[ValueId], stop: impl Fn(ValueId) -> bool) -> BTreeSet<ValueId> {
        let open = petgraph::visit::NodeFiltered::from_fn(&self.edges, |at| !stop(value(at)));
        let mut search = Dfs::empty(&open);
        search.stack.extend(roots.iter().filter(|&&root| !stop(root)).map(|&root| vertex(root)));
        std::iter::from_fn(|| search.next(&open)).map(value).collect()
    }
}
