//! The way from a request to token ids.

mod branches;
pub(crate) mod calls;
mod habits;
mod history;
mod images;
mod infill;
mod memo;
mod render;

use std::sync::Arc;

use images::{Images, Refusals};
use memo::TokenMemo;
use render::Shields;
pub use render::{Handover, Renderer};
use serde_json::{Map, Value};
use sinter_engine::PlacedImage;

use crate::conversation::{Attachment, Conversation, Message, Role, tidy};
use crate::definitions::InfillTokens;
use crate::error::RequestError;
use crate::job::{Infill, Input};
use crate::tokenizer::Tokenizer;

/// Tokenising takes many times a text's size in memory, so only images may fill the rest of a request.
const MAX_TEXT_BYTES: usize = 8 << 20;
/// About twice what prose and code take.
const SUSPICIOUS_BYTES_PER_TOKEN: usize = 8;
const SLICE_BYTES: usize = 64 << 10;

pub struct Prompter {
    tokenizer: Arc<Tokenizer>,
    renderer: Option<(Renderer, Shields)>,
    /// What a chat starts with, even if its template leaves it out.
    pub(crate) chat_start: Vec<u32>,
    infill: Option<InfillTokens>,
    memo: TokenMemo,
    pub images: Images,
}

#[derive(Default)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub images: Vec<PlacedImage>,
    pub handover: Handover,
    /// The lengths at which later prompts are likely to leave this one.
    pub branch_points: Vec<usize>,
}

impl Prompter {
    pub fn new(tokenizer: Arc<Tokenizer>, renderer: Option<Renderer>, infill: &[InfillTokens]) -> Prompter {
        let applies = |tokens: &&InfillTokens| tokens.required().all(|token| tokenizer.added_id(token).is_some());
        let infill = infill.iter().rfind(applies).cloned();
        let renderer = renderer.map(|renderer| {
            let shields = renderer.shields(&tokenizer.shield, tokenizer.added_spellings());
            (renderer, shields)
        });
        Prompter { tokenizer, renderer, chat_start: Vec::new(), infill, memo: TokenMemo::new(), images: Images::new() }
    }

    pub fn has_template(&self) -> bool {
        self.renderer.is_some()
    }

    pub fn has_foreign_calls(&self) -> bool {
        self.renderer.as_ref().is_some_and(|(renderer, _)| renderer.has_foreign_calls())
    }

    pub fn set_template_defaults(&mut self, variables: &Map<String, Value>) -> Result<(), RequestError> {
        self.renderer.as_mut().ok_or_else(no_template)?.0.set_defaults(variables)
    }

    /// With `context_tokens`, a prompt that is far too long is refused without being tokenised to its end. Without
    /// it, images get their tokens but are not decoded.
    pub fn prompt(&self, input: &Input, context_tokens: Option<usize>) -> Result<Prompt, RequestError> {
        let tokens = match input {
            Input::Tokens(tokens) => tokens.clone(),
            Input::Text { text, add_special_tokens } => {
                encode_within(text, context_tokens, |text| self.tokenizer.encode(text, *add_special_tokens))?
            }
            Input::Infill(gap) => return self.infill_prompt(gap, context_tokens),
            Input::Chat(conversation) => return self.chat_prompt(conversation, context_tokens),
        };
        Ok(Prompt { tokens, ..Prompt::default() })
    }

    pub fn infill_end_tokens(&self) -> impl Iterator<Item = u32> {
        self.infill.iter().flat_map(InfillTokens::all).filter_map(|token| self.tokenizer.added_id(token))
    }

    fn infill_prompt(&self, gap: &Infill, context_tokens: Option<usize>) -> Result<Prompt, RequestError> {
        let unable = "this model cannot fill in the middle: its tokenizer has none of the tokens in chat/infill/";
        let spellings = self.infill.as_ref().ok_or_else(|| RequestError::invalid(unable))?;
        let text = infill::render(gap, spellings, &self.tokenizer);
        let mut tokens = self.tokenizer.leading_tokens().map_err(RequestError::internal)?;
        tokens.extend(encode_within(&text, context_tokens, |text| self.tokenizer.encode_shielded(text))?);
        // An editor sends the same other files with every keystroke.
        let sides = [&spellings.prefix, &spellings.suffix].map(|token| self.tokenizer.added_id(token));
        let files_end = tokens.iter().position(|&token| sides.contains(&Some(token))).filter(|_| !gap.files.is_empty());
        Ok(Prompt { tokens, branch_points: Vec::from_iter(files_end), ..Prompt::default() })
    }

    fn chat_prompt(&self, conversation: &Conversation, context_tokens: Option<usize>) -> Result<Prompt, RequestError> {
        let (renderer, shields) = self.renderer.as_ref().ok_or_else(no_template)?;
        let mut messages = history::reshape(tidy(&conversation.messages, renderer.reasoning_tags()), &renderer.format);
        let mut refusals = self.images.refusals(&attachments(&messages))?;
        // An image shows that it is damaged only when it is read, and then the prompt is rendered again without it.
        loop {
            leave_out(conversation, &mut messages, std::mem::take(&mut refusals))?;
            let (text, handover) = renderer.render(conversation, &messages, shields)?;
            let mut tokens = encode_within(&text, context_tokens, |text| self.encode_rendered(text, context_tokens))?;
            if !tokens.starts_with(&self.chat_start) {
                tokens.splice(..0, self.chat_start.iter().copied());
            }
            let (attachments, room) = (attachments(&messages), context_tokens.unwrap_or(0));
            let limits = self.images.limits.get().cloned().flatten().filter(|_| !attachments.is_empty());
            let images = limits.map(|limits| self.images.place(&mut tokens, &attachments, limits, room, &mut refusals));
            let images = images.transpose()?.unwrap_or_default();
            if refusals.is_empty() {
                return Ok(Prompt { tokens, images, handover, branch_points: Vec::new() });
            }
        }
    }

    /// Works a message at a time, so that those of earlier turns are already known.
    pub fn encode_rendered(&self, text: &str, context_tokens: Option<usize>) -> Result<Vec<u32>, String> {
        let spellings = self.tokenizer.end_tokens.iter().filter_map(|&token| self.tokenizer.separator(token));
        let mut cuts: Vec<_> = spellings.flat_map(|spelling| text.match_indices(spelling).map(|(at, _)| at)).collect();
        cuts.extend([0, text.len()]);
        cuts.sort_unstable();
        cuts.dedup();
        let mut tokens = Vec::new();
        for message in cuts.windows(2).map(|ends| &text[ends[0]..ends[1]]) {
            let room = context_tokens.unwrap_or(usize::MAX).saturating_sub(tokens.len());
            tokens.extend_from_slice(&self.memo.tokens(message, room, || self.tokenizer.encode_shielded(message))?);
        }
        Ok(tokens)
    }
}

fn attachments(messages: &[Message]) -> Vec<Attachment> {
    messages.iter().flat_map(|message| &message.attachments).cloned().collect()
}

/// An agent sends its history again for ever, so refusing a part of it would end the conversation. The model is told
/// that the part was left out instead. Only the last question of a conversation without tools gets the error.
fn leave_out(
    conversation: &Conversation,
    messages: &mut [Message],
    mut refusals: Refusals,
) -> Result<(), RequestError> {
    let last = messages.iter().rposition(|message| message.role != Role::Assistant);
    let is_question =
        |at: &usize| messages[*at].role == Role::User && (*at == 0 || messages[at - 1].role != Role::Tool);
    if let Some(question) = last.filter(is_question).filter(|_| conversation.tools.is_empty()) {
        let earlier = messages[..question].iter().map(|message| message.attachments.len()).sum::<usize>();
        if let Some((_, error)) = refusals.range(earlier..).next() {
            return Err(error.clone());
        }
    }
    if let Some(latest) = refusals.values().next_back() {
        tracing::warn!(parts = refusals.len(), latest = ?latest.for_log(), "left out of the prompt");
    }
    let mut indices = 0..;
    for message in messages.iter_mut().filter(|message| !message.attachments.is_empty()) {
        message.leave_out(|_| indices.next().is_some_and(|index| refusals.remove(&index).is_some()));
    }
    Ok(())
}

/// Counts a suspiciously long text in slices first. The cuts add a few tokens, so only twice the context is proof.
fn encode_within(
    text: &str,
    context_tokens: Option<usize>,
    encode: impl Fn(&str) -> Result<Vec<u32>, String>,
) -> Result<Vec<u32>, RequestError> {
    let encode =
        |text| encode(text).map_err(|cause| RequestError::invalid(format!("the prompt cannot be tokenised: {cause}")));
    if let Some(context) = context_tokens.filter(|context| text.len() / SUSPICIOUS_BYTES_PER_TOKEN > *context) {
        let (mut rest, mut counted) = (text, 0);
        while rest.len() > SLICE_BYTES {
            let (slice, after) = rest.split_at(rest.floor_char_boundary(SLICE_BYTES));
            (rest, counted) = (after, counted + encode(slice)?.len());
            if counted > 2 * context {
                let mut error = RequestError::too_long(counted, context.saturating_sub(1));
                error.message += "; the rest of it was not counted";
                return Err(error);
            }
        }
    }
    if text.len() > MAX_TEXT_BYTES {
        return Err(RequestError::invalid(format!(
            "the prompt's text is over the limit of {} MiB",
            MAX_TEXT_BYTES >> 20
        )));
    }
    encode(text)
}

fn no_template() -> RequestError {
    RequestError::invalid("this model has no chat template; start it with --chat-template FILE")
}
