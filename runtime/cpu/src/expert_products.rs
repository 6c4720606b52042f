//! Multiplies by the experts that a GPU lacks, where they lie in host memory.
//!
//! A layer misses only one or two, so each is split by rows over all the threads. An expert that several rows picked is
//! read once for them all.

use std::cell::RefCell;
use std::ops::Range;

use sinter_codegen::abi::CpuPick;
use sinter_codegen::interleaved_position;
use sinter_engine::EngineError;
use sinter_quant::TILE_ROWS;

use crate::crew::Crew;
use crate::pool::Disjoint;
use crate::records::{Prepared, RecordMatrix};

/// What a thread reads from memory while the GPU works out an activation.
const WARMED_BYTES_PER_THREAD: usize = 48 << 10;
const LINE_BYTES: usize = 64;
/// A thread that holds more prepared inputs than this starts afresh, so that they stay in its cache.
const MAX_PREPARED: usize = 32;

/// One routed linear.
pub struct ExpertProduct<'a> {
    pub matrix: &'a RecordMatrix,
    /// Where the matrix starts in an expert.
    pub offset: usize,
    /// `bf16[row][vectors][cols]`, with one vector, or one for each pick.
    pub input: &'a [u8],
    pub vectors: usize,
    pub is_interleaved: bool,
}

pub struct ExpertWork<'a> {
    /// Indexed by `CpuPick::miss`.
    pub experts: &'a [&'a [u8]],
    pub picks: &'a [CpuPick],
    pub chosen: usize,
    pub products: &'a [ExpertProduct<'a>],
}

#[derive(Default)]
struct Scratch {
    /// The crew and the job that `held` is of.
    job: (usize, u64),
    /// The product and the vector of each of the first `prepared`.
    held: Vec<(usize, usize)>,
    prepared: Vec<Prepared>,
    in_order: Vec<u8>,
    sums: Vec<f32>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

impl Scratch {
    /// The index in `prepared` of a vector of a product.
    fn prepare(&mut self, products: &[ExpertProduct], product: usize, vector: usize) -> usize {
        let ExpertProduct { matrix, input, is_interleaved, .. } = products[product];
        let serves = |&(other, held): &(usize, usize)| {
            let other = &products[other];
            held == vector && std::ptr::eq(other.input, input) && other.matrix.shares_inputs_with(matrix)
        };
        if let Some(known) = self.held.iter().position(serves) {
            return known;
        }
        let (at, mut bytes) = (self.held.len(), &input[2 * vector * matrix.cols()..][..2 * matrix.cols()]);
        if is_interleaved {
            self.in_order.clear();
            self.in_order
                .extend((0..matrix.cols()).flat_map(|col| bytes.as_chunks::<2>().0[interleaved_position(col)]));
            bytes = &self.in_order;
        }
        self.prepared.resize_with(self.prepared.len().max(at + 1), Prepared::default);
        matrix.prepare_bf16(bytes, &mut self.prepared[at]);
        self.held.push((product, vector));
        at
    }
}

impl ExpertWork<'_> {
    /// Fills the picks' parts of `sums`, which is `[pick][product][row of its tiles]`. No pick may be named twice.
    /// Results do not depend on the threads.
    pub fn multiply(&self, crew: &Crew, sums: &mut [f32]) -> Result<(), EngineError> {
        let mut picks = self.picks.to_vec();
        picks.sort_unstable_by_key(|own| own.miss);
        let by_expert = Vec::from_iter(picks.chunk_by(|a, b| a.miss == b.miss));
        let (tiles, sums) = (self.products.iter().map(|own| own.matrix.tiles()).sum::<usize>(), Disjoint::new(sums));
        crew.run(by_expert.len() * tiles, &|job, mut units| {
            SCRATCH.with_borrow_mut(|scratch| {
                let job = (std::ptr::from_ref(crew).addr(), job);
                if std::mem::replace(&mut scratch.job, job) != job {
                    scratch.held.clear();
                }
                while !units.is_empty() {
                    let (picks, (product, first_tile)) =
                        (by_expert[units.start / tiles], self.locate(units.start % tiles));
                    let count = units.len().min(self.products[product].matrix.tiles() - first_tile);
                    self.multiply_tiles(scratch, picks, product, first_tile..first_tile + count);
                    for (own, found) in picks.iter().zip(scratch.sums.chunks_exact(count * TILE_ROWS)) {
                        let first = (own.pick as usize * tiles + units.start % tiles) * TILE_ROWS;
                        // SAFETY: a pick has one expert, and each tile of an expert is in one run.
                        unsafe { sums.part(first, found.len()) }.copy_from_slice(found);
                    }
                    units.start += count;
                }
            })
        })
    }

    /// The product that one of an expert's tiles is in, and its number there.
    fn locate(&self, mut tile: usize) -> (usize, usize) {
        let mut product = 0;
        while tile >= self.products[product].matrix.tiles() {
            (tile, product) = (tile - self.products[product].matrix.tiles(), product + 1);
        }
        (product, tile)
    }

    /// Leaves `[pick][row of the tiles]` in the scratch. The picks are all of one expert.
    fn multiply_tiles(&self, scratch: &mut Scratch, picks: &[CpuPick], product: usize, tiles: Range<usize>) {
        let ExpertProduct { matrix, offset, vectors, .. } = self.products[product];
        let bytes = &self.experts[picks[0].miss as usize][offset..];
        matrix.prefetch(bytes, tiles.clone());
        if scratch.held.len() > MAX_PREPARED {
            scratch.held.clear();
        }
        let place = |own: &CpuPick| scratch.prepare(self.products, product, own.pick as usize * vectors / self.chosen);
        let places = Vec::from_iter(picks.iter().map(place));
        let inputs = Vec::from_iter(places.into_iter().map(|at| &scratch.prepared[at]));
        scratch.sums.resize(picks.len() * tiles.len() * TILE_ROWS, 0.0);
        matrix.multiply(bytes, tiles, &inputs, &mut scratch.sums);
    }
}

/// Has each thread read into its own cache the start of what it will multiply by next: the experts from `offset` on.
pub fn warm_experts(crew: &Crew, experts: &[&[u8]], offset: usize) -> Result<(), EngineError> {
    let Some(last) = experts.last() else { return Ok(()) };
    let each = last.len() - offset;
    let share = experts.len() * each / crew.threads();
    crew.run(crew.threads(), &|_, threads| {
        for start in threads.map(|thread| thread * share).filter(|_| share > 0) {
            let bytes = &experts[start / each][offset + start % each..];
            let lines = bytes.iter().take(share.min(WARMED_BYTES_PER_THREAD)).step_by(LINE_BYTES);
            std::hint::black_box(lines.fold(0, |all, byte| all ^ byte));
        }
    })
}
