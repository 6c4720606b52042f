//! What dialects can say of unusual layouts, and what an author is told of a checkpoint that does not fit.

use serde_json::json;
use sinter_weights::Model;

use crate::fixture::*;

fn dialect(rules: &str) -> String {
    format!("Dialect(version: 1, {rules})")
}

fn expert_rows(model: &Model, expert: usize, rows: std::ops::Range<usize>) -> Vec<f32> {
    let mut bytes = vec![0; rows.len() * model.graph.matrices[0].cols * 4];
    model.weights.read_plane(sinter_ir::MatrixId(0), expert, 0, rows, &mut bytes).unwrap();
    bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect()
}

#[test]
fn stacks_may_be_interleaved_transposed_and_split_along_a_row() {
    // Two experts have two matrices of 3 x 4 each. An element is its place in the stack.
    let counting = Vec::from_iter((0..48).map(|n| n as f32));
    type Place = fn(usize, usize) -> usize;
    let cases: [(&str, &[usize], Place); 4] = [
        ("interleaved: true", &[2, 6, 4], |row, col| (2 * row + 1) * 4 + col),
        ("interleaved: true", &[2, 6, 2, 2], |row, col| (2 * row + 1) * 4 + col),
        ("transposed: true", &[2, 4, 6], |row, col| col * 6 + 3 + row),
        ("interleaved: true, transposed: true", &[2, 4, 6], |row, col| col * 6 + 2 * row + 1),
    ];
    for (order, shape, place) in cases {
        let fixture = Fixture::new(&bank("{e}.w", 2, 3, 4), &[floats("pairs", shape, &counting)]);
        let layout = format!(r#"Stacked(matrix: "{{e}}.w", at: "pairs", part: (1, 2), {order})"#);
        fixture
            .write("models/dialects/d.ron", dialect(&format!(r#"merged_axes: {{"pairs": 2}}, layouts: [{layout}]"#)));
        let model = fixture.open();
        for (expert, rows) in [(0, 0..3), (1, 0..3), (1, 1..2), (1, 2..3)] {
            let expected = rows.clone().flat_map(|row| (0..4).map(move |col| (24 * expert + place(row, col)) as f32));
            assert_eq!(expert_rows(&model, expert, rows), Vec::from_iter(expected), "{order} in {shape:?}");
        }
    }
}

#[test]
fn a_square_stack_that_two_layouts_fit_is_refused() {
    let fixture =
        Fixture::new(&bank("l.experts.{e}.down_proj", 2, 4, 4), &[floats("l.experts.down_proj", &[2, 4, 4], &[1.0])]);
    fixture.open();
    let layouts = r#"layouts: [Stacked(matrix: "*.{e}.down_proj", at: "*.down_proj", transposed: true)]"#;
    fixture
        .write("models/dialects/d.ron", dialect(layouts))
        .assert_refused(&["two layouts fit \"l.experts.down_proj\""]);
}

#[test]
fn only_the_declared_extra_layers_are_skipped() {
    let tensors = [0, 1, 2].map(|layer| floats(&format!("model.layers.{layer}.w.weight"), &[2, 2], &[1.0]));
    let fixture = Fixture::new(&table("layers.0.w", 2, 2), &tensors);
    let config = |count| json!({"model_type": "tiny", "num_hidden_layers": 1, "num_nextn_predict_layers": count});
    assert_eq!(fixture.write("config.json", config(2).to_string()).open().inventory.skipped["mtp.*"].tensors, 2);
    fixture.write("config.json", config(1).to_string()).assert_refused(&["claims 1", "model.layers.2.w.weight"]);
}

#[test]
fn a_declaration_accepts_a_users_own_scheme_in_the_declared_sizes() {
    let tensors = [tensor("w.weight_packed", "I32", &[16, 4], &[7]), floats("w.weight_scale", &[16, 1], &[1.0])];
    let fixture = Fixture::new(&table("w", 16, 64), &tensors);
    let scheme = r#"Scheme(version: 1, value: "(q - 2) * s", planes: {
        "q": Plane(elem: "u2", dtype: "I32", from: [Tensor("weight_packed")]),
        "s": Plane(elem: "f32", per: "[1, 64]", from: [Tensor("weight_scale")]) })"#;
    fixture.write("models/schemes/two_bits.ron", scheme);
    let declare = |bits: u32, ignore: &[&str]| {
        let groups = json!({"0": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": bits}}});
        let declared = json!({"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore});
        fixture.write("config.json", json!({"model_type": "tiny", "quantization_config": declared}).to_string())
    };
    assert_eq!(declare(2, &[]).open().weights.format(sinter_ir::MatrixId(0)).scheme, "two_bits");
    declare(4, &[]).assert_refused(&["with 4 bits, but its tensors have 2"]);
    declare(2, &["w"]).assert_refused(&["as `plain`, but its tensors are `two_bits`"]);
}

#[test]
fn a_users_own_scheme_wins_over_a_built_in_one_for_the_same_tensors() {
    let tensors = [tensor("w.weight_packed", "I32", &[16, 16], &[7]), bf16s("w.weight_scale", &[16, 1], &[1.0])];
    let fixture = Fixture::new(&table("w", 16, 128), &tensors);
    let scheme = r#"Scheme(version: 1, value: "s * (q - 8)", planes: {
        "q": Plane(elem: "u4", dtype: "I32", from: [Tensor("weight_packed")]),
        "s": Plane(elem: "bf16", per: "[1, 128]", from: [Tensor("weight_scale")]) })"#;
    let bound = |fixture: &Fixture| fixture.open().weights.format(sinter_ir::MatrixId(0)).scheme.clone();
    assert_eq!(bound(&fixture), "int4_compressed_tensors");
    assert_eq!(bound(fixture.write("models/schemes/mine.ron", scheme)), "mine");
}

#[test]
fn only_tensors_that_cannot_change_the_output_may_be_left_over() {
    let quantised = |module: &str| {
        let codes = tensor(&format!("{module}.weight"), "F8_E4M3", &[16, 16], &[0x38]);
        vec![codes, floats(&format!("{module}.weight_scale"), &[], &[1.0])]
    };
    for (more, is_accepted) in [
        (vec![floats("w.bias", &[16], &[0.0])], true),
        (vec![floats("w.bias", &[16], &[0.0, 0.5])], false),
        (quantised("spare"), true),
        (quantised("other"), false),
        (vec![floats("w.rotation", &[16], &[0.0])], false),
    ] {
        let fixture = Fixture::new(&table("w", 16, 16), &[quantised("w"), more.clone()].concat());
        fixture.write("models/dialects/d.ron", dialect(r#"skip: ["w.weight", "spare.weight"]"#));
        assert_eq!(fixture.read_all().is_ok(), is_accepted, "{}", more[0].name);
    }
}

/// The dense golden model under another type, with one more key and with one kind of tensor renamed.
fn stranger(model_type: &str) -> Fixture {
    let folder = repository("tests/golden/relatives/qwen3_5");
    let mut config = sinter_checkpoint::read_json(&folder.join("config.json")).unwrap().unwrap();
    (config["model_type"], config["gate_temperature"]) = (model_type.into(), 2.into());
    let mut tensors = load(&folder.join("model.safetensors"));
    tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace("q_norm", "query_norm"));
    let fixture = Fixture::new(&table("w", 2, 2), &tensors);
    fixture.write("config.json", config.to_string());
    fixture
}

#[test]
fn an_unknown_model_type_is_told_the_closest_file_and_what_is_left_over() {
    stranger("novel").assert_refused(&[
        "unknown model_type \"novel\"",
        "The closest model file is qwen3_5.ron",
        "does not use: layers.N.self_attn.query_norm.weight\n",
        "the checkpoint lacks: layers.N.self_attn.q_norm.weight\n",
        "gate_temperature",
    ]);
}

#[test]
fn advice_says_what_the_closest_file_would_refuse_or_find_in_another_shape() {
    let fixture = stranger("novel");
    let path = repository("tests/golden/relatives/qwen3_5/config.json");
    let mut config = sinter_checkpoint::read_json(&path).unwrap().unwrap();
    (config["model_type"], config["hidden_act"], config["intermediate_size"]) =
        ("novel".into(), "relu".into(), 16.into());
    fixture.write("config.json", config.to_string());
    fixture.assert_refused(&[
        "another shape: layers.N.mlp.down_proj.weight",
        "as it stands, this config is not supported",
        "hidden_act",
    ]);
}

#[test]
fn a_missing_weight_is_reported_with_the_tensors_that_might_be_it() {
    stranger("qwen3_5")
        .assert_refused(&["q_norm.weight\" is missing", "not name: layers.N.self_attn.query_norm.weight"]);
}

#[test]
fn keys_that_the_model_file_does_not_read_are_listed() {
    let config = json!({"model_type": "tiny", "rows": 2, "alibi": true, "unset": null, "torch_dtype": "float32"});
    let main = r#""y": Gather(index: "token", at: "w", table: "[config.rows, 2]")"#;
    let fixture = Fixture::new(main, &[floats("w.weight", &[2, 2], &[1.0])]);
    fixture.write("config.json", config.to_string());
    fixture.write("models/dialects/d.ron", dialect(r#"overrides: {"set_by_a_dialect": "true"}"#));
    let model = fixture.open();
    assert_eq!(model.inventory.unread_keys, ["alibi"]);
}
