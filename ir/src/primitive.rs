//! What the primitive ops compute, in f64 and wrapping i64. Constant folding and the interpreter both use it.

use crate::{Binary, Data, Formula, Op, Reduction, Unary};

/// `Data` with floats widened.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Wide {
    Float(Vec<f64>),
    Int(Vec<i64>),
}

impl Wide {
    pub fn from_data(data: &Data) -> Wide {
        match data {
            Data::F32(values) => Wide::Float(values.iter().map(|&x| x.into()).collect()),
            Data::I64(values) => Wide::Int(values.clone()),
        }
    }

    pub fn to_data(&self) -> Data {
        match self {
            Wide::Float(values) => Data::F32(values.iter().map(|&x| x as f32).collect()),
            Wide::Int(values) => Data::I64(values.clone()),
        }
    }

    pub fn float(&self, index: usize) -> f64 {
        match self {
            Wide::Float(values) => values[index],
            Wide::Int(values) => values[index] as f64,
        }
    }

    pub fn int(&self, index: usize) -> i64 {
        match self {
            Wide::Float(values) => values[index] as i64,
            Wide::Int(values) => values[index],
        }
    }

    fn is_float(&self) -> bool {
        matches!(self, Wide::Float(_))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub data: &'a Wide,
    pub shape: &'a [usize],
}

/// For each element of a result, the operand and the element of it that it copies.
pub(crate) type Picks = Vec<(usize, usize)>;

/// The result of a well-typed primitive of shape `shape`, or `None` for any other op.
pub(crate) fn evaluate(op: &Op, shape: &[usize], operands: &[Operand]) -> Option<Wide> {
    let elements: usize = shape.iter().product();
    Some(match *op {
        Op::Const(ref data) => Wide::from_data(data),
        Op::Iota => Wide::Int((0..elements as i64).collect()),
        Op::Unary(kind, _) => match (kind, operands[0].data) {
            (Unary::Neg, Wide::Int(x)) => Wide::Int(x.iter().map(|x| x.wrapping_neg()).collect()),
            (Unary::Abs, Wide::Int(x)) => Wide::Int(x.iter().map(|x| x.wrapping_abs()).collect()),
            (Unary::ToInt, x) => Wide::Int((0..elements).map(|i| x.int(i)).collect()),
            (_, x) => Wide::Float((0..elements).map(|i| unary(kind, x.float(i))).collect()),
        },
        Op::Binary(kind, ..) => {
            let (a, b) = (operands[0].data, operands[1].data);
            let pairs = spread(operands[0].shape, shape).into_iter().zip(spread(operands[1].shape, shape));
            if !a.is_float() {
                Wide::Int(pairs.map(|(i, j)| integer_binary(kind, a.int(i), b.int(j))).collect())
            } else if is_comparison(kind) {
                Wide::Int(pairs.map(|(i, j)| binary(kind, a.float(i), b.float(j)) as i64).collect())
            } else {
                Wide::Float(pairs.map(|(i, j)| binary(kind, a.float(i), b.float(j))).collect())
            }
        }
        Op::Reduce { kind, axis, .. } => {
            let x = operands[0].data;
            let groups = groups(operands[0].shape, axis);
            let step = match kind {
                Reduction::Sum => Binary::Add,
                Reduction::Max => Binary::Max,
                Reduction::Xor => Binary::Xor,
            };
            if x.is_float() {
                let fold = |a, b| binary(step, a, b);
                Wide::Float(groups.filter_map(|group| group.map(|i| x.float(i)).reduce(fold)).collect())
            } else {
                let fold = |a, b| integer_binary(step, a, b);
                Wide::Int(groups.filter_map(|group| group.map(|i| x.int(i)).reduce(fold)).collect())
            }
        }
        _ => {
            let picks = picks(op, shape, operands)?;
            if operands[picks[0].0].data.is_float() {
                Wide::Float(picks.iter().map(|&(from, i)| operands[from].data.float(i)).collect())
            } else {
                Wide::Int(picks.iter().map(|&(from, i)| operands[from].data.int(i)).collect())
            }
        }
    })
}

/// Where each element of the result comes from, for an op that only moves elements; or `None` for any other op.
pub(crate) fn picks(op: &Op, shape: &[usize], operands: &[Operand]) -> Option<Picks> {
    let elements: usize = shape.iter().product();
    let first = |indices: Vec<usize>| indices.into_iter().map(|i| (0, i)).collect();
    Some(match *op {
        Op::Reshape(_) => (0..elements).map(|i| (0, i)).collect(),
        Op::Transpose { axes, .. } => {
            let mut strides = strides(operands[0].shape);
            strides.swap(axes.0, axes.1);
            first(walk(shape, &strides, 0))
        }
        Op::Slice { axis, start, .. } => {
            let strides = strides(operands[0].shape);
            first(walk(shape, &strides, start * strides[axis]))
        }
        Op::Concat { axis, .. } => {
            let mut picks = Vec::with_capacity(elements);
            for outer in 0..shape[..axis].iter().product() {
                for (from, part) in operands.iter().enumerate() {
                    let run: usize = part.shape[axis..].iter().product();
                    picks.extend((outer * run..(outer + 1) * run).map(|i| (from, i)));
                }
            }
            picks
        }
        Op::Take { .. } => {
            let (last, width) = (operands[0].shape[0] as i64 - 1, operands[0].shape[1..].iter().product::<usize>());
            let row = |i: usize| operands[1].data.int(i / width).clamp(0, last) as usize;
            (0..elements).map(|i| (0, row(i) * width + i % width)).collect()
        }
        Op::Where { .. } => {
            let [condition, then, otherwise] = [0, 1, 2].map(|from| spread(operands[from].shape, shape));
            let holds = |i: usize| operands[0].data.int(condition[i]) != 0;
            (0..elements).map(|i| if holds(i) { (1, then[i]) } else { (2, otherwise[i]) }).collect()
        }
        _ => return None,
    })
}

fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// The offset of each element of `shape`, in row-major order.
fn walk(shape: &[usize], strides: &[usize], start: usize) -> Vec<usize> {
    let mut offsets = vec![start];
    for (&size, &stride) in shape.iter().zip(strides) {
        let mut finer = Vec::with_capacity(offsets.len() * size);
        for offset in offsets {
            finer.extend((0..size).map(|i| offset + i * stride));
        }
        offsets = finer;
    }
    offsets
}

/// The element of `from` that each element of `to` sees under broadcasting.
pub(crate) fn spread(from: &[usize], to: &[usize]) -> Vec<usize> {
    let mut steps = vec![0; to.len() - from.len()];
    steps.extend(strides(from).into_iter().zip(from).map(|(stride, &size)| if size == 1 { 0 } else { stride }));
    walk(to, &steps, 0)
}

/// For each result of a reduction over `axis`, the elements that it reduces.
pub(crate) fn groups(shape: &[usize], axis: usize) -> impl Iterator<Item = impl Iterator<Item = usize> + Clone> {
    let (size, inner) = (shape[axis], strides(shape)[axis]);
    let results = shape.iter().product::<usize>() / size;
    (0..results).map(move |result| (0..size).map(move |i| (result / inner * size + i) * inner + result % inner))
}

pub(crate) fn is_comparison(kind: Binary) -> bool {
    matches!(kind, Binary::Less | Binary::LessEqual | Binary::Equal | Binary::NotEqual)
}

pub(crate) fn unary(kind: Unary, x: f64) -> f64 {
    match kind {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => 1.0 / x.sqrt(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tanh => x.tanh(),
        Unary::Floor => x.floor(),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::ToFloat => x,
        Unary::ToInt => x.trunc(),
    }
}

pub(crate) fn binary(kind: Binary, a: f64, b: f64) -> f64 {
    match kind {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Pow => a.powf(b),
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::Less => f64::from(a < b),
        Binary::LessEqual => f64::from(a <= b),
        Binary::Equal => f64::from(a == b),
        Binary::NotEqual => f64::from(a != b),
        Binary::Rem | Binary::And | Binary::Or | Binary::Xor | Binary::Shl | Binary::Shr => {
            integer_binary(kind, a as i64, b as i64) as f64
        }
    }
}

fn integer_binary(kind: Binary, a: i64, b: i64) -> i64 {
    match kind {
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

pub(crate) fn apply(formula: &Formula, inputs: &[f64]) -> f64 {
    match formula {
        Formula::Input(index) => inputs.get(*index).copied().unwrap_or(f64::NAN),
        Formula::Const(value) => (*value).into(),
        Formula::Unary(kind, x) => unary(*kind, apply(x, inputs)),
        Formula::Binary(kind, a, b) => binary(*kind, apply(a, inputs), apply(b, inputs)),
    }
}
