//! Lays out the rollback log of a step whose rows may be taken back, and plans the commit of those that are accepted.
//!
//! Rings and KV caches are indexed by position, so a rejected row is simply overwritten. A recurrent state has no such
//! index, so its updates wait in the log. Guarantees that each logged state has room of its own, and one commit.
//!
//! Before: `delta_span; delta_span`. After: `delta_span -> log[0]; delta_span -> log[n]`, and `delta_commit` of both.

use super::kernel::{DeltaCommit, DeltaShape, DeltaUpdate, Kernel, SequenceKernel};
use super::launch::{Covers, Grid, Launch, OpLaunches};
use super::memory::Arg;

const COMMIT_THREADS: usize = 256;
const COMMIT_ITEMS: usize = 4;
/// Keeps a commit's arguments well within a kernel's limit of 4 KiB.
const MAX_COMMITTED_STATES: usize = 128;

/// The bytes of one state's log: a `DeltaUpdate` of `delta_span.cuh` for each row and head.
pub(super) fn logged_bytes(shape: &DeltaShape, max_rows: usize) -> usize {
    (max_rows * shape.heads * 4 * (shape.key_size + shape.value_size + shape.logged_decays())).next_multiple_of(256)
}

/// Returns the log's bytes and the launches that commit it. Where layers are `cut`, any two states may end up on
/// different devices, so each has a launch of its own.
pub(super) fn log_updates(ops: &mut [OpLaunches], log_rows: usize, cut: bool) -> (usize, Vec<Launch>) {
    let (mut bytes, mut logged) = (0, Vec::new());
    let is_step =
        |own: &Launch| matches!(&own.kernel, Kernel::Sequence(own) if matches!(**own, SequenceKernel::DeltaStep(_)));
    let logs_every_row = ops.iter().flat_map(|op| &op.launches).any(is_step);
    for launch in ops.iter_mut().flat_map(|op| &mut op.launches).filter(|_| log_rows > 0) {
        let Kernel::Sequence(kernel) = &mut launch.kernel else { continue };
        let (shape, state, offset) = match &mut **kernel {
            SequenceKernel::DeltaStep(step) => match &mut step.update {
                DeltaUpdate::Logged { offset, .. } => (step.shape, step.state, offset),
                DeltaUpdate::InPlace { .. } => continue,
            },
            SequenceKernel::DeltaRows(rows) => (rows.shape, rows.state, &mut rows.log_offset),
            _ => continue,
        };
        *offset = bytes;
        logged.push((shape, (state, bytes)));
        bytes += logged_bytes(&shape, log_rows);
    }
    let max_states = if cut { 1 } else { MAX_COMMITTED_STATES };
    let groups = logged.chunk_by(|a, b| a.0 == b.0).flat_map(|alike| alike.chunks(max_states));
    (bytes, groups.map(|group| commit(group[0].0, group.iter().map(|own| own.1).collect(), logs_every_row)).collect())
}

/// One launch serves all of a step's spans.
fn commit(shape: DeltaShape, states: Vec<(Arg, usize)>, logs_every_row: bool) -> Launch {
    let blocks_per_state =
        shape.heads * (shape.key_size * shape.value_size / 4).div_ceil(COMMIT_THREADS * COMMIT_ITEMS);
    let grid = Grid::per_span(blocks_per_state * states.len(), 1);
    let kernel = DeltaCommit { shape, states, logs_every_row, blocks_per_state, items: COMMIT_ITEMS }.into();
    Launch { covers: Covers::Spans, ..Launch::new(kernel, grid, COMMIT_THREADS, 0) }
}
