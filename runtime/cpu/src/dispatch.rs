//! Runs one node for every row, by handing its operands to the right kernel.

use sinter_ir::{DType, Data, Graph, Op, ValueId, WeightError, Weights};

use crate::Isa;
use crate::elementwise::*;
use crate::linear::{gather, linear};
use crate::matrix::PackedMatrix;
use crate::ops::{self, Call};
use crate::past::past;
use crate::pool::Pool;
use crate::rearrange::{clamp_index, largest};
use crate::schedule::{Schedule, Task};
use crate::state::{State, Step};
use crate::tensor::{Element, View};

pub(crate) struct Dispatch<'a> {
    pub isa: Isa,
    pub pool: &'a Pool,
    pub graph: &'a Graph,
    pub schedule: &'a Schedule,
    pub weights: &'a dyn Weights,
    pub matrices: &'a [PackedMatrix],
    pub values: &'a [Option<Data>],
    pub step: Step<'a>,
}

impl<'a> Dispatch<'a> {
    fn view<T: Element>(&self, value: ValueId) -> View<'a, T> {
        self.schedule.view(self.graph, self.values, value)
    }

    fn is_float(&self, value: ValueId) -> bool {
        self.graph.node(value).dtype == DType::F32
    }

    fn each_row<T: Send>(&self, out: &mut [T], fill: impl Fn(usize, &mut [T]) + Sync) {
        let width = out.len() / self.step.rows.len();
        self.pool.fill(out, width, width, fill);
    }

    fn unary<T: Element, U: Send>(&self, x: ValueId, out: &mut [U], kernel: impl Fn(&[T], &mut [U]) + Sync) {
        let (x, width) = (self.view(x), out.len() / self.step.rows.len());
        self.pool.fill(out, width, x.width, |row, out| kernel(x.row(row), out));
    }

    fn binary<T: Element, U: Send>(
        &self,
        ab: [ValueId; 2],
        out: &mut [U],
        kernel: impl Fn(&[T], &[T], &mut [U]) + Sync,
    ) {
        let [a, b] = ab.map(|operand| self.view(operand));
        self.each_row(out, |row, out| kernel(a.row(row), b.row(row), out));
    }

    /// The size of an axis of `x`, and the elements in each step along it.
    fn axis(&self, x: ValueId, axis: usize) -> (usize, usize) {
        let shape = &self.graph.node(x).shape;
        (shape[axis], shape[axis + 1..].iter().product())
    }

    pub fn run(&self, task: &Task, state: &mut State, out: &mut Data) -> Result<(), WeightError> {
        match (&self.graph.node(task.value).op, out) {
            (Op::Const(data), out) => out.clone_from(data),
            (Op::Input { .. }, Data::F32(out)) => out.fill(0.0),
            (Op::Input { .. }, Data::I64(out)) => out.fill(0),
            (&Op::Param(param), out) => *out = self.weights.read_param(param)?,
            (&Op::Gather { index, table }, Data::F32(out)) => {
                gather(self.isa, self.pool, &self.matrices[table.0 as usize], self.weights, self.view(index), out)?;
            }
            (Op::Sequence(op), out) => {
                let Dispatch { isa, pool, graph, schedule, values, step, .. } = *self;
                ops::run(Call { isa, pool, graph, schedule, values, step, sharing: task.sharing }, op, state, out);
            }
            (op, Data::F32(out)) => self.floats(op, task, state, out),
            (op, Data::I64(out)) => self.integers(op, task, state, out),
        }
        Ok(())
    }

    fn floats(&self, op: &Op, task: &Task, state: &mut State, out: &mut [f32]) {
        let (isa, walk) = (self.isa, &task.walk);
        match *op {
            Op::Unary(op, x) if self.is_float(x) => self.unary(x, out, |x, out| unary_floats(isa, op, x, out)),
            Op::Unary(_, x) => self.unary(x, out, to_floats),
            Op::Binary(op, a, b) => self.binary([a, b], out, |a, b, out| binary_floats(isa, op, walk, a, b, out)),
            Op::Reduce { kind, x, axis } => {
                let (count, inner) = self.axis(x, axis);
                self.unary(x, out, |x, out| reduce_floats(isa, kind, x, count, inner, out));
            }
            Op::Linear { x, matrix, route } => {
                let route = route.map(|route| self.view(route));
                linear(isa, self.pool, &self.matrices[matrix.0 as usize], self.view(x), route, out);
            }
            _ => self.moves(op, task, state, out),
        }
    }

    fn integers(&self, op: &Op, task: &Task, state: &mut State, out: &mut [i64]) {
        fn top_k<T: Element + PartialOrd>(x: &[T], out: &mut [i64]) {
            largest(x, out.len()).into_iter().zip(out).for_each(|(index, out)| *out = index as i64);
        }
        let (rows, walk) = (self.step.rows, &task.walk);
        match *op {
            Op::Token => out.iter_mut().zip(rows).for_each(|(out, row)| *out = row.token.into()),
            Op::Position => out.iter_mut().zip(rows).for_each(|(out, row)| *out = row.position as i64),
            Op::Iota => out.iter_mut().zip(0..).for_each(|(out, index)| *out = index),
            Op::Unary(_, x) if self.is_float(x) => self.unary(x, out, to_integers),
            Op::Unary(op, x) => self.unary(x, out, |x, out| unary_integers(op, x, out)),
            Op::Binary(op, a, b) if self.is_float(a) => {
                self.binary([a, b], out, |a, b, out| compare_floats(op, walk, a, b, out));
            }
            Op::Binary(op, a, b) => self.binary([a, b], out, |a, b, out| binary_integers(op, walk, a, b, out)),
            Op::Reduce { kind, x, axis } => {
                let (count, inner) = self.axis(x, axis);
                self.unary(x, out, |x, out| reduce_integers(kind, x, count, inner, out));
            }
            Op::TopK { x } if self.is_float(x) => self.unary(x, out, top_k::<f32>),
            Op::TopK { x } => self.unary(x, out, top_k::<i64>),
            _ => self.moves(op, task, state, out),
        }
    }

    /// The ops that are the same for both dtypes.
    fn moves<T: Element>(&self, op: &Op, task: &Task, state: &mut State, out: &mut [T]) {
        let walk = &task.walk;
        match *op {
            Op::Slice { x, .. } | Op::Transpose { x, .. } => self.unary(x, out, |x, out| walk.copy(x, out)),
            Op::Where { condition, then, otherwise } => {
                let (condition, then, otherwise) = (self.view(condition), self.view(then), self.view(otherwise));
                self.each_row(out, |row, out| walk.select(condition.row(row), then.row(row), otherwise.row(row), out));
            }
            Op::Concat { ref parts, axis } => {
                let outer: usize = self.graph.node(task.value).shape[..axis].iter().product();
                let parts: Vec<View<T>> = parts.iter().map(|&part| self.view(part)).collect();
                self.each_row(out, |row, out| {
                    let (width, mut at) = (out.len() / outer, 0);
                    for part in &parts {
                        let len = part.width / outer;
                        for (out, piece) in out.chunks_exact_mut(width).zip(part.row(row).chunks_exact(len)) {
                            out[at..][..len].copy_from_slice(piece);
                        }
                        at += len;
                    }
                });
            }
            Op::Take { x, index } => {
                let (rows, x, index) = (self.graph.node(x).shape[0], self.view::<T>(x), self.view(index));
                self.each_row(out, |row, out| {
                    let (x, index, width) = (x.row(row), index.row(row), x.width / rows);
                    let places = index.iter().map(|&at| clamp_index(at, rows));
                    match width {
                        1 => out.iter_mut().zip(places).for_each(|(out, at)| *out = x[at]),
                        _ => out
                            .chunks_exact_mut(width)
                            .zip(places)
                            .for_each(|(out, at)| out.copy_from_slice(&x[at * width..][..width])),
                    }
                });
            }
            Op::Past { x, stride, fill } => {
                past(self.pool, self.step, self.view(x), (stride, T::from_f64(fill)), T::of_mut(&mut state.fixed), out);
            }
            _ => unreachable!("the verifier allows no {op:?} of this dtype"),
        }
    }
}
