//! Evaluates expressions. Where a condition is constant, only its chosen branch is built.

use super::value::{Kind, Value};
use super::{At, Elaborator, Locals, Outcome};
use crate::expr::{Expr, ExprKind, Infix};
use crate::primitive::Wide;
use crate::source::{Fault, Text};
use crate::spelling::hint;
use crate::{Binary, Op, Unary};

impl<'a> Elaborator<'a> {
    pub fn text(&mut self, text: Text<'a>, locals: &Locals<'a>) -> Outcome<'a, Value<'a>> {
        self.builder.charge(text.0.len()).at(text.0)?;
        self.evaluate(&Expr::parse(text.0)?, locals)
    }

    fn evaluate(&mut self, expr: &Expr<'a>, locals: &Locals<'a>) -> Outcome<'a, Value<'a>> {
        let value = self.nested(expr.text, |this| this.dispatch(expr, locals))?;
        Ok(Value { kind: value.kind, at: expr.text })
    }

    fn each(&mut self, exprs: &[Expr<'a>], locals: &Locals<'a>) -> Outcome<'a, Vec<Value<'a>>> {
        exprs.iter().map(|expr| self.evaluate(expr, locals)).collect()
    }

    pub fn emit(&mut self, op: Op, declared: &[usize], at: &'a str) -> Outcome<'a, Value<'a>> {
        Ok(Value { kind: Kind::Node(self.builder.add(op, declared).at(at)?), at })
    }

    fn dispatch(&mut self, expr: &Expr<'a>, locals: &Locals<'a>) -> Outcome<'a, Value<'a>> {
        let at = expr.text;
        match &expr.kind {
            ExprKind::Int(number) => self.int_value(*number, at),
            ExprKind::Float(number) => self.float_value(*number, at),
            ExprKind::Bool(truth) => self.int_value((*truth).into(), at),
            ExprKind::Str(text) => Ok(Value { kind: Kind::Str(text), at }),
            ExprKind::Name(name) => self.dotted(name, locals),
            ExprKind::List(items) => {
                let items = self.each(items, locals)?;
                self.list_value(items, at)
            }
            ExprKind::Call(name, args) => {
                let args = self.each(args, locals)?;
                self.call(name, args, at)
            }
            ExprKind::Index(list, index) => {
                let (list, index) = (self.evaluate(list, locals)?, self.evaluate(index, locals)?);
                self.index(list, &index)
            }
            ExprKind::Neg(x) => {
                let x = self.evaluate(x, locals)?;
                let node = self.tensor(&x)?;
                let negated = self.emit(Op::Unary(Unary::Neg, node), &[], at)?;
                Ok(match (x.kind, &negated.kind) {
                    (Kind::Truncated(_, division), &Kind::Node(node)) => {
                        Value { kind: Kind::Truncated(node, division), at }
                    }
                    _ => negated,
                })
            }
            ExprKind::Not(x) => {
                let operands = [self.evaluate(x, locals)?, self.int_value(0, at)?];
                self.binary(Binary::Equal, &operands, at)
            }
            ExprKind::Infix(op, a, b) => self.infix(*op, a, b, locals, at),
            ExprKind::Conditional(parts) => {
                let condition = self.evaluate(&parts[0], locals)?;
                if let Ok(holds) = self.truth(&condition) {
                    return self.evaluate(&parts[if holds { 1 } else { 2 }], locals);
                }
                let (condition, branches) = (self.tensor(&condition)?, self.each(&parts[1..], locals)?);
                let branches = self.unified(&branches)?;
                self.emit(Op::Where { condition, then: branches[0], otherwise: branches[1] }, &[], at)
            }
        }
    }

    fn dotted(&mut self, name: &'a str, locals: &Locals<'a>) -> Outcome<'a, Value<'a>> {
        let mut parts = name.split('.');
        let mut value = self.named(parts.next().unwrap_or(name), locals)?;
        for field in parts {
            value = match value.kind {
                Kind::Object(fields) if fields.contains_key(field) => self.json_value(&fields[field], name)?,
                Kind::Object(fields) => {
                    match self.definitions.outlines.intended_key(field, fields.keys().map(|key| &**key)) {
                        Some(intended) => {
                            let advice = "if it is spelt right, list it in `config_keys`";
                            let message =
                                format!("the config has no key `{field}`; the nearest is `{intended}`; {advice}");
                            return Err(Fault::new(field, message));
                        }
                        None => Value { kind: Kind::Absent(name), at: name },
                    }
                }
                Kind::Absent(_) => Value { kind: Kind::Absent(name), at: name },
                _ => return Err(self.mismatch(&Value { at: name, ..value }, &format!("an object with `{field}`"))),
            };
        }
        Ok(value)
    }

    fn named(&mut self, name: &'a str, locals: &Locals<'a>) -> Outcome<'a, Value<'a>> {
        if let Some(value) = locals.get(name).or(self.set_params.get(name)) {
            return Ok(value.clone());
        }
        if let Some(expr) = self.definitions.params.get(name) {
            if let Some(state) = self.params.get(name) {
                return state.clone().ok_or_else(|| Fault::new(name, format!("`{name}` is defined by itself")));
            }
            self.params.insert(name, None);
            let value = self.evaluate(expr, &Locals::new())?;
            self.params.insert(name, Some(value.clone()));
            return Ok(value);
        }
        match name {
            "config" => Ok(Value { kind: Kind::Object(self.config), at: name }),
            "token" => self.emit(Op::Token, &[], name),
            "position" => self.emit(Op::Position, &[], name),
            "absent" => Ok(Value { kind: Kind::Absent(name), at: name }),
            _ => {
                let defined = locals.keys().chain(self.definitions.params.keys()).copied();
                let hint = hint(name, defined.chain(["config", "token", "position", "absent"]));
                Err(Fault::new(name, format!("expected an input, an earlier node or a param, found `{name}`{hint}")))
            }
        }
    }

    fn call(&mut self, name: &'a str, args: Vec<Value<'a>>, at: &'a str) -> Outcome<'a, Value<'a>> {
        if let ("has_entry", [Value { kind: Kind::Str(entry), .. }]) = (name, &args[..]) {
            return self.int_value(self.entries.contains(entry).into(), at);
        }
        let Some(function) = self.definitions.functions.get(name) else { return self.builtin(name, &args, at) };
        if args.len() != function.inputs.len() {
            let expected = function.inputs.join(", ");
            return Err(Fault::new(at, format!("expected `{name}({expected})`, found {} arguments", args.len())));
        }
        self.evaluate(&function.body, &function.inputs.iter().copied().zip(args).collect())
    }

    pub fn binary(&mut self, kind: Binary, operands: &[Value<'a>], at: &'a str) -> Outcome<'a, Value<'a>> {
        let nodes = self.unified(operands)?;
        self.emit(Op::Binary(kind, nodes[0], nodes[1]), &[], at)
    }

    fn infix(
        &mut self,
        op: Infix,
        a: &Expr<'a>,
        b: &Expr<'a>,
        locals: &Locals<'a>,
        at: &'a str,
    ) -> Outcome<'a, Value<'a>> {
        let a = self.evaluate(a, locals)?;
        match op {
            Infix::Default if !matches!(a.kind, Kind::Absent(_)) => return Ok(a),
            Infix::And if matches!(self.truth(&a), Ok(false)) => return self.int_value(0, at),
            Infix::Or if matches!(self.truth(&a), Ok(true)) => return self.int_value(1, at),
            _ => {}
        }
        let mut operands = [a, self.evaluate(b, locals)?];
        if let (Kind::Str(a), Kind::Str(b), Infix::Equal | Infix::NotEqual) = (&operands[0].kind, &operands[1].kind, op)
        {
            return self.int_value(((a == b) == (op == Infix::Equal)).into(), at);
        }
        if matches!(op, Infix::Greater | Infix::GreaterEqual) {
            operands.swap(0, 1);
        }
        if matches!(op, Infix::And | Infix::Or) {
            for operand in &mut operands {
                let zero = self.int_value(0, at)?;
                *operand = self.binary(Binary::NotEqual, &[operand.clone(), zero], at)?;
            }
        }
        let kind = match op {
            Infix::Default => return Ok(operands[1].clone()),
            Infix::Or | Infix::BitOr => Binary::Or,
            Infix::And | Infix::BitAnd => Binary::And,
            Infix::Equal => Binary::Equal,
            Infix::NotEqual => Binary::NotEqual,
            Infix::Less | Infix::Greater => Binary::Less,
            Infix::LessEqual | Infix::GreaterEqual => Binary::LessEqual,
            Infix::BitXor => Binary::Xor,
            Infix::Shl => Binary::Shl,
            Infix::Shr => Binary::Shr,
            Infix::Add => Binary::Add,
            Infix::Sub => Binary::Sub,
            Infix::Mul => Binary::Mul,
            Infix::Div => return self.divide(&operands, at),
            Infix::Rem => Binary::Rem,
        };
        self.binary(kind, &operands, at)
    }

    /// Integer division truncates. Between constants, that is refused or marked where a fraction was surely meant.
    fn divide(&mut self, operands: &[Value<'a>; 2], at: &'a str) -> Outcome<'a, Value<'a>> {
        let nodes = self.unified(operands)?;
        let quotient = self.builder.add(Op::Binary(Binary::Div, nodes[0], nodes[1]), &[]).at(at)?;
        let mut kind = Kind::Node(quotient);
        if let [Some(Wide::Int(dividends)), Some(Wide::Int(divisors))] = [0, 1].map(|i| self.builder.known(nodes[i]))
            && let [divisor] = divisors[..]
        {
            let inexact = || dividends.iter().filter(|dividend| dividend.wrapping_rem(divisor) != 0);
            if inexact().any(|&dividend| (dividend < 0) != (divisor < 0)) {
                let advice = "make an operand a float, as in `-1.0 / 2`; `int(-1.0 / 2)` truncates";
                return Err(Fault::new(at, format!("this integer division drops a negative fraction; {advice}")));
            }
            // `iota(n) / 2` numbers pairs, so a vector is suspect only if all its quotients are 0.
            let vanishes = dividends.iter().all(|dividend| dividend.wrapping_div(divisor) == 0);
            if inexact().next().is_some() && (dividends.len() == 1 || (vanishes && dividends.len() > 2)) {
                kind = Kind::Truncated(quotient, at);
            }
        }
        Ok(Value { kind, at })
    }
}
