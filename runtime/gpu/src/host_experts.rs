//! Where offloaded experts live: in pinned memory, in ordinary memory, or in the checkpoint's files.
//!
//! The device reads only the first kind. The others reach it through a small pinned buffer that the host fills.
//!
//! If memory holds fewer than all experts, the pinned places change hands. An expert that leaves the cache is written
//! back over the copy of one that is cached. Only if there is no such copy does the coldest expert lose its place, and
//! the files then stand in for it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;
use sinter_codegen::Bank;
use sinter_cpu::Crew;
use sinter_device::{Buffer, Device, Transfer};
use sinter_engine::{EngineError, size};
use sinter_weights::Model;

use crate::expert_memory::{Memory, allocate_and_fill, bounce_bytes, check_headroom};
use crate::size_classes::{class_of, in_turn, largest_expert_bytes};

/// An expert is read or copied in pieces of this size, which keeps every thread and a disk's queue busy.
const PIECE_BYTES: usize = 256 << 10;

/// The first banks share some pinned places. The others are whole in ordinary memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PlacementCounts {
    pub pinned_banks: usize,
    pub pinned_experts: usize,
    /// The next GPU may need a bounce buffer too.
    pub has_next_stage: bool,
}

/// Room for one expert: in a bank's memory, or with the index after the last bank's, in the bounce buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    memory: usize,
    offset: usize,
    bytes: usize,
}

#[derive(Clone, Copy, Default)]
struct Expert {
    bank: usize,
    class: usize,
    home: Option<Place>,
    is_cached: bool,
    /// A reading of `HostExpertStore::clock`.
    used_at: u64,
}

/// The experts of a size class whose places can change hands, each as `(used_at, expert)`.
#[derive(Clone, Default)]
struct Class {
    /// Those that are not cached, and those that are.
    holders: [BTreeSet<(u64, usize)>; 2],
    free: Vec<Place>,
}

pub struct HostExpertStore {
    model: Model,
    pub banks: Vec<Bank>,
    memories: Vec<Memory>,
    experts: Vec<Expert>,
    /// Empty if every expert is in memory.
    classes: Vec<Class>,
    clock: u64,
    /// Experts that were used after this keep their places.
    request_began: u64,
    /// Those whose homes this request was to fill.
    doubtful: Vec<usize>,
    /// The places of the bounce buffer are taken in turn.
    bounce_places: usize,
    next_bounce: usize,
    pub counts: Arc<HostCounts>,
}

/// Read without the store's lock, which a stalled disk can keep for long.
#[derive(Default)]
pub struct HostCounts {
    pub disk_reads: AtomicU64,
    pub write_backs: AtomicU64,
}

/// Joins a copy to the last one if it carries on from it.
pub fn add_transfer(transfers: &mut Vec<Transfer>, transfer: Transfer) {
    let joined = transfers.last().and_then(|last| last.to.join(transfer.to).zip(last.from.join(transfer.from)));
    match joined.zip(transfers.last_mut()) {
        Some(((to, from), last)) => *last = Transfer { to, from },
        None => transfers.push(transfer),
    }
}

impl HostExpertStore {
    /// `fill` gets each bank's memory as soon as it is pinned, and must write the bank's last experts there, since the
    /// cache starts with the first.
    pub fn new(
        device: &dyn Device,
        model: &Model,
        banks: &[Bank],
        counts: PlacementCounts,
        fill: impl FnOnce(Receiver<&mut [u8]>) -> Result<(), EngineError>,
    ) -> Result<Self, EngineError> {
        let mut held = Vec::from_iter(banks.iter().map(|bank| bank.experts));
        held[..counts.pinned_banks].fill(0);
        in_turn(&banks[..counts.pinned_banks]).take(counts.pinned_experts).for_each(|(bank, _)| held[bank] += 1);
        let is_whole = held.iter().zip(banks).all(|(&held, bank)| held == bank.experts);
        let bytes = |bank: usize| held[bank] * banks[bank].expert_bytes;
        let sizes = Vec::from_iter((0..banks.len()).map(bytes));
        let (mut memories, mut refusal) = allocate_and_fill(device, &sizes, counts.pinned_banks, fill)?;
        let mut pinned = memories.iter().take_while(|own| matches!(own, Memory::Pinned(_))).count();
        // Banks give way, the last one first, until there is room for the bounce buffer and for what comes later.
        while pinned > 0 {
            let bounce_buffers = usize::from(!is_whole || pinned < banks.len()) + usize::from(counts.has_next_stage);
            let Err(error) = check_headroom(device, banks, bounce_buffers) else { break };
            refusal.get_or_insert(error);
            pinned -= 1;
            memories[pinned] = Memory::Pageable(memories[pinned].bytes().to_vec());
        }
        if let Some(error) = refusal {
            let staged = size(sizes[pinned..counts.pinned_banks].iter().sum::<usize>() as u64);
            tracing::warn!("{error}: {staged} of experts stay unpinned, and are staged through a small buffer");
        }
        let bounces = !is_whole || pinned < banks.len();
        memories
            .extend(bounces.then(|| device.alloc_host(bounce_bytes(banks) as u64)).transpose()?.map(Memory::Pinned));
        let mut store = HostExpertStore {
            model: model.clone(),
            banks: banks.to_vec(),
            memories,
            experts: Vec::new(),
            classes: vec![Class::default(); if is_whole { 0 } else { banks.len() }],
            clock: 0,
            request_began: 0,
            doubtful: Vec::new(),
            bounce_places: bounce_bytes(banks) / largest_expert_bytes(banks),
            next_bounce: 0,
            counts: Arc::default(),
        };
        for (bank, &Bank { experts, expert_bytes: bytes, .. }) in banks.iter().enumerate() {
            let class = class_of(banks, bank);
            for expert in 0..experts {
                let place = |index: usize| Place { memory: bank, offset: index * bytes, bytes };
                let (home, at) = ((expert + held[bank]).checked_sub(experts).map(place), store.experts.len());
                store.experts.push(Expert { bank, class, ..Expert::default() });
                store.update(at, |own| own.home = home);
            }
        }
        Ok(store)
    }

    pub fn are_all_pinned(&self) -> bool {
        self.memories.len() == self.banks.len()
    }

    /// By expert: a pinned copy that never moves, or 0.
    pub fn fixed_addresses(&self) -> Vec<u64> {
        let fixed = |own: &Expert| own.home.filter(|_| self.classes.is_empty()).and_then(|home| self.buffer(home));
        self.experts.iter().map(|own| fixed(own).map_or(0, Buffer::address)).collect()
    }

    pub fn home(&self, expert: usize) -> Option<Place> {
        self.experts[expert].home
    }

    pub fn pinned_home(&self, expert: usize) -> Option<Buffer> {
        self.buffer(self.home(expert)?)
    }

    /// A place as the device sees it, if it is pinned.
    pub fn buffer(&self, Place { memory, offset, bytes }: Place) -> Option<Buffer> {
        if let Memory::Pinned(all) = &self.memories[memory] { Some(all.buffer().part(offset, bytes)) } else { None }
    }

    pub fn bytes(&self, Place { memory, offset, bytes }: Place) -> &[u8] {
        &self.memories[memory].bytes()[offset..][..bytes]
    }

    /// Changes an expert, and counts it as used.
    fn update(&mut self, expert: usize, change: impl FnOnce(&mut Expert)) {
        let own = &mut self.experts[expert];
        let Some(class) = self.classes.get_mut(own.class) else { return change(own) };
        class.holders[usize::from(own.is_cached)].remove(&(own.used_at, expert));
        change(own);
        self.clock += 1;
        own.used_at = self.clock;
        if own.home.is_some_and(|home| matches!(self.memories[home.memory], Memory::Pinned(_))) {
            class.holders[usize::from(own.is_cached)].insert((own.used_at, expert));
        }
    }

    /// Earlier requests have ended.
    pub fn begin_request(&mut self) {
        self.request_began = self.clock;
        self.doubtful.clear();
    }

    /// Finds where an expert is, and keeps it there until the next request.
    pub fn hold(&mut self, expert: usize) -> Option<Place> {
        if !self.classes.is_empty() {
            self.update(expert, |_| {});
        }
        self.experts[expert].home
    }

    /// Gives an expert without a home the place that is least missed, unless this request uses them all.
    fn give_home(&mut self, expert: usize) -> Option<Place> {
        let class = self.classes.get_mut(self.experts[expert].class)?;
        let mut holders =
            class.holders.iter().rev().filter_map(|set| set.first().filter(|own| own.0 <= self.request_began));
        let home = match class.free.pop() {
            Some(place) => place,
            None => {
                let loser = holders.next()?.1;
                let home = self.experts[loser].home;
                self.update(loser, |own| own.home = None);
                home?
            }
        };
        self.update(expert, |own| own.home = Some(home));
        Some(home)
    }

    /// The place into which to read an expert that is only in the files.
    pub fn make_room(&mut self, expert: usize) -> Place {
        self.doubtful.push(expert);
        self.give_home(expert).unwrap_or_else(|| self.bounce_place(expert))
    }

    pub fn bounce_place(&mut self, expert: usize) -> Place {
        let (index, bytes) = (self.next_bounce, self.banks[self.experts[expert].bank].expert_bytes);
        self.next_bounce = (index + 1) % self.bounce_places;
        Place { memory: self.banks.len(), offset: index * largest_expert_bytes(&self.banks), bytes }
    }

    /// Notes that an expert comes from `source` into the slot of `evicted` before the next request. Returns where the
    /// slot's contents have to go first.
    pub fn exchange(&mut self, (expert, source): (usize, Place), evicted: Option<usize>) -> Option<Buffer> {
        if self.classes.is_empty() {
            return None;
        }
        self.update(expert, |own| own.is_cached = true);
        let evicted = evicted?;
        // A kernel can swap the two as it goes.
        if self.home(evicted).is_none() && self.home(expert) == Some(source) {
            self.update(expert, |own| own.home = None);
            self.classes[self.experts[expert].class].free.push(source);
        }
        self.evict(evicted).inspect(|_| self.doubtful.push(evicted))
    }

    /// Notes that an expert leaves the cache. Returns where it has to be written back, if anywhere.
    pub fn evict(&mut self, expert: usize) -> Option<Buffer> {
        self.update(expert, |own| own.is_cached = false);
        let home = self.home(expert).is_none().then(|| self.give_home(expert))??;
        self.counts.write_backs.fetch_add(1, Relaxed);
        self.buffer(home)
    }

    /// Forgets the homes that the last request may have left unfilled.
    pub fn forget_doubtful(&mut self) {
        for expert in std::mem::take(&mut self.doubtful) {
            let Expert { home, class, .. } = self.experts[expert];
            self.update(expert, |own| own.home = None);
            self.classes[class].free.extend(home);
        }
    }

    pub fn set_cached(&mut self, is_cached: impl Fn(usize) -> bool) {
        for expert in 0..self.experts.len() {
            if self.experts[expert].is_cached != is_cached(expert) {
                self.update(expert, |own| own.is_cached = !own.is_cached);
            }
        }
    }

    /// Fills each place with its expert, from that one's home if it has another, and else from the files. The places
    /// differ, and the device is not using them.
    pub fn fill(&mut self, wanted: &[(usize, Place)], crew: Option<&Crew>) -> Result<(), EngineError> {
        let starts = Vec::from_iter(self.memories.iter_mut().map(|memory| memory.bytes_mut().as_mut_ptr()));
        let mut pieces = Vec::new();
        for &(expert, place) in wanted {
            let Expert { bank, home, .. } = self.experts[expert];
            let (bank, home) = (&self.banks[bank], home.filter(|&home| home != place));
            self.counts.disk_reads.fetch_add(u64::from(home.is_none()), Relaxed);
            for (matrix, layout, offset) in &bank.matrices {
                for part in layout.parts(PIECE_BYTES) {
                    let at = |own: Place| starts[own.memory].wrapping_add(own.offset + offset + part.start);
                    // SAFETY: places lie within their memories. Those that are filled differ from each other and from
                    // the homes that are read, and `self` is borrowed until the pieces are gone.
                    let (to, from) = unsafe {
                        let from = home.map(|home| std::slice::from_raw_parts(at(home), part.len()));
                        (std::slice::from_raw_parts_mut(at(place), part.len()), from)
                    };
                    pieces.push((Mutex::new(to), from, (*matrix, expert - bank.first_expert, layout, part.start)));
                }
            }
        }
        let (weights, failure) = (&self.model.weights, Mutex::new(Ok(())));
        let fill = |at: usize| {
            let (ref to, from, (matrix, expert, layout, start)) = pieces[at];
            let to = &mut **to.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(from) = from {
                return to.copy_from_slice(from);
            }
            let read =
                layout.pack_part(&|plane, rows, out| weights.read_plane(matrix, expert, plane, rows, out), start, to);
            if let Err(error) = read {
                *failure.lock().unwrap_or_else(PoisonError::into_inner) = Err(EngineError(error.0));
            }
        };
        match crew {
            Some(crew) => crew.run(pieces.len(), &|_, run| run.for_each(fill))?,
            None => (0..pieces.len()).into_par_iter().for_each(fill),
        }
        failure.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    /// Enqueues copies of experts, each to its place on the device. Half of the bounce buffer is filled while the other
    /// half crosses.
    pub fn bring(&mut self, device: &dyn Device, wanted: &[(usize, Buffer)]) -> Result<(), EngineError> {
        let copy = |transfers: &[Transfer]| device.start_transfers(0, transfers).and(device.await_transfers(0));
        let (mut transfers, mut staged) = (Vec::new(), Vec::new());
        for &(expert, to) in wanted {
            match self.pinned_home(expert) {
                Some(from) => add_transfer(&mut transfers, Transfer { to, from }),
                None => staged.push((expert, to)),
            }
        }
        if !staged.is_empty() {
            device.synchronize()?;
        }
        copy(&transfers)?;
        for batch in staged.chunks(self.bounce_places / 2) {
            let places = Vec::from_iter(batch.iter().map(|&(expert, _)| (expert, self.bounce_place(expert))));
            self.fill(&places, None)?;
            device.synchronize()?;
            let transfer = |(&(_, to), &(_, place))| Some(Transfer { to, from: self.buffer(place)? });
            copy(&Vec::from_iter(batch.iter().zip(&places).filter_map(transfer)))?;
        }
        Ok(())
    }
}
