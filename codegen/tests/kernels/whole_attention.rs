use sinter_lowering::schedule::{AttentionShape, Context, whole_attention};

use crate::attention::assert_attends;
use crate::rig::*;

/// With `counting`, all scores are equal and values are one-hot, so that one key too few or too many shows.
fn compare(rig: &Rig, shape: &AttentionShape, step: &Step, counting: bool) {
    let AttentionShape { heads, kv_heads, head_size: size, .. } = *shape;
    let (random, rows, width) = (&mut Random(3), step.rows.len(), kv_heads * size);
    let query = random.values(rows * heads * size, if counting { 0.0 } else { 8.0 });
    let keys = random.values(rows * width, 1.0);
    let values = match counting {
        true => (0..rows * width).map(|at| f32::from(at % size == at / width % size)).collect(),
        false => random.values(rows * width, 1.0),
    };
    let operands = [bf16_bytes(&query), bf16_bytes(&keys), bf16_bytes(&values), poison(2 * query.len())];
    let output = bf16_values(&rig.run(step, &operands)[3]);
    assert_attends(shape, [&query, &keys, &values, &[]], &output, |_| (0..rows).collect());
}

#[test]
fn every_row_attends_to_every_row_of_the_step() {
    let context = context(false, 600, 64, 600);
    for (heads, kv_heads, head_size, lengths) in [(2, 1, 72, &[1, 128, 530][..]), (3, 3, 8, &[65]), (1, 1, 128, &[200])]
    {
        let shape = AttentionShape::plain(heads, kv_heads, head_size, (head_size as f32).powf(-0.5));
        for wgmma in [false, true] {
            let op = whole_attention(&Context { wgmma, ..context }, &shape, operands());
            for rig in rigs_for(op, wgmma) {
                for step in lengths.iter().map(|&rows| Step::span(context, 0, rows)) {
                    compare(&rig, &shape, &step, false);
                    compare(&rig, &shape, &step, true);
                }
            }
        }
    }
}
