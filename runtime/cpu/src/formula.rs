//! Evaluates a `Formula` over whole slices, and splits a scheme's value into a scale and an offset.

use sinter_ir::{Binary, Formula, Unary};

use crate::Isa;
use crate::elementwise::{binary_floats, unary_floats};
use crate::rearrange::Walk;

#[derive(Default)]
pub(crate) struct Evaluator {
    spare: Vec<Vec<f32>>,
    walk: Walk,
}

impl Evaluator {
    /// `input(i, out)` fills `out` with input `i`.
    pub fn evaluate(&mut self, isa: Isa, formula: &Formula, input: &dyn Fn(usize, &mut [f32]), out: &mut [f32]) {
        match formula {
            _ if out.is_empty() => {}
            Formula::Input(index) => input(*index, out),
            Formula::Const(value) => out.fill(*value),
            Formula::Unary(op, x) => {
                let x = self.operand(isa, x, input, out.len());
                unary_floats(isa, *op, &x, out);
                self.spare.push(x);
            }
            Formula::Binary(op, a, b) => {
                let (a, b) = (self.operand(isa, a, input, out.len()), self.operand(isa, b, input, out.len()));
                self.walk.set_flat(out.len());
                binary_floats(isa, *op, &self.walk, &a, &b, out);
                self.spare.extend([a, b]);
            }
        }
    }

    fn operand(&mut self, isa: Isa, formula: &Formula, input: &dyn Fn(usize, &mut [f32]), len: usize) -> Vec<f32> {
        let mut values = self.spare.pop().unwrap_or_default();
        values.resize(len, 0.0);
        self.evaluate(isa, formula, input, &mut values);
        values
    }
}

/// `code * scale + offset`, where the code is input 0 and neither part uses it. `None` stands for 0.
pub(crate) struct Affine {
    pub scale: Option<Formula>,
    pub offset: Option<Formula>,
}

fn combine(op: Binary, a: Formula, b: Formula) -> Formula {
    match op {
        Binary::Mul if a == Formula::Const(1.0) => b,
        _ => Formula::Binary(op, a.into(), b.into()),
    }
}

fn uses_code(formula: &Formula) -> bool {
    match formula {
        Formula::Input(index) => *index == 0,
        Formula::Const(_) => false,
        Formula::Unary(_, x) => uses_code(x),
        Formula::Binary(_, a, b) => uses_code(a) || uses_code(b),
    }
}

impl Affine {
    pub fn of(formula: &Formula) -> Option<Affine> {
        let negate = |part| Formula::Unary(Unary::Neg, Box::new(part));
        Some(match formula {
            _ if !uses_code(formula) => Affine { scale: None, offset: Some(formula.clone()) },
            Formula::Input(_) => Affine { scale: Some(Formula::Const(1.0)), offset: None },
            Formula::Unary(Unary::Neg, x) => Affine::of(x)?.map(negate),
            Formula::Binary(Binary::Add, a, b) => Affine::of(a)?.plus(Affine::of(b)?),
            Formula::Binary(Binary::Sub, a, b) => Affine::of(a)?.plus(Affine::of(b)?.map(negate)),
            Formula::Binary(op @ (Binary::Mul | Binary::Div), a, b) if !uses_code(b) => {
                Affine::of(a)?.map(|part| combine(*op, part, (**b).clone()))
            }
            Formula::Binary(Binary::Mul, a, b) if !uses_code(a) => {
                Affine::of(b)?.map(|part| combine(Binary::Mul, part, (**a).clone()))
            }
            _ => return None,
        })
    }

    fn map(self, function: impl Fn(Formula) -> Formula) -> Affine {
        Affine { scale: self.scale.map(&function), offset: self.offset.map(&function) }
    }

    fn plus(self, other: Affine) -> Affine {
        let add = |a, b| match (a, b) {
            (Some(a), Some(b)) => Some(combine(Binary::Add, a, b)),
            (a, b) => a.or(b),
        };
        Affine { scale: add(self.scale, other.scale), offset: add(self.offset, other.offset) }
    }
}
