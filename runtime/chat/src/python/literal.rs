//! Reads a value that a model wrote as JSON, as a Python literal, or as a mixture of the two.

use serde_json::Value;

const MAX_DEPTH: usize = 64;
/// A raw string has no escapes, so its quote closes it only before one of these.
pub const AFTER_RAW_TEXT: [&str; 4] = [",", ":", "]", "}"];
/// The regular expression of the keys that need no quotes.
pub const BARE_KEY: &str = r#"[^\s"'<>,:=(){}\[\]]+"#;

pub fn is_bare_key(key: &str) -> bool {
    !key.is_empty()
        && !key.contains(|character: char| character.is_whitespace() || "\"'<>,:=(){}[]".contains(character))
}

#[derive(Debug, PartialEq)]
pub enum Literal {
    /// The JSON text of a number, a boolean or null. A number keeps its digits, since it may fit no machine type.
    Scalar(String),
    Text(String),
    List(Vec<Literal>),
    Map(Vec<(String, Literal)>),
}

impl Literal {
    pub fn parse(text: &str) -> Option<Literal> {
        Literal::parse_with(text, None)
    }

    /// With `raw_quote`, a string may be raw text between two of it, and keys may be bare.
    pub fn parse_with(mut text: &str, raw_quote: Option<&str>) -> Option<Literal> {
        read(&mut text, 0, raw_quote).filter(|_| text.trim().is_empty())
    }

    /// Reads `(key=value, ...)` as a map.
    pub fn parse_keywords(mut text: &str) -> Option<Literal> {
        text.starts_with('(').then_some(())?;
        let keyword = |text: &mut &str| Some((read_key(text, '=', None)?, read(text, 1, None)?));
        read_items(&mut text, ')', keyword).filter(|_| text.trim().is_empty()).map(Literal::Map)
    }

    pub fn get(&self, key: &str) -> Option<&Literal> {
        let Literal::Map(entries) = self else { return None };
        entries.iter().find(|entry| entry.0 == key).map(|entry| &entry.1)
    }

    /// Spaced as templates print JSON.
    pub fn to_json(&self) -> String {
        let entry = |(key, value): &(String, Literal)| format!("{}: {}", Value::from(key.as_str()), value.to_json());
        match self {
            Literal::Scalar(json) => json.clone(),
            Literal::Text(text) => Value::from(text.as_str()).to_string(),
            Literal::List(items) => format!("[{}]", Vec::from_iter(items.iter().map(Literal::to_json)).join(", ")),
            Literal::Map(entries) => format!("{{{}}}", Vec::from_iter(entries.iter().map(entry)).join(", ")),
        }
    }
}

fn read(text: &mut &str, depth: usize, raw_quote: Option<&str>) -> Option<Literal> {
    if depth > MAX_DEPTH {
        return None;
    }
    let item = |text: &mut &str| read(text, depth + 1, raw_quote);
    let entry = |text: &mut &str| {
        if raw_quote.is_some() {
            return Some((read_key(text, ':', raw_quote)?, item(text)?));
        }
        let (Literal::Text(key) | Literal::Scalar(key)) = item(text)? else { return None };
        skip(text, ':').then_some(())?;
        Some((key, item(text)?))
    };
    *text = text.trim_start();
    if let Some(quote) = raw_quote.filter(|quote| text.starts_with(quote)) {
        return read_raw_text(text, quote).map(Literal::Text);
    }
    match text.chars().next()? {
        '[' => read_items(text, ']', item).map(Literal::List),
        '(' => read_items(text, ')', item).map(Literal::List),
        '{' => read_items(text, '}', entry).map(Literal::Map),
        quote @ ('"' | '\'') => read_text(text, quote).map(Literal::Text),
        _ => read_scalar(text).map(Literal::Scalar),
    }
}

/// A key, bare or in quotes, and the `mark` after it.
fn read_key(text: &mut &str, mark: char, raw_quote: Option<&str>) -> Option<String> {
    *text = text.trim_start();
    let key = match (raw_quote.filter(|quote| text.starts_with(quote)), text.chars().next()?) {
        (Some(quote), _) => read_raw_text(text, quote)?,
        (None, quote @ ('"' | '\'')) => read_text(text, quote)?,
        _ => {
            // Templates print a key with spaces or colons in it bare too, so it ends where a string or a
            // collection begins. Before a number, a second colon may as well be part of a text that lacks its quotes.
            let (ends, first) = (text.find([',', '{', '}', '[', '<']).unwrap_or(text.len()), text.find(mark)?);
            let starts_value = |at: &usize| {
                let rest = text[at + 1..].trim_start();
                rest.starts_with(['"', '\'', '[', '{']) || raw_quote.is_some_and(|quote| rest.starts_with(quote))
            };
            let end = text[..ends].match_indices(mark).map(|(at, _)| at).find(starts_value).filter(|_| mark == ':');
            let (key, rest) = text.split_at(end.unwrap_or(first));
            *text = rest;
            key.split([' ', mark])
                .filter(|word| !word.is_empty())
                .map(is_bare_key)
                .min()?
                .then(|| key.trim_end().into())?
        }
    };
    skip(text, mark).then_some(key)
}

fn read_raw_text(text: &mut &str, quote: &str) -> Option<String> {
    let body = &text[quote.len()..];
    let closes = |rest: &str| AFTER_RAW_TEXT.iter().any(|mark| rest.trim_start().starts_with(mark));
    let end = body.char_indices().map(|(at, _)| at).find(|&at| body[at..].strip_prefix(quote).is_some_and(closes))?;
    *text = &body[end + quote.len()..];
    Some(body[..end].into())
}

/// Skips whitespace, and then `mark` if it is next.
fn skip(text: &mut &str, mark: char) -> bool {
    text.trim_start().strip_prefix(mark).map(|rest| *text = rest).is_some()
}

/// `text` starts at the opening bracket. A comma may follow the last item.
fn read_items<T>(text: &mut &str, close: char, item: impl Fn(&mut &str) -> Option<T>) -> Option<Vec<T>> {
    *text = &text[1..];
    let mut items = Vec::new();
    while !skip(text, close) {
        items.push(item(text)?);
        if !skip(text, ',') {
            return skip(text, close).then_some(items);
        }
    }
    Some(items)
}

fn read_scalar(text: &mut &str) -> Option<String> {
    let end = text.find(|next: char| !next.is_ascii_alphanumeric() && !"+-.".contains(next)).unwrap_or(text.len());
    let (word, rest) = text.split_at(end);
    *text = rest;
    match word {
        "True" | "true" => Some("true".into()),
        "False" | "false" => Some("false".into()),
        "None" | "null" => Some("null".into()),
        number => number.parse::<serde_json::Number>().ok().map(|_| number.into()),
    }
}

fn read_text(text: &mut &str, quote: char) -> Option<String> {
    let triple = quote.to_string().repeat(3);
    let delimiter = if text.starts_with(&triple) { &triple[..] } else { &triple[..1] };
    let (mut characters, mut found) = (text[delimiter.len()..].chars(), String::new());
    while !characters.as_str().starts_with(delimiter) {
        match characters.next()? {
            '\\' => read_escape(&mut characters, &mut found)?,
            character => found.push(character),
        }
    }
    *text = &characters.as_str()[delimiter.len()..];
    Some(found)
}

fn read_escape(characters: &mut std::str::Chars, found: &mut String) -> Option<()> {
    let hex = |characters: &mut std::str::Chars, digits: usize| {
        (0..digits).try_fold(0, |code, _| Some(code << 4 | characters.next()?.to_digit(16)?))
    };
    let character = match characters.next()? {
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'b' => '\x08',
        'f' => '\x0c',
        'x' => char::from_u32(hex(characters, 2)?)?,
        'U' => char::from_u32(hex(characters, 8)?)?,
        'u' => match hex(characters, 4)? {
            high @ 0xD800..0xDC00 => {
                *characters = characters.as_str().strip_prefix("\\u")?.chars();
                char::decode_utf16([high as u16, hex(characters, 4)? as u16]).next()?.ok()?
            }
            code => char::from_u32(code)?,
        },
        same @ ('\\' | '"' | '\'' | '/') => same,
        // Python keeps the backslash of an escape that it does not know, as in a regular expression.
        other => {
            found.push('\\');
            other
        }
    };
    found.push(character);
    Some(())
}
