//! Times an executor that replays a routing trace. It steps the executor itself, to say which rows each step takes.

use std::time::Instant;

use sinter_engine::{Backend, EngineError, ExpertCounts, Span, median};

use super::throughput::{LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS, random_prompt};

/// The tokens to decode, or half of the trace if that is less. The first quarter warms the cache, and is not timed.
const DECODE_TOKENS: usize = 1024;
const LONGEST_PROMPT_TOKENS: usize = 32768;

/// An agent starts from a long prompt, and in each later turn reads what a tool returned.
const AGENT_PROMPT_TOKENS: usize = 4096;
const AGENT_TURNS: usize = 3;
const AGENT_REPLY_TOKENS: usize = 128;
const AGENT_TOOL_TOKENS: usize = 384;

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
    /// The same for 32,768 tokens.
    pub long_prefill: Option<Timed>,
}

/// A sequence on its way through the executor.
struct Stream {
    sequence: usize,
    pages: Vec<u32>,
    vocabulary: usize,
    tokens: Vec<u32>,
    done: usize,
}

impl Stream {
    /// One of `streams`, which share the pages.
    fn new(executor: &dyn Backend, (sequence, streams): (usize, usize), prompt_tokens: usize) -> Stream {
        let pages = (sequence as u32..executor.limits().pages as u32).step_by(streams).collect();
        let vocabulary = executor.limits().vocabulary;
        Stream { sequence, pages, vocabulary, tokens: random_prompt(vocabulary, prompt_tokens), done: 0 }
    }

    fn span(&self, max_tokens: usize) -> Span<'_> {
        let tokens = &self.tokens[..self.tokens.len().min(self.done + max_tokens)];
        Span::new(self.sequence, tokens, self.done, &self.pages)
    }

    /// What random weights sample may repeat, so a random token follows instead, with table rows of its own.
    fn move_on(&mut self, max_tokens: usize) {
        self.done = self.tokens.len().min(self.done + max_tokens);
        if self.done == self.tokens.len() {
            self.tokens.extend(random_prompt(self.vocabulary, 1));
        }
    }

    /// Runs what is waiting and adds a token, `samplings` times.
    fn advance(&mut self, executor: &mut dyn Backend, samplings: usize) -> Result<Timed, EngineError> {
        let (chunk_tokens, first, before) = (executor.limits().chunk_tokens, self.done, executor.expert_counts()?);
        let (started, end) = (Instant::now(), self.tokens.len() + samplings);
        while self.tokens.len() < end {
            executor.step(&[self.span(chunk_tokens)])?;
            self.move_on(chunk_tokens);
        }
        let seconds = started.elapsed().as_secs_f64();
        let experts = executor.expert_counts()?.zip(before).map(|(after, before)| after.zip(before, |a, b| a - b));
        Ok(Timed { tokens: self.done - first, seconds, experts })
    }
}

/// The executor was loaded with a trace of `trace_tokens` rows. Each prompt's time is the median of `runs`.
pub fn bench_trace(executor: &mut dyn Backend, trace_tokens: usize, runs: usize) -> Result<TraceReport, EngineError> {
    let (steps, context) = (DECODE_TOKENS.min(trace_tokens.div_ceil(2)), executor.limits().context_tokens);
    if SHORT_PROMPT_TOKENS + steps > context {
        let needed = SHORT_PROMPT_TOKENS + steps;
        return Err(EngineError(format!("replaying the trace needs a context of {needed} tokens, not {context}")));
    }
    // The token after the prompt takes row 0.
    executor.seek_routing(SHORT_PROMPT_TOKENS.next_multiple_of(trace_tokens.max(1)) - SHORT_PROMPT_TOKENS)?;
    let mut stream = Stream::new(executor, (0, 1), SHORT_PROMPT_TOKENS);
    stream.advance(executor, 1 + steps / 4)?;
    let decode = stream.advance(executor, steps - steps / 4)?;

    let mut prompts = |first_row: usize, tokens: usize| {
        executor.seek_routing(first_row)?;
        let all = (0..runs.max(1)).map(|_| Stream::new(executor, (0, 1), tokens).advance(executor, 1));
        let all = all.collect::<Result<Vec<_>, _>>()?;
        let mut seconds: Vec<f64> = all.iter().map(|run| run.seconds).collect();
        tracing::info!("prompts of {tokens} tokens: {seconds:.3?} s");
        Ok::<_, EngineError>(Timed { seconds: median(&mut seconds), ..all[all.len() - 1] })
    };
    let turn = prompts(steps, SHORT_PROMPT_TOKENS)?;
    let [prefill, long_prefill] = [LONG_PROMPT_TOKENS, LONGEST_PROMPT_TOKENS].map(|tokens| {
        if tokens > context {
            tracing::warn!("skipping a prefill that needs a context of {tokens} tokens, not {context}");
        }
        (tokens <= context).then(|| prompts(0, tokens)).transpose()
    });
    Ok(TraceReport { decode, turn, prefill: prefill?, long_prefill: long_prefill? })
}

/// The seconds that some agents take together. Their replies are decoded in one batch, and each is at its own part of
/// the trace, because its first prompt is longer by that much.
pub fn bench_agents(executor: &mut dyn Backend, trace_tokens: usize, agents: usize) -> Result<f64, EngineError> {
    let (limits, agents) = (executor.limits(), agents.max(1));
    let prompt_tokens = |agent: usize| AGENT_PROMPT_TOKENS + agent * trace_tokens.min(AGENT_PROMPT_TOKENS) / agents;
    let needed = prompt_tokens(agents - 1) + AGENT_TURNS * (AGENT_REPLY_TOKENS + AGENT_TOOL_TOKENS);
    if agents > limits.sequences || needed > limits.context_tokens.min(limits.pages / agents * limits.page_tokens) {
        return Err(EngineError(format!("{agents} agents need as many running requests, with {needed} tokens each")));
    }
    executor.seek_routing(0)?;
    let mut streams =
        Vec::from_iter((0..agents).map(|agent| Stream::new(executor, (agent, agents), prompt_tokens(agent))));
    let started = Instant::now();
    for turn in 0..AGENT_TURNS {
        for stream in &mut streams {
            stream.tokens.extend(random_prompt(limits.vocabulary, if turn > 0 { AGENT_TOOL_TOKENS } else { 0 }));
            stream.advance(executor, 1)?;
        }
        for _ in 1..AGENT_REPLY_TOKENS {
            executor.step(&Vec::from_iter(streams.iter().map(|stream| stream.span(1))))?;
            streams.iter_mut().for_each(|stream| stream.move_on(1));
        }
    }
    Ok(started.elapsed().as_secs_f64())
}
