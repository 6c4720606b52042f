//! Scores the blocks of earlier tokens, and chooses the best.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::attention::head_dot;
use super::{History, block_ends};
use crate::interpreter::ranking::{could_swap, ranking};
use crate::interpreter::{Candidate, Inputs, Roundoff, Row};
use crate::primitive::apply;
use crate::{Data, Formula, Graph, Node, SelectBlocks, ValueId};

pub(super) struct BlockKeys {
    op: SelectBlocks,
    keys: Vec<Arc<Row>>,
}

impl BlockKeys {
    pub fn new(op: SelectBlocks) -> BlockKeys {
        BlockKeys { op, keys: Vec::new() }
    }
}

impl History for BlockKeys {
    fn rows_read(&self, rows: &[usize], positions: Range<usize>) -> Vec<(ValueId, Vec<usize>)> {
        let SelectBlocks { query, key, block_tokens, weights, .. } = self.op;
        let own = [query].into_iter().chain(weights).map(|operand| (operand, rows.to_vec()));
        own.chain([(key, block_ends(positions.start, positions.len(), block_tokens).collect())]).collect()
    }

    fn advance(&mut self, _: &Graph, node: &Node, rows: &[usize], inputs: &Inputs) -> Vec<Row> {
        let SelectBlocks { query, key, block_tokens, ref score, weights } = self.op;
        self.keys.extend(block_ends(inputs.start, inputs.length, block_tokens).map(|row| inputs.row(key, row).clone()));
        let select = |&row: &usize| {
            let complete = &self.keys[..(inputs.start + row + 1) / block_tokens];
            let weights = weights.map(|weights| &**inputs.row(weights, row));
            select_blocks(inputs.row(query, row), weights, complete, score, node.elements(), inputs.roundoff)
        };
        rows.par_iter().map(select).collect()
    }
}

fn select_blocks(
    query: &Row,
    weights: Option<&Row>,
    keys: &[Arc<Row>],
    score: &Formula,
    count: usize,
    roundoff: Roundoff,
) -> Row {
    let (query, variance) = roundoff.narrowed(query);
    let candidate = |key: &Arc<Row>| {
        let (size, mut total) = (key.floats().len(), Candidate { score: 0.0, error_bound: 0.0 });
        for (number, head) in query.chunks(size).zip(variance.chunks(size)).enumerate() {
            let (dot, error_bound) = head_dot(head, key, 0, roundoff);
            let [low, middle, high] = [dot - error_bound, dot, dot + error_bound].map(|dot| apply(score, &[dot]));
            let (weight, weight_error) =
                weights.map_or((1.0, 0.0), |weights| (weights.floats()[number].into(), weights.error_bound_at(number)));
            let error_bound = (low - middle).abs().max((high - middle).abs()) + roundoff.wide * middle.abs();
            total.score += weight * middle;
            total.error_bound += weight.abs() * error_bound + weight_error * middle.abs();
        }
        total
    };
    let candidates: Vec<Candidate> = keys.iter().map(candidate).collect();
    let order = ranking(&candidates);
    let (kept, dropped) = order.split_at(count.min(order.len()));
    let unsure = kept.iter().any(|&a| dropped.iter().any(|&b| could_swap(candidates[a], candidates[b])));
    let mut blocks: Vec<i64> = kept.iter().map(|&block| block as i64).collect();
    blocks.sort_unstable();
    blocks.resize(count, -1);
    Row { candidates, ..Row::new(Data::I64(blocks), vec![if unsure { f64::INFINITY } else { 0.0 }; count]) }
}
