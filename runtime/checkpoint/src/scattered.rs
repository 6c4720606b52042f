//! Many small reads from one thread, with all that wait for the disk under way at once.
//!
//! Whatever the page cache holds is taken first. The system is then told of all the rest, and only then are they
//! awaited. That needs no io_uring, which containers refuse, and unlike direct I/O it lets free memory cache the rows.
//! Where either call is refused, plain reads do the work.

use std::fs::File;

use crate::error::Result;
use crate::large_reads::ask_for;
use crate::tensors::{Checkpoint, Tensor};

impl Checkpoint {
    /// Fills equal parts of `out`, each from a tensor and a byte of it. No checksum is tested, as that would take
    /// reading whole blocks.
    pub fn read_scattered(&self, places: &[(&Tensor, u64)], out: &mut [u8]) -> Result<()> {
        self.read_scattered_with(read_if_cached, places, out)
    }

    fn read_scattered_with(
        &self,
        read_if_cached: impl Fn(&File, u64, &mut [u8]) -> bool,
        places: &[(&Tensor, u64)],
        out: &mut [u8],
    ) -> Result<()> {
        let bytes = out.len().checked_div(places.len()).unwrap_or(0).max(1);
        let mut waiting = Vec::new();
        for (&(tensor, start), out) in places.iter().zip(out.chunks_exact_mut(bytes)) {
            self.stop_readahead(tensor, start);
            match self.contiguous(tensor, start, bytes) {
                Some((file, offset)) if read_if_cached(file, offset, out) => continue,
                Some((file, offset)) => ask_for(file, offset, bytes),
                None => {}
            }
            waiting.push((tensor, start, out));
        }
        waiting.into_iter().try_for_each(|(tensor, start, out)| self.read_with(None, tensor, start, out))
    }
}

#[cfg(target_os = "linux")]
fn read_if_cached(file: &File, offset: u64, out: &mut [u8]) -> bool {
    let buffer = libc::iovec { iov_base: out.as_mut_ptr().cast(), iov_len: out.len() };
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: the descriptor is open, and the one buffer is `out`.
    unsafe { libc::preadv2(descriptor, &buffer, 1, offset as libc::off_t, libc::RWF_NOWAIT) == out.len() as isize }
}

#[cfg(not(target_os = "linux"))]
fn read_if_cached(_: &File, _: u64, _: &mut [u8]) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_reads_take_over_from_those_that_are_refused() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/golden/flash-next-bf16");
        let checkpoint = Checkpoint::open(folder.as_ref()).unwrap();
        let tensors = || checkpoint.tensors().iter().filter(|tensor| tensor.bytes >= 32);
        let places: Vec<_> = tensors().map(|tensor| (tensor, tensor.bytes - 24)).collect();
        let last_bytes = |tensor| checkpoint.read_whole(tensor).unwrap().split_off(tensor.bytes as usize - 24);
        let expected: Vec<u8> = tensors().flat_map(last_bytes).collect();
        for refused_of_three in [0, 1, 3] {
            let mut out = vec![0; expected.len()];
            let attempt = |file: &File, at, out: &mut [u8]| at % 3 >= refused_of_three && read_if_cached(file, at, out);
            checkpoint.read_scattered_with(attempt, &places, &mut out).unwrap();
            assert!(out == expected);
        }
        let past_the_end = checkpoint.read_scattered(&places[..1], &mut [0; 25]).unwrap_err();
        assert!(past_the_end.0.contains("outside tensor"), "{past_the_end}");
    }
}
