//! What counts as a difference. The interpreter carries `ROUNDOFF` through the graph to give each element its error
//! bound.

use sinter_ir::{Candidate, Data, Op, Roundoff, Row};

/// bf16 keeps 8 significant bits and f32 24.
const BF16_ROUNDOFF: f64 = 1.0 / (1 << 8) as f64;
const F32_ROUNDOFF: f64 = 1.0 / (1 << 24) as f64;

/// One rounding has a standard deviation of about 0.42 unit roundoffs, so 3 of them put the bound on a sum at 7
/// deviations, which no element of 10^10 should reach. An f32 op gets 16: the hardware's approximate exp, sin and
/// division lose a few bits, and long sums a few more.
pub(super) const ROUNDOFF: Roundoff = Roundoff { narrow: 3.0 * BF16_ROUNDOFF, wide: 16.0 * F32_ROUNDOFF };

/// Below this, hardware may flush a number to zero.
const FLUSHED: f64 = f32::MIN_POSITIVE as f64;

/// How one or more rows of a value compare.
#[derive(Clone, Debug, Default)]
pub(super) struct Comparison {
    pub elements: usize,
    /// Elements whose error bound is unbounded, so that any number passes.
    pub undecided: usize,
    pub error_squared: f64,
    pub expected_squared: f64,
    /// The largest error as a share of its tolerance.
    pub worst: f64,
    /// The first element that fails, in words.
    pub difference: Option<String>,
}

/// The tolerance comes from `expected` and from how the plan stores the value, never from `found`.
pub(super) fn compare(op: &Op, expected: &Row, is_narrow: bool, found: &Data) -> Comparison {
    match (found, op) {
        // A sequence op that gives integers chooses among candidates.
        (Data::I64(found), Op::TopK { .. } | Op::Sequence(_)) => {
            let difference = judge_choice(&expected.candidates, found, matches!(op, Op::TopK { .. })).err();
            let worst = if difference.is_some() { f64::INFINITY } else { 0.0 };
            Comparison { elements: found.len(), worst, difference, ..Comparison::default() }
        }
        (Data::I64(found), _) => {
            let mut comparison = Comparison::default();
            for (i, (&found, &wanted)) in found.iter().zip(expected.integers()).enumerate() {
                let (error, tolerance) = (found.abs_diff(wanted) as f64, expected.error_bound_at(i));
                comparison.add(error, wanted as f64, tolerance, || format!("element {i} is {found}, not {wanted}"));
            }
            comparison
        }
        (Data::F32(found), _) => {
            let (mut comparison, store) = (Comparison::default(), ROUNDOFF.of_store(is_narrow));
            for (i, (&found, &wanted)) in found.iter().zip(expected.floats()).enumerate() {
                let error = if found == wanted { 0.0 } else { (f64::from(found) - f64::from(wanted)).abs() };
                let tolerance = expected.error_bound_at(i) + store * f64::from(wanted.abs()) + FLUSHED;
                let describe = || format!("element {i} is {found:e}, not {wanted:e} within {tolerance:.1e}");
                comparison.add(error, wanted.into(), tolerance, describe);
            }
            comparison
        }
    }
}

impl Comparison {
    fn add(&mut self, error: f64, expected: f64, tolerance: f64, describe: impl FnOnce() -> String) {
        self.elements += 1;
        if error.is_finite() && tolerance == f64::INFINITY {
            self.undecided += 1;
            return;
        }
        let share = if error == 0.0 { 0.0 } else { error / tolerance };
        let share = if share.is_nan() { f64::INFINITY } else { share };
        self.error_squared += error * error;
        self.expected_squared += expected * expected;
        self.worst = self.worst.max(share);
        if share > 1.0 && self.difference.is_none() {
            self.difference = Some(describe());
        }
    }
}

/// A choice is right unless it passes over a candidate that is better by more than their error bound, or breaks an
/// exact tie towards the higher index. A `ranked` choice lists the best first; any other ascends and is padded with -1.
fn judge_choice(candidates: &[Candidate], found: &[i64], ranked: bool) -> Result<(), String> {
    if let Some(index) = candidates.iter().position(|candidate| candidate.score.is_nan()) {
        return Err(format!("the score of candidate {index} is not a number"));
    }
    let (chosen, padding) = found.split_at(found.len().min(candidates.len()));
    if let Some(extra) = padding.iter().find(|&&index| index != -1) {
        return Err(format!("expected -1 after all {} candidates, found {extra}", candidates.len()));
    }
    if !ranked && !chosen.is_sorted() {
        return Err("the chosen blocks do not ascend".to_owned());
    }
    let mut rank = vec![None; candidates.len()];
    for (place, &index) in chosen.iter().enumerate() {
        match usize::try_from(index).ok().and_then(|index| rank.get_mut(index)) {
            Some(rank @ None) => *rank = Some(place),
            _ => return Err(format!("element {place} is {index}, which is out of range or chosen twice")),
        }
    }
    for (place, index) in chosen.iter().map(|&index| index as usize).enumerate() {
        let passed_over = |&other: &usize| rank[other].is_none_or(|later| ranked && later > place);
        for other in (0..candidates.len()).filter(passed_over) {
            let (a, b) = (candidates[index], candidates[other]);
            let exact_tie = a.score == b.score && a.error_bound + b.error_bound == 0.0;
            if b.score - a.score > a.error_bound + b.error_bound || (exact_tie && other < index) {
                return Err(format!("{index} with score {:e} was put before {other} with {:e}", a.score, b.score));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn candidates(scores: &[f64], error_bound: f64) -> Vec<Candidate> {
        scores.iter().map(|&score| Candidate { score, error_bound }).collect()
    }

    #[test]
    fn only_near_ties_may_swap() {
        let near = candidates(&[1.0, 3.0, 2.0, 2.01], 0.01);
        assert!(judge_choice(&near, &[1, 3], true).is_ok());
        assert!(judge_choice(&near, &[1, 2], true).is_ok());
        for wrong in [[1, 0], [3, 1], [1, 1], [1, 4], [1, -1]] {
            assert!(judge_choice(&near, &wrong, true).is_err(), "{wrong:?}");
        }
    }

    #[test]
    fn blocks_ascend_are_padded_and_break_exact_ties_downwards() {
        let tied = candidates(&[0.0, 0.0, 5.0], 0.0);
        assert!(judge_choice(&tied, &[0, 2], false).is_ok());
        assert!(judge_choice(&tied, &[0, 1, 2, -1], false).is_ok());
        for wrong in [&[1, 2][..], &[2, 0], &[0, 1, 2, 0]] {
            assert!(judge_choice(&tied, wrong, false).is_err(), "{wrong:?}");
        }
    }

    #[test]
    fn a_wrong_value_that_fits_bf16_gets_no_wider_tolerance() {
        let expected = Row { data: Data::F32(vec![1.001]), error_bound: Vec::new(), candidates: Vec::new() };
        let differs = |is_narrow| compare(&Op::Iota, &expected, is_narrow, &Data::F32(vec![1.0])).difference.is_some();
        assert_eq!((differs(false), differs(true)), (true, false));
    }

    #[test]
    fn nan_and_infinity_fail_whatever_the_error_bound() {
        let row = |x: f32| Row { data: Data::F32(vec![x]), error_bound: vec![f32::INFINITY], candidates: Vec::new() };
        for (expected, found) in [(1.0, f32::NAN), (f32::NAN, f32::NAN), (f32::NAN, 1.0), (1.0, f32::INFINITY)] {
            assert!(compare(&Op::Iota, &row(expected), false, &Data::F32(vec![found])).difference.is_some());
        }
        assert_eq!(compare(&Op::Iota, &row(1.0), false, &Data::F32(vec![9.0])).undecided, 1);
    }
}
