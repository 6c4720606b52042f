//! Scores the blocks of earlier tokens, and chooses the best.

use sinter_ir::SelectBlocks;

use super::Call;
use crate::formula::Evaluator;
use crate::rearrange::largest;
use crate::state::State;
use crate::vector::dot_rows;

/// A block's key lives in the page of its last token.
pub(super) fn run(call: Call, op: &SelectBlocks, State { paged, .. }: &mut State, out: &mut [i64]) {
    let (Call { isa, pool, step, .. }, [query, key]) = (call, [op.query, op.key].map(|x| call.view::<f32>(x)));
    let (dim, block_tokens) = (key.width, op.block_tokens);
    for (index, &row) in step.rows.iter().enumerate() {
        if (row.position + 1).is_multiple_of(block_tokens) {
            let (page, place) = step.locate(row, row.position);
            paged.page_mut(page)[place / block_tokens * dim..][..dim].copy_from_slice(key.row(index));
        }
    }
    let (count, heads) = (out.len() / step.rows.len(), query.width / dim);
    let weights = op.weights.map(|weights| call.view::<f32>(weights));
    pool.fill(out, count, count * query.width, |index, out| {
        let row = step.rows[index];
        let complete = (row.position + 1) / block_tokens;
        let mut chosen: Vec<usize> = (0..complete.min(count)).collect();
        if complete > count {
            let mut dots = vec![0.0; complete * heads];
            for (block, dots) in dots.chunks_exact_mut(heads).enumerate() {
                let (page, place) = step.locate(row, (block + 1) * block_tokens - 1);
                dot_rows(isa, &paged.pages[page][place / block_tokens * dim..][..dim], query.row(index), dots);
            }
            let mut scores = vec![0.0; dots.len()];
            Evaluator::default().evaluate(isa, &op.score, &|_, out| out.copy_from_slice(&dots), &mut scores);
            if let Some(weights) = weights.map(|weights| weights.row(index)) {
                scores.iter_mut().zip(weights.iter().cycle()).for_each(|(score, weight)| *score *= weight);
            }
            let totals: Vec<f32> = scores.chunks_exact(heads).map(|scores| scores.iter().sum()).collect();
            chosen = largest(&totals, count);
            chosen.sort_unstable();
        }
        out.fill(-1);
        out.iter_mut().zip(chosen).for_each(|(out, block)| *out = block as i64);
    });
}
