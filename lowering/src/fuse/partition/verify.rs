//! The invariants of a partition. A failure here is a fault of the compiler.
//!
//! - Every structured op that the plan needs appears once, in a later wave than its operands. A tail is in its operand's.
//! - Every use of what an epilogue replaces passes through the epilogue's value.
//! - The linears of a matmul share their input and route, and the matmuls of one input share their splits and prologue.
//! - Each phase has only what its kernels can do.

use sinter_ir::{Graph, ValueId};

use super::{Matmul, Partition, SequenceOp, Wave};
use crate::analysis::{Dataflow, Linear, is_structured, ranked_linear};
use crate::{LoweringError, MatmulKind, Phase, RECORD_COLS};

type Checked = Result<(), (ValueId, &'static str)>;

fn require(holds: bool, node: ValueId, otherwise: &'static str) -> Checked {
    if holds { Ok(()) } else { Err((node, otherwise)) }
}

impl Partition {
    pub fn verify(&self, graph: &Graph) -> Result<(), LoweringError> {
        self.verify_with(graph, &self.bounds.dataflow(graph))
    }

    pub(crate) fn verify_with(&self, graph: &Graph, flow: &Dataflow) -> Result<(), LoweringError> {
        let check_wave = |wave: &Wave| {
            wave.sequence_ops.iter().try_for_each(|op| self.check_sequence_op(graph, flow, op))?;
            wave.matmuls().try_for_each(|matmul| self.check_matmul(graph, flow, wave, matmul))
        };
        self.check_order(graph, flow).and_then(|()| self.waves.iter().try_for_each(check_wave)).map_err(
            |(node, what)| LoweringError(format!("the partition is invalid at {}: {what}", graph.node(node).path)),
        )
    }

    fn check_order(&self, graph: &Graph, flow: &Dataflow) -> Checked {
        let mut placed = vec![0; graph.nodes.len()];
        for wave in &self.waves {
            let ops = wave.sequence_ops.iter().map(|op| &op.node).chain(&wave.top_ks);
            for &node in ops.chain(wave.matmuls().flat_map(|matmul| &matmul.linears)) {
                let is_ready = graph.node(node).op.inputs().iter().all(|&operand| self.order.of(operand) < wave.number);
                require(is_ready && self.order.of(node) == wave.number, node, "it is in the wrong wave")?;
                placed[node.0 as usize] += 1;
            }
            wave.matmuls().flat_map(|matmul| &matmul.tails).for_each(|tail| placed[tail.0 as usize] += 1);
        }
        let mut needed = flow.values.iter().filter(|&&value| is_structured(&graph.node(value).op));
        needed.try_for_each(|&node| require(placed[node.0 as usize] == 1, node, "it must be in exactly one launch"))
    }

    fn check_epilogue(&self, flow: &Dataflow, node: ValueId, epilogue: Option<ValueId>) -> Checked {
        let is_funnel = |value| self.order.funnels(flow, node).contains(&value);
        require(epilogue.is_none_or(is_funnel), node, "it has a use that bypasses its epilogue")
    }

    fn check_sequence_op(&self, graph: &Graph, flow: &Dataflow, op: &SequenceOp) -> Checked {
        let has_holes = op.has_holes(graph, self.bounds.phase);
        require(has_holes || !(op.has_prologue || op.epilogue.is_some()), op.node, "its kernel can fuse nothing")?;
        self.check_epilogue(flow, op.node, op.epilogue)
    }

    fn check_matmul(&self, graph: &Graph, flow: &Dataflow, wave: &Wave, matmul: &Matmul) -> Checked {
        let (phase, first, Linear { x, route, cols, .. }) =
            (self.bounds.phase, matmul.linears[0], matmul.operands(graph));
        for &node in &matmul.linears {
            let own = Linear::of(graph, node);
            require((own.x, own.route) == (x, route), node, "it differs from its matmul in input or route")?;
            self.check_epilogue(flow, node, matmul.epilogue.map(|epilogue| epilogue.value))?;
        }
        require(matmul.linears.len() == 1 || matmul.epilogue.is_some(), first, "only an epilogue joins linears")?;
        let mut siblings = wave.matmuls().filter(|other| other.operands(graph).x == x);
        let agrees = |other: &Matmul| (other.splits, other.has_prologue) == (matmul.splits, matmul.has_prologue);
        require(siblings.all(agrees), first, "the matmuls of one input differ in their splits or prologue")?;
        if matmul.splits != 1 {
            require(cols.is_multiple_of(matmul.splits * RECORD_COLS), first, "its splits cut through a record")?;
            require(matmul.epilogue.is_none(), first, "an epilogue needs whole sums, and a split has only a part")?;
        }
        let is_own_top_k = |tail: &ValueId| ranked_linear(graph, *tail) == Some(first);
        require(matmul.tails.iter().all(is_own_top_k), first, "a tail must be a top k of the matmul's own result")?;
        require(phase == Phase::Single || !matmul.has_prologue, first, "only a step of one row has prologues")?;
        if self.bounds.matmuls != MatmulKind::Gemm {
            return Ok(());
        }
        require(matmul.splits == 1 && matmul.tails.is_empty(), first, "a GEMM has neither splits nor tails")?;
        let mut launches = wave.launches.iter().filter(|launch| launch.iter().any(|other| other.linears[0] == first));
        let shares_route = launches.all(|launch| launch[0].operands(graph).route == route);
        require(shares_route, first, "the matmuls of one GEMM must share their route")
    }
}
