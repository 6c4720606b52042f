//! The functions that expressions can call without defining them.

use super::builder::MAX_FOLDED_ELEMENTS;
use super::value::{Kind, Value};
use super::{At, Elaborator, Outcome};
use crate::primitive::Wide;
use crate::source::Fault;
use crate::spelling::hint;
use crate::{Binary, DType, Op, Reduction, Unary};

const MAX_PRIME_BASE: usize = 1 << 32;

#[derive(Clone, Copy)]
enum Builtin {
    Float(Unary),
    Abs,
    Cast(DType),
    Roundable,
    Pow,
    Extreme(Binary),
    Reduce(Reduction),
    Reshape,
    Flat,
    Transpose,
    Slice,
    Concat,
    Take,
    Iota,
    Full,
    Size,
    Has,
    First,
    Find,
    Only,
    Keys,
    Primes,
    Refuse,
}

/// Each name with its inputs; an input in brackets may be left out.
const BUILTINS: &[(&str, &str, Builtin)] = &[
    ("exp", "x", Builtin::Float(Unary::Exp)),
    ("log", "x", Builtin::Float(Unary::Log)),
    ("sqrt", "x", Builtin::Float(Unary::Sqrt)),
    ("rsqrt", "x", Builtin::Float(Unary::Rsqrt)),
    ("sin", "x", Builtin::Float(Unary::Sin)),
    ("cos", "x", Builtin::Float(Unary::Cos)),
    ("tanh", "x", Builtin::Float(Unary::Tanh)),
    ("floor", "x", Builtin::Float(Unary::Floor)),
    ("sigmoid", "x", Builtin::Float(Unary::Sigmoid)),
    ("softplus", "x", Builtin::Float(Unary::Softplus)),
    ("abs", "x", Builtin::Abs),
    ("float", "x", Builtin::Cast(DType::F32)),
    ("int", "x", Builtin::Cast(DType::I64)),
    ("roundable", "x", Builtin::Roundable),
    ("pow", "a, b", Builtin::Pow),
    ("min", "a, b", Builtin::Extreme(Binary::Min)),
    ("max", "a, b", Builtin::Extreme(Binary::Max)),
    ("sum", "x, [axis]", Builtin::Reduce(Reduction::Sum)),
    ("reduce_max", "x, [axis]", Builtin::Reduce(Reduction::Max)),
    ("reduce_xor", "x, [axis]", Builtin::Reduce(Reduction::Xor)),
    ("reshape", "x, shape", Builtin::Reshape),
    ("flat", "x", Builtin::Flat),
    ("transpose", "x, axis, axis", Builtin::Transpose),
    ("slice", "x, start, length, [axis]", Builtin::Slice),
    ("concat", "parts, [axis]", Builtin::Concat),
    ("take", "x, index", Builtin::Take),
    ("iota", "n", Builtin::Iota),
    ("full", "shape, number", Builtin::Full),
    ("size", "x, [axis]", Builtin::Size),
    ("has", "x", Builtin::Has),
    ("first", "x", Builtin::First),
    ("find", "list, x", Builtin::Find),
    ("only", "list, x", Builtin::Only),
    ("keys", "object", Builtin::Keys),
    ("primes", "from, count", Builtin::Primes),
    ("refuse", "reason", Builtin::Refuse),
];

impl<'a> Elaborator<'a> {
    pub fn builtin(&mut self, name: &'a str, args: &[Value<'a>], at: &'a str) -> Outcome<'a, Value<'a>> {
        let Some(&(_, inputs, builtin)) = BUILTINS.iter().find(|entry| entry.0 == name) else {
            let hint =
                hint(name, BUILTINS.iter().map(|entry| entry.0).chain(self.definitions.functions.keys().copied()));
            return Err(Fault::new(name, format!("expected a built-in or imported function, found `{name}`{hint}")));
        };
        let most = inputs.split(',').count();
        if !(most - inputs.matches('[').count()..=most).contains(&args.len()) {
            return Err(Fault::new(at, format!("expected `{name}({inputs})`, found {} arguments", args.len())));
        }
        let has_items = matches!(args[0].kind, Kind::List(_) | Kind::Str(_));
        let (op, declared) = match builtin {
            Builtin::Slice if has_items && args.len() == 3 => return self.slice_items(args, at),
            Builtin::Size if has_items && args.len() == 1 => {
                let count = self.items(&args[0])?.len();
                return self.int_value(count as i64, at);
            }
            Builtin::Refuse => {
                let Kind::Str(reason) = args[0].kind else { return Err(self.mismatch(&args[0], "a string")) };
                return Err(Fault::new(at, format!("this config is not supported: {reason}")));
            }
            Builtin::Float(kind) => (Op::Unary(kind, self.float_tensor(&args[0])?), vec![]),
            Builtin::Abs => (Op::Unary(Unary::Abs, self.tensor(&args[0])?), vec![]),
            Builtin::Cast(dtype) => {
                let x = self.tensor(&args[0])?;
                if self.builder.node(x).dtype == dtype {
                    return Ok(Value { kind: Kind::Node(x), at });
                }
                (Op::Unary(if dtype == DType::F32 { Unary::ToFloat } else { Unary::ToInt }, x), vec![])
            }
            Builtin::Roundable => {
                let x = self.float_tensor(&args[0])?;
                self.builder.allow_rounding(x);
                return Ok(Value { kind: Kind::Node(x), at });
            }
            Builtin::Pow => {
                (Op::Binary(Binary::Pow, self.float_tensor(&args[0])?, self.float_tensor(&args[1])?), vec![])
            }
            Builtin::Extreme(kind) => return self.binary(kind, args, at),
            Builtin::Reduce(kind) => {
                let x = self.tensor(&args[0])?;
                (Op::Reduce { kind, x, axis: self.axis(x, args.get(1), at)? }, vec![])
            }
            Builtin::Reshape => (Op::Reshape(self.tensor(&args[0])?), self.shape(&args[1])?),
            Builtin::Flat => {
                let x = self.tensor(&args[0])?;
                (Op::Reshape(x), vec![self.builder.node(x).elements()])
            }
            Builtin::Transpose => {
                let x = self.tensor(&args[0])?;
                (Op::Transpose { x, axes: (self.axis(x, args.get(1), at)?, self.axis(x, args.get(2), at)?) }, vec![])
            }
            Builtin::Slice => {
                let x = self.tensor(&args[0])?;
                let (axis, mut shape) = (self.axis(x, args.get(3), at)?, self.builder.node(x).shape.clone());
                shape[axis] = self.at_least(1, &args[2])?;
                (Op::Slice { x, axis, start: self.at_least(0, &args[1])? }, shape)
            }
            Builtin::Concat => {
                let parts = self.list(&args[0])?;
                let parts = self.unified(&parts)?;
                let first = *parts.first().ok_or_else(|| self.mismatch(&args[0], "at least one part"))?;
                (Op::Concat { parts, axis: self.axis(first, args.get(1), at)? }, vec![])
            }
            Builtin::Take => (Op::Take { x: self.tensor(&args[0])?, index: self.tensor(&args[1])? }, vec![]),
            Builtin::Iota => (Op::Iota, vec![self.at_least(1, &args[0])?]),
            Builtin::Full => return self.full(&args[0], &args[1], at),
            Builtin::Size => {
                let x = self.tensor(&args[0])?;
                return self.int_value(self.builder.node(x).shape[self.axis(x, args.get(1), at)?] as i64, at);
            }
            Builtin::Has => return self.int_value((!matches!(args[0].kind, Kind::Absent(_))).into(), at),
            Builtin::First => {
                let Kind::List(items) = &args[0].kind else { return Ok(args[0].clone()) };
                return Ok(items.first().cloned().unwrap_or(Value { kind: Kind::Absent(at), at }));
            }
            Builtin::Find => return self.find(&args[0], &args[1], at),
            Builtin::Only => {
                let is_only = self.list(&args[0])?.iter().all(|item| self.equal(item, &args[1]));
                return self.int_value(is_only.into(), at);
            }
            Builtin::Keys => {
                let keys = match args[0].kind {
                    Kind::Object(fields) => fields.keys().map(|key| Value { kind: Kind::Str(key), at }).collect(),
                    Kind::Absent(_) => Vec::new(),
                    _ => return Err(self.mismatch(&args[0], "an object")),
                };
                return self.list_value(keys, at);
            }
            Builtin::Primes => return self.primes(&args[0], &args[1], at),
        };
        self.emit(op, &declared, at)
    }

    fn full(&mut self, shape: &Value<'a>, number: &Value<'a>, at: &'a str) -> Outcome<'a, Value<'a>> {
        let shape = self.shape(shape)?;
        let elements = shape.iter().product();
        let count = if elements > MAX_FOLDED_ELEMENTS { 1 } else { elements };
        let data = match self.int(number) {
            Ok(integer) => Wide::Int(vec![integer; count]),
            Err(_) => Wide::Float(vec![self.number(number)?; count]),
        };
        if count == elements {
            return Ok(Value { kind: Kind::Node(self.builder.constant(data, &shape).at(at)?), at });
        }
        // An index is clamped, so each one takes the only element.
        let (x, index) = (self.builder.constant(data, &[1]).at(at)?, self.builder.add(Op::Iota, &[elements]).at(at)?);
        let repeated = self.builder.add(Op::Take { x, index }, &[]).at(at)?;
        self.emit(Op::Reshape(repeated), &shape, at)
    }

    /// Whether two values are the same string or the same constant integer.
    fn equal(&self, a: &Value<'a>, b: &Value<'a>) -> bool {
        match (&a.kind, &b.kind) {
            (Kind::Str(a), Kind::Str(b)) => a == b,
            _ => matches!((self.int(a), self.int(b)), (Ok(a), Ok(b)) if a == b),
        }
    }

    fn find(&mut self, list: &Value<'a>, wanted: &Value<'a>, at: &'a str) -> Outcome<'a, Value<'a>> {
        let index = self.list(list)?.iter().position(|item| self.equal(item, wanted));
        match index {
            Some(index) => self.int_value(index as i64, at),
            None => Ok(Value { kind: Kind::Absent(at), at }),
        }
    }

    fn primes(&mut self, from: &Value<'a>, count: &Value<'a>, at: &'a str) -> Outcome<'a, Value<'a>> {
        let (mut candidate, count) = (self.at_least(0, from)?.max(2), self.at_least(1, count)?);
        if candidate > MAX_PRIME_BASE || count > MAX_FOLDED_ELEMENTS {
            let message = format!("expected at most {MAX_FOLDED_ELEMENTS} primes, from at most {MAX_PRIME_BASE}");
            return Err(Fault::new(at, message));
        }
        let mut primes = Vec::new();
        while primes.len() < count {
            let divisor = (2..=candidate.isqrt()).find(|&divisor| candidate.is_multiple_of(divisor));
            self.builder.charge(divisor.unwrap_or(candidate.isqrt())).at(at)?;
            if divisor.is_none() {
                primes.push(candidate as i64);
            }
            candidate += 1;
        }
        Ok(Value { kind: Kind::Node(self.builder.constant(Wide::Int(primes), &[count]).at(at)?), at })
    }
}
