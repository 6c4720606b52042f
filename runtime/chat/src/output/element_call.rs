//! Reads one call that has an element for each argument, into JSON fragments.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::Value;

use super::header::after_pattern;
use super::schema::Types;
use super::{Match, Piece, after_tag};
use crate::definitions::{Arguments, Calls, Elements, Function, Syntax};

#[derive(Clone, Copy)]
pub struct ElementTags<'f> {
    calls: &'f Calls,
    function_close: &'f str,
    elements: &'f Elements,
}

impl<'f> ElementTags<'f> {
    pub fn of(calls: &'f Calls) -> Option<Self> {
        let Syntax::Named(Function { arguments: Arguments::Elements(elements), close, .. }) = &calls.syntax else {
            return None;
        };
        Some(ElementTags { calls, function_close: close.lead(), elements })
    }

    /// Matches the markup that may follow a function's header or an argument.
    pub fn after_value(self, text: &str) -> Match<&str> {
        let tags = self.elements.headers().map(|header| header.lead()).chain([self.function_close]);
        after_tag(text, &Vec::from_iter(tags))
    }

    /// The name in the argument's header that `text` starts with, the types that it states, and what follows it.
    fn after_header(self, text: &str) -> Match<(&str, Option<Types>, &str)> {
        let (header, json_header) = (&self.elements.header, self.elements.json_header.as_slice());
        let stated = |types| move |(key, rest)| Match::Yes((key, json_header.first().map(|_| types), rest));
        (after_pattern(header, text).and_then(stated(Types::default())))
            .or_else(|| after_pattern(json_header, text).and_then(stated(Types::ALL)))
    }
}

pub struct ElementCall {
    parameters: Arc<Value>,
    /// Whether a value may end without its closing tag.
    is_lenient: bool,
    keys: HashSet<String>,
    open: Option<Parameter>,
    /// The open value is still empty, and its header ended with a newline.
    at_line_start: bool,
}

enum Parameter {
    /// Sent as it is generated.
    Text,
    /// Its type is known only once it is whole.
    Typed(Types, String),
    Repeated,
}

impl ElementCall {
    pub fn new(parameters: Arc<Value>, is_lenient: bool) -> Self {
        ElementCall { parameters, is_lenient, keys: HashSet::new(), open: None, at_line_start: false }
    }

    /// Consumes what is decided from the front of `text`, and says whether the call is complete.
    /// `turn_ended` means that the model's end token follows `text`.
    pub fn read(&mut self, tags: ElementTags, text: &mut &str, turn_ended: bool, out: &mut Vec<Piece>) -> bool {
        loop {
            if self.open.is_some() {
                if !self.read_value(tags, text, turn_ended, out) {
                    return false;
                }
                continue;
            }
            let rest = text.trim_start();
            let closed = rest.strip_prefix(tags.function_close);
            if let Some(rest) = closed.or((turn_ended && rest.is_empty()).then_some("")) {
                *text = rest;
                out.extend([Piece::Arguments(if self.keys.is_empty() { "{}" } else { "}" }.into()), Piece::CallEnd]);
                return true;
            }
            match tags.after_header(rest) {
                Match::Yes((key, stated, value)) if !value.is_empty() => {
                    self.open = Some(self.open_parameter(key, stated, out));
                    self.at_line_start = tags.elements.own_lines && value.starts_with('\n');
                    *text = &value[usize::from(self.at_line_start)..];
                }
                _ => return false,
            }
        }
    }

    fn open_parameter(&mut self, key: &str, stated: Option<Types>, out: &mut Vec<Piece>) -> Parameter {
        let separator = if self.keys.is_empty() { "{" } else { ", " };
        if !self.keys.insert(key.into()) {
            return Parameter::Repeated;
        }
        let types = stated.or_else(|| Types::of_parameter(&self.parameters, key)).unwrap_or_default();
        let quote = if types.is_only_string() { "\"" } else { "" };
        out.push(Piece::Arguments(format!("{separator}{}: {quote}", Value::from(key))));
        if types.is_only_string() { Parameter::Text } else { Parameter::Typed(types, String::new()) }
    }

    /// Says whether the value ended.
    fn read_value(&mut self, tags: ElementTags, text: &mut &str, turn_ended: bool, out: &mut Vec<Piece>) -> bool {
        let at_line_start = |at: usize| if at == 0 { self.at_line_start } else { text[..at].ends_with('\n') };
        let mut ends =
            text.char_indices().map(|(at, _)| (at, self.value_end(tags, &text[at..], at_line_start(at), turn_ended)));
        let (end, found) = ends.find(|(_, found)| *found != Match::No).unwrap_or((text.len(), Match::Undecided));
        // The margin before the closing tag is markup.
        let value = text[..end].strip_suffix(tags.elements.margin()).unwrap_or(&text[..end]);
        self.at_line_start &= value.is_empty();
        match &mut self.open {
            Some(Parameter::Text) if !value.is_empty() => {
                let quoted = Value::from(value).to_string();
                out.push(Piece::Arguments(quoted[1..quoted.len() - 1].into()));
            }
            Some(Parameter::Typed(_, raw)) => raw.push_str(value),
            _ => {}
        }
        let Match::Yes(rest) = found else {
            *text = &text[value.len()..];
            return false;
        };
        *text = rest;
        match self.open.take() {
            Some(Parameter::Text) => out.push(Piece::Arguments("\"".into())),
            Some(Parameter::Typed(types, raw)) => out.push(Piece::Arguments(types.to_json(&raw))),
            _ => {}
        }
        true
    }

    /// The text after the value, if the value ends where `text` starts. Values are not escaped, so a closing tag counts
    /// only where the call's own markup goes on after it.
    fn value_end<'a>(&self, tags: ElementTags, text: &'a str, at_line_start: bool, turn_ended: bool) -> Match<&'a str> {
        // At the end of the turn, the start of a tag is text.
        let decided = |found: Match<&'a str>| if turn_ended && found == Match::Undecided { Match::No } else { found };
        let closed = after_tag(text, &[&tags.elements.close]).and_then(|rest| match rest.trim_start() {
            "" if turn_ended => Match::Yes(rest),
            next => tags.after_value(next).and_then(|_| Match::Yes(rest)),
        });
        if !self.is_lenient || !tags.elements.own_lines {
            return closed;
        }
        // Models forget the closing tag, before the next argument or before the end of the call.
        let next_argument = || match at_line_start {
            true => tags.after_header(text).and_then(|(key, ..)| {
                let is_awaited = !self.keys.contains(key) && Types::of_parameter(&self.parameters, key).is_some();
                if is_awaited { Match::Yes(text) } else { Match::No }
            }),
            false => Match::No,
        };
        let end_of_call = || {
            after_tag(text, &[tags.function_close]).and_then(|rest| match rest.trim_start() {
                "" if turn_ended => Match::Yes(text),
                next => (after_tag(next, tags.calls.close.as_slice()).or_else(|| after_tag(next, &tags.calls.open)))
                    .and_then(|_| Match::Yes(text)),
            })
        };
        closed.or_else(|| decided(next_argument())).or_else(end_of_call)
    }
}
