//! Writes the grammar of the JSON values that a schema allows. Objects have their properties in the declared order.

use std::collections::{HashMap, HashSet};

use llguidance::derivre::RegexAst;
use serde_json::Value;

use super::grammar::{Grammar, Symbol, containing, literal, regex};
use super::numbers::numbers;
use super::schema::{Branch, Document, NEVER, Term, list, overlaps};
use super::strings::{Strings, Texts, strings};
use crate::python::{BARE_KEY, is_bare_key};

/// The parser tracks every property that may come next, for each token, on the engine's thread.
const MAX_PROPERTIES: usize = 5000;
/// Whitespace is bounded, since a model that is kept from its own words may write nothing else.
const GAP: &str = r"[ \n\t]{0,40}";

#[derive(Clone, PartialEq)]
pub enum Notation {
    /// JSON with any spacing.
    Free,
    /// As templates print a call's arguments, so that the next prompt repeats the reply.
    Printed,
    /// The same, and Python's words for null and the booleans too.
    Python,
    /// No spaces, bare keys, and raw text between two of `quote`, which may be a control `token`.
    Quoted { quote: String, token: Option<u32>, sorted: bool },
}

pub struct Property<'a> {
    pub name: &'a str,
    pub terms: Vec<Term<'a>>,
    pub is_required: bool,
}

/// The values of some branches, by how they are written.
#[derive(Default)]
pub struct Values<'a> {
    pub strings: Vec<Strings<'a>>,
    /// Numbers, booleans and null.
    pub scalars: Vec<RegexAst>,
    /// Arrays and objects.
    pub containers: Vec<Symbol>,
}

pub struct JsonWriter<'a, 'g, 'c> {
    pub grammar: &'g mut Grammar<'c>,
    pub document: Document<'a>,
    notation: Notation,
    /// Comma and colon, then the brackets of an array and of an object.
    marks: [Symbol; 6],
    /// By a kind of rule and the identities of its terms. Schemas may be recursive.
    known: HashMap<(char, Vec<(u8, usize)>), Symbol>,
    /// Rules that are still to be defined. Nothing here recurses, so no schema can overflow the stack.
    waiting: Vec<(Symbol, Vec<Term<'a>>)>,
    /// The schemas with a `oneOf` that have been met.
    exclusive: Vec<&'a Value>,
}

impl<'a, 'g, 'c> JsonWriter<'a, 'g, 'c> {
    pub fn new(grammar: &'g mut Grammar<'c>, document: Document<'a>, notation: Notation) -> Self {
        let marks = match notation {
            Notation::Quoted { .. } => [",", ":", "[", "]", "{", "}"].map(|mark| grammar.text(mark)),
            Notation::Printed | Notation::Python => [", ", ": ", "[", "]", "{", "}"].map(|mark| grammar.text(mark)),
            Notation::Free => ["_,_", "_:_", r"\[_", r"_\]", r"\{_", r"_\}"]
                .map(|mark| grammar.lexeme(regex(&mark.replace('_', GAP)))),
        };
        JsonWriter {
            grammar,
            document,
            notation,
            marks,
            known: HashMap::new(),
            waiting: Vec::new(),
            exclusive: Vec::new(),
        }
    }

    /// The rule for the values that satisfy all of `terms`. It is defined by `finish`.
    pub fn value(&mut self, mut terms: Vec<Term<'a>>) -> Symbol {
        let mut seen = HashSet::new();
        terms.retain(|term| seen.insert(term.identity()));
        *self.known.entry(('v', terms.iter().map(|term| term.identity()).collect())).or_insert_with(|| {
            let rule = self.grammar.rule(Vec::new());
            self.waiting.push((rule, terms));
            rule
        })
    }

    pub fn finish(mut self) -> Result<(), String> {
        let mut checked = HashSet::new();
        loop {
            if let Some((rule, terms)) = self.waiting.pop() {
                let branches = self.branches(&terms)?;
                let Values { strings, mut scalars, mut containers } = self.values(&branches)?;
                match self.notation {
                    Notation::Quoted { .. } => containers.push(self.raw_strings(strings)?),
                    _ => scalars.extend(strings.iter().map(quoted)),
                }
                containers.extend((!scalars.is_empty()).then(|| self.grammar.lexeme(RegexAst::Or(scalars))));
                self.grammar.define(rule, containers.into_iter().map(|symbol| vec![symbol]).collect());
            } else if let Some(schema) = self.exclusive.pop() {
                for terms in checked.insert(std::ptr::from_ref(schema)).then(|| overlaps(schema)).into_iter().flatten()
                {
                    let both = self.value(terms);
                    let error = "a value can satisfy two members of a `oneOf`; write it as `anyOf`";
                    self.grammar.expect(both, false, error.into());
                    self.grammar.spend(1)?;
                }
            } else {
                return Ok(());
            }
        }
    }

    /// The objects that satisfy all of `terms`, as Python's keyword arguments.
    pub fn keywords(&mut self, terms: &[Term<'a>]) -> Result<Symbol, String> {
        let mut alternatives = Vec::new();
        for branch in self.branches(terms)?.iter().filter(|branch| branch.allows("object")) {
            alternatives.push(vec![self.object(branch, true)?]);
        }
        Ok(self.grammar.rule(alternatives))
    }

    /// Those of the strings that do not hold the notation's quote, between two of it.
    fn raw_strings(&mut self, strings: Vec<Strings>) -> Result<Symbol, String> {
        let mut alternatives = Vec::new();
        if let Notation::Quoted { quote, token, .. } = &self.notation {
            for strings in &strings {
                let texts = RegexAst::And(vec![raw(strings), RegexAst::Not(Box::new(containing(literal(quote))))]);
                match token.map(|token| self.grammar.token(token)) {
                    _ if !self.grammar.can_match(&texts)? => {}
                    Some(quote) => alternatives.push(vec![quote, self.grammar.lexeme(texts), quote]),
                    None => {
                        let whole = RegexAst::Concat(vec![literal(quote), texts, literal(quote)]);
                        alternatives.push(vec![self.grammar.lexeme(whole)]);
                    }
                }
            }
        }
        Ok(self.grammar.rule(alternatives))
    }

    fn key(&mut self, name: &str, may_be_bare: bool) -> Result<Symbol, String> {
        match self.notation {
            _ if may_be_bare && is_bare_key(name) => Ok(self.grammar.text(name)),
            Notation::Quoted { .. } => self.raw_strings(vec![Strings::Exactly(name)]),
            _ => Ok(self.grammar.text(&Value::from(name).to_string())),
        }
    }

    pub fn branches(&mut self, terms: &[Term<'a>]) -> Result<Vec<Branch<'a>>, String> {
        self.document.branches(terms, &mut self.exclusive, self.grammar)
    }

    pub fn values(&mut self, branches: &[Branch<'a>]) -> Result<Values<'a>, String> {
        let mut values = Values::default();
        for branch in branches {
            let words =
                [("null", Value::Null, "None"), ("boolean", true.into(), "True"), ("boolean", false.into(), "False")];
            for (kind, word, in_python) in words {
                if branch.allows(kind) && branch.constant.is_none_or(|only| *only == word) {
                    values.scalars.push(literal(&word.to_string()));
                    values.scalars.extend((self.notation == Notation::Python).then(|| literal(in_python)));
                }
            }
            values.scalars.extend(numbers(branch, &self.document, self.grammar)?);
            values.strings.extend(strings(branch, &self.document, self.grammar)?);
            let schemas = branch.schemas.iter().map(|schema| Term::Keywords(schema));
            let terms =
                schemas.chain(branch.constant.map(Term::Equals)).chain(branch.has.iter().map(|name| Term::Has(name)));
            let identities = Vec::from_iter(terms.map(Term::identity));
            for (kind, name) in [('[', "array"), ('{', "object")].into_iter().filter(|(_, name)| branch.allows(name)) {
                let key = (kind, identities.clone());
                let symbol = match self.known.get(&key) {
                    Some(&symbol) => symbol,
                    None if name == "array" => self.array(branch)?,
                    None => self.object(branch, false)?,
                };
                values.containers.push(*self.known.entry(key).or_insert(symbol));
            }
        }
        Ok(values)
    }

    fn array(&mut self, branch: &Branch<'a>) -> Result<Symbol, String> {
        let [comma, _, open, close, ..] = self.marks;
        // Older drafts list the first items under `items`, and describe the others under `additionalItems`.
        let split = |schema: &&'a Value| match schema.get("items") {
            Some(Value::Array(first)) => (&first[..], schema.get("additionalItems")),
            others => (list(&schema["prefixItems"]), others),
        };
        let constant = branch.constant.map(list);
        let item = |at: usize| {
            let schemas = branch.schemas.iter().map(split).filter_map(|(first, others)| first.get(at).or(others));
            let equal = constant.map(|items| items.get(at).map_or(Term::Schema(&NEVER), Term::Equals));
            Vec::from_iter(schemas.map(Term::Schema).chain(equal))
        };
        let (min, max) = branch.counts("minItems", "maxItems");
        let min = min.max(constant.map_or(0, <[_]>::len));
        let listed = branch.schemas.iter().map(|schema| split(schema).0).chain(constant).map(<[_]>::len).max();
        // The first item is always written out, because no comma precedes it.
        let listed = listed.unwrap_or(0).max(1).min(max.unwrap_or(usize::MAX));

        let other = self.value(item(listed));
        let other = self.grammar.sequence([comma, other]);
        let others = match max {
            Some(max) if max < min => self.grammar.rule(Vec::new()),
            _ => self.grammar.repeat(other, min.saturating_sub(listed), max.map(|max| max - listed)),
        };
        let mut rest = self.grammar.sequence([others, close]);
        for at in (0..listed).rev() {
            self.grammar.spend(branch.schemas.len())?;
            let goes_on = (at > 0).then_some(comma).into_iter().chain([self.value(item(at)), rest]).collect();
            let end = if at == 0 { self.grammar.text("]") } else { close };
            rest = self.grammar.rule([goes_on].into_iter().chain((at >= min).then(|| vec![end])).collect());
        }
        Ok(self.grammar.sequence([open, rest]))
    }

    /// The properties that the branch names, with the conditions on each.
    pub fn properties(&mut self, branch: &Branch<'a>) -> Result<Vec<Property<'a>>, String> {
        let keys = |map: &'a Value| map.as_object().into_iter().flat_map(|map| map.keys().map(String::as_str));
        let required =
            branch.all("required").flat_map(list).chain(branch.has.iter().copied()).filter_map(Value::as_str);
        let required = Vec::from_iter(branch.constant.into_iter().flat_map(keys).chain(required));
        let (is_required, mut seen) = (HashSet::<&str>::from_iter(required.iter().copied()), HashSet::new());
        let names =
            Vec::from_iter(branch.all("properties").flat_map(keys).chain(required).filter(|name| seen.insert(*name)));
        if names.len() > MAX_PROPERTIES {
            return Err(format!("an object has more than the limit of {MAX_PROPERTIES} properties"));
        }
        let (patterns, allowed_names) = (self.patterns(branch)?, self.allowed_names(branch, quoted)?);
        let mut properties = Vec::new();
        for name in names {
            self.grammar.spend(branch.schemas.len() + patterns.len())?;
            let mut matching = Vec::new();
            for pattern in &patterns {
                matching.extend(pattern.names.hold(name, self.grammar)?.then_some(pattern));
            }
            let mut terms = property_terms(branch, Some(name), &matching);
            if let Some(allowed) = &allowed_names
                && !self.grammar.can_match(&RegexAst::And(vec![quoted(&Strings::Exactly(name)), allowed.clone()]))?
            {
                terms.push(Term::Schema(&NEVER));
            }
            properties.push(Property { name, terms, is_required: is_required.contains(name) });
        }
        Ok(properties)
    }

    fn patterns(&mut self, branch: &Branch<'a>) -> Result<Vec<Pattern<'a>>, String> {
        let mut patterns = Vec::new();
        for &owner in &branch.schemas {
            for (pattern, schema) in owner["patternProperties"].as_object().into_iter().flatten() {
                let mut names = Texts::default();
                names.add_pattern(pattern, &self.document, self.grammar)?;
                patterns.push(Pattern { owner, source: pattern, names, schema });
            }
        }
        Ok(patterns)
    }

    /// The names that `propertyNames` allows, if the branch has it.
    fn allowed_names(
        &mut self,
        branch: &Branch<'a>,
        write: fn(&Strings) -> RegexAst,
    ) -> Result<Option<RegexAst>, String> {
        let terms = Vec::from_iter(branch.all("propertyNames").map(Term::Schema));
        if terms.is_empty() {
            return Ok(None);
        }
        let mut names = vec![RegexAst::NoMatch];
        for branch in self.branches(&terms)? {
            names.extend(strings(&branch, &self.document, self.grammar)?.as_ref().map(write));
        }
        Ok(Some(RegexAst::Or(names)))
    }

    /// One property that the branch does not name. Its name matches at most one pattern.
    fn other_property(
        &mut self,
        branch: &Branch<'a>,
        named: &[Property],
        colon: Symbol,
        is_bare: bool,
    ) -> Result<Symbol, String> {
        let write = if is_bare { raw } else { quoted };
        let (patterns, allowed_names) = (self.patterns(branch)?, self.allowed_names(branch, write)?);
        let mut alternatives = Vec::new();
        for chosen in patterns.iter().map(Some).chain([None]) {
            self.grammar.spend(named.len() + patterns.len())?;
            let (matching, others): (Vec<_>, Vec<_>) =
                patterns.iter().partition(|pattern| chosen.is_some_and(|chosen| chosen.source == pattern.source));
            let terms = property_terms(branch, None, &matching);
            if terms.iter().any(|term| matches!(term, Term::Schema(Value::Bool(false)))) {
                continue;
            }
            let mut names = chosen.map(|pattern| pattern.names.clone()).unwrap_or_default();
            names
                .none
                .extend(named.first().map(|_| RegexAst::Or(named.iter().map(|known| literal(known.name)).collect())));
            names.all.extend(is_bare.then(|| regex(BARE_KEY)));
            let written = |names: &Texts| write(&Strings::Matching(names.clone()));
            let excluded = others.iter().map(|pattern| RegexAst::Not(Box::new(written(&pattern.names))));
            let names =
                RegexAst::And([written(&names)].into_iter().chain(excluded).chain(allowed_names.clone()).collect());
            if patterns.is_empty() && allowed_names.is_none() || self.grammar.can_match(&names)? {
                alternatives.push(vec![self.grammar.lexeme(names), colon, self.value(terms)]);
            }
        }
        Ok(self.grammar.rule(alternatives))
    }

    /// The rules are built from the last property backwards, one for each count of properties written before it that
    /// `minProperties` and `maxProperties` tell apart.
    fn object(&mut self, branch: &Branch<'a>, as_keywords: bool) -> Result<Symbol, String> {
        let [comma, mut colon, .., mut open, mut close] = self.marks;
        if as_keywords {
            [colon, open, close] = ["=", "(", ")"].map(|mark| self.grammar.text(mark));
        }
        let has_bare_keys = as_keywords || matches!(self.notation, Notation::Quoted { .. });
        let mut properties = self.properties(branch)?;
        if let Notation::Quoted { sorted: true, .. } = self.notation {
            properties.sort_by_cached_key(|property| property.name.to_lowercase());
        }
        let (min, max) = branch.counts("minProperties", "maxProperties");
        let top = max.unwrap_or(min).min(properties.len());
        let has_room = |count: usize| max.is_none_or(|max| count < max);

        let other = self.other_property(branch, &properties, colon, has_bare_keys)?;
        let next_other = self.grammar.sequence([comma, other]);
        // `next[count]` writes a further property, and the rest of the object.
        let mut next = Vec::new();
        for count in 0..=top {
            self.grammar.spend(1)?;
            let more = has_room(count).then(|| {
                self.grammar.repeat(next_other, min.saturating_sub(count + 1), max.map(|max| max - count - 1))
            });
            next.push(self.grammar.rule(Vec::from_iter(more.map(|more| vec![other, more, close]))));
        }
        let mut may_close = true;
        for Property { name, terms, is_required } in properties.into_iter().rev() {
            self.grammar.spend(top)?;
            let (key, value) = (self.key(name, has_bare_keys)?, self.value(terms));
            let from_here = |count: usize| {
                let after = (count + 1).min(top);
                let end = (may_close && count + 1 >= min).then(|| vec![close]);
                let rest = self.grammar.rule([vec![comma, next[after]]].into_iter().chain(end).collect());
                let written = has_room(count).then(|| vec![key, colon, value, rest]);
                self.grammar.rule(written.into_iter().chain((!is_required).then(|| vec![next[count]])).collect())
            };
            next = (0..=top).map(from_here).collect();
            may_close &= !is_required;
        }
        let empty = (may_close && min == 0).then(|| vec![open, self.grammar.text(if as_keywords { ")" } else { "}" })]);
        Ok(self.grammar.rule([vec![open, next[0]]].into_iter().chain(empty).collect()))
    }
}

/// An entry of the `patternProperties` of the schema `owner`.
struct Pattern<'a> {
    owner: &'a Value,
    source: &'a str,
    names: Texts,
    schema: &'a Value,
}

/// The conditions on a property that matches these patterns. It has no `name` if the branch does not list it.
fn property_terms<'a>(branch: &Branch<'a>, name: Option<&str>, matching: &[&Pattern<'a>]) -> Vec<Term<'a>> {
    let mut terms = Vec::new();
    for &schema in &branch.schemas {
        let by_pattern = matching.iter().filter(|pattern| std::ptr::eq(pattern.owner, schema));
        let by_name = name.and_then(|name| schema["properties"].get(name));
        let mut own = by_name.into_iter().chain(by_pattern.map(|pattern| pattern.schema)).peekable();
        let otherwise = schema.get("additionalProperties").filter(|_| own.peek().is_none());
        terms.extend(own.chain(otherwise).map(Term::Schema));
    }
    let equal =
        |constant: &'a Value| name.and_then(|name| constant.get(name)).map_or(Term::Schema(&NEVER), Term::Equals);
    terms.extend(branch.constant.map(equal));
    terms
}

fn raw(strings: &Strings) -> RegexAst {
    match strings {
        Strings::Exactly(text) => literal(text),
        Strings::Matching(texts) => texts.raw(),
    }
}

fn quoted(strings: &Strings) -> RegexAst {
    match strings {
        Strings::Exactly(text) => literal(&Value::from(*text).to_string()),
        Strings::Matching(texts) => texts.json(),
    }
}
