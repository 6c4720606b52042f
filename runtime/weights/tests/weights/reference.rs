//! Checkpoints and bytes that other programs wrote.

use std::path::Path;

use serde_json::Value;
use sinter_ir::{Interpreter, Roundoff};
use sinter_weights::{Model, ModelOptions};

use crate::fixture::*;

fn as_floats(tensor: &Stored) -> Vec<f32> {
    tensor.bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect()
}

fn assert_gives_expected_logits(dir: &Path, source: &Path) {
    let model = Model::open(dir, &ModelOptions::default()).unwrap_or_else(|error| panic!("{error}"));
    let recorded = load(&source.join("expected.safetensors"));
    let find = |name: &str| recorded.iter().find(|tensor| tensor.name == name).unwrap();
    let ids = find("input_ids");
    let tokens =
        ids.bytes.chunks(ids.bytes.len() / ids.shape[0]).map(|id| u32::from_le_bytes(id[..4].try_into().unwrap()));
    let mut interpreter = Interpreter::new(&model.graph, &*model.weights, Roundoff::NONE).unwrap();
    let (logits, expected) = (interpreter.logits(&tokens.collect::<Vec<_>>()).unwrap(), as_floats(find("logits")));
    assert_eq!(logits.concat().len(), expected.len());
    for (position, (row, expected)) in logits.iter().zip(expected.chunks(logits[0].len())).enumerate() {
        let error: f32 = row.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (error / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
        assert!(error < 1e-4, "{}: position {position} is off by {error}", dir.display());
    }
}

#[test]
fn every_exporters_layout_gives_the_logits_of_transformers() {
    let own = repository("tests/golden/flash-next-fp4-local");
    assert_gives_expected_logits(&own, &own);
    let Some(golden) = shared("golden") else { return };
    for name in [
        "flash-next-mlx4",
        "flash-next-nvfp4",
        "flash-next-nvfp4-fp8dense",
        "qwen3.6-ct-mixed",
        "qwen3.6-fp8",
        "qwen3.6-modelopt-nvfp4",
    ] {
        assert_gives_expected_logits(&golden.join(name), &golden.join(name));
    }
}

#[test]
fn converted_folders_give_the_logits_of_their_sources() {
    let Some(golden) = shared("golden") else { return };
    for name in ["flash-next-nvfp4", "qwen3.6-ct-mixed"] {
        assert_gives_expected_logits(&golden.join("ftw").join(name), &golden.join(name));
    }
}

#[test]
fn table_left_out_of_the_index_is_found_through_its_manifest() {
    let Some(golden) = shared("golden/flash-next-mlx4") else { return };
    let (dir, index_file) = (tempfile::tempdir().unwrap(), "model.safetensors.index.json");
    for file in std::fs::read_dir(&golden).unwrap().map(|entry| entry.unwrap().file_name()) {
        std::fs::write(dir.path().join(&file), std::fs::read(golden.join(&file)).unwrap()).unwrap();
    }
    let mut index: Value = serde_json::from_slice(&std::fs::read(golden.join(index_file)).unwrap()).unwrap();
    index["weight_map"].as_object_mut().unwrap().retain(|name, _| !name.contains("ngram_embedding"));
    std::fs::write(dir.path().join(index_file), index.to_string()).unwrap();
    assert_gives_expected_logits(dir.path(), &golden);
}

#[test]
fn real_table_rows_decode_to_their_published_values() {
    let Some(path) = shared("realbytes/fp4-local-ple-rows.json") else { return };
    let published: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let global = f32::from_bits(published["weight_scale_2_f32_bits"].as_u64().unwrap() as u32);
    let bytes = |hex: &Value| -> Vec<u8> {
        hex.as_str()
            .unwrap()
            .as_bytes()
            .chunks(2)
            .map(|d| u8::from_str_radix(str::from_utf8(d).unwrap(), 16).unwrap())
            .collect()
    };
    let rows = published["rows"].as_array().unwrap();
    assert_eq!(rows.len(), 5);
    for row in rows {
        let tensors = [
            tensor("m.weight", "U8", &[1, 80], &bytes(&row["weight_hex"])),
            tensor("m.weight_scale", "F8_E4M3", &[1, 10], &bytes(&row["weight_scale_hex"])),
            floats("m.weight_scale_2", &[1], &[global]),
        ];
        let decoded = weights(&Fixture::new(&table("m", 1, 160), &tensors).open(), 0, 0);
        let expected = row["expected_bf16_bits"].as_array().unwrap().iter();
        let expected: Vec<_> = expected.map(|bits| half::bf16::from_bits(bits.as_u64().unwrap() as u16)).collect();
        assert_eq!(decoded.into_iter().map(half::bf16::from_f32).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn stacks_written_by_mlx_decode_as_mlx_does() {
    let Some(path) = shared("realbytes/synthetic-mlx-affine.safetensors") else { return };
    for module in ["b4_g64", "b4_g32", "b8_g64"] {
        let tensors = load(&path).into_iter().filter(|tensor| tensor.name.starts_with(module));
        let renamed =
            tensors.map(|tensor| Stored { name: tensor.name.replace(module, "mlp.switch_mlp.up_proj"), ..tensor });
        let (expected, planes): (Vec<_>, Vec<_>) = renamed.partition(|tensor| tensor.name.ends_with("expected"));
        let model = Fixture::new(&bank("mlp.experts.{e}.up_proj", 3, 4, 128), &planes).open();
        assert_eq!((0..3).flat_map(|expert| weights(&model, 0, expert)).collect::<Vec<_>>(), as_floats(&expected[0]));
    }
}
