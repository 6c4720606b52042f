//! The buckets for dozens of rows: the wide one for decoding, and the short prefill.

use sinter_backend::{load, load_on};
use sinter_codegen::{CompileOptions, compile};
use sinter_device::Emulator;
use sinter_engine::{Device, EngineOptions, MoeStrategy, Span};
use sinter_gpu::Machine;
use sinter_ir::{Format, Matrix};
use sinter_tools::{CheckOptions, check};
use sinter_weights::Model;

use crate::kernels::devices;

/// `narrow` is split along K, and its splits are longer than the stages and the ring. `odd` ends within a record and
/// within a tile. With 4 experts, each has several batches of picks. `up` is too long to stage its inputs.
const MIXTURE: &str = r#"Model(version: 1, imports: ["blocks/math.ron"], main: {
    "e": Gather(index: "token", at: "embed", table: "[32, 3328]"),
    "narrow": Linear(x: "e + float(position) / 64", at: "narrow", out: "[100]"),
    "odd": Linear(x: "tanh(narrow)", at: "odd", out: "[40]"),
    "scores": Linear(x: "rms(odd, 1e-6)", at: "router", out: "[4]"),
    "ids": TopK(x: "scores", k: "2"),
    "up": Experts(x: "e", at: "{e}.up", out: "[16]", experts: "4", route: "ids"),
    "down": Experts(x: "silu(up)", at: "{e}.down", out: "[272]", experts: "4", route: "ids"),
    "y": Let("flat(sum(down * reshape(softmax(take(scores, ids)), [2, 1]), 0))"),
    "logits": Linear(x: "y", at: "head", out: "[32]"),
})"#;

/// Its matrices fit schemes whose records share scales.
const GATED: &str = r#"Model(version: 1, imports: ["blocks/math.ron"], main: {
    "e": Gather(index: "token", at: "embed", table: "[32, 512]"),
    "ids": TopK(x: "slice(e, 0, 8)", k: "2"),
    "gate": Experts(x: "e", at: "{e}.gate", out: "[256]", experts: "8", route: "ids"),
    "up": Experts(x: "e", at: "{e}.up", out: "[256]", experts: "8", route: "ids"),
    "logits": Linear(x: "flat(silu(gate) * up)", at: "head", out: "[32]"),
})"#;

fn options(device: Device, sequences: usize) -> EngineOptions {
    EngineOptions { device, sequences, chunk_tokens: Some(128), context_tokens: Some(128), ..Default::default() }
}

/// Returns the report, which names the kinds of steps that ran.
fn assert_passes(model: &Model, options: &EngineOptions, tokens: usize) -> String {
    let executor = &mut *load(model, options).unwrap();
    let checked = CheckOptions { tokens, sampled_rows: 8, ..CheckOptions::default() };
    let report = check(&model.graph, &*model.weights, executor, &checked).unwrap();
    assert!(report.passed(), "{:?}, {:?}:\n{report}", options.device, options.moe_strategy);
    report.to_string()
}

#[test]
fn both_buckets_match_the_interpreter_and_a_rows_logits_ignore_its_companions() {
    let model = Model::standalone_text(MIXTURE, 0, |_, _| 0).unwrap();
    for device in devices() {
        // The prompt's first chunk has more rows than one block of a skinny GEMM.
        let options = EngineOptions { short_chunk_tokens: Some(80), ..options(device, 64) };
        let report = assert_passes(&model, &options, 80);
        assert!(report.contains("wide") && report.contains("short"), "{report}");

        let (executor, ids) = (&mut *load(&model, &options).unwrap(), Vec::from_iter(0..64));
        let tokens = Vec::from_iter(ids.iter().map(|id| [id * 7 % 32]));
        let mut run = |sequences: &[usize]| {
            let span = |&sequence: &usize| Span::new(sequence, &tokens[sequence], 0, &ids[sequence..][..1]);
            let sampled = executor.step(&Vec::from_iter(sequences.iter().map(span))).unwrap();
            let own = |row: usize| (sampled[row].token(), executor.logits(row).unwrap());
            Vec::from_iter((0..sequences.len()).map(own))
        };
        let all = run(&Vec::from_iter(0..64));
        assert!(all.iter().all(|(token, logits)| logits.iter().all(|&logit| logit <= logits[*token as usize])));
        let few = Vec::from_iter((0..64).rev().step_by(7));
        assert_eq!(run(&few), Vec::from_iter(few.iter().map(|&sequence| all[sequence].clone())), "{device:?}");
    }
}

#[test]
fn the_smaller_blocks_of_sm_90_match_the_interpreter() {
    // On the emulator's 4 multiprocessors, this head would take a second wave of whole blocks.
    let model = Model::standalone_text(&GATED.replace("[32", "[480"), 0, |_, _| 0).unwrap();
    let sizes = CompileOptions { chunk_tokens: 128, context_tokens: 128, wide_rows: Some(19), ..Default::default() };
    let program =
        compile(&model.graph, &*model.weights, &CompileOptions { sm: 90, multiprocessors: 4, ..sizes }).unwrap();
    let threads = |name: &str| {
        let launch = program.wide.as_ref().unwrap().launches.iter().find(|launch| launch.name == name).unwrap();
        program.kernels[launch.kernel].threads
    };
    assert_eq!(["gate", "logits"].map(threads), [128, 256]);

    let options = EngineOptions { short_chunk_tokens: Some(24), ..options(Device::Emulator, 19) };
    let executor = &mut *load_on(Box::new(Emulator::new().posing_as(90)), &model, &options).unwrap();
    let report = check(&model.graph, &*model.weights, executor, &CheckOptions { tokens: 24, ..Default::default() });
    let (passed, report) = report.map(|report| (report.passed(), report.to_string())).unwrap();
    assert!(passed && report.contains("wide") && report.contains("short"), "{report}");
}

#[test]
fn the_wide_bucket_reads_experts_through_the_cache_and_from_the_cpu() {
    let choose = |_: &Matrix, formats: &[Format]| formats.iter().position(|own| own.scheme.ends_with("q4_k")).unwrap();
    let model = Model::standalone_text(GATED, 0, choose).unwrap();
    for device in devices() {
        for moe_strategy in [MoeStrategy::Offload, MoeStrategy::Cpu] {
            let options = EngineOptions { moe_strategy, moe_cache_slots: Some(3), ..options(device, 19) };
            assert!(assert_passes(&model, &options, 3).contains("wide"));
        }
    }
}

#[test]
fn further_sequences_take_only_memory_that_no_expert_wants() {
    let model = Model::open(&crate::fixtures::golden_dir("qwen3.6-bf16"), &Default::default()).unwrap();
    let plan = |device_bytes: u64, moe_strategy, max_sequences| {
        let name = "a card".into();
        let machine =
            Machine { name, sm: 86, multiprocessors: 68, device_bytes, host_bytes: None, is_integrated: false };
        let options = EngineOptions { max_sequences, moe_strategy, ..options(Device::Cuda, 4) };
        let plan = machine.plan(&model, &options).ok()?;
        assert!(plan.device.bytes() <= device_bytes);
        Some((plan.limits.sequences, plan.cache_slots))
    };
    assert_eq!(plan(8 << 30, MoeStrategy::Auto, Some(64)), Some((64, None)));
    assert_eq!(plan(8 << 30, MoeStrategy::Offload, Some(64)), plan(8 << 30, MoeStrategy::Offload, None));
    // The least memory that holds every expert leaves none for a fifth sequence.
    let (mut too_little, mut enough) = (0, 8 << 30);
    while enough - too_little > 1 << 14 {
        let middle = (too_little + enough) / 2;
        *if plan(middle, MoeStrategy::Fused, None).is_some() { &mut enough } else { &mut too_little } = middle;
    }
    assert_eq!(plan(enough, MoeStrategy::Fused, Some(64)), Some((4, None)));
}
