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

#[test]
fn misses_on_the_cpu_match_transformers() {
    let golden = Golden::open("flash-next-fp4-local");
    let cases = [(MoeStrategy::Cpu, true), (MoeStrategy::Hybrid, false), (MoeStrategy::Hybrid, true)];
    for (device, (moe_strategy, short_of_memory)) in devices().into_iter().flat_map(|d| cases.map(|case| (d, case))) {
        let mut sharing = EngineOptions { moe_strategy, moe_cache_slots: Some(14), ..options(device) };
        if short_of_memory {
            sharing = crate::offload::with_a_bank_in_each_home(&golden.model, sharing);
        }
        let executor = &mut *load(&golden.model, &sharing).unwrap();
        let case = format!("{moe_strategy:?} on {device:?}");
        golden.assert_close(0, &golden.feed(executor, 0, 0, 12, 1), &case);
        for (first, logits) in golden.decode_together(executor, 12) {
            golden.assert_close(first, &logits, &case);
        }
        // The hybrid's share is measured, so all that is certain is that each miss goes one way.
        let counts = executor.expert_counts().unwrap().unwrap();
        let all_on_cpu = counts.cpu_misses == counts.misses;
        assert!(counts.hits > 0 && counts.misses > 0 && all_on_cpu == (counts.missed_bytes == 0), "{case}: {counts:?}");
        assert!(all_on_cpu || moe_strategy == MoeStrategy::Hybrid, "{case}: {counts:?}");
    }
}
