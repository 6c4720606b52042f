//! `sinter compare`: holds a model file to transformers, value by value.
//!
//! A value of the graph is paired with a recorded one by name: a matrix's input and output with those of its module,
//! and the last value under a RON path with the output of the module of that name. Such a pair need not mean the same
//! thing, since a module may apply a scale that the model file applies a step later. So a difference counts only if no
//! value that is computed from it agrees.

mod recording;

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use sinter_ir::{DType, Graph, Interpreter, Op, Roundoff, ValueId, Weights};

use self::recording::LOGITS;
pub use self::recording::Recording;

/// How many of the values behind a difference the report lists.
const LISTED_SUSPECTS: usize = 12;

/// A value of the graph beside a recorded one.
struct Pair {
    path: String,
    recorded: String,
    /// The relative L2 error at the token where it is largest.
    error: f64,
    token: usize,
}

pub struct Comparison {
    tokens: usize,
    agreeing: usize,
    logits_error: f64,
    /// The first pair that differs, with the paths that it is computed from and that nothing confirms.
    difference: Option<(Pair, Vec<String>)>,
    /// The first path before that which is a multiple of a recorded value that nothing agrees with, and the factor.
    scaled: Option<(String, f64)>,
}

impl Comparison {
    pub fn passed(&self) -> bool {
        self.difference.is_none()
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Comparison { tokens, agreeing, logits_error, difference, scaled } = self;
        writeln!(f, "{agreeing} values agree on {tokens} tokens. The logits are off by {logits_error:.1e}.")?;
        let Some((Pair { path, recorded, error, token }, suspects)) = difference else {
            return write!(f, "The model file computes what transformers does.");
        };
        let (module, side) = recorded.split_once('/').unwrap_or_default();
        writeln!(f, "First difference: {path}")?;
        write!(f, "  It is off by {error:.1e} at token {token}, against the {side}put of {module} in transformers.")?;
        if let Some((path, factor)) = scaled {
            write!(
                f,
                "\n  Before it, {path} is {factor:.4} times transformers' value. That is right only if it is scaled later."
            )?;
        }
        match &suspects[suspects.len().saturating_sub(LISTED_SUSPECTS)..] {
            [] => Ok(()),
            last => write!(f, "\n  The fault is there, or in what leads to it: {}", last.join(", ")),
        }
    }
}

/// Values with the name of the recorded one that may be the same, in the graph's order.
fn pair_up(graph: &Graph, recording: &Recording) -> BTreeSet<(ValueId, String)> {
    let (mut last_under, mut pairs) = (HashMap::new(), vec![(graph.output, LOGITS.to_owned())]);
    for value in graph.values() {
        let path = &*graph.node(value).path;
        last_under.extend(path.match_indices('.').map(|(end, _)| &path[..end]).chain([path]).map(|name| (name, value)));
    }
    // A tied head reads the embedding's matrix, but is another module.
    let is_gathered = |matrix| graph.nodes.iter().any(|n| matches!(n.op, Op::Gather { table, .. } if table == matrix));
    for node in &graph.nodes {
        if let Op::Linear { matrix, .. } | Op::Gather { table: matrix, .. } = node.op
            && (matches!(node.op, Op::Gather { .. }) || !is_gathered(matrix))
        {
            let module = &graph.matrix(matrix).name;
            pairs.push((node.op.inputs()[0], format!("{module}/in")));
            // A bias is added under the same path.
            pairs.push((last_under[&*node.path], format!("{module}/out")));
        }
    }
    pairs.extend(last_under.iter().map(|(path, &value)| (value, format!("{path}/out"))));
    let fits = |(value, name): &(ValueId, String)| {
        let (node, recorded) = (graph.node(*value), recording.values.get(name));
        node.dtype == DType::F32 && recorded.is_some_and(|rows| rows.len() == node.elements() * recording.tokens.len())
    };
    pairs.into_iter().filter(fits).collect()
}

fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    let squares =
        found.iter().zip(expected).map(|(&a, &b)| ((f64::from(a) - f64::from(b)).powi(2), f64::from(b).powi(2)));
    let (error, norm) = squares.fold((0.0, f64::MIN_POSITIVE), |sums, term| (sums.0 + term.0, sums.1 + term.1));
    if (error / norm).is_nan() { f64::INFINITY } else { (error / norm).sqrt() }
}

/// The factor by which `found` is `expected`, if there is one.
fn common_factor(found: &[f32], expected: &[f32], tolerance: f64) -> Option<f64> {
    let dot = |a: &[f32]| a.iter().zip(expected).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    let factor = dot(found) / dot(expected);
    (relative_error(found, &Vec::from_iter(expected.iter().map(|x| x * factor as f32))) <= tolerance).then_some(factor)
}

/// For each value, whether it is one of `ends` or one of them is computed from it.
fn leading_to(graph: &Graph, ends: impl IntoIterator<Item = ValueId>) -> Vec<bool> {
    let mut leads = vec![false; graph.nodes.len()];
    ends.into_iter().for_each(|end| leads[end.0 as usize] = true);
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        if leads[index] {
            node.op.inputs().iter().for_each(|input| leads[input.0 as usize] = true);
        }
    }
    leads
}

/// Runs the interpreter on the recorded prompt. Values agree if their relative error is at most `tolerance`.
pub fn compare(
    graph: &Graph,
    weights: &dyn Weights,
    recording: &Recording,
    tolerance: f64,
) -> Result<Comparison, String> {
    let (paired, tokens) = (pair_up(graph, recording), recording.tokens.len());
    let logits = paired.iter().position(|(value, name)| *value == graph.output && name == LOGITS);
    let logits = logits.ok_or("the recording is of a model with another vocabulary")?;
    let wanted = Vec::from_iter(paired.iter().flat_map(|pair| (0..tokens).map(|token| (pair.0, token))));
    let interpreter = Interpreter::new(graph, weights, Roundoff::NONE);
    let rows = interpreter.and_then(|mut run| run.step(&recording.tokens, &[], &wanted)).map_err(|e| e.to_string())?;

    let measured = paired.into_iter().zip(rows.chunks(tokens)).map(|((value, recorded), rows)| {
        let expected = recording.values[&recorded].chunks(graph.node(value).elements());
        let errors = rows.iter().zip(expected).map(|(row, expected)| relative_error(row.floats(), expected));
        let (token, error) = errors.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
        (value, Pair { path: graph.node(value).path.clone(), recorded, error, token })
    });
    let measured = Vec::from_iter(measured);
    let logits_error = measured[logits].1.error;
    let agreeing = BTreeSet::from_iter(measured.iter().filter(|pair| pair.1.error <= tolerance).map(|pair| pair.0));
    let is_confirmed = leading_to(graph, agreeing.iter().copied());
    let differs = |(value, _): &(ValueId, Pair)| *value == graph.output || !is_confirmed[value.0 as usize];
    let is_matched = |name: &String| measured.iter().any(|(_, pair)| pair.recorded == *name && pair.error <= tolerance);
    let earlier = measured.iter().take_while(|pair| !differs(pair)).map(|(_, pair)| pair).zip(rows.chunks(tokens));
    let scaled = earlier.filter(|(pair, _)| !is_matched(&pair.recorded)).find_map(|(pair, rows)| {
        let found = Vec::from_iter(rows.iter().flat_map(|row| row.floats()).copied());
        Some((pair.path.clone(), common_factor(&found, &recording.values[&pair.recorded], tolerance)?))
    });
    let first = measured.into_iter().find(differs).filter(|_| logits_error > tolerance);
    let difference = first.map(|(value, pair)| {
        let leads = leading_to(graph, [value]);
        let open = graph.values().filter(|value| leads[value.0 as usize] && !is_confirmed[value.0 as usize]);
        let mut suspects = BTreeSet::from_iter(open);
        // A norm hides a wrong scale, so what they read is suspect too unless it has itself agreed.
        let sound = BTreeSet::from_iter(agreeing.iter().map(|&value| &graph.node(value).path));
        let read = Vec::from_iter(suspects.iter().flat_map(|&value| graph.node(value).op.inputs()));
        suspects.extend(read.into_iter().filter(|&value| !sound.contains(&graph.node(value).path)));
        let nodes = suspects.into_iter().map(|value| graph.node(value)).filter(|node| !node.op.inputs().is_empty());
        let mut seen = BTreeSet::from([pair.path.clone()]);
        (pair, nodes.map(|node| node.path.clone()).filter(|path| seen.insert(path.clone())).collect())
    });
    Ok(Comparison { tokens, agreeing: agreeing.len(), logits_error, difference, scaled })
}

#[cfg(test)]
mod tests {
    use sinter_weights::Model;

    use super::*;

    const MODEL: &str = r#"Model(version: 1, main: {
        "e": Gather(index: "token", at: "embed", table: "[32, 32]"),
        "scaled": Let("e * 3"),
        "n": Let("scaled * rsqrt(sum(scaled * scaled))"),
        "mixed": Linear(x: "n", at: "mix", out: "[32]"),
        "h": Let("scaled + mixed"),
        "head": Linear(x: "h", at: "embed", out: "[32]"),
        "capped": Let("tanh(head)"),
    })"#;

    /// The report on `MODEL` with a mistake, against what transformers would record of the right one.
    fn report(right: &str, wrong: &str) -> String {
        let open = |ron: &str| Model::standalone_text(ron, 0, |_, _| 0).unwrap();
        let (Model { graph, weights, .. }, tokens) = (open(MODEL), vec![3, 9]);
        let record = |(name, path): (&str, &str)| {
            let value = graph.values().rfind(|&value| graph.node(value).path == path).unwrap();
            let mut interpreter = Interpreter::new(&graph, &*weights, Roundoff::NONE).unwrap();
            let rows = interpreter.step(&tokens, &[], &[(value, 0), (value, 1)]).unwrap();
            (name.to_owned(), rows.iter().flat_map(|row| row.floats()).copied().collect())
        };
        let modules = [("embed/out", "scaled"), ("mix/in", "n"), ("mix/out", "mixed"), ("h/out", "h")];
        let values = modules.into_iter().chain([(LOGITS, "capped")]).map(record).collect();
        let mistaken = open(&MODEL.replace(right, wrong));
        compare(&mistaken.graph, &*mistaken.weights, &Recording { tokens, values }, 1e-4).unwrap().to_string()
    }

    #[test]
    fn a_wrong_scale_that_a_norm_hides_is_among_the_suspects() {
        let report = report("e * 3", "e * 2");
        assert!(report.contains("First difference: h\n") && report.ends_with("leads to it: scaled"), "{report}");
        assert!(report.contains("Before it, e is 0.3333 times"), "{report}");
    }

    #[test]
    fn a_tied_head_is_not_held_to_the_embedding() {
        let report = report("tanh(head)", "2 * head");
        assert!(report.contains("First difference: capped\n"), "{report}");
    }
}
