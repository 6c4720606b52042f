//! The vector operations in plain Rust, for any processor.

use sinter_quant::Elem;

use super::vector::{MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Portable([f32; 8]);

impl Portable {
    #[inline(always)]
    fn from_bits(bits: impl Fn(usize) -> u32) -> Self {
        Portable(std::array::from_fn(|lane| f32::from_bits(bits(lane))))
    }

    #[inline(always)]
    fn bits(self, lane: usize) -> u32 {
        self.0[lane].to_bits()
    }
}

impl Simd for Portable {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Portable([value; 8])
    }
    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Portable(std::array::from_fn(|lane| self.0[lane] * factor.0[lane] + term.0[lane]))
    }
    #[inline(always)]
    fn sum(self) -> f32 {
        self.0.iter().sum()
    }
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Portable(std::array::from_fn(|lane| self.0[lane].min(other.0[lane])))
    }
    #[inline(always)]
    fn shift_right(self, counts: Self) -> Self {
        Portable::from_bits(|lane| self.bits(lane).unbounded_shr(counts.bits(lane)))
    }
    #[inline(always)]
    fn shift_left(self, counts: Self) -> Self {
        Portable::from_bits(|lane| self.bits(lane).unbounded_shl(counts.bits(lane)))
    }
    #[inline(always)]
    fn select(self, mask: Self, other: Self) -> Self {
        Portable::from_bits(|lane| self.bits(lane) & mask.bits(lane) | other.bits(lane) & !mask.bits(lane))
    }
    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        Portable::from_bits(|lane| self.bits(lane) ^ other.bits(lane))
    }
    #[inline(always)]
    fn f16_value(self) -> Self {
        Portable(self.0.map(|half| Elem::F16.value(half.to_bits() & 0xFFFF)))
    }
    #[inline(always)]
    unsafe fn load_every(at: *const f32, step: usize, first: usize, shuffle: Option<Self>) -> Self {
        Portable(std::array::from_fn(|lane| {
            let number = lane * step + first;
            // SAFETY: the caller provides `8 * step` elements.
            let part = unsafe { Portable::load(at.add(number / 8 * 8)) };
            shuffle.map_or(part, |indices| part.shuffle_bytes(indices)).0[number % 8]
        }))
    }
    #[inline(always)]
    unsafe fn load_fours(at: *const f32) -> Self {
        // SAFETY: the caller provides 4 elements.
        Portable(std::array::from_fn(|lane| unsafe { at.add(lane % 4).read_unaligned() }))
    }
    #[inline(always)]
    unsafe fn gather(self, at: *const u8) -> Self {
        // SAFETY: the caller provides the words.
        Portable::from_bits(|lane| unsafe { at.add(self.bits(lane) as usize).cast::<u32>().read_unaligned() })
    }
    #[inline(always)]
    fn look_up(self, table: &[f32; 16]) -> Self {
        Portable(self.0.map(|index| table[index.to_bits() as usize % 16]))
    }
    #[inline(always)]
    fn integer_value(self) -> Self {
        Portable(self.0.map(|integer| integer.to_bits() as i32 as f32))
    }
    #[inline(always)]
    unsafe fn store(self, at: *mut f32) {
        // SAFETY: the caller provides 8 elements.
        unsafe { at.cast::<[f32; 8]>().write_unaligned(self.0) }
    }
    #[inline(always)]
    unsafe fn load(at: *const f32) -> Self {
        // SAFETY: the caller provides 8 elements.
        Portable(unsafe { at.cast::<[f32; 8]>().read_unaligned() })
    }
    #[inline(always)]
    unsafe fn load_bf16(at: *const u8) -> Self {
        // SAFETY: the caller provides 8 elements.
        let codes = unsafe { at.cast::<[u16; 8]>().read_unaligned() };
        Portable(codes.map(|code| f32::from_bits(u32::from(code) << 16)))
    }
    #[inline(always)]
    unsafe fn load_f16(at: *const u8) -> Self {
        // SAFETY: the caller provides 8 elements.
        let codes = unsafe { at.cast::<[u16; 8]>().read_unaligned() };
        Portable(codes.map(|code| Elem::F16.value(code.into())))
    }
    #[inline(always)]
    unsafe fn load_widened_f16(at: *const u8, shift: u32) -> Self {
        // SAFETY: the caller provides 8 elements.
        let codes = unsafe { at.cast::<[u8; 8]>().read() }.map(u16::from);
        Portable(codes.map(|code| Elem::F16.value(((code & 0x80) << 8 | (code & 0x7F) << shift).into())))
    }
    #[inline(always)]
    fn mul(self, factor: Self) -> Self {
        Portable(std::array::from_fn(|lane| self.0[lane] * factor.0[lane]))
    }
    #[inline(always)]
    fn add_integers(self, other: Self) -> Self {
        Portable::from_bits(|lane| self.bits(lane).wrapping_add(other.bits(lane)))
    }
    #[inline(always)]
    fn and(self, other: Self) -> Self {
        Portable::from_bits(|lane| self.bits(lane) & other.bits(lane))
    }
    #[inline(always)]
    fn shift_right_signed(self, counts: Self) -> Self {
        Portable::from_bits(|lane| (self.bits(lane) as i32).unbounded_shr(counts.bits(lane)) as u32)
    }
    #[inline(always)]
    fn div(self, divisor: Self) -> Self {
        Portable(std::array::from_fn(|lane| self.0[lane] / divisor.0[lane]))
    }
    #[inline(always)]
    fn shuffle_bytes(self, indices: Self) -> Self {
        let bytes = self.0.map(f32::to_le_bytes);
        let byte = |lane: usize, index: u8| bytes.as_flattened()[lane / 4 * 16 + usize::from(index % 16)];
        Portable::from_bits(|lane| u32::from_le_bytes(indices.0[lane].to_le_bytes().map(|index| byte(lane, index))))
    }
    #[inline(always)]
    fn transpose_fours(rows: [Self; 4]) -> [Self; 4] {
        std::array::from_fn(|row| Portable::from_bits(|lane| rows[lane % 4].bits(lane / 4 * 4 + row)))
    }
    #[inline(always)]
    unsafe fn load_rows(at: *const u8, starts: &[u32; MAX_LANES]) -> [Self; 4] {
        let offset = |row: usize, lane: usize| starts[lane / 4 * 4 + row] + lane as u32 % 4 * 4;
        // SAFETY: the caller provides the bytes.
        std::array::from_fn(|row| unsafe { Portable::from_bits(|lane| offset(row, lane)).gather(at) })
    }
    #[inline(always)]
    unsafe fn pick(self, at: *const f32) -> Self {
        // SAFETY: the caller provides 8 elements.
        Portable::from_bits(|lane| unsafe { at.cast::<u32>().add(self.bits(lane) as usize % 8).read_unaligned() })
    }
}
