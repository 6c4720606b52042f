//! Arithmetic on each element, and reductions.

use sinter_ir::{Binary, Reduction, Unary};

use crate::rearrange::Walk;
use crate::simd::vectorised;
use crate::vector::{exp, fold_lanes};

#[inline(always)]
fn map<T: Copy, U>(x: &[T], out: &mut [U], function: impl Fn(T) -> U) {
    for (out, &x) in out.iter_mut().zip(x) {
        *out = function(x);
    }
}

vectorised! {
    /// Within a `Formula` everything is a float, so the casts only round.
    fn unary_floats<S>(op: Unary, x: &[f32], out: &mut [f32]) {
        match op {
            Unary::Neg => map(x, out, |x| -x),
            Unary::Abs => map(x, out, f32::abs),
            Unary::Exp => map(x, out, exp),
            Unary::Log => map(x, out, f32::ln),
            Unary::Sqrt => map(x, out, f32::sqrt),
            Unary::Rsqrt => map(x, out, |x| 1.0 / x.sqrt()),
            Unary::Sin => map(x, out, f32::sin),
            Unary::Cos => map(x, out, f32::cos),
            Unary::Tanh => map(x, out, f32::tanh),
            Unary::Floor => map(x, out, f32::floor),
            Unary::Sigmoid => map(x, out, #[inline(always)] |x| 1.0 / (1.0 + exp(-x))),
            Unary::Softplus => map(x, out, |x| x.max(0.0) + exp(-x.abs()).ln_1p()),
            Unary::ToFloat => out.copy_from_slice(x),
            Unary::ToInt => map(x, out, f32::trunc),
        }
    }
}

pub(crate) fn unary_integers(op: Unary, x: &[i64], out: &mut [i64]) {
    match op {
        Unary::Neg => map(x, out, i64::wrapping_neg),
        Unary::Abs => map(x, out, i64::wrapping_abs),
        _ => out.copy_from_slice(x),
    }
}

pub(crate) fn to_floats(x: &[i64], out: &mut [f32]) {
    map(x, out, |x| x as f32);
}

pub(crate) fn to_integers(x: &[f32], out: &mut [i64]) {
    map(x, out, |x| x as i64);
}

#[inline(always)]
fn zip<T: Copy, U>(walk: &Walk, a: &[T], b: &[T], out: &mut [U], function: impl Fn(T, T) -> U) {
    for (out, starts) in out.chunks_exact_mut(walk.run).zip(&walk.starts) {
        let (a, b) = (&a[starts[0]..], &b[starts[1]..]);
        match (walk.steps[0], walk.steps[1]) {
            (0, _) => {
                let a = a[0];
                map(b, out, |b| function(a, b));
            }
            (_, 0) => {
                let b = b[0];
                map(a, out, |a| function(a, b));
            }
            _ => {
                for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                    *out = function(a, b);
                }
            }
        }
    }
}

vectorised! {
    /// Within a `Formula`, a comparison gives the float 0 or 1.
    fn binary_floats<S>(op: Binary, walk: &Walk, a: &[f32], b: &[f32], out: &mut [f32]) {
        match op {
            Binary::Add => zip(walk, a, b, out, |a, b| a + b),
            Binary::Sub => zip(walk, a, b, out, |a, b| a - b),
            Binary::Mul => zip(walk, a, b, out, |a, b| a * b),
            Binary::Div => zip(walk, a, b, out, |a, b| a / b),
            Binary::Min => zip(walk, a, b, out, f32::min),
            Binary::Max => zip(walk, a, b, out, f32::max),
            Binary::Pow => zip(walk, a, b, out, f32::powf),
            _ => zip(walk, a, b, out, |a, b| mixed(op, a, b) as f32),
        }
    }
}

fn mixed(op: Binary, a: f32, b: f32) -> i64 {
    match op {
        Binary::Less => (a < b).into(),
        Binary::LessEqual => (a <= b).into(),
        Binary::Equal => (a == b).into(),
        Binary::NotEqual => (a != b).into(),
        _ => op.on_integers(a as i64, b as i64),
    }
}

pub(crate) fn compare_floats(op: Binary, walk: &Walk, a: &[f32], b: &[f32], out: &mut [i64]) {
    zip(walk, a, b, out, |a, b| mixed(op, a, b));
}

pub(crate) fn binary_integers(op: Binary, walk: &Walk, a: &[i64], b: &[i64], out: &mut [i64]) {
    zip(walk, a, b, out, |a, b| op.on_integers(a, b));
}

/// Reduces `x[outer, count, inner]` to `out[outer, inner]`.
#[inline(always)]
fn reduce_slabs<T: Copy>(x: &[T], count: usize, inner: usize, out: &mut [T], combine: impl Fn(T, T) -> T) {
    for (slabs, out) in x.chunks_exact(count * inner).zip(out.chunks_exact_mut(inner)) {
        out.copy_from_slice(&slabs[..inner]);
        for slab in slabs.chunks_exact(inner).skip(1) {
            for (out, &value) in out.iter_mut().zip(slab) {
                *out = combine(*out, value);
            }
        }
    }
}

vectorised! {
    fn reduce_floats<S>(kind: Reduction, x: &[f32], count: usize, inner: usize, out: &mut [f32]) {
        let is_max = kind == Reduction::Max;
        if inner == 1 {
            for (x, out) in x.chunks_exact(count).zip(out) {
                *out = if is_max { fold_lanes(x, x[0], f32::max) } else { fold_lanes(x, 0.0, |a, b| a + b) };
            }
        } else if is_max {
            reduce_slabs(x, count, inner, out, f32::max);
        } else {
            reduce_slabs(x, count, inner, out, |a, b| a + b);
        }
    }
}

pub(crate) fn reduce_integers(kind: Reduction, x: &[i64], count: usize, inner: usize, out: &mut [i64]) {
    let op = match kind {
        Reduction::Sum => Binary::Add,
        Reduction::Max => Binary::Max,
        Reduction::Xor => Binary::Xor,
    };
    reduce_slabs(x, count, inner, out, |a, b| op.on_integers(a, b));
}
