//! A summary of a memory plan, for logs and `--json`.

use std::fmt;
use std::ops::Range;

use crate::Limits;

/// Named parts of memory, in bytes.
#[derive(Clone, Debug, Default)]
pub struct Parts(pub Vec<(&'static str, u64)>);

impl Parts {
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|part| part.1).sum()
    }
}

/// Parts of one name add up.
impl FromIterator<(&'static str, u64)> for Parts {
    fn from_iter<I: IntoIterator<Item = (&'static str, u64)>>(parts: I) -> Parts {
        let mut all: Vec<(&str, u64)> = Vec::new();
        for (name, bytes) in parts.into_iter().filter(|part| part.1 > 0) {
            match all.iter_mut().find(|part| part.0 == name) {
                Some(part) => part.1 += bytes,
                None => all.push((name, bytes)),
            }
        }
        Parts(all)
    }
}

impl fmt::Display for Parts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parts: Vec<_> = self.0.iter().map(|&(name, bytes)| format!("{name} {}", size(bytes))).collect();
        write!(f, "{}", size(self.bytes()))?;
        if parts.is_empty() { Ok(()) } else { write!(f, " ({})", parts.join(", ")) }
    }
}

/// One GPU's part in a layer split.
#[derive(Clone, Debug)]
pub struct StageSummary {
    pub gpu: usize,
    pub layers: Range<usize>,
    pub device: Parts,
    pub experts: usize,
    pub cache_slots: Option<usize>,
}

impl fmt::Display for StageSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "layers {}-{} on GPU {}: {}", self.layers.start, self.layers.end - 1, self.gpu, self.device)?;
        self.cache_slots.map_or(Ok(()), |slots| write!(f, ", {slots} of {} experts cached", self.experts))
    }
}

/// The memory that a model takes. It prints as one line.
#[derive(Clone, Debug)]
pub struct PlanSummary {
    /// Of all GPUs together.
    pub device: Parts,
    pub host: Parts,
    pub limits: Limits,
    pub experts: usize,
    /// `None` when every expert is resident.
    pub cache_slots: Option<usize>,
    /// Empty unless the layers are split.
    pub stages: Vec<StageSummary>,
    /// One line for each slow fallback.
    pub warnings: Vec<String>,
}

impl fmt::Display for PlanSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Limits { context_tokens, chunk_tokens, pages, page_tokens, sequences, .. } = self.limits;
        write!(f, "context {context_tokens} ({} tokens in all), chunks of {chunk_tokens}", pages * page_tokens)?;
        if let Some(slots) = self.cache_slots {
            write!(f, ", {slots} of {} experts cached", self.experts)?;
        }
        write!(f, ", {sequences} at a time; device {}; host {}", self.device, self.host)
    }
}

/// How fast a plan is expected to decode. The rates are the last stage's, in bytes a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Projection {
    pub step_seconds: f64,
    /// If the plan has a draft head.
    pub round: Option<ProjectedRound>,
    pub bandwidth: f64,
    /// These are `None` if experts are resident, and `cpu` also if it has no part.
    pub miss_share: Option<f64>,
    pub link: Option<f64>,
    pub cpu: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub struct ProjectedRound {
    pub drafts: usize,
    pub assumed_tokens: f64,
    pub seconds: f64,
}

pub fn size(bytes: u64) -> String {
    let (unit, scale) =
        [("GiB", 1u64 << 30), ("MiB", 1 << 20)].into_iter().find(|unit| bytes >= unit.1).unwrap_or(("KiB", 1 << 10));
    format!("{:.1} {unit}", bytes as f64 / scale as f64)
}
