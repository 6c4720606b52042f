//! The passes that prepare for routed matmuls. Each adds launches in front of those that read experts.

use std::collections::HashSet;

use super::kernel::{AssignSlots, CpuLinear, CpuProducts, ExpertCopy, GroupPicks, Kernel, Landing, Matmul, Route};
use super::launch::{ExpertUse, Grid, Launch, OpLaunches, RoutedLinear};
use super::memory::Arg;
use super::scope::Scope;
use crate::{BufferId, MatmulGroup, MatmulInput, TILE_ROWS, WARP};

/// The most experts that one launch brings into the cache.
pub const MAX_COPIES: usize = 256;

/// `MAX_CPU_PRODUCTS` and `REQUEST_STEP` of the ABI.
const MAX_CPU_LINEARS: usize = 4;
const MAX_CPU_TURNS: usize = 15;
/// With more misses than this, fetching some whole keeps the link as busy. `share_misses.cuh` allows 7.
const MAX_DIVIDED: usize = 6;
/// The size of `Tally` in `expert_cache.cuh`.
const ASSIGN_WORDS: usize = 4;

const GROUPING_THREADS: usize = 1024;
/// One block is bound by its scattered stores. Each further one reads the whole route again.
const GROUPING_BLOCKS: usize = 32;
const REPLAY_THREADS: usize = 256;
const FETCH_THREADS: usize = 256;
/// With 4 loads in flight for each thread, 32 blocks already reach the speed of PCIe 5 on an H100.
const FETCH_BLOCKS: usize = 48;
/// The copying blocks of a GEMV take room from those that compute, so they are fewer and keep 8 loads in flight.
pub(super) const GEMV_COPY_BLOCKS: usize = 20;

/// The route of a launch's first routed matmul.
fn first_route(launch: &Launch) -> Option<Route> {
    match &launch.kernel {
        Kernel::Gemv(gemv) => gemv.matmuls.iter().find_map(|own| own.matmul.route.clone()),
        Kernel::Gemm(gemm) => gemm.matmuls[0].matmul.route.clone(),
        _ => None,
    }
}

/// Sorts a prefill's picks by expert before each routed GEMM, unless they are still sorted from the last one. Returns
/// the bytes that the sorted picks need.
///
/// Before: `gemm gate, up; gemm down`. After: `group_picks; gemm gate, up; gemm down`.
pub(super) fn group_picks(ops: &mut [OpLaunches], max_rows: usize) -> usize {
    let (mut sorted, mut bytes) = (None::<GroupPicks>, 0);
    for op in ops {
        let Kernel::Gemm(gemm) = &op.last_mut().kernel else { continue };
        let Some(wanted) = gemm.batches.clone().filter(|wanted| sorted.as_ref() != Some(wanted)) else { continue };
        bytes = bytes.max(16 * wanted.max_batches + 4 * max_rows * wanted.route.chosen);
        let block_experts = wanted.route.experts.div_ceil(GROUPING_BLOCKS).max(2);
        let blocks = wanted.route.experts.div_ceil(block_experts);
        let (grid, shared_bytes) = (Grid::fixed(blocks, 1), 4 * (2 * block_experts + 3));
        sorted = Some(wanted.clone());
        op.launches.insert(0, Launch::new(Kernel::GroupPicks(wanted), grid, GROUPING_THREADS, shared_bytes));
    }
    bytes
}

/// Overwrites each route with that of a trace before its first use.
///
/// Before: `gemv gate, up; gemv down`. After: `replay_route; gemv gate, up; gemv down`.
pub(super) fn replay_routes(ops: &mut [OpLaunches]) {
    let mut replayed = HashSet::new();
    for op in ops {
        if let Some(route) = first_route(op.last_mut()).filter(|route| replayed.insert(route.buffer)) {
            let grid = Grid { y_per_row: route.chosen, ..Grid::per_rows(1, REPLAY_THREADS) };
            op.launches.insert(0, Launch::new(Kernel::ReplayRoute(route), grid, REPLAY_THREADS, 0));
        }
    }
}

/// Brings the experts that the cache lacks to the device, in a decode step. One launch gives them slots, and a second
/// copies the matrices that the next GEMV reads. Extra blocks of that GEMV copy the rest while its others compute.
///
/// Before: `gemv gate, up; gemv down`. After: `assign_slots; fetch_experts; gemv gate, up (copies down); gemv down`.
pub(super) fn fetch_experts(ops: &mut [OpLaunches], max_rows: usize) {
    // Fetching for another route may evict the experts of the last, so only that one counts as fetched.
    let (mut fetched, mut is_copying) = (None, false);
    for op in ops {
        let launch = op.last_mut();
        let route = first_route(launch).filter(|route| route.is_cached && fetched != Some(route.buffer));
        let Kernel::Gemv(gemv) = &mut launch.kernel else { continue };
        gemv.awaits_copies = std::mem::take(&mut is_copying);
        let Some(route) = route else { continue };
        fetched = Some(route.buffer);

        let on_route = gemv.matmuls.iter().map(|own| &own.matmul).filter(|own| own.route.as_ref() == Some(&route));
        let ends = on_route.flat_map(|own| &own.tiles).map(|tile| route.matrices[&tile.matrix].end);
        let needed_bytes = ends.max().unwrap_or(route.expert_bytes);
        let copy = |bytes: std::ops::Range<usize>, threads: usize, max_blocks: usize, loads_in_flight| ExpertCopy {
            blocks: max_blocks.min(bytes.len().div_ceil(16 * threads)),
            loads_in_flight,
            bytes,
        };
        is_copying = needed_bytes < route.expert_bytes;
        gemv.copy = is_copying.then(|| copy(needed_bytes..route.expert_bytes, launch.threads, GEMV_COPY_BLOCKS, 8));
        launch.grid.x = launch.kernel.blocks_of_parts();

        let replays = matches!(op.launches[0].kernel, Kernel::ReplayRoute(_));
        let shared_bytes = 4 * (2 * MAX_COPIES + WARP + ASSIGN_WORDS + 2 * route.experts + max_rows * route.chosen);
        let assign = Kernel::AssignSlots(AssignSlots { route, replays, cpu: None });
        let first_matrices = copy(0..needed_bytes, FETCH_THREADS, FETCH_BLOCKS, 4);
        let grid = Grid::fixed(first_matrices.blocks, 1);
        let launches = [
            Launch::new(assign, Grid::fixed(1, 1), MAX_COPIES, shared_bytes),
            Launch::new(Kernel::FetchExperts(first_matrices), grid, FETCH_THREADS, 0),
        ];
        op.launches.splice(..usize::from(replays), launches);
    }
}

/// Lets the CPU work out the products of the experts that the cache lacks. Requires that a route's launches have no
/// other route's among them. Returns the bytes that a `Landing` needs.
pub(super) fn share_with_cpu(scope: Scope, ops: &mut [OpLaunches]) -> Result<usize, String> {
    let cached_route = |group: &MatmulGroup| Some(scope.resources.route(group.route?)).filter(|route| route.is_cached);
    let sharing = ops.iter_mut().zip(&scope.plan.launches);
    let sharing = sharing.filter_map(|(op, own)| Some((op, own, own.matmuls().iter().find_map(cached_route)?)));
    let (mut sharing, mut routes, mut landing_bytes) = (Vec::from_iter(sharing), HashSet::new(), 0);
    for run in sharing.chunk_by_mut(|a, b| a.2 == b.2) {
        let (turns, is_new) = (run.len(), routes.insert(run[0].2.value));
        let (route, later) = (&run[0].2, run[1..].iter().flat_map(|own| own.1.matmuls()));
        let later = later.filter(|group| cached_route(group).is_some()).flat_map(|group| &group.tiles);
        let first_read = later.filter_map(|tile| route.matrices.get(&tile.matrix)).map(|bytes| bytes.start).min();
        let landing =
            first_read.and_then(|first_read| landing(run[0].0, first_read, scope.bucket.max_rows * route.chosen));
        if let Some(Landing { experts, first_bytes }) = landing {
            landing_bytes = landing_bytes.max(first_bytes + experts * (route.expert_bytes - first_bytes));
        }
        for ((op, planned, route), turn) in run.iter_mut().zip(1..) {
            let groups = Vec::from_iter(planned.matmuls().iter().filter(|group| cached_route(group).is_some()));
            let found = cpu_linears(scope, &groups, route).filter(|_| is_new && turns <= MAX_CPU_TURNS);
            let (linears, pick_sums) = found.ok_or_else(|| {
                let path = &scope.graph.node(planned.value).path;
                format!("{path}: the CPU cannot share the experts of this launch. Use --moe-strategy offload")
            })?;
            let products = CpuProducts { linears, pick_sums, turn, landing: landing.filter(|_| turn == 1) };
            let share = |own: &mut Matmul| own.cpu = (own.route.as_ref() == Some(route)).then(|| products.clone());
            for launch in &mut op.launches {
                match &mut launch.kernel {
                    Kernel::AssignSlots(assign) => assign.cpu = Some(products.clone()),
                    Kernel::Gemv(gemv) => gemv.matmuls.iter_mut().for_each(|own| share(&mut own.matmul)),
                    Kernel::Gemm(gemm) => gemm.matmuls.iter_mut().for_each(|own| share(&mut own.matmul)),
                    _ => {}
                }
            }
        }
    }
    Ok(landing_bytes)
}

/// For the first op on a route, if its own blocks copy all that the later ones read, from byte `first_read` on.
fn landing(op: &OpLaunches, first_read: usize, picks: usize) -> Option<Landing> {
    let Kernel::Gemv(gemv) = &op.launches.last()?.kernel else { return None };
    let first_bytes = gemv.copy.as_ref()?.bytes.start;
    (first_bytes <= first_read).then_some(Landing { experts: MAX_DIVIDED.min(picks), first_bytes })
}

/// With the sums of one pick. `None` unless the groups are all on `route`, and use each matrix on one stored input.
fn cpu_linears(scope: Scope, groups: &[&MatmulGroup], route: &Route) -> Option<(Vec<CpuLinear>, usize)> {
    let (mut linears, mut sums) = (Vec::<CpuLinear>::new(), 0);
    for group in groups {
        let MatmulInput::Buffer { buffer: input, per_pick } = group.input else { return None };
        group.route.filter(|own| own.0 == route.value)?;
        for tile in &group.tiles {
            if let Some(known) = linears.iter().find(|known| known.matrix == tile.matrix) {
                (known.input == input).then_some(())?;
                continue;
            }
            let (layout, vectors) = (scope.resources.layout(tile.matrix), if per_pick { route.chosen } else { 1 });
            let position = scope.resources.bank(route.value).position_of(tile.matrix);
            linears.push(CpuLinear {
                matrix: tile.matrix,
                position,
                input,
                vectors,
                cols: layout.cols,
                first_sum: sums,
            });
            sums += layout.tiles() * TILE_ROWS;
        }
    }
    (linears.len() <= MAX_CPU_LINEARS).then_some((linears, sums))
}

/// Tells the executor how each op reads the banks, so that the host can do its part.
pub(super) fn describe_expert_uses(scope: Scope, ops: &mut [OpLaunches], place: impl Fn(BufferId) -> Arg) {
    let (mut used_banks, mut fetched) = (HashSet::new(), None);
    for op in ops {
        for launch in &op.launches {
            if let Kernel::AssignSlots(assign) = &launch.kernel {
                fetched = Some(assign.route.value);
            }
        }
        let launch = op.last_mut();
        let matmuls = match &launch.kernel {
            Kernel::Gemv(gemv) => Vec::from_iter(gemv.matmuls.iter().map(|own| &own.matmul)),
            Kernel::Gemm(gemm) => Vec::from_iter(gemm.matmuls.iter().map(|own| &own.matmul)),
            _ => continue,
        };
        for Matmul { route, cpu, .. } in matmuls {
            let Some(&Route { bank: Arg::Bank(bank), buffer, value, .. }) = route.as_ref() else { continue };
            if launch.experts.iter().any(|used| used.bank == bank) {
                continue;
            }
            let linears = cpu.iter().flat_map(|cpu| &cpu.linears).map(|own| RoutedLinear {
                matrix: own.position,
                input: place(own.input),
                vectors: own.vectors,
                is_interleaved: scope.plan.buffer(own.input).interleaved,
            });
            let (is_first, is_fetched) = (used_banks.insert(bank), fetched == Some(value));
            launch.experts.push(ExpertUse {
                bank,
                route: place(buffer),
                is_first,
                is_fetched,
                linears: linears.collect(),
            });
        }
    }
}
