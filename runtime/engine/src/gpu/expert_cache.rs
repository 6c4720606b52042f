//! Sets up the `ExpertCache` of `expert_cache.cuh`, which the device then steers alone, and lends its memory to long
//! prefills.

use sinter_codegen::Bank;
use sinter_device::{Device, TRANSFER_LANES, Transfer};

use super::memory::allocate;
use crate::{EngineError, ExpertCounts};

/// Of `hits`, which `misses` and `missed_bytes` follow.
const COUNTS_OFFSET: u64 = 8 * 8;

/// An entry of `owner` or of `slot_of`.
const NONE: u32 = u32::MAX;

/// Counted in slots.
#[derive(Clone, Copy, Debug)]
pub struct CacheSize {
    pub slots: usize,
    /// They follow the cache's slots, and only a long prefill uses them. It borrows what more it needs.
    pub staging: usize,
}

pub struct ExpertCache {
    pub header: u64,
    pub addresses: u64,
    /// Stands in for `addresses` in a prefill that streams.
    pub streamed_addresses: u64,
    slot_of: u64,
    owner: u64,
    last_used: u64,
    pool: u64,
    slot_bytes: usize,
    size: CacheSize,
    homes: Vec<u64>,
    streamed_bytes: u64,
}

fn wide_bytes(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn narrow_bytes(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

impl ExpertCache {
    /// Starts full, with an equal share of each bank: prefill uses the cache but never fills it.
    pub fn new(
        device: &dyn Device,
        banks: &[Bank],
        bank_homes: &[u64],
        size: CacheSize,
    ) -> Result<ExpertCache, EngineError> {
        let slot_bytes = banks.iter().map(|bank| bank.expert_bytes).max().unwrap_or(0);
        let homes = banks
            .iter()
            .zip(bank_homes)
            .flat_map(|(bank, first)| (0..bank.experts).map(move |expert| first + (expert * bank.expert_bytes) as u64));
        let homes: Vec<u64> = homes.collect();
        let place = |bytes: Vec<u8>| {
            let address = allocate(device, bytes.len())?;
            device.upload(address, &bytes)?;
            Ok::<_, EngineError>(address)
        };
        let pool = allocate(device, (size.slots + size.staging) * slot_bytes)?;
        let (addresses, slot_of) = (allocate(device, 8 * homes.len())?, allocate(device, 4 * homes.len())?);
        let (owner, last_used) = (allocate(device, 4 * size.slots)?, place(vec![0; 4 * size.slots])?);
        let tables = [addresses, place(wide_bytes(&homes))?, slot_of, owner, last_used];
        let header =
            place(wide_bytes(&[&tables[..], &[pool, slot_bytes as u64, size.slots as u64], &[0; 4]].concat()))?;
        let streamed_addresses = allocate(device, 8 * homes.len())?;
        let cache = ExpertCache {
            header,
            addresses,
            streamed_addresses,
            slot_of,
            owner,
            last_used,
            pool,
            slot_bytes,
            size,
            homes,
            streamed_bytes: 0,
        };

        let widest = banks.iter().map(|bank| bank.experts).max().unwrap_or(0);
        let in_turn = (0..widest).flat_map(|expert| {
            banks.iter().filter(move |bank| expert < bank.experts).map(move |bank| (bank.first_expert + expert, bank))
        });
        let mut owners = vec![NONE; size.slots];
        for (slot, (expert, bank)) in in_turn.take(size.slots).enumerate() {
            owners[slot] = expert as u32;
            device.copy(cache.slot_address(slot), cache.homes[expert], bank.expert_bytes as u64)?;
        }
        cache.set_owners(device, &owners)?;
        Ok(cache)
    }

    fn slot_address(&self, slot: usize) -> u64 {
        self.pool + (slot * self.slot_bytes) as u64
    }

    /// `owners` are those of the first slots; the others are empty.
    fn slots_of(&self, owners: &[u32]) -> Vec<u32> {
        let mut slots = vec![NONE; self.homes.len()];
        owners
            .iter()
            .zip(0..)
            .filter(|(owner, _)| **owner != NONE)
            .for_each(|(&owner, slot)| slots[owner as usize] = slot);
        slots
    }

    fn addresses_of(&self, slots: &[u32]) -> Vec<u64> {
        let address = |(&slot, &home): (&u32, &u64)| if slot == NONE { home } else { self.slot_address(slot as usize) };
        slots.iter().zip(&self.homes).map(address).collect()
    }

    fn set_owners(&self, device: &dyn Device, owners: &[u32]) -> Result<(), EngineError> {
        let slots = self.slots_of(owners);
        device.upload(self.addresses, &wide_bytes(&self.addresses_of(&slots)))?;
        device.upload(self.slot_of, &narrow_bytes(&slots))?;
        Ok(device.upload(self.owner, &narrow_bytes(owners))?)
    }

    /// Makes room at the end of the pool for a buffer in each lane, and fills `streamed_addresses`. Returns, for each
    /// bank, the copies that bring its absent experts into its lane's buffer. Those of a bank with no lane, and those
    /// that do not fit, stay at home.
    pub fn prepare_streaming(
        &mut self,
        device: &dyn Device,
        banks: &[Bank],
        lanes: &[Option<usize>],
    ) -> Result<Vec<Vec<Transfer>>, EngineError> {
        let mut words = vec![[0; 4]; self.size.slots];
        device.download(words.as_flattened_mut(), self.owner)?;
        let mut owners: Vec<u32> = words.into_iter().map(u32::from_le_bytes).collect();
        let absent = |bank: &Bank, slots: &[u32]| -> Vec<usize> {
            (bank.first_expert..bank.first_expert + bank.experts).filter(|&expert| slots[expert] == NONE).collect()
        };

        // Borrowing slots makes more experts absent, which may call for more slots.
        let (all_slots, mut buffer_slots) = (self.size.slots + self.size.staging, 0);
        let (kept, slots) = loop {
            let kept = self.size.slots.min(all_slots - TRANSFER_LANES * buffer_slots);
            let slots = self.slots_of(&owners[..kept]);
            let most_absent = banks.iter().map(|bank| absent(bank, &slots).len()).max().unwrap_or(0);
            match most_absent.min(all_slots / TRANSFER_LANES) {
                needed if needed > buffer_slots => buffer_slots = needed,
                _ => break (kept, slots),
            }
        };
        if owners[kept..].iter().any(|&owner| owner != NONE) {
            owners[kept..].fill(NONE);
            self.set_owners(device, &owners)?;
            device.zero(self.last_used + 4 * kept as u64, 4 * (owners.len() - kept) as u64)?;
        }

        let (mut addresses, mut all) = (self.addresses_of(&slots), vec![Vec::<Transfer>::new(); banks.len()]);
        for ((bank, lane), transfers) in banks.iter().zip(lanes).zip(&mut all) {
            let Some(lane) = lane else { continue };
            let (buffer, bytes) = (self.slot_address(all_slots - (lane + 1) * buffer_slots), bank.expert_bytes as u64);
            for (place, expert) in (0..buffer_slots as u64).zip(absent(bank, &slots)) {
                let (to, from) = (buffer + place * bytes, self.homes[expert]);
                match transfers.last_mut() {
                    Some(last) if last.from + last.bytes == from => last.bytes += bytes,
                    _ => transfers.push(Transfer { to, from, bytes }),
                }
                addresses[expert] = to;
                self.streamed_bytes += bytes;
            }
        }
        device.upload(self.streamed_addresses, &wide_bytes(&addresses))?;
        Ok(all)
    }

    pub fn counts(&self, device: &dyn Device) -> Result<ExpertCounts, EngineError> {
        let mut words = [[0; 8]; 3];
        device.download(words.as_flattened_mut(), self.header + COUNTS_OFFSET)?;
        let [hits, misses, missed_bytes] = words.map(u64::from_le_bytes);
        Ok(ExpertCounts { hits, misses, missed_bytes, streamed_bytes: self.streamed_bytes })
    }
}
