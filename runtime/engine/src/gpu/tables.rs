//! Fetches from the checkpoint's files the rows of streamed tables that a step needs, still packed.

use std::time::{Duration, Instant};

use rayon::prelude::*;
use sinter_codegen::StagedRows;
use sinter_lowering::HostIndex;
use sinter_weights::Model;

use super::step::InputLayout;
use crate::{EngineError, Span};

/// Cold reads wait on the disk, not on the processor, so a deep queue pays.
const READER_THREADS: usize = 32;

/// A decode step's rows are read in less than this when they are in the page cache. Waking the readers takes longer.
const SERIAL_BUDGET: Duration = Duration::from_micros(100);

/// Fewer tokens than this are not worth another thread.
const TOKENS_PER_THREAD: usize = 64;

fn rows_wanted(index: &HostIndex, span: &Span) -> Vec<usize> {
    let (positions, rows) = (span.start..span.tokens.len(), |position| index.rows(span.tokens, position));
    if positions.len() < TOKENS_PER_THREAD {
        return positions.flat_map(rows).collect();
    }
    positions.into_par_iter().with_min_len(TOKENS_PER_THREAD).flat_map_iter(rows).collect()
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
            for (plane_index, plane) in model.weights.format(*table).planes.iter().enumerate() {
                let row_bytes = plane.row_bytes(model.graph.matrix(*table).cols);
                let mut distinct: Vec<_> = wanted.iter().map(|row| row / plane.tile_rows).collect();
                distinct.sort_unstable();
                distinct.dedup();
                let mut fetched = vec![0; distinct.len() * row_bytes];
                self.read_all(&distinct, &mut fetched, row_bytes, |row, bytes| {
                    model
                        .weights
                        .read_plane(*table, 0, plane_index, row..row + 1, bytes)
                        .map_err(|error| EngineError(error.0))
                })?;
                for (row, bytes) in wanted.iter().zip(out[offsets[plane_index]..].chunks_exact_mut(row_bytes)) {
                    let at = distinct.partition_point(|&other| other < row / plane.tile_rows);
                    bytes.copy_from_slice(&fetched[at * row_bytes..][..row_bytes]);
                }
            }
        }
        Ok(())
    }

    fn read_all(
        &self,
        rows: &[usize],
        out: &mut [u8],
        row_bytes: usize,
        read: impl Fn(usize, &mut [u8]) -> Result<(), EngineError> + Sync,
    ) -> Result<(), EngineError> {
        let start = Instant::now();
        for (done, &row) in rows.iter().enumerate() {
            let rest = &mut out[done * row_bytes..];
            if start.elapsed() > SERIAL_BUDGET {
                let reads = rows[done..].par_iter().zip(rest.par_chunks_exact_mut(row_bytes));
                return self.readers.install(|| reads.try_for_each(|(&row, bytes)| read(row, bytes)));
            }
            read(row, &mut rest[..row_bytes])?;
        }
        Ok(())
    }
}
