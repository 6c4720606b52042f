//! One way to run the model, compiled, and the least memory that it needs.

use sinter_codegen::{CompileOptions, Program};
use sinter_weights::Model;

use super::Machine;
use super::needs::{Kind, Needs};
use crate::gpu::{DEPENDENT_LAUNCH, images};
use crate::images::Tower;
use crate::{Device, EngineError, EngineOptions, Limits, TableBackend};

/// In tokens.
#[derive(Clone, Copy, PartialEq)]
pub struct Sizes {
    pub chunk: usize,
    pub long_chunk: Option<usize>,
    pub context: usize,
}

const GPU_SIZES: &[Sizes] = &[
    Sizes { chunk: 8192, long_chunk: None, context: 65536 },
    Sizes { chunk: 4096, long_chunk: None, context: 65536 },
    Sizes { chunk: 2048, long_chunk: None, context: 32768 },
    Sizes { chunk: 512, long_chunk: None, context: 8192 },
];
const EMULATOR_SIZES: &[Sizes] = &[Sizes { chunk: 128, long_chunk: None, context: 4096 }];

/// In order of preference.
pub fn sizes_to_try(model: &Model, options: &EngineOptions) -> Vec<Sizes> {
    let trained = model.context_tokens.unwrap_or(usize::MAX).max(1);
    let EngineOptions { chunk_tokens, context_tokens, reserved_tokens, capacity_tokens, .. } = *options;
    let adjust = |defaults: &Sizes| {
        let default = capacity_tokens.or(reserved_tokens).unwrap_or(defaults.context).min(trained);
        let context = context_tokens.unwrap_or(default).min(capacity_tokens.unwrap_or(usize::MAX));
        Sizes { chunk: chunk_tokens.unwrap_or(defaults.chunk).min(context), long_chunk: None, context }
    };
    let defaults = if options.device == Device::Emulator { EMULATOR_SIZES } else { GPU_SIZES };
    let mut sizes: Vec<_> = defaults.iter().map(adjust).collect();
    sizes.dedup();
    sizes
}

pub struct Candidate {
    pub program: Program,
    /// With the pages that it cannot do without.
    pub limits: Limits,
    pub needs: Needs,
    pub offload: bool,
}

impl Candidate {
    pub fn compile(
        model: &Model,
        options: &EngineOptions,
        machine: &Machine,
        sizes: Sizes,
        offload: bool,
    ) -> Result<Candidate, EngineError> {
        let tower = Tower::of(model, options, sizes.context)?;
        let compile_options = CompileOptions {
            sm: machine.sm,
            multiprocessors: machine.multiprocessors,
            chunk_tokens: sizes.chunk,
            context_tokens: sizes.context,
            entry_rows: tower.iter().flat_map(images::entry_rows).collect(),
            long_chunk_tokens: sizes.long_chunk,
            offload_experts: offload,
            cpu_experts: offload && options.moe_strategy.uses_cpu(),
            stage_tables: options.table_backend == TableBackend::Disk,
            narrow_cache: options.narrow_cache,
            replay_routing: options.routing_trace.is_some(),
            disabled_passes: options.disabled_passes.iter().filter(|name| *name != DEPENDENT_LAUNCH).cloned().collect(),
        };
        let program = sinter_codegen::compile(&model.graph, &*model.weights, &compile_options);
        let mut program = program.map_err(|error| EngineError(error.to_string()))?;
        tower.iter().for_each(|tower| images::make_room(&mut program, tower));
        let paged_tokens = options.capacity_tokens.or(options.reserved_tokens).unwrap_or(0);
        let limits = Limits {
            vocabulary: model.graph.node(model.graph.output).elements(),
            sequences: options.sequences,
            chunk_tokens: sizes.long_chunk.unwrap_or(sizes.chunk),
            context_tokens: sizes.context,
            page_tokens: program.page_tokens,
            pages: program.pages_per_sequence.max(paged_tokens.div_ceil(program.page_tokens)),
        };
        Ok(Candidate { needs: Needs::new(model, options, &program, &limits), program, limits, offload })
    }

    pub fn experts(&self) -> usize {
        self.program.banks.iter().map(|bank| bank.experts).sum()
    }

    pub fn widest_bank(&self) -> usize {
        self.program.banks.iter().map(|bank| bank.experts).max().unwrap_or(0)
    }

    pub fn long_arena_bytes(&self) -> u64 {
        self.program.other_prefill.as_ref().map_or(0, |long| long.arena_bytes as u64)
    }

    pub fn slots_asked_for(&self, options: &EngineOptions) -> Option<usize> {
        let by_share = options.moe_cache_share.map(|share| (share * self.experts() as f64).ceil() as usize);
        let by_bytes = options.moe_cache_bytes.map(|bytes| (bytes / self.needs.slot_bytes.max(1)) as usize);
        [options.moe_cache_slots, by_share, by_bytes].into_iter().flatten().min().map(|slots| slots.min(self.experts()))
    }

    /// Those that must be on the device.
    pub fn expert_bytes(&self, options: &EngineOptions) -> u64 {
        match self.offload {
            true => self.slots_asked_for(options).unwrap_or(0) as u64 * self.needs.slot_bytes,
            false => self.needs.expert_bytes,
        }
    }

    pub fn weight_bytes(&self, options: &EngineOptions) -> u64 {
        self.needs.bytes(Kind::Weights) + self.expert_bytes(options)
    }

    /// All that is not weights.
    pub fn overhead_bytes(&self) -> u64 {
        self.needs.bytes(Kind::Working) + self.needs.page_bytes * self.limits.pages as u64
    }

    pub fn least_bytes(&self, options: &EngineOptions) -> u64 {
        self.weight_bytes(options) + self.overhead_bytes()
    }
}
