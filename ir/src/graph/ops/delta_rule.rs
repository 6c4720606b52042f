//! The gated delta rule, whose state is one matrix for each head.

use super::{Definition, SequenceState};
use crate::graph::typing::{Type, count_elements, heads, require, shaped};
use crate::graph::{DType, Graph, ValueId};

/// On `query, key: [key_heads, dk]`, `value: [heads, dv]` and `beta: [heads]`, it gives `[heads, dv]`. `log_decay` is
/// `[heads]`, or `[heads, dk]` for a decay of its own in each row of the state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRule {
    pub query: ValueId,
    pub key: ValueId,
    pub value: ValueId,
    pub beta: ValueId,
    pub log_decay: ValueId,
    /// Head `h` uses key head `h % key_heads`, instead of `h / (heads / key_heads)`.
    pub tiled: bool,
    /// A write is `beta (value - S' key)`. Without the delta term it is `beta value`, as in a state space model.
    pub has_delta: bool,
}

impl DeltaRule {
    pub fn decays_by_channel(&self, graph: &Graph) -> bool {
        graph.node(self.log_decay).shape.len() == 2
    }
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
        let decays = &[value_heads, key_size][..1 + usize::from(self.decays_by_channel(graph))];
        shaped("log_decay", graph.node(self.log_decay), decays)?;
        require!(value_heads % key_heads == 0, "{value_heads} value heads cannot share {key_heads} key heads");
        count_elements(&[value_heads, key_size, value_size]).map_err(|limit| format!("its state: {limit}"))?;
        Ok((DType::F32, vec![value_heads, value_size]))
    }

    fn describe(&self) -> String {
        match (self.tiled, self.has_delta) {
            (false, true) => "DeltaRule",
            (true, true) => "DeltaRule(tiled)",
            (false, false) => "DeltaRule(no delta)",
            (true, false) => "DeltaRule(tiled, no delta)",
        }
        .to_owned()
    }

    fn state(&self, graph: &Graph) -> SequenceState {
        let fixed_elements = graph.node(self.value).elements() * graph.node(self.key).shape[1];
        SequenceState { fixed_elements, ..SequenceState::NONE }
    }
}
