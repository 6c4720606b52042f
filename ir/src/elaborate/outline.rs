//! What each file defines and mentions, read without evaluating it, and the misspellings that this shows.

use std::collections::{BTreeSet, HashSet};

use crate::Source;
use crate::expr::{Expr, ExprKind};
use crate::source::{Fault, Text};
use crate::spelling::{intended_key, nearest};
use crate::syntax::{Contents, Step};

/// Every file imports this one first, if the library has it.
pub(crate) const DEFAULTS: &str = "blocks/defaults.ron";
/// Shorter names, such as `D` and `H`, are all within an edit or two of each other.
const MIN_COMPARED_BYTES: usize = 4;

/// A param, function, block or entry, by that word and its name.
type Definition<'a> = (&'static str, &'a str);

pub(super) struct Outline<'a> {
    source: &'a Source,
    is_model: bool,
    imports: Vec<&'a str>,
    defined: Vec<Definition<'a>>,
    used: HashSet<Definition<'a>>,
    /// Every name that follows a dot or is a quoted index, in order: the config keys that the file reads.
    keys: Vec<&'a str>,
    /// Whether the file has `config_keys`.
    pub states_keys: bool,
    honours: Vec<&'a str>,
    ignores: Vec<&'a str>,
    /// The words of all its `config_keys`.
    stated: Vec<&'a str>,
}

impl<'a> Outline<'a> {
    pub fn new(source: &'a Source, file: &Contents<'a>) -> Outline<'a> {
        let names = |list: &[Text<'a>]| Vec::from_iter(list.iter().map(|text| text.0));
        let (honours, ignores) =
            file.config_keys.as_ref().map(|keys| (names(&keys.honours), names(&keys.ignores))).unwrap_or_default();
        let neutral = || file.config_keys.iter().flat_map(|keys| &keys.neutral.0);
        let stated = honours.iter().chain(&ignores).copied().chain(neutral().map(|entry| entry.0));
        let mut outline = Outline {
            source,
            is_model: file.is_model,
            imports: [vec![DEFAULTS], names(&file.imports)].concat(),
            defined: Vec::new(),
            used: HashSet::new(),
            keys: Vec::new(),
            states_keys: file.config_keys.is_some(),
            stated: stated.flat_map(|key| key.split('.')).collect(),
            honours,
            ignores,
        };
        for &(name, text) in &file.params.0 {
            outline.defined.push(("param", name.trim()));
            outline.read(text);
        }
        for &(signature, body) in &file.functions.0 {
            outline.defined.push(("function", signature.split('(').next().unwrap_or(signature).trim()));
            outline.read(body);
        }
        for (name, block) in &file.blocks.0 {
            outline.defined.push(("block", name));
            block.inputs.0.iter().for_each(|input| outline.read(input.1));
            block.nodes.0.iter().for_each(|node| outline.read_step(&node.1));
        }
        for (name, entry) in &file.entries.0 {
            outline.defined.push(("entry", entry.role.map_or(name, |role| role.key())));
            let conditions = entry.requires.0.iter().map(|condition| Text(condition.0));
            entry.when.into_iter().chain(conditions).for_each(|text| outline.read(text));
            entry.nodes.0.iter().for_each(|node| outline.read_step(&node.1));
        }
        file.main.0.iter().for_each(|node| outline.read_step(&node.1));
        file.requires.0.iter().chain(&file.context_limits.0).for_each(|entry| outline.read(Text(entry.0)));
        neutral().for_each(|entry| outline.read(entry.1));
        file.images.iter().flat_map(|images| images.expressions()).for_each(|text| outline.read(text));
        outline
    }

    /// Whether the file honours or ignores a key. One that states no keys is taken to honour those that it reads.
    pub fn answers_for(&self, key: &str) -> bool {
        self.ignores.contains(&key) || if self.states_keys { &self.honours } else { &self.keys }.contains(&key)
    }

    fn read_step(&mut self, step: &Step<'a>) {
        match step {
            Step::Call { block, .. } | Step::Repeat { block, .. } => _ = self.used.insert(("block", block.0)),
            Step::If { then, otherwise, .. } => [then, otherwise].into_iter().for_each(|step| self.read_step(step)),
            Step::Match { cases, .. } => cases.0.iter().for_each(|case| self.read_step(&case.1)),
            _ => {}
        }
        step.expressions().into_iter().for_each(|text| self.read(text));
    }

    /// An expression that does not parse is reported if it is ever evaluated.
    fn read(&mut self, text: Text<'a>) {
        let Ok(expr) = Expr::parse(text.0) else { return };
        expr.visit(&mut |part| match part.kind {
            ExprKind::Name(name) => {
                let mut words = name.split('.');
                self.used.extend(words.next().map(|first| ("param", first)));
                self.keys.extend(words);
            }
            ExprKind::Index(_, ref index) => {
                if let ExprKind::Str(key) = index.kind {
                    self.keys.push(key);
                }
            }
            ExprKind::Call(name, _) => _ = self.used.insert(("function", name)),
            _ => {}
        });
    }
}

/// The outlines of a model and of all its imports. The model's own comes last.
#[derive(Default)]
pub(super) struct Outlines<'a>(pub Vec<Outline<'a>>);

impl<'a> Outlines<'a> {
    pub fn check(&self) -> Result<(), Fault<'a>> {
        self.0.iter().enumerate().try_for_each(|(index, file)| {
            let imported = self.imported_by(file);
            self.check_overrides(file, &imported, index + 1 == self.0.len())?;
            if file.states_keys { check_stated_keys(file, &imported) } else { Ok(()) }
        })
    }

    /// Each definition that nothing uses, as its file, its name, and the path of each of that file's imports.
    pub fn unused(&self) -> Vec<[&'a str; 3]> {
        let mut found = Vec::new();
        for file in &self.0 {
            let is_unused = |definition: &&Definition<'a>| self.0.iter().all(|other| !other.used.contains(*definition));
            for &(_, name) in file.defined.iter().filter(is_unused) {
                found.extend(
                    self.imported_by(file).iter().map(|import| [file.source.name(), name, import.source.name()]),
                );
            }
        }
        found
    }

    /// The files that `file` imports, directly or not.
    fn imported_by(&self, file: &Outline<'a>) -> Vec<&Outline<'a>> {
        let (mut seen, mut pending, mut found) = (BTreeSet::from([file.source.name()]), file.imports.clone(), vec![]);
        while let Some(path) = pending.pop() {
            if let Some(import) = self.0.iter().find(|other| other.source.name() == path).filter(|_| seen.insert(path))
            {
                pending.extend(&import.imports);
                found.push(import);
            }
        }
        found
    }

    /// A definition that replaces nothing and that nothing uses is refused if it resembles an imported one. In a model
    /// that states its keys, as its imports do, it is refused whatever its name.
    fn check_overrides(&self, file: &Outline<'a>, imported: &[&Outline<'a>], is_chosen: bool) -> Result<(), Fault<'a>> {
        let roles = crate::Role::ALL.map(|role| ("entry", role.key()));
        let inherited = Vec::from_iter(imported.iter().flat_map(|import| import.defined.iter().copied()).chain(roles));
        // A user's file may have replaced the import for which a built-in model defines something.
        let is_strict =
            is_chosen && file.states_keys && imported.iter().all(|file| file.states_keys || file.keys.is_empty());
        for definition @ &(kind, name) in &file.defined {
            if inherited.contains(definition) || self.0.iter().any(|other| other.used.contains(definition)) {
                continue;
            }
            let candidates = || inherited.iter().filter(|other| !file.defined.contains(other));
            let Some((edits, intended)) = nearest(name, candidates().map(|other| other.1)) else { continue };
            // A file of blocks may lend definitions that this model has no use for, so only a near miss counts there.
            let allowed_edits = (name.len().max(intended.len()) / if file.is_model { 3 } else { 8 }).max(1);
            let resembles = edits == 0 || (name.len() >= MIN_COMPARED_BYTES && edits <= allowed_edits);
            if resembles || (is_strict && kind != "entry") {
                let intended_kind = candidates().find(|other| other.1 == intended).map_or(kind, |other| other.0);
                let problem = format!("the {kind} `{name}` replaces nothing, and nothing uses it");
                return Err(Fault::new(name, format!("{problem}; the nearest is the {intended_kind} `{intended}`")));
            }
        }
        Ok(())
    }

    /// The key that was meant, if `key` is absent because it is misspelt. `key` is a slice of a file, and `present` are
    /// the keys of the object that lacks it.
    pub fn intended_key<'k>(&'k self, key: &str, present: impl Iterator<Item = &'k str>) -> Option<&'k str> {
        let stated = || self.0.iter().flat_map(|file| file.stated.iter().copied());
        let file = self.0.iter().find(|file| file.source.holds(key))?;
        if file.states_keys || stated().any(|known| known == key) {
            return None;
        }
        // A file that reads both spellings knows that they are two keys.
        intended_key(key, present.chain(stated())).filter(|intended| !file.keys.contains(intended))
    }
}

/// A file that states its keys reads only those that it or an import lists, and reads all that it claims to honour.
fn check_stated_keys<'a>(file: &Outline<'a>, imported: &[&Outline<'a>]) -> Result<(), Fault<'a>> {
    let known = || imported.iter().copied().chain([file]).flat_map(|other| other.stated.iter().copied());
    if let Some(key) = file.keys.iter().find(|key| !known().any(|stated| stated == **key)) {
        let hint = nearest(key, known()).map(|(_, other)| format!("; the nearest is `{other}`")).unwrap_or_default();
        return Err(Fault::new(key, format!("the config key `{key}` is not among the `config_keys`{hint}")));
    }
    match file.honours.iter().find(|key| !key.split('.').all(|word| file.keys.contains(&word))) {
        Some(key) => Err(Fault::new(key, format!("this file claims to honour `{key}`, but never reads it"))),
        None => Ok(()),
    }
}
