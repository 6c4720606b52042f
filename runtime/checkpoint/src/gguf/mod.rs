//! GGUF files: a model's metadata and tensors in one file or a split set, with any companions beside it.
//!
//! Tensors keep the file's names here, and have their outermost axis first. The caller says what each type id means.

mod header;
mod names;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde_json::{Map, Value};

pub use self::header::{ARCHITECTURE_KEY, float_value};
use self::header::{Header, Record};
pub(crate) use self::header::{outline, read_architecture};
pub use self::names::Memory;
pub(crate) use self::names::{Catalog, FileSet, is_gguf};
use crate::error::{Error, Result};
use crate::header::refuse_overlap;
use crate::json::open_regular;
use crate::tensors::{BlockType, Checkpoint, DataFile, Tensor};

/// What a tensor's type id stands for.
#[derive(Clone, Debug)]
pub enum GgufType {
    Plain(Dtype),
    Blocks(BlockType),
}

/// One file or split set.
#[derive(Debug)]
pub struct Gguf {
    /// The first part.
    pub path: PathBuf,
    pub keys: Map<String, Value>,
    pub checkpoint: Checkpoint,
}

type Types<'a> = &'a dyn Fn(u32) -> Option<GgufType>;

impl Gguf {
    /// Opens the file at `path`, or the whole split set if it is any part of one. Only headers are read.
    pub fn open(path: &Path, types: Types) -> Result<Gguf> {
        let parts: Vec<PathBuf> = match path.file_name().and_then(|name| name.to_str()) {
            Some(name) => FileSet::of(name).parts.iter().map(|part| path.with_file_name(part)).collect(),
            None => vec![path.into()],
        };
        let mut gguf = Gguf { path: parts[0].clone(), keys: Map::new(), checkpoint: Checkpoint::default() };
        for (number, path) in parts.iter().enumerate() {
            let fail = |cause: String| Error::at(path, cause);
            let (file, file_bytes) = open_regular(path)?;
            let header = header::read(&file, file_bytes).map_err(fail)?;
            check_part(&header.keys, number, parts.len()).map_err(fail)?;
            gguf.checkpoint.tensors.extend(list_tensors(&header, number, file_bytes, types).map_err(fail)?);
            gguf.checkpoint.files.push(DataFile::new(path.clone(), file, None));
            if number == 0 {
                gguf.keys = header.keys;
            }
        }
        let found = gguf.checkpoint.tensors.len() as u64;
        if let Some(count) = gguf.keys.get("split.tensors.count").and_then(Value::as_u64).filter(|&n| n != found) {
            let cause = format!("its parts hold {found} tensors, not {count}; they may come from different sets");
            return Err(Error::at(&gguf.path, cause));
        }
        gguf.checkpoint.refuse_repeated_names()?;
        Ok(gguf)
    }

    /// The first parts of the files that, by their names, hold this model's tower, draft head or n-gram table.
    pub fn companions(&self) -> Vec<PathBuf> {
        let path = std::path::absolute(&self.path).unwrap_or_default();
        let (Some(dir), Some(file)) = (path.parent(), path.file_name().and_then(|name| name.to_str())) else {
            return Vec::new();
        };
        // Large quantisations lie in a folder that is named after them, with their companions one level up.
        let is_own = |folder: &&str| {
            names::ends_in_type(folder) && FileSet::of(file).name().to_lowercase().ends_with(&folder.to_lowercase())
        };
        let within = |root: &Path, file: &str| {
            Vec::from_iter(
                Catalog::of_folder(root).companions_of(&FileSet::of(file)).iter().map(|set| root.join(&set.parts[0])),
            )
        };
        let own_folder = dir.file_name().and_then(|name| name.to_str()).filter(is_own);
        let above = dir.parent().zip(own_folder).map(|(parent, folder)| within(parent, &format!("{folder}/{file}")));
        // Among the other models up there, a companion that names none is trusted only from the model's own folder.
        above.filter(|found| !found.is_empty()).unwrap_or_else(|| within(dir, file))
    }

    /// Adds those tensors of a companion whose names are new. A draft head's file repeats the embedding and the head.
    /// A companion that would change the model itself was made for another one, and adds nothing.
    pub fn add_tensors(&mut self, companion: Gguf) -> Result<()> {
        let Checkpoint { files, tensors, .. } = &mut self.checkpoint;
        let known: HashSet<String> = tensors.iter().map(|tensor| tensor.name.clone()).collect();
        let mut new = companion.checkpoint.tensors;
        new.retain(|tensor| !known.contains(&tensor.name));
        let layer = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<u64>().ok();
        let layers: HashSet<u64> = known.iter().filter_map(|name| layer(name)).collect();
        let is_foreign = |name: &str| name == "output.weight" || layer(name).is_some_and(|own| layers.contains(&own));
        if let Some(Tensor { name, .. }) = new.iter().find(|tensor| is_foreign(&tensor.name)) {
            return Err(Error::at(&companion.path, format!("its tensor {name:?} belongs to another model")));
        }
        tensors.extend(new.into_iter().map(|tensor| Tensor { file: files.len() + tensor.file, ..tensor }));
        files.extend(companion.checkpoint.files);
        Ok(())
    }
}

/// Holds what a file says of its place in a split set against what its name says.
fn check_part(keys: &Map<String, Value>, number: usize, count: usize) -> std::result::Result<(), String> {
    let stated = |key: &str| keys.get(key).and_then(Value::as_u64).unwrap_or(0);
    let (own_number, own_count) = (stated("split.no").saturating_add(1), stated("split.count").max(1));
    if (own_number, own_count) == (number as u64 + 1, count as u64) {
        return Ok(());
    }
    Err(format!(
        "this is part {own_number} of {own_count}, so its name must end in -{own_number:05}-of-{own_count:05}.gguf"
    ))
}

fn list_tensors(
    header: &Header,
    file: usize,
    file_bytes: u64,
    types: Types,
) -> std::result::Result<Vec<Tensor>, String> {
    let mut tensors = Vec::with_capacity(header.records.len());
    for Record { name, shape, type_id, offset } in &header.records {
        let fail = |why: String| format!("tensor {name:?} {why}");
        let unknown = || fail(format!("has the GGUF type {type_id}, which no scheme describes"));
        let (dtype, block) = match types(*type_id).ok_or_else(unknown)? {
            GgufType::Plain(dtype) => (dtype, None),
            GgufType::Blocks(block) => (Dtype::U8, Some(block)),
        };
        let mut tensor = Tensor { block, ..Tensor::new(name.clone(), dtype, shape.clone(), 0, file, 0) };
        let (block_cols, block_bytes) = tensor.block_size();
        if !shape[shape.len() - 1].is_multiple_of(block_cols) {
            return Err(fail(format!("has the shape {shape:?}, whose rows are not whole blocks of {block_cols}")));
        }
        let elements = shape.iter().try_fold(1u64, |elements, &size| elements.checked_mul(size as u64));
        let bytes = elements.filter(|&n| n > 0).and_then(|n| (n / block_cols as u64).checked_mul(block_bytes as u64));
        tensor.bytes = bytes.ok_or_else(|| fail(format!("has the impossible shape {shape:?}")))?;
        if !offset.is_multiple_of(header.alignment) {
            return Err(fail(format!("starts at {offset}, which is not a multiple of {}", header.alignment)));
        }
        tensor.offset = header.data_start.saturating_add(*offset);
        let end = tensor.offset.saturating_add(tensor.bytes);
        if end > file_bytes {
            let why = format!(
                "ends {} bytes past the end of the file, which is cut short; download it again",
                end - file_bytes
            );
            return Err(fail(why));
        }
        tensors.push(tensor);
    }
    tensors.sort_by_key(|tensor| tensor.offset);
    refuse_overlap(&tensors).map(|()| tensors)
}
