//! Damaged definitions, configs and tensors give a model or an error, and never a panic or a hang.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::codecs;
use crate::fixture::*;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

const WORDS: [&str; 16] = [
    "",
    "0",
    "1",
    "-1",
    "3",
    "255",
    "9223372036854775807",
    "(1 << 40)",
    "rows",
    "cols",
    "_",
    "*",
    "u2",
    "f32",
    "range(cols)",
    "é",
];

/// Replaces one word or number, which more often than not leaves a file that parses.
fn mutate(text: &str, at: Index, word: &str) -> String {
    let code: Vec<&str> = text.lines().filter(|line| !line.trim().starts_with("//")).collect();
    let code = code.join("\n");
    let words: Vec<&str> = code.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|w| !w.is_empty()).collect();
    let old = *at.get(&words);
    let start = old.as_ptr().addr() - code.as_ptr().addr();
    [&code[..start], word, &code[start + old.len()..]].concat()
}

fn encoded(in_blocks: bool) -> Vec<Stored> {
    (if in_blocks { codecs::blocks } else { codecs::slabs })(&codecs::scales(32 * 6, 7), 6)
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn mutated_definitions_never_panic(file: Index, at: Index, word in select(&WORDS[..]), dummy_weight: bool) {
        let used = ["csf_slab", "csf_32x2_v1", "schemes/nvfp4.ron", "mlx_affine", "dialects/transformers", "mlx_norms", "modelopt", "groups"];
        let files: Vec<_> = sinter_models::FILES.iter().filter(|(path, _)| used.iter().any(|u| path.contains(u))).collect();
        let (path, text) = file.get(&files);
        let mut fixture = codecs::fixture(32, 6, &encoded(path.contains("32x2")));
        fixture.options.dummy_weight = dummy_weight && !path.contains("codecs");
        let recipe = json!({"m": {"quant_algo": "NVFP4", "weight_scale_encoding": "csf"}});
        if path.contains("modelopt") {
            let declared = json!({"quant_algo": "MIXED_PRECISION", "ignore": ["*x*"], "quantized_layers": recipe});
            fixture.write("hf_quant_config.json", json!({"quantization": declared}).to_string());
        }
        let _ = fixture.write(&format!("models/{path}"), mutate(text, at, word)).read_all();
    }

    #[test]
    fn mutated_encoders_never_panic(scheme in select(&["nvfp4", "fp8_block", "mlx_affine"][..]), at: Index, word in select(&WORDS[..])) {
        let path = format!("schemes/{scheme}.ron");
        let (_, text) = sinter_models::FILES.iter().find(|file| file.0 == path).unwrap();
        let fixture = Fixture::new(&table("m", 130, 96), &[floats("m.weight", &[130, 96], &[0.5, -3.0, 0.0])]);
        let model = fixture.open();
        fixture.write(&format!("models/{path}"), mutate(text, at, word));
        let changes = [format!("dense={scheme}").parse().unwrap()];
        let _ = model.requantized(&changes, fixture.options.models_dir.as_deref()).map(|model| model.verify());
    }

    #[test]
    fn mutated_codec_parts_never_panic(in_blocks: bool, changes in prop::collection::vec(any::<(Index, Index, u8)>(), 1..4)) {
        let mut parts = encoded(in_blocks);
        for (part, at, byte) in changes {
            *at.get_mut(&mut part.get_mut(&mut parts).bytes) = byte;
        }
        let _ = codecs::fixture(32, 6, &parts).read_all();
    }

    #[test]
    fn any_shapes_and_dtypes_bind_or_are_refused(
        bank_module in select(&["l.experts.gate_up_proj", "l.switch_mlp.up_proj", "l.experts.0.up_proj", ""][..]),
        tensors in prop::collection::vec((
            select(&["weight", "weight_scale", "weight_scale_2", "scales", "biases"][..]),
            select(&["U8", "U32", "F8_E4M3", "BF16", "F32"][..]),
            prop::collection::vec(select(&[0usize, 1, 1, 2, 4, 32][..]), 0..4),
        ), 1..5),
    ) {
        let (main, module) = match bank_module {
            "" => (table("l.ngram_embedding", 2, 32), "l.ngram_embedding.shard_0"),
            module => (bank("l.experts.{e}.up_proj", 1, 2, 32), module),
        };
        let stored = |(suffix, dtype, shape): &(&str, &str, Vec<usize>)| tensor(&format!("{module}.{suffix}"), dtype, shape, &[0x38]);
        let _ = Fixture::new(&main, &tensors.iter().map(stored).collect::<Vec<_>>()).read_all();
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn mutated_configs_never_panic(
        key: Index,
        value in select(vec![json!(0), json!(-1), json!(3), json!(1u64 << 31), json!(u64::MAX), json!(0.5), json!("x"), json!([]), Value::Null]),
    ) {
        let (golden, dir) = (repository("tests/golden/qwen3.6-bf16"), tempfile::tempdir().unwrap());
        for file in std::fs::read_dir(&golden).unwrap().map(|entry| entry.unwrap().file_name()) {
            if file.to_string_lossy().starts_with("model") {
                std::fs::copy(golden.join(&file), dir.path().join(&file)).unwrap();
            }
        }
        let mut config: Value = serde_json::from_slice(&std::fs::read(golden.join("config.json")).unwrap()).unwrap();
        let text_config = config["text_config"].as_object_mut().unwrap();
        let number = key.index(text_config.len());
        *text_config.values_mut().nth(number).unwrap() = value;
        std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
        let _ = sinter_weights::Model::open(dir.path(), &Default::default());
    }
}
