//! Every flag is honoured or refused on every device. A new flag fails here until it has a row in `DECISIONS`.

use std::collections::BTreeSet;

use serde_json::Value;

use self::Decision::*;
use crate::*;

#[derive(Clone, Copy, PartialEq)]
enum Decision {
    /// The command acts on it before or after the executor runs, so the device makes no difference.
    Anywhere,
    /// It changes the memory plan.
    Planned,
    /// It is accepted, and either acts on something other than the memory plan or asks for what is done anyway.
    Accepted,
    Refused,
}

/// Each row has flags with sample values, the decision on the CPU, and that on a GPU or the emulator.
const DECISIONS: &[(&[&str], Decision, Decision)] = &[
    (&["--model", "--graph", "--models-dir", "--dummy-weight", "--device", "--json", "--seed"], Anywhere, Anywhere),
    (&["--host", "--port", "--served-model-name", "--api-key", "--cors-origins"], Anywhere, Anywhere),
    (&["--allowed-media-domains", "--allowed-local-media-path", "--max-output-tokens"], Anywhere, Anywhere),
    (&["--chat-template", "--log-requests", "--min-p", "--presence-penalty"], Anywhere, Anywhere),
    (&["--frequency-penalty", "--repetition-penalty"], Anywhere, Anywhere),
    (&["--thinking-budget", "--default-chat-template-kwargs", "--max-queued-requests"], Anywhere, Anywhere),
    (
        &["--prefix-cache-mib", "--cache-type", "--enable-cache-report", "--enable-special-token-ckpt"],
        Anywhere,
        Anywhere,
    ),
    (&["--prefix-cache-dir", "--prefix-cache-size"], Anywhere, Anywhere),
    (&["--expert-load", "--sampling-defaults", "--tool-call-parser", "--reasoning-parser"], Anywhere, Anywhere),
    (&["--prompt", "--image", "--system", "--max-tokens", "--temperature", "--top-k", "--top-p"], Anywhere, Anywhere),
    (
        &["--no-thinking", "--speculate", "--draft-vocabulary", "--draft-scheme", "--text-model-only"],
        Anywhere,
        Anywhere,
    ),
    (&["--dump", "--multiprocessors", "--source-only", "--out", "--shard-gib", "--folder"], Anywhere, Anywhere),
    (&["--columns", "--runs", "--context-sweep", "--assumed-tokens", "--pcie-limit", "--verify"], Anywhere, Anywhere),
    (&["--unload-after", "--dry-run", "--all"], Anywhere, Anywhere),
    (&["--text", "--window", "--max-kl", "--each", "--reference"], Anywhere, Anywhere),
    (&["--python", "--record", "--recording", "--tolerance"], Anywhere, Anywhere),
    (&["--tokens", "--decode-steps", "--sampled-rows", "--scheme"], Anywhere, Anywhere),
    (&["--layers 3", "--quantize head=nvfp4", "--prefill-chunk 16", "--max-context 192"], Planned, Planned),
    (&["--num-tokens 192", "--kv-reserve-tokens 65600", "--max-running-requests 1"], Planned, Planned),
    (&["--ram-limit 64KiB", "--ram 64KiB"], Planned, Accepted),
    (&["--ple-backend pinned"], Planned, Planned),
    (&["--cpu-threads 1", "--tensor-parallel-size 1", "--kv-cache-dtype auto", "--dtype auto"], Accepted, Accepted),
    (&["--cpu-isa portable", "--cpu-activations f32"], Accepted, Accepted),
    (&["--cpu-kernels", "--streams"], Anywhere, Anywhere),
    (&["--image-min-tokens 2", "--image-max-tokens 8"], Accepted, Accepted),
    (&["--embed-weights host", "--moe-strategy cpu"], Accepted, Planned),
    (&["--gpu 0,1", "--vram-limit 64KiB", "--memory-ratio 0.0001", "--kv-cache-dtype fp8"], Refused, Planned),
    (&["--moe-strategy offload", "--moe-strategy hybrid", "--moe-cache-size 4"], Refused, Planned),
    (&["--moe-cache-rate 0.5", "--moe-cache-mem 64KiB", "--layer-split 9"], Refused, Planned),
    (&["--moe-strategy fused", "--moe-cache-auto", "--moe-prefill-hit-d2d", "--pin-limit 1GiB"], Refused, Accepted),
    (&["--persistent-kernel on"], Refused, Accepted),
    (&["--persistent-kernel off"], Accepted, Accepted),
    (&["--embed-weights gpu", "--kv-cache-dtype bf16", "--dtype bfloat16", "--no-pass split_k"], Refused, Accepted),
    (&["--target sm_86", "--vram 1GiB", "--record-routing r.npy", "--routing-trace r.npy"], Refused, Accepted),
    (&["--profile", "--profile-trace p.json --profile", "--agents 2 --routing-trace r.npy"], Refused, Accepted),
];

fn decisions() -> impl Iterator<Item = (Vec<&'static str>, Decision, Decision)> {
    DECISIONS.iter().flat_map(|&(lines, cpu, gpu)| lines.iter().map(move |line| (line.split(' ').collect(), cpu, gpu)))
}

fn flags_of(command: &clap::Command) -> BTreeSet<String> {
    command.get_arguments().filter_map(|arg| Some(format!("--{}", arg.get_long()?))).collect()
}

#[test]
fn every_flag_has_a_decision() {
    let mut all = BTreeSet::from_iter(sinter_cli::commands().iter().flat_map(flags_of));
    // `checkpoint` takes the other name of `--moe-strategy`, and runs on no device.
    all.remove("--moe-backend");
    let decided = BTreeSet::from_iter(decisions().map(|(words, ..)| words[0].to_owned()));
    assert_eq!(Vec::from_iter(all.symmetric_difference(&decided)), Vec::<&String>::new(), "see DECISIONS");
}

#[test]
fn the_cpu_refuses_what_needs_a_gpu_in_every_command_before_it_opens_the_model() {
    for command in sinter_cli::commands().iter().filter(|command| flags_of(command).contains("--device")) {
        let (binary, start) = match command.get_name() {
            "ir-check" => (IR_CHECK, vec![]),
            "eval" => (SINTER, vec!["eval", "--text", "/absent", "--quantize", "head=bf16"]),
            "launch" => (SINTER, vec!["launch", "codex", "--port", "0", "--dry-run"]),
            // It refuses the CPU whatever its flags.
            "tune" => continue,
            name => (SINTER, vec![name]),
        };
        let has = flags_of(command);
        for (words, on_cpu, _) in decisions().filter(|(words, cpu, _)| *cpu != Anywhere && has.contains(words[0])) {
            let args = [&start[..], &["--model", "/absent"], &words].concat();
            let on = |device| [&args[..], &["--device", device]].concat();
            if on_cpu != Refused {
                assert!(!fail(binary, &on("cpu"), "").log.contains("needs a GPU"), "{args:?}");
                continue;
            }
            fail(binary, &on("cpu"), "needs a GPU, but --device is cpu");
            let falls_back = !["--gpu", "--vram"].contains(&words[0]);
            fail(binary, &on("auto"), if falls_back { "needs a GPU, but this machine has no GPU" } else { "absent" });
        }
    }
}

fn plan(device: &str, words: &[&str]) -> Value {
    let model = golden("flash-next-bf16");
    let start = ["inspect", "--json", "--model", &model, "--text-model-only", "--speculate", "off"];
    let outcome = run_with_input(SINTER, &[&start[..], &Vec::from_iter(device.split(' ')), words].concat(), "");
    serde_json::from_str::<Value>(&outcome.out).unwrap_or_else(|_| panic!("{words:?}: {outcome:?}"))["plan"].take()
}

#[test]
fn flags_that_size_memory_change_the_plan_on_every_device() {
    for device in ["--device auto", "--device emulator", "--device cuda --vram 1GiB"] {
        let default = plan(device, &[]);
        assert!(default.is_object(), "{device}");
        for (words, on_cpu, on_gpu) in decisions() {
            if (if device == "--device auto" { on_cpu } else { on_gpu }) == Planned {
                assert_ne!(plan(device, &words), default, "{device} {words:?}");
            }
        }
    }
}

#[test]
fn the_cpu_sizes_its_kv_cache_as_asked() {
    let tokens = |flags: &str| {
        let plan = plan("--device cpu --max-running-requests 2", &Vec::from_iter(flags.split(' ')));
        ["context_tokens", "capacity_tokens"].map(|key| plan[key].as_u64().unwrap())
    };
    assert_eq!(tokens("--num-tokens 100"), [100, 128]);
    assert_eq!(tokens("--num-tokens 256 --max-context 64"), [64, 256]);
    assert_eq!(tokens("--kv-reserve-tokens 128")[0], 128);
    assert_eq!(tokens("--kv-reserve-tokens 640000 --max-context 64"), [64, 640_000]);

    let bytes =
        |plan: Value| -> u64 { plan["host_bytes"].as_object().unwrap().values().filter_map(Value::as_u64).sum() };
    let limit = bytes(plan("--device cpu", &["--num-tokens", "512"]));
    assert!(bytes(plan("--device cpu", &["--ram-limit", &limit.to_string()])) <= limit);
    let model = golden("flash-next-bf16");
    fail(SINTER, &["chat", "--model", &model, "--ram-limit", "64KiB"], "raise --ram-limit");
}

#[test]
fn sizes_take_binary_and_decimal_units() {
    let model = golden("qwen3.6-bf16");
    for (size, shown) in [("7168", "7.0 KiB"), ("2k", "2.0 KiB"), ("1.5GiB", "1.5 GiB"), ("3 MB", "2.9 MiB")] {
        let outcome = run_with_input(SINTER, &["inspect", "--model", &model, "--ram", size], "");
        assert!(outcome.out.contains(&format!("{shown} of host memory")), "{outcome:?}");
    }
    for size in ["", "0", "-1G", "GiB", "1GiBs", "1é", "inf", "9999T"] {
        fail(SINTER, &["inspect", "--model", &model, &format!("--ram={size}")], "give a size such as");
    }
}

#[test]
fn flags_that_contradict_each_other_are_refused() {
    let (model, sample) = (golden("qwen3.6-bf16"), golden("sample.txt"));
    for (line, words) in [
        ("chat --num-tokens 64 --max-context 65", "a context of 65 tokens does not fit --num-tokens 64"),
        ("chat --num-tokens 64 --kv-reserve-tokens 65", "does not fit --num-tokens 64"),
        ("chat --speculate off --draft-scheme stored", "needs the draft head"),
        ("compile --target sm_86 --draft-vocabulary 2000", "needs the draft head"),
        ("chat --text-model-only --image-max-tokens 4", "cannot be used with"),
        ("serve --text-model-only --allowed-local-media-path .", "cannot be used with"),
        ("bench --image-max-tokens 4", "only --image loads"),
        ("bench --context-sweep --runs 2", "run once"),
        ("bench --context-sweep --speculate auto", "only while columns"),
        ("bench --speculate 2 --image 8x8", "times rounds"),
        ("bench --speculate 2 --device emulator --profile 64", "128 tokens only"),
        ("eval --quantize head=bf16 --text TEXT --window 16 --max-context 8", "lower --window"),
    ] {
        let args = line.split(' ').map(|word| if word == "TEXT" { &sample } else { word });
        fail(SINTER, &Vec::from_iter(args.chain(["--model", &model])), words);
    }
    fail(IR_CHECK, &["graph.ron", "--quantize", "dense=bf16"], "cannot be used with");
    let dense = golden("relatives/qwen3_5");
    fail(IR_CHECK, &["--model", &dense, "--device", "emulator", "--moe-cache-size", "4"], "has no experts");
}
