//! The tensors of a checkpoint, and positioned reads of their bytes.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use safetensors::Dtype;

use crate::error::{Error, Result};
use crate::header::read_header;
use crate::index::{INDEX_FILE, Index, MAX_INDEX_BYTES, unindexed_files};
use crate::json::{is_present, read_text};

/// A tensor whose range lies inside its file and matches its dtype and shape.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// As the file spells it.
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: u64,
    pub(crate) file: usize,
    pub(crate) offset: u64,
}

/// The open weight files of one folder. Opening reads headers only.
#[derive(Debug)]
pub struct Checkpoint {
    files: Vec<(PathBuf, File)>,
    tensors: Vec<Tensor>,
}

impl Checkpoint {
    pub fn open(dir: &Path) -> Result<Checkpoint> {
        let index_path = dir.join(INDEX_FILE);
        if !is_present(&index_path) {
            let checkpoint = Checkpoint::read_headers(dir, &unindexed_files(dir)?)?;
            checkpoint.refuse_repeated_names()?;
            return Ok(checkpoint);
        }
        let text = read_text(&index_path, MAX_INDEX_BYTES)?;
        let index = Index::parse(&index_path, &text)?;
        let files = index.files(&index_path)?;
        let mut checkpoint = Checkpoint::read_headers(dir, &files)?;

        let mut wanted = HashMap::with_capacity(index.weight_map.0.len());
        for (name, file) in &index.weight_map.0 {
            if wanted.insert(&**name, &*file.0).is_some() {
                return Err(Error::at(&index_path, format!("tensor {name:?} is listed twice")));
            }
        }
        checkpoint.tensors.retain(|tensor| {
            wanted.get(&*tensor.name).is_some_and(|file| *file == files[tensor.file])
                && wanted.remove(&*tensor.name).is_some()
        });
        match wanted.into_iter().min() {
            Some((name, file)) => {
                Err(Error::at(&dir.join(file), format!("lacks tensor {name:?}, which the index lists")))
            }
            None => Ok(checkpoint),
        }
    }

    /// One safetensors file on its own.
    pub fn open_file(path: &Path) -> Result<Checkpoint> {
        let (file, tensors) = read_header(path, 0)?;
        Ok(Checkpoint { files: vec![(path.into(), file)], tensors })
    }

    /// Every tensor, file by file, in the order of the data. Names are distinct.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The file that holds `tensor`.
    pub fn path(&self, tensor: &Tensor) -> &Path {
        &self.files[tensor.file].0
    }

    /// Fills `out` from byte `start` of a tensor, with one system call. Any number of threads may read at once.
    pub fn read(&self, tensor: &Tensor, start: u64, out: &mut [u8]) -> Result<()> {
        let (path, file) = &self.files[tensor.file];
        if start.saturating_add(out.len() as u64) > tensor.bytes {
            let (name, bytes) = (&tensor.name, out.len());
            return Err(Error::at(path, format!("{bytes} bytes at {start} lie outside tensor {name:?}")));
        }
        read_at(file, tensor.offset + start, out)
            .map_err(|cause| Error::at(path, format!("cannot read tensor {:?}: {cause}", tensor.name)))
    }

    /// All the bytes of a tensor.
    pub fn read_whole(&self, tensor: &Tensor) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(tensor.bytes as usize).map_err(|_| {
            Error::at(self.path(tensor), format!("no memory for the {} bytes of {:?}", tensor.bytes, tensor.name))
        })?;
        bytes.resize(tensor.bytes as usize, 0);
        self.read(tensor, 0, &mut bytes)?;
        Ok(bytes)
    }

    fn read_headers(dir: &Path, names: &[String]) -> Result<Checkpoint> {
        let headers: Vec<_> =
            names.par_iter().enumerate().map(|(number, name)| read_header(&dir.join(name), number)).collect();
        let mut checkpoint = Checkpoint { files: Vec::new(), tensors: Vec::new() };
        for (name, header) in names.iter().zip(headers) {
            let (file, tensors) = header?;
            checkpoint.files.push((dir.join(name), file));
            checkpoint.tensors.extend(tensors);
        }
        Ok(checkpoint)
    }

    fn refuse_repeated_names(&self) -> Result<()> {
        let mut seen = HashMap::with_capacity(self.tensors.len());
        for tensor in &self.tensors {
            if let Some(first) = seen.insert(&tensor.name, tensor) {
                let cause = format!("tensor {:?} is also in {}", tensor.name, self.path(first).display());
                return Err(Error::at(self.path(tensor), cause));
            }
        }
        Ok(())
    }
}

#[cfg(unix)]
fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < out.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut out[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            bytes => done += bytes,
        }
    }
    Ok(())
}
