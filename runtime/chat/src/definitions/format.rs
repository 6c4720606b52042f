//! How a family of models writes reasoning and tool calls. The output parser and the grammar of a call both follow it.

use serde::Deserialize;

use super::calls::{Calls, check_tags};
use super::pattern::Pattern;
use crate::effort::Effort;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChatFormat {
    version: u32,
    /// The file's path under `models/`.
    #[serde(skip)]
    pub path: String,
    /// The format applies to a chat template whose source holds all of these.
    pub template_has: Vec<String>,
    /// What other servers call their parsers of these calls, and of this reasoning.
    #[serde(default)]
    pub tool_call_parsers: Vec<String>,
    #[serde(default)]
    pub reasoning_parsers: Vec<String>,
    #[serde(default)]
    pub reasoning: Option<Tags>,
    #[serde(default)]
    pub content: Option<ContentTags>,
    pub calls: Calls,
    /// Tokens that end a turn, besides those that the checkpoint lists.
    #[serde(default)]
    pub end_tokens: Vec<String>,
    #[serde(default)]
    pub prompt: Prompting,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tags {
    pub open: String,
    pub close: String,
    /// The whitespace that follows `close` when a budget ends the reasoning.
    #[serde(default = "blank_line")]
    pub gap: String,
}

fn blank_line() -> String {
    "\n\n".into()
}

/// With these, a reply is a series of messages, and the start of each says whether it is reasoning, content or a call.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ContentTags {
    /// The parser accepts any of these, and the first starts a final answer.
    pub open: Vec<Pattern>,
    /// Stands between the content and a further message.
    pub close: String,
}

/// What the family's templates need of a conversation, beyond what the APIs promise.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prompting {
    /// Jinja that adds the tools to the system message, for a template that does not show them.
    pub tools: Option<String>,
    /// The template's own name for `enable_thinking`.
    pub thinking_variable: Option<String>,
    /// The efforts that the model knows, for a template that takes any word.
    pub efforts: Option<Vec<String>>,
    pub call_ids: Option<CallIds>,
    /// Roles have to alternate, and this is the assistant's message between a tool's result and the user's next one.
    pub alternate_with: Option<String>,
    /// A message with calls has no place for content, which joins its reasoning.
    pub preamble_as_reasoning: bool,
    /// The type of the content part that holds reasoning, for a template that has no field for it.
    pub reasoning_part: Option<String>,
}

/// Calls are numbered from 0 through the conversation, in place of the client's ids.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallIds {
    /// `{id}` is the number.
    pub pattern: Pattern,
    /// The number has at least this many digits.
    #[serde(default)]
    pub digits: u8,
}

impl ContentTags {
    pub fn answer(&self) -> String {
        self.open[0].write("", "")
    }

    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.open.iter().flat_map(Pattern::texts).chain([self.close.as_str()])
    }
}

impl ChatFormat {
    pub(super) fn check(&self) -> Result<(), String> {
        super::check_version(self.version)?;
        if let Some(Tags { open, close, gap }) = &self.reasoning {
            check_tags([open.as_str(), close])?;
            if !gap.trim().is_empty() {
                return Err("`reasoning.gap` must be whitespace".into());
            }
        }
        if let Some(ContentTags { open, close }) = &self.content {
            if open.is_empty() || open.iter().any(|pattern| pattern.names() > 0) {
                return Err("`content.open` must list at least one pattern, and none may have `{name}`".into());
            }
            check_tags(open.iter().map(Pattern::lead).chain([close.as_str()]))?;
        }
        let is_unknown = |word: &&String| Effort::LEVELS.iter().all(|(_, name)| name != word);
        if let Some(word) = self.prompt.efforts.iter().flatten().find(is_unknown) {
            return Err(format!("`prompt.efforts` has {word:?}; expected minimal, low, medium, high, xhigh or max"));
        }
        self.calls.check()
    }
}
