//! The cache's folder: which files it holds, and which give way when it is full.
//!
//! There is no index on disk that a crash could spoil. A file takes its name once it is whole, and its modification
//! time is its last use.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use super::entry::{self, FORMAT_VERSION, HEADER_BYTES, Kind, Name};
use crate::EngineError;

const UNFINISHED: &str = "unfinished";

#[derive(Default)]
struct Index {
    /// Each file's size and last use.
    files: BTreeMap<Name, (u64, SystemTime)>,
    /// The order of eviction. A page is of no use without those before it, so the last of a prefix goes first.
    order: BTreeSet<(SystemTime, Reverse<usize>, Name)>,
    bytes: u64,
}

impl Index {
    fn insert(&mut self, name: Name, bytes: u64, used: SystemTime) {
        self.remove(name);
        self.files.insert(name, (bytes, used));
        self.order.insert((used, Reverse(name.tokens), name));
        self.bytes += bytes;
    }

    fn remove(&mut self, name: Name) {
        if let Some((bytes, used)) = self.files.remove(&name) {
            self.order.remove(&(used, Reverse(name.tokens), name));
            self.bytes -= bytes;
        }
    }
}

/// A handle on the folder, which is locked against other servers until the last handle goes.
#[derive(Clone)]
pub struct CacheFolder {
    path: PathBuf,
    max_bytes: u64,
    index: Arc<Mutex<Index>>,
    _lock: Arc<File>,
}

impl CacheFolder {
    /// Opens or makes the cache's own subfolder of `dir`. Nothing else in `dir` is touched, and no entry goes
    /// before an engine starts.
    pub fn open(dir: &Path, max_bytes: u64) -> Result<CacheFolder, EngineError> {
        let path = dir.join(format!("prefixes-v{FORMAT_VERSION}"));
        let opened = lock_privately(&path).and_then(|lock| Ok((lock, list(&path)?)));
        let (lock, index) = opened.map_err(|cause| {
            EngineError(format!("cannot keep prefixes in {}: {cause}. Name another --prefix-cache-dir", path.display()))
        })?;
        Ok(CacheFolder { path, max_bytes, index: Arc::new(Mutex::new(index)), _lock: Arc::new(lock) })
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn file(&self, name: Name) -> PathBuf {
        self.path.join(name.to_string())
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn max_bytes(&self) -> u64 {
        self.max_bytes
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.index().bytes
    }

    pub(crate) fn contains(&self, name: Name) -> bool {
        self.index().files.contains_key(&name)
    }

    /// The lengths up to `tokens` at which some prefix ends, longest first.
    pub(crate) fn end_lengths(&self, tokens: usize) -> Vec<usize> {
        let end = |tokens, byte| Name { kind: Kind::End, tokens, digest: [byte; 32] };
        let index = self.index();
        let ends = index.files.range(end(0, 0)..=end(tokens, u8::MAX));
        let mut lengths = Vec::from_iter(ends.rev().map(|(name, _)| name.tokens));
        lengths.dedup();
        lengths
    }

    /// The most recently used files, up to `bytes` of them, with each prefix's pages in order.
    pub(crate) fn newest(&self, mut bytes: u64) -> Vec<PathBuf> {
        let index = self.index();
        let fits = |name: &Name| bytes.checked_sub(index.files[name].0).map(|left| bytes = left).is_some();
        index.order.iter().rev().map(|&(.., name)| name).take_while(fits).map(|name| self.file(name)).collect()
    }

    /// A file that is missing or damaged is forgotten.
    pub(crate) fn read(&self, name: Name, part_bytes: &[usize]) -> Option<Vec<Vec<u8>>> {
        let parts = entry::read(&self.file(name), name, part_bytes);
        if let Err(cause) = &parts {
            tracing::warn!("{} cannot be read, so its tokens are computed again: {cause}", self.file(name).display());
            self.remove(name);
        }
        parts.ok()
    }

    /// Adds a file, in place of the least recently used if need be. Only one thread may write at a time.
    pub(crate) fn write(&self, name: Name, parts: &[Vec<u8>], used: SystemTime) -> io::Result<()> {
        let bytes = (HEADER_BYTES + parts.iter().map(Vec::len).sum::<usize>()) as u64;
        self.shrink_to(self.max_bytes.saturating_sub(bytes));
        let unfinished = self.path.join(UNFINISHED);
        let written = entry::write(&unfinished, name, parts).and_then(|file| file.set_modified(used));
        let outcome = written.and_then(|()| fs::rename(&unfinished, self.file(name)));
        match &outcome {
            Ok(()) => self.index().insert(name, bytes, used),
            Err(cause) => {
                _ = fs::remove_file(unfinished);
                // The user's other programs need the space more than a cache does.
                if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
                    self.shrink_to(self.bytes() / 4 * 3);
                }
            }
        }
        // It is not made again, as whoever deleted it wanted the conversations forgotten.
        let deleted = || io::Error::other("the folder has been deleted, and only a restart makes it again");
        outcome.map_err(|cause| if cause.kind() == io::ErrorKind::NotFound { deleted() } else { cause })
    }

    /// Records a use of those of the files that exist.
    pub(crate) fn touch(&self, names: impl IntoIterator<Item = Name>, used: SystemTime) {
        for name in names {
            let mut index = self.index();
            let Some(&(bytes, _)) = index.files.get(&name).filter(|(_, before)| *before < used) else { continue };
            index.insert(name, bytes, used);
            drop(index);
            // A file that someone has deleted must be saved again.
            if File::open(self.file(name)).and_then(|file| file.set_modified(used)).is_err() {
                self.remove(name);
            }
        }
    }

    fn remove(&self, name: Name) {
        self.index().remove(name);
        _ = fs::remove_file(self.file(name));
    }

    pub(crate) fn shrink_to(&self, bytes: u64) {
        let oldest = || {
            let index = self.index();
            index.order.first().filter(|_| index.bytes > bytes).map(|&(.., name)| name)
        };
        std::iter::from_fn(oldest).for_each(|name| self.remove(name));
    }
}

fn lock_privately(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    // SAFETY: `geteuid` has no preconditions.
    let user = unsafe { libc::geteuid() };
    // Whoever else owned the folder, or a link in its place, could read conversations or plant them.
    if [fs::symlink_metadata(path)?, fs::metadata(path)?].iter().any(|folder| folder.uid() != user) {
        return Err(io::Error::other("it belongs to another user"));
    }
    let folder = File::open(path)?;
    folder.set_permissions(Permissions::from_mode(0o700))?;
    folder.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => io::Error::other("another server is using it"),
        TryLockError::Error(cause) => cause,
    })?;
    Ok(folder)
}

/// Also clears what a crash left half written.
fn list(path: &Path) -> io::Result<Index> {
    let (mut index, now) = (Index::default(), SystemTime::now());
    for file in fs::read_dir(path)? {
        let file = file?;
        let (text, metadata) = (file.file_name(), file.metadata()?);
        if text == UNFINISHED {
            fs::remove_file(file.path())?;
        } else if let Some(name) = text.to_str().and_then(Name::parse).filter(|_| metadata.is_file()) {
            index.insert(name, metadata.len(), metadata.modified()?.min(now));
        }
    }
    Ok(index)
}
