//! What the launches of one step wrote. Rows that the check cannot need are dropped as the step goes on.

use sinter_engine::{Captured, EngineError};
use sinter_ir::{DType, Data, Graph, Pin, ValueId};

/// Pruning walks the graph, so it waits until this many elements per node have come in.
const PRUNE_ELEMENTS_PER_NODE: usize = 64;

/// A row whose largest element is this many times that of the checked rows is checked too.
const OUTLIER_FACTOR: f32 = 8.0;

pub(super) struct Capture {
    pub launch: String,
    pub value: ValueId,
    pub is_narrow: bool,
    /// A row that is not to be checked, and yet is far larger than all that are.
    pub outlier: Option<usize>,
    /// The rows to check.
    pub sampled: Vec<(usize, Data)>,
    /// Every row, for as long as the history of some op may depend on it.
    whole: Option<Data>,
}

impl Capture {
    pub fn pins(&self) -> Vec<Pin<'_>> {
        let pin = |first_row, data| Pin { value: self.value, first_row, is_narrow: self.is_narrow, data };
        match &self.whole {
            Some(data) => vec![pin(0, data)],
            None => self.sampled.iter().map(|(row, data)| pin(*row, data)).collect(),
        }
    }
}

fn row_of(data: &Data, row: usize, elements: usize) -> Data {
    match data {
        Data::F32(values) => Data::F32(values[row * elements..][..elements].to_vec()),
        Data::I64(values) => Data::I64(values[row * elements..][..elements].to_vec()),
    }
}

/// The row with the largest element, if that is out of all proportion to the `sampled_rows`. NaN is the largest.
fn outlier(data: &Data, elements: usize, sampled_rows: &[usize]) -> Option<usize> {
    let Data::F32(values) = data else { return None };
    let magnitude = |x: &f32| if x.is_nan() { f32::INFINITY } else { x.abs() };
    let sizes = Vec::from_iter(values.chunks(elements).map(|row| row.iter().map(magnitude).fold(0.0, f32::max)));
    let usual = sampled_rows.iter().map(|&row| sizes[row]).fold(0.0, f32::max);
    (0..sizes.len()).max_by(|&a, &b| sizes[a].total_cmp(&sizes[b])).filter(|&row| sizes[row] > OUTLIER_FACTOR * usual)
}

pub(super) struct Captures<'a> {
    graph: &'a Graph,
    step_rows: usize,
    sampled_rows: &'a [usize],
    captures: Vec<Capture>,
    fresh_elements: usize,
    error: Option<EngineError>,
}

impl<'a> Captures<'a> {
    pub fn new(graph: &'a Graph, step_rows: usize, sampled_rows: &'a [usize]) -> Captures<'a> {
        Captures { graph, step_rows, sampled_rows, captures: Vec::new(), fresh_elements: 0, error: None }
    }

    pub fn add(&mut self, Captured { launch, value, is_narrow, data }: Captured) {
        let Some(elements) = self.row_elements(&launch, value, &data, self.step_rows) else { return };
        let sampled = self.sampled_rows.iter().map(|&row| (row, row_of(&data, row, elements))).collect();
        let outlier = outlier(&data, elements, self.sampled_rows);
        self.captures.push(Capture { launch, value, is_narrow, outlier, sampled, whole: Some(data) });
        self.fresh_elements += elements * self.step_rows;
        if self.fresh_elements >= PRUNE_ELEMENTS_PER_NODE * self.graph.nodes.len() {
            self.prune();
        }
    }

    /// For rows that start at `first_row` of a larger step, which has `rows`.
    pub fn add_part_of(&mut self, captured: Captured, first_row: usize, rows: usize) {
        let Some(elements) = self.row_elements(&captured.launch, captured.value, &captured.data, rows) else { return };
        let own = first_row * elements..(first_row + self.step_rows) * elements;
        let data = match &captured.data {
            Data::F32(values) => Data::F32(values[own].to_vec()),
            Data::I64(values) => Data::I64(values[own].to_vec()),
        };
        self.add(Captured { data, ..captured });
    }

    /// The logits of the last row, as the executor hands them to a sampler.
    pub fn add_logits(&mut self, data: Data) {
        let (launch, value) = ("(logits)".to_owned(), self.graph.output);
        if self.row_elements(&launch, value, &data, 1).is_some() {
            let sampled = vec![(self.step_rows - 1, data)];
            self.captures.push(Capture { launch, value, is_narrow: false, outlier: None, sampled, whole: None });
        }
    }

    pub fn finish(self) -> Result<Vec<Capture>, EngineError> {
        self.error.map_or(Ok(self.captures), Err)
    }

    /// The size of a row of `value`, if `data` holds `rows` of them.
    fn row_elements(&mut self, launch: &str, value: ValueId, data: &Data, rows: usize) -> Option<usize> {
        let (dtype, length) = match data {
            Data::F32(values) => (DType::F32, values.len()),
            Data::I64(values) => (DType::I64, values.len()),
        };
        let node = self.graph.nodes.get(value.0 as usize);
        let elements =
            node.filter(|node| node.dtype == dtype && node.elements() * rows == length).map(|n| n.elements());
        if elements.is_none() {
            let message = format!("{launch} wrote {dtype}[{length}], which is not {rows} rows of %{}", value.0);
            self.error.get_or_insert(EngineError(message));
        }
        elements
    }

    /// Keeps whole only the values that reach an op with a history through no other captured value.
    fn prune(&mut self) {
        let mut captured = vec![false; self.graph.nodes.len()];
        self.captures.iter().for_each(|capture| captured[capture.value.0 as usize] = true);
        let mut exposed = vec![false; self.graph.nodes.len()];
        for (index, node) in self.graph.nodes.iter().enumerate().rev() {
            if self.graph.has_history(node) || (exposed[index] && !captured[index]) {
                node.op.inputs().iter().for_each(|input| exposed[input.0 as usize] = true);
            }
        }
        for capture in self.captures.iter_mut().filter(|capture| !exposed[capture.value.0 as usize]) {
            capture.whole = None;
        }
        self.fresh_elements = 0;
    }
}
