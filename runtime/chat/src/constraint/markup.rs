//! Writes a chat format's markup into a grammar. A control token matches no text, so it has to be named by its id.

use llguidance::derivre::RegexAst::{self, Concat};

use super::grammar::{Grammar, Symbol, any_text, literal, regex};
use crate::definitions::{ChatFormat, ContentTags, Part, Pattern};
use crate::tokenizer::Tokenizer;

/// The control tokens that a format's tags hold, with their spellings.
pub struct Markup<'t>(Vec<(&'t str, u32)>);

impl<'t> Markup<'t> {
    pub fn new(format: &ChatFormat, tokenizer: &'t Tokenizer) -> Self {
        let mut tags = format.calls.tags();
        tags.extend(format.content.iter().flat_map(ContentTags::tags));
        Markup(
            tokenizer.control_tokens().filter(|(spelling, _)| tags.iter().any(|tag| tag.contains(spelling))).collect(),
        )
    }

    pub fn token(&self, spelling: &str) -> Option<u32> {
        self.0.iter().find(|control| control.0 == spelling).map(|control| control.1)
    }

    /// The text before the first control token, and that token with the text after it.
    fn split<'a>(&self, text: &'a str) -> (&'a str, Option<(u32, &'a str)>) {
        let found = self.0.iter().filter_map(|&(spelling, token)| Some((text.find(spelling)?, spelling.len(), token)));
        match found.min_by_key(|&(at, length, _)| (at, std::cmp::Reverse(length))) {
            Some((at, length, token)) => (&text[..at], Some((token, &text[at + length..]))),
            None => (text, None),
        }
    }

    pub fn text(&self, grammar: &mut Grammar, text: &str) -> Symbol {
        let (plain, control) = self.split(text);
        let plain = grammar.text(plain);
        let Some((token, rest)) = control else { return plain };
        let symbols = [plain, grammar.token(token), self.text(grammar, rest)];
        grammar.sequence(symbols)
    }

    /// Raw text has no closing quote, so the markup that ends it has to be part of its lexeme.
    pub fn raw_then(&self, grammar: &mut Grammar, raw: RegexAst, end: &str) -> Symbol {
        let (plain, _) = self.split(end);
        let symbols = [grammar.lexeme(Concat(vec![raw, literal(plain)])), self.text(grammar, &end[plain.len()..])];
        grammar.sequence(symbols)
    }

    /// Any text up to the first `tag`, be that spelled out or made of control tokens.
    pub fn text_until(&self, grammar: &mut Grammar, tag: &str) -> Symbol {
        let mut ways = vec![vec![grammar.lazy_lexeme(Concat(vec![any_text(), literal(tag)]))]];
        ways.extend(self.split(tag).1.map(|_| vec![self.raw_then(grammar, any_text(), tag)]));
        grammar.rule(ways)
    }

    /// Without a `name`, the model chooses one.
    pub fn pattern(&self, grammar: &mut Grammar, pattern: &Pattern, name: Option<&str>) -> Symbol {
        let (mut symbols, mut text) = (Vec::new(), String::new());
        for (at, part) in pattern.0.iter().enumerate() {
            let chosen = match (part, name) {
                (Part::Id, _) => regex("[a-zA-Z0-9]{1,16}"),
                (Part::Name, None) => {
                    let end = Pattern(pattern.0[at + 1..].to_vec()).lead().chars().next().unwrap_or('\n');
                    regex(&format!(r"[^\n\x{{{:x}}}]{{1,64}}", u32::from(end)))
                }
                _ => {
                    text += &Pattern(vec![part.clone()]).write(name.unwrap_or_default(), "");
                    continue;
                }
            };
            symbols.extend([self.text(grammar, &std::mem::take(&mut text)), grammar.lexeme(chosen)]);
        }
        symbols.push(self.text(grammar, &text));
        grammar.sequence(symbols)
    }
}
