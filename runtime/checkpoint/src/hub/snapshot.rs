//! Fills one commit's folder in the cache. Any number of processes may do so at once.
//!
//! A blob is written under its lock, and links and references appear by renaming, so no reader finds one missing or
//! half written. A 404 is never remembered, since proxies and mirrors give it for files that exist.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use indicatif::HumanBytes;
use serde::de::IgnoredAny;
use sinter_progress::Progress;

use super::client::{Client, Remote};
use super::failure::{Failure, Fetched};
use super::{blob, hollow};
use crate::gguf::is_gguf;
use crate::header::read_header;
use crate::index::EXTENSION;
use crate::json::{MAX_TEXT_BYTES, read_text, strict_json};

const CONNECTIONS: usize = 4;

pub(super) struct Snapshot<'a> {
    pub client: &'a Client<'a>,
    /// The repository's folder in the cache.
    pub root: &'a Path,
    pub locks: &'a Path,
    pub commit: &'a str,
}

impl Snapshot<'_> {
    pub fn folder(&self) -> PathBuf {
        self.root.join("snapshots").join(self.commit)
    }

    /// Fetches those of `files` that the snapshot lacks or holds damaged. Returns those that the hub lacks.
    pub fn fetch_those_that_exist<'f>(&self, files: &[&'f str]) -> Fetched<Vec<&'f str>> {
        let described = self.describe(files)?;
        self.download(&described)?;
        Ok(described.iter().filter(|(_, remote)| remote.is_none()).map(|(file, _)| *file).collect())
    }

    /// Fetches all of `files`, or none if the hub lacks one. Returns the one that it lacks.
    pub fn fetch_all(&self, files: &[String]) -> Fetched<Option<String>> {
        let described = self.describe(&files.iter().map(String::as_str).collect::<Vec<_>>())?;
        match described.iter().filter(|(_, remote)| remote.is_none()).map(|(file, _)| file).min() {
            Some(absent) => Ok(Some(absent.to_string())),
            None => self.download(&described).map(|()| None),
        }
    }

    /// Records that `revision` is this commit.
    pub fn name_as(&self, revision: &str) -> Fetched<()> {
        let reference = self.root.join("refs").join(revision);
        if revision == self.commit || fs::read_to_string(&reference).is_ok_and(|known| known.trim() == self.commit) {
            return Ok(());
        }
        replace(&reference, |draft| fs::write(draft, self.commit)).map_err(|cause| Failure::disk(&reference, cause))
    }

    fn describe<'f>(&self, files: &[&'f str]) -> Fetched<Vec<(&'f str, Option<Remote>)>> {
        // Only the hub can say how long a GGUF file should be.
        let is_lacking = |file: &&str| is_gguf(file) || !is_sound(file, &self.folder().join(file));
        let lacking: Vec<&str> = files.iter().copied().filter(is_lacking).collect();
        in_parallel(&lacking, |&file| {
            Ok((file, self.client.retrying(true, || self.client.describe(self.commit, file))?))
        })
    }

    fn download(&self, described: &[(&str, Option<Remote>)]) -> Fetched<()> {
        let found: Vec<(&str, &Remote)> =
            described.iter().filter_map(|(file, remote)| Some((*file, remote.as_ref()?))).collect();
        let is_there = |(file, remote): &&(&str, &Remote)| is_whole(file, &self.folder().join(file), remote);
        let found = Vec::from_iter(found.iter().filter(|file| !is_there(file)).copied());
        let bytes = found.iter().fold(0u64, |sum, (_, remote)| sum.saturating_add(remote.bytes));
        let are_hollow = found.iter().any(|(file, _)| self.stays_hollow(file));
        let title = if are_hollow { "reading the headers of" } else { "downloading" };
        if !found.is_empty() {
            tracing::info!("{title} {} for {}", HumanBytes(bytes), self.client.repository);
        }
        let progress = Progress::bytes(if are_hollow { "reading headers" } else { title }, bytes);
        in_parallel(&found, |(file, remote)| self.file(file, remote, &progress)).map(drop)
    }

    fn stays_hollow(&self, file: &str) -> bool {
        self.client.settings.hollow_cache.is_some() && (file.ends_with(EXTENSION) || is_gguf(file))
    }

    fn file(&self, file: &str, remote: &Remote, progress: &Progress) -> Fetched<()> {
        let (blob, link) = (self.root.join("blobs").join(&remote.etag), self.folder().join(file));
        let lock_path = self.locks.join(remote.etag.clone() + ".lock");
        let lock =
            make_parent(&blob).and_then(|()| make_parent(&lock_path)).and_then(|()| fs::File::create(&lock_path));
        let lock = lock.map_err(|cause| Failure::disk(&lock_path, cause))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            tracing::info!("waiting for another download of {file}");
            lock.lock().map_err(|cause| Failure::disk(&lock_path, cause))?;
        }
        // Another download may have finished it meanwhile.
        if is_whole(file, &link, remote) {
            progress.skip(remote.bytes);
            return Ok(());
        }
        // A small file that does not parse may be the user's own edit, so it is kept.
        if let Some(text) = read_text(&link, MAX_TEXT_BYTES).ok().filter(|_| file.ends_with(".json")) {
            let kept = link.with_added_extension("damaged");
            fs::write(&kept, text).map_err(|cause| Failure::disk(&kept, cause))?;
            tracing::warn!("the cached {file} is damaged; fetching it again, and keeping it as {}", kept.display());
        }
        match is_whole(file, &blob, remote) {
            true => progress.skip(remote.bytes),
            false if self.stays_hollow(file) => {
                hollow::fetch(self.client, self.commit, file, remote.bytes, &blob)?;
                progress.skip(remote.bytes);
            }
            false => blob::fetch(self.client, self.commit, file, remote, &blob, progress)?,
        }
        // Other clients would go on believing a note that the hub lacks this file.
        let _ = fs::remove_file(self.root.join(".no_exist").join(self.commit).join(file));
        let target = Path::new(&"../".repeat(2 + file.matches('/').count())).join("blobs").join(&remote.etag);
        // Some file systems have no links.
        let linked = replace(&link, |draft| symlink(&target, draft).or_else(|_| fs::rename(&blob, draft)));
        linked.map_err(|cause| Failure::disk(&link, cause))
    }
}

fn is_whole(name: &str, path: &Path, remote: &Remote) -> bool {
    fs::metadata(path).is_ok_and(|found| found.len() == remote.bytes)
        && (is_sound(name, path) || blob::is_intact(path, remote))
}

/// Whether `path` holds what a file of this name should, as far as that shows without reading weights.
fn is_sound(name: &str, path: &Path) -> bool {
    let text = || read_text(path, MAX_TEXT_BYTES);
    if name.ends_with(EXTENSION) {
        read_header(path, 0).is_ok()
    } else if is_gguf(name) {
        true
    } else if name.ends_with(".json") {
        text().is_ok_and(|text| serde_json::from_slice::<IgnoredAny>(&strict_json(text)).is_ok())
    } else {
        text().is_ok_and(|text| !text.is_empty() && !text.contains(&0))
    }
}

/// Does the work on several connections, and gives its results in any order. After a failure no further item starts.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Fetched<R> + Sync) -> Fetched<Vec<R>> {
    let next = AtomicUsize::new(0);
    let worker = || -> Fetched<Vec<R>> {
        let taken = std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed)));
        taken.map(&work).collect::<Fetched<_>>().inspect_err(|_| next.store(items.len(), Ordering::Relaxed))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..CONNECTIONS.min(items.len())).map(|_| scope.spawn(worker)).collect();
        let results = threads.into_iter().map(|thread| thread.join().unwrap_or_else(|p| std::panic::resume_unwind(p)));
        Ok(results.collect::<Fetched<Vec<_>>>()?.into_iter().flatten().collect())
    })
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Makes a file under a name of its own, and then renames it to `path`.
pub(super) fn replace(path: &Path, make: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
    make_parent(path)?;
    let draft = tempfile::Builder::new().make_in(path.parent().unwrap_or(path), make)?;
    draft.persist(path).map_err(|failure| failure.error)
}
