//! Offloaded experts, replayed routing and the memory plan, on the emulator and on the GPU where there is one.

use std::sync::Arc;

use sinter_engine::{Device, Draw, EngineOptions, Executor, RoutingTrace, Span, bench_trace, load};
use sinter_ir::{Data, Op};
use sinter_weights::{Model, ModelOptions};

use crate::kernels::{devices, folder};

const LAYERS: usize = 4;
const EXPERTS: usize = 12;
const CHOSEN: usize = 4;

fn model() -> Model {
    Model::open(&folder("flash-next-fp4-local"), &ModelOptions::default()).unwrap()
}

fn options(device: Device) -> EngineOptions {
    EngineOptions { device, sequences: 1, context_tokens: Some(128), ..EngineOptions::default() }
}

/// Hands `run` a step that ends at each of `ends`.
fn in_steps<T>(ends: &[usize], mut run: impl FnMut(&[Span]) -> T) -> Vec<T> {
    let (tokens, pages): (Vec<u32>, Vec<u32>) = ((0..128).map(|at| at * 37 % 251).collect(), (0..128).collect());
    let span = |(&start, &end)| Span { sequence: 0, tokens: &tokens[..end], start, pages: &pages, draw: Draw::GREEDY };
    [0].iter().chain(ends).zip(ends).map(span).map(|span| run(&[span])).collect()
}

/// Those of each step's last token.
fn logits(executor: &mut dyn Executor, ends: &[usize]) -> Vec<Vec<f32>> {
    in_steps(ends, |spans| {
        executor.step(spans).unwrap();
        executor.logits(spans[0].tokens.len() - spans[0].start - 1).unwrap()
    })
}

/// In every layer, row `n` picks the experts from `firsts[n]` on.
fn trace_of(firsts: &[usize]) -> Option<Arc<RoutingTrace>> {
    let ids = firsts.iter().flat_map(|first| (0..LAYERS * CHOSEN).map(move |at| (first + at % CHOSEN) as u16));
    Some(Arc::new(RoutingTrace::new([firsts.len(), LAYERS, CHOSEN], ids.collect()).unwrap()))
}

#[test]
fn long_prefills_stream_absent_experts_once_and_change_no_bit() {
    let (model, ends) = (model(), [50, 51, 52, 53, 103, 104, 105, 110]);
    for device in devices() {
        let resident = logits(&mut *load(&model, &options(device)).unwrap(), &ends);
        let roomy = EngineOptions { moe_cache_slots: Some(20), ..options(device) };
        let executor = &mut *load(&model, &roomy).unwrap();
        assert!(logits(executor, &ends) == resident);
        let counts = executor.expert_counts().unwrap().unwrap();
        assert_eq!(counts.streamed_bytes, 2 * (LAYERS * EXPERTS - 20) as u64 * (counts.missed_bytes / counts.misses));
    }
}

#[test]
fn a_cache_that_fills_the_card_lends_slots_to_long_prefills() {
    let (model, ends) = (model(), [50, 51, 52, 53, 103, 104, 105]);
    let limited = |bytes| EngineOptions { device_bytes: Some(bytes), ..options(Device::Emulator) };
    let resident = logits(&mut *load(&model, &options(Device::Emulator)).unwrap(), &ends);
    let mut tried = 0;
    for bytes in (1..=32).rev().map(|step| step * (176 << 10)) {
        let Ok(mut executor) = load(&model, &limited(bytes)) else { break };
        if executor.expert_counts().unwrap().is_some() {
            assert!(logits(&mut *executor, &ends) == resident, "{bytes} bytes changed the logits");
            tried += usize::from(executor.expert_counts().unwrap().unwrap().streamed_bytes > 0);
        }
    }
    assert!(tried >= 2, "only {tried} limits streamed");
}

#[test]
fn replaying_the_routers_own_choices_changes_nothing() {
    let (model, ends) = (model(), [9, 10, 11]);
    let routes = model.graph.nodes.iter().filter_map(|node| match node.op {
        Op::Linear { route, .. } => route,
        _ => None,
    });
    let mut routes: Vec<_> = routes.collect();
    routes.dedup();
    for device in devices() {
        let (executor, mut by_layer) = (&mut *load(&model, &options(device)).unwrap(), vec![Vec::new(); LAYERS]);
        let routed = logits(executor, &ends);
        in_steps(&ends, |spans| {
            let traced = executor.trace(spans, &mut |captured| {
                if let (Some(layer), Data::I64(ids)) = (routes.iter().position(|&r| r == captured.value), captured.data)
                {
                    by_layer[layer].extend(ids.into_iter().map(|id| id as u16));
                }
            });
            traced.unwrap()
        });
        // The record starts at row 3, and wraps round.
        let row = |row: usize| by_layer.iter().flat_map(move |ids| &ids[(row + 8) % 11 * CHOSEN..][..CHOSEN]);
        let trace = RoutingTrace::new([11, LAYERS, CHOSEN], (0..11).flat_map(row).copied().collect()).unwrap();
        for moe_cache_slots in [None, Some(9)] {
            let routing_trace = Some(Arc::new(trace.clone()));
            let replaying = EngineOptions { routing_trace, moe_cache_slots, ..options(device) };
            let executor = &mut *load(&model, &replaying).unwrap();
            assert!(logits(executor, &ends[..1]) != routed[..1]);
            executor.seek_routing(3).unwrap();
            assert!(logits(executor, &ends) == routed);
        }
    }
}

#[test]
fn the_cache_evicts_what_was_used_longest_ago() {
    // It holds two of the three sets, and starts with the first two.
    let (firsts, missing) = ([0, 4, 0, 8, 0, 4, 4, 0], [0, 0, 0, 1, 0, 1, 0, 0]);
    for device in devices() {
        let replaying = EngineOptions { routing_trace: trace_of(&firsts), ..options(device) };
        let executor = &mut *load(&model(), &EngineOptions { moe_cache_share: Some(0.66), ..replaying }).unwrap();
        let mut earlier = 0;
        let misses = in_steps(&[1, 2, 3, 4, 5, 6, 7, 8], |spans| {
            executor.step(spans).unwrap();
            let misses = executor.expert_counts().unwrap().unwrap().misses;
            misses - std::mem::replace(&mut earlier, misses)
        });
        assert_eq!(misses, missing.map(|sets| sets * (LAYERS * CHOSEN) as u64));
    }
}

#[test]
fn the_bench_times_the_first_half_of_a_trace_but_for_its_first_quarter() {
    let routing_trace = trace_of(&[4, 0, 0, 8, 4, 8, 4, 8]);
    let sizes = EngineOptions { moe_cache_slots: Some(16), context_tokens: Some(256), ..options(Device::Emulator) };
    let report = bench_trace(&mut *load(&model(), &EngineOptions { routing_trace, ..sizes }).unwrap(), 8, 1).unwrap();
    let counts = report.decode.experts.unwrap();
    assert_eq!((report.decode.tokens, counts.hits, counts.misses, report.turn.tokens), (3, 16, 32, 128));
}

#[test]
fn options_that_do_not_suit_the_model_are_refused() {
    let (model, plain) = (model(), options(Device::Emulator));
    let shaped = |shape: [usize; 3]| Some(Arc::new(RoutingTrace::new(shape, vec![0; shape.iter().product()]).unwrap()));
    let cases = [
        (EngineOptions { routing_trace: trace_of(&[0, 9]), ..plain.clone() }, "expert 12"),
        (EngineOptions { routing_trace: shaped([1, LAYERS - 1, CHOSEN]), ..plain.clone() }, "3 layers"),
        (EngineOptions { routing_trace: shaped([1, LAYERS, 5]), ..plain.clone() }, "chooses 5"),
        (EngineOptions { moe_cache_share: Some(f64::NAN), ..plain.clone() }, "--moe-cache-rate"),
        (EngineOptions { device_share: Some(1e-6), ..plain.clone() }, "dense weights alone"),
        (EngineOptions { reserved_tokens: Some(1 << 24), device_bytes: Some(1 << 26), ..plain }, "--kv-reserve-tokens"),
    ];
    for (options, words) in cases {
        let refusal = load(&model, &options).err().unwrap().0;
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn a_capacity_fixes_the_pages_and_a_reserve_is_their_least() {
    let tokens = |options: EngineOptions| {
        let limits = load(&model(), &options).unwrap().limits();
        (limits.context_tokens, limits.pages * limits.page_tokens)
    };
    let open = EngineOptions { sequences: 3, context_tokens: None, ..options(Device::Emulator) };
    assert_eq!(tokens(EngineOptions { capacity_tokens: Some(128), ..open.clone() }), (128, 128));
    assert_eq!(tokens(EngineOptions { reserved_tokens: Some(128), ..open }), (128, 384));
    assert_eq!(tokens(EngineOptions { reserved_tokens: Some(1024), ..options(Device::Emulator) }), (128, 1024));
}

#[test]
fn a_table_that_becomes_unreadable_fails_its_steps_and_no_later_ones() {
    let copy = tempfile::tempdir().unwrap();
    let names = folder("flash-next-bf16").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let files: Vec<_> = names
        .map(|name| (copy.path().join(&name), std::fs::read(folder("flash-next-bf16").join(name)).unwrap()))
        .collect();
    let write = |whole| {
        files.iter().for_each(|(path, bytes)| std::fs::write(path, if whole { &bytes[..] } else { &[] }).unwrap())
    };
    for device in devices() {
        write(true);
        let model = Model::open(copy.path(), &ModelOptions::default()).unwrap();
        let executor = &mut *load(&model, &EngineOptions { moe_cache_slots: Some(20), ..options(device) }).unwrap();
        let before = logits(executor, &[50, 51]);
        write(false);
        let errors = in_steps(&[50, 51], |spans| executor.step(spans).unwrap_err().0);
        assert!(errors.iter().all(|error| error.contains("cannot read tensor")), "{errors:?}");
        write(true);
        assert!(logits(executor, &[50, 51]) == before);
    }
}
