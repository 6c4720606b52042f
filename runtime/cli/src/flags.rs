//! The flags that several commands share.

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args};
use sinter_checkpoint::{Memory, ModelSource};
use sinter_engine::{Device, EngineOptions, MoeStrategy, TableBackend};
use sinter_lowering::optional_passes;
use sinter_weights::{Model, ModelOptions, Requantization};

use crate::Result;

pub const MAX_TOKENS: u64 = 1 << 24;

/// A whole number in a range. `64k` is 65,536, and `1m` is 1,048,576.
pub fn count(least: u64, most: u64) -> impl TypedValueParser<Value = usize> {
    move |text: &str| {
        let scaled = |units: [char; 2], scale: u64| text.strip_suffix(units)?.parse::<u64>().ok()?.checked_mul(scale);
        let number = text.parse().ok().or_else(|| scaled(['k', 'K'], 1 << 10)).or_else(|| scaled(['m', 'M'], 1 << 20));
        let number = number.filter(|number| (least..=most).contains(number));
        number.map(|number| number as usize).ok_or_else(|| format!("give a whole number in {least}..={most}"))
    }
}

/// A number of bytes, with or without a unit. `G` and `GiB` are binary, and `GB` is decimal.
pub fn size(text: &str) -> std::result::Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let power = unit.bytes().next().and_then(|first| b"KMGT".iter().position(|&prefix| prefix == first));
    let scale = match (power, &unit[usize::from(power.is_some())..]) {
        (None, "" | "B") => 1.0,
        (Some(power), "" | "IB") => 1024f64.powi(power as i32 + 1),
        (Some(power), "B") => 1000f64.powi(power as i32 + 1),
        _ => f64::NAN,
    };
    let bytes = number.trim().parse().map_or(f64::NAN, |number: f64| number * scale);
    (1.0..1e15).contains(&bytes).then_some(bytes as u64).ok_or("give a size such as 24GiB or 512MiB")
}

/// Bytes a second. A slower link than the least would keep one kernel waiting for seconds.
pub fn rate(text: &str) -> std::result::Result<u64, &'static str> {
    let rate = size(text.strip_suffix("/s").unwrap_or(text)).ok().filter(|&rate| rate >= 100_000_000);
    rate.ok_or("give a rate of at least 100MB/s, such as 25GB/s")
}

/// A parser that accepts the names in `choices`, and gives the value of each.
pub fn one_of<T: Copy + Send + Sync>(choices: &'static [(&str, T)]) -> impl TypedValueParser<Value = T> {
    let value = |name: String| choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1).ok_or("unknown");
    PossibleValuesParser::new(choices.iter().map(|choice| choice.0)).try_map(value)
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A checkpoint's folder, a GGUF file, or an id on the Hugging Face hub; :Q4_K_M after it chooses a GGUF file
    #[arg(value_name = "MODEL", action = ArgAction::Set, num_args = 1, conflicts_with = "model")]
    #[arg(required_unless_present = "model")]
    positional_model: Vec<String>,
    /// The same, as a flag
    #[arg(short, long, alias = "model-path", value_name = "PATH|HUB_ID", action = ArgAction::Set, num_args = 1)]
    model: Vec<String>,
    #[command(flatten)]
    pub definitions: DefinitionFlags,
}

impl ModelFlags {
    /// Only `serve` and `launch` take more than one, and only `launch` takes none.
    pub fn all(&self) -> &[String] {
        if self.model.is_empty() { &self.positional_model } else { &self.model }
    }

    pub fn first(&self) -> &str {
        self.all().first().map_or("", String::as_str)
    }

    pub fn source(&self) -> Result<ModelSource> {
        self.definitions.find(self.first())
    }

    pub fn name(&self) -> String {
        short_name(self.first())
    }
}

/// The last part of a model's path or id.
pub fn short_name(model: &str) -> String {
    let path = Path::new(model);
    let absolute = path.canonicalize().unwrap_or_default();
    path.file_name().or(absolute.file_name()).map_or("model".into(), |name| name.to_string_lossy().into())
}

/// Tells apart models whose short names are the same, without showing clients a path.
pub fn source_digest(model: &str) -> String {
    let source = Path::new(model).canonicalize().unwrap_or_else(|_| model.into());
    format!("{:08x}", crc32fast::hash(source.as_os_str().as_encoded_bytes()))
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct DefinitionFlags {
    /// A model file to use, whatever the checkpoint's model_type
    #[arg(long, value_name = "FILE.ron")]
    graph: Option<PathBuf>,
    /// A folder of RON files that add to or replace the built-in ones
    #[arg(long, value_name = "DIR")]
    pub models_dir: Option<PathBuf>,
    /// Keep only the first N layers
    #[arg(long, value_name = "N", value_parser = count(1, 1 << 16))]
    pub layers: Option<usize>,
    /// Use random weights, in the checkpoint's own formats; of a hub id, only the headers are downloaded
    #[arg(long)]
    dummy_weight: bool,
    /// Re-encode a group (dense, mixers, head, experts) in a scheme, as in dense=bf16; may be repeated
    #[arg(long, value_name = "GROUP=SCHEME", value_delimiter = ',')]
    pub quantize: Vec<Requantization>,
}

pub fn free_memory() -> Option<Memory> {
    let vram_bytes = sinter_gpu::Machine::here().ok().map(|machine| machine.device_bytes);
    Some(Memory { vram_bytes, ram_bytes: sinter_engine::available_host_bytes()? })
}

impl DefinitionFlags {
    /// Finds the model that `--model` names, and downloads it if need be.
    pub fn find(&self, model: &str) -> Result<ModelSource> {
        self.locate(model, self.dummy_weight)
    }

    /// With `headers_suffice`, a model that the hub's cache lacks is downloaded without its weights.
    pub fn locate(&self, model: &str, headers_suffice: bool) -> Result<ModelSource> {
        let is_hollow = headers_suffice && !Path::new(model).exists();
        let hollow_cache = is_hollow.then(|| sinter_device::cache_folder("headers")).transpose()?;
        let (models_dir, graph) = (self.models_dir.as_deref(), self.graph.as_deref());
        Ok(sinter_weights::find_source(model, models_dir, graph, hollow_cache.as_deref(), &free_memory)?)
    }

    /// The first flag that was given and that only a checkpoint can honour.
    pub fn first_for_checkpoints(&self) -> Option<&'static str> {
        let (graph, layers, quantize) = (self.graph.is_some(), self.layers.is_some(), !self.quantize.is_empty());
        [("--graph", graph), ("--layers", layers), ("--quantize", quantize)].iter().find(|f| f.1).map(|f| f.0)
    }

    pub fn open(&self, source: &ModelSource) -> Result<Model> {
        self.open_with(source, &[])
    }

    /// Opens the model with those of `entries` that the checkpoint has.
    pub fn open_with(&self, source: &ModelSource, entries: &[&str]) -> Result<Model> {
        let (graph, models_dir) = (self.graph.clone(), self.models_dir.clone());
        let options = ModelOptions {
            graph,
            models_dir,
            layers: self.layers,
            dummy_weight: self.dummy_weight,
            entries: entries.iter().map(|&entry| entry.into()).collect(),
        };
        Ok(Model::read(source, &options)?.requantized(&self.quantize, self.models_dir.as_deref())?)
    }
}

/// The flags that change the generated kernels.
#[derive(Args)]
#[command(next_help_heading = "Kernels")]
pub struct PlanFlags {
    /// The most prompt tokens in one step [default: chosen for the device]
    #[arg(help_heading = "Memory")]
    #[arg(long, alias = "max-prefill-length", value_name = "TOKENS", value_parser = count(1, 32768))]
    pub prefill_chunk: Option<usize>,
    /// The longest prompt and reply together, as in 64k [default: chosen for the model and the memory]
    #[arg(short = 'c', long, alias = "max-seq-len-override", value_name = "TOKENS", value_parser = count(1, MAX_TOKENS))]
    #[arg(help_heading = "Memory")]
    pub max_context: Option<usize>,
    /// Keep every expert on the GPU (fused), or in host memory behind a cache whose misses are fetched (offload),
    /// computed on the CPU (cpu), or split between the two (hybrid)
    #[arg(long, alias = "moe-backend", value_name = "HOW", default_value = "auto", value_parser = one_of(STRATEGIES))]
    #[arg(help_heading = "Experts")]
    pub moe_strategy: MoeStrategy,
    /// Read the rows of n-gram tables from the checkpoint's files, or hold them in pinned memory
    #[arg(long, value_name = "WHERE", default_value = "disk", value_parser = one_of(BACKENDS))]
    #[arg(help_heading = "Memory")]
    pub ple_backend: TableBackend,
    /// How the GPU keeps its KV cache; fp8 takes half the memory, and changes results
    #[arg(long, value_name = "TYPE", default_value = "bf16", action = ArgAction::Set, help_heading = "Memory")]
    #[arg(value_parser = one_of(&[("bf16", false), ("auto", false), ("fp8", true), ("fp8_e4m3", true)]))]
    pub kv_cache_dtype: bool,
    /// Run steps of one token, without drafts, in a persistent kernel; auto does where `sinter tune` found that faster
    #[arg(long, value_name = "WHEN", default_value = "auto", value_parser = one_of(SWITCHES))]
    pub persistent_kernel: Switch,
    /// Switch an optimisation off; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = passes())]
    pub no_pass: Vec<String>,
}

/// `None` is `auto`.
#[derive(Clone, Copy)]
pub struct Switch(pub Option<bool>);

const SWITCHES: &[(&str, Switch)] = &[("auto", Switch(None)), ("on", Switch(Some(true))), ("off", Switch(Some(false)))];

const STRATEGIES: &[(&str, MoeStrategy)] = &[
    ("auto", MoeStrategy::Auto),
    ("fused", MoeStrategy::Fused),
    ("offload", MoeStrategy::Offload),
    ("hybrid", MoeStrategy::Hybrid),
    ("cpu", MoeStrategy::Cpu),
];
const BACKENDS: &[(&str, TableBackend)] = &[("disk", TableBackend::Disk), ("pinned", TableBackend::Pinned)];
pub const OLDER_TARGETS: &[(&str, u32)] = &[("sm_86", 86), ("sm_89", 89)];
pub const DEVICES: &[(&str, Device)] =
    &[("auto", Device::Auto), ("cuda", Device::Cuda), ("cpu", Device::Cpu), ("emulator", Device::Emulator)];

fn no_tensor_parallelism(size: &str) -> std::result::Result<usize, &'static str> {
    let refusal = "Sinter has no tensor parallelism. To use several GPUs, split the layers among them with --gpu 0,1";
    size.parse().ok().filter(|&size| size == 1).ok_or(refusal)
}

fn passes() -> PossibleValuesParser {
    PossibleValuesParser::new(optional_passes())
}

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct EngineFlags {
    /// Where to run; auto takes the GPU if there is one
    #[arg(long, default_value = "auto", value_parser = one_of(DEVICES))]
    device: Device,
    /// The GPU, by index or UUID; with several, as in 0,1, each runs some of the layers [default: 0]
    #[arg(long, value_name = "GPU,...", value_delimiter = ',', value_parser = sinter_backend::gpu_index)]
    gpu: Vec<usize>,
    /// The layers on each GPU, as in 24,24 [default: chosen from each one's free memory]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = count(1, 1 << 16))]
    layer_split: Vec<usize>,
    /// Only 1, under other servers' names
    #[arg(long = "tensor-parallel-size", aliases = ["tp-size", "tp"], value_name = "N", hide = true)]
    #[arg(value_parser = no_tensor_parallelism)]
    _tensor_parallel_size: Option<usize>,
    /// Threads that compute on the host: for --device cpu, experts on the CPU, loading and compiling [default: one for each core]
    #[arg(long, alias = "moe-cpu-threads", value_name = "N", value_parser = count(1, 1024))]
    cpu_threads: Option<usize>,
    /// Hold the CPU's kernels to this instruction set [default: the processor's widest]
    #[arg(long, value_name = "SET", value_parser = ["portable", "avx2", "avx-vnni", "avx512"])]
    cpu_isa: Option<String>,
    /// What the CPU multiplies quantised weights by; f32 is exact, and slower [default: int8, or f32 in ir-check]
    #[arg(long, value_name = "TYPE", value_parser = one_of(&[("int8", true), ("f32", false)]))]
    pub cpu_activations: Option<bool>,
    /// Run the kernels that an older GPU would get, from their PTX
    #[arg(long, value_name = "SM", value_parser = one_of(OLDER_TARGETS))]
    target: Option<u32>,
    #[command(flatten)]
    memory: MemoryFlags,
    #[command(flatten)]
    experts: ExpertFlags,
    #[command(flatten)]
    plan: PlanFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Memory")]
struct MemoryFlags {
    /// Plan as if no more than this were free on each GPU, as in 24GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    vram_limit: Option<u64>,
    /// The most of the GPU's free memory to use, up to 1
    #[arg(long, value_name = "SHARE")]
    memory_ratio: Option<f64>,
    /// Plan as if no more host memory than this were available; offloaded experts beyond it are read from the files
    #[arg(long, value_name = "SIZE", value_parser = size)]
    ram_limit: Option<u64>,
    /// Pin no more host memory than this; experts beyond it are staged through a small buffer
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pin_limit: Option<u64>,
    /// Where the token embedding lives; in host memory it leaves more room for experts
    #[arg(long, value_name = "WHERE", default_value = "gpu", action = ArgAction::Set)]
    #[arg(value_parser = one_of(&[("gpu", false), ("host", true)]))]
    embed_weights: bool,
    /// Give the KV cache room for at least this many tokens; also the default context
    #[arg(long, value_name = "TOKENS", value_parser = count(1, MAX_TOKENS))]
    kv_reserve_tokens: Option<usize>,
    /// Give the KV cache room for exactly this many tokens; also the default and the longest context
    #[arg(long, value_name = "TOKENS", value_parser = count(1, MAX_TOKENS))]
    num_tokens: Option<usize>,
}

#[derive(Args)]
#[command(next_help_heading = "Experts")]
struct ExpertFlags {
    /// Experts in the GPU's cache [default: as many as fit]
    #[arg(long, group = "cache", value_name = "SLOTS", value_parser = count(1, 1 << 24))]
    moe_cache_size: Option<usize>,
    /// The cache's size, as a share of all the experts
    #[arg(long, group = "cache", value_name = "SHARE")]
    moe_cache_rate: Option<f64>,
    /// The cache's size, in bytes
    #[arg(long, group = "cache", value_name = "SIZE", value_parser = size)]
    moe_cache_mem: Option<u64>,
    /// The default, under FreeToken's name
    #[arg(long = "moe-cache-auto", group = "cache", hide = true)]
    _moe_cache_auto: bool,
    /// Cached experts never cross PCIe in a prefill, with or without this
    #[arg(long = "moe-prefill-hit-d2d", hide = true)]
    _moe_prefill_hit_d2d: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Memory")]
pub struct BatchFlags {
    /// Requests that decode together, up to 64 [default: 4, or more where a GPU has memory to spare; 4 when measuring]
    #[arg(long, value_name = "N", value_parser = count(1, 64))]
    pub max_running_requests: Option<usize>,
}

impl EngineFlags {
    pub fn options(&self) -> EngineOptions {
        EngineOptions {
            device: self.device,
            gpus: self.gpu.clone(),
            layer_split: self.layer_split.clone(),
            chunk_tokens: self.plan.prefill_chunk,
            context_tokens: self.plan.max_context,
            moe_strategy: self.plan.moe_strategy,
            moe_cache_slots: self.experts.moe_cache_size,
            moe_cache_share: self.experts.moe_cache_rate,
            moe_cache_bytes: self.experts.moe_cache_mem,
            device_bytes: self.memory.vram_limit,
            device_share: self.memory.memory_ratio,
            host_bytes: self.memory.ram_limit,
            pinned_bytes: self.memory.pin_limit,
            fp8_kv_cache: self.plan.kv_cache_dtype,
            embeddings_on_host: self.memory.embed_weights,
            reserved_tokens: self.memory.kv_reserve_tokens,
            capacity_tokens: self.memory.num_tokens,
            table_backend: self.plan.ple_backend,
            disabled_passes: self.plan.no_pass.clone(),
            persistent: self.plan.persistent_kernel.0,
            older_sm: self.target,
            cpu_threads: self.cpu_threads,
            cpu_isa: self.cpu_isa.clone(),
            cpu_int8: self.cpu_activations.unwrap_or(true),
            ..EngineOptions::default()
        }
    }
}
