//! The store in which newer hub clients keep large files once for all repositories.
//!
//! A repository's blob is then a link to `blobs/XX/HASH` at the top of the cache. `HASH.lock` is held while such a link
//! is made, and `HASH.refs` lists the links.

use std::fs::{self, File};
use std::io;
use std::path::Path;

const MARKER: &str = ".huggingface-shared-blobs";
const VERSION: &str = "1\n";

/// Removes `file`, a path without links, if it lies in the store and no repository has it. Returns the bytes freed.
pub fn release(cache: &Path, file: &Path) -> io::Result<u64> {
    let Ok(store) = cache.join("blobs").canonicalize() else { return Ok(0) };
    let is_known = fs::read_to_string(store.join(MARKER)).is_ok_and(|version| version == VERSION);
    if !is_known || file.ancestors().nth(2) != Some(&*store) || !file.is_file() {
        return Ok(0);
    }
    let lock_path = file.with_extension("lock");
    let lock = File::open(&lock_path).or_else(|_| File::create_new(&lock_path))?;
    if lock.try_lock().is_err() {
        return Ok(0);
    }
    for repository in fs::read_dir(cache)? {
        let blobs = match fs::read_dir(repository?.path().join("blobs")) {
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => continue,
            blobs => blobs?,
        };
        for blob in blobs {
            if blob?.path().canonicalize().is_ok_and(|target| target == file) {
                return Ok(0);
            }
        }
    }
    let bytes = file.metadata()?.len();
    fs::remove_file(file)?;
    _ = fs::remove_file(file.with_extension("refs"));
    Ok(bytes)
}
