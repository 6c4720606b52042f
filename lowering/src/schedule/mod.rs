//! Turns plans into a `Schedule`: every choice that depends on the card, as plain data.
//!
//! `launch.rs`, `kernel/` and `memory.rs` define the data. `families/` chooses each launch's kernels and tiles, and
//! `launch_list.rs` lists the passes that then work on a whole plan. Emission adds nothing but text.

mod experts;
mod families;
mod join;
mod kernel;
mod launch;
mod launch_list;
mod memory;
mod persistent;
mod plan_memory;
mod print;
mod resources;
mod rollback;
mod scope;
mod speculation;
mod traffic;
mod verify;

use sinter_ir::{DRAFT_ENTRY, Graph, Weights};

pub use experts::MAX_COPIES;
pub use families::{attention, delta_chunks, sample, select_blocks, whole_attention};
pub use kernel::*;
pub use launch::*;
pub use memory::*;
pub use persistent::TaskLimits;
pub use scope::Context;
pub use speculation::{HIDDEN_TOKENS, MAX_DRAFTS};
pub use verify::verify;

use crate::{CompileOptions, DECODE_ROWS, DEPENDENT_LAUNCH, LoweringError, Plans};
use join::join_launches;
use launch_list::schedule_plan;
use resources::{Experts, Resources};
use scope::Bucket;
use speculation::schedule_speculation;

/// A launch list for each kind of step, and the memory that they share.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// Decodes and samples one row.
    pub single: LaunchList,
    /// Decodes and samples up to `DECODE_ROWS` rows, each of its own sequence.
    pub batch: LaunchList,
    /// The same for up to `CompileOptions::wide_rows`.
    pub wide: Option<LaunchList>,
    /// Runs spans of any lengths, up to the input of the head.
    pub prefill: LaunchList,
    /// The same for more rows, with a larger arena.
    pub long_prefill: Option<LaunchList>,
    /// The same for so few rows that reading the weights takes most of the time.
    pub short_prefill: Option<LaunchList>,
    /// Turns rows of `prefill.output` into logits, and samples.
    pub head: LaunchList,
    /// The first list is as `batch`, for spans with drafts. It logs its updates to recurrent state and applies none.
    pub speculation: Option<(LaunchList, Drafting)>,
    /// For each of the graph's other entries, a launch list that runs one span up to the entry's output.
    pub entries: Vec<(String, LaunchList)>,
    pub memory: Memory,
    /// The most dynamic shared memory that the target gives a block.
    pub max_shared_bytes: usize,
    /// Slow fallbacks, for the log.
    pub warnings: Vec<String>,
}

/// Of the weights, it reads only their formats and the integers that index streamed tables.
pub fn schedule(
    graph: &Graph,
    weights: &dyn Weights,
    plans: &Plans,
    options: &CompileOptions,
) -> Result<Schedule, LoweringError> {
    let draft = graph.entry(DRAFT_ENTRY).zip(plans.draft.as_ref());
    let (max_drafts, log_rows) = if draft.is_some() { (MAX_DRAFTS, options.draft_rows) } else { (0, 0) };
    let resources = &mut Resources::new(graph, weights, options, max_drafts + 1)?;
    let mut list = |plan, bucket| schedule_plan(resources, options, plan, bucket);
    let ragged = |rows| Bucket { log_rows: log_rows.min(rows), ..Bucket::of(rows) };
    let mut single = list(&plans.single, Bucket::of(1))?;
    if persistent::is_wanted(&single.launches, options) {
        single = list(&plans.single, Bucket { is_persistent: true, ..Bucket::of(1) })?;
    }
    let mut batch = list(&plans.batch, Bucket::of(DECODE_ROWS))?;
    let mut prefill = list(&plans.prefill, ragged(options.chunk_tokens))?;
    let mut head = list(&plans.head, Bucket::of(options.head_rows()))?;
    let mut long_prefill = options.long_chunk_tokens.map(|rows| list(&plans.prefill, ragged(rows))).transpose()?;
    let wide = plans.wide.as_ref().zip(options.wide_rows);
    let mut wide = wide.map(|(plan, rows)| list(plan, Bucket::of(rows))).transpose()?;
    let short_prefill = plans.short_prefill.as_ref().zip(options.short_chunk_tokens);
    let mut short_prefill = short_prefill.map(|(plan, rows)| list(plan, ragged(rows))).transpose()?;

    let decoding = [&mut single, &mut batch].into_iter().chain(&mut wide).collect();
    let prefills = [&mut prefill].into_iter().chain(&mut long_prefill).chain(&mut short_prefill).collect();
    let model = (&plans.batch, [decoding, prefills]);
    let speculate = |draft| schedule_speculation(resources, options, model, draft, DECODE_ROWS);
    let mut speculation = draft.map(speculate).transpose()?;

    let (mut entries, entry_options) = (Vec::new(), CompileOptions { replay_routing: false, ..options.clone() });
    for (name, plan) in &plans.entries {
        resources.enter(graph.entry(name).expect("plans are of this graph's entries"), Experts::Banks)?;
        let own_rows = options.entry_rows.iter().find(|rows| rows.0 == *name);
        let bucket = Bucket::of(own_rows.map_or(options.chunk_tokens, |rows| rows.1));
        entries.push((name.clone(), schedule_plan(resources, &entry_options, plan, bucket)?));
    }

    let mut lists = vec![&mut single, &mut batch, &mut prefill, &mut head];
    lists.extend(wide.iter_mut().chain(&mut short_prefill));
    lists.extend(long_prefill.iter_mut().chain(entries.iter_mut().map(|entry| &mut entry.1)));
    let join = if options.runs(DEPENDENT_LAUNCH) { Join::Pdl } else { Join::Plain };
    if let Some((verifying, drafting)) = &mut speculation {
        lists.extend([verifying, &mut drafting.single, &mut drafting.batch, &mut drafting.absorb]);
    }
    for list in lists {
        join_launches(&mut list.launches, join);
        join_launches(&mut list.commit, join);
    }

    resources.warnings.extend(single.persistent.and_then(|_| persistent::warning(&single.launches)));
    let (memory, warnings) = (std::mem::take(&mut resources.memory), std::mem::take(&mut resources.warnings));
    let max_shared_bytes = options.max_shared_bytes();
    let schedule = Schedule {
        single,
        batch,
        wide,
        prefill,
        long_prefill,
        short_prefill,
        head,
        speculation,
        entries,
        memory,
        max_shared_bytes,
        warnings,
    };
    verify(&schedule).map(|()| schedule)
}

impl Schedule {
    /// Every launch list, by the name that dumps give it.
    pub fn lists(&self) -> Vec<(&str, &LaunchList)> {
        let mut lists =
            vec![("single", &self.single), ("batch", &self.batch), ("prefill", &self.prefill), ("head", &self.head)];
        lists.extend(self.wide.iter().map(|list| ("wide", list)));
        lists.extend(self.short_prefill.iter().map(|list| ("short prefill", list)));
        lists.extend(self.long_prefill.iter().map(|list| ("long prefill", list)));
        if let Some((verifying, drafting)) = &self.speculation {
            lists.extend([("verify", verifying), ("draft single", &drafting.single)]);
            lists.extend([("draft batch", &drafting.batch), ("draft absorb", &drafting.absorb)]);
        }
        lists.extend(self.entries.iter().map(|(name, list)| (name.as_str(), list)));
        lists
    }
}
