//! Finds NVRTC, or installs it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sinter_progress::Progress;

use super::Nvrtc;
use crate::cache::cache_folder;
use crate::device::{DeviceError, Result};

const FOLDER_VARIABLE: &str = "SINTER_NVRTC";

/// Newest first: a major version, its wheel, and where the wheel puts the library.
const WHEELS: [(u32, &str, &str); 2] = [
    (13, "nvidia-cuda-nvrtc==13.0.*", "nvidia/cu13/lib"),
    (12, "nvidia-cuda-nvrtc-cu12==12.9.*", "nvidia/cuda_nvrtc/lib"),
];

#[derive(Clone, Copy)]
pub struct Wanted {
    oldest: (u32, u32),
    /// A driver cannot load what a newer major version compiled.
    newest_major: u32,
}

impl Wanted {
    /// Able to compile for every supported card.
    pub const ANY: Wanted = Wanted { oldest: (12, 8), newest_major: u32::MAX };

    pub fn for_driver(driver_major: u32, sm: u32) -> Wanted {
        Wanted { oldest: if sm >= 100 { (12, 8) } else { (12, 0) }, newest_major: driver_major }
    }

    fn wheel(self) -> &'static str {
        WHEELS.iter().find(|wheel| wheel.0 <= self.newest_major).unwrap_or(&WHEELS[1]).1
    }

    /// An empty folder stands for the loader's path.
    fn open_in(self, folders: impl IntoIterator<Item = PathBuf>, passed_over: &mut Vec<String>) -> Option<Nvrtc> {
        for folder in folders {
            for (major, ..) in WHEELS {
                let path = folder.join(format!("libnvrtc.so.{major}"));
                let why = match Nvrtc::open(&path) {
                    Ok(_) if major > self.newest_major => "is newer than the driver",
                    Ok(nvrtc) if nvrtc.version < self.oldest => "is too old",
                    Ok(nvrtc) => return Some(nvrtc),
                    Err(_) if path.exists() => "does not load",
                    Err(_) => continue,
                };
                passed_over.push(format!("; {} {why}", path.display()));
            }
        }
        None
    }
}

pub fn find(wanted: Wanted) -> Result<Nvrtc> {
    let mut passed_over = Vec::new();
    let (found, place) = match chosen_folder() {
        Some(folder) => {
            (wanted.open_in([folder.clone()], &mut passed_over), format!("{FOLDER_VARIABLE} ({})", folder.display()))
        }
        None => {
            let installed =
                cache_folder("nvrtc").into_iter().flat_map(|folder| children(&folder)).flat_map(wheel_folders);
            let in_python = std::iter::once_with(site_packages).flatten().flat_map(wheel_folders);
            let folders = std::iter::once(PathBuf::new()).chain(toolkit_folders()).chain(installed).chain(in_python);
            (
                wanted.open_in(folders, &mut passed_over),
                "the loader's path, the CUDA toolkit or Python's packages".into(),
            )
        }
    };
    found.ok_or_else(|| {
        let (notes, wheel) = (passed_over.concat(), wanted.wheel());
        DeviceError(format!(
            "there is no usable NVRTC in {place}{notes}. Run `pip install '{wheel}'`, or set {FOLDER_VARIABLE} to the \
             folder that holds libnvrtc.so"
        ))
    })
}

pub fn find_or_install(wanted: Wanted) -> Result<Nvrtc> {
    match find(wanted) {
        Err(missing) if chosen_folder().is_none() => {
            install(wanted.wheel()).map_err(|why| DeviceError(format!("{missing}. Installing it failed: {why}")))?;
            find(wanted)
        }
        outcome => outcome,
    }
}

fn install(wheel: &str) -> std::result::Result<(), String> {
    let folder = cache_folder("nvrtc").map_err(|error| error.0)?;
    tracing::warn!("NVRTC was not found: installing NVIDIA's wheel {wheel} into {} with pip", folder.display());
    let _installing = Progress::waiting("installing NVRTC");
    // Staged out of the search's sight, so that an interrupted installation is never found.
    let staged = tempfile::tempdir_in(folder.join("..")).map_err(|error| error.to_string())?;
    let mut pip = Command::new("python3");
    pip.current_dir(staged.path()).args(["-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"]);
    let output = pip.args(["--target", "wheel", wheel]).stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("cannot run python3: {error}"))?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).trim().lines().last().unwrap_or("pip failed").into());
    }
    let destination = folder.join(wheel.split('=').next().unwrap_or(wheel));
    match std::fs::rename(staged.path().join("wheel"), &destination) {
        Err(error) if !destination.exists() => Err(error.to_string()),
        _ => Ok(()),
    }
}

fn chosen_folder() -> Option<PathBuf> {
    std::path::absolute(std::env::var_os(FOLDER_VARIABLE)?).ok()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

fn wheel_folders(packages: PathBuf) -> [PathBuf; 2] {
    WHEELS.map(|wheel| packages.join(wheel.2))
}

fn toolkit_folders() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let usual = ["/usr/local", "/opt"].into_iter().flat_map(|parent| children(Path::new(parent)));
    let usual = usual.filter(|path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"cuda")));
    named.filter(|root| root.is_absolute()).chain(usual).flat_map(|root| [root.join("lib64"), root.join("lib")])
}

fn site_packages() -> Vec<PathBuf> {
    let output =
        Command::new("python3").args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null()).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    text.lines().map(PathBuf::from).filter(|path| path.is_absolute()).collect()
}
