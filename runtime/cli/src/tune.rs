//! `sinter tune`.

use sinter_engine::{EngineOptions, MoeStrategy};

use crate::flags::{DEVICES, ModelFlags, OLDER_TARGETS, one_of};
use crate::{Result, terminal};

/// So many layers hold every shape of most models, and more weights than a card's L2.
const MAX_LAYERS: usize = 8;
const CONTEXT_TOKENS: usize = 256;

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct Flags {
    /// Where to run; auto takes the GPU
    #[arg(long, default_value = "auto", value_parser = one_of(DEVICES))]
    device: sinter_engine::Device,
    /// The GPU, by index or UUID [default: 0]
    #[arg(long, value_parser = sinter_backend::gpu_index)]
    gpu: Option<usize>,
    /// Tune the kernels that an older GPU would get
    #[arg(long, value_name = "SM", value_parser = one_of(OLDER_TARGETS))]
    target: Option<u32>,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn run(mut flags: Flags) -> Result<()> {
    let options = EngineOptions {
        device: flags.device,
        gpus: Vec::from_iter(flags.gpu),
        older_sm: flags.target,
        // A launch that waits for offloaded experts would time the link. It has the same shape when they are resident.
        moe_strategy: MoeStrategy::Fused,
        ..EngineOptions::default()
    };
    let machines = sinter_backend::machines_for(&options)?;
    if machines.is_empty() {
        return Err("only a GPU's kernels can be tuned, and this would run on the CPU".into());
    }
    let (source, definitions) = (flags.model.source()?, &mut flags.model.definitions);
    let mut model = definitions.open(&source)?;
    let context_tokens = Some(CONTEXT_TOKENS.min(model.context_tokens.unwrap_or(usize::MAX)));
    let options = EngineOptions { context_tokens, ..options };
    if definitions.layers.is_none() {
        for layers in (1..=model.graph.layer_starts.len().min(MAX_LAYERS)).rev() {
            definitions.layers = Some(layers);
            model = definitions.open(&source)?;
            if sinter_gpu::plan_for_gpus(&model, &options, &machines).is_ok() {
                break;
            }
        }
    }
    Ok(terminal::result(sinter_backend::tune(&model, &options)?)?)
}
