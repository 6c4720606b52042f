//! Narrows a model's draft head to some of the vocabulary so that it reads fewer bytes.

use std::ops::Range;
use std::sync::Arc;

use sinter_ir::{
    Binary, DRAFT_ENTRY, DType, Data, Format, Graph, Matrix, MatrixId, Node, Op, ParamId, ValueId, WeightError, Weights,
};

use crate::Model;

/// The logit of a token that is never drafted.
const RULED_OUT: f32 = -1e30;

impl Model {
    /// The same model, whose head drafts only `tokens`. Its logits keep their places, so that a draft is sampled with
    /// the noise that the model's own sample will have. It is unchanged unless the head ends in a `Linear` whose rows
    /// can be taken one by one.
    pub fn drafting_only(&self, tokens: &[u32]) -> Model {
        let mut graph = Graph::clone(&self.graph);
        let narrow = MatrixId(graph.matrices.len() as u32);
        let Some((_, head)) = graph.entries.iter_mut().find(|entry| entry.0 == DRAFT_ENTRY) else {
            return self.clone();
        };
        let Op::Linear { x, matrix: whole, route: None } = head.node(head.output).op else { return self.clone() };
        let (matrix, mut format) = (head.matrix(whole).clone(), self.weights.format(whole).clone());
        let mut rows = Vec::from_iter(tokens.iter().map(|&token| token as usize).filter(|&row| row < matrix.rows));
        rows.sort_unstable();
        rows.dedup();
        if !(2..matrix.rows).contains(&rows.len()) || head.node(x).elements() != matrix.cols {
            return self.clone();
        } else if format.planes.iter().any(|plane| (2..matrix.rows).contains(&plane.tile_rows)) {
            tracing::warn!("drafts use the whole of {}, since its rows share scales in blocks", matrix.name);
            return self.clone();
        }
        format.planes.iter_mut().for_each(|plane| plane.tile_rows = plane.tile_rows.min(rows.len()));
        let logits = &mut head.nodes[head.output.0 as usize];
        (logits.op, logits.shape) = (Op::Linear { x, matrix: narrow, route: None }, vec![rows.len()]);
        scatter_output(head, &rows, matrix.rows);
        graph.matrices.push(Matrix { name: format!("{} (drafted rows)", matrix.name), rows: rows.len(), ..matrix });
        graph.entries.iter_mut().for_each(|(_, entry)| entry.matrices.clone_from(&graph.matrices));
        let weights = Narrowed { source: self.weights.clone(), whole, narrow, format, rows };
        Model { graph: Arc::new(graph), weights: Arc::new(weights), ..self.clone() }
    }
}

/// Makes the output `length` long, with its present elements at `places`.
fn scatter_output(graph: &mut Graph, places: &[usize], length: usize) {
    let mut sources = vec![-1; length];
    places.iter().zip(0..).for_each(|(&place, source)| sources[place] = source);
    let (x, path) = (graph.output, graph.node(graph.output).path.clone());
    let mut add = |op, dtype, shape: &[usize]| {
        graph.nodes.push(Node { op, dtype, shape: shape.to_vec(), path: path.clone(), roundable: false });
        ValueId(graph.nodes.len() as u32 - 1)
    };
    let index = add(Op::Const(Data::I64(sources)), DType::I64, &[length]);
    let zero = add(Op::Const(Data::I64(vec![0])), DType::I64, &[]);
    let condition = add(Op::Binary(Binary::Less, index, zero), DType::I64, &[length]);
    let then = add(Op::Const(Data::F32(vec![RULED_OUT])), DType::F32, &[]);
    let otherwise = add(Op::Take { x, index }, DType::F32, &[length]);
    graph.output = add(Op::Where { condition, then, otherwise }, DType::F32, &[length]);
}

/// Adds the matrix `narrow`, which is some rows of `whole`.
struct Narrowed {
    source: Arc<dyn Weights>,
    whole: MatrixId,
    narrow: MatrixId,
    format: Format,
    rows: Vec<usize>,
}

impl Weights for Narrowed {
    fn format(&self, matrix: MatrixId) -> &Format {
        if matrix == self.narrow { &self.format } else { self.source.format(matrix) }
    }

    fn read_plane(
        &self,
        matrix: MatrixId,
        expert: usize,
        plane: usize,
        rows: Range<usize>,
        mut out: &mut [u8],
    ) -> Result<(), WeightError> {
        if matrix != self.narrow {
            return self.source.read_plane(matrix, expert, plane, rows, out);
        } else if self.format.planes.get(plane).is_none_or(|plane| plane.tile_rows > 1) {
            return self.source.read_plane(self.whole, expert, plane, rows, out);
        }
        let outside = || WeightError(format!("the draft head has no rows {rows:?}"));
        let row_bytes = out.len() / rows.len().max(1);
        for run in self.rows.get(rows.clone()).ok_or_else(outside)?.chunk_by(|row, next| row + 1 == *next) {
            let (part, rest) = out.split_at_mut(run.len() * row_bytes);
            self.source.read_plane(self.whole, expert, plane, run[0]..run[0] + run.len(), part)?;
            out = rest;
        }
        Ok(())
    }

    fn read_rows(&self, table: MatrixId, plane: usize, rows: &[usize], out: &mut [u8]) -> Result<(), WeightError> {
        self.source.read_rows(table, plane, rows, out)
    }

    fn read_param(&self, param: ParamId) -> Result<Data, WeightError> {
        self.source.read_param(param)
    }

    fn content_key(&self, matrix: MatrixId, expert: usize) -> Option<u64> {
        (matrix != self.narrow).then(|| self.source.content_key(matrix, expert))?
    }
}
