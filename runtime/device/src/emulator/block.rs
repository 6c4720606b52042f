//! Runs the threads of one block as fibres on the calling thread.
//!
//! A fibre runs until it needs other threads, then hands over to the next that is ready. Ready fibres form a stack, so
//! a warp gets as far ahead of the others as barriers let it, which is what exposes a missing one. The order of warps
//! and lanes is random but repeatable. A failing fibre is abandoned, so the frames here own nothing while they switch.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use super::abi::{Call, Kernel, POISON, STACK_BYTES, STAGGER_BYTES, Thread, WARP, record_address};
use super::{context, warp};
use crate::Launch;
use crate::error::DeviceError;
use crate::mapping::{GUARD_BYTES, Mapping};

pub const MAX_THREADS: usize = 1024;
const NAMED_BARRIERS: usize = 4;
const SHARED_ALIGN: usize = 128;

thread_local! {
    /// The block whose fibres are running on this thread.
    static RUNNING: Cell<*mut Block> = const { Cell::new(std::ptr::null_mut()) };
}

#[repr(C)]
struct Fibre {
    thread: Thread,
    context: usize,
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
    place: [u32; 2],
    /// The context of `resume` while fibres run.
    host: usize,
    current: usize,
    ready: Vec<u16>,
    /// For each warp, a bit for every lane that has not exited.
    live_lanes: Vec<u32>,
    live_threads: u32,
    warp_meetings: Vec<Meeting>,
    barrier: Meeting,
    /// Barriers for some of the warps, each with a bit for those that wait at it.
    named: [(Meeting, u32); NAMED_BARRIERS],
    /// The threads that wait for memory to change.
    polling: Vec<(u16, Site)>,
    has_moved: bool,
    copies: Vec<Copies>,
    pub awaited_inputs: bool,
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
            place: [0; 2],
            host: 0,
            current: 0,
            ready: Vec::with_capacity(MAX_THREADS),
            live_lanes: Vec::new(),
            live_threads: 0,
            warp_meetings: Vec::new(),
            barrier: Meeting::default(),
            named: Default::default(),
            polling: Vec::new(),
            has_moved: false,
            copies: (0..MAX_THREADS).map(|_| Copies::default()).collect(),
            awaited_inputs: false,
            is_busy: false,
            fault: None,
            random: 0x9E37_79B9_7F4A_7C15,
        })
    }

    /// Makes this a block of a launch, with all its threads ready. The launch must outlive its run.
    pub fn start(&mut self, kernel: Kernel, launch: &Launch, block: [u32; 2]) {
        // The stacks' guard pages are made on demand, because a process may have only so many mappings.
        while self.guarded_stacks < launch.threads as usize {
            let base = self.stacks.address() as usize + self.guarded_stacks * STACK_BYTES;
            // SAFETY: the range is the bottom of a stack that nothing uses yet.
            unsafe { libc::mprotect(base as *mut _, GUARD_BYTES, libc::PROT_NONE) };
            self.guarded_stacks += 1;
        }
        (self.entry, self.args, self.place) = (Some(kernel.entry), launch.args.as_ptr() as usize, block);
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
        self.named = Default::default();
        self.ready.clear();
        self.polling.clear();
        self.wake_warps(u32::MAX);

        for index in 0..launch.threads {
            let fibre = self.fibre(index as usize);
            let thread = Thread { call, shared, pointers: [0; 2], words: [0; 10], index, block, blocks: launch.grid };
            // SAFETY: each record and frame lies in its own stack.
            unsafe { fibre.write(Fibre { thread, context: context::prepare(fibre as usize, start) }) };
        }
    }

    /// Runs the threads until all wait or poll. Returns whether any did more than poll.
    pub fn resume(&mut self) -> Result<bool, Failure> {
        self.ready.extend(self.polling.drain(..).map(|(thread, _)| thread));
        self.has_moved = false;
        let this: *mut Block = self;
        RUNNING.set(this);
        // SAFETY: while fibres run, the block is reached only by `this`.
        unsafe { hand_over(this, &raw mut (*this).host) };
        RUNNING.set(std::ptr::null_mut());
        let failure = |fault| Failure { block: self.place, thread: self.current, fault };
        self.fault.take().map_or(Ok(self.has_moved), |fault| Err(failure(fault)))
    }

    pub fn has_live_threads(&self) -> bool {
        self.live_threads > 0
    }

    /// For a block that can run no further.
    pub fn check_end(&self, launch: &Launch) -> Result<(), Failure> {
        let beyond = &self.shared_memory.bytes()[self.shared.end - self.shared_memory.address() as usize..];
        if self.has_live_threads() {
            let meetings = self.warp_meetings.iter().chain([&self.barrier]).chain(self.named.iter().map(|own| &own.0));
            let sites = meetings.filter_map(|meeting| meeting.site).chain(self.polling.iter().map(|own| own.1));
            let sites = BTreeSet::from_iter(sites.map(|(call, line)| format!("{call:?} on line {line}")));
            let sites = Vec::from_iter(sites).join(" and ");
            Err(self.failure(format!("deadlock: {} threads wait at {sites}", self.live_threads)))
        } else if beyond.iter().any(|&byte| byte != POISON) {
            Err(self.failure(format!("the block wrote beyond its {} bytes of shared memory", self.shared.len())))
        } else if launch.dependent && self.is_busy && !self.awaited_inputs {
            Err(self.failure("the launch is dependent, but the block never called pdl_wait()"))
        } else {
            Ok(())
        }
    }

    pub fn failure(&self, message: impl Into<String>) -> Failure {
        Failure { block: self.place, thread: self.current, fault: Fault::Message(message.into()) }
    }

    pub fn shared(&self) -> Range<usize> {
        self.shared.clone()
    }

    fn fibre(&self, thread: usize) -> *mut Fibre {
        record_address(self.stacks.address() as usize + thread * STACK_BYTES) as *mut Fibre
    }

    pub fn random(&mut self) -> u64 {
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

    /// `chosen` has a bit for each.
    fn wake_warps(&mut self, chosen: u32) {
        let mut order = [0; MAX_THREADS / WARP];
        let warps = self.live_lanes.len();
        for warp in 0..warps {
            order[warp] = warp;
            order.swap(warp, self.random() as usize % (warp + 1));
        }
        order[..warps].iter().filter(|&&warp| chosen >> warp & 1 == 1).for_each(|&warp| self.wake_warp(warp));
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
            self.wake_warps(u32::MAX);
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
            Call::LoadMatrices | Call::LoadMatricesTransposed | Call::SyncThreads | Call::Poll => false,
            _ => self.warp_meetings[warp].join_quickly(site, self.live_lanes[warp].count_ones()),
        }
    }

    /// Returns whether the current thread must give way.
    #[inline(never)]
    fn serve(
        &mut self,
        site: Site,
        [shared, global]: [usize; 2],
        [operand, threads]: [u32; 2],
    ) -> Result<bool, String> {
        let warp = self.current / WARP;
        self.is_busy = true;
        self.has_moved |= site.0 != Call::Poll;
        match site.0 {
            Call::Poll => {
                self.polling.push((self.current as u16, site));
                return Ok(true);
            }
            Call::SyncThreads => {
                let (meeting, warps) = self.named.get_mut(operand as usize).ok_or("there is no such barrier")?;
                meeting.join(site)?;
                *warps |= 1 << warp;
                if meeting.arrived == threads {
                    let (_, warps) = std::mem::take(&mut self.named[operand as usize]);
                    if warps.count_ones() * WARP as u32 != threads {
                        return Err(format!("the barrier on line {} was met by parts of warps", site.1));
                    }
                    self.wake_warps(warps);
                }
                return Ok(true);
            }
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
        // SAFETY: the host is suspended in `resume`, and the frames left behind are never resumed.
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
        let block = RUNNING.get();
        let serve = || (*block).serve((call, line), (*thread).pointers, [(*thread).words[0], (*thread).words[1]]);
        if (*block).serve_quickly((call, line)) || serve().map_err(|why| abandon(Fault::Message(why))) == Ok(true) {
            hand_over(block, &raw mut (*fibre).context);
        }
    }
}

extern "C" fn start() -> ! {
    let block = RUNNING.get();
    // SAFETY: fibres start only under `resume`, once the block, the entry and the arguments are set.
    unsafe {
        let thread = (*block).current;
        if let Some(entry) = (*block).entry {
            entry((*block).args as *const u64);
        }
        let state = &mut *block;
        state.live_lanes[thread / WARP] &= !(1 << (thread % WARP));
        state.live_threads -= 1;
        state.has_moved = true;
        if let Err(why) = state.release(thread / WARP) {
            abandon(Fault::Message(why));
        }
        hand_over(block, &mut 0);
    }
    unreachable!("a fibre that has exited is never resumed")
}
