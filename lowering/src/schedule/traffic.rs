//! Counts the bytes of weights and state that a launch moves for one row. Activations stay in L2, and do not count.

use std::collections::BTreeSet;

use sinter_ir::SequenceState;

use super::launch::Traffic;
use super::memory::{Bindings, PagedCache};
use super::scope::Scope;
use crate::{KvCache, Launch, Source};

pub(super) fn traffic(scope: Scope, launch: &Launch, bindings: &Bindings) -> Traffic {
    let graph = scope.graph;
    let param_bytes = |source: &Source| match *source {
        Source::Param(param) => 4 * graph.param(param).shape.iter().product::<usize>(),
        _ => 0,
    };
    let mut fixed_bytes: usize = bindings.arrays.keys().map(param_bytes).sum();
    let tiles = launch.matmuls().iter().flat_map(|group| &group.tiles);
    for (linear, matrix) in BTreeSet::from_iter(tiles.map(|tile| (tile.linear, tile.matrix))) {
        let picks = graph.node(linear).elements() / graph.matrix(matrix).rows;
        fixed_bytes += picks * scope.resources.layout(matrix).bytes();
    }
    let state = launch.sequence_op().map_or(SequenceState::NONE, |node| graph.sequence_state(graph.node(node)));
    // A recurrent state is read and written.
    fixed_bytes += 2 * 4 * state.fixed_elements;
    let position_bytes = |kv_cache: &KvCache| {
        let PagedCache { elements, entry_tokens, is_fp8, .. } = bindings.kv_caches[kv_cache];
        elements * if is_fp8 { 1 } else { 2 } / entry_tokens
    };
    let bytes_per_position: usize = launch.kv_caches_read().iter().map(position_bytes).sum();
    let max_positions = state.max_tokens_read.map_or(u64::MAX, |tokens| tokens as u64);
    Traffic { fixed_bytes: fixed_bytes as u64, bytes_per_position: bytes_per_position as u64, max_positions }
}
