//! One server with several models, and the commands of the hub's cache.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::server::{Running, serve};
use crate::*;

fn holds_files_of(server: &Running, model: &str) -> bool {
    let (process, model) = (PathBuf::from(format!("/proc/{}", server.0.id())), fs::canonicalize(model).unwrap());
    let mut open = process.join("fd").read_dir().unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    open.any(|file| file.starts_with(&model))
        || fs::read_to_string(process.join("maps")).unwrap().contains(&text(&model))
}

fn request(model: Option<&str>) -> String {
    json!({"model": model, "prompt": [5, 6, 7], "temperature": 0, "max_tokens": 6}).to_string()
}

fn statuses(list: Value) -> Value {
    list["data"].as_array().unwrap().iter().map(|card| card["status"].clone()).collect()
}

#[test]
fn a_request_gets_the_model_that_it_names_and_no_other_is_opened() {
    // The first reads its n-gram table from its files for as long as it is loaded.
    let (first, second) = (golden("flash-next-bf16"), golden("qwen3.6-bf16"));
    let (_alone, alone) = serve(&["serve", &second, "--port", "0", "-c", "128"]);
    let expected = alone("POST /v1/completions", request(Some("any name")))["choices"].take();
    let (server, exchange) = serve(&["serve", &first, &second, "--port", "0", "-c", "128"]);
    let complete = |model| exchange("POST /v1/completions", request(model));
    let before = complete(None);
    assert!(before["model"] == "flash-next-bf16" && before["choices"] != expected, "{before}");
    assert!(holds_files_of(&server, &first));

    let unoffered = golden("relatives/qwen3_5");
    for other in [&*unoffered, "owner/name", "../qwen3.6-bf16", &second] {
        let error = complete(Some(other))["error"].take();
        assert!(error["code"] == "model_not_found" && error.to_string().contains("flash-next-bf16, qwen3.6-bf16"));
    }
    assert_eq!(statuses(exchange("GET /v1/models", String::new())), json!(["loaded", "unloaded"]));
    assert_eq!(complete(Some("qwen3.6-bf16"))["choices"], expected);
    assert!(!holds_files_of(&server, &first));
    assert_eq!(complete(None)["model"], "qwen3.6-bf16");
    assert_eq!(exchange("GET /v1/models/qwen3.6%2Dbf16", String::new())["max_model_len"], 128);
    assert_eq!(complete(Some("flash-next-bf16"))["choices"], before["choices"]);
}

#[test]
fn an_idle_model_is_unloaded_and_comes_back() {
    let model = golden("flash-next-bf16");
    let (server, exchange) = serve(&["serve", &model, "--port", "0", "-c", "128", "--unload-after", "1s"]);
    let before = exchange("POST /v1/completions", request(None));
    let is_gone = (0..600).any(|_| {
        std::thread::sleep(Duration::from_millis(100));
        !holds_files_of(&server, &model)
    });
    assert!(is_gone && statuses(exchange("GET /v1/models", String::new())) == json!(["unloaded"]));
    assert_eq!(exchange("GET /health", String::new())["status"], "ok");
    let after = exchange("POST /v1/completions", request(Some("any name")));
    assert!(before["choices"].is_array() && after["choices"] == before["choices"], "{after}");
}

#[test]
fn faults_of_any_offered_model_stop_the_start() {
    let model = golden("qwen3.6-bf16");
    let start = |more: &[&str], words| fail(SINTER, &[&["serve", "--port", "0", &model], more].concat(), words);
    start(&["/absent"], "no such folder");
    start(&[&model], "two models are named qwen3.6-bf16");
    start(&[&model, "--served-model-name", "a"], "once for each model");
    let dense = golden("relatives/qwen3_5");
    start(
        &[&dense, "--device", "emulator", "--moe-cache-size", "3"],
        "qwen3_5: --moe-cache-size sizes the expert cache",
    );
    start(&["--unload-after", "soon"], "give a time such as");
    start(&["--unload-after", "1h", "--device", "emulator", "--record-routing", "unwritten.npy"], "stays loaded");
}

#[test]
fn a_cached_model_is_found_listed_and_removed() {
    let cache = tempfile::tempdir().unwrap();
    let (root, snapshot) = (cache.path().join("models--a--b"), cache.path().join("models--a--b/snapshots/c0"));
    [&snapshot, &root.join("refs")].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    fs::write(root.join("refs/main"), "c0").unwrap();
    let copy = |entry: fs::DirEntry| fs::copy(entry.path(), snapshot.join(entry.file_name())).unwrap();
    let bytes: u64 = fs::read_dir(golden("qwen3.6-bf16")).unwrap().flatten().map(copy).sum();
    let run = |args: &[&str]| {
        let output = command(SINTER, args).env("HF_HUB_CACHE", cache.path()).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert_eq!(run(&["pull", "a/b"]).trim(), text(&snapshot));
    let listed = json!({"models": [{"id": "a/b", "bytes": bytes, "holds": "safetensors", "path": snapshot}]});
    assert_eq!(run(&["list", "--json"]).trim(), listed.to_string());
    assert!(run(&["rm", "a/c"]).contains("sinter list") && run(&["list"]).starts_with("a/b  "));
    assert!(run(&["rm", "a/b"]).starts_with("removed a/b") && !root.exists());
    assert!(run(&["list"]).contains("sinter pull"));
}
