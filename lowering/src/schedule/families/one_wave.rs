//! Resizes the blocks of a one-row GEMV or a skinny GEMM so that all of them run at once.
//!
//! A few blocks beyond what the card holds take nearly as long again, since a warp works through its records at its own
//! pace. That shows where decoding the weights takes about as long as reading them, as on sm_90. Consumer cards have as many
//! multiprocessors for a third of the bandwidth, which a partial wave still fills.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use sinter_quant::Layout;

use super::gemv_tiling::{self, BLOCK_WARPS, Block, CROWDED_WARPS, Tiled};
use crate::schedule::scope::Scope;
use crate::{MatmulGroup, MatmulInput};

/// Two such blocks share a multiprocessor.
const PAIRED_WARPS: RangeInclusive<usize> = 6..=10;
/// One of these has it to itself, so the next launch cannot start early.
const LONE_WARPS: RangeInclusive<usize> = 11..=24;
/// One block or three must bring the busiest multiprocessor's work down to this percentage of a pair's.
const LOAD_PERCENT: usize = 85;
const MAX_SLICES: usize = 10;
const MIN_SLICE_RECORDS: usize = 4;
const WIDE_CODE_BITS: usize = 8;

/// What decides which blocks, beside a pair, a launch has the registers for.
enum Work {
    /// Short rows of integer codes behind a prologue need all their warps. With a shallow ring, three blocks fit.
    ScaledAfterPrologue,
    /// Wide codes wait for memory and not for their decoding, and more warps have more under way during a prologue.
    /// They then have no registers for scales.
    BareAfterPrologue,
    /// One matrix of experts has room for a third block, unless it scales its sums or takes the CPU's.
    Experts {
        slices: usize,
    },
    /// A lone block leaves too few registers for a prologue or for several matrices.
    OneMatrix,
    Other,
}

/// The blocks that a launch could have in place of `by_formula`. It has `others` for fusions.
struct Search<'a> {
    scope: Scope<'a>,
    groups: &'a [MatmulGroup],
    by_formula: Block,
    others: usize,
}

impl Search<'_> {
    fn tiled(&self, block: Block) -> impl Iterator<Item = (&MatmulGroup, Tiled)> {
        self.groups.iter().map(move |group| (group, gemv_tiling::gemv(self.scope, group, block)))
    }

    fn layouts(&self) -> impl Iterator<Item = &Layout> {
        self.groups.iter().map(|group| self.scope.resources.layout(group.matrix()))
    }

    fn blocks(&self, block: Block) -> usize {
        self.tiled(block).map(|(_, own)| own.blocks).sum::<usize>() + self.others
    }

    fn fits(&self, block: &Block) -> bool {
        self.blocks(*block) <= block.resident * self.scope.options.multiprocessors
    }

    fn busiest_warps(&self, block: &Block) -> usize {
        self.blocks(*block).div_ceil(self.scope.options.multiprocessors) * block.warps
    }

    /// Of the blocks of these sizes that fit, the one with the most slices, and then with the least load.
    fn best(&self, sizes: RangeInclusive<usize>, resident: usize) -> Option<Block> {
        let group_tiles = self.groups.iter().map(|group| group.tiles.len()).max().unwrap_or(1);
        let all = sizes.flat_map(|warps| (1..=MAX_SLICES).map(move |slices| (warps, slices)));
        let whole = all.filter(|(warps, slices)| warps.is_multiple_of(group_tiles * slices));
        let blocks =
            whole.map(|(warps, slices)| Block { warps, resident, max_slices: Some(slices), ..self.by_formula });
        blocks
            .filter(|own| self.fits(own))
            .min_by_key(|own| (Reverse(own.max_slices), self.busiest_warps(own), own.warps))
    }

    /// Three of the formula's blocks to a multiprocessor.
    fn three(&self, max_slices: Option<usize>) -> Option<Block> {
        Some(Block { resident: 3, max_slices, ..self.by_formula })
            .filter(|own| own.warps == BLOCK_WARPS && self.fits(own))
    }

    fn work(&self) -> Work {
        let tiled = Vec::from_iter(self.tiled(self.by_formula));
        let is_dense = self.groups.iter().all(|group| group.route.is_none());
        let has_prologue = self.groups.iter().any(|group| matches!(group.input, MatmulInput::Prologue(_)));
        let scales_sums = tiled.iter().any(|(_, own)| own.scaled_sums.is_some());
        let is_bare = self.layouts().all(|own| own.code_words() >= WIDE_CODE_BITS && own.scale_words() == 0);
        match (is_dense, has_prologue, &tiled[..]) {
            (true, true, _) if scales_sums => Work::ScaledAfterPrologue,
            (true, true, _) if is_bare => Work::BareAfterPrologue,
            (true, false, [_]) => Work::OneMatrix,
            (false, false, [(_, own)]) if !scales_sums && !self.scope.options.cpu_experts => {
                Work::Experts { slices: own.tiling.slices }
            }
            _ => Work::Other,
        }
    }
}

/// `block` follows the formulas, and stays if it fits or if nothing does. The launch has `others` blocks for fusions.
pub(super) fn fit(scope: Scope, groups: &[MatmulGroup], block: Block, others: usize) -> Block {
    let search = Search { scope, groups, by_formula: block, others };
    // The dense matrices beside a route are short, and have their weights before the route is known.
    let routed: usize = search.tiled(block).filter(|(group, _)| group.route.is_some()).map(|(_, own)| own.blocks).sum();
    // Larger blocks have no registers for inputs that are not staged.
    let is_staged = search.tiled(block).all(|(_, own)| own.tiling.staged > 0);
    if !is_staged || search.fits(&block) || (1..=block.resident * scope.options.multiprocessors).contains(&routed) {
        return block;
    }
    let paired = search.best(PAIRED_WARPS, 2);
    let load = |block: &Block| 100 * search.busiest_warps(block) / block.max_slices.unwrap_or(1);
    let pays = |own: &Block| paired.is_none_or(|paired| 100 * load(own) <= LOAD_PERCENT * load(&paired));
    let rival = match search.work() {
        Work::ScaledAfterPrologue => search.three(None).or(Some(block)),
        Work::BareAfterPrologue => {
            let most_slices = search.layouts().map(|own| own.tile_records() / MIN_SLICE_RECORDS).min();
            let gains =
                |own: &Block| own.max_slices > paired.and_then(|own| own.max_slices) && own.max_slices <= most_slices;
            let crowded =
                [2, 3].map(|resident| search.best(CROWDED_WARPS / resident..=CROWDED_WARPS / resident, resident));
            crowded.into_iter().flatten().filter(gains).min_by_key(|own| Reverse(own.max_slices))
        }
        Work::Experts { slices } => search.three(Some(slices)).filter(pays),
        Work::OneMatrix => search.best(LONE_WARPS, 1).filter(pays),
        Work::Other => None,
    };
    rival.or(paired).unwrap_or(block)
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
