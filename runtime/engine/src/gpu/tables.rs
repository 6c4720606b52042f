//! Fetches from the checkpoint's files the rows of streamed tables that a step needs, still packed.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use rayon::prelude::*;
use sinter_codegen::StagedRows;
use sinter_lowering::HostIndex;
use sinter_weights::Model;

use super::step::InputLayout;
use crate::{EngineError, Span};

/// Cold reads wait on the disk, not on the processor, so a deep queue pays.
const READER_THREADS: usize = 32;

/// About what it takes to wake a reader. Each one woken must have at least this much to do.
const WAKING: Duration = Duration::from_micros(50);

/// The pace of reading is judged after this long.
const SAMPLING: Duration = Duration::from_micros(20);

const MOST_ROWS_PER_JOB: usize = 64;

/// Fewer than these are not worth another thread.
const TOKENS_PER_THREAD: usize = 64;
const COPIES_PER_THREAD: usize = 4096;

fn rows_wanted(index: &HostIndex, span: &Span) -> Vec<usize> {
    let (positions, rows) = (span.start..span.tokens.len(), |position| index.rows(span.tokens, position));
    if positions.len() < 2 * TOKENS_PER_THREAD {
        return positions.flat_map(rows).collect();
    }
    positions.into_par_iter().with_min_len(TOKENS_PER_THREAD).flat_map_iter(rows).collect()
}

/// The distinct rows of one plane, in order, and their bytes.
struct Fetched {
    tile_rows: usize,
    row_bytes: usize,
    rows: Vec<usize>,
    bytes: Vec<u8>,
}

impl Fetched {
    fn copy_out(&self, wanted: &[usize], out: &mut [u8]) {
        let copy = |(wanted, out): (&[usize], &mut [u8])| {
            for (row, bytes) in wanted.iter().zip(out.chunks_exact_mut(self.row_bytes)) {
                let row = row / self.tile_rows;
                let at = self.rows.partition_point(|&other| other < row);
                bytes.copy_from_slice(&self.bytes[at * self.row_bytes..][..self.row_bytes]);
            }
        };
        if wanted.len() <= COPIES_PER_THREAD {
            return copy((wanted, out));
        }
        wanted.par_chunks(COPIES_PER_THREAD).zip(out.par_chunks_mut(COPIES_PER_THREAD * self.row_bytes)).for_each(copy);
    }
}

pub struct TableReader {
    readers: rayon::ThreadPool,
}

impl TableReader {
    pub fn new() -> Result<TableReader, EngineError> {
        let readers = rayon::ThreadPoolBuilder::new().num_threads(READER_THREADS).build();
        Ok(TableReader {
            readers: readers.map_err(|error| EngineError(format!("cannot start table readers: {error}")))?,
        })
    }

    /// Reads each distinct row once.
    pub fn stage(
        &self,
        model: &Model,
        staged: &[StagedRows],
        spans: &[Span],
        layout: &InputLayout,
        out: &mut [u8],
    ) -> Result<(), EngineError> {
        for (StagedRows { table, index }, offsets) in staged.iter().zip(&layout.staged) {
            let wanted: Vec<usize> = spans.iter().flat_map(|span| rows_wanted(index, span)).collect();
            let mut sorted = wanted.clone();
            if sorted.len() > COPIES_PER_THREAD {
                sorted.par_sort_unstable()
            } else {
                sorted.sort_unstable()
            }
            let planes = model.weights.format(*table).planes.iter().map(|plane| {
                let mut rows: Vec<_> = sorted.iter().map(|row| row / plane.tile_rows).collect();
                rows.dedup();
                let row_bytes = plane.row_bytes(model.graph.matrix(*table).cols);
                Fetched { tile_rows: plane.tile_rows, row_bytes, bytes: vec![0; rows.len() * row_bytes], rows }
            });
            let mut planes: Vec<_> = planes.collect();
            self.read_all(&mut planes, |plane, row, bytes| {
                model.weights.read_plane(*table, 0, plane, row..row + 1, bytes).map_err(|error| EngineError(error.0))
            })?;
            planes.iter().zip(offsets).for_each(|(plane, &offset)| plane.copy_out(&wanted, &mut out[offset..]));
        }
        Ok(())
    }

    /// The caller reads, and wakes as many readers to help as its pace calls for.
    fn read_all(
        &self,
        planes: &mut [Fetched],
        read: impl Fn(usize, usize, &mut [u8]) -> Result<(), EngineError> + Sync,
    ) -> Result<(), EngineError> {
        let mut jobs = Vec::new();
        for (plane, Fetched { row_bytes, rows, bytes, .. }) in planes.iter_mut().enumerate() {
            let job_rows = (rows.len() / (8 * READER_THREADS)).clamp(1, MOST_ROWS_PER_JOB);
            let parts = rows.chunks(job_rows).zip(bytes.chunks_mut(job_rows * *row_bytes)).enumerate();
            jobs.extend(parts.map(|(number, (rows, bytes))| (number, plane, rows, Mutex::new(bytes))));
        }
        // Jobs that run together then lie far apart, and seldom share a file or its locks.
        jobs.sort_unstable_by_key(|job| job.0.reverse_bits());

        let (taken, failure) = (AtomicUsize::new(0), OnceLock::new());
        let run_next = || {
            let Some((_, plane, rows, bytes)) = jobs.get(taken.fetch_add(1, Ordering::Relaxed)) else { return false };
            let mut bytes = bytes.lock().expect("each job is taken once");
            let row_bytes = bytes.len() / rows.len();
            let mut reads = rows.iter().zip(bytes.chunks_exact_mut(row_bytes));
            if let Err(error) = reads.try_for_each(|(&row, bytes)| read(*plane, row, bytes)) {
                failure.get_or_init(|| error);
            }
            failure.get().is_none()
        };
        self.readers.in_place_scope(|scope| {
            let (start, mut done, mut woken) = (Instant::now(), 0, 0);
            while run_next() {
                done += 1;
                if start.elapsed() < SAMPLING {
                    continue;
                }
                let left = jobs.len().saturating_sub(taken.load(Ordering::Relaxed));
                let alone = start.elapsed().mul_f64(left as f64 / f64::from(done));
                let helpers = (alone.div_duration_f64(WAKING) as usize).saturating_sub(2).min(left).min(READER_THREADS);
                (woken..helpers).for_each(|_| scope.spawn(|_| while run_next() {}));
                woken = woken.max(helpers);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plane(tile_rows: usize, rows: usize) -> Fetched {
        Fetched { tile_rows, row_bytes: 8, rows: (0..rows).collect(), bytes: vec![0; 8 * rows] }
    }

    #[test]
    fn many_rows_arrive_in_the_order_wanted() {
        let mut planes = [plane(1, 30_000), plane(1000, 30)];
        let number = |plane: usize, row: usize| ((plane << 32 | row) as u64).to_le_bytes();
        let read = |plane, row, bytes: &mut [u8]| {
            bytes.copy_from_slice(&number(plane, row));
            Ok(())
        };
        TableReader::new().unwrap().read_all(&mut planes, read).unwrap();
        let wanted: Vec<usize> = (0..3 * COPIES_PER_THREAD + 5).map(|at| at * 7919 % 30_000).collect();
        for (index, plane) in planes.iter().enumerate() {
            let mut out = vec![0; 8 * wanted.len()];
            plane.copy_out(&wanted, &mut out);
            assert!(out.into_iter().eq(wanted.iter().flat_map(|row| number(index, row / plane.tile_rows))));
        }
    }

    #[test]
    fn one_unreadable_row_fails_the_step() {
        let read = |_, row, _: &mut [u8]| if row == 20_001 { Err(EngineError("gone".into())) } else { Ok(()) };
        assert_eq!(TableReader::new().unwrap().read_all(&mut [plane(1, 30_000)], read).unwrap_err().0, "gone");
    }
}
