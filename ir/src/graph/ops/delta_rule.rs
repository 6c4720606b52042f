//! The gated delta rule, whose state is one matrix for each head.

use super::{Definition, SequenceState};
use crate::graph::typing::{Type, count_elements, heads, require, shaped};
use crate::graph::{DType, Graph, ValueId};

/// On `query, key: [key_heads, dk]`, `value: [heads, dv]` and `beta, log_decay: [heads]`, it gives `[heads, dv]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRule {
    pub query: ValueId,
    pub key: ValueId,
    pub value: ValueId,
    pub beta: ValueId,
    pub log_decay: ValueId,
    /// Head `h` uses key head `h % key_heads`, instead of `h / (heads / key_heads)`.
    pub tiled: bool,
}

impl Definition for DeltaRule {
    fn operands(&self) -> Vec<ValueId> {
        vec![self.query, self.key, self.value, self.beta, self.log_decay]
    }

    fn operands_mut(&mut self) -> Vec<&mut ValueId> {
        vec![&mut self.query, &mut self.key, &mut self.value, &mut self.beta, &mut self.log_decay]
    }

    fn infer(&self, graph: &Graph, _: &[usize]) -> Result<Type, String> {
        let (key_heads, key_size) = heads("query", graph.node(self.query))?;
        let (value_heads, value_size) = heads("value", graph.node(self.value))?;
        shaped("key", graph.node(self.key), &[key_heads, key_size])?;
        shaped("beta", graph.node(self.beta), &[value_heads])?;
        shaped("log_decay", graph.node(self.log_decay), &[value_heads])?;
        require!(value_heads % key_heads == 0, "{value_heads} value heads cannot share {key_heads} key heads");
        count_elements(&[value_heads, key_size, value_size]).map_err(|limit| format!("its state: {limit}"))?;
        Ok((DType::F32, vec![value_heads, value_size]))
    }

    fn describe(&self) -> String {
        if self.tiled { "DeltaRule(tiled)" } else { "DeltaRule" }.to_owned()
    }

    fn state(&self, graph: &Graph) -> SequenceState {
        let fixed_elements = graph.node(self.value).elements() * graph.node(self.key).shape[1];
        SequenceState { fixed_elements, ..SequenceState::NONE }
    }
}
