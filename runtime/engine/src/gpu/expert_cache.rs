//! Sets up the `ExpertCache` of `expert_cache.cuh`. From then on the device steers it alone.

use sinter_codegen::Bank;
use sinter_device::Device;

use super::memory::allocate;
use crate::{EngineError, ExpertCounts};

/// Of `hits`, which `misses` follows.
const COUNTS_OFFSET: u64 = 9 * 8;

pub struct ExpertCache {
    pub header: u64,
    pub addresses: u64,
}

impl ExpertCache {
    /// Starts full, with an equal share of each bank: prefill uses the cache but never fills it.
    pub fn new(
        device: &dyn Device,
        banks: &[Bank],
        bank_homes: &[u64],
        slots: usize,
    ) -> Result<ExpertCache, EngineError> {
        let slot_bytes = banks.iter().map(|bank| bank.expert_bytes).max().unwrap_or(0);
        let pool = allocate(device, slots * slot_bytes)?;
        let homes = banks
            .iter()
            .zip(bank_homes)
            .flat_map(|(bank, first)| (0..bank.experts).map(move |expert| first + (expert * bank.expert_bytes) as u64));
        let homes: Vec<u64> = homes.collect();

        let (mut addresses, mut slot_of, mut owners) = (homes.clone(), vec![-1i32; homes.len()], vec![-1i32; slots]);
        let widest = banks.iter().map(|bank| bank.experts).max().unwrap_or(0);
        let in_turn = (0..widest).flat_map(|expert| {
            banks.iter().filter(move |bank| expert < bank.experts).map(move |bank| (bank.first_expert + expert, bank))
        });
        for (slot, (expert, bank)) in in_turn.take(slots).enumerate() {
            addresses[expert] = pool + (slot * slot_bytes) as u64;
            (slot_of[expert], owners[slot]) = (slot as i32, expert as i32);
            device.copy(addresses[expert], homes[expert], bank.expert_bytes as u64)?;
        }

        let place = |bytes: Vec<u8>| {
            let address = allocate(device, bytes.len())?;
            device.upload(address, &bytes)?;
            Ok::<_, EngineError>(address)
        };
        let wide = |values: &[u64]| place(values.iter().flat_map(|value| value.to_le_bytes()).collect());
        let narrow = |values: &[i32]| place(values.iter().flat_map(|value| value.to_le_bytes()).collect());
        let addresses = wide(&addresses)?;
        let tables = [addresses, wide(&homes)?, narrow(&slot_of)?, narrow(&owners)?, wide(&vec![0; slots])?];
        let header = wide(&[&tables[..], &[pool, slot_bytes as u64, slots as u64], &[0; 3]].concat())?;
        Ok(ExpertCache { header, addresses })
    }

    pub fn counts(&self, device: &dyn Device) -> Result<ExpertCounts, EngineError> {
        let mut words = [[0; 8]; 2];
        device.download(words.as_flattened_mut(), self.header + COUNTS_OFFSET)?;
        Ok(ExpertCounts { hits: u64::from_le_bytes(words[0]), misses: u64::from_le_bytes(words[1]) })
    }
}
