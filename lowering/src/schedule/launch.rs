//! Launches, and the lists in which they run.

use sinter_ir::ValueId;

use super::kernel::Kernel;
use super::memory::{Arg, Bindings, Region};
use crate::WARP;

#[derive(Clone, Debug)]
pub struct Launch {
    /// The RON path of what it computes.
    pub name: String,
    pub kernel: Kernel,
    /// What a `Tuning` knows it by, if it has variants.
    pub shape: Option<String>,
    pub covers: Covers,
    pub grid: Grid,
    pub threads: usize,
    /// The blocks that must fit in a multiprocessor's registers together.
    pub resident_blocks: usize,
    pub shared_bytes: usize,
    /// It runs within its list's persistent kernel.
    pub is_task: bool,
    pub join: Join,
    pub release: Release,
    /// The earlier launches of its list that wrote the buffers which it uses.
    pub waits_for: Vec<usize>,
    pub bindings: Bindings,
    /// The values that are complete once it has run. Later launches may reuse their regions.
    pub writes: Vec<(ValueId, Region)>,
    pub traffic: Traffic,
    pub experts: Vec<ExpertUse>,
}

impl Launch {
    /// A launch that is named after its kernel, is bound to no memory, and is not yet joined to others.
    pub(crate) fn new(kernel: Kernel, grid: Grid, threads: usize, shared_bytes: usize) -> Launch {
        Launch {
            name: kernel.label().into(),
            kernel,
            shape: None,
            covers: Covers::Step,
            grid,
            threads,
            resident_blocks: 1,
            shared_bytes,
            is_task: false,
            join: Join::Plain,
            release: Release::BySkeleton,
            waits_for: Vec::new(),
            bindings: Bindings::default(),
            writes: Vec::new(),
            traffic: Traffic::default(),
            experts: Vec::new(),
        }
    }

    pub fn warps(&self) -> usize {
        self.threads / WARP
    }
}

/// The launches that carry out one launch of a plan. The last of them completes its buffers.
#[derive(Clone, Debug)]
pub struct OpLaunches {
    pub launches: Vec<Launch>,
    pub scratch_bytes: usize,
}

impl From<Launch> for OpLaunches {
    fn from(launch: Launch) -> OpLaunches {
        OpLaunches { launches: vec![launch], scratch_bytes: 0 }
    }
}

impl OpLaunches {
    /// The op of a prefill step: this one on its chunks, after `decoding` on what `covers` says of its other spans.
    pub(crate) fn on_chunks_after(self, decoding: OpLaunches, covers: Covers) -> OpLaunches {
        let first = decoding.launches.into_iter().map(|launch| Launch { covers, ..launch });
        let chunks = self.launches.into_iter().map(|launch| Launch { covers: Covers::EachChunk, ..launch });
        OpLaunches {
            launches: first.chain(chunks).collect(),
            scratch_bytes: self.scratch_bytes.max(decoding.scratch_bytes),
        }
    }

    pub(crate) fn last_mut(&mut self) -> &mut Launch {
        self.launches.last_mut().expect("every op has a launch")
    }
}

/// Which part of a step one run of a launch works on. A prefill step has spans of two kinds: a *chunk* is several tokens
/// without drafts, and any other span *decodes*. Ops that mix tokens have a kernel for each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Covers {
    /// It runs once, on all rows.
    Step,
    /// It runs once, and its grid counts spans in place of rows.
    Spans,
    /// As `Spans`, but only if some span decodes.
    DecodingSpans,
    /// It runs once for each chunk, with its buffers starting at that chunk.
    EachChunk,
    /// It runs once for each run of neighbouring rows that decode, up to this many, with its buffers starting there.
    DecodingRows(usize),
}

/// How a launch follows the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Join {
    /// It starts once the launch before has ended.
    Plain,
    /// Programmatic dependent launch: it starts once the launch before releases it, and waits for that one's end only
    /// when it needs its inputs. Cards before sm_90 run it as a plain launch.
    Pdl,
}

/// When a launch lets a dependent one start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    AtStart,
    /// Once it has its own inputs. The next launch may then read whatever came before this one without waiting.
    AfterInputs,
    /// The kernel family fixes the moment, which may be the kernel's end.
    BySkeleton,
}

/// The blocks of a launch. Those along y follow from the rows that it covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub x: usize,
    pub(crate) y_per_row: usize,
    pub(crate) y_rows_per_block: usize,
    pub(crate) y_extra: usize,
}

impl Grid {
    pub fn blocks(&self, rows: usize) -> [u32; 2] {
        [self.x as u32, ((rows * self.y_per_row).div_ceil(self.y_rows_per_block) + self.y_extra) as u32]
    }

    pub(crate) fn fixed(x: usize, y: usize) -> Grid {
        Grid { x, y_per_row: 0, y_rows_per_block: 1, y_extra: y }
    }

    /// For `Covers::Spans`.
    pub(crate) fn per_span(x: usize, y_per_span: usize) -> Grid {
        Grid { y_per_row: y_per_span, ..Grid::per_row(x) }
    }

    pub(crate) fn per_row(x: usize) -> Grid {
        Grid::per_rows(x, 1)
    }

    pub(crate) fn per_rows(x: usize, y_rows_per_block: usize) -> Grid {
        Grid { x, y_per_row: 1, y_rows_per_block, y_extra: 0 }
    }
}

/// Launches to run in order. Emission keeps the list and changes the type of its launches.
#[derive(Clone, Debug)]
pub struct LaunchList<L = Launch> {
    pub launches: Vec<L>,
    /// Applies the logged updates of each span's first rows. It needs the list's arena and step.
    pub commit: Vec<L>,
    /// If any launch is a task.
    pub persistent: Option<PersistentKernel>,
    pub max_rows: usize,
    /// The rows that the rollback log has room for.
    pub log_rows: usize,
    /// Each launch list has an arena of its own, which needs no clearing.
    pub arena_bytes: usize,
    pub input: Option<Region>,
    /// The `f32` logits, except in `prefill`.
    pub output: Region,
    /// In the order of the graph's exports.
    pub exports: Vec<Region>,
    /// With `CompileOptions::cut_layers`: one before each layer but the first.
    pub cuts: Vec<Cut>,
    /// In a stage: what it takes from the stage before, and what it leaves for the next.
    pub receives: Vec<LiveRows>,
    pub sends: Vec<LiveRows>,
}

impl<L> LaunchList<L> {
    pub fn with_launches<M>(&self, launches: Vec<M>, commit: Vec<M>) -> LaunchList<M> {
        LaunchList {
            launches,
            commit,
            persistent: self.persistent,
            max_rows: self.max_rows,
            log_rows: self.log_rows,
            arena_bytes: self.arena_bytes,
            input: self.input,
            output: self.output,
            exports: self.exports.clone(),
            cuts: self.cuts.clone(),
            receives: self.receives.clone(),
            sends: self.sends.clone(),
        }
    }
}

/// The sizes of `persistent.cuh`. Its shared memory has its own controls, then what a task uses, and then the ring.
#[derive(Clone, Copy, Debug)]
pub struct PersistentKernel {
    /// Those that run tasks.
    pub warps: usize,
    pub task_offset: usize,
    pub ring_offset: usize,
    pub slots: usize,
    pub slot_bytes: usize,
    /// The most chunks that are on their way to the ring.
    pub in_flight: usize,
    /// The producer uses `cp.async.bulk`, and otherwise `cp.async`.
    pub bulk_copies: bool,
}

impl PersistentKernel {
    /// With the producer's warp, and the one that watches the other blocks.
    pub fn threads(&self) -> usize {
        (self.warps + 2) * WARP
    }

    pub fn shared_bytes(&self) -> usize {
        self.ring_offset + self.slots * self.slot_bytes
    }
}

/// The draft head's side of a round. The model's launch lists end by keeping their rows' hidden states for it.
#[derive(Clone, Debug)]
pub struct Drafting<L = Launch> {
    /// Fills the head's input with the kept hidden state at each row's position.
    pub recall: L,
    /// The head's step on one row, or on spans of up to `DECODE_ROWS` rows in all. Each ends by feeding the next.
    pub single: LaunchList<L>,
    pub batch: LaunchList<L>,
    /// Adds one span of up to `absorb_rows` rows to the head's state, and computes nothing else.
    pub absorb: LaunchList<L>,
    pub absorb_rows: usize,
    /// The head's hidden state, as an index into the inputs and into the exports of the model's launch lists.
    pub input: usize,
    pub export: usize,
    /// The states from this one on are the head's.
    pub first_state: usize,
}

#[derive(Clone, Debug)]
pub struct Cut {
    /// The first launch after the cut.
    pub launch: usize,
    pub live: Vec<LiveRows>,
}

/// `[row][row_bytes]`, which are written before a cut and read after it.
#[derive(Clone, Copy, Debug)]
pub struct LiveRows {
    /// `Arg::Arena` or `Arg::Input`.
    pub place: Arg,
    pub row_bytes: usize,
}

/// How a launch reads one of `Memory::banks`.
#[derive(Clone, Debug)]
pub struct ExpertUse {
    pub bank: usize,
    /// `i64[row][chosen]`.
    pub route: Arg,
    /// No earlier launch of the list reads this bank.
    pub is_first: bool,
    /// In a decode step: this route is the last whose misses were given slots.
    pub is_fetched: bool,
    /// Only where `CompileOptions::cpu_experts` applies.
    pub linears: Vec<RoutedLinear>,
}

#[derive(Clone, Debug)]
pub struct RoutedLinear {
    /// An index into `Bank::matrices`.
    pub matrix: usize,
    /// `bf16[row][vectors][cols]`, with one vector, or one for each pick.
    pub input: Arg,
    pub vectors: usize,
    /// The input's elements lie at their `interleaved_position`.
    pub is_interleaved: bool,
}

/// The bytes of weights and state that a launch moves for one row.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub fixed_bytes: u64,
    pub bytes_per_position: u64,
    /// Sparse attention reads no more positions than this.
    pub max_positions: u64,
}

impl Traffic {
    pub fn bytes(&self, position: usize) -> u64 {
        self.fixed_bytes + self.bytes_per_position * (position as u64 + 1).min(self.max_positions)
    }
}
