//! Decides how many layers each GPU takes, and how stages on one GPU share its memory.

use sinter_engine::{EngineError, EngineOptions};
use sinter_weights::Model;

use super::candidate::{Candidate, Compiled};
use super::needs::Kind;
use super::{Machine, Planner};
use crate::expert_memory::bounce_bytes;

/// Left for kernels, their stacks and graphs, and for a desktop. A small device keeps an eighth instead.
const RESERVE_BYTES: u64 = 512 << 20;
/// An integrated GPU also leaves memory for the rest of the process, the prefix cache and the system.
const INTEGRATED_RESERVE_BYTES: u64 = 8 << 30;

pub fn usable_bytes(machine: &Machine, options: &EngineOptions) -> u64 {
    let free_bytes = machine.free_bytes(options);
    let reserve_bytes = if machine.is_integrated { INTEGRATED_RESERVE_BYTES } else { RESERVE_BYTES };
    let usable_bytes = free_bytes - reserve_bytes.min(free_bytes / 8);
    usable_bytes.min((free_bytes as f64 * options.device_share.unwrap_or(1.0)) as u64)
}

pub fn check_split(model: &Model, options: &EngineOptions, stages: usize) -> Result<(), EngineError> {
    let layers = model.graph.layer_starts.len();
    let given = options.layer_split.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
    let problem = if stages != options.gpus.len().max(1) {
        format!("the options name {} GPUs, and there are {stages} devices", options.gpus.len())
    } else if stages > layers.max(1) {
        format!("--gpu names {stages} GPUs, but each needs a layer, and the model has {layers}")
    } else if given > 0 && given != layers {
        format!("--layer-split adds up to {given} layers, but the model has {layers}")
    } else {
        return Ok(());
    };
    Err(EngineError(problem))
}

/// `part / whole` of `bytes`.
fn share(bytes: u64, part: u64, whole: u64) -> u64 {
    (u128::from(bytes) * u128::from(part) / u128::from(whole.max(1))) as u64
}

/// Lower is better. Not fitting is worse than anything, and a cache matters more than room for pages.
fn strain(stage: &Candidate, usable_bytes: u64) -> (bool, f64) {
    match usable_bytes.checked_sub(stage.min_bytes()) {
        Some(spare) if stage.offload && stage.asked_slots.is_none() => {
            (false, stage.needs.expert_bytes as f64 / spare.max(1) as f64)
        }
        spare => (spare.is_none(), stage.min_bytes() as f64 / usable_bytes.max(1) as f64),
    }
}

impl Planner<'_> {
    /// The stages that share a GPU with this one, and itself.
    fn on_same_gpu(&self, stage: usize) -> impl Iterator<Item = usize> {
        let gpus = &self.options.gpus;
        (0..self.machines.len()).filter(move |&other| gpus.get(other) == gpus.get(stage))
    }

    /// A candidate for each machine, with its memory. An empty `layer_split` is chosen here.
    pub(super) fn stages(&self, compiled: &Compiled, layer_split: &[usize]) -> Vec<Candidate> {
        let layer_split = if layer_split.is_empty() { &self.balance(compiled) } else { layer_split };
        let mut stages = compiled.share_out(self.model, self.options, layer_split);
        let least = Vec::from_iter(stages.iter().map(Candidate::min_bytes));
        let on_host = Vec::from_iter(stages.iter().map(|own| {
            own.needs.bytes(Kind::Host) + if own.offload { bounce_bytes(&own.program.banks) as u64 } else { 0 }
        }));
        let wants = Vec::from_iter(stages.iter().map(|own| if own.offload { own.needs.expert_bytes } else { 1 }));
        for (number, (stage, machine)) in stages.iter_mut().zip(self.machines).enumerate() {
            let together = |bytes: &[u64]| self.on_same_gpu(number).map(|other| bytes[other]).sum::<u64>();
            let shared_bytes = if machine.is_integrated { together(&on_host) } else { 0 };
            let usable = usable_bytes(machine, self.options).saturating_sub(shared_bytes);
            stage.usable_bytes = match usable.checked_sub(together(&least)) {
                Some(spare) => least[number] + share(spare, wants[number], together(&wants)),
                None => share(usable, least[number], together(&least)),
            };
        }
        stages
    }

    /// Starts in proportion to each GPU's memory, and moves one layer at a time while that eases the worst stages.
    fn balance(&self, compiled: &Compiled) -> Vec<usize> {
        let (layers, count) = (self.model.graph.layer_starts.len(), self.machines.len());
        if count == 1 {
            return vec![layers];
        }
        let own_bytes = |(stage, machine)| usable_bytes(machine, self.options) / self.on_same_gpu(stage).count() as u64;
        let usable = Vec::from_iter(self.machines.iter().enumerate().map(own_bytes));
        let mut split = vec![1; count];
        for _ in count..layers {
            let roomiest = (0..count).rev().max_by_key(|&stage| usable[stage] / (split[stage] as u64 + 1));
            split[roomiest.unwrap_or(0)] += 1;
        }
        let worst_first = |split: &[usize]| {
            let stages = compiled.share_out(self.model, self.options, split);
            let mut all = Vec::from_iter(stages.iter().zip(&usable).map(|(stage, &bytes)| strain(stage, bytes)));
            all.sort_by(|a, b| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)));
            all
        };
        let (mut best, mut has_moved) = (worst_first(&split), true);
        while std::mem::take(&mut has_moved) {
            for (from, to) in (1..count).flat_map(|later| [(later, later - 1), (later - 1, later)]) {
                let mut moved = split.clone();
                (moved[from], moved[to]) = (moved[from] - 1, moved[to] + 1);
                if let Some(strains) = (moved[from] > 0).then(|| worst_first(&moved)).filter(|new| *new < best) {
                    (split, best, has_moved) = (moved, strains, true);
                }
            }
        }
        split
    }
}
