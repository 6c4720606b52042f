use sinter_ir::{Binary, Formula};
use sinter_lowering::schedule::{Context, SelectShape, select_blocks};

use crate::rig::*;

/// The score is not zero at zero, so a head that is only padding would show.
pub fn shape(heads: usize, head_size: usize, block_tokens: usize, count: usize) -> SelectShape {
    let with = |x, op, constant| Formula::Binary(op, Box::new(x), Box::new(Formula::Const(constant)));
    let score = with(with(with(Formula::Input(0), Binary::Max, 0.0), Binary::Mul, 0.5), Binary::Sub, 3.0);
    SelectShape { heads, head_size, block_tokens, count, score, is_weighted: false }
}

/// Inputs are integers up to `limit`, so scores are exact, and a low limit makes many of them tie.
fn compare(rig: &Rig, shape: &SelectShape, step: &Step, limit: usize) {
    let SelectShape { heads, head_size: size, block_tokens, count, .. } = *shape;
    let mut random = Random(3);
    let mut integers =
        |count| (0..count).map(|_| random.below(2 * limit + 1) as f32 - limit as f32).collect::<Vec<_>>();
    let query = integers(step.rows.len() * heads * size);
    let keys = step.kv_cache(block_tokens, size, |_| integers(size));
    let weight = |index: usize| if shape.is_weighted { (index * 7 % 5) as f32 - 2.0 } else { 1.0 };
    let weights = Vec::from_iter((0..step.rows.len() * heads).map(weight));
    let output = vec![0x55; 8 * step.rows.len() * count];
    let operands = [bf16_bytes(&query), bf16_bytes(&keys), output, f32_bytes(&weights)];
    let output = decode(&rig.run(step, &operands)[2], i64::from_le_bytes);

    for (((&(sequence, position), query), weights), found) in
        step.rows.iter().zip(query.chunks(heads * size)).zip(weights.chunks(heads)).zip(output.chunks(count))
    {
        let score = |block: usize| {
            let key = &keys[step.token(sequence, block * block_tokens) / block_tokens * size..][..size];
            let share = |(query, &weight)| f64::from(weight) * (dot(query, key).max(0.0) * 0.5 - 3.0);
            query.chunks(size).zip(weights).map(share).sum::<f64>()
        };
        let scores: Vec<f64> = (0..(position + 1) / block_tokens).map(score).collect();
        let mut expected: Vec<i64> = (0..scores.len() as i64).collect();
        expected.sort_by(|&a, &b| scores[b as usize].total_cmp(&scores[a as usize]));
        expected.truncate(count);
        expected.sort();
        expected.resize(count, -1);
        assert_eq!(found, expected, "{shape:?} at {position} with limit {limit}");
    }
}

fn check(context: Context, shape: SelectShape, steps: &[Step]) {
    for rig in rigs(select_blocks(&context, &shape, operands())) {
        for step in steps {
            for limit in [0, 1, 100] {
                compare(&rig, &shape, step, limit);
            }
        }
    }
}

#[test]
fn decode_keeps_the_best_blocks_and_breaks_ties_downwards() {
    let context = context(true, 8, 48, 2400);
    for shape in [shape(4, 32, 4, 8), shape(4, 128, 4, 512), shape(9, 40, 3, 1)] {
        check(context, shape, &[Step::decode(context, &[0, 3, 34, 35, 1027, 2050, 2051, 2399])]);
    }
}

#[test]
fn decode_chooses_among_65536_blocks() {
    let context = context(true, 1, 256, 262_144);
    check(context, shape(1, 8, 4, 512), &[Step::decode(context, &[262_143])]);
}

#[test]
fn prefill_chooses_row_by_row() {
    let context = Context { multiprocessors: 2, ..context(false, 50, 48, 2400) };
    let steps = [(0, 1), (0, 50), (2045, 19)].map(|(start, rows)| Step::span(context, start, rows));
    for shape in [shape(4, 32, 4, 8), shape(4, 128, 4, 512), shape(3, 24, 1, 5)] {
        check(context, shape, &steps);
    }
}

#[test]
fn many_heads_share_an_mma_and_have_weights() {
    for (decode, heads, size) in [(true, 16, 32), (true, 3, 32), (false, 64, 128)] {
        let context = context(decode, 7, 48, 200);
        let step = if decode { Step::decode(context, &[3, 199]) } else { Step::span(context, 150, 7) };
        check(context, SelectShape { is_weighted: true, ..shape(heads, size, 4, 8) }, &[step]);
    }
}

#[test]
fn blocks_must_not_straddle_pages() {
    let refusal = select_blocks(&context(true, 1, 16, 64), &shape(4, 32, 3, 8), operands()).unwrap_err();
    assert!(refusal.contains("tokens of a page to be a multiple of 3"), "{refusal}");
}
