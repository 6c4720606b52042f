//! `Linear` and `Gather`: shares a matrix's rows among the threads, reading each expert once for all of its tokens.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::OnceLock;

use sinter_ir::{WeightError, Weights};

use crate::Isa;
use crate::formula::Evaluator;
use crate::matmul::{self, Code, Rows, TILE_ROWS};
use crate::matrix::{Held, PackedMatrix, Planes, RowOf};
use crate::pool::{Disjoint, Pool};
use crate::rearrange::clamp_index;
use crate::records::{Prepared, RecordMatrix};
use crate::simd::MAX_LANES;
use crate::tensor::View;
use crate::vector::dot_rows;

/// Up to this many tokens, decoding the codes again for each tile is cheaper than a pass through memory.
const MAX_FUSED_TOKENS: usize = 8;
/// The weights in one task: as floats, they fit any core's second-level cache.
const TASK_WEIGHTS: usize = 48 * 1024;
/// The last tasks of records have between these many bytes. Each starts on cold memory, so long ones read faster.
const LAST_TASK_BYTES: [usize; 2] = [16 << 10, 128 << 10];
/// Keeps a task's sums for a whole chunk in a second-level cache.
const MAX_TASK_TILES: usize = 64;

#[derive(Default)]
struct Scratch {
    evaluator: Evaluator,
    affine: [Vec<f32>; 2],
    panel: Vec<f32>,
    products: Vec<f32>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
thread_local!(static PREPARED: RefCell<Vec<Prepared>> = RefCell::default());

/// The first `len` elements from a cache line's start, since a load that straddles two lines costs double.
fn aligned(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    if buffer.len() < len + MAX_LANES {
        buffer.resize(len + MAX_LANES, 0.0);
    }
    let skip = buffer.as_ptr().align_offset(MAX_LANES * size_of::<f32>()).min(MAX_LANES);
    &mut buffer[skip..][..len]
}

impl Scratch {
    /// Returns `[token, row]`.
    fn multiply(
        &mut self,
        isa: Isa,
        matrix: &PackedMatrix,
        planes: &Planes,
        rows: Range<usize>,
        x: &[&[f32]],
    ) -> &[f32] {
        let (cols, count) = (matrix.cols, rows.len());
        let out = aligned(&mut self.products, x.len() * count);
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

/// The choices that read the same rows of one expert.
struct Group {
    slots: Range<usize>,
    expert: usize,
    rows: Range<usize>,
}

impl Group {
    fn tiles(&self) -> Range<usize> {
        self.rows.start / sinter_quant::TILE_ROWS..self.rows.end.div_ceil(sinter_quant::TILE_ROWS)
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
    let part_of = |slot| {
        route.map_or(slot % heads, |route| clamp_index(route.row(slot / choices)[slot % choices], matrix.experts))
    };
    let mut slots: Vec<(usize, usize)> = (0..out.len() / head_rows).map(|slot| (part_of(slot), slot)).collect();
    slots.sort_unstable();
    let input_of =
        |&(_, slot): &(usize, usize)| &x.row(slot / choices)[slot % choices * matrix.cols % x.width..][..matrix.cols];
    let mut groups: Vec<Group> = Vec::new();
    for same in slots.chunk_by(|a, b| a.0 == b.0) {
        let start = groups.last().map_or(0, |last| last.slots.end);
        let (expert, head) = if route.is_some() { (same[0].0, 0) } else { (0, same[0].0) };
        groups.push(Group { slots: start..start + same.len(), expert, rows: head * head_rows..(head + 1) * head_rows });
    }
    let out = Disjoint::new(out);
    // `products` is `[token, row]` from row `first` on. A tile may have rows outside the group's.
    let put = |group: &Group, first: usize, products: &[f32]| {
        let rows = products.len() / group.slots.len();
        let used = first.max(group.rows.start)..group.rows.end.min(first + rows);
        for (&(_, slot), products) in slots[group.slots.clone()].iter().zip(products.chunks_exact(rows)) {
            // SAFETY: a slot is in one group, and that group's tasks take different rows.
            let out = unsafe { out.part(slot * head_rows + used.start - group.rows.start, used.len()) };
            out.copy_from_slice(&products[used.start - first..used.end - first]);
        }
    };
    match &matrix.held {
        Held::Planes(experts) => {
            let inputs: Vec<&[f32]> = slots.iter().map(input_of).collect();
            let task_rows = TASK_WEIGHTS.div_ceil(matrix.cols).next_multiple_of(TILE_ROWS);
            let tasks_per_group = head_rows.div_ceil(task_rows);
            pool.run(groups.len() * tasks_per_group, &|task| {
                let group = &groups[task / tasks_per_group];
                let first = group.rows.start + task % tasks_per_group * task_rows;
                let (planes, rows) = (&experts[group.expert], first..group.rows.end.min(first + task_rows));
                SCRATCH.with_borrow_mut(|scratch| {
                    put(group, first, scratch.multiply(isa, matrix, planes, rows, &inputs[group.slots.clone()]));
                });
            });
        }
        Held::Records { kernel, .. } => PREPARED.with_borrow_mut(|prepared| {
            // All choices of a token may share one input, which is then prepared once.
            let sharing = if x.width == matrix.cols { choices } else { 1 };
            prepared.resize_with(prepared.len().max(slots.len() / sharing), Prepared::default);
            pool.fill(&mut prepared[..slots.len() / sharing], 1, matrix.cols, |at, out| {
                kernel.prepare(input_of(&(0, at * sharing)), &mut out[0]);
            });
            let inputs: Vec<&Prepared> = slots.iter().map(|&(_, slot)| &prepared[slot / sharing]).collect();
            let tasks = record_tasks(kernel, &groups, pool.threads());
            pool.run(tasks.len(), &|task| {
                let (group, tiles) = tasks[task].clone();
                let (_, bytes) = matrix.records(group.expert).expect("the matrix is held in records");
                SCRATCH.with_borrow_mut(|scratch| {
                    let products =
                        aligned(&mut scratch.products, group.slots.len() * tiles.len() * sinter_quant::TILE_ROWS);
                    kernel.multiply(bytes, tiles.clone(), &inputs[group.slots.clone()], products);
                    put(group, tiles.start * sinter_quant::TILE_ROWS, products);
                });
            });
        }),
        Held::InFiles => unreachable!("the verifier lets only `Gather` read a streamed table"),
    }
}

/// Each task's group and tiles. Tasks shrink as the work runs out, so that most are long and the threads end together.
fn record_tasks<'a>(kernel: &RecordMatrix, groups: &'a [Group], threads: usize) -> Vec<(&'a Group, Range<usize>)> {
    // Up to four tokens take about as long as reading the weights does.
    let tile_cost = |group: &Group| kernel.layout().tile_bytes() * group.slots.len().div_ceil(4);
    let mut left: usize = groups.iter().map(|group| group.tiles().len() * tile_cost(group)).sum();
    let (least, mut tasks) = ((left / (4 * threads)).clamp(LAST_TASK_BYTES[0], LAST_TASK_BYTES[1]), Vec::new());
    for group in groups {
        let Range { start: mut first, end: last } = group.tiles();
        while first < last {
            let cost = (left / (threads + threads / 2)).max(least);
            let end = last.min(first + cost.div_ceil(tile_cost(group)).min(MAX_TASK_TILES));
            tasks.push((group, first..end));
            (left, first) = (left - (end - first) * tile_cost(group), end);
        }
    }
    tasks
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
    let cost = if matches!(table.held, Held::InFiles) { usize::MAX } else { table.cols };
    pool.fill(out, table.cols, cost, |slot, out| {
        let row = clamp_index(index.row(slot / index.width)[slot % index.width], table.rows);
        let mut decode = |at: RowOf| SCRATCH.with_borrow_mut(|scratch| table.decode(at, &mut scratch.evaluator, out));
        if let Some((kernel, bytes)) = table.records(0) {
            return kernel.layout().unpack_row(bytes, row, out);
        } else if let Held::Planes(experts) = &table.held {
            return decode(RowOf { isa, planes: &experts[0], row });
        }
        match table.read(weights, 0, row, 1) {
            Ok(planes) => decode(RowOf { isa, planes: &planes, row: 0 }),
            Err(error) => drop(failure.set(error)),
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
