//! `sinter pull`, `list` and `rm`, on the cache that all clients of the Hugging Face hub share.

use std::path::PathBuf;

use serde_json::{Value, json};
use sinter_checkpoint::{CachedModel, HubCache};
use sinter_engine::size;

use crate::flags::free_memory;
use crate::{Result, terminal};

#[derive(clap::Args)]
pub struct PullFlags {
    /// Ids on the hub, as OWNER/NAME, with @REVISION or a GGUF file's :Q4_K_M after them
    #[arg(value_name = "HUB_ID", required = true)]
    ids: Vec<String>,
    /// A folder of RON files that add to or replace the built-in ones
    #[arg(long, value_name = "DIR")]
    models_dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ListFlags {
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct RemoveFlags {
    /// Ids as `sinter list` shows them
    #[arg(value_name = "HUB_ID", required = true)]
    ids: Vec<String>,
    /// Remove every revision and quantisation of OWNER/NAME, and its unfinished downloads
    #[arg(long)]
    all: bool,
}

/// Prints where each model lies.
pub fn pull(flags: PullFlags) -> Result<()> {
    for id in &flags.ids {
        let source = sinter_weights::find_source(id, flags.models_dir.as_deref(), None, None, &free_memory)?;
        terminal::result(source.path.display())?;
    }
    Ok(())
}

pub fn list(flags: ListFlags) -> Result<()> {
    let cache = HubCache::open()?;
    let models = cache.list()?;
    if flags.json {
        let entry = |model: &CachedModel| -> Value {
            let path = model.path.to_string_lossy();
            json!({"id": model.id, "bytes": model.bytes, "holds": model.holds.name(), "path": path})
        };
        return Ok(terminal::result(json!({"models": Vec::from_iter(models.iter().map(entry))}))?);
    }
    if models.is_empty() {
        terminal::note(format!("{} holds no model; `sinter pull HUB_ID` downloads one", cache.folder.display()));
    }
    let width = models.iter().map(|model| model.id.chars().count()).max().unwrap_or(0);
    for CachedModel { id, bytes, holds, .. } in &models {
        terminal::result(format!("{id:<width$}  {:>10}  {}", size(*bytes), holds.name()))?;
    }
    Ok(())
}

pub fn remove(flags: RemoveFlags) -> Result<()> {
    let cache = HubCache::open()?;
    for id in &flags.ids {
        let freed_bytes = if flags.all { cache.remove_repository(id)? } else { cache.remove(id)? };
        terminal::result(format!("removed {id}, which freed {}", size(freed_bytes)))?;
        for copy in cache.other_copies(id)? {
            terminal::note(format!("Another revision still has it: `sinter rm {copy}` removes that."));
        }
    }
    Ok(())
}
