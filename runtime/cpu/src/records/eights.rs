//! Looks a block's codes up in a `Palette`, all at once, and spreads the signs of each 8 columns beside their places.

use std::mem::MaybeUninit;

use sinter_quant::{LANE_COLS, RECORD_LANES};

use super::block::Place;
use super::factors::{BLOCK_RECORDS, Records};
use super::grid::{Words, with_parity};
use super::palette::Palette;
use crate::simd::{Dots, Line, MAX_LANES, bits, vectorised};

/// `[record][vector][word][lane]`. A lane has a word for each two entries, so at most four.
type BlockWords = [Line; 4 * BLOCK_RECORDS * RECORD_LANES / MAX_LANES];

pub(crate) struct Room {
    /// Pairs of indices, and then of their entries.
    pairs: BlockWords,
    /// Their signs, as `spread_signs` leaves them.
    signs: BlockWords,
}

/// A block of entries of `WIDTH` columns that has been looked up, in its `Room`.
#[derive(Clone, Copy)]
pub(super) struct Eights<'a, const WIDTH: usize> {
    tables: &'a [[u8; 16]; 2],
    room: *const Room,
}

impl<'a, const WIDTH: usize> Eights<'a, WIDTH> {
    /// # Safety
    /// The records are of the palette's layout, and its grid has this width.
    #[inline(always)]
    pub unsafe fn look_up(palette: &'a Palette, records: &Records, room: &'a mut MaybeUninit<Room>) -> Self {
        let (room, pairs) = (room.as_mut_ptr(), LANE_COLS / WIDTH * RECORD_LANES * records.count);
        read_block(palette.isa, palette, records, room);
        // SAFETY: the indices have just been written, and the table has an entry for each.
        unsafe { palette.places.look_up(std::slice::from_raw_parts_mut((&raw mut (*room).pairs).cast(), pairs)) };
        Eights { tables: &palette.tables, room }
    }

    /// # Safety
    /// The record is among those that were looked up, with these vectors.
    #[inline(always)]
    pub unsafe fn decode<S: Dots>(self, at: Place, half: usize) -> [S; 4] {
        let first = (at.number * RECORD_LANES + at.lane) * (LANE_COLS / WIDTH) + half * (8 / WIDTH) * S::LANES;
        // SAFETY: the caller provides the record, and the tables have 16 bytes.
        unsafe {
            let pairs = (&raw const (*self.room).pairs).cast::<f32>().add(first);
            let signs = (&raw const (*self.room).signs).cast::<f32>().add(first);
            let (places, own) = (S::load(pairs), S::load(signs));
            let nibbles = if WIDTH == 4 {
                [places.xor(own), S::load(pairs.add(S::LANES)).xor(S::load(signs.add(S::LANES)))]
            } else {
                // Each nibble has two places, and their signs in bits 3 and 1. The two words swap their low pairs of bits.
                let differences = places.xor(own).and(bits(0x3333_3333));
                [own.xor(differences), places.xor(differences)]
            };
            let mut codes = [places; 4];
            for (vector, codes) in codes.iter_mut().enumerate() {
                let table = S::load_fours(self.tables[if WIDTH == 4 { 0 } else { vector / 2 }].as_ptr().cast());
                let indices = nibbles[vector / 2].shift_right(bits(vector as u32 % 2 * 4));
                *codes = table.shuffle_bytes(indices.and(bits(0x0F0F_0F0F)));
            }
            codes
        }
    }
}

/// From the `BITS` bits that each 8 columns of each half have, a byte for each, with a bit for each column.
#[inline(always)]
fn sign_bytes<S: Dots, const BITS: u32>([first, second]: [S; 2]) -> S {
    let (both, mask) = (first.join_halves(second.shift_left(bits(16))), ((1 << BITS) - 1) * 0x0001_0001);
    let apart = both.and(bits(mask)).xor(both.shift_left(bits(8 - BITS)).and(bits(mask << 8)));
    match BITS {
        1 => apart.mul_halves(bits(0x00FF_00FF)),
        7 => with_parity(apart),
        8 => both,
        _ => bits(0),
    }
}

/// Byte `low` of each lane, and byte `high`, each widened to 16 bits.
#[inline(always)]
fn widen_bytes<S: Dots>(bytes: S, low: u32, high: u32) -> S {
    let indices = [0, 4, 8, 12].map(|word| (word + low) | (word + high) << 16);
    // SAFETY: there are four words.
    bytes.shuffle_bytes(unsafe { S::load_fours(indices.as_ptr().cast()) }).and(bits(0x00FF_00FF))
}

/// The signs of one of a lane's pairs of entries. Multiplying makes copies of them that do not overlap, among which each
/// sign lies beside its column's place.
#[inline(always)]
fn spread_signs<S: Dots, const WIDTH: usize>(bytes: S, pair: u32) -> S {
    if WIDTH == 8 {
        return widen_bytes(bytes, 2 * pair, 2 * pair + 1).mul_halves(bits(0x0201_0201));
    }
    let (low, high) = (bytes.and(bits(0x0F0F_0F0F)), bytes.shift_right(bits(4)).and(bits(0x0F0F_0F0F)));
    let half = match pair / 2 {
        0 => low.join_halves(high.shift_left(bits(16))),
        _ => low.shift_right(bits(16)).join_halves(high),
    };
    widen_bytes(half, pair % 2, pair % 2 + 2).mul_halves(bits(0x8421_8421)).and(bits(0x8888_8888))
}

#[inline(always)]
unsafe fn read_words<S: Dots, const WIDTH: usize, const SIGN_BITS: u32>(
    palette: &Palette,
    records: Records,
    room: *mut Room,
) {
    let (grid, lane_pairs) = (&palette.grid, LANE_COLS / WIDTH);
    let (up, mask) = (bits((16 - grid.index_bits) % 32), bits(((1 << grid.index_bits) - 1) * 0x0001_0001));
    for lane in (0..RECORD_LANES).step_by(S::LANES) {
        let entries = grid.entries::<S>(lane);
        for record in 0..records.count {
            // SAFETY: the caller provides the records and the room.
            unsafe {
                let words = Words::<S>::read(entries, records.at(record), WIDTH, SIGN_BITS);
                let bytes = sign_bytes::<S, SIGN_BITS>(words.signs);
                for pair in 0..lane_pairs {
                    let (at, own) = ((record * RECORD_LANES + lane) * lane_pairs + pair * S::LANES, words.pairs[pair]);
                    own.join_halves(own.shift_left(up)).and(mask).store((&raw mut (*room).pairs).cast::<f32>().add(at));
                    spread_signs::<S, WIDTH>(bytes, pair as u32).store((&raw mut (*room).signs).cast::<f32>().add(at));
                }
            }
        }
    }
}

vectorised! {
    fn read_block<S: Dots>(palette: &Palette, records: &Records, room: *mut Room) {
        // Each arm has constants, so that the loop has no choice left to make.
        macro_rules! with {
            ($($width:literal: $($sign_bits:literal)*;)*) => {
                match (palette.grid.width, palette.grid.sign_bits) {
                    // SAFETY: `Eights::look_up`'s caller provides the records.
                    $($(($width, $sign_bits) => unsafe { read_words::<S, $width, $sign_bits>(palette, *records, room) },)*)*
                    other => unreachable!("no grid has the width and the bits of signs {other:?}"),
                }
            };
        }
        with!(4: 0 1 7 8; 8: 0 1 7 8;)
    }
}
