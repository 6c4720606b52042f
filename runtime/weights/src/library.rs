//! Gathers the built-in RON files and the user's own.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use sinter_ir::Library;

use crate::error::{Error, Result};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Files and folders that a models folder may hold. This also ends a cycle of links.
const MAX_ENTRIES: usize = 4096;

/// Loads the library. A file in `models_dir` replaces the built-in one at the same path.
pub(crate) fn load(models_dir: Option<&Path>) -> Result<Library> {
    load_over(&BTreeMap::new(), models_dir)
}

/// The files that a prepared checkpoint `carried` come between the built-in ones and those of `models_dir`.
pub(crate) fn load_over(carried: &BTreeMap<String, String>, models_dir: Option<&Path>) -> Result<Library> {
    let mut library = Library::new();
    sinter_models::FILES.iter().for_each(|(path, text)| library.add(path, text));
    carried.iter().take(MAX_ENTRIES).for_each(|(path, text)| library.add(path, text));
    let mut folders = Vec::from_iter(models_dir.map(|dir| (dir.to_owned(), String::new())));
    let mut entries = 0;
    while let Some((folder, prefix)) = folders.pop() {
        let unreadable = |cause| Error(format!("{}: {cause}", folder.display()));
        let listing =
            fs::read_dir(&folder).map_err(unreadable)?.take(MAX_ENTRIES + 1).map(|entry| Ok(entry?.file_name()));
        let mut names: Vec<_> = listing.collect::<std::io::Result<_>>().map_err(unreadable)?;
        entries += names.len();
        if entries > MAX_ENTRIES {
            return Err(Error(format!("{}: a models folder may hold at most {MAX_ENTRIES} entries", folder.display())));
        }
        names.sort();
        for (path, name) in names.iter().map(|name| (folder.join(name), name.to_string_lossy())) {
            if name.starts_with('.') {
                continue;
            } else if path.is_dir() {
                folders.push((path, format!("{prefix}{name}/")));
            } else if name.ends_with(".ron") {
                library.add(&format!("{prefix}{name}"), &read(&path)?);
            }
        }
    }
    Ok(library)
}

/// Adds a model file from anywhere, and returns its path in the library.
pub(crate) fn add_graph(library: &mut Library, file: &Path) -> Result<String> {
    // The dot keeps a relative path apart from those of the built-in files.
    let path = if file.starts_with(".") { file.to_owned() } else { Path::new(".").join(file) }.display().to_string();
    library.add(&path, &read(file)?);
    Ok(path)
}

/// The user's own model files and chat formats, and which of them `graph` is, without the path that it had on the user's machine.
pub(crate) fn own_files(library: &Library, graph: Option<&str>) -> (BTreeMap<String, String>, Option<String>) {
    const GRAPH: &str = "./graph.ron";
    let is_storage = |path: &str| ["schemes/", "dialects/"].iter().any(|folder| path.starts_with(folder));
    let files = library.files().map(|(path, source)| (if Some(path) == graph { GRAPH } else { path }, source.text()));
    let own = files.filter(|file| !is_storage(file.0) && !sinter_models::FILES.contains(file));
    (own.map(|(path, text)| (path.to_owned(), text.to_owned())).collect(), graph.map(|_| GRAPH.to_owned()))
}

fn read(path: &Path) -> Result<String> {
    let unreadable = |cause| Error(format!("{}: {cause}", path.display()));
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return Err(Error(format!("{}: expected a RON file of at most {MAX_FILE_BYTES} bytes", path.display())));
    }
    fs::read_to_string(path).map_err(unreadable)
}
