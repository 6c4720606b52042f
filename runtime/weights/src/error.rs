/// A message that names the file, definition or tensor at fault.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

impl From<sinter_checkpoint::Error> for Error {
    fn from(error: sinter_checkpoint::Error) -> Error {
        Error(error.0)
    }
}

impl From<sinter_ir::Diagnostic> for Error {
    fn from(diagnostic: sinter_ir::Diagnostic) -> Error {
        Error(diagnostic.to_string())
    }
}

impl From<sinter_ir::WeightError> for Error {
    fn from(error: sinter_ir::WeightError) -> Error {
        Error(error.0)
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
