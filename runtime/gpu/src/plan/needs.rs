//! What a compiled model takes of memory, as a list of named parts. Whatever allocates has a part in `Needs::new`, and
//! is then counted by the plan, its log line and its refusals.

use sinter_codegen::{DECODE_ROWS, Program, State, Static};
use sinter_engine::{EngineOptions, Limits};
use sinter_weights::Model;

use crate::allocation::{ALIGN, belongs_on_host, static_bytes};
use crate::mailbox::Mailbox;
use crate::routing::ReplayedRouting;
use crate::step::{InputLayout, outbox_bytes};

/// The driver rounds large allocations up to this.
const GRANULE_BYTES: u64 = 2 << 20;
/// What is set aside for each launch of a CUDA graph that is captured after the start.
const GRAPH_NODE_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// On the device, whatever the chunk and the context.
    Weights,
    /// On the device, and smaller with a shorter chunk or context, or with fewer requests.
    Working,
    Host,
}

/// Experts and pages are not among the parts, since the plan chooses how many of them the device holds.
#[derive(Default)]
pub struct Needs {
    parts: Vec<(Kind, &'static str, u64)>,
    pub expert_bytes: u64,
    /// The largest expert.
    pub slot_bytes: u64,
    pub page_bytes: u64,
    /// About what one more sequence would add to the parts.
    pub sequence_bytes: u64,
}

impl Needs {
    pub fn new(model: &Model, options: &EngineOptions, program: &Program, limits: &Limits) -> Needs {
        let mut needs = Needs::default();
        for content in &program.statics {
            let bytes = static_bytes(model, content).next_multiple_of(ALIGN) as u64;
            match belongs_on_host(model, options, content) {
                true => needs.add(Kind::Host, "pinned tables", bytes),
                false if matches!(content, Static::Experts(_)) => needs.add(Kind::Weights, "draft experts", bytes),
                false => needs.add(Kind::Weights, "dense weights", bytes),
            }
        }
        let verifying = &program.verifying;
        let drafting = program.drafting.iter().flat_map(|head| [&head.single, &head.batch, &head.absorb]);
        for launch_list in [&program.single, &program.batch, &program.prefill, &program.head]
            .into_iter()
            .chain([&program.wide, &program.short_prefill, verifying].into_iter().flatten())
            .chain(drafting)
        {
            needs.add(Kind::Working, "working memory", allocation(launch_list.arena_bytes));
        }
        if let Some(wide) = &program.wide {
            let graphs = (wide.max_rows - DECODE_ROWS) as u64;
            needs.add(Kind::Working, "working memory", graphs * wide.launches.len() as u64 * GRAPH_NODE_BYTES);
        }
        for input in &program.inputs {
            needs.add(Kind::Working, "working memory", allocation(input.rows * input.row_bytes));
        }
        let inputs = InputLayout::new(model, &program.staged, limits.step_rows);
        needs.add(Kind::Working, "working memory", allocation(inputs.bytes));
        if !program.head.launches.is_empty() {
            // The sampler has a bias and a count for each token of each sequence.
            needs.add(Kind::Working, "working memory", (8 * limits.vocabulary * limits.sequences) as u64);
        }
        if let Some(trace) = &options.routing_trace {
            needs.add(Kind::Working, "routing trace", allocation(ReplayedRouting::bytes(trace, program.banks.len())));
        }
        needs.add(Kind::Host, "hand-over", outbox_bytes(program) as u64);
        needs.add(Kind::Host, "hand-over", Mailbox::cpu_bytes(program) as u64);
        // A sequence has a row in the wide bucket and in the head, each of which is mostly logits.
        needs.sequence_bytes = (8 * limits.vocabulary + 2 * program.batch.arena_bytes / DECODE_ROWS) as u64;
        for state in &program.states {
            match *state {
                State::PerSequence { bytes } => {
                    needs.add(Kind::Working, "state", allocation(bytes * limits.sequences));
                    needs.sequence_bytes += bytes as u64;
                }
                State::PerPage { bytes } => needs.page_bytes += bytes as u64,
            }
        }
        for bank in &program.banks {
            needs.expert_bytes += allocation(bank.experts * bank.expert_bytes);
            needs.slot_bytes = needs.slot_bytes.max(bank.expert_bytes as u64);
        }
        needs
    }

    pub fn add(&mut self, kind: Kind, name: &'static str, bytes: u64) {
        self.parts.push((kind, name, bytes));
    }

    pub fn parts(&self, kind: Kind) -> impl Iterator<Item = (&'static str, u64)> {
        self.parts.iter().filter(move |part| part.0 == kind).map(|part| (part.1, part.2))
    }

    pub fn bytes(&self, kind: Kind) -> u64 {
        self.parts(kind).map(|part| part.1).sum()
    }
}

/// What the driver takes for an allocation of its own.
fn allocation(bytes: usize) -> u64 {
    match bytes as u64 {
        bytes if bytes > GRANULE_BYTES / 2 => bytes.next_multiple_of(GRANULE_BYTES),
        bytes => bytes,
    }
}
