//! Keeps users' text from becoming control tokens.
//!
//! Before the template runs, every spelling of a control token in the request is broken by an invisible mark.
//! The tokenizer then finds only the template's own control tokens, and removes the marks from the text between them.

use serde_json::Value;

/// Unicode reserves both for a program's internal use. A request that holds them anyway gets them back intact.
const BREAK: char = '\u{FDD0}';
const ESCAPE: char = '\u{FDD1}';
pub const MARKS: [char; 2] = [BREAK, ESCAPE];

/// No shielded text holds this, so it can mark a place in a rendered template.
pub const CURSOR: &str = "\u{FDD1}2";

/// Applied in order, these replacements undo `Shield::text`.
pub const RESTORE: [(&str, &str); 3] = [("\u{FDD0}", ""), ("\u{FDD1}0", "\u{FDD0}"), ("\u{FDD1}1", "\u{FDD1}")];

#[derive(Clone)]
pub struct Shield {
    /// Sorted, as is `endings`, which holds every proper suffix of a spelling.
    spellings: Vec<String>,
    endings: Vec<String>,
    longest: usize,
    first_bytes: [bool; 256],
}

impl Shield {
    pub fn new(mut spellings: Vec<String>) -> Self {
        spellings.retain(|spelling| spelling.chars().count() > 1);
        spellings.sort();
        spellings.dedup();
        let mut first_bytes = [false; 256];
        let mut endings = Vec::new();
        for spelling in &spellings {
            first_bytes[usize::from(spelling.as_bytes()[0])] = true;
            endings.extend(spelling.char_indices().skip(1).map(|(at, _)| spelling[at..].to_owned()));
        }
        endings.sort();
        endings.dedup();
        let longest = spellings.iter().map(String::len).max().unwrap_or(0);
        Shield { spellings, endings, longest, first_bytes }
    }

    pub fn with(&self, more: impl IntoIterator<Item = String>) -> Shield {
        Shield::new(self.spellings.iter().cloned().chain(more).collect())
    }

    /// Also breaks a part of a spelling at either end, which the text that the template puts beside it could complete.
    pub fn text(&self, text: &str) -> String {
        let start = text.len() - text.trim_start_matches(crate::python::is_space).len();
        let end = text.trim_end_matches(crate::python::is_space).len().max(start);
        let mut shielded = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            if at == start && self.starts_with_one_of(&self.endings, &text[at..]) {
                shielded.push(BREAK);
            }
            match character {
                BREAK => shielded.extend([ESCAPE, '0']),
                ESCAPE => shielded.extend([ESCAPE, '1']),
                _ => shielded.push(character),
            }
            if self.first_bytes[usize::from(text.as_bytes()[at])] && at < end && self.may_spell(&text[at..end]) {
                shielded.push(BREAK);
            }
        }
        shielded
    }

    pub fn json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(map) => map.iter().map(|(key, item)| (self.text(key), self.json(item))).collect(),
            _ => value.clone(),
        }
    }

    /// Whether `text` starts with a spelling, or is the start of one.
    fn may_spell(&self, text: &str) -> bool {
        let next = self.spellings.partition_point(|spelling| spelling.as_str() < text);
        self.spellings.get(next).is_some_and(|spelling| spelling.starts_with(text))
            || self.starts_with_one_of(&self.spellings, text)
    }

    fn starts_with_one_of(&self, sorted: &[String], text: &str) -> bool {
        let mut text = &text[..text.floor_char_boundary(self.longest)];
        // The nearest entry that sorts at or before the text is a prefix of it, or bounds how long one can be.
        while let Some(nearest) = sorted[..sorted.partition_point(|entry| entry.as_str() <= text)].last() {
            if text.starts_with(nearest.as_str()) {
                return true;
            }
            let shared = text.bytes().zip(nearest.bytes()).take_while(|(a, b)| a == b).count();
            text = &text[..text.floor_char_boundary(shared)];
        }
        false
    }
}

/// The text as the user wrote it.
pub fn restore(shielded: &str) -> String {
    RESTORE.iter().fold(shielded.to_owned(), |text, (mark, original)| text.replace(mark, original))
}
