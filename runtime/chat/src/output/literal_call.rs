//! Reads calls that end in a bracket: arguments after a header, or JSON such as `{"name": ..., "arguments": ...}`.
//!
//! The keys come in any order and the text may turn out not to be a call, so nothing is sent until the bracket closes.

use super::brackets::Brackets;
use super::{Match, Piece, after_tag};
use crate::definitions::{Arguments, Function, Syntax};
use crate::python::Literal;

/// Models mix these up, whichever one their template shows.
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

pub struct LiteralCall {
    /// The name that the header gave, if the format has one.
    name: Option<String>,
    /// Where the opening bracket is, in bytes from the start of the call.
    start: usize,
    brackets: Brackets,
    pub is_tagged: bool,
}

impl LiteralCall {
    pub fn named(name: &str, start: usize, is_tagged: bool) -> LiteralCall {
        LiteralCall { name: Some(name.into()), start, brackets: Brackets::new(start), is_tagged }
    }

    /// The two flags say whether a list of calls, and a single one, may come without a tag here.
    pub fn json_opening(text: &str, tags: &[String], untagged_list: bool, untagged_call: bool) -> Match<LiteralCall> {
        let tagged = after_tag(text, tags)
            .and_then(|rest| after_tag(rest.trim_start(), &["[", "{"]).and_then(|_| Match::Yes(rest.trim_start())));
        let json = tagged.or_else(|| match text.strip_prefix('[') {
            Some(rest) if untagged_list => after_tag(rest.trim_start(), &["{"]).and_then(|_| Match::Yes(text)),
            None if untagged_call && text.starts_with('{') => Match::Yes(text),
            _ => Match::No,
        });
        json.and_then(|json| {
            let start = text.len() - json.len();
            Match::Yes(LiteralCall { name: None, start, brackets: Brackets::new(start), is_tagged: start > 0 })
        })
    }

    /// The calls and their length in `text`, which starts at the tag. Untagged ones must name offered tools.
    pub fn read(&mut self, text: &str, syntax: &Syntax, offered: impl Fn(&str) -> bool) -> Match<(Vec<Piece>, usize)> {
        let raw_quote = match syntax {
            Syntax::Named(Function { arguments: Arguments::Quoted { quote, .. }, .. }) => Some(quote.as_str()),
            _ => None,
        };
        let Some(end) = self.brackets.end(text, raw_quote) else { return Match::Undecided };
        let literal = &text[self.start..end];
        let calls = match syntax {
            Syntax::Json { arguments_key, .. } => self.json_calls(literal, arguments_key, offered),
            Syntax::Named(function) => {
                let arguments = match function.arguments {
                    Arguments::Python => Literal::parse_keywords(literal),
                    _ => Literal::parse_with(literal, raw_quote),
                };
                self.name.as_ref().zip(arguments).map(|(name, arguments)| pieces(name, arguments.to_json()).into())
            }
        };
        calls.map_or(Match::No, |calls| Match::Yes((calls, end)))
    }

    fn json_calls(&self, json: &str, arguments_key: &str, offered: impl Fn(&str) -> bool) -> Option<Vec<Piece>> {
        let (calls, is_list) = match Literal::parse(json)? {
            Literal::List(calls) => (calls, true),
            call => (vec![call], false),
        };
        let mut found = Vec::new();
        for call in &calls {
            let Literal::Text(name) = call.get("name")? else { return None };
            let arguments = [arguments_key].into_iter().chain(ARGUMENT_KEYS).find_map(|key| call.get(key));
            // A lone object with a `name` and nothing else of a call is more likely an answer.
            if name.is_empty() || !self.is_tagged && !(offered(name) && (is_list || arguments.is_some())) {
                return None;
            }
            let arguments = match arguments {
                None => "{}".into(),
                Some(Literal::Scalar(null)) if null == "null" => "{}".into(),
                Some(map @ Literal::Map(_)) => map.to_json(),
                Some(Literal::Text(text)) => {
                    Literal::parse(text).filter(|map| matches!(map, Literal::Map(_)))?.to_json()
                }
                Some(_) => return None,
            };
            found.extend(pieces(name, arguments));
        }
        (!found.is_empty()).then_some(found)
    }
}

fn pieces(name: &str, arguments: String) -> [Piece; 3] {
    [Piece::CallStart(name.into()), Piece::Arguments(arguments), Piece::CallEnd]
}
