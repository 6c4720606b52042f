//! Fusions that are short of registers: a very wide row, and the ranking of groups of experts.

use serde_json::json;
use sinter_codegen::{CompileOptions, HEADERS};
use sinter_device::{KernelSource, Nvrtc};
use sinter_weights::Model;

use crate::general_ops::{assert_passes, interpret, with_random_weights};

/// `nodes` go from the embedding `x[width]` to `y`.
fn model(width: usize, nodes: &str, logits: &str) -> Model {
    let text = format!(
        r#"Model(version: 1, imports: ["blocks/math.ron", "blocks/biased_routing.ron"], main: {{
            "x": Gather(index: "token", at: "embedding", table: "[40, {width}]"), {nodes}, "logits": {logits},
        }})"#
    );
    let config = json!({ "n_routed_experts": 256, "n_group": 8, "topk_group": 4 });
    with_random_weights(&text, &config, |_, _| 0)
}

/// One norm across all heads, and then a rotation of a part of each.
fn heavy_model() -> Model {
    let nodes = r#"
        "scale": Weight(at: "scale", shape: "[6144]", dummy: (0.5, 1.5)),
        "turn": Weight(at: "turn", shape: "[4, 32]", dummy: (-1.0, 1.0)),
        "c, s, t, u": Split(x: "flat(turn)", into: ["[32]", "[32]", "[32]", "[32]"]),
        "heads": Let("reshape(rms(x, 1e-6) * scale, [48, 128])"),
        "low, high": Let("[slice(heads, 0, 32), slice(heads, 32, 32)]"),
        "y": Let("flat(concat([low * c - high * s, high * t + low * u, slice(heads, 64, 64)]))")"#;
    model(6144, nodes, r#"Linear(x: "y", at: "head", out: "[40]")"#)
}

#[test]
fn a_wide_row_that_several_blocks_share_matches_the_interpreter() {
    assert_passes(&heavy_model());
}

#[test]
fn a_wide_row_does_not_spill() {
    let nvrtc = match Nvrtc::find() {
        Ok(nvrtc) => nvrtc,
        Err(error) => return crate::skip("nvrtc", error),
    };
    let options =
        CompileOptions { sm: 86, multiprocessors: 68, chunk_tokens: 256, context_tokens: 256, ..Default::default() };
    let model = heavy_model();
    let program = sinter_codegen::compile(&model.graph, &*model.weights, &options).unwrap();
    let fusions = program.kernels.iter().filter(|kernel| kernel.name.starts_with("fusions"));
    let sources =
        Vec::from_iter(fusions.map(|kernel| KernelSource { name: kernel.name.clone(), text: kernel.text.clone() }));
    let cubins = nvrtc.compile(HEADERS, &sources, options.sm).unwrap();
    assert_eq!(cubins.iter().map(|cubin| cubin.spill_bytes).max(), Some(0));
}

#[test]
fn groups_of_experts_are_ranked_by_their_two_best_even_where_those_tie() {
    let nodes = r#"
        "scores": Let("floor(x * rsqrt(mean(x * x)) * 2)"),
        "y": Call(block: "best_groups", args: ["scores"])"#;
    let mut ties = 0;
    for row in interpret(&model(256, nodes, r#"Let("concat([scores, y])")"#), &Vec::from_iter(0..40)) {
        let (scores, kept) = row.split_at(256);
        let two_best = |group: &[f32]| {
            let mut sorted = group.to_vec();
            sorted.sort_by(|a, b| b.total_cmp(a));
            ties += usize::from(sorted[0] == sorted[1]);
            sorted[0] + sorted[1]
        };
        let mut groups = Vec::from_iter(scores.chunks(32).map(two_best).enumerate());
        groups.sort_by(|a, b| b.1.total_cmp(&a.1));
        let is_kept = |expert: usize| groups[..4].iter().any(|&(group, _)| group == expert / 32);
        assert_eq!(kept, Vec::from_iter((0..256).map(|expert| if is_kept(expert) { scores[expert] } else { -1e30 })));
    }
    assert!((40..280).contains(&ties), "{ties} of 320 groups tie");
}
