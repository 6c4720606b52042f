//! Reads a folder of `tests/golden/families`, and writes the checkpoints that `record.py` gave to transformers and got
//! from llama.cpp's converter.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, from_value, json};

use crate::fixtures::read_json;

pub struct Golden {
    pub recipe: Value,
    pub recorded: Value,
    pub tokens: Vec<u32>,
    pub positions: Vec<usize>,
    /// A row for each of `positions`, and then as many of the draft head, if there is one.
    pub logits: Vec<Vec<f32>>,
    /// All the model's elements, in the order of its list of tensors.
    elements: Vec<f32>,
    safetensors: Vec<u8>,
}

/// Every name that a pattern such as `layers.{0,1}.norm` stands for.
fn names(pattern: &str) -> Vec<String> {
    let Some((head, open)) = pattern.split_once('{') else { return vec![pattern.into()] };
    let (choices, tail) = open.split_once('}').unwrap();
    choices.split(',').flat_map(|choice| names(&format!("{head}{choice}{tail}"))).collect()
}

/// From -1 to 1, by SplitMix64.
fn noise(index: usize) -> f64 {
    let z = (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    (z >> 40) as f64 / f64::from(1 << 23) - 1.0
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// The type and the bytes of a value in a GGUF header.
fn encoded(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(truth) => (7, vec![u8::from(*truth)]),
        Value::String(string) => (8, text(string)),
        Value::Array(items) => {
            let head = encoded(&items[0]).0.to_le_bytes().into_iter().chain((items.len() as u64).to_le_bytes());
            (9, head.chain(items.iter().flat_map(|item| encoded(item).1)).collect())
        }
        number if number.is_f64() => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        number => (5, (number.as_i64().unwrap() as i32).to_le_bytes().into()),
    }
}

impl Golden {
    pub fn open(folder: &Path) -> Golden {
        Golden::open_renamed(folder, str::to_owned)
    }

    pub fn open_renamed(folder: &Path, rename: impl Fn(&str) -> String) -> Golden {
        let [recipe, recorded] = ["recipe.json", "recorded.json"].map(|file| read_json(&folder.join(file)));
        let (mut header, mut data, mut elements) = (Map::new(), Vec::new(), Vec::new());
        let kinds: Vec<(String, String, Vec<usize>, f64, f64)> = from_value(recorded["tensors"].clone()).unwrap();
        for (pattern, dtype, shape, centre, spread) in kinds {
            for name in names(&pattern) {
                let start = data.len();
                for _ in 0..shape.iter().product::<usize>() {
                    let value = centre + spread * noise(elements.len());
                    let [_, _, low, high] = (value as f32).to_le_bytes();
                    elements.push(f32::from_le_bytes([0, 0, low, high]));
                    data.extend(match &*dtype {
                        "BF16" => vec![low, high],
                        "I64" => (value as i64).to_le_bytes().into(),
                        _ => vec![value as u8],
                    });
                }
                header.insert(
                    rename(&name),
                    json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]}),
                );
            }
        }
        let positions: Vec<usize> = from_value(recorded["positions"].clone()).unwrap();
        let logits = fs::read(folder.join("logits.f32")).unwrap();
        let logits = Vec::from_iter(logits.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)));
        let rows = positions.len() * if recipe["draft"].is_null() { 1 } else { 2 };
        Golden {
            tokens: from_value(recorded["tokens"].clone()).unwrap(),
            logits: logits.chunks(logits.len() / rows).map(<[f32]>::to_vec).collect(),
            safetensors: [text(&Value::Object(header).to_string()), data].concat(),
            positions,
            elements,
            recipe,
            recorded,
        }
    }

    pub fn write_checkpoint(&self, folder: &Path) {
        fs::write(folder.join("config.json"), self.recipe["config"].to_string()).unwrap();
        fs::write(folder.join("model.safetensors"), &self.safetensors).unwrap();
    }

    /// `None` if the converter was not given this model.
    pub fn write_gguf(&self, folder: &Path) -> Option<PathBuf> {
        let gguf = self.recorded.get("gguf")?;
        let architecture = gguf["architecture"].as_str().unwrap();
        let own = gguf["keys"].as_object().unwrap().iter().map(|(key, value)| (format!("{architecture}.{key}"), value));
        let keys = Vec::from_iter(own.chain([("general.architecture".into(), &gguf["architecture"])]));
        let tensors: Vec<(String, Vec<u64>, Value)> = from_value(gguf["tensors"].clone()).unwrap();
        let (mut header, mut data) = (b"GGUF\x03\0\0\0".to_vec(), Vec::new());
        header.extend([tensors.len(), keys.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()));
        for (key, value) in keys {
            let (kind, value) = encoded(value);
            header.extend([text(&key), kind.to_le_bytes().into(), value].concat());
        }
        for (name, sizes, view) in tensors {
            header.extend(text(&name).into_iter().chain((sizes.len() as u32).to_le_bytes()));
            // Type 26 is I32, and type 0 is F32.
            let (kind, words): (u32, Vec<_>) = match from_value::<Vec<i32>>(view["integers"].clone()) {
                Ok(integers) => (26, integers.into_iter().map(i32::to_le_bytes).collect()),
                Err(_) => (0, self.values_of(&view).into_iter().map(f32::to_le_bytes).collect()),
            };
            header.extend(sizes.iter().flat_map(|size| size.to_le_bytes()).chain(kind.to_le_bytes()));
            header.extend((data.len() as u64).to_le_bytes());
            data.extend(words.concat());
            data.resize(data.len().next_multiple_of(32), 0);
        }
        header.resize(header.len().next_multiple_of(32), 0);
        let file = folder.join("converted.gguf");
        fs::write(&file, [header, data].concat()).unwrap();
        Some(file)
    }

    /// Reads a tensor as `gguf_views.py` describes it.
    fn values_of(&self, view: &Value) -> Vec<f32> {
        let Ok(runs) = from_value::<Vec<Vec<i64>>>(view["runs"].clone()) else {
            return from_value(view["values"].clone()).unwrap();
        };
        let repeat = |inner: Vec<i64>, &[count, stride]: &[i64; 2]| {
            (0..count).flat_map(|turn| inner.iter().map(move |index| index + turn * stride)).collect()
        };
        let indices = runs.iter().flat_map(|run| run[1..].as_chunks().0.iter().fold(vec![run[0]], repeat));
        let added = view["add"].as_f64().unwrap_or(0.0) as f32;
        indices.map(|index| self.elements[index as usize] + added).collect()
    }
}
