//! Sets up the `abi::ExpertCache`, which the device then manages, lends its memory to prefills, and repairs it after a
//! step that failed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sinter_codegen::abi::{self, CpuPick, ExpertCopy, SlotRange};
use sinter_codegen::{Bank, MAX_COPIES};
use sinter_device::{Buffer, Device, Transfer};
use sinter_engine::{EngineError, ExpertCounts};
use sinter_weights::Model;

use crate::allocation::{ALIGN, allocate, allocate_zeroed};
use crate::cpu_share::CpuShare;
use crate::host_experts::{HostCounts, HostExpertStore};
use crate::mailbox::Mailbox;
use crate::miss_server::{CpuSide, MissServer};
use crate::server_thread::ServerThread;
use crate::size_classes::{SlotLayout, bytes_of_slots, class_of, largest_expert_bytes};

/// An empty entry of `owner` or of `slot_of`.
const NONE: u32 = u32::MAX;

/// The cache's size, in slots.
#[derive(Clone, Copy, Debug)]
pub struct CacheSize {
    pub slots: usize,
    /// Further slots, of the largest size, that only a prefill uses. If it needs more, it borrows from the cache.
    pub staging: usize,
}

impl CacheSize {
    pub fn bytes(self, banks: &[Bank]) -> usize {
        bytes_of_slots(banks, self.slots) as usize + self.staging * largest_expert_bytes(banks)
    }
}

/// The end of the pool, lent to a prefill.
pub struct Loan {
    /// One for each lane.
    pub buffers: Vec<Buffer>,
    /// By expert: its slot, or else its pinned host copy, or else 0.
    pub addresses: Vec<u64>,
    pub is_absent: Vec<bool>,
}

pub struct ExpertCache {
    pub server: ServerThread,
    pub header: Buffer<abi::ExpertCache>,
    copies: Buffer<ExpertCopy>,
    pub addresses: Buffer<u64>,
    /// Stands in for `addresses` in a prefill.
    pub prefill_addresses: Buffer<u64>,
    /// As `abi::ExpertCache::stand_in`.
    pub stand_in: u64,
    pub are_all_pinned: bool,
    pub uses_cpu: bool,
    pub is_link_limited: bool,
    /// A step stopped half way, so some slots may not hold their experts.
    pub is_spoiled: bool,
    pub streamed_bytes: u64,
    pub prompt_cpu_experts: u64,
    host_counts: Arc<HostCounts>,
    slot_of: Buffer<u32>,
    owner: Buffer<u32>,
    last_used: Buffer<u32>,
    pool: Buffer,
    layout: SlotLayout,
    /// As `abi::ExpertCache::host_addresses`.
    host_addresses: Vec<u64>,
}

fn table<T: bytemuck::Pod>(device: &dyn Device, values: &[T]) -> Result<u64, EngineError> {
    let table = allocate(device, values.len())?;
    table.write(device, values)?;
    Ok(table.address())
}

impl ExpertCache {
    /// The memory of the slots, which `new` takes.
    pub fn allocate_pool(device: &dyn Device, banks: &[Bank], size: CacheSize) -> Result<Buffer, EngineError> {
        allocate(device, size.bytes(banks).max(largest_expert_bytes(banks)) + ALIGN)
    }

    /// Starts full, with an equal share of each bank: prefill uses the cache but never fills it.
    pub fn new(
        device: &dyn Device,
        model: &Model,
        (mut store, mailbox): (HostExpertStore, Mailbox),
        (size, pool): (CacheSize, Buffer),
        cpu: Option<CpuShare>,
    ) -> Result<ExpertCache, EngineError> {
        let banks = &store.banks.clone();
        let (layout, host_addresses) = (SlotLayout::new(banks, size.slots), store.fixed_addresses());
        let slots = Vec::from_iter(layout.places.iter().map(|place| pool.slice(place.clone())));
        let first = layout.first_owners.iter().map(|&owner| owner as usize).zip(slots.iter().copied());
        store.bring(device, &Vec::from_iter(first))?;
        let host_counts = store.counts.clone();
        host_counts.disk_reads.store(0, Relaxed);

        let experts = host_addresses.len();
        let (addresses, slot_of) = (allocate(device, experts)?, allocate(device, experts)?);
        let (owner, last_used) = (allocate(device, size.slots)?, allocate_zeroed(device, size.slots)?);
        let size_class = banks.iter().enumerate().flat_map(|(number, bank)| {
            let slots = &layout.classes[class_of(banks, number)];
            std::iter::repeat_n(SlotRange { first: slots.start as i32, end: slots.end as i32 }, bank.experts)
        });
        let picks = banks.iter().map(Bank::max_picks).max().unwrap_or(0);
        // The stand-in is readable for an expert's length, and is the address of no slot.
        let stand_in = pool.part(ALIGN / 2, largest_expert_bytes(banks)).address();
        let fields = abi::ExpertCache {
            addresses: addresses.address().into(),
            host_addresses: table(device, &host_addresses)?.into(),
            size_class: table(device, &Vec::from_iter(size_class))?.into(),
            slot_of: slot_of.address().into(),
            owner: owner.address().into(),
            last_used: last_used.address().into(),
            slot_addresses: table(device, &Vec::from_iter(slots.iter().map(|slot| slot.address())))?.into(),
            stand_in: stand_in.into(),
            cpu_picks: allocate::<CpuPick>(device, picks)?.address().into(),
            is_frozen: cpu.as_ref().is_some_and(|cpu| cpu.takes_all).into(),
            ..mailbox.header()
        };
        let shared: Buffer = allocate_zeroed(device, size_of_val(&fields) + MAX_COPIES * size_of::<ExpertCopy>())?;
        let (header, are_all_pinned, uses_cpu) = (shared.cast().slice(..1), store.are_all_pinned(), cpu.is_some());
        let cpu = cpu.map(|share| CpuSide::new(model, &store, share)).transpose()?;
        let server = MissServer::new(store, mailbox, cpu);
        let (cpu_cost, trip_bytes) = (server.cpu_cost(), server.trip_bytes());
        header.write(device, &[abi::ExpertCache { cpu_cost, trip_bytes, ..fields }])?;
        let cache = ExpertCache {
            server: ServerThread::start(server)?,
            header,
            copies: shared.slice(size_of_val(&fields)..).cast(),
            addresses,
            prefill_addresses: allocate(device, experts)?,
            stand_in,
            are_all_pinned,
            uses_cpu,
            is_link_limited: false,
            is_spoiled: false,
            streamed_bytes: 0,
            prompt_cpu_experts: 0,
            host_counts,
            slot_of,
            owner,
            last_used,
            pool: pool.slice(..size.bytes(banks)),
            layout,
            host_addresses,
        };
        cache.set_owners(device, &mut cache.server.lock()?.store, &cache.layout.first_owners)?;
        Ok(cache)
    }

    fn slot(&self, slot: usize) -> Buffer {
        self.pool.slice(self.layout.places[slot].clone())
    }

    /// The pool's last bytes, which `lend` has to clear before each use.
    pub fn tail(&self, bytes: usize) -> Buffer {
        self.pool.slice(self.bytes_before(bytes)..)
    }

    /// How much of the pool lies before its last bytes.
    pub fn bytes_before(&self, tail_bytes: usize) -> usize {
        self.pool.len() - tail_bytes.next_multiple_of(ALIGN)
    }

    fn slots_of(&self, owners: &[u32]) -> Vec<u32> {
        let mut slots = vec![NONE; self.host_addresses.len()];
        let owned = owners.iter().zip(0..).filter(|(owner, _)| **owner != NONE);
        owned.for_each(|(&owner, slot)| slots[owner as usize] = slot);
        slots
    }

    fn addresses_of(&self, slots: &[u32], otherwise: impl Fn(usize) -> u64) -> Vec<u64> {
        let address = |(expert, &slot): (usize, &u32)| match self.layout.places.get(slot as usize) {
            Some(place) => self.pool.address() + place.start as u64,
            None => otherwise(expert),
        };
        slots.iter().enumerate().map(address).collect()
    }

    fn set_owners(&self, device: &dyn Device, store: &mut HostExpertStore, owners: &[u32]) -> Result<(), EngineError> {
        let slots = self.slots_of(owners);
        store.set_cached(|expert| slots[expert] != NONE);
        self.addresses.write(device, &self.addresses_of(&slots, |expert| self.host_addresses[expert]))?;
        self.slot_of.write(device, &slots)?;
        Ok(self.owner.write(device, owners)?)
    }

    /// Clears the pool's last `tail_bytes`, and before them a buffer for each lane, with room for the absent experts of
    /// any bank, up to `max_experts`. The least recently used experts of each size class go, wherever they lie.
    pub fn lend(
        &self,
        device: &dyn Device,
        tail_bytes: usize,
        lanes: usize,
        max_experts: usize,
    ) -> Result<Loan, EngineError> {
        let (mut owners, mut last_used) = (self.owner.read(device)?, self.last_used.read(device)?);
        let (clock, mut server) = (self.header.read(device)?[0].clock, self.server.lock()?);
        let store = &mut server.store;
        let newest_first = Vec::from_iter(self.layout.classes.iter().map(|class| {
            let mut owned = Vec::from_iter(class.clone().filter(|&slot| owners[slot] != NONE));
            if tail_bytes > 0 || lanes > 0 {
                owned.sort_by_cached_key(|&slot| clock.wrapping_sub(last_used[slot]));
            }
            (class, owned)
        }));
        let kept_of = |class: &std::ops::Range<usize>, end: usize| {
            self.layout.places[class.clone()].partition_point(|place| place.end <= end)
        };

        // Borrowing slots makes more experts absent, which may call for more slots.
        let (room, mut buffer_bytes) = (self.bytes_before(tail_bytes), 0);
        let end = loop {
            let (end, mut is_absent) = (room - lanes * buffer_bytes, vec![true; self.host_addresses.len()]);
            let kept = newest_first.iter().flat_map(|(class, owned)| owned.iter().take(kept_of(class, end)));
            kept.for_each(|&slot| is_absent[owners[slot] as usize] = false);
            let bytes = |bank: &Bank| {
                let absent = is_absent[bank.first_expert..][..bank.experts].iter().filter(|&&absent| absent).count();
                absent.min(max_experts) * bank.expert_bytes
            };
            let most = room.checked_div(lanes).unwrap_or(0) / ALIGN * ALIGN;
            match store.banks.iter().map(bytes).max().unwrap_or(0).min(most) {
                needed if needed > buffer_bytes => buffer_bytes = needed,
                _ => break end,
            }
        };
        let (mut evicted, mut moves) = (Vec::new(), Vec::new());
        for (class, owned) in &newest_first {
            let first_lent = class.start + kept_of(class, end);
            let (kept, gone) = owned.split_at(owned.len().min(first_lent - class.start));
            for &slot in gone {
                evicted.push((owners[slot] as usize, self.slot(slot)));
                (owners[slot], last_used[slot]) = (NONE, 0);
            }
            let empty = Vec::from_iter((class.start..first_lent).filter(|&slot| owners[slot] == NONE));
            for (&from, to) in kept.iter().filter(|&&slot| slot >= first_lent).zip(empty) {
                moves.push((self.slot(to), self.slot(from)));
                (owners[to], last_used[to], owners[from], last_used[from]) = (owners[from], last_used[from], NONE, 0);
            }
        }
        if !(evicted.is_empty() && moves.is_empty()) {
            // Those with a home go first, or they could lose it to the others.
            evicted.sort_by_key(|&(expert, _)| store.home(expert).is_none());
            store.begin_request();
            let write_back = |(expert, from)| Some(Transfer { to: store.evict(expert)?, from });
            device.start_transfers(0, &Vec::from_iter(evicted.into_iter().filter_map(write_back)))?;
            device.await_transfers(0)?;
            moves.into_iter().try_for_each(|(to, from)| device.copy(to, from))?;
            self.set_owners(device, store, &owners)?;
            self.last_used.write(device, &last_used)?;
        }
        let slots = self.slots_of(&owners);
        let pinned = |expert: usize| match self.host_addresses[expert] {
            0 => store.pinned_home(expert).map_or(0, Buffer::address),
            fixed => fixed,
        };
        Ok(Loan {
            buffers: (0..lanes).map(|lane| self.pool.part(end + lane * buffer_bytes, buffer_bytes)).collect(),
            addresses: self.addresses_of(&slots, pinned),
            is_absent: slots.iter().map(|&slot| slot == NONE).collect(),
        })
    }

    /// Goes before each step. If the last one failed, it empties the slots that were given out and may not have been
    /// filled. That fails for as long as a worker is stuck.
    pub fn repair(&mut self, device: &dyn Device) -> Result<(), EngineError> {
        if !(self.is_spoiled || self.server.has_failed()) {
            return Ok(());
        }
        let (header, mut owners) = (self.header.read(device)?[0], self.owner.read(device)?);
        let mut server = self.server.lock()?;
        let copies = self.copies.slice(..header.doubtful_copies as usize).read(device)?;
        for (slot, owner) in owners.iter_mut().enumerate().filter(|(_, owner)| **owner != NONE) {
            if copies.iter().any(|copy| copy.to.0 == self.slot(slot).address()) {
                *owner = NONE;
            }
        }
        server.store.forget_doubtful();
        self.set_owners(device, &mut server.store, &owners)?;
        let repaired = abi::ExpertCache { failed: 0, doubtful_copies: 0, ..header };
        self.header.write(device, &[repaired])?;
        self.server.start_afresh(&mut server);
        self.is_spoiled = false;
        Ok(())
    }

    /// As `Benchmark::limit_link`.
    pub fn limit_link(&mut self, device: &dyn Device, bytes_per_second: f64) -> Result<(), EngineError> {
        let (header, mut server) = (self.header.read(device)?[0], self.server.lock()?);
        for link in server.cpu.iter_mut().map(|cpu| &mut cpu.share.link) {
            link.seconds_per_byte = link.seconds_per_byte.max(bytes_per_second.recip());
        }
        device.limit_transfers(bytes_per_second)?;
        let limit_fs = (1e15 / bytes_per_second).ceil() as u64;
        self.is_link_limited = true;
        let (cpu_cost, trip_bytes) = (server.cpu_cost(), server.trip_bytes());
        Ok(self.header.write(device, &[abi::ExpertCache { limit_fs, cpu_cost, trip_bytes, ..header }])?)
    }

    pub fn counts(&self, device: &dyn Device) -> Result<ExpertCounts, EngineError> {
        let abi::ExpertCache { hits, misses, cpu_misses, fetched_bytes: missed_bytes, .. } =
            self.header.read(device)?[0];
        let ExpertCache { streamed_bytes, prompt_cpu_experts, .. } = *self;
        Ok(ExpertCounts {
            hits,
            misses,
            missed_bytes,
            cpu_misses,
            streamed_bytes,
            prompt_cpu_experts,
            disk_reads: self.host_counts.disk_reads.load(Relaxed),
            write_backs: self.host_counts.write_backs.load(Relaxed),
        })
    }
}
