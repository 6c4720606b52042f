//! A graph as text, one node a line.

use std::fmt::{self, Display, Formatter};

use crate::{DType, Data, Graph, MatrixId, Op};

const SHOWN_CONSTANTS: usize = 4;

impl Display for DType {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            DType::F32 => "f32",
            DType::I64 => "i64",
        })
    }
}

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for value in self.values() {
            let node = self.node(value);
            write!(f, "%{}: {}{:?} = {}", value.0, node.dtype, node.shape, describe(self, &node.op))?;
            for input in node.op.inputs() {
                write!(f, " %{}", input.0)?;
            }
            writeln!(f, "{}  // {}", if node.roundable { ", roundable" } else { "" }, node.path)?;
        }
        self.exports.iter().try_for_each(|(name, value)| writeln!(f, "export {name} %{}", value.0))?;
        writeln!(f, "output %{}", self.output.0)?;
        self.entries.iter().try_for_each(|(name, entry)| write!(f, "\nentry {name}\n{entry}"))
    }
}

fn describe(graph: &Graph, op: &Op) -> String {
    let matrix = |id: MatrixId| {
        let matrix = graph.matrix(id);
        let experts = matrix.experts.map(|count| format!("{count} x ")).unwrap_or_default();
        let streamed = if matrix.streamed { ", streamed" } else { "" };
        format!("{}, {experts}{} x {}{streamed}", matrix.name, matrix.rows, matrix.cols)
    };
    match op {
        Op::Token | Op::Position | Op::Iota => format!("{op:?}"),
        Op::Input { name, .. } => format!("Input({name})"),
        Op::Const(Data::F32(values)) => constants(values),
        Op::Const(Data::I64(values)) => constants(values),
        Op::Param(param) => format!("Param({})", graph.param(*param).name),
        Op::Unary(kind, _) => format!("{kind:?}"),
        Op::Binary(kind, ..) => format!("{kind:?}"),
        Op::Where { .. } => "Where".to_owned(),
        Op::Reduce { kind, axis, .. } => format!("Reduce({kind:?}, axis {axis})"),
        Op::Reshape(_) => "Reshape".to_owned(),
        Op::Transpose { axes, .. } => format!("Transpose{axes:?}"),
        Op::Slice { axis, start, .. } => format!("Slice(axis {axis}, from {start})"),
        Op::Concat { axis, .. } => format!("Concat(axis {axis})"),
        Op::Take { .. } => "Take".to_owned(),
        Op::Linear { matrix: id, .. } => format!("Linear({})", matrix(*id)),
        Op::Gather { table, .. } => format!("Gather({})", matrix(*table)),
        Op::TopK { .. } => "TopK".to_owned(),
        Op::Past { stride, fill, .. } => format!("Past(stride {stride}, fill {fill})"),
        Op::Sequence(op) => op.describe(),
    }
}

fn constants<T: fmt::Debug>(values: &[T]) -> String {
    let shown: Vec<String> = values.iter().take(SHOWN_CONSTANTS).map(|value| format!("{value:?}")).collect();
    format!("Const({}{})", shown.join(", "), if values.len() > SHOWN_CONSTANTS { ", .." } else { "" })
}
