//! One vector of 32-bit lanes, and its operations.

/// The most lanes of any `Simd`.
pub(crate) const MAX_LANES: usize = 16;
/// Two larger codes times two signed bytes overflow the 16 bits in which AVX2 adds them.
pub(crate) const MAX_UNCENTRED_CODE: u8 = 128;

/// A cache line. A load that straddles two costs double.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [f32; MAX_LANES]);

impl Line {
    pub fn of_integers(integer: impl Fn(usize) -> usize) -> Line {
        Line(std::array::from_fn(|lane| f32::from_bits(integer(lane) as u32)))
    }

    /// The first `S::LANES` elements.
    #[inline(always)]
    pub fn load<S: Simd>(&self) -> S {
        // SAFETY: no vector is longer than a line.
        unsafe { S::load(self.0.as_ptr()) }
    }
}

/// Only `vectorised!` names the types that implement this, after checking the processor; so arithmetic is safe. Loads
/// and stores need `LANES` elements at their address, which may be unaligned.
pub(crate) trait Simd: Copy {
    const LANES: usize;
    const REGISTERS: usize;

    fn splat(value: f32) -> Self;
    fn mul(self, factor: Self) -> Self;
    fn div(self, divisor: Self) -> Self;
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn sum(self) -> f32;
    fn min(self, other: Self) -> Self;

    // These take each lane's bits as an integer.
    /// A shift by 32 gives 0.
    fn shift_right(self, counts: Self) -> Self;
    fn shift_right_signed(self, counts: Self) -> Self;
    fn shift_left(self, counts: Self) -> Self;
    /// Its own bits where the mask has ones, and elsewhere those of `other`.
    fn select(self, mask: Self, other: Self) -> Self;
    fn and(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    fn add_integers(self, other: Self) -> Self;
    /// Of the f16 in the low 16 bits.
    fn f16_value(self) -> Self;
    /// By the low 4 bits.
    fn look_up(self, table: &[f32; 16]) -> Self;
    /// Of a signed integer.
    fn integer_value(self) -> Self;
    /// Within each 16 bytes, every byte becomes the one that its index names. Indices are below 16.
    fn shuffle_bytes(self, indices: Self) -> Self;
    /// Within each four lanes, lane `i` of vector `j` changes places with lane `j` of vector `i`.
    fn transpose_fours(rows: [Self; 4]) -> [Self; 4];

    unsafe fn store(self, at: *mut f32);
    unsafe fn load(at: *const f32) -> Self;
    /// Lane `i` gets element `i * step + first` of `LANES * step`, after `shuffle_bytes` if there are indices for that.
    /// The step is 1, 2 or 4.
    unsafe fn load_every(at: *const f32, step: usize, first: usize, shuffle: Option<Self>) -> Self;
    /// Lane `i` gets element `i % 4` of four.
    unsafe fn load_fours(at: *const f32) -> Self;
    /// The four lanes from `4 * i` of vector `j` get the 16 bytes at offset `starts[4 * i + j]`.
    unsafe fn load_rows(at: *const u8, starts: &[u32; MAX_LANES]) -> [Self; 4];
    /// Each lane gets the element that it numbers, out of `LANES`.
    unsafe fn pick(self, at: *const f32) -> Self;
    /// Each lane gets the four bytes at the offset that it holds.
    unsafe fn gather(self, at: *const u8) -> Self;
    unsafe fn load_bf16(at: *const u8) -> Self;
    unsafe fn load_f16(at: *const u8) -> Self;
    /// Moves each byte's sign to bit 15 and the rest up by `shift`, and reads that as an f16.
    unsafe fn load_widened_f16(at: *const u8, shift: u32) -> Self;
}

/// A vector with dot products of bytes.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) trait Dots: Simd {
    /// Shifts each 16 bits right by 1 to 15, and fills them up from the same 16 bits of `above`.
    fn funnel_halves(self, above: Self, count: u32) -> Self;
    /// Each lane's own low 16 bits, and the high ones of `high`.
    fn join_halves(self, high: Self) -> Self;
    /// The low 16 bits of the product of each 16 bits.
    fn mul_halves(self, factors: Self) -> Self;
    /// Adds the 16 products of each lane's unsigned bytes in `codes`, less `Isa::centre`, with its signed bytes in `x`.
    /// No byte of `x` is -128.
    fn add_dots<const MAX_CODE: u8>(self, codes: [Self; 4], x: [Self; 4]) -> Self;
}

/// The same integer in every lane.
#[inline(always)]
pub(crate) fn bits<S: Simd>(bits: u32) -> S {
    S::splat(f32::from_bits(bits))
}

/// Asks for a line to be brought to the second-level cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(_at: *const u8) {
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_at.cast());
    }
}
