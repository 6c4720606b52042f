//! Prefixes that a later request can resume from: their tokens, their pages and a snapshot of the fixed-size state.
//!
//! An entry with a snapshot resumes only at its end. A graph with no fixed-size state has empty snapshots, and resumes
//! at any token.

use std::collections::VecDeque;
use std::sync::Arc;

use super::pages::Pages;

/// Bounds the cost of a search, which compares the prompt with every entry.
const MAX_ENTRIES: usize = 256;

struct Entry {
    tokens: Vec<u32>,
    pages: Vec<u32>,
    snapshot: Arc<Vec<u8>>,
}

impl Entry {
    fn resumable_tokens(&self, tokens: &[u32]) -> usize {
        let shared = self.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        if shared == self.tokens.len() || self.snapshot.is_empty() { shared } else { 0 }
    }
}

/// The caller holds a share of `pages`, whose last may be partly filled.
pub(super) struct Hit {
    pub tokens: usize,
    pub pages: Vec<u32>,
    pub snapshot: Arc<Vec<u8>>,
}

pub(super) struct PrefixCache {
    /// Least recently used first.
    entries: VecDeque<Entry>,
    budget_bytes: usize,
    page_tokens: usize,
}

impl PrefixCache {
    pub fn new(budget_bytes: usize, page_tokens: usize) -> PrefixCache {
        PrefixCache { entries: VecDeque::new(), budget_bytes, page_tokens }
    }

    pub fn snapshot_bytes(&self) -> usize {
        self.entries.iter().map(|entry| entry.snapshot.len()).sum()
    }

    /// The longest prefix of `tokens` that can be resumed.
    pub fn find(&mut self, tokens: &[u32], pages: &mut Pages) -> Option<Hit> {
        let lengths = self.entries.iter().map(|entry| entry.resumable_tokens(tokens));
        let (index, length) = lengths.enumerate().max_by_key(|&(_, length)| length).filter(|best| best.1 > 0)?;
        let entry = self.entries.remove(index)?;
        let shared = pages.share(&entry.pages[..length.div_ceil(self.page_tokens)]);
        let hit = Hit { tokens: length, pages: shared, snapshot: entry.snapshot.clone() };
        // Borrowing a few tokens, such as a template's opening, must not keep a long entry alive.
        let place = if 2 * length >= entry.tokens.len() { self.entries.len() } else { index };
        self.entries.insert(place, entry);
        Some(hit)
    }

    /// Counts as a use of the entry for exactly these tokens, if there is one.
    pub fn refresh(&mut self, tokens: &[u32]) {
        let index = self.entries.iter().position(|entry| entry.tokens == tokens);
        if let Some(entry) = index.and_then(|index| self.entries.remove(index)) {
            self.entries.push_back(entry);
        }
    }

    pub fn holds(&self, tokens: &[u32]) -> bool {
        self.entries.iter().any(|entry| entry.resumable_tokens(tokens) == tokens.len())
    }

    pub fn insert(&mut self, tokens: &[u32], held: &[u32], snapshot: Vec<u8>, pages: &mut Pages) {
        if snapshot.len() > self.budget_bytes {
            return;
        }
        if snapshot.is_empty() {
            while let Some(index) = self.entries.iter().position(|entry| tokens.starts_with(&entry.tokens)) {
                pages.release(self.entries.remove(index).map(|entry| entry.pages).unwrap_or_default());
            }
        }
        let shared = pages.share(&held[..tokens.len().div_ceil(self.page_tokens)]);
        self.entries.push_back(Entry { tokens: tokens.to_vec(), pages: shared, snapshot: Arc::new(snapshot) });
        while self.entries.len() > MAX_ENTRIES || self.snapshot_bytes() > self.budget_bytes {
            self.evict(pages);
        }
    }

    /// Gives up the least recently used entry, or only its last page if it can be cut. False if there is none.
    pub fn shrink(&mut self, pages: &mut Pages) -> bool {
        match self.entries.front_mut() {
            None => return false,
            Some(entry) if entry.snapshot.is_empty() && entry.pages.len() > 1 => {
                pages.release(entry.pages.split_off(entry.pages.len() - 1));
                entry.tokens.truncate(entry.pages.len() * self.page_tokens);
            }
            Some(_) => self.evict(pages),
        }
        true
    }

    fn evict(&mut self, pages: &mut Pages) {
        if let Some(entry) = self.entries.pop_front() {
            pages.release(entry.pages);
        }
    }
}
