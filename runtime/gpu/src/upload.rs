//! Reads, packs and places the weights, on all cores. No more than a part of a matrix per core is in flight.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::mpsc::Receiver;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;
use sinter_codegen::{Layout, Program, Static};
use sinter_device::{Buffer, Device, HostMemory};
use sinter_engine::{EngineError, EngineOptions};
use sinter_ir::{Data, MatrixId, ParamId};
use sinter_progress::Progress;
use sinter_weights::Model;

use crate::allocation::{ALIGN, belongs_on_host, static_bytes};
use crate::host_experts::{HostExpertStore, PlacementCounts};

/// The most that a pinned staging buffer holds. Larger pieces go through ordinary memory.
const STAGING_BYTES: usize = 16 << 20;
/// Dense matrices and tables are cut into pieces of about this size, so that every core has a share of a large one.
const PIECE_BYTES: usize = 2 << 20;

pub struct PlacedWeights {
    pub statics: Vec<Buffer>,
    /// Where each bank's experts lie, if they are resident.
    pub banks: Vec<Buffer>,
    /// The largest allocation on the device.
    pub largest: Buffer,
    _host: Vec<HostMemory>,
}

enum Content<'a> {
    Param(ParamId),
    Const(&'a Data),
    Packed { matrix: MatrixId, expert: usize, layout: &'a Layout, start: usize },
    PlaneRows { table: MatrixId, plane: usize, rows: Range<usize> },
}

/// Part of an allocation.
struct Piece<'a> {
    content: Content<'a>,
    offset: usize,
    bytes: usize,
    identity: Option<Identity>,
}

/// Pieces with the same identity hold the same bytes.
type Identity = (usize, u64);

enum Target<'a> {
    Device(Buffer),
    Host(&'a mut [u8]),
}

/// Pieces in the order of their offsets.
#[derive(Default)]
struct Allocation<'a> {
    pieces: Vec<Piece<'a>>,
    bytes: usize,
    on_host: bool,
}

/// With `offloaded`, the experts go to a store in host memory. It is pinned after the other weights have their places,
/// since under WSL2 nothing more can be allocated once the limit on pinning is reached.
pub fn place_weights(
    device: &dyn Device,
    model: &Model,
    options: &EngineOptions,
    program: &Program,
    offloaded: Option<PlacementCounts>,
) -> Result<(PlacedWeights, Option<HostExpertStore>), EngineError> {
    // Statics share an allocation, since the driver would round each one up to 2 MiB.
    let mut allocations = vec![Allocation::default(), Allocation { on_host: true, ..Allocation::default() }];
    let add_static = |content| {
        let index = usize::from(belongs_on_host(model, options, content));
        (index, allocations[index].add_static(model, content))
    };
    let statics: Vec<_> = program.statics.iter().map(add_static).collect();
    let first_bank = allocations.len();
    let mut banks = bank_allocations(model, program);
    if offloaded.is_none() {
        allocations.append(&mut banks);
    }

    let (mut buffers, mut host, mut largest) = (Vec::new(), Vec::new(), Buffer::EMPTY);
    for allocation in &allocations {
        let bytes = allocation.bytes.max(ALIGN) as u64;
        if allocation.on_host {
            let memory = device.alloc_host(bytes)?;
            buffers.push(memory.buffer());
            host.push(memory);
        } else {
            let buffer = device.alloc(bytes)?;
            buffers.push(buffer);
            largest = std::cmp::max_by_key(largest, buffer, |buffer| buffer.len());
        }
    }

    let all_bytes = allocations.iter().chain(&banks).map(|own| own.bytes as u64).sum();
    let progress = &Progress::bytes("loading the weights", all_bytes);
    let fill_banks = |memories: Receiver<&mut [u8]>| {
        let mut filled = HashMap::new();
        banks.iter().zip(memories).try_for_each(|(bank, memory)| {
            let skipped = bank.bytes - memory.len();
            progress.advance(skipped as u64);
            fill_targets(device, model, bank.targets_in(skipped, memory), &mut filled, progress)
        })
    };
    let host_experts =
        offloaded.map(|counts| HostExpertStore::new(device, model, &program.banks, counts, fill_banks)).transpose()?;

    let mut jobs = Vec::new();
    let mut host_memories = host.iter_mut();
    for (allocation, buffer) in allocations.iter().zip(&buffers) {
        let Some(memory) = allocation.on_host.then(|| host_memories.next()).flatten() else {
            jobs.extend(
                allocation.pieces.iter().map(|piece| (piece, Target::Device(buffer.part(piece.offset, piece.bytes)))),
            );
            continue;
        };
        jobs.extend(allocation.targets_in(0, memory.bytes_mut()));
    }
    fill_targets(device, model, jobs, &mut HashMap::new(), progress)?;

    let statics = statics.into_iter().map(|(index, offset)| buffers[index].slice(offset..)).collect();
    Ok((PlacedWeights { statics, banks: buffers.split_off(first_bank), largest, _host: host }, host_experts))
}

impl<'a> Allocation<'a> {
    /// `rest` is for the bytes from `start` on.
    fn targets_in<'b>(&'b self, start: usize, mut rest: &'b mut [u8]) -> Vec<(&'b Piece<'a>, Target<'b>)> {
        let (mut targets, mut consumed) = (Vec::new(), start);
        for piece in self.pieces.iter().filter(|piece| piece.offset >= start) {
            let (bytes, after) = rest[piece.offset - consumed..].split_at_mut(piece.bytes);
            (rest, consumed) = (after, piece.offset + piece.bytes);
            targets.push((piece, Target::Host(bytes)));
        }
        targets
    }

    /// Returns the static's offset.
    fn add_static(&mut self, model: &Model, content: &'a Static) -> usize {
        let (offset, bytes) = (self.bytes, static_bytes(model, content));
        self.bytes += bytes.next_multiple_of(ALIGN);
        let mut add = |content, offset, bytes| self.pieces.push(Piece { content, offset, bytes, identity: None });
        match *content {
            Static::Param(param) => add(Content::Param(param), offset, bytes),
            Static::Const(ref data) => add(Content::Const(data), offset, bytes),
            Static::Packed(matrix, ref layout) => {
                for part in layout.parts(PIECE_BYTES) {
                    add(
                        Content::Packed { matrix, expert: 0, layout, start: part.start },
                        offset + part.start,
                        part.len(),
                    );
                }
            }
            Static::Experts(ref bank) => {
                for expert in 0..bank.experts {
                    for &(matrix, ref layout, within) in &bank.matrices {
                        let start = offset + expert * bank.expert_bytes + within;
                        add(Content::Packed { matrix, expert, layout, start: 0 }, start, layout.bytes());
                    }
                }
            }
            Static::Plane { table, plane } => {
                let row_bytes = model.weights.format(table).planes[plane].row_bytes(model.graph.matrix(table).cols);
                let (all_rows, piece_rows) = (bytes / row_bytes, (PIECE_BYTES / row_bytes).max(1));
                for first in (0..all_rows).step_by(piece_rows) {
                    let rows = first..all_rows.min(first + piece_rows);
                    let bytes = rows.len() * row_bytes;
                    add(Content::PlaneRows { table, plane, rows }, offset + first * row_bytes, bytes);
                }
            }
        }
        offset
    }
}

fn bank_allocations<'a>(model: &Model, program: &'a Program) -> Vec<Allocation<'a>> {
    let mut kinds = Vec::new();
    let mut allocations = Vec::new();
    for bank in &program.banks {
        let mut pieces = Vec::new();
        for &(matrix, ref layout, offset) in &bank.matrices {
            let kind = (layout, model.weights.format(matrix));
            let kind = kinds.iter().position(|known| *known == kind).unwrap_or_else(|| {
                kinds.push(kind);
                kinds.len() - 1
            });
            pieces.extend((0..bank.experts).map(|expert| Piece {
                content: Content::Packed { matrix, expert, layout, start: 0 },
                offset: expert * bank.expert_bytes + offset,
                bytes: layout.bytes(),
                identity: model.weights.content_key(matrix, expert).map(|key| (kind, key)),
            }));
        }
        pieces.sort_by_key(|piece| piece.offset);
        allocations.push(Allocation { pieces, bytes: bank.experts * bank.expert_bytes, on_host: false });
    }
    allocations
}

/// `filled` has a target for each identity that was met, from which later ones are copied.
fn fill_targets<'a>(
    device: &dyn Device,
    model: &Model,
    mut jobs: Vec<(&Piece, Target<'a>)>,
    filled: &mut HashMap<Identity, Target<'a>>,
    progress: &Progress,
) -> Result<(), EngineError> {
    // The largest go first so that none is left to run alone; the rest stay in the order of the files.
    jobs.sort_by_key(|(piece, _)| Reverse(piece.bytes.max(STAGING_BYTES)));
    let mut met = HashSet::new();
    let is_new =
        |(piece, _): &(&Piece, _)| piece.identity.is_none_or(|own| !filled.contains_key(&own) && met.insert(own));
    let (mut originals, copies): (Vec<_>, Vec<_>) = jobs.into_iter().partition(is_new);

    let staging_bytes =
        originals.iter().map(|(piece, _)| piece.bytes).filter(|&bytes| bytes <= STAGING_BYTES).max().unwrap_or(0);
    let idle_buffers = Mutex::new(Vec::<HostMemory>::new());
    let idle_buffers = || idle_buffers.lock().unwrap_or_else(PoisonError::into_inner);
    let counted = originals.iter_mut().inspect(|(piece, _)| progress.advance(piece.bytes as u64));
    counted.par_bridge().try_for_each(|(piece, target)| match *target {
        Target::Host(ref mut bytes) => piece.content.fill(model, bytes),
        Target::Device(to) => {
            // Near a limit on pinning, there may be no buffer to be had.
            let idle = || idle_buffers().pop();
            let pinned = || idle().or_else(|| device.alloc_host(staging_bytes as u64).ok());
            let Some(mut buffer) = (piece.bytes <= staging_bytes).then(pinned).flatten() else {
                let mut bytes = vec![0; piece.bytes];
                piece.content.fill(model, &mut bytes)?;
                return Ok(device.upload(to, &bytes)?);
            };
            piece.content.fill(model, &mut buffer.bytes_mut()[..piece.bytes])?;
            device.upload(to, &buffer.bytes()[..piece.bytes])?;
            idle_buffers().push(buffer);
            Ok(())
        }
    })?;

    filled.extend(originals.into_iter().filter_map(|(piece, target)| Some((piece.identity?, target))));
    let counted = copies.into_par_iter().inspect(|(piece, _)| progress.advance(piece.bytes as u64));
    counted.try_for_each(|(piece, target)| match (piece.identity.map(|own| &filled[&own]), target) {
        (Some(Target::Device(from)), Target::Device(to)) => Ok(device.copy(to, *from)?),
        (Some(Target::Host(from)), Target::Host(to)) => {
            to.copy_from_slice(from);
            Ok::<_, EngineError>(())
        }
        _ => unreachable!("only experts have identities, and all of them are on one side"),
    })?;
    Ok(device.synchronize()?)
}

impl Content<'_> {
    fn fill(&self, model: &Model, out: &mut [u8]) -> Result<(), EngineError> {
        let weights = &*model.weights;
        let filled = match *self {
            Content::Param(param) => weights.read_param(param).map(|data| write_data(&data, out)),
            Content::Const(data) => {
                write_data(data, out);
                Ok(())
            }
            Content::Packed { matrix, expert, layout, start } => {
                layout.pack_part(&|plane, rows, out| weights.read_plane(matrix, expert, plane, rows, out), start, out)
            }
            Content::PlaneRows { table, plane, ref rows } => weights.read_plane(table, 0, plane, rows.clone(), out),
        };
        filled.map_err(|error| EngineError(error.0))
    }
}

fn write_data(data: &Data, out: &mut [u8]) {
    match data {
        Data::F32(values) => {
            out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(to, value)| *to = value.to_le_bytes())
        }
        Data::I64(values) => {
            out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(to, value)| *to = value.to_le_bytes())
        }
    }
}
