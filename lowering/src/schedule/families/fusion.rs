//! Shares a fusion's lanes out among threads, and orders its expressions around the kernel's waits.

use crate::schedule::kernel::{
    BEFORE_INPUTS, BEFORE_SKELETON, FusionPart, FusionSchedule, Kernel, Part, Rows, TapSource,
};
use crate::schedule::launch::{Covers, Grid, Launch};
use crate::schedule::memory::Bindings;
use crate::schedule::scope::Scope;
use crate::{BufferId, Expr, ExprId, Fusion, Index, MatmulKind, Plan, Source, Store, Target, Var, WARP};

/// `REDUCTION_BYTES` of `fusion.cuh`.
const REDUCTION_BYTES: usize = WARP * 8;
/// A warp covers this many lanes with eight values of each expression in registers.
const WARP_LANES: usize = 256;
/// Decode loads all taps of a ring ahead of their use. With more than these, four lanes would fill a thread's registers.
const MANY_TAPS: usize = 24;
/// With more lanes for each thread, their indices spill unless they fold, as `MEMBER` of `fusion.cuh` lets them.
const LONG_LOOP_ITEMS: usize = 16;
/// In a prefill, a block takes this many rows if a thread loads and stores no more than so many values for each.
const RUN_ROWS: usize = 4;
const MAX_HELD_FOR_RUN: usize = 72;

/// A launch of fusions alone.
pub(super) fn fusions(scope: Scope, fusions: &[Fusion], bindings: &Bindings) -> Launch {
    // Decode wants the shortest chain of loads in each thread, and prefill several blocks on each multiprocessor.
    let (items, max_threads): (usize, usize) = if scope.is_prefill() { (8, 320) } else { (4, 640) };
    let max_threads = scope.task_limits().map_or(max_threads, |limits| limits.threads);
    let wanted = |fusion: &Fusion| match team_for(scope, fusion, max_threads) {
        WARP => WARP * fusion.groups().min(4),
        _ => {
            let lanes = longest_loop(fusion);
            let items = match lanes.is_multiple_of(items * WARP) {
                _ if has_many_taps(scope, fusion) => 1,
                true => items,
                false => 4,
            };
            let even = 1 << max_threads.ilog2();
            if lanes > LONG_LOOP_ITEMS * max_threads && !lanes.is_multiple_of(max_threads) && lanes.is_multiple_of(even)
            {
                return even;
            }
            // Threads that would only pad the last round of runs leave their registers to the others.
            let items = items.max(lanes.div_ceil(max_threads).next_multiple_of(items.min(4)));
            lanes.div_ceil(items).next_multiple_of(WARP)
        }
    };
    let threads = fusions.iter().map(wanted).max().unwrap_or(WARP);
    let mut parts = fusion_parts(scope, fusions, threads, scope.part_per_row(0).rows);
    let mut grid = Grid::per_row(parts.iter().map(|own| own.part.width()).sum());
    let mut covers = Covers::Step;
    // Of each span of a prefill, only the last rows stay in a ring.
    if let (true, [only]) = (scope.is_prefill(), &mut parts[..])
        && let Target::Ring(past) = only.schedule.fusion.stores[0].target
    {
        let rows = bindings.rings[&past].entries.min(scope.bucket.max_rows);
        (only.part.rows, grid, covers) = (Rows::FromSpanEnd(rows), Grid::per_span(grid.x, rows), Covers::Spans);
    }
    let run = parts.iter().map(|own| rows_of_block(&own.schedule)).min().unwrap_or(1);
    if scope.is_prefill() && scope.plan.matmuls == MatmulKind::Gemm && run > 1 {
        parts.iter_mut().for_each(|own| own.part.rows = Rows::RunsAlongY(run));
        grid = Grid::per_rows(grid.x, run);
    }
    let shared_bytes = shared_bytes(&parts);
    Launch { covers, ..Launch::new(Kernel::Fusions(parts), grid, threads, shared_bytes) }
}

/// A block with one short row is too brief to keep memory busy. Several rows also share their parameters and taps.
fn rows_of_block(&FusionSchedule { ref fusion, team, .. }: &FusionSchedule) -> usize {
    let is_plain =
        |store: &Store| matches!(store.target, Target::Buffer(_)) && !store.top_k && store.index.values().is_empty();
    let is_load = |expr: &Expr| matches!(expr, Expr::Load(..) | Expr::Past { .. } | Expr::Table { .. });
    let loads = fusion.exprs.iter().filter(|&(id, own)| is_load(&own.expr) && fusion.exprs.lane_var(id).is_some());
    let held = longest_loop(fusion).div_ceil(team) * (loads.count() + fusion.stores.len());
    // A block's reductions have scratch for one row.
    let suits = fusion.stores.iter().all(is_plain) && (team == WARP || reduction_bytes(fusion) == 0);
    if suits && held <= MAX_HELD_FOR_RUN { RUN_ROWS } else { 1 }
}

/// Gives each fusion blocks of its own, in a kernel whose blocks have `threads` threads.
pub(super) fn fusion_parts(scope: Scope, fusions: &[Fusion], threads: usize, rows: Rows) -> Vec<FusionPart> {
    let part = |fusion: &Fusion| {
        let team = team_for(scope, fusion, threads);
        let reaches = fusion.exprs.iter().filter_map(|(_, scalar)| match scalar.expr {
            Expr::Past { reach, .. } => Some(reach),
            _ => None,
        });
        FusionPart {
            part: Part { blocks: fusion.groups().div_ceil(threads / team), rows },
            schedule: schedule_fusion(scope, fusion, team),
            ringless_from: reaches.max().filter(|_| scope.is_prefill()),
        }
    };
    fusions.iter().map(part).collect()
}

pub(super) fn shared_bytes(parts: &[FusionPart]) -> usize {
    let block_wide = parts.iter().map(|own| &own.schedule).filter(|schedule| schedule.team > WARP);
    block_wide.map(|schedule| reduction_bytes(&schedule.fusion)).max().unwrap_or(0)
}

/// The shared memory, from its start, that a block-wide team uses.
pub(super) fn reduction_bytes(fusion: &Fusion) -> usize {
    REDUCTION_BYTES * fusion.exprs.iter().filter(|(_, scalar)| matches!(scalar.expr, Expr::Reduce { .. })).count()
}

pub(super) fn schedule_fusion(scope: Scope, fusion: &Fusion, team: usize) -> FusionSchedule {
    let sources = fusion.exprs.iter().filter_map(|(id, _)| Some((id, tap_source(scope, fusion, id, team)?)));
    let taps: std::collections::BTreeMap<ExprId, TapSource> = sources.collect();
    let mut levels: Vec<usize> = Vec::new();
    for (id, scalar) in fusion.exprs.iter() {
        let operands = scalar.expr.operands().iter().map(|id| levels[id.0 as usize]).max().unwrap_or(BEFORE_INPUTS);
        levels.push(operands.max(match &scalar.expr {
            Expr::Reduce { .. } => operands.max(BEFORE_SKELETON) + 1,
            Expr::MatmulTile(_) | Expr::Load(Source::Local, _) => BEFORE_SKELETON + 1,
            Expr::Load(Source::Buffer(_), _) => BEFORE_SKELETON,
            Expr::Past { .. } if taps[&id] != TapSource::Ring => BEFORE_SKELETON,
            _ => BEFORE_INPUTS,
        }));
    }
    let runs = (0..fusion.exprs.extents.len()).map(|var| run_length(scope.plan, fusion, Var(var as u8), team));
    FusionSchedule { fusion: fusion.clone(), team, runs: runs.collect(), levels, taps }
}

fn tap_source(scope: Scope, fusion: &Fusion, id: ExprId, team: usize) -> Option<TapSource> {
    let expr = &fusion.exprs.get(id).expr;
    let Expr::Past { tap, .. } = expr else { return None };
    let needs_only_literals = expr.operands().iter().all(|&operand| fusion.exprs.get(operand).expr.is_literal());
    Some(if scope.is_prefill() || tap.as_constant().is_none() {
        TapSource::StepOrRing
    } else if !scope.bucket.long_spans {
        // The row is alone in its span, and a fixed tap is never the current token, which the inliner reads directly.
        TapSource::Ring
    } else if team > 1 && fusion.exprs.lane_var(id).is_some() && needs_only_literals {
        TapSource::StepOrEarlyRing
    } else {
        TapSource::StepOrRing
    })
}

fn longest_loop(fusion: &Fusion) -> usize {
    fusion.exprs.extents[1..].iter().copied().max().unwrap_or(1)
}

fn has_many_taps(scope: Scope, fusion: &Fusion) -> bool {
    let taps = fusion.exprs.iter().filter(|(_, scalar)| matches!(scalar.expr, Expr::Past { .. }));
    !scope.is_prefill() && taps.count() > MANY_TAPS
}

fn team_for(scope: Scope, fusion: &Fusion, threads: usize) -> usize {
    let warp_lanes = if has_many_taps(scope, fusion) { WARP } else { WARP_LANES };
    if longest_loop(fusion) <= warp_lanes || fusion.stores.iter().any(|store| store.top_k) { WARP } else { threads }
}

fn run_length(plan: &Plan, fusion: &Fusion, var: Var, team: usize) -> usize {
    // `store_top_k` expects single lanes.
    let has_runs = team > 1 && fusion.stores.iter().all(|store| !store.top_k);
    longest_run(plan, fusion, var, |run| has_runs && fusion.exprs.extent(var) >= run * team)
}

/// The longest allowed run under which every buffer access that follows `var` is aligned and contiguous. Any other
/// access would then be strided across the warp, which costs more than runs gain.
pub(super) fn longest_run(plan: &Plan, fusion: &Fusion, var: Var, is_allowed: impl Fn(usize) -> bool) -> usize {
    let reads = fusion.exprs.iter().filter(|&(id, _)| fusion.exprs.lane_var(id) == Some(var));
    let reads = reads.filter_map(|(_, scalar)| scalar.expr.buffer_read());
    let writes = fusion.stores.iter().filter(|_| var == Var::LANE).filter_map(|store| match store.target {
        Target::Buffer(buffer) => Some((buffer, &store.index)),
        _ => None,
    });
    let accesses: Vec<(BufferId, &Index)> = reads.chain(writes).collect();
    let extent = fusion.exprs.extent(var);
    let suits = |&run: &usize| {
        let is_whole = |(buffer, index): &(BufferId, &Index)| {
            index.keeps_runs(var, run) && plan.buffer(*buffer).elements.is_multiple_of(run)
        };
        is_allowed(run) && extent.is_multiple_of(run) && accesses.iter().all(is_whole)
    };
    [4, 2].into_iter().find(suits).unwrap_or(1)
}
