//! Attention reads keys and values from its KV caches, so the launch before it stores them there. The exception is a
//! window in prefill, whose ring is too short for a chunk.

use sinter_ir::{Attention, ValueId};

use super::{Place, Planned, Site};
use crate::plan::{Phase, Storage};

impl Planned for Attention {
    fn label(&self, _: Phase) -> &'static str {
        "attention"
    }

    fn operands(&self, site: Site) -> Vec<(ValueId, Place)> {
        let mut operands = vec![(self.query, Place::Buffer(Storage::Bf16))];
        operands.extend(site.cached_operands());
        operands.extend(self.blocks.map(|blocks| (blocks, Place::Buffer(Storage::I64))));
        operands.extend(self.sinks.map(|sinks| (sinks, Place::Buffer(Storage::F32))));
        operands
    }
}
