//! What `serve` and `chat` load, and `inspect` plans for: a model with its draft head and its vision tower.

use std::path::PathBuf;

use sinter_checkpoint::ModelSource;
use sinter_engine::{Device, EngineOptions, IMAGE_ENTRIES, MAX_SEQUENCES, Speculation};
use sinter_weights::Model;

use crate::Result;
use crate::flags::{EngineFlags, ModelFlags};
use crate::images::{ImageFlags, TowerFlags};
use crate::speculation::{Drafts, SpeculationFlags};

#[derive(clap::Args)]
#[command(mut_arg("text_model_only", |flag| flag.conflicts_with_all(["image_min_tokens", "image_max_tokens"])))]
pub(crate) struct ServingFlags {
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
    #[command(flatten)]
    tower: TowerFlags,
    #[command(flatten)]
    images: ImageFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Experts")]
pub(crate) struct RecordFlags {
    /// Write the experts that each token chooses to a new file, for bench --routing-trace
    #[arg(long, value_name = "FILE.npy")]
    record_routing: Option<PathBuf>,
}

impl RecordFlags {
    pub(crate) fn options(&self, options: EngineOptions) -> EngineOptions {
        EngineOptions { routing_record: self.record_routing.clone(), ..options }
    }
}

impl ServingFlags {
    pub(crate) fn drafts(&self) -> Drafts<'_> {
        self.speculation.or(Speculation::Auto)
    }

    /// Opens the model without narrowing its draft head.
    pub(crate) fn bind(&self, source: &ModelSource) -> Result<Model> {
        self.model.definitions.open_with(source, &self.drafts().entries(self.tower.entries()))
    }

    pub(crate) fn open(&self, source: &ModelSource) -> Result<Model> {
        let model = self.drafts().apply(self.bind(source)?, &self.model.definitions, source)?;
        if let Some((_, cause)) = model.unbound_entries.iter().find(|entry| IMAGE_ENTRIES.contains(&&*entry.0)) {
            tracing::warn!("images will be refused, as the vision tower cannot be loaded: {cause}");
        }
        Ok(model)
    }

    pub(crate) fn options(&self, sequences: Option<usize>) -> EngineOptions {
        let mut options = self.engine.options();
        match sequences {
            Some(sequences) => options.sequences = sequences,
            // The emulator runs a block at a time, and gains nothing by more.
            None => options.max_sequences = (options.device != Device::Emulator).then_some(MAX_SEQUENCES),
        }
        self.images.options(self.drafts().options(options))
    }
}
