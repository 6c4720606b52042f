//! The elaborated graph: an arena of nodes in dependency order.
//!
//! Every value is per token: the token axis is implicit and all other sizes are constants. Only `Past` and the sequence
//! ops in `ops/` see other tokens, so one graph serves prefill and decode, and the state that a sequence needs follows
//! from the ops.

mod ops;
pub(crate) mod typing;

use sinter_quant::{Binary, Unary};

pub use ops::*;

/// What the runtime uses an entry for. A model file gives each entry its role, and may call the entry what it likes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
pub enum Role {
    /// From `HIDDEN` at a position and the token after it, gives the logits of the token after that.
    Draft,
    /// Encodes the patches of an image.
    ImagePatches,
    /// Merges each cell of encoded patches into one token.
    ImageCells,
}

impl Role {
    pub const ALL: [Role; 3] = [Role::Draft, Role::ImagePatches, Role::ImageCells];

    /// The key under which `Graph::entries` holds the entry that has this role.
    pub const fn key(self) -> &'static str {
        match self {
            Role::Draft => "draft",
            Role::ImagePatches => "image_patches",
            Role::ImageCells => "image_cells",
        }
    }
}

pub const DRAFT_ENTRY: &str = Role::Draft.key();
/// The state that the main graph exports to the draft entry, which exports its own to draft further.
pub const HIDDEN: &str = "hidden";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct MatrixId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ParamId(pub u32);

/// Comparisons give `I64` 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    I64,
}

/// Row-major elements; the shape is kept by whatever refers to them.
#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    F32(Vec<f32>),
    I64(Vec<i64>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Max,
    /// Integers only.
    Xor,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// The token's id: `i64[]`.
    Token,
    /// The token's index in its sequence: `i64[]`.
    Position,
    /// A value that the caller gives for each token. It is zero where nobody does.
    Input {
        name: String,
        dtype: DType,
    },
    Const(Data),
    Param(ParamId),
    /// `0, 1, ..` as `i64[n]`.
    Iota,
    Unary(Unary, ValueId),
    /// Operands broadcast against each other from the last axis, here and in `Where`.
    Binary(Binary, ValueId, ValueId),
    Where {
        condition: ValueId,
        then: ValueId,
        otherwise: ValueId,
    },
    /// The reduced axis stays, with size 1.
    Reduce {
        kind: Reduction,
        x: ValueId,
        axis: usize,
    },
    Reshape(ValueId),
    /// Swaps two axes.
    Transpose {
        x: ValueId,
        axes: (usize, usize),
    },
    /// The length is that of the node's own shape along `axis`.
    Slice {
        x: ValueId,
        axis: usize,
        start: usize,
    },
    Concat {
        parts: Vec<ValueId>,
        axis: usize,
    },
    /// The rows of `x[n, ..]` at each `index`, clamped to `0..n`. The shape is that of `index`, then that of a row.
    Take {
        x: ValueId,
        index: ValueId,
    },
    /// Without a route, `[cols]` to `[rows]`. With a route `i64[k]` of distinct expert ids, `[cols]` (shared) or
    /// `[k, cols]` (one input per expert) to `[k, rows]`. Without a route `x` may also be `[heads, cols]`: each head
    /// then has an equal share of the rows, in order.
    Linear {
        x: ValueId,
        matrix: MatrixId,
        route: Option<ValueId>,
    },
    /// Rows of `table`, with `index` clamped to its rows. The shape is that of `index`, then `cols`.
    Gather {
        index: ValueId,
        table: MatrixId,
    },
    /// Indices of the `k` largest of `x[n]`, largest first, ties to the lower index: `i64[k]`.
    TopK {
        x: ValueId,
    },
    /// `[taps, ..x]`: entry `j` is `x` as it was `(taps - 1 - j) * stride` tokens ago, or `fill` before the sequence.
    Past {
        x: ValueId,
        stride: usize,
        fill: f64,
    },
    Sequence(SequenceOp),
}

impl Op {
    pub fn inputs(&self) -> Vec<ValueId> {
        match *self {
            Op::Token | Op::Position | Op::Input { .. } | Op::Const(_) | Op::Param(_) | Op::Iota => vec![],
            Op::Unary(_, x) | Op::Reshape(x) | Op::TopK { x } | Op::Gather { index: x, .. } => vec![x],
            Op::Reduce { x, .. } | Op::Slice { x, .. } | Op::Transpose { x, .. } | Op::Past { x, .. } => vec![x],
            Op::Binary(_, a, b) | Op::Take { x: a, index: b } => vec![a, b],
            Op::Where { condition, then, otherwise } => vec![condition, then, otherwise],
            Op::Concat { ref parts, .. } => parts.clone(),
            Op::Linear { x, route, .. } => [x].into_iter().chain(route).collect(),
            Op::Sequence(ref op) => op.operands(),
        }
    }

    pub fn inputs_mut(&mut self) -> Vec<&mut ValueId> {
        match self {
            Op::Token | Op::Position | Op::Input { .. } | Op::Const(_) | Op::Param(_) | Op::Iota => vec![],
            Op::Unary(_, x) | Op::Reshape(x) | Op::TopK { x } | Op::Gather { index: x, .. } => vec![x],
            Op::Reduce { x, .. } | Op::Slice { x, .. } | Op::Transpose { x, .. } | Op::Past { x, .. } => vec![x],
            Op::Binary(_, a, b) | Op::Take { x: a, index: b } => vec![a, b],
            Op::Where { condition, then, otherwise } => vec![condition, then, otherwise],
            Op::Concat { parts, .. } => parts.iter_mut().collect(),
            Op::Linear { x, route, .. } => [x].into_iter().chain(route).collect(),
            Op::Sequence(op) => op.operands_mut(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// The RON node that it came from, such as `layers.3.mlp.scores`.
    pub path: String,
    /// The model allows it to be stored in bf16, with `roundable(x)`. Ask `Graph::is_roundable`.
    pub roundable: bool,
}

impl Node {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

/// The weight of a `Linear` or the table of a `Gather`, in whatever scheme the checkpoint holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    /// The module's name, with no export prefix and no suffix. In a bank of experts, `{e}` stands for the expert.
    pub name: String,
    pub experts: Option<usize>,
    pub rows: usize,
    pub cols: usize,
    /// A table too large for the device, whose rows are fetched as tokens need them.
    pub streamed: bool,
    /// With this, the checkpoint holds the matrix only as a part of another.
    pub view: Option<MatrixView>,
}

/// Some rows of each head of a stored matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct MatrixView {
    pub stored_name: String,
    pub heads: usize,
    /// The rows that the stored matrix has for each head, and the first of them that is in the view.
    pub head_rows: usize,
    pub first_row: usize,
    /// Each head's rows become its columns.
    pub transposed: bool,
}

impl Matrix {
    /// A dense matrix that the checkpoint holds as it is.
    pub fn new(name: String, rows: usize, cols: usize) -> Matrix {
        Matrix { name, experts: None, rows, cols, streamed: false, view: None }
    }

    /// The matrix that the checkpoint holds for it.
    pub fn stored(&self) -> Matrix {
        let Some(view) = &self.view else { return self.clone() };
        let cols = if view.transposed { self.rows / view.heads } else { self.cols };
        Matrix::new(view.stored_name.clone(), view.heads * view.head_rows, cols)
    }
}

/// A small tensor that is used element by element.
#[derive(Clone, Debug, PartialEq)]
pub struct Param {
    /// The tensor's whole name, with no export prefix.
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// The range that dummy weights draw a float tensor from.
    pub dummy_range: (f32, f32),
}

/// Nodes refer only to earlier nodes, and every node contributes to `output` or to an export.
#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub matrices: Vec<Matrix>,
    pub params: Vec<Param>,
    /// An `f32` vector: in a model's main graph, the logits.
    pub output: ValueId,
    /// Further `f32` results, by name.
    pub exports: Vec<(String, ValueId)>,
    /// The model's other graphs, by their role's key or else by name. All have the same `matrices` and `params`, so
    /// one `Weights` serves them.
    pub entries: Vec<(String, Graph)>,
    /// The first node of each layer, which is one turn of an outermost `Repeat`.
    pub layer_starts: Vec<ValueId>,
}

impl Graph {
    pub fn node(&self, value: ValueId) -> &Node {
        &self.nodes[value.0 as usize]
    }

    pub fn matrix(&self, matrix: MatrixId) -> &Matrix {
        &self.matrices[matrix.0 as usize]
    }

    pub fn param(&self, param: ParamId) -> &Param {
        &self.params[param.0 as usize]
    }

    /// The value that `value` is a reshape of, or else itself.
    pub fn without_reshapes(&self, value: ValueId) -> ValueId {
        if let Op::Reshape(x) = self.node(value).op { self.without_reshapes(x) } else { value }
    }

    /// The heads among which a `Linear` shares out its rows. It is 1 for any other node.
    pub fn linear_heads(&self, node: &Node) -> usize {
        let Op::Linear { x, matrix, route: None } = node.op else { return 1 };
        self.node(x).elements() / self.matrix(matrix).cols
    }

    /// What a sequence op keeps of earlier tokens. Any other op keeps nothing of this kind.
    pub fn sequence_state(&self, node: &Node) -> SequenceState {
        if let Op::Sequence(op) = &node.op { op.state(self) } else { SequenceState::NONE }
    }

    /// Whether a node's result depends on the tokens of earlier steps.
    pub fn has_history(&self, node: &Node) -> bool {
        matches!(node.op, Op::Past { .. }) || self.sequence_state(node) != SequenceState::NONE
    }

    /// Whether the model allows a back end to round this value to bf16 on its way through memory.
    pub fn is_roundable(&self, value: ValueId) -> bool {
        self.node(self.without_reshapes(value)).roundable
    }

    pub fn entry(&self, name: &str) -> Option<&Graph> {
        self.entries.iter().find(|entry| entry.0 == name).map(|entry| &entry.1)
    }

    /// This graph, and then its entries.
    pub fn with_entries(&self) -> impl Iterator<Item = &Graph> {
        [self].into_iter().chain(self.entries.iter().map(|entry| &entry.1))
    }

    pub fn input(&self, wanted: &str) -> Option<ValueId> {
        self.values().find(|&value| matches!(&self.node(value).op, Op::Input { name, .. } if name == wanted))
    }

    pub fn export(&self, name: &str) -> Option<ValueId> {
        self.exports.iter().find(|export| export.0 == name).map(|export| export.1)
    }

    /// The output, and then the exports.
    pub fn results(&self) -> impl Iterator<Item = ValueId> {
        [self.output].into_iter().chain(self.exports.iter().map(|export| export.1))
    }

    /// The matrices that this graph's own nodes read, without those of its entries.
    pub fn used_matrices(&self) -> std::collections::BTreeSet<MatrixId> {
        let read = self.nodes.iter().filter_map(|node| match node.op {
            Op::Linear { matrix, .. } | Op::Gather { table: matrix, .. } => Some(matrix),
            _ => None,
        });
        read.collect()
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = ValueId> + use<> {
        (0..self.nodes.len() as u32).map(ValueId)
    }
}
