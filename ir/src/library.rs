//! A set of RON files, and the choice of a model among them.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::elaborate::{DEFAULTS, Definitions, ElaborateOptions, elaborate};
use crate::source::Fault;
use crate::spelling::hint;
use crate::syntax::File;
use crate::verify::check_draft_entry;
use crate::{Diagnostic, Graph, Settings, Source};

const MAX_IMPORT_DEPTH: usize = 32;
/// Folders whose files describe checkpoints or text rather than graphs.
const STORAGE_FOLDERS: [&str; 3] = ["schemes/", "dialects/", "chat/"];

/// This file `ignores` the keys that no model has a use for, so that they are not reported as unread.
const METADATA: &str = "checks/metadata.ron";

/// What a model file makes of a config that it was not written for.
pub struct Sketch {
    pub path: String,
    /// The first of the types that the file serves.
    pub model_type: String,
    pub graph: Graph,
    pub unread_keys: Vec<String>,
    /// Why the file would refuse the config, if it would.
    pub refusal: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Library {
    files: Vec<Source>,
    /// The files that a later one at the same path has replaced.
    replaced: Vec<Source>,
}

impl Library {
    pub fn new() -> Library {
        Library::default()
    }

    /// Replaces any file at the same path. Of the models that match a `model_type`, the last one added wins.
    pub fn add(&mut self, path: &str, text: &str) {
        self.replaced.extend(self.files.extract_if(.., |file| file.name() == path));
        self.files.push(Source::new(path, text));
    }

    /// The files with their paths, in the order in which they were added.
    pub fn files(&self) -> impl DoubleEndedIterator<Item = (&str, &Source)> {
        self.files.iter().map(|file| (file.name(), file))
    }

    /// Builds the graph for the contents of a `config.json`. A self-contained graph can be given `null`.
    pub fn elaborate(&self, config: &Value, options: &ElaborateOptions) -> Result<Graph, Diagnostic> {
        self.elaborate_with_settings(config, options).map(|(graph, _)| graph)
    }

    pub fn elaborate_with_settings(
        &self,
        config: &Value,
        options: &ElaborateOptions,
    ) -> Result<(Graph, Settings), Diagnostic> {
        let source = self.chosen(config, options)?;
        let (definitions, merged) = (self.definitions(&[source])?, merged(config));
        if definitions.main.is_empty() {
            return Err(source.error("", "expected a `Model` with at least one node in `main`"));
        }
        let (graph, settings) = elaborate(&definitions, &merged, options).map_err(|fault| self.locate(fault))?;
        check_draft_entry(&graph).map(|()| (graph, settings)).map_err(|message| source.error("", message))
    }

    /// The keys of the config that the model's files neither read nor say that they ignore.
    pub fn unread_keys(&self, config: &Value, options: &ElaborateOptions) -> Result<Vec<String>, Diagnostic> {
        self.keys_unknown_to(self.chosen(config, options)?, config, true)
    }

    /// A warning for each setting of the model that has no effect because the file that read it has been replaced.
    pub fn lost_settings(&self, config: &Value, options: &ElaborateOptions) -> Result<Vec<String>, Diagnostic> {
        if self.replaced.is_empty() {
            return Ok(Vec::new());
        }
        let is_lost = |[_, name, import]: &[&str; 3]| {
            let defines =
                |file: &Source| ["\":", "("].iter().any(|end| file.text().contains(&format!("\"{name}{end}")));
            self.replaced.iter().any(|old| old.name() == *import && defines(old))
                && !self.file(import).is_some_and(defines)
        };
        let warning = |[file, name, import]: [&str; 3]| {
            format!(
                "{file} sets `{name}`, which your {import} does not read, so results may be wrong. \
                 Copy the built-in file again, or remove yours"
            )
        };
        let (model, unread) = (self.chosen(config, options)?, self.unread_keys(config, options)?);
        let definitions = self.definitions(&[model])?;
        let lost_keys = unread.iter().filter_map(|key| {
            let old = self.replaced.iter().find(|old| old.text().contains(&format!("config.{key}")))?;
            Some(["the config", key, old.name()])
        });
        Ok(definitions.unused().into_iter().filter(is_lost).chain(lost_keys).map(warning).collect())
    }

    /// If no model file serves the config's `model_type`, what each file that can read the config would make of it.
    pub fn sketches(&self, config: &Value) -> Vec<Sketch> {
        if self.matching(config).is_ok() {
            return Vec::new();
        }
        let (merged, options) = (merged(config), ElaborateOptions::default());
        let sketch = |(source, model_types): (&Source, Vec<&str>)| {
            let (model_type, mut definitions) = (model_types.first()?.to_string(), self.definitions(&[source]).ok()?);
            let (graph, refusal) = match elaborate(&definitions, &merged, &options) {
                Ok((graph, _)) => (graph, None),
                Err(Fault { message, .. }) => {
                    definitions.waive_conditions();
                    (elaborate(&definitions, &merged, &options).ok()?.0, Some(message))
                }
            };
            let unread_keys = self.keys_unknown_to(source, config, false).ok()?;
            Some(Sketch { path: source.name().into(), model_type, graph, unread_keys, refusal })
        };
        self.models().flatten().filter_map(sketch).collect()
    }

    fn keys_unknown_to(&self, model: &Source, config: &Value, is_checked: bool) -> Result<Vec<String>, Diagnostic> {
        let definitions = self.definitions(&Vec::from_iter([model].into_iter().chain(self.file(METADATA))))?;
        let is_unread = |(key, value): &(String, Value)| !value.is_null() && !definitions.knows_key(key, is_checked);
        Ok(merged(config).into_iter().filter(is_unread).map(|(key, _)| key).collect())
    }

    fn chosen(&self, config: &Value, options: &ElaborateOptions) -> Result<&Source, Diagnostic> {
        match &options.graph {
            Some(path) => self.file(path).ok_or_else(|| Diagnostic::new(format!("there is no graph file `{path}`"))),
            None => self.matching(config),
        }
    }

    fn definitions<'a>(&'a self, files: &[&'a Source]) -> Result<Definitions<'a>, Diagnostic> {
        let (mut definitions, mut seen) = (Definitions::default(), BTreeSet::new());
        for file in self.file(DEFAULTS).into_iter().chain(files.iter().copied()) {
            self.import(file, 0, &mut seen, &mut definitions)?;
        }
        Ok(definitions)
    }

    fn file(&self, path: &str) -> Option<&Source> {
        self.files.iter().find(|file| file.name() == path)
    }

    fn locate(&self, fault: Fault<'_>) -> Diagnostic {
        match self.files.iter().find(|file| file.holds(fault.at)) {
            Some(file) => file.locate(fault),
            None => Diagnostic::new(fault.message),
        }
    }

    /// The files that may hold a model, the last added first, each with the model types that it serves.
    fn models(&self) -> impl Iterator<Item = Result<(&Source, Vec<&str>), Diagnostic>> {
        let is_graph = |file: &&Source| !STORAGE_FOLDERS.iter().any(|folder| file.name().starts_with(folder));
        self.files.iter().rev().filter(is_graph).map(|source| match source.parse()? {
            File::Model { matches, .. } => Ok((source, matches.iter().map(|name| name.0).collect())),
            File::Blocks { .. } => Ok((source, Vec::new())),
        })
    }

    fn matching(&self, config: &Value) -> Result<&Source, Diagnostic> {
        let wanted: Vec<&str> =
            [config, &config["text_config"]].iter().filter_map(|layer| layer["model_type"].as_str()).collect();
        let mut known = BTreeSet::new();
        for model in self.models() {
            let (source, model_types) = model?;
            if model_types.iter().any(|name| wanted.contains(name)) {
                return Ok(source);
            }
            known.extend(model_types);
        }
        let problem = match wanted.first() {
            Some(name) => format!("unknown model_type {name:?}"),
            None => "config.json has no model_type".to_owned(),
        };
        Err(Diagnostic::new(format!("{problem}; the known ones are {}", Vec::from_iter(known).join(", "))))
    }

    /// Adds a file's imports and then its own definitions, so that the importer's names win.
    fn import<'a>(
        &'a self,
        source: &'a Source,
        depth: usize,
        seen: &mut BTreeSet<&'a str>,
        definitions: &mut Definitions<'a>,
    ) -> Result<(), Diagnostic> {
        if !seen.insert(source.name()) {
            return Ok(());
        }
        let file = source.parse::<File>()?.contents();
        for path in &file.imports {
            if depth >= MAX_IMPORT_DEPTH {
                return Err(source.error(path.0, format!("imports may nest at most {MAX_IMPORT_DEPTH} deep")));
            }
            let hint = || hint(path.0, self.files.iter().map(Source::name));
            let missing = || source.error(path.0, format!("there is no file `{}` to import{}", path.0, hint()));
            self.import(self.file(path.0).ok_or_else(missing)?, depth + 1, seen, definitions)?;
        }
        definitions.add(source, file).map_err(|fault| source.locate(fault))
    }
}

/// The config as expressions see it, with the keys of `text_config` over those of the top level.
fn merged(config: &Value) -> Map<String, Value> {
    let mut merged = config.as_object().cloned().unwrap_or_default();
    for (key, value) in config["text_config"].as_object().into_iter().flatten() {
        if !value.is_null() || !merged.contains_key(key) {
            merged.insert(key.clone(), value.clone());
        }
    }
    merged
}
