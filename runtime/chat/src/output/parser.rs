//! Splits a chat model's output into reasoning, content and calls.

use std::sync::Arc;

use super::json_call::JsonCall;
use super::markdown::Markdown;
use super::tools::{CallPlaces, Tools};
use super::xml_call::{XmlCall, XmlTags};
use super::{Match, Piece, after_tag};
use crate::definitions::{ChatFormat, Syntax};

/// What follows the text seen so far.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    More,
    EndToken,
    /// The token limit.
    Nothing,
}

enum State {
    /// Nothing but whitespace has come, so the model may still open its reasoning.
    Start,
    Text,
    Xml(XmlCall),
    Json(JsonCall),
    AfterCall,
    /// Calls inside the reasoning, which are real only if they end the turn.
    Trying(Box<Trial>),
}

/// Reads on as though the reasoning had ended, without consuming anything.
struct Trial {
    parser: Parser,
    fed_bytes: usize,
    calls: Vec<Piece>,
    text_after: String,
}

pub struct Parser {
    /// The content keeps the newlines at its start.
    pub is_verbatim: bool,
    format: Arc<ChatFormat>,
    tools: Option<Arc<Tools>>,
    state: State,
    undecided: String,
    reasoning: bool,
    markdown: Markdown,
    /// Whitespace that is dropped if a call or the end of the reasoning comes next.
    spaces: String,
    /// Whether this section, the reasoning or the content, has any text yet.
    has_text: bool,
    follows_call: bool,
    cut_call: bool,
    /// How much of `undecided` the client wrote, which is not sent back if it turns out to be text.
    muted_bytes: usize,
}

impl Parser {
    /// `reasoning` says that the prompt has opened the reasoning. If it has not, the model may.
    pub fn new(format: Arc<ChatFormat>, reasoning: bool, tools: Option<Arc<Tools>>) -> Self {
        Parser {
            is_verbatim: false,
            format,
            tools,
            state: if reasoning { State::Text } else { State::Start },
            undecided: String::new(),
            reasoning,
            markdown: Markdown::default(),
            spaces: String::new(),
            has_text: false,
            follows_call: false,
            cut_call: false,
            muted_bytes: 0,
        }
    }

    /// A parser for the content that follows the reasoning.
    fn for_content(&self) -> Parser {
        Parser {
            state: State::Text,
            is_verbatim: self.is_verbatim,
            ..Parser::new(self.format.clone(), false, self.tools.clone())
        }
    }

    /// Reads the start of the reply that the client wrote. Of that, only a call that it leaves open is returned.
    pub fn prefill(&mut self, text: &str, out: &mut Vec<Piece>) {
        let mut pieces = Vec::new();
        self.push(text, &mut pieces);
        if matches!(self.state, State::Xml(_)) {
            let start = pieces.iter().rposition(|piece| matches!(piece, Piece::CallStart(_)));
            out.extend(pieces.drain(start.unwrap_or(pieces.len())..));
        } else {
            self.muted_bytes = self.undecided.len();
        }
        self.spaces.clear();
    }

    /// Gives up the text that is held back, because a control token follows it. Returns false, and does nothing,
    /// inside the reasoning or a call.
    pub fn release_content(&mut self, out: &mut Vec<Piece>) -> bool {
        let in_content = !self.reasoning && matches!(self.state, State::Start | State::Text | State::AfterCall);
        if in_content {
            self.finish(true, out);
        }
        in_content
    }

    pub fn is_reasoning(&self) -> bool {
        self.reasoning
    }

    /// Whether the reasoning has reached something that may be a call.
    pub fn is_trying_call(&self) -> bool {
        matches!(self.state, State::Trying(_))
    }

    /// Whether a special token, which otherwise prints nothing, is markup that this parser must see.
    pub fn reads_tag(&self, spelling: &[u8]) -> bool {
        let is = |tag: &String| tag.as_bytes() == spelling;
        let reasoning = self.format.reasoning.as_ref();
        reasoning.is_some_and(|tags| match self.state {
            State::Start => is(&tags.open),
            _ => self.reasoning && is(&tags.close),
        }) || self.tools.is_some() && self.format.calls.tags().any(is)
    }

    /// Whether the output ended inside a call.
    pub fn cut_call(&self) -> bool {
        self.cut_call
    }

    pub fn push(&mut self, text: &str, out: &mut Vec<Piece>) {
        self.undecided.push_str(text);
        self.advance(Next::More, out);
    }

    pub fn finish(&mut self, by_end_token: bool, out: &mut Vec<Piece>) {
        self.advance(if by_end_token { Next::EndToken } else { Next::Nothing }, out);
        self.cut_call |= matches!(self.state, State::Xml(_) | State::Json(_));
        if !self.reasoning && !self.cut_call && !self.spaces.is_empty() {
            out.push(Piece::Content(std::mem::take(&mut self.spaces)));
        }
    }

    fn advance(&mut self, next: Next, out: &mut Vec<Piece>) {
        let mut undecided = std::mem::take(&mut self.undecided);
        let mut text = undecided.as_str();
        let mut length = text.len();
        while self.step(&mut text, next, out) {
            self.muted_bytes = self.muted_bytes.saturating_sub(std::mem::replace(&mut length, text.len()) - text.len());
        }
        undecided.drain(..undecided.len() - text.len());
        self.undecided = undecided;
    }

    /// Decides something about the front of `text`, or returns false.
    fn step(&mut self, text: &mut &str, next: Next, out: &mut Vec<Piece>) -> bool {
        match &mut self.state {
            State::Start => {
                let open = self.format.reasoning.as_ref().map(|tags| &tags.open);
                match after_tag(text.trim_start(), open.as_slice()) {
                    Match::Yes(rest) => (*text, self.reasoning) = (rest, true),
                    Match::Undecided if next == Next::More => return false,
                    _ => {}
                }
                self.state = State::Text;
            }
            State::Text => return self.step_in_text(text, next, out),
            State::Xml(call) => {
                let tags = XmlTags::of(&self.format.calls);
                if !tags.is_some_and(|tags| call.read(tags, text, next == Next::EndToken, out)) {
                    return false;
                }
                self.state = State::AfterCall;
            }
            State::Json(call) => {
                let offered = |name: &str| self.tools.as_ref().is_some_and(|tools| tools.offers(name));
                match call.read(text, &self.format.calls.syntax, offered) {
                    Match::Yes((calls, length)) => {
                        out.extend(calls);
                        *text = &text[length..];
                        self.state = State::AfterCall;
                    }
                    Match::Undecided if next == Next::More || call.is_tagged() => return false,
                    _ => self.take_character(text, out),
                }
            }
            State::AfterCall => {
                (self.follows_call, self.markdown) = (true, Markdown::default());
                self.spaces.clear();
                *text = text.trim_start();
                match after_tag(text, self.format.calls.close.as_slice()) {
                    Match::Yes(rest) => *text = rest,
                    Match::No if !text.is_empty() => {}
                    _ => return false,
                }
                self.state = State::Text;
            }
            State::Trying(trial) => {
                match trial.read(text, next, self.format.reasoning.as_ref().map_or("", |tags| &tags.close)) {
                    Match::Yes(calls) => {
                        out.extend(calls);
                        (*text, self.reasoning, self.state) = ("", false, State::AfterCall);
                    }
                    Match::No => self.take_character(text, out),
                    Match::Undecided => return false,
                }
            }
        }
        true
    }

    fn step_in_text(&mut self, text: &mut &str, next: Next, out: &mut Vec<Piece>) -> bool {
        if text.is_empty() {
            return false;
        }
        if let Some(tags) = self.format.reasoning.as_ref().filter(|_| self.reasoning) {
            match after_tag(text, &[&tags.close]) {
                Match::Yes(rest) => {
                    *text = rest;
                    *self = self.for_content();
                    return true;
                }
                Match::Undecided if next == Next::More => return false,
                _ => {}
            }
        }
        match self.call_opening(text) {
            Match::Yes(_) if self.reasoning => {
                let parser = self.for_content();
                let trial = Trial { parser, fed_bytes: 0, calls: Vec::new(), text_after: String::new() };
                self.state = State::Trying(Box::new(trial));
            }
            Match::Yes((state, name, rest)) => {
                out.extend(name.map(|name| Piece::CallStart(name.into())));
                (*text, self.state) = (rest, state);
            }
            Match::Undecided if next == Next::More => return false,
            Match::Undecided
                if !self.reasoning && XmlTags::of(&self.format.calls).is_some_and(|tags| tags.is_cut_call(text)) =>
            {
                (*text, self.cut_call) = ("", true)
            }
            _ => self.take_character(text, out),
        }
        true
    }

    /// The state that reads the call which `text` opens, its name if that is known, and the text left to read.
    fn call_opening<'a>(&self, text: &'a str) -> Match<(State, Option<&'a str>, &'a str)> {
        let Some(tools) = &self.tools else { return Match::No };
        let may_open = match tools.places {
            CallPlaces::Anywhere => !self.markdown.after_backtick() && (self.reasoning || !self.markdown.in_fence()),
            CallPlaces::Tagged => !self.reasoning,
            CallPlaces::Leading => !self.reasoning && !self.has_text,
        };
        if !may_open {
            return Match::No;
        }
        let (calls, is_free) = (&self.format.calls, tools.places == CallPlaces::Anywhere);
        match &calls.syntax {
            Syntax::Xml { function, parameter } => {
                let allow_untagged = |name: &str| is_free && self.markdown.at_line_start() && tools.offers(name);
                XmlTags { calls, function, parameter }.opening(text, allow_untagged).and_then(|(name, rest)| {
                    let call = XmlCall::new(tools.parameters(name), !tools.is_constrained(name));
                    Match::Yes((State::Xml(call), Some(name), rest))
                })
            }
            Syntax::Json { bare, .. } => {
                let is_first = !self.reasoning && !self.has_text;
                JsonCall::opening(text, &calls.open, is_first && is_free, is_first && *bare)
                    .and_then(|call| Match::Yes((State::Json(call), None, text)))
            }
        }
    }

    /// The first character of `text` is plain text.
    fn take_character(&mut self, text: &mut &str, out: &mut Vec<Piece>) {
        self.state = State::Text;
        let Some(character) = text.chars().next() else { return };
        *text = &text[character.len_utf8()..];
        self.markdown.push(character);
        if self.muted_bytes > 0 {
            self.has_text |= !character.is_whitespace();
            return;
        }
        if character.is_whitespace() && (self.reasoning || !self.is_verbatim) {
            let leading = !self.has_text && self.spaces.is_empty() && (self.reasoning || character == '\n');
            if leading || self.follows_call {
                return;
            }
            if self.reasoning || self.tools.is_some() {
                return self.spaces.push(character);
            }
        }
        if std::mem::take(&mut self.follows_call) && self.has_text {
            self.spaces.push_str("\n\n");
        }
        self.has_text = true;
        let mut piece = std::mem::take(&mut self.spaces);
        piece.push(character);
        match (out.last_mut(), self.reasoning) {
            (Some(Piece::Reasoning(last)), true) | (Some(Piece::Content(last)), false) => last.push_str(&piece),
            (_, true) => out.push(Piece::Reasoning(piece)),
            (_, false) => out.push(Piece::Content(piece)),
        }
    }
}

impl Trial {
    fn read(&mut self, text: &str, next: Next, reasoning_close: &str) -> Match<Vec<Piece>> {
        let mut pieces = Vec::new();
        self.parser.push(&text[self.fed_bytes..], &mut pieces);
        self.fed_bytes = text.len();
        if next != Next::More {
            self.parser.finish(next == Next::EndToken, &mut pieces);
        }
        for piece in pieces {
            match piece {
                Piece::Content(text) => self.text_after.push_str(&text),
                // A call after the reasoning has closed replaces those drafted inside it.
                _ if !self.text_after.is_empty() => return Match::No,
                call => self.calls.push(call),
            }
        }
        let after = self.text_after.trim_end();
        match next {
            Next::More if reasoning_close.starts_with(after) => Match::Undecided,
            Next::EndToken if !self.parser.cut_call && ["", reasoning_close].contains(&after) => {
                Match::Yes(std::mem::take(&mut self.calls))
            }
            _ => Match::No,
        }
    }
}
