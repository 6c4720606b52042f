//! `sinter eval`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use sinter_chat::TextModel;
use sinter_engine::EngineOptions;
use sinter_tools::reports::quality::{as_json, table};
use sinter_tools::{Quality, Reference};
use sinter_weights::Requantization;

use crate::flags::{EngineFlags, MAX_TOKENS, ModelFlags, count};
use crate::{Result, terminal};

/// No more of the text is read than this many bytes for each token that is wanted.
const BYTES_PER_TOKEN: usize = 64;

#[derive(clap::Args)]
#[command(next_help_heading = "Comparison")]
pub struct Flags {
    /// A UTF-8 text like those that the model will see
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Compare --model with this checkpoint, such as the one that it was quantised from
    #[arg(long, value_name = "PATH|HUB_ID")]
    reference: Option<String>,
    /// Use no more of the text than this
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = count(2, MAX_TOKENS))]
    max_tokens: usize,
    /// Start again with no context after this many tokens
    #[arg(long, value_name = "TOKENS", default_value_t = 1024, value_parser = count(1, MAX_TOKENS))]
    window: usize,
    /// Fail if the mean KL divergence is above this
    #[arg(long, value_name = "NATS", default_value_t = 0.02, value_parser = threshold)]
    max_kl: f64,
    /// Judge each GROUP=SCHEME on its own, rather than all together
    #[arg(long)]
    each: bool,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

fn threshold(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|nats: &f64| nats.is_finite() && *nats >= 0.0).ok_or("give a number from 0 up")
}

/// The start of a file, with no byte-order mark and with plain line ends.
fn read_start(path: &Path, max_bytes: usize) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(max_bytes as u64).read_to_end(&mut bytes));
    read.map_err(|error| format!("{}: {error}", path.display()))?;
    let valid_bytes = match str::from_utf8(&bytes) {
        Ok(text) => text.len(),
        Err(error) if error.error_len().is_none() && bytes.len() == max_bytes => error.valid_up_to(),
        Err(error) => return Err(format!("{}: this is not UTF-8 text: {error}", path.display()).into()),
    };
    Ok(str::from_utf8(&bytes[..valid_bytes])?.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// Returns false if a choice is past the threshold.
pub fn run(mut flags: Flags) -> Result<bool> {
    let changes = std::mem::take(&mut flags.model.definitions.quantize);
    if changes.is_empty() && flags.reference.is_none() {
        return Err("there is nothing to compare: give --quantize GROUP=SCHEME, or --reference MODEL".into());
    }
    let text = read_start(&flags.text, flags.max_tokens * BYTES_PER_TOKEN)?;
    let source = flags.model.source()?;
    let stored = flags.model.definitions.open(&source)?;
    let is_split = flags.each && !changes.is_empty();
    let choices: Vec<&[Requantization]> = if is_split { changes.chunks(1).collect() } else { vec![&changes] };
    let models_dir = flags.model.definitions.models_dir.as_deref();
    let candidates =
        choices.iter().map(|choice| Ok(stored.requantized(choice, models_dir)?)).collect::<Result<Vec<_>>>()?;
    let mut tokens = TextModel::read(&source.files, models_dir)?.encode(&text)?;
    let original = match &flags.reference {
        Some(name) => {
            let source = flags.model.definitions.find(name)?;
            if TextModel::read(&source.files, models_dir)?.encode(&text)? != tokens {
                return Err(format!("{name} and {} split the text into different tokens", flags.model.first()).into());
            }
            flags.model.definitions.open(&source)?
        }
        None => stored,
    };
    tokens.truncate(flags.max_tokens);
    if tokens.len() < 2 {
        return Err(format!("{}: the text must have at least two tokens", flags.text.display()).into());
    }

    let window = flags.window.min(tokens.len());
    let mut options = EngineOptions { sequences: 1, ..flags.engine.options() };
    if *options.context_tokens.get_or_insert(window) < window {
        return Err(format!("a window of {window} tokens does not fit --max-context: lower --window").into());
    }
    let reference = Reference::record(&mut *sinter_backend::load(&original, &options)?, &tokens, window)?;
    let mut rows = Vec::new();
    for (choice, model) in choices.iter().zip(candidates) {
        let name = Vec::from_iter(choice.iter().map(|change| format!("{}={}", change.group, change.scheme))).join(",");
        let name = if name.is_empty() { flags.model.name() } else { name };
        tracing::info!("judging {name}");
        rows.push((name, reference.judge(&mut *sinter_backend::load(&model, &options)?)?));
    }
    let passes = |quality: &Quality| quality.mean_kl <= flags.max_kl;
    terminal::result(if flags.json {
        as_json(&rows, flags.max_kl, passes)
    } else {
        table(&rows, flags.max_kl, passes)
    })?;
    Ok(rows.iter().all(|(_, quality)| passes(quality)))
}
