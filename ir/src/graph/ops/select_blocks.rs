//! The choice of the blocks of earlier tokens that sparse attention sees.

use sinter_quant::Formula;

use super::{Cache, CacheKind, Definition, SequenceOp, SequenceState};
use crate::graph::typing::{MAX_WINDOW_TOKENS, Type, heads, require, shaped};
use crate::graph::{DType, Graph, Op, ValueId};

/// Each complete run of `block_tokens` tokens keeps the `key[d]` of its last token. A block's score is the sum over the
/// heads of `query[heads, d]` of `score(query[h] . key)`. The result `i64[count]` lists the best blocks (ties to the
/// lower index) in ascending order, padded with -1.
#[derive(Clone, Debug, PartialEq)]
pub struct SelectBlocks {
    pub query: ValueId,
    pub key: ValueId,
    pub block_tokens: usize,
    pub score: Formula,
    /// `[heads]`: a factor for each head's part of a score.
    pub weights: Option<ValueId>,
}

/// The sizes of a `SelectBlocks` node's result.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    pub block_tokens: usize,
    pub count: usize,
}

impl Selection {
    /// `None` for any other op.
    pub fn of(graph: &Graph, value: ValueId) -> Option<Selection> {
        let node = graph.node(value);
        let Op::Sequence(SequenceOp::SelectBlocks(select)) = &node.op else { return None };
        Some(Selection { block_tokens: select.block_tokens, count: node.elements() })
    }
}

impl Definition for SelectBlocks {
    fn operands(&self) -> Vec<ValueId> {
        [self.query, self.key].into_iter().chain(self.weights).collect()
    }

    fn operands_mut(&mut self) -> Vec<&mut ValueId> {
        [&mut self.query, &mut self.key].into_iter().chain(&mut self.weights).collect()
    }

    fn infer(&self, graph: &Graph, declared: &[usize]) -> Result<Type, String> {
        let (query_heads, size) = heads("query", graph.node(self.query))?;
        shaped("key", graph.node(self.key), &[size])?;
        self.weights.map_or(Ok(()), |weights| shaped("weights", graph.node(weights), &[query_heads]))?;
        let fits = (1..=MAX_WINDOW_TOKENS).contains(&self.block_tokens);
        require!(fits, "expected 1 to {MAX_WINDOW_TOKENS} tokens in a block, found {}", self.block_tokens);
        require!(has_one_input(&self.score), "a score has one input");
        Ok((DType::I64, vec![declared.first().copied().unwrap_or(0)]))
    }

    fn describe(&self) -> String {
        format!("SelectBlocks({} tokens, {:?})", self.block_tokens, self.score)
    }

    fn state(&self, _: &Graph) -> SequenceState {
        let caches = vec![Cache::of_blocks(CacheKind::BlockKeys, self.key, self.block_tokens)];
        SequenceState { caches, ..SequenceState::NONE }
    }
}

fn has_one_input(formula: &Formula) -> bool {
    match formula {
        Formula::Input(index) => *index == 0,
        Formula::Const(_) => true,
        Formula::Unary(_, x) => has_one_input(x),
        Formula::Binary(_, a, b) => has_one_input(a) && has_one_input(b),
    }
}
