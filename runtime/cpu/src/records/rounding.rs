//! Rounds an input to signed bytes. Each 16 neighbouring values, which are a lane's, share a scale.

use sinter_quant::{LANE_COLS, RECORD_COLS};

use super::factors::Spread;
use crate::simd::{Line, MAX_LANES, Simd, bits, vectorised};

/// A token's input for a record, which is eight words for each of the four lanes of a row, as `[word][lane]`: four of
/// bytes, the two below, and the sums that the offsets multiply.
pub(super) const INPUT_LINES: usize = 2;
/// Integers: the sum of the bytes, times the negated zero point.
pub(super) const STARTS: usize = 16;
pub(super) const SCALES: usize = 20;
/// A smaller largest input counts as this, so that its reciprocal is finite.
const LEAST_RANGE: f32 = 1e-30;
/// Adding this to a small float leaves the nearest integer in the low bits of the mantissa.
const ROUND: f32 = 12_582_912.0;

/// What the form of an input takes from the codes that it meets.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Arrangement {
    /// The column of each of a lane's decoded bytes.
    pub(super) columns: [u8; LANE_COLS],
    /// A code's value is `(byte - zero) * unit`.
    pub(super) zero: f32,
    pub(super) unit: f32,
}

/// # Safety
/// `input` is a token's, for one record.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused))]
#[inline(always)]
pub(super) unsafe fn input_bytes<S: Simd>(input: *const f32) -> [S; 4] {
    // SAFETY: it starts with four words of bytes for each of a row's lanes.
    unsafe {
        [S::load_fours(input), S::load_fours(input.add(4)), S::load_fours(input.add(8)), S::load_fours(input.add(12))]
    }
}

/// Lane `i` of vector `col` gets `x[16 * i + col]`.
#[inline(always)]
fn transpose<S: Simd>(x: &[f32]) -> [S; LANE_COLS] {
    assert_eq!(x.len(), LANE_COLS * S::LANES);
    let (mut fourths, mut cols) = ([[S::splat(0.0); 4]; 4], [S::splat(0.0); LANE_COLS]);
    // SAFETY: each load takes four vectors, of `x` or of one of `fourths`.
    unsafe {
        for (at, x) in x.chunks_exact(4 * S::LANES).enumerate() {
            for (first, fourth) in fourths.iter_mut().enumerate() {
                fourth[at] = S::load_every(x.as_ptr(), 4, first, None);
            }
        }
        for (low, fourth) in fourths.iter().enumerate() {
            for high in 0..4 {
                cols[4 * high + low] = S::load_every(fourth.as_ptr().cast(), 4, high, None);
            }
        }
    }
    cols
}

/// The eight words of each lane, with the last two as its own sums.
#[inline(always)]
fn round<S: Simd>(arrangement: &Arrangement, runs: usize, mut cols: [S; LANE_COLS]) -> [S; 8] {
    let (one, round, sign) = (S::splat(1.0), S::splat(ROUND), bits::<S>(1 << 31));
    // `poison` is NaN if an input is not finite, and takes that to every sum.
    let (mut negated_range, mut poison) = (S::splat(-LEAST_RANGE), S::splat(0.0));
    for x in cols {
        negated_range = negated_range.min(sign.select(sign, x));
        poison = x.mul_add(S::splat(0.0), poison);
    }
    let (scale, inverse) = (negated_range.mul_add(S::splat(-1.0 / 127.0), poison), S::splat(-127.0).div(negated_range));
    let mut eights = [S::splat(0.0); 2];
    for (col, x) in cols.iter_mut().enumerate() {
        *x = x.mul_add(inverse, round);
        eights[col / 8] = round.mul_add(S::splat(-1.0), *x).mul_add(one, eights[col / 8]);
    }
    let mut words = [bits::<S>(0); 8];
    for (at, &col) in arrangement.columns.iter().enumerate() {
        let byte = cols[usize::from(col) % LANE_COLS].and(bits(0xFF));
        words[at / 4] = words[at / 4].xor(byte.shift_left(bits(at as u32 % 4 * 8)));
    }
    let all = eights[0].mul_add(one, eights[1]);
    words[STARTS / 4] =
        all.mul_add(S::splat(-arrangement.zero), round).add_integers(bits(ROUND.to_bits().wrapping_neg()));
    words[SCALES / 4] = scale.mul(S::splat(arrangement.unit));
    (words[6], words[7]) = (scale.mul(if runs == 1 { all } else { eights[0] }), scale.mul(eights[1]));
    words
}

vectorised! {
    /// Fills `INPUT_LINES` of `out` for each record.
    fn arrange<S>(arrangement: &Arrangement, spread: &Spread, x: &[f32], out: &mut [Line]) {
        let (len, mut padded) = (LANE_COLS * S::LANES, [0.0; LANE_COLS * MAX_LANES]);
        for (mut x, out) in x.chunks(len).zip(out.as_chunks_mut::<INPUT_LINES>().0.chunks_mut(len / RECORD_COLS)) {
            if x.len() < len {
                padded[..x.len()].copy_from_slice(x);
                x = &padded[..len];
            }
            let mut words = [Line::default(); 8];
            for (word, line) in round(arrangement, spread.runs, transpose::<S>(x)).into_iter().zip(&mut words) {
                // SAFETY: no vector is longer than a line.
                unsafe { word.store(line.0.as_mut_ptr()) }
            }
            for (record, out) in out.iter_mut().enumerate() {
                for (word, line) in words.iter().enumerate() {
                    let four = line.0.as_chunks::<4>().0[record];
                    out[word / 4].0.as_chunks_mut().0[word % 4] = if word < 6 { four } else { Spread::group_sums(spread.groups, four) };
                }
            }
        }
    }
}
