//! What a request demands of its reply's content, and the grammar of that.

use llguidance::derivre::RegexAst::{self, Concat};
use llguidance::regex_to_lark;

use super::grammar::{Grammar, Symbol, any_text, containing, literal, regex};
use super::json::{JsonWriter, Notation};
use super::markup::Markup;
use super::schema::{Document, Term};
use super::{calls, gbnf};
use crate::conversation::{Conversation, ToolChoice};
use crate::definitions::{ChatFormat, Syntax};
use crate::error::quoted;
use crate::job::OutputFormat;
use crate::output::{CallPlaces, Tools};
use crate::tokenizer::Tokenizer;

pub struct Demand<'a> {
    format: &'a ChatFormat,
    /// The conversation, if the reply may hold calls.
    calling: Option<&'a Conversation>,
    content: Option<&'a OutputFormat>,
    must_call: bool,
}

impl<'a> Demand<'a> {
    /// `None` if the content is free.
    pub fn of(
        format: &'a ChatFormat,
        calling: Option<&'a Conversation>,
        content: Option<&'a OutputFormat>,
    ) -> Option<Self> {
        let must_call = calling.is_some_and(|chat| chat.tool_choice != ToolChoice::Auto);
        let limits_calls = calling.is_some_and(|chat| !chat.strict_tools.is_empty() || chat.allowed_tools.is_some());
        let content = content.filter(|_| !must_call);
        (must_call || limits_calls || content.is_some()).then_some(Demand { format, calling, content, must_call })
    }

    /// Any content without a call, for a format whose calls do not start with a token of their own.
    pub fn without_calls(format: &'a ChatFormat) -> Self {
        Demand { format, calling: None, content: None, must_call: false }
    }

    /// Whether a reply is useless without the call or the content.
    pub fn is_mandatory(&self) -> bool {
        self.must_call || self.content.is_some()
    }

    /// Whether the content is held to its last space, so that none may be added or trimmed.
    pub fn is_verbatim(&self) -> bool {
        !matches!(self.content, None | Some(OutputFormat::Json(_)))
    }

    /// What an error calls the demand.
    pub fn noun(&self) -> &'static str {
        match self.content {
            None | Some(OutputFormat::Json(_)) => "schema",
            Some(OutputFormat::Regex(_)) => "regex",
            Some(OutputFormat::Choice(_)) => "choice",
            Some(OutputFormat::Grammar(_)) => "grammar",
        }
    }

    /// The tools as the parser must read them. Text that looks like a call where the grammar has none is text.
    pub fn tools(&self) -> Tools {
        let mut tools = Tools::new(self.calling.map_or(&[], |chat| &chat.tools));
        tools.places =
            if self.is_mandatory() || self.format.calls.is_bare() { CallPlaces::Leading } else { CallPlaces::Tagged };
        tools
    }

    /// The tools that may be called, each with the schema of its arguments if they are held to it. A forced call is
    /// held to it as far as it can be, whatever `strict` says, since the model has no way to decline.
    fn callable(&self) -> impl Iterator<Item = (&'a str, Option<Document<'a>>)> {
        let tools =
            self.calling.into_iter().flat_map(|chat| chat.tools.iter().map(move |tool| (chat, &tool["function"])));
        tools.filter_map(|(chat, function)| {
            let (name, root) = (function["name"].as_str()?, &function["parameters"]);
            let is_chosen = !matches!(&chat.tool_choice, ToolChoice::Named(chosen) if chosen != name);
            let is_allowed = chat.allowed_tools.as_ref().is_none_or(|allowed| allowed.contains(name));
            let declares = root["properties"].as_object().is_some_and(|properties| !properties.is_empty())
                || ["required", "$ref", "allOf", "anyOf", "oneOf"].iter().any(|keyword| root.get(keyword).is_some());
            let is_lenient = !chat.strict_tools.contains(name);
            let schema = (!is_lenient || self.must_call && declares).then_some(Document { root, is_lenient });
            (is_chosen && is_allowed).then_some((name, schema))
        })
    }

    /// Returns the start symbol.
    pub(super) fn write(&self, grammar: &mut Grammar, tokenizer: &Tokenizer) -> Result<Symbol, String> {
        let (format, markup) = (&self.format.calls, Markup::new(self.format, tokenizer));
        let spelling = &format.open[0];
        let newlines = grammar.lexeme(regex("\n{1,2}"));
        let newlines = if self.is_verbatim() || self.format.content.is_some() {
            grammar.text("")
        } else {
            grammar.optional(newlines)
        };
        let answer = self.format.content.as_ref().map(|tags| tags.answer()).unwrap_or_default();
        let answer = markup.text(grammar, &answer);
        let mut choices = Vec::from_iter(self.write_content(grammar)?.map(|content| vec![answer, content]));
        let Some(chat) = self.calling else {
            let opener = if self.format.content.is_some() { RegexAst::NoMatch } else { containing(literal(spelling)) };
            let no_call = RegexAst::And(vec![any_text(), RegexAst::Not(Box::new(opener))]);
            let symbols = choices
                .pop()
                .map_or_else(|| vec![answer, grammar.lexeme(no_call)], |content| [vec![newlines], content].concat());
            return Ok(grammar.sequence(symbols));
        };

        let is_single = chat.single_call || format.single || matches!(chat.tool_choice, ToolChoice::Named(_));
        let body = self.after_opener(grammar, &markup, is_single)?;
        let text = grammar.lexeme(any_text());
        if !self.is_mandatory() && !format.is_bare() && self.format.content.is_none() {
            let call = [markup.text_until(grammar, spelling), body];
            let call = grammar.sequence(call);
            let calls = grammar.repeat(call, 0, None);
            return Ok(grammar.sequence([calls, text]));
        }
        let (opener, is_bare_json) = (markup.text(grammar, spelling), format.is_bare() && !format.leading);
        let opener = if is_bare_json { grammar.optional(opener) } else { opener };
        let separator = markup.text(grammar, format.separator());
        let another = grammar.sequence([separator, opener, body]);
        let is_group = format.grouped || matches!(format.syntax, Syntax::Json { list: true, .. });
        choices.push(vec![opener, body, grammar.repeat(another, 0, (is_single || is_group).then_some(0))]);
        let (chosen, start) = (grammar.rule(choices), grammar.rule(Vec::new()));
        let mut starts = vec![vec![newlines, chosen]];
        match &self.format.content {
            _ if self.is_mandatory() => {}
            Some(tags) => {
                let closed = markup.text_until(grammar, &tags.close);
                for open in &tags.open {
                    let open = markup.pattern(grammar, open, None);
                    starts.extend([vec![open, text], vec![open, closed, start]]);
                }
            }
            None => {
                // A bare call is a reply that starts with one, so any other start is text. It may not start with a
                // newline, which would keep the lexer in it after the newlines before a call.
                let openers = [spelling.as_str()].into_iter().chain(is_bare_json.then_some("{")).map(literal);
                let call_like = Concat(vec![regex(r"\s*"), RegexAst::Or(openers.collect()), any_text()]);
                let text = RegexAst::And(vec![regex("([^\n](?s:.*))?"), RegexAst::Not(Box::new(call_like))]);
                starts.push(vec![newlines, grammar.lexeme(text)]);
            }
        }
        grammar.define(start, starts);
        Ok(start)
    }

    fn write_content(&self, grammar: &mut Grammar) -> Result<Option<Symbol>, String> {
        let Some(content) = self.content else { return Ok(None) };
        Ok(Some(match content {
            OutputFormat::Json(root) => {
                let mut writer = JsonWriter::new(grammar, Document { root, is_lenient: false }, Notation::Free);
                let value = writer.value(vec![Term::Schema(root)]);
                writer.finish()?;
                grammar.expect(value, true, "no value satisfies it".into());
                value
            }
            OutputFormat::Regex(source) => {
                let texts = regex(&regex_to_lark(source, "dw"));
                let unusable = "it is malformed or too complex, or needs backreferences, word boundaries or lookaround";
                if !grammar.can_match(&texts).map_err(|_| unusable)? {
                    return Err("no text matches it".into());
                }
                grammar.lexeme(texts)
            }
            OutputFormat::Choice(texts) => {
                grammar.lexeme(RegexAst::Or(texts.iter().map(|text| literal(text)).collect()))
            }
            OutputFormat::Grammar(source) => gbnf::read(source, grammar)?,
        }))
    }

    /// What follows the opening tag: one call or a group of them, and the closing tag.
    fn after_opener(&self, grammar: &mut Grammar, markup: &Markup, is_single: bool) -> Result<Symbol, String> {
        let format = &self.format.calls;
        let (any_arguments, mut alternatives) = (calls::arguments(grammar, markup, &format.syntax, None)?, Vec::new());
        for (name, schema) in self.callable() {
            let of_tool = |cause: String| format!("tool {}: {cause}", quoted(name));
            let own =
                schema.map(|schema| calls::arguments(grammar, markup, &format.syntax, Some(schema)).map_err(of_tool));
            let arguments = own.transpose()?.unwrap_or(any_arguments);
            grammar.expect(arguments, true, of_tool("no arguments satisfy its schema".into()));
            alternatives.push(vec![calls::header(grammar, markup, &format.syntax, name).map_err(of_tool)?, arguments]);
        }
        let (call, padding) = (grammar.rule(alternatives), grammar.text(&format.padding));
        let is_list = matches!(format.syntax, Syntax::Json { list: true, .. });
        let marks = if is_list { ["[", ", ", "]"] } else { ["", format.separator(), ""] };
        let [open, separator, close] = marks.map(|mark| markup.text(grammar, mark));
        let another = grammar.sequence([separator, call]);
        let others = grammar.repeat(another, 0, (is_single || !is_list && !format.grouped).then_some(0));
        let mut symbols = vec![padding, open, call, others, close];
        symbols.extend(format.close.iter().flat_map(|close| [padding, markup.text(grammar, close)]));
        Ok(grammar.sequence(symbols))
    }
}
