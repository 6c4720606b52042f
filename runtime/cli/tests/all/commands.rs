use serde_json::{Value, json};

use crate::server::serve;
use crate::*;

#[test]
fn chat_answers_a_prompt_and_says_why_it_is_on_the_cpu() {
    let model = golden("flash-next-fp4-local");
    let args =
        ["chat", "--model", &model, "--prompt", "Hello", "--max-tokens", "12", "--no-thinking", "--temperature", "1"];
    let reply = |seed| succeed(SINTER, &[&args[..], &["--seed", seed]].concat());
    let first = reply("1");
    assert!(
        first.log.contains("running on the CPU, as there is no GPU") && first.log.contains("12 generated"),
        "{first:?}"
    );
    assert!(reply("1").out == first.out && reply("2").out != first.out);
}

#[test]
fn chat_keeps_the_conversation_until_it_is_cleared() {
    let args = ["chat", "--model", &golden("qwen3.6-bf16"), "--max-tokens", "2"];
    let outcome = run_with_input(SINTER, &args, "\u{feff}Hello\r\n\nHello\n/clear\nHello\n/exit\nHello\n");
    let prompt_tokens = |line: &str| line.split_once(" prompt tokens")?.0.rsplit('[').next()?.parse::<usize>().ok();
    let turns: Vec<usize> = outcome.log.lines().filter_map(prompt_tokens).collect();
    assert!(outcome.status == Some(0) && matches!(turns[..], [a, b, c] if a < b && a == c), "{outcome:?}");
}

#[test]
fn a_context_beyond_the_models_own_is_warned_of() {
    let args = ["chat", &golden("qwen3.6-bf16"), "--prompt", "Hello", "--max-tokens", "1", "-c"];
    let warns = |context| succeed(SINTER, &[&args[..], &[context]].concat()).log.contains("was trained for");
    assert!(warns("512k") && !warns("64"));
}

#[test]
fn serve_announces_itself_and_gives_the_golden_reply() {
    let model = golden("flash-next-fp4-local");
    let args = ["serve", "--model", &model, "--port", "0", "--max-context", "200", "--prefill-chunk", "7"];
    let (_server, exchange) = serve(&args);
    let listed = &exchange("GET /v1/models", String::new())["data"][0];
    assert_eq!((&listed["id"], &listed["max_model_len"]), (&json!("flash-next-fp4-local"), &json!(200)));
    let expected: Value = serde_json::from_slice(&std::fs::read(format!("{model}/expected.json")).unwrap()).unwrap();
    let request = json!({ "prompt": expected["input_ids"], "temperature": 0, "max_tokens": 50 });
    let choice = &exchange("POST /v1/completions", request.to_string())["choices"][0];
    assert_eq!((&choice["text"], &choice["finish_reason"]), (&expected["greedy_text"], &json!("stop")));
}

#[test]
fn bench_prints_the_chosen_columns_as_one_object() {
    let model = golden("qwen3.6-bf16");
    let flags =
        ["--dummy-weight", "--layers", "1", "--max-context", "512", "--max-running-requests", "2", "--runs", "1"];
    let args = [&["bench", "--model", &model, "--json", "--columns", "decode,ttft,prefill"], &flags[..]].concat();
    let report: Value = serde_json::from_str(&succeed(SINTER, &args).out).unwrap();
    let figure = |key: &str| report[key].as_f64().unwrap();
    let share = figure("decode_1") * figure("bytes_per_token") / (figure("bandwidth_gb_s") * 1e9);
    assert!(figure("ttft_128_ms") > 0.0 && (figure("bandwidth_share") / share - 1.0).abs() < 1e-9);
    assert_eq!((report.get("prefill_8k"), report.get("decode_2")), (Some(&Value::Null), None));
}

#[test]
fn bench_counts_distinct_experts_and_sweeps_the_context() {
    let model = golden("qwen3.6-bf16");
    let bench = |flags: &str| {
        let mut args = vec!["bench", "--model", &model, "--json", "--dummy-weight", "--layers", "1"];
        args.extend(flags.split(' '));
        serde_json::from_str::<Value>(&succeed(SINTER, &args).out).unwrap()
    };
    let distinct = |streams| {
        let report = bench(&format!("--columns streams --runs 1 --max-context 512 --max-running-requests {streams}"));
        report["distinct_experts"].as_f64().unwrap()
    };
    // A token of this model takes 4 experts.
    assert_eq!(distinct(1), 4.0);
    assert!((4.1..=12.0).contains(&distinct(3)));
    let sweep = &bench("--context-sweep --max-context 200")["context_sweep"];
    assert_eq!((&sweep[0]["tokens"], &sweep[1]), (&Value::from(200), &Value::Null));
    assert!(["prefill", "prefill_at_end", "decode"].iter().all(|key| sweep[0][key].as_f64().unwrap() > 0.0));
}

#[test]
fn compile_dumps_plans_and_kernels_and_counts_launches() {
    let (folder, model) = (tempfile::tempdir().unwrap(), golden("flash-next-fp4-local"));
    let launches = |flags: &[&str]| {
        let outcome =
            succeed(SINTER, &[&["compile", "--model", &model, "--target", "sm_86", "--source-only"], flags].concat());
        assert!(outcome.out.contains("bytes per token: "));
        let count = outcome.out.lines().find_map(|line| line.strip_prefix("launches per decode step: "));
        count.unwrap().parse::<usize>().unwrap()
    };
    let all_passes = launches(&["--dump", &text(folder.path())]);
    assert!(launches(&["--layers", "2"]) < all_passes && all_passes < launches(&["--no-pass", "merge_projections"]));
    let names = |path: &Path| Vec::from_iter(path.read_dir().unwrap().map(|entry| text(&entry.unwrap().path())));
    let within_schedule = [sinter_lowering::DEPENDENT_LAUNCH, sinter_lowering::ONE_WAVE, sinter_lowering::TUNED_TILES];
    let passes = sinter_lowering::optional_passes().into_iter().filter(|pass| !within_schedule.contains(pass));
    for pass in passes.chain(["schedule", "launches"]) {
        assert!(names(folder.path()).iter().any(|name| name.contains(pass)), "no dump after {pass}");
    }
    assert!(names(&folder.path().join("kernels")).iter().any(|name| name.ends_with(".cu")));
}

#[test]
fn compile_reports_what_the_assembler_used_even_if_its_cache_is_full() {
    if let Err(why) = sinter_device::Nvrtc::find() {
        let required = std::env::var("SINTER_REQUIRE").unwrap_or_default();
        assert!(!required.split(',').any(|name| name == "nvrtc"), "nvrtc is required: {why}");
        return eprintln!("skipped for want of nvrtc: {why}");
    }
    let (cache, model) = (tempfile::tempdir().unwrap(), golden("qwen3.6-bf16"));
    let without_room = r#"trap '' XFSZ; ulimit -f 0; SINTER_CACHE_DIR=$0 exec "$@""#;
    let compile = [SINTER, "compile", &model, "--layers", "1", "--text-model-only", "--target", "sm_86"];
    let outcome = succeed("sh", &[&["-c", without_room, &text(cache.path())], &compile[..]].concat());
    assert_eq!(outcome.log.matches("Free some space, or set SINTER_CACHE_DIR").count(), 1, "{outcome:?}");
    let registers = |line: &str| line.split_whitespace().nth(1)?.parse::<u32>().ok();
    assert!(
        outcome.out.lines().nth(1).and_then(registers).is_some_and(|used| (1..=255).contains(&used)),
        "{outcome:?}"
    );
}

#[test]
fn tune_times_each_shape_and_keeps_what_it_prints() {
    let (cache, model) = (tempfile::tempdir().unwrap(), golden("qwen3.6-bf16"));
    let mut tune = command(SINTER, &["tune", &model, "--layers", "1", "--device", "emulator"]);
    let output = tune.env("SINTER_CACHE_DIR", cache.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let file = cache.path().join("tuning").read_dir().unwrap().next().unwrap().unwrap().path();
    let kept: Value = serde_json::from_slice(&sinter_device::read_cached(&file).unwrap()).unwrap();
    let (report, persistent, kept) =
        (String::from_utf8(output.stdout).unwrap(), &kept["persistent"], &kept["by_shape"]);
    let is_kept = persistent.as_object().unwrap().values().next().unwrap() == true;
    assert!(report.contains(&format!("is {}kept: a step takes", if is_kept { "" } else { "not " })), "{report}");
    let rows = Vec::from_iter(report.lines().filter(|line| line.contains("batch ")));
    assert!(rows.len() > 2 && rows.len() == kept.as_object().unwrap().len(), "{report}");
    for (shape, variant) in kept.as_object().unwrap() {
        let end = format!("{:<14}{shape}", variant.as_str().unwrap().replace('_', " "));
        assert!(rows.iter().any(|row| row.ends_with(&end)), "{end} in {report}");
    }
    fail(SINTER, &["tune", &model], "this would run on the CPU");
}

#[test]
fn check_passes_a_model_past_its_block_budget() {
    let outcome = succeed(IR_CHECK, &["--model", &golden("flash-next-fp4-local"), "--dummy-weight"]);
    assert!(outcome.out.contains("layers.3.") && outcome.out.contains("\npassed"), "{outcome:?}");
    assert!(outcome.log.contains("checking 96 tokens"), "{}", outcome.log);
}

#[test]
fn check_takes_a_file_and_a_scheme() {
    let folder = tempfile::tempdir().unwrap();
    let file = text(&folder.path().join("small.ron"));
    std::fs::write(&file, SMALL_GRAPH).unwrap();
    for flags in [&[][..], &["--scheme", "nvfp4"], &["--device", "emulator", "--tokens", "9"]] {
        assert!(succeed(IR_CHECK, &[&[file.as_str()], flags].concat()).out.contains("\npassed"));
    }
    fail(IR_CHECK, &[&file, "--scheme", "int1"], "these fit: ");
}

#[test]
fn definitions_are_replaced_without_a_rebuild() {
    let (folder, model) = (tempfile::tempdir().unwrap(), golden("qwen3.6-bf16"));
    let original = std::fs::read_to_string(repository().join("models/qwen3_5_moe.ron")).unwrap();
    let file = folder.path().join("qwen3_5_moe.ron");
    std::fs::write(&file, original.replace("\"logits\"", "\"renamed\"")).unwrap();
    for flag in [["--graph", &text(&file)], ["--models-dir", &text(folder.path())]] {
        assert!(
            succeed(IR_CHECK, &[&["--model", &model, "--tokens", "3"], &flag[..]].concat()).out.contains("renamed")
        );
    }
}

#[test]
fn check_exits_with_1_and_names_a_broken_kernel() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    let (file, compiler) = (folder.path().join("small.ron"), folder.path().join("compiler"));
    std::fs::write(&file, SMALL_GRAPH).unwrap();
    std::fs::write(&compiler, "#!/bin/sh\nsed -i.whole s/tanhf/sinf/g batch.cpp && exec c++ \"$@\"\n").unwrap();
    std::fs::set_permissions(&compiler, std::fs::Permissions::from_mode(0o755)).unwrap();
    let mut check = command(IR_CHECK, &[&text(&file), "--device", "emulator", "--tokens", "9"]);
    let output = check.env("CXX", compiler).env("SINTER_CACHE_DIR", folder.path()).output().unwrap();
    let names_it = String::from_utf8_lossy(&output.stdout).contains("FAILED: the first difference is in logits");
    assert!(output.status.code() == Some(1) && names_it, "{output:?}");
}

#[test]
fn bench_replays_a_trace_beside_a_profile_and_takes_the_peers_flags() {
    let (folder, model) = (tempfile::tempdir().unwrap(), golden("qwen3.6-bf16"));
    let (path, header) = (folder.path().join("t.npy"), "{'descr': '<u2', 'fortran_order': False, 'shape': (2, 1, 4)}");
    let ids = [0, 1, 12, 13, 4, 5, 6, 7].map(u16::to_le_bytes);
    let file = [&b"\x93NUMPY\x01\x00"[..], &[header.len() as u8, 0], header.as_bytes(), ids.as_flattened()];
    std::fs::write(&path, file.concat()).unwrap();
    let flags = "--layers 1 --device emulator --runs 1 --profile 8 --max-running-requests 1 --moe-backend offload \
                 --moe-cache-auto --moe-prefill-hit-d2d --kv-reserve-tokens 256 --vram-limit 1GiB --memory-ratio 0.9";
    let path = text(&path);
    let events = text(&folder.path().join("profile.json"));
    let mut args = vec!["bench", "--model", &model, "--routing-trace", &path, "--profile-trace", &events];
    args.extend(flags.split(' '));
    let outcome = succeed(SINTER, &args);
    assert!(outcome.out.contains("replay_route") && outcome.out.contains("100.0 %"), "{outcome:?}");
    assert!(outcome.log.contains("context 256"), "{outcome:?}");
    let trace: Value = serde_json::from_slice(&std::fs::read(&events).unwrap()).unwrap();
    let is_logits = |event: &&Value| event["ph"] == "X" && event["name"] == "logits.linear" && event["dur"].is_f64();
    assert_eq!(trace["traceEvents"].as_array().unwrap().iter().filter(is_logits).count(), 1);
}

#[test]
fn built_in_files_can_be_read_without_the_repository() {
    assert!(succeed(SINTER, &["builtin"]).out.lines().any(|path| path == "blocks/rope.ron"));
    assert_eq!(
        succeed(SINTER, &["builtin", "blocks/rope.ron"]).out,
        include_str!("../../../../models/blocks/rope.ron")
    );
    fail(SINTER, &["builtin", "absent.ron"], "lists them");
}
