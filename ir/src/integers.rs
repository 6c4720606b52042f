//! The integer arithmetic of executors on the host. The interpreter, which judges them, has its own.

use crate::Binary;

impl Binary {
    /// It wraps, and dividing by zero gives 0.
    #[inline(always)]
    pub fn on_integers(self, a: i64, b: i64) -> i64 {
        match self {
            Binary::Add => a.wrapping_add(b),
            Binary::Sub => a.wrapping_sub(b),
            Binary::Mul => a.wrapping_mul(b),
            Binary::Div | Binary::Rem if b == 0 => 0,
            Binary::Div => a.wrapping_div(b),
            Binary::Rem => a.wrapping_rem(b),
            Binary::Pow => a.wrapping_pow(b as u32),
            Binary::Min => a.min(b),
            Binary::Max => a.max(b),
            Binary::And => a & b,
            Binary::Or => a | b,
            Binary::Xor => a ^ b,
            Binary::Shl => a.wrapping_shl(b as u32),
            Binary::Shr => a.wrapping_shr(b as u32),
            Binary::Less => (a < b).into(),
            Binary::LessEqual => (a <= b).into(),
            Binary::Equal => (a == b).into(),
            Binary::NotEqual => (a != b).into(),
        }
    }
}
