//! Decodes a grid of few distinct values to bytes. An entry then fits 16 bits, as places in a palette, and a block's
//! indices go through a `HalfTable` all at once.

use std::mem::MaybeUninit;

use sinter_quant::{Affine, Binary, Formula, LANE_COLS, Layout, RECORD_LANES};

use super::block::Place;
use super::factors::{BLOCK_RECORDS, Records};
use super::fields::ByteValues;
use super::grid::Grid;
use crate::simd::{Dots, HalfTable, Isa, Line, MAX_LANES, MAX_UNCENTRED_CODE, bits};

/// The bit of a nibble that selects the palette's second half, which is negated or shifted.
const SIGN: usize = 8;

pub(crate) struct Palette {
    grid: Grid,
    /// Nibble `j` of an entry has the place of column `j`, and in its upper two bits that of any column `4 + j`.
    places: HalfTable,
    pub(super) values: ByteValues,
    /// By the first and the last four bits of the signs, integers whose XOR has `SIGN` in each negated column's nibble.
    signs: [[f32; 16]; 2],
}

/// If the offset is the scale times one of two shifts, which a bit for each 8 columns chooses: its plane, and those.
fn shifts_of(layout: &Layout, affine: &Affine) -> Option<(usize, [f32; 2])> {
    let Some(Formula::Binary(Binary::Mul, shift, scale)) = &affine.offset else { return None };
    let planes = Affine { offset: Some((**shift).clone()), ..Affine::default() }.factor_planes();
    let &[plane] = &planes[..] else { return None };
    let (own, is_alone) = (&layout.planes[plane], affine.signs.is_none() && affine.scale.as_ref() == Some(scale));
    let of_bit = |bit| shift.evaluate(&vec![own.value(bit, 0); layout.planes.len()]);
    (is_alone && own.elem.bits() == 1 && layout.field(plane)?.1.count == 2).then(|| (plane, [0, 1].map(of_bit)))
}

impl Palette {
    /// With what is left of the form for the factors. `None` if the grid has too many distinct values, or too large ones.
    pub(super) fn new(layout: &Layout, affine: &Affine, isa: Isa) -> Option<(Palette, Affine)> {
        let shifted = shifts_of(layout, affine).and_then(|(plane, shifts)| {
            let grid = Grid::beside(layout, Some(plane), isa.lanes())?;
            let palette = Palette::of(grid, isa, |value, half| value - affine.zero + shifts[half])?;
            Some((palette, Affine { zero: 0.0, offset: None, run_cols: LANE_COLS, ..affine.clone() }))
        });
        shifted.or_else(|| {
            let grid = Grid::new(layout, affine, isa.lanes())?;
            let palette = Palette::of(grid, isa, |value, half| (value - affine.zero) * [1.0, -1.0][half])?;
            Some((palette, Affine { zero: 0.0, ..affine.clone() }))
        })
    }

    /// `in_half` gives what one of the grid's values is in each half of the palette.
    fn of(grid: Grid, isa: Isa, in_half: impl Fn(f32, usize) -> f32) -> Option<Palette> {
        let mut distinct = grid.table.clone();
        distinct.sort_unstable();
        distinct.dedup();
        let room = if grid.sign_bits > 0 { SIGN } else { 16 };
        (distinct.len() <= room.min(1 << (16 / grid.width))).then_some(())?;
        let value = |at: usize| in_half(f32::from(distinct[at % room % distinct.len()]) - grid.bias, at / room);
        let values = ByteValues::new(std::array::from_fn(value))?;
        values.bytes.iter().all(|&byte| byte <= MAX_UNCENTRED_CODE).then_some(())?;

        let place = |(col, value): (usize, &u8)| {
            (distinct.partition_point(|other| other < value) as u16) << (col % 4 * 4 + col / 4 * 2)
        };
        let places = grid.table.chunks(grid.width).map(|entry| entry.iter().enumerate().map(place).sum());
        let places = HalfTable::new(isa, places.collect());

        let nibbles = |signs: usize| {
            let signs = match (grid.sign_bits, signs % (1 << grid.sign_bits)) {
                (1, bit) => bit * 0xFF,
                (7, signs) => signs | (signs.count_ones() as usize % 2) << 7,
                (_, signs) => signs,
            };
            f32::from_bits((0..8).map(|col| ((signs >> col & 1) * SIGN) << (4 * col)).sum::<usize>() as u32)
        };
        let signs = [0, 4].map(|first| std::array::from_fn(|four| nibbles(four << first)));
        Some(Palette { grid, places, values, signs })
    }

    /// # Safety
    /// The records are of the grid's layout.
    #[inline(always)]
    pub(super) unsafe fn look_up<'a, S: Dots>(
        &'a self,
        records: Records,
        room: &'a mut MaybeUninit<Room>,
    ) -> Eights<'a> {
        let (grid, room) = (&self.grid, room.as_mut_ptr());
        let (lane_pairs, width) = (LANE_COLS / grid.width, grid.index_bits);
        let (low, mask) = (bits(0xFFFF), bits(((1 << width) - 1) * 0x0001_0001));
        // SAFETY: the caller provides the records, the room has four words of each kind for each of their lanes, and
        // the table has an entry for every index.
        unsafe {
            let (pairs, signs) = ((&raw mut (*room).pairs).cast::<f32>(), (&raw mut (*room).signs).cast::<f32>());
            for record in 0..records.count {
                for lane in (0..RECORD_LANES).step_by(S::LANES) {
                    let (words, first) = (grid.words::<S>(records.at(record), lane), record * RECORD_LANES + lane);
                    for (at, pair) in words.pairs.into_iter().enumerate() {
                        if at < lane_pairs {
                            let halves = pair.select(low, pair.shift_left(bits(16 - width))).and(mask);
                            halves.store(pairs.add(lane_pairs * first + at * S::LANES));
                        }
                    }
                    for (at, own) in words.signs.into_iter().enumerate() {
                        let high = own.shift_right(bits(4)).look_up(&self.signs[1]);
                        own.look_up(&self.signs[0]).xor(high).store(signs.add(4 * first + at * S::LANES));
                    }
                }
            }
            let halves = 2 * lane_pairs * RECORD_LANES * records.count;
            self.places.look_up(std::slice::from_raw_parts_mut(pairs.cast(), halves));
            Eights { palette: self, pairs, signs }
        }
    }
}

/// Four words for each lane of a block, as `[record][vector][word][lane]`.
type BlockWords = [Line; 4 * BLOCK_RECORDS * RECORD_LANES / MAX_LANES];

pub(super) struct Room {
    /// Pairs of indices, and then of their entries. A width of 8 has two words in place of four.
    pairs: BlockWords,
    /// `SIGN` in each negated column's nibble.
    signs: BlockWords,
}

/// A block that has been looked up, in its `Room`.
#[derive(Clone, Copy)]
pub(super) struct Eights<'a> {
    palette: &'a Palette,
    pairs: *const f32,
    signs: *const f32,
}

impl Eights<'_> {
    /// A half's bytes, in `CodeOrder::Consecutive`.
    ///
    /// # Safety
    /// The record is among those that were looked up, with these vectors.
    #[inline(always)]
    pub(super) unsafe fn decode<S: Dots>(self, at: Place, half: usize) -> [S; 4] {
        let first = at.number * RECORD_LANES + at.lane;
        // SAFETY: the caller provides the record, whose vectors are aligned, and there are 16 values.
        let (eights, signs, values) = unsafe {
            let eights = match self.palette.grid.width {
                4 => *self.pairs.add(4 * first).cast::<[S; 2]>().add(half),
                _ => widened(*self.pairs.add(2 * first).cast::<S>().add(half)),
            };
            let signs = *self.signs.add(4 * first).cast::<[S; 2]>().add(half);
            (eights, signs, S::load_fours(self.palette.values.bytes.as_ptr().cast()))
        };
        let mut codes = [values; 4];
        for (at, codes) in codes.iter_mut().enumerate() {
            let nibbles = eights[at / 2].xor(signs[at / 2]);
            *codes = values.shuffle_bytes(nibbles.shift_right(bits(at as u32 % 2 * 4)).and(bits(0x0F0F_0F0F)));
        }
        codes
    }
}

/// From two entries of 8 columns, a nibble for each column of each.
#[inline(always)]
fn widened<S: Dots>(pair: S) -> [S; 2] {
    let (low, places) = (bits(0xFFFF), bits(0x3333_3333));
    let first = pair.select(low, pair.shift_left(bits(14)));
    let second = pair.shift_right(bits(16)).select(low, pair.shift_right(bits(2)));
    [first.and(places), second.and(places)]
}
