//! Offloaded experts, replayed routing and the memory plan, on the emulator and on the GPU where there is one.

mod cpu_experts;
mod fp8_kv_cache;
mod full_size;
mod host_service;

use std::sync::Arc;

use sinter_backend::{load, load_on};
use sinter_device::Emulator;
use sinter_engine::{
    Device, Engine, EngineOptions, Event, Executor, MoeStrategy, Request, RoutingTrace, Span, TableBackend,
};
use sinter_gpu::Machine;
use sinter_tools::{bench_trace, profile};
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
    let (tokens, pages): (Vec<u32>, Vec<u32>) = ((0..160).map(|at| at * 37 % 251).collect(), (0..128).collect());
    let span = |(&start, &end)| Span::new(0, &tokens[..end], start, &pages);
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
    let (model, ends) = (model(), [50, 51, 52, 53, 103, 104, 105, 107]);
    for device in devices() {
        let resident = logits(&mut *load(&model, &options(device)).unwrap(), &ends);
        let roomy = EngineOptions { moe_cache_slots: Some(20), ..options(device) };
        let executor = &mut *load(&model, &roomy).unwrap();
        assert!(logits(executor, &ends) == resident);
        let counts = executor.expert_counts().unwrap().unwrap();
        assert_eq!(counts.streamed_bytes, 2 * (LAYERS * EXPERTS - 20) as u64 * (counts.missed_bytes / counts.misses));
    }
}

fn machine() -> Machine {
    Machine {
        name: "a card".into(),
        sm: 89,
        multiprocessors: 4,
        device_bytes: 1 << 30,
        host_bytes: None,
        is_integrated: false,
    }
}

fn host_part(model: &Model, options: &EngineOptions, name: &str) -> u64 {
    machine().plan(model, options).unwrap().host.0.iter().find(|part| part.0 == name).map_or(0, |part| part.1)
}

/// Offloads to a device that is this many slots too small to cache every expert and borrow none.
fn short_of(slots: u64, model: &Model, options: EngineOptions) -> EngineOptions {
    let roomy = EngineOptions { moe_strategy: MoeStrategy::Offload, device_bytes: Some(1 << 30), ..options };
    let slot_bytes = host_part(model, &roomy, "pinned experts") / (LAYERS * EXPERTS) as u64;
    let usable_bytes = machine().plan(model, &roomy).unwrap().device.bytes() - slots * slot_bytes;
    EngineOptions { device_share: Some(usable_bytes as f64 / f64::from(1 << 30)), ..roomy }
}

/// Three banks share pinned memory as large as one, and the fourth is in ordinary memory. The buffer is as large as a bank.
pub fn with_a_bank_in_each_home(model: &Model, options: EngineOptions) -> EngineOptions {
    let (bank_bytes, others) =
        (host_part(model, &options, "pinned experts") / LAYERS as u64, host_part(model, &options, "hand-over"));
    let (pinned_bytes, host_bytes) = (Some(2 * bank_bytes + others), Some(4 * bank_bytes + others * 8 / 7));
    let limited = EngineOptions { pinned_bytes, host_bytes, ..options };
    assert_eq!(["pinned experts", "unpinned experts"].map(|name| host_part(model, &limited, name)), [bank_bytes; 2]);
    limited
}

#[test]
fn unpinned_experts_and_those_in_files_change_no_bit() {
    let (model, ends) = (model(), [50, 51, 52, 62, 63, 65, 66]);
    for device in devices() {
        let resident = logits(&mut *load(&model, &options(device)).unwrap(), &ends);
        for slots in [1, 20] {
            let offloaded = EngineOptions { moe_cache_slots: Some(slots), ..options(device) };
            let limited = with_a_bank_in_each_home(&model, offloaded);
            let warnings = machine().plan(&model, &limited).unwrap().warnings;
            assert!(
                warnings[0].contains("may be pinned") && warnings[1].contains("from the checkpoint"),
                "{warnings:?}"
            );
            assert!(logits(&mut *load(&model, &limited).unwrap(), &ends) == resident, "{slots} slots on {device:?}");
        }
    }
}

#[test]
fn a_system_that_pins_less_than_was_planned_changes_no_bit() {
    let (model, ends) = (model(), [50, 51, 52]);
    let offloaded = EngineOptions { moe_cache_slots: Some(20), ..options(Device::Emulator) };
    let expected = logits(&mut *load(&model, &offloaded).unwrap(), &ends);
    let room = load(&model, &with_a_bank_in_each_home(&model, offloaded.clone())).unwrap().host_room();
    assert!(room.max_bytes as u64 <= host_part(&model, &offloaded, "pinned experts") / LAYERS as u64);
    let capped = Emulator::new().pinning_at_most(host_part(&model, &offloaded, "pinned experts"));
    let executor = &mut *load_on(Box::new(capped), &model, &offloaded).unwrap();
    assert!(logits(executor, &ends) == expected);
    assert!(profile(executor, 8).unwrap_err().0.contains("pinned experts"));
}

#[test]
fn embeddings_on_the_host_free_the_device_and_change_no_bit() {
    let (model, plain) = (model(), options(Device::Emulator));
    let on_host = EngineOptions { embeddings_on_host: true, ..plain.clone() };
    let [before, after] = [&plain, &on_host].map(|options| machine().plan(&model, options).unwrap().device.bytes());
    assert!(after < before && before - after == host_part(&model, &on_host, "pinned tables"));
    let [expected, found] = [plain, on_host].map(|options| logits(&mut *load(&model, &options).unwrap(), &[9, 10]));
    assert!(found == expected);
}

#[test]
fn several_chunks_at_once_borrow_the_coldest_slots_and_change_no_bit() {
    // Both decode steps pick the experts that start in the last slots.
    let (model, ends, routing_trace) = (model(), [1, 141, 142], trace_of(&[8, 0, 4]));
    let plain = EngineOptions { context_tokens: Some(160), routing_trace, ..options(Device::Emulator) };
    let resident = EngineOptions { chunk_tokens: Some(160), ..plain.clone() };
    let resident = logits(&mut *load(&model, &resident).unwrap(), &ends);

    let split = EngineOptions { gpus: vec![0, 1], moe_strategy: MoeStrategy::Offload, ..plain.clone() };
    let executor = &mut *load(&model, &split).unwrap();
    assert!(executor.limits().chunk_tokens == 160 && logits(executor, &ends) == resident);

    let executor = &mut *load(&model, &short_of(6, &model, plain)).unwrap();
    assert!(executor.limits().chunk_tokens == 160 && logits(executor, &ends) == resident);
    let counts = executor.expert_counts().unwrap().unwrap();
    assert!(counts.streamed_bytes > 0 && counts.misses == 0, "{counts:?}");
}

#[test]
fn a_cache_that_fills_the_card_lends_slots_to_long_prefills() {
    let (model, ends) = (model(), [50, 51, 52, 53, 103, 104, 105]);
    let resident = logits(&mut *load(&model, &options(Device::Emulator)).unwrap(), &ends);
    for lacking_slots in [12, 40] {
        let executor = &mut *load(&model, &short_of(lacking_slots, &model, options(Device::Emulator))).unwrap();
        assert!(logits(executor, &ends) == resident, "{lacking_slots} slots fewer changed the logits");
        assert!(executor.expert_counts().unwrap().unwrap().streamed_bytes > 0);
    }
}

#[test]
fn replaying_a_record_of_the_routers_choices_changes_nothing() {
    let (model, ends) = (model(), [9, 10, 11]);
    for device in devices() {
        let folder = tempfile::tempdir().unwrap();
        let recording = EngineOptions { routing_record: Some(folder.path().join("own.npy")), ..options(device) };
        let routed = logits(&mut *load(&model, &recording).unwrap(), &ends);
        assert!(load(&model, &recording).err().unwrap().0.contains("exists already"));
        let trace = Arc::new(RoutingTrace::read(&folder.path().join("own.npy")).unwrap());
        assert_eq!(trace.tokens(), 11);
        for moe_cache_slots in [None, Some(9)] {
            let replaying = EngineOptions { routing_trace: Some(trace.clone()), moe_cache_slots, ..options(device) };
            let executor = &mut *load(&model, &replaying).unwrap();
            executor.seek_routing(3).unwrap();
            assert!(logits(executor, &ends[..1]) != routed[..1]);
            executor.seek_routing(11).unwrap();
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
        (EngineOptions { moe_cache_slots: Some(9), pinned_bytes: Some(1), ..plain.clone() }, "--pin-limit"),
        (EngineOptions { moe_cache_slots: Some(9), host_bytes: Some(1), ..plain.clone() }, "--ram-limit"),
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
fn files_that_become_unreadable_fail_their_steps_and_requests_and_no_later_ones() {
    let copy = tempfile::tempdir().unwrap();
    let names = folder("flash-next-bf16").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let files: Vec<_> = names
        .map(|name| (copy.path().join(&name), std::fs::read(folder("flash-next-bf16").join(name)).unwrap()))
        .collect();
    let write = |whole| {
        files.iter().for_each(|(path, bytes)| std::fs::write(path, if whole { &bytes[..] } else { &[] }).unwrap())
    };
    for (device, table_fails) in devices().into_iter().flat_map(|device| [(device, true), (device, false)]) {
        write(true);
        let model = Model::open(copy.path(), &ModelOptions::default()).unwrap();
        let mut options = EngineOptions { moe_cache_slots: Some(20), ..options(device) };
        if !table_fails {
            options.table_backend = TableBackend::Pinned;
            // The cache and host memory together then lack most of the experts.
            options.moe_cache_slots = Some(4);
            let expert_bytes = host_part(&model, &options, "pinned experts");
            options.host_bytes = Some((host_part(&model, &options, "pinned tables") + expert_bytes / 3) * 8 / 7);
        }
        let mut loaded = load(&model, &options).unwrap();
        let executor = &mut *loaded;
        let before = logits(executor, &[1, 51, 52]);
        write(false);
        let errors = in_steps(&[1, 51], |spans| executor.step(spans).unwrap_err().0);
        assert!(errors.iter().all(|error| error.contains("cannot read tensor")), "{errors:?}");
        write(true);
        assert!(logits(executor, &[1, 51, 52]) == before);

        let engine = Engine::start(loaded, Default::default());
        let outcome = |whole| {
            write(whole);
            let (sender, events) = std::sync::mpsc::channel();
            let request = Request::new((0..60).collect(), 1);
            let _ticket = engine.submit(request, Box::new(move |event| sender.send(event).is_ok())).unwrap();
            events.iter().find(|event| matches!(event, Event::Failed(_) | Event::Finished(_))).unwrap()
        };
        assert!(matches!(outcome(false), Event::Failed(cause) if cause.contains("cannot read tensor")));
        assert!(matches!(outcome(true), Event::Finished(_)));
    }
}
