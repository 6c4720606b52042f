//! What a device offers: memory, a compiler, one stream of commands, and copies beside it.

use std::any::Any;

use bytemuck::Pod;

use crate::buffer::{Argument, Buffer};
use crate::error::{DeviceError, Result};
use crate::mapping::Mapping;
use crate::source::{Headers, KernelSource};

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub name: String,
    /// The compute capability, as in 86 or 120.
    pub sm: u32,
    pub multiprocessors: u32,
    /// The most dynamic shared memory that one block may have.
    pub shared_bytes: u32,
    pub free_bytes: u64,
    pub total_bytes: u64,
    /// Whether the GPU's memory is the host's, as on a DGX Spark. `free_bytes` then counts cached files as taken.
    pub is_integrated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KernelId(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GraphId(pub(crate) usize);

#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: KernelId,
    pub grid: [u32; 2],
    pub threads: u32,
    pub shared_bytes: u32,
    /// The fields of the kernel's one argument.
    pub args: Vec<Argument>,
    /// Whether it may start before the previous launch ends. Blocks with work must then call `pdl_wait()`.
    pub dependent: bool,
    /// Makes it a task, which `args` describe. Neighbouring tasks of a graph run in one launch.
    pub persistent: Option<Persistent>,
}

/// Of a kernel whose blocks wait for each other, and so all run at once. Its argument is `counter`, and then `words`
/// words: those of its tasks, and at least one zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Persistent {
    pub words: usize,
    pub counter: Buffer<u32>,
}

#[derive(Clone, Debug)]
pub enum Command {
    Launch(Launch),
    /// Copies all of `from` to the start of `to`.
    Copy {
        to: Buffer,
        from: Buffer,
    },
    Zero(Buffer),
}

/// A copy of all of `from` to the start of `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub to: Buffer,
    pub from: Buffer,
}

/// How many sets of transfers may be under way beside the commands.
pub const TRANSFER_LANES: usize = 2;

/// Zeroed host memory that kernels and copies can reach. It is freed when dropped.
///
/// Commands use it while they run: synchronize before touching bytes that a queued command names.
pub struct HostMemory {
    /// Withdraws the device's access when dropped, and so comes before the mapping.
    pub(crate) _registration: Box<dyn Any + Send + Sync>,
    pub(crate) mapping: Mapping,
    pub(crate) address: u64,
}

impl HostMemory {
    /// The same bytes, as the device sees them.
    pub fn buffer(&self) -> Buffer {
        // SAFETY: the whole mapping is registered with the device at this address.
        unsafe { Buffer::from_address(self.address, self.bytes().len()) }
    }

    pub fn bytes(&self) -> &[u8] {
        self.mapping.bytes()
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.mapping.bytes_mut()
    }
}

impl<T: Pod> Buffer<T> {
    /// Fills the buffer's first elements, after the commands given so far.
    pub fn write(self, device: &dyn Device, values: &[T]) -> Result<()> {
        device.upload(self.bytes(), bytemuck::cast_slice(values))
    }

    /// Waits for the commands given so far, and for the elements.
    pub fn read(self, device: &dyn Device) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.len()];
        device.download(bytemuck::cast_slice_mut(&mut values), self.bytes()).map(|()| values)
    }
}

impl Buffer {
    /// The address for a copy of `bytes`, if the buffer has that many.
    pub(crate) fn holding(self, bytes: usize) -> Result<u64> {
        let refusal = || DeviceError(format!("a copy of {bytes} bytes exceeds its buffer of {}", self.len()));
        (bytes <= self.len()).then_some(self.address()).ok_or_else(refusal)
    }
}

/// Commands run in the order given and may still be running when a call returns, so a kernel's fault may be reported
/// by a later call. Kernel texts are trusted as code is. Dropping the device frees its memory, kernels and graphs.
pub trait Device: Send + Sync {
    fn info(&self) -> Result<DeviceInfo>;

    /// Names all that decides how a kernel text behaves here: the card, its driver and the compiler.
    fn identity(&self) -> Result<String> {
        self.info().map(|info| format!("{} (sm_{})", info.name, info.sm))
    }

    /// Memory with arbitrary contents, aligned to at least 16 bytes.
    fn alloc(&self, bytes: u64) -> Result<Buffer>;

    /// Takes what `alloc` gave.
    fn free(&self, buffer: Buffer) -> Result<()>;

    fn alloc_host(&self, bytes: u64) -> Result<HostMemory>;

    /// Fills the start of `to`. `from` has been read when this returns.
    fn upload(&self, to: Buffer, from: &[u8]) -> Result<()>;

    /// As `upload`, for several buffers, with one wait for them all.
    fn upload_all(&self, parts: &[(Buffer, &[u8])]) -> Result<()> {
        parts.iter().try_for_each(|&(to, from)| self.upload(to, from))
    }

    /// Reads the start of `from`. It waits for earlier commands and for the bytes.
    fn download(&self, to: &mut [u8], from: Buffer) -> Result<()>;

    /// Copies all of `from` to the start of `to`. The two must not overlap.
    fn copy(&self, to: Buffer, from: Buffer) -> Result<()>;

    fn zero(&self, to: Buffer) -> Result<()>;

    /// Copies that begin after the commands given so far, and may run beside later ones until `await_transfers`.
    /// `lane` is below `TRANSFER_LANES`.
    fn start_transfers(&self, _lane: usize, transfers: &[Transfer]) -> Result<()> {
        transfers.iter().try_for_each(|&Transfer { to, from }| self.copy(to, from))
    }

    /// Makes later commands wait for the lane's transfers.
    fn await_transfers(&self, _lane: usize) -> Result<()> {
        Ok(())
    }

    /// For benchmarks: from now on, the transfers of all lanes together move no more than this.
    fn limit_transfers(&self, _bytes_per_second: f64) -> Result<()> {
        Err(DeviceError("this device cannot limit its transfers".into()))
    }

    /// Compiles in parallel whatever the disk cache lacks. Names are unique within a call.
    fn compile(&self, headers: &Headers, kernels: &[KernelSource]) -> Result<Vec<KernelId>>;

    fn launch(&self, launch: &Launch) -> Result<()>;

    /// Records commands, without running them, for `replay`.
    fn capture(&self, commands: &[Command]) -> Result<GraphId>;

    fn replay(&self, graph: GraphId) -> Result<()>;

    fn synchronize(&self) -> Result<()>;

    /// Notes the commands given so far, for `await_mark`.
    fn mark(&self) -> Result<()> {
        Ok(())
    }

    /// Waits for the commands before the last `mark`. Later ones may run on.
    fn await_mark(&self) -> Result<()> {
        self.synchronize()
    }

    /// Runs the commands as a graph would, and waits. Returns the seconds by which each put off the end. A GPU times
    /// from the end of one launch to the end of the next, so it gives 0 for copies and for the first launch.
    fn time(&self, commands: &[Command]) -> Result<Vec<f64>>;

    fn run(&self, command: &Command) -> Result<()> {
        match *command {
            Command::Launch(ref launch) => self.launch(launch),
            Command::Copy { to, from } => self.copy(to, from),
            Command::Zero(to) => self.zero(to),
        }
    }
}
