//! Block selection keeps each block's key in a KV cache of its own.

use sinter_ir::{SelectBlocks, ValueId};

use super::{Place, Planned};
use crate::plan::{KvCache, Phase, Storage};

impl Planned for SelectBlocks {
    fn label(&self, _: Phase) -> &'static str {
        "select blocks"
    }

    fn operands(&self, node: ValueId) -> Vec<(ValueId, Place)> {
        vec![(self.query, Place::Buffer(Storage::Bf16)), (self.key, Place::KvCache(KvCache::BlockKeys(node)))]
    }

    fn result(&self) -> Storage {
        Storage::I64
    }
}
