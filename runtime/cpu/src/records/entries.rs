//! Loads the entries of a section that has one for each lane. Loads and a transposition do that several times as fast as
//! a gather for each field.

use std::ops::Range;

use sinter_quant::{Layout, Section};

use crate::simd::{Line, MAX_LANES, Simd, bits};

/// What one load brings of a lane's entry.
const LOAD_BYTES: usize = 16;

/// Where a vector of lanes finds its entries. It reads only within a record.
pub(super) struct Entries {
    starts: [u32; MAX_LANES],
    /// For each vector of `Simd::load_rows`. A load at the record's end starts early, and these move its entry down.
    shuffles: [Line; 4],
    /// Integers: the bits of each entry's first byte that precede it, and 32 less that.
    shifts: [Line; 2],
}

/// The words of each lane's entry, and one of zeros.
pub(super) struct Entry<S>([S; 5]);

impl Entries {
    /// `None` if a load cannot hold the first `wanted_bits` of an entry.
    pub fn new(layout: &Layout, section: &Section, lanes: Range<usize>, wanted_bits: usize) -> Option<Entries> {
        let bit = |lane: usize| 8 * section.offset + (lanes.start + lane % lanes.len()) * section.entry_bits;
        (0..MAX_LANES).all(|lane| bit(lane) % 8 + wanted_bits <= 8 * LOAD_BYTES).then_some(())?;
        let start = |lane| (bit(lane) / 8).min(layout.own_bytes - LOAD_BYTES);
        let shuffle = |vector: usize| {
            Line::of_integers(|word| {
                let lane = word / 4 * 4 + vector;
                let index = |byte| (bit(lane) / 8 - start(lane) + word % 4 * 4 + byte) % LOAD_BYTES;
                (0..4).map(|byte| index(byte) << (8 * byte)).sum()
            })
        };
        Some(Entries {
            starts: std::array::from_fn(|lane| start(lane) as u32),
            shuffles: std::array::from_fn(shuffle),
            shifts: [Line::of_integers(|lane| bit(lane) % 8), Line::of_integers(|lane| 32 - bit(lane) % 8)],
        })
    }

    /// # Safety
    /// `record` points at a whole record.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(&self, record: *const u8) -> Entry<S> {
        // SAFETY: `new` kept the loads within the record.
        let mut rows = unsafe { S::load_rows(record, &self.starts) };
        for (row, shuffle) in rows.iter_mut().zip(&self.shuffles) {
            *row = row.shuffle_bytes(shuffle.load());
        }
        let [a, b, c, d] = S::transpose_fours(rows);
        let (mut words, down, up) = ([a, b, c, d, bits(0)], self.shifts[0].load(), self.shifts[1].load());
        for at in 0..4 {
            words[at] = words[at].shift_right(down).xor(words[at + 1].shift_left(up));
        }
        Entry(words)
    }
}

impl<S: Simd> Entry<S> {
    /// The 32 bits that start at one of the wanted bits.
    #[inline(always)]
    pub fn bits_from(&self, bit: usize) -> S {
        let (word, shift) = (bit / 32 % 4, bit as u32 % 32);
        self.0[word].shift_right(bits(shift)).xor(self.0[word + 1].shift_left(bits(32 - shift)))
    }
}
