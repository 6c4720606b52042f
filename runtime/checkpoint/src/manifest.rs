//! Tables that a JSON manifest describes as byte ranges, outside the checkpoint's index.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::header::data_bytes;
use crate::index::{MAX_FILES, stays_inside};
use crate::json::{open_regular, read_json};
use crate::tensors::{Checkpoint, DataFile, Tensor};

/// The mode whose groups have a bf16 scale and offset. In any other, a group has one scale byte.
const AFFINE: &str = "affine";

#[derive(Deserialize)]
struct Manifest {
    version: u64,
    layout: Option<String>,
    source_root: Option<PathBuf>,
    row_width: u32,
    row_count: usize,
    quantization: Quantization,
    #[serde(default)]
    shards: Vec<Shard>,
    data_file: Option<String>,
    row_stride: Option<u64>,
}

#[derive(Deserialize)]
struct Quantization {
    bits: u8,
    group_size: u32,
    mode: Option<String>,
}

#[derive(Deserialize)]
struct Shard {
    row_start: usize,
    row_count: usize,
    weight: Range,
    scales: Range,
    biases: Option<Range>,
}

#[derive(Deserialize)]
struct Range {
    file: String,
    offset: u64,
    dtype: Dtype,
    shape: Vec<usize>,
}

struct Table<'a> {
    checkpoint: &'a mut Checkpoint,
    manifest_path: &'a Path,
    module: &'a str,
    /// The number and length of each file opened so far.
    opened: HashMap<PathBuf, (usize, u64)>,
}

impl Checkpoint {
    /// Adds the table that `dir/manifest` describes, as `MODULE.shards.N.weight`, `.scales` and `.biases`. Its
    /// quantisation mode must be one of `modes`.
    pub fn add_manifest(&mut self, dir: &Path, manifest: &str, module: &str, modes: &[String]) -> Result<()> {
        if !stays_inside(manifest) {
            return Err(Error::at(
                dir,
                format!("the manifest {manifest:?} is not a relative path inside the checkpoint"),
            ));
        }
        let path = dir.join(manifest);
        let fail = |cause: String| Error::at(&path, cause);
        let json = read_json(&path)?.ok_or_else(|| fail("the file is missing".into()))?;
        let manifest = Manifest::deserialize(json).map_err(|cause| fail(format!("invalid manifest: {cause}")))?;
        if manifest.version != 2 {
            return Err(fail(format!("expected version 2, found {}", manifest.version)));
        }
        let Quantization { bits, group_size, ref mode } = manifest.quantization;
        let (mode, width) = (mode.as_deref().unwrap_or(AFFINE), manifest.row_width as usize);
        let fits = width > 0 && bits > 0 && manifest.row_width.is_multiple_of(group_size);
        if !modes.iter().any(|known| known == mode) || !fits || !(width * bits as usize).is_multiple_of(32) {
            return Err(fail(format!(
                "unknown quantisation: {mode:?}, {bits} bits, groups of {group_size} in {width}"
            )));
        }
        let (words, groups) = (width * bits as usize / 32, width / group_size as usize);
        let mut columns = vec![("weight", Dtype::U32, words)];
        match mode {
            AFFINE => columns.extend([("scales", Dtype::BF16, groups), ("biases", Dtype::BF16, groups)]),
            _ => columns.push(("scales", Dtype::U8, groups)),
        }
        let folder = path.parent().unwrap_or(dir);
        let mut table = Table { checkpoint: self, manifest_path: &path, module, opened: HashMap::new() };
        match manifest.layout.as_deref() {
            None | Some("safetensors_ranges") => table.add_ranges(folder, &manifest, &columns),
            Some("interleaved_q4") => table.add_interleaved(folder, &manifest, &columns),
            Some(other) => Err(fail(format!("unknown layout {other:?}"))),
        }?;
        self.refuse_repeated_names()
    }
}

/// The name, dtype and width of each tensor that holds a part of every row.
type Columns = [(&'static str, Dtype, usize)];

impl Table<'_> {
    fn add_ranges(&mut self, folder: &Path, manifest: &Manifest, columns: &Columns) -> Result<()> {
        let root = manifest.source_root.as_ref().map_or(folder.into(), |root| folder.join(root));
        let mut rows = 0usize;
        for (number, shard) in manifest.shards.iter().enumerate() {
            if shard.row_start != rows {
                return Err(self.fail(format!("shard {number} starts at row {}, not {rows}", shard.row_start)));
            }
            rows = rows.saturating_add(shard.row_count);
            let ranges: Vec<&Range> = [&shard.weight, &shard.scales].into_iter().chain(&shard.biases).collect();
            let fits = |(range, column): (&&Range, &(_, _, usize))| range.shape == [shard.row_count, column.2];
            if ranges.len() != columns.len() || !ranges.iter().zip(columns).all(fits) {
                return Err(self.fail(format!("the tensors of shard {number} do not fit its rows and quantisation")));
            }
            for (range, (part, ..)) in ranges.into_iter().zip(columns) {
                let (file, file_bytes) = self.open(&root, &range.file)?;
                let bytes = data_bytes(range.dtype, &range.shape).unwrap_or(u64::MAX);
                if range.offset.saturating_add(bytes) > file_bytes {
                    return Err(self.fail(format!("shard {number}'s {part} ends past the end of {:?}", range.file)));
                }
                let (name, shape) = (format!("{}.shards.{number}.{part}", self.module), range.shape.clone());
                let (dtype, offset) = (range.dtype, range.offset);
                self.checkpoint.tensors.push(Tensor { name, dtype, shape, bytes, file, offset, row_stride: None });
            }
        }
        if rows != manifest.row_count {
            return Err(self.fail(format!("the shards hold {rows} rows, not {}", manifest.row_count)));
        }
        Ok(())
    }

    fn add_interleaved(&mut self, folder: &Path, manifest: &Manifest, columns: &Columns) -> Result<()> {
        let row_bytes = |&(_, dtype, cols): &(_, Dtype, usize)| (cols * dtype.bitsize() / 8) as u64;
        let (stride, rows) = (columns.iter().map(row_bytes).sum::<u64>(), manifest.row_count);
        if manifest.row_stride != Some(stride) {
            return Err(self.fail(format!("expected a row_stride of {stride}")));
        }
        let data_file = manifest.data_file.as_deref().unwrap_or("ple-q4.rows");
        let (file, file_bytes) = self.open(folder, data_file)?;
        if stride.checked_mul(rows as u64) != Some(file_bytes) {
            return Err(self.fail(format!("{data_file:?} has {file_bytes} bytes, not {rows} rows of {stride}")));
        }
        let mut offset = 0;
        for column @ &(part, dtype, cols) in columns {
            let (name, bytes) = (format!("{}.shards.0.{part}", self.module), rows as u64 * row_bytes(column));
            let (shape, row_stride) = (vec![rows, cols], Some(stride));
            self.checkpoint.tensors.push(Tensor { name, dtype, shape, bytes, file, offset, row_stride });
            offset += row_bytes(column);
        }
        Ok(())
    }

    fn open(&mut self, folder: &Path, name: &str) -> Result<(usize, u64)> {
        if !stays_inside(name) || name.contains(['/', '\\']) {
            return Err(self.fail(format!("{name:?} is not a bare file name")));
        }
        let path = folder.join(name);
        if let Some(&known) = self.opened.get(&path) {
            return Ok(known);
        }
        if self.opened.len() >= MAX_FILES {
            return Err(self.fail(format!("expected at most {MAX_FILES} files")));
        }
        let ((file, file_bytes), number) = (open_regular(&path)?, self.checkpoint.files.len());
        self.opened.insert(path.clone(), (number, file_bytes));
        self.checkpoint.files.push(DataFile::new(path, file, None));
        Ok((number, file_bytes))
    }

    fn fail(&self, cause: String) -> Error {
        Error::at(self.manifest_path, cause)
    }
}
