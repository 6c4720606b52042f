//! What the lanes of a warp compute together, once all have arrived.

use super::abi::{Call, Thread, WARP};

/// `lanes` holds `None` for a lane that has exited or that the block lacks.
///
/// # Safety
/// For the matrix loads, each lane's first pointer names 16 readable bytes.
pub unsafe fn complete(call: Call, lanes: &mut [Option<&mut Thread>; WARP]) -> Result<(), String> {
    if matches!(call, Call::Mma | Call::LoadMatrices | Call::LoadMatricesTransposed)
        && lanes.iter().any(Option::is_none)
    {
        return Err(format!("{call:?} needs all {WARP} lanes, but some have exited"));
    }
    match call {
        Call::Shuffle => {
            let values = lanes.each_ref().map(|lane| lane.as_ref().map_or(u32::MAX, |lane| lane.words[0]));
            lanes.iter_mut().flatten().for_each(|lane| lane.words[0] = values[lane.words[1] as usize % WARP]);
        }
        Call::Ballot => reduce(lanes, 0, |bits, lane| bits | lane.words[0] << (lane.index as usize % WARP)),
        Call::WarpMax => reduce(lanes, 0, |most, lane| most.max(lane.words[0])),
        Call::WarpMin => reduce(lanes, u32::MAX, |least, lane| least.min(lane.words[0])),
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the processor has the feature.
        Call::Mma if is_x86_feature_detected!("avx2") => unsafe { multiply_with_avx2(lanes) },
        Call::Mma => multiply(lanes),
        Call::LoadMatrices | Call::LoadMatricesTransposed => {
            let mut rows = [[0u16; 8]; WARP];
            for (row, lane) in rows.iter_mut().zip(lanes.iter().flatten()) {
                // SAFETY: the caller vouches for the pointer.
                *row = unsafe { (lane.pointers[0] as *const [u16; 8]).read() };
            }
            for (index, lane) in lanes.iter_mut().flatten().enumerate() {
                let (g, t) = (index / 4, index % 4);
                for (word, matrix) in lane.words.iter_mut().zip(rows.chunks_exact(8)) {
                    let element = |i: usize| if call == Call::LoadMatrices { matrix[g][i] } else { matrix[i][g] };
                    *word = u32::from(element(2 * t)) | u32::from(element(2 * t + 1)) << 16;
                }
            }
        }
        _ => {}
    }
    Ok(())
}

fn reduce(lanes: &mut [Option<&mut Thread>; WARP], start: u32, combine: impl Fn(u32, &Thread) -> u32) {
    let result = lanes.iter().flatten().fold(start, |result, lane| combine(result, lane));
    lanes.iter_mut().flatten().for_each(|lane| lane.words[0] = result);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn multiply_with_avx2(lanes: &mut [Option<&mut Thread>; WARP]) {
    multiply(lanes);
}

/// A lane's words are four of c, four of a and two of b, laid out as `device.cuh` describes.
#[inline(always)]
fn multiply(lanes: &mut [Option<&mut Thread>; WARP]) {
    let widen = |pair: u32| [f64::from(f32::from_bits(pair << 16)), f64::from(f32::from_bits(pair & 0xFFFF_0000))];
    let mut a = [[0f64; 16]; 16];
    let mut b = [[0f64; 8]; 16];
    for (index, lane) in lanes.iter().enumerate() {
        let Some(lane) = lane else { continue };
        let (g, t) = (index / 4, index % 4);
        for half in 0..2 {
            let k = 2 * t + 8 * half;
            [a[g][k], a[g][k + 1]] = widen(lane.words[4 + 2 * half]);
            [a[g + 8][k], a[g + 8][k + 1]] = widen(lane.words[5 + 2 * half]);
            [b[k][g], b[k + 1][g]] = widen(lane.words[8 + half]);
        }
    }
    let product = product(&a, &b);
    for (index, lane) in lanes.iter_mut().enumerate() {
        let Some(lane) = lane else { continue };
        let (g, t) = (index / 4, index % 4);
        for (i, word) in lane.words[..4].iter_mut().enumerate() {
            *word = ((f64::from(f32::from_bits(*word)) + product[g + 8 * (i / 2)][2 * t + i % 2]) as f32).to_bits();
        }
    }
}

/// Sums in f64, because kernels feed the tensor cores subnormals, on which f32 arithmetic is inexact and slow.
#[inline(always)]
fn product(a: &[[f64; 16]; 16], b: &[[f64; 8]; 16]) -> [[f64; 8]; 16] {
    let mut product = [[0f64; 8]; 16];
    for (sums, a_row) in product.iter_mut().zip(a) {
        for (a, b_row) in a_row.iter().zip(b) {
            for (sum, b) in sums.iter_mut().zip(b_row) {
                *sum += a * b;
            }
        }
    }
    product
}
