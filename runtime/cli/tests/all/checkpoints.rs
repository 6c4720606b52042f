//! `inspect`, `checkpoint`, `eval` and `--quantize`.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::*;

fn inspect(model: &str, more: &[&str]) -> (Option<i32>, Value) {
    let outcome = run_with_input(SINTER, &[&["inspect", "--json", "--model", model], more].concat(), "");
    (outcome.status, serde_json::from_str(&outcome.out).unwrap_or_else(|_| panic!("{outcome:?}")))
}

fn group<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["groups"].as_array().unwrap().iter().find(|group| group["group"] == name).unwrap()
}

#[test]
fn inspect_lists_groups_and_plans_for_the_machine_described() {
    let model = golden("flash-next-fp4-local");
    let (status, report) = inspect(&model, &["--vram", "1GiB", "--ram", "1GiB"]);
    assert_eq!((status, &report["error"]), (Some(0), &Value::Null));
    let experts = group(&report, "experts");
    // Four layers of twelve experts, each with three matrices of 64 x 128 codes, their scales and a global.
    assert_eq!((&experts["scheme"], &experts["bytes"]), (&"nvfp4 (e2m1)".into(), &(144 * (4096 + 512 + 4)).into()));
    assert_eq!(report["architecture"]["delta_rule_layers"], 3);
    assert!(report["skipped"].as_array().unwrap().iter().any(|skipped| skipped["pattern"] == "*.input_scale"));

    let weight_bytes = |report: &Value| report["plan"]["device_bytes"]["dense weights"].as_u64().unwrap();
    let (_, smaller) = inspect(&model, &["--vram", "1GiB", "--quantize", "dense=nvfp4"]);
    assert!(weight_bytes(&smaller) < weight_bytes(&report));

    let table = succeed(SINTER, &["inspect", "--model", &model]).out;
    assert!(["Architecture: qwen4_exp", "mxfp8 (e4m3)", "Plan for the CPU"].iter().all(|part| table.contains(part)));
    for (flags, remedy) in [(["--vram", "1MiB"], "--device cpu"), (["--ram", "1MiB"], "--max-context")] {
        let (status, report) = inspect(&model, &flags);
        let error = report["error"].as_str().unwrap();
        assert!(status == Some(1) && error.contains("needs") && error.contains(remedy), "{error}");
    }
}

#[test]
fn a_prepared_checkpoint_answers_as_its_source_does() {
    let (source, scratch) = (golden("flash-next-fp4-local"), TempDir::new().unwrap());
    let (out, moved) = (text(&scratch.path().join("out")), text(&scratch.path().join("déplacé là")));
    let flags = ["--shard-gib", "0.001", "--dtype", "bfloat16", "--moe-backend", "offload", "--quantize", "head=mxfp8"];
    succeed(SINTER, &[&["checkpoint", "--model", &source, "--out", &out][..], &flags].concat());
    fail(SINTER, &["checkpoint", "--model", &source, "--out", &out], "not empty");
    fs::rename(&out, &moved).unwrap();

    let (_, report) = inspect(&moved, &["--verify"]);
    assert_eq!((&report["prepared"], &group(&report, "head")["scheme"]), (&true.into(), &"mxfp8 (e4m3)".into()));
    let reply = |model: &str| {
        let args = ["chat", "--model", model, "--quantize", "head=mxfp8", "--temperature", "0", "--max-tokens", "12"];
        let outcome = run_with_input(SINTER, &args, "Where does the river go?\n");
        assert!(outcome.status == Some(0) && outcome.out.trim().len() > 4, "{outcome:?}");
        outcome.out
    };
    assert_eq!(reply(&moved), reply(&source));

    let shard = Path::new(&moved).join("sinter-00001.weights");
    fs::write(&shard, vec![0; fs::metadata(&shard).unwrap().len() as usize]).unwrap();
    fail(SINTER, &["inspect", "--verify", "--model", &moved], "checksum");
}

#[test]
fn eval_ranks_choices_and_fails_past_its_threshold() {
    let (model, scratch) = (golden("qwen3.6-bf16"), TempDir::new().unwrap());
    let (file, story) = (text(&scratch.path().join("text.txt")), "The river runs past the café.\n".repeat(8));
    let eval = |quantize: &str, contents: &[u8]| {
        fs::write(&file, contents).unwrap();
        let args = ["eval", "--json", "--each", "--window", "70", "--model", &model, "--text", &file];
        run_with_input(SINTER, &[&args[..], &["--quantize", quantize]].concat(), "")
    };
    let outcome = eval("dense=f32,head=mxfp8,dense=nvfp4", story.as_bytes());
    let report: Value = serde_json::from_str(&outcome.out).unwrap();
    let [exact, fine, coarse] = [0, 1, 2].map(|at| &report["choices"][at]);
    let kl = |choice: &Value| choice["mean_kl"].as_f64().unwrap();
    assert!(kl(exact).abs() < 1e-6 && 1e-5 < kl(fine) && kl(fine) < kl(coarse), "{report}");
    assert!(exact["top1_agreement"] == 1.0 && coarse["top1_agreement"].as_f64() < Some(1.0), "{report}");
    assert_eq!((outcome.status, &exact["passed"], &coarse["passed"]), (Some(1), &true.into(), &false.into()));

    let prepared = text(&scratch.path().join("prepared"));
    succeed(SINTER, &["checkpoint", "--model", &model, "--out", &prepared, "--quantize", "head=mxfp8"]);
    let args = ["eval", "--json", "--window", "70", "--model", &prepared, "--reference", &model, "--text", &file];
    let beside: Value = serde_json::from_str(&succeed(SINTER, &args).out).unwrap();
    assert_eq!(kl(&beside["choices"][0]), kl(fine));

    let plain = eval("head=mxfp8", story.as_bytes());
    let from_windows = eval("head=mxfp8", format!("\u{feff}{}", story.replace('\n', "\r\n")).as_bytes());
    assert_eq!((plain.status, &plain.out), (Some(0), &from_windows.out));
    for (quantize, contents, complaint) in [
        ("head=bf16", &b"caf\xe9 au lait"[..], "not UTF-8"),
        ("head=bf16", b"", "two tokens"),
        ("tail=bf16", b"a b", "groups"),
    ] {
        let outcome = eval(quantize, contents);
        assert!(outcome.status == Some(2) && outcome.log.contains(complaint), "{outcome:?}");
    }
}

#[test]
fn a_prepared_checkpoint_carries_the_users_chat_formats() {
    let scratch = TempDir::new().unwrap();
    let (models, out) = (scratch.path().join("models"), text(&scratch.path().join("out")));
    let format = fs::read_to_string(repository().join("models/chat/json.ron")).unwrap();
    fs::create_dir_all(models.join("chat")).unwrap();
    fs::write(models.join("chat/json.ron"), format.replace("hermes", "my_parser")).unwrap();
    succeed(SINTER, &["checkpoint", &golden("qwen3.6-bf16"), "--models-dir", &text(&models), "--out", &out]);
    fail(SINTER, &["serve", &out, "--port", "0", "--tool-call-parser", "unknown"], "my_parser");
}

#[test]
fn a_config_in_utf16_is_refused_as_such() {
    let scratch = TempDir::new().unwrap();
    let config = Vec::from_iter("\u{feff}{}".encode_utf16().flat_map(u16::to_le_bytes));
    fs::write(scratch.path().join("config.json"), config).unwrap();
    fail(SINTER, &["inspect", &text(scratch.path())], "config.json: it is in UTF-16");
}
