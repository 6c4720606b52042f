//! `sinter builtin`, for authors who have the binary but not the repository.

use crate::{Result, terminal};

#[derive(clap::Args)]
pub struct Flags {
    /// Its path under models/ [default: list them all]
    path: Option<String>,
}

pub fn run(flags: Flags) -> Result<()> {
    let Some(path) = flags.path else {
        return Ok(sinter_models::FILES.iter().try_for_each(|(path, _)| terminal::result(path))?);
    };
    let found = sinter_models::FILES.iter().find(|file| file.0 == path.trim_start_matches("models/"));
    let (_, text) = found.ok_or(format!("there is no built-in file {path}; `sinter builtin` lists them"))?;
    Ok(terminal::result(text.trim_end())?)
}
