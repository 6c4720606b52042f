//! Matches a chat format's patterns against text that is still growing.

use super::{Match, after_tag};
use crate::definitions::{Part, Pattern};

/// The most text that one place in a pattern takes, and so the most that it holds back.
const MAX_PLACE_BYTES: usize = 256;

/// The name in the first of `patterns` that `text` starts with, and what follows that pattern.
pub fn after_pattern<'a>(patterns: &[Pattern], text: &'a str) -> Match<(&'a str, &'a str)> {
    first_match(patterns, text, &['\n'])
}

/// The same for a function's header. The APIs allow no `<` in a tool's name.
pub fn after_function_header<'a>(patterns: &[Pattern], text: &'a str) -> Match<(&'a str, &'a str)> {
    first_match(patterns, text, &['\n', '<'])
}

/// Whether the name is read back from a header that is written with it.
pub fn holds_name(pattern: &Pattern, name: &str) -> bool {
    let header = pattern.write(name, "0") + "\n.";
    matches!(after_parts(&pattern.0, &header, &['\n']), Match::Yes((read, _)) if read == name)
}

fn first_match<'a>(patterns: &[Pattern], text: &'a str, name_ends: &[char]) -> Match<(&'a str, &'a str)> {
    patterns.iter().fold(Match::No, |found, pattern| found.or_else(|| after_parts(&pattern.0, text, name_ends)))
}

fn after_parts<'a>(parts: &[Part], text: &'a str, name_ends: &[char]) -> Match<(&'a str, &'a str)> {
    let Some((part, later)) = parts.split_first() else { return Match::Yes(("", text)) };
    let go_on = |at: usize| after_parts(later, &text[at..], name_ends);
    let place = || text.char_indices().take_while(|(at, _)| *at <= MAX_PLACE_BYTES);
    let unended = || if text.len() > MAX_PLACE_BYTES { Match::No } else { Match::Undecided };
    let until = |ends: &dyn Fn(char) -> bool| match place().find(|(_, character)| ends(*character)) {
        Some((at, _)) => Match::Yes(at),
        None => unended(),
    };
    match part {
        Part::Text(tag) => after_tag(text, &[tag]).and_then(|_| go_on(tag.len())),
        Part::Gap => until(&|character| !character.is_whitespace()).and_then(go_on),
        Part::Id => until(&|character| !character.is_ascii_alphanumeric()).and_then(go_on),
        Part::Name => {
            let ends = |character: char| match later.first() {
                Some(Part::Text(next)) => next.starts_with(character) || name_ends.contains(&character),
                _ => character.is_whitespace() || "<({".contains(character),
            };
            until(&ends).and_then(|end| match end {
                0 => Match::No,
                _ => go_on(end).and_then(|(_, rest)| Match::Yes((&text[..end], rest))),
            })
        }
        Part::Any => {
            let mut tries = place().map(|(at, character)| (go_on(at), character));
            match tries.find(|(found, character)| *found != Match::No || *character == '\n') {
                Some((found, _)) => found,
                None => unended().and_then(|_| Match::No),
            }
        }
    }
}
