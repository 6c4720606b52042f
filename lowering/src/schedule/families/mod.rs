//! Chooses the kernels for each launch of a plan: their family, tiles, grid and shared memory. One file to a family.
//!
//! Each choice looks at one launch alone. What depends on neighbouring launches is left to the later passes.

mod attention;
mod delta_rule;
mod fusion;
mod gemm;
mod gemv;
mod gemv_tiling;
mod matmul;
mod one_wave;
mod sample;
mod select_blocks;
mod streamed_gemv;
mod whole_attention;

use sinter_ir::{Op, SequenceOp, ValueId};

pub use attention::attention;
pub use delta_rule::delta_chunks;
pub use sample::sample;
pub use select_blocks::select_blocks;
pub use whole_attention::whole_attention;

use super::kernel::Operand;
use super::launch::OpLaunches;
use super::memory::Bindings;
use super::scope::Scope;
use crate::{MatmulKind, Work};

/// For launch `at` of the plan. The error says why no kernel can take its sizes.
pub(crate) fn choose_kernels(scope: Scope, at: usize, bindings: &Bindings) -> Result<OpLaunches, String> {
    let launch = &scope.plan.launches[at];
    launch.matmuls().iter().try_for_each(|group| matmul::check_heads(scope, group))?;
    match launch.work {
        Work::Fusions => Ok(fusion::fusions(scope, &launch.fusions, bindings).into()),
        Work::Matmul(ref matmuls) if scope.plan.matmuls == MatmulKind::Gemm => Ok(gemm::gemm(scope, matmuls).into()),
        Work::Matmul(ref matmuls) => {
            let only_last_rows = scope.bucket.last_rows_from.is_some_and(|from| at >= from);
            Ok(gemv::gemv(scope, matmuls, &launch.fusions, only_last_rows).into())
        }
        Work::Sequence { node, .. } | Work::Heads { node, .. } => {
            let Op::Sequence(op) = &scope.graph.node(node).op else { unreachable!("the plan says so") };
            match op {
                SequenceOp::Attention(op) => attention::of_node(scope, op, launch, bindings),
                SequenceOp::DeltaRule(op) => delta_rule::of_node(scope, op, launch, bindings),
                SequenceOp::SelectBlocks(op) => select_blocks::of_node(scope, op, launch, bindings),
                SequenceOp::WholeAttention(op) => whole_attention::of_node(scope, op, launch),
            }
        }
    }
}

/// The node of a `Work::Sequence`, its inputs and its output.
fn buffers_of(launch: &crate::Launch) -> (ValueId, Vec<Operand>, Operand) {
    let Work::Sequence { node, ref inputs, output, .. } = launch.work else { unreachable!("the op has no other work") };
    (node, inputs.iter().copied().map(Operand::Buffer).collect(), Operand::Buffer(output))
}
