//! The ops whose state is paged: `Attention` and `SelectBlocks`.

use std::ops::Range;

use sinter_ir::Formula;

use crate::Isa;
use crate::formula::Evaluator;
use crate::pool::Pool;
use crate::rearrange::largest;
use crate::state::{Paged, Step};
use crate::tensor::View;
use crate::vector::{add_rows, dot_rows, exponentiate};

pub(crate) struct Attention<'a> {
    pub query: View<'a, f32>,
    pub key: View<'a, f32>,
    pub value: View<'a, f32>,
    pub kv_heads: usize,
    pub scale: f32,
    /// The selected blocks, and the tokens in each.
    pub blocks: Option<(View<'a, i64>, usize)>,
}

impl Attention<'_> {
    /// A page is `[kv_head, token, d]` of keys and then the same of values, so that a head reads whole stretches.
    pub fn run(&self, isa: Isa, pool: &Pool, step: Step, paged: &mut Paged, out: &mut [f32]) {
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

pub(crate) struct SelectBlocks<'a> {
    pub query: View<'a, f32>,
    pub key: View<'a, f32>,
    pub block_tokens: usize,
    pub score: &'a Formula,
}

impl SelectBlocks<'_> {
    /// A block's key lives in the page of its last token.
    pub fn run(&self, isa: Isa, pool: &Pool, step: Step, paged: &mut Paged, out: &mut [i64]) {
        let (dim, block_tokens) = (self.key.width, self.block_tokens);
        for (index, &row) in step.rows.iter().enumerate() {
            if (row.position + 1).is_multiple_of(block_tokens) {
                let (page, place) = step.locate(row, row.position);
                paged.page_mut(page)[place / block_tokens * dim..][..dim].copy_from_slice(self.key.row(index));
            }
        }
        let (count, heads) = (out.len() / step.rows.len(), self.query.width / dim);
        pool.fill(out, count, count * self.query.width, |index, out| {
            let row = step.rows[index];
            let complete = (row.position + 1) / block_tokens;
            let mut chosen: Vec<usize> = (0..complete.min(count)).collect();
            if complete > count {
                let mut dots = vec![0.0; complete * heads];
                for (block, dots) in dots.chunks_exact_mut(heads).enumerate() {
                    let (page, place) = step.locate(row, (block + 1) * block_tokens - 1);
                    dot_rows(isa, &paged.pages[page][place / block_tokens * dim..][..dim], self.query.row(index), dots);
                }
                let mut scores = vec![0.0; dots.len()];
                Evaluator::default().evaluate(isa, self.score, &|_, out| out.copy_from_slice(&dots), &mut scores);
                let totals: Vec<f32> = scores.chunks_exact(heads).map(|scores| scores.iter().sum()).collect();
                chosen = largest(&totals, count);
                chosen.sort_unstable();
            }
            out.fill(-1);
            out.iter_mut().zip(chosen).for_each(|(out, block)| *out = block as i64);
        });
    }
}
