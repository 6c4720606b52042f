//! The kernel for 8-bit activations when there is one token, in two passes over a block.
//!
//! The first reads the records in order, so that the factors then find them in the first-level cache.

use sinter_quant::RECORD_LANES;

use super::block::{Block, Codes, Place, SUM_FLOATS};
use super::prefetch::Prefetcher;
use super::rounding::{INPUT_LINES, SCALES, STARTS, input_bytes};
use crate::simd::{Dots, MAX_LANES, vectorised};

/// The first pass, which fills the block's `dots`.
#[inline(always)]
pub(super) fn store_dots<S: Dots, const MAX_CODE: u8>(codes: impl Codes, block: &Block, ahead: &mut Prefetcher) {
    let &Block { records, inputs, first, dots, step_bytes, .. } = block;
    let (input, mut prefetcher) = (inputs[0], *ahead);
    for number in 0..records.count {
        // SAFETY: the block's pointers are as described.
        unsafe {
            let (record, input) = (records.at(number), input.add((first + number) * INPUT_LINES * MAX_LANES));
            let (x, starts) = (input_bytes::<S>(input), S::load_fours(input.add(STARTS)));
            for lane in (0..RECORD_LANES).step_by(S::LANES) {
                prefetcher.advance(step_bytes);
                let (at, dots) = (Place { record, number, lane }, dots.add(number * SUM_FLOATS + lane));
                let [low, high] = [codes.half(at, 0), codes.half(at, 1)];
                starts.add_dots::<MAX_CODE>(low, x).store(dots);
                starts.add_dots::<MAX_CODE>(high, x).store(dots.add(RECORD_LANES));
            }
        }
    }
    *ahead = prefetcher;
}

vectorised! {
    /// The second pass, which adds to the sums with the same rounding as a batch's kernel.
    fn add_scaled<S>(block: &Block) {
        let &Block { records, spread, scales, inputs, first, sums, dots, .. } = block;
        let (input, record_values) = (inputs[0], spread.record_values());
        for (vector, [low, high]) in spread.picks.iter().enumerate() {
            let (lane, picks) = (vector * S::LANES, [(low.0, low.1.load::<S>()), (high.0, high.1.load())]);
            // SAFETY: the block's pointers are as described, and `Spread` keeps each vector of scales within a run.
            unsafe {
                let mut own = [S::load(sums.add(lane)), S::load(sums.add(RECORD_LANES + lane))];
                for record in 0..records.count {
                    let x = S::load_fours(input.add((first + record) * INPUT_LINES * MAX_LANES + SCALES));
                    for (half, (first_value, places)) in picks.into_iter().enumerate() {
                        let scales = scales.add(record * record_values + first_value);
                        // With a scale for each lane there is nothing to permute, which takes Zen 3 two cycles.
                        let scales = if spread.groups == 4 { S::load(scales) } else { places.pick(scales) }.mul(x);
                        let dots = S::load(dots.add(record * SUM_FLOATS + half * RECORD_LANES + lane));
                        own[half] = dots.integer_value().mul_add(scales, own[half]);
                    }
                }
                own[0].store(sums.add(lane));
                own[1].store(sums.add(RECORD_LANES + lane));
            }
        }
    }
}
