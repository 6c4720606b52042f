//! The reference interpreter: plain scalar code with f64 sums, sharing no arithmetic with any executor.
//!
//! It runs one sequence, a step of tokens at a time. A step goes backwards over the graph to find which rows of each
//! value are needed, then forwards to compute each of them once. A pinned row is taken from the caller instead, which
//! cuts off whatever lies behind it. Inputs are given as pins too.

mod decode;
mod error_bound;
mod matrices;
mod ops;
mod ranking;

use std::sync::Arc;

use rayon::prelude::*;

use crate::primitive::{self, Operand, Wide};
use crate::{DType, Data, Graph, Node, Op, ValueId, WeightError, Weights};
pub use error_bound::Roundoff;
use ops::{History, history_of};

#[derive(Clone, Debug, thiserror::Error)]
pub enum InterpretError {
    #[error(transparent)]
    Weights(#[from] WeightError),
    #[error("{0}")]
    Invalid(String),
}

/// One value at one token.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub data: Data,
    /// How far rounding could move each element; empty if it could move none. It is infinite where the element
    /// depends on a choice that rounding could change.
    pub error_bound: Vec<f32>,
    /// For `TopK` and `SelectBlocks`, every candidate.
    pub candidates: Vec<Candidate>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub score: f64,
    pub error_bound: f64,
}

/// Rows of a value that a step uses in place of its own, from `first_row` of the step on.
#[derive(Clone, Copy, Debug)]
pub struct Pin<'a> {
    pub value: ValueId,
    pub first_row: usize,
    /// Whether the rows were rounded to bf16. The launch that wrote them may have gone on with the unrounded ones.
    pub is_narrow: bool,
    pub data: &'a Data,
}

impl Row {
    fn new(data: Data, error_bound: impl IntoIterator<Item = f64>) -> Row {
        // A NaN bound comes from multiplying an infinite one by zero.
        let mut error_bound: Vec<f32> =
            error_bound.into_iter().map(|s| if s.is_nan() { f32::INFINITY } else { s as f32 }).collect();
        if error_bound.iter().all(|&s| s == 0.0) {
            error_bound = Vec::new();
        }
        Row { data, error_bound, candidates: Vec::new() }
    }

    fn exact(data: Data) -> Row {
        Row::new(data, [])
    }

    /// Builds a row from pairs of an element and its error bound.
    fn from_floats(elements: &[(f64, f64)]) -> Row {
        Row::new(Data::F32(elements.iter().map(|pair| pair.0 as f32).collect()), elements.iter().map(|pair| pair.1))
    }

    /// The row's elements if they are floats, and otherwise empty.
    pub fn floats(&self) -> &[f32] {
        if let Data::F32(values) = &self.data { values } else { &[] }
    }

    /// The row's elements if they are integers, and otherwise empty.
    pub fn integers(&self) -> &[i64] {
        if let Data::I64(values) = &self.data { values } else { &[] }
    }

    pub fn error_bound_at(&self, index: usize) -> f64 {
        self.error_bound.get(index).map_or(0.0, |&error_bound| error_bound.into())
    }
}

/// A value's rows in one step; those that nothing needs are `None`.
type Column = Vec<Option<Arc<Row>>>;

/// What a node is computed from in one step.
struct Inputs<'a> {
    columns: &'a [Column],
    /// The position of the step's first token.
    start: usize,
    length: usize,
    roundoff: Roundoff,
    fp8_context_tokens: Option<usize>,
}

impl Inputs<'_> {
    fn row(&self, value: ValueId, row: usize) -> &Arc<Row> {
        self.columns[value.0 as usize][row].as_ref().expect("the backward pass marks every row that is read")
    }
}

pub struct Interpreter<'a> {
    graph: &'a Graph,
    weights: &'a dyn Weights,
    roundoff: Roundoff,
    /// As `with_fp8_kv_cache` left it.
    fp8_context_tokens: Option<usize>,
    position: usize,
    histories: Vec<Option<Box<dyn History>>>,
    /// Whether a value differs from token to token. The others are computed once, into `fixed`.
    varies: Vec<bool>,
    fixed: Vec<Option<Arc<Row>>>,
}

impl<'a> Interpreter<'a> {
    /// Starts an empty sequence. Rows get their error bound from `roundoff`, which never affects their data.
    pub fn new(graph: &'a Graph, weights: &'a dyn Weights, roundoff: Roundoff) -> Result<Self, InterpretError> {
        crate::verify(graph).map_err(|error| InterpretError::Invalid(error.to_string()))?;
        let histories: Vec<_> = graph.nodes.iter().map(history_of).collect();
        let mut varies: Vec<bool> = Vec::new();
        for (node, history) in graph.nodes.iter().zip(&histories) {
            let source = matches!(node.op, Op::Token | Op::Position | Op::Input { .. }) || history.is_some();
            varies.push(source || node.op.inputs().iter().any(|input| varies[input.0 as usize]));
        }
        Ok(Interpreter {
            graph,
            weights,
            roundoff,
            fp8_context_tokens: None,
            position: 0,
            histories,
            varies,
            fixed: vec![None; graph.nodes.len()],
        })
    }

    /// Rounds attention's keys and values to E4M3, as an executor with this context does when it caches them.
    pub fn with_fp8_kv_cache(self, context_tokens: usize) -> Self {
        Interpreter { fp8_context_tokens: Some(context_tokens), ..self }
    }

    /// Appends `tokens` to the sequence, and gives the logits at each.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<Vec<f32>>, InterpretError> {
        let wanted: Vec<_> = (0..tokens.len()).map(|row| (self.graph.output, row)).collect();
        Ok(self.step(tokens, &[], &wanted)?.iter().map(|row| row.floats().to_vec()).collect())
    }

    /// Appends `tokens` to the sequence, and gives each wanted value at its row of this step. A wanted row is
    /// recomputed from its inputs even if it is pinned. Of two pins of one row, the later counts. After an error in
    /// reading weights, the sequence cannot be continued.
    pub fn step(
        &mut self,
        tokens: &[u32],
        pins: &[Pin],
        wanted: &[(ValueId, usize)],
    ) -> Result<Vec<Arc<Row>>, InterpretError> {
        let (graph, length) = (self.graph, tokens.len());
        let pinned = self.index_pins(pins, length)?;
        let mut asked = vec![Vec::new(); graph.nodes.len()];
        for (index, &(value, row)) in wanted.iter().enumerate() {
            let outside = || InterpretError::Invalid(format!("this step has no row {row} of %{}", value.0));
            asked.get_mut(value.0 as usize).filter(|_| row < length).ok_or_else(outside)?.push((row, index));
        }

        let mut read = vec![vec![false; length]; graph.nodes.len()];
        let mut computed = vec![Vec::new(); graph.nodes.len()];
        let mut last_reader = vec![None; graph.nodes.len()];
        for (index, node) in graph.nodes.iter().enumerate().rev() {
            let mut needed: Vec<bool> =
                (0..length).map(|row| read[index][row] && pinned[index][row].is_none()).collect();
            asked[index].iter().for_each(|&(row, _)| needed[row] = true);
            computed[index] = (0..length).filter(|&row| needed[row]).collect();
            let rows_read = match &self.histories[index] {
                Some(history) => history.rows_read(&computed[index], self.position..self.position + length),
                None => node.op.inputs().into_iter().map(|input| (input, computed[index].clone())).collect(),
            };
            for (input, rows) in rows_read {
                rows.iter().for_each(|&row| read[input.0 as usize][row] = true);
                last_reader[input.0 as usize].get_or_insert(index);
            }
        }

        let mut columns: Vec<Column> = Vec::with_capacity(graph.nodes.len());
        let mut results = vec![None; wanted.len()];
        for (index, node) in graph.nodes.iter().enumerate() {
            let Interpreter { position: start, roundoff, fp8_context_tokens, .. } = *self;
            let inputs = Inputs { columns: &columns, start, length, roundoff, fp8_context_tokens };
            let mut column: Column = vec![None; length];
            for (row, result) in computed[index].iter().zip(self.rows(index, &computed[index], tokens, &inputs)?) {
                column[*row] = Some(result);
            }
            asked[index].iter().for_each(|&(row, slot)| results[slot] = column[row].clone());
            for row in (0..length).filter(|&row| read[index][row]) {
                if let Some(pin) = pinned[index][row] {
                    column[row] = Some(Arc::new(pinned_row(pin, row, node, self.roundoff)));
                }
            }
            columns.push(if last_reader[index].is_some() { column } else { Vec::new() });
            for input in node.op.inputs().iter().filter(|input| last_reader[input.0 as usize] == Some(index)) {
                columns[input.0 as usize] = Vec::new();
            }
        }
        self.position += length;
        Ok(results.into_iter().flatten().collect())
    }

    fn index_pins<'p>(&self, pins: &'p [Pin], length: usize) -> Result<Vec<Vec<Option<&'p Pin<'p>>>>, InterpretError> {
        let mut pinned = vec![vec![None; length]; self.graph.nodes.len()];
        for pin in pins {
            let index = pin.value.0 as usize;
            let rows = self.graph.nodes.get(index).and_then(|node| count_rows(pin.data, node));
            let slots = rows.and_then(|rows| pinned[index].get_mut(pin.first_row..)?.get_mut(..rows));
            let misfit =
                || InterpretError::Invalid(format!("the pin of %{index} does not hold whole rows of this step"));
            slots.ok_or_else(misfit)?.fill(Some(pin));
        }
        Ok(pinned)
    }

    fn rows(
        &mut self,
        index: usize,
        rows: &[usize],
        tokens: &[u32],
        inputs: &Inputs,
    ) -> Result<Vec<Arc<Row>>, InterpretError> {
        if rows.is_empty() && self.histories[index].is_none() {
            return Ok(Vec::new());
        }
        if self.varies[index] {
            return Ok(self.compute(index, rows, tokens, inputs)?.into_iter().map(Arc::new).collect());
        }
        if self.fixed[index].is_none() {
            self.fixed[index] = self.compute(index, &rows[..1], tokens, inputs)?.pop().map(Arc::new);
        }
        Ok(rows.iter().filter_map(|_| self.fixed[index].clone()).collect())
    }

    fn compute(
        &mut self,
        index: usize,
        rows: &[usize],
        tokens: &[u32],
        inputs: &Inputs,
    ) -> Result<Vec<Row>, InterpretError> {
        let (graph, weights) = (self.graph, self.weights);
        let node = &graph.nodes[index];
        let integer = |number: usize| Row::exact(Data::I64(vec![number as i64]));
        Ok(match node.op {
            Op::Token => rows.iter().map(|&row| integer(tokens[row] as usize)).collect(),
            Op::Position => rows.iter().map(|&row| integer(inputs.start + row)).collect(),
            Op::Input { dtype: DType::F32, .. } => vec![Row::exact(Data::F32(vec![0.0; node.elements()])); rows.len()],
            Op::Input { dtype: DType::I64, .. } => vec![Row::exact(Data::I64(vec![0; node.elements()])); rows.len()],
            Op::Param(param) => {
                let data = weights.read_param(param)?;
                if count_rows(&data, node) != Some(1) {
                    let (name, expected) = (&graph.param(param).name, crate::verify::type_of(node));
                    return Err(InterpretError::Invalid(format!("expected `{name}` to be {expected}")));
                }
                vec![Row::exact(data)]
            }
            Op::Linear { x, matrix, route } => matrices::linear(
                &decode::Reader::new(graph, weights, matrix)?,
                x,
                route,
                graph.linear_heads(node),
                rows,
                inputs,
            )?,
            Op::Gather { index, table } => {
                matrices::gather(&decode::Reader::new(graph, weights, table)?, index, rows, inputs)?
            }
            Op::TopK { x } => rows.iter().map(|&row| ranking::top_k(inputs.row(x, row), node.elements())).collect(),
            _ if let Some(history) = &mut self.histories[index] => history.advance(graph, node, rows, inputs),
            _ => rows.par_iter().map(|&row| primitive_row(graph, node, row, inputs)).collect(),
        })
    }
}

/// How many rows of `node` the data holds, if it has the right dtype and a whole number of them.
fn count_rows(data: &Data, node: &Node) -> Option<usize> {
    let length = match (data, node.dtype) {
        (Data::F32(values), DType::F32) => values.len(),
        (Data::I64(values), DType::I64) => values.len(),
        _ => return None,
    };
    length.is_multiple_of(node.elements()).then(|| length / node.elements())
}

fn pinned_row(pin: &Pin, row: usize, node: &Node, roundoff: Roundoff) -> Row {
    let range = (row - pin.first_row) * node.elements()..(row - pin.first_row + 1) * node.elements();
    match pin.data {
        Data::I64(values) => Row::exact(Data::I64(values[range].to_vec())),
        Data::F32(values) => {
            let (values, stored) = (&values[range], roundoff.of_store(pin.is_narrow));
            Row::new(Data::F32(values.to_vec()), values.iter().map(|&x| stored * f64::from(x.abs())))
        }
    }
}

fn primitive_row(graph: &Graph, node: &Node, row: usize, inputs: &Inputs) -> Row {
    let ids = node.op.inputs();
    let rows: Vec<&Row> = ids.iter().map(|&id| &**inputs.row(id, row)).collect();
    let wide: Vec<Wide> = rows.iter().map(|row| Wide::from_data(&row.data)).collect();
    let operands: Vec<Operand> =
        ids.iter().zip(&wide).map(|(&id, data)| Operand { data, shape: &graph.node(id).shape }).collect();
    let result = primitive::evaluate(&node.op, &node.shape, &operands).expect("the other ops are handled apart");
    Row::new(result.to_data(), error_bound::of_primitive(node, &operands, &rows, &result, inputs.roundoff))
}
