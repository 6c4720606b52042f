//! When each node runs, where its value lives, and when that value dies.

use sinter_ir::{Data, Graph, Op, ValueId};

use crate::rearrange::Walk;
use crate::tensor::{Element, View};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    /// The same for every token: once, at load.
    Constant,
    /// State or an export depends on it, or it is an input: for every row of a step.
    Body,
    /// Only the logits depend on it: for the rows whose logits are asked for.
    Head,
}

pub(crate) struct Task {
    pub value: ValueId,
    pub walk: Walk,
    /// Values of the same phase that nothing later reads.
    pub frees: Vec<usize>,
    pub sharing: Sharing,
}

/// A node's place among those that share its state. Most are alone.
#[derive(Clone, Copy)]
pub(crate) struct Sharing {
    /// The node that holds the state.
    pub owner: usize,
    pub is_first: bool,
    pub is_last: bool,
}

pub(crate) struct Schedule {
    pub phases: Vec<Phase>,
    /// The node whose buffer holds each value: a reshape has none of its own.
    pub homes: Vec<usize>,
    pub constants: Vec<Task>,
    pub body: Vec<Task>,
    pub head: Vec<Task>,
    /// Values of the body that the head or the caller reads.
    pub carried: Vec<usize>,
}

fn walk(graph: &Graph, value: ValueId) -> Walk {
    let node = graph.node(value);
    let shape = |value| graph.node(value).shape.as_slice();
    match node.op {
        Op::Binary(..) | Op::Where { .. } => {
            Walk::broadcast(&node.shape, &node.op.inputs().into_iter().map(shape).collect::<Vec<_>>())
        }
        Op::Slice { x, axis, start } => Walk::slice(&node.shape, shape(x), axis, start),
        Op::Transpose { x, axes } => Walk::transpose(&node.shape, shape(x), axes),
        _ => Walk::default(),
    }
}

impl Schedule {
    /// A value's rows, among the buffers of all nodes.
    pub fn view<'a, T: Element>(&self, graph: &Graph, values: &'a [Option<Data>], value: ValueId) -> View<'a, T> {
        let (home, width) = (self.homes[value.0 as usize], graph.node(value).elements());
        let data = T::of(values[home].as_ref().expect("the schedule keeps a value until its last reader"));
        View { data, width, stride: if self.phases[home] == Phase::Constant { 0 } else { width } }
    }

    pub fn of(graph: &Graph) -> Schedule {
        let (mut phases, mut homes) = (Vec::<Phase>::new(), Vec::<usize>::new());
        for (index, node) in graph.nodes.iter().enumerate() {
            let varies = node.op.inputs().iter().any(|input| phases[input.0 as usize] != Phase::Constant);
            phases.push(match node.op {
                Op::Past { .. } | Op::Sequence(_) => Phase::Body,
                Op::Token | Op::Position | Op::Input { .. } => Phase::Head,
                _ if varies => Phase::Head,
                _ => Phase::Constant,
            });
            homes.push(if let Op::Reshape(x) = node.op { homes[x.0 as usize] } else { index });
        }
        let inputs = graph.values().filter(|&value| matches!(graph.node(value).op, Op::Input { .. }));
        for value in graph.results().skip(1).chain(inputs) {
            phases[value.0 as usize] = phases[value.0 as usize].min(Phase::Body);
        }
        for (index, node) in graph.nodes.iter().enumerate().rev() {
            if phases[index] == Phase::Body {
                node.op.inputs().iter().for_each(|x| phases[x.0 as usize] = phases[x.0 as usize].min(Phase::Body));
            }
        }
        // Walking backwards through the order of execution, a value dies at the first reader met.
        let mut is_read = vec![false; phases.len()];
        let (mut carried, mut has_later_user) = (Vec::new(), vec![false; phases.len()]);
        for result in graph.results().map(|result| homes[result.0 as usize]) {
            if !std::mem::replace(&mut is_read[result], true) && phases[result] == Phase::Body {
                carried.push(result);
            }
        }
        let [head, body, constants] = [Phase::Head, Phase::Body, Phase::Constant].map(|phase| {
            let mut tasks = Vec::new();
            for value in graph.values().rev() {
                let index = value.0 as usize;
                if phases[index] != phase || homes[index] != index {
                    continue;
                }
                let mut frees = Vec::new();
                for input in graph.node(value).op.inputs().iter().map(|input| homes[input.0 as usize]) {
                    match (std::mem::replace(&mut is_read[input], true), phases[input]) {
                        (false, own) if own == phase => frees.push(input),
                        (false, Phase::Body) => carried.push(input),
                        _ => {}
                    }
                }
                let owner = graph.cache_owner(value).0 as usize;
                let is_last = !std::mem::replace(&mut has_later_user[owner], true);
                let sharing = Sharing { owner, is_first: owner == index, is_last };
                tasks.push(Task { value, walk: walk(graph, value), frees, sharing });
            }
            tasks.reverse();
            tasks
        });
        Schedule { phases, homes, constants, body, head, carried }
    }
}
