//! Turns a partition into a plan: inlines every primitive into a fusion, and gives buffers to the values that need them.
//!
//! A primitive is recomputed wherever it is used, unless later launches need it too. Then the first launch that works it
//! out also stores it. What an op's kernel cannot work out itself gets a launch of fusions just before it.
//!
//! Requires a verified partition. Guarantees that every buffer is written once, before it is read. Rings are read but not
//! yet written.
//!
//! ```text
//! add; square; sum; rsqrt; mul; matmul q   =>   a fusion that stores the `add`, which the next layer needs, and the
//!                                               `mul`; then the matmul
//! ```

mod matmuls;
mod requests;
mod sequence_ops;

use std::collections::HashSet;

use sinter_ir::{Graph, ValueId};

use super::context::Context;
use super::partition::Partition;
use super::stored::Stored;
use crate::analysis::Waves;
use crate::{BufferId, Fusion, KvCache, Launch, Plan, Storage, Target, Work};

/// The plan so far.
struct PlanBuilder<'a> {
    cx: &'a Context<'a>,
    graph: &'a Graph,
    order: &'a Waves,
    /// The wave whose launches come next.
    wave: usize,
    stored: Stored,
    launches: Vec<Launch>,
    filled_kv_caches: HashSet<KvCache>,
}

pub(super) fn fuse_primitives(cx: &Context, partition: &Partition) -> Plan {
    let ((stored, input, fed), (launches, filled_kv_caches)) = (cx.stored_at_start(), Default::default());
    let (graph, order) = (cx.graph, &partition.order);
    let mut builder = PlanBuilder { cx, graph, order, wave: 0, stored, launches, filled_kv_caches };
    for wave in &partition.waves {
        builder.wave = wave.number;
        wave.sequence_ops.iter().for_each(|op| builder.add_sequence_op(op));
        builder.add_matmuls(wave);
    }
    builder.wave += 1;
    let [output] = builder.operands([cx.bounds.root]);
    let exports =
        cx.bounds.exports(graph).into_iter().map(|value| builder.operands([(value, Storage::F32)])[0]).collect();
    Plan {
        phase: cx.bounds.phase,
        matmuls: cx.bounds.matmuls,
        buffers: builder.stored.buffers,
        launches: builder.launches,
        input,
        output,
        fed,
        exports,
        commits_rings: false,
        cuts: Vec::new(),
    }
}

impl PlanBuilder<'_> {
    /// Appends a launch, after which later ones may read what it wrote.
    fn push(&mut self, value: ValueId, work: Work, fusions: Vec<Fusion>) {
        let launch = Launch { value, work, fusions };
        launch.writes().into_iter().for_each(|buffer| self.stored.mark_written(buffer));
        self.launches.push(launch);
    }

    fn allocate(&mut self, value: ValueId, storage: Storage) -> BufferId {
        self.stored.allocate(self.graph, value, storage, 1)
    }
}

/// Sends all of a fusion's stores to one buffer.
fn storing_to(mut fusion: Fusion, buffer: BufferId) -> Fusion {
    fusion.stores.iter_mut().for_each(|store| store.target = Target::Buffer(buffer));
    fusion
}
