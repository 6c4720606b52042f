//! The inner loops of `Linear` for codes that are floats of 8 bits or more: a few stored rows against a few tokens, decoded in registers.
//!
//! Each dot product adds its terms in one order whatever the tile, so a token's result does not depend on its batch.

use crate::simd::{MAX_LANES, Simd, prefetch, vectorised};

/// With up to 4 tokens, 4 rows fill the registers and give a decode step four streams of loads.
pub(crate) const TILE_ROWS: usize = 4;

#[derive(Clone, Copy)]
pub(crate) enum Code {
    F32,
    Bf16,
    F16,
    /// A byte that is an f16, `factor` times too small, once moved up by `shift`.
    Minifloat {
        shift: u32,
        factor: f32,
    },
}

/// Consecutive rows of a matrix.
pub(crate) struct Rows<'a> {
    pub code: &'a Code,
    pub bytes: &'a [u8],
    pub count: usize,
    /// A multiple of `MAX_LANES`, as is `group_cols`.
    pub cols: usize,
    pub group_cols: usize,
    /// Scales and offsets, each `[count, groups]`.
    pub affine: Option<[&'a [f32]; 2]>,
}

impl Rows<'_> {
    #[inline(always)]
    fn groups(&self) -> usize {
        self.cols.div_ceil(self.group_cols)
    }

    /// Establishes what the unchecked loads below rely on.
    #[inline(always)]
    fn check(&self, bits: usize) {
        assert!(self.cols.is_multiple_of(MAX_LANES) && self.group_cols.is_multiple_of(MAX_LANES));
        assert!(self.bytes.len() >= self.count * self.cols * bits / 8);
        assert!(self.affine.iter().flatten().all(|part| part.len() >= self.count * self.groups()));
    }
}

trait Loader: Copy {
    const BITS: usize;
    /// # Safety
    /// There are `S::LANES` codes at `at`.
    unsafe fn load<S: Simd>(self, at: *const u8) -> S;
}

macro_rules! loader {
    ($name:ident ($($field:ident: $type:ty),*), $bits:literal, |$at:ident| $load:expr) => {
        #[derive(Clone, Copy)]
        struct $name ($($type),*);

        impl Loader for $name {
            const BITS: usize = $bits;
            #[inline(always)]
            unsafe fn load<S: Simd>(self, $at: *const u8) -> S {
                let $name($($field),*) = self;
                // SAFETY: the caller provides the codes.
                unsafe { $load }
            }
        }
    };
}
loader!(F32(), 32, |at| S::load(at.cast()));
loader!(Bf16(), 16, |at| S::load_bf16(at));
loader!(F16(), 16, |at| S::load_f16(at));
loader!(Minifloat(shift: u32, by: f32), 8, |at| S::load_widened_f16(at, shift).mul_add(S::splat(by), S::splat(-0.0)));

macro_rules! with_loader {
    ($code:expr, |$loader:ident| $body:expr) => {
        match $code {
            Code::F32 => {
                let $loader = F32();
                $body
            }
            Code::Bf16 => {
                let $loader = Bf16();
                $body
            }
            Code::F16 => {
                let $loader = F16();
                $body
            }
            &Code::Minifloat { shift, factor } => {
                let $loader = Minifloat(shift, factor);
                $body
            }
        }
    };
}

/// Multiplies every row by `T` tokens, into `out[T, rows.count]`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn tiles<S: Simd, L: Loader, const SCALED: bool, const T: usize>(
    loader: L,
    rows: &Rows,
    x: &[&[f32]],
    out: &mut [f32],
) {
    let (row_bytes, groups) = (rows.cols * L::BITS / 8, rows.groups());
    let [scales, offsets] = rows.affine.unwrap_or_default();
    let x: [*const f32; T] = std::array::from_fn(|token| x[token][..rows.cols].as_ptr());
    for first in (0..rows.count).step_by(TILE_ROWS) {
        // A partial tile repeats its last row.
        let tile: [usize; TILE_ROWS] = std::array::from_fn(|row| (first + row).min(rows.count - 1));
        let mut sums = [[S::splat(0.0); TILE_ROWS]; T];
        let mut ahead = rows.bytes.as_ptr().wrapping_add((first + TILE_ROWS) * row_bytes);
        let mut col = 0;
        for group in 0..groups {
            let end = rows.cols.min(col + rows.group_cols);
            while col < end {
                // Rows are too short for the hardware to see their streams, so the next tile is asked for by hand.
                if L::BITS < 32 {
                    for line in 0..(TILE_ROWS * S::LANES * L::BITS / 8).div_ceil(64) {
                        prefetch(ahead.wrapping_add(64 * line));
                    }
                    ahead = ahead.wrapping_add(TILE_ROWS * S::LANES * L::BITS / 8);
                }
                for row in 0..TILE_ROWS {
                    // SAFETY: `Rows::check` covers the codes, scales and offsets; each token was sliced to `cols`.
                    unsafe {
                        let codes = rows.bytes.as_ptr().add(tile[row] * row_bytes + col * L::BITS / 8);
                        let mut weights: S = loader.load(codes);
                        if SCALED {
                            let at = tile[row] * groups + group;
                            let (scale, offset) = (*scales.get_unchecked(at), *offsets.get_unchecked(at));
                            weights = weights.mul_add(S::splat(scale), S::splat(offset));
                        }
                        for token in 0..T {
                            sums[token][row] = weights.mul_add(S::load(x[token].add(col)), sums[token][row]);
                        }
                    }
                }
                col += S::LANES;
            }
        }
        for token in 0..T {
            for row in 0..TILE_ROWS {
                out[token * rows.count + tile[row]] = sums[token][row].sum();
            }
        }
    }
}

#[inline(always)]
fn multiply_with<S: Simd, L: Loader, const SCALED: bool>(loader: L, rows: &Rows, x: &[&[f32]], out: &mut [f32]) {
    rows.check(L::BITS);
    let mut done = 0;
    while done < x.len() {
        let (x, out) = (&x[done..], &mut out[done * rows.count..]);
        if S::REGISTERS >= 32 && x.len() >= 4 {
            tiles::<S, L, SCALED, 4>(loader, rows, x, out);
            done += 4;
        } else if x.len() >= 2 {
            tiles::<S, L, SCALED, 2>(loader, rows, x, out);
            done += 2;
        } else {
            tiles::<S, L, SCALED, 1>(loader, rows, x, out);
            done += 1;
        }
    }
}

vectorised! {
    /// `out[token, row]` is the dot product of that row with `x[token]`.
    fn multiply<S>(rows: &Rows, x: &[&[f32]], out: &mut [f32]) {
        with_loader!(rows.code, |loader| match rows.affine {
            Some(_) => multiply_with::<S, _, true>(loader, rows, x, out),
            None => multiply_with::<S, _, false>(loader, rows, x, out),
        })
    }
}

#[inline(always)]
fn unpack_with<S: Simd, L: Loader>(loader: L, rows: &Rows, out: &mut [f32]) {
    rows.check(L::BITS);
    let out = &mut out[..rows.count * rows.cols];
    let mut at = 0;
    let groups = out.chunks_exact_mut(rows.cols).flat_map(|row| row.chunks_mut(rows.group_cols));
    for (group, out) in groups.enumerate() {
        let [scale, offset] = rows.affine.map_or([1.0, 0.0], |parts| parts.map(|part| part[group]));
        for out in out.chunks_exact_mut(S::LANES) {
            // SAFETY: `Rows::check` covers the codes, and the chunk is one vector long.
            unsafe {
                let codes: S = loader.load(rows.bytes.as_ptr().add(at * L::BITS / 8));
                codes.mul_add(S::splat(scale), S::splat(offset)).store(out.as_mut_ptr());
            }
            at += S::LANES;
        }
    }
}

vectorised! {
    /// Decodes the rows into `out[count, cols]`.
    fn unpack<S>(rows: &Rows, out: &mut [f32]) {
        with_loader!(rows.code, |loader| unpack_with::<S, _>(loader, rows, out))
    }
}
