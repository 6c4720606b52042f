//! What a caller asks of the engine, and what it hears back.

use crate::{PlacedImage, SamplingParams, SubmitError};

/// The most alternatives that a request may ask for beside each token.
pub const MAX_TOP_LOGPROBS: usize = 100;

pub struct Request {
    pub prompt: Vec<u32>,
    /// In order. The prompt has `ImageLimits::placeholder` at each of their tokens.
    pub images: Vec<PlacedImage>,
    /// Generation also ends, with `FinishReason::Length`, when the context is full. 0 only runs the prompt.
    pub max_tokens: usize,
    pub sampling: SamplingParams,
    pub penalties: Penalties,
    pub logit_bias: Vec<(u32, f32)>,
    /// Token ids from this one up are padding, and are never sampled.
    pub valid_tokens: usize,
    /// A stop token counts as generated, but is reported only by `FinishReason::Stop`.
    pub stop_tokens: Vec<u32>,
    /// Reports each token's log-probability, with this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// Scores the prompt too, with as many alternatives as `logprobs`. No cached prefix is used.
    pub prompt_logprobs: bool,
    /// Whether to resume from the prefix cache, and to add to it.
    pub reuse_prefix: bool,
    /// Only requests with the same salt share prefixes, so that one user's timing tells nothing of another's prompts.
    pub cache_salt: Option<String>,
    /// Lengths of the prompt at which later prompts are likely to branch off, such as the ends of messages.
    pub snapshot_at: Vec<usize>,
    /// Later prompts may also branch off just after the first of these that is generated.
    pub snapshot_after: Vec<u32>,
    pub constraint: Option<Box<dyn Constraint>>,
}

impl Request {
    /// Greedy, with no stop tokens and no use of the prefix cache.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Request {
        Request {
            prompt,
            images: Vec::new(),
            max_tokens,
            sampling: SamplingParams::GREEDY,
            penalties: Penalties::NONE,
            logit_bias: Vec::new(),
            valid_tokens: usize::MAX,
            stop_tokens: Vec::new(),
            logprobs: None,
            prompt_logprobs: false,
            reuse_prefix: false,
            cache_salt: None,
            snapshot_at: Vec::new(),
            snapshot_after: Vec::new(),
            constraint: None,
        }
    }
}

/// Presence and frequency count generated tokens only; repetition counts the prompt as well.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    pub presence: f32,
    pub frequency: f32,
    pub repetition: f32,
}

impl Penalties {
    pub const NONE: Penalties = Penalties { presence: 0.0, frequency: 0.0, repetition: 1.0 };
}

impl Default for Penalties {
    fn default() -> Penalties {
        Penalties::NONE
    }
}

/// Restricts what a request may generate. It runs on the engine's thread; an error fails that request alone.
pub trait Constraint: Send {
    /// The tokens allowed next, or `None` for all. Token `t` is bit `t % 32` of word `t / 32`; missing words are 0.
    fn mask(&mut self) -> Result<Option<Vec<u32>>, String>;

    /// Takes the token that was chosen, unless it is a stop token.
    fn accept(&mut self, token: u32) -> Result<(), String>;
}

/// From the model's own logits, before bias, penalties, masks and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// Likeliest first.
    pub top: Vec<(u32, f32)>,
}

/// Every request ends with exactly one `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// One entry for each prompt token but the first. It comes before any `Token`.
    PromptLogprobs(Vec<Logprobs>),
    Token {
        token: u32,
        logprobs: Option<Logprobs>,
    },
    Finished(Finish),
    Failed(String),
}

/// Receives a request's events on the engine's thread, so it must not block. Returning `false` cancels the request.
pub type Sink = Box<dyn FnMut(Event) -> bool + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Stop(u32),
    Length,
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Finish {
    pub reason: FinishReason,
    pub prompt_tokens: usize,
    /// Prompt tokens that were not computed.
    pub cached_tokens: usize,
    /// How far the prompt agreed with any in the prefix cache. It resumed at the last snapshot up to there.
    pub matched_tokens: usize,
    pub completion_tokens: usize,
    /// Of the draft head's guesses, those that the model checked, and those that it agreed with.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    /// The share of experts found in the cache while it ran, by it and by those beside it. `None` without offloading.
    pub expert_hit_rate: Option<f64>,
}

impl Request {
    pub fn validate(&self, vocabulary: usize, context_tokens: usize) -> Result<(), SubmitError> {
        let require =
            |holds: bool, message: &str| if holds { Ok(()) } else { Err(SubmitError::Invalid(message.into())) };
        require(!self.prompt.is_empty(), "the prompt is empty")?;
        if self.prompt.len() + self.max_tokens.min(1) > context_tokens {
            return Err(SubmitError::ContextOverflow { prompt_tokens: self.prompt.len(), context_tokens });
        }
        let in_prompt = self.prompt.iter().map(|&token| ("the prompt", token));
        let in_bias = self.logit_bias.iter().map(|&(token, _)| ("logit_bias", token));
        if let Some((place, token)) = in_prompt.chain(in_bias).find(|&(_, token)| token as usize >= vocabulary) {
            return Err(SubmitError::Invalid(format!("{place} has token {token}; the vocabulary has {vocabulary}")));
        }
        let SamplingParams { temperature, top_p, min_p, .. } = self.sampling;
        let Penalties { presence, frequency, repetition } = self.penalties;
        require(temperature.is_finite() && temperature >= 0.0, "temperature must be 0 or more")?;
        require((0.0..=1.0).contains(&top_p), "top_p must be between 0 and 1")?;
        require((0.0..=1.0).contains(&min_p), "min_p must be between 0 and 1")?;
        require(presence.is_finite() && frequency.is_finite(), "the presence and frequency penalties must be finite")?;
        require(repetition.is_finite() && repetition > 0.0, "the repetition penalty must be above 0")?;
        require(self.logit_bias.iter().all(|(_, bias)| bias.is_finite()), "logit_bias must be finite")?;
        let alternatives = self.logprobs.unwrap_or(0);
        require(alternatives <= MAX_TOP_LOGPROBS, &format!("logprobs must be at most {MAX_TOP_LOGPROBS}"))
    }
}
