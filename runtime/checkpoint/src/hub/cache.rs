//! Lists and removes the models in the cache.
//!
//! A name means here what it means to a download: one revision, and one GGUF model of it. Removing takes that model's
//! links, and then only those of their blobs to which no link anywhere in the cache still leads.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::settings::Settings;
use super::{ModelId, is_complete, listing_note, shared_blobs};
use crate::error::{Error, Result};
use crate::gguf::{Catalog, FileSet, is_gguf};

const PREFIX: &str = "models--";
/// As many as Linux follows.
const MAX_LINKS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    Safetensors,
    Gguf,
    /// Some of a model's files, or weights in a format that is not read.
    Incomplete,
    /// Blobs that no snapshot uses, which an interrupted download leaves.
    Leftovers,
}

impl Holds {
    pub fn name(self) -> &'static str {
        match self {
            Holds::Safetensors => "safetensors",
            Holds::Gguf => "gguf",
            Holds::Incomplete => "incomplete",
            Holds::Leftovers => "leftovers",
        }
    }
}

#[derive(Debug)]
pub struct CachedModel {
    pub id: String,
    /// A file that several models share counts for each.
    pub bytes: u64,
    pub holds: Holds,
    pub path: PathBuf,
}

pub struct HubCache {
    pub folder: PathBuf,
}

/// One commit's files, by their paths within its folder.
struct Revision {
    commit: String,
    folder: PathBuf,
    /// The branches and tags that name it.
    references: Vec<String>,
    files: Vec<String>,
}

fn entries(folder: &Path) -> Result<Vec<fs::DirEntry>> {
    match fs::read_dir(folder).and_then(Iterator::collect) {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(Vec::new()),
        outcome => outcome.map_err(|cause| Error::at(folder, cause)),
    }
}

fn is_folder(entry: &fs::DirEntry) -> bool {
    entry.file_type().is_ok_and(|kind| kind.is_dir())
}

/// Files and links, sorted. A link to a folder is not followed.
fn files_below(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in entries(folder)? {
        if is_folder(&entry) { files.extend(files_below(&entry.path())?) } else { files.push(entry.path()) }
    }
    files.sort();
    Ok(files)
}

fn names_below(folder: &Path) -> Result<Vec<String>> {
    let name = |path: &PathBuf| Some(path.strip_prefix(folder).ok()?.to_str()?.to_owned());
    Ok(files_below(folder)?.iter().filter_map(name).collect())
}

fn remove_empty_folders(folder: &Path) {
    entries(folder).into_iter().flatten().filter(is_folder).for_each(|entry| remove_empty_folders(&entry.path()));
    _ = fs::remove_dir(folder);
}

/// The path and all that it leads to, link by link. A blob may itself be a link.
fn trail(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let place = |path: &Path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    let next = move |link: &PathBuf| place(&link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(place(path), next).take(MAX_LINKS).filter(|path| path.symlink_metadata().is_ok())
}

fn remove_if_empty(root: &Path) {
    if files_below(root).is_ok_and(|files| files.is_empty()) {
        remove_empty_folders(root);
    }
}

fn blobs_of(root: &Path) -> Result<BTreeSet<PathBuf>> {
    Ok(files_below(&root.join("blobs"))?.iter().filter_map(|blob| trail(blob).next()).collect())
}

fn file_bytes(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |found| found.len())
}

fn revisions(root: &Path) -> Result<Vec<Revision>> {
    let references = names_below(&root.join("refs"))?;
    let read = |entry: &fs::DirEntry| {
        let commit = entry.file_name().to_string_lossy().into_owned();
        let names_it =
            |name: &&String| fs::read_to_string(root.join("refs").join(name)).is_ok_and(|t| t.trim() == commit);
        let references = references.iter().filter(names_it).cloned().collect();
        Ok(Revision { references, files: names_below(&entry.path())?, folder: entry.path(), commit })
    };
    entries(&root.join("snapshots"))?.iter().filter(|entry| is_folder(entry)).map(read).collect()
}

impl Revision {
    fn catalog(&self) -> Catalog {
        Catalog::new(self.files.iter().map(|file| (&**file, file_bytes(&self.folder.join(file)))))
            .within(listing_note::read(&self.folder).lines())
    }

    fn other_files(&self) -> Vec<String> {
        self.files.iter().filter(|file| !is_gguf(file)).cloned().collect()
    }

    fn models(&self, repository: &str) -> Vec<CachedModel> {
        let id = match &self.references[..] {
            [name] if name == "main" => repository.to_owned(),
            [name] => format!("{repository}@{name}"),
            _ => format!("{repository}@{}", self.commit),
        };
        let (catalog, mut models) = (self.catalog(), Vec::new());
        if is_complete(&self.folder) || catalog.is_empty() {
            let holds = if is_complete(&self.folder) { Holds::Safetensors } else { Holds::Incomplete };
            let files = if catalog.is_empty() { self.files.clone() } else { self.other_files() };
            let bytes = files.iter().map(|file| file_bytes(&self.folder.join(file))).sum();
            models.push(CachedModel { id: id.clone(), bytes, holds, path: self.folder.clone() });
        }
        for (label, set) in catalog.labelled() {
            let is_whole = set.parts.iter().all(|part| self.folder.join(part).is_file());
            models.push(CachedModel {
                id: format!("{id}:{label}"),
                bytes: set.bytes + catalog.companions_of(set).iter().map(|other| other.bytes).sum::<u64>(),
                holds: if is_whole { Holds::Gguf } else { Holds::Incomplete },
                path: self.folder.join(&set.parts[0]),
            });
        }
        models
    }

    /// The files that belong to this model alone, or `None` if `tag` does not name exactly one.
    fn files_of(&self, tag: Option<&str>) -> Option<Vec<String>> {
        let catalog = self.catalog();
        if tag.is_none() && (is_complete(&self.folder) || catalog.is_empty()) {
            return Some(if catalog.is_empty() { self.files.clone() } else { self.other_files() });
        }
        let (named, others): (Vec<_>, Vec<_>) =
            catalog.labelled().into_iter().partition(|(label, set)| tag.is_none_or(|tag| set.is_exactly(label, tag)));
        let [(_, model)] = named[..] else { return None };
        let is_needed = |companion: &&FileSet| {
            others.iter().flat_map(|(_, other)| catalog.companions_of(other)).any(|set| set.parts == companion.parts)
        };
        let own = catalog.companions_of(model).into_iter().filter(|companion| !is_needed(companion)).chain([model]);
        Some(own.flat_map(|set| &set.parts).filter(|part| self.files.contains(part)).cloned().collect())
    }
}

impl HubCache {
    pub fn open() -> Result<HubCache> {
        Ok(HubCache { folder: Settings::read(|name| std::env::var(name).ok())?.cache })
    }

    pub fn list(&self) -> Result<Vec<CachedModel>> {
        let (mut models, used) = (Vec::new(), self.used_blobs(&HashSet::new())?);
        for entry in entries(&self.folder)? {
            let (root, name) = (entry.path(), entry.file_name());
            let Some(name) = name.to_str().and_then(|name| name.strip_prefix(PREFIX)) else { continue };
            let repository = name.replacen("--", "/", 1);
            models.extend(revisions(&root)?.iter().flat_map(|revision| revision.models(&repository)));
            let is_unused = |blob: &PathBuf| trail(blob).next().is_some_and(|blob| !used.contains(&blob));
            let bytes = files_below(&root.join("blobs"))?.into_iter().filter(is_unused).map(|b| file_bytes(&b)).sum();
            if bytes > 0 {
                let id = format!("{repository}:{}", Holds::Leftovers.name());
                models.push(CachedModel { id, bytes, holds: Holds::Leftovers, path: root.join("blobs") });
            }
        }
        models.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(models)
    }

    /// What the files of every snapshot in the cache lead to, but for those in `ignored`.
    fn used_blobs(&self, ignored: &HashSet<&PathBuf>) -> Result<HashSet<PathBuf>> {
        let mut used = HashSet::new();
        for entry in entries(&self.folder)? {
            let links = files_below(&entry.path().join("snapshots"))?;
            used.extend(links.iter().filter(|link| !ignored.contains(link)).flat_map(|link| trail(link)));
        }
        Ok(used)
    }

    fn locate<'a>(&self, text: &'a str) -> Result<(ModelId<'a>, PathBuf)> {
        let id = ModelId::parse(text).ok_or_else(|| Error(format!("{text:?} is not a hub id (OWNER/NAME)")))?;
        let root = self.folder.join(id.folder_name());
        let absent =
            || Error(format!("{} has no {}; `sinter list` shows what it has", self.folder.display(), id.repository));
        root.is_dir().then_some((id, root.clone())).ok_or_else(absent)
    }

    /// Removes one model, and returns the bytes that this freed.
    pub fn remove(&self, text: &str) -> Result<u64> {
        let (id, root) = self.locate(text)?;
        if id.tag == Some(Holds::Leftovers.name()) {
            return self.remove_files(&root, &[], blobs_of(&root)?).inspect(|_| remove_if_empty(&root));
        }
        let (revisions, repository) = (revisions(&root)?, id.repository);
        let is_named =
            |held: &&Revision| held.commit == id.revision || held.references.iter().any(|r| r == id.revision);
        let found = revisions.iter().find(is_named).and_then(|revision| Some((revision, revision.files_of(id.tag)?)));
        let Some((revision, files)) = found else {
            let held = revisions.iter().flat_map(|revision| revision.models(repository));
            let held = String::from_iter(held.map(|model| format!("\n  {}", model.id)));
            return Err(Error(format!(
                "{text} does not name one cached model. `sinter rm --all {repository}` removes all that the cache has \
                 of it{held}"
            )));
        };
        if revision.commit != id.revision && revision.references.len() > 1 {
            let (names, commit) = (revision.references.join(" and "), &revision.commit);
            return Err(Error(format!("{names} are one commit. To remove it for all of them, give @{commit}")));
        }
        let links = Vec::from_iter(files.iter().map(|file| revision.folder.join(file)));
        let blobs = links.iter().flat_map(|link| trail(link)).collect();
        let freed_bytes = self.remove_files(&root, &links, blobs)?;
        remove_empty_folders(&revision.folder);
        if !revision.folder.exists() {
            revision.references.iter().for_each(|name| _ = fs::remove_file(root.join("refs").join(name)));
            _ = fs::remove_dir_all(root.join(".no_exist").join(&revision.commit));
        }
        remove_if_empty(&root);
        Ok(freed_bytes)
    }

    /// The ids under which other revisions hold a quantisation of the same name.
    pub fn other_copies(&self, text: &str) -> Result<Vec<String>> {
        let Ok((ModelId { repository, tag: Some(tag), .. }, root)) = self.locate(text) else { return Ok(Vec::new()) };
        let ids = revisions(&root)?.into_iter().flat_map(|revision| revision.models(repository)).map(|model| model.id);
        Ok(ids.filter(|id| id.rsplit_once(':').is_some_and(|(_, label)| label.eq_ignore_ascii_case(tag))).collect())
    }

    /// Removes every revision and unfinished download of a repository, and returns the bytes that this freed.
    pub fn remove_repository(&self, text: &str) -> Result<u64> {
        let (id, root) = self.locate(text)?;
        if text != id.repository {
            return Err(Error(format!("--all removes a whole repository, so give {} alone", id.repository)));
        }
        let freed_bytes = self.remove_files(&root, &files_below(&root.join("snapshots"))?, blobs_of(&root)?)?;
        ["refs", ".no_exist"].iter().for_each(|name| _ = fs::remove_dir_all(root.join(name)));
        remove_empty_folders(&root);
        Ok(freed_bytes)
    }

    /// Removes `links`, and those of `blobs` that are this repository's own and that nothing else uses.
    fn remove_files(&self, root: &Path, links: &[PathBuf], mut blobs: BTreeSet<PathBuf>) -> Result<u64> {
        let (used, own) = (self.used_blobs(&links.iter().collect())?, root.join("blobs").canonicalize().ok());
        blobs.retain(|blob| blob.parent() == own.as_deref() && !used.contains(blob));
        let locks = self.folder.join(".locks").join(root.file_name().unwrap_or_default());
        for lock in entries(&locks)? {
            if File::open(lock.path()).is_ok_and(|file| matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock))) {
                return Err(Error::at(root, "a download into it is running; stop that or let it end, and try again"));
            }
        }
        let (mut freed_bytes, targets) = (0, BTreeSet::from_iter(blobs.iter().filter_map(|b| b.canonicalize().ok())));
        // Links go first, so that an interruption leaves none that leads nowhere.
        for path in links.iter().chain(&blobs) {
            let bytes = fs::symlink_metadata(path).ok().filter(fs::Metadata::is_file).map_or(0, |found| found.len());
            fs::remove_file(path).map_err(|cause| Error::at(path, cause))?;
            freed_bytes += bytes;
        }
        for file in targets.iter().filter(|file| !used.contains(*file)) {
            freed_bytes += shared_blobs::release(&self.folder, file).map_err(|cause| Error::at(file, cause))?;
        }
        Ok(freed_bytes)
    }
}
