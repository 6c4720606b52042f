//! The persistent kernel: on the emulator, and on the GPU where there is one.

use sinter_backend::{KernelChoices, check_kernels, load_on, load_unchecked};
use sinter_codegen::{CompileOptions, Tuning, compile};
use sinter_device::{Cuda, Emulator};
use sinter_engine::{Backend, Device, EngineOptions, Span};
use sinter_ir::Format;
use sinter_tools::{CheckOptions, check};
use sinter_weights::Model;

use crate::fixtures::{DENSE_RELATIVES, GOLDENS, golden_model, shared_goldens};
use crate::kernels::{Golden, devices, options};

/// A block's weights go round the ring several times, in chunks that are not all whole.
const LONG_ROWS: &str = r#"Model(version: 1, imports: ["blocks/math.ron"], main: {
    "e": Gather(index: "token", at: "embed", table: "[256, 1280]"),
    "wide": Linear(x: "rms(e, 1e-5)", at: "wide", out: "[768]"),
    "ids": TopK(x: "slice(wide, 0, 4)", k: "2"),
    "up": Experts(x: "tanh(wide)", at: "{e}.up", out: "[256]", experts: "4", route: "ids"),
    "down": Experts(x: "tanh(up)", at: "{e}.down", out: "[256]", experts: "4", route: "ids"),
    "logits": Linear(x: "flat(sum(down, 0))", at: "logits", out: "[256]"),
})"#;

fn persistent(device: Device) -> EngineOptions {
    EngineOptions { persistent: Some(true), ..options(device) }
}

/// Each task against the interpreter, and then all in one launch against those.
pub fn assert_tasks_match(model: &Model, executor: &mut dyn Backend, tokens: usize) {
    let short = CheckOptions { tokens, decode_steps: 1, sampled_rows: 1, ..CheckOptions::default() };
    let report = check(&model.graph, &*model.weights, executor, &short).unwrap();
    assert!(report.passed(), "{report}");
    let span = Span::new(0, &[1], 0, &[0]);
    executor.trace(&[span], &mut |_| ()).unwrap();
    let one_by_one = executor.logits(0).unwrap();
    executor.step(&[Span { tokens: &[2], ..span }]).unwrap();
    executor.step(&[span]).unwrap();
    assert!(executor.logits(0).unwrap() == one_by_one);
}

#[test]
fn it_matches_transformers_and_offloading_changes_no_bit() {
    let golden = Golden::open("flash-next-fp4-local");
    for device in devices() {
        let resident = golden.converse(&mut *load_unchecked(&golden.model, &persistent(device)).unwrap(), 128);
        golden.assert_close(0, &resident, &format!("a persistent kernel on {device:?}"));
        let offloaded = EngineOptions { moe_cache_slots: Some(6), ..persistent(device) };
        assert!(golden.converse(&mut *load_unchecked(&golden.model, &offloaded).unwrap(), 128) == resident);
    }
}

#[test]
fn the_tuning_decides_unless_the_options_do() {
    let model = golden_model("qwen3.6-bf16");
    let sizes = CompileOptions { multiprocessors: 4, chunk_tokens: 8, context_tokens: 8, ..Default::default() };
    let single = |options| compile(&model.graph, &*model.weights, &options).unwrap().single.launches;
    let launches = single(sizes.clone());
    let tasks = |(is_faster, persistent)| {
        let shapes = launches.iter().filter_map(|launch| Some((launch.shape.clone()?, is_faster)));
        let tuning = Tuning { persistent: shapes.collect(), ..Tuning::default() };
        single(CompileOptions { tuning, persistent, ..sizes.clone() }).iter().filter(|own| own.task.is_some()).count()
    };
    let all_but_the_sampler = launches.len() - 1;
    let cases = [(false, None), (true, None), (true, Some(false)), (false, Some(true))];
    assert_eq!(cases.map(tasks), [0, all_but_the_sampler, 0, all_but_the_sampler]);
}

#[test]
fn a_task_may_have_hundreds_of_arguments_and_what_is_not_streamed_is_named() {
    let many =
        String::from_iter((0..140).map(|at| format!(r#""y{at}": Linear(x: "e", at: "{at}", out: "[{}]"),"#, 16 + at)));
    let sum = Vec::from_iter((0..140).map(|at| format!("slice(y{at}, 0, 16)"))).join(", ");
    let text = format!(
        r#"Model(version: 1, main: {{ "e": Gather(index: "token", at: "embed", table: "[32, 64]"), {many}
            "wide": Linear(x: "concat([{sum}])", at: "wide", out: "[32768]"),
            "logits": Linear(x: "wide", at: "logits", out: "[64]") }})"#
    );
    let model = Model::standalone_text(&text, 0, |_, _| 0).unwrap();
    let sizes = CompileOptions { multiprocessors: 4, chunk_tokens: 8, context_tokens: 8, ..Default::default() };
    let program = compile(&model.graph, &*model.weights, &CompileOptions { persistent: Some(true), ..sizes }).unwrap();
    assert!(program.single.launches.iter().any(|own| own.task.is_some() && own.args.len() > 256));
    assert!(program.warnings.iter().any(|warning| warning.contains("such as logits")), "{:?}", program.warnings);
}

fn assert_format_streams(format: usize) {
    let model = Model::standalone_text(LONG_ROWS, 0, |_, formats| format % formats.len()).unwrap();
    let sm = [89, 90][format % 2];
    let emulator = Box::new(Emulator::new().posing_as(sm));
    assert_tasks_match(&model, &mut *load_on(emulator, &model, &persistent(Device::Emulator)).unwrap(), 1);
    if devices().contains(&Device::Cuda) {
        let on_gpu = EngineOptions { older_sm: Some(86).filter(|_| sm == 89), ..persistent(Device::Cuda) };
        assert_tasks_match(&model, &mut *load_unchecked(&model, &on_gpu).unwrap(), 1);
    }
}

#[test]
fn weights_go_round_the_ring() {
    assert_format_streams(0);
}

#[test]
#[ignore = "a sweep, which CI runs"]
fn every_scheme_goes_round_the_ring() {
    let mut firsts = Vec::new();
    let find_firsts = |_: &_, formats: &[Format]| {
        firsts = Vec::from_iter((1..formats.len()).filter(|&at| formats[at].scheme != formats[at - 1].scheme));
        0
    };
    Model::standalone_text(LONG_ROWS, 0, find_firsts).unwrap();
    assert!(firsts.len() > 40);
    for format in firsts {
        eprintln!("format {format}");
        assert_format_streams(format);
    }
}

#[test]
#[ignore = "a sweep, which CI runs"]
fn every_exporter_matches_transformers() {
    for name in GOLDENS.iter().chain(&DENSE_RELATIVES).chain(shared_goldens()) {
        let golden = Golden::open(name);
        for device in devices() {
            let logits = golden.converse(&mut *load_unchecked(&golden.model, &persistent(device)).unwrap(), 128);
            golden.assert_close(0, &logits, &format!("{name} in a persistent kernel on {device:?}"));
        }
    }
}

#[test]
#[ignore = "a sweep, which CI runs"]
fn it_passes_the_check_of_a_first_start() {
    let kernels = KernelChoices { is_persistent: true, ..Default::default() };
    check_kernels(Box::new(Emulator::new()), &kernels).unwrap();
    if let Ok(gpu) = Cuda::open() {
        check_kernels(Box::new(gpu), &kernels).unwrap();
    }
}
