//! Decides from measured speeds how many of the experts that decoding misses the CPU should compute.

use std::time::Instant;

use sinter_codegen::Bank;
use sinter_cpu::{Arithmetic, RecordMatrix, RecordMultiplier, RecordProduct};
use sinter_device::Device;
use sinter_engine::{EngineError, EngineOptions, MoeStrategy};
use sinter_weights::Model;

use crate::cpu_experts::{CpuPlan, matrices_of};
use crate::plan::{Machine, MemoryPlan, plan};

/// An estimate of what it costs a layer to stop for the host: a wait, and three more graphs.
const PAUSE_SECONDS: f64 = 40e-6;

/// The measured experts are larger than a processor's caches, as a model's experts are.
const MEASURED_BYTES: usize = 384 << 20;
const MAX_MEASURED_EXPERTS: usize = 128;
const MEASURED_COPIES: usize = 8;

/// This byte is an ordinary number as a code or a scale of any type.
const ORDINARY_BYTE: u8 = 0x38;

/// The time that one expert takes to fetch, and to multiply by on the CPU.
#[derive(Clone, Copy)]
struct Seconds {
    fetch: f64,
    cpu: f64,
}

impl Seconds {
    /// The share of misses to fetch, so that the link and the CPU finish together.
    fn fetched_share(self) -> f64 {
        self.cpu / (self.cpu + self.fetch)
    }

    /// A layer misses about one expert, so it gains only when that one falls to the CPU.
    fn cpu_pays(self) -> bool {
        (1.0 - self.fetched_share()) * (self.fetch - self.cpu) > PAUSE_SECONDS
    }
}

/// Settles the CPU's share in the plan of each stage, by measuring that stage's link.
pub fn settle_cpu_share(
    mut plans: Vec<MemoryPlan>,
    devices: &[Box<dyn Device>],
    model: &Model,
    options: &EngineOptions,
    machines: &[Machine],
) -> Result<Vec<MemoryPlan>, EngineError> {
    let (threads, arithmetic) = (options.threads(), Arithmetic::of(options)?);
    let cached_banks = plans.iter().filter(|own| own.cache.is_some()).flat_map(|own| &own.program.banks);
    let Some(bank) = cached_banks.max_by_key(|bank| bank.expert_bytes) else { return Ok(plans) };
    let measure = || {
        let (cpu, mut all) = (time_cpu(model, bank, threads, arithmetic)?, Vec::new());
        for device in devices {
            let seconds = Seconds { fetch: time_fetch(&**device, bank)?, cpu };
            let [fetch, cpu] = [seconds.fetch, seconds.cpu].map(|seconds| bank.expert_bytes as f64 / seconds / 1e9);
            let isa = arithmetic.isa.name();
            tracing::info!(
                "experts cross PCIe at {fetch:.1} GB/s; {threads} threads with {isa} use them at {cpu:.1} GB/s"
            );
            all.push(seconds);
        }
        Ok::<_, EngineError>(all)
    };
    let fetched_shares: Vec<f64> = match options.moe_strategy {
        MoeStrategy::Cpu => vec![0.0; devices.len()],
        MoeStrategy::Hybrid => measure()?.into_iter().map(Seconds::fetched_share).collect(),
        MoeStrategy::Auto if options.device != sinter_engine::Device::Emulator => {
            let Some(all) = measure().ok().filter(|all| all.iter().all(|own| own.cpu_pays())) else { return Ok(plans) };
            let hybrid = plan(model, &EngineOptions { moe_strategy: MoeStrategy::Hybrid, ..options.clone() }, machines);
            let Ok(hybrid) = hybrid else { return Ok(plans) };
            plans = hybrid;
            all.into_iter().map(Seconds::fetched_share).collect()
        }
        _ => return Ok(plans),
    };
    for (plan, fetched_share) in plans.iter_mut().zip(fetched_shares).filter(|(plan, _)| plan.cache.is_some()) {
        tracing::info!("the CPU computes {:.0}% of the experts that decoding misses", 100.0 * (1.0 - fetched_share));
        plan.cpu = Some(CpuPlan { threads, arithmetic, fetched_share });
    }
    Ok(plans)
}

fn time_fetch(device: &dyn Device, bank: &Bank) -> Result<f64, EngineError> {
    let bytes = (MEASURED_COPIES * bank.expert_bytes) as u64;
    let (from, to) = (device.alloc_host(bytes)?, device.alloc(bytes)?);
    let time = |_| {
        let start = Instant::now();
        device.copy(to, from.buffer()).and_then(|()| device.synchronize())?;
        Ok(start.elapsed().as_secs_f64() / MEASURED_COPIES as f64)
    };
    // An idle link runs slowly at first.
    let times = (0..32).map(time).collect::<Result<Vec<f64>, EngineError>>();
    device.free(to)?;
    Ok(times?.into_iter().fold(f64::INFINITY, f64::min))
}

/// The CPU's time for an expert, given one matrix at a time as in a step.
fn time_cpu(model: &Model, bank: &Bank, threads: usize, arithmetic: Arithmetic) -> Result<f64, EngineError> {
    let (matrices, multiplier) = (matrices_of(model, bank, arithmetic)?, RecordMultiplier::new(threads));
    let experts = (MEASURED_BYTES / bank.expert_bytes).clamp(1, MAX_MEASURED_EXPERTS);
    let all = vec![ORDINARY_BYTE; experts * bank.expert_bytes];
    let x = vec![1.0; matrices.iter().map(RecordMatrix::cols).max().unwrap_or(0)];
    let time = |expert: &[u8]| {
        let start = Instant::now();
        for (matrix, (.., offset)) in matrices.iter().zip(&bank.matrices) {
            multiplier.multiply(&[RecordProduct { matrix, bytes: &expert[*offset..], x: &x[..matrix.cols()] }]);
        }
        start.elapsed().as_secs_f64()
    };
    Ok(sinter_engine::median(&mut Vec::from_iter(all.chunks(bank.expert_bytes).map(time))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_joins_in_only_when_it_outruns_a_slow_link() {
        let seconds = |pcie_gb_s: f64, cpu_gb_s: f64| Seconds { fetch: 2.76e-3 / pcie_gb_s, cpu: 2.76e-3 / cpu_gb_s };
        let pays = [(52.0, 80.0), (25.0, 20.0), (25.0, 70.0), (12.0, 30.0)].map(|(a, b)| seconds(a, b).cpu_pays());
        assert_eq!(pays, [false, false, true, true]);
        assert!((seconds(10.0, 30.0).fetched_share() - 0.25).abs() < 1e-9);
    }
}
