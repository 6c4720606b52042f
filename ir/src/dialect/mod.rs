//! Dialects: how an exporter names and arranges the tensors that a graph asks for.

mod condition;
mod declaration;
mod manifest;

use std::borrow::Cow;
use std::num::NonZeroU16;
use std::ops::Range;

use serde::Deserialize;
use serde_json::{Map, Value};

pub use self::condition::Facts;
use self::condition::{check_spelling, holds};
use self::declaration::DeclarationSyntax;
pub use self::declaration::{Matching, ModuleList, Recipe};
use self::manifest::ManifestSyntax;
pub use self::manifest::{ManifestFormat, ManifestPart, TableManifest};
use crate::expr::{Expr, ExprKind};
use crate::scheme::formula;
use crate::source::{Entries, Fault, Text, Version};
use crate::{Diagnostic, Formula, Source, Unary};

const MAX_JOINED: usize = 16;

#[derive(Deserialize)]
#[serde(rename = "Dialect", deny_unknown_fields)]
struct DialectSyntax<'a> {
    #[serde(rename = "version")]
    _version: Version,
    #[serde(borrow)]
    when: Option<Text<'a>>,
    #[serde(default)]
    requires: Entries<'a, Text<'a>>,
    #[serde(default)]
    overrides: Entries<'a, Text<'a>>,
    #[serde(default)]
    ties: Vec<Tie>,
    #[serde(default)]
    prefixes: Vec<Text<'a>>,
    #[serde(default)]
    renames: Entries<'a, Text<'a>>,
    #[serde(default)]
    skip: Vec<Text<'a>>,
    #[serde(default)]
    layers: Vec<Text<'a>>,
    extra_layers: Option<ExtraLayersSyntax<'a>>,
    #[serde(default)]
    merged_axes: Entries<'a, u8>,
    #[serde(default)]
    layouts: Vec<LayoutSyntax<'a>>,
    #[serde(default)]
    fixes: Entries<'a, Text<'a>>,
    #[serde(default)]
    groups: Entries<'a, Text<'a>>,
    draft_scheme: Option<String>,
    manifest: Option<ManifestSyntax<'a>>,
    manifest_format: Option<ManifestFormat>,
    #[serde(default)]
    row_ranges: Vec<RowRangesSyntax<'a>>,
    declares: Option<DeclarationSyntax<'a>>,
    #[serde(default)]
    trust: Entries<'a, Trust>,
    #[serde(default)]
    fused_names: Vec<(Text<'a>, Text<'a>)>,
}

#[derive(Deserialize)]
#[serde(rename = "ExtraLayers", deny_unknown_fields)]
struct ExtraLayersSyntax<'a> {
    #[serde(borrow)]
    from: Text<'a>,
    count: Text<'a>,
    at: Text<'a>,
}

#[derive(Deserialize)]
#[serde(rename = "RowRanges", deny_unknown_fields)]
struct RowRangesSyntax<'a> {
    #[serde(borrow)]
    table: Text<'a>,
    starts: Text<'a>,
    sizes: Text<'a>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
enum LayoutSyntax<'a> {
    Renamed {
        #[serde(borrow)]
        matrix: Text<'a>,
        at: Text<'a>,
    },
    Stacked {
        matrix: Text<'a>,
        at: Text<'a>,
        part: Option<(u8, u8)>,
        #[serde(default)]
        interleaved: bool,
        #[serde(default)]
        transposed: bool,
    },
    Joined {
        matrices: Vec<Text<'a>>,
        at: Text<'a>,
        row_multiple: Option<NonZeroU16>,
    },
    Sharded {
        matrix: Text<'a>,
        at: Text<'a>,
    },
}

/// A place where a matrix may lie, as the name of a module.
#[derive(Clone, Debug, PartialEq)]
pub enum Layout {
    /// One module per matrix. In a bank, `{e}` stands for the expert.
    Separate(String),
    /// A bank whose tensors have a leading axis of experts. Each expert's rows are `parts` matrices.
    Stacked { module: String, part: usize, parts: usize, order: StackOrder },
    /// One module with the rows of several of the graph's matrices, then padding up to a multiple of `row_multiple`.
    Joined { module: String, matrices: Vec<String>, row_multiple: usize },
    /// Modules that each hold a run of the rows. `{s}` stands for the shard.
    Sharded(String),
}

/// How the rows of one expert lie in a stack. By default its matrices come one after another, row by row.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StackOrder {
    /// The matrices take turns, a row each.
    pub interleaved: bool,
    /// The last two axes of the tensors are swapped.
    pub transposed: bool,
}

impl Layout {
    /// The module that shows whether the layout is in use.
    pub fn first_module(&self) -> String {
        let (Layout::Separate(module)
        | Layout::Stacked { module, .. }
        | Layout::Joined { module, .. }
        | Layout::Sharded(module)) = self;
        module.replace("{e}", "0").replace("{s}", "0")
    }
}

/// When the config's declaration of a matrix is held against its tensors.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    Never,
    /// For matrices that exporters leave unquantised without declaring that.
    IfQuantised,
    Always,
}

/// Two matrices that the config declares to be one. Whether they are depends on which tensors are stored.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tie {
    /// The matrix that a tied model reads for both.
    pub matrix: String,
    pub copy: String,
    /// The config key from which the model file learns whether they are tied.
    pub key: String,
    /// The group of `matrix` if they are.
    pub group: String,
}

/// A name in which one `*` may stand for any text.
#[derive(Clone, Debug)]
struct Pattern(String);

impl Pattern {
    fn parse(Text(text): Text<'_>) -> Result<Pattern, Fault<'_>> {
        match text.matches('*').count() {
            0 | 1 => Ok(Pattern(text.to_owned())),
            _ => Err(Fault::new(text, "a pattern may hold only one `*`")),
        }
    }

    /// What the `*` stands for, if `name` matches.
    fn capture<'n>(&self, name: &'n str) -> Option<&'n str> {
        match self.0.split_once('*') {
            Some((head, tail)) => name.strip_prefix(head)?.strip_suffix(tail),
            None => (self.0 == name).then_some(""),
        }
    }
}

/// The rules of every dialect file that applies to one checkpoint.
#[derive(Clone, Debug, Default)]
pub struct Dialect {
    prefixes: Vec<String>,
    renames: Vec<(Pattern, String)>,
    manifests: Vec<(Pattern, TableManifest)>,
    manifest_format: Option<ManifestFormat>,
    ties: Vec<Tie>,
    skip: Vec<Pattern>,
    layers: Vec<String>,
    /// Stored layers that the main graph does not run, each run of them with the prefix that it gets instead.
    extra_layers: Vec<(Range<u64>, String)>,
    merged_axes: Vec<(Pattern, usize)>,
    layouts: Vec<(Pattern, Layout)>,
    fixes: Vec<(Pattern, Formula)>,
    groups: Vec<(Pattern, String)>,
    draft_scheme: Option<String>,
    declarations: Vec<Vec<ModuleList>>,
    /// The patterns here match groups, not matrices.
    trust: Vec<(Pattern, Trust)>,
    fused_names: Vec<(Pattern, String)>,
    row_ranges: Vec<(Pattern, [String; 2])>,
}

impl<'a> DialectSyntax<'a> {
    fn applies(&self, facts: Facts) -> Result<bool, Fault<'a>> {
        self.when.map_or(Ok(true), |Text(when)| Ok(holds(&facts.evaluate(&Expr::parse(when)?, &[])?)))
    }
}

impl Dialect {
    /// The config keys that a file sets for a checkpoint. The model and every dialect then read them as the config's.
    pub fn overrides(source: &Source, facts: Facts) -> Result<Map<String, Value>, Diagnostic> {
        let syntax: DialectSyntax = source.parse()?;
        let value = |Text(text)| {
            Expr::parse(text).and_then(|expr| facts.evaluate(&expr, &[])).map_err(|fault| source.locate(fault))
        };
        let mut values = Map::new();
        for &(key, text) in &syntax.overrides.0 {
            values.insert(key.to_owned(), value(text)?);
        }
        let applies = !values.is_empty() && syntax.applies(facts).map_err(|fault| source.locate(fault))?;
        values.retain(|_, value| applies && !value.is_null());
        Ok(values)
    }

    pub fn applies(source: &Source, facts: Facts) -> Result<bool, Diagnostic> {
        source.parse::<DialectSyntax>()?.applies(facts).map_err(|fault| source.locate(fault))
    }

    /// Refuses a file whose conditions misspell one of the config's keys, and so would quietly never hold.
    pub fn check_spelling(source: &Source, config: &Value) -> Result<(), Diagnostic> {
        let DialectSyntax { when, requires, overrides, .. } = source.parse()?;
        let mut conditions = when.into_iter().chain(requires.0.iter().chain(&overrides.0).map(|entry| entry.1));
        conditions.try_for_each(|condition| check_spelling(condition.0, config)).map_err(|fault| source.locate(fault))
    }

    /// Checks a file, and adds its rules if its condition holds for a checkpoint.
    pub fn add(&mut self, source: &Source, facts: Facts) -> Result<(), Diagnostic> {
        let syntax: DialectSyntax = source.parse()?;
        let value = |text| facts.evaluate(&Expr::parse(text)?, &[]);
        let mut add = || {
            let applies = syntax.applies(facts)?;
            let mut extended = self.clone();
            extended.extend(&syntax)?;
            for &(complaint, Text(condition)) in &syntax.requires.0 {
                if !holds(&value(condition)?) && applies {
                    return Err(Fault::new(condition, complaint));
                }
            }
            if let Some(ManifestSyntax { matrix, file, modes }) = &syntax.manifest
                && let (matrix, Value::String(file)) = (Pattern::parse(*matrix)?, value(file.0)?)
            {
                extended.manifests.push((matrix, TableManifest { file, modes: modes.clone() }));
            }
            if let Some(ExtraLayersSyntax { from, count, at }) = syntax.extra_layers
                && let (Some(from), Some(count)) = (value(from.0)?.as_u64(), value(count.0)?.as_u64())
            {
                extended.extra_layers.push((from..from.saturating_add(count), at.0.to_owned()));
            }
            if let Some(declaration) = &syntax.declares {
                let nothing = Facts { config: &Value::Null, declared: &Value::Null, tensors: &[] };
                extended.declarations.push(declaration.read(if applies { facts } else { nothing })?);
            }
            if applies {
                *self = extended;
            }
            Ok(())
        };
        add().map_err(|fault| source.locate(fault))
    }

    /// A tensor's name with no prefixes, and renamed by the first rule that matches.
    pub fn plain_name<'n>(&self, mut name: &'n str) -> Cow<'n, str> {
        while let Some(rest) = self.prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)) {
            name = rest;
        }
        let name = self.in_extra_layer(name).map_or(name.into(), Cow::Owned);
        let renamed = self.renames.iter().find_map(|(from, to)| Some(to.replacen('*', from.capture(&name)?, 1)));
        renamed.map_or(name, Cow::Owned)
    }

    /// The name that a tensor gets if it belongs to one of the `extra_layers`.
    fn in_extra_layer(&self, name: &str) -> Option<String> {
        self.extra_layers.iter().find_map(|(layers, at)| {
            let (number, rest) = self.layers.iter().find_map(|prefix| name.strip_prefix(prefix))?.split_once('.')?;
            let layer = number.parse().ok().filter(|layer| layers.contains(layer))?;
            Some(format!("{at}{}.{rest}", layer - layers.start))
        })
    }

    /// The axis of a stored tensor that counts as one with the axis after it.
    pub fn merged_axis(&self, stored_name: &str) -> Option<usize> {
        self.merged_axes.iter().find(|(pattern, _)| pattern.capture(stored_name).is_some()).map(|&(_, axis)| axis)
    }

    /// The manifest that describes a graph's matrix, if the checkpoint's own index does not.
    pub fn manifest(&self, matrix: &str) -> Option<&TableManifest> {
        self.manifests.iter().find(|(pattern, _)| pattern.capture(matrix).is_some()).map(|(_, manifest)| manifest)
    }

    pub fn manifest_format(&self) -> Option<&ManifestFormat> {
        self.manifest_format.as_ref()
    }

    pub fn ties(&self) -> &[Tie] {
        &self.ties
    }

    /// Makes the two matrices one. `stored_at` is the module of the copy, if only the copy is stored.
    pub fn apply_tie(&mut self, tie: &Tie, stored_at: Option<String>) {
        let matrix = Pattern(tie.matrix.clone());
        match stored_at {
            Some(module) => self.layouts.push((matrix.clone(), Layout::Separate(module))),
            None => self.skip.push(Pattern(format!("{}.*", tie.copy))),
        }
        self.groups.push((matrix, tie.group.clone()));
    }

    /// Whether a tensor that nothing claims may be left unread.
    pub fn skips(&self, name: &str) -> bool {
        self.skipping_pattern(name).is_some()
    }

    pub fn skipping_pattern(&self, name: &str) -> Option<&str> {
        self.skip.iter().find(|pattern| pattern.capture(name).is_some()).map(|pattern| &*pattern.0)
    }

    /// What the config declares, by each dialect that reads it. In each, the first list that covers a module decides.
    pub fn declarations(&self) -> &[Vec<ModuleList>] {
        &self.declarations
    }

    /// The lowest trust that any dialect gives the matrix's group.
    pub fn trust(&self, matrix: &str) -> Trust {
        let group = self.group(matrix);
        let given = self.trust.iter().filter(|(pattern, _)| pattern.capture(group).is_some());
        given.map(|&(_, trust)| trust).min().unwrap_or(Trust::Always)
    }

    /// The integer parameters that hold the starts and the sizes of the ranges of rows that a table must have.
    pub fn row_ranges(&self, table: &str) -> Option<[String; 2]> {
        self.row_ranges.iter().find_map(|(pattern, params)| {
            pattern.capture(table).map(|captured| params.each_ref().map(|param| param.replacen('*', captured, 1)))
        })
    }

    /// The names by which a config may call a module together with others.
    pub fn fused_names(&self, module: &str) -> Vec<String> {
        self.fused_names
            .iter()
            .filter_map(|(part, fused)| Some(fused.replacen('*', part.capture(module)?, 1)))
            .collect()
    }

    /// The number of the layer that a tensor belongs to.
    pub fn layer_of(&self, name: &str) -> Option<usize> {
        self.layers.iter().find_map(|prefix| name.strip_prefix(prefix)?.split('.').next()?.parse().ok())
    }

    /// Where a graph's matrix may lie: under its own name, then wherever the rules say.
    pub fn layouts(&self, matrix: &str) -> Vec<Layout> {
        let mut layouts = vec![Layout::Separate(matrix.to_owned())];
        for (pattern, layout) in &self.layouts {
            let Some(captured) = pattern.capture(matrix) else { continue };
            let mut layout = layout.clone();
            let fill = |name: &mut String| *name = name.replacen('*', captured, 1);
            match &mut layout {
                Layout::Separate(module) | Layout::Stacked { module, .. } | Layout::Sharded(module) => fill(module),
                Layout::Joined { module, matrices, .. } => matrices.iter_mut().chain([module]).for_each(fill),
            }
            if !layouts.contains(&layout) {
                layouts.push(layout);
            }
        }
        layouts
    }

    /// The formulas that turn each stored element of a parameter into what the graph expects, in order.
    pub fn fixes(&self, param: &str) -> Vec<Formula> {
        self.fixes.iter().filter(|(pattern, _)| pattern.capture(param).is_some()).map(|(_, fix)| fix.clone()).collect()
    }

    /// The group that `--quantize` and `sinter inspect` count a graph's matrix in.
    pub fn group(&self, matrix: &str) -> &str {
        self.groups.iter().rfind(|(pattern, _)| pattern.capture(matrix).is_some()).map_or("other", |(_, group)| group)
    }

    /// The scheme that a draft head is narrowed to by default.
    pub fn draft_scheme(&self) -> Option<&str> {
        self.draft_scheme.as_deref()
    }

    fn extend<'a>(&mut self, syntax: &DialectSyntax<'a>) -> Result<(), Fault<'a>> {
        for &Text(prefix) in &syntax.prefixes {
            if prefix.is_empty() {
                return Err(Fault::new(prefix, "a prefix cannot be empty"));
            }
            self.prefixes.push(prefix.to_owned());
        }
        for &(from, to) in &syntax.renames.0 {
            self.renames.push((Pattern::parse(Text(from))?, Pattern::parse(to)?.0));
        }
        for &(pattern, Text(group)) in &syntax.groups.0 {
            self.groups.push((Pattern::parse(Text(pattern))?, group.to_owned()));
        }
        self.draft_scheme = syntax.draft_scheme.clone().or(self.draft_scheme.take());
        self.manifest_format = syntax.manifest_format.clone().or(self.manifest_format.take());
        self.ties.extend_from_slice(&syntax.ties);
        for &(groups, trust) in &syntax.trust.0 {
            self.trust.push((Pattern::parse(Text(groups))?, trust));
        }
        for &RowRangesSyntax { table, starts, sizes } in &syntax.row_ranges {
            self.row_ranges.push((Pattern::parse(table)?, [Pattern::parse(starts)?.0, Pattern::parse(sizes)?.0]));
        }
        for &(part, fused) in &syntax.fused_names {
            self.fused_names.push((Pattern::parse(part)?, Pattern::parse(fused)?.0));
        }
        for &pattern in &syntax.skip {
            self.skip.push(Pattern::parse(pattern)?);
        }
        for &(pattern, axis) in &syntax.merged_axes.0 {
            self.merged_axes.push((Pattern::parse(Text(pattern))?, axis.into()));
        }
        self.layers.extend(syntax.layers.iter().map(|prefix| prefix.0.to_owned()));
        for layout in &syntax.layouts {
            self.layouts.extend(parse_layout(layout)?);
        }
        for &(pattern, Text(fix)) in &syntax.fixes.0 {
            self.fixes.push((Pattern::parse(Text(pattern))?, parse_fix(fix)?));
        }
        Ok(())
    }
}

/// A fix is arithmetic on `w`, or the logarithm of that.
fn parse_fix(text: &str) -> Result<Formula, Fault<'_>> {
    let expr = Expr::parse(text)?;
    match &expr.kind {
        ExprKind::Call("log", arguments) if arguments.len() == 1 => {
            Ok(Formula::Unary(Unary::Log, Box::new(formula(&arguments[0], &["w"])?)))
        }
        _ => formula(&expr, &["w"]),
    }
}

fn parse_layout<'a>(syntax: &LayoutSyntax<'a>) -> Result<Vec<(Pattern, Layout)>, Fault<'a>> {
    let (matrix, layout) = match *syntax {
        LayoutSyntax::Renamed { matrix, at } => (matrix, Layout::Separate(Pattern::parse(at)?.0)),
        LayoutSyntax::Stacked { matrix, at, part, interleaved, transposed } => {
            let (part, parts) = part.unwrap_or((0, 1));
            if part >= parts {
                return Err(Fault::new(at.0, "`part` is (index, count), with the index below the count"));
            }
            let (module, order) = (Pattern::parse(at)?.0, StackOrder { interleaved, transposed });
            (matrix, Layout::Stacked { module, part: part.into(), parts: parts.into(), order })
        }
        LayoutSyntax::Joined { ref matrices, at, row_multiple } => {
            if matrices.len() > MAX_JOINED {
                return Err(Fault::new(at.0, format!("a module may join at most {MAX_JOINED} matrices")));
            }
            let layout = Layout::Joined {
                module: Pattern::parse(at)?.0,
                matrices: matrices.iter().map(|matrix| matrix.0.to_owned()).collect(),
                row_multiple: row_multiple.map_or(1, |multiple| multiple.get().into()),
            };
            return matrices.iter().map(|&matrix| Ok((Pattern::parse(matrix)?, layout.clone()))).collect();
        }
        LayoutSyntax::Sharded { at, .. } if !at.0.contains("{s}") => {
            return Err(Fault::new(at.0, "expected `{s}` where the shard's number goes"));
        }
        LayoutSyntax::Sharded { matrix, at } => (matrix, Layout::Sharded(Pattern::parse(at)?.0)),
    };
    Ok(vec![(Pattern::parse(matrix)?, layout)])
}
