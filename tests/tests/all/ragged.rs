//! Steps that mix decode rows, drafts and chunks of prompts, with more spans than a decode step has rows.

use sinter_backend::load;
use sinter_engine::{Device, EngineOptions, Executor, MoeStrategy, Span};
use sinter_weights::Model;

use crate::fixtures::{golden_dir, read_json};
use crate::kernels::devices;
use crate::speculation::{WITH_HEADS, distance, options, text, with_draft_entry, write_with_head};

pub const SEQUENCES: usize = 11;
const PAGES_EACH: usize = 2;

#[derive(Clone, Copy)]
pub enum Part {
    /// This many tokens of the text, which for one is a decode row.
    Tokens(usize),
    /// A token with drafts, of which only the first few are the text's.
    Drafts { count: usize, right: usize },
}

/// Each step lists its sequences and their parts.
pub fn script() -> Vec<Vec<(usize, Part)>> {
    let all = |part: fn(usize) -> Part| Vec::from_iter((0..SEQUENCES).map(|sequence| (sequence, part(sequence))));
    vec![
        // Later steps take these sequences over the edge of a page.
        vec![(9, Part::Tokens(59)), (10, Part::Tokens(60))],
        all(|sequence| Part::Tokens(if sequence < 9 { 1 + sequence } else { 2 })),
        all(|sequence| match sequence % 3 {
            0 => Part::Tokens(1),
            1 => Part::Drafts { count: 3 + sequence / 3, right: sequence / 3 },
            _ => Part::Tokens(5),
        }),
        all(|sequence| Part::Drafts { count: 2, right: sequence % 3 }),
        // These few rows fit the kernels for decoding.
        vec![(9, Part::Tokens(1)), (1, Part::Drafts { count: 3, right: 1 }), (2, Part::Drafts { count: 1, right: 1 })],
        all(|_| Part::Tokens(1)),
    ]
}

/// Runs the steps, each sequence on a text of its own. Returns by sequence the logits of every row that was kept.
pub fn run(executor: &mut dyn Executor, text: &[u32], steps: &[Vec<(usize, Part)>]) -> Vec<Vec<f32>> {
    let pages = Vec::from_iter((0..(SEQUENCES * PAGES_EACH) as u32).rev());
    let (mut done, mut absorbed, mut logits) = ([0; SEQUENCES], [0; SEQUENCES], vec![Vec::new(); SEQUENCES]);
    for step in steps {
        let tokens = Vec::from_iter(step.iter().map(|&(sequence, part)| {
            let (own, start) = (&text[3 * sequence..], done[sequence]);
            let Part::Drafts { count, right } = part else { return own[..start + part.kept()].to_vec() };
            let wrong = own[start + right + 1..=start + count].iter().map(|token| (token + 7) % 300);
            own[..=start + right].iter().copied().chain(wrong).collect()
        }));
        let spans = Vec::from_iter(step.iter().zip(&tokens).map(|(&(sequence, part), tokens)| {
            let span = Span::new(sequence, tokens, done[sequence], &pages[sequence * PAGES_EACH..][..PAGES_EACH]);
            if let Part::Drafts { .. } = part { span.with_drafts(absorbed[sequence]) } else { span }
        }));
        let (sampled, mut first_row, mut kept) = (executor.step(&spans).unwrap(), 0, Vec::new());
        for ((span, &(sequence, part)), sampled) in spans.iter().zip(step).zip(sampled) {
            for row in span.rows() - span.sampled_rows()..span.rows() {
                let own = executor.logits(first_row + row).unwrap();
                let token = sampled.tokens[row + span.sampled_rows() - span.rows()];
                assert!(own.iter().all(|&logit| logit <= own[token as usize]), "sequence {sequence}, row {row}");
                if row < part.kept() {
                    logits[sequence].extend(own);
                }
            }
            kept.extend(span.drafts.map(|_| part.kept()));
            (first_row, done[sequence]) = (first_row + span.rows(), span.start + part.kept());
        }
        let drafter = executor.drafter().unwrap();
        if !kept.is_empty() {
            drafter.commit(&kept).unwrap();
        }
        for span in &spans {
            let (sequence, start) = (span.sequence, span.drafts.map_or(absorbed[span.sequence], |_| span.start));
            drafter.absorb(&Span::new(sequence, &span.tokens[..done[sequence]], start, span.pages)).unwrap();
            absorbed[sequence] = done[sequence] - 1;
        }
    }
    logits
}

/// By sequence, the positions whose logits `run` returns.
pub fn sampled_positions(steps: &[Vec<(usize, Part)>]) -> Vec<Vec<usize>> {
    let mut positions = vec![Vec::<usize>::new(); SEQUENCES];
    for &(sequence, part) in steps.iter().flatten() {
        let end = positions[sequence].last().map_or(0, |last| last + 1) + part.kept();
        positions[sequence].extend(if let Part::Tokens(_) = part { end - 1..end } else { end - part.kept()..end });
    }
    positions
}

impl Part {
    fn kept(self) -> usize {
        match self {
            Part::Tokens(count) => count,
            Part::Drafts { right, .. } => right + 1,
        }
    }
}

/// Every token takes every expert and every block of keys. Otherwise rounding decides near ties, which moves a row's
/// logits by a tenth. `ir-check` allows for ties, so it is what checks those choices in ragged steps.
fn model_without_ties(name: &str, folder: &std::path::Path) -> Model {
    write_with_head(name, folder);
    let mut config = read_json(&folder.join("config.json"));
    config["text_config"]["num_experts_per_tok"] = config["text_config"]["num_experts"].clone();
    config["text_config"]["indexer_budget"] = (64 * PAGES_EACH).into();
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
    Model::open(folder, &with_draft_entry()).unwrap()
}

#[test]
fn a_sequence_has_the_same_logits_whatever_shares_its_steps() {
    let (name, folder) = (WITH_HEADS[0], tempfile::tempdir().unwrap());
    let (model, text, shared) = (model_without_ties(name, folder.path()), text(name, 120), script());
    // How far transformers in bf16 is from itself in f32: over all positions, and at the worst.
    let errors = &read_json(&golden_dir(name).join("expected.json"))["bf16_vs_f32"];
    let in_bf16 = ["rel_l2", "worst_position_rel_l2"].map(|key| errors[key].as_f64().unwrap());
    // Alone, a sequence never sees a wrong draft, so nothing is rolled back.
    let plain_steps = |&(sequence, part): &(usize, Part)| match part {
        Part::Tokens(_) => vec![vec![(sequence, part)]],
        Part::Drafts { .. } => vec![vec![(sequence, Part::Tokens(1))]; part.kept()],
    };
    let alone = Vec::from_iter(shared.iter().flatten().flat_map(plain_steps));
    let reversed = Vec::from_iter(shared.iter().map(|step| step.iter().rev().copied().collect()));
    for device in devices().into_iter().chain([Device::Cpu]) {
        let executor = &mut *load(&model, &EngineOptions { sequences: SEQUENCES, ..options(device) }).unwrap();
        let [shared, reversed, alone] = [&shared, &reversed, &alone].map(|steps| run(executor, &text, steps));
        let [overall, worst] = if device == Device::Cpu { [1e-5; 2] } else { in_bf16 };
        for (sequence, (shared, alone)) in shared.iter().zip(&alone).enumerate() {
            let error = distance(shared, alone);
            eprintln!("{device:?}, sequence {sequence}: off by {error:.1e}");
            assert!(error < worst, "{device:?}, sequence {sequence}: {error}");
        }
        assert!(distance(&shared.concat(), &alone.concat()) < overall, "{device:?}");
        // Kernels give a row the very same bits wherever in the step it lies.
        assert!(device == Device::Cpu || shared == reversed, "{device:?}");
    }
}

#[test]
fn many_sequences_with_drafts_run_on_two_stages_that_share_with_the_cpu_or_have_short_prefills() {
    let (name, folder) = (WITH_HEADS[0], tempfile::tempdir().unwrap());
    let (model, text, mut steps) = (model_without_ties(name, folder.path()), text(name, 120), script());
    // A second wide step meets the experts that the first one admitted.
    steps.push(steps[steps.len() - 1].clone());
    let in_bf16 = read_json(&golden_dir(name).join("expected.json"))["bf16_vs_f32"]["rel_l2"].as_f64().unwrap();
    let sizes = |device| EngineOptions { sequences: SEQUENCES, ..options(device) };
    let expected = run(&mut *load(&model, &sizes(Device::Cpu)).unwrap(), &text, &steps).concat();
    for device in devices() {
        let gpus = vec![0, usize::from(device != Device::Cuda)];
        let split = EngineOptions { gpus, layer_split: vec![2, 2], ..sizes(device) };
        let hybrid = EngineOptions { moe_strategy: MoeStrategy::Hybrid, moe_cache_slots: Some(36), ..split.clone() };
        for options in [hybrid, EngineOptions { short_chunk_tokens: Some(64), ..split }] {
            let (executor, is_hybrid) = (&mut *load(&model, &options).unwrap(), options.moe_strategy.uses_cpu());
            // On so slow a link, the CPU takes most misses.
            is_hybrid.then(|| executor.limit_link(1e7).unwrap());
            let error = distance(&run(executor, &text, &steps).concat(), &expected);
            assert!(error < in_bf16, "{:?} on {device:?}: {error}", options.moe_strategy);
            assert_eq!(executor.expert_counts().unwrap().is_some_and(|counts| counts.cpu_misses > 0), is_hybrid);
        }
    }
}
