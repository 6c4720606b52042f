//! Dialects: how an exporter names and arranges the tensors that a graph asks for.

use serde::Deserialize;
use serde_json::Value;

use crate::expr::{Expr, ExprKind, Infix};
use crate::scheme::formula;
use crate::source::{Entries, Fault, Text, Version};
use crate::{Diagnostic, Formula, Source};

#[derive(Deserialize)]
#[serde(rename = "Dialect", deny_unknown_fields)]
struct DialectSyntax<'a> {
    #[serde(rename = "version")]
    _version: Version,
    #[serde(borrow)]
    when: Option<Text<'a>>,
    #[serde(default)]
    prefixes: Vec<Text<'a>>,
    #[serde(default)]
    skip: Vec<Text<'a>>,
    #[serde(default)]
    layers: Vec<Text<'a>>,
    #[serde(default)]
    layouts: Vec<LayoutSyntax<'a>>,
    #[serde(default)]
    fixes: Entries<'a, Text<'a>>,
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
    /// A bank whose tensors have a leading axis of experts. Each expert's rows are `parts` matrices, one after another.
    Stacked { module: String, part: usize, parts: usize },
    /// Modules that each hold a run of the rows. `{s}` stands for the shard.
    Sharded(String),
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
    skip: Vec<Pattern>,
    layers: Vec<String>,
    layouts: Vec<(Pattern, Layout)>,
    fixes: Vec<(Pattern, Formula)>,
}

impl Dialect {
    /// Checks a file, and adds its rules if its condition holds for a checkpoint's config and tensor names.
    pub fn add(&mut self, source: &Source, config: &Value, tensors: &[&str]) -> Result<(), Diagnostic> {
        let syntax: DialectSyntax = source.parse()?;
        let when = syntax.when.map_or(Ok(Value::Bool(true)), |when| evaluate(&Expr::parse(when.0)?, config, tensors));
        let mut extended = self.clone();
        extended.extend(&syntax).map_err(|fault| source.locate(fault))?;
        if holds(&when.map_err(|fault| source.locate(fault))?) {
            *self = extended;
        }
        Ok(())
    }

    /// A tensor's name as graphs spell it.
    pub fn strip_prefixes<'n>(&self, mut name: &'n str) -> &'n str {
        while let Some(rest) = self.prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)) {
            name = rest;
        }
        name
    }

    /// Whether a tensor that nothing claims may be left unread.
    pub fn skips(&self, name: &str) -> bool {
        self.skip.iter().any(|pattern| pattern.capture(name).is_some())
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
            let (Layout::Separate(module) | Layout::Stacked { module, .. } | Layout::Sharded(module)) = &mut layout;
            *module = module.replacen('*', captured, 1);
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

    fn extend<'a>(&mut self, syntax: &DialectSyntax<'a>) -> Result<(), Fault<'a>> {
        for &Text(prefix) in &syntax.prefixes {
            if prefix.is_empty() {
                return Err(Fault::new(prefix, "a prefix cannot be empty"));
            }
            self.prefixes.push(prefix.to_owned());
        }
        for &pattern in &syntax.skip {
            self.skip.push(Pattern::parse(pattern)?);
        }
        self.layers.extend(syntax.layers.iter().map(|prefix| prefix.0.to_owned()));
        for layout in &syntax.layouts {
            self.layouts.push(parse_layout(layout)?);
        }
        for &(pattern, Text(fix)) in &syntax.fixes.0 {
            self.fixes.push((Pattern::parse(Text(pattern))?, formula(&Expr::parse(fix)?, &["w"])?));
        }
        Ok(())
    }
}

fn parse_layout<'a>(syntax: &LayoutSyntax<'a>) -> Result<(Pattern, Layout), Fault<'a>> {
    let (matrix, layout) = match *syntax {
        LayoutSyntax::Renamed { matrix, at } => (matrix, Layout::Separate(Pattern::parse(at)?.0)),
        LayoutSyntax::Stacked { matrix, at, part } => {
            let (part, parts) = part.unwrap_or((0, 1));
            if part >= parts {
                return Err(Fault::new(at.0, "`part` is (index, count), with the index below the count"));
            }
            (matrix, Layout::Stacked { module: Pattern::parse(at)?.0, part: part.into(), parts: parts.into() })
        }
        LayoutSyntax::Sharded { at, .. } if !at.0.contains("{s}") => {
            return Err(Fault::new(at.0, "expected `{s}` where the shard's number goes"));
        }
        LayoutSyntax::Sharded { matrix, at } => (matrix, Layout::Sharded(Pattern::parse(at)?.0)),
    };
    Ok((Pattern::parse(matrix)?, layout))
}

fn holds(value: &Value) -> bool {
    !matches!(value, Value::Null | Value::Bool(false))
}

/// A key that the config lacks is null, which counts as false.
fn evaluate<'a>(expr: &Expr<'a>, config: &Value, tensors: &[&str]) -> Result<Value, Fault<'a>> {
    let unexpected =
        || Fault::new(expr.text, "expected `config.KEY`, `has('PATTERN')`, constants, == != ! && || or ??");
    Ok(match &expr.kind {
        ExprKind::Int(value) => (*value).into(),
        ExprKind::Bool(value) => (*value).into(),
        ExprKind::Str(value) => (*value).into(),
        ExprKind::Name(name) => {
            let keys = name.strip_prefix("config.").ok_or_else(unexpected)?;
            keys.split('.').fold(config, |value, key| &value[key]).clone()
        }
        ExprKind::Call("has", arguments) => {
            let [Expr { kind: ExprKind::Str(pattern), .. }] = arguments[..] else { return Err(unexpected()) };
            let pattern = Pattern::parse(Text(pattern))?;
            tensors.iter().any(|name| pattern.capture(name).is_some()).into()
        }
        ExprKind::Not(x) => (!holds(&evaluate(x, config, tensors)?)).into(),
        ExprKind::Infix(op, a, b) => match (op, evaluate(a, config, tensors)?, evaluate(b, config, tensors)?) {
            (Infix::And, a, b) => (holds(&a) && holds(&b)).into(),
            (Infix::Or, a, b) => (holds(&a) || holds(&b)).into(),
            (Infix::Equal, a, b) => (a == b).into(),
            (Infix::NotEqual, a, b) => (a != b).into(),
            (Infix::Default, Value::Null, value) | (Infix::Default, value, _) => value,
            _ => return Err(unexpected()),
        },
        _ => return Err(unexpected()),
    })
}
