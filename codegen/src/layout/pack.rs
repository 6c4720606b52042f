//! Reorders a matrix's planes into its `Layout`, whole or in parts that cores can take on their own.

use std::ops::Range;

use sinter_ir::{Binary, Elem, Formula, MatrixId, Plane, Unary, WeightError, Weights};
use sinter_lowering::{RECORD_COLS, TILE_ROWS};

use super::{InnerPlane, Layout, word_position};

/// Parts start on a multiple of this many tiles, which cuts no block of scales up to 128 rows high.
const PART_TILES: usize = 8;

/// The rows of a plane that cover some rows of its matrix.
struct Band {
    bytes: Vec<u8>,
    first_row: usize,
    tile_rows: usize,
    row_bytes: usize,
}

impl Band {
    fn row(&self, matrix_row: usize) -> &[u8] {
        &self.bytes[(matrix_row / self.tile_rows - self.first_row) * self.row_bytes..][..self.row_bytes]
    }
}

impl Layout {
    /// Ranges of about `part_bytes` that together are all `bytes()`.
    pub fn parts(&self, part_bytes: usize) -> impl Iterator<Item = Range<usize>> {
        let step = (part_bytes / (PART_TILES * self.tile_bytes())).max(1) * PART_TILES * self.tile_bytes();
        let part = move |start| start..if start + step < self.outer_offset() { start + step } else { self.bytes() };
        (0..self.outer_offset()).step_by(step).map(part)
    }

    /// Reads one matrix, or one expert of it, and fills all `bytes()` of `out`.
    pub fn pack(&self, weights: &dyn Weights, id: MatrixId, expert: usize, out: &mut [u8]) -> Result<(), WeightError> {
        self.pack_part(weights, id, expert, 0, out)
    }

    /// Fills `out` with the one of `parts` that begins at byte `start`.
    pub fn pack_part(
        &self,
        weights: &dyn Weights,
        id: MatrixId,
        expert: usize,
        start: usize,
        out: &mut [u8],
    ) -> Result<(), WeightError> {
        let read = |number: usize, rows: &Range<usize>| {
            let plane = &self.planes[number];
            let (rows, row_bytes) = (rows.start / plane.tile_rows..plane.rows(rows.end), plane.row_bytes(self.cols));
            let mut bytes = vec![0; rows.len() * row_bytes];
            weights.read_plane(id, expert, number, rows.clone(), &mut bytes)?;
            Ok(Band { bytes, first_row: rows.start, tile_rows: plane.tile_rows, row_bytes })
        };
        let (tiles, outer) = out.split_at_mut((self.outer_offset() - start).min(out.len()));
        let first_row = start / self.tile_bytes() * TILE_ROWS;
        let rows = first_row..self.rows.min(first_row + tiles.len() / self.tile_bytes() * TILE_ROWS);
        let codes = read(0, &rows)?;
        let inner = self.inner.iter().map(|inner| read(inner.plane, &rows)).collect::<Result<Vec<_>, _>>()?;
        let mut words = vec![[0; 4]; self.cols.next_multiple_of(RECORD_COLS) * self.planes[0].elem.bits() / 32];
        for (first, tile) in rows.step_by(TILE_ROWS).zip(tiles.chunks_exact_mut(self.tile_bytes())) {
            for row in 0..TILE_ROWS {
                // Rows past the end repeat the last one, so that they decode to finite values.
                let source_row = (first + row).min(self.rows - 1);
                let (used, padding) = words.as_flattened_mut().split_at_mut(codes.row_bytes);
                used.copy_from_slice(codes.row(source_row));
                padding.fill(0);
                match self.planes[0].elem.bits() {
                    2 => self.pack_codes::<2, 1>(&mut words, row, tile),
                    4 => self.pack_codes::<4, 2>(&mut words, row, tile),
                    8 => self.pack_codes::<8, 4>(&mut words, row, tile),
                    16 => self.pack_codes::<16, 4>(&mut words, row, tile),
                    _ => self.pack_codes::<32, 4>(&mut words, row, tile),
                }
                for (inner, band) in self.inner.iter().zip(&inner) {
                    self.pack_inner(inner, band.row(source_row), row, tile);
                }
            }
        }
        outer.fill(0);
        let Some(formula) = self.form.outer.as_ref().filter(|_| !outer.is_empty()) else { return Ok(()) };
        let mut bands: Vec<Option<Band>> = self.planes.iter().map(|_| None).collect();
        for plane in self.form.outer_planes() {
            bands[plane] = Some(read(plane, &(0..self.rows))?);
        }
        for (row, slot) in outer.chunks_exact_mut(4).take(self.outer_count()).enumerate() {
            let input = |plane: usize| {
                let value =
                    |elem: Elem, band: &Band| decode(elem, element(band.row(row.min(self.rows - 1)), elem.bits(), 0));
                bands[plane].as_ref().map_or(f64::NAN, |band| value(self.planes[plane].elem, band))
            };
            slot.copy_from_slice(&(evaluate(formula, &input) as f32).to_le_bytes());
        }
        Ok(())
    }

    /// `RUN` words that lie together in a row also lie together in a record.
    fn pack_codes<const BITS: usize, const RUN: usize>(&self, words: &mut [[u8; 4]], row: usize, tile: &mut [u8]) {
        words.iter_mut().for_each(|word| *word = self.shuffle(BITS, u32::from_le_bytes(*word)).to_le_bytes());
        for (words, record) in words.chunks_exact(RECORD_COLS * BITS / 32).zip(tile.chunks_exact_mut(self.record_bytes))
        {
            for (number, run) in words.as_chunks::<RUN>().0.iter().enumerate() {
                record[4 * word_position(BITS, row, number * RUN)..][..4 * RUN].copy_from_slice(run.as_flattened());
            }
        }
    }

    fn pack_inner(&self, inner: &InnerPlane, source: &[u8], row: usize, tile: &mut [u8]) {
        let Plane { elem, tile_cols, .. } = self.planes[inner.plane];
        let (bits, group_cols) = (elem.bits(), RECORD_COLS / inner.groups);
        let records = tile.chunks_exact_mut(self.record_bytes);
        if bits == 8 && tile_cols == group_cols && self.cols.is_multiple_of(RECORD_COLS) {
            for (record, scales) in records.zip(source.chunks_exact(inner.groups)) {
                scales.iter().enumerate().for_each(|(group, &scale)| record[inner.place(row, group)] = scale);
            }
            return;
        }
        // Stepping the source's index spares a division for each of billions of scales.
        let (mut col, mut index) = (0, 0);
        for record in records {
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
    use sinter_ir::{Data, Format, Matrix, ParamId};

    use super::*;

    /// Each byte is a function of its plane and place.
    struct Patterned(Format, Matrix);

    impl Weights for Patterned {
        fn format(&self, _: MatrixId) -> &Format {
            &self.0
        }

        fn read_plane(
            &self,
            _: MatrixId,
            _: usize,
            plane: usize,
            rows: Range<usize>,
            out: &mut [u8],
        ) -> Result<(), WeightError> {
            let first = rows.start * self.0.planes[plane].row_bytes(self.1.cols);
            out.iter_mut().zip(first..).for_each(|(byte, at)| *byte = (at % 113 + plane) as u8);
            Ok(())
        }

        fn read_param(&self, _: ParamId) -> Result<Data, WeightError> {
            unreachable!()
        }
    }

    #[test]
    fn parts_overwrite_any_buffer_with_the_bytes_of_the_whole() {
        for (codes, tile, rows, cols) in
            [("e2m1", [1, 16], 300, 128), ("e4m3", [48, 128], 256, 200), ("u2", [1, 32], 513, 96)]
        {
            let plane = |elem, [tile_rows, tile_cols]: [usize; 2]| Plane {
                name: String::new(),
                elem: Elem::named(elem).unwrap(),
                tile_rows,
                tile_cols,
            };
            let planes = vec![plane(codes, [1, 1]), plane("e4m3", tile), plane("bf16", [1, cols])];
            let format =
                Format { scheme: String::new(), planes, value: Formula::parse("q * s * g", &["q", "s", "g"]).unwrap() };
            let weights = Patterned(format, Matrix { name: String::new(), experts: None, rows, cols, streamed: false });
            let layout = Layout::new(&weights.1, &weights.0).unwrap();
            let (mut whole, mut joined) = (vec![0; layout.bytes()], vec![0xFF; layout.bytes()]);
            layout.pack(&weights, MatrixId(0), 0, &mut whole).unwrap();
            assert!(layout.parts(1).count() > 1);
            layout
                .parts(1)
                .for_each(|part| layout.pack_part(&weights, MatrixId(0), 0, part.start, &mut joined[part]).unwrap());
            assert!(whole == joined, "{codes}");
        }
    }
}
