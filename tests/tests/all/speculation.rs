//! Drafts against transformers, and speculation against plain decoding.

use std::collections::HashMap;
use std::path::Path;
use std::sync::mpsc;

use serde_json::json;
use sinter_backend::load;
use sinter_checkpoint::{Checkpoint, Dtype};
use sinter_engine::{
    Constraint, Device, Engine, EngineOptions, Event, Executor, Finish, MoeStrategy, OPEN_DRAFT, Penalties, Request,
    SamplingParams, SchedulerOptions, Span, Speculation,
};
use sinter_ir::DRAFT_ENTRY;
use sinter_weights::{Model, ModelOptions};

use crate::fixtures::{expected_ids, golden_dir, read_json};

pub const WITH_HEADS: [&str; 2] = ["flash-next-bf16", "qwen3.6-bf16"];
/// Beside a head's weights: the logits of four drafts, and the error of transformers in bf16 at each.
const RESULTS: [&str; 2] = ["logits", "bf16_errors"];
const PAGES: [&[u32]; 2] = [&[3, 0, 5], &[1, 4, 2]];

pub fn with_draft_entry() -> ModelOptions {
    ModelOptions { entries: vec![DRAFT_ENTRY.into()], ..ModelOptions::default() }
}

fn recorded(name: &str) -> Checkpoint {
    Checkpoint::open_file(&golden_dir("draft-heads").join(format!("{name}.safetensors"))).unwrap()
}

/// Writes the golden with the head that `tests/golden/draft_heads.py` describes.
pub fn write_with_head(name: &str, folder: &Path) {
    let (golden, recorded) = (Checkpoint::open(&golden_dir(name)).unwrap(), recorded(name));
    let (mut header, mut data) = (json!({}), Vec::new());
    let mut add = |name: &str, tensor: &sinter_checkpoint::Tensor, bytes: Vec<u8>| {
        if header.get(name).is_none() {
            let dtype = if tensor.dtype == Dtype::I64 { "I64" } else { "BF16" };
            header[name] = json!({ "dtype": dtype, "shape": tensor.shape, "data_offsets": [data.len(), data.len() + bytes.len()] });
            data.extend(bytes);
        }
    };
    for file in [&golden, &recorded] {
        let weights = file.tensors().iter().filter(|tensor| !RESULTS.contains(&&*tensor.name));
        weights.for_each(|tensor| add(&tensor.name, tensor, file.read_whole(tensor).unwrap()));
    }
    for tensor in golden.tensors() {
        if let Some(rest) = tensor.name.strip_prefix("model.language_model.layers.3.") {
            let reversed = golden.read_whole(tensor).unwrap().rchunks(2).flatten().copied().collect();
            add(&format!("mtp.layers.0.{rest}"), tensor, reversed);
        }
    }
    let header = header.to_string().into_bytes();
    std::fs::write(
        folder.join("model.safetensors"),
        [&(header.len() as u64).to_le_bytes(), &header[..], &data].concat(),
    )
    .unwrap();
    std::fs::write(folder.join("config.json"), read_json(&golden_dir(name).join("config.json")).to_string()).unwrap();
}

/// With its folder, from which tables are read.
pub fn model_with_head(name: &str) -> (Model, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    write_with_head(name, folder.path());
    let model = Model::open(folder.path(), &with_draft_entry()).unwrap();
    assert_eq!(model.unbound_entries, []);
    (model, folder)
}

pub fn options(device: Device) -> EngineOptions {
    EngineOptions { device, sequences: 2, chunk_tokens: Some(128), context_tokens: Some(192), ..Default::default() }
}

/// The GPU where one is required, and otherwise the emulator.
fn kernel_device() -> Device {
    let required = std::env::var("SINTER_REQUIRE").unwrap_or_default();
    if required.split(',').any(|need| need == "gpu") { Device::Cuda } else { Device::Emulator }
}

fn span(sequence: usize, tokens: &[u32], start: usize) -> Span<'_> {
    Span::new(sequence, tokens, start, PAGES[sequence])
}

fn prefill(executor: &mut dyn Executor, sequence: usize, tokens: &[u32]) {
    executor.step(&[span(sequence, tokens, 0)]).unwrap();
    executor.drafter().unwrap().absorb(&span(sequence, tokens, 0)).unwrap();
}

pub fn distance(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|x| f64::from(x).powi(2)).sum::<f64>();
    (squares(&mut found.iter().zip(expected).map(|(a, b)| a - b)) / squares(&mut expected.iter().copied())).sqrt()
}

#[test]
fn a_stub_is_no_head() {
    for name in WITH_HEADS {
        let model = Model::open(&golden_dir(name), &with_draft_entry()).unwrap();
        assert!(model.graph.entries.is_empty() && model.graph.exports.is_empty());
        assert!(model.unbound_entries[0].1.contains("mtp.fc"), "{:?}", model.unbound_entries);
    }
}

fn drafts_match_transformers(device: Device) {
    for name in WITH_HEADS {
        let ((model, _folder), prompt, file) = (model_with_head(name), expected_ids(name, "input_ids"), recorded(name));
        let [expected, in_bf16] = RESULTS.map(|key| {
            let bytes = file.read_whole(file.tensors().iter().find(|tensor| tensor.name == key).unwrap()).unwrap();
            Vec::from_iter(bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)))
        });
        let mut executor = load(&model, &options(device)).unwrap();
        let expected = Vec::from_iter(expected.chunks(executor.limits().vocabulary));
        let best = |row: &[f32]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as u32;
        let tolerance = if device == Device::Cpu { 1e-4 } else { f64::from(in_bf16.into_iter().fold(0.0, f32::max)) };
        let start = prompt.len() - 1;
        prefill(executor.as_mut(), 0, &prompt[..start]);
        let (snapshot, mut tokens) = (executor.snapshot(0).unwrap(), prompt.clone());
        for (depth, expected) in (1..).zip(&expected) {
            executor.restore(0, &snapshot).unwrap();
            tokens.push(OPEN_DRAFT);
            let verified = executor.step(&[span(0, &tokens, start).with_drafts(start - 1)]).unwrap();
            let found = executor.drafter().unwrap().draft_logits().unwrap();
            assert!(distance(&found, expected) < tolerance, "{name}, draft {depth}: {}", distance(&found, expected));
            assert_eq!(verified[0].drafts[depth - 1], best(&found));
            tokens[start + depth] = best(expected);
        }
        assert_eq!(tokens.len(), prompt.len() + 4);
    }
}

#[test]
fn drafts_match_transformers_on_the_cpu() {
    drafts_match_transformers(Device::Cpu);
}

#[test]
fn drafts_match_transformers_in_kernels() {
    drafts_match_transformers(kernel_device());
}

/// The host reads table rows for the head's drafts while the model's first layers are already queued.
#[test]
fn drafts_of_the_head_are_verified_as_the_same_tokens_would_be_if_given() {
    let ((model, _folder), text) = (model_with_head(WITH_HEADS[0]), text(WITH_HEADS[0], 12));
    let mut executor = load(&model, &options(kernel_device())).unwrap();
    let mut tokens = [5, 9].map(|start| [&text[..=start], &[OPEN_DRAFT; 3]].concat());
    (0..2).for_each(|sequence| prefill(executor.as_mut(), sequence, &text[..tokens[sequence].len() - 4]));
    let snapshots = [0, 1].map(|sequence| executor.snapshot(sequence).unwrap());
    let [open, given] = [(); 2].map(|()| {
        let chains = [0, 1].map(|sequence| {
            executor.restore(sequence, &snapshots[sequence]).unwrap();
            let start = tokens[sequence].len() - 4;
            span(sequence, &tokens[sequence], start).with_drafts(start - 1)
        });
        let verified = executor.step(&chains).unwrap();
        for (tokens, verified) in tokens.iter_mut().zip(verified) {
            tokens.splice(tokens.len() - 3.., verified.drafts);
        }
        Vec::from_iter((0..8).map(|row| executor.logits(row).unwrap()))
    });
    assert!(open == given);
}

#[test]
fn a_narrowed_head_keeps_the_logits_of_its_tokens_in_every_scheme() {
    let ((model, _folder), text) = (model_with_head(WITH_HEADS[1]), text(WITH_HEADS[1], 6));
    let chosen = Vec::from_iter((3..40).chain((41..384).step_by(7)));
    let (mut narrowed, mut schemes) = (0, 1);
    let mut scheme = 0;
    while scheme < schemes {
        let whole = Model::with_random_weights((*model.graph).clone(), 1, |matrix, formats| match &*matrix.name {
            "lm_head" => {
                schemes = formats.len();
                scheme
            }
            _ => 0,
        });
        let [whole, narrow] = whole.map(|whole| [whole.clone(), whole.drafting_only(&chosen)]).unwrap().map(|model| {
            sinter_ir::verify(&model.graph).unwrap();
            let mut executor = load(&model, &options(Device::Cpu)).unwrap();
            prefill(executor.as_mut(), 0, &text[..4]);
            let [_, drafted] =
                next_logits(executor.as_mut(), &Walker { sequence: 0, text: &text, done: 4, absorbed: 3 });
            drafted
        });
        let picked = |logits: &[f32]| Vec::from_iter(chosen.iter().map(|&token| logits[token as usize]));
        assert!(distance(&picked(&narrow), &picked(&whole)) < 1e-5, "scheme {scheme}");
        narrowed += usize::from(narrow.iter().filter(|&&logit| logit > -1e29).count() == chosen.len());
        scheme += 1;
    }
    assert!(narrowed >= 5 && narrowed < schemes, "all but the schemes with blocks of rows: {narrowed} of {schemes}");
}

/// A sequence that goes through `text` in rounds.
struct Walker<'a> {
    sequence: usize,
    text: &'a [u32],
    done: usize,
    absorbed: usize,
}

/// A round in which each walker has `depth` drafts, of which the first `right` are its text's. Returns each kept row's
/// logits, and those of the last walker's last draft.
fn walk(executor: &mut dyn Executor, walkers: &mut [Walker], depth: usize, right: &[usize]) -> Vec<Vec<Vec<f32>>> {
    let tokens = Vec::from_iter(walkers.iter().zip(right).map(|(Walker { text, done, .. }, right)| {
        let wrong = text[done + right + 1..=done + depth].iter().map(|token| (token + 7) % 300);
        Vec::from_iter(text[..=done + right].iter().copied().chain(wrong))
    }));
    let chains = walkers.iter().zip(&tokens);
    let chains = chains.map(|(own, tokens)| span(own.sequence, tokens, own.done).with_drafts(own.absorbed));
    executor.step(&Vec::from_iter(chains)).unwrap();
    let kept = Vec::from_iter(right.iter().map(|right| right + 1));
    let mut rows = |(chain, &kept)| (0..kept).map(|row| executor.logits(chain * (depth + 1) + row).unwrap()).collect();
    let logits = kept.iter().enumerate().map(&mut rows).collect();
    executor.drafter().unwrap().commit(&kept).unwrap();
    walkers.iter_mut().zip(kept).for_each(|(own, kept)| (own.absorbed, own.done) = (own.done, own.done + kept));
    logits
}

/// The logits that the model, and then the head, give after `text[..=done]`.
fn next_logits(executor: &mut dyn Executor, walker: &Walker) -> [Vec<f32>; 2] {
    let snapshot = executor.snapshot(walker.sequence).unwrap();
    let model = walk(executor, &mut [Walker { ..*walker }], 1, &[0]).remove(0).remove(0);
    executor.restore(walker.sequence, &snapshot).unwrap();
    [model, executor.drafter().unwrap().draft_logits().unwrap()]
}

pub fn text(name: &str, length: usize) -> Vec<u32> {
    expected_ids(name, "input_ids").into_iter().cycle().take(length).collect()
}

/// Every depth up to 4 with every number of right drafts, from starts that put each across the edges of blocks and of
/// a page. The CPU's state is compared as a whole, and the head's through its next logits.
#[test]
fn every_pattern_leaves_the_state_of_plain_decoding_on_the_cpu() {
    for name in WITH_HEADS {
        let ((model, _folder), text) = (model_with_head(name), text(name, 80));
        let mut executor = load(&model, &options(Device::Cpu)).unwrap();
        let executor = executor.as_mut();
        let headless = Model::open(&golden_dir(name), &ModelOptions::default()).unwrap();
        let own_bytes = load(&headless, &options(Device::Cpu)).unwrap().snapshot(0).unwrap().len();
        prefill(executor, 1, &text[..58]);
        let mut plain = HashMap::new();
        for done in 58..72 {
            let walker = Walker { sequence: 1, text: &text, done, absorbed: done - 1 };
            plain.insert(done, (executor.snapshot(1).unwrap(), next_logits(executor, &walker)));
            executor.step(&[span(1, &text[..=done], done)]).unwrap();
            executor.drafter().unwrap().absorb(&span(1, &text[..=done], done - 1)).unwrap();
        }
        let floats = |bytes: &[u8]| {
            Vec::from_iter(bytes[..own_bytes].as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)))
        };
        for start in 59..=64 {
            prefill(executor, 0, &text[..start]);
            let snapshot = executor.snapshot(0).unwrap();
            for (depth, right) in (1..=4).flat_map(|depth| (0..=depth).map(move |right| (depth, right))) {
                executor.restore(0, &snapshot).unwrap();
                let mut walkers = [Walker { sequence: 0, text: &text, done: start, absorbed: start - 1 }];
                let rows = walk(executor, &mut walkers, depth, &[right]).remove(0);
                let (state, next) = &plain[&walkers[0].done];
                let mut distances = vec![distance(&floats(&executor.snapshot(0).unwrap()), &floats(state))];
                distances.extend(rows.iter().zip(start..).map(|(row, at)| distance(row, &plain[&at].1[0])));
                distances.extend(next_logits(executor, &walkers[0]).iter().zip(next).map(|(a, b)| distance(a, b)));
                assert!(distances.iter().all(|&it| it < 1e-5), "{name}, {right} of {depth} at {start}: {distances:?}");
            }
        }
    }
}

/// The kernels' rings also hold rejected rows, so state is compared by what follows from it. A round on a sequence
/// that only ever saw right tokens, one at a time, must give the very same bits.
fn every_pattern_is_as_if_only_the_kept_rows_had_run(name: &str, options: &EngineOptions, starts: &[usize]) {
    let ((model, _folder), text) = (model_with_head(name), text(name, 120));
    let mut executor = load(&model, options).unwrap();
    let executor = executor.as_mut();
    let patterns = Vec::from_iter((1..=4).flat_map(|depth| (0..=depth).map(move |right| (depth, right))));
    let tolerance = read_json(&golden_dir(name).join("expected.json"))["bf16_vs_f32"]["rel_l2"].as_f64().unwrap();
    for &start in starts {
        let mut walkers = [0, 1].map(|sequence| Walker { sequence, text: &text, done: start, absorbed: start - 1 });
        walkers.iter().for_each(|own| prefill(executor, own.sequence, &text[..start]));
        let [fast, slow] = walkers.each_mut().map(std::slice::from_mut);
        let mut kept_rows = Vec::new();
        for &(depth, right) in &patterns {
            for row in walk(executor, fast, depth, &[right]).remove(0) {
                let at = slow[0].done;
                assert!(walk(executor, slow, 1, &[0])[0][0] == row, "{name}: {right} of {depth}, at {at}");
                kept_rows.extend(row);
            }
        }
        let [after_fast, after_slow] = [&fast[0], &slow[0]].map(|walker| next_logits(executor, walker));
        assert!(after_fast[0] == after_slow[0] && distance(&after_fast[1], &after_slow[1]) < tolerance);

        // Plain steps round differently, and continue from a round's state.
        let (end, mut plain_rows) = (fast[0].done, Vec::new());
        executor.step(&[span(0, &text[..=end], end)]).unwrap();
        assert!(distance(&executor.logits(0).unwrap(), &after_fast[0]) < tolerance);
        executor.step(&[span(0, &text[..end], 0)]).unwrap();
        (start..end).for_each(|row| plain_rows.extend(executor.logits(row).unwrap()));
        assert!(distance(&kept_rows, &plain_rows) < tolerance, "{name}: {}", distance(&kept_rows, &plain_rows));
    }
}

#[test]
fn every_pattern_is_rolled_back_in_kernels() {
    // The patterns cover 34 tokens, so these starts put each of them at every place in a block, and on a page's edge.
    let starts = if kernel_device() == Device::Cuda { Vec::from_iter(30..64) } else { vec![35] };
    every_pattern_is_as_if_only_the_kept_rows_had_run(WITH_HEADS[0], &options(kernel_device()), &starts);
}

#[test]
fn two_sequences_share_a_round_and_its_expert_fetches() {
    let ((model, _folder), text) = (model_with_head(WITH_HEADS[1]), text(WITH_HEADS[1], 90));
    let offloaded =
        EngineOptions { moe_strategy: MoeStrategy::Offload, moe_cache_slots: Some(30), ..options(kernel_device()) };
    let mut executor = load(&model, &offloaded).unwrap();
    let executor = executor.as_mut();
    let patterns = [[3, 0], [1, 3], [2, 2]];
    let mut run = |together: bool| {
        let mut walkers = [(0, 5, 5), (1, 9, 20)].map(|(sequence, done, from)| Walker {
            sequence,
            text: &text[from..],
            done,
            absorbed: done - 1,
        });
        walkers.iter().for_each(|own| prefill(executor, own.sequence, &own.text[..own.done]));
        patterns.map(|right| match together {
            true => walk(executor, &mut walkers, 3, &right),
            false => (0..2).flat_map(|at| walk(executor, &mut walkers[at..=at], 3, &right[at..=at])).collect(),
        })
    };
    assert!(run(true) == run(false));
    let counts = executor.expert_counts().unwrap().unwrap();
    // 48 rows pick 4 experts in each of 4 layers. A step fetches each of a layer's 14 at most once.
    assert!(counts.hits + counts.misses == 48 * 16 && counts.misses <= 9 * 4 * 14, "{counts:?}");
}

#[test]
fn verified_rows_share_the_cpus_misses() {
    let ((model, _folder), text) = (model_with_head(WITH_HEADS[1]), text(WITH_HEADS[1], 90));
    let run = |moe_strategy| {
        let offloaded = EngineOptions { moe_strategy, moe_cache_slots: Some(30), ..options(kernel_device()) };
        let executor = &mut *load(&model, &offloaded).unwrap();
        let walker = |(sequence, done, from)| Walker { sequence, text: &text[from..], done, absorbed: done - 1 };
        let mut walkers = [(0, 5, 5), (1, 9, 20)].map(walker);
        walkers.iter().for_each(|own| prefill(executor, own.sequence, &own.text[..own.done]));
        // On so slow a link, the CPU takes the misses.
        (moe_strategy == MoeStrategy::Hybrid).then(|| executor.limit_link(1e7).unwrap());
        let rows = [[3, 0], [1, 3], [2, 2]].map(|right| walk(executor, &mut walkers, 3, &right).concat().concat());
        (rows.concat(), executor.expert_counts().unwrap().unwrap())
    };
    let ((expected, _), (found, counts)) = (run(MoeStrategy::Offload), run(MoeStrategy::Hybrid));
    let tolerance =
        read_json(&golden_dir(WITH_HEADS[1]).join("expected.json"))["bf16_vs_f32"]["rel_l2"].as_f64().unwrap();
    assert!(distance(&found, &expected) < tolerance, "{}", distance(&found, &expected));
    // In each of 3 rounds, 8 rows pick 4 of the 14 experts in each of 4 layers.
    assert!(counts.hits + counts.misses == 24 * 16 && (1..=3 * 4 * 14).contains(&counts.cpu_misses), "{counts:?}");
}

#[test]
fn misshapen_rounds_are_refused() {
    let ((model, _folder), text) = (model_with_head(WITH_HEADS[1]), text(WITH_HEADS[1], 200));
    for device in [Device::Cpu, kernel_device()] {
        let mut executor = load(&model, &options(device)).unwrap();
        for (end, start, absorbed) in [(5, 4, 3), (14, 4, 3), (6, 4, 4), (42, 40, 2), (194, 190, 189), (3, 9, 8)] {
            assert!(executor.step(&[span(0, &text[..end], start).with_drafts(absorbed)]).is_err());
        }
        let drafter = executor.drafter().unwrap();
        assert!(drafter.commit(&[1]).is_err());
        assert!(drafter.absorb(&span(0, &text[..60], 0)).unwrap_err().0.contains("are gone"));
    }
}

/// Each of 8 tokens depends on the two before it. The head knows the same, but blurred, so many of its drafts are accepted.
const GUESSABLE: &str = r#"Model(version: 1,
    functions: { "odds(a, b, blur)": "2 * sin(float(iota(8) * (a + 2)) + 0.7 * flat(b) + blur)" },
    main: {
        "before": Past(x: "float(token)", taps: "2"),
        "hidden": Export(name: "hidden", x: "float(token) * full([1], 1.0)"),
        "logits": Let("odds(token, slice(before, 0, 1), 0.0)"),
    },
    entries: { "draft": Entry(nodes: {
        "hidden": Input(name: "hidden", shape: "[1]"),
        "next": Export(name: "hidden", x: "float(token) * full([1], 1.0)"),
        "logits": Let("odds(token, hidden, 0.4)"),
    }) })"#;

fn guessable_engine(device: Device, sequences: usize, speculation: Speculation) -> Engine {
    let mut library = sinter_ir::Library::new();
    library.add("m.ron", GUESSABLE);
    let wanted =
        sinter_ir::ElaborateOptions { graph: Some("m.ron".into()), entries: vec![DRAFT_ENTRY.into()], layers: None };
    let model = Model::with_random_weights(library.elaborate(&json!(null), &wanted).unwrap(), 0, |_, _| 0).unwrap();
    let scheduling = SchedulerOptions { speculation, prefix_cache_bytes: 1 << 20, queue_requests: 4096 };
    Engine::start(load(&model, &EngineOptions { sequences, ..options(device) }).unwrap(), scheduling)
}

/// Runs the requests together. A sink asks to stop after its `patience` of tokens, as a stop string makes it.
fn generate(engine: &Engine, requests: Vec<(Request, usize)>) -> Vec<(Vec<u32>, Finish)> {
    let start = |(request, mut patience): (Request, usize)| {
        let (sender, events) = mpsc::channel();
        let sink = move |event| {
            patience = patience.saturating_sub(1);
            sender.send(event).is_ok() && patience > 0
        };
        (engine.submit(request, Box::new(sink)).unwrap(), events)
    };
    let finish = |(_ticket, events): (_, mpsc::Receiver<Event>)| {
        let mut tokens = Vec::new();
        loop {
            match events.recv().unwrap() {
                Event::Token { token, .. } => tokens.push(token),
                Event::Finished(finish) => return (tokens, finish),
                other => panic!("{other:?}"),
            }
        }
    };
    Vec::from_iter(requests.into_iter().map(start)).into_iter().map(finish).collect()
}

/// After an odd token, only low ones.
struct LowAfterOdd(u32);

impl Constraint for LowAfterOdd {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, String> {
        Ok((self.0 % 2 == 1).then(|| vec![0b1111]))
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.0 = token;
        Ok(())
    }
}

fn sampled(seed: u64) -> SamplingParams {
    SamplingParams { temperature: 1.0, seed, ..SamplingParams::GREEDY }
}

#[test]
fn the_scheduler_gives_the_tokens_of_plain_decoding() {
    let requests = |_| {
        let request = |(case, sampling): (usize, SamplingParams)| {
            let prompt = Vec::from_iter((0..[1, 50, 150, 50, 50, 50][case]).map(|at| at * 5 % 8));
            let mut request =
                Request { sampling, reuse_prefix: true, ..Request::new(prompt, if case == 2 { 100 } else { 24 }) };
            match case {
                1 => request.penalties = Penalties { presence: 0.5, frequency: 0.1, repetition: 1.1 },
                3 => request.constraint = Some(Box::new(LowAfterOdd(0))),
                4 => request.stop_tokens = vec![2],
                _ => {}
            }
            (request, if case == 5 { 6 } else { usize::MAX })
        };
        Vec::from_iter(
            (0..6).flat_map(|case| [(case, SamplingParams::GREEDY), (case, sampled(case as u64))]).map(request),
        )
    };
    for device in [Device::Cpu, kernel_device()] {
        let [plain, fixed, auto] = [Speculation::Off, Speculation::Depth(4), Speculation::Auto].map(|speculation| {
            let engine = guessable_engine(device, 2, speculation);
            let outcomes = generate(&engine, requests(()));
            let (stats, finishes) = (engine.stats(), outcomes.iter().map(|outcome| outcome.1));
            assert_eq!(
                stats.accepted_tokens as usize,
                finishes.clone().map(|finish| finish.accepted_tokens).sum::<usize>()
            );
            assert!(finishes.clone().any(|finish| finish.cached_tokens > 0));
            (Vec::from_iter(outcomes.iter().map(|(tokens, finish)| (tokens.clone(), finish.reason))), stats)
        });
        assert!(plain.0 == fixed.0 && plain.0 == auto.0, "{device:?}: {:?}\n{:?}", plain.0, fixed.0);
        assert!(plain.1.drafted_tokens == 0 && auto.1.drafted_tokens > 0);
        let (accepted, drafted) = (fixed.1.accepted_tokens, fixed.1.drafted_tokens);
        assert!(4 * accepted > drafted && accepted < drafted, "{device:?}: {accepted} of {drafted}");
    }
}

/// The device cannot know the mask of a row that follows a draft, and must still sample what it would have with it.
#[test]
fn a_seeded_constrained_reply_is_the_same_with_and_without_drafts() {
    for (device, seeds) in
        [(Device::Cpu, 200), (kernel_device(), if kernel_device() == Device::Cuda { 1000 } else { 40 })]
    {
        let request = |seed: u64| {
            let sampling = SamplingParams { top_p: [1.0, 0.9][seed as usize % 2], ..sampled(seed) };
            let penalties = Penalties { frequency: [0.0, 0.0, 0.3][seed as usize % 3], ..Penalties::NONE };
            let constraint: Option<Box<dyn Constraint>> = Some(Box::new(LowAfterOdd(0)));
            (Request { sampling, penalties, constraint, ..Request::new(vec![0, 1], 12) }, usize::MAX)
        };
        let replies = |sequences, speculation| {
            generate(&guessable_engine(device, sequences, speculation), (0..seeds).map(request).collect())
        };
        let plain = replies(2, Speculation::Off);
        // The rounds of twelve requests have too many rows for the kernels of decoding.
        for sequences in [2, 12] {
            let drafted = replies(sequences, Speculation::Depth(3));
            let differing = Vec::from_iter((0..plain.len()).filter(|&seed| plain[seed].0 != drafted[seed].0));
            assert_eq!(differing, [0; 0], "{device:?}, {sequences} at a time");
            assert!(drafted.iter().map(|(_, finish)| finish.accepted_tokens).sum::<usize>() > plain.len());
        }
    }
}

/// Counts how often each token follows each pair, and holds that against the model's own probabilities.
#[test]
fn sampled_tokens_have_the_distribution_of_the_model() {
    let device = if kernel_device() == Device::Cuda { Device::Cuda } else { Device::Cpu };
    let engine = guessable_engine(device, 2, Speculation::Depth(3));
    let requests =
        (0..200).map(|seed| (Request { sampling: sampled(seed), ..Request::new(vec![0, 1], 150) }, usize::MAX));
    let mut counts = [[0.0; 8]; 64];
    for (tokens, _) in generate(&engine, requests.collect()) {
        tokens.windows(3).for_each(|run| counts[(8 * run[0] + run[1]) as usize][run[2] as usize] += 1.0);
    }
    let chi_square_excess = |blur: f64| {
        let (mut sum, mut freedom) = (0.0, 0.0);
        for (pair, counts) in counts.iter().enumerate().filter(|(_, counts)| counts.iter().sum::<f64>() >= 300.0) {
            let angle = |token: usize| (token * (pair % 8 + 2)) as f64 + 0.7 * (pair / 8) as f64 + blur;
            let weights: [f64; 8] = std::array::from_fn(|token| (2.0 * angle(token).sin()).exp());
            let scale = counts.iter().sum::<f64>() / weights.iter().sum::<f64>();
            sum += counts.iter().zip(weights).map(|(count, w)| (count - w * scale).powi(2) / (w * scale)).sum::<f64>();
            freedom += 7.0_f64;
        }
        (sum - freedom) / (2.0 * freedom).sqrt()
    };
    // In standard deviations. The same count must be able to tell the model from its head.
    assert!(chi_square_excess(0.0).abs() < 3.5 && chi_square_excess(0.4) > 20.0, "{}", chi_square_excess(0.0));
    let stats = engine.stats();
    assert!(
        (1..3).contains(&(4 * stats.accepted_tokens / stats.drafted_tokens)),
        "some drafts must be accepted, and some rejected: {stats:?}"
    );
}
