//! What a config declares, against what the tensors are.

use serde_json::{Value, json};

use crate::fixture::*;

const MODULE: &str = "model.language_model.layers.0.attn.q_proj";

fn stored(scheme: &str) -> Vec<Stored> {
    let part = |suffix: &str, dtype, shape: &[usize]| tensor(&format!("{MODULE}.{suffix}"), dtype, shape, &[0x38]);
    let fp8 = |scales: &[usize]| vec![part("weight", "F8_E4M3", &[256, 256]), part("weight_scale", "F32", scales)];
    match scheme {
        "plain" => vec![part("weight", "BF16", &[256, 256])],
        "block" => fp8(&[2, 2]),
        "tensor" => fp8(&[]),
        "nvfp4" => vec![
            part("weight", "U8", &[256, 128]),
            part("weight_scale", "F8_E4M3", &[256, 16]),
            part("weight_scale_2", "F32", &[]),
        ],
        _ => vec![
            part("weight", "U32", &[256, 32]),
            part("scales", "BF16", &[256, 4]),
            part("biases", "BF16", &[256, 4]),
        ],
    }
}

/// Of all the ways to store the module, exactly `accepted` load.
#[track_caller]
fn assert_accepts(key: &str, declared: Value, accepted: &[&str]) {
    for scheme in ["plain", "block", "tensor", "nvfp4", "mlx"] {
        let fixture = Fixture::new(&table("layers.0.attn.q_proj", 256, 256), &stored(scheme));
        match key {
            "hf_quant_config.json" => fixture.write(key, format!("\u{feff}{}", json!({"quantization": declared}))),
            "text_config" => fixture.write(
                "config.json",
                json!({"model_type": "tiny", key: {"quantization_config": declared}}).to_string(),
            ),
            _ => fixture.write("config.json", json!({"model_type": "tiny", key: declared}).to_string()),
        };
        match fixture.read_all() {
            Ok(()) => assert!(accepted.contains(&scheme), "{scheme} passes for {declared}"),
            Err(error) => assert!(!accepted.contains(&scheme) && error.contains(MODULE), "{declared}: {error}"),
        }
    }
}

const ANY: &[&str] = &["plain", "block", "tensor", "nvfp4", "mlx"];

#[test]
fn modelopt_names_globs_and_recipes() {
    let check = |declared, accepted| assert_accepts("quantization_config", declared, accepted);
    let mixed = |module: &str, recipe| json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {module: recipe}});
    assert_accepts("hf_quant_config.json", json!({"quant_algo": "FP8"}), &["tensor"]);
    assert_accepts(
        "text_config",
        json!({"quant_algo": "FP8_PB_WO", "exclude_modules": ["layers.0.attn.q"]}),
        &["block"],
    );
    for ignored in ["*.attn.*", "*attn", "model.layers.0", "model.language_model.layers.0.attn.qkv_proj"] {
        check(
            json!({"quant_algo": "NVFP4", "ignore": [ignored]}),
            if ignored.ends_with("qkv_proj") { &["plain", "nvfp4"] } else { &["plain"] },
        );
    }
    check(mixed("model.layers.0.attn", json!({"quant_algo": "W4A16_NVFP4", "group_size": 16})), &["nvfp4"]);
    check(mixed("model.layers.1", json!({"quant_algo": "NVFP4"})), &["plain"]);
    check(mixed(MODULE, json!({"quant_algo": "NVFP4", "group_size": 32})), &[]);
    for (algorithm, encoding) in [("NVFP4", "csf"), ("NVFP4", "zip"), ("FP8", "csf")] {
        check(mixed(MODULE, json!({"quant_algo": algorithm, "weight_scale_encoding": encoding})), &[]);
    }
    check(json!({"quant_algo": "SOMETHING_NEW"}), ANY);
}

#[test]
fn compressed_tensors_priorities() {
    let block = json!({"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]});
    let tensor = json!({"num_bits": 8, "type": "float", "strategy": "tensor"});
    let check = |first: &str, weights: &Value, second: &str, ignored: &str, accepted| {
        let groups =
            json!({"a": {"targets": [first], "weights": weights}, "b": {"targets": [second], "weights": tensor}});
        let declared = json!({"quant_method": "compressed-tensors", "config_groups": groups, "ignore": [ignored]});
        assert_accepts("quantization_config", declared, accepted)
    };
    check("Linear", &block, "other", "model.language_model.layers.0.attn", &["block"]);
    check("Linear", &block, r"re:model\.language_model.*q_", "", &["tensor"]);
    check("re:.*", &block, MODULE, "", &["tensor"]);
    check("re:layers", &block, "other", "", &["plain"]);
    check(MODULE, &block, "other", "re:.*attn", &["plain"]);
    check("re:(?!.*mlp).*", &block, "other", "", ANY);
    check("Linear", &json!({"num_bits": 8, "type": "int", "strategy": "tensor"}), "other", "", &[]);
}

#[test]
fn fp8_lists_whole_segments_and_mlx_its_sizes() {
    let fp8 = |listed: &str| json!({"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": [listed]});
    assert_accepts("quantization_config", fp8("model.layers.0.attn.q"), &["block"]);
    assert_accepts("quantization_config", fp8("model.layers.0.attn"), &["plain"]);
    assert_accepts("quantization", json!({"bits": 4, "group_size": 64}), &["plain", "mlx"]);
    assert_accepts("quantization", json!({"bits": 8, "group_size": 32}), &["plain"]);
    assert_accepts("quantization", json!({"bits": 8, MODULE: {"bits": 4, "group_size": 64}}), &["plain", "mlx"]);
    assert_accepts("quantization", json!({"bits": 4, "group_size": 64, MODULE: false}), &["plain"]);
}

#[test]
fn a_plain_stack_of_experts_need_not_be_listed_as_ignored() {
    let weights = json!({"num_bits": 8, "type": "float", "strategy": "tensor"});
    let groups = json!({"0": {"targets": ["Linear"], "weights": weights}});
    let config = json!({"model_type": "tiny", "quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}});
    let open = |tensors: &[Stored]| {
        Fixture::new(&bank("l.experts.{e}.down_proj", 2, 4, 8), tensors)
            .write("config.json", config.to_string())
            .read_all()
    };
    assert_eq!(open(&[floats("l.experts.down_proj", &[2, 4, 8], &[1.0])]), Ok(()));
    let apart = [0, 1].map(|expert| floats(&format!("l.experts.{expert}.down_proj.weight"), &[4, 8], &[1.0]));
    assert!(open(&apart).unwrap_err().contains("but its tensors are `plain`"));
}

#[test]
fn a_declared_activation_order_needs_its_tensor() {
    let part = |suffix: &str, dtype, shape: &[usize]| tensor(&format!("{MODULE}.{suffix}"), dtype, shape, &[0x38]);
    let gptq =
        vec![part("qweight", "I32", &[32, 256]), part("scales", "F16", &[2, 256]), part("qzeros", "I32", &[2, 32])];
    let compressed = vec![part("weight_packed", "I32", &[256, 32]), part("weight_scale", "BF16", &[256, 2])];
    for is_ordered in [false, true] {
        let weights = json!({"type": "int", "num_bits": 4, "actorder": if is_ordered { "group" } else { "weight" }});
        let groups = json!({"any": {"targets": ["Linear"], "weights": weights}});
        for (tensors, declared) in [
            (&gptq, json!({"quant_method": "gptq", "desc_act": is_ordered})),
            (&compressed, json!({"quant_method": "compressed-tensors", "config_groups": groups})),
        ] {
            let fixture = Fixture::new(&table("layers.0.attn.q_proj", 256, 256), tensors);
            fixture.write("config.json", json!({"model_type": "tiny", "quantization_config": declared}).to_string());
            let outcome = fixture.read_all().map_err(|error| error.contains("activation order"));
            assert_eq!(outcome, if is_ordered { Err(true) } else { Ok(()) }, "{declared}");
        }
    }
}
