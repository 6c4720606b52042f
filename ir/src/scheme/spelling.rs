//! Element types and formulas as RON spells them. Prepared checkpoints store these spellings.

use super::formula;
use crate::expr::Expr;
use crate::{Binary, Elem, Formula, Unary};

const ELEMS: [(&str, Elem); 10] = [
    ("e2m1", Elem::Float { exp: 2, man: 1 }),
    ("e4m3", Elem::Float { exp: 4, man: 3 }),
    ("e5m2", Elem::Float { exp: 5, man: 2 }),
    ("e8m0", Elem::PowerOfTwo),
    ("bf16", Elem::BF16),
    ("f16", Elem::F16),
    ("f32", Elem::F32),
    ("u2", Elem::UInt { bits: 2 }),
    ("u4", Elem::UInt { bits: 4 }),
    ("u8", Elem::UInt { bits: 8 }),
];

impl Elem {
    pub fn named(name: &str) -> Option<Elem> {
        ELEMS.iter().find(|known| known.0 == name).map(|known| known.1)
    }

    /// `None` for a type that no scheme can ask for.
    pub fn name(self) -> Option<&'static str> {
        ELEMS.iter().find(|known| known.1 == self).map(|known| known.0)
    }
}

impl Formula {
    /// Reads a scheme's `value`.
    pub fn parse(text: &str, inputs: &[&str]) -> Result<Formula, String> {
        Expr::parse(text).and_then(|expr| formula(&expr, inputs)).map_err(|fault| fault.message)
    }

    /// What `parse` reads back, or `None` if this is more than a scheme's arithmetic.
    pub fn spell(&self, inputs: &[&str]) -> Option<String> {
        let operand = |x: &Formula| match x {
            Formula::Binary(..) => Some(format!("({})", x.spell(inputs)?)),
            _ => x.spell(inputs),
        };
        Some(match self {
            Formula::Input(number) => (*inputs.get(*number)?).to_owned(),
            Formula::Const(constant) => constant.is_finite().then(|| format!("{constant:?}"))?,
            Formula::Unary(Unary::Neg, x) => format!("-{}", operand(x)?),
            Formula::Unary(..) => return None,
            Formula::Binary(op, a, b) => {
                let symbols = [(Binary::Add, '+'), (Binary::Sub, '-'), (Binary::Mul, '*'), (Binary::Div, '/')];
                let (_, symbol) = symbols.iter().find(|known| known.0 == *op)?;
                format!("{} {symbol} {}", operand(a)?, operand(b)?)
            }
        })
    }
}
