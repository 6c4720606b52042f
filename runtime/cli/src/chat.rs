//! `sinter chat`.

use std::io::{BufRead, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use sinter_chat::{Chat, ChatOptions, ChatPiece};
use sinter_engine::{Engine, Health, SchedulerOptions};
use sinter_progress::Progress;

use crate::flags::{MAX_TOKENS, count};
use crate::line_editor::LineEditor;
use crate::serving::{RecordFlags, ServingFlags};
use crate::terminal::{self, note, printable};
use crate::text::{SamplingFlags, TemplateFlags};
use crate::{Result, signals};

const MAX_LINE_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Conversation")]
pub struct Flags {
    /// Answer this and exit, instead of reading messages from standard input
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// Show this image with the first message; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "text_model_only")]
    image: Vec<PathBuf>,
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The longest reply [default: until the context is full]
    #[arg(long, value_name = "TOKENS", value_parser = count(1, MAX_TOKENS))]
    max_tokens: Option<usize>,
    /// Makes sampling repeatable
    #[arg(long)]
    seed: Option<u64>,
    /// Ask a reasoning model to answer at once
    #[arg(long)]
    no_thinking: bool,
    #[command(flatten)]
    template: TemplateFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    serving: ServingFlags,
    #[command(flatten)]
    record: RecordFlags,
}

pub fn run(flags: Flags) -> Result<()> {
    let Flags { system, max_tokens, seed, .. } = flags;
    let thinking = flags.no_thinking.then_some(false);
    let images = flags.image.iter().map(|path| read_image(path)).collect::<Result<Vec<_>>>()?;
    let source = flags.serving.model.source()?;
    let model = flags.serving.open(&source)?;
    let mut text_model = flags.template.read(&source, flags.serving.model.definitions.models_dir.as_deref())?;
    if !text_model.has_chat_template() {
        return Err(
            format!("{} has no chat template; give one with --chat-template FILE", source.path.display()).into()
        );
    }
    flags.sampling.apply(&mut text_model);
    let executor = sinter_backend::load(&model, &flags.record.options(flags.serving.options(Some(1))))?;
    let speculation = flags.serving.drafts().mode;
    let engine = Engine::start(executor, SchedulerOptions { speculation, ..SchedulerOptions::default() });
    let options = ChatOptions { system, max_tokens, seed, thinking };
    let mut chat = Chat::new(text_model, engine.clone(), options);
    images.into_iter().for_each(|(name, file)| chat.attach(&name, file));
    if let Some(prompt) = flags.prompt {
        return answer(&mut chat, &prompt);
    }
    let is_interactive = std::io::stdin().is_terminal();
    if is_interactive {
        note("Type a message. Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves.");
        chat.stop_when(signals::is_interrupted);
    }
    let mut editor = is_interactive.then(LineEditor::new).transpose()?;
    while let Some(line) = editor.as_mut().map_or_else(read_line, LineEditor::read)? {
        match line.trim() {
            "" => {}
            "/exit" => break,
            "/clear" => chat.clear(),
            message if !is_interactive => answer(&mut chat, message)?,
            message => match signals::noting_interrupts(|| answer(&mut chat, message)) {
                Err(error) if engine.health() == Health::Ready => note(format!("error: {error}")),
                outcome => outcome?,
            },
        }
    }
    Ok(())
}

/// Returns the file's name and bytes. A file that is no image is refused here, before the weights load.
fn read_image(path: &Path) -> Result<(String, Vec<u8>)> {
    let name = path.display().to_string();
    let refuse = |cause| format!("--image {name}: {cause}");
    let file = sinter_media::read_file(path).map_err(refuse)?;
    sinter_media::ImageFile::open(&file).map_err(refuse)?;
    Ok((name, file))
}

fn read_line() -> Result<Option<String>> {
    let mut line = String::new();
    let read = std::io::stdin().lock().take(MAX_LINE_BYTES).read_line(&mut line);
    match read.map_err(|error| format!("cannot read standard input: {error}"))? as u64 {
        0 => Ok(None),
        MAX_LINE_BYTES => Err(format!("a line of input must be shorter than {MAX_LINE_BYTES} bytes").into()),
        _ => Ok(Some(line.trim_start_matches('\u{feff}').into())),
    }
}

/// The reply goes to standard output; its reasoning and its timing go to standard error.
fn answer(chat: &mut Chat, message: &str) -> Result<()> {
    let mut is_reasoning = false;
    let mut reading = Some(Progress::waiting("reading the prompt"));
    let turn = chat.send(message, |piece| {
        reading = None;
        let was_reasoning = std::mem::replace(&mut is_reasoning, matches!(piece, ChatPiece::Reasoning(_)));
        if was_reasoning && !is_reasoning {
            note("\n");
        }
        let (text, out): (_, &mut dyn Write) = match piece {
            ChatPiece::Reasoning(text) => (text, &mut std::io::stderr()),
            ChatPiece::Content(text) => (text, &mut std::io::stdout()),
        };
        out.write_all(printable(text.replace('\r', "")).as_bytes()).and_then(|()| out.flush()).is_ok()
    })?;
    drop(reading);
    terminal::result("")?;
    if signals::is_interrupted() {
        note(format!("[stopped after {} tokens]", turn.completion_tokens));
        return Ok(());
    }
    let first_token = turn.first_token.unwrap_or(turn.total);
    let mut summary = format!(
        "{} prompt tokens ({} cached) in {first_token:.2?}, {} generated",
        turn.prompt_tokens, turn.cached_tokens, turn.completion_tokens
    );
    if turn.completion_tokens > 1 {
        let seconds = turn.total.saturating_sub(first_token).as_secs_f64();
        summary += &format!(" at {:.1} tok/s", (turn.completion_tokens - 1) as f64 / seconds);
    }
    note(format!("[{summary}{}]", if turn.cut_off { ", cut off at the limit" } else { "" }));
    Ok(())
}
