//! What the choice of a kernel may depend on.

use sinter_ir::Graph;

use super::kernel::{Part, Rows};
use super::memory::{Arg, Paging, TICKETS};
use super::persistent::TaskLimits;
use super::resources::Resources;
use crate::{CompileOptions, Phase, Plan};

/// The most dynamic shared memory that every target gives a block.
pub(crate) const PORTABLE_SHARED_BYTES: usize = 99 * 1024;
/// A decode step's rows are the columns of one `mma`.
pub(crate) const MMA_COLUMNS: usize = 8;
/// This many decoding rows fill any card, and each takes scratch. A prefill with more has several launches for them.
const DECODING_RUN_ROWS: usize = 32;
/// In a wide step, one row is spread over the card's multiprocessors divided by this. The other rows fill the rest.
const WIDE_SHARERS: usize = 4;
/// CUDA's limit on a grid's y.
pub(crate) const MAX_GRID_Y: usize = 65_535;

impl CompileOptions {
    pub(crate) fn has_wgmma(&self) -> bool {
        self.sm == 90
    }

    pub(crate) fn max_shared_bytes(&self) -> usize {
        if self.sm == 90 { 227 * 1024 } else { PORTABLE_SHARED_BYTES }
    }
}

/// The steps that one launch list serves.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bucket {
    pub max_rows: usize,
    /// A sequence may have several rows in a decode step, and they may be taken back.
    pub long_spans: bool,
    /// The most rows whose updates of recurrent state are logged, since they may be taken back.
    pub log_rows: usize,
    /// From this launch of the plan on, only the last row of each span has to be right.
    pub last_rows_from: Option<usize>,
    /// The `Step` that a decode step's sampler reads.
    pub sampler_step: Arg,
    /// The launches are to be tasks of a persistent kernel.
    pub is_persistent: bool,
}

impl Bucket {
    pub fn of(max_rows: usize) -> Bucket {
        Bucket {
            max_rows,
            long_spans: false,
            log_rows: 0,
            last_rows_from: None,
            sampler_step: Arg::Step,
            is_persistent: false,
        }
    }
}

/// One plan, on its way to a launch list.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    pub graph: &'a Graph,
    pub plan: &'a Plan,
    pub bucket: Bucket,
    pub options: &'a CompileOptions,
    pub resources: &'a Resources<'a>,
}

impl Scope<'_> {
    pub fn is_prefill(&self) -> bool {
        self.plan.phase == Phase::Prefill
    }

    /// Whether the step has so many decode rows that their kernels are bound by throughput, and not by latency.
    pub fn is_wide(&self) -> bool {
        !self.is_prefill() && self.bucket.max_rows > MMA_COLUMNS
    }

    /// Whether `families/one_wave.rs` applies.
    pub fn wants_one_wave(&self) -> bool {
        self.options.sm == 90 && self.options.runs(crate::ONE_WAVE) && !self.bucket.is_persistent
    }

    pub fn task_limits(&self) -> Option<TaskLimits> {
        self.bucket.is_persistent.then(|| TaskLimits::of(self.options))
    }

    pub fn context(&self) -> Context {
        let Paging { page_tokens, pages_per_sequence } = self.resources.memory.paging;
        let (max_rows, sharers) = (self.bucket.max_rows, if self.is_wide() { WIDE_SHARERS } else { 1 });
        let multiprocessors = self.options.multiprocessors.div_ceil(sharers);
        let (decode, wgmma) = (!self.is_prefill(), self.options.has_wgmma());
        Context {
            decode,
            max_rows,
            multiprocessors,
            wgmma,
            task_limits: self.task_limits(),
            page_tokens,
            pages_per_sequence,
        }
    }

    /// Blocks that work on one row each, in a grid whose y counts the rows.
    pub fn part_per_row(&self, blocks: usize) -> Part {
        Part { blocks, rows: if self.plan.phase == Phase::Single { Rows::One } else { Rows::AlongY } }
    }
}

/// All that an op with no fusions in its kernels needs to know of the steps and the card.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    /// Decode rows belong to any sequences. Otherwise the rows are one chunk, which starts at any position.
    pub decode: bool,
    pub max_rows: usize,
    pub multiprocessors: usize,
    pub wgmma: bool,
    /// In a step with a persistent kernel.
    pub task_limits: Option<TaskLimits>,
    pub page_tokens: usize,
    pub pages_per_sequence: usize,
}

impl Context {
    pub(crate) fn paging(&self) -> Paging {
        Paging { page_tokens: self.page_tokens, pages_per_sequence: self.pages_per_sequence }
    }

    /// The context of the launches that take a prefill's decoding rows, which need `tickets` for each row.
    pub(crate) fn decoding_rows(&self, tickets: usize) -> Context {
        Context { decode: true, max_rows: self.max_rows.min(DECODING_RUN_ROWS).min(TICKETS / tickets).max(1), ..*self }
    }

    pub(crate) fn max_tokens(&self) -> usize {
        self.page_tokens * self.pages_per_sequence
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        check_size("the rows of a step", self.max_rows, 1, MAX_GRID_Y)?;
        check_size("the multiprocessor count", self.multiprocessors, 1, 4096)?;
        check_size("the tokens of a sequence", self.page_tokens.saturating_mul(self.pages_per_sequence), 1, 1 << 27)
    }
}

pub(crate) fn check_size(what: &str, size: usize, multiple: usize, max: usize) -> Result<(), String> {
    match multiple {
        _ if (1..=max).contains(&size) && size.is_multiple_of(multiple) => Ok(()),
        1 => Err(format!("the GPU kernels need {what} to be from 1 to {max}, not {size}")),
        _ => Err(format!("the GPU kernels need {what} to be a multiple of {multiple} up to {max}, not {size}")),
    }
}

/// The bytes of a bf16 `Tile` of `warp_tiles.cuh`.
pub(crate) fn tile_bytes(rows: usize, columns: usize) -> usize {
    rows * (columns + 8) * 2
}

/// The bytes of `Workspace` in `ranking.cuh`.
pub(crate) const RANKING_BYTES: usize = 4 * 2048 + 8 * 32 + 16;
