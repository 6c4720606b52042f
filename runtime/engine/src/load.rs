//! Chooses the executor for a model.

use std::path::Path;

use sinter_device::{Cuda, Emulator};
use sinter_weights::Model;

use crate::cpu::CpuExecutor;
use crate::{Device, EngineError, EngineOptions, Executor};

pub fn load(model: &Model, options: &EngineOptions) -> Result<Box<dyn Executor>, EngineError> {
    options.validate()?;
    let on_cpu = || Ok(Box::new(CpuExecutor::load(model, options)?) as Box<dyn Executor>);
    match options.device {
        Device::Cpu => on_cpu(),
        Device::Emulator => on_device(Box::new(Emulator::new()), model, options),
        Device::Cuda | Device::Auto => match Cuda::open() {
            Ok(cuda) => on_device(Box::new(cuda), model, options),
            Err(error) if options.device == Device::Auto && !has_gpu() => {
                tracing::info!("running on the CPU, as there is no GPU: {error}");
                on_cpu()
            }
            Err(error) => Err(EngineError(format!("cannot use the GPU: {error}; --device cpu runs without it"))),
        },
    }
}

/// Whether the system offers this process an NVIDIA GPU, whether or not its driver works.
fn has_gpu() -> bool {
    let is_hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|visible| matches!(visible.trim(), "" | "-1"));
    !is_hidden && ["/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"].iter().any(|path| Path::new(path).exists())
}

fn on_device(
    _: Box<dyn sinter_device::Device>,
    _: &Model,
    _: &EngineOptions,
) -> Result<Box<dyn Executor>, EngineError> {
    Err(EngineError("this build has no executor for generated kernels".into()))
}
