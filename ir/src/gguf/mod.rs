//! GGUF dialects: how a file's metadata and tensors become the config and the tensors that a model file expects.
//!
//! `syntax` holds an architecture's rules, `evaluate` their expressions, and `table` what they do to tensors.

mod evaluate;
mod syntax;
mod table;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use self::evaluate::{Locals, Scope, brief, holds};
use self::syntax::{File, Rules, Step};
pub use self::syntax::{TokenizerKind, TokenizerRules};
pub use self::table::{TensorChange, TensorTable};
use crate::expr::Expr;
use crate::source::{Fault, Text};
use crate::{Diagnostic, Library, Source};

pub const GGUF_DIALECTS: &str = "dialects/gguf/";
const MAX_IMPORT_DEPTH: usize = 32;
/// In a tensor's name, this stands for any number.
const NUMBER: &str = "{i}";

/// The rules for one value of `general.architecture`.
pub struct GgufDialect<'a> {
    library: &'a Library,
    architecture: String,
    rules: Rules<'a>,
}

impl<'a> GgufDialect<'a> {
    /// Of the files that match, the last one added wins.
    pub fn find(library: &'a Library, architecture: &str) -> Result<GgufDialect<'a>, Diagnostic> {
        let mut known = BTreeSet::new();
        for (_, source) in library.files().rev().filter(|(path, _)| path.starts_with(GGUF_DIALECTS)) {
            let File { matches, .. } = source.parse()?;
            if matches.contains(&Text(architecture)) {
                let mut dialect = GgufDialect { library, architecture: architecture.into(), rules: Rules::default() };
                return dialect.import(source, 0, &mut BTreeSet::new()).map(|()| dialect);
            }
            known.extend(matches.iter().map(|name| name.0));
        }
        let known = Vec::from_iter(known).join(", ");
        Err(Diagnostic::new(format!("unknown GGUF architecture {architecture:?}; the known ones are {known}")))
    }

    fn import(&mut self, source: &'a Source, depth: usize, seen: &mut BTreeSet<&'a str>) -> Result<(), Diagnostic> {
        if !seen.insert(source.name()) {
            return Ok(());
        }
        let file: File<'a> = source.parse()?;
        for &Text(path) in &file.imports {
            let imported = self.library.files().find(|file| file.0 == path).filter(|_| depth < MAX_IMPORT_DEPTH);
            let missing = || source.error(path, format!("there is no file `{path}`, or imports nest too deep"));
            self.import(imported.ok_or_else(missing)?.1, depth + 1, seen)?;
        }
        self.rules.add(file).map_err(|fault| source.locate(fault))
    }

    /// Later entries replace earlier ones.
    pub fn tokenizers(&self) -> &[TokenizerRules] {
        &self.rules.tokenizers
    }

    /// Gives `tensors` the names and the order that model files expect. Returns each JSON file that the metadata stands
    /// for, by its name.
    pub fn translate(
        &self,
        keys: &Map<String, Value>,
        tensors: &mut dyn TensorTable,
    ) -> Result<BTreeMap<String, Value>, Diagnostic> {
        let (architecture, params) = (&*self.architecture, &self.rules.params);
        let scope = Scope { keys, architecture, params, read_keys: Default::default(), steps: Default::default() };
        let locate = |fault: Fault| match self.library.files().find(|file| file.1.holds(fault.at)) {
            Some((_, source)) => source.locate(fault),
            None => Diagnostic::new(fault.message),
        };
        for (complaint, condition) in &self.rules.requires {
            if !holds(&*scope.evaluate(condition, Locals::new(tensors, None)).map_err(locate)?) {
                return Err(Diagnostic::new(complaint.split_whitespace().collect::<Vec<_>>().join(" ")));
            }
        }
        let files = self.files(&scope, tensors).map_err(locate)?;
        self.rules.steps.iter().try_for_each(|step| run(step, &scope, tensors)).map_err(locate)?;
        self.rename(&scope, tensors).map_err(locate)?;

        let is_unknown = |key: &&String| {
            let own = key.strip_prefix(architecture).and_then(|rest| rest.strip_prefix('.'));
            let is_ignored = |own| self.rules.ignores.iter().any(|ignored| ignored.strip_prefix("arch.") == Some(own));
            // In GGUF metadata, an integer that is 0 is one that is not set.
            own.is_some_and(|own| !is_ignored(own)) && keys[*key] != 0 && !scope.read_keys.borrow().contains(*key)
        };
        match keys.keys().find(is_unknown) {
            Some(key) => Err(Diagnostic::new(format!(
                "the key {key:?} is {}, which may change the model and is not supported",
                brief(&keys[key])
            ))),
            None => Ok(files),
        }
    }

    /// A key with dots lies within objects, and a null value leaves its key out.
    fn files(&self, scope: &Scope<'_, 'a>, tensors: &dyn TensorTable) -> Result<BTreeMap<String, Value>, Fault<'a>> {
        let mut files = BTreeMap::new();
        for (name, entries) in &self.rules.files {
            for (path, expr) in entries {
                let value = scope.evaluate(expr, Locals::new(tensors, None))?;
                if !value.is_null() {
                    let mut place: &mut Value = files.entry(name.to_string()).or_default();
                    for key in path.split('.') {
                        if !place.is_null() && !place.is_object() {
                            return Err(Fault::new(path, format!("`{key}` lies within a value that is no object")));
                        }
                        place = &mut place[key];
                    }
                    *place = value.into_owned();
                }
            }
        }
        Ok(files)
    }

    /// A rule names a tensor, or a module, whose tensors keep their last word.
    fn rename(&self, scope: &Scope<'_, 'a>, tensors: &mut dyn TensorTable) -> Result<(), Fault<'a>> {
        for from in tensors.names() {
            let rule =
                |name: &str| self.rules.names.iter().find_map(|(pattern, to)| Some((*to, capture(pattern, name)?)));
            let (module, suffix) = from.split_at(from.rfind('.').unwrap_or(from.len()));
            let found = rule(&from).map(|found| (found, "")).or_else(|| Some((rule(module)?, suffix)));
            if let Some(((template, i), suffix)) = found
                && let Some(to) = fill(template, scope, Locals::new(tensors, i))?
            {
                apply(tensors, TensorChange::Rename { to: to + suffix, from })?;
            }
        }
        Ok(())
    }
}

/// Gives `Some` if `name` fits the pattern, with the number in it if the pattern has one.
fn capture(pattern: &str, name: &str) -> Option<Option<u64>> {
    let Some((head, tail)) = pattern.split_once(NUMBER) else { return (pattern == name).then_some(None) };
    let digits = name.strip_prefix(head)?.strip_suffix(tail)?;
    digits.parse().ok().filter(|number: &u64| number.to_string() == digits).map(Some)
}

/// Replaces each `{expression}` with its value. If one is null, there is no name.
fn fill<'a>(template: &'a str, scope: &Scope<'_, 'a>, locals: Locals) -> Result<Option<String>, Fault<'a>> {
    let (mut name, mut rest) = (String::new(), template);
    while let Some((head, open)) = rest.split_once('{') {
        let (inside, tail) = open.split_once('}').ok_or_else(|| Fault::new(open, "expected a closing `}`"))?;
        match &*scope.evaluate(&Expr::parse(inside)?, locals)? {
            Value::Null => return Ok(None),
            Value::String(text) => name = name + head + text,
            other => name = name + head + &brief(other),
        }
        rest = tail;
    }
    Ok(Some(name + rest))
}

/// A tensor that does not suit a change is the checkpoint's fault, so the error points into no dialect.
fn apply(tensors: &mut dyn TensorTable, change: TensorChange) -> Result<(), Fault<'static>> {
    tensors.apply(change).map_err(|message| Fault::new("", message))
}

fn run<'a>(step: &Step<'a>, scope: &Scope<'_, 'a>, tensors: &mut dyn TensorTable) -> Result<(), Fault<'a>> {
    let pattern = match step {
        Step::Split { tensor, .. } | Step::TransposeRows { tensor, .. } | Step::Flatten(tensor) => Some(tensor.0),
        Step::Join { tensors, .. } => tensors.first().map(|tensor| tensor.0),
        Step::Integers { .. } => None,
    };
    let fitting =
        |pattern| tensors.names().into_iter().filter_map(|name| Some((capture(pattern, &name)?, name))).collect();
    for (i, tensor) in pattern.map_or(vec![(None, String::new())], fitting) {
        let locals = Locals::new(tensors, i);
        let value = |text: &'a str| scope.evaluate(&Expr::parse(text)?, locals);
        let name = |Text(text)| {
            fill(text, scope, locals)?.ok_or_else(|| Fault::new(text, "the metadata lacks a key for this"))
        };
        let unfit = |text: &'a str, expected: &str, found: &Value| {
            Fault::new(text, format!("expected {expected}, found {}", brief(found)))
        };
        let change = match step {
            Step::Split { axis, into, .. } => {
                let part = |&(part, Text(size)): &(&'a str, Text<'a>)| {
                    let found = value(size)?;
                    Ok((name(Text(part))?, found.as_u64().ok_or_else(|| unfit(size, "a size", &found))? as usize))
                };
                TensorChange::Split { tensor, axis: *axis, parts: into.0.iter().map(part).collect::<Result<_, _>>()? }
            }
            Step::Join { tensors, axis, into } => {
                let tensors = tensors.iter().copied().map(name).collect::<Result<_, _>>()?;
                TensorChange::Join { tensors, axis: *axis, into: name(*into)? }
            }
            Step::TransposeRows { grid, .. } => {
                let found = value(grid.0)?;
                let grid =
                    serde::Deserialize::deserialize(&*found).map_err(|_| unfit(grid.0, "three sizes", &found))?;
                TensorChange::TransposeRows { tensor, grid }
            }
            Step::Flatten(_) => TensorChange::Flatten(tensor),
            Step::Integers { name: template, values } => {
                let found = value(values.0)?;
                if found.is_null() {
                    continue;
                }
                let values =
                    serde::Deserialize::deserialize(&*found).map_err(|_| unfit(values.0, "integers", &found))?;
                TensorChange::Integers { name: name(*template)?, values }
            }
        };
        apply(tensors, change)?;
    }
    Ok(())
}
