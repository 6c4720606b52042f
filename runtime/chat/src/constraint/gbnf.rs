//! Reads a grammar in GBNF.
//!
//! GBNF has no lexer, and llguidance's is greedy: with longer lexemes, `[a-z]+ "s"` would match nothing. So every
//! lexeme here is one character.

use std::collections::HashMap;

use super::grammar::{Grammar, Symbol, regex};
use crate::error::quoted;

const MAX_DEPTH: usize = 64;
const START: &str = "root";
const DEFINES: &str = "::=";

/// Returns the start symbol.
pub fn read(source: &str, grammar: &mut Grammar) -> Result<Symbol, String> {
    let source = source.trim_start_matches('\u{feff}');
    let mut reader = Reader { rest: source, grammar, rules: HashMap::new(), classes: HashMap::new() };
    reader.rules().map_err(|cause| {
        let line = source[..source.len() - reader.rest.len()].matches('\n').count() + 1;
        format!("line {line}: {cause}")
    })?;
    let undefined = reader.rules.iter().filter(|(_, rule)| !rule.is_defined).map(|(name, _)| name).min();
    match (undefined, reader.rules.get(START)) {
        (Some(name), _) => Err(format!("the rule {} is not defined", quoted(name))),
        (None, None) => Err(format!("it has no rule `{START}`")),
        (None, Some(rule)) => Ok(rule.symbol),
    }
}

struct Rule {
    symbol: Symbol,
    is_defined: bool,
}

struct Reader<'a, 'g, 'c> {
    rest: &'a str,
    grammar: &'g mut Grammar<'c>,
    rules: HashMap<&'a str, Rule>,
    /// By their regular expressions.
    classes: HashMap<String, Symbol>,
}

impl<'a> Reader<'a, '_, '_> {
    fn rules(&mut self) -> Result<(), String> {
        while self.peek().is_some() {
            let name = self.name();
            if name.is_empty() || !self.eat(DEFINES) {
                return Err(format!("expected `name {DEFINES} ...`, as GBNF writes a rule"));
            }
            if std::mem::replace(&mut self.rule(name).is_defined, true) {
                return Err(format!("the rule {} is defined twice", quoted(name)));
            }
            let (symbol, alternatives) = (self.rule(name).symbol, self.alternatives(0)?);
            self.grammar.define(symbol, alternatives);
        }
        Ok(())
    }

    fn rule(&mut self, name: &'a str) -> &mut Rule {
        self.rules.entry(name).or_insert_with(|| Rule { symbol: self.grammar.rule(Vec::new()), is_defined: false })
    }

    /// Skips whitespace and comments.
    fn peek(&mut self) -> Option<char> {
        while let Some(comment) = self.rest.trim_start().strip_prefix('#') {
            self.rest = comment.trim_start_matches(|next| !matches!(next, '\n' | '\r'));
        }
        self.rest = self.rest.trim_start();
        self.rest.chars().next()
    }

    fn eat(&mut self, mark: &str) -> bool {
        self.peek();
        self.eat_adjacent(mark)
    }

    fn eat_adjacent(&mut self, mark: &str) -> bool {
        self.rest.strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }

    fn name(&mut self) -> &'a str {
        self.peek();
        let after = self.rest.trim_start_matches(|next: char| next.is_ascii_alphanumeric() || "-_".contains(next));
        let name = &self.rest[..self.rest.len() - after.len()];
        self.rest = after;
        name
    }

    fn alternatives(&mut self, depth: usize) -> Result<Vec<Vec<Symbol>>, String> {
        if depth > MAX_DEPTH {
            return Err(format!("parentheses are nested more than {MAX_DEPTH} deep"));
        }
        let mut alternatives = Vec::new();
        while alternatives.is_empty() || self.eat("|") {
            let mut symbols = Vec::new();
            while let Some(mut item) = self.item(depth)? {
                while let Some((min, max)) = self.repetition()? {
                    item = self.grammar.repeat(item, min, max);
                    self.grammar.spend(1)?;
                }
                symbols.push(item);
            }
            alternatives.push(symbols);
        }
        Ok(alternatives)
    }

    /// `None` at the end of an alternative.
    fn item(&mut self, depth: usize) -> Result<Option<Symbol>, String> {
        self.grammar.spend(1)?;
        let Some(first) = self.peek().filter(|next| !"|)".contains(*next)) else { return Ok(None) };
        let before = self.rest;
        self.rest = &before[first.len_utf8()..];
        Ok(Some(match first {
            '"' => {
                let mut symbols = Vec::new();
                while !self.eat_adjacent("\"") {
                    let character = self.character()?;
                    symbols.push(self.grammar.text(character.encode_utf8(&mut [0; 4])));
                }
                self.grammar.sequence(symbols)
            }
            '[' => self.class()?,
            '.' => self.one_of("(?s:.)".into())?,
            '(' => {
                let alternatives = self.alternatives(depth + 1)?;
                if !self.eat(")") {
                    return Err("a parenthesis is not closed".into());
                }
                self.grammar.rule(alternatives)
            }
            '<' | '!' => return Err("tokens cannot be named; write text in quotes".into()),
            _ => {
                self.rest = before;
                let name = self.name();
                if name.is_empty() {
                    return Err(format!("unexpected {}", quoted(&first.to_string())));
                }
                if self.eat(DEFINES) {
                    self.rest = before;
                    return Ok(None);
                }
                self.rule(name).symbol
            }
        }))
    }

    fn repetition(&mut self) -> Result<Option<(usize, Option<usize>)>, String> {
        let marks = [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))];
        if let Some((_, counts)) = marks.into_iter().find(|(mark, _)| self.eat(mark)) {
            return Ok(Some(counts));
        }
        if !self.eat("{") {
            return Ok(None);
        }
        let malformed = "expected `{m}`, `{m,}` or `{m,n}`, with m at most n";
        let count = |digits: &str| digits.parse::<u32>().map(|count| count as usize).map_err(|_| malformed);
        let min = count(self.name())?;
        let max = match self.eat(",") {
            true => Some(self.name()).filter(|digits| !digits.is_empty()).map(count).transpose()?,
            false => Some(min),
        };
        if self.eat("}") && max.is_none_or(|max| min <= max) { Ok(Some((min, max))) } else { Err(malformed.into()) }
    }

    /// What follows `[`.
    fn class(&mut self) -> Result<Symbol, String> {
        let (negation, mut ranges) = (if self.eat_adjacent("^") { "^" } else { "" }, String::new());
        while !self.eat_adjacent("]") {
            let low = self.character()?;
            let high = if !self.rest.starts_with("-]") && self.eat_adjacent("-") { self.character()? } else { low };
            if high < low {
                return Err("a range of characters ends before its start".into());
            }
            ranges += &format!(r"\x{{{:x}}}-\x{{{:x}}}", u32::from(low), u32::from(high));
        }
        match (negation, ranges.is_empty()) {
            ("", true) => Ok(self.grammar.rule(Vec::new())),
            (_, true) => self.one_of("(?s:.)".into()),
            _ => self.one_of(format!("[{negation}{ranges}]")),
        }
    }

    fn one_of(&mut self, class: String) -> Result<Symbol, String> {
        if let Some(&known) = self.classes.get(&class) {
            return Ok(known);
        }
        let characters = regex(&class);
        let symbol = match self.grammar.can_match(&characters)? {
            true => self.grammar.lexeme(characters),
            false => self.grammar.rule(Vec::new()),
        };
        Ok(*self.classes.entry(class).or_insert(symbol))
    }

    /// One character of a string or a class, which may be escaped.
    fn character(&mut self) -> Result<char, String> {
        let mut characters = self.rest.chars();
        let mut next = || characters.next().ok_or("a string or a class is not closed");
        let found = match next()? {
            '\\' => match next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                kind @ ('x' | 'u' | 'U') => {
                    let digits = if kind == 'x' {
                        2
                    } else if kind == 'u' {
                        4
                    } else {
                        8
                    };
                    let code = (0..digits).try_fold(0, |code, _| Some(code << 4 | next().ok()?.to_digit(16)?));
                    code.and_then(char::from_u32).ok_or("an escape does not give a character")?
                }
                mark if mark.is_ascii_punctuation() => mark,
                other => return Err(format!("the escape {} is unknown", quoted(&format!("\\{other}")))),
            },
            plain => plain,
        };
        self.rest = characters.as_str();
        Ok(found)
    }
}
