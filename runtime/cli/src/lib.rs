//! The `sinter` and `ir-check` commands.
//!
//! In go flags; results come out on standard output, and the log on standard error. Each command has a file. Read
//! `flags.rs` first, which has the flags that they share, and then `refusals.rs`.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod bench;
mod builtin;
mod cache;
mod chat;
mod check;
mod checkpoint;
mod compare;
mod compile;
mod cpu_kernels;
mod disk_cache;
mod doctor;
mod eval;
mod flags;
mod freetoken;
mod images;
mod inspect;
mod launch;
mod line_editor;
mod other_servers;
mod refusals;
mod serve;
mod serving;
mod signals;
mod speculation;
mod state;
mod terminal;
mod text;
mod tune;

use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, Parser};

use crate::refusals::CommandLine;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A check ran and found a fault.
const FAULT_FOUND: u8 = 1;
/// The command could not do its work. Clap gives the same status to a bad flag.
const FAILED: u8 = 2;

/// Compiles a language model to GPU kernels, and serves it.
#[derive(Parser)]
#[command(name = "sinter", version)]
enum Command {
    /// Serve a model over HTTP, or offer several
    #[command(after_help = "Examples:\n  \
        sinter serve DIR\n  \
        sinter serve DIR --vram-limit 22GiB -c 64k\n  \
        sinter serve DIR OTHER_DIR --unload-after 10m")]
    Serve(serve::Flags),
    /// Run a coding agent on a server, which is started if none is running
    #[command(after_help = "A server that this command starts takes every flag of `sinter serve`.\n\nExamples:\n  \
        sinter launch claude DIR -c 128k\n  \
        sinter launch codex --dry-run\n  \
        sinter launch opencode -- run \"Explain main.rs\"")]
    Launch(launch::Flags),
    /// Talk to a model in the terminal
    #[command(after_help = "Examples:\n  sinter chat DIR --prompt \"Why is the sky blue?\"")]
    Chat(chat::Flags),
    /// Download models from the Hugging Face hub into its cache
    #[command(after_help = "Examples:\n  sinter pull OWNER/NAME OWNER/NAME-GGUF:Q4_K_M")]
    Pull(cache::PullFlags),
    /// List the models in the Hugging Face cache
    #[command(alias = "ls", after_help = "Examples:\n  sinter list")]
    List(cache::ListFlags),
    /// Remove models from the Hugging Face cache
    #[command(after_help = "Examples:\n  sinter rm OWNER/NAME-GGUF:Q4_K_M\n  sinter rm --all OWNER/NAME")]
    Rm(cache::RemoveFlags),
    /// Compile a model's kernels for a GPU, without needing one
    #[command(after_help = "Examples:\n  sinter compile DIR --target sm_86 --dump out/")]
    Compile(compile::Flags),
    /// Time prefill and decoding through the scheduler
    #[command(after_help = "Examples:\n  \
        sinter bench DIR --json\n  \
        sinter bench DIR --profile 8192 --profile-trace step.json")]
    Bench(bench::Flags),
    /// Time a few tilings of a model's decoding on this GPU, and keep the fastest for later starts
    #[command(after_help = "Examples:\n  sinter tune DIR")]
    Tune(tune::Flags),
    /// Show what a checkpoint holds and whether it fits, from its headers
    #[command(after_help = "Examples:\n  sinter inspect DIR --vram 24GiB --ram 96GiB")]
    Inspect(inspect::Flags),
    /// Write a prepared copy of a checkpoint, with checksums and any --quantize applied
    #[command(after_help = "Examples:\n  sinter checkpoint DIR --out PREPARED")]
    Checkpoint(checkpoint::Flags),
    /// Measure what --quantize costs in quality, on a text
    #[command(after_help = "Examples:\n  sinter eval DIR --text sample.txt --quantize dense=SCHEME")]
    Eval(eval::Flags),
    /// Hold a model file to transformers, and name the first value that differs
    #[command(after_help = "Examples:\n  sinter compare --model DIR --models-dir mine --python .venv/bin/python")]
    Compare(compare::Flags),
    /// Print one of the built-in RON files, or list them
    #[command(after_help = "Examples:\n  sinter builtin blocks/transformer.ron")]
    Builtin(builtin::Flags),
    /// Check the driver, memory, PCIe link and disk, and say what to do about each problem
    #[command(after_help = "Examples:\n  sinter doctor --folder ~/models")]
    Doctor(doctor::Flags),
    /// Print a script that completes the flags of sinter and ir-check
    #[command(after_help = "Examples:\n  source <(sinter completions bash)")]
    Completions { shell: clap_complete::Shell },
}

fn exit(run: impl FnOnce() -> Result<bool>) -> ExitCode {
    signals::end_the_process();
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

/// Also gives the flags of the subcommand as they were typed.
fn parse<T: Parser>() -> Result<(T, ArgMatches)> {
    let mut binary = T::command();
    let words = Vec::from_iter(std::env::args_os());
    let named = words.get(1).and_then(|name| binary.find_subcommand(name));
    if let Some(remedy) = other_servers::remedy(named.unwrap_or(&binary), &words) {
        return Err(remedy.into());
    }
    let parsed = binary.try_get_matches_from_mut(words);
    let all = parsed.map_err(|error| freetoken::remedy(&error).unwrap_or_else(|| error.exit()))?;
    let subcommand = all.subcommand().and_then(|(name, matches)| Some((binary.find_subcommand(name)?, matches)));
    let (command, matches) = subcommand.unwrap_or((&binary, &all));
    CommandLine { command, matches }.check()?;
    if let Ok(Some(&threads)) = matches.try_get_one("cpu_threads") {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
    }
    Ok((T::from_arg_matches(&all)?, matches.clone()))
}

/// Each subcommand of `sinter`, and `ir-check`.
pub fn commands() -> Vec<clap::Command> {
    Command::command().get_subcommands().cloned().chain([check::Flags::command()]).collect()
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "sinter", &mut script);
    clap_complete::generate(shell, &mut check::Flags::command(), "ir-check", &mut script);
    Ok(terminal::result(String::from_utf8(script)?)?)
}

fn run((command, matches): (Command, ArgMatches)) -> Result<bool> {
    match command {
        Command::Serve(flags) => serve::run(flags).map(|()| true),
        Command::Launch(flags) => std::process::exit(launch::run(flags, &matches)?),
        Command::Pull(flags) => cache::pull(flags).map(|()| true),
        Command::List(flags) => cache::list(flags).map(|()| true),
        Command::Rm(flags) => cache::remove(flags).map(|()| true),
        Command::Chat(flags) => chat::run(flags).map(|()| true),
        Command::Compile(flags) => compile::run(flags),
        Command::Inspect(flags) => inspect::run(flags),
        Command::Checkpoint(flags) => checkpoint::run(flags).map(|()| true),
        Command::Eval(flags) => eval::run(flags),
        Command::Compare(flags) => compare::run(flags),
        Command::Builtin(flags) => builtin::run(flags).map(|()| true),
        Command::Doctor(flags) => doctor::run(flags),
        Command::Completions { shell } => completions(shell).map(|()| true),
        Command::Tune(flags) => tune::run(flags).map(|()| true),
        Command::Bench(flags) => bench::run(flags).map(|()| true),
    }
}

pub fn sinter() -> ExitCode {
    exit(|| run(parse()?))
}

pub fn ir_check() -> ExitCode {
    exit(|| check::run(parse()?.0))
}
