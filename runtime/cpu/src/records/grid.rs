//! Codes that index a table whose entries are the values of 4 or 8 columns, with or without a plane of signs.

use sinter_quant::{Affine, Field, Layout, RECORD_LANES};

use super::entries::Entries;
use crate::simd::{Simd, bits};

pub(crate) struct Grid {
    /// The values as bytes, which are too large by `bias`.
    pub(super) table: Vec<u8>,
    pub(super) bias: f32,
    /// The columns of an entry of the table.
    pub(super) width: usize,
    pub(super) index_bits: u32,
    /// The bits that each 8 columns have beside their indices, or 0.
    pub(super) sign_bits: u32,
    /// By vector of lanes. Indices and signs both change within a lane, so they share a section.
    entries: Vec<Entries>,
}

/// A vector's lanes of one record. Each word has other bits above those that are meant.
pub(super) struct Words<S> {
    /// The indices, two to a word. A width of 8 has only the first two words.
    pub pairs: [S; 4],
    /// The signs of each half's 16 columns.
    pub signs: [S; 2],
}

impl<S: Simd> Words<S> {
    /// # Safety
    /// The entries, the width and the bits are those of a grid, and the record is of its layout.
    #[inline(always)]
    pub unsafe fn read(entries: &Entries, record: *const u8, width: usize, sign_bits: u32) -> Self {
        // SAFETY: the caller provides the record.
        let entry = unsafe { entries.load::<S>(record) };
        let pairs = entry.runs(0);
        let signs = match (sign_bits, width) {
            (0, _) => [bits(0); 2],
            (_, 4) => [entry.runs(1)[0], entry.runs(1)[1]],
            _ => [pairs[2], pairs[3]],
        };
        Words { pairs, signs }
    }
}

impl Grid {
    /// `None` unless the codes are such a grid.
    pub(super) fn new(layout: &Layout, affine: &Affine, lanes: usize) -> Option<Grid> {
        let grid = Grid::beside(layout, affine.signs, lanes)?;
        (affine.signs.is_none() || affine.zero + grid.bias == 0.0 && affine.offset.is_none()).then_some(grid)
    }

    /// With any plane that changes after 8 columns in the place of the signs.
    pub(super) fn beside(layout: &Layout, plane: Option<usize>, lanes: usize) -> Option<Grid> {
        let table = layout.planes[0].table.as_ref().filter(|table| table.width >= 4)?;
        let ((bytes, bias), (section, indices)) = (table.bytes()?, layout.field(0)?);
        let signs = if let Some(plane) = plane { Some(layout.field(plane)?.1) } else { None };
        let in_pairs = |Field { first_bit, stride_bits, count, .. }| {
            (0..count).map(move |pair| first_bit + 2 * pair * stride_bits..first_bit + 2 * (pair + 1) * stride_bits)
        };
        let runs = Vec::from_iter([indices].into_iter().chain(signs).flat_map(in_pairs));
        let entries = |first| Entries::new(layout, &layout.sections[section], first..first + lanes, &runs);
        let entries = (0..RECORD_LANES).step_by(lanes).map(entries).collect::<Option<_>>()?;
        let (index_bits, sign_bits) = (indices.stride_bits as u32, signs.map_or(0, |field| field.stride_bits as u32));
        Some(Grid { table: bytes, bias, width: table.width, index_bits, sign_bits, entries })
    }

    #[inline(always)]
    pub(super) fn entries<S: Simd>(&self, lane: usize) -> &Entries {
        &self.entries[lane / S::LANES]
    }

    /// The bytes of one of each lane's four runs of 8 columns, and a bit for each of those that is negated.
    #[inline(always)]
    pub(super) fn read<S: Simd>(&self, words: &Words<S>, eight: usize) -> ([S; 2], S) {
        let (width, table) = (self.index_bits, self.table.as_ptr());
        let mask = bits((1 << width) - 1);
        let offsets = if self.width == 4 {
            let pair = words.pairs[eight];
            [pair.and(mask).shift_left(bits(2)), pair.shift_right(bits(width)).and(mask).shift_left(bits(2))]
        } else {
            let first =
                words.pairs[eight / 2].shift_right(bits(eight as u32 % 2 * width)).and(mask).shift_left(bits(3));
            [first, first.xor(bits(4))]
        };
        // SAFETY: a table has an entry for every index, as `Table::check` saw.
        let bytes = unsafe { [offsets[0].gather(table), offsets[1].gather(table)] };
        let signs = words.signs[eight / 2].shift_right(bits(eight as u32 % 2 * self.sign_bits));
        (bytes, if self.sign_bits == 7 { with_parity(signs.and(bits(0x7F))) } else { signs })
    }
}

/// Sets bit 7 of each byte, which is clear, so that its count of ones is even.
#[inline(always)]
pub(super) fn with_parity<S: Simd>(signs: S) -> S {
    let mut parity = signs;
    for distance in [4, 2, 1] {
        parity = parity.xor(parity.shift_left(bits(distance)));
    }
    signs.xor(parity.and(bits(0x8080_8080)))
}
