//! The launch-by-launch check passes on sound executors, and names the fault in a broken one.

use sinter_backend::load;
use sinter_engine::{
    Backend, Captured, Device, EngineError, EngineOptions, Executor, Limits, Sampled, Span, StateCopies, Tracer,
};
use sinter_ir::{Data, ValueId};
use sinter_lowering::{TUNED_TILES, Tuning, Variant};
use sinter_tools::{CheckOptions, CheckReport, check};
use sinter_weights::Model;

use crate::fixtures::{GOLDENS, golden_model};
use crate::skip;

/// The CPU, the emulator, and the GPU if there is one.
pub fn devices() -> Vec<Device> {
    match sinter_device::Cuda::open() {
        Ok(_) => vec![Device::Cpu, Device::Emulator, Device::Cuda],
        Err(error) => {
            skip("gpu", error);
            vec![Device::Cpu, Device::Emulator]
        }
    }
}

pub fn executor(model: &Model, device: Device) -> Result<Box<dyn Backend>, EngineError> {
    let sizes = EngineOptions { sequences: 5, chunk_tokens: Some(80), context_tokens: Some(256), ..Default::default() };
    load(model, &EngineOptions { device, cpu_threads: Some(1), ..sizes })
}

/// Has the wide bucket and a short prefill too. A check reaches the first in its fourth decode step.
pub fn executor_with_every_bucket(model: &Model, device: Device) -> Result<Box<dyn Backend>, EngineError> {
    let sizes =
        EngineOptions { sequences: 10, chunk_tokens: Some(80), context_tokens: Some(256), ..Default::default() };
    load(model, &EngineOptions { device, cpu_threads: Some(1), short_chunk_tokens: Some(14), ..sizes })
}

const OPTIONS: CheckOptions = CheckOptions { tokens: 50, chunk_tokens: 37, decode_steps: 3, sampled_rows: 8, seed: 1 };

#[test]
fn goldens_pass_on_every_device() {
    for device in devices() {
        for name in GOLDENS {
            let model = golden_model(name);
            let report =
                check(&model.graph, &*model.weights, &mut *executor(&model, device).unwrap(), &OPTIONS).unwrap();
            assert!(report.passed(), "{name} on {device:?}:\n{report}");
        }
    }
}

/// Alters or withholds what another executor traces.
struct Tampered<F> {
    inner: Box<dyn Backend>,
    tamper: F,
}

impl<F: FnMut(usize, Captured) -> Option<Captured> + Send> Tracer for Tampered<F> {
    fn trace(&mut self, spans: &[Span], sink: &mut dyn FnMut(Captured)) -> Result<(), EngineError> {
        self.inner
            .trace(spans, &mut |captured| (self.tamper)(spans[0].start, captured).into_iter().for_each(&mut *sink))
    }
}

impl<F: Send> Executor for Tampered<F> {
    fn limits(&self) -> Limits {
        self.inner.limits()
    }
    fn step(&mut self, spans: &[Span]) -> Result<Vec<Sampled>, EngineError> {
        self.inner.step(spans)
    }
    fn logits(&mut self, row: usize) -> Result<Vec<f32>, EngineError> {
        self.inner.logits(row)
    }
}

impl<F> StateCopies for Tampered<F> {
    fn snapshot(&mut self, sequence: usize) -> Result<Vec<u8>, EngineError> {
        self.inner.snapshot(sequence)
    }
    fn restore(&mut self, sequence: usize, snapshot: &[u8]) -> Result<(), EngineError> {
        self.inner.restore(sequence, snapshot)
    }
    fn copy_page(&mut self, from: u32, to: u32) -> Result<(), EngineError> {
        self.inner.copy_page(from, to)
    }
    fn read_page(&mut self, page: u32) -> Result<Vec<u8>, EngineError> {
        self.inner.read_page(page)
    }
    fn write_page(&mut self, page: u32, bytes: &[u8]) -> Result<(), EngineError> {
        self.inner.write_page(page, bytes)
    }
    fn layout(&self) -> String {
        self.inner.layout()
    }
}

/// Damages the first value of a kind under `path`, in the steps that start at `from` or later.
fn check_damaged(path: &str, op: &str, from: usize, damage: fn(&mut Data)) -> Result<CheckReport, EngineError> {
    let model = golden_model(GOLDENS[0]);
    let graph = &model.graph;
    let is_target = |&value: &ValueId| {
        graph.node(value).path == path
            && format!("{:?}", graph.node(value).op).trim_start_matches("Sequence(").starts_with(op)
    };
    let target = graph.values().find(is_target).unwrap();
    let tamper = |start, mut captured: Captured| {
        if captured.value == target && start >= from {
            damage(&mut captured.data);
        }
        Some(captured)
    };
    check(graph, &*model.weights, &mut Tampered { inner: executor(&model, Device::Cpu)?, tamper }, &OPTIONS)
}

fn floats(data: &mut Data) -> &mut Vec<f32> {
    if let Data::F32(values) = data { values } else { panic!("expected floats") }
}

#[test]
fn a_damaged_value_is_named() {
    let scale: fn(&mut Data) = |data| floats(data).iter_mut().for_each(|x| *x *= 1.05);
    let last_is_nan: fn(&mut Data) = |data| *floats(data).last_mut().unwrap() = f32::NAN;
    let shift: fn(&mut Data) = |data| {
        let Data::I64(values) = data else { panic!("expected integers") };
        values[0] += 1;
    };
    let cases = [
        ("layers.0.linear_attn.qkv", "Linear", 0, scale),
        ("layers.2.mlp.experts.down", "Linear", OPTIONS.tokens, scale),
        ("layers.1.linear_attn.o", "DeltaRule", 1, scale),
        ("layers.3.self_attn.gated.o", "Attention", 1, scale),
        ("layers.3.self_attn.gated.y", "Linear", 0, last_is_nan),
        ("layers.0.mlp.experts.ids", "TopK", 0, shift),
        ("layers.3.self_attn.indexer.blocks", "SelectBlocks", 1, shift),
    ];
    for (path, op, from, damage) in cases {
        let report = check_damaged(path, op, from, damage).unwrap();
        assert_eq!((report.passed(), report.first_difference()), (false, Some(path)), "{report}");
        assert!(report.to_string().contains(&format!("FAILED: the first difference is in {path}")));
    }
}

#[test]
fn a_wildly_wrong_value_is_named_in_any_row() {
    let ron = r#"Model(version: 1, main: {
        "x": Gather(index: "token", at: "embedding", table: "[40, 32]"),
        "v": Linear(x: "x", at: "v", out: "[1, 32]"),
        "o": Attention(query: "reshape(x, [1, 32])", key: "reshape(x, [1, 32])", value: "v", scale: "0.1"),
        "y": Linear(x: "flat(o)", at: "head", out: "[40]") })"#;
    let model = Model::standalone_text(ron, 0, |_, _| 0).unwrap();
    // A prompt this short runs in one step, with no ragged step after it.
    let options = CheckOptions { tokens: 10, chunk_tokens: 10, decode_steps: 0, sampled_rows: 0, seed: 0 };
    for (row, wild) in (0..10).zip([1e30, f32::NAN, -65536.0].into_iter().cycle()) {
        let tamper = |_, mut captured: Captured| {
            if model.graph.node(captured.value).path == "v" {
                floats(&mut captured.data)[32 * row + 5] = wild;
            }
            Some(captured)
        };
        let mut executor = Tampered { inner: executor(&model, Device::Cpu).unwrap(), tamper };
        let report = check(&model.graph, &*model.weights, &mut executor, &options).unwrap();
        assert_eq!(report.first_difference(), Some("v"), "{report}");
        assert!(report.to_string().contains(&format!("at position {row}, element 5")), "{report}");
    }
}

#[test]
fn a_capture_of_the_wrong_size_is_an_error() {
    let error = check_damaged("layers.0.linear_attn.qkv", "Linear", 0, |data| floats(data).truncate(5)).unwrap_err();
    assert!(error.0.contains("not 37 rows"), "{error}");
}

#[test]
fn steps_may_capture_different_values() {
    let model = golden_model(GOLDENS[0]);
    let tamper =
        |start: usize, captured: Captured| (captured.value.0 as usize + start).is_multiple_of(3).then_some(captured);
    let mut executor = Tampered { inner: executor(&model, Device::Cpu).unwrap(), tamper };
    let report = check(&model.graph, &*model.weights, &mut executor, &OPTIONS).unwrap();
    assert!(report.passed(), "{report}");
}

#[test]
fn every_variant_that_tuning_may_choose_passes_unless_it_is_switched_off() {
    let model = golden_model("qwen3.6-bf16");
    let sizes = EngineOptions { chunk_tokens: Some(80), context_tokens: Some(256), ..Default::default() };
    for device in devices().into_iter().filter(|&device| device != Device::Cpu) {
        let kernels = |variant, disabled_passes| {
            let tuning = Some(Tuning::everywhere(variant));
            let options = EngineOptions { device, sequences: 5, tuning, disabled_passes, ..sizes.clone() };
            let executor = &mut *load(&model, &options).unwrap();
            let options = CheckOptions { tokens: 5, chunk_tokens: 5, ..OPTIONS };
            let report = check(&model.graph, &*model.weights, executor, &options).unwrap();
            assert!(report.passed(), "{variant:?} on {device:?}:\n{report}");
            Vec::from_iter(executor.profile(&[Span::new(0, &[1], 0, &[0])]).unwrap().into_iter().map(|own| own.kernel))
        };
        let all = Variant::ALL.map(|variant| kernels(variant, Vec::new()));
        assert!(all[1] != all[0] && all[2] != all[0] && all[3] != all[0]);
        assert_eq!(kernels(Variant::FewerSlices, vec![TUNED_TILES.into()]), all[0]);
    }
}
