//! Counts the bytes of weights and state that a launch moves for one row. Activations stay in L2, and do not count.

use std::collections::BTreeSet;

use sinter_ir::SequenceState;

use super::launch::Traffic;
use super::memory::Bindings;
use super::scope::Scope;
use crate::{Launch, Source};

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
    // The last cache reaches furthest back. One with a limit of its own is a short window, and counts as full.
    let (limit, mut bytes_per_position) = (state.caches.last().and_then(|cache| cache.max_tokens_read), 0);
    for cache in &state.caches {
        let bound = bindings.kv_caches.iter().find(|own| own.0.kind == cache.kind).map(|own| own.1);
        let bytes = bound.map_or(0, |own| own.elements * if own.is_fp8 { 1 } else { 2 } / own.entry_tokens);
        match cache.window.filter(|_| cache.max_tokens_read != limit) {
            Some(window) => fixed_bytes += window * bytes,
            None => bytes_per_position += bytes,
        }
    }
    let max_positions = limit.map_or(u64::MAX, |tokens| tokens as u64);
    Traffic { fixed_bytes: fixed_bytes as u64, bytes_per_position: bytes_per_position as u64, max_positions }
}
