//! A scan from an opening bracket to its partner, which resumes as the text grows.

use super::{Match, after_tag};
use crate::python::AFTER_RAW_TEXT;

const QUOTES: [&str; 4] = ["\"\"\"", "'''", "\"", "'"];

pub struct Brackets {
    scanned: usize,
    depth: usize,
    /// The quote that opened the string being read.
    quote: Option<String>,
}

impl Brackets {
    /// The opening bracket is at `start`.
    pub fn new(start: usize) -> Self {
        Brackets { scanned: start, depth: 0, quote: None }
    }

    /// The offset after the closing bracket, once it has come. A string between two of `raw_quote` has no escapes.
    pub fn end(&mut self, text: &str, raw_quote: Option<&str>) -> Option<usize> {
        loop {
            let rest = &text[self.scanned..];
            let character = rest.chars().next()?;
            let at_quote = |quote: &str| after_tag(rest, &[quote]).and_then(|_| Match::Yes(quote.len()));
            let found = match self.quote.as_deref() {
                Some(quote) if Some(quote) == raw_quote => at_quote(quote).and_then(|length| {
                    after_tag(rest[length..].trim_start(), &AFTER_RAW_TEXT).and_then(|_| Match::Yes(length))
                }),
                Some(_) if character == '\\' => {
                    self.scanned += 1 + rest[1..].chars().next()?.len_utf8();
                    continue;
                }
                Some(quote) => at_quote(quote),
                None => {
                    raw_quote.into_iter().chain(QUOTES).fold(Match::No, |found, next| found.or_else(|| at_quote(next)))
                }
            };
            self.scanned += match found {
                Match::Undecided => return None,
                Match::Yes(length) => {
                    self.quote = self.quote.is_none().then(|| rest[..length].into());
                    length
                }
                Match::No => character.len_utf8(),
            };
            match character {
                _ if self.quote.is_some() || found != Match::No => {}
                '[' | '{' | '(' => self.depth += 1,
                ']' | '}' | ')' => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if self.depth == 0 {
                return Some(self.scanned);
            }
        }
    }
}
