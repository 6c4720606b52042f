//! The `sinter` and `ir-check` commands.
//!
//! In go flags; results come out on standard output, and the log on standard error. Each command has a file, and
//! `flags.rs`, which to read first, has what they share.

mod bench;
mod chat;
mod check;
mod checkpoint;
mod compile;
mod eval;
mod flags;
mod images;
mod inspect;
mod perfetto;
mod serve;
mod speculation;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A check ran and found a fault.
const FAULT_FOUND: u8 = 1;
/// The command could not do its work. Clap gives the same status to a bad flag.
const FAILED: u8 = 2;

/// Compiles a language model to GPU kernels, and serves it.
#[derive(Parser)]
#[command(name = "sinter", version)]
enum Command {
    /// Serve a model over HTTP
    Serve(serve::Flags),
    /// Talk to a model in the terminal
    Chat(chat::Flags),
    /// Compile a model's kernels for a GPU, without needing one
    Compile(compile::Flags),
    /// Time prefill and decoding through the scheduler
    Bench(bench::Flags),
    /// Show what a checkpoint holds and whether it fits, from its headers
    Inspect(inspect::Flags),
    /// Write a prepared copy of a checkpoint, with checksums and any --quantize applied
    Checkpoint(checkpoint::Flags),
    /// Measure what --quantize costs in quality, on a text
    Eval(eval::Flags),
}

fn exit(run: impl FnOnce() -> Result<bool>) -> ExitCode {
    terminal::start_log();
    match run() {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(FAULT_FOUND),
        Err(error) => {
            terminal::note(format_args!("error: {error}"));
            ExitCode::from(FAILED)
        }
    }
}

pub fn sinter() -> ExitCode {
    exit(|| match Command::parse() {
        Command::Serve(flags) => serve::run(flags).map(|()| true),
        Command::Chat(flags) => chat::run(flags).map(|()| true),
        Command::Compile(flags) => compile::run(flags),
        Command::Inspect(flags) => inspect::run(flags),
        Command::Checkpoint(flags) => checkpoint::run(flags).map(|()| true),
        Command::Eval(flags) => eval::run(flags),
        Command::Bench(flags) => bench::run(flags).map(|()| true),
    })
}

pub fn ir_check() -> ExitCode {
    exit(|| check::run(check::Flags::parse()))
}
