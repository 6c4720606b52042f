//! RON that is not built in: the files of `golden/ron-1`, which stand for what users have, and the manual's examples.

use std::fs;
use std::path::Path;

use serde_json::json;
use sinter_backend::load;
use sinter_engine::{Backend, Device, EngineOptions, Span};
use sinter_tools::{CheckOptions, check};
use sinter_weights::{Model, ModelOptions};
use tempfile::TempDir;

use crate::fixtures::{golden_dir, recorded_run};

const WIDTH: usize = 32;
const VOCABULARY: usize = 4;
/// The CPU computes in f32.
const TOLERANCE: f32 = 1e-4;

fn on_cpu(model: &Model) -> Box<dyn Backend> {
    load(model, &EngineOptions { device: Device::Cpu, context_tokens: Some(256), ..EngineOptions::default() }).unwrap()
}

fn assert_logits(model: &Model, tokens: &[u32], expected: &[Vec<f32>]) {
    let mut executor = on_cpu(model);
    executor.step(&[Span::new(0, tokens, 0, &[0, 1, 2, 3])]).unwrap();
    for (row, expected) in expected.iter().enumerate() {
        let found = executor.logits(row).unwrap();
        let agree = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= TOLERANCE);
        assert!(agree && found.len() == expected.len(), "row {row} is {found:?}, not {expected:?}");
    }
}

fn write_tensors(path: &Path, tensors: &[(&str, &str, &[usize], Vec<u8>)]) {
    let (mut header, mut data) = (json!({}), Vec::<u8>::new());
    for (name, dtype, shape, bytes) in tensors {
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()]});
        data.extend(bytes);
    }
    let header = header.to_string().into_bytes();
    fs::write(path, [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()).unwrap();
}

/// Holds `mine.ron`, with the storage files of `definitions`, to the same arithmetic done here.
fn assert_mine_runs(definitions: &Path) {
    let wave = |count: usize, step: f32| Vec::from_iter((0..count).map(|at| (at as f32 * step).sin() / 4.0));
    let (table, gains, bank) = (wave(VOCABULARY * WIDTH, 0.9), wave(WIDTH, 1.3), wave(4 * WIDTH * WIDTH, 0.37));
    let codes = Vec::from_iter((0..VOCABULARY * WIDTH / 2).map(|at| (at * 37) as u8));
    let floats = |values: &[f32]| Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
    let folder = TempDir::new().unwrap();
    let config = json!({"model_type": "mine", "hidden_size": WIDTH, "vocab_size": VOCABULARY});
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let tensors: [(_, _, &[usize], _); _] = [
        ("transformer.embed_tokens.weight", "F32", &[VOCABULARY, WIDTH], floats(&table)),
        ("transformer.layers.0.input_layernorm.weight", "F32", &[WIDTH], floats(&gains)),
        ("transformer.layers.0.experts.w13", "F32", &[2, 2 * WIDTH, WIDTH], floats(&bank)),
        ("audio_tower.weight", "F32", &[1], floats(&[1.0])),
        ("lm_head.weight_packed", "U8", &[VOCABULARY, WIDTH / 2], codes.clone()),
        ("lm_head.weight_scale.usual", "U8", &[VOCABULARY], vec![127, 126, 127, 127]),
        ("lm_head.weight_scale.others", "U32", &[1], vec![128, 2, 0, 0]),
    ];
    write_tensors(&folder.path().join("model.safetensors"), &tensors);

    let magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let weight = |code: u8| magnitudes[usize::from(code & 7)] * if code & 8 == 0 { 1.0 } else { -1.0 };
    let head = Vec::from_iter(codes.iter().flat_map(|byte| [byte & 15, byte >> 4]).map(weight));
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let expected = table.chunks(WIDTH).map(|row| {
        let rms = (dot(row, row) / WIDTH as f32 + 1e-6).sqrt();
        let normed = Vec::from_iter(row.iter().zip(&gains).map(|(x, gain)| x / rms * gain));
        let up = bank.chunks(WIDTH * WIDTH).nth(2 * usize::from(row[1] > row[0]) + 1).unwrap().chunks(WIDTH);
        let hidden = Vec::from_iter(up.map(|weights| dot(weights, &normed)).map(|x| x / (1.0 + (-x).exp())));
        Vec::from_iter(head.chunks(WIDTH).zip([1.0, 0.5, 2.0, 1.0]).map(|(row, scale)| scale * dot(row, &hidden)))
    });
    let options = ModelOptions { models_dir: Some(definitions.into()), ..ModelOptions::default() };
    assert_logits(&Model::open(folder.path(), &options).unwrap(), &[0, 1, 2, 3], &Vec::from_iter(expected));
}

#[test]
fn storage_files_of_version_1_still_work() {
    assert_mine_runs(&golden_dir("ron-1"));
}

#[test]
fn models_of_version_1_still_work_on_the_built_in_blocks() {
    for (file, name) in [("hybrid", "qwen3.6-bf16"), ("streams", "flash-next-bf16"), ("dense", "relatives/qwen3_5")] {
        let graph = Some(golden_dir("ron-1").join(file).with_extension("ron"));
        let options = ModelOptions { graph, entries: vec!["*".into()], ..ModelOptions::default() };
        let (tokens, logits) = recorded_run(name);
        assert_logits(&Model::open(&golden_dir(name), &options).unwrap(), &tokens[..logits.len()], &logits);
    }
}

/// The tests of the command line follow the pages about adding, word for word.
#[test]
fn every_other_example_in_the_manual_runs() {
    let (root, definitions) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(".."), TempDir::new().unwrap());
    let save = |name: &str, text: &str| {
        let path = definitions.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        assert!(!path.exists(), "the manual has a second {name}, which needs a test");
        fs::write(path, text).unwrap();
    };
    save("mine.ron", include_str!("../../golden/ron-1/mine.ron"));
    let pages = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|page| page.extension().is_some_and(|extension| extension == "md"));
    let pages = pages.filter(|page| !page.ends_with("adding-a-model.md") && !page.ends_with("adding-a-scheme.md"));
    let mut models = 0;
    for page in pages.chain([root.join("README.md")]).map(|page| fs::read_to_string(page).unwrap()) {
        for example in page.split("```ron\n").skip(1).map(|rest| rest.split_once("```").unwrap().0) {
            match example.split_once('(').unwrap().0 {
                "Scheme" => save("schemes/mine.ron", example),
                "Codec" => save("schemes/codecs/exceptions.ron", example),
                "Dialect" => save("dialects/mine.ron", example),
                // The tests of the chat and weights crates run these.
                "ChatFormat" | "Gguf" => {}
                _ => {
                    let model = Model::standalone_text(example, 0, |_, _| 0).unwrap();
                    let report = check(&model.graph, &*model.weights, &mut *on_cpu(&model), &CheckOptions::default());
                    assert!(report.unwrap().passed(), "{example}");
                    models += 1;
                }
            }
        }
    }
    assert!(models > 0);
    assert_mine_runs(definitions.path());
}
