//! Instantiates `select_blocks.cuh`.

use sinter_lowering::schedule::{Arg, SelectBlocks};

use super::builder::KernelBuilder;
use crate::arithmetic::formula;

pub(super) fn write(out: &mut KernelBuilder, select: &SelectBlocks) {
    let SelectBlocks { ref shape, paging, decode, packed_heads, max_blocks, part_blocks, operands } = *select;
    let sizes = [
        ("DECODE", decode.into()),
        ("HEADS", shape.heads),
        ("PACKED_HEADS", packed_heads),
        ("WEIGHTED", shape.is_weighted.into()),
        ("HEAD_SIZE", shape.head_size),
        ("BLOCK_TOKENS", shape.block_tokens),
        ("COUNT", shape.count),
        ("MAX_BLOCKS", max_blocks),
        ("PART_BLOCKS", part_blocks),
        ("PAGE_TOKENS", paging.page_tokens),
        ("PAGES_PER_SEQUENCE", paging.pages_per_sequence),
    ];
    // The score may call the scalar functions of fusions.
    out.include("fusion.cuh");
    let score =
        format!("static DEVICE float score(float dot) {{ return {}; }}\n", formula(&shape.score, &|_| "dot".into()));
    out.run_skeleton(&sizes, &score, &[Arg::Rows, Arg::StepRows, Arg::Pages, out.scratch(), Arg::Tickets], &operands);
}
