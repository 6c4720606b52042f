//! The lengths of a chat prompt at which later prompts are likely to leave it, and so where snapshots go.

use super::Prompter;
use crate::conversation::{Conversation, Role};

/// A snapshot is large, so a history gets one in this many tokens, and a long one no more than `HISTORY_SNAPSHOTS`.
const SPACING_TOKENS: usize = 4096;
const HISTORY_SNAPSHOTS: usize = 8;
/// A shorter system turn is cheaper to compute again than to keep.
const MIN_SYSTEM_TOKENS: usize = 256;
/// The most tokens from the tag that opens the reasoning to the end of a prompt, which empty reasoning takes.
const THINK_BLOCK_TOKENS: usize = 6;
/// Enough of the system text to find it in the prompt.
const SYSTEM_TEXT_BYTES: usize = 48;

impl Prompter {
    /// The ends of the tools and of the system turn, and the headers of some replies: the coming one, the first whose
    /// reasoning is shown, and one now and then. Each header was the end of an earlier prompt, so a turn takes only one
    /// new snapshot. The tag that opens its reasoning is left out, because that changes once the reasoning is dropped.
    pub fn branch_points(&self, conversation: &Conversation, tokens: &[u32]) -> Vec<usize> {
        let think = self
            .renderer
            .as_ref()
            .and_then(|(renderer, _)| self.tokenizer.first_of_tag(&renderer.reasoning_tags()?.open));
        let mut tail = tokens.len().saturating_sub(THINK_BLOCK_TOKENS)..tokens.len();
        let last = tail.find(|&at| Some(tokens[at]) == think).unwrap_or(tokens.len().saturating_sub(1));
        let is_end = |token: &u32| self.tokenizer.end_tokens.contains(token);
        let (Some(first_end), Some(last_end)) =
            (tokens.iter().position(is_end), tokens[..last].iter().rposition(is_end))
        else {
            return vec![last];
        };
        let mut points = Vec::from_iter(self.system_text_start(conversation, &tokens[..first_end]));
        points.push(first_end + 1);
        points.retain(|&point| point >= MIN_SYSTEM_TOKENS);

        let header = &tokens[last_end..last];
        let headers = (0..last_end).filter(|&at| tokens[at..].starts_with(header)).map(|at| at + header.len());
        let spacing = (tokens.len() / HISTORY_SNAPSHOTS).next_power_of_two().max(SPACING_TOKENS);
        let (mut before, mut has_reasoned) = (0, false);
        for point in headers {
            let reasons = Some(tokens[point]) == think;
            if point / spacing > before / spacing || reasons && !has_reasoned {
                points.push(point);
            }
            (before, has_reasoned) = (point, has_reasoned || reasons);
        }
        points.push(last);
        points
    }

    /// The tokens of the first turn that come before the system message's own text, which tools may fill.
    fn system_text_start(&self, conversation: &Conversation, turn: &[u32]) -> Option<usize> {
        let text = conversation.messages.first().filter(|first| first.role == Role::System)?.content.trim().as_bytes();
        let opening = text.get(..SYSTEM_TEXT_BYTES.min(text.len()).max(1))?;
        let printed: Vec<u8> = turn.iter().flat_map(|&token| self.tokenizer.bytes(token)).copied().collect();
        let mut bytes_left = printed.windows(opening.len()).position(|window| window == opening)?;
        turn.iter().position(|&token| {
            bytes_left.checked_sub(self.tokenizer.bytes(token).len()).map(|left| bytes_left = left).is_none()
        })
    }
}
