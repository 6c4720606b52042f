//! What a KV cache of 8-bit floats makes of a row.

use crate::interpreter::Row;

/// E4M3 has three bits of mantissa. Its normal numbers go from 2^-6 to 448.
const MANTISSA_BITS: f64 = 3.0;
const MIN_EXPONENT: f64 = -6.0;
const LARGEST: f64 = 448.0;

/// An element that rounds the other way is off by a whole step, and sums take the root of the sum of squares. Twice the
/// step covers four such elements with one sign, however few others are in doubt.
const STEP_MARGIN: f64 = 2.0;

fn nearest(x: f64) -> f64 {
    let x = x.clamp(-LARGEST, LARGEST);
    let step = (x.abs().log2().floor().max(MIN_EXPONENT) - MANTISSA_BITS).exp2();
    (x / step).round_ties_even() * step
}

/// An element stays in doubt only if its error bound reaches numbers that round to something else.
pub(super) fn rounded(row: &Row) -> Row {
    let element = |(i, &x): (usize, &f32)| {
        let (x, error_bound) = (f64::from(x), row.error_bound_at(i));
        let [low, kept, high] = [x - error_bound, x, x + error_bound].map(nearest);
        (kept, STEP_MARGIN * (high - kept).max(kept - low))
    };
    Row::from_floats(&Vec::from_iter(row.floats().iter().enumerate().map(element)))
}
