//! The one request type behind every API.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::Value;

use crate::conversation::Conversation;
use crate::error::RequestError;
use crate::fields::{Fields, whole_number};

/// Each input is answered `samples` times, and each answer is a choice.
pub struct Job {
    /// A conversation comes alone.
    pub inputs: Vec<Input>,
    pub samples: usize,
    pub settings: Settings,
}

impl Job {
    pub fn new(input: Input, settings: Settings) -> Job {
        Job { inputs: vec![input], samples: 1, settings }
    }
}

#[allow(clippy::large_enum_variant, reason = "a request has one, and it is usually the large variant")]
pub enum Input {
    /// Goes through the chat template, and its output is parsed.
    Chat(Conversation),
    /// Control tokens may be spelled out in it.
    Text {
        text: String,
        add_special_tokens: bool,
    },
    Tokens(Vec<u32>),
    Infill(Infill),
}

/// A gap in a file, for fill-in-the-middle. None of its text becomes a control token.
#[derive(Default)]
pub struct Infill {
    pub prefix: String,
    pub suffix: String,
    /// The start of the gap's text, which the reply continues.
    pub begun: String,
    /// The name and the text of other files to show first.
    pub files: Vec<(String, String)>,
}

/// What a reply's content must be.
#[derive(Clone, Debug)]
pub enum OutputFormat {
    /// A value that satisfies this JSON Schema.
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    /// A grammar in GBNF.
    Grammar(String),
}

/// Tells the work that prepares a job that nobody waits for it any more.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        if self.0.load(Ordering::Relaxed) { Err("the client has left".into()) } else { Ok(()) }
    }
}

/// A field that is `None` comes from the checkpoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl Sampling {
    /// Takes from `defaults` what is not set here.
    pub fn or(self, defaults: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
        }
    }
}

pub fn read_sampling(fields: &Fields) -> Result<Sampling, RequestError> {
    let top_k = |value: &Value| match value.as_f64() {
        Some(-1.0) => Some(0),
        _ => whole_number(value).map(|count| u32::try_from(count).unwrap_or(0)),
    };
    Ok(Sampling {
        temperature: fields.number("temperature", 0.0..=100.0)?,
        top_k: fields.read("top_k", "a whole number, or 0 or -1 for off", top_k)?,
        top_p: fields.number("top_p", 0.0..=1.0)?,
        min_p: fields.number("min_p", 0.0..=1.0)?,
        presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?,
        frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?,
        repetition_penalty: fields.number("repetition_penalty", 0.01..=100.0)?,
    })
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub logit_bias: Vec<(u32, f32)>,
    pub format: Option<OutputFormat>,
    pub stop_strings: Vec<String>,
    pub stop_tokens: Vec<u32>,
    pub ignore_eos: bool,
    /// The prefix cache is neither read nor added to.
    pub skips_cache: bool,
    pub cache_salt: Option<String>,
    /// Scores each token, with this many alternatives.
    pub logprobs: Option<usize>,
    /// Puts the prompt, and its scores, in front of the output.
    pub echo: bool,
    /// A plain completion ends before a later line that is indented by fewer characters.
    pub min_indent: usize,
    /// The reply ends with the first line that is completed this long after its first token.
    pub time_limit: Option<Duration>,
}
