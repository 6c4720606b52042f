//! How far rounding could move a result: the error bound of the inputs carried through an op, plus the op's own.
//!
//! Elementwise ops take the worst case. Sums take the root of the sum of squares, as their terms round independently.

use super::Row;
use crate::primitive::{Operand, Wide, binary, groups, is_comparison, picks, spread, unary};
use crate::{Binary, DType, Node, Op, Reduction, Unary};

/// The relative errors that an executor is allowed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Roundoff {
    /// The error of whatever may be held in bf16: the operands of matrix products, attention and the delta rule, the
    /// rows that `Past` keeps, and stored values.
    pub narrow: f64,
    /// The error of any other float op.
    pub wide: f64,
}

impl Roundoff {
    /// Gives every row no error bound, and saves the time of computing it.
    pub const NONE: Roundoff = Roundoff { narrow: 0.0, wide: 0.0 };

    /// The relative error of storing a value in bf16 if `is_narrow`, and otherwise in f32.
    pub fn of_store(&self, is_narrow: bool) -> f64 {
        if is_narrow { self.narrow } else { self.wide }
    }

    /// Each element of a narrow operand with the square of its error bound.
    pub(super) fn narrowed(&self, row: &Row) -> (Vec<f64>, Vec<f64>) {
        let with_variance = |(i, &x): (usize, &f32)| (f64::from(x), self.variance(row, i, x.into()));
        row.floats().iter().enumerate().map(with_variance).unzip()
    }

    pub(super) fn variance(&self, row: &Row, index: usize, x: f64) -> f64 {
        row.error_bound_at(index).powi(2) + (self.narrow * x).powi(2)
    }
}

pub(super) fn of_primitive(
    node: &Node,
    operands: &[Operand],
    rows: &[&Row],
    result: &Wide,
    roundoff: Roundoff,
) -> Vec<f64> {
    let exact_inputs = rows.iter().all(|row| row.error_bound.is_empty());
    if roundoff == Roundoff::NONE || (exact_inputs && node.dtype == DType::I64) {
        return Vec::new();
    }
    let own = |i: usize| if node.dtype == DType::F32 { roundoff.wide * result.float(i).abs() } else { 0.0 };
    let at = |from: usize, i: usize| (operands[from].data.float(i), rows[from].error_bound_at(i));
    let elements = 0..node.elements();
    match node.op {
        Op::Unary(kind, _) => elements.map(|i| of_unary(kind, at(0, i), roundoff) + own(i)).collect(),
        Op::Binary(kind, ..) => {
            let [a, b] = [0, 1].map(|from| spread(operands[from].shape, &node.shape));
            elements.map(|i| of_binary(kind, at(0, a[i]), at(1, b[i])) + own(i)).collect()
        }
        Op::Reduce { kind, axis, .. } => {
            let wide = if node.dtype == DType::F32 { roundoff.wide } else { 0.0 };
            groups(operands[0].shape, axis).map(|group| of_reduction(kind, group.map(|i| at(0, i)), wide)).collect()
        }
        _ if exact_inputs => Vec::new(),
        _ => {
            let picks = picks(&node.op, &node.shape, operands).unwrap_or_default();
            let mut error_bound: Vec<f64> = picks.iter().map(|&(from, i)| at(from, i).1).collect();
            if let Op::Take { .. } = node.op {
                let width: usize = operands[0].shape[1..].iter().product();
                elements.filter(|&i| at(1, i / width).1 > 0.0).for_each(|i| error_bound[i] = f64::INFINITY);
            } else if let Op::Where { .. } = node.op {
                let [condition, then, otherwise] = [0, 1, 2].map(|from| spread(operands[from].shape, &node.shape));
                for i in elements.filter(|&i| at(0, condition[i]).1 > 0.0) {
                    let (a, b) = (at(1, then[i]), at(2, otherwise[i]));
                    error_bound[i] = (a.0 - b.0).abs() + a.1 + b.1;
                }
            }
            error_bound
        }
    }
}

fn of_unary(kind: Unary, (x, error_bound): (f64, f64), roundoff: Roundoff) -> f64 {
    let moved = |to: f64| (unary(kind, to) - unary(kind, x)).abs();
    let carried = match kind {
        _ if error_bound == 0.0 => 0.0,
        Unary::Neg | Unary::Abs | Unary::ToFloat => error_bound,
        Unary::Sin | Unary::Cos => error_bound.min(2.0),
        Unary::Log | Unary::Rsqrt if error_bound >= x => f64::INFINITY,
        Unary::Sqrt => moved(x + error_bound).max(moved((x - error_bound).max(0.0))),
        _ => moved(x + error_bound).max(moved(x - error_bound)),
    };
    // Near their zeros, hardware gives these functions an absolute rather than a relative error.
    let absolute =
        matches!(kind, Unary::Sin | Unary::Cos | Unary::Log | Unary::Tanh | Unary::Softplus | Unary::Sigmoid);
    carried + if absolute { roundoff.wide } else { 0.0 }
}

fn of_binary(kind: Binary, (a, a_error_bound): (f64, f64), (b, b_error_bound): (f64, f64)) -> f64 {
    let both = a_error_bound + b_error_bound;
    match kind {
        _ if both == 0.0 => 0.0,
        _ if is_comparison(kind) => f64::from((a - b).abs() <= both),
        Binary::Add | Binary::Sub => both,
        Binary::Mul => a.abs() * b_error_bound + b.abs() * a_error_bound + a_error_bound * b_error_bound,
        Binary::Div if b_error_bound >= b.abs() => f64::INFINITY,
        Binary::Div | Binary::Pow | Binary::Min | Binary::Max => {
            let moved = |(i, j): (f64, f64)| {
                (binary(kind, a + i * a_error_bound, b + j * b_error_bound) - binary(kind, a, b)).abs()
            };
            [(-1.0, -1.0), (-1.0, 1.0), (1.0, -1.0), (1.0, 1.0)].map(moved).into_iter().fold(0.0, f64::max)
        }
        _ => f64::INFINITY,
    }
}

fn of_reduction(kind: Reduction, terms: impl Iterator<Item = (f64, f64)> + Clone, wide: f64) -> f64 {
    let total = |term: fn((f64, f64)) -> f64| terms.clone().map(term).sum::<f64>();
    let error_bound = total(|(_, error_bound)| error_bound);
    match kind {
        Reduction::Sum => {
            // The terms may also share one relative error, such as that of a norm.
            let magnitude = total(|(x, _)| x.abs());
            let shared = if magnitude > 0.0 { error_bound * total(|(x, _)| x).abs() / magnitude } else { error_bound };
            total(|(_, error_bound)| error_bound * error_bound).sqrt().max(shared) + wide * magnitude
        }
        Reduction::Max => terms.map(|(_, error_bound)| error_bound).fold(0.0, f64::max),
        Reduction::Xor if error_bound > 0.0 => f64::INFINITY,
        Reduction::Xor => 0.0,
    }
}
