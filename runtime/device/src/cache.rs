//! Where compiled kernels and NVRTC are kept between runs.
//!
//! Every file there is code that the driver or the loader trusts, and a damaged one would crash the process. So each
//! ends in a checksum, and one that does not match counts as absent. A shared library loads with such a trailer too.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::error::{DeviceError, Result};

/// Creates, if need be, the folder `name` of Sinter's cache.
pub fn cache_folder(name: &str) -> Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let root = variable("SINTER_CACHE_DIR")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("sinter")))
        .or_else(|| Some(std::env::home_dir()?.join(".cache/sinter")))
        .ok_or_else(|| DeviceError("there is no home folder for the kernel cache; set SINTER_CACHE_DIR".into()))?;
    let folder = root.join(name);
    std::fs::create_dir_all(&folder).and_then(|()| std::path::absolute(&folder)).map_err(|error| {
        DeviceError(format!("cannot create {}: {error}; set SINTER_CACHE_DIR to a writable folder", folder.display()))
    })
}

/// Writes `contents` with their checksum. The file takes its name only once it is whole.
pub fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
    file.write_all(contents)?;
    file.write_all(&crc32fast::hash(contents).to_le_bytes())?;
    file.persist(path)?;
    Ok(())
}

/// The contents that `write` stored, or `None` if the file is absent or damaged.
pub fn read(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = std::fs::read(path).ok()?;
    // The checksum of nothing is zero, so four zero bytes would pass as an empty file.
    let (contents, checksum) = bytes.split_last_chunk::<4>().filter(|(contents, _)| !contents.is_empty())?;
    let length = (crc32fast::hash(contents).to_le_bytes() == *checksum).then_some(contents.len())?;
    bytes.truncate(length);
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_or_changed_file_is_absent() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("entry");
        write(&path, b"\0\0\0\0code").unwrap();
        assert_eq!(read(&path).unwrap(), b"\0\0\0\0code");
        let whole = std::fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            for damaged in [&whole[..at], &changed] {
                std::fs::write(&path, damaged).unwrap();
                assert_eq!(read(&path), None, "{damaged:?}");
            }
        }
    }
}
