//! Measures how fast the device reads its own memory.

use sinter_codegen::HEADERS;
use sinter_device::{Buffer, Command, Device, KernelSource, Launch};
use sinter_engine::EngineError;

/// As in `bandwidth.cu`.
const THREADS: u32 = 256;
const BLOCK_BYTES: u64 = THREADS as u64 * 8 * 16;

/// About a gigabyte on a large card: far more than its L2.
const BYTES_PER_MULTIPROCESSOR: u64 = 8 << 20;
const RUNS: usize = 5;

/// Bytes per second, in the best run. It reads `resident`, unless there is room for more.
pub fn measure(device: &dyn Device, resident: Buffer) -> Result<f64, EngineError> {
    let info = device.info()?;
    let wanted = BYTES_PER_MULTIPROCESSOR * u64::from(info.multiprocessors);
    let affordable = wanted.min(info.free_bytes / 2).max(BLOCK_BYTES);
    let scratch = ((resident.len() as u64) < affordable).then(|| device.alloc(affordable)).transpose()?;
    let read = scratch.unwrap_or(resident.slice(..resident.len().min(2 * wanted as usize)));

    let source = KernelSource { name: "read_memory".into(), text: include_str!("bandwidth.cu").into() };
    let (kernel, sink) = (device.compile(HEADERS, &[source])?[0], device.alloc(4)?);
    let blocks = read.len() as u64 / BLOCK_BYTES;
    let args = vec![read.into(), sink.into()];
    let launch = Launch {
        kernel,
        grid: [blocks as u32, 1],
        threads: THREADS,
        shared_bytes: 0,
        args,
        dependent: false,
        persistent: None,
    };
    let seconds = device.time(&vec![Command::Launch(launch); RUNS])?;
    scratch.into_iter().chain([sink]).try_for_each(|buffer| device.free(buffer))?;
    // The first launch only starts the clock.
    Ok((blocks * BLOCK_BYTES) as f64 / seconds.into_iter().skip(1).fold(f64::INFINITY, f64::min))
}
