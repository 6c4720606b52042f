//! Keeps what `sinter tune` chose in the cache, for each kind of card and each version of Sinter.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use sinter_codegen::Tuning;
use sinter_device::{Device, cache_folder, read_cached, write_cached};
use sinter_engine::EngineError;

fn file_of(device: &dyn Device) -> Result<PathBuf, EngineError> {
    let (info, mut hasher) = (device.info()?, DefaultHasher::new());
    (info.name, info.sm, info.multiprocessors, env!("CARGO_PKG_VERSION"), sinter_codegen::HEADERS).hash(&mut hasher);
    Ok(cache_folder("tuning")?.join(format!("{:016x}", hasher.finish())))
}

/// The formulas, if the card has not been tuned or the file is damaged.
pub(crate) fn read(device: &dyn Device) -> Result<Tuning, EngineError> {
    Ok(read_cached(&file_of(device)?).and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default())
}

/// Shapes that `tuning` lacks keep what they had.
pub(crate) fn add(device: &dyn Device, tuning: &Tuning) -> Result<(), EngineError> {
    let (path, mut all) = (file_of(device)?, read(device)?);
    all.by_shape.extend(tuning.by_shape.clone());
    all.persistent.extend(tuning.persistent.clone());
    let written = serde_json::to_vec(&all).map_err(Into::into).and_then(|bytes| write_cached(&path, &bytes));
    written.map_err(|error| EngineError(format!("cannot write {}: {error}", path.display())))
}
