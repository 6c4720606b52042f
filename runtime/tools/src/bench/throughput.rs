//! Times an executor through the scheduler, on fresh random prompts, with greedy sampling and no prefix cache.

use std::hash::{BuildHasher, RandomState};
use std::sync::mpsc;
use std::time::Instant;

use sinter_engine::sampling::random_bits;
use sinter_engine::{Backend, Engine, EngineError, Event, Request, SchedulerOptions, median};
use sinter_progress::Progress;

use super::pause;

pub(crate) const SHORT_PROMPT_TOKENS: usize = 128;
pub(crate) const LONG_PROMPT_TOKENS: usize = 8192;
pub(crate) const SHORT_DECODE_TOKENS: usize = 256;
const LONG_DECODE_TOKENS: usize = 128;
/// The room that the stream needs beside the long prompt.
const PAUSED_STREAM_TOKENS: usize = 2048;
/// Tokens at the start of a stream that are not timed.
const SETTLING_TOKENS: usize = 16;
/// Ordinary tokens: vocabularies keep control tokens at their ends.
const PROMPT_IDS: std::ops::Range<u64> = 100..40_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    /// Tokens per second of one stream.
    Decode,
    /// The same after a prompt of 8,192 tokens.
    DecodeLong,
    /// Tokens per second, summed over as many streams as the executor has sequences.
    DecodeStreams,
    /// The same over only this many of them.
    FewerStreams(usize),
    /// Prompt tokens per second, over 8,192 of them.
    Prefill,
    /// Milliseconds to the first token after a prompt of 128.
    FirstToken,
    /// The longest pause of a stream while a prompt of 30,000 tokens is read, in milliseconds. It brings `PromptLoss`.
    Pause,
    /// The percentage of its speed that this prompt loses to the stream.
    PromptLoss,
}

impl Column {
    /// Those that are measured unless others are named.
    pub const ALL: [Column; 5] =
        [Column::Decode, Column::DecodeLong, Column::DecodeStreams, Column::Prefill, Column::FirstToken];

    /// The context that measuring it takes.
    pub fn context_tokens(self) -> usize {
        let (prompt_tokens, new_tokens) = self.tokens();
        prompt_tokens + new_tokens
    }

    fn tokens(self) -> (usize, usize) {
        match self {
            Column::Pause | Column::PromptLoss => (pause::PROMPT_TOKENS, PAUSED_STREAM_TOKENS),
            Column::Decode | Column::DecodeStreams | Column::FewerStreams(_) => {
                (SHORT_PROMPT_TOKENS, SHORT_DECODE_TOKENS)
            }
            Column::DecodeLong => (LONG_PROMPT_TOKENS, LONG_DECODE_TOKENS),
            Column::Prefill => (LONG_PROMPT_TOKENS, 2),
            Column::FirstToken => (SHORT_PROMPT_TOKENS, 2),
        }
    }
}

#[derive(Clone, Debug)]
pub struct BenchReport {
    /// Each is the median of its runs, or `None` if the context is too short for it.
    pub columns: Vec<(Column, Option<f64>)>,
    pub streams: usize,
    /// For the caller to fill from `distinct_experts`, which needs the executor before the scheduler takes it.
    pub distinct_experts: Option<Vec<f64>>,
    /// In the middle of `Column::Decode`.
    pub bytes_per_token: u64,
    pub bandwidth_bytes_per_second: f64,
}

impl BenchReport {
    /// The share of the measured bandwidth that one stream's decoding reaches.
    pub fn bandwidth_share(&self) -> Option<f64> {
        let rate = self.columns.iter().find(|(column, _)| *column == Column::Decode)?.1?;
        Some(rate * self.bytes_per_token as f64 / self.bandwidth_bytes_per_second)
    }
}

pub fn bench(mut executor: Box<dyn Backend>, columns: &[Column], runs: usize) -> Result<BenchReport, EngineError> {
    let bytes_per_token = executor.bytes_per_token(SHORT_PROMPT_TOKENS + SHORT_DECODE_TOKENS / 2);
    let bandwidth_bytes_per_second = executor.measure_bandwidth()?;
    let engine = Engine::start(executor, SchedulerOptions { prefix_cache_bytes: 0, ..SchedulerOptions::default() });
    let limits = engine.limits();
    let mut measured = Vec::new();
    for &column in columns {
        if column.context_tokens() > limits.context_tokens {
            let needed = column.context_tokens();
            tracing::warn!("skipping a column that needs a context of {needed} tokens, not {}", limits.context_tokens);
            measured.push((column, None));
            continue;
        }
        let progress = Progress::items(format!("timing runs of {column:?}"), runs);
        let streams = match column {
            Column::DecodeStreams => limits.sequences,
            Column::FewerStreams(streams) => streams,
            Column::Pause | Column::PromptLoss => 2,
            _ => 1,
        };
        if streams > limits.sequences {
            return Err(EngineError(format!("this column needs --max-running-requests of {streams} or more")));
        }
        if matches!(column, Column::Pause | Column::PromptLoss) {
            let run = |_| {
                pause::measure(&engine, |tokens| random_prompt(limits.vocabulary, tokens))
                    .inspect(|_| progress.advance(1))
            };
            let pairs = (0..runs.max(1)).map(run).collect::<Result<Vec<_>, _>>()?;
            let typical = |at: usize| Some(median(&mut Vec::from_iter(pairs.iter().map(|pair| pair[at]))));
            measured.extend([(Column::Pause, typical(0)), (Column::PromptLoss, typical(1))]);
            continue;
        }
        generate(&engine, streams, column.tokens().0.min(SHORT_PROMPT_TOKENS), 2)?;
        let run = |_| measure(&engine, column, streams).inspect(|_| progress.advance(1));
        let mut figures = (0..runs.max(1)).map(run).collect::<Result<Vec<_>, _>>()?;
        let median = median(&mut figures);
        tracing::info!("{column:?}: {figures:.1?}");
        measured.push((column, Some(median)));
    }
    Ok(BenchReport {
        columns: measured,
        streams: limits.sequences,
        distinct_experts: None,
        bytes_per_token,
        bandwidth_bytes_per_second,
    })
}

pub(crate) fn random_prompt(vocabulary: usize, tokens: usize) -> Vec<u32> {
    let (vocabulary, seed) = (vocabulary as u64, RandomState::new().hash_one(0));
    let ids = if vocabulary > 2 * PROMPT_IDS.start {
        PROMPT_IDS.start..PROMPT_IDS.end.min(vocabulary)
    } else {
        0..vocabulary
    };
    (0..tokens as u64).map(|at| (ids.start + random_bits(seed, at) % (ids.end - ids.start)) as u32).collect()
}

fn measure(engine: &Engine, column: Column, streams: usize) -> Result<f64, EngineError> {
    let (prompt_tokens, new_tokens) = column.tokens();
    let times = generate(engine, streams, prompt_tokens, new_tokens)?;
    match column {
        Column::Prefill => Ok(prompt_tokens as f64 / times[0][0]),
        Column::FirstToken => Ok(1e3 * times[0][0]),
        _ => decode_rate(&times).ok_or_else(|| EngineError(format!("the {streams} streams never decoded together"))),
    }
}

/// Tokens per second, counted from when every stream has settled until the first one ends.
fn decode_rate(times: &[Vec<f64>]) -> Option<f64> {
    let from = times.iter().map(|times| times[SETTLING_TOKENS]).reduce(f64::max)?;
    let until = times.iter().filter_map(|times| times.last().copied()).reduce(f64::min)?;
    let rate = |times: &Vec<f64>| {
        let within: Vec<f64> = times.iter().copied().filter(|time| (from..=until).contains(time)).collect();
        let seconds = within.last()? - within.first()?;
        (seconds > 0.0).then(|| (within.len() - 1) as f64 / seconds)
    };
    times.iter().map(rate).sum()
}

/// For each stream, the seconds from submission to each of its tokens.
fn generate(
    engine: &Engine,
    streams: usize,
    prompt_tokens: usize,
    new_tokens: usize,
) -> Result<Vec<Vec<f64>>, EngineError> {
    let prompts: Vec<_> = (0..streams).map(|_| random_prompt(engine.limits().vocabulary, prompt_tokens)).collect();
    let (sender, outcomes) = mpsc::channel();
    let started = Instant::now();
    let mut tickets = Vec::new();
    for prompt in prompts {
        let (sender, mut times) = (sender.clone(), Vec::new());
        let sink = move |event| match event {
            Event::Finished(_) => sender.send(Ok(std::mem::take(&mut times))).is_ok(),
            Event::Failed(cause) => sender.send(Err(EngineError(cause))).is_ok(),
            _ => {
                times.push(started.elapsed().as_secs_f64());
                true
            }
        };
        let ticket = engine.submit(Request::new(prompt, new_tokens), Box::new(sink));
        tickets.push(ticket.map_err(|error| EngineError(error.to_string()))?);
    }
    drop(sender);
    outcomes.iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_prompts_are_alike() {
        assert_ne!(random_prompt(64, 50_000), random_prompt(64, 50_000));
    }

    #[test]
    fn rate_counts_only_the_time_in_which_all_streams_decode() {
        // The first stream runs ten times as fast until the second joins it at 100 s.
        let early = (0..100).map(|token| if token < 50 { token as f64 / 10.0 } else { 50.0 + token as f64 }).collect();
        let late = (0..100).map(|token| 100.0 + token as f64).collect::<Vec<_>>();
        assert_eq!(decode_rate(&[early, late.clone()]), Some(2.0));
        assert_eq!(decode_rate(&[(0..100).map(f64::from).collect(), late]), None);
    }
}
