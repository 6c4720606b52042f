//! The flag that leaves the vision tower out, and the tower's benchmark.

use serde_json::json;
use sinter_engine::{Executor, IMAGE_ENTRIES, ImageReport, bench_image};
use sinter_weights::Model;

use crate::{Result, terminal};

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct TowerFlags {
    /// Leave the vision tower out, which refuses images and gives its memory to the experts
    #[arg(long, alias = "language-model-only")]
    text_model_only: bool,
}

impl TowerFlags {
    pub fn entries(&self) -> &'static [&'static str] {
        if self.text_model_only { &[] } else { &IMAGE_ENTRIES }
    }
}

pub fn warn_of_missing_tower(model: &Model) {
    if let Some((_, cause)) = model.unbound_entries.iter().find(|entry| IMAGE_ENTRIES.contains(&entry.0.as_str())) {
        tracing::warn!("images will be refused, as the vision tower cannot be loaded: {cause}");
    }
}

/// `WIDTHxHEIGHT` as a height and a width.
pub fn image_size(text: &str) -> std::result::Result<[usize; 2], &'static str> {
    let side = |side: &str| side.parse().ok().filter(|pixels| (1..=1 << 16).contains(pixels));
    let size = text.split_once('x').and_then(|(width, height)| Some([side(height)?, side(width)?]));
    size.ok_or("give a size such as 1920x1080")
}

pub fn bench(executor: &mut dyn Executor, size: [usize; 2], runs: usize, as_json: bool) -> Result<()> {
    let ImageReport { tokens, profile } = bench_image(executor, size, runs)?;
    let figures = json!({ "image_tokens": tokens, "image_ms": 1e3 * profile.steps[0].seconds });
    Ok(terminal::result(if as_json { figures.to_string() } else { profile.to_string() })?)
}
