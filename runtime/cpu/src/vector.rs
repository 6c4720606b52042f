//! Vector loops over f32 slices.

use crate::simd::{Simd, vectorised};

/// Within 2 ulp, and free of branches and calls, so that loops over it vectorise.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the mantissa.
    const ROUND: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let x = x.clamp(-104.0, 89.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUND;
    let power = (shifted.to_bits() as i32).wrapping_sub(ROUND.to_bits() as i32);
    let rest = x - (shifted - ROUND) * LN_2_HIGH - (shifted - ROUND) * LN_2_LOW;
    let mut series = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + coefficient;
    }
    // Two factors, so that each is a normal number even where the result is not.
    let two_to = |power: i32| f32::from_bits((power.wrapping_add(127) as u32) << 23);
    series * two_to(power >> 1) * two_to(power.wrapping_sub(power >> 1))
}

#[inline(always)]
pub(crate) fn fold_lanes(values: &[f32], identity: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, tail) = values.as_chunks::<16>();
    let mut lanes = [identity; 16];
    for chunk in chunks {
        for (lane, &value) in lanes.iter_mut().zip(chunk) {
            *lane = combine(*lane, value);
        }
    }
    let used = if chunks.is_empty() { 0 } else { lanes.len() };
    lanes[..used].iter().chain(tail).fold(identity, |total, &value| combine(total, value))
}

vectorised! {
    /// `out[i]` is the dot product of `x` with row `i` of `rows`.
    fn dot_rows<S>(x: &[f32], rows: &[f32], out: &mut [f32]) {
        let whole = x.len() / S::LANES * S::LANES;
        for (row, out) in rows.chunks_exact(x.len()).zip(out) {
            let mut sum = S::splat(0.0);
            for at in (0..whole).step_by(S::LANES) {
                // SAFETY: both slices have `whole` elements or more.
                sum = unsafe { S::load(x.as_ptr().add(at)).mul_add(S::load(row.as_ptr().add(at)), sum) };
            }
            *out = sum.sum() + x[whole..].iter().zip(&row[whole..]).map(|(a, b)| a * b).sum::<f32>();
        }
    }
}

/// Covers the columns of `add_rows` from `from` on, `N` vectors at a time, and returns where it stopped.
#[inline(always)]
fn add_row_columns<S: Simd, const N: usize>(weights: &[f32], rows: &[f32], out: &mut [f32], mut from: usize) -> usize {
    while from + N * S::LANES <= out.len() {
        // SAFETY: `out` and each row have `N` vectors from `from` on.
        unsafe {
            let mut sums = [S::splat(0.0); N];
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = S::load(out.as_ptr().add(from + index * S::LANES));
            }
            for (row, &weight) in rows.chunks_exact(out.len()).zip(weights) {
                for (index, sum) in sums.iter_mut().enumerate() {
                    *sum = S::load(row.as_ptr().add(from + index * S::LANES)).mul_add(S::splat(weight), *sum);
                }
            }
            for (index, sum) in sums.iter().enumerate() {
                sum.store(out.as_mut_ptr().add(from + index * S::LANES));
            }
        }
        from += N * S::LANES;
    }
    from
}

vectorised! {
    /// Adds `weights[i]` times row `i` of `rows` to `out`.
    fn add_rows<S>(weights: &[f32], rows: &[f32], out: &mut [f32]) {
        let done = add_row_columns::<S, 8>(weights, rows, out, 0);
        let done = add_row_columns::<S, 4>(weights, rows, out, done);
        let done = add_row_columns::<S, 1>(weights, rows, out, done);
        if done < out.len() {
            for (row, weight) in rows.chunks_exact(out.len()).zip(weights) {
                out[done..].iter_mut().zip(&row[done..]).for_each(|(out, value)| *out += weight * value);
            }
        }
    }
}

vectorised! {
    /// Row `i` of `rows` becomes `decays[i]` times itself, plus `weights[i]` times `x`.
    fn decay_and_add_outer<S>(rows: &mut [f32], decays: &[f32], weights: &[f32], x: &[f32]) {
        for (row, (&decay, &weight)) in rows.chunks_exact_mut(x.len()).zip(decays.iter().zip(weights)) {
            for (value, x) in row.iter_mut().zip(x) {
                *value = *value * decay + weight * x;
            }
        }
    }
}

vectorised! {
    /// Turns scores into softmax weights that are not yet normalised, and returns their sum.
    fn exponentiate<S>(scores: &mut [f32], scale: f32) -> f32 {
        scores.iter_mut().for_each(|score| *score *= scale);
        let largest = fold_lanes(scores, f32::NEG_INFINITY, f32::max);
        for score in scores.iter_mut() {
            *score = exp(*score - largest);
        }
        fold_lanes(scores, 0.0, |a, b| a + b)
    }
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_is_accurate_and_keeps_its_limits() {
        for step in -8700..8800 {
            let x = step as f32 / 100.0;
            let exact = f64::from(x).exp();
            assert!((f64::from(exp(x)) - exact).abs() <= 2.0 * f64::from(f32::EPSILON) * exact, "{x}");
        }
        assert_eq!([exp(f32::NEG_INFINITY), exp(0.0), exp(90.0)], [0.0, 1.0, f32::INFINITY]);
        assert!(exp(f32::NAN).is_nan());
    }
}
