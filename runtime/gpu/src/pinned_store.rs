//! The prefix cache's store as one pinned allocation for each stage, so that its copies are queued like any other
//! command.
//!
//! Each state has a part of its own, `[slot][bytes]`. Neighbouring pages in neighbouring slots then move in one copy.

use std::sync::Arc;

use sinter_codegen::State;
use sinter_device::{Buffer, Device, HostMemory};
use sinter_engine::{Direction, EngineError, Limits, StateCopies, Store, StoreSize};

use crate::loaded::Loaded;

/// One state of one stage. Both sides are tables whose entries have `bytes` each.
struct Part {
    stage: usize,
    on_device: Buffer,
    on_host: Buffer,
    bytes: usize,
}

pub struct PinnedStore {
    size: StoreSize,
    limits: Limits,
    fixed: Vec<Part>,
    paged: Vec<Part>,
    /// By stage.
    _memories: Vec<HostMemory>,
    devices: Vec<Arc<dyn Device>>,
}

impl PinnedStore {
    /// Takes less if the system will not pin `bytes`, and gives `None` if that would hold nothing.
    pub fn open(stages: &[&Loaded], mut bytes: usize) -> Option<Box<dyn Store>> {
        let limits = stages[0].limits;
        let bytes_for = |stage: &Loaded, snapshots: usize, pages: usize| {
            let each = stage.program.states.iter().map(|state| match *state {
                State::PerSequence { bytes } => snapshots * bytes,
                State::PerPage { bytes } => pages * bytes,
            });
            each.sum::<usize>()
        };
        let in_all = |snapshots, pages| stages.iter().map(|stage| bytes_for(stage, snapshots, pages)).sum();
        let (size, memories) = loop {
            let size = StoreSize::within(bytes, in_all(1, 0), in_all(0, 1), limits.pages);
            if size.bytes() == 0 {
                return None;
            }
            let pin = |own: &&Loaded| own.device.alloc_host(bytes_for(own, size.snapshots, size.pages).max(1) as u64);
            match stages.iter().map(pin).collect::<Result<Vec<_>, _>>() {
                Ok(memories) => break (size, memories),
                Err(error) => tracing::warn!("the prefix cache tries half as much memory: {error}"),
            }
            bytes = size.bytes() / 2;
        };
        let (mut fixed, mut paged) = (Vec::new(), Vec::new());
        for (stage, (loaded, memory)) in stages.iter().zip(&memories).enumerate() {
            let mut rest = memory.buffer();
            for (state, &on_device) in loaded.program.states.iter().zip(&loaded.memory.states) {
                let (parts, bytes, slots) = match *state {
                    State::PerSequence { bytes } => (&mut fixed, bytes, size.snapshots),
                    State::PerPage { bytes } => (&mut paged, bytes, size.pages),
                };
                parts.push(Part { stage, on_device, on_host: rest.slice(..slots * bytes), bytes });
                rest = rest.slice(slots * bytes..);
            }
        }
        let devices = stages.iter().map(|stage| stage.device.clone()).collect();
        Some(Box::new(PinnedStore { size, limits, fixed, paged, _memories: memories, devices }))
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
            let on_device = part.on_device.part(first as usize * part.bytes, count * part.bytes);
            let on_host = part.on_host.part(slot as usize * part.bytes, count * part.bytes);
            let (to, from) = if direction == Direction::ToStore { (on_host, on_device) } else { (on_device, on_host) };
            self.devices[part.stage].copy(to, from)?;
        }
        Ok(())
    }

    /// Waits for the copies that are queued.
    fn read(&self, parts: &[Part], slot: u32) -> Result<Vec<u8>, EngineError> {
        let (mut bytes, mut offset) = (vec![0; parts.iter().map(|part| part.bytes).sum()], 0);
        for part in parts {
            let from = part.on_host.entry(slot as usize, part.bytes);
            self.devices[part.stage].download(&mut bytes[offset..][..part.bytes], from)?;
            offset += part.bytes;
        }
        Ok(bytes)
    }
}

impl Store for PinnedStore {
    fn size(&self) -> StoreSize {
        self.size
    }

    fn copy_snapshot(
        &mut self,
        _: &mut dyn StateCopies,
        direction: Direction,
        sequence: usize,
        slot: u32,
    ) -> Result<(), EngineError> {
        if sequence >= self.limits.sequences || slot as usize >= self.size.snapshots {
            return Err(EngineError(format!("there is no sequence {sequence}, or no snapshot slot {slot}")));
        }
        self.copy(&self.fixed, direction, (sequence as u32, slot), 1)
    }

    fn copy_pages(
        &mut self,
        _: &mut dyn StateCopies,
        direction: Direction,
        pairs: &[(u32, u32)],
    ) -> Result<(), EngineError> {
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

    fn read_snapshot(&self, slot: u32) -> Result<Vec<u8>, EngineError> {
        self.read(&self.fixed, slot)
    }

    fn read_page(&self, slot: u32) -> Result<Vec<u8>, EngineError> {
        self.read(&self.paged, slot)
    }
}

impl Drop for PinnedStore {
    fn drop(&mut self) {
        // Queued copies still name the memory.
        self.devices.iter().for_each(|device| _ = device.synchronize());
    }
}
