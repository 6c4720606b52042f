//! Decides what `--model` names: a folder, a GGUF file, or a model on the hub.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::gguf::{Catalog, Memory, is_gguf};
use crate::hub::{self, ModelId, Support};
use crate::index::{self, file_names};
use crate::small_files::CONFIG_FILE;
use crate::{ftw, prepared};

/// The folder or the GGUF file that `model` names. It is a path or a hub id, and `:TAG` after a folder or an id chooses
/// one of its GGUF models. What the hub's cache lacks is downloaded, but only its headers if there is a `hollow_cache`
/// to keep them in.
pub fn resolve(model: &str, hollow_cache: Option<&Path>, support: &dyn Support) -> Result<PathBuf> {
    if let Some((path, tag)) = local_path(model) {
        return Ok(find_gguf(path, tag, &|| support.memory())?.unwrap_or(path.into()));
    }
    let path = Path::new(model);
    let id = ModelId::parse(model).filter(|_| !is_gguf(model) || model.contains(':') || !is_below_a_folder(path));
    let unknown = "no such folder or file, and not a hub id (OWNER/NAME). `sinter list` shows the downloaded models";
    hub::fetch(id.ok_or_else(|| Error::at(path, unknown))?, hollow_cache, support)
}

/// The path that `model` names on this machine, with any tag. Without one, `model` is taken for a hub id.
pub fn local_path(model: &str) -> Option<(&Path, Option<&str>)> {
    if Path::new(model).exists() {
        return Some((model.as_ref(), None));
    }
    model.rsplit_once(':').map(|(dir, tag)| (Path::new(dir), Some(tag))).filter(|(dir, _)| dir.is_dir())
}

fn is_below_a_folder(path: &Path) -> bool {
    path.parent().is_some_and(Path::is_dir)
}

/// The GGUF file that a path stands for, or `None` for a folder that holds a model in another container.
pub fn find_gguf(path: &Path, tag: Option<&str>, memory: &dyn Fn() -> Option<Memory>) -> Result<Option<PathBuf>> {
    if !path.is_dir() {
        return Ok((path.exists() || path.to_str().is_some_and(is_gguf)).then(|| path.into()));
    }
    let names = file_names(path)?;
    let is_other_weights = |name: &String| {
        name.ends_with(index::EXTENSION)
            || [index::INDEX_FILE, ftw::INDEX_FILE, prepared::INDEX_FILE].contains(&&**name)
    };
    if tag.is_none() && names.iter().any(is_other_weights) && names.iter().any(|name| name == CONFIG_FILE) {
        return Ok(None);
    }
    let catalog = Catalog::of_folder(path);
    if tag.is_none() && catalog.is_empty() {
        return Ok(None);
    }
    let model = catalog.choose(&path.display().to_string(), tag, memory).map_err(|cause| Error::at(path, cause))?;
    Ok(Some(path.join(&model.parts[0])))
}
