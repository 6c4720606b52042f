//! The host's part in a step, on a model whose two layers have experts of different sizes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::{Duration, Instant};

use sinter_backend::load;
use sinter_engine::{Device, EngineOptions, ExpertCounts, MoeStrategy};
use sinter_ir::{Data, Format, MatrixId, ParamId, WeightError, Weights};
use sinter_weights::Model;

use super::{host_part, in_steps, logits, machine};
use crate::kernels::devices;

/// The experts have a bias, a clamp and no gate. Routes follow from the token alone, so rounding cannot change them.
const MODEL: &str = r#"Model(version: 1,
    blocks: { "layer": Block(inputs: { "x": "[64]", "width": "any" }, nodes: {
        "ids": TopK(x: "float((iota(32) * 7 + token * 5 + width) % 37)", k: "3"),
        "bias": Weight(at: "bias", shape: "[width]"),
        "up": Experts(x: "x", at: "{e}.up", out: "[width]", experts: "32", route: "ids"),
        "down": Experts(x: "tanh(max(up + bias, -0.5))", at: "{e}.down", out: "[64]", experts: "32", route: "ids"),
        "y": Let("x + flat(sum(down, 0))"),
    }) },
    main: {
        "x": Gather(index: "token", at: "table", table: "[256, 64]"),
        "first": Call(block: "layer", at: "first", args: ["x", "64"]),
        "second": Call(block: "layer", at: "second", args: ["first", "192"]),
        "logits": Linear(x: "second", at: "head", out: "[256]"),
    })"#;

/// One of each layer, in bf16.
const PAIR_BYTES: u64 = 2 * 2 * 64 * (64 + 192);
/// A link so slow that the CPU outruns it on any machine.
const SLOW_LINK: f64 = 5e6;

fn model() -> Model {
    Model::standalone_text(MODEL, 3, |_, _| 0).unwrap()
}

fn options(device: Device, moe_strategy: MoeStrategy, slots: Option<usize>) -> EngineOptions {
    EngineOptions { moe_strategy, moe_cache_slots: slots, cpu_threads: Some(3), ..super::options(device) }
}

/// Leaves host memory for this many experts of each layer.
fn holding(pairs: u64, model: &Model, options: EngineOptions) -> EngineOptions {
    // The bounce buffer has room for three picks of eight rows, of the larger size.
    let usable = host_part(model, &options, "hand-over") + 24 * PAIR_BYTES * 3 / 4 + pairs * PAIR_BYTES;
    EngineOptions { host_bytes: Some(usable * 8 / 7 + 8), ..options }
}

/// Two prompts, one of them long enough to stream, with decoding after each.
fn ends() -> Vec<usize> {
    [5].into_iter().chain(6..30).chain([100]).chain(101..120).collect()
}

fn run(model: &Model, options: &EngineOptions, link: Option<f64>) -> (Vec<Vec<f32>>, ExpertCounts) {
    let executor = &mut *load(model, options).unwrap();
    link.inspect(|&rate| executor.limit_link(rate).unwrap());
    (logits(executor, &ends()), executor.expert_counts().unwrap().unwrap())
}

fn resident(model: &Model, device: Device) -> Vec<Vec<f32>> {
    logits(&mut *load(model, &options(device, MoeStrategy::Fused, None)).unwrap(), &ends())
}

/// The two sides add in different orders, which may move each of a few activations by one step of bf16.
fn assert_close(found: &[Vec<f32>], expected: &[Vec<f32>]) {
    for (step, (found, expected)) in found.iter().zip(expected).enumerate() {
        let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (error / expected.iter().map(|b| b * b).sum::<f32>()).sqrt();
        assert!(error < 1.0 / 256.0, "step {step} is off by {error}");
    }
}

#[test]
fn slots_are_as_large_as_their_experts() {
    let (model, offloaded) = (model(), options(Device::Emulator, MoeStrategy::Offload, None));
    let plan = machine().plan(&model, &EngineOptions { moe_cache_bytes: Some(10 * PAIR_BYTES), ..offloaded }).unwrap();
    assert!(plan.cache_slots == Some(20) && plan.device.0.contains(&("experts", 10 * PAIR_BYTES)), "{plan}");
}

#[test]
fn a_projection_charges_the_misses_to_the_link() {
    let model = model();
    let project = |strategy, slots| {
        let devices: [Box<dyn sinter_device::Device>; 1] = [Box::new(sinter_device::Emulator::new())];
        let (options, assumed) =
            (options(Device::Emulator, strategy, slots), sinter_gpu::Assumed { drafts: 3, max_link: Some(1e3) });
        sinter_gpu::plan_and_project(&devices, &model, &options, &[machine()], assumed).unwrap().1.unwrap()
    };
    let (resident, offloaded) = (project(MoeStrategy::Fused, None), project(MoeStrategy::Offload, Some(32)));
    assert!(resident.link.is_none() && resident.step_seconds > 0.0, "{resident:?}");
    // Each layer picks three experts. Over a link this slow, the rest of the step counts for next to nothing.
    let missed_seconds = offloaded.miss_share.unwrap() * 3.0 * PAIR_BYTES as f64 / 1e3;
    assert!((offloaded.step_seconds / missed_seconds - 1.0).abs() < 0.05, "{offloaded:?}");
    assert!(project(MoeStrategy::Hybrid, Some(32)).step_seconds < offloaded.step_seconds / 2.0);
}

#[test]
fn memory_holds_what_the_cache_lacks_and_no_expert_is_read_from_disk() {
    let model = model();
    for device in devices() {
        let expected = resident(&model, device);
        let offloaded = holding(12, &model, options(device, MoeStrategy::Offload, Some(48)));
        assert_eq!(machine().plan(&model, &offloaded).unwrap().warnings, [""; 0]);
        let (found, counts) = run(&model, &offloaded, None);
        assert!(found == expected && counts.write_backs > 0 && counts.disk_reads == 0, "{counts:?}");

        let shared = holding(12, &model, options(device, MoeStrategy::Hybrid, Some(48)));
        let (found, counts) = run(&model, &shared, Some(SLOW_LINK));
        assert_close(&found, &expected);
        assert!(counts.cpu_misses > 0 && counts.write_backs > 0 && counts.disk_reads == 0, "{counts:?}");
    }
}

#[test]
fn the_smallest_cache_writes_back_and_the_coldest_experts_stay_in_the_files() {
    let model = model();
    for device in devices() {
        let expected = resident(&model, device);
        let mut disk_reads = Vec::new();
        for (slots, pairs) in [(1, 0), (1, 4), (2, 4), (2, 12)] {
            let (found, counts) =
                run(&model, &holding(pairs, &model, options(device, MoeStrategy::Offload, Some(slots))), None);
            assert!(found == expected && (counts.write_backs > 0) == (pairs > 0), "{slots}, {pairs}: {counts:?}");
            disk_reads.push(counts.disk_reads);
            let shared = holding(pairs, &model, options(device, MoeStrategy::Hybrid, Some(slots)));
            assert_close(&run(&model, &shared, Some(10.0 * SLOW_LINK)).0, &expected);
        }
        assert!(disk_reads[0] > disk_reads[3] && disk_reads[3] > 0, "{disk_reads:?}");
    }
}

#[test]
fn a_persistent_kernel_shares_misses_with_the_cpu_and_writes_back() {
    let model = model();
    for device in devices() {
        let shared = EngineOptions { persistent: Some(true), ..options(device, MoeStrategy::Hybrid, Some(48)) };
        let (found, counts) = run(&model, &holding(12, &model, shared), Some(SLOW_LINK));
        assert_close(&found, &resident(&model, device));
        assert!(counts.cpu_misses > 0 && counts.write_backs > 0, "{counts:?}");
    }
}

#[test]
fn the_split_follows_the_link_and_some_misses_always_join_the_cache() {
    let model = model();
    for device in devices() {
        let expected = resident(&model, device);
        let (found, slow) = run(&model, &options(device, MoeStrategy::Hybrid, Some(32)), Some(SLOW_LINK));
        assert_close(&found, &expected);
        assert!(2 * slow.cpu_misses > slow.misses && slow.missed_bytes > 0 && slow.prompt_cpu_experts > 0, "{slow:?}");
        // Experts this small cross a link at full speed in less time than a request takes.
        let (found, fast) = run(&model, &options(device, MoeStrategy::Hybrid, Some(32)), None);
        assert_close(&found, &expected);
        assert!(fast.cpu_misses < slow.cpu_misses, "{fast:?}");
        let (found, alone) = run(&model, &options(device, MoeStrategy::Cpu, Some(32)), None);
        assert_close(&found, &expected);
        assert!(alone.cpu_misses == alone.misses && alone.missed_bytes == 0, "{alone:?}");
    }
}

#[test]
fn the_slots_that_a_prompt_borrows_are_refilled_even_if_the_cpu_takes_the_misses() {
    let (model, on_cpu) = (model(), options(Device::Emulator, MoeStrategy::Cpu, None));
    let fits = |bytes| machine().plan(&model, &EngineOptions { device_bytes: Some(bytes), ..on_cpu.clone() }).ok();
    let is_nearly_whole = |&bytes: &u64| fits(bytes).is_some_and(|plan| plan.cache_slots >= Some(48));
    let device_bytes = (1..).map(|steps| steps * 4 * PAIR_BYTES).find(is_nearly_whole);
    let executor = &mut *load(&model, &EngineOptions { device_bytes, ..on_cpu }).unwrap();
    let mut counts_of = |ends: &[usize]| {
        let before = executor.expert_counts().unwrap().unwrap();
        logits(executor, ends);
        executor.expert_counts().unwrap().unwrap().zip(before, |now, before| now - before)
    };
    let decoding = Vec::from_iter(1..100);
    assert_eq!(counts_of(&decoding).missed_bytes, 0);
    counts_of(&[100]);
    let (first, second) = (counts_of(&decoding), counts_of(&decoding));
    assert!(first.missed_bytes > 0 && second.misses < first.misses, "{first:?} {second:?}");
}

#[test]
fn loading_pins_no_more_than_the_plan_says() {
    let model = model();
    let offloaded = holding(12, &model, options(Device::Emulator, MoeStrategy::Offload, Some(48)));
    // Beside the plan, the loader makes sure of room for one bank of the first layer.
    let planned = machine().plan(&model, &offloaded).unwrap().host.bytes() + 32 * PAIR_BYTES / 4 + (64 << 10);
    let device = Box::new(sinter_device::Emulator::new().pinning_at_most(planned));
    let executor = &mut *sinter_backend::load_on(device, &model, &offloaded).unwrap();
    logits(executor, &ends());
    assert_eq!(executor.expert_counts().unwrap().unwrap(), run(&model, &offloaded, None).1);
}

#[test]
fn a_limit_on_the_link_binds_every_path() {
    const RATE: f64 = 2e6;
    let model = model();
    // Fetches, reads in place, fetches beside the CPU, the chosen experts of a prompt, and a prompt that streams.
    let (decoding, longer) = (Vec::from_iter(1..12), Vec::from_iter(1..120));
    let cases = [
        (MoeStrategy::Offload, 16, &decoding[..]),
        (MoeStrategy::Offload, 1, &decoding[..4]),
        (MoeStrategy::Hybrid, 16, &longer),
        (MoeStrategy::Offload, 16, &[5]),
        (MoeStrategy::Offload, 48, &[160]),
    ];
    for (device, (strategy, slots, ends)) in devices().into_iter().flat_map(|device| cases.map(|case| (device, case))) {
        let sizes = EngineOptions {
            context_tokens: Some(192),
            chunk_tokens: Some(192),
            ..options(device, strategy, Some(slots))
        };
        let executor = &mut *load(&model, &sizes).unwrap();
        executor.limit_link(RATE).unwrap();
        let started = Instant::now();
        logits(executor, ends);
        logits(executor, &[2]);
        let (seconds, counts) = (started.elapsed().as_secs_f64(), executor.expert_counts().unwrap().unwrap());
        let least = (counts.missed_bytes + counts.streamed_bytes) as f64 / RATE;
        assert!(least > 0.1 && seconds >= least, "{strategy:?}, {slots} slots: {seconds} s for {counts:?}");
    }
}

const SOUND: u8 = 0;
const FAILING: u8 = 1;
const PANICKING: u8 = 2;
const STALLING: u8 = 3;

/// Weights whose reads go wrong on demand.
struct Faulty(Arc<dyn Weights>, Arc<AtomicU8>);

impl Weights for Faulty {
    fn format(&self, matrix: MatrixId) -> &Format {
        self.0.format(matrix)
    }

    fn read_plane(
        &self,
        matrix: MatrixId,
        expert: usize,
        plane: usize,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> Result<(), WeightError> {
        while self.1.load(SeqCst) == STALLING {
            std::thread::sleep(Duration::from_millis(10));
        }
        match self.1.load(SeqCst) {
            FAILING => Err(WeightError("the disk is gone".into())),
            PANICKING => panic!("a planted fault"),
            _ => self.0.read_plane(matrix, expert, plane, rows, out),
        }
    }

    fn read_param(&self, param: ParamId) -> Result<Data, WeightError> {
        self.0.read_param(param)
    }
}

#[test]
fn a_worker_that_dies_or_stalls_or_cannot_read_fails_its_step_alone() {
    let (sound, fault) = (model(), Arc::new(AtomicU8::new(SOUND)));
    let model = Model { weights: Arc::new(Faulty(sound.weights.clone(), fault.clone())), ..sound.clone() };
    let faults = [(FAILING, "the disk is gone"), (PANICKING, "panicked"), (STALLING, "no answer")];
    for device in devices() {
        let expected = resident(&sound, device);
        let (offload, hybrid) = (MoeStrategy::Offload, MoeStrategy::Hybrid);
        for (strategy, persistent, faults) in
            [(offload, false, &faults[..2]), (hybrid, false, &faults), (hybrid, true, &faults[..2])]
        {
            let options = EngineOptions { persistent: Some(persistent), ..options(device, strategy, Some(8)) };
            let executor = &mut *load(&model, &holding(4, &model, options)).unwrap();
            if strategy == MoeStrategy::Hybrid {
                executor.limit_link(10.0 * SLOW_LINK).unwrap();
            }
            for &(kind, words) in faults {
                fault.store(kind, SeqCst);
                let mut error = None;
                in_steps(&Vec::from_iter(1..20), |spans| error = error.take().or_else(|| executor.step(spans).err()));
                // The scheduler asks for these between requests, and would stop at an error.
                let counts = executor.expert_counts();
                fault.store(SOUND, SeqCst);
                assert!(counts.is_ok(), "{counts:?}");
                assert!(
                    error.as_ref().is_some_and(|error| error.0.contains(words)) && executor.is_sound(),
                    "{error:?}"
                );
                assert_close(&logits(executor, &ends()), &expected);
            }
        }
    }
}
