//! What every pass over one plan may read.

use sinter_ir::{DType, Graph, Op, ValueId, Weights};

use super::partition::Bounds;
use super::stored::Stored;
use crate::analysis::{Dataflow, Waves, is_structured};
use crate::plan::ops::{Place, Site, planned};
use crate::{BufferId, CompileOptions, MatmulKind, Phase, Storage};

/// Values up to this size, such as gates and routing weights, cost nothing to store beside other work.
const SMALL_ELEMENTS: usize = 64;

pub(super) struct Context<'a> {
    pub graph: &'a Graph,
    pub weights: &'a dyn Weights,
    pub options: &'a CompileOptions,
    pub bounds: Bounds,
    pub flow: Dataflow,
}

impl<'a> Context<'a> {
    pub fn new(graph: &'a Graph, weights: &'a dyn Weights, options: &'a CompileOptions, bounds: Bounds) -> Self {
        Context { graph, weights, options, bounds, flow: bounds.dataflow(graph) }
    }

    pub fn is_prefill(&self) -> bool {
        self.bounds.phase == Phase::Prefill
    }

    pub fn site(&self, node: ValueId) -> Site<'a> {
        Site { graph: self.graph, node, phase: self.bounds.phase, context_tokens: self.options.context_tokens }
    }

    pub fn has_gemms(&self) -> bool {
        self.bounds.matmuls == MatmulKind::Gemm
    }

    /// What the caller has stored before the first launch, with the buffers of the given value and the `Input` nodes.
    pub fn stored_at_start(&self) -> (Stored, Option<BufferId>, Vec<BufferId>) {
        let (graph, mut stored) = (self.graph, Stored::new(self.options.stage_tables));
        let input = self.bounds.given.map(|(value, storage)| stored.add(graph, value, storage, 1));
        let fed = self.flow.values.iter().filter_map(|&value| match graph.node(value).op {
            Op::Input { dtype: DType::F32, .. } => Some(stored.add(graph, value, Storage::F32, 1)),
            Op::Input { dtype: DType::I64, .. } => Some(stored.add(graph, value, Storage::I64, 1)),
            _ => None,
        });
        let fed = fed.collect();
        (stored, input, fed)
    }

    /// What a tensor-core op reads is rounded to bf16 anyway, so it is stored that way.
    pub fn storage_for(&self, value: ValueId) -> Storage {
        let rounds = |user: ValueId| match self.graph.node(user).op {
            Op::Linear { .. } => true,
            _ if let Some(op) = planned(self.graph, user) => {
                let is_narrow = |own: &(ValueId, Place)| own.0 == value && own.1.storage() == Some(Storage::Bf16);
                !op.decodes_by_heads() && op.operands(self.site(user)).iter().any(is_narrow)
            }
            Op::Reshape(_) => self.storage_for(user) == Storage::Bf16,
            _ => false,
        };
        match self.graph.node(value).dtype {
            DType::I64 => Storage::I64,
            DType::F32 if self.flow.users(value).any(rounds) => Storage::Bf16,
            DType::F32 => Storage::F32,
        }
    }

    /// Whether a value differs from token to token, and reading it would take arithmetic.
    pub fn takes_work(&self, stored: &Stored, value: ValueId) -> bool {
        self.flow.varies(value) && !stored.is_view(self.graph, value)
    }

    /// Small values that are ready for `wave`, and that a later wave would otherwise work out in every thread.
    pub fn small_values_for_later(&self, stored: &Stored, order: &Waves, wave: usize) -> Vec<ValueId> {
        let is_worthwhile = |&value: &ValueId| {
            self.graph.node(value).elements() <= SMALL_ELEMENTS
                && !is_structured(&self.graph.node(value).op)
                && self.takes_work(stored, value)
                && self.flow.users(value).any(|user| order.of(user) > wave)
        };
        order.values[wave - 1].iter().copied().filter(is_worthwhile).collect()
    }
}
