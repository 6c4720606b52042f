//! The golden models and their recorded answers.

use std::path::{Path, PathBuf};

use sinter_checkpoint::Checkpoint;
use sinter_weights::{Model, ModelOptions};

pub const GOLDENS: [&str; 3] = ["flash-next-bf16", "flash-next-fp4-local", "qwen3.6-bf16"];

pub fn golden_dir(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("golden").join(name)
}

pub fn golden_model(name: &str) -> Model {
    Model::open(&golden_dir(name), &ModelOptions::default()).unwrap()
}

pub fn read_json(path: &Path) -> serde_json::Value {
    sinter_checkpoint::read_json(path).unwrap().unwrap()
}

/// The token ids under `key` in a golden's `expected.json`.
pub fn expected_ids(name: &str, key: &str) -> Vec<u32> {
    serde_json::from_value(read_json(&golden_dir(name).join("expected.json"))[key].clone()).unwrap()
}

/// The f32 tensor `key` of a golden's `expected.safetensors`.
pub fn expected_floats(name: &str, key: &str) -> Vec<f32> {
    let file = Checkpoint::open_file(&golden_dir(name).join("expected.safetensors")).unwrap();
    let tensor = file.tensors().iter().find(|tensor| tensor.name == key).unwrap();
    file.read_whole(tensor).unwrap().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}
