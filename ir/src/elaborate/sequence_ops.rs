//! Evaluates the fields of each sequence op.

use super::value::{Kind, Value};
use super::{At, Elaborator, Locals, Outcome};
use crate::source::{Fault, Text};
use crate::syntax::Step;
use crate::verify::type_of;
use crate::{Attention, DType, DeltaRule, Formula, Op, Param, SelectBlocks, Summaries, ValueId, WholeAttention};

const MAX_SCORE_NODES: usize = 64;

impl<'a> Elaborator<'a> {
    /// The op, and the sizes that its operands leave open.
    pub fn sequence_op(&mut self, step: &'a Step<'a>, locals: &Locals<'a>) -> Outcome<'a, (Op, Vec<usize>)> {
        Ok(match *step {
            Step::Attention { query, key, value, scale, blocks, window, sinks, soft_cap, summary, block_tokens } => {
                let (query, key) = (self.tensor_of(query, locals)?, self.tensor_of(key, locals)?);
                let value = self.tensor_of(value, locals)?;
                let summaries = match (self.optional_tensor_of(summary, locals)?, self.present(block_tokens, locals)?) {
                    (Some(key), Some(tokens)) => Some(Summaries { key, block_tokens: self.at_least(1, &tokens)? }),
                    (None, None) => None,
                    _ => {
                        let given = summary.or(block_tokens).map_or("", |text| text.0);
                        return Err(Fault::new(given, "expected both `summary` and `block_tokens`, or neither"));
                    }
                };
                let soft_cap = self.present(soft_cap, locals)?.map(|cap| self.number(&cap)).transpose()?;
                let op = Attention {
                    query,
                    key,
                    value: (!self.starts_each_head(value, key)).then_some(value),
                    blocks: self.optional_tensor_of(blocks, locals)?,
                    scale: self.number_of(scale, locals)? as f32,
                    window: self.present(window, locals)?.map(|tokens| self.at_least(1, &tokens)).transpose()?,
                    sinks: self.optional_tensor_of(sinks, locals)?,
                    soft_cap: soft_cap.map(|cap| cap as f32),
                    summaries,
                };
                (op.into(), self.builder.node(value).shape.clone())
            }
            Step::DeltaRule { query, key, value, beta, log_decay, tiled, delta } => {
                let op = DeltaRule {
                    has_delta: self.flag_of(delta, locals)?.unwrap_or(true),
                    tiled: self.flag_of(tiled, locals)?.unwrap_or(false),
                    query: self.tensor_of(query, locals)?,
                    key: self.tensor_of(key, locals)?,
                    value: self.tensor_of(value, locals)?,
                    beta: self.tensor_of(beta, locals)?,
                    log_decay: self.tensor_of(log_decay, locals)?,
                };
                (op.into(), vec![])
            }
            Step::SelectBlocks { query, key, block_tokens, count, score, weights } => {
                let op = SelectBlocks {
                    query: self.tensor_of(query, locals)?,
                    key: self.tensor_of(key, locals)?,
                    block_tokens: self.size_of(block_tokens, locals)?,
                    score: self.score(score, locals)?,
                    weights: self.optional_tensor_of(weights, locals)?,
                };
                (op.into(), vec![self.size_of(count, locals)?])
            }
            Step::WholeAttention { query, key, value, scale } => {
                let op = WholeAttention {
                    query: self.tensor_of(query, locals)?,
                    key: self.tensor_of(key, locals)?,
                    value: self.tensor_of(value, locals)?,
                    scale: self.number_of(scale, locals)? as f32,
                };
                (op.into(), vec![])
            }
            _ => unreachable!("`steps.rs` runs every step that is no sequence op"),
        })
    }

    /// The value of an optional field, unless it is left out or absent.
    fn present(&mut self, field: Option<Text<'a>>, locals: &Locals<'a>) -> Outcome<'a, Option<Value<'a>>> {
        let value = field.map(|text| self.text(text, locals)).transpose()?;
        Ok(value.filter(|value| !matches!(value.kind, Kind::Absent(_))))
    }

    /// Whether `value` is visibly the first elements of each head of `key`.
    fn starts_each_head(&self, value: ValueId, key: ValueId) -> bool {
        let node = |x| self.builder.node(x);
        let bare = |x| if let Op::Reshape(inner) = node(x).op { inner } else { x };
        let (&[heads, _], &[key_heads, _]) = (&node(value).shape[..], &node(key).shape[..]) else { return false };
        // The rows of `x` are the heads, and `axis` runs along them.
        let is_by_head =
            |x, axis: usize| node(x).shape[..axis].iter().product::<usize>() == heads && heads == key_heads;
        let (part, whole) = (bare(value), bare(key));
        let is_slice =
            matches!(node(part).op, Op::Slice { x, axis, start: 0 } if bare(x) == whole && is_by_head(x, axis));
        let is_first_part =
            matches!(&node(whole).op, Op::Concat { parts, axis } if bare(parts[0]) == part && is_by_head(whole, *axis));
        value == key || is_slice || is_first_part
    }

    /// Evaluates an expression of `dot`, which stands in the graph as a param that nothing keeps alive.
    fn score(&mut self, text: Text<'a>, locals: &Locals<'a>) -> Outcome<'a, Formula> {
        let param = Param { name: "(dot)".to_owned(), dtype: DType::F32, shape: vec![], dummy_range: (0.0, 0.0) };
        let dot = self.builder.param(param).at(text.0)?;
        self.builder.charge(locals.len()).at(text.0)?;
        let mut locals = locals.clone();
        locals.insert("dot", Value { kind: Kind::Node(dot), at: text.0 });
        let score = self.text(text, &locals)?;
        let score = self.float_tensor(&score)?;
        self.formula(score, dot, &mut 0).at(text.0)
    }

    fn formula(&self, value: ValueId, input: ValueId, nodes: &mut usize) -> Result<Formula, String> {
        *nodes += 1;
        if *nodes > MAX_SCORE_NODES {
            return Err(format!("a score has at most {MAX_SCORE_NODES} terms"));
        }
        if let Some(number) = self.scalar(value) {
            return Ok(Formula::Const(number.float(0) as f32));
        }
        let node = self.builder.node(value);
        let mut operand = |x| self.formula(x, input, nodes).map(Box::new);
        match node.op {
            _ if value == input => Ok(Formula::Input(0)),
            Op::Unary(kind, x) if node.dtype == DType::F32 => Ok(Formula::Unary(kind, operand(x)?)),
            Op::Binary(kind, a, b) if node.dtype == DType::F32 => Ok(Formula::Binary(kind, operand(a)?, operand(b)?)),
            _ => Err(format!("expected float arithmetic on `dot` and constants, found {}", type_of(node))),
        }
    }
}
