//! The kernel for f32 activations. A half's codes become floats in registers once, and then meet every token.

use sinter_quant::{Affine, CodeOrder, LANE_COLS, Layout, RECORD_COLS, RECORD_LANES};

use super::block::{Block, Kernel, Operands, Place, SUM_FLOATS, accumulate};
use super::factors::Spread;
use super::fields::Conversion;
use super::grid::{Grid, Words};
use super::prefetch::Prefetcher;
use crate::simd::{Isa, Line, Simd, bits, vectorised};

/// A token's input for a record: the four lanes' values for each column, and then a line of sums. That has, for each 8
/// columns, their sum times the negated zero point, and then the sums that the offsets multiply.
pub(super) const INPUT_LINES: usize = 5;

/// How a lane's codes become floats.
pub(crate) enum Decoder {
    /// Codes of this many bits, which are their own values.
    Integers(usize),
    /// Codes of 4 bits, and their values.
    Nibbles(CodeOrder, [f32; 16]),
    /// Other codes of 8, 16 or 32 bits, with their values if they are looked up.
    Converted(usize, Conversion, Vec<f32>),
    Grid(Grid),
}

/// All that the form of an input depends on.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Arrangement {
    /// By column of a lane, what makes up for the place of its code.
    factors: [f32; LANE_COLS],
    zero: f32,
}

impl Decoder {
    /// `None` if there is no kernel for such codes.
    pub(super) fn new(layout: &Layout, affine: &Affine, isa: Isa) -> Option<(Decoder, Arrangement)> {
        let (codes, width) = (&layout.planes[0], layout.planes[0].elem.bits());
        let (decoder, bias) = match (layout.code_order, Conversion::of(codes)?) {
            (None, _) => {
                let grid = Grid::new(layout, affine, isa.lanes())?;
                let bias = grid.bias;
                (Decoder::Grid(grid), bias)
            }
            _ if affine.signs.is_some() => return None,
            (_, Conversion::Unsigned) if width <= 8 => (Decoder::Integers(width), 0.0),
            (_, Conversion::Signed) if width == 8 => (Decoder::Integers(width), 128.0),
            (Some(order), _) if width == 4 => {
                (Decoder::Nibbles(order, std::array::from_fn(|code| codes.value(code as u32, 0))), 0.0)
            }
            (_, conversion) if width >= 8 => {
                let table_len = if conversion == Conversion::LookedUp { 1 << width } else { 0 };
                (Decoder::Converted(width, conversion, (0..table_len).map(|code| codes.value(code, 0)).collect()), 0.0)
            }
            _ => return None,
        };
        let factors = std::array::from_fn(|col| match decoder {
            Decoder::Integers(_) => 0.5f32.powi(integer_place(width, col) as i32),
            Decoder::Converted(_, conversion, _) => conversion.factor(),
            _ => 1.0,
        });
        Some((decoder, Arrangement { factors, zero: affine.zero + bias }))
    }
}

impl Arrangement {
    /// Fills `INPUT_LINES` of `out` for each record.
    pub fn arrange(&self, spread: &Spread, x: &[f32], out: &mut [Line]) {
        let Arrangement { factors, zero } = *self;
        for (x, [cols @ .., sums]) in x.chunks(RECORD_COLS).zip(out.as_chunks_mut::<INPUT_LINES>().0) {
            let mut padded = [0.0; RECORD_COLS];
            padded[..x.len()].copy_from_slice(x);
            let mut eights = [[0.0; 4]; 2];
            for col in 0..LANE_COLS {
                for t in 0..4 {
                    cols[col / 4].0[col % 4 * 4 + t] = padded[t * LANE_COLS + col] * factors[col];
                    eights[col / 8][t] += padded[t * LANE_COLS + col];
                }
            }
            let first = if spread.runs == 1 { std::array::from_fn(|t| eights[0][t] + eights[1][t]) } else { eights[0] };
            let [low, high] = eights.map(|sums| sums.map(|sum| -zero * sum));
            let [first, last] = [first, eights[1]].map(|sums| Spread::group_sums(spread.groups, sums));
            sums.0.copy_from_slice([low, high, first, last].as_flattened());
        }
    }
}

/// An integer is converted where it lies, which saves a shift, unless it reaches the sign bit or the next word, or lies
/// differently in the two halves.
#[inline(always)]
const fn integer_place(code_bits: usize, col: usize) -> usize {
    let at = col / 2 * code_bits % 16;
    let stays = code_bits.is_multiple_of(2) && at + code_bits + col % 2 <= 16;
    if stays { at + 16 * (col % 2) } else { 0 }
}

/// Decodes one half of a vector's lanes.
trait Codes: Copy {
    /// # Safety
    /// The record's codes are of this kind.
    unsafe fn decode<S: Simd, const HALF: usize>(self, at: Place, out: &mut [S; LANE_COLS]);
}

/// The code of a column in the low bits, with other codes above it.
#[inline(always)]
unsafe fn paired<S: Simd, const BITS: usize>(at: Place, half: usize, col: usize) -> S {
    let first = (half * LANE_COLS + col) / 2 * BITS;
    let (shift, here) = (first % 16 + 16 * (col % 2), 16 - first % 16);
    // SAFETY: these are among the lane's words.
    unsafe {
        if BITS == 32 {
            return at.word::<S, BITS>(half * LANE_COLS + col, None);
        }
        let low = at.word::<S, BITS>(first / 16, None).shift_right(bits(shift as u32));
        if here >= BITS {
            return low;
        }
        let next = at.word::<S, BITS>(first / 16 + 1, None);
        let high =
            if col % 2 == 1 { next.shift_right(bits(16 - here as u32)) } else { next.shift_left(bits(here as u32)) };
        low.select(bits((1 << here) - 1), high)
    }
}

/// Repeats its body for each of a lane's columns. A loop might not be unrolled, and then no shift would be a constant.
macro_rules! each_column {
    ($out:ident, |$col:ident| $value:expr) => {
        each_column!($out, $col, $value, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($out:ident, $col:ident, $value:expr, $($number:literal)*) => {
        $($out[$number] = { let $col: usize = $number; $value };)*
    };
}

#[derive(Clone, Copy)]
struct Integers<const BITS: usize>;

impl<const BITS: usize> Integers<BITS> {
    #[inline(always)]
    unsafe fn column<S: Simd>(at: Place, half: usize, col: usize) -> S {
        let place = integer_place(BITS, col);
        // SAFETY: the caller provides the record.
        let code: S = unsafe {
            if place > 0 {
                at.word::<S, BITS>((half * LANE_COLS + col) / 2 * BITS / 16, None)
            } else {
                paired::<S, BITS>(at, half, col)
            }
        };
        code.and(bits(((1 << BITS) - 1) << place)).integer_value()
    }
}

impl<const BITS: usize> Codes for Integers<BITS> {
    #[inline(always)]
    unsafe fn decode<S: Simd, const HALF: usize>(self, at: Place, out: &mut [S; LANE_COLS]) {
        // SAFETY: the caller provides the record.
        unsafe {
            each_column!(out, |col| Self::column(at, HALF, col));
        }
    }
}

#[derive(Clone, Copy)]
struct Nibbles<'a>(CodeOrder, &'a [f32; 16]);

impl Nibbles<'_> {
    #[inline(always)]
    fn column<S: Simd>(self, words: [S; 2], col: usize) -> S {
        let (word, pair, odd) = (words[col / 8], col as u32 / 2 % 4, 16 * (col as u32 % 2));
        let code = match self.0 {
            CodeOrder::Consecutive => word.shift_right(bits(col as u32 % 8 * 4)),
            CodeOrder::Paired => word.shift_right(bits(odd + 4 * pair)),
            CodeOrder::Scattered if pair == 3 => {
                word.shift_right(bits(odd + 13)).select(bits(3), word.shift_right(bits(odd + 8)))
            }
            CodeOrder::Scattered => {
                word.shift_right(bits(odd + 6 - 3 * pair)).select(bits(7), word.shift_right(bits(odd + 12 - 3 * pair)))
            }
        };
        code.look_up(self.1)
    }
}

impl Codes for Nibbles<'_> {
    #[inline(always)]
    unsafe fn decode<S: Simd, const HALF: usize>(self, at: Place, out: &mut [S; LANE_COLS]) {
        // SAFETY: the caller provides the record.
        let words = unsafe { [at.word::<S, 4>(2 * HALF, None), at.word::<S, 4>(2 * HALF + 1, None)] };
        each_column!(out, |col| self.column(words, col));
    }
}

#[derive(Clone, Copy)]
struct Converted<'a, const BITS: usize>(Conversion, &'a [f32]);

impl<const BITS: usize> Codes for Converted<'_, BITS> {
    #[inline(always)]
    unsafe fn decode<S: Simd, const HALF: usize>(self, at: Place, out: &mut [S; LANE_COLS]) {
        let (width, to_top) = (BITS as u32, bits(32 - BITS as u32));
        // SAFETY: the caller provides the record, and `Decoder::new` made the table.
        unsafe {
            each_column!(out, |col| self.0.values(paired::<S, BITS>(at, HALF, col).shift_left(to_top), width, self.1));
        }
    }
}

impl Codes for &Grid {
    #[inline(always)]
    unsafe fn decode<S: Simd, const HALF: usize>(self, at: Place, out: &mut [S; LANE_COLS]) {
        // SAFETY: the caller provides the record.
        let words = unsafe { Words::<S>::read(self.entries::<S>(at.lane), at.record, self.width, self.sign_bits) };
        let (([a, b], first), ([c, d], second)) = (self.read(&words, 2 * HALF), self.read(&words, 2 * HALF + 1));
        let (words, signs) = ([a, b, c, d], [first, second]);
        each_column!(out, |col| {
            let byte = words[col / 4].shift_right(bits(col as u32 % 4 * 8)).and(bits(0xFF));
            signs[col / 8].shift_left(bits(31 - col as u32 % 8)).select(bits(1 << 31), byte.integer_value())
        });
    }
}

#[derive(Clone, Copy)]
struct Products<C>(C);

impl<C: Codes> Products<C> {
    #[inline(always)]
    unsafe fn accumulate_half<S: Simd, const HALF: usize>(self, at: Place, operands: Operands<S>) {
        // SAFETY: the caller provides the record and the operands.
        unsafe {
            let mut values = [bits::<S>(0); LANE_COLS];
            self.0.decode::<S, HALF>(at, &mut values);
            let scales = operands.scales[HALF];
            for (token, input) in operands.inputs.iter().enumerate() {
                let (x, sum) =
                    (input.add(operands.input_at), operands.sums.add(token * SUM_FLOATS + HALF * RECORD_LANES));
                let mut dots = [S::load_fours(x.add(4 * LANE_COLS)), S::load_fours(x.add(4 * (LANE_COLS + 1)))];
                for (col, value) in values.iter().enumerate() {
                    dots[col / 8] = value.mul_add(S::load_fours(x.add(4 * col)), dots[col / 8]);
                }
                dots[1].mul_add(scales[1], dots[0].mul_add(scales[0], S::load(sum))).store(sum);
            }
        }
    }
}

impl<S: Simd, C: Codes> Kernel<S> for Products<C> {
    const INPUT_LINES: usize = INPUT_LINES;

    #[inline(always)]
    unsafe fn accumulate(self, at: Place, operands: Operands<S>) {
        // SAFETY: the caller provides the record and the operands.
        unsafe {
            self.accumulate_half::<S, 0>(at, operands);
            self.accumulate_half::<S, 1>(at, operands);
        }
    }
}

vectorised! {
    /// The decoder is that of the block's layout.
    fn run<S>(decoder: &Decoder, block: &Block, ahead: &mut Prefetcher) {
        // Each arm names its decoder, so that the inner loop has no choice left to make.
        macro_rules! with {
            ($codes:expr) => {
                accumulate::<S, _>(Products($codes), block, ahead)
            };
        }
        match decoder {
            Decoder::Integers(1) => with!(Integers::<1>),
            Decoder::Integers(2) => with!(Integers::<2>),
            Decoder::Integers(3) => with!(Integers::<3>),
            Decoder::Integers(4) => with!(Integers::<4>),
            Decoder::Integers(5) => with!(Integers::<5>),
            Decoder::Integers(6) => with!(Integers::<6>),
            Decoder::Integers(7) => with!(Integers::<7>),
            Decoder::Integers(_) => with!(Integers::<8>),
            Decoder::Nibbles(CodeOrder::Scattered, table) => with!(Nibbles(CodeOrder::Scattered, table)),
            Decoder::Nibbles(CodeOrder::Consecutive, table) => with!(Nibbles(CodeOrder::Consecutive, table)),
            Decoder::Nibbles(_, table) => with!(Nibbles(CodeOrder::Paired, table)),
            &Decoder::Converted(8, Conversion::Narrow(exp), _) => with!(Converted::<8>(Conversion::Narrow(exp), &[])),
            Decoder::Converted(16, Conversion::Truncated, _) => with!(Converted::<16>(Conversion::Truncated, &[])),
            Decoder::Converted(8, conversion, table) => with!(Converted::<8>(*conversion, table)),
            Decoder::Converted(16, conversion, table) => with!(Converted::<16>(*conversion, table)),
            Decoder::Converted(..) => with!(Converted::<32>(Conversion::Truncated, &[])),
            Decoder::Grid(grid) => with!(grid),
        }
    }
}
