//! Compiles kernel texts with NVRTC, which needs no GPU, and caches the results.

mod index;
mod library;
mod search;
mod version;
mod wheel;

use std::path::Path;
use std::sync::{Arc, Mutex, Once, PoisonError};

use rayon::prelude::*;
use sinter_progress::Progress;

use self::library::{Library, Output};
pub use self::version::Version;
pub(crate) use self::version::{Target, Wanted};
use crate::cache::{self, cache_folder};
use crate::error::{DeviceError, Result};
use crate::source::{Headers, KernelSource, check_names};

/// NVRTC recurses deeply, and expects a main thread's stack.
const COMPILER_STACK_BYTES: usize = 32 << 20;
/// The assembler's default level can spill a few words to save a few instructions. Such a kernel tries these in turn.
const OTHER_REGISTER_LEVELS: [u32; 2] = [2, 7];
/// A library that suits this target suits the older ones too.
const NEWEST_TARGET_SM: u32 = 120;

#[derive(Clone)]
pub struct Nvrtc(Arc<Library>);

/// A compiled kernel, and what each of its threads needs according to the assembler.
#[derive(Clone, Debug, PartialEq)]
pub struct Cubin {
    pub image: Vec<u8>,
    pub registers: u32,
    pub spill_bytes: u32,
    pub stack_bytes: u32,
}

impl Nvrtc {
    /// Looks for a library that suits every target: in `SINTER_NVRTC`, on the loader's path, in the CUDA toolkit, in
    /// Sinter's cache and in Python's packages.
    pub fn find() -> Result<Nvrtc> {
        search::find(Wanted { target: Target::Cubin(NEWEST_TARGET_SM), driver: None }).map(Arc::new).map(Nvrtc)
    }

    /// Looks for a library that compiles for `sm`, and downloads one into Sinter's cache if there is none.
    pub fn find_or_install(sm: u32) -> Result<Nvrtc> {
        Nvrtc::suiting(Wanted { target: Target::Cubin(sm), driver: None })
    }

    pub(crate) fn suiting(wanted: Wanted) -> Result<Nvrtc> {
        // The devices of one process share a search, and any download.
        static FOUND: Mutex<Vec<(Wanted, Nvrtc)>> = Mutex::new(Vec::new());
        let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, nvrtc)) = found.iter().find(|earlier| earlier.0 == wanted) {
            return Ok(nvrtc.clone());
        }
        let nvrtc = Nvrtc(Arc::new(search::find_or_install(wanted)?));
        found.push((wanted, nvrtc.clone()));
        Ok(nvrtc)
    }

    pub fn version(&self) -> Version {
        self.0.version
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Compiles in parallel whatever the disk cache lacks.
    pub fn compile(&self, headers: &Headers, kernels: &[KernelSource], sm: u32) -> Result<Vec<Cubin>> {
        self.compile_for(headers, kernels, Target::Cubin(sm))
    }

    pub(crate) fn compile_for(
        &self,
        headers: &Headers,
        kernels: &[KernelSource],
        target: Target,
    ) -> Result<Vec<Cubin>> {
        check_names(headers, kernels)?;
        let (architecture, output) = match target {
            // `wgmma` needs the variant that is for this one architecture.
            Target::Cubin(90) => ("-arch=sm_90a".to_owned(), Output::Cubin),
            Target::Cubin(sm) => (format!("-arch=sm_{sm}"), Output::Cubin),
            Target::Ptx(sm) => (format!("-arch=compute_{sm}"), Output::Ptx),
        };
        let mut options = vec![architecture.as_str(), "-std=c++17", "-default-device", "--ptxas-options=-v"];
        if self.version() >= Version::new(12, 9, 0) {
            // A hit in NVRTC's own cache would skip the assembler's report.
            options.push("--no-cache");
        }
        let identity = format!("{} {options:?} {OTHER_REGISTER_LEVELS:?}", self.version());
        let folder = cache_folder("cubins")?;
        let progress = Progress::items("compiling kernels", kernels.len());
        let warning = Once::new();
        let compile = |kernel: &KernelSource| {
            let path = folder.join(kernel.cache_key(headers, &identity));
            if let Some(cubin) = cache::read(&path).and_then(|bytes| Cubin::decode(&bytes)) {
                progress.skip(1);
                return Ok(cubin);
            }
            let assemble = |options: &[&str]| {
                let (image, log) = (self.0.compile(headers, kernel, options, output)).map_err(|why| {
                    DeviceError(format!("NVRTC refused the kernel {} ({architecture}):\n{why}", kernel.name))
                })?;
                Ok(Cubin::reported(image, &log))
            };
            let mut cubin = assemble(&options)?;
            for level in OTHER_REGISTER_LEVELS {
                if cubin.spill_bytes > 0 {
                    let option = format!("--ptxas-options=--register-usage-level={level}");
                    let other = assemble(&[&options[..], &[&option]].concat())?;
                    cubin = std::cmp::min_by_key(cubin, other, |cubin| cubin.spill_bytes);
                }
            }
            progress.advance(1);
            if let Err(error) = cache::write(&path, &cubin.encode()) {
                let advice = "They will be compiled at every start. Free some space, or set SINTER_CACHE_DIR";
                warning.call_once(|| tracing::warn!("cannot cache kernels in {}: {error}. {advice}", folder.display()));
            }
            Ok(cubin)
        };
        let pool = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads());
        let pool = pool.stack_size(COMPILER_STACK_BYTES).build();
        let pool = pool.map_err(|error| DeviceError(format!("cannot start the compiler's threads: {error}")))?;
        pool.install(|| kernels.par_iter().with_max_len(1).map(compile).collect())
    }
}

/// The largest number that `unit` follows.
fn largest_before(log: &str, unit: &str) -> u32 {
    log.match_indices(unit).filter_map(|(at, _)| log[..at].rsplit(' ').next()?.parse().ok()).max().unwrap_or(0)
}

impl Cubin {
    fn reported(image: Vec<u8>, log: &str) -> Cubin {
        Cubin {
            image,
            registers: largest_before(log, " registers"),
            spill_bytes: largest_before(log, " bytes spill stores"),
            stack_bytes: largest_before(log, " bytes stack frame"),
        }
    }

    fn encode(&self) -> Vec<u8> {
        [[self.registers, self.spill_bytes, self.stack_bytes].map(u32::to_le_bytes).as_flattened(), &self.image]
            .concat()
    }

    fn decode(bytes: &[u8]) -> Option<Cubin> {
        let (words, image) = bytes.split_at_checked(12)?;
        let word = |index: usize| u32::from_le_bytes(words.as_chunks().0[index]);
        Some(Cubin { image: image.into(), registers: word(0), spill_bytes: word(1), stack_bytes: word(2) })
    }
}
