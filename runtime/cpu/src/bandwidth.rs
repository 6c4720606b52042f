//! Measures how fast the threads read main memory, and how fast they multiply by weights that lie there.

use std::time::Instant;

use sinter_ir::{Graph, MatrixId, Op, WeightError, Weights};
use sinter_quant::Layout;

use crate::arithmetic::Arithmetic;
use crate::huge_pages::HugePages;
use crate::pool::Pool;
use crate::records::{Prepared, RecordMatrix};
use crate::simd::{Isa, vectorised};

/// Larger than a processor's caches.
const TOTAL_BYTES: usize = 1 << 30;
const TASK_BYTES: usize = 1 << 20;
/// One stream leaves a core's memory requests idle at each page's start.
const STREAMS: usize = 4;
const PASSES: usize = 4;

vectorised! {
    fn read_streams<S>(bytes: &[u8]) -> f32 {
        let (stream, vector_bytes) = (bytes.len() / STREAMS, S::LANES * size_of::<f32>());
        let mut seen = S::splat(0.0);
        for vector in 0..stream / vector_bytes {
            for index in 0..STREAMS {
                // SAFETY: the vector lies within its stream.
                seen = seen.xor(unsafe { S::load(bytes.as_ptr().add(index * stream + vector * vector_bytes).cast()) });
            }
        }
        seen.sum()
    }
}

/// Bytes per second in the best pass, when each task takes `task_bytes` of `all`.
fn best_rate(pool: &Pool, all: &[u8], task_bytes: usize, task: impl Fn(&[u8]) + Sync) -> f64 {
    let tasks = all.len() / task_bytes;
    let pass = |_| {
        let started = Instant::now();
        pool.run(tasks, &|number| task(&all[number * task_bytes..][..task_bytes]));
        (tasks * task_bytes) as f64 / started.elapsed().as_secs_f64()
    };
    (0..PASSES).map(pass).fold(0.0, f64::max)
}

fn read_rate(isa: Isa, pool: &Pool, all: &[u8]) -> f64 {
    best_rate(pool, all, TASK_BYTES, |bytes| _ = std::hint::black_box(read_streams(isa, bytes)))
}

/// Bytes per second.
pub(crate) fn measure(isa: Isa, pool: &Pool) -> f64 {
    let mut all = HugePages::new(TOTAL_BYTES);
    pool.fill(&mut all, TASK_BYTES, TASK_BYTES, |_, part| part.fill(1));
    read_rate(isa, pool, &all)
}

/// How fast the kernel for one scheme goes through weights that no cache holds, in bytes per second.
pub struct KernelRate {
    pub scheme: String,
    /// Of the matrix that was measured, or of its first rows.
    pub rows: usize,
    pub cols: usize,
    pub rounds_inputs: bool,
    /// Merely reading the same memory on the same threads, just before.
    pub read: f64,
    /// With each of `KernelRate::TOKENS` at once.
    pub multiply: [f64; KernelRate::TOKENS.len()],
}

impl KernelRate {
    /// A decode step, and one that verifies three drafts.
    pub const TOKENS: [usize; 2] = [1, 4];
}

/// Measures each scheme that the graph multiplies by, on copies of one of its matrices: an expert if it has any.
pub fn measure_kernels(
    graph: &Graph,
    weights: &dyn Weights,
    arithmetic: Arithmetic,
    threads: usize,
) -> Result<Vec<KernelRate>, WeightError> {
    let multiplied =
        graph.nodes.iter().filter_map(|node| if let Op::Linear { matrix, .. } = node.op { Some(matrix) } else { None });
    let mut ids: Vec<MatrixId> = multiplied.collect();
    ids.sort_by_key(|&id| (&weights.format(id).scheme, graph.matrix(id).experts.is_none()));
    ids.dedup_by_key(|id| &weights.format(*id).scheme);
    let (pool, mut all, mut rates) = (Pool::new(threads), HugePages::new(TOTAL_BYTES), Vec::new());
    for id in ids {
        let (format, cols) = (weights.format(id), graph.matrix(id).cols);
        let rows = graph.matrix(id).rows.min((4 * TASK_BYTES / cols).next_power_of_two());
        let Ok(layout) = Layout::new(rows, cols, format) else { continue };
        let Some(matrix) = RecordMatrix::new(&layout, arithmetic) else { continue };
        let (mut packed, mut x) = (vec![0; layout.bytes()], Prepared::default());
        layout.pack(&|plane, rows, out| weights.read_plane(id, 0, plane, rows, out), &mut packed)?;
        let copies = &mut all[..TOTAL_BYTES / packed.len() * packed.len()];
        pool.fill(copies, packed.len(), packed.len(), |_, copy| copy.copy_from_slice(&packed));
        matrix.prepare(&Vec::from_iter((0..cols).map(|col| (col as f32).sin())), &mut x);
        let read = read_rate(arithmetic.isa, &pool, copies);
        let multiply = KernelRate::TOKENS.map(|tokens| {
            best_rate(&pool, copies, packed.len(), |bytes| {
                let mut out = vec![0.0; tokens * matrix.rows()];
                matrix.multiply(bytes, 0..matrix.tiles(), &vec![&x; tokens], &mut out);
                std::hint::black_box(out);
            })
        });
        rates.push(KernelRate {
            scheme: format.scheme.clone(),
            rows,
            cols,
            rounds_inputs: matrix.rounds_inputs(),
            read,
            multiply,
        });
    }
    Ok(rates)
}
