//! Projects the speed of decoding from a plan, and from rates that are measured on this machine. It reads no weight.

use sinter_codegen::Bank;
use sinter_device::{Buffer, Device};
use sinter_engine::{EngineError, EngineOptions, Projection};
use sinter_weights::Model;

use crate::bandwidth;
use crate::cpu_share::{CpuShare, time_link};
use crate::miss_server::TRIP_SECONDS;
use crate::plan::{Machine, plan_with_affordable_head};

/// What a launch adds to a step beyond reading its bytes, on an H100.
const LAUNCH_SECONDS: f64 = 2.5e-6;
/// The share of picks that miss an LRU cache of a share of the experts, in published measurements of real routing.
const MISSES_BY_CACHED: [(f64, f64); 6] =
    [(0.0, 1.0), (0.1, 0.322), (0.22, 0.16), (0.33, 0.096), (0.5, 0.063), (1.0, 0.0)];
/// The position in the middle of `sinter bench`'s decoding.
const POSITION: usize = 256;

/// For one stream without drafts. `max_link` caps the link's bytes a second.
pub fn project(
    devices: &[Box<dyn Device>],
    model: &Model,
    options: &EngineOptions,
    (machines, max_link): (&[Machine], Option<f64>),
) -> Result<Projection, EngineError> {
    let (ref model, plans) = plan_with_affordable_head(model, options, machines)?;
    let mut projection = Projection::default();
    for (plan, device) in plans.iter().zip(devices) {
        let (launches, banks) = (&plan.program.single.launches, &plan.program.banks);
        let bytes: u64 = launches.iter().map(|launch| launch.traffic.bytes(POSITION)).sum();
        projection.bandwidth = bandwidth::measure(&**device, Buffer::EMPTY)?;
        projection.step_seconds += bytes as f64 / projection.bandwidth + launches.len() as f64 * LAUNCH_SECONDS;
        let Some(cache) = plan.cache else { continue };
        let share =
            plan.uses_cpu.then(|| CpuShare::measure(&**device, (model, banks), options, CpuShare::crew(options)));
        let share = share.transpose()?;
        let link = share.as_ref().map_or_else(|| time_link(&**device, &banks[0]), |share| Ok(share.link))?;
        let link = link.seconds_per_byte.recip().min(max_link.unwrap_or(f64::INFINITY));
        let takes_all = share.as_ref().is_some_and(|share| share.takes_all);
        let cached = cache.slots as f64 / banks.iter().map(|bank| bank.experts).sum::<usize>() as f64;
        // A cache that never changes hits only its own share.
        let miss_share = if takes_all { 1.0 - cached } else { miss_share(cached) };
        let cpu = share.map(|share| share.cpu.seconds_per_byte.recip());
        let first_bytes = |bank: &Bank| bank.matrices.last().map_or(0, |&(.., offset)| offset);
        let seconds = |bank| miss_seconds(bank, first_bytes(bank), miss_share, (!takes_all).then_some(link), cpu);
        projection.step_seconds += banks.iter().map(seconds).sum::<f64>();
        (projection.miss_share, projection.link, projection.cpu) = (Some(miss_share), Some(link), cpu);
    }
    Ok(projection)
}

fn miss_share(cached: f64) -> f64 {
    let around = MISSES_BY_CACHED.array_windows().find(|[_, above]| cached <= above.0);
    around.map_or(0.0, |[below, above]| below.1 + (above.1 - below.1) * (cached - below.0) / (above.0 - below.0))
}

/// A layer's mean time for its misses, if each pick misses on its own and they are shared out at best, at the costs of
/// `share_misses.cuh`. The first launch reads `first_bytes` of an expert.
fn miss_seconds(bank: &Bank, first_bytes: usize, miss_share: f64, link: Option<f64>, cpu: Option<f64>) -> f64 {
    let time = |bytes: usize, rate: Option<f64>, fixed: f64| match bytes {
        0 => 0.0,
        _ => rate.map_or(f64::INFINITY, |rate| fixed + bytes as f64 / rate),
    };
    let later_bytes = bank.expert_bytes - first_bytes;
    let best = |misses: usize| {
        let shared = |(fetches, divided): (usize, usize)| {
            let crossing = time(fetches * bank.expert_bytes + divided * later_bytes, link, 0.0);
            crossing.max(time((misses - fetches) * first_bytes, cpu, TRIP_SECONDS))
                + time((misses - fetches - divided) * later_bytes, cpu, TRIP_SECONDS)
        };
        let shares = (0..=misses).flat_map(|fetches| (0..=misses - fetches).map(move |divided| (fetches, divided)));
        shares.map(shared).fold(f64::INFINITY, f64::min)
    };
    let (mut ways, mut mean) = (1.0, 0.0);
    for misses in 1..=bank.chosen {
        ways *= (bank.chosen + 1 - misses) as f64 / misses as f64;
        mean += ways
            * miss_share.powi(misses as i32)
            * (1.0 - miss_share).powi((bank.chosen - misses) as i32)
            * best(misses);
    }
    mean
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misses_cost_their_bytes_over_the_link_and_half_as_much_beside_an_equal_cpu() {
        let bank =
            Bank { experts: 64, expert_bytes: 1000, matrices: vec![], first_expert: 0, chosen: 4, decode_rows: 8 };
        assert!((miss_seconds(&bank, 600, 0.25, Some(100.0), None) - 10.0).abs() < 1e-9);
        assert!((miss_seconds(&bank, 1000, 1.0, Some(100.0), Some(100.0)) - 20.0).abs() < 1e-3);
        assert!((miss_seconds(&bank, 600, 1.0, None, Some(100.0)) - 40.0).abs() < 1e-3);
        let lone = Bank { chosen: 1, ..bank };
        assert!((miss_seconds(&lone, 600, 1.0, Some(100.0), Some(100.0)) - 6.0).abs() < 1e-3, "a lone miss is divided");
        assert_eq!([0.0, 0.22, 1.0].map(|cached| (100.0 * miss_share(cached)).round()), [100.0, 16.0, 0.0]);
    }
}
