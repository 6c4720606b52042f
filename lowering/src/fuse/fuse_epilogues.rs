//! Moves the primitives after a matmul or a delta rule into its kernel, as far as every use of its result passes through
//! one value.
//!
//! A matmul's block takes one tile of weights for each distinct place at which the epilogue reads the linears. That one
//! rule pairs gate with up, brings a token's experts together, and averages residual streams.
//!
//! Requires that each matmul has one linear and a launch of its own. Guarantees that no tile is computed twice, that a
//! block's tiles fit its kernel, and that a split matmul gets no epilogue.
//!
//! ```text
//! matmul gate; matmul up   (hidden = silu(gate) * up)   =>   matmul gate, up -> hidden
//! ```

use sinter_ir::ValueId;

use super::context::Context;
use super::forecast::Forecast;
use super::inline_epilogue::{InlinedEpilogue, head_epilogue, matmul_epilogue, own_tile};
use super::partition::{Epilogue, Matmul, Partition};
use super::stored::Stored;
use crate::MatmulKind;
use crate::analysis::{Linear, Waves, tile_count};

/// In decode a warp takes one of a group's tiles. In prefill it holds the sums of all of them in registers.
const MAX_DECODE_TILES: usize = 16;
const MAX_PREFILL_TILES: usize = 4;
const MAX_FAN_OUT: usize = 8;

pub(super) fn fuse_epilogues(cx: &Context, mut partition: Partition) -> Partition {
    let (graph, order) = (cx.graph, &partition.order);
    let mut forecast = Forecast::new(cx, order);
    for wave in &mut partition.waves {
        for op in &mut wave.sequence_ops {
            if op.has_holes(graph, cx.bounds.phase) {
                let mut furthest_first = order.funnels(&cx.flow, op.node).into_iter().rev();
                op.epilogue =
                    furthest_first.find(|&value| head_epilogue(graph, &forecast.stored, op.node, value).is_some());
            }
            forecast.pass_sequence_op(op);
        }
        forecast.pass_inputs(wave);
        let (by_input, mut fused) = (wave.linears_by_input(graph), Vec::<Matmul>::new());
        for matmul in wave.launches.drain(..).flatten() {
            let (node, siblings) = (matmul.linears[0], &by_input[&matmul.operands(graph).x]);
            if fused.iter().any(|earlier| earlier.linears.contains(&node)) {
                continue;
            }
            fused.push(
                match (matmul.splits == 1).then(|| furthest(cx, order, &forecast.stored, node, siblings)).flatten() {
                    Some((linears, epilogue)) => Matmul { linears, epilogue: Some(epilogue), ..matmul },
                    None => matmul,
                },
            );
        }
        wave.launches = fused.into_iter().map(|matmul| vec![matmul]).collect();
        forecast.pass_matmuls(wave);
    }
    partition
}

/// The furthest epilogue that a linear can have, and those of its `siblings` on the same input that it reads.
fn furthest(
    cx: &Context,
    order: &Waves,
    stored: &Stored,
    node: ValueId,
    siblings: &[ValueId],
) -> Option<(Vec<ValueId>, Epilogue)> {
    let kind = |node| {
        let Linear { route, rows, matrix, .. } = Linear::of(cx.graph, node);
        (route, rows, cx.weights.format(matrix))
    };
    order.funnels(&cx.flow, node).into_iter().rev().find_map(|value| {
        let joins = |&other: &ValueId| kind(other) == kind(node) && order.funnels(&cx.flow, other).contains(&value);
        let linears: Vec<ValueId> = siblings.iter().copied().filter(joins).collect();
        let works = |&epilogue: &Epilogue| {
            matmul_epilogue(cx.graph, stored, &linears, epilogue)
                .is_some_and(|inlined| suits_kernel(cx, &linears, &inlined))
        };
        let epilogue = (1..=MAX_FAN_OUT).map(|fan_out| Epilogue { value, fan_out }).find(works)?;
        Some((linears, epilogue))
    })
}

fn suits_kernel(cx: &Context, linears: &[ValueId], InlinedEpilogue { tiles, fusion, .. }: &InlinedEpilogue) -> bool {
    let is_grouped = cx.bounds.matmuls != MatmulKind::Gemv && Linear::of(cx.graph, linears[0]).route.is_some();
    let fits = tiles.len() <= if cx.has_gemms() || is_grouped { MAX_PREFILL_TILES } else { MAX_DECODE_TILES };
    let reads_each_once = tiles.len() * fusion.groups() == tile_count(cx.graph, linears)
        && linears.iter().all(|&node| tiles.iter().any(|tile| tile.linear == node));
    // A block that groups rows serves one expert or head, so all its tiles must be the same tile of the same pick.
    let serves_one_expert = || {
        let own = own_tile(cx.graph, linears[0]);
        fusion.groups() == tile_count(cx.graph, &linears[..1])
            && tiles.iter().all(|tile| tile.tile == own.tile && tile.pick == own.pick)
    };
    let has_heads = cx.has_gemms() && cx.graph.linear_heads(cx.graph.node(linears[0])) > 1;
    fits && reads_each_once && (!(is_grouped || has_heads) || serves_one_expert())
}
