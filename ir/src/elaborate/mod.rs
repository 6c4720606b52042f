//! Turns a model's definitions and its config into a graph, by inlining blocks and unrolling layers.
//!
//! Numbers are nodes too: `builder` folds whatever is constant, and drops what ends up unused. `steps` runs the
//! entries of a block, `evaluate` the expressions in them, `builtins` their calls, and `value` converts the results.
//! Before any of that, `outline` looks for misspelt names and `config` refuses what the model does not honour.

mod builder;
mod builtins;
mod collections;
mod config;
mod evaluate;
mod outline;
mod sequence_ops;
mod steps;
mod value;

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Map, Value as Json};

use crate::expr::{Expr, ExprKind};
use crate::lifts::{check_lifts, is_lifted};
use crate::source::{Fault, Text};
use crate::syntax::{Block, Contents, Entry, Images, Step};
use crate::verify::type_of;
use crate::{DType, Graph, Op, Role, SequenceOp, Settings, Source, ValueId};
use builder::{Builder, Results};
pub(crate) use outline::DEFAULTS;
use outline::{Outline, Outlines};
use value::Value;

/// How deep blocks, functions, params and expressions may nest in one another.
const MAX_DEPTH: usize = 128;

type Outcome<'a, T> = Result<T, Fault<'a>>;

#[derive(Clone, Debug, Default)]
pub struct ElaborateOptions {
    /// The most times that a `Repeat` runs.
    pub layers: Option<usize>,
    /// The library path of the model to use, whatever the config's `model_type`.
    pub graph: Option<String>,
    /// The keys of the entries to build, or `*` for all. One whose conditions fail is left out.
    pub entries: Vec<String>,
}

struct Function<'a> {
    inputs: Vec<&'a str>,
    body: Expr<'a>,
}

/// Everything that a model and its imports define.
#[derive(Default)]
pub(crate) struct Definitions<'a> {
    params: HashMap<&'a str, Expr<'a>>,
    /// Conditions, each with what to say if it fails.
    requires: Vec<(&'a str, Text<'a>)>,
    /// The messages of all `requires` and `context_limits`, lifted ones included.
    messages: Vec<&'a str>,
    functions: HashMap<&'a str, Function<'a>>,
    blocks: HashMap<&'a str, Block<'a>>,
    /// By their role's key or else their name, each with its name.
    entries: BTreeMap<&'a str, (&'a str, Entry<'a>)>,
    /// As in `ConfigKeys`.
    neutral: BTreeMap<&'a str, Text<'a>>,
    /// Expressions that give a number of tokens or nothing, each with the reason for the limit.
    context_limits: Vec<(&'a str, Text<'a>)>,
    images: Option<Images<'a>>,
    outlines: Outlines<'a>,
    pub main: Vec<(&'a str, Step<'a>)>,
}

impl<'a> Definitions<'a> {
    /// Later definitions replace earlier ones of the same name.
    pub fn add(&mut self, source: &'a Source, file: Contents<'a>) -> Outcome<'a, ()> {
        self.outlines.0.push(Outline::new(source, &file));
        for (name, text) in file.params.0 {
            self.params.insert(plain_name(name)?, Expr::parse(text.0)?);
        }
        for (signature, body) in file.functions.0 {
            let ExprKind::Call(name, inputs) = Expr::parse(signature)?.kind else {
                return Err(Fault::new(signature, "expected a signature such as `name(x, y)`"));
            };
            let inputs = inputs.iter().map(|input| plain_name(input.text)).collect::<Outcome<_>>()?;
            self.functions.insert(name, Function { inputs, body: Expr::parse(body.0)? });
        }
        let mut keys = HashSet::new();
        for (name, entry) in file.entries.0 {
            let key = entry.role.map_or(name, |role| role.key());
            if !keys.insert(key) {
                return Err(Fault::new(name, "an earlier entry of this file has the same role"));
            }
            self.entries.insert(key, (name, entry));
        }
        check_lifts(&file.lifts, &self.messages)?;
        for conditions in [&mut self.requires, &mut self.context_limits] {
            conditions.retain(|(_, message)| !is_lifted(message.0, &file.lifts));
        }
        self.messages.extend(file.requires.0.iter().chain(&file.context_limits.0).map(|(_, message)| message.0));
        self.requires.extend(file.requires.0);
        self.blocks.extend(file.blocks.0);
        self.neutral.extend(file.config_keys.into_iter().flat_map(|keys| keys.neutral.0));
        self.context_limits.extend(file.context_limits.0);
        self.images = file.images.or(self.images.take());
        if !file.main.0.is_empty() {
            self.main = file.main.0;
        }
        Ok(())
    }

    /// Drops every condition on the config, so that a graph is built for one that the files would refuse.
    pub fn waive_conditions(&mut self) {
        self.requires.clear();
        self.neutral.clear();
    }

    /// As `Outlines::unused`.
    pub fn unused(&self) -> Vec<[&'a str; 3]> {
        self.outlines.unused()
    }

    /// Whether some file reads or ignores a key. One that only has to be neutral counts if `is_checked`.
    pub fn knows_key(&self, key: &str, is_checked: bool) -> bool {
        self.outlines.0.iter().any(|file| file.answers_for(key)) || (is_checked && self.neutral.contains_key(key))
    }
}

fn plain_name(text: &str) -> Outcome<'_, &str> {
    match Expr::parse(text) {
        Ok(Expr { kind: ExprKind::Name(name), .. }) if !name.contains('.') => Ok(name),
        _ => Err(Fault::new(text, "expected a name made of letters, digits and `_`")),
    }
}

/// Attaches a position to an error of the builder.
trait At<T> {
    fn at(self, text: &str) -> Outcome<'_, T>;
}

impl<T> At<T> for Result<T, String> {
    fn at(self, text: &str) -> Outcome<'_, T> {
        self.map_err(|message| Fault::new(text, message))
    }
}

/// The names that one run of a block or function has bound.
type Locals<'a> = HashMap<&'a str, Value<'a>>;

struct Elaborator<'a> {
    definitions: &'a Definitions<'a>,
    config: &'a Map<String, Json>,
    layers: Option<usize>,
    builder: Builder,
    /// Params are evaluated when first used; `None` marks one under way.
    params: HashMap<&'a str, Option<Value<'a>>>,
    /// The params that the `with` of an enclosing `Call` has set.
    set_params: Locals<'a>,
    depth: usize,
    /// The keys and the names of the entries that are being built.
    entries: Vec<&'a str>,
    /// The exports of the graph that is being built.
    exports: Vec<(String, ValueId)>,
    layer_starts: Vec<ValueId>,
}

impl<'a> Elaborator<'a> {
    fn nested<T>(&mut self, at: &'a str, body: impl FnOnce(&mut Self) -> Outcome<'a, T>) -> Outcome<'a, T> {
        if self.depth >= MAX_DEPTH {
            return Err(Fault::new(at, format!("definitions may nest at most {MAX_DEPTH} deep, and cannot recurse")));
        }
        self.builder.charge(at.len() + 1).at(at)?;
        self.depth += 1;
        let result = body(self);
        self.depth -= 1;
        result
    }

    fn holds(&mut self, condition: Text<'a>) -> Outcome<'a, bool> {
        let value = self.text(condition, &Locals::new())?;
        self.truth(&value)
    }

    /// Runs `main` or an entry, which must end as `expected`.
    fn graph(&mut self, steps: &'a [(&'a str, Step<'a>)], at: &'a str, expected: &str) -> Outcome<'a, Results> {
        let result = self.run(steps, Locals::new(), &steps::Place::default(), at).map_err(|mut fault| {
            fault.message = format!("{} (in {})", fault.message, self.builder.path);
            fault
        })?;
        let output = self.tensor(&result)?;
        let node = self.builder.node(output);
        if node.dtype != DType::F32 || node.shape.len() != 1 {
            return Err(Fault::new(result.at, format!("expected {expected}, found {}", type_of(node))));
        }
        let (exports, layer_starts) = (std::mem::take(&mut self.exports), std::mem::take(&mut self.layer_starts));
        Ok(Results { output, exports, layer_starts })
    }
}

pub(crate) fn elaborate<'a>(
    definitions: &'a Definitions<'a>,
    config: &'a Map<String, Json>,
    options: &ElaborateOptions,
) -> Outcome<'a, (Graph, Settings)> {
    definitions.outlines.check()?;
    let (params, set_params, entries, exports, layer_starts) = Default::default();
    let (layers, builder) = (options.layers, Builder::new());
    let mut elaborator = Elaborator {
        definitions,
        config,
        layers,
        builder,
        params,
        set_params,
        depth: 0,
        entries,
        exports,
        layer_starts,
    };
    elaborator.check_config()?;
    let (mut built, mut settings) = (Vec::new(), Settings::default());
    let is_wanted = |key: &str| options.entries.iter().any(|wanted| wanted == key || wanted == "*");
    for (&key, (name, entry)) in definitions.entries.iter().filter(|entry| is_wanted(entry.0)) {
        if entry.when.map_or(Ok(true), |condition| elaborator.holds(condition))? {
            match elaborator.first_unmet(&entry.requires.0)? {
                Some((_, reason)) => settings.refused_entries.push((key.to_owned(), reason.to_owned())),
                None => built.push((key, *name, entry)),
            }
        }
    }
    // Params may call `has_entry`, so those that were evaluated before the entries were known are evaluated again.
    elaborator.params.clear();
    elaborator.entries = built.iter().flat_map(|&(key, name, _)| [key, name]).collect();
    settings.context_limit = elaborator.context_limit()?;
    let images = definitions.images.as_ref().filter(|_| elaborator.entries.contains(&Role::ImagePatches.key()));
    settings.images = images.map(|images| elaborator.image_settings(images)).transpose()?;
    let main = elaborator.graph(&definitions.main, "", "main to end in f32[n] logits")?;
    let entries = built.into_iter().map(|(key, name, entry)| {
        Ok((key.to_owned(), elaborator.graph(&entry.nodes.0, name, "an entry to end in f32[n]")?))
    });
    let entries = entries.collect::<Outcome<_>>()?;
    let graph = elaborator.builder.finish(main, entries);
    if let Some(node) = graph.nodes.iter().find(|node| matches!(node.op, Op::Sequence(SequenceOp::WholeAttention(_)))) {
        let message = format!("{} is a WholeAttention, which only an entry may have", node.path);
        return Err(Fault::new(definitions.main[0].0, message));
    }
    Ok((graph, settings))
}
