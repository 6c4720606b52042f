//! Each wrapper against its definition, and so `host.h` against `device.cuh` where there is a GPU.

use crate::{devices, run};

fn expect(body: &str, threads: u32, input: &[u32], expected: impl IntoIterator<Item = u32>) {
    let expected: Vec<_> = expected.into_iter().collect();
    for device in devices() {
        assert_eq!(
            run(&*device, body, threads, input, expected.len()).unwrap(),
            expected,
            "{}",
            device.info().unwrap().name
        );
    }
}

fn pair(low: f32, high: f32) -> u32 {
    low.to_bits() >> 16 | high.to_bits() & 0xFFFF_0000
}

#[test]
fn warps_exchange_and_reduce() {
    let input: Vec<u32> = (0..64).map(|i| (i * 37 + 11) % 101).collect();
    let body = "u32* o = out + 5 * t; o[0] = shuffle(in[t], t + 3); o[1] = shuffle_xor(in[t], 5);
                o[2] = ballot(in[t] & 1); o[3] = warp_max(in[t]); o[4] = warp_min(in[t]);";
    let expected = (0..64).flat_map(|t| {
        let warp = &input[t / 32 * 32..][..32];
        let odd = warp.iter().enumerate().map(|(lane, value)| (value & 1) << lane).sum();
        [warp[(t + 3) % 32], input[t ^ 5], odd, *warp.iter().max().unwrap(), *warp.iter().min().unwrap()]
    });
    expect(body, 64, &input, expected);
}

#[test]
fn bits_and_bf16_round_as_defined() {
    let body = "out[0] = count_ones(in[0]); out[1] = leading_zeros(in[1]); out[2] = leading_zeros(in[2]);
                out[3] = permute_bytes(in[0], in[1], in[3]); out[4] = pack_bf16(bits_float(in[4]), bits_float(in[5]));
                out[5] = fma_bf16x2(in[6], in[7], in[8]); out[6] = float_bits(approx_exp2(bits_float(in[9])));
                out[7] = 3; atomic_max(out + 7, in[3]);";
    // The low half of the product lies on a tie that the tiny addend breaks; the high half has a subnormal factor.
    let (a, b, c) = (0x0040_3F88, 0x7E80_3F88, 0x0000_3080);
    let input = [0x4433_2211, 0x0877_6655, 0, 0x0572, 0x3F80_8000, 0x3F81_8000, a, b, c, (-130f32).to_bits()];
    expect(body, 1, &input, [10, 4, 32, 0x1166_0833, 0x3F82_3F80, 0x3F00_3F91, 0, 0x0572]);
}

#[test]
fn matrices_load_and_multiply() {
    let a = |row: usize, k: usize| ((row * 7 + k * 3) % 11) as f32 - 5.0;
    let b = |k: usize, column: usize| ((k * 5 + column * 2) % 13) as f32 - 6.0;
    let matrix = |element: &dyn Fn(usize, usize) -> f32| {
        (0..128).map(|i| pair(element(i / 8, i % 8 * 2), element(i / 8, i % 8 * 2 + 1))).collect::<Vec<_>>()
    };
    let body = "copy_async(shared + 4 * t, in + 4 * t); copy_async(shared + 128 + 4 * t, in + 128 + 4 * t);
                commit_copies(); wait_copies<0>(); sync_warp();
                u32 a[4], b[4];
                load_matrices(a, shared + t % 16 * 8 + t / 16 * 4);
                load_matrices_transposed(b, shared + 128 + t % 16 * 8 + t / 16 * 4);
                for (int n = 0; n < 2; n++) {
                  float c[4] = {1, 1, 1, 1};
                  mma(c, a, b[2 * n], b[2 * n + 1]);
                  for (int i = 0; i < 4; i++) out[(t / 4 + i / 2 * 8) * 16 + 8 * n + t % 4 * 2 + i % 2] = float_bits(c[i]);
                }";
    let product = (0..256).map(|i| (1.0 + (0..16).map(|k| a(i / 16, k) * b(k, i % 16)).sum::<f32>()).to_bits());
    expect(body, 32, &[matrix(&a), matrix(&b)].concat(), product);
}

#[test]
fn tensor_cores_keep_subnormal_inputs() {
    let body = "const u32 a[4] = {in[0], in[0], in[0], in[0]}; float c[4] = {}; mma(c, a, in[1], in[1]); out[t] = float_bits(c[0]);";
    expect(body, 32, &[0x0040_0040, 0x7E80_7E80], [8f32.to_bits(); 32]);
}

#[test]
fn invalid_copy_writes_zeros_and_exited_threads_leave_barriers() {
    let body = "if (t >= 40) return; copy_async(shared + 4 * t, in + 4 * t, t == 0); commit_copies(); wait_copies<0>();
                sync_block(); out[t] = shared[4 * (39 - t)] + load_streaming(in).w[1] + load_coherent(in + 2);";
    expect(body, 128, &[100, 20, 3, 0], (0..40).map(|t| if t == 39 { 123 } else { 23 }));
}
