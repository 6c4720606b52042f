//! Softmax attention among the tokens of one step. It keeps nothing from one step to the next.

use std::ops::Range;

use rayon::prelude::*;

use super::attention::{Logits, attend};
use super::{History, every_row};
use crate::interpreter::{Inputs, Row};
use crate::{Graph, Node, ValueId, WholeAttention};

impl History for WholeAttention {
    fn rows_read(&self, rows: &[usize], positions: Range<usize>) -> Vec<(ValueId, Vec<usize>)> {
        vec![(self.query, rows.to_vec()), every_row(self.key, &positions), every_row(self.value, &positions)]
    }

    fn advance(&mut self, _: &Graph, node: &Node, rows: &[usize], inputs: &Inputs) -> Vec<Row> {
        let WholeAttention { query, key, value, scale } = *self;
        let all: Vec<_> =
            (0..inputs.length).map(|row| [key, value].map(|input| inputs.row(input, row).clone())).collect();
        let seen: Vec<_> = all.iter().collect();
        let logits = Logits { scale: scale.into(), soft_cap: None, sinks: None };
        let attend_row = |&row: &usize| attend(inputs.row(query, row), &seen, &node.shape, logits, inputs.roundoff);
        rows.par_iter().map(|row| Row::from_floats(&attend_row(row))).collect()
    }
}
