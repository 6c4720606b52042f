//! The vector operations as AVX2 and AVX-512 intrinsics.

use std::arch::x86_64::*;

use super::vector::{Dots, MAX_LANES, MAX_UNCENTRED_CODE, Simd};

/// Implements methods whose bodies are intrinsics of the type's own instruction set.
macro_rules! intrinsics {
    ($($($qualifier:ident)+ ($($args:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        $($qualifier)+ ($($args)*) $(-> $result)? {
            // SAFETY: see `Simd`: the processor has the instructions, and the caller provides the elements.
            unsafe { $body }
        }
    )*};
}

/// `Simd::transpose_fours` with one width's intrinsics.
macro_rules! transposed {
    ($rows:ident, $low:ident, $high:ident) => {{
        let [a, b, c, d] = [$rows[0].0, $rows[1].0, $rows[2].0, $rows[3].0];
        let [a, b, c, d] = [$low(a, c), $low(b, d), $high(a, c), $high(b, d)];
        [Self($low(a, b)), Self($high(a, b)), Self($low(c, d)), Self($high(c, d))]
    }};
}

/// `VNNI` says whether the processor has AVX-VNNI too.
#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(__m256);

impl<const VNNI: bool> Avx2<VNNI> {
    intrinsics! {
        fn integers(self) -> __m256i { _mm256_castps_si256(self.0) }
        fn of(integers: __m256i) -> Self { Avx2(_mm256_castsi256_ps(integers)) }
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    intrinsics! {
        fn splat(value: f32) -> Self { Avx2(_mm256_set1_ps(value)) }
        fn mul_add(self, factor: Self, term: Self) -> Self { Avx2(_mm256_fmadd_ps(self.0, factor.0, term.0)) }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn min(self, other: Self) -> Self { Avx2(_mm256_min_ps(self.0, other.0)) }
        fn shift_right(self, counts: Self) -> Self {
            Self::of(_mm256_srlv_epi32(self.integers(), counts.integers()))
        }
        fn shift_left(self, counts: Self) -> Self {
            Self::of(_mm256_sllv_epi32(self.integers(), counts.integers()))
        }
        fn select(self, mask: Self, other: Self) -> Self {
            self.and(mask).xor(Self::of(_mm256_andnot_si256(mask.integers(), other.integers())))
        }
        fn look_up(self, table: &[f32; 16]) -> Self {
            let indices = self.integers();
            let low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr()), indices);
            let high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr().add(8)), indices);
            Avx2(_mm256_blendv_ps(low, high, _mm256_castsi256_ps(_mm256_slli_epi32::<28>(indices))))
        }
        fn xor(self, other: Self) -> Self { Self::of(_mm256_xor_si256(self.integers(), other.integers())) }
        fn f16_value(self) -> Self {
            let low = _mm256_and_si256(self.integers(), _mm256_set1_epi32(0xFFFF));
            Avx2(_mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low))))
        }
        unsafe fn load_every(at: *const f32, step: usize, first: usize, shuffle: Option<Self>) -> Self {
            // Shuffles stay within 128 bits, so each load takes its halves from four lanes apart.
            macro_rules! part { ($at:expr) => {{
                let part = Self(_mm256_loadu2_m128(at.add(4 * ($at + step)), at.add(4 * $at)));
                if let Some(indices) = shuffle { part.shuffle_bytes(indices).0 } else { part.0 }
            }} }
            macro_rules! pick { ($odd:expr, $a:expr, $b:expr) => {
                if $odd == 0 { _mm256_shuffle_ps::<0x88>($a, $b) } else { _mm256_shuffle_ps::<0xDD>($a, $b) }
            } }
            Avx2(match step {
                1 => part!(0),
                2 => pick!(first, part!(0), part!(1)),
                _ => pick!(first / 2, pick!(first % 2, part!(0), part!(1)), pick!(first % 2, part!(2), part!(3))),
            })
        }
        unsafe fn load_fours(at: *const f32) -> Self { Avx2(_mm256_set_m128(_mm_loadu_ps(at), _mm_loadu_ps(at))) }
        unsafe fn gather(self, at: *const u8) -> Self {
            Avx2(_mm256_i32gather_ps::<1>(at.cast(), self.integers()))
        }
        fn integer_value(self) -> Self { Avx2(_mm256_cvtepi32_ps(self.integers())) }
        unsafe fn store(self, at: *mut f32) { _mm256_storeu_ps(at, self.0) }
        unsafe fn load(at: *const f32) -> Self { Avx2(_mm256_loadu_ps(at)) }
        unsafe fn load_bf16(at: *const u8) -> Self {
            Self::of(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(at.cast()))))
        }
        unsafe fn load_f16(at: *const u8) -> Self { Avx2(_mm256_cvtph_ps(_mm_loadu_si128(at.cast()))) }
        unsafe fn load_widened_f16(at: *const u8, shift: u32) -> Self {
            let moved = _mm_mullo_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(at)), _mm_set1_epi16(1 << shift));
            Avx2(_mm256_cvtph_ps(_mm_and_si128(moved, _mm_set1_epi16(i16::MIN | 0x7F << shift))))
        }
        fn mul(self, factor: Self) -> Self { Self(_mm256_mul_ps(self.0, factor.0)) }
        fn add_integers(self, other: Self) -> Self { Self::of(_mm256_add_epi32(self.integers(), other.integers())) }
        fn and(self, other: Self) -> Self { Self::of(_mm256_and_si256(self.integers(), other.integers())) }
        fn shift_right_signed(self, counts: Self) -> Self {
            Self::of(_mm256_srav_epi32(self.integers(), counts.integers()))
        }
        fn div(self, divisor: Self) -> Self { Self(_mm256_div_ps(self.0, divisor.0)) }
        fn shuffle_bytes(self, indices: Self) -> Self {
            Self::of(_mm256_shuffle_epi8(self.integers(), indices.integers()))
        }
        fn transpose_fours(rows: [Self; 4]) -> [Self; 4] { transposed!(rows, _mm256_unpacklo_ps, _mm256_unpackhi_ps) }
        unsafe fn load_rows(at: *const u8, starts: &[u32; MAX_LANES]) -> [Self; 4] {
            macro_rules! row { ($row:expr) => {
                Self(_mm256_loadu2_m128(at.add(starts[4 + $row] as usize).cast(), at.add(starts[$row] as usize).cast()))
            } }
            [row!(0), row!(1), row!(2), row!(3)]
        }
        unsafe fn pick(self, at: *const f32) -> Self {
            Avx2(_mm256_permutevar8x32_ps(_mm256_loadu_ps(at), self.integers()))
        }
    }
}

impl<const VNNI: bool> Dots for Avx2<VNNI> {
    intrinsics! {
        fn join_halves(self, high: Self) -> Self { Self::of(_mm256_blend_epi16::<0xAA>(self.integers(), high.integers())) }
        fn mul_halves(self, factors: Self) -> Self { Self::of(_mm256_mullo_epi16(self.integers(), factors.integers())) }
        fn funnel_halves(self, above: Self, count: u32) -> Self {
            let low = _mm256_srl_epi16(self.integers(), _mm_cvtsi32_si128(count as i32));
            Self::of(_mm256_or_si256(low, _mm256_sll_epi16(above.integers(), _mm_cvtsi32_si128(16 - count as i32))))
        }
    }

    #[inline(always)]
    fn add_dots<const MAX_CODE: u8>(self, codes: [Self; 4], x: [Self; 4]) -> Self {
        // SAFETY: see `Simd`: the processor has the instructions.
        unsafe {
            let (mut sums, mut pairs) = (self.integers(), _mm256_setzero_si256());
            // Without VNNI, products add up in pairs as 16 bits, for as long as the codes' size lets those not overflow.
            let together = (128 / usize::from(MAX_CODE)).clamp(1, 4);
            for at in 0..4 {
                let (mut codes, mut x) = (codes[at].integers(), x[at].integers());
                if VNNI {
                    sums = _mm256_dpbusd_avx_epi32(sums, codes, x);
                    continue;
                }
                if MAX_CODE > MAX_UNCENTRED_CODE {
                    let centred = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
                    (codes, x) = (_mm256_abs_epi8(centred), _mm256_sign_epi8(x, centred));
                }
                pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(codes, x));
                if (at + 1) % together == 0 || at == 3 {
                    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                    pairs = _mm256_setzero_si256();
                }
            }
            Self::of(sums)
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512);

impl Avx512 {
    intrinsics! {
        fn integers(self) -> __m512i { _mm512_castps_si512(self.0) }
        fn of(integers: __m512i) -> Self { Avx512(_mm512_castsi512_ps(integers)) }
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    intrinsics! {
        fn splat(value: f32) -> Self { Avx512(_mm512_set1_ps(value)) }
        fn mul_add(self, factor: Self, term: Self) -> Self { Avx512(_mm512_fmadd_ps(self.0, factor.0, term.0)) }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn min(self, other: Self) -> Self { Avx512(_mm512_min_ps(self.0, other.0)) }
        fn shift_right(self, counts: Self) -> Self {
            let shifted = _mm512_srlv_epi32(self.integers(), counts.integers());
            Self::of(shifted)
        }
        fn shift_left(self, counts: Self) -> Self {
            let shifted = _mm512_sllv_epi32(self.integers(), counts.integers());
            Self::of(shifted)
        }
        fn select(self, mask: Self, other: Self) -> Self {
            let (own, other) = (self.integers(), other.integers());
            Self::of(_mm512_ternarylogic_epi32::<0xCA>(mask.integers(), own, other))
        }
        fn look_up(self, table: &[f32; 16]) -> Self {
            Avx512(_mm512_permutexvar_ps(self.integers(), _mm512_loadu_ps(table.as_ptr())))
        }
        fn xor(self, other: Self) -> Self {
            Self::of(_mm512_xor_si512(self.integers(), other.integers()))
        }
        fn f16_value(self) -> Self { Avx512(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.integers()))) }
        unsafe fn load_every(at: *const f32, step: usize, first: usize, shuffle: Option<Self>) -> Self {
            let evens = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            macro_rules! part { ($at:expr) => {{
                let part = Self::load(at.add(16 * $at));
                if let Some(indices) = shuffle { part.shuffle_bytes(indices).0 } else { part.0 }
            }} }
            macro_rules! pick { ($odd:expr, $a:expr, $b:expr) => {
                _mm512_permutex2var_ps($a, _mm512_add_epi32(evens, _mm512_set1_epi32($odd as i32)), $b)
            } }
            Avx512(match step {
                1 => _mm512_loadu_ps(at),
                2 => pick!(first, part!(0), part!(1)),
                _ => pick!(first / 2, pick!(first % 2, part!(0), part!(1)), pick!(first % 2, part!(2), part!(3))),
            })
        }
        unsafe fn load_fours(at: *const f32) -> Self { Avx512(_mm512_broadcast_f32x4(_mm_loadu_ps(at))) }
        unsafe fn gather(self, at: *const u8) -> Self {
            Avx512(_mm512_i32gather_ps::<1>(self.integers(), at.cast()))
        }
        fn integer_value(self) -> Self { Avx512(_mm512_cvtepi32_ps(self.integers())) }
        unsafe fn store(self, at: *mut f32) { _mm512_storeu_ps(at, self.0) }
        unsafe fn load(at: *const f32) -> Self { Avx512(_mm512_loadu_ps(at)) }
        unsafe fn load_bf16(at: *const u8) -> Self {
            let codes = _mm512_cvtepu16_epi32(_mm256_loadu_si256(at.cast()));
            Self::of(_mm512_slli_epi32::<16>(codes))
        }
        unsafe fn load_f16(at: *const u8) -> Self { Avx512(_mm512_cvtph_ps(_mm256_loadu_si256(at.cast()))) }
        unsafe fn load_widened_f16(at: *const u8, shift: u32) -> Self {
            let codes = _mm256_cvtepi8_epi16(_mm_loadu_si128(at.cast()));
            let moved = _mm256_mullo_epi16(codes, _mm256_set1_epi16(1 << shift));
            Avx512(_mm512_cvtph_ps(_mm256_and_si256(moved, _mm256_set1_epi16(i16::MIN | 0x7F << shift))))
        }
        fn mul(self, factor: Self) -> Self { Self(_mm512_mul_ps(self.0, factor.0)) }
        fn add_integers(self, other: Self) -> Self { Self::of(_mm512_add_epi32(self.integers(), other.integers())) }
        fn and(self, other: Self) -> Self { Self::of(_mm512_and_si512(self.integers(), other.integers())) }
        fn shift_right_signed(self, counts: Self) -> Self {
            Self::of(_mm512_srav_epi32(self.integers(), counts.integers()))
        }
        fn div(self, divisor: Self) -> Self { Self(_mm512_div_ps(self.0, divisor.0)) }
        fn shuffle_bytes(self, indices: Self) -> Self {
            Self::of(_mm512_shuffle_epi8(self.integers(), indices.integers()))
        }
        fn transpose_fours(rows: [Self; 4]) -> [Self; 4] { transposed!(rows, _mm512_unpacklo_ps, _mm512_unpackhi_ps) }
        unsafe fn load_rows(at: *const u8, starts: &[u32; MAX_LANES]) -> [Self; 4] {
            macro_rules! four { ($lane:expr) => { _mm_loadu_ps(at.add(starts[$lane] as usize).cast()) } }
            macro_rules! row { ($row:expr) => {{
                let low = _mm512_insertf32x4::<1>(_mm512_castps128_ps512(four!($row)), four!(4 + $row));
                Self(_mm512_insertf32x4::<3>(_mm512_insertf32x4::<2>(low, four!(8 + $row)), four!(12 + $row)))
            }} }
            [row!(0), row!(1), row!(2), row!(3)]
        }
        unsafe fn pick(self, at: *const f32) -> Self { Avx512(_mm512_permutexvar_ps(self.integers(), _mm512_loadu_ps(at))) }
    }
}

impl Dots for Avx512 {
    intrinsics! {
        fn join_halves(self, high: Self) -> Self { Self::of(_mm512_mask_blend_epi16(0xAAAA_AAAA, self.integers(), high.integers())) }
        fn mul_halves(self, factors: Self) -> Self { Self::of(_mm512_mullo_epi16(self.integers(), factors.integers())) }
        fn funnel_halves(self, above: Self, count: u32) -> Self {
            let low = _mm512_srl_epi16(self.integers(), _mm_cvtsi32_si128(count as i32));
            Self::of(_mm512_or_si512(low, _mm512_sll_epi16(above.integers(), _mm_cvtsi32_si128(16 - count as i32))))
        }
    }

    #[inline(always)]
    fn add_dots<const MAX_CODE: u8>(self, codes: [Self; 4], x: [Self; 4]) -> Self {
        let mut sums = self.integers();
        for at in 0..4 {
            // SAFETY: see `Simd`: the processor has the instructions.
            sums = unsafe { _mm512_dpbusd_epi32(sums, codes[at].integers(), x[at].integers()) };
        }
        Self::of(sums)
    }
}
