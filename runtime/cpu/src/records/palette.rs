//! A grid of few distinct values, whose entries then fit 16 bits, as places in a palette of bytes.

use sinter_quant::{Affine, Binary, Formula, LANE_COLS, Layout};

use super::fields::ByteValues;
use super::grid::Grid;
use crate::simd::{HalfTable, Isa, MAX_UNCENTRED_CODE};

/// The bit of a nibble that selects the palette's second half, which is negated or shifted.
const SIGN: usize = 8;

pub(crate) struct Palette {
    pub(super) isa: Isa,
    pub(super) grid: Grid,
    /// Each column's place is at its `first_bit`.
    pub(super) places: HalfTable,
    pub(super) values: ByteValues,
    /// The bytes by nibble, for the first two vectors of a half and for the last two.
    pub(super) tables: [[u8; 16]; 2],
}

/// Where an entry has a column's place. These are the orders in which one multiplication spreads the signs.
fn first_bit(width: usize, col: usize) -> usize {
    if width == 4 { 4 * (3 - col) } else { 8 * (1 - col % 2) + 4 * (col / 4) + 2 * (1 - col / 2 % 2) }
}

/// The column, among a lane's, that `Eights::decode` leaves in this byte of this vector.
pub(super) fn column(width: usize, vector: usize, byte: usize) -> usize {
    let (entry, first) = match width {
        4 => (2 * (vector / 2) + byte / 2, 8 * (byte % 2) + 4 * (vector % 2)),
        _ => (byte / 2, 8 * (byte % 2) + 4 * (vector % 2) + 2 * (vector / 2)),
    };
    entry * width + (0..width).find(|&col| first_bit(width, col) == first).expect("every place has a column")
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
            (distinct.partition_point(|other| other < value) as u16) << first_bit(grid.width, col)
        };
        let places = grid.table.chunks(grid.width).map(|entry| entry.iter().enumerate().map(place).sum());
        let places = HalfTable::new(isa, &Vec::from_iter(places));
        let table = |index: fn(usize) -> usize| std::array::from_fn(|nibble| values.bytes[index(nibble)]);
        let tables = match grid.width {
            4 => [values.bytes; 2],
            _ => [table(|nibble| nibble & (SIGN | 3)), table(|nibble| (nibble >> 2) + (nibble >> 1 & 1) * SIGN)],
        };
        Some(Palette { isa, grid, places, values, tables })
    }
}
