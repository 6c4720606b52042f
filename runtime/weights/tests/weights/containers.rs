//! Weights that do not lie in safetensors files: converted folders, and tables behind a manifest.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};
use sinter_ir::MatrixId;

use crate::fixture::*;
use crate::mutations::seeded;

const INDEX: &str = "freetoken_weight.json";
const MANIFEST: &str = "store/table.json";

/// Two layers of two experts in whole banks, whose scales are padded and straddle two shards. The model reads layer 1.
fn converted() -> (Fixture, Value) {
    let layer = |n: usize| bank(&format!("layers.{n}.mlp.experts.{{e}}.down_proj"), 2, 130, 130);
    let fixture = Fixture::new(&layer(1), &[]);
    fixture.write("models/dialects/first.ron", r#"Dialect(version: 1, skip: ["layers.0.*"])"#);
    let codes = vec![0x38; 4 * 130 * 130];
    let scales: Vec<f32> = (0..24).map(|n| if n % 3 == 2 { f32::NAN } else { n as f32 }).collect();
    let space = [codes.clone(), bf16s("", &[24], &scales).bytes].concat();
    let (first, second) = space.split_at(codes.len() + 39);
    fixture.write("0.ftw", first).write("1.ftw", second);
    let index = json!({
        "format": "freetoken_weight", "version": 1, "quant_format": "fp8_block", "layer_quant_formats": null,
        "expert_bank_num_layers": 2, "side_files": [],
        "shards": [
            {"file": "0.ftw", "global_off": 0, "nbytes": first.len()},
            {"file": "1.ftw", "global_off": first.len(), "nbytes": second.len()},
        ],
        "tensors": [
            {"name": "down", "kind": "experts_bank", "dtype": "float8_e4m3fn", "shape": [4, 130, 130],
             "global_off": 0, "nbytes": codes.len()},
            {"name": "down_scale", "kind": "experts_bank", "dtype": "bfloat16", "shape": [4, 2, 3],
             "global_off": codes.len(), "nbytes": 48},
        ],
    });
    fixture.write(INDEX, index.to_string());
    (fixture, index)
}

/// A table of three rows of 32 weights, where row `r` is all `r + 1`.
fn table_behind_manifest(interleaved: bool) -> (Fixture, Value) {
    let fixture = Fixture::new(&table("ple.ngram_embedding", 3, 32), &[]);
    let config = json!({"model_type": "tiny", "text_config": {"ple_storage": {"manifest": MANIFEST}}});
    let mut manifest = json!({"version": 2, "row_width": 32, "row_count": 3});
    let rest = if interleaved {
        let row = |scale: u8| [&[0x22; 16][..], &[scale, scale]].concat();
        fixture.write("store/ple-q4.rows", [0x38, 0x40, 0x44].map(row).concat());
        json!({"layout": "interleaved_q4", "row_stride": 18, "quantization": {"bits": 4, "group_size": 16, "mode": "nvfp4"}})
    } else {
        fixture.write("data", [vec![0x11; 48], bf16s("", &[6], &[2.0, 3.0, 4.0, -1.0, -1.0, -1.0]).bytes].concat());
        let range = |offset, dtype, shape| json!({"file": "data", "offset": offset, "dtype": dtype, "shape": shape});
        let shard = |start: usize, rows: usize| {
            json!({"row_start": start, "row_count": rows, "weight": range(16 * start, "U32", [rows, 4]),
                   "scales": range(48 + 2 * start, "BF16", [rows, 1]), "biases": range(54 + 2 * start, "BF16", [rows, 1])})
        };
        json!({"layout": "safetensors_ranges", "source_root": "..", "shards": [shard(0, 2), shard(2, 1)],
               "quantization": {"bits": 4, "group_size": 32, "mode": "affine"}})
    };
    manifest.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
    fixture.write("config.json", config.to_string()).write(MANIFEST, manifest.to_string());
    (fixture, manifest)
}

fn changed(json: &Value, pointer: &str, value: Value) -> String {
    let mut json = json.clone();
    *json.pointer_mut(pointer).unwrap() = value;
    json.to_string()
}

#[test]
fn banks_are_split_by_layer_and_read_across_padding_and_shards() {
    let model = converted().0.open();
    let corners = |expert| [0, 129, 129 * 130, 130 * 130 - 1].map(|at| weights(&model, 0, expert)[at]);
    assert_eq!([corners(0), corners(1)], [[12.0, 13.0, 15.0, 16.0], [18.0, 19.0, 21.0, 22.0]]);
}

#[test]
fn damaged_converted_folder_is_named() {
    let (fixture, index) = converted();
    let second_start = index["shards"][1]["global_off"].as_u64().unwrap();
    for (pointer, value, complaint) in [
        ("/format", json!("other"), "expected the format"),
        ("/version", json!(2), "version 1"),
        ("/shards/1/global_off", json!(second_start + 1), "\"1.ftw\" starts at"),
        ("/shards/1/global_off", json!(second_start - 1), "\"1.ftw\" starts at"),
        ("/shards/1/nbytes", json!(10), "1.ftw: cut short"),
        ("/shards/1/file", json!("../1.ftw"), "not a relative path"),
        ("/side_files", json!(["table.safetensors"]), "table.safetensors: the file is missing"),
        ("/tensors/1/global_off", json!(second_start), "\"down_scale\" lies outside the shards"),
        ("/tensors/1/nbytes", json!(46), "\"down_scale\" has a size"),
        ("/tensors/1/dtype", json!("complex64"), "unknown dtype"),
        ("/tensors/1/name", json!("down#L00001"), "repeats a layer"),
        ("/tensors/1/name", json!("down_scale#L00000"), "weight_scale\" is missing"),
        ("/tensors/1/name", json!("down_scale#L00002"), "outside expert_bank_num_layers"),
        ("/expert_bank_num_layers", json!(3), "does not divide"),
        ("/quant_format", json!("nvfp4_marlin"), "use the source checkpoint"),
        ("/layer_quant_formats", json!(["fp8_block", "other"]), "missing"),
    ] {
        fixture.write(INDEX, changed(&index, pointer, value)).assert_refused(&[complaint]);
    }
    fixture.write(INDEX, index.to_string().replace("layer_quant_formats", "x")).assert_refused(&["before 0.2"]);
    fixture.write(INDEX, changed(&index, "/tensors", json!([]))).assert_refused(&["no bank has layer 0"]);
}

#[test]
fn manifest_gives_the_rows_in_either_layout() {
    for interleaved in [false, true] {
        let model = table_behind_manifest(interleaved).0.open();
        assert_eq!(weights(&model, 0, 0), [[1.0; 32], [2.0; 32], [3.0; 32]].concat());
        let mut last_row = [0; 2];
        model.weights.read_plane(MatrixId(0), 0, 1, 2..3, &mut last_row).unwrap();
        assert_eq!(last_row, planes(&model, 0, 0)[1][4..]);
    }
}

#[test]
fn damaged_manifest_is_named() {
    for (interleaved, pointer, value, complaint) in [
        (false, "/version", json!(1), "expected version 2"),
        (false, "/layout", json!("other"), "unknown layout"),
        (false, "/quantization/mode", json!("other"), "unknown quantisation"),
        (false, "/quantization/group_size", json!(0), "unknown quantisation"),
        (false, "/quantization/group_size", json!(16), "do not fit"),
        (false, "/shards/1/biases", Value::Null, "do not fit"),
        (false, "/shards/1/row_start", json!(1), "starts at row 1"),
        (false, "/row_count", json!(4), "hold 3 rows"),
        (false, "/shards/1/weight/file", json!("store/data"), "bare file name"),
        (false, "/shards/1/biases/offset", json!(59), "past the end"),
        (true, "/row_stride", json!(20), "row_stride of 18"),
        (true, "/row_count", json!(4), "not 4 rows"),
    ] {
        let (fixture, manifest) = table_behind_manifest(interleaved);
        fixture.write(MANIFEST, changed(&manifest, pointer, value)).assert_refused(&["table.json", complaint]);
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn mutated_indexes_and_manifests_never_panic(
        kind in 0..3,
        changes in prop::collection::vec((any::<Index>(), select(&[0, 1, 2, 4, 255, 1 << 31, 1 << 62, u64::MAX][..])), 1..4),
    ) {
        let (file, (fixture, mut json)) = if kind == 0 { (INDEX, converted()) } else { (MANIFEST, table_behind_manifest(kind == 1)) };
        for (at, number) in changes {
            **at.get_mut(&mut Vec::from_iter(leaves(&mut json).into_iter().filter(|leaf| leaf.is_number()))) = json!(number);
        }
        let _ = fixture.write(file, json.to_string()).read_all();
    }
}
