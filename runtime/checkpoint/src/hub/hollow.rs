//! Writes a sparse copy of a file of weights, from range requests for its header.
//!
//! The copy has the real length, so every check of a header holds, but its weights read as zero. A few small tensors
//! are fetched too: they hold constants, such as those of a hash or of RoPE, that cannot be made up.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use safetensors::Dtype;

use super::client::Client;
use super::failure::{Failure, Fetched};
use crate::error::Error;
use crate::gguf::{is_gguf, outline};
use crate::header::{MAX_HEADER_BYTES, read_header};

/// A GGUF header does not state its length, so it is asked for in pieces that double from this size.
const FIRST_PIECE_BYTES: u64 = 64 << 10;
const MAX_PIECE_BYTES: u64 = 4 << 20;
const MAX_CONSTANT_BYTES: u64 = 64 << 10;
/// Some exporters store each matrix's shape as a tensor. Those are the smallest, and so the first to be left out.
const MAX_CONSTANTS: usize = 16;

/// Leaves the copy at `blob`. The caller holds the blob's lock.
pub(super) fn fetch(client: &Client, commit: &str, name: &str, file_bytes: u64, blob: &Path) -> Fetched<()> {
    let read = |range: Range<u64>| {
        let range = range.start..range.end.min(file_bytes);
        if range.is_empty() {
            Ok(Vec::new())
        } else {
            client.retrying(true, || client.read_range(commit, name, &range))
        }
    };
    let (header, mut constants) =
        if is_gguf(name) { gguf_header(&read, name, file_bytes)? } else { (safetensors_header(&read)?, Vec::new()) };
    let draft = blob.with_extension("incomplete");
    let disk = |cause| Failure::disk(&draft, cause);
    let file = File::create(&draft).map_err(disk)?;
    file.write_all_at(&header, 0).and_then(|()| file.set_len(file_bytes)).map_err(disk)?;
    if !is_gguf(name) {
        let tensors = read_header(&draft, 0).map_err(|cause| Error(format!("{name}: {cause}")))?.1;
        let integers = tensors.iter().filter(|tensor| tensor.dtype == Dtype::I64);
        constants.extend(integers.map(|tensor| tensor.offset..tensor.offset + tensor.bytes));
    }
    constants.retain(|range| range.end - range.start <= MAX_CONSTANT_BYTES && range.end <= file_bytes);
    constants.sort_by_key(|range| std::cmp::Reverse(range.end - range.start));
    for range in constants.into_iter().take(MAX_CONSTANTS) {
        file.write_all_at(&read(range.clone())?, range.start).map_err(disk)?;
    }
    file.sync_all().and_then(|()| fs::rename(&draft, blob)).map_err(disk)
}

type ReadRange<'a> = &'a dyn Fn(Range<u64>) -> Fetched<Vec<u8>>;

/// A length that is not valid is kept as it is, for the header's reader to refuse.
fn safetensors_header(read: ReadRange) -> Fetched<Vec<u8>> {
    let mut header = read(0..8)?;
    let length = header.first_chunk().map(|length| u64::from_le_bytes(*length));
    header.extend(read(8..8 + length.filter(|&length| length <= MAX_HEADER_BYTES).unwrap_or(0))?);
    Ok(header)
}

/// With the ranges that may hold constants.
fn gguf_header(read: ReadRange, name: &str, file_bytes: u64) -> Fetched<(Vec<u8>, Vec<Range<u64>>)> {
    let mut pieces = Pieces { read, fetched: Vec::new(), position: 0, failure: None };
    match outline(&mut pieces, file_bytes) {
        Ok((bytes, constants)) => {
            pieces.fetched.truncate(bytes as usize);
            Ok((pieces.fetched, constants))
        }
        Err(cause) => Err(pieces.failure.unwrap_or_else(|| Error(format!("{name}: {cause}")).into())),
    }
}

/// Reads a remote file from its start, and keeps what it has fetched.
struct Pieces<'a> {
    read: ReadRange<'a>,
    fetched: Vec<u8>,
    position: usize,
    failure: Option<Failure>,
}

impl Read for Pieces<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.position == self.fetched.len() {
            let start = self.position as u64;
            match (self.read)(start..start + start.clamp(FIRST_PIECE_BYTES, MAX_PIECE_BYTES)) {
                Ok(piece) => self.fetched.extend(piece),
                Err(failure) => return Err(io::Error::other(self.failure.insert(failure).to_string())),
            }
        }
        let count = (&self.fetched[self.position..]).read(out)?;
        self.position += count;
        Ok(count)
    }
}
