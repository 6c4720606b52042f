//! What GEMV and GEMM kernels share.

use super::fusion::schedule_fusion;
use crate::schedule::kernel::Matmul;
use crate::schedule::scope::{Scope, check_size};
use crate::{MatmulGroup, TILE_ROWS};

/// See `Matmul::heads`.
pub(super) fn heads(scope: Scope, group: &MatmulGroup) -> usize {
    scope.graph.linear_heads(scope.graph.node(group.tiles[0].linear))
}

/// All the rows of a tile share their input.
pub(super) fn check_heads(scope: Scope, group: &MatmulGroup) -> Result<(), String> {
    match heads(scope, group) {
        1 => Ok(()),
        heads => {
            check_size("the outputs of each head", scope.graph.matrix(group.matrix()).rows / heads, TILE_ROWS, 1 << 24)
        }
    }
}

pub(super) fn matmul(scope: Scope, group: &MatmulGroup) -> Matmul {
    Matmul {
        name: scope.graph.matrix(group.matrix()).name.clone(),
        layout: scope.resources.layout(group.matrix()).clone(),
        tiles: group.tiles.clone(),
        route: group.route.map(|route| scope.resources.route(route)),
        heads: heads(scope, group),
        // `share_with_cpu` decides this.
        cpu: None,
        // Each thread finishes outputs of its own.
        epilogue: schedule_fusion(scope, &group.epilogue, 1),
        within: group.within.clone(),
    }
}
