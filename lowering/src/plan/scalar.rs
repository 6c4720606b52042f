//! Scalar expressions: what is left of the primitive ops once they are fused.

use sinter_ir::{Binary, DType, MatrixId, ParamId, Reduction, Unary, ValueId};

use super::ids::{BufferId, ExprId};
use super::index::{Index, Var};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    /// The bits of an `f32`.
    Float(u32),
    Int(i64),
    Token,
    Position,
    Index(Index),
    Load(Source, Index),
    /// The finished sum of one of the tiles of the enclosing matmul group.
    MatmulTile(usize),
    /// An element as it was `reach - tap * stride` tokens ago.
    Past {
        history: History,
        index: Index,
        tap: Index,
        stride: usize,
        reach: usize,
        fill: ExprId,
    },
    /// A weight of a table, decoded from its planes.
    Table {
        table: MatrixId,
        row: TableRow,
        col: Index,
    },
    Unary(Unary, ExprId),
    Binary(Binary, ExprId, ExprId),
    Where(ExprId, ExprId, ExprId),
    /// Worked out by the whole team, so it depends on no variable but the group.
    Reduce {
        kind: Reduction,
        var: Var,
        body: ExprId,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Buffer(BufferId),
    Param(ParamId),
    Const(ValueId),
    /// The enclosing skeleton's result for this group, in shared memory.
    Local,
}

/// Where earlier tokens' elements are: in this step's own rows, and before those in a ring.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct History {
    /// The `Past` node, which names the ring.
    pub ring: ValueId,
    /// A buffer and the element's index in it, or `None` for the token id.
    pub rows: Option<(BufferId, Index)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TableRow {
    Direct(ExprId),
    /// Which of the rows that the host fetched for this token and `Gather` node.
    Staged {
        gather: ValueId,
        index: Index,
    },
}

impl Expr {
    pub fn is_literal(&self) -> bool {
        matches!(self, Expr::Float(_) | Expr::Int(_))
    }

    /// The buffer and index that it reads, in its own row or an earlier one.
    pub fn buffer_read(&self) -> Option<(BufferId, &Index)> {
        match self {
            Expr::Load(Source::Buffer(buffer), index) => Some((*buffer, index)),
            Expr::Past { history, .. } => history.rows.as_ref().map(|(buffer, index)| (*buffer, index)),
            _ => None,
        }
    }

    pub fn operands(&self) -> Vec<ExprId> {
        match self {
            Expr::Float(_) | Expr::Int(_) | Expr::Token | Expr::Position | Expr::MatmulTile(_) => vec![],
            Expr::Index(index) | Expr::Load(_, index) => index.values(),
            Expr::Past { index, tap, fill, .. } => [index.values(), tap.values(), vec![*fill]].concat(),
            Expr::Table { row: TableRow::Direct(row), col, .. } => [vec![*row], col.values()].concat(),
            Expr::Table { row: TableRow::Staged { index, .. }, col, .. } => [index.values(), col.values()].concat(),
            Expr::Unary(_, x) | Expr::Reduce { body: x, .. } => vec![*x],
            Expr::Binary(_, a, b) => vec![*a, *b],
            Expr::Where(condition, then, otherwise) => vec![*condition, *then, *otherwise],
        }
    }
}

#[derive(Clone, Debug)]
pub struct Scalar {
    pub expr: Expr,
    pub dtype: DType,
    /// The variables that it depends on, as a mask of `Var::bit`: the group, and at most one other.
    pub(crate) vars: u64,
}

/// Expressions in dependency order, over variables of known extent.
#[derive(Clone, Debug, Default)]
pub struct Exprs {
    pub(crate) scalars: Vec<Scalar>,
    pub extents: Vec<usize>,
}

impl Exprs {
    pub fn get(&self, id: ExprId) -> &Scalar {
        &self.scalars[id.0 as usize]
    }

    pub fn extent(&self, var: Var) -> usize {
        self.extents[var.0 as usize]
    }

    pub fn iter(&self) -> impl Iterator<Item = (ExprId, &Scalar)> {
        self.scalars.iter().enumerate().map(|(id, scalar)| (ExprId(id as u32), scalar))
    }

    /// The variable, other than the group, that an expression varies with.
    pub fn lane_var(&self, id: ExprId) -> Option<Var> {
        let lanes = self.get(id).vars & !Var::GROUP.bit();
        (lanes != 0).then(|| Var(lanes.trailing_zeros() as u8))
    }
}
