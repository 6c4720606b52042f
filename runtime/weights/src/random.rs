//! Random weights: a pure function of a seed and the names in the graph.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use sinter_ir::{DType, Data, Format, Graph, MatrixId, Op, ParamId, ValidValues, WeightError, Weights};

use crate::noise::{Noise, hash, hash_text};
use crate::stored::{StoredWeights, check_request};

/// Distinct experts in a dummy model. A prime, so that no stride of expert ids sees only a few of them.
const EXPERT_VARIANTS: u64 = 61;
/// Integer parameters with no file to come from are drawn from 1 to this.
const LARGEST_INTEGER: u64 = 97;

pub(crate) struct RandomWeights {
    graph: Arc<Graph>,
    seed: u64,
    matrices: Vec<RandomMatrix>,
    /// Where integer parameters and streamed tables come from, in a dummy model.
    files: Option<StoredWeights>,
}

struct RandomMatrix {
    format: Format,
    planes: Vec<Noise>,
    seed: u64,
    variants: Option<Variants>,
}

/// How the experts of a bank repeat those of other banks. The banks of one layer share these values.
#[derive(Clone, Copy)]
struct Variants {
    first: u64,
    /// Tells apart layers whose experts are made of different matrices.
    family: u64,
}

impl Variants {
    fn key(self, expert: usize) -> u64 {
        hash(self.family, (self.first + expert as u64) % EXPERT_VARIANTS)
    }
}

impl RandomWeights {
    /// Every expert differs. `formats` has each matrix's format and the valid values of its planes.
    pub fn new(graph: Arc<Graph>, seed: u64, formats: Vec<(Format, Vec<ValidValues>)>) -> RandomWeights {
        let multiplied = graph.with_entries().flat_map(|graph| &graph.nodes).filter_map(|node| match node.op {
            Op::Linear { matrix, .. } => Some(matrix.0 as usize),
            _ => None,
        });
        let multiplied: HashSet<usize> = multiplied.collect();
        let matrices = graph.matrices.iter().zip(formats).enumerate().map(|(id, (matrix, (format, valid)))| {
            let size = if multiplied.contains(&id) { (matrix.cols as f32).sqrt().recip() } else { 1.0 };
            let planes = Noise::calibrate(&format, &valid, [matrix.rows, matrix.cols], size);
            RandomMatrix { format, planes, seed: hash_text(seed, &matrix.name), variants: None }
        });
        RandomWeights { matrices: matrices.collect(), graph, seed, files: None }
    }

    /// Stands in for a checkpoint's weights, in the same formats.
    pub fn dummy(graph: Arc<Graph>, files: StoredWeights) -> RandomWeights {
        let formats = files.binding.matrices.iter();
        let formats = formats.map(|bound| (bound.format.clone(), bound.planes.iter().map(|p| p.values).collect()));
        let mut weights = RandomWeights::new(graph.clone(), 0, formats.collect());
        weights.files = Some(files);

        let banks = || graph.matrices.iter().enumerate().filter_map(|(id, m)| Some((id, m.name.split_once("{e}")?)));
        let mut families: HashMap<&str, u64> = HashMap::new();
        for (_, (layer, projection)) in banks() {
            *families.entry(layer).or_default() ^= hash_text(0, projection);
        }
        for (id, (layer, projection)) in banks() {
            let variants = Variants { first: hash_text(0, layer) % EXPERT_VARIANTS, family: families[layer] };
            (weights.matrices[id].seed, weights.matrices[id].variants) = (hash_text(0, projection), Some(variants));
        }
        weights
    }
}

impl Weights for RandomWeights {
    fn format(&self, matrix: MatrixId) -> &Format {
        &self.matrices[matrix.0 as usize].format
    }

    fn read_plane(
        &self,
        id: MatrixId,
        expert: usize,
        plane: usize,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> Result<(), WeightError> {
        let (matrix, random) = (self.graph.matrix(id), &self.matrices[id.0 as usize]);
        check_request(matrix, &random.format, expert, plane, &rows, out)?;
        let grid = &random.format.planes[plane];
        if let Some(files) = self.files.as_ref().filter(|_| matrix.streamed) {
            let read = files.read_plane(id, expert, plane, rows.clone(), out);
            // A hollow checkpoint has zero for the scale that a table's rows share, so that alone may be made up.
            let is_shared = grid.rows(matrix.rows) == 1 && plane > 0;
            if !is_shared || (read.is_ok() && out.iter().any(|&byte| byte != 0)) {
                return read;
            }
        }
        let expert = random.variants.map_or(expert as u64, |variants| variants.key(expert));
        let seed = hash(hash(random.seed, expert), plane as u64);
        random.planes[plane].fill(seed, rows.start * grid.row_bytes(matrix.cols), out);
        Ok(())
    }

    fn read_rows(&self, id: MatrixId, plane: usize, rows: &[usize], out: &mut [u8]) -> Result<(), WeightError> {
        let matrix = self.graph.matrix(id);
        let varies = self.format(id).planes.get(plane).is_some_and(|grid| grid.rows(matrix.rows) > 1);
        if let Some(files) = self.files.as_ref().filter(|_| matrix.streamed && varies) {
            return files.read_rows(id, plane, rows, out);
        }
        let parts = out.chunks_mut(out.len().checked_div(rows.len()).unwrap_or(0).max(1));
        rows.iter().zip(parts).try_for_each(|(&row, out)| self.read_plane(id, 0, plane, row..row + 1, out))
    }

    fn read_param(&self, id: ParamId) -> Result<Data, WeightError> {
        let param = self.graph.param(id);
        let seed = hash_text(self.seed, &param.name);
        let draws = (0..param.shape.iter().product::<usize>() as u64).map(|element| hash(seed, element));
        let (low, high) = param.dummy_range;
        let uniform = |draw: u64| low + (high - low) * ((draw >> 41) as f32 + 0.5) / (1 << 23) as f32;
        match (param.dtype, &self.files) {
            (DType::F32, _) => Ok(Data::F32(draws.map(uniform).collect())),
            (DType::I64, Some(files)) => files.read_param(id),
            (DType::I64, None) => Ok(Data::I64(draws.map(|draw| (1 + draw % LARGEST_INTEGER) as i64).collect())),
        }
    }

    fn content_key(&self, matrix: MatrixId, expert: usize) -> Option<u64> {
        let random = &self.matrices[matrix.0 as usize];
        random.variants.map(|variants| hash(random.seed, variants.key(expert)))
    }
}
