//! Reads generated text as it arrives: reasoning, content and tool calls.
//!
//! Everything here gives the same result however the text is cut into tokens. Text that may begin a tag or a stop
//! string is held back until the text after it decides.

mod brackets;
mod element_call;
mod header;
mod indent;
mod literal_call;
mod markdown;
mod parser;
mod schema;
mod stop;
mod tools;
mod utf8;

pub use header::holds_name;
pub use indent::IndentFilter;
pub use parser::Parser;
pub use schema::Types;
pub use stop::StopFilter;
pub use tools::{CallPlaces, Tools};
pub use utf8::Utf8Stream;

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    CallStart(String),
    /// A fragment of the open call's JSON, which is valid only once `CallEnd` follows.
    Arguments(String),
    CallEnd,
}

/// Whether text that is still growing starts with something.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Match<T> {
    Yes(T),
    No,
    Undecided,
}

impl<T> Match<T> {
    fn and_then<U>(self, next: impl FnOnce(T) -> Match<U>) -> Match<U> {
        match self {
            Match::Yes(found) => next(found),
            Match::No => Match::No,
            Match::Undecided => Match::Undecided,
        }
    }

    fn or_else(self, next: impl FnOnce() -> Match<T>) -> Match<T> {
        match self {
            Match::No => next(),
            found => found,
        }
    }
}

/// What follows whichever of `tags` starts `text`.
fn after_tag<'a>(text: &'a str, tags: &[impl AsRef<str>]) -> Match<&'a str> {
    match tags.iter().find_map(|tag| text.strip_prefix(tag.as_ref())) {
        Some(rest) => Match::Yes(rest),
        None if tags.iter().any(|tag| tag.as_ref().starts_with(text)) => Match::Undecided,
        None => Match::No,
    }
}
