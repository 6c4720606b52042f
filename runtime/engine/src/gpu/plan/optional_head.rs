//! Decides whether a draft head that nobody asked for is worth its memory.

use sinter_ir::{DRAFT_ENTRY, Graph, HIDDEN};
use sinter_weights::Model;

use super::{Machine, experts_exceed, plan};
use crate::EngineOptions;

/// Leaves out an optional head if it does not fit, or would take memory from the experts: with them offloaded, a
/// smaller cache slows every step.
pub fn with_affordable_head(model: &Model, options: &EngineOptions, machines: &[Machine]) -> Model {
    if !options.draft_head_is_optional || model.graph.entry(DRAFT_ENTRY).is_none() {
        return model.clone();
    }
    let mut graph = Graph::clone(&model.graph);
    graph.entries.retain(|entry| entry.0 != DRAFT_ENTRY);
    graph.exports.retain(|export| export.0 != HIDDEN);
    let headless = Model { graph: graph.into(), ..model.clone() };
    let slots = |model| plan(model, options, machines).map(|stages| stages[0].summary.cache_slots);
    let displaces = "it would take memory from the experts; --speculate N loads it anyway";
    let reason = if options.cache_flag().is_none() && experts_exceed(&headless, options, machines) {
        displaces.into()
    } else {
        match slots(model) {
            Ok(with) if with.is_none() || slots(&headless).is_ok_and(|without| with == without) => {
                return model.clone();
            }
            Ok(_) => displaces.into(),
            Err(error) => format!("with it, {error}"),
        }
    };
    tracing::info!("the draft head is left out: {reason}");
    headless
}

#[cfg(test)]
mod tests {
    use sinter_device::Device as _;
    use sinter_ir::{ElaborateOptions, Library};

    use super::*;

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

    #[test]
    fn an_optional_head_stays_only_if_it_displaces_no_expert() {
        let mut library = Library::new();
        library.add("m.ron", MODEL);
        let wanted = ElaborateOptions { graph: Some("m.ron".into()), entries: vec![DRAFT_ENTRY.into()], layers: None };
        let model = Model::with_random_weights(library.elaborate(&Default::default(), &wanted).unwrap(), 0, |_, _| 0);
        let (model, info) = (model.unwrap(), sinter_device::Emulator::new().info().unwrap());
        let keeps = |mib: u64, draft_head_is_optional, moe_cache_slots| {
            let (chunk_tokens, context_tokens) = (Some(32), Some(64));
            let options = EngineOptions {
                draft_head_is_optional,
                moe_cache_slots,
                chunk_tokens,
                context_tokens,
                ..Default::default()
            };
            let machine = Machine { device_bytes: mib << 20, ..Machine::with_device(info.clone()) };
            machine.plan(&model, &options).unwrap().device.0.iter().any(|part| part.0 == "draft experts")
        };
        assert!(keeps(64, true, None) && keeps(16, true, Some(4)) && keeps(16, false, None));
        assert!(!keeps(16, true, None) && !keeps(6, true, Some(4)));
    }
}
