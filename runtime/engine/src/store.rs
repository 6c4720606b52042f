//! Host memory in which the prefix cache keeps snapshots, and the pages that the executor has no room for.

use crate::EngineError;

/// More snapshots would only lengthen the cache's searches.
const MAX_SNAPSHOTS: usize = 256;
/// A store holds at most this many times the executor's pages.
const MAX_SPILL_FACTOR: usize = 8;

/// The host memory that an executor's plan leaves for the prefix cache.
#[derive(Clone, Copy, Debug)]
pub struct HostRoom {
    pub max_bytes: usize,
    /// What to take when no size is asked for.
    pub default_bytes: usize,
}

impl HostRoom {
    pub const UNLIMITED: HostRoom = HostRoom { max_bytes: usize::MAX, default_bytes: usize::MAX };
}

/// Copies of what carries a sequence from step to step, from which the prefix cache resumes it.
pub trait StateCopies {
    /// A sequence's fixed-size state. With the pages written so far, it resumes the sequence.
    fn snapshot(&mut self, sequence: usize) -> Result<Vec<u8>, EngineError>;

    fn restore(&mut self, sequence: usize, snapshot: &[u8]) -> Result<(), EngineError>;

    fn copy_page(&mut self, from: u32, to: u32) -> Result<(), EngineError>;

    fn read_page(&mut self, page: u32) -> Result<Vec<u8>, EngineError>;

    fn write_page(&mut self, page: u32, bytes: &[u8]) -> Result<(), EngineError>;

    /// A text that differs between executors whose copies do not mean the same, even if their sizes are equal.
    fn layout(&self) -> String;

    fn host_room(&self) -> HostRoom {
        HostRoom::UNLIMITED
    }

    /// A store of at most `bytes`, if the executor has a quicker one than the copies above make.
    fn open_store(&mut self, _bytes: usize) -> Option<Box<dyn Store>> {
        None
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoreSize {
    /// 0 for a graph with no fixed-size state.
    pub snapshot_bytes: usize,
    pub snapshots: usize,
    pub page_bytes: usize,
    pub pages: usize,
}

impl StoreSize {
    /// Pages get at most half of `bytes` if there are snapshots to keep.
    pub fn within(bytes: usize, snapshot_bytes: usize, page_bytes: usize, executor_pages: usize) -> StoreSize {
        let for_pages =
            if snapshot_bytes == 0 { bytes } else { bytes.saturating_sub(2 * snapshot_bytes).min(bytes / 2) };
        let pages = for_pages.checked_div(page_bytes).unwrap_or(0).min(MAX_SPILL_FACTOR * executor_pages);
        let snapshots = (bytes - pages * page_bytes).checked_div(snapshot_bytes).unwrap_or(0).min(MAX_SNAPSHOTS);
        StoreSize { snapshot_bytes, snapshots, page_bytes, pages }
    }

    pub fn bytes(&self) -> usize {
        self.snapshots * self.snapshot_bytes + self.pages * self.page_bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToStore,
    FromStore,
}

/// Numbered slots. Copies take effect in order with the executor's steps, but may not have ended when a call returns.
pub trait Store: Send {
    fn size(&self) -> StoreSize;

    fn copy_snapshot(
        &mut self,
        state: &mut dyn StateCopies,
        direction: Direction,
        sequence: usize,
        slot: u32,
    ) -> Result<(), EngineError>;

    /// Each pair is a page and a slot.
    fn copy_pages(
        &mut self,
        state: &mut dyn StateCopies,
        direction: Direction,
        pairs: &[(u32, u32)],
    ) -> Result<(), EngineError>;

    /// What `StateCopies::snapshot` gave when the slot was filled.
    fn read_snapshot(&self, slot: u32) -> Result<Vec<u8>, EngineError>;

    /// What `StateCopies::read_page` gave when the slot was filled.
    fn read_page(&self, slot: u32) -> Result<Vec<u8>, EngineError>;
}

/// A store in ordinary memory. A slot takes memory once it is used.
pub(crate) struct HeapStore {
    size: StoreSize,
    snapshots: Vec<Vec<u8>>,
    pages: Vec<Vec<u8>>,
}

impl HeapStore {
    pub fn new(size: StoreSize) -> HeapStore {
        HeapStore { size, snapshots: vec![Vec::new(); size.snapshots], pages: vec![Vec::new(); size.pages] }
    }

    pub fn within(bytes: usize, state: &mut dyn StateCopies, executor_pages: usize) -> Result<HeapStore, EngineError> {
        let (snapshot_bytes, page_bytes) = (state.snapshot(0)?.len(), state.read_page(0)?.len());
        Ok(HeapStore::new(StoreSize::within(bytes, snapshot_bytes, page_bytes, executor_pages)))
    }
}

impl Store for HeapStore {
    fn size(&self) -> StoreSize {
        self.size
    }

    fn copy_snapshot(
        &mut self,
        state: &mut dyn StateCopies,
        direction: Direction,
        sequence: usize,
        slot: u32,
    ) -> Result<(), EngineError> {
        let snapshot = &mut self.snapshots[slot as usize];
        match direction {
            Direction::ToStore => state.snapshot(sequence).map(|taken| *snapshot = taken),
            Direction::FromStore => state.restore(sequence, snapshot),
        }
    }

    fn copy_pages(
        &mut self,
        state: &mut dyn StateCopies,
        direction: Direction,
        pairs: &[(u32, u32)],
    ) -> Result<(), EngineError> {
        pairs.iter().try_for_each(|&(page, slot)| match direction {
            Direction::ToStore => state.read_page(page).map(|bytes| self.pages[slot as usize] = bytes),
            Direction::FromStore => state.write_page(page, &self.pages[slot as usize]),
        })
    }

    fn read_snapshot(&self, slot: u32) -> Result<Vec<u8>, EngineError> {
        Ok(self.snapshots[slot as usize].clone())
    }

    fn read_page(&self, slot: u32) -> Result<Vec<u8>, EngineError> {
        Ok(self.pages[slot as usize].clone())
    }
}
