//! Makes the first partition of a graph: its structured ops in waves, each with a launch of its own.
//!
//! Requires a verified graph. Guarantees that each op is in the earliest wave after its operands, and that a wave's
//! dense matmuls come before its routed ones, since dense weights can be requested before the inputs are there.
//!
//! ```text
//! q = Linear(x); k = Linear(x); o = Attention(q, k, k)   =>   wave 1: matmul q; matmul k.   wave 2: op o
//! ```

use sinter_ir::{Op, ValueId};

use super::context::Context;
use super::partition::{Matmul, Partition, SequenceOp, Wave};
use crate::analysis::{Linear, Waves, is_structured, ranked_linear};

/// The `TopK` nodes among `tails` go with the matmul that they read, instead of into the next wave.
pub(super) fn order_ops(cx: &Context, tails: &[ValueId]) -> Partition {
    let (graph, order) = (cx.graph, Waves::new(cx.graph, &cx.flow, tails));
    let wave = |(number, values): (usize, &Vec<ValueId>)| {
        let (mut sequence_ops, mut top_ks, mut linears) = (Vec::new(), Vec::new(), Vec::new());
        for &node in values.iter().filter(|&&value| is_structured(&graph.node(value).op) && !tails.contains(&value)) {
            match graph.node(node).op {
                Op::Linear { .. } => linears.push(node),
                Op::TopK { .. } => top_ks.push(node),
                _ => sequence_ops.push(SequenceOp { node, has_prologue: false, epilogue: None }),
            }
        }
        linears.sort_by_key(|&node| (Linear::of(graph, node).route.is_some(), Linear::of(graph, node).x));
        let launch = |node| {
            let tails = tails.iter().copied().filter(|&tail| ranked_linear(graph, tail) == Some(node)).collect();
            vec![Matmul { tails, ..Matmul::of(node) }]
        };
        Wave { number, sequence_ops, top_ks, launches: linears.into_iter().map(launch).collect() }
    };
    let waves = order.values.iter().enumerate().skip(1).map(wave).collect();
    Partition { bounds: cx.bounds, order, waves }
}
