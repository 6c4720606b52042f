//! Remembers which GGUF files a commit has on the hub, so that a tag means the same model without the hub.

use std::fs;
use std::path::{Path, PathBuf};

use super::client::Listing;
use crate::gguf::is_gguf;

/// The note lies among the cache's other notes on files that a snapshot lacks, which go when the snapshot does.
fn path(snapshot: &Path) -> Option<PathBuf> {
    Some(snapshot.parent()?.with_file_name(".no_exist").join(snapshot.file_name()?).join(".gguf-files"))
}

/// A name to a line. It is empty for a snapshot that another client made.
pub(super) fn read(snapshot: &Path) -> String {
    path(snapshot).and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default()
}

/// A cache that cannot be written to still serves its models.
pub(super) fn write(snapshot: &Path, listing: &Listing) {
    let names = Vec::from_iter(listing.files.iter().map(|file| &*file.name).filter(|name| is_gguf(name))).join("\n");
    if let Some(path) = path(snapshot).filter(|_| read(snapshot) != names) {
        _ = super::snapshot::replace(&path, |draft| fs::write(draft, &names));
    }
}
