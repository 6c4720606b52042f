//! What exporters do to a model beside quantising it: tied heads, folded norms, moved towers and image settings.

use serde_json::{Value, json};
use sinter_ir::{Data, ImageSettings, Interpreter, ParamId, Roundoff};
use sinter_weights::{Model, ModelOptions};

use crate::fixture::*;

const DECODER: &str = r#"Model(version: 1, matches: ["tiny"], imports: ["blocks/decoder.ron"], main: {
    "e": Call(block: "embedding", args: []), "y": Call(block: "head", args: ["e"]) })"#;

fn decoder(flags: &Value, tensors: &[Stored]) -> Fixture {
    let (fixture, mut config) = (Fixture::new("", tensors), flags.clone());
    (config["model_type"], config["hidden_size"], config["vocab_size"]) = (json!("tiny"), json!(1), json!(2));
    fixture.write("models/tiny.ron", DECODER).write("config.json", config.to_string());
    fixture
}

/// The logits of token 0, and the number of matrices.
fn summary(model: &Model) -> (Vec<f32>, usize) {
    let mut interpreter = Interpreter::new(&model.graph, &*model.weights, Roundoff::NONE).unwrap();
    (interpreter.logits(&[0]).unwrap().concat(), model.graph.matrices.len())
}

/// The model as `sinter checkpoint` writes it, opened again.
fn prepared(fixture: &Fixture) -> (Model, tempfile::TempDir) {
    let parent = tempfile::tempdir().unwrap();
    let (out, files) = (parent.path().join("out"), sinter_checkpoint::SmallFiles::Folder(fixture.dir.path().into()));
    fixture.open().write_prepared(&files, &out, 1 << 30).unwrap();
    (
        Model::open(&out, &ModelOptions { entries: fixture.options.entries.clone(), ..Default::default() }).unwrap(),
        parent,
    )
}

#[test]
fn a_head_is_tied_as_in_transformers_for_every_flag_and_every_stored_tensor() {
    let embedding = floats("model.embed_tokens.weight", &[2, 1], &[2.0, 3.0]);
    let [copy, other] = [3.0, 5.0].map(|last| floats("lm_head.weight", &[2, 1], &[2.0, last]));
    let flag =
        |top: Value, text: Value| json!({"tie_word_embeddings": top, "text_config": {"tie_word_embeddings": text}});
    let tied = [flag(json!(true), json!(null)), flag(json!(true), json!(false)), flag(json!(false), json!(true))];
    for flags in &tied {
        for (tensors, logits, matrices) in [
            (vec![embedding.clone()], [4.0, 6.0], 1),
            (vec![other.clone()], [4.0, 10.0], 1),
            (vec![embedding.clone(), copy.clone()], [4.0, 6.0], 1),
            (vec![embedding.clone(), other.clone()], [4.0, 10.0], 2),
            (vec![embedding.clone(), bf16s("lm_head.weight", &[2, 1], &[2.0, 5.0])], [4.0, 10.0], 2),
        ] {
            let fixture = decoder(flags, &tensors);
            assert_eq!(summary(&fixture.open()), (logits.into(), matrices), "{flags} {tensors:?}");
            assert_eq!(summary(&prepared(&fixture).0), (logits.into(), matrices), "{flags} {tensors:?}");
        }
        decoder(flags, &[]).assert_refused(&["embed_tokens", "missing"]);
        decoder(flags, &[embedding.clone(), floats("lm_head.bias", &[2], &[1.0])]).assert_refused(&["lm_head.bias"]);
    }
    for flags in [json!({}), flag(json!(false), json!(false))] {
        assert_eq!(summary(&decoder(&flags, &[embedding.clone(), other.clone()]).open()), (vec![4.0, 10.0], 2));
        // Transformers would fill the missing matrix with random numbers.
        decoder(&flags, std::slice::from_ref(&embedding)).assert_refused(&["lm_head", "missing"]);
        decoder(&flags, std::slice::from_ref(&other)).assert_refused(&["embed_tokens", "missing"]);
    }
}

#[test]
fn a_head_that_differs_only_in_its_last_byte_is_not_tied() {
    let rows = (1 << 18) + 1;
    let embedding = floats("embed_tokens.weight", &[rows, 1], &[1.0]);
    let mut head = Stored { name: "lm_head.weight".into(), ..embedding.clone() };
    *head.bytes.last_mut().unwrap() ^= 0x80;
    let fixture = decoder(&json!({}), &[embedding, head]);
    let config = json!({"model_type": "tiny", "hidden_size": 1, "vocab_size": rows, "tie_word_embeddings": true});
    assert_eq!(fixture.write("config.json", config.to_string()).open().graph.matrices.len(), 2);
}

#[test]
fn unclaimed_tensors_get_no_advice_to_skip_them_and_a_bias_cannot_be_skipped() {
    let with = |name: &str| {
        Fixture::new(&table("m", 1, 2), &[floats("m.weight", &[1, 2], &[1.0]), floats(name, &[1], &[1.0])])
    };
    let error = with("q_norm.weight").read_all().unwrap_err();
    assert!(error.contains("q_norm.weight") && error.contains("another model") && !error.contains("skip"), "{error}");
    let skipping = r#"Dialect(version: 1, skip: ["*.bias"])"#;
    with("m.bias").write("models/dialects/mine.ron", skipping).assert_refused(&["m.bias"]);
    with("mask.bias").write("models/dialects/mine.ron", skipping).open();
}

/// A golden model with its draft head and its tower, after `change`.
fn exported(name: &str, change: impl Fn(&mut Stored)) -> Fixture {
    let golden = repository("tests/golden").join(name);
    let mut tensors = load(&repository(&format!("tests/golden/draft-heads/{name}.safetensors")));
    tensors.retain(|tensor| tensor.name.starts_with("mtp."));
    for shard in 1..=3 {
        let stored = load(&golden.join(format!("model-0000{shard}-of-00003.safetensors")));
        let is_new = |tensor: &Stored| tensors.iter().all(|known| known.name != tensor.name);
        tensors.extend(Vec::from_iter(stored.into_iter().filter(is_new)));
    }
    // The head's layer is not stored, so a copy of the model's last layer stands in for it.
    for tensor in tensors.clone() {
        let name = tensor.name.replace("model.language_model.layers.3.", "mtp.layers.0.");
        if tensors.iter().all(|known| known.name != name) {
            tensors.push(Stored { name, ..tensor });
        }
    }
    let mut tensors = Vec::from_iter(tensors.into_iter().flat_map(unfused));
    tensors.iter_mut().for_each(change);
    let mut fixture = Fixture::new("", &tensors);
    fixture.write("config.json", std::fs::read(golden.join("config.json")).unwrap());
    fixture.options = ModelOptions { entries: vec!["*".into()], ..ModelOptions::default() };
    fixture
}

/// Turns fused experts into MLX's stack for each projection.
fn unfused(tensor: Stored) -> Vec<Stored> {
    if let Some(stem) = tensor.name.strip_suffix("experts.down_proj") {
        return vec![Stored { name: format!("{stem}switch_mlp.down_proj.weight"), ..tensor }];
    }
    let Some(stem) = tensor.name.strip_suffix("experts.gate_up_proj") else { return vec![tensor] };
    let [experts, rows, cols] = tensor.shape[..] else { panic!("{} is no stack", tensor.name) };
    let half = |(part, name): (usize, &str)| Stored {
        name: format!("{stem}switch_mlp.{name}_proj.weight"),
        dtype: tensor.dtype.clone(),
        shape: vec![experts, rows / 2, cols],
        bytes: tensor.bytes.chunks(tensor.bytes.len() / experts / 2).skip(part).step_by(2).flatten().copied().collect(),
    };
    ["gate", "up"].into_iter().enumerate().map(half).collect()
}

/// Adds 1 to every zero-centred norm, in f32.
fn fold_norm(tensor: &mut Stored) {
    let name = &tensor.name;
    if name.contains("norm") && !name.contains("linear_attn") && !name.contains("visual") {
        let values = tensor.bytes.as_chunks().0.iter().map(|&bits| half::bf16::from_le_bytes(bits).to_f32() + 1.0);
        assert_eq!(tensor.dtype, "BF16");
        *tensor = floats(name, &tensor.shape, &Vec::from_iter(values));
    }
}

fn turn_convolution(tensor: &mut Stored) {
    if tensor.name.ends_with("linear_attn.conv1d.weight") {
        tensor.shape.swap(1, 2);
    }
}

/// Holds every parameter of a model, those of its draft head included, to the original's.
#[track_caller]
fn assert_same_params(found: &Model, original: &Model) {
    assert!(found.graph.entry("draft").is_some() && found.unbound_entries.is_empty(), "{:?}", found.unbound_entries);
    assert_eq!(found.graph.params, original.graph.params);
    for (id, param) in (0..).map(ParamId).zip(&found.graph.params) {
        if let [Data::F32(a), Data::F32(b)] = [found, original].map(|model| model.weights.read_param(id).unwrap()) {
            assert!(a.iter().zip(&b).all(|(a, b)| (a - b).abs() <= f32::EPSILON), "{}", param.name);
        }
    }
}

#[test]
fn unquantised_mlx_exports_lose_the_one_that_was_added_to_their_norms() {
    // Stacked experts alone say nothing of the norms.
    let original = exported("qwen3.6-bf16", |_| {}).open();
    let stored = load(&repository("tests/golden/draft-heads/qwen3.6-bf16.safetensors"));
    let stored = stored.iter().find(|tensor| tensor.name == "mtp.pre_fc_norm_hidden.weight").unwrap();
    let id = original.graph.params.iter().position(|param| param.name == stored.name).unwrap();
    let values = stored.bytes.as_chunks().0.iter().map(|&bits| half::bf16::from_le_bytes(bits).to_f32());
    assert_eq!(original.weights.read_param(ParamId(id as u32)).unwrap(), Data::F32(values.collect()));

    let converted =
        exported("qwen3.6-bf16", |tensor| [fold_norm, turn_convolution].iter().for_each(|step| step(tensor)));
    assert_same_params(&converted.open(), &original);
    assert_same_params(&prepared(&converted).0, &original);

    // A head that was copied from the original keeps its names and its norms.
    let grafted = exported("qwen3.6-bf16", |tensor| {
        turn_convolution(tensor);
        match tensor.name.starts_with("mtp.") {
            true => tensor.name = tensor.name.replace("switch_mlp.down_proj.weight", "experts.down_proj"),
            false => fold_norm(tensor),
        }
    });
    assert_same_params(&grafted.open(), &original);
}

#[test]
fn flash_next_exports_have_folded_norms_only_with_the_original_shard_names() {
    let later = exported("flash-next-bf16", |tensor| {
        turn_convolution(tensor);
        tensor.name = tensor.name.replace(".shard_", ".shards.");
    });
    let early =
        exported("flash-next-bf16", |tensor| [fold_norm, turn_convolution].iter().for_each(|step| step(tensor)));
    assert_same_params(&early.open(), &later.open());
}

#[test]
fn the_layout_and_not_the_quantisation_tells_the_norms_unless_the_config_does() {
    let norm = |config: Value, convolution: [usize; 3]| {
        let tensors = [floats("model.norm.weight", &[1], &[1.25]), floats("mtp.conv1d.weight", &convolution, &[0.0])];
        let mut fixture = Fixture::new(r#""y": Weight(at: "norm.weight", shape: "[1]")"#, &tensors);
        fixture.options.graph = Some(fixture.dir.path().join("models/tiny.ron"));
        fixture.write("config.json", config.to_string()).open().weights.read_param(ParamId(0)).unwrap()
    };
    let (fixed, unchanged) = (Data::F32(vec![0.25]), Data::F32(vec![1.25]));
    for model_type in ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"] {
        assert_eq!(norm(json!({"model_type": model_type}), [2, 4, 1]), fixed);
        assert_eq!(norm(json!({"model_type": model_type, "quantization": {"bits": 4}}), [2, 1, 4]), unchanged);
    }
    assert_eq!(norm(json!({"model_type": "qwen4_exp", "quantization": {"bits": 4}}), [2, 4, 1]), unchanged);
    assert_eq!(norm(json!({"model_type": "qwen4_exp", "norms_include_one": true}), [2, 1, 4]), fixed);
    assert_eq!(norm(json!({"model_type": "qwen3_5", "norms_include_one": false}), [2, 4, 1]), unchanged);
}

/// What the tower's first matrix is multiplied by for a patch whose every pixel is (51, 102, 255).
fn patch_values(model: &Model) -> Vec<f32> {
    let graph = model.graph.entry("image_patches").unwrap();
    let is_first_matrix = |id| graph.matrix(id).name.ends_with("patch_embed.proj");
    let input = graph.nodes.iter().find_map(|node| match node.op {
        sinter_ir::Op::Linear { x, matrix, .. } if is_first_matrix(matrix) => Some(x),
        _ => None,
    });
    let (input, pixels) = (input.unwrap(), graph.input("pixels").unwrap());
    let bytes = [51, 102, 255].repeat(16 * 16);
    let data = Data::I64(bytes.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word)).collect());
    let pins = [sinter_ir::Pin { is_narrow: false, value: pixels, first_row: 0, data: &data }];
    let rows =
        Interpreter::new(graph, &*model.weights, Roundoff::NONE).unwrap().step(&[0], &pins, &[(input, 0)]).unwrap();
    let Data::F32(values) = &rows[0].data else { panic!("pixels become floats") };
    values.clone()
}

#[test]
fn a_tower_is_found_by_its_name_and_its_channels_by_their_axis() {
    for (name, is_last) in [("vision_tower", true), ("vision_tower", false), ("model.visual", true)] {
        let fixture = exported("qwen3.6-bf16", |tensor| {
            tensor.name = tensor.name.replace("model.visual", name);
            if is_last && tensor.name.ends_with("patch_embed.proj.weight") {
                tensor.shape[1..].rotate_left(1);
            }
        });
        let ((again, _folder), values) = (prepared(&fixture), patch_values(&fixture.open()));
        assert_eq!(values[0] != values[1], is_last, "{name}");
        assert_eq!(patch_values(&again), values);
    }
}

#[test]
fn image_settings_are_read_with_the_precedence_and_the_defaults_of_transformers() {
    let fixture = exported("qwen3.6-bf16", |_| {});
    let check = |areas: [usize; 2], rgb: [f32; 3]| {
        let model = fixture.open();
        let [min_pixels, max_pixels] = areas;
        let expected = ImageSettings { token: Some(364), min_pixels, max_pixels, max_aspect_ratio: 200 };
        assert_eq!(model.settings.images, Some(expected));
        let found = Vec::from_iter(patch_values(&model).into_iter().step_by(2 * 16 * 16));
        assert!(found.iter().zip(rgb).all(|(a, b)| (a - b).abs() < 1e-5), "{found:?} is not {rgb:?}");
    };
    let nest =
        |settings: Value| _ = fixture.write("processor_config.json", json!({"image_processor": settings}).to_string());
    check([1 << 16, 1 << 24], [-0.6, -0.2, 1.0]);
    let older = json!({"size": {"shortest_edge": 2048, "longest_edge": 9000}, "image_mean": 0.2, "image_std": 0.1});
    fixture.write("preprocessor_config.json", older.to_string()).write("processor_config.json", "{}");
    check([2048, 9000], [0.0, 2.0, 8.0]);
    nest(json!({"min_pixels": 4096, "size": {"shortest_edge": 1, "longest_edge": 8192}, "do_normalize": false}));
    check([4096, 8192], [0.2, 0.4, 1.0]);
    nest(json!({}));
    check([3136, 1_003_520], [-1.047_743, -0.221_305, 2.145_897]);
    nest(json!({"do_rescale": false, "image_mean": [50, 100, 250], "image_std": [1, 2, 5]}));
    check([3136, 1_003_520], [1.0, 1.0, 1.0]);
    nest(json!({"rescale_factor": 0.5, "do_normalize": false}));
    check([3136, 1_003_520], [25.5, 51.0, 127.5]);

    for (key, value) in
        [("resample", json!(2)), ("do_resize", json!(false)), ("merge_size", json!(1)), ("image_std", json!(0))]
    {
        nest(json!({ key: value }));
        let model = fixture.open();
        assert!(model.graph.entry("image_patches").is_none() && model.settings.images.is_none());
        assert!(model.unbound_entries[0].1.contains(key), "{:?}", model.unbound_entries);
    }
}

#[test]
fn gemmas_experts_may_lie_below_moe() {
    let tensors =
        [0, 1].map(|e| floats(&format!("model.layers.0.moe.experts.{e}.up_proj.weight"), &[2, 4], &[e as f32]));
    let mut fixture = Fixture::new(&bank("layers.0.experts.{e}.up_proj", 2, 2, 4), &tensors);
    fixture.options.graph = Some(fixture.dir.path().join("models/tiny.ron"));
    assert_eq!(weights(&fixture.write("config.json", r#"{"model_type": "gemma4"}"#).open(), 0, 1), [1.0; 8]);
}
