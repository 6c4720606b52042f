//! Splits long, thin matrices along K in decode, so that they still fill the card.
//!
//! Each split stores its own partial sums and readers add them in order: no atomics, and no block waits for another.
//! Requires that no matmul has an epilogue yet. Guarantees that a split is whole records, and that the matmuls of one
//! input are split alike, so that they can share a prologue.
//!
//! ```text
//! matmul down (21 blocks read 10,240 columns each)   =>   matmul down in 8 splits (168 blocks read 1,280)
//! ```

use sinter_ir::{Op, ValueId};

use super::context::Context;
use super::partition::{Matmul, Partition};
use crate::analysis::{Linear, tile_count};
use crate::{MatmulKind, RECORD_COLS};

/// Below this, the warps of one block get through a row about as fast as a launch starts.
const LONG_COLS: usize = 4096;
/// Readers load every part.
const MAX_SPLITS: usize = 16;
/// A top k has no registers for more parts of its scores.
const MAX_RANKED_SPLITS: usize = 2;
/// A skinny GEMM's block shares its inputs among at least this many tiles, so it takes that many more to fill the card.
const SKINNY_BLOCK_TILES: usize = 4;
/// A shorter split would write more bytes of partial sums than it reads of weights.
const MIN_SKINNY_COLS: usize = 512;

pub(super) fn split_k(cx: &Context, mut partition: Partition) -> Partition {
    for wave in partition.waves.iter_mut().filter(|_| !cx.has_gemms()) {
        let by_input = wave.linears_by_input(cx.graph);
        // The schedule gives a launch with a route or a tail GEMVs, even in a plan for many rows.
        let is_plain = |matmul: &Matmul| matmul.tails.is_empty() && matmul.operands(cx.graph).route.is_none();
        let is_skinny = cx.bounds.matmuls == MatmulKind::SkinnyGemm && wave.matmuls().all(is_plain);
        for matmul in wave.matmuls_mut() {
            matmul.splits = splits(cx, &by_input[&matmul.operands(cx.graph).x], is_skinny);
        }
    }
    partition
}

fn may_be_router(cx: &Context, linear: ValueId) -> bool {
    let is_as_long = |scores| cx.graph.node(scores).elements() == cx.graph.node(linear).elements();
    cx.graph.nodes.iter().any(|node| matches!(node.op, Op::TopK { x, .. } if is_as_long(x)))
}

/// For the linears that share an input.
fn splits(cx: &Context, linears: &[ValueId], is_skinny: bool) -> usize {
    let (cols, tiles) = (Linear::of(cx.graph, linears[0]).cols, tile_count(cx.graph, linears));
    let is_dense = linears.iter().all(|&node| Linear::of(cx.graph, node).route.is_none());
    let multiprocessors = cx.options.multiprocessors;
    let (max_splits, wanted_tiles) = if is_skinny {
        // It is not worth twice the partial sums to fill the last eighth of the card.
        let max_splits =
            if linears.iter().any(|&node| may_be_router(cx, node)) { MAX_RANKED_SPLITS } else { MAX_SPLITS };
        ((cols / MIN_SKINNY_COLS).clamp(1, max_splits), SKINNY_BLOCK_TILES * multiprocessors * 7 / 8)
    } else if is_dense && cols >= LONG_COLS && 2 * tiles <= multiprocessors {
        (MAX_SPLITS, multiprocessors)
    } else {
        return 1;
    };
    // Powers of two keep a split inside one group of a grouped norm, which its prologue needs.
    let even = (0..=max_splits.ilog2()).map(|log| 1 << log).filter(|&splits| cols.is_multiple_of(splits * RECORD_COLS));
    even.clone().find(|splits| tiles * splits >= wanted_tiles).or(even.max()).unwrap_or(1)
}
