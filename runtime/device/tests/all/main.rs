//! One suite for both devices, and the faults that the emulator must catch.

mod commands;
mod faults;
mod nvrtc;
mod wrappers;

use sinter_device::{Buffer, Cuda, Device, Emulator, KernelId, KernelSource, Launch};

const HEADERS: &[(&str, &str)] = &[
    ("simt.cuh", include_str!("../../../../codegen/src/kernels/include/simt.cuh")),
    ("device.cuh", include_str!("../../../../codegen/src/kernels/include/device.cuh")),
    ("host.h", include_str!("../../../../codegen/src/kernels/include/host.h")),
];

fn skip(need: &str, why: impl std::fmt::Display) {
    let required = std::env::var("SINTER_REQUIRE").unwrap_or_default();
    assert!(!required.split(',').any(|name| name == need), "{need} is required: {why}");
    eprintln!("skipped for want of {need}: {why}");
}

/// The emulator, and the GPU if there is one.
fn devices() -> Vec<Box<dyn Device>> {
    let mut devices: Vec<Box<dyn Device>> = vec![Box::new(Emulator::new())];
    match Cuda::open() {
        Ok(cuda) => devices.push(Box::new(cuda)),
        Err(why) => skip("gpu", why),
    }
    devices
}

/// A kernel with the arguments `in` and `out`, and `t` for the thread's index.
fn source(name: &str, body: &str) -> KernelSource {
    let text = format!(
        "#include \"simt.cuh\"\nnamespace {name}_ns {{\nstruct Args {{ const u32* in; u32* out; }};\n\
         KERNEL({name}, 128, 1, Args) {{\nconst u32* in = args.in; u32* out = args.out; const int t = thread_index();\n\
         u32* shared = (u32*)shared_memory();\n{body}\n}}\n}}\n"
    );
    KernelSource { name: name.into(), text }
}

fn launch(kernel: KernelId, blocks: u32, threads: u32, input: Buffer, output: Buffer) -> Launch {
    Launch {
        kernel,
        grid: [blocks, 1],
        threads,
        shared_bytes: 1024,
        args: vec![input.into(), output.into()],
        dependent: false,
        persistent: None,
    }
}

fn upload(device: &dyn Device, words: &[u32]) -> Buffer {
    let buffer = device.alloc(4 * words.len() as u64).unwrap();
    device.upload(buffer, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>()).unwrap();
    buffer
}

fn download(device: &dyn Device, buffer: Buffer, words: usize) -> Vec<u32> {
    let mut bytes = vec![0; 4 * words];
    device.download(&mut bytes, buffer).unwrap();
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

/// Runs one block, and returns the first `words` of `out`.
fn run(device: &dyn Device, body: &str, threads: u32, input: &[u32], words: usize) -> Result<Vec<u32>, String> {
    let kernel = device.compile(HEADERS, &[source("probe", body)]).map_err(|error| error.0)?[0];
    let output = device.alloc(4 * words as u64).unwrap();
    device.launch(&launch(kernel, 1, threads, upload(device, input), output)).map_err(|error| error.0)?;
    Ok(download(device, output, words))
}
