use sinter_lowering::schedule::{DeltaShape, delta_chunks};

use crate::rig::*;

/// The state, the error, both triangular factors, the delta and the output are each rounded once.
const TOLERANCE: f64 = 6.0 * BF16_ROUNDOFF;

pub const PLAIN: DeltaShape = DeltaShape {
    key_heads: 16,
    heads: 48,
    key_size: 128,
    value_size: 128,
    tiled: false,
    has_delta: true,
    channel_decay: false,
};

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

/// Each row is within the tolerance of its own length or of the typical length, as its terms may cancel.
fn assert_rows_close(found: &[f64], expected: &[f64], size: usize, what: &str) {
    let typical = norm(expected.iter().copied()) / ((expected.len() / size) as f64).sqrt();
    for (row, (found, expected)) in found.chunks(size).zip(expected.chunks(size)).enumerate() {
        let error = norm(found.iter().zip(expected).map(|(found, expected)| found - expected));
        let length = norm(expected.iter().copied()).max(typical);
        assert!(error <= TOLERANCE * length, "{what}, row {row}: off by {error} in {length}");
    }
}

fn compare(rig: &Rig, shape: &DeltaShape, step: &Step) {
    let DeltaShape { key_heads, heads, key_size, value_size, tiled, has_delta, .. } = *shape;
    let decays = shape.decays();
    let (rows, start) = (step.rows.len(), step.rows[0].1);
    let random = &mut Random(4);
    // The offset makes keys overlap, so that a chunk's matrix is far from the identity.
    let mut unit_vector = |_| {
        let vector: Vec<f32> = (0..key_size).map(|_| random.signed() + 0.5).collect();
        let length = dot(&vector, &vector).sqrt() as f32;
        vector.into_iter().map(move |element| cut_to_bf16(element / length))
    };
    let query: Vec<f32> = (0..rows * key_heads).flat_map(&mut unit_vector).collect();
    let key: Vec<f32> = (0..rows * key_heads).flat_map(&mut unit_vector).collect();
    let value = random.values(rows * heads * value_size, 1.0);
    let beta: Vec<f32> = (0..rows * heads).map(|_| random.signed().abs()).collect();
    let rate = |index: usize| {
        if index == 37 * heads * decays { 1e30 } else { [0.1, 0.001, 20.0][index % (heads * decays) % 3] }
    };
    let log_decay: Vec<f32> = (0..rows * heads * decays).map(|index| -random.signed().abs() * rate(index)).collect();
    let elements = heads * key_size * value_size;
    let before = if start == 0 { vec![f32::NAN; elements] } else { random.values(elements, 0.5) };

    let other_sequence = poison(4 * elements);
    let mut operands = [&query, &key, &value].map(|values| bf16_bytes(values)).to_vec();
    operands.extend([f32_bytes(&beta), f32_bytes(&log_decay), [other_sequence.clone(), f32_bytes(&before)].concat()]);
    operands.push(poison(2 * value.len()));
    let after = rig.run(step, &operands);

    let mut states: Vec<f64> = before.iter().map(|&element| if start == 0 { 0.0 } else { element.into() }).collect();
    let mut output = Vec::new();
    for index in 0..rows * heads {
        let state = &mut states[index % heads * key_size * value_size..][..key_size * value_size];
        let key_head = if tiled { index / heads * key_heads + index % key_heads } else { index / (heads / key_heads) };
        let [query, key] = [&query, &key].map(|all| &all[key_head * key_size..][..key_size]);
        for (at, element) in state.iter_mut().enumerate() {
            *element *= f64::from(log_decay[index * decays + at / value_size % decays]).exp();
        }
        for column in 0..value_size {
            let read = |state: &[f64], vector: &[f32]| -> f64 {
                vector.iter().enumerate().map(|(row, &x)| f64::from(x) * state[row * value_size + column]).sum()
            };
            let recalled = if has_delta { read(state, key) } else { 0.0 };
            let delta = f64::from(beta[index]) * (f64::from(value[index * value_size + column]) - recalled);
            for (row, &x) in key.iter().enumerate() {
                state[row * value_size + column] += f64::from(x) * delta;
            }
            output.push(read(state, query));
        }
    }
    let what = format!("{shape:?}, {rows} rows from {start}");
    assert_rows_close(&bf16_values(&after[6]), &output, value_size, &format!("the output of {what}"));
    let (untouched, state) = after[5].split_at(4 * elements);
    let state = decode(state, |bytes| f64::from(f32::from_le_bytes(bytes)));
    assert_rows_close(&state, &states, value_size, &format!("the state of {what}"));
    assert!(untouched == other_sequence);
}

#[test]
fn chunks_agree_with_the_recurrence() {
    let context = context(false, 200, 16, 400);
    for (key_heads, heads, key_size, value_size, tiled) in
        [(2, 6, 32, 32, false), (1, 3, 128, 128, false), (1, 1, 48, 80, false), (2, 4, 256, 48, true)]
    {
        let shape = DeltaShape { key_heads, heads, key_size, value_size, tiled, ..PLAIN };
        for rig in rigs(delta_chunks(&context, &shape, operands())) {
            for (start, rows) in [(0, 1), (5, 1), (0, 32), (7, 33), (100, 200)] {
                compare(&rig, &shape, &Step::span(context, start, rows));
            }
        }
    }
}

#[test]
fn chunks_agree_with_decay_by_channel_and_without_the_delta_term() {
    let context = context(false, 100, 16, 400);
    for (key_size, value_size, channel_decay, has_delta) in
        [(128, 64, true, true), (48, 80, false, false), (192, 16, true, false)]
    {
        let shape = DeltaShape { key_heads: 1, heads: 2, key_size, value_size, channel_decay, has_delta, ..PLAIN };
        for rig in rigs(delta_chunks(&context, &shape, operands())) {
            for (start, rows) in [(0, 1), (7, 33), (100, 100)] {
                compare(&rig, &shape, &Step::span(context, start, rows));
            }
        }
    }
}

#[test]
fn impossible_shapes_are_refused() {
    let shape = DeltaShape { key_heads: 2, heads: 6, key_size: 24, value_size: 32, ..PLAIN };
    assert!(
        delta_chunks(&context(false, 8, 16, 64), &shape, operands())
            .unwrap_err()
            .contains("key size to be a multiple of 16")
    );
    assert!(delta_chunks(&context(true, 8, 16, 64), &shape, operands()).unwrap_err().contains("cannot decode"));
}
