//! Allocates the host memory of offloaded experts, and pins as much of it as the system allows.

use std::sync::mpsc::{Receiver, channel};

use sinter_codegen::Bank;
use sinter_device::{Device, DeviceError, HostMemory};
use sinter_engine::EngineError;

use crate::size_classes::largest_expert_bytes;

/// More than the kernels, the token masks, the expert cache's tables and the draft head's inputs take, which may come
/// after the experts.
const HEADROOM_BYTES: usize = 32 << 20;

pub enum Memory {
    Pinned(HostMemory),
    Pageable(Vec<u8>),
}

/// Room for all that a decode step can miss in one bank, and for two experts at least.
pub fn bounce_bytes(banks: &[Bank]) -> usize {
    banks.iter().map(|bank| bank.max_picks().min(bank.experts).max(2)).max().unwrap_or(0) * largest_expert_bytes(banks)
}

/// Pins memory of the first `pinned` sizes on one thread, while `fill` writes those that are ready. From the system's
/// first refusal on, which is returned too, the memory is ordinary.
pub fn allocate_and_fill(
    device: &dyn Device,
    sizes: &[usize],
    pinned: usize,
    fill: impl FnOnce(Receiver<&mut [u8]>) -> Result<(), EngineError>,
) -> Result<(Vec<Memory>, Option<DeviceError>), EngineError> {
    let (mut memories, mut refusal) = (Vec::from_iter(sizes.iter().map(|_| Memory::Pageable(Vec::new()))), None);
    let (places, first_refusal, (ready, arrivals)) = (memories.iter_mut(), &mut refusal, channel());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for (bank, (memory, &bytes)) in places.zip(sizes).enumerate() {
                let own = (bank < pinned && first_refusal.is_none()).then(|| device.alloc_host(bytes as u64));
                let own = own.and_then(|own| own.map_err(|error| *first_refusal = Some(error)).ok());
                *memory = own.map_or_else(|| Memory::Pageable(vec![0; bytes]), Memory::Pinned);
                if ready.send(memory.bytes_mut()).is_err() {
                    break;
                }
            }
        });
        fill(arrivals)
    })?;
    Ok((memories, refusal))
}

impl Memory {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Memory::Pinned(memory) => memory.bytes(),
            Memory::Pageable(bytes) => bytes,
        }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Memory::Pinned(memory) => memory.bytes_mut(),
            Memory::Pageable(bytes) => bytes,
        }
    }
}

/// Fails if the pinned banks leave too little for later allocations. Under WSL2, pinning close to its limit also makes
/// allocations on the device fail.
pub fn check_headroom(device: &dyn Device, banks: &[Bank], bounce_buffers: usize) -> Result<(), DeviceError> {
    let small_bytes = HEADROOM_BYTES.min(banks[0].experts * banks[0].expert_bytes);
    let _held = device.alloc_host((bounce_buffers * bounce_bytes(banks) + small_bytes) as u64)?;
    device.free(device.alloc((small_bytes as u64).min(device.info()?.free_bytes / 2))?)
}
