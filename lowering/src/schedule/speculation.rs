//! The launch lists of speculative decoding, for a model that has a draft head.

use sinter_ir::{Graph, HIDDEN};

use super::kernel::{HiddenDirection, HiddenTransfer, Kernel};
use super::launch::{Covers, Drafting, Grid, Launch, LaunchList};
use super::launch_list::schedule_plan;
use super::memory::{Arg, RoundArg, State};
use super::resources::{Experts, Resources};
use super::scope::Bucket;
use crate::{CompileOptions, DraftPlans, LoweringError, Plan, Target};

/// How many of a sequence's last hidden states wait for the draft head.
pub const HIDDEN_TOKENS: usize = 32;
/// The most drafts after one token. Rings are this much longer, so that rejected rows overwrite nothing.
pub const MAX_DRAFTS: usize = 7;
/// The head reads a prompt in pieces of this many rows, which keeps its arena small.
const ABSORB_ROWS: usize = 1024;
const THREADS: usize = 256;

/// Schedules the `model`'s batch plan for verifying up to `max_rows` rows, and then the `head`'s plans. It also makes
/// each of the model's launch lists end by keeping its hidden states. Requires that `resources` is in the main graph.
pub(super) fn schedule_speculation<'a>(
    resources: &mut Resources<'a>,
    options: &CompileOptions,
    (model, [decoding, prefills]): (&Plan, [Vec<&mut LaunchList>; 2]),
    (head, plans): (&'a Graph, &DraftPlans),
    max_rows: usize,
) -> Result<(LaunchList, Drafting), LoweringError> {
    let spans = Bucket { long_spans: true, log_rows: max_rows, ..Bucket::of(max_rows) };
    let mut verify = schedule_plan(resources, options, model, spans)?;
    let (export, first_state) = (hidden_export(resources.graph()), resources.memory.states.len());
    let elements = verify.exports[export].elements;
    resources.memory.states.push(State::PerSequence { bytes: HIDDEN_TOKENS * elements * 4 });
    let per_row = Grid::per_row(elements.div_ceil(THREADS));
    let transfer = |direction, grid| {
        let transfer = HiddenTransfer { ring: Arg::State(first_state), entries: HIDDEN_TOKENS, elements, direction };
        Launch::new(Kernel::Hidden(transfer), grid, THREADS, 0)
    };
    let decoding = decoding.into_iter().chain([&mut verify]).map(|list| (list, false));
    for (list, has_chunks) in decoding.chain(prefills.into_iter().map(|list| (list, true))) {
        let keep = HiddenDirection::Keep { exported: Arg::Arena(list.exports[export].offset) };
        // Of a span that is longer than the ring, only the last rows stay.
        list.launches.push(match has_chunks && list.max_rows > HIDDEN_TOKENS {
            true => Launch { covers: Covers::Spans, ..transfer(keep, Grid::per_span(per_row.x, HIDDEN_TOKENS)) },
            false => transfer(keep, per_row),
        });
    }

    // Every draft would wait for the head's experts, so they stay out of the cache.
    resources.enter(head, Experts::Statics)?;
    let options = CompileOptions { replay_routing: false, ..options.clone() };
    let mut list = |plan: &Plan, bucket| {
        let bucket = Bucket { sampler_step: Arg::Round(RoundArg::SampleStep), ..bucket };
        schedule_plan(resources, &options, plan, bucket)
    };
    let mut single = list(&plans.single, Bucket::of(1))?;
    let mut batch = list(&plans.batch, Bucket { last_rows_from: Some(launches_up_to_state(&plans.batch)), ..spans })?;
    let (mut prompt, absorb_rows) = (plans.prefill.clone(), options.chunk_tokens.clamp(HIDDEN_TOKENS, ABSORB_ROWS));
    prompt.launches.truncate(launches_up_to_state(&prompt));
    let absorb = list(&prompt, Bucket::of(absorb_rows))?;

    let mut inputs = resources.memory.inputs.iter();
    let input = inputs.position(|input| input.name == HIDDEN && input.row_bytes == 4 * elements);
    let input = input.expect("the graph's verifier requires the head to read the hidden state");
    for list in [&mut single, &mut batch] {
        let exported = Arg::Arena(list.exports[hidden_export(head)].offset);
        let feed = HiddenDirection::Feed { exported, input: Arg::Input(input), vocabulary: list.output.elements };
        list.launches.push(transfer(feed, per_row));
    }
    let recall = transfer(HiddenDirection::Recall { input: Arg::Input(input) }, per_row);
    let drafting = Drafting { recall, single, batch, absorb, absorb_rows, input, export, first_state };
    Ok((verify, drafting))
}

fn hidden_export(graph: &Graph) -> usize {
    let position = graph.exports.iter().position(|export| export.0 == HIDDEN);
    position.expect("the graph's verifier requires the export of a model that drafts")
}

/// Counts the launches up to the last that changes state. What later ones compute for a row reaches no other row.
fn launches_up_to_state(plan: &Plan) -> usize {
    let is_state = |target| matches!(target, Target::Ring(_) | Target::KvCache(_));
    let stores_state = |launch: &crate::Launch| launch.stores().any(|store| is_state(store.target));
    let last = plan.launches.iter().rposition(|launch| stores_state(launch) || !launch.windows().is_empty());
    last.map_or(0, |last| last + 1)
}
