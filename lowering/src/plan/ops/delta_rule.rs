//! The delta rule takes chunks of a prefill from buffers, and decodes with a block for each head.

use sinter_ir::{DeltaRule, ValueId};

use super::{Place, Planned, Site};
use crate::plan::{Phase, Storage};

impl Planned for DeltaRule {
    fn label(&self, phase: Phase) -> &'static str {
        if phase == Phase::Prefill { "chunked delta rule" } else { "delta rule step" }
    }

    fn operands(&self, _: Site) -> Vec<(ValueId, Place)> {
        let [narrow, wide] = [Storage::Bf16, Storage::F32].map(Place::Buffer);
        vec![(self.query, narrow), (self.key, narrow), (self.value, narrow), (self.beta, wide), (self.log_decay, wide)]
    }

    fn decodes_by_heads(&self) -> bool {
        true
    }
}
