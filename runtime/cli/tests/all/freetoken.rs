//! What FreeToken's users type.

use serde_json::json;

use crate::server::serve;
use crate::*;

#[test]
fn freetokens_command_line_serves_until_its_table_vanishes_and_then_again() {
    let (source, copy) = (golden("flash-next-bf16"), tempfile::tempdir().unwrap());
    let write = |whole: bool| {
        for entry in std::fs::read_dir(&source).unwrap().map(Result::unwrap) {
            let bytes = if whole { std::fs::read(entry.path()).unwrap() } else { Vec::new() };
            std::fs::write(copy.path().join(entry.file_name()), bytes).unwrap();
        }
    };
    let flags = "--moe-strategy offload --moe-cache-auto --max-running-requests 1 --kv-reserve-tokens 131072 \
                 --moe-prefill-hit-d2d --host 127.0.0.1 --served-model-name NAME --enable-cache-report \
                 --port 0 --device emulator --max-context 128";
    for backend in ["pinned", "disk"] {
        write(true);
        let folder = crate::text(copy.path());
        let args = ["serve", "--model", &folder, "--ple-backend", backend].into_iter().chain(flags.split_whitespace());
        let (_server, exchange) = serve(&args.collect::<Vec<_>>());
        let complete = |first: u32| {
            let request = json!({ "model": "NAME", "prompt": [first, 6, 7], "temperature": 0, "max_tokens": 2 });
            exchange("POST /v1/completions", request.to_string())
        };
        let before = complete(5);
        write(false);
        let during = complete(9);
        assert_eq!(during.get("error").is_some(), backend == "disk", "{during}");
        write(true);
        assert!(before["choices"][0]["text"].is_string() && complete(5)["choices"] == before["choices"], "{before}");
    }
}

#[test]
fn remaining_flags_are_accepted_and_a_naive_cache_reuses_nothing() {
    let flags = "--port 0 --moe-backend cpu --num-tokens 256 --max-seq-len-override 256 \
                 --moe-cpu-threads 1 --expert-load parallel --embed-weights host --max-prefill-length 16 \
                 --max-output-tokens 8 --sampling-defaults model --enable-special-token-ckpt --dtype auto \
                 --tool-call-parser hermes --reasoning-parser qwen3 --text-model-only --cors-origins *";
    let model = golden("qwen3.6-bf16");
    for (cache, reuses) in [("radix", true), ("naive", false)] {
        let args = ["serve", "--model-path", &model, "--cache-type", cache].into_iter().chain(flags.split_whitespace());
        let (_server, exchange) = serve(&args.collect::<Vec<_>>());
        let request = json!({ "prompt": Vec::from_iter(5..105), "max_tokens": 1 }).to_string();
        let [_, again] = [(); 2].map(|()| exchange("POST /v1/completions", request.clone()));
        assert_eq!(again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 0, reuses, "{again}");
    }
}

#[test]
fn a_parser_that_the_template_does_not_call_for_is_refused() {
    let model = golden("qwen3.6-bf16");
    for (flag, fitting) in [("--tool-call-parser", "one of hermes"), ("--reasoning-parser", "qwen3, auto")] {
        fail(SINTER, &["serve", "--port", "0", "--model", &model, flag, "mistral"], fitting);
    }
}

#[test]
fn what_sinter_lacks_is_refused_with_its_remedy() {
    for (line, remedy) in [
        ("ctl stats", "/metrics"),
        ("shell", "sinter chat"),
        ("daemon", "systemd"),
        ("bench bw", "sinter doctor"),
        ("serve --model x --moe-cpu-layers 0,1", "--moe-strategy hybrid"),
        ("serve --model x --moe-cpu-layers=auto", "--moe-strategy hybrid"),
        ("serve --model x --hf-overrides {}", "config.json"),
        ("serve --model x --sampling-defaults none", "each request"),
        ("serve --model x --reasoning-parser off", "/v1/completions"),
        ("serve --model x --expert-load serial", "--cpu-threads"),
        ("serve --model x --dtype float16", "bfloat16"),
    ] {
        fail(SINTER, &Vec::from_iter(line.split(' ')), remedy);
    }
}
