//! The one request type behind every API.

use crate::prompt::Conversation;

pub struct Job {
    pub input: Input,
    pub settings: Settings,
}

pub enum Input {
    /// Goes through the chat template, and its output is parsed.
    Chat(Conversation),
    /// Control tokens may be spelled out in it.
    Text {
        text: String,
        add_special_tokens: bool,
    },
    Tokens(Vec<u32>),
}

/// What is `None` comes from the checkpoint.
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

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub logit_bias: Vec<(u32, f32)>,
    /// A JSON Schema for the content.
    pub format: Option<serde_json::Value>,
    pub stop_strings: Vec<String>,
    pub stop_tokens: Vec<u32>,
    pub ignore_eos: bool,
    /// Scores each token, with this many alternatives.
    pub logprobs: Option<usize>,
    /// Puts the prompt, and its scores, in front of the output.
    pub echo: bool,
}
