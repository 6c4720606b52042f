use std::fmt::Display;
use std::path::Path;

/// A message that names the file, tensor or address at fault.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

impl Error {
    pub(crate) fn at(path: &Path, cause: impl Display) -> Error {
        Error(format!("{}: {cause}", path.display()))
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
