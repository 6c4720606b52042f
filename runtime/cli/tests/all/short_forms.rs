//! The model as a word of its own, short flags, sizes, and what users of other servers type.

use serde_json::Value;

use crate::*;

#[test]
fn every_way_to_name_the_model_and_its_context_gives_one_plan() {
    let model = golden("qwen3.6-bf16");
    let plan = |words: &[&str]| {
        let out = succeed(SINTER, &[&["inspect", "--json", "--device", "cpu"], words].concat()).out;
        serde_json::from_str::<Value>(&out).unwrap()["plan"].take()
    };
    let long = plan(&["--model", &model, "--max-context", "2048"]);
    assert_eq!(long["context_tokens"], 2048);
    assert_eq!(plan(&[&model, "-c", "2k"]), long);
    assert_eq!(plan(&["-c2K", "-m", &model]), long);
    for size in ["k", "1.5k", "2kb", "0k", "17m", "18014398509481985k", "２k"] {
        fail(SINTER, &["inspect", &model, "-c", size], "1..=16777216");
    }
    fail(SINTER, &["inspect"], "MODEL");
    fail(SINTER, &["inspect", &model, &model], "unexpected");
    fail(SINTER, &["inspect", "-m", &model, "-m", &model], "multiple times");
    fail(SINTER, &["inspect", &model, "-m", &model], "cannot be used with");
    fail(SINTER, &["chat", "granite"], "sinter list");
    fail(IR_CHECK, &[&model, "--scheme", "bf16"], "cannot be used with a checkpoint");
    fail(IR_CHECK, &[&model, "--device", "emulator", "--layer-split", "2,2"], "one count for each GPU");
}

#[test]
fn a_flag_of_another_server_gets_the_name_of_ours() {
    for (line, remedy) in [
        ("serve x --ctx-size 4096", "use --max-context"),
        ("serve x --max_model_len=4096", "use --max-context"),
        ("serve x -np 2", "use --max-running-requests"),
        ("serve x -ctk q8_0", "use --kv-cache-dtype"),
        ("serve x -n 5", "use --max-output-tokens"),
        ("chat x -n 5", "use --max-tokens"),
        ("serve -hf owner/name", "OWNER/NAME:Q4_K_M"),
        ("serve x --mlock", "--pin-limit"),
        ("serve x --no-mmap", "--ram-limit"),
        ("serve x --seed 1", "its own `seed`"),
        ("serve x --disable-log-requests", "leave it out"),
        ("chat x -cnv", "leave it out"),
        ("chat x --repeat-penalty 1.1", "use --repetition-penalty"),
        ("serve x -c 0", "one that fits"),
        ("serve x --top-k=-1", "0 switches it off"),
        ("run x", "sinter chat MODEL"),
        ("serve x -md draft.gguf", "--speculate"),
        ("launch codex x --port 0 -ngl 99", "--vram-limit"),
        ("bench x --gpu-memory-utilization 0.9", "use --memory-ratio"),
        ("chat --prompt=-ngl -- -ngl", "no such folder"),
    ] {
        fail(SINTER, &Vec::from_iter(line.split(' ')), remedy);
    }
    fail(IR_CHECK, &["x", "--threads", "2"], "use --cpu-threads");
}
