//! Weights read from a checkpoint's files, decoded and checked as they are read.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use sinter_checkpoint::{Checkpoint, Tensor};
use sinter_ir::{Codec, Data, Format, Graph, Matrix, MatrixId, ParamId, ValidValues, WeightError, Weights};

use crate::binding::{Binding, BoundMatrix};
use crate::blocks::BlockReader;
use crate::elem::wide_float;
use crate::fit::Piece;
use crate::names::TensorId;
use crate::scale_range::check_scales;

/// Decoded planes kept for readers that take one a few rows at a time.
const KEPT_PLANES: usize = 64;
const KEPT_BYTES: usize = 64 << 20;

type Result<T> = std::result::Result<T, WeightError>;

pub(crate) struct StoredWeights {
    graph: Arc<Graph>,
    checkpoint: Checkpoint,
    pub binding: Binding,
    blocks: BlockReader,
    /// Recently decoded planes, oldest first.
    decoded: Mutex<Vec<(Decoding, Arc<Vec<u8>>)>>,
}

/// All that decides a decoded plane's bytes. Two codecs may read the same tensors, or share only the first of them.
#[derive(PartialEq)]
struct Decoding {
    /// The codec's address, which the binding keeps alive.
    codec: usize,
    parts: Vec<TensorId>,
    shape: [usize; 2],
}

/// Refuses a request that does not describe rows of a plane.
pub(crate) fn check_request(
    matrix: &Matrix,
    format: &Format,
    expert: usize,
    plane: usize,
    rows: &Range<usize>,
    out: &[u8],
) -> Result<()> {
    let fits = format.planes.get(plane).is_some_and(|plane| {
        rows.start <= rows.end
            && rows.end <= plane.rows(matrix.rows)
            && rows.len().checked_mul(plane.row_bytes(matrix.cols)) == Some(out.len())
    });
    if fits && expert < matrix.experts.unwrap_or(1) {
        return Ok(());
    }
    let (name, bytes) = (&matrix.name, out.len());
    Err(WeightError(format!("{name}: plane {plane} of expert {expert} has no rows {rows:?} of {bytes} bytes")))
}

/// Says what is wrong with some rows of a plane, if anything is.
fn check_plane(bound: &BoundMatrix, plane: usize, bytes: &[u8]) -> std::result::Result<(), &'static str> {
    bound.format.planes[plane].elem.check_values(bound.planes[plane].values, bytes)?;
    check_scales(&bound.format, plane, bytes)
}

impl StoredWeights {
    pub fn new(graph: Arc<Graph>, checkpoint: Checkpoint, binding: Binding) -> StoredWeights {
        StoredWeights { graph, checkpoint, binding, blocks: BlockReader::new(), decoded: Mutex::default() }
    }

    fn tensor(&self, id: TensorId) -> &Tensor {
        &self.checkpoint.tensors()[id.0]
    }

    fn damaged(&self, id: TensorId, complaint: &str) -> WeightError {
        let tensor = self.tensor(id);
        WeightError(format!("{}: tensor {:?} {complaint}", self.checkpoint.path(tensor).display(), tensor.name))
    }

    fn read_whole(&self, id: TensorId) -> Result<Vec<u8>> {
        self.checkpoint.read_whole(self.tensor(id)).map_err(|error| WeightError(error.0))
    }

    /// Fills `out` from row `first_row` of a piece of `[rows, row_bytes]`.
    fn read_piece(&self, piece: &Piece, [rows, row_bytes]: [usize; 2], first_row: usize, out: &mut [u8]) -> Result<()> {
        let offset = first_row * row_bytes;
        match piece {
            Piece::Stored { tensor, start_byte } => {
                let read = self.checkpoint.read(self.tensor(*tensor), start_byte + offset as u64, out);
                read.map_err(|error| WeightError(error.0))
            }
            Piece::Cut { tensor, start_byte, cut } => {
                let read = self.blocks.read(&self.checkpoint, *tensor, cut, start_byte + offset as u64, out);
                read.map_err(|error| WeightError(error.0))
            }
            Piece::Rows { of, first, step } => {
                let mut span = vec![0; out.len().saturating_sub(row_bytes) * step + row_bytes];
                self.read_piece(of, [rows, row_bytes], first + first_row * step, &mut span)?;
                let picked = span.chunks(step * row_bytes).map(|run| &run[..row_bytes]);
                out.chunks_mut(row_bytes).zip(picked).for_each(|(out, row)| out.copy_from_slice(row));
                Ok(())
            }
            Piece::Packed { tensor, start_byte, plane } => {
                let tensor = self.tensor(*tensor);
                let read = |start: usize, out: &mut [u8]| self.checkpoint.read(tensor, start_byte + start as u64, out);
                plane
                    .read(first_row..first_row + out.len() / row_bytes, read, out)
                    .map_err(|error| WeightError(error.0))
            }
            Piece::Coded { codec, parts } if out.len() == rows * row_bytes => self.decode(codec, parts, rows, out),
            Piece::Coded { codec, parts } => {
                out.copy_from_slice(&self.decode_and_keep(codec, parts, rows, row_bytes)?[offset..][..out.len()]);
                Ok(())
            }
        }
    }

    fn decode(&self, codec: &Codec, parts: &[TensorId], rows: usize, out: &mut [u8]) -> Result<()> {
        let bytes = parts.iter().map(|&part| self.read_whole(part)).collect::<Result<Vec<_>>>()?;
        let decoded = codec.decode(rows, out.len() / rows, &bytes, out);
        decoded.map_err(|complaint| self.damaged(parts[0], &format!("or one beside it is damaged: {complaint}")))
    }

    fn decode_and_keep(&self, codec: &Codec, parts: &[TensorId], rows: usize, cols: usize) -> Result<Arc<Vec<u8>>> {
        let kept = || self.decoded.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let decoding = Decoding { codec: std::ptr::from_ref(codec).addr(), parts: parts.to_vec(), shape: [rows, cols] };
        if let Some((_, plane)) = kept().iter().find(|(known, _)| *known == decoding) {
            return Ok(plane.clone());
        }
        let mut plane = vec![0; rows * cols];
        self.decode(codec, parts, rows, &mut plane)?;
        let (plane, mut kept) = (Arc::new(plane), kept());
        while kept.len() >= KEPT_PLANES || kept.iter().map(|(_, plane)| plane.len()).sum::<usize>() > KEPT_BYTES {
            kept.remove(0);
        }
        kept.push((decoding, plane.clone()));
        Ok(plane)
    }
}

impl Weights for StoredWeights {
    fn format(&self, matrix: MatrixId) -> &Format {
        &self.binding.matrices[matrix.0 as usize].format
    }

    fn read_plane(
        &self,
        matrix: MatrixId,
        expert: usize,
        plane: usize,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> Result<()> {
        let bound = &self.binding.matrices[matrix.0 as usize];
        check_request(self.graph.matrix(matrix), &bound.format, expert, plane, &rows, out)?;
        let (number, plane) = (plane, &bound.planes[plane]);
        let mut row = rows.start;
        while row < rows.end {
            let shard = plane.shard_ends.partition_point(|&end| end <= row);
            let (start, end) = (shard.checked_sub(1).map_or(0, |s| plane.shard_ends[s]), plane.shard_ends[shard]);
            let out =
                &mut out[(row - rows.start) * plane.row_bytes..(end.min(rows.end) - rows.start) * plane.row_bytes];
            // A matrix has experts or shards, never both.
            let piece = &plane.pieces[expert + shard];
            self.read_piece(piece, [end - start, plane.row_bytes], row - start, out)?;
            check_plane(bound, number, out).map_err(|complaint| self.damaged(piece.tensors()[0], complaint))?;
            row = end;
        }
        Ok(())
    }

    fn read_rows(&self, table: MatrixId, number: usize, rows: &[usize], out: &mut [u8]) -> Result<()> {
        let (bound, mut places) = (&self.binding.matrices[table.0 as usize], Vec::with_capacity(rows.len()));
        let row_bytes = out.len().checked_div(rows.len()).unwrap_or(0).max(1);
        for (&row, out) in rows.iter().zip(out.chunks_mut(row_bytes)) {
            check_request(self.graph.matrix(table), &bound.format, 0, number, &(row..row + 1), out)?;
            let plane = &bound.planes[number];
            let shard = plane.shard_ends.partition_point(|&end| end <= row);
            if let Piece::Stored { tensor, start_byte } | Piece::Cut { tensor, start_byte, .. } = plane.pieces[shard] {
                let row = row - shard.checked_sub(1).map_or(0, |earlier| plane.shard_ends[earlier]);
                places.push((tensor, start_byte + (row * row_bytes) as u64));
            }
        }
        if !rows.is_empty() && places.len() == rows.len() {
            let read = match &bound.planes[number].pieces[0] {
                Piece::Cut { cut, .. } => self.blocks.read_scattered(&self.checkpoint, places, cut, out),
                _ => self
                    .checkpoint
                    .read_scattered(&Vec::from_iter(places.iter().map(|&(id, at)| (self.tensor(id), at))), out),
            };
            read.map_err(|error| WeightError(error.0))?;
            if check_plane(bound, number, out).is_ok() {
                return Ok(());
            }
        }
        // One at a time, rows go through their codec, and a damaged one is named by its tensor.
        let mut parts = rows.iter().zip(out.chunks_mut(row_bytes));
        parts.try_for_each(|(&row, out)| self.read_plane(table, 0, number, row..row + 1, out))
    }

    fn read_param(&self, param: ParamId) -> Result<Data> {
        let bound = &self.binding.params[param.0 as usize];
        let bytes = self.read_whole(bound.tensor)?;
        let dtype = self.tensor(bound.tensor).dtype;
        let Some(elem) = wide_float(dtype) else {
            return Ok(Data::I64(match dtype.bitsize() {
                32 => bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word).into()).collect(),
                _ => bytes.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word)).collect(),
            }));
        };
        elem.check_values(ValidValues::Finite, &bytes).map_err(|complaint| self.damaged(bound.tensor, complaint))?;
        let values = bytes.chunks_exact(elem.bits() / 8).map(|word| {
            let stored = elem.value(word.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte)));
            bound.fixes.iter().fold(stored, |value, fix| fix.evaluate(&[value]))
        });
        let values = Vec::from_iter(values);
        match values.iter().all(|value| value.is_finite()) {
            true => Ok(Data::F32(values)),
            false => Err(self.damaged(bound.tensor, "holds a value that its dialect's fix makes NaN or infinite")),
        }
    }
}
