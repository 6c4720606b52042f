//! The operands and sizes of `Linear` nodes.

use sinter_ir::{Graph, MatrixId, Op, ValueId};

use crate::TILE_ROWS;

/// Enough for a router's bias, activation and scale, and far within what the inliner takes.
const MAX_RANKING_STEPS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Linear {
    pub x: ValueId,
    pub matrix: MatrixId,
    pub route: Option<ValueId>,
    pub rows: usize,
    pub cols: usize,
}

impl Linear {
    pub fn of(graph: &Graph, node: ValueId) -> Linear {
        let Op::Linear { x, matrix, route } = graph.node(node).op else { unreachable!("only linears become matmuls") };
        Linear { x, matrix, route, rows: graph.matrix(matrix).rows, cols: graph.matrix(matrix).cols }
    }
}

/// The dense linear that a `TopK` ranks, perhaps after arithmetic by element with parameters and constants.
pub(crate) fn ranked_linear(graph: &Graph, top_k: ValueId) -> Option<ValueId> {
    let Op::TopK { x: scores } = graph.node(top_k).op else { return None };
    let is_fixed = |value| matches!(graph.node(value).op, Op::Param(_) | Op::Const(_));
    let operand = |&value: &ValueId| match graph.node(value).op {
        Op::Unary(_, x) | Op::Reshape(x) => Some(x),
        Op::Binary(_, x, other) if is_fixed(other) => Some(x),
        Op::Binary(_, other, x) if is_fixed(other) => Some(x),
        _ => None,
    };
    let source = std::iter::successors(Some(scores), operand).take(MAX_RANKING_STEPS + 1).last()?;
    let node = graph.node(source);
    (matches!(node.op, Op::Linear { route: None, .. }) && node.elements() == graph.node(scores).elements())
        .then_some(source)
}

/// The tiles of weights that one token reads in these linears.
pub(crate) fn tile_count(graph: &Graph, linears: &[ValueId]) -> usize {
    let tiles = |&node: &ValueId| {
        let rows = Linear::of(graph, node).rows;
        graph.node(node).elements() / rows * rows.div_ceil(TILE_ROWS)
    };
    linears.iter().map(tiles).sum()
}
