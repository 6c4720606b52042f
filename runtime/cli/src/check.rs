//! `ir-check`.

use std::path::{Path, PathBuf};

use sinter_codegen::DECODE_ROWS;
use sinter_engine::EngineOptions;
use sinter_ir::{Format, Graph, Matrix, Selection};
use sinter_tools::CheckOptions;
use sinter_weights::Model;

use crate::flags::{DefinitionFlags, EngineFlags, MAX_TOKENS, count};
use crate::{Result, terminal};

/// Runs every launch beside the reference interpreter, and names the first that differs.
///
/// Exits with 0 if all agree, 1 if one differs, and 2 if the check could not run.
#[derive(clap::Parser)]
#[command(name = "ir-check", version)]
#[command(after_help = "Examples:\n  ir-check DIR --layers 4\n  ir-check my_graph.ron --device emulator")]
#[command(next_help_heading = "Check")]
pub struct Flags {
    /// A self-contained graph, which gets random weights, or else a model as for --model
    #[arg(value_name = "FILE.ron|MODEL", required_unless_present = "model", conflicts_with = "model")]
    file: Option<PathBuf>,
    /// The length of the random prompt [default: 80, or enough that block selection must leave blocks out]
    #[arg(long, value_name = "N", value_parser = count(1, MAX_TOKENS))]
    tokens: Option<usize>,
    /// Single-token steps after the prompt; every second one runs in a batch
    #[arg(long, value_name = "N", default_value_t = CheckOptions::default().decode_steps)]
    #[arg(value_parser = count(0, MAX_TOKENS))]
    decode_steps: usize,
    /// Random prompt rows to check, besides the first and last of each step
    #[arg(long, value_name = "N", default_value_t = CheckOptions::default().sampled_rows)]
    sampled_rows: usize,
    /// Fixes the prompt, the sampled rows and the weights of FILE.ron
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Store the matrices of FILE.ron in this scheme where it fits [default: each scheme in turn]
    #[arg(long, value_name = "NAME", conflicts_with = "model")]
    scheme: Option<String>,
    /// A checkpoint's folder, a GGUF file, or an id on the Hugging Face hub; :Q4_K_M after it chooses a GGUF file
    #[arg(short, long, alias = "model-path", value_name = "PATH|HUB_ID", help_heading = "Model")]
    model: Option<String>,
    #[command(flatten)]
    definitions: DefinitionFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

impl Flags {
    fn open(&self) -> Result<Model> {
        let Some(file) = self.file.as_ref().filter(|path| is_graph(path)) else {
            if self.scheme.is_some() {
                return Err("--scheme cannot be used with a checkpoint; --quantize re-encodes one".into());
            }
            let model = self.model.clone().or_else(|| Some(self.file.as_ref()?.to_string_lossy().into()));
            return self.definitions.open(&self.definitions.find(&model.unwrap_or_default())?);
        };
        if let Some(flag) = self.definitions.first_for_checkpoints() {
            return Err(format!("{flag} cannot be used with a self-contained graph").into());
        }
        let (mut turn, mut fitting) = (self.seed as usize, std::collections::BTreeSet::new());
        let choose = |_: &Matrix, formats: &[Format]| {
            fitting.extend(formats.iter().map(|format| format.scheme.clone()));
            turn = turn.wrapping_add(1);
            self.scheme
                .as_ref()
                .map_or(turn, |name| formats.iter().position(|format| format.scheme == *name).unwrap_or(0))
        };
        let model = Model::standalone(file, self.definitions.models_dir.as_deref(), self.seed, choose)?;
        if let Some(name) = self.scheme.as_ref().filter(|name| !fitting.contains(*name)) {
            let fitting = Vec::from_iter(fitting).join(", ");
            return Err(format!("no matrix of this graph fits a scheme named {name:?}; these fit: {fitting}").into());
        }
        Ok(model)
    }
}

fn is_graph(path: &Path) -> bool {
    let has_extension = |wanted: &str| path.extension().is_some_and(|found| found.eq_ignore_ascii_case(wanted));
    has_extension("ron") || path.metadata().is_ok_and(|found| !found.is_dir()) && !has_extension("gguf")
}

/// A prompt long enough that each `SelectBlocks` has to leave several blocks out, and that each window moves.
fn default_tokens(graph: &Graph) -> usize {
    let selections = graph.values().filter_map(|value| Selection::of(graph, value));
    let past_budget = selections.map(|blocks| (blocks.count + 16) * blocks.block_tokens);
    let caches = graph.values().flat_map(|value| graph.own_caches(value));
    let past_window = caches.map(|cache| cache.window.map_or(2 * cache.entry_tokens, |window| window + 16));
    past_budget.chain(past_window).fold(CheckOptions::default().tokens, usize::max)
}

pub fn run(flags: Flags) -> Result<bool> {
    let model = flags.open()?;
    let Flags { decode_steps, sampled_rows, seed, .. } = flags;
    let tokens = flags.tokens.unwrap_or_else(|| default_tokens(&model.graph));
    // The wide bucket then has three groups of rows, and a ragged step is too long to be a short prefill.
    let mut options = EngineOptions { sequences: 2 * DECODE_ROWS + 2, ..flags.engine.options() };
    options.cpu_int8 = flags.engine.cpu_activations == Some(true);
    options.short_chunk_tokens = options.chunk_tokens.is_none().then_some(3 * DECODE_ROWS);
    let chunk_tokens = *options.chunk_tokens.get_or_insert(CheckOptions::default().chunk_tokens);
    options.context_tokens.get_or_insert(tokens + decode_steps);
    let mut executor = sinter_backend::load_unchecked(&model, &options)?;
    tracing::info!("checking {tokens} tokens in chunks of {chunk_tokens}, then {decode_steps} decode steps");
    let options = CheckOptions { tokens, chunk_tokens, decode_steps, sampled_rows, seed };
    let report = sinter_tools::check(&model.graph, model.weights.as_ref(), executor.as_mut(), &options)?;
    terminal::result(&report)?;
    Ok(report.passed())
}
