//! The expressions of GGUF dialects, whose values are JSON.
//!
//! A dotted name is a metadata key, in which `arch` stands for the architecture. A key that the file lacks is null, and
//! arithmetic on null gives null, so that an optional key needs no condition.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::table::TensorTable;
use crate::expr::{Expr, ExprKind, Infix};
use crate::source::Fault;

const MAX_DEPTH: usize = 128;
/// Bounds the work of params that use one another many times.
const MAX_STEPS: usize = 1 << 24;
const MAX_TEXT_BYTES: usize = 1024;
const MAX_JOINED_ITEMS: usize = 1024;
const FUNCTIONS: &str = "has(x), shape(tensor), floats(tensor), find(list, x), slice(list, start, length), \
                         present(list), min(list), max(list), common(list), each(list, expression of x), \
                         object(key, value, ..)";

pub(super) struct Scope<'s, 'a> {
    pub keys: &'s Map<String, Value>,
    pub architecture: &'s str,
    pub params: &'s HashMap<&'a str, Expr<'a>>,
    /// The metadata keys that some expression has asked for.
    pub read_keys: RefCell<HashSet<String>>,
    pub steps: Cell<usize>,
}

/// What changes from one expression to the next.
#[derive(Clone, Copy)]
pub(super) struct Locals<'l> {
    pub tensors: &'l dyn TensorTable,
    /// The number in a tensor's name, or the index of the item within `each`.
    pub i: Option<u64>,
    /// The item within `each`.
    x: Option<&'l Value>,
    depth: usize,
}

impl<'l> Locals<'l> {
    pub fn new(tensors: &'l dyn TensorTable, i: Option<u64>) -> Locals<'l> {
        Locals { tensors, i, x: None, depth: 0 }
    }
}

pub(super) fn holds(value: &Value) -> bool {
    !matches!(value, Value::Null | Value::Bool(false)) && *value != 0
}

type Evaluated<'s, 'a> = Result<Cow<'s, Value>, Fault<'a>>;

impl<'s, 'a> Scope<'s, 'a> {
    pub fn evaluate(&self, expr: &Expr<'a>, locals: Locals) -> Evaluated<'s, 'a> {
        self.steps.set(self.steps.get() + 1);
        if locals.depth >= MAX_DEPTH || self.steps.get() > MAX_STEPS {
            return Err(Fault::new(
                expr.text,
                format!("params may nest {MAX_DEPTH} deep, and take {MAX_STEPS} steps in all"),
            ));
        }
        let locals = Locals { depth: locals.depth + 1, ..locals };
        let (value, fail) = (|x: &Expr<'a>| self.evaluate(x, locals), |message: String| Fault::new(expr.text, message));
        Ok(Cow::Owned(match &expr.kind {
            ExprKind::Int(number) => (*number).into(),
            ExprKind::Float(number) => (*number).into(),
            ExprKind::Bool(truth) => (*truth).into(),
            ExprKind::Str(text) => (*text).into(),
            ExprKind::Name(name) => return self.named(name, locals),
            ExprKind::List(items) => {
                items.iter().map(|item| value(item).map(Cow::into_owned)).collect::<Result<_, _>>()?
            }
            ExprKind::Index(list, index) => {
                let (list, index) = (value(list)?, value(index)?.as_u64());
                index.and_then(|index| list.get(index as usize)).cloned().unwrap_or_default()
            }
            ExprKind::Neg(x) => arithmetic(Infix::Sub, &0.into(), &*value(x)?).map_err(fail)?,
            ExprKind::Not(x) => (!holds(&*value(x)?)).into(),
            ExprKind::Conditional(parts) => return value(&parts[if holds(&*value(&parts[0])?) { 1 } else { 2 }]),
            // Both sides are evaluated, so that the keys of both count as honoured.
            ExprKind::Infix(op, a, b) => match (op, value(a)?, value(b)?) {
                (Infix::Default, a, b) => return Ok(if a.is_null() { b } else { a }),
                (Infix::And, a, b) => (holds(&a) && holds(&b)).into(),
                (Infix::Or, a, b) => (holds(&a) || holds(&b)).into(),
                (Infix::Equal, a, b) => are_equal(&a, &b).into(),
                (Infix::NotEqual, a, b) => (!are_equal(&a, &b)).into(),
                (op, a, b) => arithmetic(*op, &a, &b).map_err(fail)?,
            },
            ExprKind::Call("each", arguments) if arguments.len() == 2 => match value(&arguments[0])?.as_array() {
                Some(items) => {
                    let of_item = |(i, item)| {
                        self.evaluate(&arguments[1], Locals { x: Some(item), i: Some(i), ..locals })
                            .map(Cow::into_owned)
                    };
                    (0..).zip(items).map(of_item).collect::<Result<_, _>>()?
                }
                None => Value::Null,
            },
            ExprKind::Call(name, arguments) => {
                let arguments = arguments.iter().map(value).collect::<Result<Vec<_>, _>>()?;
                call(name, &Vec::from_iter(arguments.iter().map(|argument| &**argument)), locals.tensors)
                    .map_err(fail)?
            }
        }))
    }

    fn named(&self, name: &'a str, locals: Locals) -> Evaluated<'s, 'a> {
        if name.contains('.') {
            let key = name.strip_prefix("arch.").map_or(name.into(), |rest| format!("{}.{rest}", self.architecture));
            let value = self.keys.get(&key).unwrap_or(&Value::Null);
            self.read_keys.borrow_mut().insert(key);
            return Ok(Cow::Borrowed(value));
        }
        match (name, self.params.get(name), locals.i, locals.x) {
            (_, Some(param), ..) => self.evaluate(param, locals),
            ("i", _, Some(i), _) => Ok(Cow::Owned(i.into())),
            ("x", _, _, Some(x)) => Ok(Cow::Owned(x.clone())),
            ("absent", ..) => Ok(Cow::Owned(Value::Null)),
            _ => Err(Fault::new(name, format!("expected a param or a metadata key, found `{name}`"))),
        }
    }
}

/// The width and kind of a number follow the file's writer.
fn are_equal(a: &Value, b: &Value) -> bool {
    if a.is_f64() || b.is_f64() { a.as_f64() == b.as_f64() } else { a == b }
}

/// A value for an error, which a long list would flood.
pub(super) fn brief(value: &Value) -> String {
    value.to_string().chars().take(60).collect()
}

fn arithmetic(op: Infix, a: &Value, b: &Value) -> Result<Value, String> {
    let compare = |a: f64, b: f64| match op {
        Infix::Less => Some(a < b),
        Infix::LessEqual => Some(a <= b),
        Infix::Greater => Some(a > b),
        Infix::GreaterEqual => Some(a >= b),
        _ => None,
    };
    let integers = |a: i64, b: i64| match op {
        Infix::Add => a.checked_add(b),
        Infix::Sub => a.checked_sub(b),
        Infix::Mul => a.checked_mul(b),
        Infix::Div => a.checked_div(b),
        Infix::Rem => a.checked_rem(b),
        _ => None,
    };
    let floats = |a: f64, b: f64| match op {
        Infix::Add => Some(a + b),
        Infix::Sub => Some(a - b),
        Infix::Mul => Some(a * b),
        Infix::Div => Some(a / b),
        _ => None,
    };
    let result = match (a, b, a.as_i64().zip(b.as_i64()), a.as_f64().zip(b.as_f64())) {
        (Value::Null, ..) | (_, Value::Null, ..) => Some(Value::Null),
        (Value::String(text), Value::String(_) | Value::Number(_), ..) if op == Infix::Add => {
            let joined = text.clone() + &b.as_str().map_or_else(|| b.to_string(), String::from);
            (joined.len() <= MAX_TEXT_BYTES).then(|| joined.into())
        }
        (Value::Array(a), Value::Array(b), ..) if op == Infix::Add => {
            (a.len() + b.len() <= MAX_JOINED_ITEMS).then(|| [&a[..], b].concat().into())
        }
        (.., Some((a, b))) if compare(a, b).is_some() => compare(a, b).map(Value::from),
        (.., Some((a, b)), _) => integers(a, b).map(Value::from),
        (.., Some((a, b))) => floats(a, b).filter(|result| result.is_finite()).map(Value::from),
        _ => None,
    };
    result.ok_or_else(|| format!("this cannot be computed from {} and {}", brief(a), brief(b)))
}

fn call(name: &str, arguments: &[&Value], tensors: &dyn TensorTable) -> Result<Value, String> {
    let integers = |items: &[Value]| items.iter().map(Value::as_i64).collect::<Option<Vec<_>>>().unwrap_or_default();
    Ok(match (name, arguments) {
        ("has", [value]) => (!value.is_null()).into(),
        ("shape", [Value::String(tensor)]) => tensors.shape(tensor).into(),
        ("floats", [Value::String(tensor)]) => {
            tensors.shape(tensor).map(|_| tensors.floats(tensor)).transpose()?.into()
        }
        ("find", [Value::Array(items), wanted]) => items.iter().position(|item| are_equal(item, wanted)).into(),
        ("slice", [Value::Array(items), start, length]) => {
            let range = start.as_u64().zip(length.as_u64());
            range.and_then(|(start, length)| items.get(start as usize..)?.get(..length as usize)).into()
        }
        ("present", [Value::Array(items)]) => {
            let mut seen = HashSet::new();
            let distinct = Vec::from_iter(items.iter().filter(|item| !item.is_null() && seen.insert(*item)).cloned());
            Some(distinct).filter(|items| !items.is_empty()).into()
        }
        ("min" | "max", [number @ Value::Number(_)]) => (*number).clone(),
        ("min", [Value::Array(items)]) => integers(items).into_iter().min().into(),
        ("max", [Value::Array(items)]) => integers(items).into_iter().max().into(),
        ("common", [list]) => {
            let mut items = list.as_array().into_iter().flatten().filter(|item| holds(item));
            items.next().filter(|first| items.all(|item| item == *first)).unwrap_or(list).clone()
        }
        ("object", _) if arguments.len().is_multiple_of(2) && !arguments.contains(&&Value::Null) => {
            let entry =
                |pair: &[&Value]| (pair[0].as_str().map_or_else(|| brief(pair[0]), String::from), pair[1].clone());
            Value::Object(arguments.chunks(2).map(entry).collect())
        }
        ("shape" | "floats" | "find" | "slice" | "present" | "min" | "max", [Value::Null, ..]) => Value::Null,
        ("object", _) if arguments.len().is_multiple_of(2) => Value::Null,
        _ => {
            let found = Vec::from_iter(arguments.iter().map(|argument| brief(argument))).join(", ");
            return Err(format!("expected one of {FUNCTIONS}; found {name}({found})"));
        }
    })
}
