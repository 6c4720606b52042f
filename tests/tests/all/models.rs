//! What the built-in model files make of a config.

use std::f64::consts::TAU;
use std::ops::Range;

use serde_json::{Value, json};
use sinter_ir::{
    Data, ElaborateOptions, Format, Graph, Interpreter, Library, MatrixId, ParamId, Roundoff, Settings, WeightError,
    Weights,
};

use crate::fixtures::{golden_dir, read_json};

fn elaborate(config: &Value) -> Result<Graph, String> {
    elaborate_with_settings(config).map(|(graph, _)| graph)
}

fn elaborate_with_settings(config: &Value) -> Result<(Graph, Settings), String> {
    let mut library = Library::new();
    sinter_models::FILES.iter().for_each(|(path, text)| library.add(path, text));
    library.elaborate_with_settings(config, &ElaborateOptions::default()).map_err(|error| error.to_string())
}

fn with(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn flash_next(changes: Value) -> Value {
    with(read_json(&golden_dir("flash-next-bf16").join("config.json"))["text_config"].clone(), changes)
}

fn llama(changes: Value) -> Value {
    let sizes = json!({ "model_type": "llama", "hidden_size": 128, "intermediate_size": 32, "vocab_size": 50,
        "num_hidden_layers": 1, "num_attention_heads": 2 });
    with(sizes, changes)
}

/// The hash constants of the published Flash-Next checkpoint, and no other weights.
struct HashConstants<'a>(&'a Graph);

impl Weights for HashConstants<'_> {
    fn format(&self, _: MatrixId) -> &Format {
        unreachable!()
    }

    fn read_plane(&self, _: MatrixId, _: usize, _: usize, _: Range<usize>, _: &mut [u8]) -> Result<(), WeightError> {
        unreachable!()
    }

    fn read_param(&self, param: ParamId) -> Result<Data, WeightError> {
        let sizes = [3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171].map(|n| 20_000_000 + n);
        Ok(Data::I64(match self.0.param(param).name.rsplit('.').next().unwrap() {
            "layer_multipliers" => vec![23703573157769, 20109073645365, 8052911324071],
            "ngram_heads_vocab_sizes" => sizes.to_vec(),
            _ => (0..sizes.len()).map(|head| sizes[..head].iter().sum()).collect(),
        }))
    }
}

/// The last value with the given path, at each token.
fn values_at(graph: &Graph, path: &str, tokens: &[u32]) -> Vec<Data> {
    let last = graph.values().rfind(|&value| graph.node(value).path == path).unwrap();
    let mut needed = vec![false; last.0 as usize + 1];
    needed[last.0 as usize] = true;
    for index in (0..needed.len()).rev() {
        if needed[index] {
            graph.nodes[index].op.inputs().iter().for_each(|input| needed[input.0 as usize] = true);
        }
    }
    // Every value that it does not need is pinned to zeros, so that no matrix is read.
    let outside = graph.values().filter(|value| needed.get(value.0 as usize) != Some(&true));
    let zeros = |value| {
        let (node, rows) = (graph.node(value), tokens.len());
        match node.dtype {
            sinter_ir::DType::F32 => (value, Data::F32(vec![0.0; node.elements() * rows])),
            sinter_ir::DType::I64 => (value, Data::I64(vec![0; node.elements() * rows])),
        }
    };
    let zeros: Vec<_> = outside.map(zeros).collect();
    let pins: Vec<_> = zeros
        .iter()
        .map(|(value, data)| sinter_ir::Pin { value: *value, first_row: 0, is_narrow: false, data })
        .collect();
    let wanted: Vec<_> = (0..tokens.len()).map(|row| (last, row)).collect();
    let weights = HashConstants(graph);
    let rows = Interpreter::new(graph, &weights, Roundoff::NONE).unwrap().step(tokens, &pins, &wanted).unwrap();
    rows.iter().map(|row| row.data.clone()).collect()
}

#[test]
fn the_ngram_hash_matches_its_vectors_at_the_real_constants() {
    let changes = json!({ "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000, "eos_token_id": [248044, 1] });
    let graph = elaborate(&flash_next(changes)).unwrap();
    let table = graph.matrices.iter().find(|matrix| matrix.streamed).unwrap();
    assert_eq!((table.name.as_str(), table.rows), ("layers.1.ple.ple_embedding.ngram_embedding", 320_001_536));

    let tokens = [248045, 846, 198, 248044, 0, 248319, 248056, 248056, 248056];
    let found = values_at(&graph, "layers.1.ple.ple_embedding.rows", &tokens);
    let vectors: [(usize, [i64; 5]); 7] = [
        (0, [13981229, 146384625, 173637879, 312970430, 2568549237]),
        (1, [4908448, 159207155, 170314019, 308659387, 2567576814]),
        (2, [4582007, 145212418, 163775156, 317942745, 2547120652]),
        (3, [16849591, 158125394, 172066454, 306781843, 2555749607]),
        (4, [768795, 154856127, 173280301, 304432235, 2556951341]),
        (5, [17035305, 148091832, 170263291, 305886554, 2589300018]),
        (8, [16982399, 143535541, 168080783, 309972988, 2581250986]),
    ];
    for (position, expected) in vectors {
        let Data::I64(rows) = &found[position] else { panic!("the rows are not integers") };
        assert_eq!([rows[0], rows[7], rows[8], rows[15], rows.iter().sum()], expected, "position {position}");
    }
}

fn assert_rope(config: Value, slowdown: impl Fn(f64, f64) -> f64, amplitude: f64) {
    let graph = elaborate(&llama(with(config, json!({ "rope_theta": 1e7 })))).unwrap();
    let Data::F32(sines) = &values_at(&graph, "layers.0.self_attn.query.c_s", &[0, 0])[1] else { panic!() };
    assert_eq!(sines.len(), 32);
    for (pair, &sine) in sines.iter().enumerate() {
        let frequency = 1e7f64.powf(-(pair as f64) / 32.0);
        let expected = amplitude * (frequency * slowdown(pair as f64, frequency)).sin();
        assert!((f64::from(sine) / expected - 1.0).abs() < 1e-6, "pair {pair}: {sine} is not {expected}");
    }
}

#[test]
fn scaled_ropes_slow_the_long_waves() {
    assert_rope(json!({ "rope_scaling": null }), |_, _| 1.0, 1.0);

    let yarn = json!({ "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144 });
    let ramp = |pair: f64, _| 1.0 - 0.75 * ((pair - 14.0) / 8.0).clamp(0.0, 1.0);
    assert_rope(json!({ "rope_parameters": yarn }), ramp, 1.0 + 0.1 * 4f64.ln());

    let banded = json!({ "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 8192 });
    let by_wavelength = |_, frequency: f64| match TAU / frequency {
        ..2048.0 => 1.0,
        8192.0.. => 0.125,
        wavelength => 0.125 + 0.875 * (8192.0 / wavelength - 1.0) / 3.0,
    };
    assert_rope(json!({ "rope_scaling": banded }), by_wavelength, 1.0);
}

#[test]
fn every_kind_of_rope_gives_the_sines_of_transformers() {
    for case in read_json(&golden_dir("ropes.json"))["cases"].as_array().unwrap() {
        let graph = elaborate(&llama(case["config"].clone())).unwrap();
        let Data::F32(sines) = &values_at(&graph, "layers.0.self_attn.query.c_s", &[0, 0])[1] else { panic!() };
        let expected = Vec::from_iter(case["sines"].as_array().unwrap().iter().map(|sine| sine.as_f64().unwrap()));
        // Transformers takes a handful of steps in f32.
        let agrees = |(&sine, expected): (&f32, &f64)| (f64::from(sine) - expected).abs() <= 1e-6 * expected;
        assert!(sines.len() == expected.len() && sines.iter().zip(&expected).all(agrees), "{case}: {sines:?}");
    }
}

#[test]
fn the_context_ends_where_a_key_would_change_the_arithmetic() {
    let longrope = |long: f64| {
        json!({ "head_dim": 2, "rope_scaling": { "type": "longrope", "short_factor": [1.5], "long_factor": [long],
            "original_max_position_embeddings": 48 } })
    };
    for (changes, expected) in [
        (json!({ "sliding_window": 32 }), None),
        (json!({ "sliding_window": 32, "attention_chunk_size": 16 }), Some((16, "attention_chunk_size"))),
        (json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } }), Some((256, "dynamic"))),
        (longrope(4.0), Some((48, "longrope"))),
        (longrope(1.5), None),
    ] {
        let config = llama(with(changes, json!({ "max_position_embeddings": 256 })));
        let limit = elaborate_with_settings(&config).unwrap().1.context_limit;
        assert_eq!(limit.as_ref().map(|limit| limit.tokens), expected.map(|(tokens, _)| tokens), "{config}");
        assert!(limit.zip(expected).is_none_or(|(limit, (_, key))| limit.reason.contains(key)));
    }
}

#[test]
fn a_sliding_window_applies_unless_the_config_turns_it_off() {
    for (changes, applies) in [
        (json!({}), true),
        (json!({ "use_sliding_window": false }), false),
        (json!({ "layer_types": ["full_attention"] }), false),
    ] {
        let graph = elaborate(&llama(with(changes, json!({ "sliding_window": 32 })))).unwrap();
        assert_eq!(graph.to_string().contains("window 32"), applies);
    }
}

#[test]
fn no_executor_serves_a_context_beyond_the_limit() {
    let mut model = sinter_weights::Model::open(&golden_dir("relatives/qwen3_5"), &Default::default()).unwrap();
    model.settings.context_limit = Some(sinter_ir::ContextLimit { tokens: 64, reason: "a window".into() });
    for device in [sinter_engine::Device::Cpu, sinter_engine::Device::Emulator] {
        let options = sinter_engine::EngineOptions { device, context_tokens: Some(65), ..Default::default() };
        let error = sinter_backend::load(&model, &options).err().unwrap().0;
        assert!(error.contains("at most 64") && error.contains("a window"), "{error}");
    }
}

#[test]
fn keys_that_change_nothing_leave_the_graph_as_it_is() {
    let harmless = json!({ "is_causal": true, "sliding_window": null, "pretraining_tp": 2, "rope_interleaved": false,
        "attention_dropout": 0.1, "per_layer_config": {}, "rope_scaling": {}, "hiden_size": 1, "mlp_bias": false });
    assert_eq!(elaborate(&llama(harmless.clone())).unwrap(), elaborate(&llama(json!({}))).unwrap());
    let hybrid = flash_next(with(harmless, json!({ "sliding_window": 4 })));
    assert_eq!(
        elaborate_with_settings(&hybrid).unwrap(),
        (elaborate(&flash_next(json!({}))).unwrap(), Settings::default())
    );
}

#[test]
fn ngram_tables_are_numbered_in_the_order_of_their_layers() {
    let graphs =
        [json!([1, 3]), json!([3, 1, 1])].map(|ids| elaborate(&flash_next(json!({ "ple_layer_ids": ids }))).unwrap());
    assert_eq!(graphs[0].matrices, graphs[1].matrices);
}

#[test]
fn unsupported_configs_are_refused_by_name() {
    let cases = [
        (llama(json!({ "hidden_act": "gelu" })), "hidden_act must be silu"),
        (llama(json!({ "rope_scaling": { "type": "spiral" } })), "rope_type must be"),
        (llama(json!({ "rope_scaling": { "type": "linear" } })), "`rope.factor` is absent"),
        (llama(json!({ "rope_scaling": { "type": "linear", "factor": 0 } })), "must be above 0"),
        (llama(json!({ "rope_parameters": { "full_attention": {} } })), "`rope_parameters.full_attention` changes"),
        (llama(json!({ "partial_rotary_factor": 0.5 })), "partial_rotary_factor must be 1"),
        (llama(json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } })), "partial_rotary_factor must be 1"),
        (llama(json!({ "is_causal": false })), "`is_causal` changes"),
        (llama(json!({ "layer_types": ["sliding_attention"], "sliding_window": 4 })), "`layer_types` changes"),
        (llama(json!({ "per_layer_config": { "0": { "rms_norm_eps": 1 } } })), "`per_layer_config` changes"),
        (llama(json!({ "kv_sharing_modes": ["reuse"] })), "`kv_sharing_modes` changes"),
        (llama(json!({ "residual_multiplier": 0.22 })), "`residual_multiplier` changes"),
        (flash_next(json!({ "is_causal": false })), "`is_causal` changes"),
        (llama(json!({ "hidden_size": null })), "`config.hidden_size` is absent"),
        (llama(json!({ "num_attention_heads": 0 })), "division by zero"),
        (llama(json!({ "num_key_value_heads": 3 })), "2 query heads cannot share 3"),
        (llama(json!({ "model_type": "gpt2" })), "unknown model_type \"gpt2\"; the known ones are "),
        (flash_next(json!({ "indexer_kv_heads": 2 })), "indexer_kv_heads must be 1"),
        (flash_next(json!({ "layer_types": ["sliding_attention"] })), "found the string \"sliding_attention\""),
    ];
    for (config, expected) in cases {
        let error = elaborate(&config).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn absent_layer_types_follow_the_interval() {
    assert_eq!(elaborate(&flash_next(json!({ "layer_types": null }))), elaborate(&flash_next(json!({}))));
}

#[test]
fn the_config_chooses_biases_and_a_tied_head() {
    let summary = |changes| {
        let graph = elaborate(&llama(changes)).unwrap();
        let biases = graph.params.iter().filter(|param| param.name.ends_with("_proj.bias")).count();
        (biases, graph.matrices.iter().any(|matrix| matrix.name == "lm_head"))
    };
    assert_eq!(summary(json!({})), (0, true));
    assert_eq!(summary(json!({ "attention_bias": true, "tie_word_embeddings": true })), (4, false));
    assert_eq!(summary(json!({ "mlp_bias": true })), (3, true));
}
