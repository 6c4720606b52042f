//! The real checkpoints' tensor lists and configs, as files with holes for data.

use serde_json::Value;
use tempfile::TempDir;

use crate::*;

const SKIPPED: [&str; 6] =
    ["mtp.*", "visual.*", "vision_tower.*", "*.input_scale", "*.input_global_scale", "*.k_scale"];

/// Its folder, within `scratch`.
fn hollow(name: &str, scratch: &TempDir) -> Option<String> {
    let source = repository().join("../shared/checkpoints").join(name);
    let (tool, model) = (repository().join("scripts/hollow_checkpoint.py"), text(&scratch.path().join(name)));
    if !source.exists() {
        let required = std::env::var("SINTER_REQUIRE").unwrap_or_default();
        assert!(!required.contains("shared"), "{} is required", source.display());
        eprintln!("skipped: {} is absent", source.display());
        return None;
    }
    succeed("python3", &[&text(&tool), &text(&source), &model]);
    Some(model)
}

#[test]
#[ignore = "a sweep, which CI runs"]
fn a_card_of_16_gb_gets_a_context_for_agents_and_one_of_32_a_third_of_the_experts() {
    let scratch = TempDir::new().unwrap();
    let Some(model) = hollow("fp4-local", &scratch) else { return };
    // The draft head may take a fifth of the cache, which only the larger card can spare.
    for (vram, speculate, min_slots, has_head) in
        [("15GiB", "auto", 1000, false), ("31GiB", "off", 7500, false), ("31GiB", "auto", 6000, true)]
    {
        let flags = ["inspect", "--json", &model, "--vram", vram, "--ram", "96GiB", "--speculate", speculate];
        let plan = &serde_json::from_str::<Value>(&succeed(SINTER, &flags).out).unwrap()["plan"];
        assert!(plan["context_tokens"] == 65536 && plan["expert_slots"].as_u64() >= Some(min_slots), "{plan}");
        assert_eq!(plan["device_bytes"]["draft experts"].is_u64(), has_head, "{plan}");
    }
}

fn binds_and_generates_kernels_with_no_fallback(name: &str, scheme_of_experts: &str) {
    let scratch = TempDir::new().unwrap();
    let Some(model) = hollow(name, &scratch) else { return };
    let report = succeed(SINTER, &["inspect", "--json", "--model", &model, "--vram", "32GiB", "--ram", "192GiB"]).out;
    let report: Value = serde_json::from_str(&report).unwrap();
    let list = |key: &str| report[key].as_array().unwrap().iter();
    let experts = list("groups").find(|group| group["group"] == "experts").unwrap();
    assert_eq!(experts["scheme"].as_str().unwrap().split(' ').next(), Some(scheme_of_experts));
    assert!(list("skipped").all(|skipped| SKIPPED.iter().any(|known| skipped["pattern"] == *known)), "{report}");
    for target in ["sm_86", "sm_89", "sm_90", "sm_120"] {
        // Four layers have one of each kind.
        let outcome =
            succeed(SINTER, &["compile", "--source-only", "--layers", "4", "--model", &model, "--target", target]);
        assert!(!outcome.log.contains("warning"), "{target}: {outcome:?}");
    }
    assert_eq!(report["plan"]["slow_fallbacks"], Value::Array(Vec::new()));
}

macro_rules! checkpoints {
    ($($test:ident: $name:literal, $scheme:literal;)*) => {
        $(#[test]
        #[ignore = "a sweep, which CI runs"]
        fn $test() {
            binds_and_generates_kernels_with_no_fallback($name, $scheme);
        })*
    };
}

checkpoints! {
    fp4_local: "fp4-local", "nvfp4";
    radixark_nvfp4: "radixark-nvfp4", "nvfp4";
    flash_next_nvidia_nvfp4: "flash-next-nvidia-nvfp4", "nvfp4";
    flash_next_fp8: "flash-next-fp8", "fp8_block";
    reap288_mlx: "reap288-mlx", "mlx_affine";
    qwen3_6_nvidia_nvfp4: "qwen3.6-nvidia-nvfp4", "nvfp4";
    qwen3_6_ct_mixed: "qwen3.6-ct-mixed", "nvfp4_compressed_tensors";
    qwen3_6_fp8: "qwen3.6-fp8", "fp8_block";
}
