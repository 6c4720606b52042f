//! Chooses the executor for a model.

use std::path::Path;

use sinter_device::{Cuda, Emulator};
use sinter_weights::Model;

use crate::cpu::CpuExecutor;
use crate::gpu::GpuExecutor;
use crate::{Device, EngineError, EngineOptions, Executor};

pub fn load(model: &Model, options: &EngineOptions) -> Result<Box<dyn Executor>, EngineError> {
    options.validate()?;
    let on_cpu = || Ok(Box::new(CpuExecutor::load(model, options)?) as Box<dyn Executor>);
    match options.device {
        Device::Cpu => on_cpu(),
        Device::Emulator => load_on(Box::new(Emulator::new()), model, options),
        Device::Cuda | Device::Auto => match Cuda::open() {
            Ok(cuda) => match options.older_sm {
                Some(sm) => load_on(Box::new(cuda.posing_as(sm)?), model, options),
                None => load_on(Box::new(cuda), model, options),
            },
            Err(error) if options.device == Device::Auto && !has_gpu() => {
                tracing::info!("running on the CPU, as there is no GPU: {error}");
                on_cpu()
            }
            Err(error) => Err(EngineError(format!("cannot use the GPU: {error}; --device cpu runs without it"))),
        },
    }
}

/// Runs generated kernels on a device of the caller's making. `options.device` only chooses the default sizes.
pub fn load_on(
    device: Box<dyn sinter_device::Device>,
    model: &Model,
    options: &EngineOptions,
) -> Result<Box<dyn Executor>, EngineError> {
    options.validate()?;
    Ok(Box::new(GpuExecutor::load(device, model, options)?))
}

/// Whether the system offers this process an NVIDIA GPU, whether or not its driver works.
fn has_gpu() -> bool {
    let is_hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|visible| matches!(visible.trim(), "" | "-1"));
    !is_hidden && ["/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"].iter().any(|path| Path::new(path).exists())
}
