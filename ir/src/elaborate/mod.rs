//! Turns a model's definitions and its config into a graph, by inlining blocks and unrolling layers.
//!
//! Numbers are nodes too: `builder` folds whatever is constant, and drops what ends up unused. `steps` runs the
//! entries of a block, `evaluate` the expressions in them, `builtins` their calls, and `value` converts the results.

mod builder;
mod builtins;
mod evaluate;
mod steps;
mod value;

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value as Json};

use crate::expr::{Expr, ExprKind};
use crate::source::{Fault, Text};
use crate::syntax::{Block, Entry, File, Step};
use crate::verify::type_of;
use crate::{DType, ElaborateOptions, Graph, Op, ValueId};
use builder::{Builder, Results};
use value::Value;

/// How deep blocks, functions, params and expressions may nest in one another.
const MAX_DEPTH: usize = 128;

type Outcome<'a, T> = Result<T, Fault<'a>>;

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
    functions: HashMap<&'a str, Function<'a>>,
    blocks: HashMap<&'a str, Block<'a>>,
    entries: BTreeMap<&'a str, Entry<'a>>,
    pub main: Vec<(&'a str, Step<'a>)>,
}

impl<'a> Definitions<'a> {
    /// Later definitions replace earlier ones of the same name.
    pub fn add(&mut self, file: File<'a>) -> Outcome<'a, ()> {
        let (params, requires, functions, blocks, entries, main) = match file {
            File::Model { params, requires, functions, blocks, entries, main, .. } => {
                (params, requires, functions, blocks, entries, main.0)
            }
            File::Blocks { params, requires, functions, blocks, entries, .. } => {
                (params, requires, functions, blocks, entries, vec![])
            }
        };
        for (name, text) in params.0 {
            self.params.insert(plain_name(name)?, Expr::parse(text.0)?);
        }
        for (signature, body) in functions.0 {
            let ExprKind::Call(name, inputs) = Expr::parse(signature)?.kind else {
                return Err(Fault::new(signature, "expected a signature such as `name(x, y)`"));
            };
            let inputs = inputs.iter().map(|input| plain_name(input.text)).collect::<Outcome<_>>()?;
            self.functions.insert(name, Function { inputs, body: Expr::parse(body.0)? });
        }
        self.requires.extend(requires.0);
        self.blocks.extend(blocks.0);
        self.entries.extend(entries.0);
        if !main.is_empty() {
            self.main = main;
        }
        Ok(())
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
    depth: usize,
    /// The entries that are being built.
    entries: Vec<&'a str>,
    /// Those of the graph under way.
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
) -> Outcome<'a, Graph> {
    let (params, entries, exports, layer_starts) = Default::default();
    let (layers, builder) = (options.layers, Builder::new());
    let mut elaborator =
        Elaborator { definitions, config, layers, builder, params, depth: 0, entries, exports, layer_starts };
    for &(condition, message) in &definitions.requires {
        if !elaborator.holds(Text(condition))? {
            return Err(Fault::new(condition, format!("this config is not supported: {}", message.0)));
        }
    }
    let mut built = Vec::new();
    let is_wanted = |entry: &str| options.entries.iter().any(|name| name == entry || name == "*");
    for (&name, entry) in definitions.entries.iter().filter(|entry| is_wanted(entry.0)) {
        if entry.when.map_or(Ok(true), |condition| elaborator.holds(condition))? {
            built.push(name);
        }
    }
    // Params may ask which entries there are.
    elaborator.params.clear();
    elaborator.entries.clone_from(&built);
    let main = elaborator.graph(&definitions.main, "", "main to end in f32[n] logits")?;
    let entries = built.into_iter().map(|name| {
        let results = elaborator.graph(&definitions.entries[name].nodes.0, name, "an entry to end in f32[n]")?;
        Ok((name.to_owned(), results))
    });
    let entries = entries.collect::<Outcome<_>>()?;
    let graph = elaborator.builder.finish(main, entries);
    if let Some(node) = graph.nodes.iter().find(|node| matches!(node.op, Op::WholeAttention { .. })) {
        let message = format!("{} is a WholeAttention, which only an entry may have", node.path);
        return Err(Fault::new(definitions.main[0].0, message));
    }
    Ok(graph)
}
