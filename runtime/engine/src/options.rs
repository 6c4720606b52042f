//! Where and how a model runs.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The GPU if there is one, and otherwise the CPU. A GPU that cannot be used is an error.
    #[default]
    Auto,
    Cuda,
    Cpu,
    /// The generated CUDA text, compiled for the host.
    Emulator,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MoeStrategy {
    /// `Fused` if the experts fit.
    #[default]
    Auto,
    /// Every expert in device memory.
    Fused,
    /// Experts in host memory, with a cache on the device.
    Offload,
}

/// Where the rows of streamed tables come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TableBackend {
    #[default]
    Disk,
    Pinned,
}

/// A size left as `None` is chosen by the executor, from the model and the memory there is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EngineOptions {
    pub device: Device,
    /// Requests that run together: 1 to 8.
    pub sequences: usize,
    pub chunk_tokens: Option<usize>,
    pub context_tokens: Option<usize>,
    pub moe_strategy: MoeStrategy,
    pub moe_cache_slots: Option<usize>,
    pub table_backend: TableBackend,
    pub disabled_passes: Vec<String>,
}

impl Default for EngineOptions {
    fn default() -> EngineOptions {
        EngineOptions {
            device: Device::Auto,
            sequences: 4,
            chunk_tokens: None,
            context_tokens: None,
            moe_strategy: MoeStrategy::Auto,
            moe_cache_slots: None,
            table_backend: TableBackend::Disk,
            disabled_passes: Vec::new(),
        }
    }
}
