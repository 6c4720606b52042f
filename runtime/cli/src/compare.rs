//! `sinter compare`.

use std::path::PathBuf;

use sinter_tools::Recording;
use sinter_weights::{Model, ModelOptions};

use crate::flags::{count, free_memory};
use crate::{Result, terminal};

const DEFAULT_TOKENS: usize = 23;

#[derive(clap::Args)]
#[command(next_help_heading = "Comparing")]
pub struct Flags {
    /// A checkpoint's folder, or an id on the Hugging Face hub, which both Sinter and transformers load
    #[arg(value_name = "MODEL", required_unless_present = "model", conflicts_with = "model")]
    positional_model: Option<String>,
    /// The same, as a flag
    #[arg(short, long, value_name = "DIR|HUB_ID")]
    model: Option<String>,
    /// A model file to use, whatever the checkpoint's model_type
    #[arg(long, value_name = "FILE.ron")]
    graph: Option<PathBuf>,
    /// A folder of RON files that add to or replace the built-in ones
    #[arg(long, value_name = "DIR")]
    models_dir: Option<PathBuf>,
    /// A Python that has torch and transformers
    #[arg(long, value_name = "PATH", default_value = "python3")]
    python: PathBuf,
    /// The length of the prompt; only one that is longer than a window tests that window
    #[arg(long, value_name = "N", default_value_t = DEFAULT_TOKENS, value_parser = count(2, 1 << 16))]
    tokens: usize,
    /// Keep what transformers computes in this new file
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Compare with a file that --record made, which needs no Python
    #[arg(long, value_name = "FILE", conflicts_with_all = ["python", "tokens", "record"])]
    recording: Option<PathBuf>,
    /// The largest relative error of a value that agrees
    #[arg(long, value_name = "X", default_value_t = 1e-4, value_parser = tolerance)]
    tolerance: f64,
}

fn tolerance(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|number| (0.0..1.0).contains(number)).ok_or("give a number from 0 to below 1")
}

/// Returns false if the logits differ.
pub fn run(flags: Flags) -> Result<bool> {
    let Flags { positional_model, model, graph, models_dir, python, tokens, record, recording, tolerance } = flags;
    let name = model.or(positional_model).unwrap_or_default();
    let source = sinter_weights::find_source(&name, models_dir.as_deref(), graph.as_deref(), None, &free_memory)?;
    let model = Model::read(&source, &ModelOptions { graph, models_dir, ..ModelOptions::default() })?;
    if let Some(file) = record.as_ref().filter(|file| file.exists()) {
        return Err(format!("{} exists already; --recording compares with it", file.display()).into());
    }
    let recording = match recording {
        Some(file) => Recording::read(&file)?,
        None => {
            tracing::info!("running {tokens} tokens in transformers");
            Recording::make(&python, &source.path, tokens, record.as_deref())?
        }
    };
    let comparison = sinter_tools::compare(&model.graph, model.weights.as_ref(), &recording, tolerance)?;
    terminal::result(&comparison)?;
    Ok(comparison.passed())
}
