//! The kernels of causal attention.

use super::{Described, Operand, flags};
use crate::schedule::memory::Paging;

#[derive(Clone, Copy, Debug, Default)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub value_size: usize,
    /// The values are the first elements of the keys.
    pub is_latent: bool,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub has_sinks: bool,
    pub blocks: Option<BlockShape>,
    /// Each of `blocks` is one latent key in a cache of its own, which is seen beside the tokens.
    pub has_summaries: bool,
    pub window: Option<WindowShape>,
    /// Keys and values are `fp8`, of `fp8_kv_cache.cuh`, instead of `bf16`.
    pub fp8_kv_cache: bool,
}

impl AttentionShape {
    /// Over every token, with values like the keys, in bf16.
    pub fn plain(heads: usize, kv_heads: usize, head_size: usize, scale: f32) -> AttentionShape {
        AttentionShape { heads, kv_heads, head_size, value_size: head_size, scale, ..AttentionShape::default() }
    }

    /// The query heads that share a KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The scale for a softmax in powers of two.
    pub fn log2_scale(&self) -> f32 {
        self.scale * std::f32::consts::LOG2_E
    }
}

#[derive(Clone, Copy, Debug)]
pub struct BlockShape {
    pub block_tokens: usize,
    /// How many are selected. With summaries, 0 means all of them.
    pub count: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct WindowShape {
    pub tokens: usize,
    pub ring_entries: usize,
}

/// Causal attention over the KV cache.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub shape: AttentionShape,
    pub paging: Paging,
    /// The head size, padded to whole tiles.
    pub width: usize,
    pub tiling: AttentionTiling,
    /// The rows are one chunk. Otherwise they decode.
    pub is_chunk: bool,
    /// The query `bf16[row][heads][d]`; the KV caches of keys `[token][kv_heads][d]` and values `[token][kv_heads][dv]`;
    /// the output `bf16[row][heads][dv]`; and, where the shape has them, the selected blocks `i64[row][count]`, the
    /// sinks `f32[row][heads]` and the cache of summaries. The caches have this step's rows, except a chunk's in a
    /// window. Those are in the last two operands: its keys and values as `bf16[row][kv_heads][size]`.
    pub operands: [Operand; 9],
}

#[derive(Clone, Copy, Debug)]
pub enum AttentionTiling {
    /// Decode: a team of `splits` blocks takes some heads and columns of one row.
    Row { team_heads: usize, columns: usize, splits: usize },
    /// Prefill, with a mask for the rows that see only selected blocks.
    Span { tile_keys: usize, mask_words: usize, workers: usize, wgmma: bool },
    /// Prefill of the rows beyond that mask, each of which gathers its own keys.
    Gather { tile_keys: usize, first_position: usize, listed_keys: usize },
    /// Wide or latent heads: `slices` warps share 16 of a block's queries. With `spans` those are of several rows.
    Sliced {
        spans: bool,
        queries: usize,
        slices: usize,
        value_width: usize,
        tile_keys: usize,
        stages: usize,
        splits: usize,
        merge_keys: usize,
    },
    /// No attention: copies up to this many of the last rows into the ring of a window.
    Keep { rows: usize },
}

impl Described for Attention {
    fn label(&self) -> &'static str {
        match self.tiling {
            AttentionTiling::Row { .. } => "attention_row",
            AttentionTiling::Span { .. } => "attention_span",
            AttentionTiling::Gather { .. } => "attention_gather",
            AttentionTiling::Sliced { .. } => "attention_sliced",
            AttentionTiling::Keep { .. } => "attention_keep",
        }
    }

    fn describe(&self) -> Vec<String> {
        let ring = self.shape.window.map(|window| format!(", ring of {}", window.ring_entries)).unwrap_or_default();
        let flags = flags(&[(self.shape.fp8_kv_cache, "fp8 KV cache")]);
        vec![format!("{:?}, width {}{ring}{flags}", self.tiling, self.width)]
    }
}
