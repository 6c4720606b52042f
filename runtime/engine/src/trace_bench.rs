//! Times an executor that replays a routing trace. It steps the executor itself, to say which rows each step takes.

use std::time::Instant;

use crate::bench::{LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS, median, random_prompt};
use crate::{Draw, EngineError, Executor, ExpertCounts, Span};

/// Or half of the trace, if that is less. The first quarter of them warms the cache, and is not timed.
const DECODE_TOKENS: usize = 1024;

/// Some steps, timed together.
#[derive(Clone, Copy, Debug)]
pub struct Timed {
    pub tokens: usize,
    pub seconds: f64,
    /// What these steps added. `None` when no expert is offloaded.
    pub experts: Option<ExpertCounts>,
}

#[derive(Clone, Copy, Debug)]
pub struct TraceReport {
    /// One stream, over the first rows of the trace.
    pub decode: Timed,
    /// A prompt of 128 tokens, over the rows that follow those.
    pub turn: Timed,
    /// A prompt of 8,192 tokens from the first row, or `None` if the context is too short.
    pub prefill: Option<Timed>,
}

/// A sequence on its way through the executor.
struct Stream {
    tokens: Vec<u32>,
    done: usize,
}

impl Stream {
    fn new(executor: &dyn Executor, prompt_tokens: usize) -> Stream {
        Stream { tokens: random_prompt(executor.limits().vocabulary, prompt_tokens), done: 0 }
    }

    /// Runs what is waiting and adds the drawn token, `draws` times.
    fn advance(&mut self, executor: &mut dyn Executor, draws: usize) -> Result<Timed, EngineError> {
        let (limits, first, before) = (executor.limits(), self.done, executor.expert_counts()?);
        let pages: Vec<u32> = (0..limits.pages as u32).collect();
        let (started, end) = (Instant::now(), self.tokens.len() + draws);
        while self.tokens.len() < end {
            let tokens = &self.tokens[..self.tokens.len().min(self.done + limits.chunk_tokens)];
            let drawn =
                executor.step(&[Span { sequence: 0, tokens, start: self.done, pages: &pages, draw: Draw::GREEDY }])?;
            self.done = tokens.len();
            if self.done == self.tokens.len() {
                self.tokens.push(drawn[0]);
            }
        }
        let seconds = started.elapsed().as_secs_f64();
        let experts = executor.expert_counts()?.zip(before).map(|(after, before)| ExpertCounts {
            hits: after.hits - before.hits,
            misses: after.misses - before.misses,
            missed_bytes: after.missed_bytes - before.missed_bytes,
            streamed_bytes: after.streamed_bytes - before.streamed_bytes,
        });
        Ok(Timed { tokens: self.done - first, seconds, experts })
    }
}

/// The executor was loaded with a trace of `trace_tokens` rows. Each prompt's time is the median of `runs`.
pub fn bench_trace(executor: &mut dyn Executor, trace_tokens: usize, runs: usize) -> Result<TraceReport, EngineError> {
    let (steps, context) = (DECODE_TOKENS.min(trace_tokens.div_ceil(2)), executor.limits().context_tokens);
    if SHORT_PROMPT_TOKENS + steps > context {
        let needed = SHORT_PROMPT_TOKENS + steps;
        return Err(EngineError(format!("replaying the trace needs a context of {needed} tokens, not {context}")));
    }
    // The token after the prompt takes row 0.
    executor.seek_routing(SHORT_PROMPT_TOKENS.next_multiple_of(trace_tokens.max(1)) - SHORT_PROMPT_TOKENS)?;
    let mut stream = Stream::new(executor, SHORT_PROMPT_TOKENS);
    stream.advance(executor, 1 + steps / 4)?;
    let decode = stream.advance(executor, steps - steps / 4)?;

    let mut prompts = |first_row: usize, tokens: usize| {
        executor.seek_routing(first_row)?;
        let all = (0..runs.max(1)).map(|_| Stream::new(executor, tokens).advance(executor, 1));
        let all = all.collect::<Result<Vec<_>, _>>()?;
        let mut seconds: Vec<f64> = all.iter().map(|run| run.seconds).collect();
        tracing::info!("prompts of {tokens} tokens: {seconds:.3?} s");
        Ok::<_, EngineError>(Timed { seconds: median(&mut seconds), ..all[all.len() - 1] })
    };
    let turn = prompts(steps, SHORT_PROMPT_TOKENS)?;
    let prefill = (LONG_PROMPT_TOKENS <= context).then(|| prompts(0, LONG_PROMPT_TOKENS)).transpose()?;
    if prefill.is_none() {
        tracing::warn!("skipping the prefill, which needs a context of {LONG_PROMPT_TOKENS} tokens, not {context}");
    }
    Ok(TraceReport { decode, turn, prefill })
}
