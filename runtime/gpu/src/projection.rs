//! Projects the speed of decoding from a plan, and from rates that are measured on this machine. It reads no weight.

use sinter_codegen::{Bank, Launch};
use sinter_device::{Buffer, Device};
use sinter_engine::{EngineError, EngineOptions, PlanSummary, ProjectedRound, Projection};
use sinter_weights::Model;

use crate::bandwidth;
use crate::cpu_share::{CpuShare, time_link};
use crate::miss_costs::{MissRates, miss_share};
use crate::plan::{Machine, MemoryPlan, plan_with_affordable_head};

/// What a launch adds to a step beyond reading its bytes, on an H100.
const LAUNCH_SECONDS: f64 = 2.5e-6;
/// The position in the middle of `sinter bench`'s decoding.
const POSITION: usize = 256;
/// The chance that a draft is accepted if those before it are. Three then give the 2.3 tokens a round of prose.
const ACCEPTANCE: f64 = 0.637;
/// A rejected row keeps to the subject, so under synthetic routing it misses only this often for a kept row's once.
const REJECTED_MISSES: f64 = 0.6;

#[derive(Clone, Copy)]
pub struct Assumed {
    /// Of a round.
    pub drafts: usize,
    /// Caps the link's bytes a second.
    pub max_link: Option<f64>,
}

/// As `plan_for_gpus`, with the speed of one stream unless the devices cannot be measured, as without a compiler.
pub fn plan_and_project(
    devices: &[Box<dyn Device>],
    model: &Model,
    options: &EngineOptions,
    machines: &[Machine],
    assumed: Assumed,
) -> Result<(PlanSummary, Option<Projection>), EngineError> {
    let (model, plans) = plan_with_affordable_head(model, options, machines)?;
    let projection = project(devices, (&model, &plans), options, assumed);
    Ok((plans[0].summary.clone(), projection.inspect_err(|why| tracing::warn!("no speed is projected: {why}")).ok()))
}

fn project(
    devices: &[Box<dyn Device>],
    (model, plans): (&Model, &[MemoryPlan]),
    options: &EngineOptions,
    Assumed { drafts, max_link }: Assumed,
) -> Result<Projection, EngineError> {
    let assumed_tokens: f64 = (0..=drafts as i32).map(|accepted| ACCEPTANCE.powi(accepted)).sum();
    let missing_rows = assumed_tokens + REJECTED_MISSES * (drafts as f64 + 1.0 - assumed_tokens);
    let (mut projection, mut round_seconds) = (Projection::default(), 0.0);
    for (plan, device) in plans.iter().zip(devices) {
        let (program, bandwidth) = (&plan.program, bandwidth::measure(&**device, Buffer::EMPTY)?);
        let seconds = |launches: &[Launch]| -> f64 {
            launches.iter().map(|launch| launch.traffic.bytes(POSITION) as f64 / bandwidth + LAUNCH_SECONDS).sum()
        };
        projection.bandwidth = bandwidth;
        projection.step_seconds += seconds(&program.single.launches);
        // Each row reads its own experts.
        let row_bytes: usize = program.banks.iter().map(|bank| bank.chosen * bank.expert_bytes).sum();
        round_seconds +=
            program.verifying.iter().map(|list| seconds(&list.launches) + seconds(&list.commit)).sum::<f64>()
                + program.drafting.iter().map(|head| drafts as f64 * seconds(&head.single.launches)).sum::<f64>()
                + (drafts * row_bytes) as f64 / bandwidth;

        let Some(cache) = plan.cache else { continue };
        let rates = measure_misses(&**device, (model, plan), options, max_link)?;
        let cached = cache.slots as f64 / program.banks.iter().map(|bank| bank.experts).sum::<usize>() as f64;
        // A cache that never changes hits only its own share.
        let share = if rates.may_fetch { miss_share(cached) } else { 1.0 - cached };
        for bank in &program.banks {
            projection.step_seconds += rates.seconds(bank, first_bytes(bank), 1, share);
            round_seconds +=
                rates.seconds(bank, first_bytes(bank), drafts + 1, share * missing_rows / (drafts + 1) as f64);
        }
        (projection.miss_share, projection.link, projection.cpu) = (Some(share), Some(rates.link), rates.cpu);
    }
    let has_head = plans.iter().any(|plan| plan.program.drafting.is_some());
    Ok(Projection {
        round: has_head.then_some(ProjectedRound { drafts, assumed_tokens, seconds: round_seconds }),
        ..projection
    })
}

/// What the first launch on a route reads of an expert.
fn first_bytes(bank: &Bank) -> usize {
    bank.matrices.last().map_or(0, |&(.., offset)| offset)
}

fn measure_misses(
    device: &dyn Device,
    (model, plan): (&Model, &MemoryPlan),
    options: &EngineOptions,
    max_link: Option<f64>,
) -> Result<MissRates, EngineError> {
    let banks = &plan.program.banks;
    let share = plan.uses_cpu.then(|| CpuShare::measure(device, (model, banks), options, CpuShare::crew(options)));
    let share = share.transpose()?;
    let link = share.as_ref().map_or_else(|| time_link(device, &banks[0]), |share| Ok(share.link))?;
    Ok(MissRates {
        link: link.seconds_per_byte.recip().min(max_link.unwrap_or(f64::INFINITY)),
        cpu: share.as_ref().map(|share| share.cpu.seconds_per_byte.recip()),
        may_fetch: share.is_none_or(|share| !share.takes_all),
        writes_back: plan.host.writes_back,
    })
}
