//! Compiles and runs CUDA text on a GPU or on the host.
//!
//! In go kernel texts, bytes and launches; out come bytes and timings. The crate knows nothing of graphs or models.
//! Read [`Device`] first. [`Cuda`] implements it with the driver and NVRTC, both loaded at run time, and [`Emulator`]
//! with the host's C++ compiler and one fibre per thread.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod buffer;
mod cache;
mod cuda;
mod device;
mod emulator;
mod error;
mod mapping;
mod nvrtc;
mod source;
mod tasks;

pub use buffer::{Argument, Buffer};
pub use cache::{cache_folder, read as read_cached, write as write_cached};
pub use cuda::Cuda;
pub use device::{
    Command, Device, DeviceInfo, GraphId, HostMemory, KernelId, Launch, Persistent, TRANSFER_LANES, Transfer,
};
pub use emulator::Emulator;
pub use error::{DeviceError, OUT_OF_MEMORY};
pub use nvrtc::{Cubin, Nvrtc, Version};
pub use source::{Headers, KernelSource};
