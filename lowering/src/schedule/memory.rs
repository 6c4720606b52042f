//! The memory that launches refer to: weights, state, inputs and regions of the arena.

use std::collections::{BTreeMap, HashMap};

use sinter_ir::{DType, Data, Format, MatrixId, ParamId, ValueId};
use sinter_quant::Layout;

use crate::{Buffer, BufferId, HostIndex, KvCache, MAX_WIDE_ROWS, Source, Storage};

/// The words behind `Arg::Tickets`: attention takes one for each of up to 1,024 teams of each row.
pub const TICKETS: usize = 1024 * MAX_WIDE_ROWS;
/// `RoundArg::Kept` has this many bits for each span.
pub const KEPT_BITS: usize = 4;

/// Everything that outlives a step. An `Arg` indexes these lists.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub inputs: Vec<Input>,
    pub statics: Vec<Static>,
    pub banks: Vec<Bank>,
    pub states: Vec<State>,
    pub staged: Vec<StagedRows>,
    pub paging: Paging,
}

/// The geometry of the KV cache's page table.
#[derive(Clone, Copy, Debug, Default)]
pub struct Paging {
    pub page_tokens: usize,
    pub pages_per_sequence: usize,
}

/// One 64-bit field of a kernel's argument. Every allocation is aligned to 256 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arg {
    /// By value: how many rows the launch covers.
    Rows,
    /// The `Step` of `abi.cuh`, followed by its tables.
    Step,
    /// The step's `Row`s, from the first that the launch covers.
    StepRows,
    /// By value: the first row of the step's last span.
    LastSpanRow,
    /// `u32[sequences][pages_per_sequence]`.
    Pages,
    /// `TICKETS` words, zeroed once; kernels leave them zero. A persistent kernel counts in the last.
    Tickets,
    /// `u32[MAX_WIDE_ROWS]`: the sampled tokens.
    Sampled,
    Round(RoundArg),
    /// A byte offset into the launch list's arena.
    Arena(usize),
    Input(usize),
    Static(usize),
    State(usize),
    /// Resident: the bank's experts, one after another. Offloaded: the bank's part of `ExpertCache::addresses`, that
    /// is, the address of entry `first_expert`.
    Bank(usize),
    /// The `ExpertCache` of `abi.cuh`.
    ExpertCache,
    /// For a bank: a `u32` count of rows, and then `u32[row][chosen]`. Position `p` takes row `p % count`.
    RoutingTrace(usize),
    /// For an entry of `Memory::staged`: the fetched rows of one plane, as `[row][index][Plane::row_bytes]`.
    Staged {
        table: usize,
        plane: usize,
    },
}

/// Arguments that differ from step to step within a round of speculation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RoundArg {
    /// The `Step` for the head's sampler. Its rows are those that will verify each draft, so both get the same noise.
    SampleStep,
    /// The fields of `DraftTargets` in `drafting.cuh`.
    NextRows,
    VerifiedRows,
    VerifiedStride,
    /// By value: one word of the table that says how many rows each span keeps. A span with 0 is left as it is.
    Kept(usize),
}

/// Read-only memory, filled at load.
#[derive(Clone, Debug, PartialEq)]
pub enum Static {
    /// Its `f32` or `i64` elements.
    Param(ParamId),
    Const(Data),
    /// `Layout::bytes` bytes, from `Layout::pack`.
    Packed(MatrixId, Layout),
    /// A bank that is always resident, and is not among `Memory::banks`.
    Experts(Bank),
    /// A whole plane of a table, exactly as `Weights::read_plane` gives it. That of a streamed table belongs in host
    /// memory that kernels can read.
    Plane {
        table: MatrixId,
        plane: usize,
    },
}

/// The matrices that one route selects among. An expert is one blob of `expert_bytes`, a multiple of 256.
#[derive(Clone, Debug, PartialEq)]
pub struct Bank {
    pub experts: usize,
    pub expert_bytes: usize,
    /// Each matrix, its layout, and its offset in the blob.
    pub matrices: Vec<(MatrixId, Layout, usize)>,
    /// The experts of all earlier banks, counted together.
    pub first_expert: usize,
    /// How many experts a token uses.
    pub chosen: usize,
    /// The most rows of a decode step.
    pub decode_rows: usize,
}

impl Bank {
    /// The most picks of a decode step.
    pub fn max_picks(&self) -> usize {
        self.decode_rows * self.chosen
    }

    pub(crate) fn position_of(&self, matrix: MatrixId) -> usize {
        self.matrices.iter().position(|known| known.0 == matrix).expect("a bank holds all the matrices of its route")
    }
}

/// Memory that carries a sequence from step to step. None of it needs clearing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// `[sequence][bytes]`: rings, windows and recurrent matrices, which make up a snapshot.
    PerSequence { bytes: usize },
    /// `[page][bytes]`.
    PerPage { bytes: usize },
}

/// Before a step of `single`, `batch` or `prefill`, the host works out `index.rows(..)` for each of its tokens and
/// uploads those rows of each plane of `table`. For a plane with `tile_rows > 1`, that is row `r / tile_rows`.
#[derive(Clone, Debug)]
pub struct StagedRows {
    pub table: MatrixId,
    pub index: HostIndex,
}

/// `[row][row_bytes]` of `f32` or `i64`, which kernels only read. Equal `Input` nodes of several graphs share one.
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    pub name: String,
    pub row_bytes: usize,
    /// The most rows that a launch list reads.
    pub rows: usize,
}

/// `[row][parts][elements]` in the arena. The value is the sum of its parts.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub offset: usize,
    pub storage: Storage,
    pub elements: usize,
    pub parts: usize,
    /// Elements lie at their `interleaved_position`.
    pub interleaved: bool,
}

impl Region {
    pub fn row_bytes(&self) -> usize {
        self.parts * self.elements * self.storage.bytes()
    }
}

/// Where the things that one launch names are in memory.
#[derive(Clone, Debug, Default)]
pub struct Bindings {
    pub buffers: BTreeMap<BufferId, BoundBuffer>,
    /// Dense matrices. Those of experts are found through their route.
    pub matrices: HashMap<MatrixId, Arg>,
    /// Parameters and constants.
    pub arrays: HashMap<Source, Arg>,
    /// By `Past` node.
    pub rings: HashMap<ValueId, Ring>,
    pub kv_caches: HashMap<KvCache, BoundCache>,
    /// By matrix and, where the host stages the rows, by `Gather` node.
    pub tables: HashMap<(MatrixId, Option<ValueId>), Table>,
    /// The state of the launch's delta rule.
    pub recurrent: Option<Arg>,
    /// The arena offset of uninitialised memory that the launches of one op share.
    pub scratch_offset: usize,
    /// The arena offset of what the launches on one route share: the sorted picks of GEMMs, or the `Landing` of GEMVs.
    pub route_scratch_offset: usize,
    /// The arena offset of the rollback log, which outlives the launch list.
    pub log_offset: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct BoundBuffer {
    pub buffer: Buffer,
    /// `Arg::Arena` or `Arg::Input`.
    pub place: Arg,
    /// Whether the launch's op writes the buffer, instead of only reading it.
    pub is_written: bool,
}

/// `[sequence][entries][elements]`, indexed by position.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    pub state: Arg,
    pub dtype: DType,
    pub entries: usize,
    pub elements: usize,
}

/// `[paged token / entry_tokens][elements]` or, for a window, `[sequence][position % ring_entries][elements]`.
#[derive(Clone, Copy, Debug)]
pub struct BoundCache {
    pub state: Arg,
    pub paging: Paging,
    pub ring_entries: Option<usize>,
    pub entry_tokens: usize,
    pub elements: usize,
    /// Whether the elements are `fp8` instead of `bf16`.
    pub is_fp8: bool,
}

/// A matrix whose elements are decoded one by one, from its planes as they are stored.
#[derive(Clone, Debug)]
pub struct Table {
    pub format: Format,
    pub place: TablePlace,
    /// The table's rows or, where the host stages them, those of one token.
    pub rows: usize,
    pub cols: usize,
}

#[derive(Clone, Debug)]
pub enum TablePlace {
    Planes(Vec<Arg>),
    /// A matmul reads the table too, and its copy serves both.
    Packed(Arg, Box<Layout>),
}
