//! The order of a matrix's bytes on the device. One `Layout` drives both the packer here and the kernels' indexing.
//!
//! A *tile* is 16 rows, and a *record* is 64 columns of one tile. Tiles follow one another, each with its records in
//! order, and then come the outer factors as `f32`. In a record, lane `4g + t` of a warp owns columns `16t..16t + 16`
//! of rows `g` and `g + 8`. Its codes come first, in pieces of up to 16 bytes interleaved across the lanes. In each
//! word, neighbouring columns lie 16 bits apart, so one shift and mask yields a bf16 pair. Each inner plane follows, as
//! `[g][group][row g, row g + 8]`.

use sinter_ir::{
    Binary, Elem, Format, Formula, Matrix, MatrixId, Plane, RecordWord, Records, Unary, WeightError, Weights,
};
use sinter_lowering::{Inner, NormalForm, RECORD_COLS, TILE_ROWS};

const LANES: usize = 32;
const LANE_COLS: usize = 16;
const E2M1: Elem = Elem::Float { exp: 2, man: 1 };

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) planes: Vec<Plane>,
    pub(crate) form: NormalForm,
    pub(crate) inner: Vec<InnerPlane>,
    pub(crate) record_bytes: usize,
    pub(crate) outer_per_row: bool,
    /// The codes' bits lie as `scattered_pair` of `decode.cuh` wants them.
    pub(crate) scattered: bool,
}

/// A plane that the kernel reads beside the codes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct InnerPlane {
    pub plane: usize,
    pub offset: usize,
    /// Its elements per row of a record: 1, 2 or 4.
    pub groups: usize,
    /// Narrower elements take a whole byte.
    pub elem_bytes: usize,
}

impl InnerPlane {
    fn place(&self, row: usize, group: usize) -> usize {
        self.offset + ((row % 8 * self.groups + group) * 2 + row / 8) * self.elem_bytes
    }
}

impl Layout {
    pub(crate) fn new(matrix: &Matrix, format: &Format) -> Result<Layout, String> {
        let form = NormalForm::new(format, matrix.cols);
        let mut record_bytes = TILE_ROWS * RECORD_COLS * format.planes[0].elem.bits() / 8;
        let mut inner = Vec::new();
        for plane in form.inner_planes() {
            let Plane { name, elem, tile_cols, .. } = &format.planes[plane];
            let fits = |groups: &usize| *tile_cols >= matrix.cols || tile_cols.is_multiple_of(RECORD_COLS / groups);
            let groups = [1, 2, 4].into_iter().find(fits).ok_or_else(|| {
                format!(
                    "{}: plane {name} has groups of {tile_cols} columns; kernels need a multiple of 16",
                    matrix.name
                )
            })?;
            let elem_bytes = elem.bits().div_ceil(8);
            inner.push(InnerPlane { plane, offset: record_bytes, groups, elem_bytes });
            record_bytes += TILE_ROWS * groups * elem_bytes;
        }
        let outer_per_row = form.outer_planes().iter().any(|&plane| format.planes[plane].tile_rows < matrix.rows);
        let planes = format.planes.clone();
        let scattered = planes[0].elem == E2M1 && matches!(form.inner, Inner::Affine { .. });
        Ok(Layout { rows: matrix.rows, cols: matrix.cols, planes, form, inner, record_bytes, outer_per_row, scattered })
    }

    pub(crate) fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    fn tile_bytes(&self) -> usize {
        self.cols.div_ceil(RECORD_COLS) * self.record_bytes
    }

    pub(crate) fn outer_offset(&self) -> usize {
        self.tiles() * self.tile_bytes()
    }

    fn outer_count(&self) -> usize {
        match (&self.form.outer, self.outer_per_row) {
            (None, _) => 0,
            (Some(_), false) => 1,
            (Some(_), true) => self.tiles() * TILE_ROWS,
        }
    }

    pub fn bytes(&self) -> usize {
        (self.outer_offset() + 4 * self.outer_count()).next_multiple_of(256)
    }

    /// Reads one matrix, or one expert of it, and fills all `bytes()` of `out`.
    pub fn pack(&self, weights: &dyn Weights, id: MatrixId, expert: usize, out: &mut [u8]) -> Result<(), WeightError> {
        let mut planes = Vec::new();
        for (index, plane) in self.planes.iter().enumerate() {
            let rows = plane.rows(self.rows);
            let mut bytes = vec![0; rows * plane.row_bytes(self.cols)];
            weights.read_plane(id, expert, index, 0..rows, &mut bytes)?;
            planes.push(bytes);
        }
        out.fill(0);
        let (tiles, outer) = out.split_at_mut(self.outer_offset());
        for (tile, bytes) in tiles.chunks_exact_mut(self.tile_bytes()).enumerate() {
            for row in 0..TILE_ROWS {
                // Rows past the end repeat the last one, so that they decode to finite values.
                let source_row = (tile * TILE_ROWS + row).min(self.rows - 1);
                let codes = self.plane_row(&planes, 0, source_row);
                match self.planes[0].elem.bits() {
                    2 => self.pack_codes::<2>(codes, row, bytes),
                    4 => self.pack_codes::<4>(codes, row, bytes),
                    8 => self.pack_codes::<8>(codes, row, bytes),
                    16 => self.pack_codes::<16>(codes, row, bytes),
                    _ => self.pack_codes::<32>(codes, row, bytes),
                }
                for inner in &self.inner {
                    self.pack_inner(inner, self.plane_row(&planes, inner.plane, source_row), row, bytes);
                }
            }
        }
        if let Some(formula) = &self.form.outer {
            for (row, slot) in outer.chunks_exact_mut(4).take(self.outer_count()).enumerate() {
                let input = |plane: usize| {
                    let elem = self.planes[plane].elem;
                    decode(elem, element(self.plane_row(&planes, plane, row.min(self.rows - 1)), elem.bits(), 0))
                };
                slot.copy_from_slice(&(evaluate(formula, &input) as f32).to_le_bytes());
            }
        }
        Ok(())
    }

    /// `None` if the scheme is not linear in its codes.
    pub fn records(&self) -> Option<Records> {
        let Inner::Affine { scale, offset } = self.form.inner.clone() else { return None };
        let bits = self.planes[0].elem.bits();
        let word = |(row, index): (usize, usize)| {
            let group = |inner: &InnerPlane| index * 32 / bits * inner.groups / RECORD_COLS;
            let plane_offsets = self.inner.iter().map(|inner| inner.place(row, group(inner))).collect();
            (word_position(bits, row, index), RecordWord { row, first_col: index * 32 / bits, plane_offsets })
        };
        let places = (0..TILE_ROWS).flat_map(|row| (0..RECORD_COLS * bits / 32).map(move |index| (row, index)));
        let mut words: Vec<_> = places.map(word).collect();
        words.sort_by_key(|word| word.0);
        let moved: Vec<u32> = (0..32).map(|bit| self.shuffle(bits, 1 << bit).trailing_zeros()).collect();
        Some(Records {
            tiles: self.tiles(),
            tile_rows: TILE_ROWS,
            cols: self.cols,
            record_cols: RECORD_COLS,
            record_bytes: self.record_bytes,
            code: self.planes[0].elem,
            words: words.into_iter().map(|word| word.1).collect(),
            code_bits: moved.chunks(bits).map(Vec::from).collect(),
            scale,
            offset,
            planes: self.inner.iter().map(|inner| (inner.plane, self.planes[inner.plane].elem)).collect(),
            outer_factors: self.outer_count(),
        })
    }

    /// Moves the bits of a word of codes to where kernels want them.
    #[inline(always)]
    fn shuffle(&self, bits: usize, word: u32) -> u32 {
        let word = pair_up(bits, word);
        if self.scattered { scatter(word) } else { word }
    }

    fn plane_row<'a>(&self, planes: &'a [Vec<u8>], plane: usize, row: usize) -> &'a [u8] {
        let row_bytes = self.planes[plane].row_bytes(self.cols);
        &planes[plane][row / self.planes[plane].tile_rows * row_bytes..][..row_bytes]
    }

    fn pack_codes<const BITS: usize>(&self, codes: &[u8], row: usize, tile: &mut [u8]) {
        let record_words = RECORD_COLS * BITS / 32;
        for (index, bytes) in codes.chunks(4).enumerate() {
            let word = match bytes.try_into() {
                Ok(whole) => u32::from_le_bytes(whole),
                Err(_) => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte)),
            };
            let at = index / record_words * self.record_bytes + 4 * word_position(BITS, row, index % record_words);
            tile[at..][..4].copy_from_slice(&self.shuffle(BITS, word).to_le_bytes());
        }
    }

    fn pack_inner(&self, inner: &InnerPlane, source: &[u8], row: usize, tile: &mut [u8]) {
        let Plane { elem, tile_cols, .. } = self.planes[inner.plane];
        let (bits, group_cols) = (elem.bits(), RECORD_COLS / inner.groups);
        // Stepping the source's index spares a division for each of billions of scales.
        let (mut col, mut index) = (0, 0);
        for record in tile.chunks_exact_mut(self.record_bytes) {
            for group in 0..inner.groups {
                if col < self.cols && col >= (index + 1) * tile_cols {
                    index += 1;
                }
                let at = inner.place(row, group);
                match inner.elem_bytes {
                    1 => record[at] = element(source, bits, index) as u8,
                    bytes => record[at..at + bytes].copy_from_slice(&source[index * bytes..][..bytes]),
                }
                col += group_cols;
            }
        }
    }
}

/// Where word `index` of a row's codes lies in its record, counted in words.
#[inline(always)]
fn word_position(bits: usize, row: usize, index: usize) -> usize {
    let row_words = LANE_COLS * bits / 32;
    let piece_words = (2 * row_words).min(4);
    let (lane, lane_word) = (row % 8 * 4 + index / row_words, row / 8 * row_words + index % row_words);
    (lane_word / piece_words * LANES + lane) * piece_words + lane_word % piece_words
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
fn scatter(word: u32) -> u32 {
    let field = |from: u32, mask: u32, to: u32| (word >> from & (mask * 0x0001_0001)) << to;
    let direct = |pair: u32| field(4 * pair, 7, 6 - 3 * pair) | field(4 * pair + 3, 1, 15 - 3 * pair);
    direct(0) | direct(1) | direct(2) | field(12, 3, 13) | field(14, 3, 10)
}

fn element(row: &[u8], bits: usize, index: usize) -> u32 {
    if bits <= 8 {
        return u32::from(row[index * bits / 8]) >> (index * bits % 8) & ((1 << bits) - 1);
    }
    row[index * bits / 8..][..bits / 8].iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte))
}

fn decode(elem: Elem, code: u32) -> f64 {
    match elem {
        Elem::UInt { .. } => f64::from(code),
        Elem::PowerOfTwo => 2f64.powi(code as i32 - 127),
        Elem::Float { exp, man } => {
            let sign = code >> (exp + man) << 31;
            let magnitude = (code & ((1 << (exp + man)) - 1)) << (23 - man);
            f64::from(f32::from_bits(sign | magnitude)) * 2f64.powi(128 - (1 << (exp - 1)))
        }
    }
}

/// Outer factors are products and quotients of planes and constants: see `NormalForm`.
fn evaluate(formula: &Formula, input: &dyn Fn(usize) -> f64) -> f64 {
    match formula {
        Formula::Input(plane) => input(*plane),
        Formula::Const(value) => f64::from(*value),
        Formula::Binary(Binary::Mul, a, b) => evaluate(a, input) * evaluate(b, input),
        Formula::Binary(Binary::Div, a, b) => evaluate(a, input) / evaluate(b, input),
        Formula::Unary(Unary::Neg, x) => -evaluate(x, input),
        other => unreachable!("{other:?} is not an outer factor"),
    }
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
