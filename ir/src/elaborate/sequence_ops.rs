//! Evaluates the fields of each sequence op.

use super::value::{Kind, Value};
use super::{At, Elaborator, Locals, Outcome};
use crate::source::Text;
use crate::syntax::Step;
use crate::verify::type_of;
use crate::{Attention, DType, DeltaRule, Formula, Op, Param, SelectBlocks, ValueId, WholeAttention};

const MAX_SCORE_NODES: usize = 64;

impl<'a> Elaborator<'a> {
    /// The op, and the sizes that its operands leave open.
    pub fn sequence_op(&mut self, step: &'a Step<'a>, locals: &Locals<'a>) -> Outcome<'a, (Op, Vec<usize>)> {
        Ok(match *step {
            Step::Attention { query, key, value, scale, blocks } => {
                let op = Attention {
                    query: self.tensor_of(query, locals)?,
                    key: self.tensor_of(key, locals)?,
                    value: self.tensor_of(value, locals)?,
                    blocks: self.optional_tensor_of(blocks, locals)?,
                    scale: self.number_of(scale, locals)? as f32,
                };
                (op.into(), vec![])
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
            Step::SelectBlocks { query, key, block_tokens, count, score } => {
                let op = SelectBlocks {
                    query: self.tensor_of(query, locals)?,
                    key: self.tensor_of(key, locals)?,
                    block_tokens: self.size_of(block_tokens, locals)?,
                    score: self.score(score, locals)?,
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
