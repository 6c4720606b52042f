//! The tensors of a checkpoint, and positioned reads of their bytes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use safetensors::Dtype;
use serde_json::Value;

use crate::checksums::Checksums;
use crate::error::{Error, Result};
use crate::large_reads::{AskedChunks, ask_for};

const STRIDED_SPAN_BYTES: u64 = 1 << 20;

/// A tensor whose range lies inside its file and matches its dtype and shape.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The name as the file spells it.
    pub name: String,
    /// `U8` for a tensor of blocks.
    pub dtype: Dtype,
    /// The outermost axis comes first. For a tensor of blocks, this counts the weights that they hold.
    pub shape: Vec<usize>,
    pub bytes: u64,
    pub block: Option<BlockType>,
    pub(crate) file: usize,
    pub(crate) offset: u64,
    /// The distance in the file between runs of the last axis, if other bytes lie between them.
    pub(crate) row_stride: Option<u64>,
    pub(crate) view: Option<Arc<View>>,
}

/// A quantised type that packs each run of `cols` weights of a row into `bytes` bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockType {
    /// The container's number for it.
    pub id: u32,
    pub name: Arc<str>,
    pub cols: usize,
    pub bytes: usize,
}

/// Where a tensor's bytes are, if they do not lie in order in a file.
#[derive(Debug)]
pub(crate) enum View {
    Extents(Vec<Extent>),
    Memory(Vec<u8>),
}

/// A tensor's bytes from `start` up to the next extent lie at `offset` in `file`.
#[derive(Debug)]
pub(crate) struct Extent {
    pub start: u64,
    pub file: usize,
    pub offset: u64,
}

impl Tensor {
    pub(crate) fn new(name: String, dtype: Dtype, shape: Vec<usize>, bytes: u64, file: usize, offset: u64) -> Tensor {
        Tensor { name, dtype, shape, bytes, block: None, file, offset, row_stride: None, view: None }
    }

    /// Its name, type and shape, for an error.
    pub fn describe(&self) -> String {
        let kind = self.block.as_ref().map_or_else(|| self.dtype.to_string(), |block| block.name.to_string());
        format!("{:?} is {kind} {:?}", self.name, self.shape)
    }

    /// The weights and the bytes in the least piece that a row can be cut into.
    pub(crate) fn block_size(&self) -> (usize, usize) {
        self.block.as_ref().map_or((1, self.dtype.bitsize() / 8), |block| (block.cols, block.bytes))
    }

    /// The file and offset of one of its bytes, and how many lie together from there on.
    pub(crate) fn extent_at(&self, byte: u64) -> Option<(usize, u64, u64)> {
        match (self.view.as_deref(), self.row_stride) {
            _ if byte >= self.bytes => None,
            (None, None) => Some((self.file, self.offset + byte, self.bytes - byte)),
            (None, Some(stride)) => {
                Some((self.file, self.place(stride, byte), self.row_bytes() - byte % self.row_bytes()))
            }
            (Some(View::Memory(_)), _) => None,
            (Some(View::Extents(extents)), _) => {
                let next = extents.partition_point(|extent| extent.start <= byte);
                let (extent, end) = (&extents[next - 1], extents.get(next).map_or(self.bytes, |next| next.start));
                Some((extent.file, extent.offset + byte - extent.start, end - byte))
            }
        }
    }

    fn row_bytes(&self) -> u64 {
        (self.shape.last().unwrap_or(&1) * self.dtype.bitsize() / 8) as u64
    }

    fn place(&self, row_stride: u64, byte: u64) -> u64 {
        self.offset + byte / self.row_bytes() * row_stride + byte % self.row_bytes()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct DataFile {
    pub path: PathBuf,
    pub file: Arc<File>,
    /// The number of bytes after which a tensor carries on in the next file.
    pub continues_after: Option<u64>,
    readahead_stopped: Arc<Once>,
    asked: Arc<AskedChunks>,
}

impl DataFile {
    pub fn new(path: PathBuf, file: File, continues_after: Option<u64>) -> DataFile {
        DataFile {
            path,
            file: file.into(),
            continues_after,
            readahead_stopped: Once::new().into(),
            asked: Arc::default(),
        }
    }
}

/// The open weight files of one model. Opening reads headers only.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    pub(crate) files: Vec<DataFile>,
    pub(crate) tensors: Vec<Tensor>,
    pub(crate) checksums: Option<Checksums>,
    pub(crate) prepared_model: Option<Value>,
}

impl Checkpoint {
    /// Every tensor, with those of a safetensors file in the order of their data. Names are distinct.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// Counts two neighbouring axes of a tensor as one, where `first_axis` names one that is not its last.
    pub fn merge_axes(&mut self, first_axis: impl Fn(&str) -> Option<usize>) {
        // The gaps of a strided tensor follow its last axis, so its shape has to stay.
        for tensor in self.tensors.iter_mut().filter(|tensor| tensor.row_stride.is_none()) {
            if let Some(axis) = first_axis(&tensor.name).filter(|axis| axis + 1 < tensor.shape.len()) {
                let inner = tensor.shape.remove(axis + 1);
                tensor.shape[axis] = tensor.shape[axis].saturating_mul(inner);
            }
        }
    }

    /// What was given to `PreparedWriter::finish`, if this is a prepared checkpoint.
    pub fn prepared_model(&self) -> Option<&Value> {
        self.prepared_model.as_ref()
    }

    /// A line for each file, which changes whenever the file is replaced or written to.
    pub fn file_stamps(&self) -> Result<String> {
        let stamp = |DataFile { path, file, .. }: &DataFile| {
            let file = file.metadata().map_err(|cause| Error::at(path, cause.to_string()))?;
            Ok(format!(
                "{:?}\n",
                (file.ino(), file.len(), file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec())
            ))
        };
        self.files.iter().map(stamp).collect()
    }

    /// The file that holds `tensor`.
    pub fn path(&self, tensor: &Tensor) -> &Path {
        &self.files[tensor.file].path
    }

    /// Fills `out` from byte `start` of a tensor. Any number of threads may read at once.
    pub fn read(&self, tensor: &Tensor, start: u64, out: &mut [u8]) -> Result<()> {
        self.read_with(self.checksums.as_ref(), tensor, start, out)
    }

    pub(crate) fn read_with(
        &self,
        checksums: Option<&Checksums>,
        tensor: &Tensor,
        start: u64,
        out: &mut [u8],
    ) -> Result<()> {
        let path = self.path(tensor);
        if start.saturating_add(out.len() as u64) > tensor.bytes {
            let (name, bytes) = (&tensor.name, out.len());
            return Err(Error::at(path, format!("{bytes} bytes at {start} lie outside tensor {name:?}")));
        }
        let read = |start, out: &mut [u8]| match (tensor.view.as_deref(), tensor.row_stride) {
            (Some(View::Memory(bytes)), _) => (&bytes[start as usize..]).read_exact(out),
            (_, None) => self.read_extents(tensor, start, out),
            (_, Some(stride)) => self.read_strided(tensor, stride, start, out),
        };
        let read = match checksums {
            Some(checksums) => checksums.read(&tensor.name, tensor.bytes, start, out, read),
            None => read(start, out),
        };
        let path = || &self.locate(tensor.file, tensor.offset + start).0.path;
        read.map_err(|cause| Error::at(path(), format!("cannot read tensor {:?}: {cause}", tensor.name)))
    }

    /// The file and the place in it of an offset from the start of `first_file`.
    fn locate(&self, first_file: usize, mut offset: u64) -> (&DataFile, u64) {
        let mut number = first_file;
        while let Some(end) =
            self.files[number].continues_after.filter(|&end| offset >= end && number + 1 < self.files.len())
        {
            (number, offset) = (number + 1, offset - end);
        }
        (&self.files[number], offset)
    }

    /// Tells the system that the file of this byte will from now on be read in small, scattered pieces.
    pub(crate) fn stop_readahead(&self, tensor: &Tensor, start: u64) {
        let DataFile { file, readahead_stopped, .. } = self.locate(tensor.file, tensor.offset + start).0;
        readahead_stopped.call_once(|| advise_random(file));
    }

    /// The file and offset of some bytes of a tensor, if they lie together in one file.
    pub(crate) fn contiguous(&self, tensor: &Tensor, start: u64, bytes: usize) -> Option<(&File, u64)> {
        let bytes = bytes as u64;
        let (file, offset, _) = tensor.extent_at(start).filter(|&(.., together)| bytes <= together)?;
        let (DataFile { file, continues_after, .. }, offset) = self.locate(file, offset);
        (offset + bytes <= continues_after.unwrap_or(u64::MAX)).then_some((&**file, offset))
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

    fn read_extents(&self, tensor: &Tensor, mut start: u64, mut out: &mut [u8]) -> io::Result<()> {
        while !out.is_empty() {
            let (file, offset, together) = tensor.extent_at(start).ok_or(io::ErrorKind::UnexpectedEof)?;
            let (here, rest) = out.split_at_mut(together.min(out.len() as u64) as usize);
            self.read_span(file, offset, here)?;
            (start, out) = (start + here.len() as u64, rest);
        }
        Ok(())
    }

    fn read_span(&self, first_file: usize, mut offset: u64, mut out: &mut [u8]) -> io::Result<()> {
        for DataFile { file, continues_after, asked, .. } in &self.files[first_file..] {
            let end = continues_after.unwrap_or(u64::MAX);
            let (here, rest) = out.split_at_mut(end.saturating_sub(offset).min(out.len() as u64) as usize);
            for chunk in asked.around(offset, here.len()) {
                ask_for(file, chunk.start, (chunk.end - chunk.start) as usize);
            }
            file.read_exact_at(here, offset)?;
            if rest.is_empty() {
                return Ok(());
            }
            (offset, out) = (offset.saturating_sub(end), rest);
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    }

    fn read_strided(&self, tensor: &Tensor, stride: u64, start: u64, out: &mut [u8]) -> io::Result<()> {
        let (row_bytes, place) = (tensor.row_bytes(), |byte| tensor.place(stride, byte));
        if start % row_bytes + out.len() as u64 <= row_bytes {
            return self.read_span(tensor.file, place(start), out);
        }
        // Many rows are read with their gaps, a bounded span at a time.
        let (mut span, mut byte) = (Vec::new(), start);
        for chunk in out.chunks_mut((STRIDED_SPAN_BYTES / stride * row_bytes).max(1) as usize) {
            let (first, end) = (place(byte), byte + chunk.len() as u64);
            span.resize((place(end - 1) + 1 - first) as usize, 0);
            self.read_span(tensor.file, first, &mut span)?;
            let mut rest = chunk;
            while byte < end {
                let (run, later) = rest.split_at_mut((row_bytes - byte % row_bytes).min(end - byte) as usize);
                run.copy_from_slice(&span[(place(byte) - first) as usize..][..run.len()]);
                (byte, rest) = (byte + run.len() as u64, later);
            }
        }
        Ok(())
    }

    pub(crate) fn refuse_repeated_names(&self) -> Result<()> {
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

fn advise_random(file: &File) {
    // SAFETY: the descriptor is open. Advice changes no contents, so a refusal does not matter.
    unsafe { libc::posix_fadvise(std::os::fd::AsRawFd::as_raw_fd(file), 0, 0, libc::POSIX_FADV_RANDOM) };
}
