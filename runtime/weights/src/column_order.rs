//! Matrices whose groups of columns are scattered, as quantising in activation order leaves them.
//!
//! Kernels need the columns that share a scale to be neighbours. So the codes are sorted by group as they are read, and
//! the graph takes each such `Linear`'s input in the same order: `Linear(x)` becomes `Linear(Take(x, order))`.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use sinter_checkpoint::Checkpoint;
use sinter_ir::{Binary, DType, Data, Format, Graph, MatrixId, Node, Op, ParamId, ValueId, WeightError, Weights};
use sinter_quant::{read_bits, write_bits};

use crate::binding::{Binding, BoundMatrix};
use crate::error::{Error, Result};

/// For each matrix that needs it: the stored column that each sorted one comes from, one expert after another.
pub(crate) type ColumnOrders = HashMap<MatrixId, Vec<u32>>;

/// Leaves out the matrices whose groups already lie together.
pub(crate) fn read(graph: &Graph, checkpoint: &Checkpoint, binding: &Binding) -> Result<ColumnOrders> {
    let of_matrix = |(id, bound): (usize, &BoundMatrix)| -> Result<Option<(MatrixId, Vec<u32>)>> {
        let (cols, mut order) = (graph.matrices[id].cols, Vec::new());
        for tensor in bound.column_groups.iter().map(|id| &checkpoint.tensors()[id.0]) {
            let bytes = checkpoint.read_whole(tensor)?;
            let groups: Vec<u32> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
            let mut sorted: Vec<u32> = (0..cols as u32).collect();
            sorted.sort_by_key(|&col| groups[col as usize]);
            let size = bound.format.planes.get(1).map_or(cols, |scales| scales.tile_cols);
            if !sorted.iter().enumerate().all(|(at, &col)| groups[col as usize] as usize == at / size) {
                let (path, name) = (checkpoint.path(tensor).display(), &tensor.name);
                return Err(Error(format!("{path}: tensor {name:?} does not give {size} columns to each group")));
            }
            order.extend(sorted);
        }
        let is_sorted = order.iter().enumerate().all(|(at, &col)| col as usize == at % cols);
        Ok((!is_sorted).then_some((MatrixId(id as u32), order)))
    };
    binding.matrices.par_iter().enumerate().map(of_matrix).filter_map(Result::transpose).collect()
}

/// The same computation, on sorted columns.
pub(crate) fn apply(
    graph: &Graph,
    source: Arc<dyn Weights>,
    orders: ColumnOrders,
) -> Result<(Arc<Graph>, Arc<dyn Weights>)> {
    let graph = Arc::new(reorder_inputs(graph, &orders)?);
    Ok((graph.clone(), Arc::new(Sorted { graph, source, orders })))
}

fn reorder_inputs(graph: &Graph, orders: &ColumnOrders) -> Result<Graph> {
    let (mut nodes, mut moved) = (Vec::new(), Vec::<ValueId>::new());
    // Projections of one input usually have one order, and can still be merged if they share its `Take`.
    let mut taken = HashMap::new();
    for node in &graph.nodes {
        let mut node = node.clone();
        node.op.inputs_mut().into_iter().for_each(|input| *input = moved[input.0 as usize]);
        match &mut node.op {
            Op::Linear { matrix, .. }
                if orders.contains_key(matrix)
                    && let Some(view) = &graph.matrix(*matrix).view
                    && view.transposed =>
            {
                let name = &view.stored_name;
                return Err(Error(format!(
                    "{name:?} has its columns in activation order, so it cannot be read transposed"
                )));
            }
            Op::Linear { x, matrix, route } if orders.contains_key(matrix) => {
                let (order, cols) = (&orders[matrix][..], graph.matrix(*matrix).cols);
                let take = || take_in_order(&mut nodes, &node.path, *x, *route, order, cols);
                *x = *taken.entry((*x, *route, order)).or_insert_with(take);
            }
            Op::Gather { table, .. } if orders.contains_key(table) => {
                let name = &graph.matrix(*table).name;
                return Err(Error(format!(
                    "table {name:?} has its columns in activation order, which only a Linear can read"
                )));
            }
            _ => {}
        }
        moved.push(ValueId(nodes.len() as u32));
        nodes.push(node);
    }
    let at = |value: &ValueId| moved[value.0 as usize];
    // A layer starts right after the node before it, so that it keeps a `Take` that its first node reads.
    let start = |first: &ValueId| ValueId(first.0.checked_sub(1).map_or(0, |before| moved[before as usize].0 + 1));
    let entries = graph.entries.iter().map(|(name, entry)| Ok((name.clone(), reorder_inputs(entry, orders)?)));
    Ok(Graph {
        nodes,
        matrices: graph.matrices.clone(),
        params: graph.params.clone(),
        output: at(&graph.output),
        exports: graph.exports.iter().map(|(name, value)| (name.clone(), at(value))).collect(),
        entries: entries.collect::<Result<_>>()?,
        layer_starts: graph.layer_starts.iter().map(start).collect(),
    })
}

/// With a route, the result has a row for each chosen expert, in that expert's order.
fn take_in_order(
    nodes: &mut Vec<Node>,
    path: &str,
    mut x: ValueId,
    route: Option<ValueId>,
    order: &[u32],
    cols: usize,
) -> ValueId {
    let (chosen, inputs) =
        (route.map_or(1, |route| nodes[route.0 as usize].elements()), nodes[x.0 as usize].elements());
    let mut add = |op, dtype, shape: &[usize]| {
        nodes.push(Node { op, dtype, shape: shape.to_vec(), path: path.to_owned(), roundable: false });
        ValueId(nodes.len() as u32 - 1)
    };
    let mut integers = |op, shape: &[usize]| add(op, DType::I64, shape);
    if route.is_none() && inputs > cols {
        let by_head = (0..inputs).map(|at| (at - at % cols) as i64 + i64::from(order[at % cols]));
        let index = integers(Op::Const(Data::I64(by_head.collect())), &[inputs / cols, cols]);
        x = add(Op::Reshape(x), DType::F32, &[inputs]);
        return add(Op::Take { x, index }, DType::F32, &[inputs / cols, cols]);
    }
    let mut index = integers(Op::Const(Data::I64(order.iter().map(|&col| col.into()).collect())), &[order.len()]);
    let Some(route) = route else { return add(Op::Take { x, index }, DType::F32, &[cols]) };
    let (size, col) = (integers(Op::Const(Data::I64(vec![cols as i64])), &[]), integers(Op::Iota, &[cols]));
    let expert = integers(Op::Reshape(route), &[chosen, 1]);
    let first = integers(Op::Binary(Binary::Mul, expert, size), &[chosen, 1]);
    let place = integers(Op::Binary(Binary::Add, first, col), &[chosen, cols]);
    index = integers(Op::Take { x: index, index: place }, &[chosen, cols]);
    if inputs > cols {
        let firsts = integers(Op::Const(Data::I64((0..inputs as i64).step_by(cols).collect())), &[chosen, 1]);
        index = integers(Op::Binary(Binary::Add, index, firsts), &[chosen, cols]);
    }
    x = add(Op::Reshape(x), DType::F32, &[inputs]);
    add(Op::Take { x, index }, DType::F32, &[chosen, cols])
}

struct Sorted {
    graph: Arc<Graph>,
    source: Arc<dyn Weights>,
    orders: ColumnOrders,
}

type Read<T> = std::result::Result<T, WeightError>;

impl Weights for Sorted {
    fn format(&self, matrix: MatrixId) -> &Format {
        self.source.format(matrix)
    }

    fn read_plane(
        &self,
        matrix: MatrixId,
        expert: usize,
        plane: usize,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> Read<()> {
        self.source.read_plane(matrix, expert, plane, rows, out)?;
        let Some(order) = self.orders.get(&matrix).filter(|_| plane == 0) else { return Ok(()) };
        let (codes, cols) = (&self.format(matrix).planes[0], self.graph.matrix(matrix).cols);
        let (bits, mut stored) = (codes.elem.bits(), vec![0; codes.row_bytes(cols)]);
        for row in out.chunks_exact_mut(stored.len()) {
            stored.copy_from_slice(row);
            row.fill(0);
            // Several codes are joined for each write, since a write must wait for the one before it.
            for (at, from) in order[expert * cols..][..cols].chunks(32 / bits).enumerate() {
                let join =
                    |high: u64, &col: &u32| high << bits | u64::from(read_bits(&stored, col as usize * bits, bits));
                write_bits(row, at * (32 / bits) * bits, from.iter().rev().fold(0, join) as u32);
            }
        }
        Ok(())
    }

    fn read_rows(&self, table: MatrixId, plane: usize, rows: &[usize], out: &mut [u8]) -> Read<()> {
        self.source.read_rows(table, plane, rows, out)
    }

    fn read_param(&self, param: ParamId) -> Read<Data> {
        self.source.read_param(param)
    }
}
