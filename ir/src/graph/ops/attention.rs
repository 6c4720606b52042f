//! Causal softmax attention, over a KV cache.

use super::select_blocks::Selection;
use super::{Definition, SequenceState};
use crate::graph::typing::{Type, heads, require, shaped};
use crate::graph::{DType, Graph, ValueId};

/// Attention of `query[heads, d]` over `key[kv_heads, d]` and `value[kv_heads, d]`. With `blocks`, a `SelectBlocks`
/// node, it sees only those blocks and the tokens after the last complete one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub query: ValueId,
    pub key: ValueId,
    pub value: ValueId,
    pub scale: f32,
    pub blocks: Option<ValueId>,
}

impl Attention {
    pub fn selection(&self, graph: &Graph) -> Option<Selection> {
        Selection::of(graph, self.blocks?)
    }
}

impl Definition for Attention {
    fn operands(&self) -> Vec<ValueId> {
        [self.query, self.key, self.value].into_iter().chain(self.blocks).collect()
    }

    fn operands_mut(&mut self) -> Vec<&mut ValueId> {
        [&mut self.query, &mut self.key, &mut self.value].into_iter().chain(&mut self.blocks).collect()
    }

    fn infer(&self, graph: &Graph, _: &[usize]) -> Result<Type, String> {
        let result = attended(graph, [self.query, self.key, self.value], self.scale)?;
        let is_selected = self.blocks.is_none() || self.selection(graph).is_some();
        require!(is_selected, "expected blocks to be the result of a SelectBlocks");
        Ok(result)
    }

    fn describe(&self) -> String {
        format!("Attention(scale {})", self.scale)
    }

    fn state(&self, graph: &Graph) -> SequenceState {
        SequenceState {
            entry_elements: graph.node(self.key).elements() + graph.node(self.value).elements(),
            max_tokens_read: self.selection(graph).map(|blocks| (blocks.count + 1) * blocks.block_tokens - 1),
            ..SequenceState::NONE
        }
    }
}

/// The type of attention on a query, a key and a value.
pub(super) fn attended(graph: &Graph, operands: [ValueId; 3], scale: f32) -> Result<Type, String> {
    let [query, key, value] = operands.map(|operand| graph.node(operand));
    let ((query_heads, size), (key_heads, _)) = (heads("query", query)?, heads("key", key)?);
    shaped("key", key, &[key_heads, size])?;
    shaped("value", value, &[key_heads, size])?;
    require!(query_heads % key_heads == 0, "{query_heads} query heads cannot share {key_heads} key heads");
    require!(scale.is_finite(), "expected a finite scale, found {scale}");
    Ok((DType::F32, vec![query_heads, size]))
}
