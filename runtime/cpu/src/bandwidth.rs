//! Measures how fast the threads read main memory.

use std::time::Instant;

use crate::Isa;
use crate::pool::Pool;
use crate::simd::vectorised;

/// Larger than a processor's caches.
const TOTAL_BYTES: usize = 1 << 30;
const TASK_BYTES: usize = 1 << 20;
/// One stream leaves a core's memory requests idle at each page's start.
const STREAMS: usize = 4;
const PASSES: usize = 4;

vectorised! {
    fn sum_streams<S>(values: &[f32]) -> f32 {
        let stream = values.len() / STREAMS;
        let mut sums = [S::splat(0.0); STREAMS];
        for vector in 0..stream / S::LANES {
            for (index, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the vector lies within its stream.
                let loaded = unsafe { S::load(values.as_ptr().add(index * stream + vector * S::LANES)) };
                *sum = loaded.mul_add(loaded, *sum);
            }
        }
        sums.iter().map(|sum| sum.sum()).sum()
    }
}

/// Bytes per second in the best pass.
pub(crate) fn measure(isa: Isa, pool: &Pool) -> f64 {
    let task_floats = TASK_BYTES / size_of::<f32>();
    let mut values = vec![0f32; TOTAL_BYTES / size_of::<f32>()];
    pool.fill(&mut values, task_floats, task_floats, |_, part| part.fill(1.0));
    let pass = |_| {
        let started = Instant::now();
        pool.run(TOTAL_BYTES / TASK_BYTES, &|task| {
            std::hint::black_box(sum_streams(isa, &values[task * task_floats..][..task_floats]));
        });
        TOTAL_BYTES as f64 / started.elapsed().as_secs_f64()
    };
    (0..PASSES).map(pass).fold(0.0, f64::max)
}
