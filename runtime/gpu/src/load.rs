//! Plans a model for its devices, and loads each stage.

use std::time::Instant;

use sinter_codegen::HEADERS;
use sinter_device::Device;
use sinter_engine::{Backend, EngineError, EngineOptions};
use sinter_weights::Model;

use crate::cpu_share::CpuShare;
use crate::executor::GpuExecutor;
use crate::loaded::{Loaded, kernel_sources};
use crate::plan::{Machine, plan_with_affordable_head};
use crate::read_ahead::read_ahead_during;
use crate::stage::Stage;

/// There is a device for each stage. Planning mostly takes one core, and leaves the devices idle, so the caller may use both
/// until `await_others` returns.
pub fn load(
    devices: Vec<Box<dyn Device>>,
    model: &Model,
    options: &EngineOptions,
    await_others: impl FnOnce() -> Result<(), EngineError>,
) -> Result<Box<dyn Backend>, EngineError> {
    let (start, machines) = (Instant::now(), Machine::with_devices(&devices)?);
    let plan = || plan_with_affordable_head(model, options, &machines);
    let (ref model, mut plans) = read_ahead_during(&model.graph, &*model.weights, plan)?;
    await_others()?;
    let mut crew = None;
    for (plan, device) in plans.iter_mut().zip(&devices).filter(|(plan, _)| plan.uses_cpu) {
        let crew = crew.get_or_insert_with(|| CpuShare::crew(options)).clone();
        plan.cpu = Some(CpuShare::measure(&**device, (model, &plan.program.banks), options, crew)?);
    }
    let (summary, names) = (plans[0].summary.clone(), Vec::from_iter(machines.iter().map(|machine| &*machine.name)));
    tracing::info!("{}: {summary}; planned in {:.1?}", names.join(", "), start.elapsed());
    summary.stages.iter().for_each(|stage| tracing::info!("{stage}"));
    summary.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let (host_room, spare_pinned_bytes) = (plans[0].host.room, plans[0].host.spare_pinned_bytes);
    let stage = |(device, plan)| Stage::new(Loaded::new(device, model, options, plan)?, options);
    let stages = devices.into_iter().zip(plans).map(stage).collect::<Result<_, _>>()?;
    Ok(Box::new(GpuExecutor::new(stages, summary, host_room, spare_pinned_bytes)?))
}

/// Leaves the kernels that `load` would need on one device in the cache.
pub fn compile_ahead(
    device: &dyn Device,
    model: &Model,
    options: &EngineOptions,
    machines: &[Machine],
) -> Result<(), EngineError> {
    let (_, plans) = plan_with_affordable_head(model, options, machines)?;
    Ok(device.compile(HEADERS, &kernel_sources(&plans[0].program)).map(drop)?)
}
