//! The files of the prefix cache on disk.
//!
//! `entry` names and encodes one file, and `folder` keeps them all within their limit. What is saved, and when, is
//! decided in `scheduler/persistence.rs`.

pub(crate) mod entry;
mod folder;

pub use folder::CacheFolder;

/// Where an engine keeps prefixes from one run to the next.
#[derive(Clone)]
pub struct DiskCache {
    pub folder: CacheFolder,
    /// A text that differs whenever the weights or the graph do.
    pub model_identity: String,
}
