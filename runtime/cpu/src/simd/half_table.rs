//! A table of 16-bit entries, for many look-ups at once.
//!
//! With VBMI it is searched in registers. Otherwise scalar loads read it, which on Zen 5 are faster than gathers.

use super::{Isa, Level};

/// What a permutation of two vectors of bytes chooses from.
const PART_ENTRIES: usize = 128;
/// A larger table takes longer to search than to read entry by entry.
const MAX_SEARCHED_PARTS: usize = 16;
const UNROLLED: usize = 16;

pub(crate) struct HalfTable {
    /// Each entry in the low half of a word, and in the high half.
    words: [Vec<u32>; 2],
    /// The low bytes of each part and its high bytes, or empty if the table is not searched.
    parts: Vec<[[u8; PART_ENTRIES]; 2]>,
}

impl HalfTable {
    pub fn new(isa: Isa, entries: &[u16]) -> HalfTable {
        let is_searched = isa.0 == Level::Avx512 && has_vbmi() && entries.len() <= MAX_SEARCHED_PARTS * PART_ENTRIES;
        let bytes = |part: &[u16]| {
            [0, 1].map(|byte| std::array::from_fn(|at| part.get(at).map_or(0, |entry| entry.to_le_bytes()[byte])))
        };
        let words = [0, 16].map(|up| entries.iter().map(|&entry| u32::from(entry) << up).collect());
        HalfTable { parts: entries.chunks(PART_ENTRIES).filter(|_| is_searched).map(bytes).collect(), words }
    }

    /// Each index becomes the entry that it numbers. The pairs are a multiple of `UNROLLED`, and aligned as words.
    ///
    /// # Safety
    /// The table has those entries.
    pub unsafe fn look_up(&self, mut indices: &mut [[u16; 2]]) {
        #[cfg(target_arch = "x86_64")]
        if !self.parts.is_empty() {
            let whole;
            (whole, indices) = indices.as_chunks_mut();
            // SAFETY: `new` saw that the processor has the instructions.
            whole.iter_mut().for_each(|indices| unsafe { search(&self.parts, indices) });
        }
        let [low, high] = self.words.each_ref().map(Vec::as_ptr);
        for pairs in indices.as_chunks_mut::<UNROLLED>().0 {
            for pair in pairs {
                // SAFETY: the caller provides the entries and the alignment.
                unsafe {
                    // Without volatile accesses, the compiler inserts each entry into a vector, which takes half as long again.
                    let index = |half: usize| usize::from(pair.as_ptr().add(half).read_volatile());
                    let entries = *low.add(index(0)) | *high.add(index(1));
                    pair.as_mut_ptr().cast::<u32>().write_volatile(entries);
                }
            }
        }
    }
}

fn has_vbmi() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::is_x86_feature_detected!("avx512vbmi");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Four vectors of indices at a time hide the latency of the permutations.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
fn search(parts: &[[[u8; PART_ENTRIES]; 2]], indices: &mut [[u16; 2]; 128]) {
    use std::arch::x86_64::*;
    // SAFETY: these are the same bytes, and any bits are valid in both.
    let pairs: [[__m512i; 2]; 4] = unsafe { std::mem::transmute(*indices) };
    let within = _mm512_set1_epi16(PART_ENTRIES as i16 - 1);
    let (mut found, mut wanted_parts) = (pairs, [within; 4]);
    for (at, [a, b]) in pairs.into_iter().enumerate() {
        found[at] = [_mm512_packus_epi16(_mm512_and_si512(a, within), _mm512_and_si512(b, within)); 2];
        wanted_parts[at] = _mm512_packus_epi16(_mm512_srli_epi16::<7>(a), _mm512_srli_epi16::<7>(b));
    }
    // Each part replaces the indices that fall in it.
    for (number, &part) in parts.iter().enumerate() {
        // SAFETY: as above.
        let part: [[__m512i; 2]; 2] = unsafe { std::mem::transmute(part) };
        for (found, wanted) in found.iter_mut().zip(wanted_parts) {
            let is_here = _mm512_cmpeq_epi8_mask(wanted, _mm512_set1_epi8(number as i8));
            for (bytes, [first, last]) in found.iter_mut().zip(part) {
                *bytes = _mm512_mask2_permutex2var_epi8(first, *bytes, is_here, last);
            }
        }
    }
    for [low, high] in &mut found {
        (*low, *high) = (_mm512_unpacklo_epi8(*low, *high), _mm512_unpackhi_epi8(*low, *high));
    }
    // SAFETY: as above.
    *indices = unsafe { std::mem::transmute::<[[__m512i; 2]; 4], [[u16; 2]; 128]>(found) };
}
