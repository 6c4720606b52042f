//! Walks a range of tiles a block at a time, and does all but the dot products of the codes: the factors, the offsets'
//! part of each sum, and the sums over lanes.
//!
//! Each sum adds its terms in one order, so a token's result depends neither on its batch nor on the range of tiles.

use std::mem::MaybeUninit;
use std::ops::Range;

use sinter_quant::{Layout, RECORD_LANES, TILE_ROWS};

use super::block::{Block, SUM_FLOATS};
use super::factors::{BLOCK_RECORDS, BLOCK_VALUES, Factor, MAX_DEPTH, MAX_RECORD_VALUES, Records, Spread};
use super::prefetch::Prefetcher;
use super::{floats, integers, single};
use crate::simd::{Isa, Line, MAX_LANES, vectorised};

/// The tokens that meet a record together. Their sums and their inputs for a block fit a first-level cache.
const BLOCK_TOKENS: usize = 16;

pub(super) enum Decoder {
    Integers(integers::Decoder),
    Floats(floats::Decoder),
}

/// What the walk needs to know of a matrix.
pub(super) struct Tiles {
    pub isa: Isa,
    pub layout: Layout,
    pub decoder: Decoder,
    pub spread: Spread,
    pub scale: Factor,
    pub offset: Option<Factor>,
    /// The lines of an input for each record. The last 8 floats are its `Spread::group_sums` for two runs.
    pub input_lines: usize,
}

/// Room for floats that are written before they are read.
fn room<const LINES: usize>(lines: &mut MaybeUninit<[Line; LINES]>) -> *mut f32 {
    lines.as_mut_ptr().cast()
}

impl Tiles {
    pub fn bytes_of<'a>(&self, bytes: &'a [u8], tiles: &Range<usize>) -> &'a [u8] {
        let tile_bytes = self.layout.tile_bytes();
        &bytes[..self.layout.outer_offset()][tiles.start * tile_bytes..tiles.end * tile_bytes]
    }

    /// Fills `out[token][row]` for these tiles of the matrix in `bytes`.
    pub fn multiply<'a>(
        &self,
        (bytes, tiles): (&[u8], Range<usize>),
        (tokens, input): (usize, impl Fn(usize) -> &'a [Line]),
        out: &mut [f32],
    ) {
        let &Tiles { isa, ref layout, ref decoder, ref spread, ref scale, ref offset, input_lines } = self;
        let (all_records, tile_bytes) = (layout.tile_records(), layout.tile_bytes());
        let mut ahead = Prefetcher::start(self.bytes_of(bytes, &tiles), layout.record_offset(BLOCK_RECORDS));
        let step_bytes = tile_bytes.div_ceil(all_records * spread.picks.len());
        let (mut values, mut dots, mut sums, mut offset_sums) =
            (MaybeUninit::uninit(), MaybeUninit::uninit(), MaybeUninit::uninit(), MaybeUninit::uninit());
        let values = room::<{ MAX_DEPTH * BLOCK_VALUES / MAX_LANES }>(&mut values);
        let dots = room::<{ BLOCK_RECORDS * SUM_FLOATS / MAX_LANES }>(&mut dots);
        let sums = room::<{ BLOCK_TOKENS * SUM_FLOATS / MAX_LANES }>(&mut sums);
        let offset_sums = room::<{ BLOCK_TOKENS * MAX_RECORD_VALUES / MAX_LANES }>(&mut offset_sums);
        let mut inputs = [std::ptr::null(); BLOCK_TOKENS];
        for tile in tiles.clone() {
            let outer = match layout.outer_per_row {
                true => std::array::from_fn(|row| layout.outer_factor(bytes, tile * TILE_ROWS + row)),
                false => [layout.outer_factor(bytes, 0); TILE_ROWS],
            };
            for first_token in (0..tokens).step_by(BLOCK_TOKENS) {
                let inputs = &mut inputs[..BLOCK_TOKENS.min(tokens - first_token)];
                for (token, start) in (first_token..).zip(&mut *inputs) {
                    *start = input(token)[..all_records * input_lines].as_ptr().cast::<f32>();
                }
                let step_bytes = if first_token == 0 { step_bytes } else { 0 };
                // SAFETY: `bytes_of` saw that `bytes` has the tile. There is room for a block's values and sums, and
                // those that are read have been written.
                unsafe {
                    sums.write_bytes(0, inputs.len() * SUM_FLOATS);
                    if offset.is_some() {
                        offset_sums.write_bytes(0, inputs.len() * spread.record_values());
                    }
                    for first in (0..all_records).step_by(BLOCK_RECORDS) {
                        let start = bytes.as_ptr().add(tile * tile_bytes + layout.record_offset(first));
                        let records = Records::new(layout, start, BLOCK_RECORDS.min(all_records - first));
                        let block = Block { records, spread, scales: values, inputs, first, sums, dots, step_bytes };
                        if let (Decoder::Integers(decoder), 1) = (decoder, inputs.len()) {
                            integers::run(isa, decoder, &block, &mut ahead);
                        }
                        if let Some(offset) = offset {
                            offset.evaluate(isa, &records, values);
                            add_offsets(isa, &Block { sums: offset_sums, ..block }, input_lines);
                        }
                        scale.evaluate(isa, &records, values);
                        match (decoder, inputs.len()) {
                            (Decoder::Integers(_), 1) => single::add_scaled(isa, &block),
                            (Decoder::Integers(decoder), _) => integers::run(isa, decoder, &block, &mut ahead),
                            (Decoder::Floats(decoder), _) => floats::run(isa, decoder, &block, &mut ahead),
                        }
                    }
                    for token in 0..inputs.len() {
                        let sums = &mut *sums.add(token * SUM_FLOATS).cast();
                        let len = if offset.is_some() { spread.record_values() } else { 0 };
                        let offset_sums = std::slice::from_raw_parts(offset_sums.add(token * len), len);
                        let at = (first_token + token) * tiles.len() + tile - tiles.start;
                        finish(isa, spread, sums, offset_sums, &outer, &mut out.as_chunks_mut().0[at]);
                    }
                }
            }
        }
    }
}

vectorised! {
    /// Here the block's scales are offsets, and its sums are `[token][value]`.
    fn add_offsets<S>(block: &Block, input_lines: usize) {
        let &Block { records, spread, scales: offsets, inputs, first, sums, .. } = block;
        let (record_values, input_floats) = (spread.record_values(), input_lines * MAX_LANES);
        for (token, input) in inputs.iter().enumerate() {
            for value in (0..record_values).step_by(S::LANES) {
                // SAFETY: the block's pointers are as described.
                unsafe {
                    let input = input.add((first + 1) * input_floats - if value < spread.run_values() { 8 } else { 4 });
                    let mut sum = S::load(sums.add(token * record_values + value));
                    for record in 0..records.count {
                        let offsets = S::load(offsets.add(record * record_values + value));
                        sum = offsets.mul_add(S::load_fours(input.add(record * input_floats)), sum);
                    }
                    sum.store(sums.add(token * record_values + value));
                }
            }
        }
    }
}

vectorised! {
    /// Adds up each row's sums. `offset_sums` has a record's values, or is empty.
    fn finish<S>(
        spread: &Spread,
        sums: &mut [f32; SUM_FLOATS],
        offset_sums: &[f32],
        outer: &[f32; TILE_ROWS],
        out: &mut [f32; TILE_ROWS],
    ) {
        // Each lane takes an equal share of its group's sum.
        let (sums, one, share) = (sums.as_mut_ptr(), S::splat(1.0), S::splat(spread.groups as f32 / 4.0));
        // SAFETY: `Spread` keeps each vector within a run, and four vectors of sums make one of rows.
        unsafe {
            for run in 0..if offset_sums.is_empty() { 0 } else { spread.runs } {
                for (vector, picks) in spread.picks.iter().enumerate() {
                    for (half, (first, places)) in picks.iter().enumerate() {
                        let sum = sums.add(half * RECORD_LANES + vector * S::LANES);
                        let offsets = places.load::<S>().pick(offset_sums.as_ptr().add(run * spread.run_values() + first));
                        offsets.mul_add(share, S::load(sum)).store(sum);
                    }
                }
            }
            for row in (0..TILE_ROWS).step_by(S::LANES) {
                let four = sums.add(4 * row);
                let low = S::load_every(four, 4, 0, None).mul_add(one, S::load_every(four, 4, 1, None));
                let high = S::load_every(four, 4, 2, None).mul_add(one, S::load_every(four, 4, 3, None));
                low.mul_add(one, high).mul(S::load(outer.as_ptr().add(row))).store(out.as_mut_ptr().add(row));
            }
        }
    }
}
