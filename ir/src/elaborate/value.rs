//! What an expression evaluates to, and its conversion to what an op needs.

use std::rc::Rc;

use serde_json::{Map, Value as Json};

use super::builder::MAX_FOLDED_ELEMENTS;
use super::{At, Elaborator, Outcome};
use crate::primitive::Wide;
use crate::source::Fault;
use crate::verify::{count_elements, type_of};
use crate::{DType, Op, Unary, ValueId};

const MAX_LIST_DEPTH: usize = 8;

#[derive(Clone)]
pub(super) struct Value<'a> {
    pub kind: Kind<'a>,
    /// Where an error about it points.
    pub at: &'a str,
}

#[derive(Clone)]
pub(super) enum Kind<'a> {
    /// A key that the config lacks or sets to null, with the text that asked for it.
    Absent(&'a str),
    Str(&'a str),
    List(Rc<[Value<'a>]>),
    Object(&'a Map<String, Json>),
    /// A tensor or a number. Truth values are the integers 0 and 1.
    Node(ValueId),
    /// A constant integer whose division, given by its text, dropped a fraction. Using it as a float is an error.
    Truncated(ValueId, &'a str),
}

impl<'a> Value<'a> {
    fn refuse_as_float(&self) -> Outcome<'a, ()> {
        let Kind::Truncated(_, division) = self.kind else { return Ok(()) };
        let advice = "make an operand a float, as in `1.0 / 2`, or write `int(..)` around the division";
        Err(Fault::new(division, format!("this integer division drops its fraction, yet is used as a float; {advice}")))
    }
}

impl Value<'_> {
    /// The depth of nested lists, counting what it visits in `work`.
    fn list_depth(&self, work: &mut usize) -> usize {
        *work += 1;
        match &self.kind {
            Kind::List(items) => 1 + items.iter().map(|item| item.list_depth(work)).max().unwrap_or(0),
            _ => 0,
        }
    }
}

impl<'a> Elaborator<'a> {
    pub fn mismatch(&self, value: &Value<'a>, expected: &str) -> Fault<'a> {
        let found = match &value.kind {
            Kind::Absent(key) => return Fault::new(key, format!("expected {expected}, but `{key}` is absent")),
            Kind::Str(text) => format!("the string {text:?}"),
            Kind::List(items) => format!("a list of {}", items.len()),
            Kind::Object(_) => "an object".to_owned(),
            Kind::Node(node) | Kind::Truncated(node, _) => match self.scalar(*node) {
                Some(Wide::Int(number)) => number[0].to_string(),
                Some(Wide::Float(number)) => format!("{:?}", number[0]),
                None => type_of(self.builder.node(*node)),
            },
        };
        Fault::new(value.at, format!("expected {expected}, found {found}"))
    }

    pub fn scalar(&self, node: ValueId) -> Option<&Wide> {
        self.builder.known(node).filter(|_| self.builder.node(node).elements() == 1)
    }

    fn known_scalar(&self, value: &Value<'a>) -> Option<&Wide> {
        if let Kind::Node(node) | Kind::Truncated(node, _) = value.kind { self.scalar(node) } else { None }
    }

    pub fn int_value(&mut self, number: i64, at: &'a str) -> Outcome<'a, Value<'a>> {
        Ok(Value { kind: Kind::Node(self.builder.constant(Wide::Int(vec![number]), &[]).at(at)?), at })
    }

    pub fn float_value(&mut self, number: f64, at: &'a str) -> Outcome<'a, Value<'a>> {
        Ok(Value { kind: Kind::Node(self.builder.constant(Wide::Float(vec![number]), &[]).at(at)?), at })
    }

    pub fn list_value(&mut self, items: Vec<Value<'a>>, at: &'a str) -> Outcome<'a, Value<'a>> {
        let (list, mut work) = (Value { kind: Kind::List(items.into()), at }, 0);
        if list.list_depth(&mut work) > MAX_LIST_DEPTH {
            return Err(Fault::new(at, format!("lists may nest at most {MAX_LIST_DEPTH} deep")));
        }
        self.builder.charge(work).at(at)?;
        Ok(list)
    }

    pub fn json_value(&mut self, json: &'a Json, at: &'a str) -> Outcome<'a, Value<'a>> {
        let kind = match json {
            Json::Null => Kind::Absent(at),
            Json::Bool(truth) => return self.int_value((*truth).into(), at),
            Json::Number(number) => {
                return match number.as_i64() {
                    Some(integer) => self.int_value(integer, at),
                    None => self.float_value(number.as_f64().unwrap_or(f64::NAN), at),
                };
            }
            Json::String(text) => Kind::Str(text),
            Json::Array(items) => {
                let items = items.iter().map(|item| self.nested(at, |this| this.json_value(item, at)));
                let items = items.collect::<Outcome<_>>()?;
                return self.list_value(items, at);
            }
            // Transformers saves an infinite float as an object. This is the number that a bare `Infinity` is read as.
            Json::Object(_) if json["__float__"] == "Infinity" => return self.float_value(1e308, at),
            Json::Object(fields) => Kind::Object(fields),
        };
        Ok(Value { kind, at })
    }

    /// A list of constants becomes a vector.
    pub fn tensor(&mut self, value: &Value<'a>) -> Outcome<'a, ValueId> {
        match &value.kind {
            Kind::Node(node) | Kind::Truncated(node, _) => Ok(*node),
            Kind::List(items) if items.len() <= MAX_FOLDED_ELEMENTS => {
                let data = match items.iter().map(|item| self.int(item)).collect() {
                    Ok(integers) => Wide::Int(integers),
                    Err(_) => Wide::Float(items.iter().map(|item| self.number(item)).collect::<Outcome<_>>()?),
                };
                self.builder.constant(data, &[items.len()]).at(value.at)
            }
            _ => Err(self.mismatch(value, "a number or a tensor")),
        }
    }

    /// Integer constants serve wherever floats are needed; other integers are left for the type check to refuse.
    pub fn promote(&mut self, node: ValueId, at: &'a str) -> Outcome<'a, ValueId> {
        match self.builder.known(node) {
            Some(Wide::Int(_)) => self.builder.add(Op::Unary(Unary::ToFloat, node), &[]).at(at),
            None if self.builder.is_large_integer_constant(node) => {
                self.builder.add(Op::Unary(Unary::ToFloat, node), &[]).at(at)
            }
            _ => Ok(node),
        }
    }

    pub fn float_tensor(&mut self, value: &Value<'a>) -> Outcome<'a, ValueId> {
        value.refuse_as_float()?;
        let node = self.tensor(value)?;
        self.promote(node, value.at)
    }

    /// Converts values that must have one dtype: if any is a float, integer constants become floats.
    pub fn unified(&mut self, values: &[Value<'a>]) -> Outcome<'a, Vec<ValueId>> {
        let nodes: Vec<ValueId> = values.iter().map(|value| self.tensor(value)).collect::<Outcome<_>>()?;
        if nodes.iter().all(|&node| self.builder.node(node).dtype == DType::I64) {
            return Ok(nodes);
        }
        values.iter().try_for_each(Value::refuse_as_float)?;
        nodes.iter().zip(values).map(|(&node, value)| self.promote(node, value.at)).collect()
    }

    pub fn int(&self, value: &Value<'a>) -> Outcome<'a, i64> {
        match self.known_scalar(value) {
            Some(Wide::Int(number)) => Ok(number[0]),
            _ => Err(self.mismatch(value, "a constant integer")),
        }
    }

    pub fn number(&self, value: &Value<'a>) -> Outcome<'a, f64> {
        value.refuse_as_float()?;
        self.known_scalar(value).map(|number| number.float(0)).ok_or_else(|| self.mismatch(value, "a constant number"))
    }

    pub fn truth(&self, value: &Value<'a>) -> Outcome<'a, bool> {
        self.int(value).map(|number| number != 0).map_err(|_| self.mismatch(value, "a constant condition"))
    }

    pub fn at_least(&self, least: usize, value: &Value<'a>) -> Outcome<'a, usize> {
        let size = self.int(value).ok().and_then(|number| usize::try_from(number).ok()).filter(|&size| size >= least);
        size.ok_or_else(|| self.mismatch(value, &format!("a constant integer of at least {least}")))
    }

    pub fn list(&mut self, value: &Value<'a>) -> Outcome<'a, Rc<[Value<'a>]>> {
        let Kind::List(items) = &value.kind else { return Err(self.mismatch(value, "a list")) };
        self.builder.charge(items.len()).at(value.at)?;
        Ok(items.clone())
    }

    pub fn sizes(&mut self, value: &Value<'a>) -> Outcome<'a, Vec<usize>> {
        self.list(value)?.iter().map(|size| self.at_least(1, size)).collect()
    }

    pub fn shape(&mut self, value: &Value<'a>) -> Outcome<'a, Vec<usize>> {
        let shape = self.sizes(value)?;
        count_elements(&shape).at(value.at)?;
        Ok(shape)
    }

    /// An axis of `x`. Negative ones count from the end, and the default is the last.
    pub fn axis(&self, x: ValueId, axis: Option<&Value<'a>>, at: &'a str) -> Outcome<'a, usize> {
        let (node, wanted) = (self.builder.node(x), axis.map_or(Ok(-1), |axis| self.int(axis))?);
        let rank = node.shape.len() as i64;
        if (-rank..rank).contains(&wanted) {
            Ok(wanted.rem_euclid(rank) as usize)
        } else {
            Err(Fault::new(axis.map_or(at, |axis| axis.at), format!("{} has no axis {wanted}", type_of(node))))
        }
    }
}
