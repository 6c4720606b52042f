//! Reads a graph's matrices into the forms that they are held in, on all threads.

use std::sync::{Arc, OnceLock};

use sinter_ir::{Graph, MatrixId, WeightError, Weights};
use sinter_progress::Progress;
use sinter_quant::Layout;

use crate::footprint::Footprint;
use crate::huge_pages::HugePages;
use crate::matrix::{Held, PackedMatrix, Planes, record_form};
use crate::options::Options;
use crate::pool::Pool;

/// A matrix is packed in parts of this size, so that its planes are never in memory whole beside it.
const PART_BYTES: usize = 1 << 20;

enum Target<'a> {
    Planes(&'a mut Planes),
    /// The part of a layout that begins at this byte.
    Records(&'a Layout, usize, &'a mut [u8]),
}

pub(crate) fn load_matrices(
    graph: &Graph,
    weights: &dyn Weights,
    options: &Options,
    pool: &Pool,
) -> Result<Vec<PackedMatrix>, WeightError> {
    let ids = || (0..graph.matrices.len() as u32).map(MatrixId);
    let mut matrices = Vec::from_iter(ids().map(|id| PackedMatrix::describe(graph, id, weights.format(id))));
    let kernels = Vec::from_iter(ids().map(|id| record_form(graph, id, weights.format(id), options.arithmetic)));
    let is_held = |id| options.holds_tables || !graph.matrix(id).streamed;
    let record_bytes =
        |index: usize| kernels[index].as_ref().map_or(0, |kernel| matrices[index].experts * kernel.layout().bytes());
    let sizes = Vec::from_iter((0..matrices.len()).map(record_bytes));
    let (mut records, mut planes) = (HugePages::new(sizes.iter().sum()), vec![Vec::new(); matrices.len()]);

    let (mut jobs, mut rest) = (Vec::new(), &mut records[..]);
    for ((id, kernel), planes) in ids().zip(&kernels).zip(&mut planes) {
        let experts = matrices[id.0 as usize].experts;
        if let Some(layout) = kernel.as_ref().map(|kernel| kernel.layout()) {
            for (expert, part) in
                (0..experts).flat_map(|expert| layout.parts(PART_BYTES).map(move |part| (expert, part)))
            {
                let out = rest.split_off_mut(..part.len()).expect("the parts of a layout add up to its bytes");
                jobs.push((id, expert, Target::Records(layout, part.start, out)));
            }
        } else if is_held(id) {
            planes.resize(experts, Planes::new());
            jobs.extend(planes.iter_mut().enumerate().map(|(expert, planes)| (id, expert, Target::Planes(planes))));
        }
    }
    let failure = OnceLock::new();
    let progress = Progress::bytes("loading the weights", Footprint::of(graph, weights, options).weight_bytes);
    let load = |id: MatrixId, expert, target: &mut Target| match target {
        Target::Planes(planes) => {
            let matrix = &matrices[id.0 as usize];
            **planes = matrix.read(weights, expert, 0, matrix.rows)?;
            Ok(planes.iter().map(Vec::len).sum())
        }
        Target::Records(layout, start, out) => {
            layout.pack_part(&|plane, rows, out| weights.read_plane(id, expert, plane, rows, out), *start, out)?;
            Ok(out.len())
        }
    };
    pool.fill(&mut jobs, 1, usize::MAX, |_, job| {
        let (id, expert, target) = &mut job[0];
        if failure.get().is_none() {
            match load(*id, *expert, target) {
                Ok(bytes) => progress.advance(bytes as u64),
                Err(error) => drop(failure.set(error)),
            }
        }
    });
    failure.into_inner().map_or(Ok(()), Err::<(), WeightError>)?;

    let (records, mut start) = (Arc::new(records), 0);
    for (((matrix, kernel), planes), size) in matrices.iter_mut().zip(kernels).zip(planes).zip(sizes) {
        matrix.held = match kernel {
            Some(kernel) => Held::Records { kernel: Box::new(kernel), all: records.clone(), start },
            None if planes.is_empty() => Held::InFiles,
            None => Held::Planes(planes),
        };
        start += size;
    }
    Ok(matrices)
}
