//! Chooses the sizes that the options leave open, and checks that everything fits before any weight is read. It needs
//! no device. `needs.rs` lists what takes memory. One GPU is planned as a layer split of one stage.

mod candidate;
mod host;
mod layer_split;
mod needs;
mod optional_head;

use sinter_codegen::Program;
use sinter_device::{Cuda, Device, DeviceInfo, TRANSFER_LANES};
use sinter_weights::Model;

use self::candidate::{Candidate, Compiled, Sizes, routed_matrices, sizes_to_try};
pub use self::candidate::{rows_for_picks, short_chunk_tokens};
use self::host::{HostPlan, plan_host};
use self::layer_split::{check_split, usable_bytes};
use self::needs::Kind;
pub use self::optional_head::plan_with_affordable_head;
use super::cpu_share::CpuShare;
use super::expert_cache::CacheSize;
use super::prefill_streaming::streams;
use super::size_classes::{bytes_of_slots, slots_within};
use sinter_engine::{EngineError, EngineOptions, Limits, MoeStrategy, Parts, PlanSummary, StageSummary, size};

/// The longer prefill takes up to this many chunks at once, and may borrow one in this many of the cache's slots.
const MAX_LONG_CHUNKS: usize = 4;
const SLOTS_PER_BORROWED: u64 = 4;

/// A longer chunk only makes prompts quicker. A shorter one or less context fails an agent, so the cache gives up more.
const MODEST_CHUNK_TOKENS: usize = 2048;

/// A sequence beyond those that were asked for is only of use with pages for about this many tokens.
const SEQUENCE_TOKENS: usize = 4096;

/// What a plan is made for.
#[derive(Clone, Debug)]
pub struct Machine {
    /// The GPU's name, for messages.
    pub name: String,
    /// The compute capability, as in 86 or 120.
    pub sm: u32,
    pub multiprocessors: usize,
    /// The memory that is free on the GPU.
    pub device_bytes: u64,
    /// `None` sets no limit.
    pub host_bytes: Option<u64>,
    /// Whether the GPU's memory is the host's, so that what one takes the other lacks.
    pub is_integrated: bool,
}

impl Machine {
    /// The machine that this process runs on, or an error if it has no GPU.
    pub fn here() -> Result<Machine, EngineError> {
        Ok(Machine::with_device(Cuda::open()?.info()?))
    }

    pub(crate) fn with_device(device: DeviceInfo) -> Machine {
        let host_bytes = sinter_engine::available_host_bytes();
        Machine {
            name: device.name,
            sm: device.sm,
            multiprocessors: device.multiprocessors as usize,
            // An integrated GPU's driver counts cached files as taken, though the system drops them on demand.
            device_bytes: host_bytes.filter(|_| device.is_integrated).unwrap_or(device.free_bytes),
            host_bytes,
            is_integrated: device.is_integrated,
        }
    }

    /// The GPU's free memory, within the options' limits.
    pub fn free_bytes(&self, options: &EngineOptions) -> u64 {
        let of_host = [self.host_bytes, options.host_bytes].into_iter().filter(|_| self.is_integrated);
        of_host.chain([options.device_bytes]).flatten().fold(self.device_bytes, u64::min)
    }

    pub fn with_devices(devices: &[Box<dyn Device>]) -> Result<Vec<Machine>, EngineError> {
        devices.iter().map(|device| Ok(Machine::with_device(device.info()?))).collect()
    }

    /// The plan that loading the model here would follow, or the error that it would give. It reads no matrix.
    pub fn plan(&self, model: &Model, options: &EngineOptions) -> Result<PlanSummary, EngineError> {
        plan_for_gpus(model, options, std::slice::from_ref(self))
    }
}

/// As `Machine::plan`, with a machine for each of `EngineOptions::gpus`. The first one describes the host.
pub fn plan_for_gpus(model: &Model, options: &EngineOptions, machines: &[Machine]) -> Result<PlanSummary, EngineError> {
    options.validate()?;
    Ok(plan_with_affordable_head(model, options, machines)?.1.swap_remove(0).summary)
}

/// The plan of one stage. All stages have the same `limits` and `summary`.
pub struct MemoryPlan {
    pub program: Program,
    pub limits: Limits,
    /// `None` when every expert is resident.
    pub cache: Option<CacheSize>,
    pub host: HostPlan,
    /// How many of the model's banks are in earlier stages.
    pub first_bank: usize,
    /// The program may leave experts to the CPU, whose share is measured once the rest is planned.
    pub uses_cpu: bool,
    pub cpu: Option<CpuShare>,
    pub summary: PlanSummary,
}

struct Planner<'a> {
    model: &'a Model,
    options: &'a EngineOptions,
    machines: &'a [Machine],
}

fn plan(model: &Model, options: &EngineOptions, machines: &[Machine]) -> Result<Vec<MemoryPlan>, EngineError> {
    check_split(model, options, machines.len())?;
    if let (MoeStrategy::Fused, Some(flag)) = (options.moe_strategy, options.cache_flag()) {
        return Err(EngineError(format!("{flag} needs offloaded experts, but --moe-strategy is fused")));
    }
    let planner = Planner { model, options, machines };
    let has_experts = model.graph.matrices.iter().any(|matrix| matrix.experts.is_some());
    if let Some(flag) = options.cache_flag().filter(|_| !has_experts) {
        return Err(EngineError(format!("{flag} sizes the expert cache, but the model has no experts")));
    }
    let placements: &[bool] = match (options.moe_strategy, options.cache_flag()) {
        _ if !has_experts => &[false],
        (MoeStrategy::Fused, _) => &[false],
        (MoeStrategy::Auto, None) if !experts_exceed(model, options, machines) => &[false, true],
        _ => &[true],
    };
    model.check_context(options.context_tokens.unwrap_or(0)).map_err(|error| EngineError(error.0))?;
    let sizes = sizes_to_try(model, options);
    let mut refusal = EngineError("there are no sizes to try".into());
    for &offload in placements {
        for (index, &tried) in sizes.iter().enumerate() {
            let stages =
                planner.stages(&Compiled::new(model, options, machines, tried, offload)?, &options.layer_split);
            // Every byte of context and of working memory is taken from the cache, so it must keep most.
            let is_last = index + 1 == sizes.len();
            let fails = |own: &Candidate| own.min_bytes() > own.usable_bytes || !is_last && planner.starves_cache(own);
            let Some(failing) = stages.iter().position(fails) else {
                return planner.finish(planner.with_more_sequences(planner.with_long_prefill(stages, tried)?, tried)?);
            };
            refusal = planner.refuse(failing, &stages[failing]);
            if stages.iter().map(Candidate::weight_bytes).sum::<u64>() > stages.iter().map(|own| own.usable_bytes).sum()
            {
                break;
            }
        }
    }
    Err(refusal)
}

/// Whether the experts' codes alone are more than the GPUs hold. Knowing that spares a compilation, of about a second.
fn experts_exceed(model: &Model, options: &EngineOptions, machines: &[Machine]) -> bool {
    let room = machines.iter().map(|machine| usable_bytes(machine, options));
    routed_matrices(model).map(|(experts, bytes)| experts * bytes).sum::<u64>() > room.fold(0, u64::saturating_add)
}

impl Planner<'_> {
    fn starves_cache(&self, candidate: &Candidate) -> bool {
        let left = candidate.usable_bytes.saturating_sub(candidate.needs.bytes(Kind::Weights));
        let max_bytes = if candidate.limits.chunk_tokens > MODEST_CHUNK_TOKENS { left / 4 } else { left / 2 };
        candidate.offload && self.options.cache_flag().is_none() && candidate.overhead_bytes() > max_bytes
    }

    /// Every chunk of a long prompt streams all absent experts again, so it pays to take several at once. The arena
    /// for that is borrowed from the cache while it is needed.
    fn with_long_prefill(&self, stages: Vec<Candidate>, sizes: Sizes) -> Result<Vec<Candidate>, EngineError> {
        let Limits { chunk_tokens: chunk, context_tokens, .. } = stages[0].limits;
        let all_stream = stages.iter().all(|own| own.offload && streams(&own.program.banks, chunk));
        if !all_stream || self.options.chunk_tokens.is_some() {
            return Ok(stages);
        }
        for chunks in (2..=MAX_LONG_CHUNKS).rev().filter(|chunks| chunks.is_power_of_two()) {
            let rows = (chunks * chunk).min(context_tokens);
            let estimate = |own: &Candidate| (own.program.prefill.arena_bytes / chunk * rows) as u64;
            if rows > chunk && stages.iter().all(|own| can_lend(own, estimate(own))) {
                let sizes = Sizes { long_chunk: Some(rows), ..sizes };
                let compiled = Compiled::new(self.model, self.options, self.machines, sizes, true)?;
                let longer = self.stages(&compiled, &Vec::from_iter(stages.iter().map(|own| own.layers.len())));
                if longer.iter().all(|own| can_lend(own, own.long_arena_bytes())) {
                    return Ok(longer);
                }
            }
        }
        Ok(stages)
    }

    /// Gives half of what the resident experts leave to further sequences, each with pages for a short conversation.
    fn with_more_sequences(&self, stages: Vec<Candidate>, sizes: Sizes) -> Result<Vec<Candidate>, EngineError> {
        let may_grow = self.options.capacity_tokens.is_none() && stages.iter().all(|own| !own.offload);
        let Some(most) = self.options.max_sequences.filter(|_| may_grow) else {
            return Ok(stages);
        };
        let affordable = |own: &Candidate| {
            let pages = SEQUENCE_TOKENS.min(sizes.context).div_ceil(own.limits.page_tokens) as u64;
            ((own.usable_bytes - own.min_bytes())
                / 2
                / (own.needs.sequence_bytes + pages * own.needs.page_bytes).max(1)) as usize
        };
        let sequences =
            most.min(self.options.sequences.saturating_add(stages.iter().map(affordable).min().unwrap_or(0)));
        if sequences <= self.options.sequences {
            return Ok(stages);
        }
        let options = &EngineOptions { sequences, ..self.options.clone() };
        let compiled = Compiled::new(self.model, options, self.machines, sizes, false)?;
        let more =
            Planner { options, ..*self }.stages(&compiled, &Vec::from_iter(stages.iter().map(|own| own.layers.len())));
        Ok(if more.iter().all(|own| own.min_bytes() <= own.usable_bytes) { more } else { stages })
    }

    fn finish(&self, mut stages: Vec<Candidate>) -> Result<Vec<MemoryPlan>, EngineError> {
        let caches = Vec::from_iter(stages.iter_mut().map(|stage| self.spend_spare(stage)));
        let limits = Limits { pages: stages.iter().map(|own| own.limits.pages).min().unwrap_or(0), ..stages[0].limits };
        let mut parts = Vec::new();
        for (number, (stage, cache)) in stages.iter_mut().zip(&caches).enumerate() {
            stage.limits = limits;
            let expert_bytes =
                cache.map_or(stage.needs.expert_bytes, |own| bytes_of_slots(&stage.program.banks, own.slots));
            parts.push(StageSummary {
                gpu: self.options.gpus.get(number).copied().unwrap_or(0),
                layers: stage.layers.clone(),
                device: device_parts(stage, expert_bytes),
                experts: stage.experts(),
                cache_slots: cache.map(|cache| cache.slots),
            });
        }
        let mut warnings = stages[0].program.warnings.clone();
        let shared = parts.iter().zip(self.machines).filter(|(_, machine)| machine.is_integrated);
        let taken_bytes = shared.map(|(own, _)| own.device.bytes()).sum();
        let host_bytes = [self.machines[0].host_bytes, self.options.host_bytes].into_iter().flatten().min();
        let host_bytes = host_bytes.map_or(u64::MAX, |bytes| bytes.saturating_sub(taken_bytes));
        let (hosts, host) = plan_host(self.model, self.options, host_bytes, (&stages, &caches), &mut warnings)?;
        for (number, (stage, (cache, host))) in stages.iter().zip(caches.iter().zip(&hosts)).enumerate() {
            let Some(cache) = cache.filter(|_| host.host_experts.pinned_experts < stage.experts()) else { continue };
            let (banks, decoding) = (&stage.program.banks, &stage.program.single.launches);
            let largest_bytes = banks.iter().map(|bank| bank.experts * bank.expert_bytes).max().unwrap_or(0);
            if let Some(launch) = decoding.iter().find(|launch| launch.experts.iter().any(|used| !used.is_fetched)) {
                let remedy = "so all of them have to be pinned. Raise --ram-limit or --pin-limit";
                return Err(EngineError(format!("{}: it reads the experts of two routes, {remedy}", launch.name)));
            } else if cache.bytes(banks) < largest_bytes {
                return Err(EngineError(format!(
                    "experts that are not pinned need room for {} of them on {}. Lower --max-context or --prefill-chunk",
                    size(largest_bytes as u64),
                    self.place(number, stage),
                )));
            }
        }
        let summary = PlanSummary {
            device: parts.iter().flat_map(|own| own.device.0.iter().copied()).collect(),
            host,
            limits,
            experts: parts.iter().map(|own| own.experts).sum(),
            cache_slots: parts.iter().filter_map(|own| own.cache_slots).reduce(|sum, slots| sum + slots),
            stages: if parts.len() > 1 { parts } else { Vec::new() },
            warnings,
        };
        let plans = stages.into_iter().zip(caches).zip(hosts).map(
            |((Candidate { program, first_bank, uses_cpu, .. }, cache), host)| MemoryPlan {
                program,
                limits,
                cache,
                host,
                first_bank,
                uses_cpu,
                cpu: None,
                summary: summary.clone(),
            },
        );
        Ok(plans.collect())
    }

    /// Gives what is spare to the expert cache, then to staging, and half of the rest to pages for the other sequences.
    fn spend_spare(&self, candidate: &mut Candidate) -> Option<CacheSize> {
        let (mut spare, slot_bytes) = (candidate.usable_bytes - candidate.min_bytes(), candidate.needs.slot_bytes);
        let cache = candidate.offload.then(|| {
            let banks = &candidate.program.banks;
            let slots = candidate.asked_slots.unwrap_or_else(|| slots_within(banks, spare));
            spare -= bytes_of_slots(banks, slots) - candidate.expert_bytes();
            let staging = candidate.staging_slots(slots).min((spare / slot_bytes.max(1)) as usize);
            spare -= staging as u64 * slot_bytes;
            CacheSize { slots, staging }
        });
        if self.options.capacity_tokens.is_none() {
            let Candidate { program, limits, needs, .. } = candidate;
            let extra_pages = (spare / 2).checked_div(needs.page_bytes).unwrap_or(u64::MAX);
            let useful_pages = (program.pages_per_sequence * limits.sequences).saturating_sub(limits.pages);
            limits.pages += extra_pages.min(useful_pages as u64) as usize;
        }
        candidate.needs.add(Kind::Working, "staging", cache.map_or(0, |cache| cache.staging as u64 * slot_bytes));
        cache
    }

    /// Names a stage in messages.
    fn place(&self, number: usize, Candidate { layers, .. }: &Candidate) -> String {
        let name = &self.machines[number].name;
        match self.options.gpus[..] {
            [] | [_] => name.clone(),
            ref gpus => format!("GPU {} ({name}, layers {}-{})", gpus[number], layers.start, layers.end - 1),
        }
    }

    fn refuse(&self, number: usize, candidate: &Candidate) -> EngineError {
        let Candidate { ref needs, limits, offload, usable_bytes, .. } = *candidate;
        let (dense, weights) = (needs.bytes(Kind::Weights), candidate.weight_bytes());
        let rest_fits = dense + candidate.overhead_bytes() <= usable_bytes;
        let lower_cache = self.options.cache_flag().map(|flag| format!("Lower {flag}, or leave it out"));
        let remedy = if dense > usable_bytes {
            "The dense weights alone do not fit: free the card, or use a smaller model or --device cpu"
        } else if let Some(remedy) = lower_cache.as_ref().filter(|_| rest_fits || weights > usable_bytes) {
            remedy
        } else if needs.expert_bytes > 0 && !offload {
            "Use --moe-strategy offload"
        } else if self.options.capacity_tokens.or(self.options.reserved_tokens).is_some() {
            "Lower --kv-reserve-tokens or --num-tokens, --prefill-chunk or --max-running-requests"
        } else {
            "Lower --max-context, --prefill-chunk or --max-running-requests"
        };
        let or_move = if self.options.layer_split.len() > 1 { ", or change --layer-split" } else { "" };
        EngineError(format!(
            "the model needs {} on {} for chunks of {} and a context of {}, and {} is usable. {remedy}{or_move}",
            device_parts(candidate, candidate.expert_bytes()),
            self.place(number, candidate),
            limits.chunk_tokens,
            limits.context_tokens,
            size(usable_bytes),
        ))
    }
}

fn can_lend(candidate: &Candidate, bytes: u64) -> bool {
    let Some(spare) = candidate.usable_bytes.checked_sub(candidate.min_bytes()) else { return false };
    let (slot_bytes, asked) = (candidate.needs.slot_bytes, candidate.expert_bytes());
    let cached = if asked > 0 { asked } else { spare.min(bytes_of_slots(&candidate.program.banks, usize::MAX)) };
    let (pool, buffers) = (asked + spare, ((TRANSFER_LANES * candidate.widest_bank() + 2) as u64) * slot_bytes);
    bytes <= pool - cached + cached / SLOTS_PER_BORROWED && bytes + buffers <= pool
}

fn device_parts(Candidate { needs, limits, .. }: &Candidate, expert_bytes: u64) -> Parts {
    let chosen = [("experts", expert_bytes), ("pages", needs.page_bytes * limits.pages as u64)];
    needs.parts(Kind::Weights).chain(chosen).chain(needs.parts(Kind::Working)).collect()
}
