//! Windows, sinks, caps, latent and shared caches and summaries, through everything that moves a sequence's state.

use sinter_backend::load;
use sinter_engine::{Device, EngineOptions, Executor, Span};
use sinter_gpu::Machine;
use sinter_ir::{DRAFT_ENTRY, ElaborateOptions, Graph, Interpreter, Library, Roundoff};
use sinter_weights::Model;

use crate::check::devices;
use crate::ragged::{SEQUENCES, run, sampled_positions, script};

/// Every operand is a multiple of 1/8 below 1, which fp8 holds exactly. Scores of blocks are then exact too, so all
/// devices choose the same ones. `again` shares the cache of `near`, and has to wait for it.
const MODEL: &str = r#"Model(version: 1,
    functions: {
        "noise(heads, size, salt)":
            "reshape(float((iota(heads * size) * salt + token * token + position * salt) % 101 % 15 - 7) / 8, [heads, size])",
    },
    main: {
        "q, k, v, c": Let("[noise(4, 32, 3), noise(2, 32, 5), noise(2, 32, 7), noise(1, 48, 11)]"),
        "near": Attention(query: "q", key: "k", value: "v", scale: "1", window: "7", sinks: "[1.0, -2.0, 0.5, 3.0]",
            soft_cap: "2"),
        "again": Attention(query: "near > 9 ? 0 : -q", key: "k", value: "v", scale: "1", window: "7"),
        "latent": Attention(query: "noise(4, 48, 13)", key: "c", value: "slice(c, 0, 32)", scale: "1"),
        "blocks": SelectBlocks(query: "q", key: "flat(noise(1, 32, 17))", block_tokens: "4", count: "3",
            score: "max(dot, 0)", weights: "flat(noise(1, 4, 19))"),
        "summarised": Attention(query: "q", key: "noise(1, 32, 23)", value: "noise(1, 32, 23)", scale: "1", window: "5",
            summary: "noise(1, 32, 29)", block_tokens: "4", blocks: "blocks"),
        "hidden": Export(name: "hidden", x: "flat(q)"),
        "logits": Let("flat(concat([near, again, latent, summarised], 0))"),
    },
    entries: { "draft": Entry(nodes: {
        "given": Input(name: "hidden", shape: "[128]"),
        "hidden": Export(name: "hidden", x: "-given"),
        "near": Attention(query: "noise(16, 32, 3)", key: "noise(2, 32, 5)", value: "noise(2, 32, 7)", scale: "1",
            window: "6"),
        "logits": Let("flat(near)"),
    }) })"#;
/// The weights, each split's mean and the output are rounded to bf16, and no value exceeds 1.
const ROUNDING: f32 = 3.0 / 256.0;

fn model() -> Model {
    let mut library = Library::new();
    sinter_models::FILES.iter().for_each(|(path, text)| library.add(path, text));
    library.add("attention.ron", MODEL);
    let (graph, entries) = (Some("attention.ron".into()), vec![DRAFT_ENTRY.into()]);
    let options = ElaborateOptions { graph, entries, ..ElaborateOptions::default() };
    Model::with_random_weights(library.elaborate(&serde_json::Value::Null, &options).unwrap(), 0, |_, _| 0).unwrap()
}

fn text() -> Vec<u32> {
    (0..120).map(|position| position * position * 37 % 293).collect()
}

fn exact_logits(model: &Model, graph: &Graph, tokens: &[u32]) -> Vec<Vec<f32>> {
    Interpreter::new(graph, &*model.weights, Roundoff::NONE).unwrap().logits(tokens).unwrap()
}

fn assert_close(found: &[f32], expected: &[f32], device: Device, what: &str) {
    assert_eq!(found.len(), expected.len());
    let tolerance = if device == Device::Cpu { 1e-5 } else { ROUNDING };
    let wrong = found.iter().zip(expected).position(|(a, b)| a.is_nan() || (a - b).abs() > tolerance);
    assert_eq!(wrong, None, "{what} on {device:?}");
}

/// As a hit in the prefix cache does, another sequence resumes from a snapshot after the first has gone on.
fn resume_and_draft(model: &Model, executor: &mut dyn Executor, device: Device) {
    let (text, pages) = (text(), [3, 1]);
    let span = |sequence, start, end| Span::new(sequence, &text[..end], start, &pages);
    executor.step(&[span(0, 0, 40)]).unwrap();
    executor.drafter().unwrap().absorb(&span(0, 0, 40)).unwrap();
    let snapshot = executor.snapshot(0).unwrap();
    executor.step(&[span(0, 40, 70)]).unwrap();
    executor.restore(2, &snapshot).unwrap();
    executor.step(&[span(2, 40, 48).with_drafts(39)]).unwrap();
    let found = Vec::from_iter((0..8).flat_map(|row| executor.logits(row).unwrap()));
    assert_close(&found, &exact_logits(model, &model.graph, &text[..48])[40..].concat(), device, "a resumed span");
    let drafted = exact_logits(model, model.graph.entry(DRAFT_ENTRY).unwrap(), &text[1..47]).pop().unwrap();
    assert_close(&executor.drafter().unwrap().draft_logits().unwrap(), &drafted, device, "the last draft");
}

#[test]
fn chunks_drafts_and_snapshots_match_the_interpreter() {
    let (model, text, steps) = (model(), text(), script());
    let expected = Vec::from_iter(sampled_positions(&steps).into_iter().enumerate().map(|(sequence, positions)| {
        let all = exact_logits(&model, &model.graph, &text[3 * sequence..][..=positions[positions.len() - 1]]);
        Vec::from_iter(positions.iter().flat_map(|&position| all[position].clone()))
    }));
    for device in devices() {
        let cases = [(false, None), (true, None), (false, Some(128))];
        for &(fp8_kv_cache, short_chunk_tokens) in if device == Device::Cpu { &cases[..1] } else { &cases[..] } {
            let sizes = crate::speculation::options(device);
            let options = EngineOptions { sequences: SEQUENCES, fp8_kv_cache, short_chunk_tokens, ..sizes };
            let executor = &mut *load(&model, &options).unwrap();
            for (sequence, (found, expected)) in run(executor, &text, &steps).iter().zip(&expected).enumerate() {
                let what =
                    format!("sequence {sequence}, with fp8 {fp8_kv_cache} and {short_chunk_tokens:?} short rows,");
                assert_close(found, expected, device, &what);
            }
            resume_and_draft(&model, executor, device);
        }
    }
}

#[test]
fn only_what_outlives_the_window_grows_with_the_context() {
    let machine = Machine {
        name: "a card".into(),
        sm: 86,
        multiprocessors: 80,
        device_bytes: 8 << 30,
        host_bytes: None,
        is_integrated: false,
    };
    let model = Model::standalone_text(MODEL, 0, |_, _| 0).unwrap();
    let bytes = |tokens: usize| {
        let options = EngineOptions { sequences: 1, context_tokens: Some(tokens), ..EngineOptions::default() };
        let parts = machine.plan(&model, &options).unwrap().device.0;
        ["pages", "state"].map(|name| parts.iter().find(|part| part.0 == name).map_or(0, |part| part.1 as usize))
    };
    // A token has one latent key, and every fourth has a block's key and a summary. Two nodes share a ring.
    let (token_bytes, ring_bytes) = (2 * (48 + (32 + 32) / 4), 2 * (7 * 2 * 64 + 5 * 32));
    for tokens in [1024, 65_536] {
        assert_eq!(bytes(tokens), [tokens * token_bytes, ring_bytes]);
    }
    // A window that holds the whole context is paged, so that a sequence can resume at any token.
    assert_eq!(bytes(7), [64 * (token_bytes + 2 * 2 * 64), 2 * 5 * 32]);
}
