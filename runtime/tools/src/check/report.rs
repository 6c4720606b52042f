//! The outcome of a check: one line for each launch and each RON node that it writes.

use std::collections::HashMap;
use std::fmt::{self, Display, Formatter};

use super::tolerance::Comparison;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Phase {
    Prefill,
    Decode,
    Batch,
    Wide,
    Short,
    /// A step that mixes chunks and decode rows.
    Ragged,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Subject {
    phase: &'static str,
    launch: String,
    path: String,
}

#[derive(Clone, Debug, Default)]
pub struct CheckReport {
    /// The lines are in the order in which their launches first ran.
    lines: Vec<(Subject, Comparison)>,
    line_of: HashMap<Subject, usize>,
    /// The line of the first difference, and what it was.
    first: Option<(usize, String)>,
}

impl CheckReport {
    /// Whether nothing differs, and at least one element had a finite tolerance.
    pub fn passed(&self) -> bool {
        self.first.is_none() && self.lines.iter().any(|(_, total)| total.elements > total.undecided)
    }

    /// The RON path of the first value that differs.
    pub fn first_difference(&self) -> Option<&str> {
        self.first.as_ref().map(|(line, _)| self.lines[*line].0.path.as_str())
    }

    /// Why the check did not pass, if it did not.
    pub fn failure(&self) -> Option<String> {
        let Some((line, difference)) = &self.first else {
            return (!self.passed()).then(|| "no element could be decided".into());
        };
        let Subject { phase, launch, path } = &self.lines[*line].0;
        Some(format!("the first difference is in {path}, written in {phase} by {launch}: {difference}"))
    }

    pub(super) fn add(&mut self, phase: Phase, launch: &str, path: &str, position: usize, row: Comparison) {
        let phase = match phase {
            Phase::Prefill => "prefill",
            Phase::Decode => "decode",
            Phase::Batch => "batch",
            Phase::Wide => "wide",
            Phase::Short => "short",
            Phase::Ragged => "ragged",
        };
        let subject = Subject { phase, launch: launch.to_owned(), path: path.to_owned() };
        let line = *self.line_of.entry(subject.clone()).or_insert_with(|| {
            self.lines.push((subject, Comparison::default()));
            self.lines.len() - 1
        });
        let total = &mut self.lines[line].1;
        total.elements += row.elements;
        total.undecided += row.undecided;
        total.error_squared += row.error_squared;
        total.expected_squared += row.expected_squared;
        total.worst = total.worst.max(row.worst);
        if let Some(difference) = row.difference {
            self.first.get_or_insert_with(|| (line, format!("at position {position}, {difference}")));
            total.difference.get_or_insert(difference);
        }
    }
}

impl Display for CheckReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:8} {:7} {:>9} {:>12}  value (launch)", "", "phase", "rel. L2", "of tolerance")?;
        for (Subject { phase, launch, path }, total) in &self.lines {
            let verdict = if total.difference.is_some() { "DIFFERS" } else { "ok" };
            let relative = if total.error_squared == 0.0 { 0.0 } else { total.error_squared / total.expected_squared };
            write!(f, "{verdict:8} {phase:7} {:9.1e} {:12.2}  {path}", relative.sqrt(), total.worst)?;
            if launch != path {
                write!(f, " ({launch})")?;
            }
            if total.undecided > 0 {
                write!(f, ", {} of {} elements undecided", total.undecided, total.elements)?;
            }
            writeln!(f)?;
        }
        match self.failure() {
            Some(failure) => write!(f, "FAILED: {failure}"),
            None => write!(f, "passed: {} values match the interpreter", self.lines.len()),
        }
    }
}
