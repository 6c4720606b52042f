//! Codes that index a table whose entries are the values of 4 or 8 columns, with or without a plane of signs.

use sinter_quant::{Affine, Field, LANE_COLS, Layout, RECORD_LANES};

use super::block::Place;
use super::fields::Fetch;
use crate::simd::{Simd, bits};

/// Two neighbouring elements of a field, with one fetch if that can hold both.
struct Pair(Fetch, Option<Fetch>, u32);

impl Pair {
    fn new(layout: &Layout, (section, field): (usize, Field), lanes: usize, first: usize, bit: usize) -> Option<Pair> {
        let (section, width) = (&layout.sections[section], field.stride_bits);
        let fetch =
            |bit, width| Fetch::new(layout, section, lanes, width, &|lane| (first + lane) * section.entry_bits + bit);
        Some(match fetch(bit, 2 * width) {
            Some(both) => Pair(both, None, width as u32),
            None => Pair(fetch(bit + width, width)?, Some(fetch(bit, width)?), width as u32),
        })
    }

    #[inline(always)]
    unsafe fn elements<S: Simd>(&self, record: *const u8) -> [S; 2] {
        let &Pair(ref second, ref first, width) = self;
        // SAFETY: the caller provides the record, and a field that changes within a lane is not shared.
        unsafe {
            let second: S = second.top(record);
            let first = if let Some(first) = first { first.top(record) } else { second.shift_left(bits(width)) };
            [first.shift_right(bits(32 - width)), second.shift_right(bits(32 - width))]
        }
    }
}

/// Where a vector of lanes finds the elements of one half.
struct Half {
    /// One pair if entries have 8 values, and two if they have 4.
    indices: Vec<Pair>,
    signs: Option<Pair>,
}

pub(crate) struct Grid {
    /// The values as bytes, which are too large by `bias`.
    pub(super) table: Vec<u8>,
    pub(super) bias: f32,
    halves: Vec<[Half; 2]>,
}

impl Grid {
    /// `None` unless the codes are such a grid.
    pub(super) fn new(layout: &Layout, affine: &Affine, lanes: usize) -> Option<Grid> {
        let table = layout.planes[0].table.as_ref().filter(|table| table.width >= 4)?;
        let ((bytes, bias), indices) = (table.bytes()?, layout.field(0)?);
        (affine.signs.is_none() || affine.zero + bias == 0.0 && affine.offset.is_none()).then_some(())?;
        let half = |first, half| {
            let pair = |field: (usize, Field), col| Pair::new(layout, field, lanes, first, field.1.bit(half, col));
            let signs = if let Some(plane) = affine.signs { Some(pair(layout.field(plane)?, 0)?) } else { None };
            let indices = (0..LANE_COLS).step_by(2 * table.width).map(|col| pair(indices, col));
            Some(Half { indices: indices.collect::<Option<_>>()?, signs })
        };
        let halves = (0..RECORD_LANES).step_by(lanes).map(|first| Some([half(first, 0)?, half(first, 1)?]));
        Some(Grid { table: bytes, bias, halves: halves.collect::<Option<_>>()? })
    }

    pub(super) fn has_signs(&self) -> bool {
        self.halves[0][0].signs.is_some()
    }

    /// The bytes of each lane's 16 columns, and a bit for each of them that is negated, 8 columns to a vector.
    ///
    /// # Safety
    /// The record is of this grid's layout.
    #[inline(always)]
    pub(super) unsafe fn read<S: Simd>(&self, at: Place, half: usize) -> ([S; 4], Option<[S; 2]>) {
        let (Half { indices, signs }, table) = (&self.halves[at.lane / S::LANES][half], self.table.as_ptr());
        // SAFETY: the caller provides the record, and a table has an entry for every index, as `Table::check` saw.
        unsafe {
            let [a, b] = indices[0].elements::<S>(at.record);
            let words = if let Some(next) = indices.get(1) {
                let ([c, d], two) = (next.elements::<S>(at.record), bits(2));
                let [a, b, c, d] = [a.shift_left(two), b.shift_left(two), c.shift_left(two), d.shift_left(two)];
                [a.gather(table), b.gather(table), c.gather(table), d.gather(table)]
            } else {
                let [a, b] = [a.shift_left(bits(3)), b.shift_left(bits(3))];
                [a.gather(table), a.gather(table.add(4)), b.gather(table), b.gather(table.add(4))]
            };
            let Some(signs) = signs else { return (words, None) };
            let [low, high] = signs.elements::<S>(at.record);
            (words, Some(if signs.2 == 7 { [with_parity(low), with_parity(high)] } else { [low, high] }))
        }
    }
}

/// Sets bit 7 so that the count of ones in the low byte is even.
#[inline(always)]
fn with_parity<S: Simd>(signs: S) -> S {
    let mut parity = signs;
    for distance in [4, 2, 1] {
        parity = parity.xor(parity.shift_left(bits(distance)));
    }
    signs.select(bits(0x7F), parity)
}
