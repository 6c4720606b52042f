//! Attention reads keys and values from its KV cache alone, so the launch before it stores them there.

use sinter_ir::{Attention, ValueId};

use super::{Place, Planned};
use crate::plan::{KvCache, Phase, Storage};

impl Planned for Attention {
    fn label(&self, _: Phase) -> &'static str {
        "attention"
    }

    fn operands(&self, node: ValueId) -> Vec<(ValueId, Place)> {
        let mut operands = vec![
            (self.query, Place::Buffer(Storage::Bf16)),
            (self.key, Place::KvCache(KvCache::Keys(node))),
            (self.value, Place::KvCache(KvCache::Values(node))),
        ];
        operands.extend(self.blocks.map(|blocks| (blocks, Place::Buffer(Storage::I64))));
        operands
    }
}
