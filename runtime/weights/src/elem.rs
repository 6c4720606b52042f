//! Single elements: their values, their safetensors dtypes, and which of them are valid.

use half::{bf16, f16};
use sinter_checkpoint::Dtype;
use sinter_ir::{Binary, Elem, Formula, Unary, ValidValues};

const DTYPES: [(Dtype, Elem); 6] = [
    (Dtype::BF16, Elem::BF16),
    (Dtype::F16, Elem::F16),
    (Dtype::F32, Elem::F32),
    (Dtype::F8_E4M3, Elem::Float { exp: 4, man: 3 }),
    (Dtype::F8_E5M2, Elem::Float { exp: 5, man: 2 }),
    (Dtype::F8_E8M0, Elem::PowerOfTwo),
];

/// Whether a tensor of `dtype` holds `elem` without the scheme having to say so.
pub(crate) fn is_own_dtype(elem: Elem, dtype: Dtype) -> bool {
    DTYPES.contains(&(dtype, elem)) || (dtype == Dtype::U8 && !matches!(elem, Elem::Float { exp: 4.., .. }))
}

pub(crate) fn own_dtype(elem: Elem) -> Dtype {
    DTYPES.iter().find(|(_, own)| *own == elem && elem != Elem::PowerOfTwo).map_or(Dtype::U8, |(dtype, _)| *dtype)
}

/// The element type of an unquantised float tensor.
pub(crate) fn wide_float(dtype: Dtype) -> Option<Elem> {
    DTYPES.iter().find(|(own, elem)| *own == dtype && elem.bits() >= 16).map(|(_, elem)| *elem)
}

/// The value of a finite element.
pub(crate) fn decode(elem: Elem, bits: u32) -> f32 {
    match elem {
        Elem::F32 => f32::from_bits(bits),
        Elem::BF16 => bf16::from_bits(bits as u16).to_f32(),
        Elem::F16 => f16::from_bits(bits as u16).to_f32(),
        Elem::UInt { .. } => bits as f32,
        Elem::PowerOfTwo => 2f64.powi(bits as i32 - 127) as f32,
        Elem::Float { exp, man } => {
            let exponent = (bits >> man & ((1 << exp) - 1)) as i32;
            let significand = bits & ((1 << man) - 1) | u32::from(exponent > 0) << man;
            let magnitude = significand as f32 * 2f32.powi(exponent.max(1) - ((1 << (exp - 1)) - 1) - man as i32);
            if bits >> (exp + man) & 1 == 1 { -magnitude } else { magnitude }
        }
    }
}

/// Evaluates the arithmetic that schemes and dialects are limited to.
pub(crate) fn evaluate(formula: &Formula, inputs: &[f32]) -> f32 {
    let value = |operand| evaluate(operand, inputs);
    match formula {
        Formula::Input(number) => inputs[*number],
        Formula::Const(constant) => *constant,
        Formula::Unary(Unary::Neg, x) => -value(x),
        Formula::Binary(Binary::Add, a, b) => value(a) + value(b),
        Formula::Binary(Binary::Sub, a, b) => value(a) - value(b),
        Formula::Binary(Binary::Mul, a, b) => value(a) * value(b),
        Formula::Binary(Binary::Div, a, b) => value(a) / value(b),
        Formula::Unary(..) | Formula::Binary(..) => f32::NAN,
    }
}

/// The bits of the largest finite magnitude.
pub(crate) fn largest_finite(elem: Elem) -> u32 {
    match elem {
        Elem::Float { exp: exp @ 5.., man } => (((1 << exp) - 1) << man) - 1,
        // Only the all-ones magnitude of an 8-bit float without infinities is NaN; narrower floats have no NaN.
        Elem::Float { .. } if elem.bits() == 8 => 0x7E,
        Elem::Float { exp, man } => (1 << (exp + man)) - 1,
        Elem::UInt { bits } => (1 << bits) - 1,
        Elem::PowerOfTwo => 0xFE,
    }
}

/// Says what is wrong if `bytes` holds an element that is not valid. Elements under a byte are always valid.
pub(crate) fn check_values(elem: Elem, valid: ValidValues, bytes: &[u8]) -> Result<(), &'static str> {
    let is_float = matches!(elem, Elem::Float { .. });
    let ignores_sign = is_float && valid == ValidValues::Finite;
    let mask = if ignores_sign { (1 << (elem.bits() - 1)) - 1 } else { u32::MAX };
    let least = u32::from(valid == ValidValues::Positive && elem != Elem::PowerOfTwo);
    let span = largest_finite(elem) - least;
    // Folds rather than searches, so that the loops vectorise.
    macro_rules! any_outside {
        ($word:ty) => {
            bytes.as_chunks().0.iter().fold(false, |found, &word| {
                found | ((<$word>::from_le_bytes(word) & mask as $word).wrapping_sub(least as $word) > span as $word)
            })
        };
    }
    let damaged = match elem.bits() {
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
