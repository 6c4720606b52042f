//! The gated delta rule, one token at a time.

use std::ops::Range;

use rayon::prelude::*;

use super::{History, every_row};
use crate::interpreter::matrices::dot;
use crate::interpreter::{Inputs, Row};
use crate::{DeltaRule, Graph, Node, ValueId};

pub(super) struct Recurrence {
    op: DeltaRule,
    heads: Vec<Vec<StateColumn>>,
}

/// The part of a head's state that serves one element of its value. Columns never affect one another.
#[derive(Clone)]
struct StateColumn {
    state: Vec<f64>,
    /// The mean square of the error bound of the elements of `state`.
    variance: f64,
}

/// One head of a query or key.
struct Vector {
    elements: Vec<f64>,
    norm_squared: f64,
    /// The head's error bound as a share of its length.
    relative_error_bound: f64,
}

impl Vector {
    fn new(row: &Row, head: usize, size: usize, inputs: &Inputs) -> Vector {
        let elements: Vec<f64> = row.floats()[head * size..][..size].iter().map(|&x| x.into()).collect();
        let variance: f64 = (0..size).map(|i| inputs.roundoff.variance(row, head * size + i, elements[i])).sum();
        let norm_squared = dot(&elements, &elements);
        Vector { elements, norm_squared, relative_error_bound: (variance / norm_squared.max(f64::MIN_POSITIVE)).sqrt() }
    }
}

/// One head's decay at one token.
struct Decay {
    /// For each row of the state.
    factors: Vec<f64>,
    /// The largest factor, and the largest error bound of a factor's logarithm.
    slowest: f64,
    log_error_bound: f64,
}

impl Decay {
    fn new(log_decay: &Row, head: usize, heads: usize, key_size: usize) -> Decay {
        let own = log_decay.floats().len() / heads;
        let places = (0..key_size).map(|channel| head * own + channel % own);
        let factors: Vec<f64> = places.clone().map(|at| f64::from(log_decay.floats()[at]).exp()).collect();
        let log_error_bound = places.map(|at| log_decay.error_bound_at(at)).fold(0.0, f64::max);
        Decay { slowest: factors.iter().copied().fold(0.0, f64::max), factors, log_error_bound }
    }
}

impl Recurrence {
    pub fn new(op: DeltaRule) -> Recurrence {
        Recurrence { op, heads: Vec::new() }
    }
}

impl History for Recurrence {
    fn rows_read(&self, rows: &[usize], positions: Range<usize>) -> Vec<(ValueId, Vec<usize>)> {
        let DeltaRule { query, key, value, beta, log_decay, .. } = self.op;
        let written = [key, value, beta, log_decay].map(|operand| every_row(operand, &positions));
        [(query, rows.to_vec())].into_iter().chain(written).collect()
    }

    fn advance(&mut self, graph: &Graph, node: &Node, rows: &[usize], inputs: &Inputs) -> Vec<Row> {
        let DeltaRule { query, key, value, beta, log_decay, tiled, has_delta } = self.op;
        let key_shape = &graph.node(key).shape;
        let (key_size, heads, value_size) = (key_shape[1], node.shape[0], node.shape[1]);
        let empty = StateColumn { state: vec![0.0; key_size], variance: 0.0 };
        self.heads.resize_with(heads, || vec![empty.clone(); value_size]);
        let scan_head = |(head, columns): (usize, &mut Vec<StateColumn>)| {
            let key_head = if tiled { head % key_shape[0] } else { head / (heads / key_shape[0]) };
            let vector = |id, row| Vector::new(inputs.row(id, row), key_head, key_size, inputs);
            let mut outputs = Vec::new();
            for row in 0..inputs.length {
                let key = vector(key, row);
                let decay = Decay::new(inputs.row(log_decay, row), head, heads, key_size);
                write(columns, head, (&key, &decay), [value, beta].map(|id| &**inputs.row(id, row)), has_delta, inputs);
                if rows.binary_search(&row).is_ok() {
                    outputs.push(read(columns, &vector(query, row), key.relative_error_bound));
                }
            }
            outputs
        };
        let outputs: Vec<Vec<Vec<(f64, f64)>>> = self.heads.par_iter_mut().enumerate().map(scan_head).collect();
        let join = |index: usize| outputs.iter().flat_map(|head| &head[index]).copied().collect::<Vec<_>>();
        (0..rows.len()).map(|index| Row::from_floats(&join(index))).collect()
    }
}

fn write(
    columns: &mut [StateColumn],
    head: usize,
    (key, decay): (&Vector, &Decay),
    [value, beta]: [&Row; 2],
    has_delta: bool,
    inputs: &Inputs,
) {
    let (strength, offset, key_size) =
        (f64::from(beta.floats()[head]), head * columns.len(), key.elements.len() as f64);
    // With the delta term, a write replaces part of what the state held along the key, and of its error with it.
    let kept = if has_delta { 1.0 - (1.0 - (1.0 - strength * key.norm_squared).powi(2)) / key_size } else { 1.0 };
    for (index, StateColumn { state, variance }) in columns.iter_mut().enumerate() {
        state.iter_mut().zip(&decay.factors).for_each(|(s, factor)| *s *= factor);
        let v = f64::from(value.floats()[offset + index]);
        let predicted = if has_delta { dot(state, &key.elements) } else { 0.0 };
        let delta = strength * (v - predicted);
        state.iter_mut().zip(&key.elements).for_each(|(s, k)| *s += k * delta);

        let of_difference =
            inputs.roundoff.variance(value, offset + index, v) + (key.relative_error_bound * predicted).powi(2);
        let of_delta = strength.powi(2) * of_difference
            + (beta.error_bound_at(head) * (v - predicted)).powi(2)
            + (key.relative_error_bound.powi(2) + decay.log_error_bound.powi(2)) * delta.powi(2);
        *variance = *variance * decay.slowest.powi(2) * kept + of_delta * key.norm_squared / key_size;
    }
}

fn read(columns: &[StateColumn], query: &Vector, key_error_bound: f64) -> Vec<(f64, f64)> {
    let outputs: Vec<f64> = columns.iter().map(|column| dot(&column.state, &query.elements)).collect();
    let typical = (dot(&outputs, &outputs) / outputs.len() as f64).sqrt();
    // The state's error lies along the keys, as the state does, so it grows with the head's output too.
    let with_error_bound = |(&output, column): (&f64, &StateColumn)| {
        let rounding =
            query.relative_error_bound.powi(2) * dot(&column.state, &column.state) / column.state.len() as f64;
        let spread = ((column.variance + rounding) * query.norm_squared).sqrt();
        (output, spread + query.relative_error_bound.max(key_error_bound) * (typical + output.abs()))
    };
    outputs.iter().zip(columns).map(with_error_bound).collect()
}
