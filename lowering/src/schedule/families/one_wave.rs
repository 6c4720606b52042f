//! Resizes the blocks of a one-row GEMV so that all of them run at once.
//!
//! A few blocks beyond what the card holds take nearly as long again, since a warp works through its records at its own
//! pace. That shows where decoding the weights takes about as long as reading them, as on sm_90. Consumer cards have as many
//! multiprocessors for a third of the bandwidth, which a partial wave still fills.

use std::cmp::Reverse;

use super::gemv_tiling::{self, BLOCK_WARPS, Block};
use crate::schedule::scope::Scope;
use crate::{MatmulGroup, MatmulInput};

/// Two such blocks share a multiprocessor.
const PAIRED_WARPS: std::ops::RangeInclusive<usize> = 6..=10;
/// One of these has it to itself, so the next launch cannot start early.
const LONE_WARPS: std::ops::RangeInclusive<usize> = 11..=24;
/// A lone block must bring the busiest multiprocessor's work down to this percentage.
const LONE_LOAD_PERCENT: usize = 85;
const MAX_SLICES: usize = 10;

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
    // A lone block leaves too few registers for a prologue or for several matrices.
    let may_be_lone = is_plain && groups.len() == 1;
    let pays =
        |lone: &Block| may_be_lone && paired.is_none_or(|own| 100 * load(lone) <= LONE_LOAD_PERCENT * load(&own));
    best(LONE_WARPS, 1).filter(pays).or(paired).unwrap_or(block)
}
