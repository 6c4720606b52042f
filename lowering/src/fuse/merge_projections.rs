//! Makes one launch of a wave's matmuls. Each keeps its own scheme, input and epilogue.
//!
//! Requires nothing. Guarantees that the matmuls keep their order, and that in prefill only those on one route, or on
//! none, share a launch, since a GEMM's grid is shaped by its route.
//!
//! ```text
//! matmul q; matmul k; matmul v   =>   matmul q + matmul k + matmul v
//! ```

use super::context::Context;
use super::partition::{Matmul, Partition};

pub(super) fn merge_projections(cx: &Context, mut partition: Partition) -> Partition {
    let route = |matmul: &Matmul| matmul.operands(cx.graph).route;
    for wave in &mut partition.waves {
        for matmul in std::mem::take(&mut wave.launches).into_iter().flatten() {
            match wave.launches.iter_mut().find(|launch| !cx.has_gemms() || route(&launch[0]) == route(&matmul)) {
                Some(launch) => launch.push(matmul),
                None => wave.launches.push(vec![matmul]),
            }
        }
    }
    partition
}
