//! Rounds floats to the elements of a type.

use crate::{Elem, Encoding, Sign, write_bits};

/// Rounds to the nearest element, with ties to even, but up to a power of two, so that such a scale clips nothing.
/// Values out of range saturate, and NaN, which is the 0 / 0 of an empty tile, becomes 0. `out` starts as zeros.
pub fn narrow(elem: Elem, is_positive: bool, values: &[f32], out: &mut [u8]) {
    let largest = elem.value(elem.largest_finite());
    let Encoding { sign, exponent_bits: exp, mantissa_bits: man } = elem.encoding();
    let least = match sign {
        // The smallest normal number, whose products with other scales need not vanish.
        Sign::Magnitude if is_positive => elem.value(1 << man),
        Sign::Magnitude => -largest,
        Sign::TwosComplement if !is_positive => -largest - 1.0,
        _ => elem.value(u32::from(is_positive)),
    };
    let clamp = |x: f32| {
        let x = if x.is_nan() { 0.0 } else { x };
        let x = if x > largest { largest } else { x };
        if x < least { least } else { x }
    };
    // Adding 2^23 times a step leaves the number of steps, rounded, in the low bits.
    let steps = |x: f32, step: f32| (x + step * 8_388_608.0).to_bits() & 0x7F_FFFF;
    match sign {
        Sign::Magnitude if elem == Elem::F32 => pack(elem, values, out, |x| clamp(x).to_bits()),
        Sign::Magnitude => {
            let (rebias, dropped) = (rebias(exp, man), 23 - u32::from(man));
            let (step, min_normal) = (elem.value(1), elem.value(1 << man));
            pack(elem, values, out, |x| {
                let (sign, magnitude) = (clamp(x).to_bits() >> 31, clamp(x).abs());
                let bits = magnitude.to_bits();
                let normal =
                    ((bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped).wrapping_sub(rebias);
                let code = if magnitude < min_normal { steps(magnitude, step) } else { normal };
                code | sign << (exp + man)
            })
        }
        Sign::Unsigned if exp == 0 => pack(elem, values, out, |x| steps(clamp(x), 1.0)),
        Sign::TwosComplement => {
            pack(elem, values, out, |x| clamp(x).round_ties_even() as i32 as u32 & ((2 << man) - 1))
        }
        Sign::Unsigned => {
            pack(elem, values, out, |x| if clamp(x) <= least { 0 } else { clamp(x).to_bits().div_ceil(1 << 23) })
        }
    }
}

/// What turns the magnitude bits of a normal number into the top bits of an f32.
fn rebias(exp: u8, man: u8) -> u32 {
    (128 - (1 << (exp - 1))) << man
}

fn pack(elem: Elem, values: &[f32], out: &mut [u8], code: impl Fn(f32) -> u32) {
    match elem.bits() {
        32 => out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, &x)| *out = code(x).to_le_bytes()),
        16 => out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, &x)| *out = (code(x) as u16).to_le_bytes()),
        8 => out.iter_mut().zip(values).for_each(|(out, &x)| *out = code(x) as u8),
        bits @ (1 | 2 | 4) => {
            let codes: Vec<u8> = values.iter().map(|&x| code(x) as u8).collect();
            codes.iter().enumerate().for_each(|(at, code)| out[at * bits / 8] |= code << (at * bits % 8));
        }
        bits => values.iter().enumerate().for_each(|(at, &x)| write_bits(out, at * bits, code(x))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code(elem: Elem, x: f32) -> u32 {
        let mut bytes = [0; 4];
        narrow(elem, false, &[x], &mut bytes);
        u32::from_le_bytes(bytes)
    }

    #[test]
    fn every_code_survives_and_ties_go_to_even() {
        for elem in ["e2m1", "e4m3", "e5m2", "bf16", "f16", "u2", "u4", "u8", "e8m0"].map(|n| Elem::named(n).unwrap()) {
            let (is_float, largest) = (matches!(elem, Elem::Float { .. }), elem.largest_finite());
            let sign = u32::from(is_float) << (elem.bits() - 1);
            for bits in (0..=largest).flat_map(|bits| [bits, bits | sign]) {
                let mut value = [0.0];
                elem.widen(&bits.to_le_bytes(), &mut value);
                assert_eq!((value[0].to_bits(), code(elem, value[0])), (elem.value(bits).to_bits(), bits), "{elem:?}");
            }
            for bits in 0..largest {
                let middle = ((f64::from(elem.value(bits)) + f64::from(elem.value(bits + 1))) / 2.0) as f32;
                let found = [middle.next_down(), middle, middle.next_up()].map(|x| code(elem, x));
                let nearest = [bits, bits + bits % 2, bits + 1];
                assert_eq!(found, if elem == Elem::PowerOfTwo { [bits + 1; 3] } else { nearest }, "{elem:?}");
            }
            assert_eq!([f32::NAN, f32::INFINITY].map(|x| code(elem, x)), [0, largest], "{elem:?}");
        }
    }
}
