//! Turns one plan into a launch list. The passes that do it are listed in `schedule_plan`.

use std::collections::HashMap;

use super::experts::{describe_expert_uses, fetch_experts, group_picks, replay_routes, share_with_cpu};
use super::families::{choose_kernels, sample};
use super::kernel::Operand;
use super::launch::{Cut, LaunchList, LiveRows, OpLaunches};
use super::memory::{Arg, Bindings, BoundBuffer, Region};
use super::persistent::make_tasks;
use super::plan_memory::{ALIGNMENT, plan_memory};
use super::resources::Resources;
use super::rollback::log_updates;
use super::scope::{Bucket, Scope};
use super::traffic::traffic;
use crate::{Buffer, BufferId, CompileOptions, LoweringError, Plan};

/// Requires that `resources` has entered the plan's graph. The launches are not joined yet.
pub(super) fn schedule_plan(
    resources: &mut Resources,
    options: &CompileOptions,
    plan: &Plan,
    bucket: Bucket,
) -> Result<LaunchList, LoweringError> {
    let rows = bucket.max_rows;
    let bindings: Vec<Bindings> = plan.launches.iter().map(|launch| resources.bind(launch)).collect();
    let fed: HashMap<_, _> = plan.fed.iter().map(|&id| (id, resources.input(plan.buffer(id), rows))).collect();
    let scope = Scope { graph: resources.graph(), plan, bucket, options, resources };

    let mut ops = choose_all_kernels(scope, &bindings)?;
    let mut route_bytes = group_picks(&mut ops, rows);
    if options.replay_routing {
        replay_routes(&mut ops);
    }
    fetch_experts(&mut ops, rows);
    if options.cpu_experts {
        route_bytes = route_bytes.max(share_with_cpu(scope, &mut ops).map_err(LoweringError)?);
    }
    let (log_bytes, mut commit) = log_updates(&mut ops, bucket.log_rows, options.cut_layers);
    let arena = plan_memory(plan, rows, &Vec::from_iter(ops.iter().map(|op| op.scratch_bytes)));
    let (route_scratch_offset, log_offset) = (arena.bytes, arena.bytes + route_bytes.next_multiple_of(ALIGNMENT));

    let region = |id: BufferId| {
        let Buffer { storage, elements, parts, interleaved, .. } = *plan.buffer(id);
        Region { offset: arena.offsets[id.0 as usize], storage, elements, parts, interleaved }
    };
    let place = |id: BufferId| fed.get(&id).copied().unwrap_or(Arg::Arena(region(id).offset));
    describe_expert_uses(scope, &mut ops, place);
    // The sampler is the one op that the plan lacks.
    let all_bindings = bindings.into_iter().chain([Bindings::default()]);
    for (at, (op, bindings)) in ops.iter_mut().zip(all_bindings).enumerate() {
        let planned = plan.launches.get(at);
        let name = planned.map_or("sample", |launch| &scope.graph.node(launch.value).path);
        let (reads, writes) = planned.map_or((vec![plan.output], Vec::new()), |own| (own.reads(), own.writes()));
        let bind =
            |&id| (id, BoundBuffer { buffer: *plan.buffer(id), place: place(id), is_written: writes.contains(&id) });
        let (buffers, scratch_offset) = (reads.iter().chain(&writes).map(bind).collect(), arena.scratch_offsets[at]);
        let bindings = Bindings { buffers, scratch_offset, route_scratch_offset, log_offset, ..bindings };
        for launch in &mut op.launches {
            (launch.name, launch.bindings) = (format!("{name} ({})", launch.kernel.label()), bindings.clone());
        }
        let last = op.last_mut();
        last.name = name.into();
        last.writes = writes.iter().map(|&id| (plan.buffer(id).value, region(id))).collect();
        last.traffic = planned.map(|launch| traffic(scope, launch, &bindings)).unwrap_or_default();
    }
    commit.iter_mut().for_each(|launch| launch.bindings.log_offset = log_offset);

    let cut = |cut: &crate::Cut| Cut {
        launch: ops[..cut.launch].iter().map(|op| op.launches.len()).sum(),
        live: cut.live.iter().map(|&id| LiveRows { place: place(id), row_bytes: region(id).row_bytes() }).collect(),
    };
    let cuts = plan.cuts.iter().map(cut).collect();
    let mut launches = Vec::from_iter(ops.into_iter().flat_map(|op| op.launches));
    Ok(LaunchList {
        cuts,
        persistent: bucket.is_persistent.then(|| make_tasks(&mut launches, options)).flatten(),
        launches,
        commit,
        max_rows: rows,
        log_rows: bucket.log_rows,
        arena_bytes: log_offset + log_bytes,
        input: plan.input.map(region),
        output: region(plan.output),
        exports: plan.exports.iter().copied().map(region).collect(),
        receives: Vec::new(),
        sends: Vec::new(),
    })
}

/// An op for each launch of the plan, and then the sampler of a decode step.
fn choose_all_kernels(scope: Scope, bindings: &[Bindings]) -> Result<Vec<OpLaunches>, LoweringError> {
    let mut ops = Vec::new();
    for (at, launch) in scope.plan.launches.iter().enumerate() {
        let named = |why| LoweringError(format!("{}: {why}", scope.graph.node(launch.value).path));
        ops.push(choose_kernels(scope, at, &bindings[at]).map_err(named)?);
    }
    if !scope.is_prefill() {
        let logits = scope.plan.output;
        let (vocabulary, operands) =
            (scope.plan.buffer(logits).elements, [Operand::Buffer(logits), Operand::Fixed(Arg::Sampled)]);
        ops.push(sample(&scope.context(), vocabulary, scope.bucket.sampler_step, operands).map_err(LoweringError)?);
    }
    Ok(ops)
}
