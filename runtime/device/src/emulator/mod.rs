//! Runs kernel texts on the host, and reports as errors what a GPU would get wrong silently or now and then.
//!
//! It cannot show memory ordering, overlap between launches or speed. Read `block.rs` first.

mod abi;
mod block;
mod compiler;
mod context;
mod grid;
mod signals;
mod warp;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use self::block::{Block, Failure, Fault, MAX_THREADS};
use crate::error::{OUT_OF_MEMORY, Result};
use crate::mapping::Mapping;
use crate::tasks::join_tasks;
use crate::{
    Buffer, Command, Device, DeviceError, DeviceInfo, GraphId, Headers, HostMemory, KernelId, KernelSource, Launch,
    Transfer,
};

/// What the smallest supported card gives a block.
const SHARED_BYTES: u32 = 99 << 10;
const SM_90_SHARED_BYTES: u32 = 227 << 10;
const MULTIPROCESSORS: u32 = 4;
const MAX_GRID: [u32; 2] = [i32::MAX as u32, 65535];
const DEFAULT_MEMORY_BYTES: u64 = 8 << 30;
const ALIGN: usize = 16;

/// A device that runs each command before the call returns.
pub struct Emulator {
    memory_bytes: u64,
    pinnable_bytes: u64,
    sm: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    regions: BTreeMap<u64, Region>,
    used_bytes: u64,
    kernels: Vec<compiler::Loaded>,
    graphs: Vec<Arc<[Command]>>,
    /// Only a persistent kernel needs more than one.
    blocks: Vec<Block>,
    /// The pending transfers of each lane. Their targets hold poison until they are awaited.
    transfers: BTreeMap<usize, Vec<Transfer>>,
    /// As `Device::limit_transfers`.
    transfer_limit: Option<f64>,
}

enum Region {
    Device(Mapping),
    Host { bytes: u64, alive: Weak<()> },
}

impl Region {
    fn bytes(&self) -> u64 {
        match self {
            Region::Device(mapping) => mapping.bytes().len() as u64,
            Region::Host { bytes, .. } => *bytes,
        }
    }
}

impl Default for Emulator {
    fn default() -> Emulator {
        Emulator::new()
    }
}

impl Emulator {
    pub fn new() -> Emulator {
        Emulator::with_memory(DEFAULT_MEMORY_BYTES)
    }

    /// An emulator that refuses to allocate more than this in all.
    pub fn with_memory(memory_bytes: u64) -> Emulator {
        Emulator { memory_bytes, pinnable_bytes: u64::MAX, sm: 89, state: Mutex::default() }
    }

    /// Makes the emulator refuse to pin more than this in all, as some systems do.
    pub fn pinning_at_most(self, pinnable_bytes: u64) -> Emulator {
        Emulator { pinnable_bytes, ..self }
    }

    /// Sets the architecture that the emulator reports. The default, sm_89, gets the kernels of consumer cards.
    pub fn posing_as(self, sm: u32) -> Emulator {
        Emulator { sm, ..self }
    }

    fn shared_bytes(&self) -> u32 {
        if self.sm == 90 { SM_90_SHARED_BYTES } else { SHARED_BYTES }
    }

    /// Requires that its tasks have been joined.
    fn run_joined(&self, command: &Command) -> Result<()> {
        if let Command::Launch(launch) = command { self.run_grid(launch) } else { self.run(command) }
    }

    fn run_grid(&self, launch: &Launch) -> Result<()> {
        let state = &mut *self.state();
        let loaded =
            state.kernels.get(launch.kernel.0).ok_or_else(|| DeviceError("the kernel is another device's".into()))?;
        let refuse = |why: String| DeviceError(format!("kernel {}: {why}", loaded.name));
        check_sizes(&loaded.kernel, launch, self.shared_bytes()).map_err(refuse)?;
        signals::install();
        let at_once = launch.persistent.map_or(1, |_| launch.grid[0] as usize);
        while state.blocks.len() < at_once {
            state.blocks.push(Block::new(self.shared_bytes())?);
        }
        let outcome = match launch.persistent {
            None => grid::run_in_turn(&mut state.blocks[0], loaded.kernel, launch),
            Some(_) => grid::run_together(&mut state.blocks[..at_once], loaded.kernel, launch),
        };
        outcome.map_err(|failure| refuse(state.explain(failure)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.regions.retain(|_, region| !matches!(region, Region::Host { alive, .. } if alive.strong_count() == 0));
        state
    }
}

impl State {
    /// The start of a buffer's first `bytes`, if their allocation is still there.
    fn pointer(&self, buffer: Buffer, bytes: usize) -> Result<*mut u8> {
        let (address, bytes) = (buffer.holding(bytes)?, bytes as u64);
        let region = self.regions.range(..=address).next_back();
        if region.is_some_and(|(start, region)| (address - start).saturating_add(bytes) <= region.bytes()) {
            return Ok(address as *mut u8);
        }
        Err(DeviceError(format!("{bytes} bytes at {} are not within one allocation", self.locate(address))))
    }

    /// Describes an address by the nearest allocation.
    fn locate(&self, address: u64) -> String {
        let shared = self.blocks.iter().map(|block| block.shared());
        let shared = shared.map(|range| ("shared memory", range.start as u64, range.len() as u64));
        let regions = self.regions.iter().map(|(&start, region)| ("an allocation", start, region.bytes()));
        let distance =
            |start: u64, bytes: u64| start.saturating_sub(address).max(address.saturating_sub(start + bytes));
        match regions.chain(shared).min_by_key(|&(_, start, bytes)| distance(start, bytes)) {
            Some((what, start, bytes)) if distance(start, bytes) < 1 << 32 => {
                format!("{address:#x} (offset {} from {what} of {bytes} bytes)", address.wrapping_sub(start) as i64)
            }
            _ => format!("{address:#x}"),
        }
    }

    fn explain(&self, Failure { block: [x, y], thread, fault }: Failure) -> String {
        let cause = match fault {
            Fault::Message(message) => message,
            Fault::Signal { number: libc::SIGILL | libc::SIGTRAP, .. } => "misaligned access".into(),
            Fault::Signal { number: libc::SIGFPE, .. } => "integer division by zero".into(),
            Fault::Signal { address, .. } => format!("access out of bounds at {}", self.locate(address as u64)),
        };
        format!("block ({x}, {y}), thread {thread}: {cause}")
    }
}

impl Device for Emulator {
    fn info(&self) -> Result<DeviceInfo> {
        Ok(DeviceInfo {
            name: "emulator".into(),
            sm: self.sm,
            multiprocessors: MULTIPROCESSORS,
            shared_bytes: self.shared_bytes(),
            free_bytes: self.memory_bytes - self.state().used_bytes,
            total_bytes: self.memory_bytes,
            is_integrated: false,
        })
    }

    fn alloc(&self, bytes: u64) -> Result<Buffer> {
        let mut state = self.state();
        let free_bytes = self.memory_bytes - state.used_bytes;
        if bytes > free_bytes {
            return Err(DeviceError(format!("{OUT_OF_MEMORY}: {bytes} bytes are wanted, and {free_bytes} are free")));
        }
        let mut mapping = Mapping::new(bytes, ALIGN)?;
        mapping.bytes_mut().fill(abi::POISON);
        let address = mapping.address();
        state.used_bytes += bytes;
        state.regions.insert(address, Region::Device(mapping));
        // SAFETY: this is the allocation.
        Ok(unsafe { Buffer::from_address(address, bytes as usize) })
    }

    fn free(&self, buffer: Buffer) -> Result<()> {
        let (mut state, address) = (self.state(), buffer.address());
        let Some(region @ Region::Device(_)) = state.regions.get(&address) else {
            return Err(DeviceError(format!("cannot free {address:#x}: it was not allocated")));
        };
        state.used_bytes -= region.bytes();
        state.regions.remove(&address);
        Ok(())
    }

    fn alloc_host(&self, bytes: u64) -> Result<HostMemory> {
        let is_pinned = |region: &&Region| matches!(region, Region::Host { .. });
        let pinned_bytes: u64 = self.state().regions.values().filter(is_pinned).map(Region::bytes).sum();
        if bytes > self.pinnable_bytes - pinned_bytes {
            return Err(DeviceError(format!("cannot pin {bytes} bytes beside the {pinned_bytes} that are pinned")));
        }
        let (mapping, alive) = (Mapping::new(bytes, ALIGN)?, Arc::new(()));
        self.state().regions.insert(mapping.address(), Region::Host { bytes, alive: Arc::downgrade(&alive) });
        Ok(HostMemory { _registration: Box::new(alive), address: mapping.address(), mapping })
    }

    fn upload(&self, to: Buffer, from: &[u8]) -> Result<()> {
        let state = self.state();
        // SAFETY: the range is allocated, and the lock keeps it so.
        unsafe { state.pointer(to, from.len())?.copy_from(from.as_ptr(), from.len()) };
        Ok(())
    }

    fn download(&self, to: &mut [u8], from: Buffer) -> Result<()> {
        let state = self.state();
        // SAFETY: the range is allocated, and the lock keeps it so.
        unsafe { state.pointer(from, to.len())?.copy_to(to.as_mut_ptr(), to.len()) };
        Ok(())
    }

    fn copy(&self, to: Buffer, from: Buffer) -> Result<()> {
        let (state, bytes) = (self.state(), from.len());
        if to.address().abs_diff(from.address()) < bytes as u64 {
            let to = state.locate(to.address());
            return Err(DeviceError(format!("a copy of {bytes} bytes to {to} overlaps its source")));
        }
        // SAFETY: both ranges are allocated, and the lock keeps them so.
        unsafe { state.pointer(to, bytes)?.copy_from(state.pointer(from, bytes)?, bytes) };
        Ok(())
    }

    fn zero(&self, to: Buffer) -> Result<()> {
        let state = self.state();
        // SAFETY: the range is allocated, and the lock keeps it so.
        unsafe { state.pointer(to, to.len())?.write_bytes(0, to.len()) };
        Ok(())
    }

    fn start_transfers(&self, lane: usize, transfers: &[Transfer]) -> Result<()> {
        let mut state = self.state();
        for &Transfer { to, from } in transfers {
            // SAFETY: the range is allocated, and the lock keeps it so.
            unsafe { state.pointer(to, from.len())?.write_bytes(abi::POISON, from.len()) };
        }
        state.transfers.entry(lane).or_default().extend(transfers);
        Ok(())
    }

    fn await_transfers(&self, lane: usize) -> Result<()> {
        let transfers = self.state().transfers.remove(&lane).unwrap_or_default();
        let (bytes, limit) = (transfers.iter().map(|own| own.from.len()).sum::<usize>(), self.state().transfer_limit);
        limit.inspect(|limit| std::thread::sleep(Duration::from_secs_f64(bytes as f64 / limit)));
        transfers.into_iter().try_for_each(|Transfer { to, from }| self.copy(to, from))
    }

    fn limit_transfers(&self, bytes_per_second: f64) -> Result<()> {
        self.state().transfer_limit = Some(bytes_per_second);
        Ok(())
    }

    fn compile(&self, headers: &Headers, kernels: &[KernelSource]) -> Result<Vec<KernelId>> {
        let loaded = compiler::compile(headers, kernels)?;
        let mut state = self.state();
        let first = state.kernels.len();
        state.kernels.extend(loaded);
        Ok((first..state.kernels.len()).map(KernelId).collect())
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        join_tasks(&[Command::Launch(launch.clone())]).iter().try_for_each(|(_, command)| self.run_joined(command))
    }

    fn capture(&self, commands: &[Command]) -> Result<GraphId> {
        let mut state = self.state();
        state.graphs.push(join_tasks(commands).into_iter().map(|(_, command)| command).collect());
        Ok(GraphId(state.graphs.len() - 1))
    }

    fn replay(&self, graph: GraphId) -> Result<()> {
        let commands = self.state().graphs.get(graph.0).cloned();
        commands
            .ok_or_else(|| DeviceError("the graph is another device's".into()))?
            .iter()
            .try_for_each(|command| self.run_joined(command))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn time(&self, commands: &[Command]) -> Result<Vec<f64>> {
        let time = |command| {
            let start = Instant::now();
            self.run(command).map(|()| start.elapsed().as_secs_f64())
        };
        commands.iter().map(time).collect()
    }
}

fn check_sizes(kernel: &abi::Kernel, launch: &Launch, max_shared_bytes: u32) -> std::result::Result<(), String> {
    let Launch { grid, threads, shared_bytes, .. } = *launch;
    let max_threads = kernel.threads.min(MAX_THREADS as u64);
    if grid.iter().zip(MAX_GRID).any(|(&blocks, most)| blocks == 0 || blocks > most) {
        Err(format!("the grid {grid:?} is empty or exceeds {MAX_GRID:?}"))
    } else if launch.persistent.is_some() && (grid[0] > MULTIPROCESSORS || grid[1] > 1) {
        Err(format!("the blocks of the grid {grid:?} cannot all run at once"))
    } else if threads == 0 || u64::from(threads) > max_threads {
        Err(format!("it takes 1 to {max_threads} threads, not {threads}"))
    } else if shared_bytes > max_shared_bytes {
        Err(format!("{shared_bytes} bytes of shared memory exceed the limit of {max_shared_bytes}"))
    } else if kernel.args_bytes / 8 != launch.args.len() as u64 {
        Err(format!("it takes {} arguments, not {}", kernel.args_bytes / 8, launch.args.len()))
    } else {
        Ok(())
    }
}
