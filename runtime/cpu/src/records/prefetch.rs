//! Asks for a range of weights ahead of the kernel that reads it.
//!
//! One core reads a third faster from four pages at once than from one (measured on a Sapphire Rapids server), since the
//! hardware then follows four streams. That needs a lead of four pages, which only a long range repays.

use crate::simd::{Line, prefetch};

const STREAMS: usize = 4;
const PAGE_BYTES: usize = 4096;
const LONG_RANGE_BYTES: usize = 40 << 10;
/// Covers memory's latency at one core's rate.
const LATENCY_BYTES: usize = 2048;
/// About as many as a core's prefetcher follows.
const OPENED_PAGES: usize = 32;

/// Asks for one line of each of the first pages, so that their addresses are all translated at once.
pub(super) fn open_pages(bytes: &[u8]) {
    bytes.chunks(PAGE_BYTES).take(OPENED_PAGES).for_each(|page| prefetch(page.as_ptr()));
}

/// Its positions count from the start of the range's first page.
#[derive(Clone, Copy)]
pub(crate) struct Prefetcher {
    base: *const u8,
    asked: usize,
    due: usize,
    /// The range's last byte, and the position after its last window of `STREAMS` strides.
    last: usize,
    end: usize,
    stride: usize,
}

impl Prefetcher {
    /// Starts on `bytes`, which are read in blocks of `block_bytes`, each in any order.
    pub(super) fn start(bytes: &[u8], block_bytes: usize) -> Prefetcher {
        let stride = if bytes.len() >= LONG_RANGE_BYTES { PAGE_BYTES } else { size_of::<Line>() };
        let skipped = bytes.as_ptr().addr() % stride;
        let (base, len) = (bytes.as_ptr().wrapping_sub(skipped), skipped + bytes.len());
        let end = len.next_multiple_of(STREAMS * stride);
        let mut prefetcher = Prefetcher { base, asked: 0, due: skipped, last: len.saturating_sub(1), end, stride };
        prefetcher.advance(block_bytes + LATENCY_BYTES + (STREAMS - 1) * stride);
        prefetcher
    }

    #[inline(always)]
    pub(super) fn advance(&mut self, bytes: usize) {
        self.due = self.end.min(self.due + bytes);
        while self.asked < self.due {
            let in_window = self.asked & (STREAMS * self.stride - 1);
            let first = self.asked - in_window + in_window / STREAMS;
            for stream in 0..STREAMS {
                prefetch(self.base.wrapping_add(self.last.min(first + stream * self.stride)));
            }
            self.asked += STREAMS * size_of::<Line>();
        }
    }
}
