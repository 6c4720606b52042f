//! The prefix cache's store as one pinned allocation, so that its copies are queued like any other command.
//!
//! Each state has a part of its own, `[slot][bytes]`. Neighbouring pages in neighbouring slots then move in one copy.

use std::sync::Arc;

use sinter_codegen::State;
use sinter_device::{Device, HostMemory};

use super::GpuExecutor;
use crate::{Direction, EngineError, Executor, Limits, Store, StoreSize};

/// The store holds at most this many times the executor's pages.
const MOST_POOLS: usize = 8;

struct Part {
    on_device: u64,
    on_host: u64,
    bytes: u64,
}

pub struct PinnedStore {
    size: StoreSize,
    limits: Limits,
    fixed: Vec<Part>,
    paged: Vec<Part>,
    _memory: HostMemory,
    device: Arc<dyn Device>,
}

impl PinnedStore {
    /// Takes less if the system will not pin `bytes`, and gives `None` if that would hold nothing.
    pub fn open(executor: &GpuExecutor, mut bytes: usize) -> Option<PinnedStore> {
        let (mut snapshot_bytes, mut page_bytes) = (0, 0);
        for state in &executor.program.states {
            match *state {
                State::PerSequence { bytes } => snapshot_bytes += bytes,
                State::PerPage { bytes } => page_bytes += bytes,
            }
        }
        let (size, memory) = loop {
            let size = StoreSize::within(bytes, snapshot_bytes, page_bytes, MOST_POOLS * executor.limits.pages);
            if size.bytes() == 0 {
                return None;
            }
            match executor.device.alloc_host(size.bytes() as u64) {
                Ok(memory) => break (size, memory),
                Err(error) => tracing::warn!("the prefix cache tries half as much memory: {error}"),
            }
            bytes = size.bytes() / 2;
        };
        let (mut fixed, mut paged, mut on_host) = (Vec::new(), Vec::new(), memory.address());
        for (state, &on_device) in executor.program.states.iter().zip(&executor.memory.states) {
            let (parts, bytes, slots) = match *state {
                State::PerSequence { bytes } => (&mut fixed, bytes, size.snapshots),
                State::PerPage { bytes } => (&mut paged, bytes, size.pages),
            };
            parts.push(Part { on_device, on_host, bytes: bytes as u64 });
            on_host += (slots * bytes) as u64;
        }
        let (limits, device) = (executor.limits, executor.device.clone());
        Some(PinnedStore { size, limits, fixed, paged, _memory: memory, device })
    }

    /// Copies `count` neighbouring sequences or pages.
    fn copy(
        &self,
        parts: &[Part],
        direction: Direction,
        (first, slot): (u32, u32),
        count: usize,
    ) -> Result<(), EngineError> {
        for part in parts {
            let on_device = part.on_device + u64::from(first) * part.bytes;
            let on_host = part.on_host + u64::from(slot) * part.bytes;
            let (to, from) = if direction == Direction::ToStore { (on_host, on_device) } else { (on_device, on_host) };
            self.device.copy(to, from, count as u64 * part.bytes)?;
        }
        Ok(())
    }
}

impl Store for PinnedStore {
    fn size(&self) -> StoreSize {
        self.size
    }

    fn copy_snapshot(
        &mut self,
        _: &mut dyn Executor,
        direction: Direction,
        sequence: usize,
        slot: u32,
    ) -> Result<(), EngineError> {
        if sequence >= self.limits.sequences || slot as usize >= self.size.snapshots {
            return Err(EngineError(format!("there is no sequence {sequence}, or no snapshot slot {slot}")));
        }
        self.copy(&self.fixed, direction, (sequence as u32, slot), 1)
    }

    fn copy_pages(&mut self, direction: Direction, pairs: &[(u32, u32)]) -> Result<(), EngineError> {
        let mut pairs = pairs.to_vec();
        pairs.sort_unstable();
        let exists =
            |&(page, slot): &(u32, u32)| (page as usize) < self.limits.pages && (slot as usize) < self.size.pages;
        if let Some((page, slot)) = pairs.iter().find(|pair| !exists(pair)) {
            return Err(EngineError(format!("there is no page {page}, or no page slot {slot}")));
        }
        let mut runs = pairs.chunk_by(|before, after| (before.0 + 1, before.1 + 1) == *after);
        runs.try_for_each(|run| self.copy(&self.paged, direction, run[0], run.len()))
    }
}

impl Drop for PinnedStore {
    fn drop(&mut self) {
        // Queued copies still name the memory.
        _ = self.device.synchronize();
    }
}
