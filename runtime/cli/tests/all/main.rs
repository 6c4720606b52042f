//! The two binaries, run as a user runs them.

mod checkpoints;
mod commands;
mod errors;
mod first_steps;
mod flags;
mod freetoken;
mod full_size;
mod images;
mod launch;
mod long_work;
mod machines;
mod manual;
mod server;
mod several_models;
mod short_forms;
mod worked_examples;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const SINTER: &str = env!("CARGO_BIN_EXE_sinter");
const IR_CHECK: &str = env!("CARGO_BIN_EXE_ir-check");

const SMALL_GRAPH: &str = r#"Model(version: 1, main: {
    "x": Gather(index: "token", at: "embedding", table: "[20, 64]"),
    "h": Linear(x: "x", at: "hidden", out: "[64]"),
    "logits": Linear(x: "tanh(h)", at: "head", out: "[20]"),
})"#;

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn golden(name: &str) -> String {
    text(&repository().join("tests/golden").join(name))
}

fn text(path: &Path) -> String {
    path.to_str().unwrap().into()
}

/// It sees no GPU and no hub.
fn command(binary: &str, args: &[&str]) -> Command {
    let mut command = Command::new(binary);
    command.args(args).env("HF_HUB_OFFLINE", "1").env("CUDA_VISIBLE_DEVICES", "").env_remove("SINTER_API_KEY");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
struct Outcome {
    status: Option<i32>,
    out: String,
    log: String,
}

fn run_with_input(binary: &str, args: &[&str], input: &str) -> Outcome {
    let mut child = command(binary, args).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome { status: output.status.code(), out, log }
}

#[track_caller]
fn succeed(binary: &str, args: &[&str]) -> Outcome {
    let outcome = run_with_input(binary, args, "");
    assert_eq!(outcome.status, Some(0), "{outcome:?}");
    outcome
}

#[track_caller]
fn fail(binary: &str, args: &[&str], words: &str) -> Outcome {
    let outcome = run_with_input(binary, args, "");
    assert!(outcome.status == Some(2) && outcome.log.contains(words) && outcome.out.is_empty(), "{outcome:?}");
    outcome
}
