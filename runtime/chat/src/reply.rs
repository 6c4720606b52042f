//! A reply as it grows. Whole and streamed responses are both written from it, so they cannot disagree.

use sinter_engine::Logprobs;

use crate::ids;
use crate::output::Piece;

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { name: String },
}

#[derive(Clone, Debug)]
pub struct Block {
    pub kind: Kind,
    /// Each API puts its own prefix before it.
    pub id: String,
    /// For a call, the JSON of its arguments.
    pub text: String,
    /// False for a call until its arguments close. One that stays so was cut off, and must not be run.
    pub usable: bool,
}

pub struct Score {
    pub token: u32,
    /// The first token of a prompt has none.
    pub logprobs: Option<Logprobs>,
    /// The characters printed before this token.
    pub offset: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Ending {
    #[default]
    EndOfTurn,
    StopString(String),
    Calls,
    /// The request's limit was reached, or a call was left unfinished.
    Length,
    ContextFull,
}

impl Ending {
    pub fn is_cut_off(&self) -> bool {
        matches!(self, Ending::Length | Ending::ContextFull)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Includes `cached_tokens`.
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// Includes `reasoning_tokens`, and the end token.
    pub completion_tokens: usize,
    pub reasoning_tokens: usize,
}

/// A change to the block with this index. One block closes before the next opens.
#[derive(Debug)]
pub enum Update {
    Open(usize),
    Delta(usize, String),
    Close(usize),
}

#[derive(Default)]
pub struct Reply {
    /// Its place among the choices of its request.
    pub choice: usize,
    pub blocks: Vec<Block>,
    pub scores: Vec<Score>,
    pub usage: Usage,
    pub ending: Ending,
    last_is_open: bool,
    updates: Vec<Update>,
}

impl Reply {
    pub(crate) fn add(&mut self, piece: Piece) {
        match piece {
            Piece::Reasoning(text) => self.add_text(Kind::Reasoning, text),
            Piece::Content(text) => self.add_text(Kind::Text, text),
            Piece::CallStart(name) => self.open(Kind::Call { name }),
            Piece::Arguments(text) => self.extend(text),
            Piece::CallEnd => {
                if let Some(call) = self.blocks.last_mut() {
                    call.usable = true;
                }
                self.close();
            }
        }
    }

    pub(crate) fn close(&mut self) {
        if std::mem::take(&mut self.last_is_open) {
            self.updates.push(Update::Close(self.blocks.len() - 1));
        }
    }

    pub fn take_updates(&mut self) -> Vec<Update> {
        std::mem::take(&mut self.updates)
    }

    pub fn joined(&self, kind: &Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| block.text.as_str()).collect()
    }

    pub fn usable_blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(|block| block.usable)
    }

    pub fn has_calls(&self) -> bool {
        self.usable_blocks().any(|block| matches!(block.kind, Kind::Call { .. }))
    }

    fn add_text(&mut self, kind: Kind, text: String) {
        if text.is_empty() {
            return;
        }
        if !self.last_is_open || self.blocks.last().is_some_and(|block| block.kind != kind) {
            self.open(kind);
        }
        self.extend(text);
    }

    fn open(&mut self, kind: Kind) {
        self.close();
        self.updates.push(Update::Open(self.blocks.len()));
        let usable = !matches!(kind, Kind::Call { .. });
        self.blocks.push(Block { kind, id: ids::unique(""), text: String::new(), usable });
        self.last_is_open = true;
    }

    fn extend(&mut self, text: String) {
        if let Some(block) = self.blocks.last_mut() {
            block.text.push_str(&text);
            self.updates.push(Update::Delta(self.blocks.len() - 1, text));
        }
    }
}
