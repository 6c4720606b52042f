//! The flags of the prefix cache on disk.

use std::path::PathBuf;

use sinter_engine::{CacheFolder, DiskCache, EngineOptions};
use sinter_weights::Model;

use crate::Result;
use crate::flags::size;

#[derive(clap::Args)]
#[command(next_help_heading = "Prefix cache")]
pub(crate) struct DiskCacheFlags {
    /// Keep the prefix cache in this folder too, so that conversations resume after a restart
    #[arg(long, value_name = "DIR")]
    prefix_cache_dir: Option<PathBuf>,
    /// The most that the folder may hold
    #[arg(long, value_name = "SIZE", value_parser = folder_size, default_value = "32GiB", requires = "prefix_cache_dir")]
    prefix_cache_size: u64,
}

/// A size that lacks its unit would empty the folder.
fn folder_size(text: &str) -> std::result::Result<u64, &'static str> {
    size(text)
        .ok()
        .filter(|&bytes| bytes >= 1 << 20)
        .ok_or("give a size of at least 1MiB, with its unit, such as 32GiB")
}

impl DiskCacheFlags {
    pub(crate) fn open(&self, has_prefix_cache: bool) -> Result<Option<CacheFolder>> {
        let Some(dir) = &self.prefix_cache_dir else { return Ok(None) };
        if !has_prefix_cache {
            return Err("--prefix-cache-dir needs the prefix cache, which another flag switches off".into());
        }
        Ok(Some(CacheFolder::open(dir, self.prefix_cache_size)?))
    }
}

pub(crate) fn for_model(folder: CacheFolder, model: &Model, options: &EngineOptions) -> DiskCache {
    let EngineOptions { fp8_kv_cache, cpu_int8, disabled_passes, .. } = options;
    DiskCache { folder, model_identity: format!("{fp8_kv_cache} {cpu_int8} {disabled_passes:?} {}", model.identity()) }
}
