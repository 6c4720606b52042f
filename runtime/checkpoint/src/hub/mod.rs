//! Downloads a model from a Hugging Face hub into the cache that its other clients use.
//!
//! The cache holds `models--OWNER--NAME/` with `blobs/ETAG`, `snapshots/COMMIT/FILE` (links to blobs), `refs/REVISION`
//! and `.no_exist/COMMIT/FILE`.

mod blob;
mod client;
mod settings;
#[cfg(test)]
mod tests;

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use indicatif::HumanBytes;
use sinter_progress::Progress;

use self::client::{Client, Failure, Remote};
use self::settings::Settings;
use crate::error::{Error, Result};
use crate::index::{INDEX_FILE, Index, MAX_INDEX_BYTES, SINGLE_FILE};
use crate::json::read_text;

const CONFIG_FILE: &str = "config.json";
/// Fetched where they exist, and before the weights, so that a snapshot with all its weights is complete.
const SMALL_FILES: [&str; 10] = [
    CONFIG_FILE,
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "hf_quant_config.json",
    "LICENSE",
    INDEX_FILE,
];
const CONNECTIONS: usize = 4;

/// The folder of `model`, which is a directory or a hub id (`OWNER/NAME`, perhaps with `@REVISION`).
///
/// What the cache lacks is downloaded.
pub fn resolve(model: &str) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(path.into());
    }
    if path.exists() {
        return Err(Error::at(path, "expected the folder that holds config.json, not a file"));
    }
    let id = ModelId::parse(model).ok_or_else(|| Error::at(path, "no such folder, and not a hub id (OWNER/NAME)"))?;
    let settings = Settings { proxy: ureq::Proxy::try_from_env(), ..Settings::read(|name| std::env::var(name).ok())? };
    snapshot(&settings, id)
}

#[derive(Clone, Copy)]
struct ModelId<'a> {
    repository: &'a str,
    revision: &'a str,
}

impl ModelId<'_> {
    fn parse(text: &str) -> Option<ModelId<'_>> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, name) = repository.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
        };
        (is_word(owner) && is_word(name) && revision.split('/').all(is_word))
            .then_some(ModelId { repository, revision })
    }
}

fn snapshot(settings: &Settings, id: ModelId) -> Result<PathBuf> {
    let ModelId { repository, revision } = id;
    let folder_name = format!("models--{}", repository.replace('/', "--"));
    let root = settings.cache.join(&folder_name);
    let reference = root.join("refs").join(revision);
    let cached = || {
        let commit = fs::read_to_string(&reference).unwrap_or_else(|_| revision.to_owned());
        Some(root.join("snapshots").join(commit.trim())).filter(|folder| is_complete(folder))
    };
    if settings.offline {
        let cache = settings.cache.display();
        return cached().ok_or_else(|| Error(format!("HF_HUB_OFFLINE is set, and {cache} has no whole {repository}")));
    }

    let _asking = Progress::waiting("asking the hub");
    let client = Client::new(settings, repository);
    let fetched = client.describe(revision, CONFIG_FILE).and_then(|config| {
        let absent = || Failure::Final(format!("the hub has no {CONFIG_FILE} for it at revision {revision}"));
        let commit = config.ok_or_else(absent)?.commit;
        let locks = settings.cache.join(".locks").join(&folder_name);
        let download = Download { client: &client, root: &root, locks, commit: &commit };
        download.everything()?;
        if revision != commit && !fs::read_to_string(&reference).is_ok_and(|known| known.trim() == commit) {
            write_whole(&reference, commit.as_bytes()).map_err(|cause| Failure::disk(&reference, cause))?;
        }
        Ok(download.folder())
    });
    fetched.or_else(|failure| match cached() {
        Some(folder) => {
            tracing::warn!("using the cached copy of {repository}: {failure}");
            Ok(folder)
        }
        None => Err(Error(format!("{repository} is not a folder here, and cannot be downloaded: {failure}"))),
    })
}

fn is_complete(folder: &Path) -> bool {
    folder.join(CONFIG_FILE).is_file()
        && weight_files(folder).is_ok_and(|files| files.iter().all(|file| folder.join(file).is_file()))
}

fn weight_files(folder: &Path) -> Result<Vec<String>> {
    let index = folder.join(INDEX_FILE);
    if !index.is_file() {
        return Ok(vec![SINGLE_FILE.into()]);
    }
    Index::parse(&index, &read_text(&index, MAX_INDEX_BYTES)?)?.files(&index)
}

struct Download<'a> {
    client: &'a Client<'a>,
    root: &'a Path,
    locks: PathBuf,
    commit: &'a str,
}

type Fetched<T> = std::result::Result<T, Failure>;

impl Download<'_> {
    fn folder(&self) -> PathBuf {
        self.root.join("snapshots").join(self.commit)
    }

    fn everything(&self) -> Fetched<()> {
        let marker = |file: &str| self.root.join(".no_exist").join(self.commit).join(file);
        let small: Vec<&str> = SMALL_FILES.into_iter().filter(|file| !marker(file).exists()).collect();
        for absent in self.files(&small)? {
            // The marker only saves a request next time, so a read-only cache may do without it.
            let _ = write_whole(&marker(absent), b"");
        }
        let weights = weight_files(&self.folder()).map_err(|error| Failure::Final(error.0))?;
        match self.files(&weights.iter().map(String::as_str).collect::<Vec<_>>())?.first() {
            Some(absent) => Err(Failure::Final(format!("the hub lacks {absent}; only safetensors weights are read"))),
            None => Ok(()),
        }
    }

    /// Fetches those of `files` that the snapshot lacks, and returns those that the hub lacks too.
    fn files<'f>(&self, files: &[&'f str]) -> Fetched<Vec<&'f str>> {
        let lacking: Vec<&str> = files.iter().copied().filter(|file| !self.folder().join(file).is_file()).collect();
        let described = in_parallel(&lacking, |&file| Ok((file, self.client.describe(self.commit, file)?)))?;
        let found: Vec<(&str, &Remote)> =
            described.iter().filter_map(|(f, remote)| Some((*f, remote.as_ref()?))).collect();
        let bytes = found.iter().fold(0u64, |sum, (_, remote)| sum.saturating_add(remote.bytes));
        if !found.is_empty() {
            tracing::info!("downloading {} for {}", HumanBytes(bytes), self.client.repository);
        }
        let progress = Progress::bytes("downloading", bytes);
        in_parallel(&found, |(file, remote)| self.file(file, remote, &progress))?;
        Ok(described.iter().filter(|(_, remote)| remote.is_none()).map(|(file, _)| *file).collect())
    }

    fn file(&self, file: &str, remote: &Remote, progress: &Progress) -> Fetched<()> {
        let (blob, lock_path) =
            (self.root.join("blobs").join(&remote.etag), self.locks.join(remote.etag.clone() + ".lock"));
        let lock = make_parent(&lock_path).and_then(|()| fs::File::create(&lock_path));
        let lock = lock.map_err(|cause| Failure::disk(&lock_path, cause))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            tracing::info!("waiting for another download of {file}");
            lock.lock().map_err(|cause| Failure::disk(&lock_path, cause))?;
        }
        blob::fetch(self.client, self.commit, file, remote, &blob, progress)?;
        let link = self.folder().join(file);
        let target = Path::new(&"../".repeat(2 + file.matches('/').count())).join("blobs").join(&remote.etag);
        // A link whose blob was deleted would be in the way.
        let _ = fs::remove_file(&link);
        let linked = make_parent(&link).and_then(|()| symlink(&target, &link).or_else(|_| fs::rename(&blob, &link)));
        linked.map_err(|cause| Failure::disk(&link, cause))
    }
}

/// The results in no particular order. After a failure no further item is started.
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

/// No reader sees the file half written.
fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    make_parent(path)?;
    let draft = path.with_added_extension(std::process::id().to_string());
    fs::write(&draft, bytes)?;
    fs::rename(&draft, path)
}
