//! `Linear` and `Gather`: shares a matrix's rows among the threads, reading each expert once for all of its tokens.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::OnceLock;

use sinter_ir::{WeightError, Weights};

use crate::Isa;
use crate::formula::Evaluator;
use crate::matmul::{self, Code, Rows, TILE_ROWS};
use crate::matrix::{PackedMatrix, RowOf};
use crate::pool::{Disjoint, Pool};
use crate::rearrange::clamp_index;
use crate::simd::MAX_LANES;
use crate::tensor::View;
use crate::vector::dot_rows;

/// Up to this many tokens, decoding the codes again for each tile is cheaper than a pass through memory.
const MAX_FUSED_TOKENS: usize = 8;
/// The weights in one task: as floats, they fit any core's second-level cache.
const TASK_WEIGHTS: usize = 48 * 1024;

#[derive(Default)]
struct Scratch {
    evaluator: Evaluator,
    affine: [Vec<f32>; 2],
    panel: Vec<f32>,
    products: Vec<f32>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// The first `len` elements from a cache line's start, since a load that straddles two lines costs double.
fn aligned(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    if buffer.len() < len + MAX_LANES {
        buffer.resize(len + MAX_LANES, 0.0);
    }
    let skip = buffer.as_ptr().align_offset(MAX_LANES * size_of::<f32>()).min(MAX_LANES);
    &mut buffer[skip..][..len]
}

impl Scratch {
    /// Returns `[token, row]`. For a matrix in records, `x` is already arranged.
    fn multiply(&mut self, isa: Isa, matrix: &PackedMatrix, expert: usize, rows: Range<usize>, x: &[&[f32]]) -> &[f32] {
        let (planes, cols, count) = (&matrix.experts[expert], matrix.cols, rows.len());
        let out = aligned(&mut self.products, x.len() * count);
        if let Some(records) = &matrix.records {
            for first in rows.clone().step_by(sinter_quant::TILE_ROWS) {
                records.multiply_tile(isa, &planes[0], first / sinter_quant::TILE_ROWS, x, &mut |token, sums| {
                    let out = &mut out[token * count..][first - rows.start..count];
                    out.iter_mut().zip(sums).for_each(|(out, &sum)| *out = sum);
                });
            }
            return out;
        }
        let Some(form) = &matrix.vector_form else {
            let panel = aligned(&mut self.panel, count * cols);
            for (row, out) in rows.zip(panel.chunks_exact_mut(cols)) {
                matrix.decode(RowOf { isa, planes, row }, &mut self.evaluator, out);
            }
            x.iter().zip(out.chunks_exact_mut(count)).for_each(|(x, out)| dot_rows(isa, x, panel, out));
            return out;
        };
        let (group_cols, groups) = (form.group_cols, cols.div_ceil(form.group_cols));
        for (formula, values) in form.affine.iter().flatten().zip(&mut self.affine) {
            values.resize(count * groups, 0.0);
            for (row, out) in rows.clone().zip(values.chunks_exact_mut(groups)) {
                matrix.evaluate(RowOf { isa, planes, row }, formula, group_cols, &mut self.evaluator, out);
            }
        }
        let affine = form.affine.as_ref().map(|_| self.affine.each_ref().map(Vec::as_slice));
        let bytes = &planes[0][rows.start * matrix.code_row_bytes()..];
        let packed = Rows { code: &form.code, bytes, count, cols, group_cols, affine };
        if x.len() <= MAX_FUSED_TOKENS {
            matmul::multiply(isa, &packed, x, out);
        } else {
            let panel = aligned(&mut self.panel, count * cols);
            matmul::unpack(isa, &packed, panel);
            // SAFETY: any initialised memory can be read as bytes.
            let bytes = unsafe { std::slice::from_raw_parts(panel.as_ptr().cast(), size_of_val(panel)) };
            let floats = Rows { code: &Code::F32, bytes, count, cols, group_cols: cols, affine: None };
            matmul::multiply(isa, &floats, x, out);
        }
        out
    }
}

/// `out` is `[token, choice, row]`. Without a route the choices are the heads, each with its share of the rows.
pub(crate) fn linear(
    isa: Isa,
    pool: &Pool,
    matrix: &PackedMatrix,
    x: View<f32>,
    route: Option<View<i64>>,
    out: &mut [f32],
) {
    let heads = if route.is_some() { 1 } else { x.width / matrix.cols };
    let (choices, head_rows) = (route.map_or(heads, |route| route.width), matrix.rows / heads);
    let expert_of = |slot| {
        route.map_or(slot % heads, |route| clamp_index(route.row(slot / choices)[slot % choices], matrix.experts.len()))
    };
    let mut slots: Vec<(usize, usize)> = (0..out.len() / head_rows).map(|slot| (expert_of(slot), slot)).collect();
    slots.sort_unstable();
    let input_of =
        |&(_, slot): &(usize, usize)| &x.row(slot / choices)[slot % choices * matrix.cols % x.width..][..matrix.cols];
    let inputs: Vec<&[f32]> = slots.iter().map(input_of).collect();
    let mut groups: Vec<Range<usize>> = Vec::new();
    for group in slots.chunk_by(|a, b| a.0 == b.0) {
        let start = groups.last().map_or(0, |last| last.end);
        groups.push(start..start + group.len());
    }
    let mut arranged = Vec::new();
    let inputs = match &matrix.records {
        Some(records) => {
            // All choices of a token may share one input, which is then arranged once.
            let (len, sharing) = (records.arranged_len(), if x.width == matrix.cols { choices } else { 1 });
            arranged.resize(slots.len() / sharing * len, 0.0);
            pool.fill(&mut arranged, len, len, |at, out| records.arrange(input_of(&(0, at * sharing)), out));
            slots.iter().map(|&(_, slot)| &arranged[slot / sharing * len..][..len]).collect()
        }
        None => inputs,
    };
    let tile_rows = if matrix.records.is_some() { sinter_quant::TILE_ROWS } else { TILE_ROWS };
    let task_rows = TASK_WEIGHTS.div_ceil(matrix.cols).next_multiple_of(tile_rows);
    let tasks_per_group = head_rows.div_ceil(task_rows);
    let out = Disjoint::new(out);
    pool.run(groups.len() * tasks_per_group, &|task| {
        let (group, first) = (groups[task / tasks_per_group].clone(), task % tasks_per_group * task_rows);
        let (expert, head) = if route.is_some() { (slots[group.start].0, 0) } else { (0, slots[group.start].0) };
        let wanted = head * head_rows + first..head * head_rows + head_rows.min(first + task_rows);
        // A head may start in the middle of a tile.
        let rows = wanted.start / tile_rows * tile_rows..wanted.end;
        SCRATCH.with_borrow_mut(|scratch| {
            let products = scratch.multiply(isa, matrix, expert, rows.clone(), &inputs[group.clone()]);
            for (&(_, slot), products) in slots[group].iter().zip(products.chunks_exact(rows.len())) {
                // SAFETY: a slot is in one group, and that group's tasks take different rows.
                let out = unsafe { out.part(slot * head_rows + first, wanted.len()) };
                out.copy_from_slice(&products[wanted.start - rows.start..]);
            }
        });
    });
}

pub(crate) fn gather(
    isa: Isa,
    pool: &Pool,
    table: &PackedMatrix,
    weights: &dyn Weights,
    index: View<i64>,
    out: &mut [f32],
) -> Result<(), WeightError> {
    let failure = OnceLock::new();
    // A row from a file may wait for the disk, so each is a task of its own.
    let cost = if table.experts.is_empty() { usize::MAX } else { table.cols };
    pool.fill(out, table.cols, cost, |slot, out| {
        let row = clamp_index(index.row(slot / index.width)[slot % index.width], table.rows);
        let mut decode = |at: RowOf| SCRATCH.with_borrow_mut(|scratch| table.decode(at, &mut scratch.evaluator, out));
        if let Some(planes) = table.experts.first() {
            return decode(RowOf { isa, planes, row });
        }
        match table.read(weights, 0, row, 1) {
            Ok(planes) => decode(RowOf { isa, planes: &planes, row: 0 }),
            Err(error) => drop(failure.set(error)),
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
