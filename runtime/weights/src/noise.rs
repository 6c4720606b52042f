//! Random planes that give well-scaled weights in any format.
//!
//! An element is `floor + (random & mask)`, so eight bytes cost one hash and any range can be made on its own. Adding
//! to a float's bits multiplies its value, so the floors of the scale planes set the size of the weights; the scheme's
//! formula is sampled to find them.

use sinter_ir::{Elem, Format, Plane, ValidValues};
use sinter_quant::{Encoding, Sign};

const SAMPLES: u64 = 512;
const REFINEMENTS: usize = 3;
/// Scales vary less in a plane with fewer elements than this, where luck would not average out.
const SMALL_PLANE: usize = 64;

/// The finaliser of SplitMix64, over a counter.
pub(crate) fn hash(seed: u64, counter: u64) -> u64 {
    let x = seed.wrapping_add(counter.wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let x = (x ^ x >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ x >> 31
}

pub(crate) fn hash_text(seed: u64, text: &str) -> u64 {
    text.bytes().fold(hash(seed, 1), |seed, byte| hash(seed, byte.into()))
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Noise {
    elem: Elem,
    mask: u32,
    floor: u32,
}

impl Noise {
    /// One noise per plane, such that the weights have a root mean square near `target`.
    pub fn calibrate(format: &Format, valid: &[ValidValues], [rows, cols]: [usize; 2], target: f32) -> Vec<Noise> {
        let scales = scale_planes(format);
        let at_gain = |doublings: f32| -> Vec<Noise> {
            let noise = |(number, plane): (usize, &Plane)| {
                let is_small = plane.rows(rows).saturating_mul(cols.div_ceil(plane.tile_cols)) < SMALL_PLANE;
                let doublings = if scales.contains(&number) { doublings } else { 0.0 };
                Noise::new(plane.elem, valid[number], number == 0, is_small, doublings)
            };
            format.planes.iter().enumerate().map(noise).collect()
        };
        let size = |doublings: f32| root_mean_square(format, &at_gain(doublings)).log2();
        // A plane that divides has a slope of -1.
        let slope = size(0.0) - size(-1.0);
        let mut doublings = 0.0;
        if slope.abs() > 0.1 {
            (0..REFINEMENTS).for_each(|_| doublings += (target.log2() - size(doublings)) / slope);
        }
        at_gain(doublings)
    }

    /// Magnitudes from `2^doublings` upwards. Elements under a byte, and integers, take every value.
    fn new(elem: Elem, valid: ValidValues, is_codes: bool, is_small: bool, doublings: f32) -> Noise {
        let Encoding { sign, exponent_bits, mantissa_bits } = elem.encoding();
        let (exp, man) = (u32::from(exponent_bits), u32::from(mantissa_bits));
        if exp == 0 || elem.bits() < 8 {
            return Noise { elem, mask: (1 << elem.bits()) - 1, floor: 0 };
        }
        let random_bits = if is_codes {
            man + 2
        } else if is_small {
            man.saturating_sub(2)
        } else {
            man + 1
        };
        let is_signed = sign != Sign::Unsigned && valid == ValidValues::Finite;
        let floor = (((1 << (exp - 1)) - 1) as f64 + doublings as f64) * (1 << man) as f64;
        let (mut floor, mut spread) = (floor, (1u32 << random_bits) - 1);
        // A scale of scales can be a subnormal f16, whose bits count steps rather than doublings.
        if exp >= 5 && floor < f64::from(1 << man) {
            let middle = (floor / f64::from(1 << man) + f64::from(man)).exp2();
            spread = spread.min((1 << (middle as u32).max(1).ilog2()) - 1);
            floor = middle - f64::from(spread) / 2.0;
        }
        let floor = (floor.round() as u32).clamp(1, elem.largest_finite() - spread);
        Noise { elem, mask: spread | u32::from(is_signed) << (elem.bits() - 1), floor }
    }

    /// Fills `out` with the plane's bytes from `start_byte` on.
    pub fn fill(&self, seed: u64, start_byte: usize, out: &mut [u8]) {
        let lanes = u64::MAX / ((1 << self.elem.bits()) - 1);
        let takes_every_value = self.mask.count_ones() as usize == self.elem.bits();
        let mask = if takes_every_value { u64::MAX } else { lanes * self.mask as u64 };
        let floor = lanes * self.floor as u64;
        let word = |index: usize| ((hash(seed, index as u64) & mask) + floor).to_le_bytes();
        let (head, body) = out.split_at_mut((start_byte.next_multiple_of(8) - start_byte).min(out.len()));
        head.copy_from_slice(&word(start_byte / 8)[start_byte % 8..][..head.len()]);
        let (first, (words, tail)) = (start_byte.div_ceil(8), body.as_chunks_mut());
        for (index, bytes) in words.iter_mut().enumerate() {
            *bytes = word(first + index);
        }
        tail.copy_from_slice(&word(first + words.len())[..tail.len()]);
    }
}

/// The planes that carry the size of the weights: scales with a wide range, or else any scales, or else the codes.
fn scale_planes(format: &Format) -> Vec<usize> {
    let with_exponent = |least: u8| -> Vec<usize> {
        let has_range = |plane: &usize| format.planes[*plane].elem.encoding().exponent_bits >= least;
        (1..format.planes.len()).filter(has_range).collect()
    };
    [with_exponent(5), with_exponent(4)].into_iter().find(|planes| !planes.is_empty()).unwrap_or(vec![0])
}

fn root_mean_square(format: &Format, planes: &[Noise]) -> f32 {
    let mut inputs = vec![0.0; planes.len()];
    let squares = (0..SAMPLES).map(|sample| {
        for (number, (input, noise)) in inputs.iter_mut().zip(planes).enumerate() {
            let bits = (hash(hash(0, number as u64), sample) as u32 & noise.mask) + noise.floor;
            *input = format.planes[number].value(bits, sample as usize);
        }
        f64::from(format.value.evaluate(&inputs)).powi(2)
    });
    (squares.sum::<f64>() / SAMPLES as f64).sqrt() as f32
}
