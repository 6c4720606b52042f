//! Causal softmax attention, over a KV cache.

use super::select_blocks::Selection;
use super::{Cache, CacheKind, Definition, SequenceState};
use crate::graph::typing::{MAX_WINDOW_TOKENS, Type, heads, require, shaped};
use crate::graph::{DType, Graph, ValueId};

/// Attention of `query[heads, d]` over `key[kv_heads, d]` and `value[kv_heads, dv]`, giving `[heads, dv]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub query: ValueId,
    pub key: ValueId,
    /// `None` for latent attention, whose values are the first `dv` elements of each key.
    pub value: Option<ValueId>,
    pub scale: f32,
    /// A `SelectBlocks` node. It chooses among the summaries if there are any. Otherwise a token sees only those
    /// blocks, and the tokens after the last complete one.
    pub blocks: Option<ValueId>,
    /// A token sees this many of the last tokens, itself included.
    pub window: Option<usize>,
    /// `[heads]`: one more logit in each softmax, which has no value.
    pub sinks: Option<ValueId>,
    /// Each logit `x` of a key becomes `soft_cap * tanh(x / soft_cap)`.
    pub soft_cap: Option<f32>,
    pub summaries: Option<Summaries>,
}

/// Each complete run of `block_tokens` tokens keeps the `key` of its last token, as one more latent key to attend to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summaries {
    pub key: ValueId,
    pub block_tokens: usize,
}

impl Attention {
    /// Over every earlier token.
    pub fn plain(query: ValueId, key: ValueId, value: Option<ValueId>, scale: f32) -> Attention {
        let (blocks, window, sinks, soft_cap, summaries) = Default::default();
        Attention { query, key, value, scale, blocks, window, sinks, soft_cap, summaries }
    }

    pub fn selection(&self, graph: &Graph) -> Option<Selection> {
        Selection::of(graph, self.blocks?)
    }

    /// The first position that the window leaves the token at `position`.
    pub fn window_start(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    fn check_visibility(&self, graph: &Graph) -> Result<(), String> {
        let selection = self.selection(graph);
        require!(self.blocks.is_none() || selection.is_some(), "expected blocks to be the result of a SelectBlocks");
        require!(self.window != Some(0), "expected a window of at least one token");
        let Some(Summaries { key, block_tokens }) = self.summaries else {
            require!(self.blocks.is_none() || self.window.is_none(), "blocks go with a window only beside a summary");
            return Ok(());
        };
        shaped("summary", graph.node(key), &graph.node(self.key).shape)?;
        require!(self.value.is_none(), "a summary needs latent values: the key itself, or its first elements");
        let fits = (1..=MAX_WINDOW_TOKENS).contains(&block_tokens);
        require!(fits, "expected 1 to {MAX_WINDOW_TOKENS} tokens in a block, found {block_tokens}");
        let selected = selection.map_or(block_tokens, |blocks| blocks.block_tokens);
        require!(
            selected == block_tokens,
            "a summary is of {block_tokens} tokens, but a selected block has {selected}"
        );
        Ok(())
    }
}

impl Definition for Attention {
    fn operands(&self) -> Vec<ValueId> {
        let optional = [self.value, self.blocks, self.sinks, self.summaries.map(|summaries| summaries.key)];
        [self.query, self.key].into_iter().chain(optional.into_iter().flatten()).collect()
    }

    fn operands_mut(&mut self) -> Vec<&mut ValueId> {
        let summary = self.summaries.as_mut().map(|summaries| &mut summaries.key);
        let optional = [self.value.as_mut(), self.blocks.as_mut(), self.sinks.as_mut(), summary];
        [&mut self.query, &mut self.key].into_iter().chain(optional.into_iter().flatten()).collect()
    }

    /// `declared` gives the size of latent values.
    fn infer(&self, graph: &Graph, declared: &[usize]) -> Result<Type, String> {
        let (query_heads, key_heads, size) = grouped_heads(graph, self.query, self.key, self.scale)?;
        let value_size = match self.value.map(|value| graph.node(value)) {
            Some(value) => {
                let (_, value_size) = heads("value", value)?;
                shaped("value", value, &[key_heads, value_size]).map(|()| value_size)?
            }
            None => declared.last().copied().filter(|&own| own <= size).ok_or("latent values must fit in the key")?,
        };
        self.sinks.map_or(Ok(()), |sinks| shaped("sinks", graph.node(sinks), &[query_heads]))?;
        if let Some(cap) = self.soft_cap {
            require!(cap.is_normal() && cap > 0.0, "expected a finite soft_cap above 0, found {cap}");
        }
        self.check_visibility(graph)?;
        Ok((DType::F32, vec![query_heads, value_size]))
    }

    fn describe(&self) -> String {
        let settings = [
            Some(format!("scale {}", self.scale)),
            self.value.is_none().then(|| "latent".to_owned()),
            self.window.map(|window| format!("window {window}")),
            self.sinks.map(|_| "sinks".to_owned()),
            self.soft_cap.map(|cap| format!("soft cap {cap}")),
            self.summaries.map(|summaries| format!("summaries of {} tokens", summaries.block_tokens)),
        ];
        format!("Attention({})", Vec::from_iter(settings.into_iter().flatten()).join(", "))
    }

    fn state(&self, graph: &Graph) -> SequenceState {
        let selection = self.selection(graph);
        let in_blocks = selection.map(|blocks| (blocks.count + 1) * blocks.block_tokens - 1);
        let max_tokens_read = self.window.or(in_blocks.filter(|_| self.summaries.is_none()));
        let tokens = |kind, operand| Cache { kind, operand, entry_tokens: 1, window: self.window, max_tokens_read };
        let summaries = self.summaries.map(|Summaries { key, block_tokens }| Cache {
            max_tokens_read: selection.map(|blocks| blocks.count * block_tokens),
            ..Cache::of_blocks(CacheKind::Summaries, key, block_tokens)
        });
        let values = self.value.map(|value| tokens(CacheKind::Values, value));
        let caches = [tokens(CacheKind::Keys, self.key)].into_iter().chain(values).chain(summaries).collect();
        SequenceState { caches, ..SequenceState::NONE }
    }
}

/// The heads of a query, those of a key that they share, and the size of a head.
pub(super) fn grouped_heads(
    graph: &Graph,
    query: ValueId,
    key: ValueId,
    scale: f32,
) -> Result<(usize, usize, usize), String> {
    let ((query_heads, size), (key_heads, _)) = (heads("query", graph.node(query))?, heads("key", graph.node(key))?);
    shaped("key", graph.node(key), &[key_heads, size])?;
    require!(query_heads % key_heads == 0, "{query_heads} query heads cannot share {key_heads} key heads");
    require!(scale.is_finite(), "expected a finite scale, found {scale}");
    Ok((query_heads, key_heads, size))
}
