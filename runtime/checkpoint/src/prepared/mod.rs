//! Prepared checkpoints: an index, checksums, and headerless shards that form one address space.
//!
//! Every later release must open what this one wrote; `docs/prepared.md` is the contract. What the tensors mean is
//! said by the index's `model`, which this crate only carries.

mod companions;
mod format;
mod writer;

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

pub(crate) use self::format::INDEX_FILE;
pub use self::format::PreparedTensor;
use self::format::{CHECKSUMS_FILE, Entry, FORMAT, Index, MAX_BLOCKS, UNFINISHED_FILE, VERSION};
pub use self::writer::PreparedWriter;
use crate::checksums::{Checksums, checksum};
use crate::error::{Error, Result};
use crate::index::{MAX_FILES, MAX_INDEX_BYTES};
use crate::json::{is_present, open_regular, read_text};
use crate::small_files::SmallFiles;
use crate::tensors::{Checkpoint, DataFile, Tensor};

/// Refuses a folder whose writing never ended.
pub(crate) fn refuse_unfinished(dir: &Path) -> Result<()> {
    match is_present(&dir.join(UNFINISHED_FILE)) {
        true => Err(Error::at(dir, "`sinter checkpoint` has not finished here; if it was interrupted, run it again")),
        false => Ok(()),
    }
}

/// The RON files that a prepared checkpoint carries, by their paths in the library. Any other model has none.
pub fn carried_definitions(files: &SmallFiles) -> Result<BTreeMap<String, String>> {
    let SmallFiles::Folder(dir) = files else { return Ok(BTreeMap::new()) };
    let Some(path) = Some(dir.join(INDEX_FILE)).filter(|path| is_present(path)) else { return Ok(BTreeMap::new()) };
    let index = parse(&read_text(&path, MAX_INDEX_BYTES)?).map_err(|cause| Error::at(&path, cause))?;
    BTreeMap::deserialize(&index.model["definitions"]).map_err(|cause| Error::at(&path, cause))
}

pub(crate) fn open(dir: &Path) -> Result<Checkpoint> {
    let path = dir.join(INDEX_FILE);
    let text = read_text(&path, MAX_INDEX_BYTES)?;
    let index = parse(&text).map_err(|cause| Error::at(&path, cause))?;
    let (mut checkpoint, mut blocks, mut all_blocks) = (Checkpoint::default(), HashMap::new(), 0u64);
    for Entry { tensor, address } in &index.tensors {
        let fits = |&(bytes, more): &(u64, u64)| {
            *address < index.total_bytes && bytes <= index.total_bytes - address && all_blocks + more <= MAX_BLOCKS
        };
        let misplaced = || Error::at(&path, format!("tensor {:?} has an impossible size or place", tensor.name));
        let (bytes, own_blocks) = tensor.bytes_and_blocks().filter(fits).ok_or_else(misplaced)?;
        blocks.insert(tensor.name.clone(), (all_blocks as usize, tensor.block_bytes));
        all_blocks += own_blocks;
        let PreparedTensor { name, dtype, shape, .. } = tensor.clone();
        let (file, offset) = ((address / index.shard_bytes) as usize, address % index.shard_bytes);
        checkpoint.tensors.push(Tensor::new(name, dtype, shape, bytes, file, offset));
    }
    let checksums = read_checksums(&dir.join(CHECKSUMS_FILE), all_blocks + 1)?;
    if checksums.last() != Some(&checksum(&text)) {
        return Err(Error::at(&path, format!("it does not match {CHECKSUMS_FILE}; copy or prepare the model again")));
    }
    companions::check(dir, &index.companions)?;
    for (name, bytes) in index.shards() {
        let path = dir.join(name);
        checkpoint.files.push(DataFile::new(path.clone(), open_of_length(&path, bytes)?, Some(bytes)));
    }
    checkpoint.refuse_repeated_names()?;
    checkpoint.checksums = Some(Checksums { sums: checksums, blocks });
    checkpoint.prepared_model = Some(index.model);
    Ok(checkpoint)
}

fn parse(text: &[u8]) -> std::result::Result<Index, String> {
    let json: Value = serde_json::from_slice(text).map_err(|cause| format!("invalid JSON: {cause}"))?;
    match (json["format"] == FORMAT, json["version"].as_u64()) {
        (true, Some(VERSION)) => {}
        (true, Some(later @ VERSION..)) => {
            return Err(format!("a later release of Sinter wrote this, in version {later}; this one reads {VERSION}"));
        }
        _ => return Err(format!("expected the format {FORMAT:?} in version {VERSION}")),
    }
    let index = Index::deserialize(json).map_err(|cause| format!("invalid index: {cause}"))?;
    if index.shard_bytes == 0 || index.total_bytes.div_ceil(index.shard_bytes) > MAX_FILES as u64 {
        return Err(format!("expected at most {MAX_FILES} shards"));
    }
    Ok(index)
}

fn open_of_length(path: &Path, bytes: u64) -> Result<std::fs::File> {
    match open_regular(path)? {
        (file, found) if found == bytes => Ok(file),
        (file, found) => Err(crate::json::wrong_length(path, &file, found, bytes)),
    }
}

fn read_checksums(path: &Path, count: u64) -> Result<Vec<[u8; 4]>> {
    let mut file = open_of_length(path, 4 * count)?;
    let mut checksums = vec![[0; 4]; count as usize];
    file.read_exact(checksums.as_flattened_mut()).map_err(|cause| Error::at(path, cause))?;
    Ok(checksums)
}
