//! Chooses the sizes that the options leave open, and checks that everything fits before any weight is read. It needs
//! no device. `needs.rs` lists what takes memory.

mod candidate;
mod host;
mod needs;
mod optional_head;
mod summary;

use sinter_codegen::Program;
use sinter_device::{Cuda, Device, DeviceInfo, TRANSFER_LANES};
use sinter_weights::Model;

use self::candidate::{Candidate, Sizes, sizes_to_try};
use self::host::{HostPlan, plan_host};
use self::needs::Kind;
pub use self::needs::{ALIGN, belongs_on_host, static_bytes};
pub use self::optional_head::with_affordable_head;
pub use self::summary::{Parts, PlanSummary, size};
use super::arrivals::streams;
use super::cpu_experts::{CpuPlan, matrices_of};
use super::expert_cache::CacheSize;
use crate::{EngineError, EngineOptions, Limits, MoeStrategy};

/// Left for kernels, their stacks and graphs, and for a desktop. A small device keeps an eighth instead.
const RESERVE_BYTES: u64 = 512 << 20;

/// The longer prefill takes up to this many chunks at once, and may borrow one in this many of the cache's slots.
const MOST_LONG_CHUNKS: usize = 4;
const SLOTS_PER_BORROWED: u64 = 4;

/// What a plan is made for.
#[derive(Clone, Debug)]
pub struct Machine {
    /// The GPU's, for messages.
    pub name: String,
    /// The compute capability, as in 86 or 120.
    pub sm: u32,
    pub multiprocessors: usize,
    /// Free on the GPU.
    pub device_bytes: u64,
    /// `None` sets no limit.
    pub host_bytes: Option<u64>,
}

impl Machine {
    /// The one that this runs on. It is an error if that has no GPU.
    pub fn here() -> Result<Machine, EngineError> {
        Ok(Machine::with_device(Cuda::open()?.info()?))
    }

    pub(crate) fn with_device(device: DeviceInfo) -> Machine {
        Machine {
            name: device.name,
            sm: device.sm,
            multiprocessors: device.multiprocessors as usize,
            device_bytes: device.free_bytes,
            host_bytes: crate::host_memory::available_bytes(),
        }
    }

    /// The plan that loading the model here would follow, or the error that it would give. It reads no matrix.
    pub fn plan(&self, model: &Model, options: &EngineOptions) -> Result<PlanSummary, EngineError> {
        options.validate()?;
        Ok(plan(model, options, self)?.summary)
    }
}

pub struct MemoryPlan {
    pub program: Program,
    pub limits: Limits,
    /// `None` when every expert is resident.
    pub cache: Option<CacheSize>,
    pub host: HostPlan,
    /// Measuring settles this, after the rest.
    pub cpu: Option<CpuPlan>,
    pub summary: PlanSummary,
}

struct Planner<'a> {
    model: &'a Model,
    options: &'a EngineOptions,
    machine: &'a Machine,
    usable_bytes: u64,
}

pub fn plan(model: &Model, options: &EngineOptions, machine: &Machine) -> Result<MemoryPlan, EngineError> {
    if let (MoeStrategy::Fused, Some(flag)) = (options.moe_strategy, options.cache_flag()) {
        return Err(EngineError(format!("{flag} needs offloaded experts, but --moe-strategy is fused")));
    }
    let free_bytes = machine.device_bytes.min(options.device_bytes.unwrap_or(u64::MAX));
    let usable_bytes = free_bytes - RESERVE_BYTES.min(free_bytes / 8);
    let usable_bytes = usable_bytes.min((free_bytes as f64 * options.device_share.unwrap_or(1.0)) as u64);
    let planner = Planner { model, options, machine, usable_bytes };
    let has_experts = model.graph.matrices.iter().any(|matrix| matrix.experts.is_some());
    let placements: &[bool] = match (options.moe_strategy, options.cache_flag()) {
        _ if !has_experts => &[false],
        (MoeStrategy::Fused, _) => &[false],
        (MoeStrategy::Auto, None) => &[false, true],
        _ => &[true],
    };
    let sizes = sizes_to_try(model, options);
    let mut refusal = EngineError("there are no sizes to try".into());
    for &offload in placements {
        for (index, &tried) in sizes.iter().enumerate() {
            let candidate = Candidate::compile(model, options, machine, tried, offload)?;
            // Every byte of context and of working memory is taken from the cache, so it must keep most.
            let is_last = index + 1 == sizes.len();
            let starves_cache = offload && !is_last && planner.starves_cache(&candidate);
            if candidate.least_bytes(options) <= usable_bytes && !starves_cache {
                return planner.finish(planner.with_long_prefill(candidate, tried)?);
            }
            refusal = planner.refuse(&candidate);
            if candidate.weight_bytes(options) > usable_bytes {
                break;
            }
        }
    }
    Err(refusal)
}

impl Planner<'_> {
    fn starves_cache(&self, candidate: &Candidate) -> bool {
        let left = self.usable_bytes.saturating_sub(candidate.needs.bytes(Kind::Weights));
        self.options.cache_flag().is_none() && 4 * candidate.overhead_bytes() > left
    }

    /// Every chunk of a long prompt streams all absent experts again, so it pays to take several at once. The arena
    /// for that is borrowed from the cache while it is needed.
    fn with_long_prefill(&self, candidate: Candidate, sizes: Sizes) -> Result<Candidate, EngineError> {
        let (Candidate { program, limits, .. }, chunk) = (&candidate, candidate.limits.chunk_tokens);
        if !candidate.offload || self.options.chunk_tokens.is_some() || !streams(&program.banks, chunk) {
            return Ok(candidate);
        }
        for chunks in (2..=MOST_LONG_CHUNKS).rev().filter(|chunks| chunks.is_power_of_two()) {
            let rows = (chunks * chunk).min(limits.context_tokens);
            if rows > chunk && self.can_lend(&candidate, (program.prefill.arena_bytes / chunk * rows) as u64) {
                let sizes = Sizes { long_chunk: Some(rows), ..sizes };
                let longer = Candidate::compile(self.model, self.options, self.machine, sizes, true)?;
                if self.can_lend(&longer, longer.long_arena_bytes()) {
                    return Ok(longer);
                }
            }
        }
        Ok(candidate)
    }

    fn can_lend(&self, candidate: &Candidate, bytes: u64) -> bool {
        let Some(spare) = self.usable_bytes.checked_sub(candidate.least_bytes(self.options)) else { return false };
        let (slot_bytes, asked) = (candidate.needs.slot_bytes, candidate.expert_bytes(self.options));
        let cached = if asked > 0 { asked } else { spare.min(candidate.experts() as u64 * slot_bytes) };
        let (pool, buffers) = (asked + spare, ((TRANSFER_LANES * candidate.widest_bank() + 2) as u64) * slot_bytes);
        bytes <= pool - cached + cached / SLOTS_PER_BORROWED && bytes + buffers <= pool
    }

    /// Gives what is spare to the expert cache, then to staging, and half of the rest to pages for the other sequences.
    fn finish(&self, mut candidate: Candidate) -> Result<MemoryPlan, EngineError> {
        let host = plan_host(self.model, self.options, self.machine, &mut candidate)?;
        if candidate.offload && self.options.moe_strategy.uses_cpu() {
            candidate.program.banks.iter().try_for_each(|bank| matrices_of(self.model, bank).map(drop))?;
        }
        let (mut spare, slot_bytes) =
            (self.usable_bytes - candidate.least_bytes(self.options), candidate.needs.slot_bytes);
        let mut take_slots = |wanted: usize| {
            let slots = wanted.min((spare / slot_bytes.max(1)) as usize);
            spare -= slots as u64 * slot_bytes;
            slots
        };
        let cache = candidate.offload.then(|| {
            let slots = candidate.slots_asked_for(self.options).unwrap_or_else(|| take_slots(candidate.experts()));
            CacheSize { slots, staging: take_slots(staging_slots(&candidate, slots)) }
        });
        let has_unpinned = host.homes.pinned < candidate.program.banks.len();
        if cache.is_some_and(|cache| has_unpinned && cache.slots + cache.staging < candidate.widest_bank()) {
            return Err(EngineError(format!(
                "experts that are not pinned need room for {} of them on {}. Lower --max-context or --prefill-chunk",
                size(candidate.widest_bank() as u64 * slot_bytes),
                self.machine.name,
            )));
        }
        if self.options.capacity_tokens.is_none() {
            let Candidate { program, limits, needs, .. } = &mut candidate;
            let extra_pages = (spare / 2).checked_div(needs.page_bytes).unwrap_or(u64::MAX);
            let useful_pages = (program.pages_per_sequence * limits.sequences).saturating_sub(limits.pages);
            limits.pages += extra_pages.min(useful_pages as u64) as usize;
        }
        let (expert_bytes, staging_bytes) = match cache {
            Some(CacheSize { slots, staging }) => (slots as u64 * slot_bytes, staging as u64 * slot_bytes),
            None => (candidate.needs.expert_bytes, 0),
        };
        candidate.needs.add(Kind::Working, "staging", staging_bytes);
        let summary = PlanSummary {
            device: device_parts(&candidate, expert_bytes),
            host: candidate.needs.parts(Kind::Host).collect(),
            limits: candidate.limits,
            experts: candidate.experts(),
            cache_slots: cache.map(|cache| cache.slots),
            warnings: candidate.program.warnings.clone(),
        };
        let Candidate { program, limits, .. } = candidate;
        Ok(MemoryPlan { program, limits, cache, host, cpu: None, summary })
    }

    fn refuse(&self, candidate: &Candidate) -> EngineError {
        let Candidate { needs, limits, offload, .. } = candidate;
        let (dense, weights) = (needs.bytes(Kind::Weights), candidate.weight_bytes(self.options));
        let rest_fits = dense + candidate.overhead_bytes() <= self.usable_bytes;
        let lower_cache = self.options.cache_flag().map(|flag| format!("Lower {flag}, or leave it out"));
        let remedy = if dense > self.usable_bytes {
            "The dense weights alone do not fit: free the card, or use a smaller model or --device cpu"
        } else if let Some(remedy) = lower_cache.as_ref().filter(|_| rest_fits || weights > self.usable_bytes) {
            remedy
        } else if needs.expert_bytes > 0 && !offload {
            "Use --moe-strategy offload"
        } else if self.options.capacity_tokens.or(self.options.reserved_tokens).is_some() {
            "Lower --kv-reserve-tokens or --num-tokens, --prefill-chunk or --max-running-requests"
        } else {
            "Lower --max-context, --prefill-chunk or --max-running-requests"
        };
        EngineError(format!(
            "the model needs {} on {} for chunks of {} and a context of {}, and {} is usable. {remedy}",
            device_parts(candidate, candidate.expert_bytes(self.options)),
            self.machine.name,
            limits.chunk_tokens,
            limits.context_tokens,
            size(self.usable_bytes),
        ))
    }
}

/// What a prefill may need, so as to borrow none of the cache's `slots`.
fn staging_slots(candidate: &Candidate, slots: usize) -> usize {
    let lanes = if streams(&candidate.program.banks, candidate.limits.chunk_tokens) { TRANSFER_LANES } else { 1 };
    let arena_slots = candidate.long_arena_bytes().div_ceil(candidate.needs.slot_bytes.max(1)) as usize;
    lanes * candidate.widest_bank().min(candidate.experts() - slots) + arena_slots
}

fn device_parts(Candidate { needs, limits, .. }: &Candidate, expert_bytes: u64) -> Parts {
    let chosen = [("experts", expert_bytes), ("pages", needs.page_bytes * limits.pages as u64)];
    needs.parts(Kind::Weights).chain(chosen).chain(needs.parts(Kind::Working)).collect()
}
