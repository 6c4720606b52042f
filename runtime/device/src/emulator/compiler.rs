//! Compiles kernel texts into shared libraries with the host's C++ compiler.
//!
//! Kernels are compiled in batches, to parse the headers once. The cache holds a link to the batch for each kernel.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use libloading::Library;
use rayon::prelude::*;
use sinter_progress::Progress;

use super::abi::Kernel;
use crate::cache::{self, cache_folder};
use crate::error::{DeviceError, Result};
use crate::source::{Headers, KernelSource, check_names, first_lines};

const MAX_BATCH_KERNELS: usize = 32;

const FLAGS: &[&str] = &[
    "-std=c++17",
    // With GCC 12, these compile kernels in two thirds of the time of -O1, and the kernels run as fast.
    "-Og",
    "-finline-small-functions",
    "-finline-functions-called-once",
    "-shared",
    "-fPIC",
    "-pipe",
    // Linking the C++ library would take as long as compiling a kernel.
    "-nodefaultlibs",
    "-w",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-math-errno",
    "-fno-asynchronous-unwind-tables",
    "-ffp-contract=off",
    // A misaligned access is a fault on the GPU.
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
];

pub struct Loaded {
    pub name: String,
    pub kernel: Kernel,
    _library: Library,
}

struct Toolchain {
    program: OsString,
    flags: Vec<&'static str>,
}

pub fn compile(headers: &Headers, kernels: &[KernelSource]) -> Result<Vec<Loaded>> {
    check_names(headers, kernels)?;
    let toolchain = Toolchain::from_environment();
    let identity = format!("{} {:?} {:?}", std::env::consts::ARCH, toolchain.program, toolchain.flags);
    let folder = cache_folder("emulator")?;
    let paths: Vec<_> =
        kernels.iter().map(|kernel| folder.join(kernel.cache_key(headers, &identity) + ".so")).collect();
    // The kernels of one batch are links to one file, which is read once.
    let mut whole_by_inode = HashMap::new();
    let mut is_whole = |path: &Path| {
        path.metadata()
            .is_ok_and(|file| *whole_by_inode.entry(file.ino()).or_insert_with(|| cache::read(path).is_some()))
    };
    let missing: Vec<_> = kernels.iter().zip(&paths).filter(|(_, path)| !is_whole(path)).collect();
    let progress = Progress::items("compiling kernels", missing.len());
    // A text that starts with a definition changes the headers, which it then cannot share.
    let (alone, alike): (Vec<_>, Vec<_>) =
        missing.into_iter().partition(|(kernel, _)| kernel.text.starts_with("#define"));
    let count = alike.len().div_ceil(MAX_BATCH_KERNELS).next_multiple_of(rayon::current_num_threads()).min(alike.len());
    let shared = (0..count).map(|first| Vec::from_iter(alike.iter().copied().skip(first).step_by(count)));
    let batches = Vec::from_iter(alone.into_iter().map(|own| vec![own]).chain(shared));
    batches.par_iter().with_max_len(1).try_for_each(|batch| {
        toolchain.build(&folder, headers, batch).map(|()| progress.advance(batch.len() as u64))
    })?;
    kernels.iter().zip(&paths).map(|(kernel, path)| load(&kernel.name, path)).collect()
}

impl Toolchain {
    fn from_environment() -> Toolchain {
        #[cfg(target_arch = "x86_64")]
        let fused_multiply = is_x86_feature_detected!("fma").then_some("-mfma");
        #[cfg(not(target_arch = "x86_64"))]
        let fused_multiply = None;
        let flags = FLAGS.iter().copied().chain(fused_multiply).collect();
        Toolchain { program: std::env::var_os("CXX").unwrap_or_else(|| "c++".into()), flags }
    }

    fn build(&self, folder: &Path, headers: &Headers, batch: &[(&KernelSource, &PathBuf)]) -> Result<()> {
        let unwritable = |error| DeviceError(format!("cannot write to the kernel cache {}: {error}", folder.display()));
        let scratch = tempfile::tempdir_in(folder).map_err(unwritable)?;
        let unit: String =
            batch.iter().map(|(kernel, _)| format!("#line 1 \"{}.cu\"\n{}\n", kernel.name, kernel.text)).collect();
        for (name, text) in headers.iter().chain(&[("batch.cpp", unit.as_str())]) {
            fs::write(scratch.path().join(name), text).map_err(unwritable)?;
        }
        let mut command = Command::new(&self.program);
        command.current_dir(scratch.path()).args(&self.flags).args(["batch.cpp", "-o", "batch.so", "-lm"]);
        let output = command.output().map_err(|error| {
            DeviceError(format!(
                "the emulator cannot run the C++ compiler {:?}: {error}; install g++ or set CXX",
                self.program
            ))
        })?;
        if !output.status.success() {
            let log = first_lines(&String::from_utf8_lossy(&output.stderr));
            return Err(DeviceError(format!("the C++ compiler refused a kernel ({}):\n{log}", output.status)));
        }
        let (library, staged) = (scratch.path().join("batch.so"), scratch.path().join("staged"));
        fs::read(&library).and_then(|contents| cache::write(&library, &contents)).map_err(unwritable)?;
        for (_, path) in batch {
            fs::hard_link(&library, &staged).or_else(|_| fs::copy(&library, &staged).map(drop)).map_err(unwritable)?;
            fs::rename(&staged, path).map_err(unwritable)?;
        }
        Ok(())
    }
}

fn load(name: &str, path: &Path) -> Result<Loaded> {
    let refuse = |error: libloading::Error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        _ = fs::remove_file(path);
        DeviceError(format!("cannot load the kernel {name}, which is now out of the cache: {cause}"))
    };
    // SAFETY: the library is a compiled kernel text, in which the KERNEL macro defines `name` as a `Kernel`.
    unsafe {
        let library = Library::new(path).map_err(refuse)?;
        let kernel = **library.get::<*const Kernel>(name).map_err(refuse)?;
        Ok(Loaded { name: name.into(), kernel, _library: library })
    }
}
