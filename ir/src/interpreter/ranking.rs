//! The choice of the best candidates, and whether rounding could change it.

use super::{Candidate, Row};
use crate::Data;

/// The candidates' indices, best first, with ties to the lower index.
pub(super) fn ranking(candidates: &[Candidate]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..candidates.len()).collect();
    // Adding zero makes -0 equal to +0.
    order.sort_by(|&a, &b| (candidates[b].score + 0.0).total_cmp(&(candidates[a].score + 0.0)));
    order
}

pub(super) fn could_swap(a: Candidate, b: Candidate) -> bool {
    a.error_bound + b.error_bound > 0.0 && (a.score - b.score).abs() <= a.error_bound + b.error_bound
}

pub(super) fn top_k(x: &Row, k: usize) -> Row {
    let candidate = |(i, &score): (usize, &f32)| Candidate { score: score.into(), error_bound: x.error_bound_at(i) };
    let candidates: Vec<Candidate> = x.floats().iter().enumerate().map(candidate).collect();
    let order = ranking(&candidates);
    let unsure = |a: usize| order.iter().any(|&b| a != b && could_swap(candidates[a], candidates[b]));
    let error_bound = order[..k].iter().map(|&a| if unsure(a) { f64::INFINITY } else { 0.0 });
    let row = Row::new(Data::I64(order[..k].iter().map(|&index| index as i64).collect()), error_bound);
    Row { candidates, ..row }
}
