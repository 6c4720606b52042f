//! `sinter launch`: finds or starts a server, and runs a coding agent on it.
//!
//! `probe` asks a port what it serves, `own_server` starts one, and `agents` says how each agent is pointed at it.

mod agents;
mod own_server;
mod probe;
mod proxies;

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Args};
use sinter_engine::IMAGE_ENTRIES;

use self::agents::{AGENTS, Agent, Invocation, Target};
use self::own_server::{OwnServer, end_with_parent};
use self::probe::Probe;
use crate::flags::one_of;
use crate::{Result, serve, signals, terminal};

/// The flags of `serve` that say which server and model to use. The others can only shape a new server.
const FINDING: [&str; 5] = ["positional_model", "model", "host", "port", "api_key"];
const ALSO_SHOWN: [&str; 5] = ["agent", "dry_run", "agent_args", "max_context", "prefix_cache_dir"];
/// An agent's instructions and tools take up to 20,000 tokens, and its reply a quarter of the context.
const USEFUL_CONTEXT_TOKENS: usize = 32_768;
const SHOWN_KEY: &str = "YOUR_KEY";

#[derive(Args)]
#[group(id = "launch")]
// Clap cannot read two lists of words, so further models need `-m`.
#[command(mut_arg("positional_model", |model| model.index(2).action(ArgAction::Set).num_args(1)))]
#[command(mut_arg("positional_model", |model| model.required_unless_present("agent")))]
#[command(mut_args(|flag| {
    let is_shown = FINDING.iter().chain(&ALSO_SHOWN).any(|id| flag.get_id() == id);
    flag.hide(!is_shown).help_heading(None)
}))]
pub struct Flags {
    /// The agent to run, which must be installed
    #[arg(index = 1, value_parser = one_of(AGENTS))]
    agent: &'static Agent,
    /// Print the commands and settings, and run nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    server: serve::Flags,
    /// Passed on to the agent
    #[arg(index = 3, last = true, value_name = "AGENT_ARGS")]
    agent_args: Vec<OsString>,
}

/// The flags of `serve` that the user typed, each with its id and as words again. The key stays off command lines.
fn typed_flags(matches: &ArgMatches) -> Vec<(String, OsString)> {
    let mut words = Vec::new();
    for arg in serve::Flags::augment_args(clap::Command::new("serve")).get_arguments() {
        let id = arg.get_id().as_str();
        if id == "api_key" || matches.value_source(id) != Some(ValueSource::CommandLine) {
            continue;
        }
        for value in matches.get_raw(id).into_iter().flatten() {
            let mut word = OsString::from(format!("--{}", arg.get_long().unwrap_or("model")));
            if arg.get_action().takes_values() {
                word.extend(["=".as_ref(), value]);
            }
            words.push((id.to_owned(), word));
        }
    }
    words
}

fn find_program(agent: &Agent) -> Result<PathBuf> {
    let is_program = |path: &PathBuf| path.metadata().is_ok_and(|f| f.is_file() && f.permissions().mode() & 0o111 != 0);
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&folders).map(|folder| folder.join(agent.program)).find(is_program);
    let Agent { program, package, .. } = agent;
    Ok(found.ok_or(format!("`{program}` is not on the PATH. Install it, as with `npm install -g {package}`"))?)
}

/// Returns the agent's exit status.
pub fn run(flags: Flags, matches: &ArgMatches) -> Result<i32> {
    flags.agent.check_args(&flags.agent_args)?;
    let program = if flags.dry_run { flags.agent.program.into() } else { find_program(flags.agent)? };
    let (server, typed) = (&flags.server, typed_flags(matches));
    let mut probe = Probe::new(&server.host, server.port, server.api_key.clone());
    flags.agent.check_proxy(&probe.url)?;
    let running = if server.port == 0 { None } else { probe.models()? };
    let (mut own, url) = (None, probe.url.clone());
    let target = match running {
        Some(cards) => {
            if let Some((_, word)) = typed.iter().find(|(id, _)| !FINDING.contains(&id.as_str())) {
                let advice = "leave it out, or start a second server with another --port";
                return Err(
                    format!("a server is running at {url}, so {} cannot apply: {advice}", word.display()).into()
                );
            }
            probe.target(&cards, server.serving.model.all())?
        }
        None if server.serving.model.all().is_empty() => {
            let example = format!("sinter launch {} MODEL", flags.agent.program);
            return Err(format!("no server is running at {url}. Name a model to start one, as in `{example}`").into());
        }
        None => {
            let words = Vec::from_iter(["serve".into()].into_iter().chain(typed.iter().map(|flag| flag.1.clone())));
            if !typed.iter().any(|(id, _)| id == "prefix_cache_dir") {
                terminal::note(
                    "To resume conversations after a restart, keep them on disk with --prefix-cache-dir DIR.",
                );
            }
            if flags.dry_run {
                let target = planned_target(server, url)?;
                if server.port == 0 {
                    return Err("--dry-run has to print the server's address, so give a --port other than 0".into());
                }
                let key = server.api_key.as_ref().map_or(String::new(), |_| format!("SINTER_API_KEY={SHOWN_KEY} "));
                let health = shell_words(&[format!("{}/health", target.url).into()]);
                terminal::result(format!("{key}sinter {} &", shell_words(&words)))?;
                terminal::result(format!(
                    "until curl -fs --noproxy '*' {health} >/dev/null || ! kill -0 $!; do sleep 1; done"
                ))?;
                target
            } else {
                // Downloading here shows a bar, which the server's log could not.
                server
                    .serving
                    .model
                    .all()
                    .iter()
                    .try_for_each(|m| server.serving.model.definitions.find(m).map(drop))?;
                let started = own.insert(OwnServer::start(&words, server.api_key.as_deref())?);
                probe = Probe::new(&server.host, started.port, server.api_key.clone());
                probe.is_own = true;
                probe.target(&probe.models()?.ok_or("the server stopped before the agent could start")?, &[])?
            }
        }
    };
    if target.context_tokens < USEFUL_CONTEXT_TOKENS {
        let tokens = target.context_tokens;
        tracing::warn!("a context of {tokens} tokens may not hold an agent's first prompt; serve with -c 64k or more");
    }
    if flags.dry_run {
        let key = target.key.as_ref().map(|_| SHOWN_KEY.into());
        return show(flags.agent.invocation(&Target { key, ..target }, Path::new(".")), &program, &flags.agent_args);
    }
    let folder = tempfile::Builder::new().prefix("sinter-").permissions(PermissionsExt::from_mode(0o700)).tempdir()?;
    let Invocation { variables, args, files } = flags.agent.invocation(&target, folder.path());
    files.iter().try_for_each(|(path, json)| std::fs::write(path, json.to_string()))?;
    let mut agent = Command::new(&program);
    end_with_parent(agent.envs(variables).args(args).args(&flags.agent_args));
    let status =
        signals::run_child(&mut agent).map_err(|error| format!("cannot run {}: {error}", program.display()))?;
    own.map(OwnServer::stop).transpose()?;
    Ok(status.code().unwrap_or(128 + status.signal().unwrap_or(0)))
}

/// What a server would offer, from the model's headers and the memory that is free now.
fn planned_target(server: &serve::Flags, url: String) -> Result<Target> {
    let model = &server.serving.model;
    let source = model.definitions.locate(model.first(), true)?;
    let opened = server.serving.open(&source)?;
    server.text_model(&source)?;
    let plan = sinter_backend::plan(&opened, &server.engine_options())?;
    Ok(Target {
        url,
        key: server.api_key.clone(),
        model: server.names()?.swap_remove(0),
        context_tokens: plan.limits.context_tokens,
        sees_images: IMAGE_ENTRIES.iter().any(|entry| opened.graph.entry(entry).is_some()),
    })
}

fn shell_words(words: &[OsString]) -> String {
    let quote = |word: &OsString| shlex::try_quote(&word.to_string_lossy()).unwrap_or_default().into_owned();
    Vec::from_iter(words.iter().map(quote)).join(" ")
}

/// Prints a script that does what a launch would.
fn show(Invocation { variables, args, files }: Invocation, program: &Path, agent_args: &[OsString]) -> Result<i32> {
    for (path, json) in files {
        terminal::result(format!("cat > {} <<'END'\n{json:#}\nEND", path.display()))?;
    }
    for (name, value) in variables {
        terminal::result(format!("{name}={} \\", shell_words(&[value.into()])))?;
    }
    let words = [program.into()].into_iter().chain(args.into_iter().map(Into::into)).chain(agent_args.iter().cloned());
    terminal::result(shell_words(&Vec::from_iter(words)))?;
    Ok(0)
}
