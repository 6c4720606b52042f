//! Calls `expert_cache.cuh`, `cpu_sums.cuh` and `replay_route.cuh`.

use sinter_lowering::schedule::{Arg, AssignSlots, CpuLinear, CpuProducts, ExpertCopy, Landing, Matmul, Route};

use super::builder::KernelBuilder;

pub(super) fn cache(out: &mut KernelBuilder) -> String {
    out.include("expert_cache.cuh");
    out.arg(Arg::ExpertCache, "ExpertCache*", "cache")
}

pub(super) fn write_assign_slots(out: &mut KernelBuilder, AssignSlots { route, replays, cpu }: &AssignSlots) {
    let (cache, addresses, rows) = (cache(out), out.arg(route.bank, "const u64*", "experts"), out.rows());
    let pick = if *replays { replayed_pick(out, route) } else { format!("{}[pick]", out.buffer(route.buffer)) };
    let (Route { experts, expert_bytes, chosen, .. }, threads) = (route, out.launch.threads);
    out.line(format!("const auto route = [&](int pick) {{ return {pick}; }};"));
    let work = cpu.as_ref().map_or("NoCpu{}".into(), |cpu| cpu_work(out, route, cpu));
    let landing = landing(out, route, cpu.as_ref().and_then(|cpu| cpu.landing));
    out.line(format!(
        "assign_slots<{threads}, {experts}, {expert_bytes}>({cache}, {addresses}, route, {rows} * {chosen}, {work}, \
         {landing});"
    ));
}

/// An expression for an `ExpertLanding`.
fn landing(out: &mut KernelBuilder, Route { expert_bytes, .. }: &Route, landing: Option<Landing>) -> String {
    let Some(Landing { experts, first_bytes }) = landing else {
        return format!("ExpertLanding<0, {expert_bytes}, {expert_bytes}>{{}}");
    };
    let start = out.arg(Arg::Arena(out.bindings.route_scratch_offset), "const u8*", "landing");
    format!("ExpertLanding<{experts}, {first_bytes}, {expert_bytes}>{{{start}}}")
}

/// An expression for the `CpuWork` of a launch.
fn cpu_work(out: &mut KernelBuilder, route: &Route, CpuProducts { linears, turn, .. }: &CpuProducts) -> String {
    let input = |&CpuLinear { position, input, vectors, cols, .. }| {
        format!("{{{}, {position}, {vectors}, {cols}}}", out.buffer(input))
    };
    let inputs = Vec::from_iter(linears.iter().map(input)).join(", ");
    format!("CpuWork<{}, {}, {turn}>{{{{{inputs}}}, {}}}", linears.len(), route.chosen, out.rows())
}

/// Defines `cpu_picks` in a GEMV that has waited for its inputs, and sends those to the CPU unless `assign_slots` has.
pub(super) fn write_send_to_cpu(out: &mut KernelBuilder, matmul: &Matmul) {
    let Some((route, cpu)) = matmul.route.as_ref().zip(matmul.cpu.as_ref()) else { return };
    let cache = cache(out);
    out.include("cpu_sums.cuh");
    let count = if cpu.turn == 1 { "cpu_pick_count" } else { "later_pick_count" };
    out.line(format!("const int cpu_picks = (int)load_coherent(&{cache}->{count});"));
    if cpu.turn > 1 {
        let (work, threads) = (cpu_work(out, route, cpu), out.launch.threads);
        out.line(format!(
            "if (cpu_picks > 0) send_to_cpu<{threads}>({cache}, {work}, cpu_picks, gemv.sum_of(0, 0, 0));"
        ));
    }
}

/// Where the matrix of each of a matmul's tiles starts among the CPU's sums for a pick.
pub(super) fn first_sums(matmul: &Matmul, cpu: &CpuProducts) -> Vec<usize> {
    let linear = |matrix| cpu.linears.iter().find(|own| own.matrix == matrix).expect("the CPU has every linear");
    matmul.tiles.iter().map(|tile| linear(tile.matrix).first_sum).collect()
}

/// An expression for whether the CPU does a launch's products with an expert of a route.
pub(super) fn is_on_cpu(out: &mut KernelBuilder, route: &Route, cpu: &CpuProducts, expert: &str) -> String {
    let address = format!("{}[{expert}]", out.arg(route.bank, "const u8* const*", "experts"));
    let is_whole = format!("{address} == {}->stand_in", cache(out));
    match cpu.landing {
        None => is_whole,
        Some(_) => format!("({is_whole} || {}.holds({address}))", landing(out, route, cpu.landing)),
    }
}

pub(super) fn write_fetch(out: &mut KernelBuilder, copy: &ExpertCopy) {
    write_copy(out, copy, "block_x()");
}

/// `block` is the expression for a block's number among those that copy.
pub(super) fn write_copy(
    out: &mut KernelBuilder,
    ExpertCopy { blocks, loads_in_flight, bytes }: &ExpertCopy,
    block: &str,
) {
    let (cache, threads, start, end) = (cache(out), out.launch.threads, bytes.start, bytes.end);
    out.wait_for_inputs();
    out.line(format!("copy_experts<{threads}, {blocks}, {loads_in_flight}, {start}, {end}>({cache}, {block});"));
}

pub(super) fn write_replay(out: &mut KernelBuilder, route: &Route) {
    let (rows, overwrite) = (out.rows(), replayed_pick(out, route));
    out.wait_for_inputs();
    out.line(format!("const int pick = block_y() * {} + thread_index();", out.launch.threads));
    out.line(format!("if (pick < {rows} * {}) {overwrite};", route.chosen));
}

/// An expression that overwrites entry `pick` of the route, and has the new value.
fn replayed_pick(out: &mut KernelBuilder, route: &Route) -> String {
    let Arg::Bank(bank) = route.bank else { unreachable!("only the main graph's banks have a trace") };
    out.include("replay_route.cuh");
    let (trace, step) = (out.arg(Arg::RoutingTrace(bank), "const u32*", "trace"), out.step());
    format!("{}[pick] = traced_expert<{}>({trace}, {step}, pick)", out.buffer(route.buffer), route.chosen)
}
