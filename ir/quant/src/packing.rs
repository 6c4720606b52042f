//! Planes that are stored transposed, or with elements of several rows in one word.

use std::ops::Range;

use serde::Deserialize;

/// An axis of a plane.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
pub enum Axis {
    Rows,
    #[default]
    Cols,
}

/// How a plane's elements lie in a tensor of words.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Packing {
    /// The tensor's first axis is the plane's columns.
    pub transposed: bool,
    /// A word holds consecutive elements along this axis.
    pub along: Axis,
    /// For each place in a word, lowest first, which of those elements lies there. Empty if they are in order.
    pub order: Vec<usize>,
    /// Added to each element, which wraps around.
    pub plus: u8,
}

/// A `Packing` of one plane, whose sizes count elements.
#[derive(Clone, Debug)]
pub struct PackedPlane {
    transposed: bool,
    along: Axis,
    /// The bit of its word at which each of a word's elements starts.
    shifts: Vec<usize>,
    plus: u8,
    cols: usize,
    elem_bits: usize,
    word_bytes: usize,
    /// The words along the plane's rows and along its columns.
    words: [usize; 2],
}

/// Columns that are moved together, so that the words they come from stay in the first-level cache.
const STRIP_COLS: usize = 256;

impl PackedPlane {
    pub fn new(
        packing: &Packing,
        [rows, cols]: [usize; 2],
        elem_bits: usize,
        word_bits: usize,
    ) -> Result<Self, String> {
        let count = word_bits / elem_bits;
        let place = |element| match packing.order.len() {
            0 => Some(element),
            len => packing.order.iter().position(|&known| known == element).filter(|_| len == count),
        };
        let shifts: Option<Vec<usize>> = (0..count).map(|element| Some(place(element)? * elem_bits)).collect();
        let shifts = shifts.filter(|_| word_bits.is_multiple_of(elem_bits) && word_bits.is_multiple_of(8));
        let shifts =
            shifts.ok_or_else(|| format!("elements of {elem_bits} bits do not fill its words in that order"))?;
        if packing.plus > 0 && elem_bits > 8 {
            return Err("`plus` is for elements of up to 8 bits".into());
        }
        let words = match packing.along {
            Axis::Rows => [rows.div_ceil(count), cols],
            Axis::Cols => [rows, cols.div_ceil(count)],
        };
        let Packing { transposed, along, plus, .. } = *packing;
        Ok(PackedPlane { transposed, along, shifts, plus, cols, elem_bits, word_bytes: word_bits / 8, words })
    }

    /// Of the tensor.
    pub fn shape(&self) -> [usize; 2] {
        if self.transposed { [self.words[1], self.words[0]] } else { self.words }
    }

    pub fn bytes(&self) -> usize {
        self.words[0] * self.words[1] * self.word_bytes
    }

    /// Fills `out` with some rows of the plane. `read` fills a buffer from a byte of the tensor on.
    pub fn read<E>(
        &self,
        rows: Range<usize>,
        mut read: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
        out: &mut [u8],
    ) -> Result<(), E> {
        let ([all, across], word_bytes) = (self.words, self.word_bytes);
        let mut band = rows.start / self.word_rows()..rows.end.div_ceil(self.word_rows());
        // A band of a transposed tensor is a short run in each of its rows, so a large band is quicker to read whole.
        if self.transposed && 4 * band.len() >= all {
            band = 0..all;
        }
        let mut words = vec![0; band.len() * across * word_bytes];
        if self.transposed && band.len() < all {
            let mut runs = words.chunks_exact_mut((band.len() * word_bytes).max(1)).enumerate();
            runs.try_for_each(|(at, run)| read((at * all + band.start) * word_bytes, run))?;
        } else {
            read(band.start * across * word_bytes, &mut words)?;
        }
        self.unpack(&words, band, rows, out);
        Ok(())
    }

    fn word_rows(&self) -> usize {
        if self.along == Axis::Rows { self.shifts.len() } else { 1 }
    }

    fn unpack(&self, words: &[u8], band: Range<usize>, rows: Range<usize>, out: &mut [u8]) {
        let (bits, word_bits, count) = (self.elem_bits, 8 * self.word_bytes, self.shifts.len());
        let [row_step, col_step] =
            if self.transposed { [1, band.len()] } else { [self.words[1], 1] }.map(|n| n * word_bits);
        let col_bit = |col: usize| match self.along {
            Axis::Rows => col * col_step,
            Axis::Cols => col / count * col_step + self.shifts[col % count],
        };
        out.fill(0);
        for first in (0..self.cols).step_by(STRIP_COLS) {
            let col_bits: Vec<usize> = (first..self.cols.min(first + STRIP_COLS)).map(col_bit).collect();
            for (row, out) in rows.clone().zip(out.chunks_exact_mut((self.cols * bits).div_ceil(8))) {
                let shift = if self.along == Axis::Rows { self.shifts[row % count] } else { 0 };
                let row_bit = (row / self.word_rows() - band.start) * row_step + shift;
                for (col, from) in (first..).zip(col_bits.iter().map(|col_bit| row_bit + col_bit)) {
                    if bits <= 8 {
                        let element = (words[from / 8] >> (from % 8)).wrapping_add(self.plus) & u8::MAX >> (8 - bits);
                        out[col * bits / 8] |= element << (col * bits % 8);
                    } else {
                        (0..bits / 8).for_each(|byte| out[col * bits / 8 + byte] = words[from / 8 + byte]);
                    }
                }
            }
        }
    }
}
