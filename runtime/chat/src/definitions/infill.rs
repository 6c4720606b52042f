//! The tokens with which a family of models was trained to fill in the middle of a file.

use serde::Deserialize;

/// It applies to a tokenizer that has `prefix`, `suffix` and `middle` among its added tokens.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InfillTokens {
    pub(super) version: u32,
    /// These come before the text ahead of the gap, the text behind it, and the gap's own.
    pub prefix: String,
    pub suffix: String,
    #[serde(default)]
    pub middle: Option<String>,
    #[serde(default)]
    pub suffix_first: bool,
    /// These come before the name of the repository, and of each file, if the tokenizer has them.
    #[serde(default)]
    pub repository: Option<String>,
    #[serde(default)]
    pub file: Option<String>,
    /// Further tokens that end the gap's text, as all of the above do.
    #[serde(default)]
    pub end_tokens: Vec<String>,
}

impl InfillTokens {
    pub fn required(&self) -> impl Iterator<Item = &String> {
        [&self.prefix, &self.suffix].into_iter().chain(&self.middle)
    }

    pub fn all(&self) -> impl Iterator<Item = &String> {
        self.required().chain(&self.repository).chain(&self.file).chain(&self.end_tokens)
    }
}
