//! Files from llama.cpp's converter, against the checkpoints that they were converted from.

use std::fs;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};
use sinter_ir::{DType, Data, Graph, Interpreter, MatrixId, Op, Pin, Roundoff};
use sinter_weights::{Model, ModelOptions, open_source};
use tempfile::TempDir;
use tokenizers::Tokenizer;

use crate::fixture::*;
use crate::mutations::seeded;

/// Each folder of `tests/golden/converted`, with the entries that it must have.
const CONVERTED: [(&str, &[&str]); 5] = [
    ("llama", &[]),
    ("granitemoe", &[]),
    ("qwen35", &["draft"]),
    ("qwen35moe", &["draft"]),
    ("qwen4exp", &["draft", "image_cells", "image_patches"]),
];
const TOKENS: [u32; 12] = [5, 300, 17, 352, 41, 41, 200, 7, 99, 150, 3, 260];

fn converted(name: &str) -> PathBuf {
    repository("tests/golden/converted").join(name)
}

fn open(path: &Path) -> Result<Model, String> {
    Model::open(path, &ModelOptions { entries: vec!["*".into()], ..Default::default() }).map_err(|error| error.0)
}

/// Writes the checkpoint that `converted.py` gave to the converter.
fn source_of(name: &str) -> TempDir {
    let described: Value = serde_json::from_slice(&fs::read(converted(name).join("source.json")).unwrap()).unwrap();
    let stored = |(name, kind): (&String, &Value)| match serde_json::from_value::<Vec<usize>>(kind.clone()) {
        Ok(shape) => {
            let seed = name.bytes().fold(0u32, |state, byte| state.wrapping_mul(31).wrapping_add(byte.into()));
            let next = |state: &u32| Some(state.wrapping_mul(1664525).wrapping_add(1013904223));
            let states = std::iter::successors(Some(seed), next).skip(1).take(shape.iter().product());
            bf16s(name, &shape, &Vec::from_iter(states.map(|state| (state >> 25) as f32 / 128.0 - 0.5)))
        }
        Err(_) => {
            let values: Vec<i64> = serde_json::from_value(kind["integers"].clone()).unwrap();
            tensor(name, "I64", &[values.len()], &Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())))
        }
    };
    let (dir, tensors) =
        (TempDir::new().unwrap(), Vec::from_iter(described["tensors"].as_object().unwrap().iter().map(stored)));
    fs::write(dir.path().join("model.safetensors"), safetensors(&tensors)).unwrap();
    fs::write(dir.path().join("config.json"), described["config"].to_string()).unwrap();
    fs::write(dir.path().join("preprocessor_config.json"), described["preprocessor"].to_string()).unwrap();
    dir
}

/// The output of a graph for each of `TOKENS`. An entry gets inputs that vary.
fn outputs(model: &Model, graph: &Graph) -> Vec<f32> {
    let inputs = graph.values().filter_map(|value| {
        let (node, is_entry) = (graph.node(value), !std::ptr::eq(graph, &*model.graph));
        let Op::Input { name, dtype } = &node.op else { return None };
        let counts = (0..TOKENS.len() * node.elements()).map(|n| n as i64);
        let data = match (dtype, &**name) {
            (_, "image_layout" | "image_features") => return None,
            (DType::F32, _) => Data::F32(counts.map(|n| (n as f32).sin()).collect()),
            (DType::I64, "place") => Data::I64(counts.map(|n| [n / 16, n / 4 % 4, 3, 4][n as usize % 4]).collect()),
            (DType::I64, _) => Data::I64(counts.map(|n| (n + 1).wrapping_mul(0x1234_5678_9ABC_DEF1)).collect()),
        };
        is_entry.then_some((value, data))
    });
    let inputs = Vec::from_iter(inputs);
    let pins =
        Vec::from_iter(inputs.iter().map(|(value, data)| Pin { value: *value, first_row: 0, is_narrow: false, data }));
    let wanted = Vec::from_iter((0..TOKENS.len()).map(|row| (graph.output, row)));
    let rows = Interpreter::new(graph, &*model.weights, Roundoff::NONE).unwrap().step(&TOKENS, &pins, &wanted).unwrap();
    rows.iter().flat_map(|row| row.floats()).copied().collect()
}

fn assert_same_outputs(name: &str, entries: &[&str], a: &Model, b: &Model) {
    assert_eq!(
        Vec::from_iter(a.graph.entries.iter().map(|entry| &*entry.0)),
        entries,
        "{name}: {:?}",
        a.unbound_entries
    );
    let of_entries =
        entries.iter().map(|&entry| (entry, [a, b].map(|model| outputs(model, model.graph.entry(entry).unwrap()))));
    for (entry, [found, expected]) in of_entries.chain([("main", [a, b].map(|model| outputs(model, &model.graph)))]) {
        let error: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (error / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
        // The weights are the same, so only the rounding of f32 parameters is left.
        assert!(found.len() == expected.len() && error < 1e-5, "{name}, {entry}: off by {error}");
    }
}

#[test]
fn converted_models_compute_what_their_sources_do() {
    for (name, entries) in CONVERTED {
        let source = source_of(name);
        assert_same_outputs(name, entries, &open(&converted(name)).unwrap(), &open(source.path()).unwrap());
    }
}

#[test]
fn prepared_checkpoint_keeps_a_gguf_model_and_its_texts() {
    let (source, out) = (open_source(&converted("qwen4exp"), None).unwrap(), TempDir::new().unwrap());
    let model = open(&source.path).unwrap();
    model.write_prepared(&source.files, out.path(), 1 << 20).unwrap();
    assert_same_outputs("prepared", CONVERTED[4].1, &open(out.path()).unwrap(), &model);
    for name in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        assert_eq!(fs::read_to_string(out.path().join(name)).ok(), source.files.read_string(name).unwrap());
    }
}

#[test]
fn the_manuals_example_adds_an_architecture() {
    let (page, dir) = (fs::read_to_string(repository("docs/gguf.md")).unwrap(), TempDir::new().unwrap());
    let example = page.split("```ron\n").nth(1).unwrap().split_once("```").unwrap().0;
    fs::create_dir_all(dir.path().join("dialects/gguf")).unwrap();
    fs::write(dir.path().join("dialects/gguf/other.ron"), example).unwrap();
    let mut bytes = fs::read(converted("llama/tiny-BF16.gguf")).unwrap();
    for (from, to) in
        [("llama.", "other."), ("\x05\0\0\0\0\0\0\0llama", "\x05\0\0\0\0\0\0\0other"), ("ffn_up", "ffn_in")]
    {
        while let Some(at) = bytes.windows(from.len()).position(|window| window == from.as_bytes()) {
            bytes[at..][..to.len()].copy_from_slice(to.as_bytes());
            if from.starts_with('\x05') {
                // Only the first is the architecture. A later one may name the tokenizer.
                break;
            }
        }
    }
    let file = dir.path().join("other.gguf");
    fs::write(&file, bytes).unwrap();
    assert!(open(&file).is_err());
    let model =
        Model::open(&file, &ModelOptions { models_dir: Some(dir.path().into()), ..Default::default() }).unwrap();
    assert_same_outputs("other", &[], &model, &open(&converted("llama")).unwrap());
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A value's type and bytes.
fn encoded(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(truth) => (7, vec![u8::from(*truth)]),
        Value::String(string) => (8, text(string)),
        Value::Array(items) => {
            let head = encoded(&items[0]).0.to_le_bytes().into_iter().chain((items.len() as u64).to_le_bytes());
            (9, head.chain(items.iter().flat_map(|item| encoded(item).1)).collect())
        }
        number if number.is_f64() => (12, number.as_f64().unwrap().to_le_bytes().into()),
        number => (11, number.as_i64().unwrap().to_le_bytes().into()),
    }
}

/// A copy of one file in which these keys have other values. Null removes a key.
fn edited(file: &str, keys: Value) -> TempDir {
    let (mut bytes, mut entries) = (fs::read(converted(file)).unwrap(), Vec::new());
    for (key, value) in keys.as_object().unwrap() {
        if let Some(at) = bytes.windows(8 + key.len()).position(|window| window == text(key)) {
            bytes[at + 8] = b'_';
        }
        let entry = |(kind, value): (u32, Vec<u8>)| [text(key), kind.to_le_bytes().into(), value].concat();
        entries.extend((!value.is_null()).then(|| entry(encoded(value))));
    }
    // One more key keeps the data aligned.
    let filler = "_".repeat(32 - (entries.concat().len() + 13) % 32);
    entries.push([text(&filler), vec![0; 5]].concat());
    bytes[16] += entries.len() as u8;
    bytes.splice(24..24, entries.concat());
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("edited.gguf"), bytes).unwrap();
    dir
}

#[test]
fn metadata_that_cannot_be_honoured_is_refused() {
    let (dense, sparse) = ("llama/tiny-BF16.gguf", "qwen4exp/no-ple-tiny-BF16.gguf");
    for (file, keys, cause) in [
        (dense, json!({"general.architecture": "abacus"}), "unknown GGUF architecture \"abacus\"; the known ones are"),
        (dense, json!({"general.architecture": null}), "no general.architecture"),
        (dense, json!({"general.type": "adapter"}), "not a model"),
        (dense, json!({"llama.attention.sliding_window": 4}), "\"llama.attention.sliding_window\" is 4"),
        (dense, json!({"llama.attention.causal": false}), "not causal"),
        (dense, json!({"llama.expert_count": 8}), "mixture of experts"),
        (dense, json!({"llama.attention.head_count": 4, "llama.attention.key_length": 8}), "implies [4, 4, 2] rows"),
        (dense, json!({"llama.block_count": 3}), "layers.2"),
        (dense, json!({"llama.block_count": 1i64 << 40}), "at most 4096 repeats"),
        (sparse, json!({"qwen4exp.attention.compress_ratios": [0, 0, 0]}), "compress_ratios are all zero"),
        (sparse, json!({}), "n-gram table is missing"),
        ("qwen35moe/mtp-tiny-BF16.gguf", json!({}), "if this is a draft head"),
    ] {
        let error = open(edited(file, keys).path()).err().unwrap();
        assert!(error.contains("edited.gguf: ") && error.contains(cause), "expected {cause:?} in: {error}");
    }
}

#[test]
fn keys_as_other_writers_spell_them_give_the_same_model() {
    let (file, plain) = ("llama/tiny-BF16.gguf", open(&converted("llama")).unwrap());
    let config = open_source(&converted("llama"), None).unwrap().files.read_json("config.json").unwrap().unwrap();
    let each_layer = |key: &str| json!([config[key], config[key]]);
    let other = edited(
        file,
        json!({
            "llama.attention.head_count_kv": each_layer("num_key_value_heads"),
            "llama.feed_forward_length": each_layer("intermediate_size"),
            "llama.attention.sliding_window": 0, "llama.pooling_type": 0, "llama.rope.scaling.factor": 0.0,
        }),
    );
    // A pointer is what a selective `git lfs pull` leaves of the files that it passes over.
    fs::write(other.path().join("mmproj-F16.gguf"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_same_outputs("other", &[], &open(other.path()).unwrap(), &plain);
    let missing = open(&other.path().join("absent.gguf")).err().unwrap();
    assert!(missing.ends_with("absent.gguf: the file is missing"), "{missing}");
}

#[test]
fn a_turn_ends_at_the_usual_tokens_unless_they_part_its_messages() {
    for (tokens, expected) in
        [(["a", "<|end|>", "<end_of_turn>"], json!([0, 2, 1])), (["a", "<|end|>", "<|channel|>"], json!([0]))]
    {
        let file =
            edited("llama/tiny-BF16.gguf", json!({"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 0}));
        let config = open_source(file.path(), None).unwrap().files.read_json("generation_config.json");
        assert_eq!(config.unwrap().unwrap()["eos_token_id"], expected);
    }
}

#[test]
fn template_stop_tokens_and_sampling_come_from_the_metadata() {
    let json = |path: &Path, name| open_source(path, None).unwrap().files.read_json(name).unwrap().unwrap();
    let expected = json!({"eos_token_id": [354, 352], "temperature": 0.7, "top_k": 20, "top_p": 0.95});
    assert_eq!(json(&converted("qwen35"), "generation_config.json"), expected);
    let (config, template) =
        (json(&converted("qwen35"), "tokenizer_config.json"), "{{ messages[0].content }}{{ eos_token }}");
    assert_eq!([&config["eos_token"], &config["chat_template"]], ["<|im_end|>", template]);
    let with_tools = edited("qwen35/tiny-BF16.gguf", json!({"tokenizer.chat_template.tool_use": "T"}));
    let named = json!([{"name": "default", "template": template}, {"name": "tool_use", "template": "T"}]);
    assert_eq!(json(with_tools.path(), "tokenizer_config.json")["chat_template"], named);
}

fn tokenizer(path: &Path) -> Result<Tokenizer, String> {
    let json = open_source(path, None).unwrap().files.read_string("tokenizer.json").map_err(|error| error.0)?;
    Ok(Tokenizer::from_bytes(json.unwrap()).unwrap())
}

#[test]
fn byte_level_tokenizer_gives_the_ids_of_its_source() {
    let source = Tokenizer::from_file(repository("tests/golden/qwen3.6-bf16/tokenizer.json")).unwrap();
    let ours = tokenizer(&converted("qwen35")).unwrap();
    let pieces = [
        "the river",
        " The",
        "'S",
        "'re",
        "  ",
        "\r\n",
        "\t",
        "12345",
        "e\u{301}",
        "é",
        "\u{301}",
        "नमस्ते",
        "สวัสดี",
        "你好",
        "مَرْحَبًا",
        "Привет",
        "👩‍👩‍👧",
        "🇩🇪",
        "✓",
        "<|im_end|>",
        "<think>",
        "<|im_",
        "[PAD380]",
        "\0",
        "...",
    ];
    for text in pieces.iter().flat_map(|a| pieces.map(|b| format!("{a}{b}{a}"))) {
        let [found, expected] = [&ours, &source].map(|tokenizer| tokenizer.encode(&*text, true).unwrap());
        assert_eq!((found.get_ids(), found.get_word_ids()), (expected.get_ids(), expected.get_word_ids()), "{text:?}");
        assert_eq!(ours.decode(found.get_ids(), false).unwrap(), source.decode(found.get_ids(), false).unwrap());
    }
    assert_eq!(ours.get_vocab(true), source.get_vocab(true));
    let unknown = edited("qwen35/tiny-BF16.gguf", json!({"tokenizer.ggml.pre": "abacus"}));
    let unmerged = edited("qwen35/tiny-BF16.gguf", json!({"tokenizer.ggml.merges": null}));
    assert!(tokenizer(unmerged.path()).unwrap_err().contains("tokenizer.ggml.merges is missing"));
    assert!(tokenizer(unknown.path()).unwrap_err().contains("unknown tokenizer \"gpt2/abacus\""));
}

#[test]
fn granite_keeps_digits_together_although_its_files_name_refact() {
    for (file, words) in [("granitemoe/tiny-BF16.gguf", 1), ("llama/tiny-BF16.gguf", 3)] {
        let tokenizer = tokenizer(edited(file, json!({"tokenizer.ggml.pre": "refact"})).path()).unwrap();
        assert_eq!(tokenizer.encode(" 4½", false).unwrap().get_word_ids().last(), Some(&Some(words - 1)), "{file}");
    }
}

#[test]
fn sentence_piece_tokenizer_merges_by_score_and_falls_back_to_bytes() {
    let keys = json!({
        "tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "default", "tokenizer.ggml.add_bos_token": null,
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"],
        "tokenizer.ggml.scores": [0.0, 0.0, 0.0, 0.0, -9.0, -9.0, -9.0, -9.0, -2.0, -1.0, -3.0],
        "tokenizer.ggml.token_type": [2, 3, 6, 6, 1, 1, 1, 1, 1, 1, 1],
        "tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.add_space_prefix": null,
    });
    let tokenizer = tokenizer(edited("llama/tiny-BF16.gguf", keys).path()).unwrap();
    let ids = [1, 10, 9, 4, 8, 2, 3];
    assert_eq!(tokenizer.encode("abc abé", true).unwrap().get_ids(), ids);
    assert_eq!(tokenizer.decode(&ids[1..], false).unwrap(), "abc abé");
    for text in ["<s>a", "<s> a"] {
        assert_eq!(tokenizer.encode(text, false).unwrap().get_ids(), [1, 10], "{text}");
    }
}

#[test]
fn scattered_rows_of_a_quantised_table_are_its_rows() {
    let Some(folder) = shared("golden/gguf/flash-next-iq3_s") else { return };
    let model = open(&folder).unwrap();
    let table = model.graph.matrices.iter().position(|matrix| matrix.name.ends_with("ngram_embedding")).unwrap();
    let (all_rows, planes) = (model.graph.matrices[table].rows, planes(&model, table, 0));
    assert!(planes.len() > 1);
    for (number, plane) in planes.iter().enumerate() {
        let (row_bytes, rows) = (plane.len() / all_rows, [all_rows - 1, 0, 17]);
        let mut found = vec![0; rows.len() * row_bytes];
        model.weights.read_rows(MatrixId(table as u32), number, &rows, &mut found).unwrap();
        assert_eq!(found, rows.map(|row| &plane[row * row_bytes..][..row_bytes]).concat());
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    /// Changes fall on the model's own keys and on the tensor records, and not on the long lists between them.
    #[test]
    fn mutated_headers_open_whole_or_are_refused(
        name in select(&["llama", "qwen35", "granitemoe"][..]),
        changes in prop::collection::vec((any::<Index>(), select(&[0, 1, 2, 3, 9, 0x31, 0x7F, 0xFF][..])), 1..3),
    ) {
        let mut bytes = fs::read(converted(name).join("tiny-BF16.gguf")).unwrap();
        let find = |word: &str| bytes.windows(word.len()).position(|window| window == word.as_bytes()).unwrap();
        let places = (24..find("tokenizer.ggml.tokens")).chain(find("token_embd").min(find("blk."))..find("output_norm"));
        // The bytes of names outnumber the others, and changing one is always refused in the same way.
        let places = Vec::from_iter(places.filter(|&at| !bytes[at].is_ascii_graphic() && bytes[at - 1] != 0 || bytes[at] != 0 && bytes[at] < 0x20));
        changes.into_iter().for_each(|(at, byte)| bytes[*at.get(&places)] = byte);
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join("m.gguf"), bytes).unwrap();
        match open(dir.path()) {
            Ok(model) => drop(model.verify()),
            Err(error) => prop_assert!(error.contains("m.gguf"), "{error}"),
        }
    }
}
