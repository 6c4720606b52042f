//! The order of a record's codes.
//!
//! A lane's 32 codes of `bits` bits fill `bits` words, the first half before the second. The words lie in pieces of
//! four, then two, then one, and each piece is interleaved across the lanes, so that a warp's loads are contiguous.

use super::{LANE_COLS, Layout, RECORD_COLS, RECORD_LANES};
use crate::{Elem, Inner, NormalForm, Plane};

/// Where the codes lie in a lane's words. Signed codes have their top bit flipped, so that they count up from the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeOrder {
    /// Even columns follow one another through the low halves of the words, and odd columns through the high halves.
    /// One shift and one mask then give a bf16 pair.
    Paired,
    /// As `Paired`, with the bits of each e2m1 moved to where `scattered_pair` of `decode.cuh` wants them.
    Scattered,
    /// As stored: the order in which a byte permutation takes four indices into a table.
    Consecutive,
}

impl CodeOrder {
    pub(super) fn of(codes: &Plane, form: &NormalForm) -> Option<CodeOrder> {
        let is_affine = matches!(form.inner, Inner::Affine(_));
        match codes.elem.bits() {
            _ if codes.tile_cols > 1 => None,
            9..16 => None,
            4 if is_affine && codes.elem == Elem::E2M1 => Some(CodeOrder::Scattered),
            4 if is_affine && codes.table.as_ref().is_some_and(|table| table.bytes().is_some()) => {
                Some(CodeOrder::Consecutive)
            }
            _ => Some(CodeOrder::Paired),
        }
    }

    /// Moves the bits of a stored word of codes, whose size divides 32, to where kernels want them.
    #[inline(always)]
    fn shuffle(self, bits: usize, word: u32) -> u32 {
        match self {
            CodeOrder::Paired => pair_up(bits, word),
            CodeOrder::Scattered => scatter(pair_up(bits, word)),
            CodeOrder::Consecutive => word,
        }
    }
}

/// The first word and the size of the piece that holds one of a lane's `bits` words.
#[inline(always)]
pub const fn code_piece(bits: usize, word: usize) -> (usize, usize) {
    if word < bits / 4 * 4 {
        (word / 4 * 4, 4)
    } else if word < bits / 2 * 2 {
        (bits / 4 * 4, 2)
    } else {
        (word, 1)
    }
}

/// The byte of a record at which one of a lane's words starts.
#[inline(always)]
fn word_offset(bits: usize, lane: usize, word: usize) -> usize {
    let (first, size) = code_piece(bits, word);
    4 * (first * RECORD_LANES + lane * size + word - first)
}

impl Layout {
    /// Writes one row of a tile. `codes` is the stored row, padded to whole records.
    pub(super) fn pack_codes(&self, order: CodeOrder, codes: &mut [u8], row: usize, tile: &mut [u8]) {
        if let elem = self.planes[0].elem
            && elem.code_bias() != 0
        {
            assert!(8usize.is_multiple_of(elem.bits()), "a byte holds whole signed codes");
            let biases = (0xFF / ((1 << elem.bits()) - 1) * elem.code_bias()) as u8;
            codes.iter_mut().for_each(|byte| *byte ^= biases);
        }
        match self.planes[0].elem.bits() {
            1 => self.pack_bytes::<1>(codes, row, tile),
            2 => self.pack_words::<2, 1>(order, codes, row, tile),
            3 => self.pack_bytes::<3>(codes, row, tile),
            4 => self.pack_words::<4, 2>(order, codes, row, tile),
            5 => self.pack_bytes::<5>(codes, row, tile),
            6 => self.pack_bytes::<6>(codes, row, tile),
            7 => self.pack_bytes::<7>(codes, row, tile),
            8 => self.pack_words::<8, 4>(order, codes, row, tile),
            16 => self.pack_words::<16, 4>(order, codes, row, tile),
            _ => self.pack_words::<32, 4>(order, codes, row, tile),
        }
    }

    /// Code `number` of a lane's 32, as it was stored.
    pub(super) fn unpack_code(&self, order: CodeOrder, record: &[u8], lane: usize, number: usize) -> u32 {
        let bits = self.planes[0].elem.bits();
        let place = |bit: usize| match (number * bits + bit, number / 2 * bits + bit) {
            (stored, _) if 32usize.is_multiple_of(bits) && bits > 1 => {
                (stored / 32, order.shuffle(bits, 1 << (stored % 32)).trailing_zeros() as usize)
            }
            (_, paired) => (paired / 16, paired % 16 + 16 * (number % 2)),
        };
        let bit =
            |(word, at): (usize, usize)| u32::from(record[word_offset(bits, lane, word) + at / 8] >> (at % 8) & 1);
        let code = (0..bits).fold(0, |code, at| code | bit(place(at)) << at);
        code ^ self.planes[0].elem.code_bias()
    }

    /// For codes that no word cuts. `RUN` words that lie together in a row also lie together in a record.
    fn pack_words<const BITS: usize, const RUN: usize>(
        &self,
        order: CodeOrder,
        codes: &mut [u8],
        row: usize,
        tile: &mut [u8],
    ) {
        let (words, half_words) = (codes.as_chunks_mut::<4>().0, BITS / 2);
        words.iter_mut().for_each(|word| *word = order.shuffle(BITS, u32::from_le_bytes(*word)).to_le_bytes());
        for (number, words) in words.chunks_exact(RECORD_COLS * BITS / 32).enumerate() {
            let record = &mut tile[self.record_offset(number)..];
            for (at, run) in words.as_chunks::<RUN>().0.iter().enumerate() {
                let (lane, word) = (row % 8 * 4 + at * RUN / half_words, row / 8 * half_words + at * RUN % half_words);
                record[word_offset(BITS, lane, word)..][..4 * RUN].copy_from_slice(run.as_flattened());
            }
        }
    }

    /// For other codes, which are `Paired`. The eight even or odd columns of a half fill `BITS` bytes.
    fn pack_bytes<const BITS: usize>(&self, codes: &[u8], row: usize, tile: &mut [u8]) {
        let places: [[usize; BITS]; 4] = std::array::from_fn(|t| {
            let place = |byte: usize| word_offset(BITS, row % 8 * 4 + t, byte / 2) + byte % 2;
            std::array::from_fn(|byte| place(row / 8 * BITS + byte))
        });
        for (number, codes) in codes.chunks_exact(RECORD_COLS * BITS / 8).enumerate() {
            let record = &mut tile[self.record_offset(number)..];
            for (codes, places) in codes.chunks_exact(LANE_COLS * BITS / 8).zip(&places) {
                let mut stored = [0; 16];
                stored[..2 * BITS].copy_from_slice(codes);
                let code = |col: usize| (u128::from_le_bytes(stored) >> (col * BITS)) as u64 & ((1 << BITS) - 1);
                for odd in 0..2 {
                    let stream = (0..8).fold(0, |stream, pair| stream | code(2 * pair + odd) << (pair * BITS));
                    places.iter().zip(stream.to_le_bytes()).for_each(|(place, byte)| record[place + 2 * odd] = byte);
                }
            }
        }
    }
}

/// Moves the even fields of a word to its low half, and the odd ones to its high half.
#[inline(always)]
fn pair_up(bits: usize, mut word: u32) -> u32 {
    for (width, mask) in [(2, 0x0C0C_0C0C), (4, 0x00F0_00F0), (8, 0x0000_FF00)] {
        if bits <= width {
            let swapped = (word ^ word >> width) & mask;
            word ^= swapped ^ swapped << width;
        }
    }
    word
}

/// Moves the four codes of each half-word: three to a sign at bit `15 - 3 * pair` and a magnitude that starts at bit
/// `6 - 3 * pair`, and the last to bits 13, 14, 10 and 11.
#[inline(always)]
fn scatter(word: u32) -> u32 {
    let field = |from: u32, mask: u32, to: u32| (word >> from & (mask * 0x0001_0001)) << to;
    let direct = |pair: u32| field(4 * pair, 7, 6 - 3 * pair) | field(4 * pair + 3, 1, 15 - 3 * pair);
    direct(0) | direct(1) | direct(2) | field(12, 3, 13) | field(14, 3, 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbouring_codes_end_up_half_a_word_apart() {
        assert_eq!(pair_up(4, 0x7654_3210), 0x7531_6420);
        assert_eq!(pair_up(8, 0x3322_1100), 0x3311_2200);
        assert_eq!(pair_up(16, 0x1111_0000), 0x1111_0000);
        assert_eq!(pair_up(2, 0xCCCC_CCCC), 0xFFFF_0000);
    }
}
