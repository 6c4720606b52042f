//! Hands out the executor's pages, and keeps those of earlier requests for later ones to resume from.
//!
//! A graph with fixed-size state resumes only at a snapshot, and any other at any token. When pages run short, the
//! least recently used move to the store, and when that is full too they are forgotten.

use std::cmp::Reverse;

use super::pages::Pages;
use super::prefix_tree::{Key, NodeId, Place, PrefixTree, Snapshot};
use crate::{Direction, EngineError, StateCopies, Store, StoreSize};

/// A prefix that can be resumed. It is valid until the cache changes.
#[derive(Clone, Copy)]
pub(super) struct Hit {
    pub tokens: usize,
    node: NodeId,
    snapshot_slot: Option<u32>,
}

pub(super) struct PrefixCache {
    pub pages: Pages,
    tree: PrefixTree,
    store: Box<dyn Store>,
    page_slots: Pages,
    snapshot_slots: Pages,
    page_tokens: usize,
    /// Counts the uses of the cache.
    clock: u64,
}

fn miscount() -> EngineError {
    EngineError("the scheduler lost count of its pages".into())
}

impl PrefixCache {
    pub fn new(store: Box<dyn Store>, pages: usize, page_tokens: usize) -> PrefixCache {
        let size = store.size();
        let (page_slots, snapshot_slots) = (Pages::new(size.pages), Pages::new(size.snapshots));
        let (pages, tree) = (Pages::new(pages), PrefixTree::default());
        PrefixCache { pages, tree, store, page_slots, snapshot_slots, page_tokens, clock: 0 }
    }

    pub fn needs_snapshots(&self) -> bool {
        self.store.size().snapshot_bytes > 0
    }

    /// The part of the store that is in use.
    pub fn stored(&self) -> StoreSize {
        #[cfg(test)]
        self.assert_no_slot_is_lost();
        StoreSize { snapshots: self.snapshot_slots.held(), pages: self.page_slots.held(), ..self.store.size() }
    }

    #[cfg(test)]
    fn assert_no_slot_is_lost(&self) {
        let spilled = self.tree.nodes().filter(|(_, node)| matches!(node.place, Place::Spilled { .. })).count();
        let snapshots = self.tree.nodes().map(|(_, node)| node.snapshots.len()).sum();
        assert_eq!((self.page_slots.held(), self.snapshot_slots.held()), (spilled, snapshots));
    }

    /// The longest prefix of `keys` that can be resumed, and the length of the longest that is known.
    pub fn find(&self, keys: &[Key]) -> (Option<Hit>, usize) {
        let along = self.tree.along(keys, self.page_tokens);
        let hit = |&(node, length): &(NodeId, usize)| {
            if !self.needs_snapshots() {
                return Some(Hit { tokens: length, node, snapshot_slot: None });
            }
            let reached = self.tree[node].snapshots.iter().filter(|snapshot| snapshot.tokens <= length);
            let last = reached.max_by_key(|snapshot| snapshot.tokens)?;
            Some(Hit { tokens: last.tokens, node, snapshot_slot: Some(last.slot) })
        };
        let known = along.iter().map(|&(_, length)| length).max().unwrap_or(0);
        (along.iter().filter_map(hit).max_by_key(|hit| hit.tokens), known)
    }

    /// Where each page of a hit is.
    pub fn places(&self, hit: Hit) -> Vec<Place> {
        self.tree.path(hit.node).into_iter().map(|id| self.tree[id].place).collect()
    }

    pub fn read_page(&self, state: &mut dyn StateCopies, place: Place) -> Result<Vec<u8>, EngineError> {
        match place {
            Place::Page(page) => state.read_page(page),
            Place::Spilled { slot } => self.store.read_page(slot),
        }
    }

    /// Empty for a graph with no fixed-size state.
    pub fn read_snapshot(&self, hit: Hit) -> Result<Vec<u8>, EngineError> {
        hit.snapshot_slot.map_or(Ok(Vec::new()), |slot| self.store.read_snapshot(slot))
    }

    /// Counts as a use of the snapshots at these lengths of `keys`.
    pub fn refresh(&mut self, keys: &[Key], lengths: &[usize]) {
        for (node, length) in self.tree.along(keys, self.page_tokens) {
            let reached = self.tree[node].snapshots.iter_mut().filter(|snapshot| snapshot.tokens <= length);
            reached.filter(|snapshot| lengths.contains(&snapshot.tokens)).for_each(|found| found.used = self.clock);
        }
    }

    /// Gives a sequence `count` pages, and the state of `hit`. Running sequences must leave that many pages.
    pub fn start(
        &mut self,
        state: &mut dyn StateCopies,
        sequence: usize,
        hit: Option<Hit>,
        count: usize,
    ) -> Result<Vec<u32>, EngineError> {
        self.clock += 1;
        let mut pages = match hit {
            Some(hit) => self.resume(state, sequence, hit, count)?,
            None => Vec::new(),
        };
        self.make_room(state, count - pages.len(), &[])?;
        while pages.len() < count {
            pages.push(self.pages.allocate().ok_or_else(miscount)?);
        }
        Ok(pages)
    }

    /// A free page, or `None` if running sequences hold them all.
    pub fn allocate(&mut self, state: &mut dyn StateCopies) -> Result<Option<u32>, EngineError> {
        self.make_room(state, 1, &[])?;
        Ok(self.pages.allocate())
    }

    /// Returns the pages that hold the hit. The last is the sequence's own if it is partly filled.
    fn resume(
        &mut self,
        state: &mut dyn StateCopies,
        sequence: usize,
        hit: Hit,
        count: usize,
    ) -> Result<Vec<u32>, EngineError> {
        if let Some(slot) = hit.snapshot_slot {
            self.store.copy_snapshot(state, Direction::FromStore, sequence, slot)?;
            let snapshots = &mut self.tree[hit.node].snapshots;
            snapshots.iter_mut().filter(|snapshot| snapshot.slot == slot).for_each(|found| found.used = self.clock);
        }
        let (path, whole) = (self.tree.path(hit.node), hit.tokens / self.page_tokens);
        path.iter().for_each(|&id| self.tree[id].used = self.clock);
        let in_place = path[..whole].iter().filter(|&&id| matches!(self.tree[id].place, Place::Page(_))).count();
        self.make_room(state, count - in_place, &path)?;
        let (mut pages, mut returning) = (Vec::new(), Vec::new());
        for (index, &id) in path.iter().enumerate() {
            pages.push(match self.tree[id].place {
                Place::Page(page) if index < whole => self.pages.hold(page),
                Place::Page(page) if self.pages.free() >= count - index => {
                    let copy = self.pages.allocate().ok_or_else(miscount)?;
                    state.copy_page(page, copy)?;
                    copy
                }
                // The sequence needs the whole KV cache, so no other is running and it can take the page over.
                Place::Page(page) => {
                    self.pages.hold(page);
                    self.release_subtree(id);
                    page
                }
                Place::Spilled { slot } => {
                    let page = self.pages.allocate().ok_or_else(miscount)?;
                    returning.push((page, slot));
                    if index < whole {
                        self.adopt(id, page);
                    }
                    page
                }
            });
        }
        self.store.copy_pages(state, Direction::FromStore, &returning)?;
        Ok(pages)
    }

    /// Adds a sequence that has computed `keys` into `pages`.
    pub fn insert(
        &mut self,
        state: &mut dyn StateCopies,
        sequence: usize,
        keys: &[Key],
        pages: &[u32],
    ) -> Result<(), EngineError> {
        if self.find(keys).0.is_some_and(|hit| hit.tokens == keys.len()) {
            self.refresh(keys, &[keys.len()]);
            return Ok(());
        }
        self.clock += 1;
        let slot = if self.needs_snapshots() { self.take_snapshot_slot() } else { None };
        if self.needs_snapshots() && slot.is_none() {
            return Ok(());
        }
        let mut last = None;
        for (keys, &page) in keys.chunks(self.page_tokens).zip(pages) {
            // No node is a prefix of its sibling, so at most one is extended, and no page is in two nodes.
            let continues = |&(id, shared): &(NodeId, usize)| shared == keys.len().min(self.tree[id].keys.len());
            let known = self.tree.overlapping(last, keys).find(continues);
            let id = match known {
                Some((id, shared)) if shared < self.tree[id].keys.len() => id,
                Some((id, _)) => {
                    self.tree[id].keys = keys.to_vec();
                    self.adopt(id, page);
                    id
                }
                None => {
                    self.pages.set_cached(page, true);
                    self.tree.add(last, keys, Place::Page(page))
                }
            };
            self.tree[id].used = self.clock;
            last = Some(id);
        }
        let (Some(last), Some(slot)) = (last, slot) else { return Ok(()) };
        self.tree[last].snapshots.push(Snapshot { tokens: keys.len(), slot, used: self.clock });
        self.store.copy_snapshot(state, Direction::ToStore, sequence, slot)
    }

    /// When none is free, the snapshot with the greatest age over the root of its length gives way. A long conversation
    /// thus outlasts many short side requests, and an abandoned one still goes in the end.
    fn take_snapshot_slot(&mut self) -> Option<u32> {
        if self.snapshot_slots.free() == 0 {
            let staleness = |snapshot: &Snapshot| (self.clock - snapshot.used) as f64 / (snapshot.tokens as f64).sqrt();
            let all = self.tree.nodes().flat_map(|(id, node)| node.snapshots.iter().map(move |found| (id, *found)));
            let (id, stalest) = all.max_by(|a, b| staleness(&a.1).total_cmp(&staleness(&b.1)))?;
            self.tree[id].snapshots.retain(|snapshot| snapshot.slot != stalest.slot);
            self.snapshot_slots.release([stalest.slot]);
            self.prune(Some(id), &[]);
        }
        self.snapshot_slots.allocate()
    }

    /// Frees `count` pages, or as many as no sequence holds. The nodes of `kept`, a path, stay where they are.
    fn make_room(&mut self, state: &mut dyn StateCopies, count: usize, kept: &[NodeId]) -> Result<(), EngineError> {
        if self.pages.free() >= count {
            return Ok(());
        }
        let mut order: Vec<_> = self.tree.nodes().map(|(id, node)| (node.used, Reverse(node.start), id)).collect();
        order.retain(|&(_, Reverse(start), id)| kept.get(start / self.page_tokens) != Some(&id));
        order.sort_unstable();
        for &(.., id) in &order {
            if self.pages.free() + self.page_slots.free() >= count {
                break;
            }
            match self.tree.get(id).map(|node| (node.place, node.parent)) {
                Some((Place::Page(page), _)) if self.pages.is_held(page) => {}
                Some((_, parent)) => {
                    self.release_subtree(id);
                    self.prune(parent, kept);
                }
                None => {}
            }
        }
        let idle_page = |&(.., id): &(_, _, NodeId)| match self.tree.get(id)?.place {
            Place::Page(page) if !self.pages.is_held(page) => Some((page, id)),
            _ => None,
        };
        let lacking = count.saturating_sub(self.pages.free()).min(self.page_slots.free());
        let mut leaving: Vec<_> = order.iter().filter_map(idle_page).take(lacking).collect();
        leaving.sort_unstable();
        let mut pairs = Vec::new();
        for (page, id) in leaving {
            let slot = self.page_slots.allocate().ok_or_else(miscount)?;
            self.tree[id].place = Place::Spilled { slot };
            self.pages.set_cached(page, false);
            pairs.push((page, slot));
        }
        self.store.copy_pages(state, Direction::ToStore, &pairs)
    }

    /// Forgets the pages, from `last` up, that lead to no snapshot.
    fn prune(&mut self, mut last: Option<NodeId>, kept: &[NodeId]) {
        while let Some(id) = last.filter(|&id| self.needs_snapshots() && kept.last() != Some(&id)) {
            if !self.tree[id].is_leaf() || !self.tree[id].snapshots.is_empty() {
                break;
            }
            last = self.tree[id].parent;
            self.release_subtree(id);
        }
    }

    /// Makes a node share a sequence's page, in place of its own copy.
    fn adopt(&mut self, id: NodeId, page: u32) {
        let before = std::mem::replace(&mut self.tree[id].place, Place::Page(page));
        self.release(before);
        self.pages.set_cached(page, true);
    }

    fn release_subtree(&mut self, id: NodeId) {
        for node in self.tree.remove(id) {
            self.release(node.place);
            self.snapshot_slots.release(node.snapshots.iter().map(|snapshot| snapshot.slot));
        }
    }

    fn release(&mut self, place: Place) {
        match place {
            Place::Page(page) => self.pages.set_cached(page, false),
            Place::Spilled { slot } => self.page_slots.release([slot]),
        }
    }
}
