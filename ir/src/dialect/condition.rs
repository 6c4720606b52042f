//! The expressions of dialects, which ask about a checkpoint's config and tensor names.

use serde_json::Value;

use super::Pattern;
use crate::expr::{Expr, ExprKind, Infix};
use crate::source::{Fault, Text};

/// What is known of a checkpoint before any dialect applies.
#[derive(Clone, Copy, Debug)]
pub struct Facts<'a> {
    pub config: &'a Value,
    /// The object in which the exporter declares its quantisation, or null.
    pub declared: &'a Value,
    /// As the files spell them.
    pub tensors: &'a [&'a str],
}

pub(super) fn holds(value: &Value) -> bool {
    !matches!(value, Value::Null | Value::Bool(false))
}

impl Facts<'_> {
    /// A key that is not there is null, which counts as false.
    pub(super) fn evaluate<'a>(&self, expr: &Expr<'a>, locals: &[(&str, &Value)]) -> Result<Value, Fault<'a>> {
        let expected = "expected `config.KEY`, `declared.KEY`, `has('PATTERN')`, constants, == != ! && || or ??";
        let (unexpected, value) = (|| Fault::new(expr.text, expected), |x| self.evaluate(x, locals));
        Ok(match &expr.kind {
            ExprKind::Int(value) => (*value).into(),
            ExprKind::Bool(value) => (*value).into(),
            ExprKind::Str(value) => (*value).into(),
            ExprKind::List(items) => items.iter().map(value).collect::<Result<_, _>>()?,
            ExprKind::Name(name) => {
                let (mut keys, roots) = (name.split('.'), [("config", self.config), ("declared", self.declared)]);
                let first = keys.next();
                let root = roots.iter().chain(locals).find(|root| Some(root.0) == first).ok_or_else(unexpected)?;
                keys.fold(root.1, |value, key| &value[key]).clone()
            }
            ExprKind::Call("has", arguments) => {
                let [Expr { kind: ExprKind::Str(pattern), .. }] = arguments[..] else { return Err(unexpected()) };
                let pattern = Pattern::parse(Text(pattern))?;
                self.tensors.iter().any(|name| pattern.capture(name).is_some()).into()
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
