//! Prepared checkpoints: an index, checksums, and headerless shards that form one address space.
//!
//! Every later release must open what this one wrote; `docs/prepared.md` is the contract. What the tensors mean is
//! said by the index's `model`, which this crate only carries.

mod companions;
mod writer;

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::writer::PreparedWriter;
use crate::error::{Error, Result};
use crate::header::data_bytes;
use crate::index::{MAX_FILES, MAX_INDEX_BYTES};
use crate::json::{is_present, open_regular, read_text};
use crate::tensors::{Checkpoint, DataFile, Tensor};

pub(crate) const INDEX_FILE: &str = "sinter.json";
/// Marks a folder that is being written. It becomes the index in the last step.
const UNFINISHED_FILE: &str = "sinter.unfinished";
const CHECKSUMS_FILE: &str = "sinter.crc32";
const FORMAT: &str = "sinter";
const VERSION: u64 = 1;
const ALIGN: u64 = 4096;
const MAX_BLOCKS: u64 = 1 << 26;

#[derive(Deserialize, Serialize)]
struct Index {
    format: String,
    version: u64,
    shard_bytes: u64,
    total_bytes: u64,
    tensors: Vec<Entry>,
    model: Value,
}

#[derive(Deserialize, Serialize)]
struct Entry {
    #[serde(flatten)]
    tensor: PreparedTensor,
    address: u64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PreparedTensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Each run of this many bytes has a checksum. The last may be shorter.
    pub block_bytes: u64,
}

impl PreparedTensor {
    fn bytes_and_blocks(&self) -> Option<(u64, u64)> {
        let bytes = data_bytes(self.dtype, &self.shape)?;
        (self.block_bytes > 0).then(|| (bytes, bytes.div_ceil(self.block_bytes)))
    }
}

impl Index {
    /// The name and length of each shard.
    fn shards(&self) -> impl Iterator<Item = (String, u64)> {
        let shard = |number| (shard_name(number), self.shard_bytes.min(self.total_bytes - number * self.shard_bytes));
        (0..self.total_bytes.div_ceil(self.shard_bytes)).map(shard)
    }
}

fn shard_name(number: u64) -> String {
    format!("sinter-{number:05}.weights")
}

/// What a prepared checkpoint has beyond its tensors.
#[derive(Debug)]
pub(crate) struct Prepared {
    model: Value,
    checksums: Vec<[u8; 4]>,
    /// Each tensor's first checksum and `block_bytes`.
    blocks: HashMap<String, (usize, u64)>,
}

/// Refuses a folder whose writing never ended.
pub fn refuse_unfinished(dir: &Path) -> Result<()> {
    match is_present(&dir.join(UNFINISHED_FILE)) {
        true => Err(Error::at(dir, "`sinter checkpoint` has not finished here; if it was interrupted, run it again")),
        false => Ok(()),
    }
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
        checkpoint.tensors.push(Tensor { name, dtype, shape, bytes, file, offset, row_stride: None });
    }
    let checksums = read_checksums(&dir.join(CHECKSUMS_FILE), all_blocks + 1)?;
    if checksums.last() != Some(&checksum(&text)) {
        return Err(Error::at(&path, format!("it does not match {CHECKSUMS_FILE}; copy or prepare the model again")));
    }
    for (name, bytes) in index.shards() {
        let path = dir.join(name);
        checkpoint.files.push(DataFile::new(path.clone(), open_of_length(&path, bytes)?, Some(bytes)));
    }
    checkpoint.refuse_repeated_names()?;
    checkpoint.prepared = Some(Prepared { model: index.model, checksums, blocks });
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

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32fast::hash(bytes).to_le_bytes()
}

impl Checkpoint {
    /// What was given to [`PreparedWriter::finish`], if this is a prepared checkpoint.
    pub fn prepared_model(&self) -> Option<&Value> {
        self.prepared.as_ref().map(|prepared| &prepared.model)
    }
}

impl Prepared {
    /// Fills `out` from byte `start` of a tensor, checking every block that it touches. `read` does so unchecked.
    pub fn read_checked(
        &self,
        tensor: &Tensor,
        start: u64,
        out: &mut [u8],
        read: impl Fn(u64, &mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let (first_checksum, block_bytes) = *self.blocks.get(&tensor.name).ok_or(io::ErrorKind::NotFound)?;
        let end = start + out.len() as u64;
        read(start, out)?;
        for block in start / block_bytes..end.div_ceil(block_bytes) {
            let (first, last) = (block * block_bytes, tensor.bytes.min((block + 1).saturating_mul(block_bytes)));
            let mut hasher = crc32fast::Hasher::new();
            hash_range(&mut hasher, first..start, &read)?;
            hasher.update(&out[(first.max(start) - start) as usize..(last.min(end) - start) as usize]);
            hash_range(&mut hasher, end..last, &read)?;
            if hasher.finalize().to_le_bytes() != self.checksums[first_checksum + block as usize] {
                let damage = format!("bytes {first} to {last} fail their checksum; copy or prepare the model again");
                return Err(io::Error::other(damage));
            }
        }
        Ok(())
    }
}

fn hash_range(
    hasher: &mut crc32fast::Hasher,
    range: std::ops::Range<u64>,
    read: impl Fn(u64, &mut [u8]) -> io::Result<()>,
) -> io::Result<()> {
    const STEP_BYTES: u64 = 1 << 20;
    for first in range.clone().step_by(STEP_BYTES as usize) {
        let mut bytes = vec![0; STEP_BYTES.min(range.end - first) as usize];
        read(first, &mut bytes)?;
        hasher.update(&bytes);
    }
    Ok(())
}
