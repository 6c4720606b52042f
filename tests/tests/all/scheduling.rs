//! The scheduler over generated kernels: sampling on the device, and the prefix cache's pinned store.

use std::sync::mpsc::channel;

use sinter_backend::load;
use sinter_engine::*;
use sinter_tools::{Column, bench};

use crate::fixtures::golden_model;
use crate::kernels::devices;

fn engine(name: &str, device: Device) -> Engine {
    engine_with_disk(name, device, None)
}

fn engine_with_disk(name: &str, device: Device, disk: Option<DiskCache>) -> Engine {
    let options = EngineOptions {
        device,
        sequences: 2,
        context_tokens: Some(128),
        capacity_tokens: Some(128),
        ..EngineOptions::default()
    };
    let scheduling = SchedulerOptions { prefix_cache_bytes: 16 << 20, ..SchedulerOptions::default() };
    Engine::start_with_disk(load(&golden_model(name), &options).unwrap(), scheduling, disk)
}

fn prompt(seed: u32, tokens: u32) -> Vec<u32> {
    (0..tokens).map(|at| (seed + at * 37) % 251).collect()
}

/// Runs the requests together.
fn run<const N: usize>(engine: &Engine, requests: [Request; N]) -> [(Vec<(u32, Logprobs)>, Finish); N] {
    let submitted = requests.map(|request| {
        let (sender, events) = channel();
        let request = Request { logprobs: Some(MAX_TOP_LOGPROBS), ..request };
        (engine.submit(request, Box::new(move |event| sender.send(event).is_ok())).unwrap(), events)
    });
    submitted.map(|(_ticket, events)| {
        let mut tokens = Vec::new();
        loop {
            match events.recv().unwrap() {
                Event::Token { token, logprobs } => tokens.push((token, logprobs.unwrap())),
                Event::Finished(finish) => return (tokens, finish),
                other => panic!("{other:?}"),
            }
        }
    })
}

/// Allows the tokens of one remainder by three, and the next remainder after each.
struct Thirds(u32);

impl Constraint for Thirds {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, String> {
        let word = |word: u32| (0..32).filter(|bit| (32 * word + bit) % 3 == self.0 % 3).map(|bit| 1 << bit).sum();
        Ok(Some((0..8).map(word).collect()))
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        self.0 += 1;
        Ok(())
    }
}

#[test]
fn device_applies_bias_penalties_masks_and_padding_to_each_sequence() {
    for device in devices() {
        let engine = engine("qwen3.6-bf16", device);
        // The biases dwarf the logits, so the tokens follow from the penalties alone.
        let counted = || Request {
            logit_bias: vec![(5, 4000.0), (6, 3000.0), (7, 1700.0), (300, 9000.0)],
            penalties: Penalties { presence: 1200.0, frequency: 600.0, repetition: 1.0 },
            valid_tokens: 300,
            ..Request::new(vec![5, 6, 5], 7)
        };
        let masked = Request { constraint: Some(Box::new(Thirds(1))), ..Request::new(prompt(1, 4), 6) };
        let repeated = Request {
            logit_bias: vec![(5, 8000.0), (6, 5000.0), (7, 3000.0)],
            penalties: Penalties { repetition: 2.0, ..Penalties::NONE },
            ..Request::new(vec![5, 9], 3)
        };
        let ids = |(tokens, _): (Vec<(u32, Logprobs)>, Finish)| Vec::from_iter(tokens.iter().map(|token| token.0));
        let [first, masked, repeated, again] = run(&engine, [counted(), masked, repeated, counted()]).map(ids);
        assert_eq!((&first[..], &again[..]), (&[5, 6, 5, 7, 5, 6, 5][..], &first[..]));
        assert_eq!(Vec::from_iter(masked.iter().map(|token| token % 3)), [1, 2, 0, 1, 2, 0]);
        assert_eq!(repeated, [6, 5, 5]);
    }
}

#[test]
fn hits_on_spilled_pages_and_on_the_disk_give_the_logits_of_a_cold_run() {
    for device in devices().into_iter().chain([Device::Cpu]) {
        let dir = tempfile::tempdir().unwrap();
        let folder = CacheFolder::open(dir.path(), 1 << 30).unwrap();
        let disk = || Some(DiskCache { folder: folder.clone(), model_identity: String::new() });
        let engine = engine_with_disk("flash-next-fp4-local", device, disk());
        let turn = |seed| Request { reuse_prefix: true, snapshot_at: vec![70], ..Request::new(prompt(seed, 75), 2) };
        let [(cold, _)] = run(&engine, [turn(1)]);
        run(&engine, [turn(2)]);
        assert_eq!(engine.stats().pages_spilled, 2);
        let [(warm, finish)] = run(&engine, [turn(1)]);
        assert_eq!((finish.cached_tokens, &warm), (70, &cold));
        run(&engine, [turn(3)]);
        drop(engine);
        let [(resumed, finish)] = run(&engine_with_disk("flash-next-fp4-local", device, disk()), [turn(1)]);
        assert_eq!((finish.cached_tokens, resumed), (70, cold));
    }
}

#[test]
fn short_requests_do_not_evict_a_conversation_on_the_cpu() {
    let options = EngineOptions { device: Device::Cpu, sequences: 1, context_tokens: Some(2048), ..Default::default() };
    let engine = Engine::start(load(&golden_model("qwen3.6-bf16"), &options).unwrap(), SchedulerOptions::default());
    let turn =
        |seed, tokens| Request { reuse_prefix: true, snapshot_at: vec![840], ..Request::new(prompt(seed, tokens), 2) };
    let [(cold, _)] = run(&engine, [turn(0, 850)]);
    (1..=20).for_each(|seed| drop(run(&engine, [turn(seed, 70)])));
    assert!(engine.stats().pages_spilled >= 14);
    let [(warm, finish)] = run(&engine, [turn(0, 850)]);
    assert_eq!((finish.cached_tokens, warm), (840, cold));
}

#[test]
fn bench_skips_the_columns_that_do_not_fit_the_context() {
    let options = EngineOptions { device: Device::Cpu, context_tokens: Some(256), ..EngineOptions::default() };
    let executor = load(&golden_model("qwen3.6-bf16"), &options).unwrap();
    let report = bench(executor, &[Column::Prefill, Column::FirstToken], 3).unwrap();
    assert!(matches!(report.columns[..], [(Column::Prefill, None), (Column::FirstToken, Some(_))]));
}
