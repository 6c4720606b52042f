//! Decodes a grid of few distinct values to bytes. An entry then fits 16 bits, as places in a palette, so that a
//! look-up needs half the gathers, or none.

use super::block::Place;
use super::entries::Entry;
use super::grid::Grid;
use crate::simd::{Dots, HALVES_PER_PART, MAX_UNCENTRED_CODE, bits};

/// The bit of a nibble that selects the palette's negated half.
const SIGN: usize = 8;

pub(crate) struct Palette {
    grid: Grid,
    /// Nibble `j` of an entry has the place of column `j`, and in its upper two bits that of any column `4 + j`.
    places: Vec<u16>,
    values: [u8; 16],
    /// By the first and the last four bits of the signs, integers whose XOR has `SIGN` in each negated column's nibble.
    signs: [[f32; 16]; 2],
    /// Where each 8 columns' index and signs start in a lane's entry.
    first_bits: [[usize; 2]; 4],
    /// What the values are too large by.
    pub(super) bias: f32,
}

impl Palette {
    /// `None` if the grid has too many distinct values, or too large ones.
    pub(super) fn new(grid: Grid) -> Option<Palette> {
        let mut distinct = grid.table.clone();
        distinct.sort_unstable();
        distinct.dedup();
        let (place_bits, largest) = (16 / grid.width, *distinct.last()?);
        let (room, centre) = if grid.signs.is_some() { (SIGN, largest) } else { (16, 0) };
        let fits = distinct.len() <= room.min(1 << place_bits) && largest.checked_add(centre)? <= MAX_UNCENTRED_CODE;
        fits.then_some(())?;

        let mut values = [0; 16];
        for (place, value) in distinct.iter().enumerate() {
            values[place] = centre + value;
            if grid.signs.is_some() {
                values[SIGN + place] = centre - value;
            }
        }
        let place = |(col, value): (usize, &u8)| {
            (distinct.partition_point(|other| other < value) as u16) << (col % 4 * 4 + col / 4 * 2)
        };
        let mut places =
            Vec::from_iter(grid.table.chunks(grid.width).map(|entry| entry.iter().enumerate().map(place).sum()));
        places.resize(places.len().next_multiple_of(HALVES_PER_PART) + 1, 0);

        let sign_bits = grid.signs.map_or(0, |field| field.stride_bits);
        let nibbles = |signs: usize| {
            let signs = signs % (1 << sign_bits);
            let signs = if sign_bits == 7 { signs | (signs.count_ones() as usize % 2) << 7 } else { signs };
            f32::from_bits((0..8).map(|col| ((signs >> col & 1) * SIGN) << (4 * col)).sum::<usize>() as u32)
        };
        let signs = [0, 4].map(|first| std::array::from_fn(|four| nibbles(four << first)));
        let first_bits = std::array::from_fn(|at| {
            [grid.indices, grid.signs.unwrap_or(grid.indices)].map(|field| field.bit(at / 2, at % 2 * 8))
        });
        Some(Palette { bias: f32::from(centre) + grid.bias, grid, places, values, signs, first_bits })
    }

    /// Each half's bytes, in `CodeOrder::Consecutive`.
    ///
    /// # Safety
    /// The record is of the grid's layout.
    #[inline(always)]
    pub(super) unsafe fn decode<S: Dots>(&self, at: Place) -> [[S; 4]; 2] {
        // SAFETY: the caller provides the record, and there are 16 values.
        let (entry, values) = unsafe { (self.grid.entry::<S>(at), S::load_fours(self.values.as_ptr().cast())) };
        let mut eights = if self.grid.width == 4 {
            self.look_up(&entry, [0, 1, 2, 3])
        } else {
            let [a, b] = self.look_up(&entry, [0, 2]);
            let ([a, b], [c, d]) = (widened(a), widened(b));
            [a, b, c, d]
        };
        if self.grid.signs.is_some() {
            for (eight, [_, first]) in eights.iter_mut().zip(self.first_bits) {
                let signs = entry.bits_from(first);
                *eight =
                    eight.xor(signs.look_up(&self.signs[0])).xor(signs.shift_right(bits(4)).look_up(&self.signs[1]));
            }
        }
        let mut codes = [[values; 4]; 2];
        for (at, codes) in codes.as_flattened_mut().iter_mut().enumerate() {
            *codes = values.shuffle_bytes(eights[at / 2].shift_right(bits(at as u32 % 2 * 4)).and(bits(0x0F0F_0F0F)));
        }
        codes
    }

    /// For each of these runs of 8 columns, the places of its first index, and above them those of the next.
    #[inline(always)]
    fn look_up<S: Dots, const N: usize>(&self, entry: &Entry<S>, eights: [usize; N]) -> [S; N] {
        let width = self.grid.indices.stride_bits as u32;
        let mut pairs = [bits::<S>(((1 << width) - 1) * 0x0001_0001); N];
        for (pair, eight) in pairs.iter_mut().zip(eights) {
            let both = entry.bits_from(self.first_bits[eight][0]);
            *pair = pair.and(both.select(bits(0xFFFF), both.shift_left(bits(16 - width))));
        }
        // SAFETY: the table has an entry for every index, and `new` padded it.
        unsafe { S::look_up_halves(pairs, &self.places) }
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
