//! Codes that index a table whose entries are the values of 4 or 8 columns, with or without a plane of signs.

use sinter_quant::{Affine, Field, Layout, RECORD_LANES};

use super::block::Place;
use super::entries::{Entries, Entry};
use crate::simd::{Simd, bits};

pub(crate) struct Grid {
    /// The values as bytes, which are too large by `bias`.
    pub(super) table: Vec<u8>,
    pub(super) bias: f32,
    /// The columns of an entry of the table.
    pub(super) width: usize,
    pub(super) indices: Field,
    pub(super) signs: Option<Field>,
    /// By vector of lanes. Indices and signs both change within a lane, so they share a section.
    entries: Vec<Entries>,
}

impl Grid {
    /// `None` unless the codes are such a grid.
    pub(super) fn new(layout: &Layout, affine: &Affine, lanes: usize) -> Option<Grid> {
        let table = layout.planes[0].table.as_ref().filter(|table| table.width >= 4)?;
        let ((bytes, bias), (section, indices)) = (table.bytes()?, layout.field(0)?);
        (affine.signs.is_none() || affine.zero + bias == 0.0 && affine.offset.is_none()).then_some(())?;
        let signs = if let Some(plane) = affine.signs { Some(layout.field(plane)?.1) } else { None };
        let end = signs.unwrap_or(indices).bit(2, 0);
        let entries = |first| Entries::new(layout, &layout.sections[section], first..first + lanes, end);
        let entries = (0..RECORD_LANES).step_by(lanes).map(entries).collect::<Option<_>>()?;
        Some(Grid { table: bytes, bias, width: table.width, indices, signs, entries })
    }

    /// # Safety
    /// The record is of this grid's layout.
    #[inline(always)]
    pub(super) unsafe fn entry<S: Simd>(&self, at: Place) -> Entry<S> {
        // SAFETY: the caller provides the record.
        unsafe { self.entries[at.lane / S::LANES].load(at.record) }
    }

    /// The bytes of 8 of each lane's columns, and a bit for each of those that is negated.
    #[inline(always)]
    pub(super) fn read<S: Simd>(&self, entry: &Entry<S>, half: usize, col: usize) -> ([S; 2], S) {
        let (pair, width) = (entry.bits_from(self.indices.bit(half, col)), self.indices.stride_bits as u32);
        let (mask, table) = (bits((1 << width) - 1), self.table.as_ptr());
        let offsets = if self.width == 4 {
            [pair.and(mask).shift_left(bits(2)), pair.shift_right(bits(width)).and(mask).shift_left(bits(2))]
        } else {
            let first = pair.and(mask).shift_left(bits(3));
            [first, first.xor(bits(4))]
        };
        // SAFETY: a table has an entry for every index, as `Table::check` saw.
        let words = unsafe { [offsets[0].gather(table), offsets[1].gather(table)] };
        let Some(field) = self.signs else { return (words, bits(0)) };
        let signs = entry.bits_from(field.bit(half, col));
        (words, if field.stride_bits == 7 { with_parity(signs.and(bits(0x7F))) } else { signs })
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
