//! Where and how a model runs.

use std::path::PathBuf;
use std::sync::Arc;

use sinter_codegen::Tuning;

use crate::{EngineError, RoutingTrace};

const MAX_STAGES: usize = 16;
/// All of them can decode in one step of a GPU's widest bucket.
pub const MAX_SEQUENCES: usize = sinter_codegen::MAX_WIDE_ROWS;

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
    /// `Fused` if the experts fit. Otherwise `Hybrid`, or `Offload` where the CPU cannot share them.
    #[default]
    Auto,
    /// Every expert in device memory.
    Fused,
    /// Experts in host memory, with a cache on the device.
    Offload,
    /// As `Offload`, but the CPU computes some of the experts that decoding misses.
    Hybrid,
    /// The CPU computes all of them.
    Cpu,
}

impl MoeStrategy {
    pub fn uses_cpu(self) -> bool {
        matches!(self, MoeStrategy::Hybrid | MoeStrategy::Cpu)
    }
}

/// Where the rows of streamed tables come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TableBackend {
    #[default]
    Disk,
    Pinned,
}

/// A size left as `None` is chosen by the executor, from the model and the memory there is.
#[derive(Clone, Debug, PartialEq)]
pub struct EngineOptions {
    pub device: Device,
    /// The GPU of each stage, by index. Stages may share one. Empty means the first GPU, if there is any.
    pub gpus: Vec<usize>,
    /// The layers of each stage. If it is empty, they follow from each GPU's free memory.
    pub layer_split: Vec<usize>,
    /// Requests that run together.
    pub sequences: usize,
    /// A GPU that has memory to spare beside all the experts runs more, up to this many.
    pub max_sequences: Option<usize>,
    pub chunk_tokens: Option<usize>,
    /// On a GPU with every expert resident, steps of up to this many rows have kernels of their own.
    pub short_chunk_tokens: Option<usize>,
    pub context_tokens: Option<usize>,
    pub moe_strategy: MoeStrategy,
    /// The cache takes the least of these three that are given.
    pub moe_cache_slots: Option<usize>,
    /// Of all the experts.
    pub moe_cache_share: Option<f64>,
    pub moe_cache_bytes: Option<u64>,
    /// The plan takes no more than this to be free on each GPU.
    pub device_bytes: Option<u64>,
    /// The most of the GPU's free memory that the plan may use.
    pub device_share: Option<f64>,
    /// The plan takes no more host memory than this to be available.
    pub host_bytes: Option<u64>,
    /// The most host memory to pin.
    pub pinned_bytes: Option<u64>,
    /// Tables that are only gathered from stay in pinned memory, like streamed ones.
    pub embeddings_on_host: bool,
    /// The GPU keeps keys and values as 8-bit floats.
    pub fp8_kv_cache: bool,
    /// The KV cache holds at least this many tokens, which is also the default context.
    pub reserved_tokens: Option<usize>,
    /// The KV cache holds this many tokens, rounded up to a page. It is the default context, and the longest.
    pub capacity_tokens: Option<usize>,
    /// The range of tokens that one image may take.
    pub image_min_tokens: Option<usize>,
    pub image_max_tokens: Option<usize>,
    pub table_backend: TableBackend,
    /// The GPU leaves the model's draft head out where it would displace many experts, or does not fit.
    pub draft_head_is_optional: bool,
    pub disabled_passes: Vec<String>,
    /// As `CompileOptions::persistent`.
    pub persistent: Option<bool>,
    /// `None` takes what `sinter tune` has kept for the first GPU.
    pub tuning: Option<Tuning>,
    /// Runs the kernels of this older compute capability, times ten, in place of the card's own.
    pub older_sm: Option<u32>,
    pub cpu_threads: Option<usize>,
    /// The instruction set of the CPU's kernels, by name, in place of the processor's widest.
    pub cpu_isa: Option<String>,
    /// The CPU rounds the inputs of quantised matrices to 8 bits. The commands ask for that unless they check a model.
    pub cpu_int8: bool,
    /// For timing generated kernels: the routers still run, but this chooses the experts.
    pub routing_trace: Option<Arc<RoutingTrace>>,
    /// Where generated kernels' choices of experts are written, as such a trace.
    pub routing_record: Option<PathBuf>,
}

impl Default for EngineOptions {
    fn default() -> EngineOptions {
        EngineOptions {
            device: Device::Auto,
            gpus: Vec::new(),
            layer_split: Vec::new(),
            sequences: 4,
            max_sequences: None,
            chunk_tokens: None,
            short_chunk_tokens: None,
            context_tokens: None,
            moe_strategy: MoeStrategy::Auto,
            moe_cache_slots: None,
            moe_cache_share: None,
            moe_cache_bytes: None,
            device_bytes: None,
            device_share: None,
            host_bytes: None,
            pinned_bytes: None,
            embeddings_on_host: false,
            fp8_kv_cache: false,
            reserved_tokens: None,
            capacity_tokens: None,
            image_min_tokens: None,
            image_max_tokens: None,
            table_backend: TableBackend::Disk,
            draft_head_is_optional: false,
            disabled_passes: Vec::new(),
            persistent: None,
            tuning: None,
            older_sm: None,
            cpu_threads: None,
            cpu_isa: None,
            cpu_int8: false,
            routing_trace: None,
            routing_record: None,
        }
    }
}

impl EngineOptions {
    pub fn validate(&self) -> Result<(), EngineError> {
        let ranges = [
            ("--max-running-requests", Some(self.sequences), MAX_SEQUENCES),
            ("--prefill-chunk", self.chunk_tokens, 32768),
            ("--max-context", self.context_tokens, 1 << 24),
            ("--moe-cache-size", self.moe_cache_slots, 1 << 24),
            ("--kv-reserve-tokens", self.reserved_tokens, 1 << 24),
            ("--num-tokens", self.capacity_tokens, 1 << 24),
            ("--image-max-tokens", self.image_max_tokens, 1 << 24),
            ("--cpu-threads", self.cpu_threads, 1024),
        ];
        for (flag, value, most) in ranges {
            if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
                return Err(EngineError(format!("{flag} must be between 1 and {most}, not {value}")));
            }
        }
        for (flag, share) in [("--moe-cache-rate", self.moe_cache_share), ("--memory-ratio", self.device_share)] {
            if let Some(share) = share.filter(|&share| !(share > 0.0 && share <= 1.0)) {
                return Err(EngineError(format!("{flag} must be above 0 and at most 1, not {share}")));
            }
        }
        for (what, tokens) in [("a context", self.context_tokens), ("--kv-reserve-tokens", self.reserved_tokens)] {
            if let Some((tokens, capacity)) = tokens.zip(self.capacity_tokens).filter(|pair| pair.0 > pair.1) {
                return Err(EngineError(format!("{what} of {tokens} tokens does not fit --num-tokens {capacity}")));
            }
        }
        let (stages, counts) = (self.gpus.len(), self.layer_split.len());
        let problem = if stages > MAX_STAGES {
            format!("--gpu takes at most {MAX_STAGES} GPUs, not {stages}")
        } else if self.older_sm.is_some() && self.device == Device::Emulator {
            "--target chooses a GPU's kernels, but --device is not a GPU".into()
        } else if counts > 0 && counts != stages.max(1) {
            format!("--layer-split needs one count for each GPU of --gpu: it has {counts}, and --gpu has {stages}")
        } else if self.layer_split.contains(&0) {
            "--layer-split must give each GPU at least one layer. Leave an idle one out of --gpu".into()
        } else if stages > 1 && self.routing_record.is_some() {
            "--record-routing works on one GPU only".into()
        } else {
            return Ok(());
        };
        Err(EngineError(problem))
    }

    /// The threads that compute on the host.
    pub fn threads(&self) -> usize {
        self.cpu_threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// The flag that fixes the size of the expert cache, if one does.
    pub fn cache_flag(&self) -> Option<&'static str> {
        let slots = self.moe_cache_slots.and(Some("--moe-cache-size"));
        slots
            .or(self.moe_cache_share.and(Some("--moe-cache-rate")))
            .or(self.moe_cache_bytes.and(Some("--moe-cache-mem")))
    }
}
