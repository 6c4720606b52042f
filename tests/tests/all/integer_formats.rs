//! AWQ, GPTQ and compressed-tensors' integers, against tensors that those formats' own code packed.

use serde_json::{Value, json};
use sinter_checkpoint::SmallFiles;
use sinter_ir::{Interpreter, MatrixId, Roundoff};
use sinter_tools::{CheckOptions, check};
use sinter_weights::{Model, ModelOptions};
use tempfile::TempDir;

use crate::check::{devices, executor};
use crate::fixtures::golden_dir;

fn open(tensors: &[u8], declared: Value) -> Result<(Model, TempDir), String> {
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("model.safetensors"), tensors).unwrap();
    let config = if declared.is_null() { json!({}) } else { json!({ "quantization_config": declared }) };
    std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    Ok((reopen(&dir)?, dir))
}

fn reopen(dir: &TempDir) -> Result<Model, String> {
    let options = ModelOptions { graph: Some(golden_dir("integers").join("model.ron")), ..ModelOptions::default() };
    Model::open(dir.path(), &options).map_err(|error| error.to_string())
}

fn first_byte<'a>(tensors: &'a mut [u8], name: &str) -> &'a mut u8 {
    let header_bytes = u64::from_le_bytes(*tensors.first_chunk().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&tensors[8..8 + header_bytes]).unwrap();
    &mut tensors[8 + header_bytes + header[name]["data_offsets"][0].as_u64().unwrap() as usize]
}

fn recorded(name: &str) -> Vec<u8> {
    std::fs::read(golden_dir("integers").join(format!("{name}.safetensors"))).unwrap()
}

#[test]
fn packed_integers_are_the_weights_that_were_packed() {
    let [(packed, _dir), (plain, _other)] = ["packed", "plain"].map(|name| open(&recorded(name), Value::Null).unwrap());
    let columns = |model: &Model| {
        let mut interpreter = Interpreter::new(&model.graph, &*model.weights, Roundoff::NONE).unwrap();
        interpreter.logits(&Vec::from_iter(0..64)).unwrap()
    };
    assert_eq!(columns(&packed), columns(&plain));
    for device in devices() {
        let mut executor = executor(&packed, device).unwrap();
        let report = check(&packed.graph, &*packed.weights, &mut *executor, &CheckOptions::default()).unwrap();
        assert!(report.passed(), "on {device:?}:\n{report}");
    }
}

#[test]
fn a_gptq_zero_point_of_all_ones_is_zero() {
    let first_column = |module: &str, stored: u8| {
        let mut tensors = recorded("packed");
        *first_byte(&mut tensors, &format!("{module}.qzeros")) = stored;
        let (model, _dir) = open(&tensors, Value::Null).unwrap();
        Interpreter::new(&model.graph, &*model.weights, Roundoff::NONE).unwrap().logits(&[0]).unwrap().remove(0)
    };
    // Zero points of 0, 1 and 2 move a weight by equal steps.
    for (module, stored) in [("gptq4", [0x0F, 0x00, 0x01]), ("gptq8", [0xFF, 0x00, 0x01])] {
        let [zero, one, two] = stored.map(|stored| first_column(module, stored));
        assert_ne!(one, two);
        assert_eq!(zero, Vec::from_iter(one.iter().zip(&two).map(|(one, two)| 2.0 * one - two)), "{module}");
    }
}

#[test]
fn any_row_of_a_transposed_plane_reads_as_in_the_whole() {
    let (model, _dir) = open(&recorded("packed"), Value::Null).unwrap();
    for (id, matrix) in (0..).map(MatrixId).zip(&model.graph.matrices) {
        for (number, plane) in model.weights.format(id).planes.iter().enumerate() {
            let read = |rows: std::ops::Range<usize>| {
                let mut bytes = vec![0xFF; rows.len() * plane.row_bytes(matrix.cols)];
                model.weights.read_plane(id, 0, number, rows, &mut bytes).unwrap();
                bytes
            };
            let one_by_one: Vec<u8> = (0..matrix.rows).flat_map(|row| read(row..row + 1)).collect();
            assert_eq!(one_by_one, read(0..matrix.rows), "{} {}", matrix.name, plane.name);
        }
    }
}

#[test]
fn what_would_be_misread_is_refused() {
    let refusal = |tensors: &[u8], declared| open(tensors, declared).map(drop).unwrap_err();
    let mut tensors = recorded("packed");
    assert!(
        refusal(&tensors, json!({ "quant_method": "gptq", "checkpoint_format": "gptq_v2" }))
            .contains("checkpoint_format")
    );
    let auto_round = |key: &str, value| json!({ "quant_method": "auto-round", key: value });
    assert!(refusal(&tensors, auto_round("packing_format", json!("auto_round"))).contains("packing formats"));
    assert!(refusal(&tensors, auto_round("backend", json!("auto_round:exllamav2"))).contains("packing formats"));
    for method in [json!("GPTQ"), Value::Null] {
        let declared = json!({ "quant_method": method, "checkpoint_format": "gptq_v2" });
        assert!(refusal(&tensors, declared).contains("checkpoint_format"));
    }
    let compressed = |key: &str, value| json!({ "quant_method": "compressed-tensors", key: value });
    assert!(
        refusal(&tensors, compressed("transform_config", json!({ "config_groups": { "v": {} } }))).contains("rotated")
    );
    assert!(refusal(&tensors, json!({ "method": "gptq", "format": "gptq_v2" })).contains("checkpoint_format"));
    assert!(refusal(&tensors, auto_round("rotation_config", json!({ "block_size": 32 }))).contains("rotated"));
    assert!(open(&tensors, auto_round("packing_format", json!("auto_round:auto_gptq"))).is_ok());
    assert!(refusal(&tensors, json!({ "quant_method": "awq", "version": "gemv" })).contains("`gemm`"));
    assert!(refusal(&tensors, json!({ "quant_method": "gptq" })).contains("as `gptq` or `plain`, but its tensors are"));

    let (model, dir) = open(&tensors, Value::Null).unwrap();
    let error = model
        .write_prepared(&SmallFiles::Folder(dir.path().into()), &dir.path().join("prepared"), 1 << 20)
        .unwrap_err();
    assert!(error.to_string().contains("activation order"), "{error}");

    std::fs::write(dir.path().join("config.json"), r#"{"quantization_config": {"quant_method": "gptq"}}"#).unwrap();
    std::fs::write(dir.path().join("quantize_config.json"), r#"{"checkpoint_format": "gptq_v2"}"#).unwrap();
    assert!(reopen(&dir).map(drop).unwrap_err().contains("checkpoint_format"));

    *first_byte(&mut tensors, "ordered4.g_idx") ^= 1;
    assert!(refusal(&tensors, Value::Null).contains(r#""ordered4.g_idx" does not give 32 columns to each group"#));
}
