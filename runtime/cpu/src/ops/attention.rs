//! Causal softmax attention over paged keys and values.

use std::ops::Range;

use super::Call;
use crate::Isa;
use crate::pool::Pool;
use crate::state::{Paged, State, Step};
use crate::tensor::View;
use crate::vector::{add_rows, dot_rows, exponentiate};

pub(super) fn run(call: Call, op: &sinter_ir::Attention, state: &mut State, out: &mut [f32]) {
    let [query, key, value] = [op.query, op.key, op.value].map(|operand| call.view(operand));
    let blocks = op.blocks.map(|blocks| call.view(blocks)).zip(op.selection(call.graph).map(|own| own.block_tokens));
    let attention =
        Attention { query, key, value, kv_heads: call.graph.node(op.key).shape[0], scale: op.scale, blocks };
    attention.run(call.isa, call.pool, call.step, &mut state.paged, out);
}

struct Attention<'a> {
    query: View<'a, f32>,
    key: View<'a, f32>,
    value: View<'a, f32>,
    kv_heads: usize,
    scale: f32,
    /// The selected blocks, and the tokens in each.
    blocks: Option<(View<'a, i64>, usize)>,
}

impl Attention<'_> {
    /// A page is `[kv_head, token, d]` of keys and then the same of values, so that a head reads whole stretches.
    fn run(&self, isa: Isa, pool: &Pool, step: Step, paged: &mut Paged, out: &mut [f32]) {
        let (key_dim, value_dim) = (self.key.width / self.kv_heads, self.value.width / self.kv_heads);
        let key_at = |head: usize, place: usize| (head * step.page_tokens + place) * key_dim;
        let value_at =
            |head: usize, place: usize| key_at(self.kv_heads, 0) + (head * step.page_tokens + place) * value_dim;
        for (index, &row) in step.rows.iter().enumerate() {
            let (page, place) = step.locate(row, row.position);
            let page = paged.page_mut(page);
            let heads = self.key.row(index).chunks_exact(key_dim).zip(self.value.row(index).chunks_exact(value_dim));
            for (head, (key, value)) in heads.enumerate() {
                page[key_at(head, place)..][..key_dim].copy_from_slice(key);
                page[value_at(head, place)..][..value_dim].copy_from_slice(value);
            }
        }
        let stretches: Vec<_> = (0..step.rows.len()).map(|index| self.stretches(step, index)).collect();
        let heads = self.query.width / key_dim;
        let longest = step.rows.iter().map(|row| row.position + 1).max().unwrap_or(1);
        pool.fill(out, value_dim, longest * key_dim, |slot, out| {
            let (index, head) = (slot / heads, slot % heads);
            let (query, kv_head) =
                (&self.query.row(index)[head * key_dim..][..key_dim], head / (heads / self.kv_heads));
            let mut scores = vec![0.0; stretches[index].last().map_or(0, |last| last.scores.end)];
            for Stretch { page, place, scores: range } in &stretches[index] {
                dot_rows(isa, query, &paged.pages[*page][key_at(kv_head, *place)..], &mut scores[range.clone()]);
            }
            let total = exponentiate(isa, &mut scores, self.scale);
            out.fill(0.0);
            for Stretch { page, place, scores: range } in &stretches[index] {
                add_rows(isa, &scores[range.clone()], &paged.pages[*page][value_at(kv_head, *place)..], out);
            }
            out.iter_mut().for_each(|value| *value /= total);
        });
    }

    /// The tokens that a row sees.
    fn stretches(&self, step: Step, index: usize) -> Vec<Stretch> {
        let row = step.rows[index];
        let mut stretches: Vec<Stretch> = Vec::new();
        let mut see = |mut from: usize, end: usize| {
            while from < end {
                let (page, place) = step.locate(row, from);
                let len = (end - from).min(step.page_tokens - place);
                match stretches.last_mut() {
                    Some(last) if (last.page, last.place + last.scores.len()) == (page, place) => {
                        last.scores.end += len
                    }
                    last => {
                        let seen = last.map_or(0, |last| last.scores.end);
                        stretches.push(Stretch { page, place, scores: seen..seen + len });
                    }
                }
                from += len;
            }
        };
        let end = row.position + 1;
        match self.blocks {
            None => see(0, end),
            Some((blocks, block_tokens)) => {
                for block in blocks.row(index).iter().filter_map(|&block| usize::try_from(block).ok()) {
                    see(block * block_tokens, (block + 1) * block_tokens);
                }
                see(end - end % block_tokens, end);
            }
        }
        stretches
    }
}

/// Consecutive tokens within one page, and where their scores go.
struct Stretch {
    page: usize,
    place: usize,
    scores: Range<usize>,
}
