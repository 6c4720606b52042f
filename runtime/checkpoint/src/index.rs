//! Finds the files that hold a checkpoint's tensors.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::json::{Entries, Str, is_present};

pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const MAX_INDEX_BYTES: u64 = 256 << 20;
pub(crate) const MAX_FILES: usize = 4096;

#[derive(Deserialize)]
pub(crate) struct Index<'a> {
    #[serde(borrow)]
    pub weight_map: Entries<'a, Str<'a>>,
}

impl<'a> Index<'a> {
    pub fn parse(path: &Path, text: &'a [u8]) -> Result<Index<'a>> {
        serde_json::from_slice(text).map_err(|cause| Error::at(path, format!("invalid index: {cause}")))
    }

    /// The distinct files, sorted.
    pub fn files(&self, path: &Path) -> Result<Vec<String>> {
        let files: BTreeSet<&str> = self.weight_map.0.iter().map(|(_, file)| &*file.0).collect();
        if let Some(file) = files.iter().find(|file| !stays_inside(file)) {
            return Err(Error::at(path, format!("{file:?} is not a relative path inside the checkpoint")));
        }
        within_limit(path, files.into_iter().map(String::from).collect())
    }
}

/// Judges the text alone: the files of a hub cache are links that do lead elsewhere.
pub(crate) fn stays_inside(path: &str) -> bool {
    !path.contains(':')
        && !path.contains(char::is_control)
        && path.split(['/', '\\']).all(|part| !part.is_empty() && part != "..")
}

/// The files of a folder that has no index.
pub(crate) fn unindexed_files(dir: &Path) -> Result<Vec<String>> {
    if is_present(&dir.join(SINGLE_FILE)) {
        return Ok(vec![SINGLE_FILE.into()]);
    }
    let entries = fs::read_dir(dir).map_err(|cause| Error::at(dir, cause))?;
    let mut files: Vec<String> = entries
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .filter(|name| name.ends_with(".safetensors") && !name.starts_with('.'))
        .collect();
    if files.is_empty() {
        return Err(Error::at(dir, format!("no weights: expected {INDEX_FILE} or *.safetensors files")));
    }
    files.sort();
    within_limit(dir, files)
}

fn within_limit(path: &Path, files: Vec<String>) -> Result<Vec<String>> {
    if files.len() > MAX_FILES {
        return Err(Error::at(path, format!("{} weight files is over the limit of {MAX_FILES}", files.len())));
    }
    Ok(files)
}
