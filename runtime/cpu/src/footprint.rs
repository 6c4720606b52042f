//! The memory that a graph needs and moves, known before any weight is read.

use sinter_ir::{Cache, DRAFT_ENTRY, Graph, MatrixId, Op, Weights};

use crate::Options;
use crate::matrix::held_bytes;
use crate::state::{fixed_bytes, page_floats};

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub weight_bytes: u64,
    /// The fixed-size state of one sequence.
    pub sequence_bytes: u64,
    pub page_bytes: u64,
}

const FLOAT_BYTES: u64 = size_of::<f32>() as u64;

impl Footprint {
    pub fn of(graph: &Graph, weights: &dyn Weights, options: &Options) -> Footprint {
        let held = (0..).zip(&graph.matrices).filter(|(_, matrix)| options.holds_tables || !matrix.streamed);
        let bytes = held.map(|(id, matrix)| {
            held_bytes(graph, MatrixId(id), weights.format(MatrixId(id)), options.arithmetic)
                .saturating_mul(matrix.experts.unwrap_or(1) as u64)
        });
        // The draft head keeps state and KV pages of its own.
        let graphs = || std::iter::once(graph).chain(graph.entry(DRAFT_ENTRY));
        let nodes = || graphs().flat_map(|graph| graph.values().map(move |value| (graph, value)));
        Footprint {
            weight_bytes: bytes.fold(0, u64::saturating_add),
            sequence_bytes: nodes().map(|(graph, value)| fixed_bytes(graph, value, options) as u64).sum(),
            page_bytes: nodes().map(|(graph, value)| page_floats(graph, value, options) as u64 * FLOAT_BYTES).sum(),
        }
    }
}

pub(crate) fn bytes_per_token(graph: &Graph, weights: &dyn Weights, position: usize) -> u64 {
    let elements = |value| graph.node(value).elements() as u64;
    let matrix_bytes = |id| weights.format(id).bytes(graph.matrix(id).rows, graph.matrix(id).cols) as u64;
    let tokens = position + 1;
    let bytes = graph.nodes.iter().map(|node| match node.op {
        Op::Param(_) => node.elements() as u64 * FLOAT_BYTES,
        Op::Linear { matrix, route, .. } => matrix_bytes(matrix) * route.map_or(1, elements),
        Op::Gather { index, table } => matrix_bytes(table) / graph.matrix(table).rows as u64 * elements(index),
        Op::Past { .. } => node.elements() as u64 * FLOAT_BYTES,
        Op::Sequence(ref op) => {
            let state = op.state(graph);
            let read = |cache: &Cache| {
                let entries = cache.max_tokens_read.map_or(tokens, |limit| tokens.min(limit)) / cache.entry_tokens;
                entries as u64 * elements(cache.operand)
            };
            (2 * state.fixed_elements as u64 + state.caches.iter().map(read).sum::<u64>()) * FLOAT_BYTES
        }
        _ => 0,
    });
    bytes.sum()
}
