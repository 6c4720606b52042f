//! Chooses the sizes that the options leave open, and checks that everything fits before any weight is read.

use std::sync::Arc;

use sinter_codegen::{CompileOptions, Program, State, Static};
use sinter_device::{DeviceInfo, TRANSFER_LANES};
use sinter_ir::{DType, Data, MatrixId};
use sinter_weights::Model;

use super::expert_cache::CacheSize;
use super::prefill::streams;
use super::routing::ReplayedRouting;
use super::step::InputLayout;
use super::tables::{MOST_HELD_BYTES, planes_to_hold};
use crate::{EngineError, EngineOptions, Limits, MoeStrategy, RoutingTrace, TableBackend};

pub const ALIGN: usize = 256;

/// The driver rounds large allocations up to this.
const GRANULE_BYTES: u64 = 2 << 20;

/// Left for kernels, their stacks and graphs, and for a desktop. A small device keeps an eighth instead.
const RESERVE_BYTES: u64 = 512 << 20;

/// Defaults for a chunk and for the context, in tokens.
#[derive(Clone, Copy, PartialEq)]
pub struct Sizes {
    pub chunk: usize,
    pub context: usize,
}

/// In order of preference.
pub const GPU_SIZES: &[Sizes] = &[
    Sizes { chunk: 8192, context: 65536 },
    Sizes { chunk: 4096, context: 65536 },
    Sizes { chunk: 2048, context: 32768 },
    Sizes { chunk: 512, context: 8192 },
];
pub const EMULATOR_SIZES: &[Sizes] = &[Sizes { chunk: 128, context: 4096 }];

pub struct MemoryPlan {
    pub program: Program,
    pub limits: Limits,
    /// `None` when every expert is resident.
    pub cache: Option<CacheSize>,
    /// As `planes_to_hold` gives them.
    pub held_planes: Vec<(MatrixId, usize, usize)>,
    pub routing_trace: Option<Arc<RoutingTrace>>,
}

/// Bytes on the device, but for the last.
struct Needs {
    dense: u64,
    experts: u64,
    working: u64,
    fixed_state: u64,
    page: u64,
    slot: u64,
    host_tables: u64,
}

pub fn static_bytes(model: &Model, content: &Static) -> usize {
    match content {
        Static::Param(param) => {
            let param = model.graph.param(*param);
            param.shape.iter().product::<usize>() * if param.dtype == DType::F32 { 4 } else { 8 }
        }
        Static::Const(Data::F32(values)) => 4 * values.len(),
        Static::Const(Data::I64(values)) => 8 * values.len(),
        Static::Packed(_, layout) => layout.bytes(),
        Static::Plane { table, plane } => {
            let (matrix, plane) = (model.graph.matrix(*table), &model.weights.format(*table).planes[*plane]);
            plane.rows(matrix.rows) * plane.row_bytes(matrix.cols)
        }
    }
}

pub fn belongs_on_host(model: &Model, content: &Static) -> bool {
    matches!(content, Static::Plane { table, .. } if model.graph.matrix(*table).streamed)
}

impl Needs {
    fn new(model: &Model, program: &Program, limits: &Limits) -> Needs {
        let statics = |on_host: bool| {
            let chosen = program.statics.iter().filter(|content| belongs_on_host(model, content) == on_host);
            chosen.map(|content| static_bytes(model, content).next_multiple_of(ALIGN) as u64).sum::<u64>()
        };
        let allocation = |bytes: usize| match bytes as u64 {
            bytes if bytes > GRANULE_BYTES / 2 => bytes.next_multiple_of(GRANULE_BYTES),
            bytes => bytes,
        };
        let arenas =
            [&program.single, &program.batch, &program.prefill, &program.head].map(|routine| routine.arena_bytes);
        let inputs = InputLayout::new(model, &program.staged, limits.chunk_tokens).bytes;
        let (mut fixed_state, mut page) = (0, 0);
        for state in &program.states {
            match *state {
                State::PerSequence { bytes } => fixed_state += allocation(bytes * limits.sequences),
                State::PerPage { bytes } => page += bytes as u64,
            }
        }
        Needs {
            dense: statics(false),
            experts: program.banks.iter().map(|bank| allocation(bank.experts * bank.expert_bytes)).sum(),
            working: arenas.into_iter().chain([inputs]).map(allocation).sum(),
            fixed_state,
            page,
            slot: program.banks.iter().map(|bank| bank.expert_bytes as u64).max().unwrap_or(0),
            host_tables: statics(true),
        }
    }
}

/// A way to run the model, compiled.
struct Candidate {
    program: Program,
    limits: Limits,
    needs: Needs,
    offload: bool,
}

struct Planner<'a> {
    model: &'a Model,
    options: &'a EngineOptions,
    device: &'a DeviceInfo,
    usable_bytes: u64,
}

pub fn plan(
    model: &Model,
    options: &EngineOptions,
    device: &DeviceInfo,
    defaults: &[Sizes],
    host_bytes: Option<u64>,
) -> Result<MemoryPlan, EngineError> {
    if let (MoeStrategy::Fused, Some(flag)) = (options.moe_strategy, options.cache_flag()) {
        return Err(EngineError(format!("{flag} needs offloaded experts, but --moe-strategy is fused")));
    }
    let limit = options.device_bytes.unwrap_or(u64::MAX);
    let (free_bytes, total_bytes) = (device.free_bytes.min(limit), device.total_bytes.min(limit));
    let usable_bytes = free_bytes.saturating_sub(RESERVE_BYTES.min(total_bytes / 8));
    let usable_bytes = usable_bytes.min((free_bytes as f64 * options.device_share.unwrap_or(1.0)) as u64);
    let planner = Planner { model, options, device, usable_bytes };
    let has_experts = model.graph.matrices.iter().any(|matrix| matrix.experts.is_some());
    let placements: &[bool] = match (options.moe_strategy, options.cache_flag()) {
        _ if !has_experts => &[false],
        (MoeStrategy::Fused, _) => &[false],
        (MoeStrategy::Offload, _) | (MoeStrategy::Auto, Some(_)) => &[true],
        (MoeStrategy::Auto, None) => &[false, true],
    };
    let mut sizes: Vec<_> = defaults.iter().map(|&defaults| planner.sizes(defaults)).collect();
    sizes.dedup();
    let mut refusal = EngineError("there are no sizes to try".into());
    for &offload in placements {
        for (index, &tried) in sizes.iter().enumerate() {
            let candidate = planner.compile(tried, offload)?;
            // Every byte of context and of working memory is taken from the cache, so it must keep most.
            let is_last = index + 1 == sizes.len();
            let starves_cache = offload && !is_last && planner.starves_cache(&candidate);
            if candidate.least_bytes(options) <= usable_bytes && !starves_cache {
                return planner.finish(candidate, host_bytes);
            }
            refusal = planner.refuse(&candidate);
            if candidate.weight_bytes(options) > usable_bytes {
                break;
            }
        }
    }
    Err(refusal)
}

impl Candidate {
    fn experts(&self) -> usize {
        self.program.banks.iter().map(|bank| bank.experts).sum()
    }

    /// What a long prefill may need, so as to borrow none of the cache's `slots`.
    fn staging_slots(&self, slots: usize) -> usize {
        let banks = &self.program.banks;
        let widest = banks.iter().map(|bank| bank.experts).max().filter(|_| streams(banks, self.limits.chunk_tokens));
        TRANSFER_LANES * widest.unwrap_or(0).min(self.experts() - slots)
    }

    fn slots_asked_for(&self, options: &EngineOptions) -> Option<usize> {
        let by_share = options.moe_cache_share.map(|share| (share * self.experts() as f64).ceil() as usize);
        let by_bytes = options.moe_cache_bytes.map(|bytes| (bytes / self.needs.slot.max(1)) as usize);
        [options.moe_cache_slots, by_share, by_bytes].into_iter().flatten().min().map(|slots| slots.min(self.experts()))
    }

    fn weight_bytes(&self, options: &EngineOptions) -> u64 {
        let slots = self.slots_asked_for(options).unwrap_or(0) as u64;
        self.needs.dense + if self.offload { slots * self.needs.slot } else { self.needs.experts }
    }

    /// With the pages that it cannot do without.
    fn state_bytes(&self) -> u64 {
        self.needs.fixed_state + self.needs.page * self.limits.pages as u64
    }

    fn least_bytes(&self, options: &EngineOptions) -> u64 {
        self.weight_bytes(options) + self.needs.working + self.state_bytes()
    }
}

impl Planner<'_> {
    fn sizes(&self, defaults: Sizes) -> Sizes {
        let trained = self.model.context_tokens.unwrap_or(usize::MAX).max(1);
        let EngineOptions { context_tokens, reserved_tokens, capacity_tokens, .. } = *self.options;
        let default = capacity_tokens.or(reserved_tokens).unwrap_or(defaults.context).min(trained);
        let context = context_tokens.unwrap_or(default).min(capacity_tokens.unwrap_or(usize::MAX));
        Sizes { chunk: self.options.chunk_tokens.unwrap_or(defaults.chunk).min(context), context }
    }

    fn compile(&self, sizes: Sizes, offload: bool) -> Result<Candidate, EngineError> {
        let Planner { model, options, .. } = self;
        let compile_options = CompileOptions {
            sm: self.device.sm,
            multiprocessors: self.device.multiprocessors as usize,
            chunk_tokens: sizes.chunk,
            context_tokens: sizes.context,
            offload_experts: offload,
            stage_tables: options.table_backend == TableBackend::Disk,
            replay_routing: options.routing_trace.is_some(),
            disabled_passes: options
                .disabled_passes
                .iter()
                .filter(|name| *name != super::DEPENDENT_LAUNCH)
                .cloned()
                .collect(),
        };
        let program = sinter_codegen::compile(&model.graph, &*model.weights, &compile_options);
        let program = program.map_err(|error| EngineError(error.to_string()))?;
        let paged_tokens = options.capacity_tokens.or(options.reserved_tokens).unwrap_or(0);
        let limits = Limits {
            vocabulary: model.graph.node(model.graph.output).elements(),
            sequences: options.sequences,
            chunk_tokens: sizes.chunk,
            context_tokens: sizes.context,
            page_tokens: program.page_tokens,
            pages: program.pages_per_sequence.max(paged_tokens.div_ceil(program.page_tokens)),
        };
        let mut needs = Needs::new(model, &program, &limits);
        if let Some(trace) = &options.routing_trace {
            needs.working += ReplayedRouting::bytes(trace, program.banks.len()) as u64;
        }
        Ok(Candidate { needs, program, limits, offload })
    }

    fn starves_cache(&self, candidate: &Candidate) -> bool {
        let overhead = candidate.needs.working + candidate.state_bytes();
        self.options.cache_flag().is_none() && 4 * overhead > self.usable_bytes.saturating_sub(candidate.needs.dense)
    }

    /// Gives what is spare to the expert cache, then to staging, and half of the rest to pages for the other sequences.
    fn finish(&self, candidate: Candidate, host_bytes: Option<u64>) -> Result<MemoryPlan, EngineError> {
        let Candidate { needs, offload, .. } = &candidate;
        let host_experts = if *offload { needs.experts } else { 0 };
        if let Some(available) = host_bytes.filter(|&available| host_experts + needs.host_tables > available) {
            let remedy = match needs.host_tables {
                0 => "Free some, or use a smaller model",
                _ => "Use --ple-backend disk, which leaves the tables in their files",
            };
            return Err(EngineError(format!(
                "the model needs {} of host memory (offloaded experts {}, pinned tables {}), and {} is available. {remedy}",
                size(host_experts + needs.host_tables),
                size(host_experts),
                size(needs.host_tables),
                size(available),
            )));
        }
        let host_used = host_experts + needs.host_tables;
        let room_bytes = MOST_HELD_BYTES.min(host_bytes.map_or(0, |available| (available - host_used) / 4));
        let held_planes = planes_to_hold(self.model, &candidate.program.staged, room_bytes);
        let mut spare = self.usable_bytes - candidate.least_bytes(self.options);
        let cache_slots = offload.then(|| match candidate.slots_asked_for(self.options) {
            Some(slots) => slots,
            None => {
                let slots = (spare / needs.slot.max(1)).min(candidate.experts() as u64);
                spare -= slots * needs.slot;
                slots as usize
            }
        });
        let cache = cache_slots.map(|slots| {
            let staging = candidate.staging_slots(slots).min((spare / needs.slot.max(1)) as usize);
            spare -= staging as u64 * needs.slot;
            CacheSize { slots, staging }
        });
        let mut limits = candidate.limits;
        if self.options.capacity_tokens.is_none() {
            let extra_pages = (spare / 2).checked_div(needs.page).unwrap_or(u64::MAX);
            let useful_pages = (candidate.program.pages_per_sequence * limits.sequences).saturating_sub(limits.pages);
            limits.pages += extra_pages.min(useful_pages as u64) as usize;
        }
        let experts = match cache {
            Some(CacheSize { slots, staging }) => format!(
                "{slots} of {} experts cached in {}, staging {}",
                candidate.experts(),
                size(slots as u64 * needs.slot),
                size(staging as u64 * needs.slot),
            ),
            None => format!("experts {}", size(needs.experts)),
        };
        tracing::info!(
            "{}: dense weights {}, {experts}, working memory {} (chunks of {}), state {} (context {}, {} tokens in all); host {}",
            self.device.name,
            size(needs.dense),
            size(needs.working),
            limits.chunk_tokens,
            size(needs.fixed_state + needs.page * limits.pages as u64),
            limits.context_tokens,
            limits.pages * limits.page_tokens,
            size(host_used + held_planes.iter().map(|held| held.2 as u64).sum::<u64>()),
        );
        Ok(MemoryPlan {
            program: candidate.program,
            limits,
            cache,
            held_planes,
            routing_trace: self.options.routing_trace.clone(),
        })
    }

    fn refuse(&self, candidate: &Candidate) -> EngineError {
        let Candidate { needs, limits, offload, .. } = candidate;
        let weights = candidate.weight_bytes(self.options);
        let rest_fits = needs.dense + needs.working + candidate.state_bytes() <= self.usable_bytes;
        let lower_cache = self.options.cache_flag().map(|flag| format!("Lower {flag}, or leave it out"));
        let remedy = if needs.dense > self.usable_bytes {
            "The dense weights alone do not fit: free the card, or use a smaller model or --device cpu"
        } else if let Some(remedy) = lower_cache.as_ref().filter(|_| rest_fits || weights > self.usable_bytes) {
            remedy
        } else if needs.experts > 0 && !offload {
            "Use --moe-strategy offload"
        } else if self.options.capacity_tokens.or(self.options.reserved_tokens).is_some() {
            "Lower --kv-reserve-tokens or --num-tokens, --prefill-chunk or --max-running-requests"
        } else {
            "Lower --max-context, --prefill-chunk or --max-running-requests"
        };
        EngineError(format!(
            "the model needs {} on {} (dense weights {}, experts {}, working memory {} for chunks of {}, state {} for a \
             context of {}), and {} is usable. {remedy}",
            size(candidate.least_bytes(self.options)),
            self.device.name,
            size(needs.dense),
            size(weights - needs.dense),
            size(needs.working),
            limits.chunk_tokens,
            size(candidate.state_bytes()),
            limits.context_tokens,
            size(self.usable_bytes),
        ))
    }
}

fn size(bytes: u64) -> String {
    let (unit, scale) =
        [("GiB", 1u64 << 30), ("MiB", 1 << 20)].into_iter().find(|unit| bytes >= unit.1).unwrap_or(("KiB", 1 << 10));
    format!("{:.1} {unit}", bytes as f64 / scale as f64)
}
