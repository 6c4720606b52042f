//! Runs an executor beside the interpreter, launch by launch.
//!
//! Whatever a launch wrote is recomputed from what earlier launches wrote, so an error shows in the launch that made
//! it and does not cascade. `tolerance` says what counts as a difference.

mod captures;
mod report;
mod tolerance;

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use captures::{Capture, Captures};
pub use report::CheckReport;
use report::Phase;
use sinter_engine::{DECODE_ROWS, EngineError, Limits, Span, Tracer};
use sinter_ir::{Data, Graph, Interpreter, Pin, Weights};
use sinter_progress::Progress;

/// The prompt's last tokens are a chunk in a ragged step. As many before them are one in a short prefill, if the executor
/// has kernels for that.
const RAGGED_TOKENS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CheckOptions {
    /// The length of the random prompt.
    pub tokens: usize,
    /// The most tokens in a prefill step; the executor's own limit also applies.
    pub chunk_tokens: usize,
    /// Single-token steps after the prompt. Every second one is in a batch, and every fourth in a ragged step. Every
    /// second batch has all the sequences, if they are more than `DECODE_ROWS`.
    pub decode_steps: usize,
    /// Random prompt rows to check, besides the first and last of each step.
    pub sampled_rows: usize,
    pub seed: u64,
}

impl Default for CheckOptions {
    fn default() -> CheckOptions {
        CheckOptions { tokens: 80, chunk_tokens: 512, decode_steps: 4, sampled_rows: 16, seed: 0 }
    }
}

/// Uses any of the executor's sequences and pages. An error means that the check could not run.
pub fn check(
    graph: &Graph,
    weights: &dyn Weights,
    executor: &mut dyn Tracer,
    options: &CheckOptions,
) -> Result<CheckReport, EngineError> {
    let mut shuffled: Vec<usize> = (0..options.tokens.min(executor.limits().context_tokens)).collect();
    shuffled.sort_by_cached_key(|&position| sample(options.seed, "row", position));
    let mut sampled: BTreeSet<usize> = shuffled.into_iter().take(options.sampled_rows).collect();
    let (report, outliers) = check_rows(graph, weights, executor, options, &sampled)?;
    if outliers.is_empty() {
        return Ok(report);
    }
    // Unchecked rows enter the interpreter's history as they are. A wildly wrong one would widen the error bounds of
    // all that read it, and so hide itself. A large row may also be right, which only checking it can tell.
    sampled.extend(outliers);
    Ok(check_rows(graph, weights, executor, options, &sampled)?.0)
}

/// Compares what some launches wrote as the output of an entry without state, given all the rows of its `inputs`.
pub fn check_entry(
    graph: &Graph,
    weights: &dyn Weights,
    inputs: &[(&str, Data)],
    (launches, output): (&str, &[f32]),
) -> Result<CheckReport, EngineError> {
    let pin = |value, data| Pin { value, first_row: 0, is_narrow: false, data };
    let pins = Vec::from_iter(inputs.iter().filter_map(|(name, data)| Some(pin(graph.input(name)?, data))));
    let node = graph.node(graph.output);
    let wanted = Vec::from_iter((0..output.len() / node.elements()).map(|row| (graph.output, row)));
    let expected =
        Interpreter::new(graph, weights, tolerance::ROUNDOFF)?.step(&vec![0; wanted.len()], &pins, &wanted)?;
    let mut report = CheckReport::default();
    for (row, (expected, found)) in expected.iter().zip(output.chunks(node.elements())).enumerate() {
        // The output may have passed through bf16 on its way out.
        let comparison = tolerance::compare(&node.op, expected, true, &Data::F32(found.into()));
        report.add(Phase::Prefill, launches, &node.path, row, comparison);
    }
    Ok(report)
}

/// Also returns the positions of the unchecked rows that were far larger than the checked ones.
fn check_rows(
    graph: &Graph,
    weights: &dyn Weights,
    executor: &mut dyn Tracer,
    options: &CheckOptions,
    sampled: &BTreeSet<usize>,
) -> Result<(CheckReport, Vec<usize>), EngineError> {
    let limits = executor.limits();
    let total = options.tokens.saturating_add(options.decode_steps);
    let room = limits.context_tokens.min(limits.pages * limits.page_tokens);
    if !(1..=room).contains(&total) || options.chunk_tokens == 0 {
        let wanted = format!("{total} tokens in chunks of {}", options.chunk_tokens);
        return Err(EngineError(format!("a check runs 1 to {room} tokens in chunks of at least 1, not {wanted}")));
    }
    let tokens: Vec<u32> = (0..total).map(|i| (sample(options.seed, "token", i) % limits.vocabulary) as u32).collect();
    // The pages descend, so that a kernel that ignores the page table is found out.
    let pages: Vec<u32> = (0..total.div_ceil(limits.page_tokens) as u32).rev().collect();

    let chunk = options.chunk_tokens.min(limits.chunk_tokens);
    let spare_pages = Vec::from_iter((pages.len() as u32..limits.pages as u32).take(limits.sequences - 1));
    let steps = plan_steps(options, chunk, spare_pages.len(), &limits);
    let mut interpreter = Interpreter::new(graph, weights, tolerance::ROUNDOFF)?;
    if executor.has_fp8_kv_cache() {
        interpreter = interpreter.with_fp8_kv_cache(limits.context_tokens);
    }
    let (mut report, mut outliers) = (CheckReport::default(), Vec::new());
    let progress = Progress::items("checking steps", steps.len());
    for (phase, start, end) in steps {
        let chosen = |position: &usize| sampled.contains(position) || [start, end - 1].contains(position);
        let rows: Vec<usize> = (start..end).filter(chosen).map(|position| position - start).collect();
        let span = Span::new(0, &tokens[..end], start, &pages);
        let captures = match phase {
            Phase::Batch | Phase::Wide | Phase::Ragged | Phase::Short => {
                let others = companions(phase, &span, spare_pages.len(), &limits, options.seed);
                // Each batch has the span in another row, starting with the last.
                let place = match phase {
                    Phase::Batch | Phase::Wide => others.len() - (start - options.tokens) / 2 * 3 % (others.len() + 1),
                    _ => others.len().div_ceil(2),
                };
                capture_among(Captures::new(graph, end - start, &rows), executor, (span, place), &others, &spare_pages)?
            }
            _ => {
                let mut captures = Captures::new(graph, end - start, &rows);
                executor.trace(&[span], &mut |captured| captures.add(captured))?;
                captures.add_logits(Data::F32(executor.logits(end - start - 1)?));
                captures.finish()?
            }
        };

        let pins: Vec<_> = captures.iter().flat_map(|capture| capture.pins()).collect();
        let wanted = captures.iter().flat_map(|capture| capture.sampled.iter().map(|(row, _)| (capture.value, *row)));
        let wanted: Vec<_> = wanted.collect();
        let expected = interpreter.step(&tokens[start..end], &pins, &wanted)?;
        let expected: HashMap<_, _> = wanted.into_iter().zip(expected).collect();
        for capture in &captures {
            let node = graph.node(capture.value);
            outliers.extend(capture.outlier.map(|row| start + row));
            for (row, found) in &capture.sampled {
                let comparison =
                    tolerance::compare(&node.op, &expected[&(capture.value, *row)], capture.is_narrow, found);
                report.add(phase, &capture.launch, &node.path, start + row, comparison);
            }
        }
        progress.advance(1);
    }
    Ok((report, outliers))
}

/// The kind, start and end of each step. The executor has room for `others` sequences beside the checked one.
fn plan_steps(options: &CheckOptions, chunk: usize, others: usize, limits: &Limits) -> Vec<(Phase, usize, usize)> {
    let (has_room, shared_tokens) = (others > 0, RAGGED_TOKENS.min(chunk));
    let shared = [(Phase::Short, limits.decode_rows > DECODE_ROWS, 3), (Phase::Ragged, true, 2)];
    let runs = |&(_, is_wanted, chunks): &(Phase, bool, usize)| {
        has_room && is_wanted && options.tokens > chunks * RAGGED_TOKENS
    };
    let shared = Vec::from_iter(shared.into_iter().filter(runs).map(|step| step.0));
    let alone = options.tokens - shared.len() * shared_tokens;
    let mut steps =
        Vec::from_iter((0..alone).step_by(chunk).map(|start| (Phase::Prefill, start, alone.min(start + chunk))));
    steps.extend(
        (alone..).step_by(shared_tokens).zip(shared).map(|(start, phase)| (phase, start, start + shared_tokens)),
    );
    let widest = if others >= DECODE_ROWS { Phase::Wide } else { Phase::Batch };
    let turns = [Phase::Decode, Phase::Batch, Phase::Ragged, widest].into_iter().cycle();
    for (start, phase) in (options.tokens..).zip(turns).take(options.decode_steps) {
        steps.push((if has_room { phase } else { Phase::Decode }, start, start + 1));
    }
    steps
}

/// The first tokens of up to `count` other sequences: one each in a batch, and in a ragged step a few for every third.
fn companions(phase: Phase, span: &Span, count: usize, limits: &Limits, seed: u64) -> Vec<Vec<u32>> {
    let max_rows = match phase {
        Phase::Batch => DECODE_ROWS,
        Phase::Short => limits.decode_rows,
        _ => limits.step_rows,
    };
    let (mut room, mut others) = (max_rows.saturating_sub(span.rows()), Vec::new());
    while others.len() < count && room > 0 {
        let wanted = if matches!(phase, Phase::Ragged | Phase::Short) && others.len() % 3 == 0 { 3 } else { 1 };
        let length = wanted.min(room).min(limits.chunk_tokens).min(limits.context_tokens);
        others.push((0..length).map(|at| (sample(seed, "other", room - at) % limits.vocabulary) as u32).collect());
        room -= length;
    }
    others
}

/// Runs `span` at `place` among other sequences, each of which starts on a spare page.
fn capture_among(
    mut captures: Captures,
    executor: &mut dyn Tracer,
    (span, place): (Span, usize),
    others: &[Vec<u32>],
    spare_pages: &[u32],
) -> Result<Vec<Capture>, EngineError> {
    let others = others.iter().zip(spare_pages.chunks(1)).zip(1..);
    let mut spans = Vec::from_iter(others.map(|((tokens, pages), sequence)| Span::new(sequence, tokens, 0, pages)));
    spans.insert(place, span);
    let [first_row, rows] = [&spans[..place], &spans].map(|spans| spans.iter().map(Span::rows).sum::<usize>());
    executor.trace(&spans, &mut |captured| captures.add_part_of(captured, first_row, rows))?;
    captures.add_logits(Data::F32(executor.logits(first_row + span.rows() - 1)?));
    captures.finish()
}

fn sample(seed: u64, purpose: &str, index: usize) -> usize {
    let mut hasher = DefaultHasher::new();
    (seed, purpose, index).hash(&mut hasher);
    hasher.finish() as usize
}
