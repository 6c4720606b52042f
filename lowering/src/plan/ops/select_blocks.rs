//! Block selection keeps each block's key in a KV cache of its own.

use sinter_ir::{SelectBlocks, ValueId};

use super::{Place, Planned, Site};
use crate::plan::{Phase, Storage};

impl Planned for SelectBlocks {
    fn label(&self, _: Phase) -> &'static str {
        "select blocks"
    }

    fn operands(&self, site: Site) -> Vec<(ValueId, Place)> {
        let weights = self.weights.map(|weights| (weights, Place::Buffer(Storage::F32)));
        [(self.query, Place::Buffer(Storage::Bf16))].into_iter().chain(site.cached_operands()).chain(weights).collect()
    }

    fn result(&self) -> Storage {
        Storage::I64
    }
}
