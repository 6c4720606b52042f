//! The generated kernels against transformers: on the emulator, and on the GPU where there is one.

use sinter_backend::{load, load_on};
use sinter_device::{Cuda, Emulator};
use sinter_engine::{Device, EngineOptions, Executor, MoeStrategy, Span, TableBackend};
use sinter_lowering::DEPENDENT_LAUNCH;
use sinter_tools::profile;
use sinter_weights::Model;

pub use crate::fixtures::golden_dir as folder;
use crate::fixtures::{
    DENSE_RELATIVES, answers_dir, expected_ids, golden_model, read_json, recorded_run, shared_goldens,
};

pub struct Golden {
    pub model: Model,
    prompt_tokens: usize,
    /// The prompt, and then the greedy reply.
    tokens: Vec<u32>,
    /// For each position but the last.
    logits: Vec<Vec<f32>>,
    /// Twice the error of transformers in bf16: over all positions, and at the worst.
    tolerance: (f64, f64),
}

impl Golden {
    pub fn open(name: &str) -> Golden {
        let (model, recorded) = (golden_model(name), read_json(&answers_dir(name).join("expected.json")));
        let (tokens, logits) = recorded_run(name);
        let twice = |key: &str| 2.0 * recorded["bf16_vs_f32"][key].as_f64().unwrap();
        Golden {
            prompt_tokens: expected_ids(name, "input_ids").len(),
            tokens,
            logits,
            tolerance: (twice("rel_l2"), twice("worst_position_rel_l2")),
            model,
        }
    }

    /// `logits` are those of the positions from `first` on.
    pub fn assert_close(&self, first: usize, logits: &[Vec<f32>], case: &str) {
        let squares = |(ours, theirs): (&Vec<f32>, &Vec<f32>)| {
            let error: f64 = ours.iter().zip(theirs).map(|(a, b)| f64::from(a - b).powi(2)).sum();
            (error, theirs.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>())
        };
        let squares: Vec<_> = logits.iter().zip(&self.logits[first..][..logits.len()]).map(squares).collect();
        for (position, (error, norm)) in (first..).zip(&squares) {
            let error = (error / norm).sqrt();
            assert!(error <= self.tolerance.1, "{case}: position {position} is off by {error}");
        }
        let (error, norm) = squares.iter().fold((0.0, 0.0), |sums, row| (sums.0 + row.0, sums.1 + row.1));
        let error = (error / norm).sqrt();
        eprintln!("{case}: off by {error:.4} of the {:.4} allowed", self.tolerance.0);
        assert!(error <= self.tolerance.0, "{case}: the logits are off by {error}");
    }

    /// Runs tokens `start..end` in chunks. Returns their logits, having checked that each sample takes the largest.
    pub fn feed(
        &self,
        executor: &mut dyn Executor,
        sequence: usize,
        start: usize,
        end: usize,
        chunk: usize,
    ) -> Vec<Vec<f32>> {
        let (pages, mut logits) = (pages_of(executor, sequence), Vec::new());
        for first in (start..end).step_by(chunk) {
            let tokens = &self.tokens[..end.min(first + chunk)];
            let sampled = executor.step(&[Span::new(sequence, tokens, first, &pages)]).unwrap();
            logits.extend((0..tokens.len() - first).map(|row| executor.logits(row).unwrap()));
            assert_is_largest(sampled[0].token(), logits.last().unwrap());
        }
        logits
    }

    /// The prompt in chunks, and then the reply token by token.
    pub fn converse(&self, executor: &mut dyn Executor, chunk: usize) -> Vec<Vec<f32>> {
        let prompt = self.feed(executor, 1, 0, self.prompt_tokens, chunk);
        [prompt, self.feed(executor, 1, self.prompt_tokens, self.logits.len(), 1)].concat()
    }

    /// Three sequences decode together, each at its own position. Returns those positions and the logits from there.
    pub fn decode_together(&self, executor: &mut dyn Executor, steps: usize) -> Vec<(usize, Vec<Vec<f32>>)> {
        let sequences = [2, 0, 1];
        let mut streams: Vec<_> = [self.prompt_tokens, 0, 60].into_iter().map(|start| (start, Vec::new())).collect();
        let pages = sequences.map(|sequence| pages_of(executor, sequence));
        for (sequence, (start, _)) in sequences.into_iter().zip(&streams) {
            self.feed(executor, sequence, 0, *start, CONTEXT_TOKENS);
        }
        for step in 0..steps {
            let span = |row: usize| {
                let start = streams[row].0 + step;
                Span::new(sequences[row], &self.tokens[..=start], start, &pages[row])
            };
            for (row, sampled) in executor.step(&[0, 1, 2].map(span)).unwrap().into_iter().enumerate() {
                streams[row].1.push(executor.logits(row).unwrap());
                assert_is_largest(sampled.token(), &streams[row].1[step]);
            }
        }
        streams
    }
}

const CONTEXT_TOKENS: usize = 128;

fn assert_is_largest(token: u32, logits: &[f32]) {
    assert!(logits.iter().all(|&logit| logit <= logits[token as usize]), "token {token} has not the largest logit");
}

/// In descending order, so that a kernel that ignores the page table goes wrong.
fn pages_of(executor: &dyn Executor, sequence: usize) -> Vec<u32> {
    let limits = executor.limits();
    let pages = CONTEXT_TOKENS.div_ceil(limits.page_tokens);
    (0..pages).rev().map(|page| (page * limits.sequences + sequence) as u32).collect()
}

pub fn options(device: Device) -> EngineOptions {
    EngineOptions { device, sequences: 3, context_tokens: Some(CONTEXT_TOKENS), ..EngineOptions::default() }
}

pub fn devices() -> Vec<Device> {
    match Cuda::open() {
        Ok(_) => vec![Device::Emulator, Device::Cuda],
        Err(why) => {
            crate::skip("gpu", why);
            vec![Device::Emulator]
        }
    }
}

fn matches_transformers(name: &str) {
    let golden = Golden::open(name);
    for device in devices() {
        let executor = &mut *load(&golden.model, &options(device)).unwrap();
        let whole = golden.converse(executor, CONTEXT_TOKENS);
        golden.assert_close(0, &whole, &format!("{name} on {device:?}, one chunk and the reply"));
        for chunk in [1, 7, 49] {
            let logits = golden.feed(executor, 0, 0, golden.prompt_tokens, chunk);
            golden.assert_close(0, &logits, &format!("{name} on {device:?}, chunks of {chunk}"));
        }
        let together = golden.decode_together(executor, 12);
        for (first, logits) in &together {
            golden.assert_close(*first, logits, &format!("{name} on {device:?}, batched from {first}"));
        }

        // A matrix for each of gate, up and down, at most: this is no more than half of the experts.
        let experts = golden.model.graph.matrices.iter().filter_map(|matrix| matrix.experts).sum::<usize>() / 3;
        for slots in [experts / 2, 1] {
            let offload = EngineOptions { moe_cache_slots: Some(slots), ..options(device) };
            let executor = &mut *load(&golden.model, &offload).unwrap();
            assert!(golden.converse(executor, CONTEXT_TOKENS) == whole, "{slots} slots changed the logits");
            assert!(golden.decode_together(executor, 12) == together, "{slots} slots changed the batch's logits");
            let counts = executor.expert_counts().unwrap().unwrap();
            assert!(counts.misses > 0 && (counts.hits > 0 || slots == 1), "{slots} slots: {counts:?}");
        }
    }
}

#[test]
fn flash_next_bf16_matches_transformers() {
    matches_transformers("flash-next-bf16");
}

#[test]
fn flash_next_fp4_matches_transformers() {
    matches_transformers("flash-next-fp4-local");
}

#[test]
fn qwen3_6_matches_transformers() {
    matches_transformers("qwen3.6-bf16");
}

/// What differs between these is the decoding of weights, so one prefill and the reply are enough.
fn format_matches_transformers(name: &str, device: Device) {
    let is_there = DENSE_RELATIVES.contains(&name) || shared_goldens().contains(&name);
    if is_there && (device == Device::Emulator || devices().contains(&device)) {
        let golden = Golden::open(name);
        let executor = &mut *load(&golden.model, &options(device)).unwrap();
        golden.assert_close(0, &golden.converse(executor, CONTEXT_TOKENS), &format!("{name} on {device:?}"));
    }
}

macro_rules! formats {
    ($($module:ident: $name:literal,)*) => {
        $(mod $module {
            #[test]
            #[ignore = "a sweep, which CI runs"]
            fn format_matches_on_the_emulator() {
                super::format_matches_transformers($name, super::Device::Emulator);
            }

            #[test]
            fn format_matches_on_the_gpu() {
                super::format_matches_transformers($name, super::Device::Cuda);
            }
        })*
    };
}

formats! {
    gguf_qwen3_6_q4_k_m: "gguf/qwen3.6-q4_k_m",
    gguf_flash_next_iq3_s: "gguf/flash-next-iq3_s",
    flash_next_mlx4: "flash-next-mlx4",
    flash_next_nvfp4: "flash-next-nvfp4",
    flash_next_nvfp4_fp8dense: "flash-next-nvfp4-fp8dense",
    qwen3_6_ct_mixed: "qwen3.6-ct-mixed",
    qwen3_6_fp8: "qwen3.6-fp8",
    qwen3_6_modelopt_nvfp4: "qwen3.6-modelopt-nvfp4",
    ftw_flash_next_nvfp4: "ftw/flash-next-nvfp4",
    ftw_qwen3_6_ct_mixed: "ftw/qwen3.6-ct-mixed",
    relatives_qwen3_5: "relatives/qwen3_5",
    relatives_qwen3_5_mxfp4: "relatives/qwen3_5-mxfp4",
}

#[test]
fn pinned_tables_and_small_arenas_match_transformers() {
    for (name, chunk) in [("flash-next-bf16", CONTEXT_TOKENS), ("flash-next-fp4-local", 20)] {
        let golden = Golden::open(name);
        for device in devices() {
            let pinned =
                EngineOptions { table_backend: TableBackend::Pinned, chunk_tokens: Some(chunk), ..options(device) };
            let logits = golden.converse(&mut *load(&golden.model, &pinned).unwrap(), chunk);
            golden.assert_close(0, &logits, &format!("{name} on {device:?}, pinned"));
        }
    }
}

#[test]
fn kernels_of_older_cards_match_transformers() {
    let golden = Golden::open("flash-next-fp4-local");
    let cuda = match Cuda::open().and_then(|cuda| cuda.posing_as(86)) {
        Ok(cuda) => cuda,
        Err(why) => return crate::skip("gpu", why),
    };
    let executor = &mut *load_on(Box::new(cuda), &golden.model, &options(Device::Cuda)).unwrap();
    golden.assert_close(0, &golden.converse(executor, 49), "sm_86");
}

#[test]
fn wgmma_kernels_match_transformers_on_the_emulator() {
    let golden = Golden::open("flash-next-fp4-local");
    let emulator = Box::new(Emulator::new().posing_as(90));
    let executor = &mut *load_on(emulator, &golden.model, &options(Device::Emulator)).unwrap();
    golden.assert_close(0, &golden.feed(executor, 0, 0, golden.prompt_tokens, 77), "sm_90");
}

#[test]
fn overlapping_launches_change_no_bit() {
    if let Err(why) = Cuda::open() {
        return crate::skip("gpu", why);
    }
    let golden = Golden::open("flash-next-fp4-local");
    let run = |disabled_passes| {
        let executor = &mut *load(&golden.model, &EngineOptions { disabled_passes, ..options(Device::Cuda) }).unwrap();
        (golden.converse(executor, 49), golden.decode_together(executor, 12))
    };
    assert!(run(vec![]) == run(vec![DEPENDENT_LAUNCH.into()]));
}

#[test]
fn snapshot_and_copied_pages_resume_in_another_sequence() {
    let golden = Golden::open("flash-next-fp4-local");
    for device in devices() {
        let executor = &mut *load(&golden.model, &options(device)).unwrap();
        golden.feed(executor, 0, 0, 70, 70);
        let snapshot = executor.snapshot(0).unwrap();
        for (from, to) in pages_of(executor, 0).into_iter().zip(pages_of(executor, 2)) {
            executor.copy_page(from, to).unwrap();
        }
        let resume = |executor: &mut dyn Executor, sequence| {
            [golden.feed(executor, sequence, 70, 73, 1), golden.feed(executor, sequence, 73, 90, 17)]
        };
        let original = resume(executor, 0);
        executor.restore(2, &snapshot).unwrap();
        assert!(resume(executor, 2) == original);
        assert!(executor.restore(2, &snapshot[1..]).is_err() && executor.snapshot(3).is_err());
    }
}

#[test]
fn steps_outside_the_limits_are_refused() {
    let golden = Golden::open("qwen3.6-bf16");
    let executor = &mut *load(&golden.model, &options(Device::Emulator)).unwrap();
    let pages = pages_of(executor, 0);
    let good = Span::new(0, &[1, 2], 0, &pages);
    let cases: [&[Span]; 9] = [
        &[],
        &[Span { sequence: 3, ..good }],
        &[Span { start: 2, ..good }],
        &[Span { tokens: &[1, 384], ..good }],
        &[Span { tokens: &[1; CONTEXT_TOKENS + 1], start: CONTEXT_TOKENS, ..good }],
        &[Span { pages: &[], ..good }],
        &[Span { pages: &[1 << 20], ..good }],
        &[Span { start: 1, ..good }, Span { start: 1, ..good }],
        &[good, Span { sequence: 1, start: 1, tokens: &[1, 2, 3], ..good }.with_drafts(0)],
    ];
    for spans in cases {
        let error = executor.step(spans).unwrap_err().0;
        assert!(error.starts_with("sequence") || error.contains("spans"), "{error}");
    }
    executor.step(&[good]).unwrap();
    assert!(executor.logits(2).is_err() && executor.copy_page(0, 1 << 20).is_err());
}

#[test]
fn shrinking_memory_offloads_experts_and_then_names_what_does_not_fit() {
    let golden = Golden::open("qwen3.6-bf16");
    let load_with = |bytes: u64, moe_strategy| {
        let options = EngineOptions { moe_strategy, sequences: 1, ..options(Device::Emulator) };
        load_on(Box::new(Emulator::with_memory(bytes)), &golden.model, &options)
    };
    let mut sizes = std::iter::successors(Some(16 << 20), |bytes| Some(bytes - bytes / 12));
    let (bytes, refusal) =
        sizes.find_map(|bytes| Some((bytes, load_with(bytes, MoeStrategy::Fused).err()?.0))).unwrap();
    assert!(refusal.contains("needs") && refusal.contains("--moe-strategy offload"), "{refusal}");
    let executor = &mut *load_with(bytes, MoeStrategy::Auto).unwrap();
    assert!(executor.expert_counts().unwrap().is_some());
    golden.assert_close(0, &golden.feed(executor, 0, 0, 10, 9), "a small device");
    let refusal = load_with(64 << 10, MoeStrategy::Auto).err().unwrap().0;
    assert!(refusal.contains("dense weights alone"), "{refusal}");
}

#[test]
fn profile_accounts_for_every_byte_of_a_step() {
    let golden = Golden::open("qwen3.6-bf16");
    for device in devices() {
        let executor = &mut *load(&golden.model, &options(device)).unwrap();
        let profile = profile(executor, 8).unwrap();
        let bytes: u64 = profile.steps[1].launches.iter().map(|time| time.bytes).sum();
        assert!((executor.bytes_per_token(8)..executor.bytes_per_token(40)).contains(&bytes));
        assert!(profile.bandwidth_bytes_per_second.is_normal() && profile.to_string().contains("3 streams"));
    }
}
