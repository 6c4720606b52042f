//! Loads the entries of a section that has one for each lane. Loads and a transposition do that several times as fast as
//! a gather for each field.

use std::ops::Range;

use sinter_quant::{Layout, Section};

use crate::simd::{Line, MAX_LANES, Simd, bits};

/// What one load brings of a lane's entry.
const LOAD_BYTES: usize = 16;
/// A grid has up to four runs of indices, and two of signs.
const MAX_FOURS: usize = 2;

/// Where a vector of lanes finds runs of bits in its entries. It reads only within a record.
pub(super) struct Entries {
    starts: [u32; MAX_LANES],
    fours: [FourRuns; MAX_FOURS],
}

#[derive(Default)]
struct FourRuns {
    /// For each vector of `Simd::load_rows`: these move the bytes of each run to a word of its own.
    shuffles: [Line; 4],
    /// Integers, for each run: the bits of its first byte that precede it.
    shifts: [Line; 4],
}

impl Entries {
    /// `runs` are bits of an entry. `None` if one load cannot hold them all, or if one spans five bytes.
    pub fn new(layout: &Layout, section: &Section, lanes: Range<usize>, runs: &[Range<usize>]) -> Option<Entries> {
        let bit = |lane: usize, bit: usize| {
            8 * section.offset + (lanes.start + lane % lanes.len()) * section.entry_bits + bit
        };
        let start = |lane| (bit(lane, 0) / 8).min(layout.own_bytes - LOAD_BYTES);
        let fits = |lane, run: &Range<usize>| {
            bit(lane, run.start) % 8 + run.len() <= 32 && bit(lane, run.end) <= 8 * (start(lane) + LOAD_BYTES)
        };
        (0..MAX_LANES).all(|lane| runs.iter().all(|run| fits(lane, run))).then_some(())?;
        let four = |runs: &[Range<usize>]| {
            let first_bit = |lane, run: usize| bit(lane, runs[run % runs.len()].start);
            let shuffle = |vector: usize| {
                Line::of_integers(|word| {
                    let lane = word / 4 * 4 + vector;
                    let index = |byte| (first_bit(lane, word % 4) / 8 - start(lane) + byte) % LOAD_BYTES;
                    (0..4).map(|byte| index(byte) << (8 * byte)).sum()
                })
            };
            let shifts = std::array::from_fn(|run| Line::of_integers(|lane| first_bit(lane, run) % 8));
            FourRuns { shuffles: std::array::from_fn(shuffle), shifts }
        };
        Some(Entries {
            starts: std::array::from_fn(|lane| start(lane) as u32),
            fours: std::array::from_fn(|at| runs.chunks(4).nth(at).map(four).unwrap_or_default()),
        })
    }

    /// # Safety
    /// `record` points at a whole record.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(&self, record: *const u8) -> Entry<'_, S> {
        // SAFETY: `new` kept the loads within the record.
        Entry { rows: unsafe { S::load_rows(record, &self.starts) }, fours: &self.fours }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Entry<'a, S> {
    rows: [S; 4],
    fours: &'a [FourRuns; MAX_FOURS],
}

impl<S: Simd> Entry<'_, S> {
    /// The runs from `4 * four`, each in the low bits of a word, with others above it.
    #[inline(always)]
    pub fn runs(mut self, four: usize) -> [S; 4] {
        let FourRuns { shuffles, shifts } = &self.fours[four];
        for (row, shuffle) in self.rows.iter_mut().zip(shuffles) {
            *row = row.shuffle_bytes(shuffle.load());
        }
        let mut runs = S::transpose_fours(self.rows);
        for (run, shifts) in runs.iter_mut().zip(shifts) {
            // Unless the compiler sees that the counts are small, it spends three more instructions on large ones.
            *run = run.shift_right(shifts.load::<S>().and(bits(7)));
        }
        runs
    }
}
