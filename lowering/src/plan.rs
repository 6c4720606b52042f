//! The result of lowering: launches in order, and the buffers between them.

use sinter_ir::{MatrixId, ValueId};

use crate::{Expr, ExprId, Exprs, Index, Source, Var};

/// The rows of one `mma` weight fragment.
pub const TILE_ROWS: usize = 16;
/// The columns that a warp decodes at once: 16 for each of the four lanes that share a row.
pub const RECORD_COLS: usize = 64;
pub const WARP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// One row. Every block can afford to repeat a prologue.
    Single,
    /// Up to eight rows, each of its own sequence.
    Batch,
    /// Many rows of one sequence.
    Prefill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    F32,
    Bf16,
    I64,
}

impl Storage {
    pub fn bytes(self) -> usize {
        match self {
            Storage::Bf16 => 2,
            Storage::F32 => 4,
            Storage::I64 => 8,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(pub u32);

/// `[row][parts][elements]`. Split-K leaves several parts, which readers add up in order.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub value: ValueId,
    pub storage: Storage,
    pub elements: usize,
    pub parts: usize,
    /// Elements lie at their `interleaved_position`.
    pub interleaved: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Buffer(BufferId),
    /// The ring of a `Past` node.
    Ring(ValueId),
    Pool(Pool),
    /// The enclosing skeleton's input, in shared memory.
    Local,
}

/// The paged state of an `Attention` or `SelectBlocks` node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pool {
    Keys(ValueId),
    Values(ValueId),
    BlockKeys(ValueId),
}

#[derive(Clone, Debug)]
pub struct Store {
    pub target: Target,
    pub index: Index,
    pub value: ExprId,
    /// Instead of the values, store the lanes of the largest few.
    pub top_k: bool,
}

/// Fused primitives. For each row and group, one team of threads covers the lanes.
#[derive(Clone, Debug)]
pub struct Section {
    pub exprs: Exprs,
    pub stores: Vec<Store>,
}

impl Section {
    pub fn groups(&self) -> usize {
        self.exprs.extent(Var::GROUP)
    }

    pub fn lanes(&self) -> usize {
        self.exprs.extent(Var::LANE)
    }
}

/// One tile of one `Linear`, as a function of the segment's tile (the group variable).
#[derive(Clone, Debug, PartialEq)]
pub struct Strand {
    pub linear: ValueId,
    pub matrix: MatrixId,
    pub tile: Index,
    /// Which entry of the route picks the expert.
    pub pick: Index,
}

#[derive(Clone, Debug)]
pub enum MatmulInput {
    /// In bf16, with one vector for each pick if `per_pick`.
    Buffer { buffer: BufferId, per_pick: bool },
    /// Its groups are the segment's K splits.
    Prologue(Section),
}

/// Strands of one format on one input, whose sums meet in one epilogue.
#[derive(Clone, Debug)]
pub struct Segment {
    pub strands: Vec<Strand>,
    pub input: MatmulInput,
    /// The route's value and buffer.
    pub route: Option<(ValueId, BufferId)>,
    /// Its groups are tiles and its lanes the rows of a tile. It holds no reduction.
    pub epilogue: Section,
    /// The epilogue runs only where this index is below this bound: the last tile may be partial.
    pub within: (Index, usize),
    /// Blocks that share a tile, each storing its own part.
    pub splits: usize,
    /// They read what the epilogue stored, so the segment's last block to finish runs them, a warp to a row.
    pub tails: Vec<Section>,
}

#[derive(Clone, Debug)]
pub enum Work {
    /// With no segments, a launch of sections alone.
    Matmul(Vec<Segment>),
    /// One token of the delta rule. The inputs are query, key, value, beta and log-decay.
    DeltaStep {
        node: ValueId,
        inputs: Box<[Section; 5]>,
        epilogue: Section,
    },
    /// The chunked delta rule, on the same inputs.
    DeltaChunks {
        node: ValueId,
        inputs: [BufferId; 5],
        output: BufferId,
    },
    Attention {
        node: ValueId,
        query: BufferId,
        blocks: Option<BufferId>,
        output: BufferId,
    },
    /// On the query, the key and the value.
    WholeAttention {
        node: ValueId,
        inputs: [BufferId; 3],
        output: BufferId,
    },
    SelectBlocks {
        node: ValueId,
        query: BufferId,
        output: BufferId,
    },
}

#[derive(Clone, Debug)]
pub struct Launch {
    /// The value that names it.
    pub value: ValueId,
    pub work: Work,
    /// Independent of the work and of each other, and run by extra blocks. Prefill runs them alone.
    pub sections: Vec<Section>,
}

impl Launch {
    pub fn all_sections(&self) -> Vec<&Section> {
        let mut all: Vec<&Section> = self.sections.iter().collect();
        match &self.work {
            Work::Matmul(segments) => {
                for segment in segments {
                    all.extend(segment.tails.iter().chain([&segment.epilogue]));
                    if let MatmulInput::Prologue(prologue) = &segment.input {
                        all.push(prologue);
                    }
                }
            }
            Work::DeltaStep { inputs, epilogue, .. } => all.extend(inputs.iter().chain([epilogue])),
            _ => {}
        }
        all
    }

    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        self.all_sections().into_iter().flat_map(|section| &section.exprs.scalars).map(|scalar| &scalar.expr)
    }

    /// What it reads of earlier launches.
    pub fn reads(&self) -> Vec<BufferId> {
        let mut buffers = match &self.work {
            Work::Matmul(segments) => segments.iter().flat_map(Segment::operands).collect(),
            Work::DeltaStep { .. } => vec![],
            Work::DeltaChunks { inputs, .. } => inputs.to_vec(),
            Work::Attention { query, blocks, .. } => [*query].into_iter().chain(*blocks).collect(),
            Work::WholeAttention { inputs, .. } => inputs.to_vec(),
            Work::SelectBlocks { query, .. } => vec![*query],
        };
        buffers.extend(self.exprs().filter_map(|expr| match expr {
            Expr::Load(Source::Buffer(buffer), _) => Some(*buffer),
            Expr::Past { history, .. } => history.rows.as_ref().map(|(buffer, _)| *buffer),
            _ => None,
        }));
        if let Work::Matmul(segments) = &self.work {
            let tailed = segments.iter().filter(|segment| !segment.tails.is_empty());
            let own: Vec<Target> = tailed.map(|segment| segment.epilogue.stores[0].target).collect();
            buffers.retain(|&buffer| !own.contains(&Target::Buffer(buffer)));
        }
        sorted_set(buffers)
    }

    pub fn writes(&self) -> Vec<BufferId> {
        let mut buffers = match self.work {
            Work::DeltaChunks { output, .. }
            | Work::Attention { output, .. }
            | Work::WholeAttention { output, .. }
            | Work::SelectBlocks { output, .. } => {
                vec![output]
            }
            _ => vec![],
        };
        let stores = self.all_sections().into_iter().flat_map(|section| &section.stores);
        buffers.extend(stores.filter_map(|store| match store.target {
            Target::Buffer(buffer) => Some(buffer),
            _ => None,
        }));
        sorted_set(buffers)
    }
}

impl Segment {
    fn operands(&self) -> impl Iterator<Item = BufferId> {
        let input = match self.input {
            MatmulInput::Buffer { buffer, .. } => Some(buffer),
            MatmulInput::Prologue(_) => None,
        };
        input.into_iter().chain(self.route.map(|(_, buffer)| buffer))
    }
}

pub(crate) fn sorted_set<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort_unstable();
    items.dedup();
    items
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub phase: Phase,
    /// In `Phase::Batch`: a sequence may have several rows, which may be taken back. No pass depends on it.
    pub long_spans: bool,
    /// From this launch on, only the last row of each span has to be right. No pass depends on it.
    pub last_rows_from: Option<usize>,
    pub buffers: Vec<Buffer>,
    pub launches: Vec<Launch>,
    /// Filled by the caller before the first launch.
    pub input: Option<BufferId>,
    pub output: BufferId,
    /// The buffers of the graph's `Input` nodes, which lie outside the arena.
    pub fed: Vec<BufferId>,
    /// The graph's exports in `f32`, in its order. A plan that starts from `input` has none.
    pub exports: Vec<BufferId>,
    /// Empty until `cut_layers` has run. Then there is one before each layer but the first.
    pub cuts: Vec<Cut>,
}

#[derive(Clone, Debug)]
pub struct Cut {
    /// The first after the cut.
    pub launch: usize,
    /// What the later side needs of the earlier, including fed buffers.
    pub live: Vec<BufferId>,
}

impl Plan {
    pub fn buffer(&self, buffer: BufferId) -> &Buffer {
        &self.buffers[buffer.0 as usize]
    }
}
