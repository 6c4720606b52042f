//! Experts on the CPU: its kernels for the GPU's layout, and decoding that shares misses with it.

use sinter_backend::load;
use sinter_codegen::{CompileOptions, Static};
use sinter_cpu::{Arithmetic, Isa, Prepared, RecordMatrix};
use sinter_engine::{Device, EngineOptions, MoeStrategy, Span};
use sinter_weights::Model;

use crate::kernels::{Golden, devices, options};

/// The rows do not fill their last tile, nor 96 columns their last record.
const PRODUCT: &str = r#"Model(version: 1, main: {
    "logits": Linear(x: "float((iota(COLS) * 37 + token) % 101 - 50)", at: "matrix", out: "[40]"),
})"#;

#[test]
fn every_scheme_gives_the_same_product_in_the_gpus_layout() {
    let mut schemes = std::collections::BTreeSet::new();
    for cols in [96, 256] {
        for choice in 0.. {
            let model = Model::standalone_text(&PRODUCT.replace("COLS", &cols.to_string()), 7, |_, _| choice).unwrap();
            let sizes = CompileOptions { multiprocessors: 4, chunk_tokens: 8, context_tokens: 8, ..Default::default() };
            let program = sinter_codegen::compile(&model.graph, &*model.weights, &sizes).unwrap();
            let packed = program.statics.iter().find(|content| matches!(content, Static::Packed(..)));
            let Some(Static::Packed(id, layout)) = packed else { panic!("the matrix is not packed") };
            let format = model.weights.format(*id);
            if !schemes.insert(format!("{cols} columns of {format:?}")) {
                break;
            }
            let mut bytes = vec![0; layout.bytes()];
            layout.pack(&|plane, rows, out| model.weights.read_plane(*id, 0, plane, rows, out), &mut bytes).unwrap();

            let mut plain = load(&model, &EngineOptions { device: Device::Cpu, ..EngineOptions::default() }).unwrap();
            plain.step(&[Span::new(0, &[3], 0, &[0])]).unwrap();
            let expected = plain.logits(0).unwrap();
            let x: Vec<f32> = (0..cols).map(|col| ((col * 37 + 3) % 101) as f32 - 50.0).collect();
            let bound = cols as f32 * f32::EPSILON * expected.iter().fold(0f32, |largest, sum| largest.max(sum.abs()));
            for isa in Isa::available() {
                let matrix = RecordMatrix::new(layout, Arithmetic::float32(isa)).expect(&format.scheme);
                let (mut input, mut sums) = (Prepared::default(), vec![0.0; matrix.rows()]);
                matrix.prepare(&x, &mut input);
                matrix.multiply(&bytes, 0..matrix.tiles(), &[&input], &mut sums);
                let agree = sums.iter().zip(&expected).all(|(sum, expected)| (sum - expected).abs() < bound);
                assert!(agree, "{}, {cols} columns, {isa:?}", format.scheme);
            }
        }
    }
    assert!(schemes.len() >= 12, "only {} formats were tried", schemes.len());
}

/// Beside a tiny expert a trip to the host is long, so a miss that finds no slot is divided, which takes only one.
#[test]
fn divided_misses_match_transformers() {
    let golden = Golden::open("flash-next-fp4-local");
    for (device, has_all_homes) in devices().into_iter().flat_map(|device| [(device, false), (device, true)]) {
        let mut sharing =
            EngineOptions { moe_strategy: MoeStrategy::Hybrid, moe_cache_slots: Some(1), ..options(device) };
        if has_all_homes {
            sharing = crate::offload::with_a_bank_in_each_home(&golden.model, sharing);
        }
        let (executor, case) = (&mut *load(&golden.model, &sharing).unwrap(), format!("{device:?}, {has_all_homes}"));
        golden.assert_close(0, &golden.feed(executor, 0, 0, 6, 1), &case);
        let counts = executor.expert_counts().unwrap().unwrap();
        let sizes = CompileOptions { multiprocessors: 4, chunk_tokens: 8, context_tokens: 8, ..Default::default() };
        let banks = sinter_codegen::compile(&golden.model.graph, &*golden.model.weights, &sizes).unwrap().banks;
        let fetched_bytes = (counts.misses - counts.cpu_misses) * banks[0].expert_bytes as u64;
        assert!(counts.missed_bytes > fetched_bytes, "{case}: no part of a CPU's expert crossed the link: {counts:?}");
    }
}

#[test]
fn misses_on_the_cpu_match_transformers() {
    let golden = Golden::open("flash-next-fp4-local");
    // A slow link leaves the CPU most misses. With two slots, a layer fetches some and leaves it the others.
    let cases = [(MoeStrategy::Cpu, 14, true), (MoeStrategy::Hybrid, 14, true), (MoeStrategy::Hybrid, 2, false)];
    let cpu_threads = Some(2 * std::thread::available_parallelism().unwrap().get() + 1);
    for (device, (moe_strategy, slots, is_slow)) in devices().into_iter().flat_map(|d| cases.map(|case| (d, case))) {
        let mut sharing = EngineOptions { moe_strategy, moe_cache_slots: Some(slots), cpu_threads, ..options(device) };
        if is_slow {
            sharing = crate::offload::with_a_bank_in_each_home(&golden.model, sharing);
        }
        let executor = &mut *load(&golden.model, &sharing).unwrap();
        if is_slow {
            executor.limit_link(1e7).unwrap();
        }
        let case = format!("{moe_strategy:?} with {slots} slots on {device:?}");
        golden.assert_close(0, &golden.feed(executor, 0, 0, 12, 1), &case);
        golden.assert_close(0, &golden.feed(executor, 0, 0, 21, 7), &case);
        for (first, logits) in golden.decode_together(executor, 12) {
            golden.assert_close(first, &logits, &case);
        }
        let counts = executor.expert_counts().unwrap().unwrap();
        assert!(counts.cpu_misses > 0 && (counts.prompt_cpu_experts > 0 || !is_slow), "{case}: {counts:?}");
        let all_on_cpu = counts.cpu_misses == counts.misses && counts.missed_bytes == 0;
        assert_eq!(all_on_cpu, moe_strategy == MoeStrategy::Cpu, "{case}: {counts:?}");
    }
}
