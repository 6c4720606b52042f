//! The kernel for 8-bit activations. Codes become unsigned bytes in registers, and meet each token in integer dot
//! products, which are exact.

use std::mem::MaybeUninit;

use sinter_quant::{Affine, CodeOrder, Layout, RECORD_LANES};

use super::block::{Block, Codes, Kernel, Operands, Place, SUM_FLOATS, accumulate};
use super::eights::{Eights, Room};
use super::fields::{ByteValues, Conversion};
use super::palette::{self, Palette};
use super::prefetch::Prefetcher;
use super::rounding::{Arrangement, INPUT_LINES, SCALES, STARTS, input_bytes};
use super::single::store_dots;
use crate::simd::{Dots, Isa, MAX_UNCENTRED_CODE, bits, vectorised};

/// The largest code with which AVX2 adds all of a lane's products as 16 bits.
const SMALL_CODE: u8 = 32;

/// How a lane's codes become bytes.
pub(crate) enum Decoder {
    /// Codes of this many bits, which are their own values.
    Integers(usize),
    /// Codes of 4 bits, and their values as bytes. Scattered codes have a table for each of `SCATTERED_BITS`, and then
    /// `LOW_THEN_HIGH`: were that a constant, the compiler would merge it with the loads into three times the shuffles.
    Nibbles {
        is_scattered: bool,
        tables: [[u8; 16]; 4],
    },
    Palette(Box<Palette>),
}

/// The bit of a scattered code that each bit of its index holds: in the first vector, the second, and the other two.
const SCATTERED_BITS: [[usize; 4]; 3] = [[2, 0, 1, 3], [3, 0, 1, 2], [0, 1, 2, 3]];
/// Sorts each half's 8 bytes into the low and the high bytes of its four half-words.
const LOW_THEN_HIGH: [u8; 16] = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15];

impl Decoder {
    /// With what is left of the form for the factors.
    ///
    /// `None` if the codes are not a byte's worth of integers times a power of two, if scales change within a lane, or
    /// if the instruction set has no dot products of bytes.
    pub(super) fn new(layout: &Layout, affine: &Affine, isa: Isa) -> Option<(Decoder, Arrangement, Affine)> {
        isa.has_dots().then_some(())?;
        let scale_planes = Affine { offset: None, ..affine.clone() }.factor_planes();
        scale_planes
            .iter()
            .all(|&plane| layout.field(plane).is_some_and(|(_, field)| field.count == 1))
            .then_some(())?;
        let (codes, width) = (&layout.planes[0], layout.planes[0].elem.bits());
        let mut left = affine.clone();
        let (decoder, bias, unit) = match (layout.code_order, Conversion::of(codes)?) {
            (None, _) => {
                let palette;
                (palette, left) = Palette::new(layout, affine, isa)?;
                let ByteValues { bias, unit, .. } = palette.values;
                (Decoder::Palette(palette.into()), bias, unit)
            }
            _ if affine.signs.is_some() => return None,
            (_, Conversion::Unsigned) if width <= 8 => (Decoder::Integers(width), 0.0, 1.0),
            (_, Conversion::Signed) if width == 8 => (Decoder::Integers(width), 128.0, 1.0),
            (Some(order), _) if width == 4 => {
                let ByteValues { bytes, bias, unit } =
                    ByteValues::new(std::array::from_fn(|code| codes.value(code as u32, 0)))?;
                let is_scattered = order == CodeOrder::Scattered;
                let [first, second, rest] = SCATTERED_BITS.map(|places| {
                    let moved = |index: usize| (0..4).map(|bit| (index >> bit & 1) << places[bit]).sum();
                    std::array::from_fn(|index| bytes[if is_scattered { moved(index) } else { index }])
                });
                (Decoder::Nibbles { is_scattered, tables: [first, second, rest, LOW_THEN_HIGH] }, bias, unit)
            }
            _ => return None,
        };
        let zero = left.zero / unit + bias;
        (zero.fract() == 0.0 && zero.abs() <= 1024.0).then_some(())?;
        let columns = std::array::from_fn(|at| column(layout, at / 4, at % 4) as u8);
        let zero = zero - isa.centre(decoder.max_code());
        Some((decoder, Arrangement { columns, zero, unit }, left))
    }

    /// No less than the largest byte.
    fn max_code(&self) -> u8 {
        match self {
            &Decoder::Integers(width) => u8::MAX >> (8 - width),
            Decoder::Nibbles { tables, .. } if tables[0].iter().all(|&byte| byte <= SMALL_CODE) => SMALL_CODE,
            Decoder::Palette(palette) if palette.values.bytes.iter().all(|&byte| byte <= SMALL_CODE) => SMALL_CODE,
            Decoder::Palette(_) => MAX_UNCENTRED_CODE,
            _ => u8::MAX,
        }
    }
}

/// The column, among a lane's, whose code the decoders below leave in this byte of this vector.
fn column(layout: &Layout, vector: usize, byte: usize) -> usize {
    match (layout.code_order, layout.planes[0].elem.bits()) {
        (None, _) => palette::column(layout.planes[0].tile_cols, vector, byte),
        (Some(CodeOrder::Consecutive), _) => 8 * (vector / 2) + 2 * byte + vector % 2,
        (Some(CodeOrder::Scattered), _) => 8 * (byte / 2) + 2 * vector + byte % 2,
        (_, 2) => 8 * (byte % 2) + 2 * vector + byte / 2,
        (_, 4) => 8 * (vector / 2) + 4 * (byte % 2) + 2 * (vector % 2) + byte / 2,
        _ => 4 * vector + 2 * (byte % 2) + byte / 2,
    }
}

/// The same byte in every byte.
#[inline(always)]
fn bytes<S: Dots>(byte: u32) -> S {
    bits(byte * 0x0101_0101)
}

#[derive(Clone, Copy)]
struct Integers<const BITS: usize>;

impl<const BITS: usize> Integers<BITS> {
    #[inline(always)]
    unsafe fn vector<S: Dots>(at: Place, half: usize, vector: usize) -> S {
        let mask = (1 << BITS) - 1;
        // SAFETY: these are among the lane's words.
        unsafe {
            if let 2 | 4 | 8 = BITS {
                let (word, shift) = (half * BITS / 2 + vector * BITS / 8, vector * BITS % 8);
                return at.word::<S, BITS>(word, None).shift_right(bits(shift as u32)).and(bytes(mask));
            }
            // Each 16 bits get two codes from their stream, and then the second moves up to its own byte.
            let first = (4 * half + vector) * 2 * BITS;
            let (word, shift) = (at.word::<S, BITS>(first / 16, None), first as u32 % 16);
            let two = match first % 16 + 2 * BITS {
                ..=16 => word.shift_right(bits(shift)),
                _ => word.funnel_halves(at.word::<S, BITS>(first / 16 + 1, None), shift),
            };
            two.and(bits(mask * 0x0001_0001)).xor(two.shift_left(bits(8 - BITS as u32)).and(bits(mask * 0x0100_0100)))
        }
    }
}

impl<const BITS: usize> Codes for Integers<BITS> {
    #[inline(always)]
    unsafe fn half<S: Dots>(self, at: Place, half: usize) -> [S; 4] {
        // SAFETY: the caller provides the record.
        unsafe {
            [Self::vector(at, half, 0), Self::vector(at, half, 1), Self::vector(at, half, 2), Self::vector(at, half, 3)]
        }
    }
}

#[derive(Clone, Copy)]
struct Nibbles<'a, const IS_SCATTERED: bool>(&'a [[u8; 16]; 4]);

impl<const IS_SCATTERED: bool> Codes for Nibbles<'_, IS_SCATTERED> {
    #[inline(always)]
    unsafe fn half<S: Dots>(self, at: Place, half: usize) -> [S; 4] {
        // SAFETY: the caller provides the record, and the tables have 16 bytes.
        unsafe {
            let mut indices: [S; 4] = if IS_SCATTERED {
                let shuffle = Some(S::load_fours(self.0[3].as_ptr().cast()));
                let (low, high) = (at.word::<S, 4>(2 * half, shuffle), at.word::<S, 4>(2 * half + 1, shuffle));
                // The low byte has the magnitudes of pairs 2 and 1, and two bits of pair 0's. The high byte has the rest.
                let top = high.shift_right(bits(4));
                [
                    low.shift_right(bits(5)).and(bytes(6)).xor(high.and(bytes(1))).xor(top.and(bytes(8))),
                    low.shift_right(bits(2)).and(bytes(14)).xor(top.and(bytes(1))),
                    low.and(bytes(7)).xor(high.shift_left(bits(2)).and(bytes(8))),
                    high.shift_right(bits(5)).and(bytes(3)).xor(high.and(bytes(12))),
                ]
            } else {
                Integers::<4>.half(at, half)
            };
            for (vector, indices) in indices.iter_mut().enumerate() {
                let table = &self.0[if IS_SCATTERED { vector.min(2) } else { 0 }];
                *indices = S::load_fours(table.as_ptr().cast()).shuffle_bytes(*indices);
            }
            indices
        }
    }
}

impl<const WIDTH: usize> Codes for Eights<'_, WIDTH> {
    #[inline(always)]
    unsafe fn half<S: Dots>(self, at: Place, half: usize) -> [S; 4] {
        // SAFETY: the caller provides the record.
        unsafe { self.decode(at, half) }
    }
}

#[derive(Clone, Copy)]
struct Products<C, const MAX_CODE: u8>(C);

impl<S: Dots, C: Codes, const MAX_CODE: u8> Kernel<S> for Products<C, MAX_CODE> {
    const INPUT_LINES: usize = INPUT_LINES;

    #[inline(always)]
    unsafe fn accumulate(self, at: Place, operands: Operands<S>) {
        // SAFETY: the caller provides the record and the operands.
        unsafe {
            let codes: [[S; 4]; 2] = [self.0.half(at, 0), self.0.half(at, 1)];
            for (token, input) in operands.inputs.iter().enumerate() {
                let (input, sums) = (input.add(operands.input_at), operands.sums.add(token * SUM_FLOATS));
                let (x, starts) = (input_bytes::<S>(input), S::load_fours(input.add(STARTS)));
                for (half, &codes) in codes.iter().enumerate() {
                    let (dots, sums) = (starts.add_dots::<MAX_CODE>(codes, x), sums.add(half * RECORD_LANES));
                    let scales = operands.scales[half][0].mul(S::load_fours(input.add(SCALES)));
                    dots.integer_value().mul_add(scales, S::load(sums)).store(sums);
                }
            }
        }
    }
}

vectorised! {
    /// The decoder is that of the block's layout. A single token's products are left for `single::add_scaled`.
    fn run<S: Dots>(decoder: &Decoder, block: &Block, ahead: &mut Prefetcher) {
        // Each arm names its decoder, so that the inner loop has no choice left to make.
        macro_rules! with {
            ($codes:expr, $max_code:expr) => {
                match block.inputs.len() {
                    1 => store_dots::<S, { $max_code }>($codes, block, ahead),
                    _ => accumulate::<S, _>(Products::<_, { $max_code }>($codes), block, ahead),
                }
            };
        }
        match (decoder, decoder.max_code()) {
            (Decoder::Integers(1), _) => with!(Integers::<1>, 1),
            (Decoder::Integers(2), _) => with!(Integers::<2>, 3),
            (Decoder::Integers(3), _) => with!(Integers::<3>, 7),
            (Decoder::Integers(4), _) => with!(Integers::<4>, 15),
            (Decoder::Integers(5), _) => with!(Integers::<5>, 31),
            (Decoder::Integers(6), _) => with!(Integers::<6>, 63),
            (Decoder::Integers(7), _) => with!(Integers::<7>, 127),
            (Decoder::Integers(_), _) => with!(Integers::<8>, u8::MAX),
            (Decoder::Nibbles { is_scattered: true, tables }, SMALL_CODE) => with!(Nibbles::<true>(tables), SMALL_CODE),
            (Decoder::Nibbles { is_scattered: true, .. }, _) => unreachable!("only small floats are scattered"),
            (Decoder::Nibbles { tables, .. }, SMALL_CODE) => with!(Nibbles::<false>(tables), SMALL_CODE),
            (Decoder::Nibbles { tables, .. }, _) => with!(Nibbles::<false>(tables), u8::MAX),
            (Decoder::Palette(palette), max_code) => {
                let mut room = MaybeUninit::<Room>::uninit();
                macro_rules! looked_up {
                    ($width:literal) => {{
                        // SAFETY: the block's records are of the palette's layout.
                        let eights = unsafe { Eights::<$width>::look_up(palette, &block.records, &mut room) };
                        if max_code == SMALL_CODE { with!(eights, SMALL_CODE) } else { with!(eights, MAX_UNCENTRED_CODE) }
                    }};
                }
                if palette.grid.width == 4 { looked_up!(4) } else { looked_up!(8) }
            }
        }
    }
}
