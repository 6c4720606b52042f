//! Moves the primitives before a GEMV or a delta rule into its own blocks, where repeating them costs less than a launch.
//!
//! Each block of a one-row GEMV then works out its slice of the input, such as a norm, while its first weights are in
//! flight. Each head of the delta rule works out its own convolution and gates.
//!
//! Requires that splits and epilogues are final, since they decide what a prologue has to load. Guarantees that the
//! matmuls of one input all have the prologue, or none of them.
//!
//! ```text
//! (a launch that normalises x); matmul q; matmul k   =>   matmul q with prologue; matmul k with prologue
//! ```

use super::context::Context;
use super::forecast::Forecast;
use super::inline::{Enclosing, inline_values};
use super::partition::{Matmul, Partition};
use super::stored::Stored;
use crate::analysis::{Linear, tile_count};
use crate::{Expr, Fusion, Phase, Storage};

/// A block of 256 threads holds its slice in registers, 16 elements to a thread.
const MAX_LANES: usize = 4096;
/// What each block may load. Beyond it, the repeats through L2 cost more than a launch.
const MAX_LOADS: usize = 3 * MAX_LANES;
/// With more tiles than this for each multiprocessor, blocks run in several rounds, and each round repeats the wait.
const MAX_TILES_PER_MULTIPROCESSOR: usize = 16;

pub(super) fn fuse_prologues(cx: &Context, mut partition: Partition) -> Partition {
    for op in partition.waves.iter_mut().flat_map(|wave| &mut wave.sequence_ops) {
        op.has_prologue = op.has_holes(cx.graph, cx.bounds.phase);
    }
    if cx.bounds.phase != Phase::Single {
        return partition;
    }
    let mut forecast = Forecast::new(cx, &partition.order);
    for wave in &mut partition.waves {
        wave.sequence_ops.iter().for_each(|op| forecast.pass_sequence_op(op));
        let by_input = wave.linears_by_input(cx.graph);
        for matmul in wave.matmuls_mut() {
            let linears = &by_input[&matmul.operands(cx.graph).x];
            // The CPU needs the input of its experts stored.
            let is_routed = |&linear: &_| Linear::of(cx.graph, linear).route.is_some();
            matmul.has_prologue = !(cx.options.cpu_experts && linears.iter().any(is_routed))
                && tile_count(cx.graph, linears) <= MAX_TILES_PER_MULTIPROCESSOR * cx.options.multiprocessors
                && prologue(cx, &forecast.stored, matmul).is_some_and(|fusion| is_affordable(&fusion));
        }
        forecast.pass_matmuls(wave);
    }
    partition
}

/// `None` if the input is stored as the GEMV reads it, differs from expert to expert, or cannot be inlined.
fn prologue(cx: &Context, stored: &Stored, matmul: &Matmul) -> Option<Fusion> {
    let Linear { x, cols, .. } = matmul.operands(cx.graph);
    let applies = stored.exact(cx.graph, x, Storage::Bf16).is_none() && cx.graph.node(x).elements() == cols;
    applies.then(|| inline_values(cx.graph, stored, &[x], cols / matmul.splits, Enclosing::Nothing).ok())?
}

fn is_affordable(Fusion { exprs, .. }: &Fusion) -> bool {
    let loads = exprs.iter().map(|(id, scalar)| match scalar.expr {
        Expr::Load(..) | Expr::Past { .. } => exprs.lane_var(id).map_or(1, |var| exprs.extent(var)),
        // A table may be in host memory, which every block would then read.
        Expr::Table { .. } => MAX_LOADS + 1,
        _ => 0,
    });
    loads.sum::<usize>() <= MAX_LOADS && exprs.extents[1..].iter().all(|&extent| extent <= MAX_LANES)
}
