//! The kernels of whole attention.

use super::attention::AttentionShape;
use super::{Described, Operand, flags};

/// Attention among the rows of one step.
#[derive(Clone, Copy, Debug)]
pub struct WholeAttention {
    pub shape: AttentionShape,
    /// The first of the two launches packs keys and values into panels, and the second attends.
    pub packs: bool,
    pub value_rows: usize,
    /// The tiles of keys in one stage of the pipeline.
    pub tiles: usize,
    pub wgmma: bool,
    /// The query `bf16[row][heads][d]`, keys and values `bf16[row][kv_heads][d]`, and the output, as the query.
    pub operands: [Operand; 4],
}

impl Described for WholeAttention {
    fn label(&self) -> &'static str {
        if self.packs { "attention_panels" } else { "attention_whole" }
    }

    fn describe(&self) -> Vec<String> {
        vec![format!("{} tiles a stage, {} value rows{}", self.tiles, self.value_rows, flags(&[(self.wgmma, "wgmma")]))]
    }
}
