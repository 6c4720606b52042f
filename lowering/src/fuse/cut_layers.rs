//! Finds where the finished plans can be cut between layers, so that another device may run the rest.
//!
//! Cutting the graph would undo fusions across the boundary, and change the rounding. A cut between launches changes
//! nothing: the same kernels run on the same bytes.
//!
//! Requires all the plans that share the state of a sequence. Guarantees that each state and each bank of experts lies
//! on one side of a cut, and on the same side in every plan.
//!
//! ```text
//! matmul layers.0.down -> y;  h + y, norm -> h', x;  | cut |  matmul layers.1.qkv (input x)      live: h', x
//! ```

use std::collections::HashMap;
use std::ops::Range;

use sinter_ir::{Graph, ValueId};

use crate::{BufferId, Cut, Launch, Plan, Target, Work};

/// Fills `Plan::cuts`.
pub(super) fn cut_layers(graph: &Graph, plans: &mut [&mut Plan]) {
    let mut uses: HashMap<ValueId, Vec<Option<Range<usize>>>> = HashMap::new();
    for (number, plan) in plans.iter().enumerate() {
        for (at, launch) in plan.launches.iter().enumerate() {
            for owner in owners_of_memory(launch) {
                uses.entry(owner).or_insert_with(|| vec![None; plans.len()])[number].get_or_insert(at..at).end = at + 1;
            }
        }
    }
    let mut all = Vec::new();
    for &start in graph.layer_starts.iter().skip(1) {
        let mut cuts = Vec::from_iter(plans.iter().map(|plan| first_launch_from(plan, start)));
        // Whatever any plan has begun to use belongs to the earlier side.
        loop {
            let before = cuts.clone();
            for uses in uses.values() {
                if uses.iter().zip(&cuts).any(|(uses, &cut)| uses.as_ref().is_some_and(|uses| uses.start < cut)) {
                    for (cut, uses) in cuts.iter_mut().zip(uses) {
                        *cut = uses.as_ref().map_or(0, |uses| uses.end).max(*cut);
                    }
                }
            }
            if cuts == before {
                break;
            }
        }
        all.push(cuts);
    }
    for (number, plan) in plans.iter_mut().enumerate() {
        let lives = plan.live_ranges();
        let live =
            |launch| (0..).zip(&lives).filter(move |(_, life)| life.contains(&launch)).map(|(id, _)| BufferId(id));
        plan.cuts = all.iter().map(|cuts| Cut { launch: cuts[number], live: live(cuts[number]).collect() }).collect();
    }
}

/// The earliest of the nodes that a launch's skeleton computes. `None` for fusions alone.
fn first_node(launch: &Launch) -> Option<ValueId> {
    match launch.work {
        Work::Fusions => None,
        Work::Matmul(ref groups) => groups.iter().flat_map(|group| &group.tiles).map(|own| own.linear).min(),
        Work::Sequence { node, .. } | Work::Heads { node, .. } => Some(node),
    }
}

/// Fusions between two layers go with the earlier one. They sum up its results, so that fewer bytes cross.
fn first_launch_from(plan: &Plan, start: ValueId) -> usize {
    let is_earlier = |launch: &Launch| first_node(launch).is_some_and(|node| node < start);
    let after = plan.launches.iter().rposition(is_earlier).map_or(0, |last| last + 1);
    after + plan.launches[after..].iter().take_while(|launch| first_node(launch).is_none()).count()
}

/// The nodes whose state a launch uses, and the routes whose experts it reads.
fn owners_of_memory(launch: &Launch) -> Vec<ValueId> {
    let mut owners: Vec<ValueId> = match &launch.work {
        Work::Matmul(groups) => groups.iter().filter_map(|group| Some(group.route?.0)).collect(),
        _ => first_node(launch).into_iter().collect(),
    };
    owners.extend(launch.rings_read());
    owners.extend(launch.kv_caches_read().iter().chain(launch.windows()).map(|kv_cache| kv_cache.node));
    owners.extend(launch.stores().filter_map(|store| match store.target {
        Target::Ring(node) => Some(node),
        Target::KvCache(kv_cache) => Some(kv_cache.node),
        Target::Buffer(_) | Target::Local => None,
    }));
    owners
}
