//! What a step takes and gives. A step is a list of spans of any lengths: decode rows, drafts and chunks of prompts.

use sinter_codegen::HIDDEN_TOKENS;
pub use sinter_codegen::abi::SamplingParams;
pub use sinter_codegen::{DECODE_ROWS, MAX_DRAFTS};

use crate::EngineError;

/// The most entries that the draft head may fall behind by, except just after a chunk of a prompt.
pub const MAX_BACKLOG: usize = HIDDEN_TOKENS - 1;
/// Among a span's drafts, one that the draft head is to guess.
pub const OPEN_DRAFT: u32 = u32::MAX;

/// What an executor has memory for.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub vocabulary: usize,
    /// Sequences that hold state at once, and so the most spans in a step.
    pub sequences: usize,
    /// The most tokens in one span without drafts.
    pub chunk_tokens: usize,
    /// The most rows in a step. Every sequence can decode in one step.
    pub step_rows: usize,
    /// Up to this many decode rows and drafts run in kernels for few rows. One more row costs much more.
    pub decode_rows: usize,
    /// The most rows that a step's spans with drafts have together.
    pub draft_rows: usize,
    /// The longest sequence.
    pub context_tokens: usize,
    pub page_tokens: usize,
    pub pages: usize,
}

/// The next tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    /// Whose fixed-size state to use, below `Limits::sequences`. A `start` of 0 clears it.
    pub sequence: usize,
    /// The sequence from its beginning; this step runs `tokens[start..]`.
    pub tokens: &'a [u32],
    pub start: usize,
    /// The sequence's KV pages, enough for all of `tokens`.
    pub pages: &'a [u32],
    pub sampling: SamplingParams,
    /// Makes every token after `tokens[start]` a draft, which is either given or `OPEN_DRAFT`.
    pub drafts: Option<Drafts>,
}

/// What the draft head needs to know of a span with drafts.
#[derive(Clone, Copy, Debug)]
pub struct Drafts {
    /// How many entries the head holds: 1 to `MAX_BACKLOG` fewer than `Span::start`. The step adds the rest.
    pub absorbed: usize,
}

impl<'a> Span<'a> {
    /// A greedy span without drafts.
    pub fn new(sequence: usize, tokens: &'a [u32], start: usize, pages: &'a [u32]) -> Span<'a> {
        Span { sequence, tokens, start, pages, sampling: SamplingParams::GREEDY, drafts: None }
    }

    pub fn with_drafts(self, absorbed: usize) -> Span<'a> {
        Span { drafts: Some(Drafts { absorbed }), ..self }
    }

    pub fn rows(&self) -> usize {
        self.tokens.len().saturating_sub(self.start)
    }

    /// How many of the span's last rows a token is sampled after.
    pub fn sampled_rows(&self) -> usize {
        if self.drafts.is_some() { self.rows() } else { 1 }
    }

    /// The entries that the draft head lacks before it can draft, as `Drafter::absorb` takes them.
    pub fn backlog(&self) -> Span<'a> {
        let start = self.drafts.map_or(self.start, |drafts| drafts.absorbed);
        Span { tokens: &self.tokens[..=self.start], start, drafts: None, ..*self }
    }

    /// Checks everything but the span's length, since kernels trust every index that they are given.
    pub fn check(&self, limits: &Limits) -> Result<(), EngineError> {
        let Span { sequence, tokens, start, pages, drafts, .. } = *self;
        let pages = pages.get(..tokens.len().div_ceil(limits.page_tokens));
        let is_open = |row: usize, token: u32| row > 0 && drafts.is_some() && token == OPEN_DRAFT;
        let is_unknown = |&(row, &token): &(usize, &u32)| token as usize >= limits.vocabulary && !is_open(row, token);
        let problem = if sequence >= limits.sequences {
            format!("it is not below {}", limits.sequences)
        } else if self.rows() == 0 {
            format!("tokens {start}..{} are none", tokens.len())
        } else if tokens.len() > limits.context_tokens {
            format!("{} tokens exceed the context of {}", tokens.len(), limits.context_tokens)
        } else if let Some((_, token)) = tokens[start..].iter().enumerate().find(is_unknown) {
            format!("token {token} is outside the vocabulary of {}", limits.vocabulary)
        } else if pages.is_none_or(|pages| pages.iter().any(|&page| page as usize >= limits.pages)) {
            format!("its pages are too few, or not all below {}", limits.pages)
        } else if let Some(Drafts { absorbed }) = drafts
            && !(1..=MAX_BACKLOG).contains(&start.saturating_sub(absorbed))
        {
            format!("the head's {absorbed} entries are not 1 to {MAX_BACKLOG} behind token {start}")
        } else {
            return Ok(());
        };
        Err(EngineError(format!("sequence {sequence}: {problem}")))
    }
}

/// What a step gives for one span.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sampled {
    /// The span's drafts, with none left open.
    pub drafts: Vec<u32>,
    /// What the model sampled after each of `Span::sampled_rows`. Logits that are not numbers give `u32::MAX`.
    pub tokens: Vec<u32>,
}

impl Sampled {
    /// The token after the span's last row.
    pub fn token(&self) -> u32 {
        self.tokens[self.tokens.len() - 1]
    }
}

impl From<u32> for Sampled {
    fn from(token: u32) -> Sampled {
        Sampled { drafts: Vec::new(), tokens: vec![token] }
    }
}

pub fn check_step(spans: &[Span], limits: &Limits) -> Result<(), EngineError> {
    if !(1..=limits.sequences).contains(&spans.len()) {
        return Err(EngineError(format!("a step has 1 to {} spans, not {}", limits.sequences, spans.len())));
    }
    for (index, span) in spans.iter().enumerate() {
        span.check(limits)?;
        let allowed = if span.drafts.is_some() { 2..=MAX_DRAFTS + 1 } else { 1..=limits.chunk_tokens };
        let problem = if spans[..index].iter().any(|other| other.sequence == span.sequence) {
            "it is in the step twice".into()
        } else if !allowed.contains(&span.rows()) {
            format!("its span has {} tokens, and not {} to {}", span.rows(), allowed.start(), allowed.end())
        } else {
            continue;
        };
        return Err(EngineError(format!("sequence {}: {problem}", span.sequence)));
    }
    let rows: usize = spans.iter().map(Span::rows).sum();
    let draft_rows: usize = spans.iter().filter(|span| span.drafts.is_some()).map(Span::rows).sum();
    if rows > limits.step_rows || draft_rows > limits.draft_rows {
        return Err(EngineError(format!(
            "a step's spans have at most {} rows, and those with drafts {}; these have {rows} and {draft_rows}",
            limits.step_rows, limits.draft_rows
        )));
    }
    Ok(())
}

/// `open` has the rows of each span with drafts that awaits its commit.
pub fn check_commit(kept: &[usize], open: &[usize]) -> Result<(), EngineError> {
    let fits = kept.len() == open.len() && kept.iter().zip(open).all(|(kept, &rows)| (1..=rows).contains(kept));
    if open.is_empty() || !fits {
        return Err(EngineError(format!("cannot keep {kept:?} rows of spans with drafts that have {open:?}")));
    }
    Ok(())
}

/// `Limits::step_rows` and `Limits::draft_rows`. Each sequence can have three drafts, as more seldom pay in a batch.
pub fn row_limits(sequences: usize, chunk_tokens: usize, has_draft_head: bool) -> (usize, usize) {
    let draft_rows = if has_draft_head { (4 * sequences).max(MAX_DRAFTS + 1) } else { 0 };
    (chunk_tokens.max(sequences).max(draft_rows), draft_rows)
}
