//! Decides whether a draft head that nobody asked for is worth its memory.

use sinter_engine::{EngineError, EngineOptions};
use sinter_ir::{DRAFT_ENTRY, Graph, HIDDEN};
use sinter_weights::Model;

use super::{Machine, MemoryPlan, plan, sizes_to_try};

/// A head may take this share of the memory that the expert cache would have. That adds about a quarter to the misses,
/// which is as much as drafts win back when experts are offloaded.
const MAX_SHARE_OF_CACHE: f64 = 0.2;

/// The plans, and the model that they are for. That lacks an optional head which does not fit, would shorten the context,
/// would push resident experts off the GPU, or would take much of their cache.
pub fn plan_with_affordable_head(
    model: &Model,
    options: &EngineOptions,
    machines: &[Machine],
) -> Result<(Model, Vec<MemoryPlan>), EngineError> {
    // A trial's plans are the final ones, unless there may be room for further sequences.
    let settle = |model: &Model, trial: Option<Vec<MemoryPlan>>| {
        let is_final = |plans: &Vec<MemoryPlan>| options.max_sequences.is_none() || room(plans).0.is_some();
        Ok((model.clone(), trial.filter(is_final).map_or_else(|| plan(model, options, machines), Ok)?))
    };
    if !options.draft_head_is_optional || model.graph.entry(DRAFT_ENTRY).is_none() {
        return settle(model, None);
    }
    let mut graph = Graph::clone(&model.graph);
    graph.entries.retain(|entry| entry.0 != DRAFT_ENTRY);
    graph.exports.retain(|export| export.0 != HIDDEN);
    let headless = &Model { graph: graph.into(), ..model.clone() };
    let leave_out = |reason: &str, trial| {
        tracing::info!("the draft head is left out: {reason}");
        settle(headless, trial)
    };
    // Further sequences get only what the head leaves.
    let trial = |model| plan(model, &EngineOptions { max_sequences: None, ..options.clone() }, machines);
    let with_head = match trial(model) {
        Ok(plans) => plans,
        Err(error) => return leave_out(&format!("with it, {error}"), None),
    };
    let (slots, context, warnings) = room(&with_head);
    // If nothing was given up, a second plan would only slow the start.
    let is_whole = slots.is_none() && context == sizes_to_try(model, options)[0].context;
    let without_head = if is_whole { None } else { trial(headless).ok() };
    match without_head.as_deref().map(room) {
        Some((without, _, fewer)) if displaces(slots, without) || slots != without && warnings > fewer => {
            leave_out("it would take too much memory from the experts; --speculate N loads it anyway", without_head)
        }
        Some((_, longer, _)) if context < longer => leave_out(
            &format!("it would cut the context from {longer} tokens to {context}; --max-context {context} allows that"),
            without_head,
        ),
        _ => settle(model, Some(with_head)),
    }
}

/// The cache's slots, the context, and the count of warnings.
fn room(plans: &[MemoryPlan]) -> (Option<usize>, usize, usize) {
    let summary = &plans[0].summary;
    (summary.cache_slots, summary.limits.context_tokens, summary.warnings.len())
}

/// The cache's slots with the head and without it. `None` means that every expert is resident.
fn displaces(with: Option<usize>, without: Option<usize>) -> bool {
    with.is_some_and(|with| without.is_none_or(|without| (with as f64) < (1.0 - MAX_SHARE_OF_CACHE) * without as f64))
}

#[cfg(test)]
mod tests {
    use sinter_device::Device as _;
    use sinter_ir::{ElaborateOptions, Library};

    use super::*;
    use sinter_engine::PlanSummary;

    /// Both graphs have 64 experts of 128 KiB.
    const MODEL: &str = r#"Model(version: 1,
        blocks: { "layer": Block(inputs: { "x": "[256]" }, nodes: {
            "ids": TopK(x: "slice(x, 0, 64)", k: "1"),
            "y": Experts(x: "x", at: "{e}.w", out: "[256]", experts: "64", route: "ids"),
            "hidden": Export(name: "hidden", x: "flat(y)"),
            "logits": Let("tanh(hidden)"),
        }) },
        main: {
            "x": Gather(index: "token", at: "table", table: "[256, 256]"),
            "logits": Call(block: "layer", at: "main", args: ["x"]),
        },
        entries: { "draft": Entry(nodes: {
            "x": Input(name: "hidden", shape: "[256]"),
            "logits": Call(block: "layer", at: "head", args: ["x"]),
        }) })"#;

    fn plan_within(mib: u64, options: &EngineOptions) -> PlanSummary {
        let mut library = Library::new();
        library.add("m.ron", MODEL);
        let wanted = ElaborateOptions { graph: Some("m.ron".into()), entries: vec![DRAFT_ENTRY.into()], layers: None };
        let model = Model::with_random_weights(library.elaborate(&Default::default(), &wanted).unwrap(), 0, |_, _| 0);
        let info = sinter_device::Emulator::new().info().unwrap();
        Machine { device_bytes: mib << 20, ..Machine::with_device(info) }.plan(&model.unwrap(), options).unwrap()
    }

    fn has_head(plan: &PlanSummary) -> bool {
        plan.device.0.iter().any(|part| part.0 == "draft experts")
    }

    #[test]
    fn an_optional_head_never_shortens_the_default_context() {
        let optional = EngineOptions { draft_head_is_optional: true, ..Default::default() };
        let cuts_context = |mib| {
            let (forced, chosen) = (plan_within(mib, &EngineOptions::default()), plan_within(mib, &optional));
            let is_shorter = forced.limits.context_tokens < chosen.limits.context_tokens;
            let allowed = EngineOptions { context_tokens: Some(forced.limits.context_tokens), ..optional.clone() };
            is_shorter && !has_head(&chosen) && has_head(&plan_within(mib, &allowed))
        };
        assert!((17..32).any(cuts_context));
    }

    #[test]
    fn a_head_may_take_a_fifth_of_a_cache_but_may_not_make_one_necessary() {
        let cases = [(Some(81), Some(100)), (Some(79), Some(100)), (Some(99), None), (None, None)];
        assert_eq!(cases.map(|(with, without)| displaces(with, without)), [false, true, true, false]);
    }

    #[test]
    fn an_optional_head_stays_only_if_it_displaces_few_experts() {
        let keeps = |mib: u64, draft_head_is_optional, moe_cache_slots| {
            let (chunk_tokens, context_tokens) = (Some(32), Some(64));
            let options = EngineOptions {
                draft_head_is_optional,
                moe_cache_slots,
                chunk_tokens,
                context_tokens,
                ..Default::default()
            };
            has_head(&plan_within(mib, &options))
        };
        assert!(keeps(64, true, None) && keeps(16, true, Some(4)) && keeps(16, false, None));
        assert!(!keeps(16, true, None) && !keeps(6, true, Some(4)));
    }
}
