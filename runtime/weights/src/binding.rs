//! Which tensors hold each of a graph's weights. `bind` finds that for an exported checkpoint, and `prepared` reads it.

use sinter_checkpoint::Dtype;
use sinter_ir::{DType, Dialect, Format, Formula, Graph, Op, Param, ParamId, ValidValues};

use crate::elem::wide_float;
use crate::error::{Error, Result};
use crate::fit::Piece;
use crate::names::{Names, TensorId, describe};

pub(crate) struct Binding {
    pub matrices: Vec<BoundMatrix>,
    pub params: Vec<BoundParam>,
}

pub(crate) struct BoundMatrix {
    pub format: Format,
    pub planes: Vec<BoundPlane>,
    /// For each expert, the tensor that gives each column's group. Empty if groups are runs of columns.
    pub column_groups: Vec<TensorId>,
}

pub(crate) struct BoundPlane {
    pub values: ValidValues,
    pub row_bytes: usize,
    /// One per expert, or one per shard.
    pub pieces: Vec<Piece>,
    /// The row after the last of each shard. A plane that is not sharded is one shard.
    pub shard_ends: Vec<usize>,
}

pub(crate) struct BoundParam {
    pub tensor: TensorId,
    pub fixes: Vec<Formula>,
}

/// Why binding failed. If only an entry needs the weight at fault, the model can load without that entry.
pub(crate) struct Unbound {
    pub error: Error,
    pub entry: Option<String>,
}

impl From<Error> for Unbound {
    fn from(error: Error) -> Unbound {
        Unbound { error, entry: None }
    }
}

/// Attributes a failure to the first entry that `needs` the weight, unless the main graph needs it too.
pub(crate) fn blame(graph: &Graph, error: Error, needs: impl Fn(&Graph) -> bool) -> Unbound {
    let entry = graph.entries.iter().find(|(_, entry)| !needs(graph) && needs(entry));
    Unbound { error, entry: entry.map(|(name, _)| name.clone()) }
}

pub(crate) fn bind_params(
    graph: &Graph,
    names: &Names,
    dialect: &Dialect,
) -> std::result::Result<Vec<BoundParam>, Unbound> {
    let bind = |(id, param): (ParamId, &Param)| {
        let needs = |graph: &Graph| graph.nodes.iter().any(|node| node.op == Op::Param(id));
        let tensor = bind_param(names, param).map_err(|error| blame(graph, error, needs))?;
        Ok(BoundParam { tensor, fixes: dialect.fixes(&param.name) })
    };
    (0..).map(ParamId).zip(&graph.params).map(bind).collect()
}

fn bind_param(names: &Names, param: &Param) -> Result<TensorId> {
    let id = names.find(&param.name).ok_or_else(|| Error(format!("tensor {:?} is missing", param.name)))?;
    let tensor = names.tensor(id);
    let (dtype_fits, dtypes) = match param.dtype {
        DType::F32 => (wide_float(tensor.dtype).is_some(), "BF16, F16 or F32"),
        DType::I64 => (matches!(tensor.dtype, Dtype::I64 | Dtype::I32), "I32 or I64"),
    };
    // Moving an axis of size 1 leaves the bytes as they are.
    let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    if !dtype_fits || squeezed(&tensor.shape) != squeezed(&param.shape) {
        return Err(Error(format!("tensor {}, but the model needs {dtypes} {:?}", describe(tensor), param.shape)));
    }
    Ok(id)
}
