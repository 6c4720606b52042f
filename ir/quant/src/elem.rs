//! Element types: their names, their encodings and values, and which bit patterns are valid.
//!
//! Rounding, layouts, dummy weights and generated decoders follow from a type's `Encoding`.

use serde::Deserialize;

use crate::bits::read_bits;

/// An element type. Elements follow one another with no padding, from the low bits of each byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum Elem {
    /// A sign, `exp` exponent bits with the usual bias, and `man` mantissa bits, with subnormals: 4, 8, 16 or 32 bits.
    Float { exp: u8, man: u8 },
    /// An unsigned integer of up to 16 bits.
    UInt { bits: u8 },
    /// A byte in two's complement.
    Int8,
    /// A byte `b` that stands for `2^(b - 127)`.
    PowerOfTwo,
}

/// The fields of an element, from its top bit down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    pub sign: Sign,
    /// An integer has none.
    pub exponent_bits: u8,
    /// A power of two has none.
    pub mantissa_bits: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// The element has no sign bit.
    Unsigned,
    /// The bits below the sign are a magnitude.
    Magnitude,
    TwosComplement,
}

/// The elements that a plane may hold. Anything else means that the checkpoint is damaged.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
pub enum ValidValues {
    #[default]
    Finite,
    NonNegative,
    Positive,
}

/// The names that RON uses, other than `u1` to `u16`. Prepared checkpoints store these names.
const NAMES: [(&str, Elem); 8] = [
    ("e2m1", Elem::E2M1),
    ("e4m3", Elem::Float { exp: 4, man: 3 }),
    ("e5m2", Elem::Float { exp: 5, man: 2 }),
    ("e8m0", Elem::PowerOfTwo),
    ("bf16", Elem::BF16),
    ("f16", Elem::F16),
    ("f32", Elem::F32),
    ("i8", Elem::Int8),
];
const UNSIGNED_NAMES: [&str; 16] =
    ["u1", "u2", "u3", "u4", "u5", "u6", "u7", "u8", "u9", "u10", "u11", "u12", "u13", "u14", "u15", "u16"];

impl Elem {
    pub const E2M1: Elem = Elem::Float { exp: 2, man: 1 };
    pub const BF16: Elem = Elem::Float { exp: 8, man: 7 };
    pub const F16: Elem = Elem::Float { exp: 5, man: 10 };
    pub const F32: Elem = Elem::Float { exp: 8, man: 23 };

    fn all() -> impl Iterator<Item = (&'static str, Elem)> {
        NAMES.into_iter().chain(UNSIGNED_NAMES.into_iter().zip((1..).map(|bits| Elem::UInt { bits })))
    }

    pub fn named(name: &str) -> Option<Elem> {
        Elem::all().find(|known| known.0 == name).map(|known| known.1)
    }

    /// `None` for a type that no scheme can ask for.
    pub fn name(self) -> Option<&'static str> {
        Elem::all().find(|known| known.1 == self).map(|known| known.0)
    }

    /// Every name, for an error message.
    pub fn listed_names() -> String {
        format!("{}, u1 to u{}", NAMES.map(|known| known.0).join(", "), UNSIGNED_NAMES.len())
    }

    #[inline(always)]
    pub fn encoding(self) -> Encoding {
        let (sign, exponent_bits, mantissa_bits) = match self {
            Elem::Float { exp, man } => (Sign::Magnitude, exp, man),
            Elem::UInt { bits } => (Sign::Unsigned, 0, bits),
            Elem::Int8 => (Sign::TwosComplement, 0, 7),
            Elem::PowerOfTwo => (Sign::Unsigned, 8, 0),
        };
        Encoding { sign, exponent_bits, mantissa_bits }
    }

    #[inline(always)]
    pub fn bits(self) -> usize {
        let Encoding { sign, exponent_bits, mantissa_bits } = self.encoding();
        usize::from(sign != Sign::Unsigned) + usize::from(exponent_bits) + usize::from(mantissa_bits)
    }

    /// A record holds a signed integer with this bit flipped, so that its codes count up from the least. Else 0.
    #[inline(always)]
    pub fn code_bias(self) -> u32 {
        u32::from(self.encoding().sign == Sign::TwosComplement) << (self.bits() - 1)
    }

    /// The value of a finite element. It has no branch on `bits`, so that loops over one type vectorise.
    #[inline(always)]
    pub fn value(self, bits: u32) -> f32 {
        match self {
            Elem::Float { exp: 8, man } => f32::from_bits(bits << (23 - man)),
            Elem::Float { exp, man } => {
                let (magnitude, bias) = (bits & ((1 << (exp + man)) - 1), (1u32 << (exp - 1)) - 1);
                let normal = (magnitude << (23 - man)) + ((127 - bias) << 23);
                let subnormal = magnitude as i32 as f32 * f32::from_bits((128 - bias - u32::from(man)) << 23);
                let unsigned = if magnitude >> man == 0 { subnormal.to_bits() } else { normal };
                f32::from_bits(unsigned | bits >> (exp + man) << 31)
            }
            Elem::UInt { .. } => bits as i32 as f32,
            Elem::Int8 => (bits as i8).into(),
            // The least power is a subnormal of f32.
            Elem::PowerOfTwo => f32::from_bits((bits << 23).max(1 << 22)),
        }
    }

    /// Fills `out` with the values of the first elements of `bytes`, which are finite.
    pub fn widen(self, bytes: &[u8], out: &mut [f32]) {
        let all = out.iter_mut();
        match self.bits() {
            32 => all.zip(bytes.as_chunks().0).for_each(|(out, &word)| *out = self.value(u32::from_le_bytes(word))),
            16 => {
                all.zip(bytes.as_chunks().0).for_each(|(out, &word)| *out = self.value(u16::from_le_bytes(word).into()))
            }
            8 => all.zip(bytes).for_each(|(out, &byte)| *out = self.value(byte.into())),
            bits @ (1 | 2 | 4) => {
                let table: [f32; 16] = std::array::from_fn(|code| self.value(code as u32 & ((1 << bits) - 1)));
                all.enumerate()
                    .for_each(|(at, out)| *out = table[usize::from(bytes[at * bits / 8] >> (at * bits % 8) & 15)]);
            }
            bits => all.enumerate().for_each(|(at, out)| *out = self.value(read_bits(bytes, at * bits, bits))),
        }
    }

    /// The bits of the largest finite value.
    pub fn largest_finite(self) -> u32 {
        let Encoding { exponent_bits: exp, mantissa_bits: man, .. } = self.encoding();
        match exp {
            // The top exponent is for infinities and NaN.
            5.. => (((1 << exp) - 1) << man) - 1,
            // Only the all-ones magnitude of an 8-bit float without infinities is NaN; narrower floats have no NaN.
            1.. if self.bits() == 8 => 0x7E,
            _ => (1 << (exp + man)) - 1,
        }
    }

    /// Says what is wrong if `bytes` holds an element that is not valid. Only types of 8, 16 and 32 bits are checked.
    pub fn check_values(self, valid: ValidValues, bytes: &[u8]) -> Result<(), &'static str> {
        let ignores_sign = self.encoding().sign != Sign::Unsigned && valid == ValidValues::Finite;
        let mask = if ignores_sign { (1 << (self.bits() - 1)) - 1 } else { u32::MAX };
        let least = u32::from(valid == ValidValues::Positive && self.value(0) == 0.0);
        let span = self.largest_finite() - least;
        // A fold vectorises, which a search that stops early does not.
        macro_rules! any_outside {
            ($word:ty) => {
                bytes.as_chunks().0.iter().fold(false, |found, &word| {
                    found
                        | ((<$word>::from_le_bytes(word) & mask as $word).wrapping_sub(least as $word) > span as $word)
                })
            };
        }
        let damaged = match self.bits() {
            8 => any_outside!(u8),
            16 => any_outside!(u16),
            32 => any_outside!(u32),
            _ => false,
        };
        match valid {
            _ if !damaged => Ok(()),
            ValidValues::Finite => Err("holds a value that is NaN or infinite"),
            ValidValues::NonNegative => Err("holds a value that is negative, NaN or infinite"),
            ValidValues::Positive => Err("holds a value that is not finite and positive"),
        }
    }
}
