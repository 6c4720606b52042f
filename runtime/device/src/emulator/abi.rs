//! What compiled kernels and the emulator share. These declarations mirror `host.h`.

pub const WARP: usize = 32;

/// Memory that nothing has written holds this byte, which is a NaN as any float, and far out of range as an index.
pub const POISON: u8 = 0xFF;

pub const STACK_BYTES: usize = 1 << 20;
/// Seven cache lines more than a page, so that the tops of the stacks share no set of a cache or of a TLB.
pub const STAGGER_BYTES: usize = 4096 + 448;
const STAGGERS: usize = 64;

/// Where the record of the thread that runs on a stack lies. The stack proper begins below it.
pub fn record_address(stack_base: usize) -> usize {
    stack_base + STACK_BYTES - (stack_base / STACK_BYTES % STAGGERS + 1) * STAGGER_BYTES
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Kernel {
    pub entry: unsafe extern "C" fn(args: *const u64),
    pub threads: u64,
    pub args_bytes: u64,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(dead_code, reason = "kernels construct the variants")]
pub enum Call {
    SyncBlock,
    SyncWarp,
    Shuffle,
    Ballot,
    WarpMax,
    WarpMin,
    Mma,
    LoadMatrices,
    LoadMatricesTransposed,
    CopyAsync,
    CommitCopies,
    WaitCopies,
    AwaitInputs,
    SyncThreads,
    Poll,
}

#[repr(C)]
pub struct Thread {
    pub call: unsafe extern "C" fn(thread: *mut Thread, call: Call, line: i32),
    pub shared: usize,
    pub pointers: [usize; 2],
    /// A call's operands, and then its results.
    pub words: [u32; 10],
    pub index: u32,
    pub block: [u32; 2],
    pub blocks: [u32; 2],
}
