//! A matrix as its packed planes, and how to turn a row of it into floats.

use std::sync::Arc;

use sinter_ir::{Elem, Format, Formula, Graph, MatrixId, Op, Plane, WeightError, Weights};
use sinter_quant::{Layout, linear_terms, read_bits};

use crate::arithmetic::Arithmetic;
use crate::formula::Evaluator;
use crate::huge_pages::HugePages;
use crate::matmul::Code;
use crate::records::RecordMatrix;
use crate::simd::{Isa, MAX_LANES};

fn exponent_bias(exp: u8) -> i32 {
    (1 << exp >> 1) - 1
}

pub(crate) struct PlaneReader {
    plane: Plane,
    row_bytes: usize,
    /// Every value of an element of up to 8 bits.
    table: Box<[f32; 256]>,
}

impl PlaneReader {
    fn new(plane: &Plane, cols: usize) -> PlaneReader {
        let table =
            Box::new(std::array::from_fn(|bits| plane.value((bits as u64 % (1 << plane.elem.bits())) as u32, 0)));
        PlaneReader { plane: plane.clone(), row_bytes: plane.row_bytes(cols), table }
    }

    fn element(&self, row: &[u8], index: usize) -> f32 {
        match self.plane.elem.bits() {
            bits @ ..=8 => self.table[read_bits(row, index * bits, bits) as usize],
            bits => self.plane.value(read_bits(row, index * bits, bits), 0),
        }
    }

    /// Fills `out` with the plane's value at every `step_cols`-th column. The step divides a tile.
    fn spread(&self, row: &[u8], step_cols: usize, out: &mut [f32]) {
        match (self.plane.run_cols().div_ceil(step_cols), self.plane.elem.bits()) {
            (1, _) if self.plane.table.is_some() => self.plane.widen(row, out),
            (1, 8) => out.iter_mut().zip(row).for_each(|(out, &byte)| *out = self.table[usize::from(byte)]),
            (1, _) => self.plane.widen(row, out),
            (repeat, _) => out.chunks_mut(repeat).enumerate().for_each(|(at, out)| out.fill(self.element(row, at))),
        }
    }
}

/// How `matmul` reads a matrix of float codes: as `code * scale + offset`, with both constant over `group_cols`.
pub(crate) struct VectorForm {
    pub code: Code,
    pub group_cols: usize,
    /// The scale and the offset, unless the codes are the weights.
    pub affine: Option<[Formula; 2]>,
}

impl VectorForm {
    fn of(format: &Format, cols: usize) -> Option<VectorForm> {
        let (codes, others) = format.planes.split_first()?;
        let tiles = || others.iter().map(|plane| plane.tile_cols).filter(|&tile| tile < cols);
        let group_cols = tiles().min().unwrap_or(cols);
        let is_aligned = cols.is_multiple_of(MAX_LANES) && group_cols.is_multiple_of(MAX_LANES);
        if !is_aligned || tiles().any(|tile| tile % group_cols != 0) || (codes.tile_rows, codes.tile_cols) != (1, 1) {
            return None;
        }
        let code = match codes.elem {
            _ if format.planes.iter().any(|plane| plane.table.is_some()) => return None,
            Elem::F32 => Code::F32,
            Elem::BF16 => Code::Bf16,
            Elem::F16 => Code::F16,
            Elem::Float { exp: exp @ 1..=4, man } if exp + man == 7 => {
                Code::Minifloat { shift: 10 - u32::from(man), factor: 2f32.powi(15 - exponent_bias(exp)) }
            }
            _ => return None,
        };
        let (scale, offset) = linear_terms(&format.value)?;
        let affine = [scale, offset].map(|part| part.unwrap_or(Formula::Const(0.0)));
        Some(VectorForm { code, group_cols, affine: (format.value != Formula::Input(0)).then_some(affine) })
    }
}

/// The bytes of each plane of one matrix, or of one expert in a bank.
pub(crate) type Planes = Vec<Vec<u8>>;

pub(crate) enum Held {
    /// A table whose rows are read as they are needed.
    InFiles,
    /// By expert.
    Planes(Vec<Planes>),
    /// The experts follow one another in the packed layout, from `start` of the records of all matrices.
    Records { kernel: Box<RecordMatrix>, all: Arc<HugePages>, start: usize },
}

pub(crate) struct PackedMatrix {
    id: MatrixId,
    pub rows: usize,
    pub cols: usize,
    readers: Vec<PlaneReader>,
    value: Formula,
    /// `None` if the scheme or the shape needs the general decoder.
    pub vector_form: Option<VectorForm>,
    /// 1 for a dense matrix.
    pub experts: usize,
    pub held: Held,
}

/// The kernel on records, unless the codes are floats that `matmul` can read as they are stored, which is quicker.
pub(crate) fn record_form(
    graph: &Graph,
    id: MatrixId,
    format: &Format,
    arithmetic: Arithmetic,
) -> Option<RecordMatrix> {
    let (matrix, mut nodes) = (graph.matrix(id), graph.with_entries().flat_map(|graph| &graph.nodes));
    if VectorForm::of(format, matrix.cols).is_some()
        || !nodes.any(|node| matches!(node.op, Op::Linear { matrix, .. } if matrix == id))
    {
        return None;
    }
    RecordMatrix::new(&Layout::new(matrix.rows, matrix.cols, format).ok()?, arithmetic)
}

/// What one expert of a matrix takes in memory.
pub(crate) fn held_bytes(graph: &Graph, id: MatrixId, format: &Format, arithmetic: Arithmetic) -> u64 {
    let stored = || format.bytes(graph.matrix(id).rows, graph.matrix(id).cols);
    record_form(graph, id, format, arithmetic).map_or_else(stored, |records| records.layout().bytes()) as u64
}

impl PackedMatrix {
    pub fn describe(graph: &Graph, id: MatrixId, format: &Format) -> PackedMatrix {
        let matrix = graph.matrix(id);
        PackedMatrix {
            id,
            rows: matrix.rows,
            cols: matrix.cols,
            readers: format.planes.iter().map(|plane| PlaneReader::new(plane, matrix.cols)).collect(),
            value: format.value.clone(),
            vector_form: VectorForm::of(format, matrix.cols),
            experts: matrix.experts.unwrap_or(1),
            held: Held::InFiles,
        }
    }

    pub fn has_vector_kernel(&self) -> bool {
        matches!(self.held, Held::Records { .. }) || self.vector_form.is_some()
    }

    /// The kernel and the bytes of an expert that is held in records.
    pub fn records(&self, expert: usize) -> Option<(&RecordMatrix, &[u8])> {
        let Held::Records { kernel, all, start } = &self.held else { return None };
        let len = kernel.layout().bytes();
        Some((kernel, &all[start + expert * len..][..len]))
    }

    pub fn code_row_bytes(&self) -> usize {
        self.readers[0].row_bytes
    }

    /// Reads the parts of the planes that cover `count` rows from `first`.
    pub fn read(
        &self,
        weights: &dyn Weights,
        expert: usize,
        first: usize,
        count: usize,
    ) -> Result<Planes, WeightError> {
        let read_plane = |(index, reader): (usize, &PlaneReader)| {
            let rows = first / reader.plane.tile_rows..reader.plane.rows(first + count);
            let mut bytes = vec![0; rows.len() * reader.row_bytes];
            weights.read_plane(self.id, expert, index, rows, &mut bytes).map(|()| bytes)
        };
        self.readers.iter().enumerate().map(read_plane).collect()
    }

    /// Evaluates `formula` at every `step_cols`-th column of a row.
    pub fn evaluate(&self, at: RowOf, formula: &Formula, step_cols: usize, evaluator: &mut Evaluator, out: &mut [f32]) {
        let input = |plane: usize, out: &mut [f32]| {
            let reader = &self.readers[plane];
            reader.spread(&at.planes[plane][at.row / reader.plane.tile_rows * reader.row_bytes..], step_cols, out);
        };
        evaluator.evaluate(at.isa, formula, &input, out);
    }

    /// The general decoder: any scheme and any shape.
    pub fn decode(&self, at: RowOf, evaluator: &mut Evaluator, out: &mut [f32]) {
        self.evaluate(at, &self.value, 1, evaluator, out);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct RowOf<'a> {
    pub isa: Isa,
    pub planes: &'a Planes,
    pub row: usize,
}
