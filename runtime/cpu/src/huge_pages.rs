//! Memory for weights. A core that streams them through pages of 4 KiB loses a tenth of its rate to the page tables.

use std::ops::{Deref, DerefMut};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Zeroed bytes from the start of a huge page. They take memory as they are written.
pub(crate) struct HugePages {
    bytes: Vec<u8>,
    start: usize,
}

impl HugePages {
    pub fn new(len: usize) -> HugePages {
        let mut bytes = vec![0u8; len + HUGE_PAGE_BYTES];
        let start = bytes.as_ptr().addr().wrapping_neg() % HUGE_PAGE_BYTES;
        bytes.truncate(start + len);
        // SAFETY: the range is the vector's own, and the advice changes none of its bytes. A refusal costs only speed.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(bytes[start..].as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE);
        }
        HugePages { bytes, start }
    }
}

impl Deref for HugePages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl DerefMut for HugePages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }
}
