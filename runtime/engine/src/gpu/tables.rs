//! Fetches from the checkpoint's files the rows of streamed tables that a step needs, still packed.

use std::collections::HashMap;

use rayon::prelude::*;
use sinter_codegen::{StagedRows, Static};
use sinter_ir::MatrixId;
use sinter_lowering::HostIndex;
use sinter_weights::Model;

use super::plan::static_bytes;
use super::scattered_reads::{READER_THREADS, ScatteredReads};
use super::step::InputLayout;
use crate::{EngineError, Span};

/// Fewer than these are not worth another thread.
const TOKENS_PER_THREAD: usize = 256;
const COPIES_PER_THREAD: usize = 4096;

/// Planes beside the codes, such as scales, are held whole up to this size in all: a row is then one read.
pub const MOST_HELD_BYTES: u64 = 4 << 30;
const LOADING_BYTES: usize = 8 << 20;

fn rows_wanted(index: &HostIndex, span: &Span) -> Vec<usize> {
    let (positions, rows) = (span.start..span.tokens.len(), |position| index.rows(span.tokens, position));
    if positions.len() < 2 * TOKENS_PER_THREAD {
        return positions.flat_map(rows).collect();
    }
    positions.into_par_iter().with_min_len(TOKENS_PER_THREAD).flat_map_iter(rows).collect()
}

fn gather<'a>(wanted: &[usize], row_bytes: usize, bytes_of: impl Fn(usize) -> &'a [u8] + Sync, out: &mut [u8]) {
    let copy = |(wanted, out): (&[usize], &mut [u8])| {
        wanted.iter().zip(out.chunks_exact_mut(row_bytes)).for_each(|(&row, out)| out.copy_from_slice(bytes_of(row)));
    };
    if wanted.len() <= COPIES_PER_THREAD {
        return copy((wanted, out));
    }
    wanted.par_chunks(COPIES_PER_THREAD).zip(out.par_chunks_mut(COPIES_PER_THREAD * row_bytes)).for_each(copy);
}

pub struct TableReader {
    readers: rayon::ThreadPool,
    held: HashMap<(MatrixId, usize), Vec<u8>>,
}

/// Each is a table and one of its planes, with the plane's bytes.
pub fn planes_to_hold(model: &Model, staged: &[StagedRows], mut room_bytes: u64) -> Vec<(MatrixId, usize, usize)> {
    let mut chosen = Vec::new();
    for &StagedRows { table, .. } in staged {
        for plane in 1..model.weights.format(table).planes.len() {
            let bytes = static_bytes(model, &Static::Plane { table, plane });
            if bytes as u64 <= room_bytes && !chosen.contains(&(table, plane, bytes)) {
                room_bytes -= bytes as u64;
                chosen.push((table, plane, bytes));
            }
        }
    }
    chosen
}

impl TableReader {
    pub fn holding(model: &Model, planes: &[(MatrixId, usize, usize)]) -> Result<TableReader, EngineError> {
        let readers = rayon::ThreadPoolBuilder::new().num_threads(READER_THREADS).build();
        let readers = readers.map_err(|error| EngineError(format!("cannot start table readers: {error}")))?;
        let mut held = HashMap::new();
        for &(table, plane, bytes) in planes {
            let row_bytes = model.weights.format(table).planes[plane].row_bytes(model.graph.matrix(table).cols);
            let (mut whole, rows) = (vec![0; bytes], LOADING_BYTES.div_ceil(row_bytes));
            let read = whole.par_chunks_mut(rows * row_bytes).enumerate().try_for_each(|(part, out)| {
                model.weights.read_plane(table, 0, plane, part * rows..part * rows + out.len() / row_bytes, out)
            });
            read.map_err(|error| EngineError(error.0))?;
            held.insert((table, plane), whole);
        }
        Ok(TableReader { readers, held })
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
        for (&StagedRows { table, ref index }, offsets) in staged.iter().zip(&layout.staged) {
            let wanted: Vec<usize> = spans.iter().flat_map(|span| rows_wanted(index, span)).collect();
            for (plane, (grid, &offset)) in model.weights.format(table).planes.iter().zip(offsets).enumerate() {
                let (row_bytes, out) = (grid.row_bytes(model.graph.matrix(table).cols), &mut out[offset..]);
                if let Some(whole) = self.held.get(&(table, plane)) {
                    gather(&wanted, row_bytes, |row| &whole[row / grid.tile_rows * row_bytes..][..row_bytes], out);
                    continue;
                }
                let mut rows: Vec<_> = wanted.iter().map(|row| row / grid.tile_rows).collect();
                if rows.len() > COPIES_PER_THREAD {
                    rows.par_sort_unstable()
                } else {
                    rows.sort_unstable()
                }
                rows.dedup();
                let weights = model.weights.clone();
                let read_row = move |row, out: &mut [u8]| {
                    weights.read_plane(table, 0, plane, row..row + 1, out).map_err(|error| EngineError(error.0))
                };
                let reads = ScatteredReads::run(&self.readers, rows, row_bytes, Box::new(read_row))?;
                gather(&wanted, row_bytes, |row| reads.bytes_of(row / grid.tile_rows), out);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn held_planes_give_the_bytes_that_the_files_do() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/golden/flash-next-fp4-local");
        let model = Model::open(folder.as_ref(), &Default::default()).unwrap();
        let staged = model.graph.values().filter_map(|value| match model.graph.node(value).op {
            sinter_ir::Op::Gather { table, .. } if model.graph.matrix(table).streamed => {
                Some(StagedRows { table, index: HostIndex::new(&model.graph, &*model.weights, value).unwrap() })
            }
            _ => None,
        });
        let (staged, tokens): (Vec<_>, Vec<u32>) = (staged.collect(), (0..300).map(|at| at * 37 % 251).collect());
        let span = Span { sequence: 0, tokens: &tokens, start: 0, pages: &[], draw: crate::Draw::GREEDY };
        let layout = InputLayout::new(&model, &staged, tokens.len());
        let [(none, from_files), (some, from_memory)] = [0, MOST_HELD_BYTES].map(|room_bytes| {
            let (held, mut out) = (planes_to_hold(&model, &staged, room_bytes), vec![0; layout.bytes]);
            TableReader::holding(&model, &held).unwrap().stage(&model, &staged, &[span], &layout, &mut out).unwrap();
            (held.len(), out)
        });
        assert!(none == 0 && some > 0 && from_files == from_memory);
    }

    #[test]
    fn many_rows_are_gathered_in_the_order_wanted() {
        let bytes: Vec<u8> = (0..=255).collect();
        let wanted: Vec<usize> = (0..3 * COPIES_PER_THREAD + 5).map(|at| at * 7919 % 251).collect();
        let mut out = vec![0; 2 * wanted.len()];
        gather(&wanted, 2, |row| &bytes[row..row + 2], &mut out);
        assert!(out.into_iter().eq(wanted.iter().flat_map(|&row| [row as u8, row as u8 + 1])));
    }
}
