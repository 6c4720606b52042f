//! The kernels of the delta rule.

use super::{Described, FusionPart, FusionSchedule, Operand, Part, flags};
use crate::schedule::memory::Arg;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// Head `h` uses key head `h % key_heads`, instead of `h / (heads / key_heads)`.
    pub tiled: bool,
    pub has_delta: bool,
    /// Each row of a head's state has a decay of its own.
    pub channel_decay: bool,
}

impl DeltaShape {
    /// The decays of one head at one token.
    pub fn decays(&self) -> usize {
        if self.channel_decay { self.key_size } else { 1 }
    }

    /// The floats that hold a head's decays in the rollback log, whose entries are aligned to 16 bytes.
    pub fn logged_decays(&self) -> usize {
        self.decays().next_multiple_of(4)
    }
}

/// The delta rule over a chunk, in two launches.
#[derive(Clone, Copy, Debug)]
pub struct DeltaChunks {
    pub shape: DeltaShape,
    /// `None` in the first launch, which factors each chunk on its own.
    pub scan: Option<DeltaScan>,
    /// Query and key `bf16[row][key_heads][dk]`; value `bf16[row][heads][dv]`; beta `f32[row][heads]`; log decay
    /// `f32[row][heads][decays]`;
    /// the state `f32[sequence][heads][dk][dv]`, updated in place and taken as zero at position 0; and the output, as
    /// the value.
    pub operands: [Operand; 7],
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaScan {
    /// The columns of the state that one block owns.
    pub columns: usize,
    /// The chunks in flight.
    pub depth: usize,
}

/// The delta rule on the spans of a prefill that decode.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRows {
    pub shape: DeltaShape,
    /// The columns of the state that one block owns.
    pub columns: usize,
    pub state: Arg,
    /// Where rows with drafts write their updates, within the rollback log.
    pub log_offset: usize,
    /// As those of `DeltaChunks`.
    pub operands: [Operand; 7],
}

/// The delta rule in a decode step, with its inputs and epilogue fused in.
#[derive(Clone, Debug)]
pub struct DeltaStep {
    /// A block for each head.
    pub heads: Part,
    pub shape: DeltaShape,
    pub state: Arg,
    pub update: DeltaUpdate,
    /// Query, key, value, beta and log decay, each with the warp that works it out among those of its row.
    pub inputs: [(FusionSchedule, usize); 5],
    pub epilogue: FusionSchedule,
    pub fusions: Vec<FusionPart>,
}

/// Where a head's old state waits for the token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatePlace {
    Registers,
    Shared,
    Global,
}

#[derive(Clone, Copy, Debug)]
pub enum DeltaUpdate {
    /// One token writes the new state.
    InPlace { place: StatePlace },
    /// The tokens of a span leave the state as it is, and write their updates at this offset of the rollback log.
    Logged { offset: usize, row_warps: usize, max_rows: usize },
}

/// Applies the logged updates of accepted tokens to states of one shape.
#[derive(Clone, Debug)]
pub struct DeltaCommit {
    pub shape: DeltaShape,
    /// Each state, with its offset in the rollback log.
    pub states: Vec<(Arg, usize)>,
    /// Whether the log has a place for every row of the step, and not only for those of spans with drafts.
    pub logs_every_row: bool,
    pub blocks_per_state: usize,
    /// The runs of four columns that a thread owns.
    pub items: usize,
}

impl Described for DeltaChunks {
    fn label(&self) -> &'static str {
        if self.scan.is_some() { "delta_scan" } else { "delta_factor" }
    }

    fn describe(&self) -> Vec<String> {
        self.scan.iter().map(|scan| format!("{scan:?}")).collect()
    }
}

impl Described for DeltaRows {
    fn label(&self) -> &'static str {
        "delta_rows"
    }

    fn describe(&self) -> Vec<String> {
        vec![format!("{} columns a block, updates {:?} or logs at {}", self.columns, self.state, self.log_offset)]
    }
}

impl Described for DeltaStep {
    fn label(&self) -> &'static str {
        match self.update {
            DeltaUpdate::InPlace { .. } => "delta_step",
            DeltaUpdate::Logged { .. } => "delta_span",
        }
    }

    fn describe(&self) -> Vec<String> {
        let update = match self.update {
            DeltaUpdate::InPlace { place } => {
                let places = [(place == StatePlace::Shared, "staged"), (place == StatePlace::Registers, "held")];
                format!("updates {:?}{}", self.state, flags(&places))
            }
            DeltaUpdate::Logged { offset, .. } => format!("logs the updates of {:?} at {offset}", self.state),
        };
        let mut lines = vec![format!("heads: {}, {update}", self.heads)];
        lines.extend(self.inputs.iter().map(|(input, warp)| format!("  prologue on warp {warp}: {input}")));
        lines.push(format!("  epilogue {}", self.epilogue));
        lines.extend(self.fusions.iter().map(FusionPart::to_string));
        lines
    }

    fn parts(&self) -> Vec<Part> {
        [self.heads].into_iter().chain(self.fusions.iter().map(|own| own.part)).collect()
    }
}

impl Described for DeltaCommit {
    fn label(&self) -> &'static str {
        "delta_commit"
    }

    fn describe(&self) -> Vec<String> {
        self.states.iter().map(|(state, offset)| format!("applies the log at {offset} to {state:?}")).collect()
    }
}
