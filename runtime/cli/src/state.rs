//! The folder for what the user typed and what servers logged, which no other user may read.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use crate::Result;

/// Creates the folder if need be, and gives the path of the file `name` in it.
pub(crate) fn file(name: &str) -> Result<PathBuf> {
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let root = chosen.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let folder = root.ok_or("there is no home folder; set XDG_STATE_HOME")?.join("sinter");
    let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    created.map_err(|error| format!("cannot create {}: {error}; set XDG_STATE_HOME", folder.display()))?;
    Ok(folder.join(name))
}
