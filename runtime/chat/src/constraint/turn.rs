//! Leaves the reasoning free until its budget is spent, and holds what follows it to a grammar.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use llguidance::Matcher;
use sinter_engine::Constraint;

use super::deadline;
use crate::definitions::Tags;
use crate::error::{RequestError, catch_panic};
use crate::tokenizer::Tokenizer;

/// Every running request waits for a step of a grammar.
const MAX_STEP: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct ReasoningRule {
    pub tags: Tags,
    /// Whether the prompt has opened the reasoning. If it has not, the model may.
    pub is_open: bool,
    pub budget: Option<usize>,
    /// The content starts right after the closing tag, with no blank line.
    pub is_verbatim: bool,
}

#[derive(Clone)]
struct Reasoning {
    rule: ReasoningRule,
    /// The tokens of the opening tag.
    opening: Vec<u32>,
    /// The tokens so far, while they may be the start of the opening tag. The grammar has not seen them.
    held: Vec<u32>,
    /// The tokens that are still to be forced when the budget is spent.
    closing: VecDeque<u32>,
    /// The last bytes, as many as could be part of the next tag.
    tail: Vec<u8>,
}

#[derive(Clone)]
pub struct TurnConstraint {
    tokenizer: Arc<Tokenizer>,
    /// `None` once the content has begun.
    reasoning: Option<Reasoning>,
    matcher: Option<Matcher>,
}

impl TurnConstraint {
    pub fn new(
        tokenizer: Arc<Tokenizer>,
        rule: Option<ReasoningRule>,
        matcher: Option<Matcher>,
    ) -> Result<Self, String> {
        let reasoning = |rule: ReasoningRule| {
            let gap = if rule.is_verbatim { "" } else { &rule.tags.gap };
            let closing = tokenizer.encode(&format!("\n{}{gap}", rule.tags.close), false)?.into();
            let opening = tokenizer.encode(&rule.tags.open, false)?;
            Ok::<_, String>(Reasoning { rule, opening, held: Vec::new(), closing, tail: Vec::new() })
        };
        Ok(TurnConstraint { reasoning: rule.map(reasoning).transpose()?, tokenizer, matcher })
    }

    fn next_mask(&mut self) -> Result<Option<Vec<u32>>, String> {
        let open = self.reasoning.as_ref().filter(|reasoning| reasoning.rule.is_open);
        if let Some(reasoning) = open.filter(|reasoning| reasoning.rule.budget == Some(0)) {
            return Ok(reasoning.closing.front().map(|&token| allow(Vec::new(), token)));
        }
        let Some(matcher) = &mut self.matcher else { return Ok(None) };
        if let Some(reasoning) = open {
            return Ok(Some(reasoning.mask_before_grammar(&self.tokenizer)));
        }
        let mask =
            |matcher: &mut Matcher| Ok::<_, String>(step(matcher, Matcher::compute_mask_or_eos)?.as_slice().to_vec());
        let Some(unopened) = &self.reasoning else { return mask(matcher).map(Some) };
        // The reply goes on as content if the grammar takes the held tokens, or with the rest of the opening tag.
        let (mut as_content, held) = (matcher.clone(), &unopened.held);
        let mut words = Vec::new();
        if step(&mut as_content, |matcher| matcher.validate_tokens(held))? == held.len() {
            step(&mut as_content, |matcher| matcher.consume_tokens(held))?;
            words = mask(&mut as_content)?;
        }
        Ok(Some(unopened.next_opening_token(&self.tokenizer).into_iter().fold(words, allow)))
    }

    fn follow(&mut self, token: u32) -> Result<(), String> {
        let mut content = vec![token];
        if let Some(reasoning) = &mut self.reasoning {
            let goes_on = reasoning.accept(self.tokenizer.bytes(token));
            let is_open = reasoning.rule.is_open;
            reasoning.held.extend((!is_open).then_some(token));
            match self.reasoning.take_if(|_| !goes_on) {
                Some(never_opened) if !is_open => content = never_opened.held,
                _ => return Ok(()),
            }
        }
        if self.tokenizer.end_tokens.contains(&token) {
            // The request ignores end tokens, and what it goes on to write is free.
            self.matcher = None;
        }
        self.matcher.as_mut().map_or(Ok(()), |matcher| step(matcher, |matcher| matcher.consume_tokens(&content)))
    }
}

fn allow(mut words: Vec<u32>, token: u32) -> Vec<u32> {
    words.resize(words.len().max(token as usize / 32 + 1), 0);
    words[token as usize / 32] |= 1 << (token % 32);
    words
}

impl Reasoning {
    fn next_opening_token(&self, tokenizer: &Tokenizer) -> Option<u32> {
        let mut written = 0;
        let mut tokens = self.opening.iter().copied().filter(|_| self.rule.budget != Some(0));
        tokens.find(|&token| {
            let start = written;
            written += tokenizer.bytes(token).len();
            start == self.tail.len()
                && self.rule.tags.open.as_bytes().get(start..written) == Some(tokenizer.bytes(token))
        })
    }

    /// Neither an end token, nor one that closes the reasoning and goes on, may get past the grammar.
    fn mask_before_grammar(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let (tag, size) = (self.rule.tags.close.as_bytes(), tokenizer.size());
        let mut words = vec![u32::MAX; size.div_ceil(32)];
        let mut forbid = |token: u32| words.get_mut(token as usize / 32).map(|word| *word &= !(1 << (token % 32)));
        tokenizer.end_tokens.iter().for_each(|&token| _ = forbid(token));
        if let Some(written) = (2..tag.len()).find(|&length| self.tail.ends_with(&tag[..length])) {
            let overruns = |token: &u32| matches!(tokenizer.bytes(*token).strip_prefix(&tag[written..]), Some([_, ..]));
            (0..size as u32).filter(overruns).for_each(|token| _ = forbid(token));
        }
        words
    }

    /// Returns whether the reasoning is still open, or may still be opened, after these bytes.
    fn accept(&mut self, bytes: &[u8]) -> bool {
        let (open, close) = (self.rule.tags.open.as_bytes(), self.rule.tags.close.as_bytes());
        if !self.rule.is_open {
            self.tail.extend(if self.tail.is_empty() { bytes.trim_ascii_start() } else { bytes });
            self.rule.is_open = self.tail.starts_with(open);
            return self.rule.is_open || open.starts_with(&self.tail);
        }
        if self.rule.budget == Some(0) {
            self.closing.pop_front();
            return !self.closing.is_empty();
        }
        self.rule.budget = self.rule.budget.map(|tokens| tokens - 1);
        self.tail.drain(..self.tail.len().saturating_sub(close.len() - 1));
        self.tail.extend(bytes);
        !self.tail.windows(close.len()).any(|window| window == close)
    }
}

fn step<T, E: std::fmt::Display>(
    matcher: &mut Matcher,
    work: impl FnOnce(&mut Matcher) -> Result<T, E>,
) -> Result<T, String> {
    deadline::within(MAX_STEP, matcher, work)
        .map_err(|cause| format!("the grammar could not be followed: {}", cause.lines().next().unwrap_or_default()))
}

/// These run on the engine's thread, where a panic would fail every request.
impl Constraint for TurnConstraint {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, String> {
        catch_panic(|| self.next_mask().map_err(RequestError::internal)).map_err(|error| error.message)
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        catch_panic(|| self.follow(token).map_err(RequestError::internal)).map_err(|error| error.message)
    }
}
