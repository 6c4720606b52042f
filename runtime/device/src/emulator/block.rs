//! Runs the threads of one block as fibres on the calling thread.
//!
//! A fibre runs until it needs other threads, then hands over to the next that is ready. Ready fibres form a stack, so
//! a warp gets as far ahead of the others as barriers let it, which is what exposes a missing one. The order of warps
//! and lanes is random but repeatable. A failing fibre is abandoned, so the frames here own nothing while they switch.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;

use super::abi::{Call, Kernel, POISON, STACK_BYTES, STAGGER_BYTES, Thread, WARP, record_address};
use super::{context, warp};
use crate::Launch;
use crate::error::DeviceError;
use crate::mapping::{GUARD_BYTES, Mapping};

pub const MAX_THREADS: usize = 1024;
const SHARED_ALIGN: usize = 128;

thread_local! {
    /// The block whose fibres are running on this thread.
    static RUNNING: Cell<*mut Block> = const { Cell::new(std::ptr::null_mut()) };
}

#[repr(C)]
struct Fibre {
    thread: Thread,
    context: usize,
    block: *mut Block,
}

const _: () = assert!(size_of::<Fibre>() <= STAGGER_BYTES);

/// A call, and the line that it was made from.
type Site = (Call, i32);

/// The threads that wait for each other at one call.
#[derive(Clone, Copy, Default)]
struct Meeting {
    arrived: u32,
    site: Option<Site>,
}

impl Meeting {
    fn join(&mut self, site: Site) -> Result<(), String> {
        self.arrived += 1;
        match self.site.replace(site) {
            Some(other) if other != site => Err(format!(
                "divergent barrier: {:?} on line {} meets {:?} on line {}",
                site.0, site.1, other.0, other.1
            )),
            _ => Ok(()),
        }
    }

    /// As `join`, for a thread that is neither the first nor the last of `expected`, and is at the right site.
    fn join_quickly(&mut self, site: Site, expected: u32) -> bool {
        let is_plain = self.site == Some(site) && self.arrived + 1 < expected;
        self.arrived += u32::from(is_plain);
        is_plain
    }
}

#[derive(Clone, Copy)]
enum InFlight {
    Copy { to: usize, bytes: [u8; 16] },
    EndOfGroup,
}

#[derive(Default)]
struct Copies {
    queue: VecDeque<InFlight>,
    groups: u32,
}

pub enum Fault {
    Signal { number: i32, address: usize },
    Message(String),
}

pub struct Failure {
    pub block: [u32; 2],
    pub thread: usize,
    pub fault: Fault,
}

pub struct Block {
    stacks: Mapping,
    guarded_stacks: usize,
    shared_memory: Mapping,
    shared: Range<usize>,
    entry: Option<unsafe extern "C" fn(*const u64)>,
    args: usize,
    /// The context of `run_block` while fibres run.
    host: usize,
    current: usize,
    ready: Vec<u16>,
    /// For each warp, a bit for every lane that has not exited.
    live_lanes: Vec<u32>,
    live_threads: u32,
    warp_meetings: Vec<Meeting>,
    barrier: Meeting,
    copies: Vec<Copies>,
    awaited_inputs: bool,
    /// Whether a thread has made any call. A block that has not is taken to have had no work.
    is_busy: bool,
    fault: Option<Fault>,
    random: u64,
}

impl Block {
    pub fn new(shared_bytes: u32) -> Result<Block, DeviceError> {
        Ok(Block {
            stacks: Mapping::new((MAX_THREADS * STACK_BYTES) as u64, STACK_BYTES)?,
            guarded_stacks: 0,
            shared_memory: Mapping::new((shared_bytes as usize).next_multiple_of(SHARED_ALIGN) as u64, SHARED_ALIGN)?,
            shared: 0..0,
            entry: None,
            args: 0,
            host: 0,
            current: 0,
            ready: Vec::with_capacity(MAX_THREADS),
            live_lanes: Vec::new(),
            live_threads: 0,
            warp_meetings: Vec::new(),
            barrier: Meeting::default(),
            copies: (0..MAX_THREADS).map(|_| Copies::default()).collect(),
            awaited_inputs: false,
            is_busy: false,
            fault: None,
            random: 0x9E37_79B9_7F4A_7C15,
        })
    }

    /// Runs every block of a launch whose sizes have been checked.
    pub fn run_grid(&mut self, kernel: Kernel, launch: &Launch) -> Result<(), Failure> {
        // The stacks' guard pages are made on demand, because a process may have only so many mappings.
        while self.guarded_stacks < launch.threads as usize {
            let base = self.stacks.address() as usize + self.guarded_stacks * STACK_BYTES;
            // SAFETY: the range is the bottom of a stack that nothing uses yet.
            unsafe { libc::mprotect(base as *mut _, GUARD_BYTES, libc::PROT_NONE) };
            self.guarded_stacks += 1;
        }
        self.entry = Some(kernel.entry);
        self.args = launch.args.as_ptr() as usize;
        let [width, height] = launch.grid.map(u64::from);
        let blocks = width * height;
        // A prime above any block count makes the stride a permutation.
        let (first, stride) = (self.random(), ((1u64 << 61) - 1) % blocks);
        let mut index = first % blocks;
        let mut is_ordered = !launch.dependent;
        for done in 1..=blocks {
            let block = [(index % width) as u32, (index / width) as u32];
            self.run_block(launch, block).map_err(|fault| Failure { block, thread: self.current, fault })?;
            // A dependent launch that never waits would let the next launch overtake the one before it.
            is_ordered |= self.awaited_inputs;
            if done == blocks && !is_ordered {
                let fault = Fault::Message("the launch is dependent, but no block called pdl_wait()".into());
                return Err(Failure { block, thread: self.current, fault });
            }
            index = (index + stride) % blocks;
        }
        Ok(())
    }

    fn run_block(&mut self, launch: &Launch, block: [u32; 2]) -> Result<(), Fault> {
        let threads = launch.threads as usize;
        let padded_bytes = (launch.shared_bytes as usize).next_multiple_of(SHARED_ALIGN);
        let offset = self.shared_memory.bytes().len() - padded_bytes;
        self.shared_memory.bytes_mut()[offset..].fill(POISON);
        let shared = self.shared_memory.address() as usize + offset;
        self.shared = shared..shared + launch.shared_bytes as usize;
        self.live_lanes.clear();
        self.live_lanes
            .extend((0..threads).step_by(WARP).map(|first| u32::MAX >> (first + WARP).saturating_sub(threads)));
        self.live_threads = launch.threads;
        self.warp_meetings.clear();
        self.warp_meetings.resize(self.live_lanes.len(), Meeting::default());
        (self.barrier, self.awaited_inputs, self.is_busy) = (Meeting::default(), false, false);
        for copies in &mut self.copies[..threads] {
            copies.queue.clear();
            copies.groups = 0;
        }
        self.ready.clear();
        self.wake_block();

        let this: *mut Block = self;
        // SAFETY: each record and frame lies in its own stack. While fibres run, the block is reached only by `this`.
        unsafe {
            for index in 0..launch.threads {
                let fibre = (*this).fibre(index as usize);
                let thread =
                    Thread { call, shared, pointers: [0; 2], words: [0; 10], index, block, blocks: launch.grid };
                fibre.write(Fibre { thread, context: context::prepare(fibre as usize, start), block: this });
            }
            RUNNING.set(this);
            hand_over(this, &raw mut (*this).host);
            RUNNING.set(std::ptr::null_mut());
        }

        if let Some(fault) = self.fault.take() {
            return Err(fault);
        }
        let problem = if self.live_threads > 0 {
            let sites = self.warp_meetings.iter().chain([&self.barrier]).filter_map(|meeting| meeting.site);
            let mut sites: Vec<_> = sites.map(|(call, line)| format!("{call:?} on line {line}")).collect();
            sites.dedup();
            format!("deadlock: {} threads wait at {}", self.live_threads, sites.join(" and "))
        } else if self.shared_memory.bytes()[offset + self.shared.len()..].iter().any(|&byte| byte != POISON) {
            format!("the block wrote beyond its {} bytes of shared memory", self.shared.len())
        } else if launch.dependent && self.is_busy && !self.awaited_inputs {
            "the launch is dependent, but the block never called pdl_wait()".into()
        } else {
            return Ok(());
        };
        Err(Fault::Message(problem))
    }

    pub fn shared(&self) -> Range<usize> {
        self.shared.clone()
    }

    fn fibre(&self, thread: usize) -> *mut Fibre {
        record_address(self.stacks.address() as usize + thread * STACK_BYTES) as *mut Fibre
    }

    fn random(&mut self) -> u64 {
        self.random ^= self.random << 13;
        self.random ^= self.random >> 7;
        self.random ^= self.random << 17;
        self.random >> 16
    }

    fn wake_warp(&mut self, warp: usize) {
        let (random, live) = (self.random() as usize, self.live_lanes[warp]);
        let (first, stride) = (random % WARP, (random / WARP % WARP) | 1);
        let threads: [u16; WARP] = std::array::from_fn(|i| (warp * WARP + (first + i * stride) % WARP) as u16);
        if live == u32::MAX {
            self.ready.extend(threads);
        } else {
            self.ready.extend(threads.into_iter().filter(|thread| live >> (thread % WARP as u16) & 1 == 1));
        }
    }

    fn wake_block(&mut self) {
        let mut order = [0; MAX_THREADS / WARP];
        let warps = self.live_lanes.len();
        for warp in 0..warps {
            order[warp] = warp;
            order.swap(warp, self.random() as usize % (warp + 1));
        }
        order[..warps].iter().for_each(|&warp| self.wake_warp(warp));
    }

    /// Its large frame would make every call touch more of its fibre's stack.
    #[inline(never)]
    fn complete(&mut self, warp: usize, (call, line): Site) -> Result<(), String> {
        let live = self.live_lanes[warp];
        let thread = |lane| {
            // SAFETY: the records are distinct, and their fibres are suspended or inside `call`.
            (live >> lane & 1 == 1).then(|| unsafe { &mut (*self.fibre(warp * WARP + lane)).thread })
        };
        // SAFETY: `serve` checked each lane's pointer as it arrived.
        unsafe { warp::complete(call, &mut std::array::from_fn(thread)) }
            .map_err(|why| format!("{why} (line {line})"))?;
        self.warp_meetings[warp] = Meeting::default();
        self.wake_warp(warp);
        Ok(())
    }

    /// Releases the warp's meeting and the block's barrier if nobody is missing from them.
    #[inline(always)]
    fn release(&mut self, warp: usize) -> Result<(), String> {
        let meeting = self.warp_meetings[warp];
        if let Some(site) = meeting.site.filter(|_| meeting.arrived == self.live_lanes[warp].count_ones()) {
            self.complete(warp, site)?;
        }
        if self.barrier.site.is_some() && self.barrier.arrived == self.live_threads {
            self.barrier = Meeting::default();
            self.wake_block();
        }
        Ok(())
    }

    fn check_shared(&self, address: usize, (call, line): Site) -> Result<(), String> {
        if address.is_multiple_of(16) && address >= self.shared.start && address.saturating_add(16) <= self.shared.end {
            return Ok(());
        }
        let (offset, bytes) = (address.wrapping_sub(self.shared.start) as isize, self.shared.len());
        Err(format!(
            "{call:?} on line {line}: offset {offset} is misaligned or outside the {bytes} bytes of shared memory"
        ))
    }

    /// Serves the 30 lanes in 32 whose call only adds them to a meeting. Returns whether this was such a call.
    #[inline(always)]
    fn serve_quickly(&mut self, site: Site) -> bool {
        let warp = self.current / WARP;
        match site.0 {
            Call::SyncBlock => self.barrier.join_quickly(site, self.live_threads),
            Call::LoadMatrices | Call::LoadMatricesTransposed => false,
            _ => self.warp_meetings[warp].join_quickly(site, self.live_lanes[warp].count_ones()),
        }
    }

    /// Returns whether the current thread must give way.
    #[inline(never)]
    fn serve(&mut self, site: Site, [shared, global]: [usize; 2], operand: u32) -> Result<bool, String> {
        let warp = self.current / WARP;
        self.is_busy = true;
        match site.0 {
            Call::AwaitInputs => self.awaited_inputs = true,
            Call::CopyAsync => {
                self.check_shared(shared, site)?;
                if operand != 0 && !global.is_multiple_of(16) {
                    return Err(format!("CopyAsync on line {}: the source {global:#x} is misaligned", site.1));
                }
                // SAFETY: the destination was checked. A bad source faults as the kernel's own reads do.
                let bytes = unsafe {
                    (shared as *mut [u8; 16]).write([POISON; 16]);
                    if operand == 0 { [0; 16] } else { (global as *const [u8; 16]).read_volatile() }
                };
                self.copies[self.current].queue.push_back(InFlight::Copy { to: shared, bytes });
            }
            Call::CommitCopies => {
                let copies = &mut self.copies[self.current];
                copies.queue.push_back(InFlight::EndOfGroup);
                copies.groups += 1;
            }
            Call::WaitCopies => {
                let copies = &mut self.copies[self.current];
                while copies.groups > operand {
                    match copies.queue.pop_front() {
                        // SAFETY: the destination was checked when the copy began.
                        Some(InFlight::Copy { to, bytes }) => unsafe { (to as *mut [u8; 16]).write(bytes) },
                        _ => copies.groups -= 1,
                    }
                }
            }
            call => {
                if matches!(call, Call::LoadMatrices | Call::LoadMatricesTransposed) {
                    self.check_shared(shared, site)?;
                }
                if call == Call::SyncBlock { &mut self.barrier } else { &mut self.warp_meetings[warp] }.join(site)?;
                self.release(warp)?;
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Suspends the caller into `save` and resumes a ready fibre, or the host if there is none.
///
/// # Safety
/// `block` is the running block, and no reference to it is live.
#[inline(always)]
unsafe fn hand_over(block: *mut Block, save: *mut usize) {
    // SAFETY: ready fibres and the host are suspended, except for the caller, which is not switched to.
    unsafe {
        let target = match (*block).ready.pop() {
            Some(next) => {
                (*block).current = next.into();
                &raw mut (*(*block).fibre(next.into())).context
            }
            None => &raw mut (*block).host,
        };
        if target != save {
            context::switch(save, *target);
        }
    }
}

/// Abandons the block that is running on this thread. Returns only if there is none.
pub fn abandon(fault: Fault) {
    let block = RUNNING.get();
    if !block.is_null() {
        // SAFETY: the host is suspended in `run_block`, and the frames left behind are never resumed.
        unsafe {
            (*block).fault = Some(fault);
            context::switch(&mut 0, (*block).host);
        }
    }
}

unsafe extern "C" fn call(thread: *mut Thread, call: Call, line: i32) {
    let fibre = thread.cast::<Fibre>();
    // SAFETY: kernels pass their own record, which begins a `Fibre` of the running block.
    unsafe {
        let block = (*fibre).block;
        let serve = || (*block).serve((call, line), (*thread).pointers, (*thread).words[0]);
        if (*block).serve_quickly((call, line)) || serve().map_err(|why| abandon(Fault::Message(why))) == Ok(true) {
            hand_over(block, &raw mut (*fibre).context);
        }
    }
}

extern "C" fn start() -> ! {
    let block = RUNNING.get();
    // SAFETY: fibres start only under `run_block`, which has set the block, the entry and the arguments.
    unsafe {
        let thread = (*block).current;
        if let Some(entry) = (*block).entry {
            entry((*block).args as *const u64);
        }
        let state = &mut *block;
        state.live_lanes[thread / WARP] &= !(1 << (thread % WARP));
        state.live_threads -= 1;
        if let Err(why) = state.release(thread / WARP) {
            abandon(Fault::Message(why));
        }
        hand_over(block, &mut 0);
    }
    unreachable!("a fibre that has exited is never resumed")
}
