//! What sequences remember between steps: pages that grow with them, and rings and matrices that do not.

use sinter_engine::MAX_DRAFTS;
use sinter_ir::{Cache, DType, Data, Graph, Node, Op, ValueId};

use crate::Options;
use crate::tensor::{kind, zeros};

/// The next tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    /// Whose fixed-size state to use. A `start` of 0 clears it.
    pub sequence: usize,
    /// The position of the first of `tokens`.
    pub start: usize,
    pub tokens: &'a [u32],
    /// The sequence's pages from its beginning, enough for `tokens` as well.
    pub pages: &'a [u32],
}

/// One token of a step.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub run: usize,
    pub token: u32,
    pub position: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Step<'a> {
    pub runs: &'a [Run<'a>],
    pub rows: &'a [Row],
    pub page_tokens: usize,
    pub context_tokens: usize,
}

impl Step<'_> {
    /// The page that holds a position of a row's sequence, and the place within it.
    pub fn locate(&self, row: Row, position: usize) -> (usize, usize) {
        (self.runs[row.run].pages[position / self.page_tokens] as usize, position % self.page_tokens)
    }

    pub fn first_row(&self, run: usize) -> usize {
        self.runs[..run].iter().map(|run| run.tokens.len()).sum()
    }
}

/// The entries of a cache's ring, if it has one. Drafts that are taken back have overwritten none within the window.
pub(crate) fn ring_entries(cache: &Cache, context_tokens: usize) -> Option<usize> {
    cache.ring_tokens(context_tokens).map(|window| window + MAX_DRAFTS)
}

/// Floats that a node keeps in each page.
pub(crate) fn page_floats(graph: &Graph, value: ValueId, options: &Options) -> usize {
    let paged = graph.own_caches(value).into_iter().filter(|cache| cache.ring_tokens(options.context_tokens).is_none());
    paged.map(|cache| options.page_tokens.div_ceil(cache.entry_tokens) * graph.node(cache.operand).elements()).sum()
}

/// Elements that a node keeps for each sequence, and that must be worked out again when tokens are taken back.
pub(crate) fn recurrent_elements(graph: &Graph, node: &Node) -> usize {
    match node.op {
        Op::Past { x, stride, .. } => (node.shape[0] - 1) * stride * graph.node(x).elements(),
        _ => graph.sequence_state(node).fixed_elements,
    }
}

/// All the elements that a node keeps for each sequence.
fn fixed_elements(graph: &Graph, value: ValueId, options: &Options) -> usize {
    let ring =
        |cache: &Cache| Some(ring_entries(cache, options.context_tokens)? * graph.node(cache.operand).elements());
    recurrent_elements(graph, graph.node(value)) + graph.own_caches(value).iter().filter_map(ring).sum::<usize>()
}

pub(crate) fn fixed_bytes(graph: &Graph, value: ValueId, options: &Options) -> usize {
    let is_float = graph.node(value).dtype == DType::F32;
    fixed_elements(graph, value, options) * if is_float { size_of::<f32>() } else { size_of::<i64>() }
}

/// One node's part of every page. A page takes memory once it is written.
#[derive(Default)]
pub(crate) struct Paged {
    pub floats: usize,
    pub pages: Vec<Vec<f32>>,
}

impl Paged {
    pub fn page_mut(&mut self, page: usize) -> &mut [f32] {
        if self.pages.len() <= page {
            self.pages.resize(page + 1, Vec::new());
        }
        self.pages[page].resize(self.floats, 0.0);
        &mut self.pages[page]
    }

    pub fn copy(&mut self, from: usize, to: usize) {
        if self.floats > 0 {
            let contents = self.page_mut(from).to_vec();
            self.page_mut(to).copy_from_slice(&contents);
        }
    }
}

/// The state of one node.
pub(crate) struct State {
    pub paged: Paged,
    /// `[sequence, ..]`.
    pub fixed: Data,
    sequences: usize,
}

impl State {
    pub fn new(graph: &Graph, value: ValueId, options: &Options) -> State {
        let paged = Paged { floats: page_floats(graph, value, options), pages: Vec::new() };
        let fixed = zeros(graph.node(value).dtype, options.sequences * fixed_elements(graph, value, options));
        State { paged, fixed, sequences: options.sequences }
    }

    /// The floats of one sequence's rings, in an op whose only fixed-size state they are.
    pub fn ring_floats(&self) -> usize {
        self.range(0).len()
    }

    fn range(&self, sequence: usize) -> std::ops::Range<usize> {
        let len = kind(&self.fixed).1 / self.sequences;
        sequence * len..(sequence + 1) * len
    }

    pub fn save(&self, sequence: usize, out: &mut Vec<u8>) {
        match &self.fixed {
            Data::F32(values) => out.extend(values[self.range(sequence)].iter().flat_map(|value| value.to_le_bytes())),
            Data::I64(values) => out.extend(values[self.range(sequence)].iter().flat_map(|value| value.to_le_bytes())),
        }
    }

    /// Returns the bytes that follow its own.
    pub fn load<'a>(&mut self, sequence: usize, bytes: &'a [u8]) -> &'a [u8] {
        fn read<'a, T, const N: usize>(values: &mut [T], bytes: &'a [u8], parse: fn([u8; N]) -> T) -> &'a [u8] {
            values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &bytes)| *value = parse(bytes));
            &bytes[values.len() * N..]
        }
        let range = self.range(sequence);
        match &mut self.fixed {
            Data::F32(values) => read(&mut values[range], bytes, f32::from_le_bytes),
            Data::I64(values) => read(&mut values[range], bytes, i64::from_le_bytes),
        }
    }
}
