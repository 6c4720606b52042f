use std::net::TcpListener;

use crate::*;

fn copy_of_golden() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(golden("qwen3.6-bf16")).unwrap().map(Result::unwrap) {
        std::fs::write(folder.path().join(entry.file_name()), std::fs::read(entry.path()).unwrap()).unwrap();
    }
    folder
}

fn fail_everywhere(model: &str, words: &str) {
    for command in [&["serve", "--port", "0"][..], &["chat"], &["bench"], &["compile", "--target", "sm_90"]] {
        fail(SINTER, &[command, &["--model", model]].concat(), words);
    }
    fail(IR_CHECK, &["--model", model], words);
}

#[test]
fn missing_and_damaged_files_are_named() {
    let folder = copy_of_golden();
    let (model, shard) = (text(folder.path()), "model-00002-of-00003.safetensors");
    fail_everywhere(&format!("{model}/absent"), "absent");
    std::fs::write(folder.path().join("tokenizer.json"), "{").unwrap();
    fail(SINTER, &["chat", "--model", &model], "tokenizer.json");
    let bytes = std::fs::read(folder.path().join(shard)).unwrap();
    std::fs::write(folder.path().join(shard), &bytes[..bytes.len() / 2]).unwrap();
    fail_everywhere(&model, shard);
}

#[test]
fn unknown_model_type_is_named() {
    let folder = copy_of_golden();
    std::fs::write(folder.path().join("config.json"), r#"{"model_type": "abacus"}"#).unwrap();
    fail_everywhere(&text(folder.path()), "abacus");
}

#[test]
fn template_faults_are_named_before_weights_load() {
    let folder = copy_of_golden();
    let model = text(folder.path());
    let serve = ["serve", "--port", "0", "--model", &model, "--default-chat-template-kwargs", "[1"];
    fail(SINTER, &serve, "no JSON object");
    std::fs::write(folder.path().join("tokenizer_config.json"), "{}").unwrap();
    fail(SINTER, &["chat", "--model", &model], "has no chat template");
}

#[test]
fn control_codes_do_not_reach_the_terminal() {
    let outcome = fail(SINTER, &["chat", "--model", "/absent/\u{1b}[2J"], "absent");
    assert!(!outcome.log.contains('\u{1b}'));
}

#[test]
fn bad_flags_are_named() {
    let model = golden("qwen3.6-bf16");
    let cases = [
        ["--device", "tpu"],
        ["--prefill-chunk", "0"],
        ["--max-context", "99999999999"],
        ["--moe-strategy", "elsewhere"],
        ["--moe-cache-size", "0"],
        ["--ple-backend", "tape"],
        ["--no-pass", "everything"],
        ["--layers", "0"],
    ];
    for flag in cases {
        fail(SINTER, &[&["chat", "--model", &model], &flag[..]].concat(), flag[0]);
    }
    fail(SINTER, &["serve", &model, "--prefix-cache-dir", "absent", "--prefix-cache-size", "32"], "with its unit");
    fail(SINTER, &["serve", "--model", &model, "--max-running-requests", "65"], "1..=64");
    fail(SINTER, &["compile", "--model", &model, "--target", "sm_50"], "sm_86");
    fail(SINTER, &["chat", "--model", &model, "--target", "sm_86", "--device", "emulator"], "--device is not a GPU");
    fail(SINTER, &["chat", "--model", &model, "--prompt", "Hello", "--temperature=-1"], "temperature");
    fail(SINTER, &["chat", "--model", &model, "--prompt", "Hello", "--max-context", "4"], "context");
    fail(SINTER, &["bench", "--model", &model, "--profile"], "--device cuda");
    fail(SINTER, &["chat", "--model", &model, "--record-routing", "absent/trace.npy"], "only generated kernels");
    fail(IR_CHECK, &[], "FILE.ron");
    fail(IR_CHECK, &["graph.ron", "--model", &model], "--model");
}

#[test]
fn asking_for_an_absent_gpu_never_falls_back() {
    let outcome = fail(SINTER, &["chat", "--model", &golden("qwen3.6-bf16"), "--device", "cuda"], "cannot use the GPU");
    assert!(!outcome.log.contains("CPU:"));
}

#[test]
fn tensor_parallelism_and_bad_layer_splits_are_refused() {
    let model = golden("qwen3.6-bf16");
    let cases: [(&[&str], &str); 10] = [
        (&["--tp-size", "2"], "no tensor parallelism"),
        (&["--tensor-parallel-size", "4"], "--gpu 0,1"),
        (&["--tp-size", "1", "--gpu", "0,1"], "cannot use the GPU"),
        (&["--gpu", "first"], "give an index"),
        (&["--gpu", "0", "--device", "cpu"], "--device is cpu"),
        (&["--layer-split", "2,2", "--device", "emulator"], "one count for each GPU"),
        (&["--gpu", "0,1", "--layer-split", "4,0"], "--layer-split"),
        (&["--gpu", "0,1", "--layer-split", "2,3", "--device", "emulator"], "adds up to 5 layers, but the model has 4"),
        (&["--gpu", "0,1,2,3,4", "--device", "emulator"], "each needs a layer"),
        (&["--gpu", "0,1", "--record-routing", "unwritten.npy"], "one GPU only"),
    ];
    for (flags, words) in cases {
        fail(SINTER, &[&["chat", "--model", &model], flags].concat(), words);
    }
    fail(SINTER, &["inspect", "--model", &model, "--gpu", "0,2", "--vram", "1G,1G"], "no size for GPU 2");
    let plan = succeed(SINTER, &["inspect", "--model", &model, "--vram", "1G,1G", "--layer-split", "1,3"]).out;
    assert!(plan.contains("layers 0-0 on GPU 0") && plan.contains("layers 1-3 on GPU 1"), "{plan}");
}

#[test]
fn taken_port_fails_before_the_weights_load() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port().to_string();
    let outcome = fail(SINTER, &["serve", "--model", &golden("qwen3.6-bf16"), "--port", &port], &port);
    assert!(!outcome.log.contains("CPU:") && outcome.log.contains("give --port"));
}

#[test]
fn mistake_in_a_graph_points_at_its_line() {
    let folder = tempfile::tempdir().unwrap();
    let file = text(&folder.path().join("small.ron"));
    fail(IR_CHECK, &[&file], "small.ron");
    std::fs::write(&file, SMALL_GRAPH.replace("tanh(h)", "tanh(hh)")).unwrap();
    fail(IR_CHECK, &[&file], "small.ron:4:");
}

#[test]
fn unwritable_dump_folder_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let args = [
        "compile",
        "--model",
        &golden("qwen3.6-bf16"),
        "--target",
        "sm_86",
        "--source-only",
        "--dump",
        &text(file.path()),
    ];
    fail(SINTER, &args, "cannot write");
}

#[test]
fn a_fixed_depth_needs_a_complete_head_and_auto_does_without() {
    let model = golden("qwen3.6-bf16");
    let bench =
        |more: &[&'static str]| [&["bench", "--device", "cpu", "--runs", "1", "--model", &model], more].concat();
    fail(SINTER, &bench(&["--speculate", "3"]), "needs a complete draft head: cannot bind matrix \"mtp.fc\"");
    fail(SINTER, &bench(&["--speculate", "8"]), "a number of drafts up to 7");
    fail(SINTER, &bench(&["--assumed-tokens", "2"]), "needs --speculate N");
    fail(SINTER, &bench(&["--speculate", "3", "--columns", "decode"]), "times rounds");
    assert!(succeed(SINTER, &bench(&["--speculate", "auto", "--columns", "ttft"])).log.contains("not speculating"));
}
