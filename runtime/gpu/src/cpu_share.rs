//! The rates that decide how the CPU and the link share the missing experts: measured at the start. The CPU's,
//! which depends on what else runs, is followed since.

use std::sync::Arc;
use std::time::Instant;

use sinter_codegen::Bank;
use sinter_codegen::abi::CpuPick;
use sinter_cpu::{Arithmetic, Crew, ExpertProduct, ExpertWork, RecordMatrix};
use sinter_device::Device;
use sinter_engine::{EngineError, EngineOptions, MoeStrategy};
use sinter_weights::Model;

/// The measured experts are larger than a processor's caches, as a model's experts are.
const MEASURED_BYTES: usize = 384 << 20;
const MAX_MEASURED_EXPERTS: usize = 128;
const MEASURED_COPIES: usize = 8;

/// This byte is an ordinary number as a code or a scale of any type, and in either half of a bf16.
const ORDINARY_BYTE: u8 = 0x38;

/// A rate follows about this many of its last timings.
const REMEMBERED_TIMINGS: f64 = 32.0;

#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub seconds_per_byte: f64,
}

impl Rate {
    /// One timing counts for no more than twice the rate, so that a thread's lost time slice changes little.
    pub fn observe(&mut self, seconds: f64, bytes: f64) {
        let timed = (seconds / bytes).min(2.0 * self.seconds_per_byte);
        self.seconds_per_byte += (timed - self.seconds_per_byte) / REMEMBERED_TIMINGS;
    }
}

/// The CPU's part in one stage.
#[derive(Clone)]
pub struct CpuShare {
    /// All stages have the same.
    pub crew: Arc<Crew>,
    pub arithmetic: Arithmetic,
    /// The CPU takes every miss of decoding, so the cache never changes.
    pub takes_all: bool,
    pub cpu: Rate,
    pub link: Rate,
}

impl CpuShare {
    pub fn crew(options: &EngineOptions) -> Arc<Crew> {
        Arc::new(Crew::new(options.cpu_threads.unwrap_or_else(Crew::default_threads)))
    }

    pub fn measure(
        device: &dyn Device,
        (model, banks): (&Model, &[Bank]),
        options: &EngineOptions,
        crew: Arc<Crew>,
    ) -> Result<CpuShare, EngineError> {
        let (arithmetic, bank) = (Arithmetic::of(options)?, &banks[banks.len() / 2]);
        let (cpu, link) = (time_cpu(&matrices_of(model, bank, arithmetic)?, bank, &crew)?, time_link(device, bank)?);
        let ([link_gb_s, cpu_gb_s], threads) = ([link, cpu].map(|rate| 1e-9 / rate.seconds_per_byte), crew.threads());
        tracing::info!(
            "experts cross PCIe at {link_gb_s:.1} GB/s; {threads} threads with {arithmetic} use them at {cpu_gb_s:.1} GB/s"
        );
        Ok(CpuShare { crew, arithmetic, takes_all: options.moe_strategy == MoeStrategy::Cpu, cpu, link })
    }
}

/// A bank's matrices, or an error if the CPU has no kernel for one of them.
pub fn matrices_of(model: &Model, bank: &Bank, arithmetic: Arithmetic) -> Result<Vec<RecordMatrix>, EngineError> {
    let matrices = bank.matrices.iter().map(|(id, layout, _)| {
        RecordMatrix::new(layout, arithmetic).ok_or_else(|| {
            let (name, scheme) = (&model.graph.matrix(*id).name, &model.weights.format(*id).scheme);
            EngineError(format!("{name}: the CPU cannot share experts of scheme {scheme}. Use --moe-strategy offload"))
        })
    });
    matrices.collect()
}

pub fn time_link(device: &dyn Device, bank: &Bank) -> Result<Rate, EngineError> {
    let bytes = (MEASURED_COPIES * bank.expert_bytes) as u64;
    let (from, to) = (device.alloc_host(bytes)?, device.alloc(bytes)?);
    let time = |_| {
        let start = Instant::now();
        device.copy(to, from.buffer()).and_then(|()| device.synchronize())?;
        Ok(start.elapsed().as_secs_f64() / bytes as f64)
    };
    // An idle link runs slowly at first.
    let times = (0..32).map(time).collect::<Result<Vec<f64>, EngineError>>();
    device.free(to)?;
    Ok(Rate { seconds_per_byte: times?.into_iter().fold(f64::INFINITY, f64::min) })
}

/// One expert at a time, as in a step.
fn time_cpu(matrices: &[RecordMatrix], bank: &Bank, crew: &Crew) -> Result<Rate, EngineError> {
    let experts = (MEASURED_BYTES / bank.expert_bytes).clamp(1, MAX_MEASURED_EXPERTS);
    let all = vec![ORDINARY_BYTE; experts * bank.expert_bytes];
    let input = &vec![ORDINARY_BYTE; 2 * matrices.iter().map(RecordMatrix::cols).max().unwrap_or(0)];
    let product =
        |(matrix, &(_, _, offset))| ExpertProduct { matrix, offset, input, vectors: 1, is_interleaved: false };
    let products = &Vec::from_iter(matrices.iter().zip(&bank.matrices).map(product));
    let mut sums = vec![0.0; matrices.iter().map(RecordMatrix::rows).sum()];
    let time = |expert: &[u8]| {
        let start = Instant::now();
        ExpertWork { experts: &[expert], picks: &[CpuPick::default()], chosen: 1, products }
            .multiply(crew, &mut sums)?;
        Ok(start.elapsed().as_secs_f64() / expert.len() as f64)
    };
    let mut times = all.chunks(bank.expert_bytes).map(time).collect::<Result<Vec<f64>, EngineError>>()?;
    Ok(Rate { seconds_per_byte: sinter_engine::median(&mut times) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_follows_a_lasting_change_and_shrugs_off_one_stall() {
        let mut rate = Rate { seconds_per_byte: 1.0 };
        rate.observe(1e6, 10.0);
        assert!(rate.seconds_per_byte < 1.05);
        for seconds in [50.0, 5.0] {
            (0..300).for_each(|_| rate.observe(seconds, 10.0));
            assert!((10.0 * rate.seconds_per_byte / seconds - 1.0).abs() < 0.01);
        }
    }
}
