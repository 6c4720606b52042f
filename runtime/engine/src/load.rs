//! Chooses the executor for a model.

use std::path::Path;

use sinter_device::{Cuda, Emulator};
use sinter_progress::Progress;
use sinter_weights::Model;

use crate::cpu::CpuExecutor;
use crate::gpu::GpuExecutor;
use crate::{Device, EngineError, EngineOptions, Executor, Machine};

pub fn load(model: &Model, options: &EngineOptions) -> Result<Box<dyn Executor>, EngineError> {
    options.validate()?;
    match open(options.device, options.older_sm)? {
        Some(device) => load_on(device, model, options),
        None => Ok(Box::new(CpuExecutor::load(model, options)?)),
    }
}

/// What `load` would plan for, or `None` for the CPU.
pub fn machine_for(device: Device) -> Result<Option<Machine>, EngineError> {
    open(device, None)?.map(|device| Ok(Machine::with_device(device.info()?))).transpose()
}

fn open(device: Device, older_sm: Option<u32>) -> Result<Option<Box<dyn sinter_device::Device>>, EngineError> {
    match device {
        Device::Cpu => Ok(None),
        Device::Emulator => Ok(Some(Box::new(Emulator::new()))),
        Device::Cuda | Device::Auto => match (Cuda::open(), older_sm) {
            (Ok(cuda), Some(sm)) => Ok(Some(Box::new(cuda.posing_as(sm)?))),
            (Ok(cuda), None) => Ok(Some(Box::new(cuda))),
            (Err(error), _) if device == Device::Auto && !has_gpu() => {
                tracing::info!("running on the CPU, as there is no GPU: {error}");
                Ok(None)
            }
            (Err(error), _) => Err(EngineError(format!("cannot use the GPU: {error}; --device cpu runs without it"))),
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
    let _loading = Progress::waiting("loading the model");
    Ok(Box::new(GpuExecutor::load(device, model, options)?))
}

/// Whether the system offers this process an NVIDIA GPU, whether or not its driver works.
fn has_gpu() -> bool {
    let is_hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|visible| matches!(visible.trim(), "" | "-1"));
    !is_hidden && ["/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"].iter().any(|path| Path::new(path).exists())
}
