//! Resizes the blocks of a one-row GEMV or a skinny GEMM so that all of them run at once.
//!
//! A few blocks beyond what the card holds take nearly as long again, since a warp works through its records at its own
//! pace. That shows where decoding the weights takes about as long as reading them, as on sm_90. Consumer cards have as many
//! multiprocessors for a third of the bandwidth, which a partial wave still fills.

use std::cmp::Reverse;

use super::gemv_tiling::{self, BLOCK_WARPS, Block, CROWDED_WARPS};
use crate::schedule::scope::Scope;
use crate::{MatmulGroup, MatmulInput};

/// Two such blocks share a multiprocessor.
const PAIRED_WARPS: std::ops::RangeInclusive<usize> = 6..=10;
/// One of these has it to itself, so the next launch cannot start early.
const LONE_WARPS: std::ops::RangeInclusive<usize> = 11..=24;
/// One block or three must bring the busiest multiprocessor's work down to this percentage of a pair's.
const LOAD_PERCENT: usize = 85;
const MAX_SLICES: usize = 10;
const MIN_SLICE_RECORDS: usize = 4;
const WIDE_CODE_BITS: usize = 8;

/// `block` follows the formulas, and stays if it fits or if nothing does. The launch has `others` blocks for fusions.
pub(super) fn fit(scope: Scope, groups: &[MatmulGroup], block: Block, others: usize) -> Block {
    let multiprocessors = scope.options.multiprocessors;
    let tiled = |block: Block| groups.iter().map(move |group| (group, gemv_tiling::gemv(scope, group, block)));
    let blocks = |block: Block| tiled(block).map(|(_, own)| own.blocks).sum::<usize>() + others;
    let fits = |block: &Block| blocks(*block) <= block.resident * multiprocessors;
    // The dense matrices beside a route are short, and have their weights before the route is known.
    let routed: usize = tiled(block).filter(|(group, _)| group.route.is_some()).map(|(_, own)| own.blocks).sum();
    // Larger blocks have no registers for inputs that are not staged.
    let is_staged = tiled(block).all(|(_, own)| own.tiling.staged > 0);
    let layout = |group: &MatmulGroup| scope.resources.layout(group.matrix());
    if !is_staged || fits(&block) || (1..=block.resident * multiprocessors).contains(&routed) {
        return block;
    }
    let is_plain = routed == 0 && groups.iter().all(|group| matches!(group.input, MatmulInput::Buffer { .. }));
    // Short rows of integer codes need all their warps, and with a shallow ring three blocks fit the registers.
    if routed == 0 && !is_plain && tiled(block).any(|(_, own)| own.scaled_sums.is_some()) {
        let three = Block { resident: 3, ..block };
        return if block.warps == BLOCK_WARPS && fits(&three) { three } else { block };
    }

    let group_tiles = groups.iter().map(|group| group.tiles.len()).max().unwrap_or(1);
    let busiest_warps = |block: &Block| blocks(*block).div_ceil(multiprocessors) * block.warps;
    let best = |sizes: std::ops::RangeInclusive<usize>, resident| {
        let all = sizes.flat_map(|warps| (1..=MAX_SLICES).map(move |slices| (warps, slices)));
        let whole = all.filter(|(warps, slices)| warps.is_multiple_of(group_tiles * slices));
        let fitting = whole.map(|(warps, slices)| Block { warps, resident, max_slices: Some(slices), ..block });
        fitting.filter(fits).min_by_key(|own| (Reverse(own.max_slices), busiest_warps(own), own.warps))
    };
    let load = |block: &Block| 100 * busiest_warps(block) / block.max_slices.unwrap_or(1);
    let paired = best(PAIRED_WARPS, 2);
    // Wide codes wait for memory and not for their decoding, and more warps have more under way during a prologue.
    // They then have no registers for scales.
    let is_bare = |group| layout(group).code_words() >= WIDE_CODE_BITS && layout(group).scale_words() == 0;
    if routed == 0 && !is_plain && groups.iter().all(is_bare) {
        let crowded = [2, 3].map(|resident| best(CROWDED_WARPS / resident..=CROWDED_WARPS / resident, resident));
        let records = groups.iter().map(|group| layout(group).tile_records()).min().unwrap_or(0);
        let gains = |own: &Block| {
            own.max_slices > paired.and_then(|own| own.max_slices)
                && own.max_slices <= Some(records / MIN_SLICE_RECORDS)
        };
        if let Some(crowded) = crowded.into_iter().flatten().filter(gains).min_by_key(|own| Reverse(own.max_slices)) {
            return crowded;
        }
    }
    let pays = |own: &Block| paired.is_none_or(|paired| 100 * load(own) <= LOAD_PERCENT * load(&paired));
    // Experts alone have the registers for a third block, unless they scale their sums or take the CPU's.
    if let [(MatmulGroup { route: Some(_), input: MatmulInput::Buffer { .. }, .. }, own)] =
        Vec::from_iter(tiled(block))[..].as_ref()
        && own.scaled_sums.is_none()
        && !scope.options.cpu_experts
    {
        let three = Block { resident: 3, max_slices: Some(own.tiling.slices), ..block };
        if block.warps == BLOCK_WARPS && fits(&three) && pays(&three) {
            return three;
        }
    }
    // A lone block leaves too few registers for a prologue or for several matrices.
    let may_be_lone = is_plain && groups.len() == 1;
    best(LONE_WARPS, 1).filter(|lone| may_be_lone && pays(lone)).or(paired).unwrap_or(block)
}

/// Where two slices take a second wave, and one slice would leave multiprocessors idle, smaller blocks do neither.
pub(super) fn fit_skinny(scope: Scope, groups: &[MatmulGroup], block: Block) -> Block {
    let fits = |block: &Block| {
        let blocks = groups.iter().map(|group| gemv_tiling::skinny(scope, group, *block).blocks);
        blocks.sum::<usize>() <= scope.options.multiprocessors
    };
    let is_whole = |warps: &usize| groups.iter().all(|group| warps.is_multiple_of(group.tiles.len()));
    let smaller =
        (BLOCK_WARPS..block.warps).filter(is_whole).map(|warps| Block { warps, max_slices: Some(1), ..block });
    [block].into_iter().chain(smaller).find(fits).unwrap_or(block)
}
