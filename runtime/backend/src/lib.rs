//! Chooses the executor for a model: generated kernels on GPUs or on the emulator, or CPU cores.
//!
//! In go a model and options; out comes an executor. Read `load` first. `devices` opens what the options name,
//! `kernel_check` tests a card before its first model, and `tuning` remembers its fastest tiles.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod devices;
mod kernel_check;
mod tuning;

use sinter_codegen::Tuning;
use sinter_cpu::CpuExecutor;
use sinter_device::OUT_OF_MEMORY;
use sinter_engine::{Backend, Device, EngineError, EngineOptions, PlanSummary, Projection};
use sinter_gpu::{Assumed, Machine};
use sinter_progress::Progress;
use sinter_tools::{Trial, Tuned};
use sinter_weights::Model;

pub use devices::{gpu_index, missing_gpu};
pub use kernel_check::{KernelChoices, check_kernels, check_kernels_once};

/// After each allocation that fails, the next plan takes this share of what the last one did.
const RETRY_SHARES: [f64; 4] = [31.0 / 32.0, 15.0 / 16.0, 7.0 / 8.0, 3.0 / 4.0];

/// Loads a model, once the kernels have passed their check on each GPU.
pub fn load(model: &Model, options: &EngineOptions) -> Result<Box<dyn Backend>, EngineError> {
    let options = devices::resolve(options)?;
    if options.device != Device::Cuda {
        return load_after(model, options, || Ok(()));
    }
    // These handles keep each GPU's context alive between the check and every try at loading.
    let contexts = devices::open(&options)?;
    let options = with_tuning(options, &contexts)?;
    // Only the plan will say whether the tuning gives this model a persistent kernel, so both kinds may need checking.
    let is_tuned_so = options.tuning.iter().any(Tuning::has_persistent);
    let kinds =
        options.persistent.map_or(if is_tuned_so { vec![false, true] } else { vec![false] }, |asked| vec![asked]);
    let mut checks = Vec::new();
    for is_persistent in kinds {
        let kernels = KernelChoices { disabled_passes: options.disabled_passes.clone(), is_persistent };
        checks.extend(devices::open(&options)?.into_iter().map(|gpu| (gpu, kernels.clone())));
    }
    // The check compiles on every core while the model is planned on one.
    std::thread::scope(|scope| {
        let check = scope.spawn(|| checks.into_iter().try_for_each(|(gpu, kernels)| check_kernels_once(gpu, &kernels)));
        load_after(model, options, || check.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// Loads a model without the kernels' check, for `ir-check`, which must run where that check fails.
pub fn load_unchecked(model: &Model, options: &EngineOptions) -> Result<Box<dyn Backend>, EngineError> {
    load_after(model, devices::resolve(options)?, || Ok(()))
}

/// The options with the first GPU's tuning, unless they bring one.
fn with_tuning(options: EngineOptions, gpus: &[Box<dyn sinter_device::Device>]) -> Result<EngineOptions, EngineError> {
    match (&options.tuning, gpus.first()) {
        (None, Some(gpu)) => Ok(EngineOptions { tuning: Some(tuning::read(&**gpu)?), ..options }),
        _ => Ok(options),
    }
}

fn load_after(
    model: &Model,
    options: EngineOptions,
    await_check: impl FnOnce() -> Result<(), EngineError>,
) -> Result<Box<dyn Backend>, EngineError> {
    if let Some((asked, trained)) = options.context_tokens.zip(model.context_tokens).filter(|pair| pair.0 > pair.1) {
        tracing::warn!("--max-context is {asked}, but the model was trained for {trained} tokens, and degrades beyond");
    }
    if options.device == Device::Cpu {
        return Ok(Box::new(CpuExecutor::load(model, &options)?));
    }
    let _loading = Progress::waiting("loading the model");
    let mut is_checked = false;
    let await_check = || await_check().inspect(|()| is_checked = true);
    let gpus = devices::open(&options)?;
    let mut options = with_tuning(options, &gpus)?;
    let mut outcome = sinter_gpu::load(gpus, model, &options, await_check);
    // A driver may refuse memory that it reported as free, as it does under WSL2 or when another program takes some.
    for share in RETRY_SHARES.into_iter().filter(|_| is_checked) {
        let Some(refusal) = outcome.as_ref().err().filter(|error| error.0.contains(OUT_OF_MEMORY)) else { break };
        let devices = devices::open(&options)?;
        let machines = Machine::with_devices(&devices)?;
        if let Ok(planned) = planned_share(model, &options, &machines) {
            options.device_share = Some(share * planned);
        }
        if let Err(why) = sinter_gpu::plan_for_gpus(model, &options, &machines) {
            return Err(EngineError(format!("{refusal}. With less memory, {why}")));
        }
        tracing::warn!("{refusal}. Trying again with --memory-ratio {:.3}", options.device_share.unwrap_or(1.0));
        outcome = sinter_gpu::load(devices, model, &options, || Ok(()));
    }
    outcome
}

/// Times the variants of a model's kernels on the first GPU, and keeps the winners for every later `load`.
pub fn tune(model: &Model, options: &EngineOptions) -> Result<Tuned, EngineError> {
    let options = devices::resolve(options)?;
    // This handle also keeps the GPU's context alive between the loads.
    let gpu = devices::open(&options)?.into_iter().next().ok_or_else(|| EngineError("the CPU has no tiles".into()))?;
    let trial =
        |tuning, persistent| EngineOptions { tuning: Some(tuning), persistent: Some(persistent), ..options.clone() };
    let (as_tasks, machines) = (trial(Tuning::default(), true), machines_for(&options)?);
    let tuned = std::thread::scope(|scope| {
        // The persistent kernel keeps one core busy for as long as all the other trials take.
        let mut compiling = Some(scope.spawn(|| sinter_gpu::compile_ahead(&*gpu, model, &as_tasks, &machines)));
        sinter_tools::tune(|trial_of| match trial_of {
            Trial::Launches(tuning) => load(model, &trial(tuning, false)),
            Trial::Persistent => {
                let compiled = compiling.take().map_or(Ok(Ok(())), |thread| thread.join());
                compiled.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                load_unchecked(model, &as_tasks)
            }
        })
    })?;
    if options.device == Device::Cuda && tuned.tuning.has_persistent() {
        let kernels = KernelChoices { is_persistent: true, ..KernelChoices::default() };
        devices::open(&options)?.into_iter().try_for_each(|gpu| check_kernels_once(gpu, &kernels))?;
    }
    tuning::add(&*gpu, &tuned.tuning).map(|()| tuned)
}

/// The largest share of any GPU's free memory that the plan takes.
fn planned_share(model: &Model, options: &EngineOptions, machines: &[Machine]) -> Result<f64, EngineError> {
    let plan = sinter_gpu::plan_for_gpus(model, options, machines)?;
    let share = |(number, machine): (usize, &Machine)| {
        let on_same_gpu = plan.stages.iter().filter(|stage| Some(&stage.gpu) == options.gpus.get(number));
        let bytes = on_same_gpu.map(|stage| stage.device.bytes()).reduce(u64::saturating_add);
        bytes.unwrap_or(plan.device.bytes()) as f64 / machine.free_bytes(options) as f64
    };
    Ok(machines.iter().enumerate().map(share).fold(0.0, f64::max))
}

/// What `load` would plan for: a machine for each stage, or none for the CPU.
pub fn machines_for(options: &EngineOptions) -> Result<Vec<Machine>, EngineError> {
    Machine::with_devices(&devices::open(&devices::resolve(options)?)?)
}

/// The plan that `load` would follow with the memory that is free now, or the error that it would give.
pub fn plan(model: &Model, options: &EngineOptions) -> Result<PlanSummary, EngineError> {
    match &machines_for(options)?[..] {
        [] => sinter_cpu::plan_for_cpu(model, options, sinter_engine::available_host_bytes()),
        machines => sinter_gpu::plan_for_gpus(model, options, machines),
    }
}

/// The plan for `machines`, and its speed if they are real GPUs, which are then measured.
pub fn plan_and_project(
    model: &Model,
    options: &EngineOptions,
    machines: &[Machine],
    assumed: Assumed,
) -> Result<(PlanSummary, Option<Projection>), EngineError> {
    let options = devices::resolve(options)?;
    if options.device != Device::Cuda {
        return Ok((sinter_gpu::plan_for_gpus(model, &options, machines)?, None));
    }
    let gpus = devices::open(&options)?;
    sinter_gpu::plan_and_project(&gpus, model, &with_tuning(options, &gpus)?, machines, assumed)
}

/// Runs generated kernels on a device of the caller's making. `options.device` only chooses the default sizes.
pub fn load_on(
    device: Box<dyn sinter_device::Device>,
    model: &Model,
    options: &EngineOptions,
) -> Result<Box<dyn Backend>, EngineError> {
    options.validate()?;
    sinter_gpu::load(vec![device], model, options, || Ok(()))
}
