//! Which pages, or slots of the store, are free. A page may have several holders, and be in the prefix cache as well.

use std::collections::BTreeSet;

pub(super) struct Pages {
    holders: Vec<u32>,
    cached: Vec<bool>,
    held: usize,
    /// The lowest goes first, so that neighbours in a sequence tend to be neighbours in memory.
    free: BTreeSet<u32>,
}

impl Pages {
    pub fn new(pages: usize) -> Pages {
        Pages { holders: vec![0; pages], cached: vec![false; pages], held: 0, free: (0..pages as u32).collect() }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn is_held(&self, page: u32) -> bool {
        self.holders[page as usize] > 0
    }

    pub fn allocate(&mut self) -> Option<u32> {
        self.free.pop_first().map(|page| self.hold(page))
    }

    pub fn hold(&mut self, page: u32) -> u32 {
        self.held += usize::from(!self.is_held(page));
        self.holders[page as usize] += 1;
        page
    }

    pub fn release(&mut self, pages: impl IntoIterator<Item = u32>) {
        for page in pages {
            self.holders[page as usize] -= 1;
            self.held -= usize::from(!self.is_held(page));
            self.set_cached(page, self.cached[page as usize]);
        }
    }

    pub fn set_cached(&mut self, page: u32, cached: bool) {
        self.cached[page as usize] = cached;
        if !cached && !self.is_held(page) {
            self.free.insert(page);
        }
    }
}
