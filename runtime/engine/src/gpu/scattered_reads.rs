//! Reads many small rows, on as many threads as their pace calls for.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rayon::ThreadPool;

use crate::EngineError;

/// Cold reads wait on the disk, not on the processor, so a deep queue pays.
pub const READER_THREADS: usize = 32;

/// An idle core can take this long to wake. Each reader that is woken has at least this much to do.
const WAKING: Duration = Duration::from_micros(150);

/// The pace is judged after this long, which is about one read from a disk.
const SAMPLING: Duration = Duration::from_micros(50);

const MOST_ROWS_PER_JOB: usize = 64;

type ReadRow = dyn Fn(usize, &mut [u8]) -> Result<(), EngineError> + Send + Sync;

pub struct ScatteredReads {
    /// Distinct, and in order.
    rows: Vec<usize>,
    row_bytes: usize,
    job_rows: usize,
    read_row: Box<ReadRow>,
    /// Jobs that run together lie far apart, so that they seldom share a file or its locks.
    order: Vec<usize>,
    taken: AtomicUsize,
    results: Vec<OnceLock<Result<Vec<u8>, EngineError>>>,
}

impl ScatteredReads {
    /// The caller reads too, and never waits for a reader that has yet to wake.
    pub fn run(
        readers: &ThreadPool,
        rows: Vec<usize>,
        row_bytes: usize,
        read_row: Box<ReadRow>,
    ) -> Result<Arc<ScatteredReads>, EngineError> {
        let job_rows = (rows.len() / (8 * READER_THREADS)).clamp(1, MOST_ROWS_PER_JOB);
        let mut order: Vec<usize> = (0..rows.len().div_ceil(job_rows)).collect();
        order.sort_unstable_by_key(|job| job.reverse_bits());
        let (taken, results) = (AtomicUsize::new(0), vec![OnceLock::new(); order.len()]);
        let reads = Arc::new(ScatteredReads { rows, row_bytes, job_rows, read_row, order, taken, results });

        let (start, mut done, mut woken) = (Instant::now(), 0, 0);
        while reads.run_next() {
            done += 1;
            if woken < READER_THREADS && start.elapsed() > SAMPLING {
                let left = reads.order.len().saturating_sub(reads.taken.load(Ordering::Relaxed));
                let alone = start.elapsed().mul_f64(left as f64 / f64::from(done));
                while woken < (alone.div_duration_f64(WAKING) as usize).min(left).min(READER_THREADS) {
                    let reads = reads.clone();
                    readers.spawn(move || while reads.run_next() {});
                    woken += 1;
                }
            }
        }
        match reads.order.iter().find_map(|&job| reads.result(job).as_ref().err()) {
            Some(error) => Err(error.clone()),
            None => Ok(reads),
        }
    }

    /// Runs the job, or waits for the thread that is running it.
    fn result(&self, job: usize) -> &Result<Vec<u8>, EngineError> {
        self.results[job].get_or_init(|| {
            let rows = &self.rows[job * self.job_rows..self.rows.len().min((job + 1) * self.job_rows)];
            let mut bytes = vec![0; rows.len() * self.row_bytes];
            rows.iter().zip(bytes.chunks_mut(self.row_bytes)).try_for_each(|(&row, out)| (self.read_row)(row, out))?;
            Ok(bytes)
        })
    }

    fn run_next(&self) -> bool {
        let Some(&job) = self.order.get(self.taken.fetch_add(1, Ordering::Relaxed)) else { return false };
        if self.result(job).is_err() {
            self.taken.store(self.order.len(), Ordering::Relaxed);
        }
        true
    }

    /// Of one of the rows that were read.
    pub fn bytes_of(&self, row: usize) -> &[u8] {
        let at = self.rows.partition_point(|&other| other < row);
        let bytes = self.result(at / self.job_rows).as_ref().expect("`run` reports failures");
        &bytes[at % self.job_rows * self.row_bytes..][..self.row_bytes]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(readers: &ThreadPool, count: usize, bad_row: usize) -> Result<Arc<ScatteredReads>, EngineError> {
        let read_row = move |row: usize, out: &mut [u8]| {
            out.copy_from_slice(&(row as u64).to_le_bytes());
            if row == bad_row { Err(EngineError("gone".into())) } else { Ok(()) }
        };
        ScatteredReads::run(readers, (0..count).map(|at| 3 * at).collect(), 8, Box::new(read_row))
    }

    #[test]
    fn every_row_arrives_and_one_unreadable_row_fails_them_all() {
        let readers = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
        for count in [2, 700, 100_001] {
            let reads = read(&readers, count, 1).unwrap();
            assert!((0..count).all(|at| reads.bytes_of(3 * at) == (3 * at as u64).to_le_bytes()));
            assert_eq!(read(&readers, count, count / 2 * 3).err().unwrap().0, "gone");
        }
    }

    #[test]
    fn reads_end_though_no_reader_is_free() {
        let readers = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        let (_held, release) = std::sync::mpsc::channel::<()>();
        readers.spawn(move || _ = release.recv());
        assert_eq!(read(&readers, 100_000, 1).unwrap().bytes_of(3), 3u64.to_le_bytes());
    }
}
