//! Splits a chat model's output into reasoning, content and calls.

use std::sync::Arc;

use super::element_call::{ElementCall, ElementTags};
use super::header::{after_function_header, after_pattern};
use super::literal_call::LiteralCall;
use super::markdown::Markdown;
use super::tools::{CallPlaces, Tools};
use super::{Match, Piece, after_tag};
use crate::definitions::{Arguments, ChatFormat, ContentTags, Function, Syntax};

/// What follows the text seen so far.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    More,
    EndToken,
    /// The token limit.
    Nothing,
}

enum State {
    /// Nothing but whitespace has come of the reply, or of one of its messages, so the model may open its reasoning.
    Start,
    Text,
    Elements(ElementCall),
    Literal(LiteralCall),
    AfterCall,
    /// Calls inside the reasoning, which are real only if they end the turn.
    Trying(Box<Trial>),
}

/// The state that reads a call, the call's name if that is to be sent now, and the text left to read.
type Opening<'a> = (State, Option<&'a str>, &'a str);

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
    pub fn for_content(&self) -> Parser {
        Parser {
            state: if self.format.content.is_some() { State::Start } else { State::Text },
            is_verbatim: self.is_verbatim,
            ..Parser::new(self.format.clone(), false, self.tools.clone())
        }
    }

    /// Reads the start of the reply that the client wrote. Of that, only a call that it leaves open is returned.
    pub fn prefill(&mut self, text: &str, out: &mut Vec<Piece>) {
        let mut pieces = Vec::new();
        self.push(text, &mut pieces);
        if matches!(self.state, State::Elements(_)) {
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
        let Some(spelling) = str::from_utf8(spelling).ok().filter(|spelling| !spelling.is_empty()) else {
            return false;
        };
        let holds = |tag: &str| tag.contains(spelling);
        let reasoning = self.format.reasoning.as_ref();
        reasoning.is_some_and(|tags| match self.state {
            State::Start => holds(&tags.open),
            _ => self.reasoning && holds(&tags.close),
        }) || self.format.content.iter().flat_map(ContentTags::tags).any(holds)
            || self.tools.is_some() && self.format.calls.tags().into_iter().any(holds)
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
        self.cut_call |= matches!(self.state, State::Elements(_) | State::Literal(_));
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
            State::Start => return self.step_at_start(text, next, out),
            State::Text => return self.step_in_text(text, next, out),
            State::Elements(call) => {
                let tags = ElementTags::of(&self.format.calls);
                if !tags.is_some_and(|tags| call.read(tags, text, next == Next::EndToken, out)) {
                    return false;
                }
                self.state = State::AfterCall;
            }
            State::Literal(call) => {
                let offered = |name: &str| self.tools.as_ref().is_some_and(|tools| tools.offers(name));
                match call.read(text, &self.format.calls.syntax, offered) {
                    Match::Yes((calls, length)) => {
                        out.extend(calls);
                        *text = &text[length..];
                        self.state = State::AfterCall;
                    }
                    Match::Undecided if next == Next::More || call.is_tagged => return false,
                    _ => self.take_character(text, out),
                }
            }
            State::AfterCall => return self.step_after_call(text, next, out),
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

    fn step_at_start(&mut self, text: &mut &str, next: Next, out: &mut Vec<Piece>) -> bool {
        let (format, start) = (self.format.clone(), text.trim_start());
        match after_tag(start, format.reasoning.as_ref().map(|tags| &tags.open).as_slice()) {
            Match::Yes(rest) => {
                (*text, self.state) = (rest, State::Text);
                (self.reasoning, self.has_text, self.follows_call) = (true, false, false);
                return true;
            }
            Match::Undecided if next == Next::More || format.content.is_some() => return false,
            _ => {}
        }
        let Some(content) = &format.content else {
            self.state = State::Text;
            return true;
        };
        let as_content =
            || after_pattern(&content.open, start).and_then(|(_, rest)| Match::Yes((State::Text, None, rest)));
        match self.call_opening(start).or_else(as_content) {
            Match::Yes(opening) => self.open(opening, text, out),
            Match::No => self.state = State::Text,
            Match::Undecided => {
                self.cut_call |= next != Next::More && self.is_cut_call(start);
                return false;
            }
        }
        true
    }

    fn step_in_text(&mut self, text: &mut &str, next: Next, out: &mut Vec<Piece>) -> bool {
        if text.is_empty() {
            return false;
        }
        let has_messages = self.format.content.is_some();
        let close = match self.reasoning {
            true => self.format.reasoning.as_ref().map(|tags| &tags.close),
            false => self.format.content.as_ref().map(|tags| &tags.close),
        };
        match after_tag(text, close.as_slice()) {
            Match::Yes(rest) => {
                *text = rest;
                if self.reasoning {
                    *self = self.for_content();
                } else {
                    self.end_text();
                    self.state = State::Start;
                }
                return true;
            }
            // A reply may end between two messages. One character of their markup is more likely text.
            Match::Undecided if next == Next::More || has_messages && text.len() > 1 => return false,
            _ => {}
        }
        match if has_messages { Match::No } else { self.call_opening(text) } {
            Match::Yes(_) if self.reasoning => {
                let parser = self.for_content();
                let trial = Trial { parser, fed_bytes: 0, calls: Vec::new(), text_after: String::new() };
                self.state = State::Trying(Box::new(trial));
            }
            Match::Yes(opening) => self.open(opening, text, out),
            Match::Undecided if next == Next::More => return false,
            Match::Undecided if !self.reasoning && self.is_cut_call(text) => (*text, self.cut_call) = ("", true),
            _ => self.take_character(text, out),
        }
        true
    }

    /// Skips the markup that closes a call, and opens the next one of its group.
    fn step_after_call(&mut self, text: &mut &str, next: Next, out: &mut Vec<Piece>) -> bool {
        self.end_text();
        *text = text.trim_start();
        let (format, start) = (self.format.clone(), *text);
        let calls = &format.calls;
        let then = |state| move |rest| Match::Yes((state, None, rest));
        let mut found = after_tag(start, calls.close.as_slice()).and_then(then(State::Text));
        if let Syntax::Named(function) = &calls.syntax {
            let is_closed = matches!(function.arguments, Arguments::Elements(_)) || function.close.texts().count() == 0;
            let close = (!is_closed).then(|| function.close.clone());
            let separator = Some(calls.separator().trim()).filter(|mark| !mark.is_empty());
            found = found
                .or_else(|| after_pattern(close.as_slice(), start).and_then(|(_, rest)| then(State::AfterCall)(rest)))
                .or_else(|| after_tag(start, separator.as_slice()).and_then(then(State::AfterCall)));
            if calls.grouped && matches!(found, Match::No) {
                found = self.named_call(function, start, start, true);
                self.cut_call |= next != Next::More && matches!(found, Match::Undecided) && self.starts_header(start);
            }
        }
        match found {
            Match::Yes(opening) => self.open(opening, text, out),
            Match::No if !start.is_empty() => self.state = State::Text,
            _ => return false,
        }
        true
    }

    /// A call or another message follows the text so far.
    fn end_text(&mut self) {
        (self.follows_call, self.markdown) = (true, Markdown::default());
        self.spaces.clear();
    }

    fn open<'a>(&mut self, (state, name, rest): Opening<'a>, text: &mut &'a str, out: &mut Vec<Piece>) {
        out.extend(name.map(|name| Piece::CallStart(name.into())));
        (*text, self.state) = (rest, state);
    }

    fn call_opening<'a>(&self, text: &'a str) -> Match<Opening<'a>> {
        let Some(tools) = &self.tools else { return Match::No };
        let (calls, is_first) = (&self.format.calls, !self.reasoning && !self.has_text);
        let may_open = match tools.places {
            _ if calls.leading => is_first,
            CallPlaces::Anywhere => !self.markdown.opens_code() && (self.reasoning || !self.markdown.in_fence()),
            CallPlaces::Tagged => !self.reasoning,
            CallPlaces::Leading => is_first,
        };
        if !may_open {
            return Match::No;
        }
        let is_free = tools.places == CallPlaces::Anywhere;
        match &calls.syntax {
            Syntax::Named(function) => {
                let is_markup = function.header[0].lead().starts_with(|first: char| !first.is_alphanumeric());
                match after_tag(text, &calls.open) {
                    Match::No if is_free && is_markup && self.markdown.at_line_start() => {
                        self.named_call(function, text, text, false)
                    }
                    found => found.and_then(|rest| self.named_call(function, text, rest.trim_start(), !calls.leading)),
                }
            }
            Syntax::Json { bare, .. } => {
                LiteralCall::json_opening(text, &calls.open, is_first && is_free, is_first && *bare)
                    .and_then(|call| Match::Yes((State::Literal(call), None, text)))
            }
        }
    }

    /// The call that starts `text`, and whose header starts `header`. An untagged one must name an offered tool.
    fn named_call<'a>(
        &self,
        function: &Function,
        text: &'a str,
        header: &'a str,
        is_tagged: bool,
    ) -> Match<Opening<'a>> {
        let Some(tools) = &self.tools else { return Match::No };
        after_function_header(&function.header, header).and_then(|(name, body)| {
            if !is_tagged && !tools.offers(name) {
                return Match::No;
            }
            let arguments = body.trim_start();
            if let Some(tags) = ElementTags::of(&self.format.calls) {
                // A grammar leaves out no closing tag.
                let call = ElementCall::new(tools.parameters(name), tools.places == CallPlaces::Anywhere);
                return tags.after_value(arguments).and_then(|_| Match::Yes((State::Elements(call), Some(name), body)));
            }
            let bracket = if matches!(function.arguments, Arguments::Python) { "(" } else { "{" };
            let call = LiteralCall::named(name, text.len() - arguments.len(), is_tagged);
            after_tag(arguments, &[bracket]).and_then(|_| Match::Yes((State::Literal(call), None, text)))
        })
    }

    /// Whether an opening that the output ended in had gone far enough to be a call rather than a mention.
    fn is_cut_call(&self, text: &str) -> bool {
        let calls = &self.format.calls;
        !calls.leading
            && matches!(after_tag(text, &calls.open), Match::Yes(rest) if self.starts_header(rest.trim_start()))
    }

    fn starts_header(&self, text: &str) -> bool {
        let (Syntax::Named(function), Some(tools)) = (&self.format.calls.syntax, &self.tools) else { return false };
        function.header.iter().any(|header| match header.lead() {
            "" => tools.may_start(text),
            lead => text.starts_with(lead),
        })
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
