//! Rewrites a template's source where MiniJinja would read it differently from Python's Jinja.

use super::queues::{self, Tag};

/// The filter that stands for Python's `%`, which formats strings as well as dividing numbers.
pub const PERCENT: &str = "python_percent";

/// Turns every line end into `\n`, `generation` blocks into plain ones, and `a % b` into `a|python_percent(b)`.
pub fn translate(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (mut rest, mut out, mut is_raw) = (source.as_str(), String::new(), false);
    let mut tags = Vec::new();
    while let Some(at) = rest.find('{') {
        let close = match rest[at..].get(..2) {
            Some("{%") if !is_raw || first_word(&rest[at + 2..]) == "endraw" => "%}",
            Some("{{") if !is_raw => "}}",
            Some("{#") if !is_raw => "#}",
            _ => "",
        };
        let (text, after) = rest.split_at(at + close.len().max(1));
        out += text;
        let words = match close {
            "" => Vec::new(),
            "#}" => Vec::from_iter(after.split(close).next()),
            _ => words_until(after, close),
        };
        rest = &after[words.iter().map(|word| word.len()).sum::<usize>()..];
        tags.extend((close != "#}").then(|| Tag { start: out.len(), words: words.clone() }));
        match (close, first_word(after)) {
            // These tags mark the assistant's text for training, and print nothing themselves.
            ("%}", "generation") => out += &words.concat().replace("generation", "with"),
            ("%}", "endgeneration") => out += &words.concat().replace("endgeneration", "endwith"),
            ("%}", word @ ("raw" | "endraw")) => {
                is_raw = word == "raw";
                out += &words.concat();
            }
            _ => write_code(&words, &mut out),
        }
    }
    queues::rewrite(&mut out, &tags);
    out + rest
}

fn first_word(code: &str) -> &str {
    let code = code.trim_start_matches(['-', '+']).trim_start();
    &code[..code.find(|next| !is_name(next)).unwrap_or(code.len())]
}

fn is_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Splits code into names, strings and single characters, up to the end of its tag.
fn words_until<'a>(mut code: &'a str, close: &str) -> Vec<&'a str> {
    let (mut words, mut depth) = (Vec::new(), 0_usize);
    while let Some(first) = code.chars().next().filter(|_| depth > 0 || !code.starts_with(close)) {
        let length = match first {
            '"' | '\'' => {
                let mut escaped = true;
                let is_end = |next| {
                    !std::mem::replace(&mut escaped, false) && {
                        escaped = next == '\\';
                        next == first
                    }
                };
                code.find(is_end).map_or(code.len(), |end| end + 1)
            }
            _ if is_name(first) => code.find(|next| !is_name(next)).unwrap_or(code.len()),
            _ => first.len_utf8(),
        };
        depth = (depth + usize::from(first == '{')).saturating_sub(usize::from(first == '}'));
        words.push(&code[..length]);
        code = &code[length..];
    }
    words
}

/// A filter binds tighter than `%` does, so a `%` after a product or a sign, which is arithmetic, stays as it is.
fn write_code(words: &[&str], out: &mut String) {
    let (mut operand_ends, mut is_arithmetic, mut outer) = (Vec::new(), false, Vec::new());
    for (at, &word) in words.iter().enumerate() {
        match word {
            "(" | "[" | "{" => outer.push(std::mem::take(&mut is_arithmetic)),
            ")" | "]" | "}" => is_arithmetic = outer.pop().unwrap_or(false),
            "*" | "/" | "-" => is_arithmetic = at > 0,
            "+" | "~" | "," | ":" | "=" | "<" | ">" | "if" | "else" | "and" | "or" | "in" => is_arithmetic = false,
            _ => {}
        }
        match operand_end(words, at + 1).filter(|_| word == "%" && !is_arithmetic) {
            Some(end) => {
                *out += &format!("|{PERCENT}(");
                operand_ends.push(end);
            }
            None => *out += word,
        }
        while operand_ends.pop_if(|end| *end == at + 1).is_some() {
            out.push(')');
        }
    }
}

/// Where the operand that starts at `at` ends: a value with its attributes, subscripts, calls and filters.
fn operand_end(words: &[&str], mut at: usize) -> Option<usize> {
    if words.get(at.checked_sub(1)?) != Some(&"%") {
        return None;
    }
    let (mut end, mut depth, mut wants_value) = (None, 0_usize, true);
    while let Some(&word) = words.get(at) {
        at += 1;
        match word {
            _ if word.trim().is_empty() => continue,
            "(" | "[" | "{" => depth += 1,
            ")" | "]" | "}" if depth > 0 => (depth, wants_value) = (depth - 1, false),
            _ if depth > 0 => {}
            "." | "|" => wants_value = true,
            "*" if words.get(at) == Some(&"*") => return None,
            _ if wants_value && word.starts_with(|first| is_name(first) || "\"'".contains(first)) => {
                wants_value = false
            }
            _ => break,
        }
        end = Some(at);
    }
    end
}
