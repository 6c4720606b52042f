use sinter_lowering::schedule::{AttentionShape, BlockShape, Context, WindowShape, attention};

use crate::rig::*;

pub fn shape(heads: usize, kv_heads: usize, head_size: usize, blocks: Option<(usize, usize)>) -> AttentionShape {
    let blocks = blocks.map(|(block_tokens, count)| BlockShape { block_tokens, count });
    AttentionShape { blocks, ..AttentionShape::plain(heads, kv_heads, head_size, 1.0 / (head_size as f32).sqrt()) }
}

pub fn windowed(tokens: usize, shape: AttentionShape) -> AttentionShape {
    AttentionShape { window: Some(WindowShape { tokens, ring_entries: tokens + 2 }), ..shape }
}

pub fn latent(value_size: usize, shape: AttentionShape) -> AttentionShape {
    AttentionShape { value_size, is_latent: true, ..shape }
}

pub fn with_sinks(shape: AttentionShape) -> AttentionShape {
    AttentionShape { has_sinks: true, ..shape }
}

/// A window, and the summaries of `count` blocks, or with 0 of all.
pub fn summarised(heads: usize, size: usize, window: usize, blocks: (usize, usize)) -> AttentionShape {
    let shape = with_sinks(windowed(window, latent(size, shape(heads, 1, size, Some(blocks)))));
    AttentionShape { has_summaries: true, ..shape }
}

/// A random selection for a row, and the positions of the tokens and the numbers of the summaries that it then sees.
fn select(random: &mut Random, shape: &AttentionShape, position: usize) -> (Vec<i64>, Vec<usize>, Vec<usize>) {
    let recent = shape.window.map_or(0, |window| (position + 1).saturating_sub(window.tokens))..=position;
    let Some(BlockShape { block_tokens, count }) = shape.blocks else { return (vec![-1], recent.collect(), vec![]) };
    let complete = (position + 1) / block_tokens;
    let mut chosen = random.permutation(complete);
    chosen.truncate(if count == 0 { complete } else { count });
    chosen.sort();
    let listed = (0..count.max(1)).map(|index| chosen.get(index).map_or(-1, |&block| block as i64)).collect();
    if shape.has_summaries {
        return (listed, recent.collect(), chosen);
    }
    let in_blocks = chosen.iter().flat_map(|block| block * block_tokens..(block + 1) * block_tokens);
    (listed, in_blocks.chain(complete * block_tokens..=position).collect(), vec![])
}

/// With `counting`, all scores are equal and values are one-hot, so that one key too few or too many shows.
fn compare(rig: &Rig, shape: &AttentionShape, step: &Step, counting: bool) {
    let AttentionShape { heads, kv_heads, head_size, value_size, .. } = *shape;
    let (random, rows) = (&mut Random(2), step.rows.len());
    let query = random.values(rows * heads * head_size, if counting { 0.0 } else { 8.0 });
    let sinks = random.values(rows * heads, if shape.has_sinks { 4.0 } else { 0.0 });
    let selections = Vec::from_iter(step.rows.iter().map(|row| select(random, shape, row.1)));
    let selected = selections.iter().flat_map(|own| &own.0).flat_map(|block| block.to_le_bytes()).collect();
    let mut entries = |stride, size: usize, one_hot: usize| {
        step.kv_cache(stride, kv_heads * size, |position| match counting {
            true => (0..kv_heads * size).map(|column| f32::from(column % size == position % one_hot)).collect(),
            false => random.values(kv_heads * size, 1.0),
        })
    };
    let block_tokens = shape.blocks.map_or(1, |blocks| blocks.block_tokens);
    let keys = entries(1, head_size, value_size);
    let summaries = if shape.has_summaries { entries(block_tokens, head_size, value_size) } else { vec![0.0; 8] };
    let (values, value_stride) =
        if shape.is_latent { (keys.clone(), head_size) } else { (entries(1, value_size, value_size), value_size) };

    let [[cached_keys, step_keys], [cached_values, step_values]] =
        [(&keys, head_size), (&values, value_stride)].map(|(paged, size)| match shape.window {
            Some(window) => step.in_rings(paged, kv_heads * size, window).map(|part| bf16_bytes(&part)),
            None => [bf16_bytes(paged), poison(16)],
        });
    let (output, sink_bytes) = (poison(2 * rows * heads * value_size), f32_bytes(&sinks));
    let [query_bytes, summary_bytes] = [&query, &summaries].map(|floats| bf16_bytes(floats));
    let operands =
        [query_bytes, cached_keys, cached_values, output, selected, sink_bytes, summary_bytes, step_keys, step_values];
    let output = bf16_values(&rig.run(step, &operands)[3]);

    // Summaries follow the tokens, as both keys and values.
    let first_summary = keys.len() / (kv_heads * head_size);
    let tokens = |row: usize| {
        let (sequence, (_, positions, blocks)) = (step.rows[row].0, &selections[row]);
        let summary = |block: &usize| first_summary + step.token(sequence, block * block_tokens) / block_tokens;
        positions.iter().map(|&position| step.token(sequence, position)).chain(blocks.iter().map(summary)).collect()
    };
    let [keys, values] = [keys, values].map(|all| [all, summaries.clone()].concat());
    assert_attends(shape, [&query, &keys, &values, &sinks], &output, tokens);
}

/// `seen` gives the places among `keys` and `values` of the tokens that a row sees.
pub fn assert_attends(
    shape: &AttentionShape,
    [query, keys, values, sinks]: [&[f32]; 4],
    output: &[f64],
    seen: impl Fn(usize) -> Vec<usize>,
) {
    let AttentionShape { heads, kv_heads, head_size, value_size, scale, .. } = *shape;
    let value_stride = if shape.is_latent { head_size } else { value_size };
    for (index, (query, output)) in query.chunks(head_size).zip(output.chunks(value_size)).enumerate() {
        let (row, head) = (index / heads, index % heads);
        let mut total = if shape.has_sinks { f64::from(sinks[index]).exp() } else { 0.0 };
        let (mut sums, mut magnitudes) = (vec![0.0; value_size], vec![0.0; value_size]);
        for token in seen(row) {
            let entry = token * kv_heads + head / (heads / kv_heads);
            let logit = dot(query, &keys[entry * head_size..][..head_size]) * f64::from(scale);
            let weight = shape.soft_cap.map(f64::from).map_or(logit, |cap| cap * (logit / cap).tanh()).exp();
            total += weight;
            for ((sum, magnitude), &value) in sums.iter_mut().zip(&mut magnitudes).zip(&values[entry * value_stride..])
            {
                *sum += weight * f64::from(value);
                *magnitude += weight * f64::from(value.abs());
            }
        }
        for (column, found) in output.iter().enumerate() {
            // The weights, each split's mean and the output are rounded.
            let (expected, tolerance) = (sums[column] / total, 3.0 * BF16_ROUNDOFF * magnitudes[column] / total);
            let place = (row, head, column);
            assert!((found - expected).abs() <= tolerance, "{shape:?} at {place:?}: {found}, not {expected}");
        }
    }
}

fn check(context: Context, shape: AttentionShape, steps: &[Step]) {
    let [plain, with_wgmma] = [false, true].map(|wgmma| attention(&Context { wgmma, ..context }, &shape, operands()));
    let mut all = rigs(plain);
    let (kernels, _) = sinter_codegen::emit_launches(&with_wgmma.as_ref().unwrap().launches);
    if kernels[0].text.contains("WGMMA = 1;") {
        all.extend(rigs_for(with_wgmma, true));
    }
    for rig in all {
        for step in steps {
            compare(&rig, &shape, step, false);
            compare(&rig, &shape, step, true);
        }
    }
}

#[test]
fn decode_attends_to_every_earlier_token() {
    let context = context(true, 8, 24, 700);
    for shape in [shape(9, 3, 64, None), shape(16, 2, 256, None), shape(20, 1, 72, None), shape(2, 2, 8, None)] {
        check(context, shape, &[Step::decode(context, &[0, 1, 63, 64, 127, 128, 300, 699])]);
    }
    check(context, shape(2, 1, 136, None), &[Step::decode(context, &[8, 95, 96, 699])]);
}

#[test]
fn decode_spans_long_lists_and_many_splits() {
    for multiprocessors in [1, 2, 132] {
        let context = Context { multiprocessors, ..context(true, 2, 64, 5400) };
        check(context, shape(3, 1, 128, None), &[Step::decode(context, &[5300, 1200])]);
    }
}

#[test]
fn decode_attends_to_selected_blocks_and_the_tail() {
    let context = context(true, 8, 48, 900);
    for shape in [shape(4, 2, 64, Some((4, 8))), shape(24, 2, 256, Some((4, 32))), shape(3, 1, 32, Some((3, 70)))] {
        check(context, shape, &[Step::decode(context, &[0, 3, 34, 35, 130, 131, 500, 899])]);
    }
}

#[test]
fn prefill_is_causal_from_any_start() {
    let context = context(false, 140, 24, 300);
    let steps = [(0, 1), (0, 65), (63, 2), (157, 43)].map(|(start, rows)| Step::span(context, start, rows));
    for shape in [shape(9, 3, 64, None), shape(8, 1, 256, None), shape(20, 1, 72, None)] {
        check(context, shape, &steps);
    }
    check(context, shape(2, 2, 8, None), &[Step::span(context, 31, 140)]);
}

#[test]
fn prefill_masks_early_rows_and_gathers_later_ones() {
    let context = context(false, 100, 120, 1000);
    // The second number is the first position that gathers.
    for (shape, edge) in [
        (shape(4, 2, 64, Some((4, 8))), 768),
        (shape(24, 2, 256, Some((4, 8))), 128),
        (shape(18, 1, 40, Some((3, 5))), 64),
        (shape(6, 1, 32, Some((40, 2))), 640),
    ] {
        let (kernels, _) = sinter_codegen::emit_launches(&attention(&context, &shape, operands()).unwrap().launches);
        assert!(kernels[1].text.contains(&format!("FIRST_POSITION = {edge};")));
        check(
            context,
            shape,
            &[(0, 45), (edge - 13, 20), (990, 5)].map(|(start, rows)| Step::span(context, start, rows)),
        );
    }
}

#[test]
fn a_short_prefill_splits_its_keys() {
    let context = Context { multiprocessors: 24, ..context(false, 40, 64, 1400) };
    let steps = [(256, 1), (700, 40), (1390, 3)].map(|(start, rows)| Step::span(context, start, rows));
    // With one block of 40 tokens selected, some splits see no key at all.
    for shape in [shape(8, 1, 256, None), shape(6, 2, 72, None), shape(2, 2, 32, Some((40, 1)))] {
        check(context, shape, &steps);
    }
}

fn capped(shape: AttentionShape) -> AttentionShape {
    AttentionShape { soft_cap: Some(1.5), ..shape }
}

#[test]
fn decode_has_windows_sinks_and_caps() {
    let context = Context { multiprocessors: 12, ..context(true, 8, 64, 700) };
    for shape in
        [with_sinks(windowed(128, shape(16, 2, 64, None))), capped(with_sinks(windowed(300, shape(10, 1, 72, None))))]
    {
        check(context, shape, &[Step::decode(context, &[0, 126, 127, 128, 130, 299, 302, 699])]);
    }
}

#[test]
fn prefill_has_windows_sinks_and_caps() {
    let context = Context { multiprocessors: 12, ..context(false, 100, 64, 700) };
    let steps = [(0, 45), (3, 100), (290, 20), (650, 3)].map(|(start, rows)| Step::span(context, start, rows));
    for shape in [
        with_sinks(windowed(5, shape(2, 2, 32, None))),
        capped(with_sinks(windowed(300, shape(3, 1, 136, None)))),
        capped(with_sinks(shape(18, 1, 16, Some((3, 5))))),
    ] {
        check(context, shape, &steps);
    }
}

#[test]
fn decode_slices_wide_and_latent_heads() {
    let context = Context { multiprocessors: 40, ..context(true, 4, 48, 1000) };
    for shape in [
        latent(512, shape(40, 1, 576, None)),
        capped(with_sinks(shape(4, 2, 512, None))),
        windowed(70, AttentionShape { value_size: 24, ..shape(2, 2, 72, None) }),
        latent(32, shape(20, 1, 40, Some((3, 30)))),
        summarised(3, 64, 20, (4, 40)),
    ] {
        check(context, shape, &[Step::decode(context, &[0, 32, 95, if shape.heads == 40 { 300 } else { 999 }])]);
    }
}

#[test]
fn prefill_slices_wide_and_latent_heads() {
    let context = context(false, 20, 48, 300);
    let steps = [(0, 20), (31, 2), (280, 7)].map(|(start, rows)| Step::span(context, start, rows));
    for shape in [
        latent(512, shape(5, 1, 576, None)),
        capped(with_sinks(windowed(9, shape(4, 2, 264, None)))),
        AttentionShape { value_size: 128, ..shape(7, 1, 192, None) },
        latent(32, shape(20, 1, 40, Some((1, 33)))),
        summarised(70, 16, 6, (4, 9)),
        summarised(2, 272, 12, (8, 0)),
    ] {
        check(context, shape, &steps);
    }
}

#[test]
fn impossible_shapes_are_refused() {
    let refusal = |shape| attention(&context(true, 1, 16, 64), &shape, operands()).unwrap_err();
    assert!(refusal(shape(4, 2, 20, None)).contains("multiple of 8 up to 576, not 20"));
    assert!(refusal(shape(4, 2, 576, None)).contains("value size to be a multiple of 8 up to 512, not 576"));
    assert!(refusal(shape(5, 2, 64, None)).contains("query heads"));
    assert!(refusal(shape(4, 0, 64, None)).contains("key and value heads"));
    assert!(refusal(AttentionShape { scale: f32::NAN, ..shape(4, 2, 64, None) }).contains("finite"));
}
