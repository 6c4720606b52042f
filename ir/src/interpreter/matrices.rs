//! `Linear` and `Gather`. A few rows of a matrix are decoded at a time, and serve every token that uses them.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::decode::Reader;
use super::{Inputs, InterpretError, Roundoff, Row};
use crate::ValueId;

const TILE_ROWS: usize = 16;
/// Independent partial sums, so that an addition need not wait for the one before.
const LANES: usize = 8;

/// One input vector of one expert.
struct Product {
    /// The result row that this input belongs to, and its place among that row's experts.
    result: usize,
    slot: usize,
    x: Vec<f64>,
    /// Empty if no error bound is wanted.
    variance: Vec<f64>,
    residues: Vec<f64>,
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}

pub(super) fn linear(
    reader: &Reader,
    x: ValueId,
    route: Option<ValueId>,
    heads: usize,
    rows: &[usize],
    inputs: &Inputs,
) -> Result<Vec<Row>, InterpretError> {
    let (matrix, roundoff) = (reader.matrix, inputs.roundoff);
    // A matrix with a share of its rows for each head is like a bank, all of whose experts are chosen in order.
    let (head_rows, every_head) = (matrix.rows / heads, Vec::from_iter(0..heads as i64));
    let mut by_expert: BTreeMap<usize, Vec<Product>> = BTreeMap::new();
    let mut results = Vec::new();
    for (result, &row) in rows.iter().enumerate() {
        let (x, route) = (inputs.row(x, row), route.map(|route| inputs.row(route, row)));
        let experts = route.map_or(&every_head[..], |route| route.integers());
        for (slot, &expert) in experts.iter().enumerate() {
            let start = if x.floats().len() == matrix.cols { 0 } else { slot * matrix.cols };
            let values: Vec<f64> = x.floats()[start..start + matrix.cols].iter().map(|&x| x.into()).collect();
            let variance = if roundoff == Roundoff::NONE {
                Vec::new()
            } else if route.is_some_and(|route| route.error_bound_at(slot) > 0.0) {
                vec![f64::INFINITY; matrix.cols]
            } else {
                // The second term is for the rounding of the weight.
                let variance = |(i, &value)| roundoff.variance(x, start + i, value) + (roundoff.narrow * value).powi(2);
                values.iter().enumerate().map(variance).collect()
            };
            let expert = expert.clamp(0, matrix.experts.unwrap_or(heads) as i64 - 1) as usize;
            let residues = residues(&values, roundoff);
            by_expert.entry(expert).or_default().push(Product { result, slot, x: values, variance, residues });
        }
        results.push(vec![(0.0, 0.0); experts.len() * head_rows]);
    }
    for (&expert, products) in &by_expert {
        let (expert, first) = if route.is_some() { (expert, 0) } else { (0, expert * head_rows) };
        let tiles = (0..head_rows.div_ceil(TILE_ROWS)).into_par_iter().map(|tile| {
            let weights =
                reader.rows(expert, first + tile * TILE_ROWS..first + head_rows.min((tile + 1) * TILE_ROWS))?;
            Ok(multiply(&weights, matrix.cols, products, roundoff))
        });
        for (tile, sums) in tiles.collect::<Result<Vec<_>, InterpretError>>()?.iter().enumerate() {
            for (product, sums) in products.iter().zip(sums.chunks(sums.len() / products.len())) {
                let start = product.slot * head_rows + tile * TILE_ROWS;
                results[product.result][start..start + sums.len()].copy_from_slice(sums);
            }
        }
    }
    Ok(results.into_iter().map(|elements| Row::from_floats(&elements)).collect())
}

/// What rounding to bf16 adds to each value; empty if it changes none, or if no error bound is wanted.
fn residues(values: &[f64], roundoff: Roundoff) -> Vec<f64> {
    let residue = |&value: &f64| f64::from(half::bf16::from_f32(value as f32).to_f32()) - value;
    if roundoff.narrow == 0.0 || values.iter().all(|value| residue(value) == 0.0) {
        return Vec::new();
    }
    values.iter().map(residue).collect()
}

/// The dot product of each input with each row of `weights`, with its error bound.
///
/// Quantised operands repeat a few values, whose rounding errors are equal and not independent. So the error bound also
/// includes the actual effect of rounding each operand.
fn multiply(weights: &[f64], cols: usize, products: &[Product], roundoff: Roundoff) -> Vec<(f64, f64)> {
    let unless_empty = |a: &[f64], b: &[f64]| if a.is_empty() { 0.0 } else { dot(a, b) };
    let prepare = |row: &[f64]| (Vec::from_iter(row.iter().map(|w| w * w)), residues(row, roundoff));
    let prepared: Vec<_> = weights.chunks(cols).map(prepare).collect();
    let mut sums = Vec::new();
    for product in products {
        for (row, (squares, row_residues)) in weights.chunks(cols).zip(&prepared) {
            let y = dot(row, &product.x);
            let repeated = unless_empty(row_residues, &product.x).abs() + unless_empty(&product.residues, row).abs();
            sums.push((y, unless_empty(&product.variance, squares).sqrt() + repeated + roundoff.narrow * y.abs()));
        }
    }
    sums
}

pub(super) fn gather(
    reader: &Reader,
    index: ValueId,
    rows: &[usize],
    inputs: &Inputs,
) -> Result<Vec<Row>, InterpretError> {
    let gather_row = |&row: &usize| {
        let (index, mut elements) = (inputs.row(index, row), Vec::new());
        for (slot, &wanted) in index.integers().iter().enumerate() {
            let wanted = wanted.clamp(0, reader.matrix.rows as i64 - 1) as usize;
            let weights = reader.rows(0, wanted..wanted + 1)?;
            // A small weight may be the difference of two terms as large as any in its row.
            let largest = weights.iter().fold(0.0, |largest, w| w.abs().max(largest));
            let error_bound =
                if index.error_bound_at(slot) > 0.0 { f64::INFINITY } else { inputs.roundoff.wide * largest };
            elements.extend(weights.into_iter().map(|w| (w, error_bound)));
        }
        Ok(Row::from_floats(&elements))
    };
    rows.par_iter().map(gather_row).collect()
}
