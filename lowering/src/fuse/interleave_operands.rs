//! Stores the inputs of prefill matmuls in the order in which tensor cores read them.
//!
//! A lane decodes 16 neighbouring weights, so that they share a scale, while an `mma` gives each lane every fourth
//! pair. A dot product ignores order, so whatever writes the activations makes up the difference: in each run of 64,
//! pair `p` of lane `t` goes to `4p + t`. Fusions can address a buffer in either order; other skeletons cannot.
//!
//! Requires nothing. Guarantees that an interleaved buffer is used only by fusions and by GEMMs of whole records.
//!
//! ```text
//! fusion -> x; matmul q (input x)   =>   fusion -> x, interleaved; matmul q (input x, interleaved)
//! ```

use super::context::Context;
use crate::{BufferId, MatmulInput, Plan, RECORD_COLS, Work};

/// Where an element of an interleaved buffer lies.
pub fn interleaved_position(element: usize) -> usize {
    let (lane, pair) = (element % RECORD_COLS / 16, element % 16 / 2);
    element - element % RECORD_COLS + 2 * (4 * pair + lane) + element % 2
}

pub(super) fn interleave_operands(cx: &Context, mut plan: Plan) -> Plan {
    if !cx.has_gemms() {
        return plan;
    }
    let (mut wanted, mut refused): (Vec<BufferId>, _) = (Vec::new(), vec![plan.output]);
    for launch in &plan.launches {
        if !matches!(launch.work, Work::Fusions | Work::Matmul(_)) {
            refused.extend(launch.reads().into_iter().chain(launch.writes()));
        }
        for group in launch.matmuls() {
            if let MatmulInput::Buffer { buffer, .. } = group.input {
                let whole_records = cx.graph.matrix(group.matrix()).cols.is_multiple_of(RECORD_COLS);
                if whole_records { &mut wanted } else { &mut refused }.push(buffer);
            }
        }
    }
    for (buffers, interleaved) in [(wanted, true), (refused, false)] {
        for buffer in buffers {
            plan.buffers[buffer.0 as usize].interleaved = interleaved;
        }
    }
    plan
}
