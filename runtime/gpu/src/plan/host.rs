//! Shares out host memory: all experts are held if they fit, and as many of them as may be are pinned. Otherwise it
//! holds those that the GPU does not.

use sinter_codegen::Bank;
use sinter_engine::{EngineError, EngineOptions, HostRoom, TableBackend, size};
use sinter_ir::MatrixId;
use sinter_weights::Model;

use super::Parts;
use super::candidate::Candidate;
use super::needs::{Kind, Needs};
use crate::expert_cache::CacheSize;
use crate::expert_memory::bounce_bytes;
use crate::host_experts::PlacementCounts;
use crate::size_classes::{bytes_of_slots, slots_within};
use crate::tables::{MAX_HELD_BYTES, planes_to_hold};

/// Left for the driver, the compiler, the loader, requests and a small prefix cache. A small host keeps an eighth
/// instead.
const RESERVE_BYTES: u64 = 3 << 29;

/// Unless it is asked for more, the process takes no more than this beside offloaded experts and pinned tables.
const BESIDE_EXPERTS_BYTES: u64 = 6 << 30;

/// Host memory for this many more experts than the GPU lacks spares the first evictions a read from the files.
const SPARE_PLACES: usize = 64;

pub struct HostPlan {
    pub host_experts: PlacementCounts,
    /// As `planes_to_hold` gives them.
    pub held_planes: Vec<(MatrixId, usize, usize)>,
    pub room: HostRoom,
    /// Host memory holds only the experts that the GPU lacks.
    pub writes_back: bool,
    /// What is left of `--pin-limit`.
    pub spare_pinned_bytes: u64,
}

fn bytes_of(banks: &[Bank]) -> u64 {
    banks.iter().map(|bank| (bank.experts * bank.expert_bytes) as u64).sum()
}

/// How many of the first banks fit.
fn fitting(banks: &[Bank], room_bytes: u64) -> usize {
    (1..=banks.len()).take_while(|&count| bytes_of(&banks[..count]) <= room_bytes).count()
}

/// The bytes of a stage's experts that the GPU may lack at once, with room for those on their way in either direction.
fn uncached_bytes(stage: &Candidate, cache: CacheSize) -> u64 {
    let banks = &stage.program.banks;
    let lent_bytes = stage.staging_slots(cache.slots).saturating_sub(cache.staging) as u64 * stage.needs.slot_bytes;
    let kept = slots_within(banks, bytes_of_slots(banks, cache.slots).saturating_sub(lent_bytes));
    let spare = banks.len() + SPARE_PLACES.min(cache.slots / 8);
    bytes_of_slots(banks, stage.experts() - kept.saturating_sub(spare))
}

/// A plan for each stage, and the parts of all together. It adds a warning for each fallback.
pub fn plan_host(
    model: &Model,
    options: &EngineOptions,
    available: u64,
    (stages, caches): (&[Candidate], &[Option<CacheSize>]),
    warnings: &mut Vec<String>,
) -> Result<(Vec<HostPlan>, Parts), EngineError> {
    let mut needs = Needs::default();
    stages.iter().flat_map(|own| own.needs.parts(Kind::Host)).for_each(|part| needs.add(Kind::Host, part.0, part.1));
    let usable = available - RESERVE_BYTES.min(available / 8);
    let pinnable = options.pinned_bytes.unwrap_or(u64::MAX).min(usable);
    let offloaded = Vec::from_iter(stages.iter().map(|own| if own.offload { &own.program.banks[..] } else { &[] }));
    let banks = &offloaded.concat()[..];
    let pins_all = needs.bytes(Kind::Host).saturating_add(bytes_of(banks)) <= pinnable;
    let staging_bytes = if pins_all { 0 } else { offloaded.iter().map(|own| bounce_bytes(own) as u64).sum() };
    needs.add(Kind::Host, "staging", staging_bytes);
    let fixed = needs.bytes(Kind::Host);
    if fixed > pinnable {
        let parts: Parts = needs.parts(Kind::Host).collect();
        let has_tables = options.table_backend == TableBackend::Pinned;
        let remedy = match (has_tables, fixed > usable) {
            (true, _) => "Use --ple-backend disk, which leaves the tables in their files",
            (false, true) => "Free some, or raise --ram-limit",
            (false, false) => "Raise --pin-limit",
        };
        let pinnable = size(pinnable);
        return Err(EngineError(format!("the model pins {parts} of host memory, and {pinnable} is usable. {remedy}")));
    }
    // Only pinned places change hands, so the banks in ordinary memory are whole.
    let leaves_room = |&pinned: &usize| {
        bytes_of(&banks[pinned..]) + bytes_of(&banks[..pinned]).min(pinnable - fixed) <= usable - fixed
    };
    let pinned = (fitting(banks, pinnable - fixed)..banks.len()).find(leaves_room).unwrap_or(banks.len());
    let own_pinned = |(stage, own): (&Candidate, &&[Bank])| pinned.saturating_sub(stage.first_bank).min(own.len());
    let pinned_banks = Vec::from_iter(stages.iter().zip(&offloaded).map(own_pinned));
    let writes_back = pinned == banks.len() && !pins_all;
    let wanted = Vec::from_iter((0..stages.len()).map(|at| match caches[at] {
        Some(cache) if writes_back => uncached_bytes(&stages[at], cache),
        _ => bytes_of(&offloaded[at][..pinned_banks[at]]),
    }));
    let (wanted_bytes, mut pinned_bytes) = (wanted.iter().sum::<u64>(), 0);
    let counts = Vec::from_iter((0..stages.len()).map(|at| {
        let bytes =
            u128::from(wanted[at]) * u128::from(wanted_bytes.min(pinnable - fixed)) / u128::from(wanted_bytes.max(1));
        let (own, pinned_banks) = (&offloaded[at][..pinned_banks[at]], pinned_banks[at]);
        let pinned_experts = slots_within(own, bytes as u64);
        pinned_bytes += bytes_of_slots(own, pinned_experts);
        PlacementCounts { pinned_banks, pinned_experts, has_next_stage: at + 1 < stages.len() }
    }));
    let (pageable_bytes, file_bytes) = (bytes_of(&banks[pinned..]), wanted_bytes.saturating_sub(pinnable - fixed));
    needs.add(Kind::Host, "pinned experts", pinned_bytes);
    needs.add(Kind::Host, "unpinned experts", pageable_bytes);
    if pageable_bytes > 0 {
        let (pinnable, staged) = (size(pinnable), size(pageable_bytes));
        warnings.push(format!("only {pinnable} may be pinned: {staged} of experts are staged through a buffer"));
    }
    if file_bytes > 0 {
        let (usable, left) = (size(usable), size(file_bytes));
        warnings.push(format!(
            "only {usable} of host memory is usable: up to {left} of the coldest experts are read from the checkpoint when needed"
        ));
    }
    let (room_bytes, mut held_bytes) = (MAX_HELD_BYTES.min((usable - needs.bytes(Kind::Host)) / 4), 0);
    let held_planes = Vec::from_iter(stages.iter().map(|stage| {
        let planes = planes_to_hold(model, &stage.program.staged, room_bytes - held_bytes);
        held_bytes += planes.iter().map(|held| held.2 as u64).sum::<u64>();
        planes
    }));
    needs.add(Kind::Host, "table scales", held_bytes);
    let max_bytes = usable - needs.bytes(Kind::Host) + (available - usable) / 3;
    let default_bytes = if !banks.is_empty() {
        BESIDE_EXPERTS_BYTES.saturating_sub(RESERVE_BYTES + held_bytes + staging_bytes)
    } else {
        u64::MAX
    };
    let [max_bytes, default_bytes] = [max_bytes, default_bytes].map(|bytes| bytes.try_into().unwrap_or(usize::MAX));
    let spare_pinned_bytes = options.pinned_bytes.unwrap_or(u64::MAX) - fixed - pinned_bytes;
    let room = HostRoom { max_bytes, default_bytes };
    let plan =
        |(host_experts, held_planes)| HostPlan { host_experts, held_planes, room, writes_back, spare_pinned_bytes };
    let plans = counts.into_iter().zip(held_planes).map(plan);
    Ok((plans.collect(), needs.parts(Kind::Host).collect()))
}
