//! Tells a pass that walks a partition which values a launch will be able to load.
//!
//! `fuse_primitives` stores a value in the first launch that computes it, if any later launch needs it too. So a pass
//! may take every value that an earlier launch computes as stored, though no buffer has been chosen yet.

use sinter_ir::ValueId;

use super::context::Context;
use super::partition::{SequenceOp, Wave};
use super::stored::Stored;
use crate::Storage;
use crate::analysis::Waves;

pub(super) struct Forecast<'a> {
    cx: &'a Context<'a>,
    order: &'a Waves,
    pub stored: Stored,
}

impl<'a> Forecast<'a> {
    pub fn new(cx: &'a Context<'a>, order: &'a Waves) -> Self {
        Forecast { cx, order, stored: cx.stored_at_start().0 }
    }

    /// Takes these values as stored, along with all that they are computed from.
    fn compute(&mut self, values: &[ValueId]) {
        let cx = self.cx;
        for value in cx.flow.cone(values, |value| !cx.takes_work(&self.stored, value)) {
            self.stored.add(cx.graph, value, cx.storage_for(value), 1);
        }
    }

    pub fn pass_sequence_op(&mut self, op: &SequenceOp) {
        self.compute(&[op.epilogue.unwrap_or(op.node)]);
    }

    /// Moves past the fusions that run before a wave's matmuls.
    pub fn pass_inputs(&mut self, wave: &Wave) {
        let operands = wave.matmuls().map(|matmul| (matmul.has_prologue, matmul.operands(self.cx.graph)));
        let needed =
            operands.flat_map(|(has_prologue, own)| own.route.into_iter().chain((!has_prologue).then_some(own.x)));
        self.compute(&Vec::from_iter(needed));
        if self.cx.has_gemms() {
            self.pass_side_fusions(wave);
        }
    }

    /// Moves past a wave's matmuls, and all that runs before or beside them.
    pub fn pass_matmuls(&mut self, wave: &Wave) {
        self.pass_side_fusions(wave);
        for matmul in wave.matmuls() {
            self.compute(&[matmul.operands(self.cx.graph).x]);
            if matmul.splits > 1 {
                self.stored.add(self.cx.graph, matmul.linears[0], Storage::F32, matmul.splits);
            }
            self.compute(&[matmul.epilogue.map_or(matmul.linears[0], |epilogue| epilogue.value)]);
            // A tail keeps none of the values that it ranks.
            matmul.tails.iter().for_each(|&tail| _ = self.stored.add(self.cx.graph, tail, Storage::I64, 1));
        }
    }

    fn pass_side_fusions(&mut self, wave: &Wave) {
        self.compute(&self.cx.small_values_for_later(&self.stored, self.order, wave.number));
        self.compute(&wave.top_ks);
    }
}
