//! What a request demands of its reply's content, and the grammar of that.

use llguidance::derivre::RegexAst::{self, Concat};
use llguidance::regex_to_lark;

use super::grammar::{Grammar, Symbol, any_text, literal, regex};
use super::json::{JsonWriter, Spacing};
use super::schema::{Document, Term};
use super::{calls, gbnf};
use crate::conversation::{Conversation, ToolChoice};
use crate::definitions::{Calls, Syntax};
use crate::error::quoted;
use crate::job::OutputFormat;
use crate::output::{CallPlaces, Tools};
use crate::tokenizer::Tokenizer;

pub struct Demand<'a> {
    format: &'a Calls,
    /// The conversation, if the reply may hold calls.
    calling: Option<&'a Conversation>,
    content: Option<&'a OutputFormat>,
    must_call: bool,
}

impl<'a> Demand<'a> {
    /// `None` if the content is free.
    pub fn of(format: &'a Calls, calling: Option<&'a Conversation>, content: Option<&'a OutputFormat>) -> Option<Self> {
        let must_call = calling.is_some_and(|chat| chat.tool_choice != ToolChoice::Auto);
        let limits_calls = calling.is_some_and(|chat| !chat.strict_tools.is_empty() || chat.allowed_tools.is_some());
        let content = content.filter(|_| !must_call);
        (must_call || limits_calls || content.is_some()).then_some(Demand { format, calling, content, must_call })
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
            if self.is_mandatory() || self.format.is_bare() { CallPlaces::Leading } else { CallPlaces::Tagged };
        tools.constrained.extend(self.callable().filter(|(_, schema)| schema.is_some()).map(|(name, _)| name.into()));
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
        let mut choices = Vec::new();
        match self.content {
            None => {}
            Some(OutputFormat::Json(root)) => {
                let mut writer = JsonWriter::new(grammar, Document { root, is_lenient: false }, Spacing::Free);
                let value = writer.value(vec![Term::Schema(root)]);
                writer.finish()?;
                grammar.expect(value, true, "no value satisfies it".into());
                choices.push(vec![value]);
            }
            Some(OutputFormat::Regex(source)) => {
                let texts = regex(&regex_to_lark(source, "dw"));
                let unusable = "it is malformed or too complex, or needs backreferences, word boundaries or lookaround";
                let matches = grammar.can_match(&texts).map_err(|_| unusable)?;
                return if matches { Ok(grammar.lexeme(texts)) } else { Err("no text matches it".into()) };
            }
            Some(OutputFormat::Choice(texts)) => {
                return Ok(grammar.lexeme(RegexAst::Or(texts.iter().map(|text| literal(text)).collect())));
            }
            Some(OutputFormat::Grammar(source)) => return gbnf::read(source, grammar),
        }
        let newlines = grammar.lexeme(regex("\n{1,2}"));
        let newlines = grammar.optional(newlines);
        let Some(chat) = self.calling else { return Ok(grammar.sequence([newlines, choices[0][0]])) };

        let (spelling, is_bare) = (&self.format.open[0], self.format.is_bare());
        let opener = tag(grammar, tokenizer, spelling);
        let is_single = chat.single_call || self.format.single || matches!(chat.tool_choice, ToolChoice::Named(_));
        let body = self.after_opener(grammar, tokenizer, is_single)?;
        if !self.is_mandatory() && !is_bare {
            // Spelled out or as its token, the opener always begins a call.
            let text = grammar.lexeme(any_text());
            let mut heads = vec![vec![grammar.lazy_lexeme(Concat(vec![any_text(), literal(spelling)]))]];
            heads.extend(control_token(tokenizer, spelling).map(|_| vec![text, opener]));
            let head = grammar.rule(heads);
            let call = grammar.sequence([head, body]);
            let calls = grammar.repeat(call, 0, None);
            return Ok(grammar.sequence([calls, text]));
        }
        let opener = if is_bare { grammar.optional(opener) } else { opener };
        let padding = grammar.text(&self.format.padding);
        let another = grammar.sequence([padding, opener, body]);
        let is_list = matches!(self.format.syntax, Syntax::Json { list: true, .. });
        choices.push(vec![opener, body, grammar.repeat(another, 0, (is_single || is_list).then_some(0))]);
        let chosen = grammar.rule(choices);
        let mut starts = vec![vec![newlines, chosen]];
        if !self.is_mandatory() {
            // A bare call is a reply that starts with one, so any other start is text. It may not start with a newline,
            // which would keep the lexer in it after the newlines before a call.
            let call_like =
                Concat(vec![regex(r"\s*"), RegexAst::Or(vec![literal("{"), literal(spelling)]), any_text()]);
            let text = RegexAst::And(vec![regex("([^\n](?s:.*))?"), RegexAst::Not(Box::new(call_like))]);
            starts.push(vec![newlines, grammar.lexeme(text)]);
        }
        Ok(grammar.rule(starts))
    }

    /// What follows the opening tag: one call or a list of them, and the closing tag.
    fn after_opener(&self, grammar: &mut Grammar, tokenizer: &Tokenizer, is_single: bool) -> Result<Symbol, String> {
        let syntax = &self.format.syntax;
        let (any_arguments, mut alternatives) = (calls::arguments(grammar, syntax, None)?, Vec::new());
        for (name, schema) in self.callable() {
            let of_tool = |cause: String| format!("tool {}: {cause}", quoted(name));
            let own = schema.map(|schema| calls::arguments(grammar, syntax, Some(schema)).map_err(of_tool));
            let arguments = own.transpose()?.unwrap_or(any_arguments);
            grammar.expect(arguments, true, of_tool("no arguments satisfy its schema".into()));
            alternatives.push(vec![grammar.text(&calls::header(syntax, name)), arguments]);
        }
        let (call, padding) = (grammar.rule(alternatives), grammar.text(&self.format.padding));
        let mut symbols = vec![padding, call];
        if let Syntax::Json { list: true, .. } = syntax {
            let [open, comma, close] = ["[", ", ", "]"].map(|mark| grammar.text(mark));
            let another = grammar.sequence([comma, call]);
            symbols = vec![padding, open, call, grammar.repeat(another, 0, is_single.then_some(0)), close];
        }
        symbols.extend(self.format.close.iter().flat_map(|close| [padding, tag(grammar, tokenizer, close)]));
        Ok(grammar.sequence(symbols))
    }
}

fn control_token(tokenizer: &Tokenizer, spelling: &str) -> Option<u32> {
    tokenizer.id(spelling).filter(|&token| tokenizer.is_special(token))
}

/// A control token matches no text, so a tag that is one has to be named by its id.
fn tag(grammar: &mut Grammar, tokenizer: &Tokenizer, spelling: &str) -> Symbol {
    match control_token(tokenizer, spelling) {
        Some(token) => grammar.token(token),
        None => grammar.text(spelling),
    }
}
