//! The mapped memory through which a running step and the host talk. `host_requests.cuh` is the other side.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use sinter_codegen::abi::{self, CpuPick, ExpertCopy, HostReply, HostRequest, Miss};
use sinter_codegen::{Bank, LaunchList, Program, RoutedLinear};
use sinter_device::{Buffer, Device, HostMemory};
use sinter_engine::EngineError;

use crate::allocation::ALIGN;

/// In a longer prompt, few experts have so few picks that the CPU would outrun the link.
pub const MAX_CPU_PROMPT_ROWS: usize = 512;

/// The request and the reply, which any thread may look at. They are on different cache lines.
pub struct Signals {
    memory: HostMemory,
    start: usize,
}

impl Signals {
    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the offset is that of an aligned field, which the host reaches only through atomics and `request`.
        unsafe { AtomicU32::from_ptr((self.start + offset) as *mut u32) }
    }

    pub fn posted(&self) -> u32 {
        self.word(std::mem::offset_of!(HostRequest, number)).load(Acquire)
    }

    /// It is whole from the moment that `posted` shows it until it is answered.
    pub fn request(&self) -> HostRequest {
        // SAFETY: the memory starts with a request, and any bytes are one.
        unsafe { (self.start as *const HostRequest).read_volatile() }
    }

    pub fn device_gave_up(&self) -> bool {
        self.word(std::mem::offset_of!(HostRequest, gave_up)).load(Acquire) != 0
    }

    /// The number goes last, and publishes all that was written before.
    pub fn reply(&self, HostReply { number, failed, cpu_cost, .. }: HostReply) {
        self.word(ALIGN + std::mem::offset_of!(HostReply, cpu_cost)).store(cpu_cost.to_bits(), Release);
        self.word(ALIGN + std::mem::offset_of!(HostReply, failed)).store(failed, Release);
        self.word(ALIGN + std::mem::offset_of!(HostReply, number)).store(number, Release);
    }

    /// The device must be idle.
    pub fn clear_failure(&self) {
        self.word(std::mem::offset_of!(HostRequest, gave_up)).store(0, Release);
        self.word(ALIGN + std::mem::offset_of!(HostReply, failed)).store(0, Release);
    }
}

pub struct Mailbox {
    pub signals: Arc<Signals>,
    memory: HostMemory,
    /// Where the misses, the picks, the sources, the inputs and the sums start, and where the last end.
    starts: [usize; 6],
}

/// The lists of a request, each as long as it can be.
pub struct Contents<'a> {
    pub misses: &'a [Miss],
    pub picks: &'a [CpuPick],
    pub sources: &'a mut [ExpertCopy],
    pub inputs: &'a [u8],
    pub sums: &'a mut [f32],
}

/// The bytes of a linear's input, with what aligns the next.
pub fn input_bytes(bank: &Bank, linear: &RoutedLinear, rows: usize) -> usize {
    (2 * rows * linear.vectors * bank.matrices[linear.matrix].1.cols).next_multiple_of(16)
}

fn starts(program: &Program) -> [usize; 6] {
    let (picks, mut inputs, mut sums) = (program.banks.iter().map(Bank::max_picks).max().unwrap_or(0), 0, 0);
    let lists: [&LaunchList; 3] = [&program.single, &program.batch, &program.prefill];
    for used in lists.iter().flat_map(|list| &list.launches).flat_map(|launch| &launch.experts) {
        let bank = &program.banks[used.bank];
        let rows = program.prefill.max_rows.min(MAX_CPU_PROMPT_ROWS).max(bank.decode_rows);
        let matrix_rows = |own: &RoutedLinear| bank.matrices[own.matrix].1.tiles() * sinter_lowering::TILE_ROWS;
        inputs = used.linears.iter().map(|own| input_bytes(bank, own, rows)).sum::<usize>().max(inputs);
        sums = (4 * rows * bank.chosen * used.linears.iter().map(matrix_rows).sum::<usize>()).max(sums);
    }
    let lists = [size_of::<Miss>(), size_of::<CpuPick>(), size_of::<ExpertCopy>()].map(|each| picks * each);
    let mut end = 0;
    [0, lists[0], lists[1], lists[2], inputs, sums].map(|bytes| {
        end += bytes.next_multiple_of(ALIGN);
        end
    })
}

impl Mailbox {
    /// The part that the CPU's inputs and sums take. The rest is a few pages.
    pub fn cpu_bytes(program: &Program) -> usize {
        let starts = starts(program);
        starts[5] - starts[3]
    }

    pub fn new(device: &dyn Device, program: &Program) -> Result<Mailbox, EngineError> {
        let (starts, mut memory) = (starts(program), device.alloc_host(2 * ALIGN as u64)?);
        let signals = Arc::new(Signals { start: memory.bytes_mut().as_mut_ptr() as usize, memory });
        Ok(Mailbox { signals, memory: device.alloc_host(starts[5] as u64)?, starts })
    }

    /// A header with the addresses of the mailbox's parts.
    pub fn header(&self) -> abi::ExpertCache {
        let (signals, start) = (self.signals.memory.buffer().address(), self.memory.buffer().address());
        let [misses, picks, sources, inputs, sums, _] = self.starts.map(|offset| start + offset as u64);
        abi::ExpertCache {
            request: signals.into(),
            reply: (signals + ALIGN as u64).into(),
            host_misses: misses.into(),
            host_picks: picks.into(),
            sources: sources.into(),
            cpu_inputs: inputs.into(),
            cpu_sums: sums.into(),
            ..Default::default()
        }
    }

    pub fn inputs(&self) -> Buffer {
        self.memory.buffer().slice(self.starts[3]..self.starts[4])
    }

    pub fn contents(&mut self) -> Contents<'_> {
        let [_, picks, sources, inputs, sums, _] = self.starts;
        let (rest, own_sums) = self.memory.bytes_mut().split_at_mut(sums);
        let (rest, own_inputs) = rest.split_at_mut(inputs);
        let (rest, own_sources) = rest.split_at_mut(sources);
        let whole_sources = own_sources.len() - own_sources.len() % size_of::<ExpertCopy>();
        Contents {
            misses: bytemuck::cast_slice(&rest[..picks]),
            picks: bytemuck::cast_slice(&rest[picks..]),
            sources: bytemuck::cast_slice_mut(&mut own_sources[..whole_sources]),
            inputs: own_inputs,
            sums: bytemuck::cast_slice_mut(own_sums),
        }
    }
}
