//! Scores the blocks of earlier tokens, and chooses the best.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::History;
use super::attention::head_dot;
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
        let SelectBlocks { query, key, block_tokens, .. } = self.op;
        vec![(query, rows.to_vec()), (key, block_ends(positions.start, positions.len(), block_tokens).collect())]
    }

    fn advance(&mut self, _: &Graph, node: &Node, rows: &[usize], inputs: &Inputs) -> Vec<Row> {
        let SelectBlocks { query, key, block_tokens, ref score } = self.op;
        self.keys.extend(block_ends(inputs.start, inputs.length, block_tokens).map(|row| inputs.row(key, row).clone()));
        let select = |&row: &usize| {
            let complete = &self.keys[..(inputs.start + row + 1) / block_tokens];
            select_blocks(inputs.row(query, row), complete, score, node.elements(), inputs.roundoff)
        };
        rows.par_iter().map(select).collect()
    }
}

fn block_ends(start: usize, length: usize, block_tokens: usize) -> impl Iterator<Item = usize> {
    (0..length).filter(move |row| (start + row + 1).is_multiple_of(block_tokens))
}

fn select_blocks(query: &Row, keys: &[Arc<Row>], score: &Formula, count: usize, roundoff: Roundoff) -> Row {
    let (query, variance) = roundoff.narrowed(query);
    let candidate = |key: &Arc<Row>| {
        let (size, mut total) = (key.floats().len(), Candidate { score: 0.0, error_bound: 0.0 });
        for head in query.chunks(size).zip(variance.chunks(size)) {
            let (dot, error_bound) = head_dot(head, key, 0, roundoff);
            let [low, middle, high] = [dot - error_bound, dot, dot + error_bound].map(|dot| apply(score, &[dot]));
            total.score += middle;
            total.error_bound += (low - middle).abs().max((high - middle).abs()) + roundoff.wide * middle.abs();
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
