//! Writes the grammar of one call, between its outer tags, in the syntax of a chat format.

use llguidance::derivre::RegexAst::{self, Concat, Or};
use serde_json::Value;

use super::grammar::{Grammar, Symbol, containing, literal, regex};
use super::json::{JsonWriter, Notation, Property, Values};
use super::markup::Markup;
use super::numbers::NUMBER;
use super::schema::{Document, Term};
use super::strings::{Strings, Texts};
use crate::definitions::{Arguments, Elements, Syntax};
use crate::error::quoted;
use crate::output::{Types, holds_name};

static OBJECT: std::sync::LazyLock<Value> = std::sync::LazyLock::new(|| serde_json::json!({"type": "object"}));
static NO_ARGUMENTS: std::sync::LazyLock<Value> = std::sync::LazyLock::new(|| serde_json::json!({"const": {}}));

const UNFIT_NAME: &str = "a tag cannot hold this name";

/// The arguments that follow a call's name, with the markup that ends it. Without a schema they may be any.
pub fn arguments(
    grammar: &mut Grammar,
    markup: &Markup,
    syntax: &Syntax,
    schema: Option<Document>,
) -> Result<Symbol, String> {
    let document = match schema {
        Some(document) if document.root.is_null() => Document { root: &NO_ARGUMENTS, ..document },
        _ => schema.unwrap_or(Document { root: &OBJECT, is_lenient: true }),
    };
    let (arguments, close) = match syntax {
        Syntax::Json { .. } => (&Arguments::Json, grammar.text("}")),
        Syntax::Named(function) => (&function.arguments, markup.pattern(grammar, &function.close, None)),
    };
    let notation = match arguments {
        Arguments::Json | Arguments::Elements(_) => Notation::Printed,
        Arguments::Python => Notation::Python,
        Arguments::Quoted { quote, sorted } => {
            Notation::Quoted { quote: quote.clone(), token: markup.token(quote), sorted: *sorted }
        }
    };
    let mut writer = JsonWriter::new(grammar, document, notation);
    let terms = vec![Term::Schema(document.root), Term::Schema(&OBJECT)];
    let body = match (syntax, arguments) {
        (Syntax::Named(function), Arguments::Elements(elements)) => {
            let elements = ElementWriter { markup, elements, function_close: function.close.lead() };
            if schema.is_some() { elements.declared(&mut writer, &terms)? } else { elements.any(&mut writer)? }
        }
        (_, Arguments::Python) => writer.keywords(&terms)?,
        _ => writer.value(terms),
    };
    writer.finish()?;
    Ok(grammar.sequence([body, close]))
}

/// What a call starts with, up to its arguments.
pub fn header(grammar: &mut Grammar, markup: &Markup, syntax: &Syntax, name: &str) -> Result<Symbol, String> {
    let function = match syntax {
        Syntax::Json { arguments_key, .. } => {
            let (name, key) = (Value::from(name), Value::from(arguments_key.as_str()));
            return Ok(grammar.text(&format!("{{\"name\": {name}, {key}: ")));
        }
        Syntax::Named(function) if holds_name(&function.header[0], name) => function,
        Syntax::Named(_) => return Err(UNFIT_NAME.into()),
    };
    let padding = if let Arguments::Elements(elements) = &function.arguments { &elements.padding } else { "" };
    let symbols = [markup.pattern(grammar, &function.header[0], Some(name)), grammar.text(padding)];
    Ok(grammar.sequence(symbols))
}

/// Writes arguments that each have an element. Strings are raw text there, and other values are JSON.
struct ElementWriter<'f> {
    markup: &'f Markup<'f>,
    elements: &'f Elements,
    function_close: &'f str,
}

impl ElementWriter<'_> {
    fn any(&self, writer: &mut JsonWriter) -> Result<Symbol, String> {
        let argument = self.argument(writer, None, &[])?;
        Ok(writer.grammar.repeat(argument, 0, None))
    }

    fn declared<'a>(&self, writer: &mut JsonWriter<'a, '_, '_>, terms: &[Term<'a>]) -> Result<Symbol, String> {
        let mut alternatives = Vec::new();
        for branch in writer.branches(terms)?.iter().filter(|branch| branch.allows("object")) {
            if branch.counts("minProperties", "maxProperties") != (0, None) {
                writer.document.refuse(|| "`minProperties` and `maxProperties` cannot count its parameters".into())?;
            }
            let mut rest = writer.grammar.text("");
            for Property { name, terms, is_required } in writer.properties(branch)?.iter().rev() {
                let argument = self.argument(writer, Some(name), terms);
                let argument = argument.map_err(|cause| format!("parameter {}: {cause}", quoted(name)))?;
                let skipped = (!is_required).then(|| vec![rest]);
                rest = writer.grammar.rule([vec![argument, rest]].into_iter().chain(skipped).collect());
            }
            alternatives.push(vec![rest]);
        }
        Ok(writer.grammar.rule(alternatives))
    }

    /// One element. Without a `name`, the model chooses one.
    fn argument<'a>(
        &self,
        writer: &mut JsonWriter<'a, '_, '_>,
        name: Option<&str>,
        terms: &[Term<'a>],
    ) -> Result<Symbol, String> {
        let (Elements { header, json_header, close, padding, .. }, margin) = (self.elements, self.elements.margin());
        if name.is_some_and(|name| !self.elements.headers().all(|header| holds_name(header, name))) {
            writer.document.refuse(|| UNFIT_NAME.into())?;
            return Ok(writer.grammar.rule(Vec::new()));
        }
        let next_tags = self.elements.headers().map(|header| header.lead()).chain([self.function_close]);
        let goes_on = Concat(vec![literal(close), regex(r"\s*"), Or(next_tags.map(literal).collect())]);
        let ends_early = containing(Or(vec![literal(&format!("{margin}{close}")), goes_on]));
        // The types that the parser tries, unless the header states the type.
        let types =
            name.filter(|_| json_header.is_none()).and_then(|name| Types::of_parameter(writer.document.root, name));
        let types = types.unwrap_or_default();

        let branches = writer.branches(terms)?;
        let is_any = json_header.is_none() && branches.iter().any(|branch| branch.is_unrestricted());
        let Values { strings, mut scalars, containers } = match is_any {
            true => Values { strings: vec![Strings::Matching(Texts::default())], ..Values::default() },
            false => writer.values(&branches)?,
        };
        let mut raw = Vec::new();
        for strings in strings {
            match strings {
                Strings::Exactly(text) if text.contains(close) || !types.to_json(text).starts_with('"') => {}
                Strings::Exactly(text) => raw.push(literal(text)),
                Strings::Matching(mut texts) => {
                    let is_restricted = !texts.all.is_empty();
                    texts.none.push(ends_early.clone());
                    texts.none.extend(typed_texts(types).filter(|_| !is_any));
                    if !is_restricted || writer.grammar.can_match(&texts.raw())? {
                        raw.push(texts.raw());
                    }
                }
            }
        }
        if json_header.is_none() {
            scalars.append(&mut raw);
        }
        let (grammar, markup, end) = (&mut *writer.grammar, self.markup, format!("{margin}{close}{padding}"));
        let mut elements = Vec::new();
        let json = (json_header.as_ref().unwrap_or(&header[0]), scalars, containers);
        for (header, texts, containers) in
            [json].into_iter().chain(json_header.as_ref().map(|_| (&header[0], raw, Vec::new())))
        {
            let texts = (!texts.is_empty()).then(|| vec![markup.raw_then(grammar, Or(texts), &end)]);
            let end = markup.text(grammar, &end);
            let value = grammar.rule(containers.into_iter().map(|symbol| vec![symbol, end]).chain(texts).collect());
            elements.push(vec![markup.pattern(grammar, header, name), grammar.text(margin), value]);
        }
        Ok(grammar.rule(elements))
    }
}

/// The raw texts that the parser may read as one of a parameter's other types, and so cannot stand for strings.
fn typed_texts(types: Types) -> Option<RegexAst> {
    let spellings = [
        ("null", "null|None"),
        ("boolean", "true|True|false|False"),
        ("integer", NUMBER),
        ("number", NUMBER),
        ("array", r"[\[(](?s:.*)"),
        ("object", r"\{(?s:.*)"),
    ];
    let allowed = Vec::from_iter(spellings.iter().filter(|(name, _)| types.allows(name)).map(|entry| entry.1));
    (!allowed.is_empty()).then(|| regex(&format!(r"\s*({})\s*", allowed.join("|"))))
}
