//! Downloads a model from a Hugging Face hub into the cache that its other clients use.
//!
//! The cache holds `models--OWNER--NAME/` with `blobs/ETAG`, `snapshots/COMMIT/FILE` (links to blobs) and
//! `refs/REVISION`.

mod blob;
mod cache;
mod client;
mod failure;
mod hollow;
mod listing_note;
mod settings;
mod shared_blobs;
mod snapshot;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use sinter_progress::Progress;

pub use self::cache::{CachedModel, Holds, HubCache};
use self::client::{Client, Listing};
use self::failure::{Failure, Fetched};
use self::settings::Settings;
use self::snapshot::Snapshot;
use crate::error::{Error, Result};
use crate::gguf::{Catalog, Memory, is_gguf, read_architecture};
use crate::index::{EXTENSION, INDEX_FILE, SINGLE_FILE, file_names, listed_files, unlisted_files};
use crate::json::read_json;
use crate::small_files::{self, CONFIG_FILE};

/// What the caller can run. It is asked before any weight is downloaded.
pub trait Support {
    /// Refuses a `config.json` that describes no model that can be run.
    fn check_config(&self, config: &Value) -> Result<()>;
    /// Refuses a GGUF architecture that cannot be run.
    fn check_architecture(&self, architecture: &str) -> Result<()>;
    /// For the list of quantisations, which says which of them fit.
    fn memory(&self) -> Option<Memory>;
}

#[derive(Clone, Copy)]
pub(crate) struct ModelId<'a> {
    repository: &'a str,
    revision: &'a str,
    /// Chooses among the repository's GGUF models.
    tag: Option<&'a str>,
}

impl ModelId<'_> {
    /// Reads `OWNER/NAME`, which `@REVISION` and `:TAG` may follow in either order.
    pub fn parse(text: &str) -> Option<ModelId<'_>> {
        let part = |marker| text.split_once(marker).and_then(|(_, rest)| rest.split(['@', ':']).next());
        let (repository, revision, tag) = (text.split(['@', ':']).next()?, part('@').unwrap_or("main"), part(':'));
        let (owner, name) = repository.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
        };
        let is_valid = is_word(owner) && is_word(name) && revision.split('/').all(is_word) && tag != Some("");
        (is_valid && text.matches('@').count() <= 1 && text.matches(':').count() <= 1).then_some(ModelId {
            repository,
            revision,
            tag,
        })
    }

    fn folder_name(&self) -> String {
        format!("models--{}", self.repository.replace('/', "--"))
    }
}

/// Downloads what the cache lacks of a model. Returns its folder, or its first GGUF file.
pub(crate) fn fetch(id: ModelId, hollow_cache: Option<&Path>, support: &dyn Support) -> Result<PathBuf> {
    let (proxy, hollow_cache) = (ureq::Proxy::try_from_env(), hollow_cache.map(PathBuf::from));
    let settings = Settings { proxy, hollow_cache, ..Settings::read(|name| std::env::var(name).ok())? };
    download(&settings, id, support)
}

fn download(settings: &Settings, id: ModelId, support: &dyn Support) -> Result<PathBuf> {
    let ModelId { repository, revision, tag } = id;
    let look_in = |cache: &Path| {
        let root = cache.join(id.folder_name());
        let commit = fs::read_to_string(root.join("refs").join(revision)).unwrap_or_else(|_| revision.to_owned());
        let in_commit = |commit: &str| (cached_model(root.join("snapshots").join(commit), id), commit.to_owned());
        let named = in_commit(commit.trim());
        // Downloading another quantisation moves `main` to a commit whose snapshot lacks this one.
        let earlier = (named.0.is_err() && tag.is_some() && revision == "main").then(|| commits_by_age(&root));
        earlier.iter().flatten().map(|commit| in_commit(commit)).find(|found| found.0.is_ok()).unwrap_or(named)
    };
    let cache = match &settings.hollow_cache {
        Some(hollow_cache) => match look_in(&settings.cache).0 {
            Ok(whole) => return Ok(whole),
            Err(_) => hollow_cache,
        },
        None => &settings.cache,
    };
    let (root, locks) = (cache.join(id.folder_name()), cache.join(".locks").join(id.folder_name()));
    let (cached, cached_commit) = look_in(cache);
    if settings.offline {
        let (cache, tag) = (settings.cache.display(), tag.map_or(String::new(), |tag| format!(":{tag}")));
        return cached.map_err(|listing| match listing {
            Some(listing) => Error(format!("HF_HUB_OFFLINE is set, and in the cached copy of {repository}, {listing}")),
            None => Error(format!("HF_HUB_OFFLINE is set, and {cache} has no whole {repository}{tag}")),
        });
    }

    let _asking = Progress::waiting("asking the hub");
    let (client, cached, mut is_outdated) = (Client::new(settings, repository), cached.ok(), false);
    let mut fetch = || {
        // A machine with no network should start from its cache at once.
        let describe = || client.retrying(cached.is_none(), || client.describe(revision, CONFIG_FILE));
        let list = |revision| client.retrying(cached.is_none(), || client.list(revision));
        let (commit, listing) = match if tag.is_none() { describe()? } else { None } {
            Some(config) => (config.commit, None),
            None => list(revision).map(|listing| (listing.commit.clone(), Some(listing)))?,
        };
        is_outdated = commit != cached_commit;
        let snapshot = Snapshot { client: &client, root: &root, locks: &locks, commit: &commit };
        let path = match listing {
            Some(listing) => fetch_gguf(&snapshot, &listing, tag, support),
            // Many GGUF repositories have a config.json too.
            None => match fetch_safetensors(&snapshot, support) {
                Err(refusal @ Failure::Unusable(_)) => match list(&commit) {
                    Ok(listing) if has_only_gguf(&listing) => fetch_gguf(&snapshot, &listing, tag, support),
                    _ => Err(refusal),
                },
                fetched => fetched.map(|()| snapshot.folder()),
            },
        }?;
        snapshot.name_as(revision).map(|()| path)
    };
    match (fetch(), cached) {
        (Ok(path), _) => Ok(path),
        (Err(failure), Some(path)) if failure.may_pass() && !is_outdated => {
            tracing::warn!("using the cached copy of {repository}, commit {cached_commit}: {failure}");
            Ok(path)
        }
        (Err(Failure::Unusable(cause)), cached) if cached.is_none() || !is_outdated => {
            Err(Error(format!("{repository}: {cause}")))
        }
        (Err(failure), Some(_)) => Err(Error(format!(
            "{repository} cannot be brought up to date: {failure}. To use the cached commit {cached_commit}, set \
             HF_HUB_OFFLINE=1"
        ))),
        (Err(failure), None) => {
            Err(Error(format!("{repository} is not a folder here, and cannot be downloaded: {failure}")))
        }
    }
}

/// Those that have a snapshot, newest first.
fn commits_by_age(root: &Path) -> Vec<String> {
    let mut snapshots = Vec::from_iter(fs::read_dir(root.join("snapshots")).into_iter().flatten().flatten());
    snapshots.sort_by_key(|entry| entry.metadata().and_then(|found| found.modified()).ok());
    snapshots.iter().rev().filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// The model in a snapshot, if that is whole. The error lists the GGUF models there, if `id` names none of them.
fn cached_model(folder: PathBuf, id: ModelId) -> std::result::Result<PathBuf, Option<Error>> {
    if id.tag.is_none() && is_complete(&folder) {
        return Ok(folder);
    }
    let catalog = Some(Catalog::of_folder(&folder)).filter(|catalog| !catalog.is_empty()).ok_or(None)?;
    let catalog = catalog.within(listing_note::read(&folder).lines());
    let parts = &catalog.choose(id.repository, id.tag, &|| None)?.parts;
    parts.iter().all(|part| folder.join(part).is_file()).then(|| folder.join(&parts[0])).ok_or(None)
}

fn has_only_gguf(listing: &Listing) -> bool {
    let has = |fits: fn(&str) -> bool| listing.files.iter().any(|file| fits(&file.name));
    has(is_gguf) && !has(|name| name.ends_with(EXTENSION))
}

/// Companions come first, so a snapshot that has all of a model's parts is complete.
fn fetch_gguf(snapshot: &Snapshot, listing: &Listing, tag: Option<&str>, support: &dyn Support) -> Fetched<PathBuf> {
    let catalog = Catalog::new(listing.files.iter().map(|file| (&*file.name, file.bytes)));
    if catalog.is_empty() && tag.is_none() {
        return Err(Error(format!("the hub has no {CONFIG_FILE} and no GGUF model for it")).into());
    }
    let client = snapshot.client;
    let model = catalog.choose(client.repository, tag, &|| support.memory())?;
    let lacks = |part: &str| Failure::from(Error(format!("the hub lacks {part}")));
    if let Some(part) = model.parts.iter().find(|part| listing.files.iter().all(|file| file.name != **part)) {
        return Err(lacks(part));
    }
    let (first, path) = (&model.parts[0], snapshot.folder().join(&model.parts[0]));
    if !path.is_file() {
        let (_, start) = client.retrying(true, || client.open(snapshot.commit, first, 0))?;
        let architecture = read_architecture(start, u64::MAX).map_err(|cause| Error(format!("{first}: {cause}")))?;
        support.check_architecture(&architecture)?;
    }
    for set in catalog.companions_of(model).into_iter().chain([model]) {
        snapshot.fetch_all(&set.parts)?.map_or(Ok(()), |part| Err(lacks(&part)))?;
    }
    listing_note::write(&snapshot.folder(), listing);
    Ok(path)
}

/// The small files come first, so a snapshot that has all its weights is complete.
fn fetch_safetensors(snapshot: &Snapshot, support: &dyn Support) -> Fetched<()> {
    let (folder, client) = (snapshot.folder(), snapshot.client);
    snapshot
        .fetch_those_that_exist(&[&small_files::NAMES[..], &small_files::DECLARATION_FILES, &[INDEX_FILE]].concat())?;
    support.check_config(&read_json(&folder.join(CONFIG_FILE))?.unwrap_or_default())?;
    if !folder.join("tokenizer.json").is_file() && !is_complete(&folder) {
        let (repository, remedy) = (client.repository, small_files::TOKENIZER_REMEDY);
        tracing::warn!("{repository} has no tokenizer.json, so it cannot be served as it is. {remedy}");
    }
    let listed = listed_files(&folder)?;
    let Some(absent) =
        snapshot.fetch_all(&if listed.is_empty() { vec![SINGLE_FILE.into()] } else { listed.clone() })?
    else {
        return Ok(());
    };
    let held = match client.retrying(true, || client.list(snapshot.commit)) {
        // Some mirrors list no files.
        Err(Failure::Final(_)) => Vec::new(),
        listing => listing?.files.into_iter().map(|file| file.name).collect(),
    };
    let absent = match unlisted_files(&held, &listed) {
        Some(files) => snapshot.fetch_all(&files)?,
        None => Some(absent),
    };
    absent.map_or(Ok(()), |absent| {
        Err(Error(format!("the hub lacks {absent}; only safetensors and GGUF weights are read")).into())
    })
}

fn is_complete(folder: &Path) -> bool {
    let (Ok(listed), Ok(held)) = (listed_files(folder), file_names(folder)) else { return false };
    let are_there = |files: &[String]| !files.is_empty() && files.iter().all(|file| folder.join(file).is_file());
    let has_unlisted = || match listed.is_empty() {
        true => are_there(&[SINGLE_FILE.into()]),
        false => unlisted_files(&held, &listed).is_some_and(|files| are_there(&files)),
    };
    folder.join(CONFIG_FILE).is_file() && (are_there(&listed) || has_unlisted())
}
