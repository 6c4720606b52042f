//! Turns the reads of a load, which are each a part of one tensor, into fewer and larger requests to the disk.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

const CHUNK_BYTES: u64 = 4 << 20;
/// A smaller read may be all that is wanted of its chunk.
const MIN_READ_BYTES: usize = 64 << 10;

/// The chunks of one file that have been asked for. Asking only once bounds what is read in vain.
#[derive(Debug, Default)]
pub(crate) struct AskedChunks(Mutex<HashSet<u64>>);

impl AskedChunks {
    /// What to ask the system for, ahead of a read.
    pub fn around(&self, offset: u64, bytes: usize) -> Vec<Range<u64>> {
        if bytes < MIN_READ_BYTES {
            return Vec::new();
        }
        let mut asked = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let chunks = offset / CHUNK_BYTES..(offset + bytes as u64).div_ceil(CHUNK_BYTES);
        chunks
            .filter(|&chunk| asked.insert(chunk))
            .map(|chunk| chunk * CHUNK_BYTES..(chunk + 1) * CHUNK_BYTES)
            .collect()
    }
}

/// Starts a read into the page cache.
#[cfg(target_os = "linux")]
pub(crate) fn ask_for(file: &File, offset: u64, bytes: usize) {
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: the descriptor is open. Advice changes no contents, so a refusal does not matter.
    unsafe { libc::posix_fadvise(descriptor, offset as libc::off_t, bytes as libc::off_t, libc::POSIX_FADV_WILLNEED) };
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn ask_for(_: &File, _: u64, _: usize) {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_chunk_is_asked_for_once_and_never_for_a_small_read() {
        let chunks = AskedChunks::default();
        assert!(chunks.around(0, 4096).is_empty());
        assert_eq!(chunks.around(CHUNK_BYTES - 1, 1 << 20), [0..CHUNK_BYTES, CHUNK_BYTES..2 * CHUNK_BYTES]);
        assert!(chunks.around(CHUNK_BYTES, CHUNK_BYTES as usize).is_empty());
    }
}
