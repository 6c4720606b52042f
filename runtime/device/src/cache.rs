//! Where compiled kernels are kept between runs.

use std::path::PathBuf;

use crate::device::{DeviceError, Result};

/// Creates, if need be, the folder `name` of Sinter's cache.
pub(crate) fn cache_folder(name: &str) -> Result<PathBuf> {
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
