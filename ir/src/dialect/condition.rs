//! The expressions of dialects, which ask about a checkpoint's config and tensor names.

use serde_json::Value;

use super::Pattern;
use crate::expr::{Expr, ExprKind, Infix};
use crate::source::{Fault, Text};
use crate::spelling::intended_key;

/// What is known of a checkpoint before any dialect applies.
#[derive(Clone, Copy, Debug)]
pub struct Facts<'a> {
    pub config: &'a Value,
    /// The object in which the exporter declares its quantisation, or null.
    pub declared: &'a Value,
    /// Each tensor's name as the files spell it, with its shape.
    pub tensors: &'a [(&'a str, &'a [usize])],
}

pub(super) fn holds(value: &Value) -> bool {
    !matches!(value, Value::Null | Value::Bool(false))
}

impl Facts<'_> {
    /// A key that is not there is null, which counts as false.
    pub(super) fn evaluate<'a>(&self, expr: &Expr<'a>, locals: &[(&str, &Value)]) -> Result<Value, Fault<'a>> {
        let expected = "expected `config.KEY`, `declared.KEY`, `has('PATTERN')`, `shape('PATTERN')`, \
                        `contains(LIST, X)`, constants, [index] == != ! && || ?? or ? :";
        let (unexpected, value) = (|| Fault::new(expr.text, expected), |x| self.evaluate(x, locals));
        Ok(match &expr.kind {
            ExprKind::Int(value) => (*value).into(),
            ExprKind::Bool(value) => (*value).into(),
            ExprKind::Str(value) => (*value).into(),
            ExprKind::List(items) => items.iter().map(value).collect::<Result<_, _>>()?,
            ExprKind::Name("absent") => Value::Null,
            ExprKind::Name(name) => {
                let (mut keys, roots) = (name.split('.'), [("config", self.config), ("declared", self.declared)]);
                let first = keys.next();
                let root = roots.iter().chain(locals).find(|root| Some(root.0) == first).ok_or_else(unexpected)?;
                keys.fold(root.1, |value, key| &value[key]).clone()
            }
            ExprKind::Call(name @ ("has" | "shape"), arguments) => {
                let [Expr { kind: ExprKind::Str(pattern), .. }] = arguments[..] else { return Err(unexpected()) };
                let pattern = Pattern::parse(Text(pattern))?;
                let found = self.tensors.iter().find(|tensor| pattern.capture(tensor.0).is_some());
                if *name == "has" { found.is_some().into() } else { found.map(|tensor| tensor.1).into() }
            }
            ExprKind::Call("contains", arguments) if arguments.len() == 2 => {
                let wanted = value(&arguments[1])?;
                value(&arguments[0])?.as_array().is_some_and(|items| items.contains(&wanted)).into()
            }
            ExprKind::Index(list, index) => {
                let index = value(index)?.as_u64().ok_or_else(unexpected)?;
                value(list)?[index as usize].clone()
            }
            ExprKind::Conditional(parts) => {
                let (condition, then, otherwise) = (value(&parts[0])?, value(&parts[1])?, value(&parts[2])?);
                if holds(&condition) { then } else { otherwise }
            }
            ExprKind::Not(x) => (!holds(&value(x)?)).into(),
            ExprKind::Infix(op, a, b) => match (op, value(a)?, value(b)?) {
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
}

/// Refuses a condition that reads a key which the config lacks, but which is a slip away from one that it has.
pub(super) fn check_spelling<'a>(condition: &'a str, config: &Value) -> Result<(), Fault<'a>> {
    let mut paths = Vec::new();
    Expr::parse(condition)?.visit(&mut |part| {
        if let ExprKind::Name(name) = part.kind {
            paths.extend(name.strip_prefix("config."));
        }
    });
    let is_read = |key: &str| paths.iter().any(|path| path.split('.').any(|word| word == key));
    for path in &paths {
        let mut object = config;
        for key in path.split('.') {
            let present = object.as_object().filter(|keys| !keys.contains_key(key)).into_iter().flatten();
            if let Some(intended) = intended_key(key, present.map(|entry| &**entry.0)).filter(|key| !is_read(key)) {
                return Err(Fault::new(key, format!("the config has no key `{key}`; the nearest is `{intended}`")));
            }
            object = &object[key];
        }
    }
    Ok(())
}
