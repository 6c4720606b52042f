//! The kernel families, each with all the choices that make one of its kernels. Those of each sequence op have a
//! file of their own.

mod attention;
mod delta_rule;
mod select_blocks;
mod whole_attention;

use std::collections::BTreeMap;
use std::ops::{Deref, Range};

use sinter_ir::{MatrixId, ValueId};
use sinter_quant::Layout;

use super::memory::Arg;
use crate::{BufferId, ExprId, Fusion, Index, MatmulTile};
pub use attention::*;
pub use delta_rule::*;
pub use select_blocks::*;
pub use whole_attention::*;

#[derive(Clone, Debug)]
pub enum Kernel {
    Fusions(Vec<FusionPart>),
    Gemv(Gemv),
    Gemm(Gemm),
    GroupPicks(GroupPicks),
    Sequence(Box<SequenceKernel>),
    Sample(Sample),
    /// Overwrites a router's choice of experts with that of a trace.
    ReplayRoute(Route),
    AssignSlots(AssignSlots),
    FetchExperts(ExpertCopy),
    Hidden(HiddenTransfer),
}

impl Kernel {
    /// The start of the kernel's name, in dumps and profiles.
    pub fn label(&self) -> &'static str {
        match self {
            Kernel::Fusions(parts) if parts.iter().any(|own| matches!(own.part.rows, Rows::FromSpanEnd(_))) => "ring",
            Kernel::Fusions(_) => "fusions",
            Kernel::Gemv(_) => "gemv",
            Kernel::Gemm(_) => "gemm",
            Kernel::GroupPicks(_) => "group_picks",
            Kernel::Sequence(kernel) => kernel.label(),
            Kernel::Sample(_) => "sample",
            Kernel::ReplayRoute(_) => "replay_route",
            Kernel::AssignSlots(_) => "assign_slots",
            Kernel::FetchExperts(_) => "fetch_experts",
            Kernel::Hidden(transfer) => match transfer.direction {
                HiddenDirection::Keep { .. } => "keep_hidden",
                HiddenDirection::Recall { .. } => "recall_hidden",
                HiddenDirection::Feed { .. } => "feed_draft",
            },
        }
    }

    /// The parts among which the grid's x is shared out, in order. A kernel that does one thing has none.
    pub fn parts(&self) -> Vec<Part> {
        let of_fusions = |fusions: &[FusionPart]| Vec::from_iter(fusions.iter().map(|own| own.part));
        match self {
            Kernel::Fusions(fusions) => of_fusions(fusions),
            Kernel::Gemv(gemv) => {
                let (copy, matmuls) = (gemv.copy.iter().map(ExpertCopy::part), gemv.matmuls.iter().map(|own| own.part));
                copy.chain(of_fusions(&gemv.fusions)).chain(matmuls).collect()
            }
            Kernel::Gemm(gemm) => gemm.matmuls.iter().map(|own| own.part).collect(),
            Kernel::Sequence(kernel) => kernel.parts(),
            _ => Vec::new(),
        }
    }

    pub fn sequence(&self) -> Option<&SequenceKernel> {
        if let Kernel::Sequence(kernel) = self { Some(kernel) } else { None }
    }

    pub(crate) fn blocks_of_parts(&self) -> usize {
        self.parts().iter().map(Part::width).sum()
    }
}

/// What the passes and the printer ask of a sequence op's kernel.
pub trait Described {
    /// The start of its name. Unless it has parts, this also names its `.cuh` file.
    fn label(&self) -> &'static str;

    /// Its choices, as lines of a printed schedule.
    fn describe(&self) -> Vec<String>;

    /// See `Kernel::parts`.
    fn parts(&self) -> Vec<Part> {
        Vec::new()
    }
}

macro_rules! sequence_kernels {
    ($($kernel:ident,)*) => {
        #[derive(Clone, Debug)]
        #[allow(clippy::large_enum_variant, reason = "`Kernel` holds it in a box")]
        pub enum SequenceKernel {
            $($kernel($kernel),)*
        }

        impl Deref for SequenceKernel {
            type Target = dyn Described;

            fn deref(&self) -> &Self::Target {
                match self { $(SequenceKernel::$kernel(kernel) => kernel,)* }
            }
        }

        $(impl From<$kernel> for Kernel {
            fn from(kernel: $kernel) -> Kernel {
                Kernel::Sequence(Box::new(SequenceKernel::$kernel(kernel)))
            }
        })*
    };
}

sequence_kernels! {
    Attention,
    DeltaChunks, DeltaRows, DeltaStep, DeltaCommit,
    SelectBlocks,
    WholeAttention,
}

/// The names of the flags that are set, for a printed schedule.
pub(super) fn flags(flags: &[(bool, &str)]) -> String {
    flags.iter().filter(|flag| flag.0).map(|flag| format!(", {}", flag.1)).collect()
}

/// The blocks of a launch that share one piece of its code.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub blocks: usize,
    pub rows: Rows,
}

impl Part {
    /// The blocks that it takes along x.
    pub fn width(&self) -> usize {
        if let Rows::AlongX(rows) | Rows::InGroup(rows) = self.rows { self.blocks * rows } else { self.blocks }
    }
}

/// Which of the step's rows a block works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// The step has only row 0.
    One,
    /// The skeleton shares out the rows.
    BySkeleton,
    /// The grid's y is the row.
    AlongY,
    /// The grid's y counts runs of this many rows. A block loads for all of them before it stores.
    RunsAlongY(usize),
    /// The grid's y has this many blocks for each span, which count back from its last row.
    FromSpanEnd(usize),
    /// The part's blocks are repeated for up to this many rows.
    AlongX(usize),
    /// As `AlongX`, in a grid whose y counts groups of that many rows.
    InGroup(usize),
}

/// A buffer of the plan, or memory outside the arena.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    Buffer(BufferId),
    Fixed(Arg),
}

/// The level of an expression that needs nothing from this step's earlier launches.
pub const BEFORE_INPUTS: usize = 0;
/// The level of an expression that needs nothing from the enclosing skeleton, nor any reduction.
pub const BEFORE_SKELETON: usize = 1;

/// A fusion, and how threads work through it.
#[derive(Clone, Debug)]
pub struct FusionSchedule {
    pub fusion: Fusion,
    /// The threads that share a group: one, a warp or the whole block.
    pub team: usize,
    /// By variable: how many neighbouring lanes a thread takes at a time, and moves as one access.
    pub runs: Vec<usize>,
    /// By expression. All loads of a level are in flight together, and a kernel puts its waits between levels.
    pub levels: Vec<usize>,
    /// For each `Expr::Past`.
    pub taps: BTreeMap<ExprId, TapSource>,
}

/// Where an earlier token's element is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TapSource {
    Ring,
    /// From the step's own rows if the token is among them, and otherwise from the ring.
    StepOrRing,
    /// The same, but the ring is read in any case, before the wait for inputs.
    StepOrEarlyRing,
}

/// A fusion with blocks of its own.
#[derive(Clone, Debug)]
pub struct FusionPart {
    pub part: Part,
    pub schedule: FusionSchedule,
    /// From this row of the step's last span on, no tap reaches a ring, and a second copy of the code saves asking.
    pub ringless_from: Option<usize>,
}

/// What a GEMV and a GEMM both know of a matmul group.
#[derive(Clone, Debug)]
pub struct Matmul {
    /// The name of the first tile's matrix.
    pub name: String,
    pub layout: Layout,
    pub tiles: Vec<MatmulTile>,
    pub route: Option<Route>,
    /// Above 1, the input has a vector for each head, which serves that head's equal share of the matrix's tiles.
    pub heads: usize,
    /// Where the CPU may take missing experts: all that it then works out for the launch.
    pub cpu: Option<CpuProducts>,
    pub epilogue: FusionSchedule,
    /// The epilogue runs only where this index is below this bound.
    pub within: (Index, usize),
}

/// A choice of experts for each row, and the bank that they are in.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub value: ValueId,
    /// `i64[row][chosen]`.
    pub buffer: BufferId,
    /// `Arg::Bank`, or the `Arg::Static` of a bank that is always resident.
    pub bank: Arg,
    pub experts: usize,
    pub chosen: usize,
    pub expert_bytes: usize,
    /// Where each matrix lies in an expert.
    pub matrices: BTreeMap<MatrixId, Range<usize>>,
    /// Whether `bank` is the expert cache's table of addresses, instead of the experts themselves.
    pub is_cached: bool,
}

/// The matmuls of a step with few rows, with whatever else can run beside them.
#[derive(Clone, Debug)]
pub struct Gemv {
    /// If this is given, the grid's y counts groups of this many rows.
    pub group_rows: Option<usize>,
    /// An earlier GEMV may still be copying experts. If it has any to copy, no weight is requested before the wait.
    pub awaits_copies: bool,
    /// The rest of the experts that were fetched for this launch, which extra blocks copy while the others compute.
    pub copy: Option<ExpertCopy>,
    pub fusions: Vec<FusionPart>,
    pub matmuls: Vec<GemvPart>,
}

#[derive(Clone, Debug)]
pub struct GemvPart {
    pub part: Part,
    pub matmul: Matmul,
    pub input: GemvInput,
    pub tiling: GemvTiling,
    /// Where the warps' sums and the staged input lie in shared memory.
    pub sums_offset: usize,
    pub input_offset: usize,
    pub scaled_sums: Option<ScaledSums>,
    /// The first weights are requested before the wait for inputs.
    pub early_weights: bool,
    /// A thread finishes at most one output, and loads that output's other operands before it multiplies.
    pub early_epilogue: bool,
    /// Only the last row of each span is computed.
    pub only_last_rows: bool,
    pub tails: Vec<FusionSchedule>,
}

/// Scales apply to the sums of groups, as `scaled_sums.cuh` describes.
#[derive(Clone, Copy, Debug)]
pub struct ScaledSums {
    /// Where the table of the codes lies in shared memory, and how often it holds each entry. 0 copies mean no table.
    pub table_offset: usize,
    pub table_copies: usize,
}

#[derive(Clone, Debug)]
pub enum GemvInput {
    Buffer { buffer: BufferId, per_pick: bool },
    Prologue(FusionSchedule),
}

#[derive(Clone, Copy, Debug)]
pub struct GemvTiling {
    /// The epilogue's groups that one block finishes.
    pub block_groups: usize,
    /// Split-K: the blocks that share a tile.
    pub splits: usize,
    /// The warps of a block that share a tile, each with a slice of K.
    pub slices: usize,
    /// The records that a warp has in flight to registers, and those beyond that it asks into L2.
    pub depth: usize,
    pub prefetch: usize,
    /// It keeps that lead to its last record. Otherwise it asks only once.
    pub rolls: bool,
    pub skeleton: GemvSkeleton,
    /// The most rows, or turns, whose sums a block holds.
    pub rows: usize,
    /// The input vectors that a block stages in shared memory. With none, it reads them from global memory.
    pub staged: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GemvSkeleton {
    /// `gemv.cuh`: up to eight rows share the weights.
    Plain,
    /// `routed_gemv.cuh`: the rows have experts of their own, and blocks take them in turns.
    Turns,
    /// `grouped_gemv.cuh`: the picks of one expert share its weights, and a warp takes several tiles.
    Grouped { warp_tiles: usize },
    /// `skinny_gemm.cuh`: dozens of rows share the weights, and pass through stages in shared memory.
    Skinny { stages: usize },
    /// `streamed_gemv.cuh`: one row, in a persistent kernel. A free warp takes the next slice, of `depth` records.
    Streamed,
}

/// The matmuls of a prefill step. They are all dense, or all on one route.
#[derive(Clone, Debug)]
pub struct Gemm {
    /// The most tokens of a block.
    pub tokens: usize,
    pub wgmma: bool,
    /// With a route: how its picks must have been grouped.
    pub batches: Option<GroupPicks>,
    pub matmuls: Vec<GemmPart>,
}

#[derive(Clone, Debug)]
pub struct GemmPart {
    pub part: Part,
    pub matmul: Matmul,
    pub input: BufferId,
    /// The input has a vector for each pick, instead of one for each row.
    pub per_pick: bool,
    pub tiling: GemmTiling,
}

#[derive(Clone, Copy, Debug)]
pub struct GemmTiling {
    /// The epilogue's groups for one pick or head, and those of them that one block finishes.
    pub groups: usize,
    pub block_groups: usize,
    pub warp_tiles: usize,
    pub pipeline_bytes: usize,
    /// The tokens whose results a warp has under way at once.
    pub epilogue_tokens: usize,
    /// The neighbouring lanes that a thread of the epilogue takes, and moves as one access.
    pub run: usize,
}

/// Sorts a prefill's picks by expert, into batches of up to `tokens`.
#[derive(Clone, Debug, PartialEq)]
pub struct GroupPicks {
    pub route: Route,
    pub tokens: usize,
    pub max_batches: usize,
}

/// Gives the misses of a route their slots in the expert cache.
#[derive(Clone, Debug)]
pub struct AssignSlots {
    pub route: Route,
    /// It first does the work of `Kernel::ReplayRoute`.
    pub replays: bool,
    /// If it may leave misses to the CPU: the products of the route's first launch, whose inputs it sends.
    pub cpu: Option<CpuProducts>,
}

/// The routed linears of a launch. The CPU does only these products, and the launch's epilogues take its sums in place
/// of their own, so any activation or bias works.
#[derive(Clone, Debug)]
pub struct CpuProducts {
    pub linears: Vec<CpuLinear>,
    /// The sums of one pick, over all the linears.
    pub pick_sums: usize,
    /// Counts the route's launches, from 1.
    pub turn: usize,
    /// Only in the first turn, and only if the later ones can do without the CPU.
    pub landing: Option<Landing>,
}

/// Room for the later matrices of divided experts, as `expert_cache.cuh` describes them.
#[derive(Clone, Copy, Debug)]
pub struct Landing {
    pub experts: usize,
    /// The start of an expert that only the first turn reads.
    pub first_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct CpuLinear {
    pub matrix: MatrixId,
    /// The matrix's index in `Bank::matrices`.
    pub position: usize,
    /// `bf16[row][vectors][cols]`, with one vector, or one for each pick.
    pub input: BufferId,
    pub vectors: usize,
    pub cols: usize,
    /// Where its rows start among the sums of a pick.
    pub first_sum: usize,
}

/// Copies part of each expert that has just been given a slot.
#[derive(Clone, Debug)]
pub struct ExpertCopy {
    pub blocks: usize,
    pub loads_in_flight: usize,
    pub bytes: Range<usize>,
}

impl ExpertCopy {
    pub fn part(&self) -> Part {
        Part { blocks: self.blocks, rows: Rows::BySkeleton }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub vocabulary: usize,
    /// The runs of logits that are summarised, a warp to each.
    pub groups: usize,
    pub max_rows: usize,
    /// The `Step` with each row's logit processors and sampling parameters.
    pub step: Arg,
    /// The logits `f32[row][vocabulary]`, and the output `u32[row]`: `u32::MAX` for a row with nothing to sample from.
    pub operands: [Operand; 2],
}

/// Moves hidden states between the model and its draft head.
#[derive(Clone, Copy, Debug)]
pub struct HiddenTransfer {
    /// The ring in which the model's last hidden states wait for the head.
    pub ring: Arg,
    pub entries: usize,
    pub elements: usize,
    pub direction: HiddenDirection,
}

#[derive(Clone, Copy, Debug)]
pub enum HiddenDirection {
    /// From the model's export to the ring.
    Keep { exported: Arg },
    /// From the ring to the head's input.
    Recall { input: Arg },
    /// From the head's export to its own input, along with the token that it sampled.
    Feed { exported: Arg, input: Arg, vocabulary: usize },
}
