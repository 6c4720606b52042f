//! Causal softmax attention.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::{History, block_ends, every_row, fp8_kv_cache};
use crate::interpreter::{Inputs, Roundoff, Row};
use crate::{Attention, Graph, Node, Summaries, ValueId};

/// A key and a value. A latent key is both.
pub(super) type Entry = [Arc<Row>; 2];

pub(super) struct KvCache {
    op: Attention,
    tokens: Vec<Entry>,
    summaries: Vec<Entry>,
}

impl KvCache {
    pub fn new(op: Attention) -> KvCache {
        KvCache { op, tokens: Vec::new(), summaries: Vec::new() }
    }

    /// What the token at `position` attends to. `blocks` are those that it has selected.
    fn visible(&self, graph: &Graph, position: usize, blocks: Option<&Row>) -> Vec<&Entry> {
        let (tokens, recent) = (position + 1, &self.tokens[self.op.window_start(position)..=position]);
        let chosen = |size: usize| {
            let is_listed = move |&block: &usize| blocks.is_none_or(|own| own.integers().contains(&(block as i64)));
            (0..tokens / size).filter(is_listed)
        };
        if let Some(Summaries { block_tokens, .. }) = self.op.summaries {
            return chosen(block_tokens).map(|block| &self.summaries[block]).chain(recent).collect();
        }
        let Some(size) = self.op.selection(graph).map(|own| own.block_tokens) else { return recent.iter().collect() };
        let in_blocks = chosen(size).flat_map(|block| &self.tokens[block * size..][..size]);
        in_blocks.chain(&self.tokens[tokens / size * size..tokens]).collect()
    }
}

fn round_to_fp8(entries: &mut [Entry]) {
    entries.iter_mut().flatten().for_each(|row| *row = Arc::new(fp8_kv_cache::rounded(row)));
}

impl History for KvCache {
    fn rows_read(&self, rows: &[usize], positions: Range<usize>) -> Vec<(ValueId, Vec<usize>)> {
        let Attention { query, key, value, blocks, sinks, summaries, .. } = self.op;
        let own = [query].into_iter().chain(blocks).chain(sinks).map(|operand| (operand, rows.to_vec()));
        let cached = [key].into_iter().chain(value).map(|operand| every_row(operand, &positions));
        let ends = |size| block_ends(positions.start, positions.len(), size).collect();
        own.chain(cached).chain(summaries.map(|own| (own.key, ends(own.block_tokens)))).collect()
    }

    fn advance(&mut self, graph: &Graph, node: &Node, rows: &[usize], inputs: &Inputs) -> Vec<Row> {
        let Attention { query, key, value, scale, blocks, sinks, soft_cap, summaries, .. } = self.op;
        let Inputs { start, length, roundoff, fp8_context_tokens, .. } = *inputs;
        let entry = |operands: [ValueId; 2], row| operands.map(|operand| inputs.row(operand, row).clone());
        self.tokens.extend((0..length).map(|row| entry([key, value.unwrap_or(key)], row)));
        let earlier_summaries = self.summaries.len();
        if let Some(Summaries { key, block_tokens }) = summaries {
            self.summaries.extend(block_ends(start, length, block_tokens).map(|row| entry([key; 2], row)));
        }
        // A chunk enters a ring only after it has been attended to, so its rows see each other unrounded.
        let has_ring = |context| graph.sequence_state(node).caches.iter().any(|own| own.ring_tokens(context).is_some());
        let rounds_late = length > 1 && fp8_context_tokens.is_some_and(has_ring);
        if fp8_context_tokens.is_some() {
            round_to_fp8(&mut self.summaries[earlier_summaries..]);
            if !rounds_late {
                round_to_fp8(&mut self.tokens[start..]);
            }
        }
        let attend_row = |&row: &usize| {
            let [blocks, sinks] = [blocks, sinks].map(|operand| Some(&**inputs.row(operand?, row)));
            let logits = Logits { scale: scale.into(), soft_cap: soft_cap.map(f64::from), sinks };
            let seen = self.visible(graph, start + row, blocks);
            let mut elements = attend(inputs.row(query, row), &seen, &node.shape, logits, roundoff);
            if blocks.is_some_and(|blocks| !blocks.error_bound.is_empty()) {
                elements.iter_mut().for_each(|element| element.1 = f64::INFINITY);
            }
            Row::from_floats(&elements)
        };
        let results = rows.par_iter().map(attend_row).collect();
        if rounds_late {
            round_to_fp8(&mut self.tokens[start..]);
        }
        results
    }
}

/// How dot products become the logits of a softmax.
#[derive(Clone, Copy)]
pub(super) struct Logits<'a> {
    pub scale: f64,
    pub soft_cap: Option<f64>,
    pub sinks: Option<&'a Row>,
}

impl Logits<'_> {
    /// Both come with their error bounds. A cap has a slope of at most 1.
    fn of(&self, (dot, error_bound): (f64, f64)) -> (f64, f64) {
        let logit = dot * self.scale;
        (self.soft_cap.map_or(logit, |cap| cap * (logit / cap).tanh()), error_bound * self.scale)
    }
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

/// `shape` is that of the result.
pub(super) fn attend(
    query: &Row,
    seen: &[&Entry],
    shape: &[usize],
    logits: Logits,
    roundoff: Roundoff,
) -> Vec<(f64, f64)> {
    let (heads, size, key_size) = (shape[0], shape[1], query.floats().len() / shape[0]);
    let (query, query_variance) = roundoff.narrowed(query);
    let key_heads = seen[0][0].floats().len() / key_size;
    let attend_head = |head: usize| {
        let (own, key_head) = (head * key_size..(head + 1) * key_size, head / (heads / key_heads));
        let (query, offset) =
            ((&query[own.clone()], &query_variance[own]), key_head * seen[0][1].floats().len() / key_heads);
        let score = |token: &&Entry| logits.of(head_dot(query, &token[0], key_head * key_size, roundoff));
        let scores: Vec<(f64, f64)> = seen.iter().map(score).collect();
        let sink = logits.sinks.map_or(f64::NEG_INFINITY, |sinks| sinks.floats()[head].into());
        let largest = scores.iter().map(|score| score.0).fold(sink, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score.0 - largest).exp()).collect();
        let total = weights.iter().sum::<f64>() + (sink - largest).exp();
        let (mut out, mut variance) = (vec![0.0; size], vec![0.0; size]);
        for (token, weight) in seen.iter().zip(&weights) {
            out.iter_mut()
                .zip(&token[1].floats()[offset..])
                .for_each(|(out, &v)| *out += weight / total * f64::from(v));
        }
        // An error in a score pulls the result towards that token's value; the probability and the value also round.
        for ((token, weight), score) in seen.iter().zip(&weights).zip(&scores).filter(|_| roundoff != Roundoff::NONE) {
            for (i, &v) in token[1].floats()[offset..offset + size].iter().enumerate() {
                let v = f64::from(v);
                let rounding = roundoff.variance(&token[1], offset + i, v) + (roundoff.narrow * v).powi(2);
                variance[i] += (weight / total).powi(2) * ((score.1 * (v - out[i])).powi(2) + rounding);
            }
        }
        // An error in the sink pulls the result towards zero.
        let sink_error = logits.sinks.map_or(0.0, |sinks| sinks.error_bound_at(head) * (sink - largest).exp() / total);
        let with_error_bound =
            move |(out, variance): (f64, f64)| (out, variance.sqrt() + (roundoff.narrow + sink_error) * out.abs());
        out.into_iter().zip(variance).map(with_error_bound)
    };
    (0..heads).into_par_iter().flat_map_iter(attend_head).collect()
}
