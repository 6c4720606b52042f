//! Reads and checks the header of one safetensors file.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use crate::error::{Error, Result};
use crate::json::{Entries, LFS_ADVICE, LFS_MAGIC, open_regular};
use crate::tensors::Tensor;

/// The format's own limit.
pub(crate) const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Opens a file and lists its tensors, in the order of their data.
pub(crate) fn read_header(path: &Path, file_number: usize) -> Result<(File, Vec<Tensor>)> {
    let fail = |cause: String| Error::at(path, cause);
    let (mut file, file_bytes) = open_regular(path)?;
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix)
        .map_err(|_| fail(format!("{file_bytes} bytes is too short for a safetensors file")))?;
    if LFS_MAGIC.starts_with(&prefix) {
        return Err(Error::at(path, LFS_ADVICE));
    }
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > file_bytes.saturating_sub(8) {
        return Err(fail(format!(
            "the header claims {header_bytes} bytes of a {file_bytes}-byte file; it is cut short or not safetensors"
        )));
    }
    if header_bytes > MAX_HEADER_BYTES {
        return Err(fail(format!("the header of {header_bytes} bytes is over the limit of {MAX_HEADER_BYTES}")));
    }
    let mut text = vec![0; header_bytes as usize];
    file.read_exact(&mut text).map_err(|cause| Error::at(path, cause))?;
    let Entries::<TensorInfo>(entries) =
        serde_json::from_slice(&text).map_err(|cause| fail(format!("invalid header: {cause}")))?;

    let mut names = HashSet::with_capacity(entries.len());
    if let Some((name, _)) = entries.iter().find(|(name, _)| !names.insert(name)) {
        return Err(fail(format!("the header lists tensor {name:?} twice")));
    }
    let data_start = 8 + header_bytes;
    let mut tensors = Vec::with_capacity(entries.len());
    for (name, info) in entries {
        let bytes =
            check_range(&info, file_bytes - data_start).map_err(|why| fail(format!("tensor {name:?} {why}")))?;
        let offset = data_start + info.data_offsets.0 as u64;
        let (name, dtype, shape) = (name.into_owned(), info.dtype, info.shape);
        tensors.push(Tensor::new(name, dtype, shape, bytes, file_number, offset));
    }
    tensors.sort_by_key(|tensor| tensor.offset);
    refuse_overlap(&tensors).map_err(fail)?;
    Ok((file, tensors))
}

/// The tensors must be those of one file, in the order of their data.
pub(crate) fn refuse_overlap(tensors: &[Tensor]) -> std::result::Result<(), String> {
    let filled = || tensors.iter().filter(|tensor| tensor.bytes > 0);
    let overlapping = filled().zip(filled().skip(1)).find(|(a, b)| a.offset + a.bytes > b.offset);
    overlapping.map_or(Ok(()), |(a, b)| Err(format!("tensors {:?} and {:?} overlap", a.name, b.name)))
}

/// The size of a tensor, unless that overflows or is not whole bytes.
pub(crate) fn data_bytes(dtype: Dtype, shape: &[usize]) -> Option<u64> {
    // Leaving out the empty axes keeps every partial product of an accepted shape in range.
    let mut sizes = shape.iter().filter(|&&size| size > 0);
    let bits = sizes.try_fold(dtype.bitsize() as u64, |bits, &size| bits.checked_mul(size as u64))?;
    if shape.contains(&0) { Some(0) } else { bits.is_multiple_of(8).then_some(bits / 8) }
}

fn check_range(info: &TensorInfo, available: u64) -> std::result::Result<u64, String> {
    let (begin, end) = (info.data_offsets.0 as u64, info.data_offsets.1 as u64);
    let bytes = end.checked_sub(begin).ok_or_else(|| format!("ends at {end}, before its start at {begin}"))?;
    if data_bytes(info.dtype, &info.shape) != Some(bytes) {
        return Err(format!("has {bytes} bytes, which is not the size of {} {:?}", info.dtype, info.shape));
    }
    if end > available {
        return Err(format!("ends {} bytes past the end of the file; download it again", end - available));
    }
    Ok(bytes)
}
