//! Measures how far one model's predictions of a text lie from another's.
//!
//! The reference runs first and its distributions are kept, so only one model is loaded at a time.

use rayon::prelude::*;
use sinter_engine::{EngineError, Executor, Span, available_host_bytes};
use sinter_progress::Progress;

/// Rows whose logits are worked on together.
const BATCH_ROWS: usize = 32;

/// What the reference predicts after each token of a text.
pub struct Reference {
    tokens: Vec<u32>,
    window_tokens: usize,
    /// Over the whole vocabulary.
    logprobs: Vec<Vec<f32>>,
}

/// Divergences are `KL(reference || candidate)` for one position, in nats.
#[derive(Clone, Copy, Debug)]
pub struct Quality {
    pub positions: usize,
    pub reference_perplexity: f64,
    pub perplexity: f64,
    pub mean_kl: f64,
    /// The 99th percentile.
    pub tail_kl: f64,
    pub worst_kl: f64,
    /// The share of positions at which both rank the same token first.
    pub top1_agreement: f64,
}

impl Reference {
    /// Each window starts with no context. Every token but the first is predicted once.
    pub fn record(executor: &mut dyn Executor, tokens: &[u32], window_tokens: usize) -> Result<Reference, EngineError> {
        let vocabulary = executor.limits().vocabulary;
        if tokens.len() < 2 || window_tokens == 0 {
            return Err(EngineError("the text must have at least two tokens".into()));
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(EngineError(format!("the text has token {token}, but the model only {vocabulary} tokens")));
        }
        let bytes = (tokens.len() * vocabulary * size_of::<f32>()) as u64;
        if let Some(available) = available_host_bytes().filter(|&available| bytes > available / 2) {
            let [bytes, available] = [bytes, available].map(|bytes| bytes >> 20);
            return Err(EngineError(format!(
                "the reference's predictions need {bytes} MiB, and may take half of the {available} MiB that are \
                 available; lower --max-tokens"
            )));
        }
        let logprobs = predict(executor, tokens, window_tokens, |_, logprobs| logprobs)?;
        Ok(Reference { tokens: tokens.to_vec(), window_tokens, logprobs })
    }

    pub fn judge(&self, candidate: &mut dyn Executor) -> Result<Quality, EngineError> {
        if candidate.limits().vocabulary != self.logprobs[0].len() {
            return Err(EngineError("the two models have different vocabularies".into()));
        }
        let rows = predict(candidate, &self.tokens, self.window_tokens, |position, logprobs| {
            compare(&self.logprobs[position], &logprobs, self.tokens[position + 1])
        })?;
        Ok(summarise(&rows))
    }
}

/// Gives `take` each position with the log-probabilities of the token after it.
fn predict<T: Send>(
    executor: &mut dyn Executor,
    tokens: &[u32],
    window_tokens: usize,
    take: impl Fn(usize, Vec<f32>) -> T + Sync,
) -> Result<Vec<T>, EngineError> {
    let (limits, mut results) = (executor.limits(), Vec::new());
    let progress = Progress::items("predicting tokens", tokens.len() - 1);
    for window in tokens[..tokens.len() - 1].chunks(window_tokens) {
        let pages: Vec<u32> = (0..window.len().div_ceil(limits.page_tokens) as u32).collect();
        for start in (0..window.len()).step_by(limits.chunk_tokens) {
            let tokens = &window[..window.len().min(start + limits.chunk_tokens)];
            executor.step(&[Span::new(0, tokens, start, &pages)])?;
            for first in (0..tokens.len() - start).step_by(BATCH_ROWS) {
                let rows = (first..(tokens.len() - start).min(first + BATCH_ROWS)).map(|row| executor.logits(row));
                let (rows, done) = (rows.collect::<Result<Vec<_>, _>>()?, results.len());
                progress.advance(rows.len() as u64);
                results.par_extend(rows.into_par_iter().enumerate().map(|(at, row)| take(done + at, log_softmax(row))));
            }
        }
    }
    Ok(results)
}

fn log_softmax(mut logits: Vec<f32>) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let log_sum = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln() as f32;
    logits.iter_mut().for_each(|logit| *logit = *logit - largest - log_sum);
    logits
}

struct Comparison {
    /// Of the text's next token: by the reference, and by the candidate.
    losses: [f64; 2],
    kl: f64,
    agrees: bool,
}

fn compare(reference: &[f32], candidate: &[f32], next: u32) -> Comparison {
    let first = |row: &[f32]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    let possible = reference.iter().zip(candidate).filter(|(p, _)| **p != f32::NEG_INFINITY);
    Comparison {
        losses: [reference, candidate].map(|row| -f64::from(row[next as usize])),
        kl: possible.map(|(p, q)| f64::from(p.exp() * (p - q))).sum(),
        agrees: first(reference) == first(candidate),
    }
}

fn summarise(rows: &[Comparison]) -> Quality {
    let mean = |of: fn(&Comparison) -> f64| rows.iter().map(of).sum::<f64>() / rows.len() as f64;
    let mut divergences: Vec<f64> = rows.iter().map(|row| row.kl).collect();
    divergences.sort_by(f64::total_cmp);
    Quality {
        positions: rows.len(),
        reference_perplexity: mean(|row| row.losses[0]).exp(),
        perplexity: mean(|row| row.losses[1]).exp(),
        mean_kl: mean(|row| row.kl),
        tail_kl: divergences[(rows.len() * 99).div_ceil(100) - 1],
        worst_kl: divergences[rows.len() - 1],
        top1_agreement: mean(|row| f64::from(row.agrees)),
    }
}
