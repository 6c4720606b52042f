//! Writes results and the log. Text from a model or a file never reaches the terminal as control codes.

use std::fmt::{Debug, Display, Write as _};
use std::io::Write;
use std::time::Instant;

use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

pub fn printable(text: impl Display) -> String {
    let mut shown = String::new();
    for character in text.to_string().chars() {
        match character {
            '\n' | '\t' => shown.push(character),
            _ if character.is_control() => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    shown
}

/// Writes a line to standard output. A reader that has left, such as `head`, is no error.
pub fn result(text: impl Display) -> std::io::Result<()> {
    match sinter_progress::above(|| writeln!(std::io::stdout(), "{}", printable(text))) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// Writes a line to standard error, if it is still there.
pub fn note(text: impl Display) {
    let _ = sinter_progress::above(|| std::io::stderr().write_all((printable(text) + "\n").as_bytes()));
}

/// One line for each event of Sinter's own crates, after the seconds since the start.
struct Log(Instant);

pub fn start_log() {
    let _ = tracing::subscriber::set_global_default(Log(Instant::now()));
    sinter_progress::show();
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO && metadata.target().starts_with("sinter")
    }

    fn event(&self, event: &Event) {
        let mut line = format!("[{:8.2}]", self.0.elapsed().as_secs_f64());
        line += match *event.metadata().level() {
            Level::ERROR => " error:",
            Level::WARN => " warning:",
            _ => "",
        };
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        note(line);
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
