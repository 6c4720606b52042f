//! Attaches tensors to each matrix and parameter of a graph, from headers and a few integers.
//!
//! A matrix must be in exactly one of the layouts that the dialect allows, and fit exactly one scheme. Afterwards
//! every tensor must have been claimed or be one that the dialect skips.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;
use sinter_checkpoint::{Checkpoint, Dtype, Tensor};
use sinter_ir::{Dialect, Format, Graph, Layout, Matrix, MatrixId, Scheme, StackOrder};

use crate::binding::{Binding, BoundMatrix, BoundPlane, Unbound, bind_params, blame};
use crate::declared::Declared;
use crate::definitions::Definitions;
use crate::error::{Error, Result};
use crate::fit::{Fitter, Grid, Misfit, Piece};
use crate::leftovers::{Leftovers, listed, without_numbers};
use crate::names::{Names, TensorId, describe};

/// How many tensors an error lists.
const LISTED_TENSORS: usize = 8;
/// The largest tensor that binding looks into.
const MAX_READ_BYTES: u64 = 1 << 20;

/// A matrix in one scheme, with the distinct tensors that this explains.
struct Candidate {
    matrix: BoundMatrix,
    claims: Vec<TensorId>,
    layout: Layout,
}

/// Why a scheme does not fit. The one that got furthest is reported.
struct Rejection {
    progress: usize,
    reason: String,
}

/// With `kept_layers`, tensors of later layers need no claim.
pub(crate) fn bind(
    graph: &Graph,
    checkpoint: &Checkpoint,
    definitions: &Definitions,
    kept_layers: Option<usize>,
) -> std::result::Result<Binding, Unbound> {
    let dialect = &definitions.dialect;
    let names = Names::new(checkpoint, dialect)?;
    let rows = graph.matrices.iter().map(|matrix| (&*matrix.name, matrix.rows)).collect();
    let fitter = Fitter { names: &names, definitions, rows };
    let candidates: Vec<_> = graph.matrices.par_iter().map(|matrix| bind_matrix(&fitter, matrix)).collect();

    // A weight that is missing is often stored under another name.
    let with_hint = |mut unbound: Unbound| {
        let left = unbound.entry.is_none().then(|| Leftovers::new(graph, dialect, checkpoint.tensors()));
        if let Some(left) = left.filter(|left| !left.missing.is_empty() && !left.unused.is_empty()) {
            unbound.error.0 += &format!("\n  Tensors that the model does not name: {}", listed(&left.unused));
        }
        unbound
    };
    let declared = Declared::new(definitions);
    let mut claimed = vec![false; checkpoint.tensors().len()];
    let mut binding = Binding { matrices: Vec::new(), params: Vec::new() };
    for ((id, matrix), candidate) in (0..).map(MatrixId).zip(&graph.matrices).zip(candidates) {
        let needs = |graph: &Graph| graph.used_matrices().contains(&id);
        let candidate = candidate.map_err(|reason| with_hint(blame(graph, explain(&fitter, matrix, reason), needs)))?;
        declared.check(&names, matrix, &candidate.matrix)?;
        candidate.claims.iter().for_each(|id| claimed[id.0] = true);
        binding.matrices.push(candidate.matrix);
    }
    binding.params = bind_params(graph, &names, dialect).map_err(with_hint)?;
    graph.matrices.iter().try_for_each(|table| check_row_ranges(checkpoint, &names, dialect, table))?;
    binding.params.iter().for_each(|param| claimed[param.tensor.0] = true);

    let biases = bias_names(graph, &binding, &names, dialect);
    let mut claims_by_module = HashMap::<_, usize>::new();
    for (tensor, _) in checkpoint.tensors().iter().zip(&claimed).filter(|(_, claimed)| **claimed) {
        *claims_by_module.entry(module_of(&tensor.name)).or_default() += 1;
    }
    let is_needless = |tensor: &Tensor| {
        let name = &*dialect.plain_name(&tensor.name);
        let claims = claims_by_module.get(module_of(&tensor.name)).copied().unwrap_or(0);
        let is_cut = kept_layers.zip(dialect.layer_of(name)).is_some_and(|(kept, layer)| layer >= kept);
        // A weight that is skipped takes its scales with it.
        let is_skipped = dialect.skips(name) || claims == 0 && dialect.skips(&format!("{}.weight", module_of(name)));
        // Some quantisers give every module that they pack a bias of zeros.
        let is_small_bias = claims > 1 && name.ends_with(".bias") && tensor.bytes <= MAX_READ_BYTES;
        let is_zero = || checkpoint.read_whole(tensor).is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0));
        is_cut || is_skipped && !biases.contains(name) || is_small_bias && is_zero()
    };
    let unclaimed = checkpoint.tensors().iter().zip(claimed);
    let unclaimed = unclaimed.filter(|(tensor, claimed)| !claimed && !is_needless(tensor));
    let unclaimed: Vec<&str> = unclaimed.map(|(tensor, _)| &*tensor.name).collect();
    if unclaimed.is_empty() {
        return Ok(binding);
    }
    let mut kinds = HashSet::new();
    let listed =
        Vec::from_iter(unclaimed.iter().filter(|name| kinds.insert(without_numbers(name))).take(LISTED_TENSORS));
    Err(Error(format!(
        "nothing in the model or its schemes claims {} of the checkpoint's tensors: {listed:?}. Without them it would \
         be another model: check that config.json belongs to these weights, or add what reads them to the model file \
         or the scheme",
        unclaimed.len()
    ))
    .into())
}

fn module_of(tensor: &str) -> &str {
    tensor.rsplit_once('.').map_or("", |(module, _)| module)
}

/// The names that a bias would have beside each weight in use. A module's output depends on its bias, so no dialect
/// may skip one of these.
fn bias_names(graph: &Graph, binding: &Binding, names: &Names, dialect: &Dialect) -> HashSet<String> {
    let codes = binding.matrices.iter().filter_map(|matrix| matrix.planes[0].pieces.first()?.tensors().first());
    let tensors = codes.chain(binding.params.iter().map(|param| &param.tensor));
    let modules =
        tensors.filter_map(|&id| Some(dialect.plain_name(&names.tensor(id).name).rsplit_once(".weight")?.0.to_owned()));
    let tied = dialect.ties().iter().filter(|tie| graph.matrices.iter().any(|matrix| matrix.name == tie.matrix));
    modules.chain(tied.map(|tie| tie.copy.clone())).map(|module| module + ".bias").collect()
}

/// A gather clamps its index, so a table that is too short for the ranges stored beside it would go unnoticed.
fn check_row_ranges(checkpoint: &Checkpoint, names: &Names, dialect: &Dialect, table: &Matrix) -> Result<()> {
    let is_short_list = |tensor: &&Tensor| tensor.dtype == Dtype::I64 && tensor.bytes <= MAX_READ_BYTES;
    let find = |name: String| names.find(&name).map(|id| names.tensor(id)).filter(is_short_list);
    let Some([Some(starts), Some(sizes)]) = dialect.row_ranges(&table.name).map(|params| params.map(find)) else {
        return Ok(());
    };
    let (start_bytes, size_bytes) = (checkpoint.read_whole(starts)?, checkpoint.read_whole(sizes)?);
    for (&start, &size) in start_bytes.as_chunks().0.iter().zip(size_bytes.as_chunks().0) {
        let (start, size) = (i64::from_le_bytes(start), i64::from_le_bytes(size));
        if start < 0 || size < 1 || start.saturating_add(size) > table.rows as i64 {
            return Err(Error(format!(
                "tensors {:?} and {:?} ask for {size} rows from row {start}, but {:?} has {} rows",
                starts.name, sizes.name, table.name, table.rows
            )));
        }
    }
    Ok(())
}

fn bind_matrix(fitter: &Fitter, matrix: &Matrix) -> std::result::Result<Candidate, String> {
    let (mut fitting, mut closest) = (Vec::new(), None::<Rejection>);
    for layout in fitter.definitions.dialect.layouts(&matrix.name) {
        let module = layout.first_module();
        let schemes = fitter.definitions.schemes.iter();
        for scheme in schemes.filter(|scheme| fitter.find_codes(&module, scheme).is_some()) {
            match fit_scheme(fitter, matrix, &layout, scheme) {
                Ok(candidate) => fitting.push(candidate),
                Err(Rejection { progress, reason }) if closest.as_ref().is_none_or(|best| progress > best.progress) => {
                    let reason = format!("it fits no scheme; as `{}`, {reason}", scheme.name);
                    closest = Some(Rejection { progress, reason });
                }
                Err(_) => {}
            }
        }
    }
    // A user's own scheme wins a tie, so that no release takes a checkpoint away from it.
    let rank = |own: &Candidate| (own.claims.len(), fitter.definitions.own_schemes.contains(&own.matrix.format.scheme));
    fitting.sort_by_key(|candidate| std::cmp::Reverse(rank(candidate)));
    let mut fitting = fitting.into_iter();
    let best = fitting.next().ok_or_else(|| closest.map_or("its tensors are missing".into(), |r| r.reason))?;
    // Schemes can coincide on a small matrix, such as one scale per block and one per tensor.
    let (format, claims) = (&best.matrix.format, &best.claims);
    let differs = |other: &Candidate| {
        let tiles =
            |format: &Format| format.planes.iter().map(|p| (p.elem, p.tile_rows, p.tile_cols)).collect::<Vec<_>>();
        (&other.claims, tiles(&other.matrix.format), &other.matrix.format.value)
            != (claims, tiles(format), &format.value)
    };
    // A stack of square matrices fits whether or not it is transposed.
    let is_reordered = |other: &Candidate| {
        other.claims == *claims && other.layout != best.layout && matches!(other.layout, Layout::Stacked { .. })
    };
    if fitting.as_slice().iter().any(is_reordered) {
        let tensor = &fitter.names.tensor(claims[0]).name;
        return Err(format!(
            "it is ambiguous: two layouts fit {tensor:?}; rename it in the dialect that should read it"
        ));
    }
    match fitting.find(|other| rank(other) == rank(&best) && differs(other)) {
        Some(other) => Err(format!(
            "it is ambiguous: both {:?} as `{}` and {:?} as `{}` fit",
            fitter.names.tensor(claims[0]).name,
            format.scheme,
            fitter.names.tensor(other.claims[0]).name,
            other.matrix.format.scheme
        )),
        None => Ok(best),
    }
}

fn explain(fitter: &Fitter, matrix: &Matrix, reason: String) -> Error {
    let modules: Vec<String> =
        fitter.definitions.dialect.layouts(&matrix.name).iter().map(Layout::first_module).collect();
    let found = modules.iter().flat_map(|module| fitter.names.below(module)).take(LISTED_TENSORS);
    let found: String = found.map(|(_, tensor)| format!("\n  {}", describe(tensor))).collect();
    let found = if found.is_empty() { format!("; looked for the modules {modules:?}") } else { found };
    let shape: Vec<usize> = matrix.experts.into_iter().chain([matrix.rows, matrix.cols]).collect();
    Error(format!("cannot bind matrix {:?} {shape:?}: {reason}{found}", matrix.name))
}

type Fitted<T> = std::result::Result<T, Rejection>;

/// The state of fitting one matrix to one scheme.
struct Attempt<'a> {
    fitter: &'a Fitter<'a>,
    scheme: &'a Scheme,
    matrix: &'a Matrix,
    planes: Vec<BoundPlane>,
    /// The elements in a row of each plane.
    plane_cols: Vec<usize>,
    column_groups: Vec<TensorId>,
    claims: Vec<TensorId>,
    progress: usize,
}

fn fit_scheme(fitter: &Fitter, matrix: &Matrix, layout: &Layout, scheme: &Scheme) -> Fitted<Candidate> {
    let format = scheme.format(matrix.rows, matrix.cols).map_err(|reason| Rejection { progress: 0, reason })?;
    let planes = format.planes.iter().zip(&scheme.planes).map(|(plane, stored)| BoundPlane {
        values: stored.values,
        row_bytes: plane.row_bytes(matrix.cols),
        pieces: Vec::new(),
        shard_ends: vec![plane.rows(matrix.rows)],
    });
    let plane_cols = format.planes.iter().map(|plane| matrix.cols.div_ceil(plane.tile_cols)).collect();
    let (planes, column_groups, claims) = (planes.collect(), Vec::new(), Vec::new());
    let mut attempt = Attempt { fitter, scheme, matrix, planes, plane_cols, column_groups, claims, progress: 1 };
    match (layout, matrix.experts) {
        (Layout::Separate(module), experts) => attempt.separate(module, experts.unwrap_or(1))?,
        (Layout::Stacked { module, part, parts, order }, Some(_)) => {
            let first_row = if order.interleaved { *part } else { part * matrix.rows };
            attempt.within(module, first_row, parts * matrix.rows, *order)?
        }
        (Layout::Joined { module, matrices, row_multiple }, None) => attempt.joined(module, matrices, *row_multiple)?,
        (Layout::Sharded(module), None) => attempt.sharded(module, &format)?,
        _ => {
            return Err(attempt.reject("only banks are stacked, and only single matrices are joined or sharded".into()));
        }
    }
    Ok(Candidate {
        matrix: BoundMatrix { format, planes: attempt.planes, column_groups: attempt.column_groups },
        claims: attempt.claims,
        layout: layout.clone(),
    })
}

impl Attempt<'_> {
    fn separate(&mut self, module: &str, experts: usize) -> Fitted<()> {
        for expert in 0..experts {
            let module = module.replace("{e}", &expert.to_string());
            for plane in 0..self.planes.len() {
                let piece = self.claim(&module, plane, self.planes[plane].shard_ends[0])?;
                self.planes[plane].pieces.push(piece);
            }
            self.claim_column_groups(&module, expert)?;
            self.claim_unused(&module);
        }
        Ok(())
    }

    fn joined(&mut self, module: &str, matrices: &[String], row_multiple: usize) -> Fitted<()> {
        let (mut first_row, mut all_rows) = (0, 0);
        for name in matrices {
            if *name == self.matrix.name {
                first_row = all_rows;
            }
            let absent = || self.reject(format!("{module:?} also holds {name:?}, which the model does not have"));
            all_rows += self.fitter.rows.get(&**name).ok_or_else(absent)?;
        }
        self.within(module, first_row, all_rows.next_multiple_of(row_multiple), StackOrder::default())
    }

    /// The matrix starts at `first_row` of a module that has `all_rows`, for each expert if it is a stack.
    fn within(&mut self, module: &str, first_row: usize, all_rows: usize, order: StackOrder) -> Fitted<()> {
        let Matrix { experts, rows: own_rows, cols, .. } = *self.matrix;
        let whole = self.scheme.format(all_rows, cols).map_err(|reason| self.reject(reason))?;
        let step = if order.interleaved { all_rows / own_rows } else { 1 };
        for (number, plane) in whole.planes.iter().enumerate() {
            let grid = Grid { experts, transposed: order.transposed, ..self.grid(number, plane.rows(all_rows)) };
            let whole = self.claim_grid(module, number, grid)?;
            if grid.rows > 1 && plane.tile_rows > 1 && (step > 1 || !first_row.is_multiple_of(plane.tile_rows)) {
                return Err(self.reject(format!("a tile of plane `{}` straddles two fused matrices", plane.name)));
            }
            let part = |expert| whole.part(grid, expert, first_row / plane.tile_rows, step);
            let pieces: Option<_> = (0..experts.unwrap_or(1)).map(part).collect();
            let is_coded = || self.reject(format!("{module:?} is fused, which a codec cannot decode"));
            self.planes[number].pieces = pieces.ok_or_else(is_coded)?;
        }
        self.claim_unused(module);
        Ok(())
    }

    /// Planes that vary from row to row lie in the shards, and the others under the matrix's own name.
    fn sharded(&mut self, pattern: &str, format: &Format) -> Fitted<()> {
        let matrix = self.matrix;
        let (in_shards, shared): (Vec<usize>, Vec<usize>) =
            (0..format.planes.len()).partition(|&plane| format.planes[plane].tile_rows == 1);
        let mut shard_ends: Vec<usize> = Vec::new();
        while let end = shard_ends.last().copied().unwrap_or(0)
            && end < matrix.rows
        {
            let module = pattern.replace("{s}", &shard_ends.len().to_string());
            let Some(codes) = self.fitter.find_codes(&module, self.scheme) else {
                return Err(self.reject(format!("shard {module:?} is missing, and those before it hold {end} rows")));
            };
            let rows = self.fitter.names.tensor(codes).shape.first().copied().unwrap_or(1);
            for &plane in &in_shards {
                let piece = self.claim(&module, plane, rows)?;
                self.planes[plane].pieces.push(piece);
            }
            shard_ends.push(end + rows);
        }
        in_shards.iter().for_each(|&plane| self.planes[plane].shard_ends.clone_from(&shard_ends));
        for plane in shared {
            let piece = self.claim(&matrix.name, plane, self.planes[plane].shard_ends[0])?;
            self.planes[plane].pieces.push(piece);
        }
        self.claim_unused(&matrix.name);
        Ok(())
    }

    fn grid(&self, plane: usize, rows: usize) -> Grid {
        let (cols, row_bytes) = (self.plane_cols[plane], self.planes[plane].row_bytes);
        Grid { experts: None, rows, cols, row_bytes, transposed: false }
    }

    fn claim(&mut self, module: &str, plane: usize, rows: usize) -> Fitted<Piece> {
        self.claim_grid(module, plane, self.grid(plane, rows))
    }

    fn claim_grid(&mut self, module: &str, plane: usize, grid: Grid) -> Fitted<Piece> {
        match self.fitter.plane(module, self.scheme, plane, grid) {
            Ok(piece) => {
                self.progress += 4;
                self.claims.extend(piece.tensors());
                Ok(piece)
            }
            Err(Misfit { closeness, reason }) => Err(Rejection { progress: self.progress + closeness, reason }),
        }
    }

    /// Every expert has such a tensor, or none does.
    fn claim_column_groups(&mut self, module: &str, expert: usize) -> Fitted<()> {
        let found = self.scheme.column_groups.as_ref().and_then(|suffix| self.fitter.find(module, suffix, false));
        let cols = self.matrix.cols;
        if let Some(tensor) = found.map(|id| self.fitter.names.tensor(id))
            && (tensor.dtype, &tensor.shape[..]) != (Dtype::I32, &[cols][..])
        {
            return Err(self.reject(format!("{}, not I32 [{cols}]", describe(tensor))));
        }
        self.column_groups.extend(found);
        self.claims.extend(found);
        match self.column_groups.len() {
            count if count == 0 || count == expert + 1 => Ok(()),
            _ => Err(self.reject(format!("only some experts up to {module:?} have a tensor of column groups"))),
        }
    }

    fn claim_unused(&mut self, module: &str) {
        self.claims.extend(self.scheme.unused.iter().filter_map(|suffix| self.fitter.find(module, suffix, false)));
    }

    fn reject(&self, reason: String) -> Rejection {
        Rejection { progress: self.progress, reason }
    }
}
