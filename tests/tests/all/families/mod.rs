//! Every folder of `tests/golden/families` against transformers, so that a new family needs no Rust.
//!
//! `SINTER_FAMILIES=a,b` keeps the tests to those folders. `SINTER_MODELS_DIR` acts as `--models-dir` does, so that an
//! edited RON file needs no rebuild.

mod drafts;
mod golden;

use std::panic::catch_unwind;
use std::path::Path;
use std::sync::mpsc::channel;

use sinter_engine::*;
use sinter_ir::{DRAFT_ENTRY, Data, HIDDEN, Interpreter, Pin, Roundoff};
use sinter_tools::CheckOptions;
use sinter_weights::{Model, ModelOptions};

use self::golden::Golden;
use crate::fixtures::golden_dir;
use crate::kernels::devices;

/// The relative error of logits that are computed in f32, as for the other goldens.
const F32_TOLERANCE: f64 = 1e-4;
const CHUNK_ENDS: [usize; 2] = [27, 72];
const SNAPSHOT_TOKENS: usize = 70;

/// Hands `test` each golden, with a folder that holds its checkpoint.
fn for_each_family(test: impl Fn(&Golden, &Path) + std::panic::RefUnwindSafe) {
    let wanted = std::env::var("SINTER_FAMILIES").ok();
    let entries = golden_dir("families").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let mut names = Vec::from_iter(entries.map(|name| name.into_string().unwrap()));
    names.retain(|name| golden_dir("families").join(name).join("recipe.json").exists());
    names.retain(|name| wanted.as_ref().is_none_or(|wanted| wanted.split(',').any(|other| other == name)));
    names.sort();
    assert!(!names.is_empty());
    let fails = |name: &&String| {
        eprintln!("{name}:");
        let run = || {
            let (golden, folder) = (Golden::open(&golden_dir("families").join(name)), tempfile::tempdir().unwrap());
            golden.write_checkpoint(folder.path());
            test(&golden, folder.path());
        };
        catch_unwind(run).is_err()
    };
    let failed = Vec::from_iter(names.iter().filter(fails));
    assert!(failed.is_empty(), "these families fail: {failed:?}");
}

fn open(path: &Path, entries: &[&str]) -> Model {
    try_open(path, entries).unwrap_or_else(|error| panic!("{error}"))
}

fn try_open(path: &Path, entries: &[&str]) -> std::result::Result<Model, String> {
    let entries = entries.iter().map(|&entry| entry.into()).collect();
    let models_dir = std::env::var_os("SINTER_MODELS_DIR").map(Into::into);
    Model::open(path, &ModelOptions { entries, models_dir, ..ModelOptions::default() }).map_err(|error| error.0)
}

/// The relative L2 error at each recorded position, least first. `found` has a row for every token.
fn errors(golden: &Golden, found: &[Vec<f32>], expected: &[Vec<f32>]) -> Vec<f64> {
    let error = |(&position, expected): (&usize, &Vec<f32>)| {
        assert_eq!(found[position].len(), expected.len());
        let error: f64 = found[position].iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
        (error / expected.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>()).sqrt()
    };
    let errors = Vec::from_iter(golden.positions.iter().zip(expected).map(error));
    assert!(errors.len() == golden.positions.len() && errors.iter().all(|error| error.is_finite()), "{errors:?}");
    sorted(errors)
}

fn sorted(mut numbers: Vec<f64>) -> Vec<f64> {
    numbers.sort_by(f64::total_cmp);
    numbers
}

fn assert_exact(golden: &Golden, found: &[Vec<f32>], expected: &[Vec<f32>], case: &str) {
    let worst = errors(golden, found, expected).pop().unwrap();
    eprintln!("  {case} is off by {worst:.1e}");
    assert!(worst <= F32_TOLERANCE, "{case} is off by {worst}");
}

fn interpret(golden: &Golden, path: &Path, has_draft: bool) {
    let model = open(path, &[DRAFT_ENTRY]);
    let start = |graph| Interpreter::new(graph, &*model.weights, Roundoff::NONE).unwrap();
    assert_exact(golden, &start(&model.graph).logits(&golden.tokens).unwrap(), &golden.logits, "the interpreter");

    assert_eq!(model.graph.entry(DRAFT_ENTRY).is_some(), has_draft, "{:?}", model.unbound_entries);
    let Some(head) = model.graph.entry(DRAFT_ENTRY) else { return };
    let every_row = |value| Vec::from_iter((0..golden.tokens.len()).map(|row| (value, row)));
    let hidden =
        start(&model.graph).step(&golden.tokens, &[], &every_row(model.graph.export(HIDDEN).unwrap())).unwrap();
    let hidden = Data::F32(hidden.iter().flat_map(|row| row.floats()).copied().collect());
    let pin = Pin { value: head.input(HIDDEN).unwrap(), first_row: 0, is_narrow: false, data: &hidden };
    let next = [&golden.tokens[1..], &golden.tokens[..1]].concat();
    let drafted = start(head).step(&next, &[pin], &every_row(head.output)).unwrap();
    let drafted = Vec::from_iter(drafted.iter().map(|row| row.floats().to_vec()));
    assert_exact(golden, &drafted, &golden.logits[golden.positions.len()..], "the draft head");
}

#[test]
fn the_interpreter_matches_transformers() {
    for_each_family(|golden, folder| interpret(golden, folder, !golden.recipe["draft"].is_null()));
}

#[test]
fn gguf_files_of_the_converter_match_transformers() {
    for_each_family(|golden, folder| {
        if let Some(file) = golden.write_gguf(folder) {
            interpret(golden, &file, golden.recorded["gguf"]["keys"]["nextn_predict_layers"].as_u64() > Some(0));
        }
    });
}

#[test]
fn gguf_files_of_other_converters_match_too_or_are_refused() {
    let edited = |name: &str, edit: fn(&mut serde_json::Value)| {
        let (mut golden, folder) = (Golden::open(&golden_dir("families").join(name)), tempfile::tempdir().unwrap());
        edit(&mut golden.recorded["gguf"]);
        (golden.write_gguf(folder.path()).unwrap(), golden, folder)
    };
    let count_a_draft_layer = |gguf: &mut serde_json::Value| gguf["keys"]["nextn_predict_layers"] = 1.into();
    let (file, golden, _folder) = edited("deepseek_v4", count_a_draft_layer);
    interpret(&golden, &file, false);
    let (file, _, _folder) = edited("minimax_m2", count_a_draft_layer);
    assert!(try_open(&file, &[]).err().unwrap().contains("nextn_predict_layers"));
    let (file, golden, _folder) = edited("glm5_next", |gguf| gguf["architecture"] = "glm5next".into());
    interpret(&golden, &file, golden.recorded["gguf"]["keys"]["nextn_predict_layers"].as_u64() > Some(0));
}

/// A recipe's `refuses` lists changes to its config, each with words of the error.
#[test]
fn configs_that_a_model_file_does_not_compute_are_refused_by_name() {
    for_each_family(|golden, folder| {
        for case in golden.recipe["refuses"].as_array().into_iter().flatten() {
            let mut config = golden.recipe["config"].clone();
            config.as_object_mut().unwrap().extend(case[0].as_object().unwrap().clone());
            std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
            let error = try_open(folder, &[]).err().unwrap_or_else(|| panic!("{case} is accepted"));
            // The later lines quote the model file, which may hold the words whatever the error.
            assert!(error.lines().next().unwrap().contains(case[1].as_str().unwrap()), "{case}: {error}");
        }
    });
}

/// Opens a family's checkpoint with one key of its config changed.
fn with_key(name: &str, key: &str, value: serde_json::Value) -> std::result::Result<Model, String> {
    let (golden, folder) = (Golden::open(&golden_dir("families").join(name)), tempfile::tempdir().unwrap());
    let mut config = golden.recipe["config"].clone();
    config[key] = value;
    golden.write_checkpoint(folder.path());
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    try_open(folder.path(), &[])
}

#[test]
fn keys_that_are_null_or_out_of_place_mean_what_they_do_to_transformers() {
    use serde_json::json;
    for (name, key, [odd, plain]) in [
        ("deepseek_v3", "norm_topk_prob", [json!(null), json!(false)]),
        ("deepseek_v3", "rope_interleave", [json!(null), json!(false)]),
        ("glm4_moe", "partial_rotary_factor", [json!(null), json!(1.0)]),
        ("deepseek_v4", "original_max_position_embeddings", [json!(4096), json!(32)]),
    ] {
        let [odd, plain] = [odd, plain].map(|value| format!("{:?}", with_key(name, key, value).unwrap().graph));
        assert!(odd == plain, "{name}: {key}");
    }
}

#[test]
fn advice_for_a_renamed_family_names_its_dialect_and_invents_no_leftovers() {
    let advice = |name| with_key(name, "model_type", "novel".into()).err().unwrap();
    assert!(advice("mixtral").contains("a copy of dialects/mixtral.ron"));
    let latent = advice("deepseek_v3");
    assert!(
        latent.contains("does not use: none") && latent.contains("lacks: none") && !latent.contains("copy"),
        "{latent}"
    );
}

#[test]
fn other_exporters_names_give_the_same_model() {
    let cases = [("glm5_next", ".f_a_proj", ".forget_gate.f_a_proj"), ("glm5_next", ".A_log", ".forget_gate.A_log")];
    for (name, old, new) in cases {
        let folder = tempfile::tempdir().unwrap();
        let golden = Golden::open_renamed(&golden_dir("families").join(name), |name| name.replace(old, new));
        golden.write_checkpoint(folder.path());
        interpret(&golden, folder.path(), !golden.recipe["draft"].is_null());
    }
}

/// The logits after each token. The prompt runs in chunks up to each of `chunk_ends`, and then token by token.
fn run_in_steps(golden: &Golden, executor: &mut dyn Executor, chunk_ends: &[usize]) -> Vec<Vec<f32>> {
    let pages = Vec::from_iter((0..golden.tokens.len().div_ceil(executor.limits().page_tokens) as u32).rev());
    let mut logits = Vec::new();
    for end in chunk_ends.iter().copied().chain(chunk_ends[chunk_ends.len() - 1] + 1..=golden.tokens.len()) {
        let start = logits.len();
        executor.step(&[Span::new(1, &golden.tokens[..end], start, &pages)]).unwrap();
        logits.extend((0..end - start).map(|row| executor.logits(row).unwrap()));
    }
    logits
}

fn assert_follow_from(logprobs: &Logprobs, logits: &[f32]) {
    let log_total = logits.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln();
    let norm = logits.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
    for &(token, found) in &logprobs.top {
        let expected = f64::from(logits[token as usize]) - log_total;
        assert!((f64::from(found) - expected).abs() <= 2.0 * F32_TOLERANCE * norm, "{found} is not {expected}");
    }
}

/// Runs the prompt, then another, and then the first again from the prefix cache. Gives the log-probabilities after it.
fn run_through_a_hit(golden: &Golden, mut executor: Box<dyn Executor>) -> Logprobs {
    let last = golden.tokens.len() - 1;
    let of_last_alone = run_in_steps(golden, &mut *executor, &[last]).swap_remove(last);
    let engine = Engine::start(executor, SchedulerOptions { prefix_cache_bytes: 16 << 20, ..Default::default() });
    let run = |prompt: &[u32]| {
        let (sender, events) = channel();
        let request = Request {
            reuse_prefix: true,
            snapshot_at: Vec::from_iter((prompt.len() > SNAPSHOT_TOKENS).then_some(SNAPSHOT_TOKENS)),
            logprobs: Some(20),
            ..Request::new(prompt.to_vec(), 1)
        };
        let _ticket = engine.submit(request, Box::new(move |event| sender.send(event).is_ok())).unwrap();
        match [events.recv().unwrap(), events.recv().unwrap()] {
            [Event::Token { logprobs, .. }, Event::Finished(finish)] => (logprobs.unwrap(), finish.cached_tokens),
            other => panic!("{other:?}"),
        }
    };
    let (cold, _) = run(&golden.tokens);
    run(&golden.tokens[60..]);
    let (warm, cached_tokens) = run(&golden.tokens);
    // A model with no fixed-size state needs no snapshot. It runs the last token alone, which rounds differently.
    if cached_tokens == last {
        assert_follow_from(&warm, &of_last_alone);
    } else {
        assert_eq!((&warm, cached_tokens), (&cold, SNAPSHOT_TOKENS));
    }
    warm
}

fn options(device: Device) -> EngineOptions {
    EngineOptions { device, sequences: 3, context_tokens: Some(128), ..EngineOptions::default() }
}

#[test]
fn the_cpu_matches_transformers_also_through_a_prefix_cache_hit() {
    for_each_family(|golden, folder| {
        let mut executor = sinter_backend::load(&open(folder, &[]), &options(Device::Cpu)).unwrap();
        let logits = run_in_steps(golden, &mut *executor, &CHUNK_ENDS);
        assert_exact(golden, &logits, &golden.logits, "the CPU");

        assert_follow_from(&run_through_a_hit(golden, executor), &golden.logits[golden.positions.len() - 1]);
    });
}

/// In bf16 a router's near tie may fall the other way, and that position is then far off, in transformers too. So a model
/// with experts is held to transformers at its median position, and `check`, which knows about ties, holds each launch
/// to the interpreter.
#[test]
#[ignore = "a sweep, which CI runs"]
fn kernels_match_transformers_with_experts_offloaded_and_through_a_prefix_cache_hit() {
    for_each_family(|golden, folder| {
        let model = open(folder, &[]);
        let experts = model.graph.matrices.iter().find_map(|matrix| matrix.experts);
        for device in devices() {
            let offloaded = EngineOptions { moe_cache_slots: experts.map(|count| count / 2), ..options(device) };
            let mut executor = sinter_backend::load_unchecked(&model, &offloaded).unwrap();
            let found = errors(golden, &run_in_steps(golden, &mut *executor, &CHUNK_ENDS), &golden.logits);
            let of_bf16 = sorted(serde_json::from_value(golden.recorded["bf16_errors"].clone()).unwrap());
            let rank = if experts.is_some() { found.len() / 2 } else { found.len() - 1 };
            eprintln!("  {device:?} is off by {:.4} of the {:.4} allowed", found[rank], 2.0 * of_bf16[rank]);
            assert!(found[rank] <= 2.0 * of_bf16[rank], "{found:?} against {of_bf16:?}");
            assert_eq!(executor.expert_counts().unwrap().is_some_and(|counts| counts.misses > 0), experts.is_some());

            let short = CheckOptions { tokens: 20, sampled_rows: 4, ..CheckOptions::default() };
            let report = sinter_tools::check(&model.graph, &*model.weights, &mut *executor, &short).unwrap();
            assert!(report.passed(), "{report}");
            run_through_a_hit(golden, executor);
        }
    });
}

#[test]
#[ignore = "a sweep, which CI runs"]
fn persistent_kernels_match_the_interpreter() {
    for_each_family(|_, folder| {
        let model = open(folder, &[]);
        for device in devices() {
            let options = EngineOptions { persistent: Some(true), ..options(device) };
            crate::persistent::assert_tasks_match(
                &model,
                &mut *sinter_backend::load_unchecked(&model, &options).unwrap(),
                20,
            );
        }
    });
}
