//! Why a request to the hub failed, and whether trying again may help.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use crate::error::Error;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// The connection could not be made, or broke off.
    #[error("{0}")]
    Silent(String),
    #[error("{cause}")]
    Busy { cause: String, retry_after: Option<Duration> },
    #[error("{0}")]
    Final(String),
    /// The hub works, but what it holds is not one model that can be run.
    #[error("{0}")]
    Unusable(#[from] Error),
}

pub(super) type Fetched<T> = Result<T, Failure>;

impl Failure {
    pub fn disk(path: &Path, cause: std::io::Error) -> Failure {
        let advice = match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                ". Make room, as with `sinter list` and `sinter rm`, and run again to resume; or set HF_HUB_CACHE to a \
                 folder on another disk"
            }
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem | ErrorKind::NotADirectory => {
                ". Set HF_HUB_CACHE to a folder that you can write to"
            }
            _ => "",
        };
        Failure::Final(format!("{}: {cause}{advice}", path.display()))
    }

    pub fn may_pass(&self) -> bool {
        matches!(self, Failure::Silent(_) | Failure::Busy { .. })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_or_unwritable_cache_comes_with_its_remedy() {
        let message = |path: &str| Failure::disk(Path::new(path), std::fs::write(path, "a").unwrap_err()).to_string();
        assert!(message("/dev/full").contains("Make room, as with `sinter list`"));
        assert!(message("/dev/full/blob").contains("Set HF_HUB_CACHE"));
    }
}
