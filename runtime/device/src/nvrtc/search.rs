//! Finds a library of NVRTC that suits the card, or installs one.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::library::Library;
use super::version::Wanted;
use super::{index, wheel};
use crate::cache::cache_folder;
use crate::error::{DeviceError, Result};

const FOLDER_VARIABLE: &str = "SINTER_NVRTC";
const LIBRARY_NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];
/// Where the wheels of CUDA 13 and 12 put the library, below Python's packages.
const PYTHON_FOLDERS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];

/// An empty folder stands for the loader's path. Each library that will not do adds its reason to `passed_over`.
fn open_in(wanted: Wanted, folders: impl IntoIterator<Item = PathBuf>, passed_over: &mut String) -> Option<Library> {
    for path in folders.into_iter().flat_map(|folder| LIBRARY_NAMES.map(|name| folder.join(name))) {
        let why = match Library::open(&path) {
            Ok(library) => match wanted.objection(library.version) {
                None if library.architectures.contains(&wanted.sm()) => return Some(library),
                None => format!("({}) is too old for sm_{}", library.version, wanted.sm()),
                Some(objection) => format!("({}) {objection}", library.version),
            },
            Err(why) if path.is_absolute() && path.exists() => why,
            Err(_) => continue,
        };
        *passed_over += &format!("; {} {why}", path.display());
    }
    None
}

pub fn find(wanted: Wanted) -> Result<Library> {
    let mut passed_over = String::new();
    let (found, place) = match chosen_folder() {
        Some(folder) => {
            (open_in(wanted, [folder.clone()], &mut passed_over), format!("{FOLDER_VARIABLE} ({})", folder.display()))
        }
        None => {
            let installed = wheel::WHEELS.iter().filter(|wheel| wanted.objection(wheel.version).is_none());
            let installed = installed.filter_map(|wheel| folder_for(wheel).ok().filter(|own| wheel.is_installed(own)));
            let in_python = std::iter::once_with(site_packages).flatten();
            let below = |packages: PathBuf| PYTHON_FOLDERS.map(|folder| packages.join(folder));
            let folders = own_site_packages().flat_map(below).chain([PathBuf::new()]).chain(toolkit_folders());
            let folders = folders.chain(installed).chain(in_python.flat_map(below));
            let place = "the loader's path, the CUDA toolkit or Python's packages";
            (open_in(wanted, folders, &mut passed_over), place.into())
        }
    };
    found.ok_or_else(|| {
        let remedy = match wheel::suitable(wanted) {
            Some(wheel) => format!("Install NVIDIA's wheel {}=={}", wheel.package, wheel.version),
            None => "Update the driver".into(),
        };
        DeviceError(format!(
            "there is no usable NVRTC in {place}{passed_over}. {remedy}, or set {FOLDER_VARIABLE} to the folder of \
             another libnvrtc.so"
        ))
    })
}

pub fn find_or_install(wanted: Wanted) -> Result<Library> {
    let (missing, wheel) = match (find(wanted), wheel::suitable(wanted)) {
        (Err(missing), Some(wheel)) if chosen_folder().is_none() => (missing, wheel),
        (outcome, _) => return outcome,
    };
    let index_url = index::configured(|name| std::env::var(name).ok().filter(|value| !value.is_empty()));
    let index_url = index_url.ok_or_else(|| DeviceError(format!("{missing}. pip's settings forbid downloading it")))?;
    let (folder, shown_url) = (folder_for(wheel)?, index::without_credentials(&index_url));
    tracing::info!(
        "no usable NVRTC was found: downloading {} from {shown_url} into {}",
        wheel.version,
        folder.display()
    );
    let installed = wheel.install(&index_url, &folder).map_err(|why| why.to_string().replace(&index_url, &shown_url));
    installed.map_err(|why| DeviceError(format!("{missing}. Downloading it from {shown_url} failed: {why}")))?;
    find(wanted)
}

fn folder_for(wheel: &wheel::Wheel) -> Result<PathBuf> {
    Ok(cache_folder("nvrtc")?.join(wheel.version.to_string()))
}

fn chosen_folder() -> Option<PathBuf> {
    std::path::absolute(std::env::var_os(FOLDER_VARIABLE)?).ok()
}

/// Those with the highest names come first.
fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

fn toolkit_folders() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let usual = ["/usr/local", "/opt"].into_iter().flat_map(|parent| children(Path::new(parent)));
    let usual = usual.filter(|path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"cuda")));
    named.filter(|root| root.is_absolute()).chain(usual).flat_map(|root| [root.join("lib64"), root.join("lib")])
}

/// A wheel puts this program in `PREFIX/bin`, and the NVRTC that it depends on in `PREFIX/lib/pythonX.Y`.
fn own_site_packages() -> impl Iterator<Item = PathBuf> {
    let prefix = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.parent()?.to_owned()));
    let folders = prefix.into_iter().flat_map(|prefix| ["lib", "lib64"].map(|lib| children(&prefix.join(lib))));
    let is_python =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"));
    folders
        .flatten()
        .filter(is_python)
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)))
}

fn site_packages() -> Vec<PathBuf> {
    let output =
        Command::new("python3").args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null()).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    text.lines().map(PathBuf::from).filter(|path| path.is_absolute()).collect()
}
