//! The kernels of causal attention.

use super::{Described, Operand, flags};
use crate::schedule::memory::Paging;

#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub scale: f32,
    pub blocks: Option<BlockShape>,
    /// Keys and values are `fp8`, of `fp8_kv_cache.cuh`, instead of `bf16`.
    pub fp8_kv_cache: bool,
}

impl AttentionShape {
    /// The scale for a softmax in powers of two.
    pub fn log2_scale(&self) -> f32 {
        self.scale * std::f32::consts::LOG2_E
    }
}

#[derive(Clone, Copy, Debug)]
pub struct BlockShape {
    pub block_tokens: usize,
    pub count: usize,
}

/// Causal attention over the KV cache.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub shape: AttentionShape,
    pub paging: Paging,
    /// The head size, padded to whole tiles.
    pub width: usize,
    pub tiling: AttentionTiling,
    /// The query `bf16[row][heads][d]`; keys and values `[paged token][kv_heads][d]`, with this step's rows already
    /// written; the output, as the query; and the selected blocks, which are read only if the shape has blocks.
    pub operands: [Operand; 5],
}

#[derive(Clone, Copy, Debug)]
pub enum AttentionTiling {
    /// Decode: a team of `splits` blocks takes some heads and columns of one row.
    Row { team_heads: usize, columns: usize, splits: usize },
    /// Prefill, with a mask for the rows that see only selected blocks.
    Span { tile_keys: usize, mask_words: usize, workers: usize },
    /// Prefill of the rows beyond that mask, each of which gathers its own keys.
    Gather { tile_keys: usize, first_position: usize, listed_keys: usize },
}

impl Described for Attention {
    fn label(&self) -> &'static str {
        match self.tiling {
            AttentionTiling::Row { .. } => "attention_row",
            AttentionTiling::Span { .. } => "attention_span",
            AttentionTiling::Gather { .. } => "attention_gather",
        }
    }

    fn describe(&self) -> Vec<String> {
        vec![format!("{:?}, width {}{}", self.tiling, self.width, flags(&[(self.shape.fp8_kv_cache, "fp8 KV cache")]))]
    }
}
