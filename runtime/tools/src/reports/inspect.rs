//! What `sinter inspect` says of a model and its memory plan.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sinter_engine::{EngineError, PlanSummary, ProjectedRound, Projection, StageSummary, size};
use sinter_ir::{Cache, MatrixId, Op, SequenceOp};
use sinter_weights::Model;

/// A description of the machine, and the plan for it or the reason that there is none, and its speed if that is known.
pub type Plan = (String, Result<PlanSummary, EngineError>, Option<Projection>);

/// The count of matrices and their bytes once loaded, by group and scheme.
fn groups(model: &Model) -> BTreeMap<(&str, String), (usize, u64)> {
    let mut groups = BTreeMap::<_, (usize, u64)>::new();
    for ((id, matrix), group) in (0..).map(MatrixId).zip(&model.graph.matrices).zip(&model.inventory.groups) {
        let (format, copies) = (model.weights.format(id), matrix.experts.unwrap_or(1));
        let bytes: usize = format.planes.iter().map(|p| p.rows(matrix.rows) * p.row_bytes(matrix.cols)).sum();
        let scheme = format!("{} ({})", format.scheme, format.planes[0].elem.name().unwrap_or("?"));
        let totals = groups.entry((&**group, scheme)).or_default();
        *totals = (totals.0 + copies, totals.1 + (copies * bytes) as u64);
    }
    groups
}

/// The model's sizes by name. They come from the graph rather than the config, so they hold for any model file.
fn architecture(model: &Model) -> Vec<(&'static str, usize)> {
    let graph = &model.graph;
    let count = |is: fn(&Op) -> bool| graph.nodes.iter().filter(|node| is(&node.op)).count();
    let route = graph.nodes.iter().find_map(|node| match node.op {
        Op::Linear { matrix, route, .. } => Some((graph.matrix(matrix).experts?, graph.node(route?).elements())),
        _ => None,
    });
    let weights = graph.matrices.iter().map(|matrix| matrix.experts.unwrap_or(1) * matrix.rows * matrix.cols);
    let caches = Vec::from_iter(graph.values().flat_map(|value| graph.own_caches(value)));
    // A KV cache in bf16.
    let bytes = |cache: &Cache| 2 * graph.node(cache.operand).elements();
    let counts = [
        ("parameters", weights.chain(graph.params.iter().map(|param| param.shape.iter().product())).sum()),
        ("vocabulary", graph.node(graph.output).elements()),
        ("layers", graph.layer_starts.len()),
        ("trained_context", model.context_tokens.unwrap_or(0)),
        (
            "attention_layers",
            count(|op| matches!(op, Op::Sequence(SequenceOp::Attention(own)) if own.blocks.is_none())),
        ),
        (
            "sparse_attention_layers",
            count(|op| matches!(op, Op::Sequence(SequenceOp::Attention(own)) if own.blocks.is_some())),
        ),
        (
            "layers_with_a_window",
            count(|op| matches!(op, Op::Sequence(SequenceOp::Attention(own)) if own.window.is_some())),
        ),
        (
            "kv_bytes_per_token",
            caches.iter().filter(|own| own.window.is_none()).map(|own| bytes(own) / own.entry_tokens).sum(),
        ),
        ("window_bytes_per_request", caches.iter().filter_map(|own| Some(own.window? * bytes(own))).sum()),
        ("delta_rule_layers", count(|op| matches!(op, Op::Sequence(SequenceOp::DeltaRule(_))))),
        ("experts_per_layer", route.map_or(0, |route| route.0)),
        ("experts_per_token", route.map_or(0, |route| route.1)),
    ];
    counts.into_iter().filter(|count| count.1 > 0).collect()
}

pub fn tables(model: &Model, (machine, plan, projection): &Plan) -> String {
    let inventory = &model.inventory;
    let field = |name: &str, value: String| format!("  {:<25}{value}", name.replace('_', " "));
    let mut lines = vec![format!("Architecture: {}", model.config["model_type"].as_str().unwrap_or("a model file"))];
    lines.extend(architecture(model).into_iter().map(|(name, count)| field(name, count.to_string())));
    let kind = if inventory.is_prepared { "prepared" } else { "as exported" };
    lines.push(format!("\nWeights: {} tensors, {}, {kind}", inventory.stored.tensors, size(inventory.stored.bytes)));
    for ((group, scheme), (matrices, bytes)) in groups(model) {
        let noun = if matrices == 1 { "matrix" } else { "matrices" };
        lines.push(format!("  {group:<11}{scheme:<34}{:>10}  {matrices:>6} {noun}", size(bytes)));
    }
    lines.push(if inventory.skipped.is_empty() { "\nSkipped: nothing" } else { "\nSkipped" }.into());
    for (pattern, tally) in &inventory.skipped {
        lines.push(format!("  {pattern:<45}{:>10}  {:>6} tensors", size(tally.bytes), tally.tensors));
    }
    lines.extend(model.unbound_entries.iter().map(|(entry, reason)| format!("  `{entry}` cannot be used: {reason}")));
    if !inventory.unread_keys.is_empty() {
        let keys = Vec::from_iter(inventory.unread_keys.iter().map(|key| key.escape_debug().to_string()));
        lines.push(format!("\nConfig keys that the model file does not read: {}", keys.join(", ")));
    }
    lines.push(format!("\nPlan for {machine}"));
    let Ok(PlanSummary { device, host, limits, experts, cache_slots, stages, warnings }) = plan else {
        return lines.join("\n") + "\n  The model cannot run.";
    };
    lines.extend((device.bytes() > 0).then(|| field("GPU memory", device.to_string())));
    lines.extend(stages.iter().enumerate().map(|(number, stage)| field(&format!("stage {number}"), stage.to_string())));
    lines.push(field("host memory", host.to_string()));
    lines.extend(cache_slots.map(|slots| field("expert slots", format!("{slots} for {experts} experts"))));
    let all_tokens = limits.pages * limits.page_tokens;
    lines.push(field("context", format!("{} tokens, and {all_tokens} for all requests", limits.context_tokens)));
    lines.push(field("prefill chunk", format!("{} tokens", limits.chunk_tokens)));
    lines.extend(projection.map(|projection| field("projected decoding", describe(projection))));
    lines.extend(projection.and_then(|own| own.round).map(|ProjectedRound { drafts, assumed_tokens, seconds }| {
        let speed = assumed_tokens / seconds;
        field(
            "projected with drafts",
            format!("{speed:.0} tok/s, if a round of {drafts} gives {assumed_tokens:.1} tokens"),
        )
    }));
    lines.extend(warnings.iter().map(|warning| field("slow", warning.clone())));
    lines.join("\n")
}

fn describe(Projection { step_seconds, bandwidth, miss_share, link, cpu, .. }: Projection) -> String {
    let rates = [("GPU memory", Some(bandwidth)), ("PCIe", link), ("the CPU", cpu)];
    let rates =
        Vec::from_iter(rates.iter().filter_map(|&(name, rate)| Some(format!("{name} {:.0} GB/s", rate? / 1e9))));
    let misses = miss_share.map_or(String::new(), |share| format!(", if {:.0}% of picks miss", 100.0 * share));
    format!("{:.0} tok/s{misses}: a projection, not a run, from {}", step_seconds.recip(), rates.join(", "))
}

pub fn as_json(model: &Model, (machine, plan, projection): &Plan) -> Value {
    let inventory = &model.inventory;
    let groups = groups(model).into_iter().map(|((group, scheme), (matrices, bytes))| {
        json!({"group": group, "scheme": scheme, "matrices": matrices, "bytes": bytes})
    });
    let skipped = inventory.skipped.iter();
    let skipped =
        skipped.map(|(pattern, tally)| json!({"pattern": pattern, "tensors": tally.tensors, "bytes": tally.bytes}));
    let stage = |stage: &StageSummary| {
        json!({
            "gpu": stage.gpu,
            "layers": stage.layers.len(),
            "device_bytes": Value::from_iter(stage.device.0.iter().copied()),
            "expert_slots": stage.cache_slots,
        })
    };
    let summary = |plan: &PlanSummary| {
        json!({
            "device_bytes": Value::from_iter(plan.device.0.iter().copied()),
            "host_bytes": Value::from_iter(plan.host.0.iter().copied()),
            "expert_slots": plan.cache_slots,
            "context_tokens": plan.limits.context_tokens,
            "capacity_tokens": plan.limits.pages * plan.limits.page_tokens,
            "chunk_tokens": plan.limits.chunk_tokens,
            "stages": Value::from_iter(plan.stages.iter().map(stage)),
            "slow_fallbacks": plan.warnings,
        })
    };
    json!({
        "model_type": model.config["model_type"],
        "architecture": Value::from_iter(architecture(model)),
        "prepared": inventory.is_prepared,
        "tensors": inventory.stored.tensors,
        "stored_bytes": inventory.stored.bytes,
        "groups": Value::from_iter(groups),
        "skipped": Value::from_iter(skipped),
        "unread_keys": inventory.unread_keys,
        "machine": machine,
        "plan": plan.as_ref().ok().map(summary),
        "projection": projection.map(|own| {
            let [bandwidth, link, cpu] = [Some(own.bandwidth), own.link, own.cpu].map(|rate| rate.map(|rate| rate / 1e9));
            json!({
                "decode_1": own.step_seconds.recip(), "miss_share": own.miss_share,
                "bandwidth_gb_s": bandwidth, "pcie_gb_s": link, "cpu_gb_s": cpu,
                "round": own.round.map(|ProjectedRound { drafts, assumed_tokens, seconds }| {
                    json!({"drafts": drafts, "assumed_tokens": assumed_tokens, "decode_1": assumed_tokens / seconds})
                }),
            })
        }),
        "error": plan.as_ref().err().map(|refusal| &refusal.0),
    })
}
