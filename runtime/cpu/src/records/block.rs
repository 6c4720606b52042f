//! The loop over a block of records that every kernel shares. A vector's lanes are those of a GPU's warp, each with 16
//! columns of two rows.

use sinter_quant::{RECORD_LANES, code_piece};

use super::factors::{Records, Spread};
use super::prefetch::Prefetcher;
use crate::simd::{Dots, MAX_LANES, Simd};

/// A token's sums for one tile, as `[half][lane]`.
pub(super) const SUM_FLOATS: usize = 2 * RECORD_LANES;

/// Some records of a tile, and what they meet. Only `tiles` makes one, so its pointers are as described.
pub(crate) struct Block<'a> {
    pub(super) records: Records,
    pub(super) spread: &'a Spread,
    /// `[record][value]`.
    pub(super) scales: *const f32,
    /// Each token's input, with `Kernel::INPUT_LINES` for each of the tile's records.
    pub(super) inputs: &'a [*const f32],
    /// The number of the block's first record.
    pub(super) first: usize,
    /// `SUM_FLOATS` for each token.
    pub(super) sums: *mut f32,
    /// Room for a single token's dot products, as `[record][half][lane]`.
    pub(super) dots: *mut f32,
    /// What the prefetcher moves on by for each vector of lanes of each record.
    pub(super) step_bytes: usize,
}

/// A vector's lanes of one record.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub record: *const u8,
    /// The record's number in its block.
    pub number: usize,
    pub lane: usize,
}

impl Place {
    /// One of each lane's `BITS` words of codes. The compiler merges the loads of words that share a piece.
    ///
    /// # Safety
    /// The record's codes have `BITS` bits.
    #[inline(always)]
    pub unsafe fn word<S: Simd, const BITS: usize>(self, word: usize, shuffle: Option<S>) -> S {
        let (first, size) = code_piece(BITS, word);
        let piece = 4 * (first * RECORD_LANES + self.lane * size);
        // SAFETY: a record starts with `BITS` words for each lane.
        unsafe { S::load_every(self.record.add(piece).cast(), size, word - first, shuffle) }
    }
}

/// Decodes one half of a vector's lanes to bytes.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused))]
pub(super) trait Codes: Copy {
    /// # Safety
    /// The record's codes are of this kind.
    unsafe fn half<S: Dots>(self, at: Place, half: usize) -> [S; 4];
}

/// What the codes at a `Place` meet.
#[derive(Clone, Copy)]
pub(super) struct Operands<'a, S> {
    /// By half, for the first and the last 8 of each lane's columns.
    pub scales: [[S; 2]; 2],
    /// Each token's input, in which this record's starts at `input_at`.
    pub inputs: &'a [*const f32],
    pub input_at: usize,
    /// The first token's sums for the first half of these lanes.
    pub sums: *mut f32,
}

pub(super) trait Kernel<S: Simd>: Copy {
    const INPUT_LINES: usize;

    /// Adds the products of these lanes' scaled codes with each token's input to its sums.
    ///
    /// # Safety
    /// The record is of the layout that the kernel was chosen for, and the operands are as their fields say.
    unsafe fn accumulate(self, at: Place, operands: Operands<S>);
}

/// The kernel is the one that was chosen for the block's layout.
#[inline(always)]
pub(super) fn accumulate<S: Simd, K: Kernel<S>>(kernel: K, block: &Block, ahead: &mut Prefetcher) {
    let &Block { records, spread, scales, inputs, first, sums, step_bytes, .. } = block;
    let (record_values, last_run) = (spread.record_values(), spread.record_values() - spread.run_values());
    let mut prefetcher = *ahead;
    for (vector, [low, high]) in spread.picks.iter().enumerate() {
        let lane = vector * S::LANES;
        let picks: [(usize, S); 2] = [(low.0, low.1.load()), (high.0, high.1.load())];
        for record in 0..records.count {
            prefetcher.advance(step_bytes);
            // SAFETY: the block's pointers are as described, and `Spread` keeps each vector of scales within a run.
            unsafe {
                macro_rules! scale {
                    ($half:literal, $run:expr) => {
                        picks[$half].1.pick(scales.add(record * record_values + $run + picks[$half].0))
                    };
                }
                let operands = Operands {
                    scales: [[scale!(0, 0), scale!(0, last_run)], [scale!(1, 0), scale!(1, last_run)]],
                    inputs,
                    input_at: (first + record) * K::INPUT_LINES * MAX_LANES,
                    sums: sums.add(lane),
                };
                kernel.accumulate(Place { record: records.at(record), number: record, lane }, operands);
            }
        }
    }
    *ahead = prefetcher;
}
