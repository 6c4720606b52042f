//! Causal softmax attention.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::{History, every_row};
use crate::interpreter::{Inputs, Roundoff, Row};
use crate::{Attention, Graph, Node, Selection, ValueId};

pub(super) struct KvCache {
    op: Attention,
    /// Each token's key and value.
    tokens: Vec<[Arc<Row>; 2]>,
}

impl KvCache {
    pub fn new(op: Attention) -> KvCache {
        KvCache { op, tokens: Vec::new() }
    }
}

impl History for KvCache {
    fn rows_read(&self, rows: &[usize], positions: Range<usize>) -> Vec<(ValueId, Vec<usize>)> {
        let Attention { query, key, value, blocks, .. } = self.op;
        let own = [query].into_iter().chain(blocks).map(|operand| (operand, rows.to_vec()));
        own.chain([key, value].map(|operand| every_row(operand, &positions))).collect()
    }

    fn advance(&mut self, graph: &Graph, node: &Node, rows: &[usize], inputs: &Inputs) -> Vec<Row> {
        let Attention { query, key, value, scale, blocks } = self.op;
        let Inputs { start, length, roundoff, .. } = *inputs;
        self.tokens.extend((0..length).map(|row| [key, value].map(|input| inputs.row(input, row).clone())));
        let attend_row = |&row: &usize| {
            let selection = self.op.selection(graph).zip(blocks.map(|blocks| &**inputs.row(blocks, row)));
            let seen: Vec<_> = visible(start + row + 1, selection).map(|position| &self.tokens[position]).collect();
            let mut elements = attend(inputs.row(query, row), &seen, &node.shape, scale.into(), roundoff);
            if selection.is_some_and(|(_, blocks)| !blocks.error_bound.is_empty()) {
                elements.iter_mut().for_each(|element| element.1 = f64::INFINITY);
            }
            Row::from_floats(&elements)
        };
        rows.par_iter().map(attend_row).collect()
    }
}

/// The positions that a token attends to, of the `tokens` up to and including itself.
fn visible(tokens: usize, selection: Option<(Selection, &Row)>) -> impl Iterator<Item = usize> {
    let runs: Vec<_> = match selection {
        Some((Selection { block_tokens: size, .. }, blocks)) => {
            let complete = tokens / size;
            let chosen = blocks.integers().iter().filter(|&&block| (0..complete as i64).contains(&block));
            let run = |&block: &i64| block as usize * size..(block as usize + 1) * size;
            chosen.map(run).chain(std::iter::once(complete * size..tokens)).collect()
        }
        None => std::iter::once(0..tokens).collect(),
    };
    runs.into_iter().flatten()
}

/// The product of one head of a query, given as elements and variances, with the key that starts at `offset`.
pub(super) fn head_dot(query: (&[f64], &[f64]), key: &Row, offset: usize, roundoff: Roundoff) -> (f64, f64) {
    let (mut sum, mut variance) = (0.0, 0.0);
    for (i, (q, &k)) in query.0.iter().zip(&key.floats()[offset..]).enumerate() {
        let k = f64::from(k);
        sum += q * k;
        variance += query.1[i] * k * k + q * q * roundoff.variance(key, offset + i, k);
    }
    (sum, variance.sqrt())
}

pub(super) fn attend(
    query: &Row,
    seen: &[&[Arc<Row>; 2]],
    shape: &[usize],
    scale: f64,
    roundoff: Roundoff,
) -> Vec<(f64, f64)> {
    let (heads, size) = (shape[0], shape[1]);
    let (query, query_variance) = roundoff.narrowed(query);
    let key_heads = seen.first().map_or(1, |token| token[0].floats().len() / size);
    let attend_head = |head: usize| {
        let (own, offset) = (head * size..(head + 1) * size, head / (heads / key_heads) * size);
        let query = (&query[own.clone()], &query_variance[own]);
        let dots: Vec<(f64, f64)> = seen.iter().map(|token| head_dot(query, &token[0], offset, roundoff)).collect();
        let largest = dots.iter().map(|dot| dot.0 * scale).fold(f64::NEG_INFINITY, f64::max);
        let weights: Vec<f64> = dots.iter().map(|dot| (dot.0 * scale - largest).exp()).collect();
        let total: f64 = weights.iter().sum();
        let (mut out, mut variance) = (vec![0.0; size], vec![0.0; size]);
        for (token, weight) in seen.iter().zip(&weights) {
            out.iter_mut()
                .zip(&token[1].floats()[offset..])
                .for_each(|(out, &v)| *out += weight / total * f64::from(v));
        }
        // An error in a score pulls the result towards that token's value; the probability and the value also round.
        for ((token, weight), dot) in seen.iter().zip(&weights).zip(&dots).filter(|_| roundoff != Roundoff::NONE) {
            for (i, &v) in token[1].floats()[offset..offset + size].iter().enumerate() {
                let v = f64::from(v);
                let rounding = roundoff.variance(&token[1], offset + i, v) + (roundoff.narrow * v).powi(2);
                variance[i] += (weight / total).powi(2) * ((dot.1 * scale * (v - out[i])).powi(2) + rounding);
            }
        }
        let with_error_bound = move |(out, variance): (f64, f64)| (out, variance.sqrt() + roundoff.narrow * out.abs());
        out.into_iter().zip(variance).map(with_error_bound)
    };
    (0..heads).into_par_iter().flat_map_iter(attend_head).collect()
}
