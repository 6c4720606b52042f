//! Whole attention has no KV cache, so all its operands are in buffers.

use sinter_ir::{ValueId, WholeAttention};

use super::{Place, Planned, Site};
use crate::plan::{Phase, Storage};

impl Planned for WholeAttention {
    fn label(&self, _: Phase) -> &'static str {
        "attention"
    }

    fn operands(&self, _: Site) -> Vec<(ValueId, Place)> {
        [self.query, self.key, self.value].map(|operand| (operand, Place::Buffer(Storage::Bf16))).into()
    }
}
