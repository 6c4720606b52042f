//! The rows of a streamed table that a token needs, worked out on the host from token ids alone.

use sinter_ir::{Binary, DType, Data, Graph, Op, ParamId, Unary, ValueId, Weights};

use crate::inline::{Enclosing, Inliner};
use crate::stored::Stored;
use crate::{Expr, ExprId, Exprs, Index, LoweringError, Source};

#[derive(Clone, Debug)]
pub struct HostIndex {
    exprs: Exprs,
    outputs: Vec<ExprId>,
    constants: Vec<(Source, Vec<i64>)>,
    table_rows: usize,
}

impl HostIndex {
    /// For a `Gather` node. It reads the integer parameters that the index uses.
    pub fn new(graph: &Graph, weights: &dyn Weights, gather: ValueId) -> Result<HostIndex, LoweringError> {
        let refuse = || {
            let reason = "the rows of a streamed table must follow from token ids and positions by integer arithmetic";
            LoweringError(format!("{}: {reason}; otherwise use --ple-backend pinned", graph.node(gather).path))
        };
        let Op::Gather { index, table } = graph.node(gather).op else { return Err(refuse()) };
        let stored = Stored::new(false);
        let mut inliner = Inliner::new(graph, &stored, Enclosing::Nothing, 1, 1);
        let outputs = (0..graph.node(index).elements()).map(|at| inliner.element(index, &Index::constant(at)));
        let outputs = outputs.collect::<Result<_, _>>().map_err(|_| refuse())?;
        let read = |param: ParamId| weights.read_param(param).map_err(|error| LoweringError(error.0));
        let mut constants: Vec<(Source, Vec<i64>)> = Vec::new();
        for (_, scalar) in inliner.exprs.iter() {
            match scalar.expr {
                _ if scalar.dtype != DType::I64 => return Err(refuse()),
                Expr::Load(source, _) if constants.iter().all(|(known, _)| *known != source) => {
                    let data = match source {
                        Source::Param(param) => read(param)?,
                        Source::Const(value) if let Op::Const(data) = &graph.node(value).op => data.clone(),
                        _ => return Err(refuse()),
                    };
                    let Data::I64(values) = data else { return Err(refuse()) };
                    constants.push((source, values));
                }
                Expr::Reduce { .. } => return Err(refuse()),
                _ => {}
            }
        }
        Ok(HostIndex { exprs: inliner.exprs, outputs, constants, table_rows: graph.matrix(table).rows })
    }

    /// How many rows each token needs.
    pub fn count(&self) -> usize {
        self.outputs.len()
    }

    /// The table rows for `tokens[position]`, where `tokens` is the sequence from its beginning.
    pub fn rows(&self, tokens: &[u32], position: usize) -> Vec<usize> {
        let mut values: Vec<i64> = Vec::with_capacity(self.exprs.scalars.len());
        for (_, scalar) in self.exprs.iter() {
            let of = |id: ExprId| values[id.0 as usize];
            let at = |index: &Index| index.evaluate(&|_| 0, &of) as usize;
            values.push(match &scalar.expr {
                Expr::Int(value) => *value,
                Expr::Token => tokens[position].into(),
                Expr::Position => position as i64,
                Expr::Index(index) => at(index) as i64,
                Expr::Load(source, index) => {
                    self.constants.iter().find(|(known, _)| known == source).map_or(0, |(_, table)| table[at(index)])
                }
                Expr::Past { tap, stride, reach, fill, .. } => {
                    (position + at(tap) * stride).checked_sub(*reach).map_or(of(*fill), |then| tokens[then].into())
                }
                Expr::Unary(Unary::Neg, x) => of(*x).wrapping_neg(),
                Expr::Unary(Unary::Abs, x) => of(*x).wrapping_abs(),
                Expr::Unary(_, x) => of(*x),
                Expr::Binary(op, a, b) => binary(*op, of(*a), of(*b)),
                Expr::Where(condition, then, otherwise) => of(if of(*condition) != 0 { *then } else { *otherwise }),
                other => unreachable!("`new` refuses {other:?}"),
            });
        }
        self.outputs.iter().map(|id| values[id.0 as usize].clamp(0, self.table_rows as i64 - 1) as usize).collect()
    }
}

fn binary(op: Binary, a: i64, b: i64) -> i64 {
    match op {
        Binary::Add => a.wrapping_add(b),
        Binary::Sub => a.wrapping_sub(b),
        Binary::Mul => a.wrapping_mul(b),
        Binary::Div | Binary::Rem if b == 0 => 0,
        Binary::Div => a.wrapping_div(b),
        Binary::Rem => a.wrapping_rem(b),
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Xor => a ^ b,
        Binary::Shl => a.wrapping_shl(b as u32),
        Binary::Shr => a.wrapping_shr(b as u32),
        Binary::Less => (a < b).into(),
        Binary::LessEqual => (a <= b).into(),
        Binary::Equal => (a == b).into(),
        Binary::NotEqual => (a != b).into(),
        Binary::Pow => unreachable!("the verifier allows Pow on floats only"),
    }
}
