//! Reads messages from a terminal, with editing, history, and pastes of several lines.

use std::path::PathBuf;

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::{Result, state, terminal};

const HISTORY_MESSAGES: usize = 1000;

pub(crate) struct LineEditor {
    editor: DefaultEditor,
    /// `None` once the file has proved unusable. The editor writes it for its owner's eyes only.
    history: Option<PathBuf>,
}

impl LineEditor {
    pub(crate) fn new() -> Result<LineEditor> {
        // The prompt goes to the terminal itself, so that standard output holds only replies.
        let config = Config::builder().behavior(Behavior::PreferTerm).history_ignore_space(true);
        let mut editor = DefaultEditor::with_config(config.max_history_size(HISTORY_MESSAGES)?.build())?;
        let mut load = || -> Result<PathBuf> {
            let path = state::file("chat_history")?;
            if path.exists() {
                editor.load_history(&path).map_err(|error| format!("{}: {error}", path.display()))?;
            }
            Ok(path)
        };
        let history = load().inspect_err(|error| tracing::warn!("no history is kept: {error}")).ok();
        Ok(LineEditor { editor, history })
    }

    /// Gives `None` at Ctrl-D. Ctrl-C discards what was typed.
    pub(crate) fn read(&mut self) -> Result<Option<String>> {
        let message = loop {
            match self.editor.readline("> ") {
                Ok(message) => break message,
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Interrupted) => terminal::note("Ctrl-D or /exit leaves."),
                Err(ReadlineError::Io(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                    terminal::note("That line is not UTF-8, and was not sent.");
                }
                Err(error) => return Err(format!("cannot read from the terminal: {error}").into()),
            }
        };
        self.editor.add_history_entry(&message)?;
        if let Some(path) = &self.history
            && let Err(error) = self.editor.append_history(path)
        {
            tracing::warn!("no history is kept: {}: {error}", path.display());
            self.history = None;
        }
        Ok(Some(message))
    }
}
