//! A plan: launches in order, and the buffers between them. It says what is computed, and nothing of tiles or grids.

mod ids;
mod index;
pub(crate) mod ops;
mod print;
mod scalar;
mod verify;

use std::ops::Range;

use sinter_ir::{CacheKind, MatrixId, ValueId};

pub use ids::{BufferId, ExprId};
pub use index::{Atom, Index, Var};
pub use scalar::*;

pub const WARP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// One row. Every block can afford to repeat a prologue.
    Single,
    /// A few rows, of any sequences.
    Batch,
    /// Many rows of one sequence.
    Prefill,
}

/// The kernels that a plan's matmuls are shaped for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatmulKind {
    /// For up to eight rows, each of which reads its own experts.
    Gemv,
    /// For dozens of rows, which are still bound by reading the weights. The rows that picked an expert read it together.
    SkinnyGemm,
    /// For enough rows to keep the tensor cores busy.
    Gemm,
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

impl Buffer {
    pub fn row_bytes(&self) -> usize {
        self.parts * self.elements * self.storage.bytes()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Buffer(BufferId),
    /// The ring of a `Past` node.
    Ring(ValueId),
    KvCache(KvCache),
    /// The enclosing skeleton's input, in shared memory.
    Local,
}

/// One of the KV caches of a sequence op.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvCache {
    /// The first of the nodes that share it.
    pub node: ValueId,
    pub kind: CacheKind,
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
pub struct Fusion {
    pub exprs: Exprs,
    pub stores: Vec<Store>,
}

impl Fusion {
    pub fn groups(&self) -> usize {
        self.exprs.extent(Var::GROUP)
    }

    pub fn lanes(&self) -> usize {
        self.exprs.extent(Var::LANE)
    }
}

/// One tile of one `Linear`, as a function of the epilogue's group.
#[derive(Clone, Debug, PartialEq)]
pub struct MatmulTile {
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
    /// Its groups are the matmul group's K splits.
    Prologue(Fusion),
}

/// Tiles of weights in one format and on one input, whose sums meet in one epilogue.
#[derive(Clone, Debug)]
pub struct MatmulGroup {
    pub tiles: Vec<MatmulTile>,
    pub input: MatmulInput,
    /// The route's value and buffer.
    pub route: Option<(ValueId, BufferId)>,
    /// Its groups are tiles and its lanes the rows of a tile. It holds no reduction.
    pub epilogue: Fusion,
    /// The epilogue runs only where this index is below this bound: the last tile may be partial.
    pub within: (Index, usize),
    /// Blocks that share a tile, each storing its own part.
    pub splits: usize,
    /// They read what the epilogue stored, so the last block to finish runs them, a warp to a row.
    pub tails: Vec<Fusion>,
}

#[derive(Clone, Debug)]
pub enum Work {
    /// The launch has only its fusions.
    Fusions,
    Matmul(Vec<MatmulGroup>),
    /// A sequence op whose kernels read and write whole buffers.
    Sequence {
        node: ValueId,
        /// Those of its operands that go to buffers, in the order of its file in `ops/`.
        inputs: Vec<BufferId>,
        /// The KV caches that already have this step's rows, and the rings into which the op itself copies them.
        kv_caches: Vec<KvCache>,
        windows: Vec<KvCache>,
        output: BufferId,
    },
    /// A sequence op with a block for each head, which works out that head's operands and finishes its output.
    Heads {
        node: ValueId,
        prologues: Vec<Fusion>,
        epilogue: Fusion,
    },
}

#[derive(Clone, Debug)]
pub struct Launch {
    /// The value that names it.
    pub value: ValueId,
    pub work: Work,
    /// Independent of the work and of each other, and run by extra blocks. Prefill runs them alone.
    pub fusions: Vec<Fusion>,
}

impl Launch {
    pub fn all_fusions(&self) -> Vec<&Fusion> {
        let mut all: Vec<&Fusion> = self.fusions.iter().collect();
        match &self.work {
            Work::Matmul(groups) => {
                for group in groups {
                    all.extend(group.tails.iter().chain([&group.epilogue]));
                    if let MatmulInput::Prologue(prologue) = &group.input {
                        all.push(prologue);
                    }
                }
            }
            Work::Heads { prologues, epilogue, .. } => all.extend(prologues.iter().chain([epilogue])),
            _ => {}
        }
        all
    }

    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        self.all_fusions().into_iter().flat_map(|fusion| &fusion.exprs.scalars).map(|scalar| &scalar.expr)
    }

    pub fn stores(&self) -> impl Iterator<Item = &Store> {
        self.all_fusions().into_iter().flat_map(|fusion| &fusion.stores)
    }

    pub fn matmuls(&self) -> &[MatmulGroup] {
        if let Work::Matmul(groups) = &self.work { groups } else { &[] }
    }

    /// The `Past` nodes whose rings it reads.
    pub fn rings_read(&self) -> impl Iterator<Item = ValueId> {
        self.exprs().filter_map(|expr| if let Expr::Past { history, .. } = expr { Some(history.ring) } else { None })
    }

    /// The sequence op that it computes.
    pub fn sequence_op(&self) -> Option<ValueId> {
        if let Work::Sequence { node, .. } | Work::Heads { node, .. } = self.work { Some(node) } else { None }
    }

    pub fn kv_caches_read(&self) -> Vec<KvCache> {
        if let Work::Sequence { kv_caches, .. } = &self.work { kv_caches.clone() } else { Vec::new() }
    }

    pub fn windows(&self) -> &[KvCache] {
        if let Work::Sequence { windows, .. } = &self.work { windows } else { &[] }
    }

    /// The buffers of earlier launches that it reads.
    pub fn reads(&self) -> Vec<BufferId> {
        let mut buffers = match &self.work {
            Work::Matmul(groups) => groups.iter().flat_map(MatmulGroup::operands).collect(),
            Work::Fusions | Work::Heads { .. } => vec![],
            Work::Sequence { inputs, .. } => inputs.clone(),
        };
        buffers.extend(self.exprs().filter_map(|expr| Some(expr.buffer_read()?.0)));
        if let Work::Matmul(groups) = &self.work {
            let tailed = groups.iter().filter(|group| !group.tails.is_empty());
            let own: Vec<Target> = tailed.map(|group| group.epilogue.stores[0].target).collect();
            buffers.retain(|&buffer| !own.contains(&Target::Buffer(buffer)));
        }
        sorted_set(buffers)
    }

    pub fn writes(&self) -> Vec<BufferId> {
        let mut buffers = if let Work::Sequence { output, .. } = self.work { vec![output] } else { vec![] };
        buffers.extend(self.stores().filter_map(|store| match store.target {
            Target::Buffer(buffer) => Some(buffer),
            _ => None,
        }));
        sorted_set(buffers)
    }
}

impl MatmulGroup {
    /// The first tile's matrix. The others have the same shape and format.
    pub fn matrix(&self) -> MatrixId {
        self.tiles[0].matrix
    }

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
    pub matmuls: MatmulKind,
    pub buffers: Vec<Buffer>,
    pub launches: Vec<Launch>,
    /// Filled by the caller before the first launch.
    pub input: Option<BufferId>,
    pub output: BufferId,
    /// The buffers of the graph's `Input` nodes, which lie outside the arena.
    pub fed: Vec<BufferId>,
    /// The graph's exports in `f32`, in its order. A plan that starts from `input` has none.
    pub exports: Vec<BufferId>,
    /// Whether `commit_rings` has run.
    pub commits_rings: bool,
    /// Empty until `cut_layers` has run. Then there is one before each layer but the first.
    pub cuts: Vec<Cut>,
}

#[derive(Clone, Debug)]
pub struct Cut {
    /// The first launch after the cut.
    pub launch: usize,
    /// What the later side needs of the earlier, including fed buffers.
    pub live: Vec<BufferId>,
}

impl Plan {
    pub fn buffer(&self, buffer: BufferId) -> &Buffer {
        &self.buffers[buffer.0 as usize]
    }

    /// For each buffer, the launches before which it holds something that is still to be read.
    pub(crate) fn live_ranges(&self) -> Vec<Range<usize>> {
        let mut lives = vec![0..0; self.buffers.len()];
        for (at, launch) in self.launches.iter().enumerate() {
            launch.writes().into_iter().for_each(|buffer| lives[buffer.0 as usize].start = at + 1);
            launch.reads().into_iter().for_each(|buffer| lives[buffer.0 as usize].end = at + 1);
        }
        self.exports.iter().chain([&self.output]).for_each(|result| lives[result.0 as usize].end = usize::MAX);
        lives
    }
}
