//! Softmax attention among the tokens of one step.

use super::attention::grouped_heads;
use super::{Definition, SequenceState};
use crate::graph::typing::{Type, shaped};
use crate::graph::{DType, Graph, ValueId};

/// Each token sees all those of its step, and no others. The op keeps no state, and its result depends on where steps
/// are cut, so it belongs in entries that run in one step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WholeAttention {
    pub query: ValueId,
    pub key: ValueId,
    pub value: ValueId,
    pub scale: f32,
}

impl Definition for WholeAttention {
    fn operands(&self) -> Vec<ValueId> {
        vec![self.query, self.key, self.value]
    }

    fn operands_mut(&mut self) -> Vec<&mut ValueId> {
        vec![&mut self.query, &mut self.key, &mut self.value]
    }

    fn infer(&self, graph: &Graph, _: &[usize]) -> Result<Type, String> {
        let (query_heads, key_heads, size) = grouped_heads(graph, self.query, self.key, self.scale)?;
        shaped("value", graph.node(self.value), &[key_heads, size])?;
        Ok((DType::F32, vec![query_heads, size]))
    }

    fn describe(&self) -> String {
        format!("WholeAttention(scale {})", self.scale)
    }

    fn state(&self, _: &Graph) -> SequenceState {
        SequenceState::NONE
    }
}
