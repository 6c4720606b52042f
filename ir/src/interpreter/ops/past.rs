//! `Past`: a window on the last tokens.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::History;
use crate::interpreter::{Inputs, Roundoff, Row};
use crate::{Data, Graph, Node, ValueId};

pub(super) struct Window {
    x: ValueId,
    taps: usize,
    stride: usize,
    fill: f64,
    /// The last rows before the step, newest last.
    kept: VecDeque<Arc<Row>>,
}

impl Window {
    pub fn new(x: ValueId, taps: usize, stride: usize, fill: f64) -> Window {
        Window { x, taps, stride, fill, kept: VecDeque::new() }
    }

    fn reach(&self) -> usize {
        (self.taps - 1) * self.stride
    }
}

impl History for Window {
    fn rows_read(&self, rows: &[usize], positions: Range<usize>) -> Vec<(ValueId, Vec<usize>)> {
        let taps = |&row: &usize| (0..self.taps).filter_map(move |age| row.checked_sub(age * self.stride));
        let kept = positions.len().saturating_sub(self.reach())..positions.len();
        vec![(self.x, rows.iter().flat_map(taps).chain(kept).collect())]
    }

    fn advance(&mut self, graph: &Graph, _: &Node, rows: &[usize], inputs: &Inputs) -> Vec<Row> {
        let (&Window { x, taps, stride, fill, ref kept }, reach) = (&*self, self.reach());
        let earlier = |row: usize, age: usize| match row.checked_sub(age) {
            Some(row) => Some(&**inputs.row(x, row)),
            None => kept.len().checked_sub(age - row).map(|index| &*kept[index]),
        };
        let taps = |row| (0..taps).rev().map(move |tap| earlier(row, tap * stride));
        let results = rows.par_iter().map(|&row| stack(taps(row), graph.node(x), fill, inputs.roundoff)).collect();
        self.kept.extend((inputs.length.saturating_sub(reach)..inputs.length).map(|row| inputs.row(x, row).clone()));
        self.kept.drain(..self.kept.len().saturating_sub(reach));
        results
    }
}

fn stack<'a>(taps: impl Iterator<Item = Option<&'a Row>>, x: &Node, fill: f64, roundoff: Roundoff) -> Row {
    let slots = taps.flat_map(|tap| (0..x.elements()).map(move |i| (tap, i)));
    if x.dtype == crate::DType::I64 {
        let element = |(tap, i): (Option<&Row>, usize)| {
            tap.map_or((fill as i64, 0.0), |t| (t.integers()[i], t.error_bound_at(i)))
        };
        let (values, error_bound): (Vec<i64>, Vec<f64>) = slots.map(element).unzip();
        return Row::new(Data::I64(values), error_bound);
    }
    let element = |(tap, i): (Option<&Row>, usize)| {
        let (value, error_bound) = tap.map_or((fill, 0.0), |tap| (tap.floats()[i].into(), tap.error_bound_at(i)));
        (value, error_bound + roundoff.narrow * value.abs())
    };
    Row::from_floats(&slots.map(element).collect::<Vec<_>>())
}
