//! Instantiates the skeletons of causal attention. `attention_tiles.cuh` describes the sizes that they share.

use sinter_lowering::schedule::{Arg, Attention, AttentionTiling, BlockShape, WindowShape};

use super::builder::KernelBuilder;

pub(super) fn write(out: &mut KernelBuilder, attention: &Attention) {
    let &Attention { shape, paging, width, tiling, is_chunk, operands } = attention;
    let BlockShape { block_tokens, count } = shape.blocks.unwrap_or(BlockShape { block_tokens: 1, count: 0 });
    let window = shape.window.unwrap_or(WindowShape { tokens: 0, ring_entries: 0 });
    let common = [
        ("HEADS", shape.heads),
        ("KV_HEADS", shape.kv_heads),
        ("HEAD_SIZE", shape.head_size),
        ("VALUE_SIZE", shape.value_size),
        ("WIDTH", width),
        ("LATENT", shape.is_latent.into()),
        ("SINKS", shape.has_sinks.into()),
        ("BLOCK_TOKENS", block_tokens),
        ("SELECTED", count),
        ("SUMMARIES", shape.has_summaries.into()),
        ("WINDOW", window.tokens),
        ("RING_ENTRIES", window.ring_entries),
        ("BESIDE_RING", (is_chunk && shape.window.is_some()).into()),
        ("PAGE_TOKENS", paging.page_tokens),
        ("PAGES_PER_SEQUENCE", paging.pages_per_sequence),
    ];
    let own: &[_] = match tiling {
        AttentionTiling::Row { team_heads, columns, splits } => {
            &[("TEAM_HEADS", team_heads), ("COLUMNS", columns), ("SPLITS", splits)]
        }
        AttentionTiling::Span { tile_keys, mask_words, workers, wgmma } => {
            &[("TILE_KEYS", tile_keys), ("MASK_WORDS", mask_words), ("WORKERS", workers), ("WGMMA", wgmma.into())]
        }
        AttentionTiling::Gather { tile_keys, first_position, listed_keys } => {
            &[("TILE_KEYS", tile_keys), ("FIRST_POSITION", first_position), ("LISTED_KEYS", listed_keys)]
        }
        AttentionTiling::Sliced { spans, queries, slices, value_width, tile_keys, stages, splits, merge_keys } => &[
            ("SPANS", spans.into()),
            ("QUERIES", queries),
            ("SLICES", slices),
            ("VALUE_WIDTH", value_width),
            ("TILE_KEYS", tile_keys),
            ("STAGES", stages),
            ("SPLITS", splits),
            ("MERGE_KEYS", merge_keys),
        ],
        AttentionTiling::Keep { rows } => &[("KEPT_ROWS", rows)],
    };
    let cached = if shape.fp8_kv_cache { "fp8" } else { "bf16" };
    let (scale, cap) = (shape.log2_scale(), shape.soft_cap.unwrap_or(0.0));
    let members =
        format!("using Cached = {cached};\nstatic constexpr float LOG2_SCALE = {scale:e}f, SOFT_CAP = {cap:e}f;\n");
    let fixed = [Arg::Rows, Arg::StepRows, Arg::Pages, out.scratch(), Arg::Tickets];
    out.run_skeleton(&[&common, own].concat(), &members, &fixed, &operands);
}
