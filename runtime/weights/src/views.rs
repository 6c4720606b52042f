//! Matrices that a checkpoint holds only as parts of others: some rows of each head, which may be transposed.
//!
//! A view keeps the stored scheme. But kernels need a scale to serve a run of columns, so a transposed view of a matrix
//! with a scale for each row is decoded to bf16, which is what tensor cores are given in any case.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use sinter_ir::{
    Data, Elem, Format, Formula, Graph, Matrix, MatrixId, MatrixView, ParamId, Plane, WeightError, Weights,
};
use sinter_quant::{Layout, narrow, read_bits, write_bits};

use crate::stored::check_request;

/// The graph with each view replaced by the matrix that it is a part of. It serves to find and read tensors, and its
/// nodes no longer fit its matrices.
pub(crate) fn as_stored(graph: &Graph) -> Cow<'_, Graph> {
    if graph.matrices.iter().all(|matrix| matrix.view.is_none()) {
        return Cow::Borrowed(graph);
    }
    Cow::Owned(Graph { matrices: graph.matrices.iter().map(Matrix::stored).collect(), ..graph.clone() })
}

/// The weights of `graph`, from those of `as_stored(graph)`.
pub(crate) fn apply(graph: &Arc<Graph>, source: Arc<dyn Weights>) -> Arc<dyn Weights> {
    let view = |(id, matrix): (MatrixId, &Matrix)| Some(View::new(matrix, matrix.view.clone()?, source.format(id)));
    let views = Vec::from_iter((0..).map(MatrixId).zip(&graph.matrices).map(view));
    if views.iter().all(Option::is_none) { source } else { Arc::new(Viewed { graph: graph.clone(), source, views }) }
}

struct View {
    place: MatrixView,
    /// The rows of the view that each head has, and the stored rows that they come from.
    head_rows: usize,
    used_rows: usize,
    stored_cols: usize,
    format: Format,
    is_decoded: bool,
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl View {
    fn new(matrix: &Matrix, place: MatrixView, stored_format: &Format) -> View {
        let (stored, head_rows) = (matrix.stored(), matrix.rows / place.heads);
        let used_rows = if place.transposed { matrix.cols } else { head_rows };
        // A tile of the view is as large as it can be while it lies within one stored tile.
        let retile = |plane: &Plane| {
            let has_one_row = plane.tile_rows >= stored.rows;
            let height = [place.head_rows, place.first_row, used_rows].into_iter().fold(plane.tile_rows, gcd);
            let (tile_rows, tile_cols) = match (place.transposed, has_one_row) {
                (false, true) => (matrix.rows, plane.tile_cols),
                (false, false) => (height, plane.tile_cols),
                (true, true) if plane.tile_cols >= stored.cols => (matrix.rows, matrix.cols),
                (true, _) => (gcd(plane.tile_cols, stored.cols), if has_one_row { matrix.cols } else { height }),
            };
            Plane { tile_rows, tile_cols, ..plane.clone() }
        };
        let mut format = Format { planes: stored_format.planes.iter().map(retile).collect(), ..stored_format.clone() };
        let can_transpose = || {
            stored_format.planes.iter().all(|plane| plane.run_cols() == plane.tile_cols)
                && Layout::new(matrix.rows, matrix.cols, &format).is_ok_and(|layout| layout.is_affine())
        };
        let is_decoded = place.transposed && !can_transpose();
        if is_decoded {
            let (scheme, planes) =
                (format!("{}, decoded", format.scheme), vec![Plane::new("weight", Elem::BF16, 1, 1)]);
            format = Format { scheme, planes, value: Formula::Input(0) };
        }
        View { place, head_rows, used_rows, stored_cols: stored.cols, format, is_decoded }
    }
}

/// The rows of one stored plane that cover one head's part of a view.
struct HeadPlane<'a> {
    plane: &'a Plane,
    /// The stored row at which the head's part starts.
    first_row: usize,
    row_bytes: usize,
    bytes: Vec<u8>,
}

impl HeadPlane<'_> {
    /// `row` counts the matrix's rows, from the start of the head's part.
    fn row(&self, row: usize) -> &[u8] {
        let tile = |row: usize| row / self.plane.tile_rows;
        &self.bytes[(tile(self.first_row + row) - tile(self.first_row)) * self.row_bytes..][..self.row_bytes]
    }

    fn bits(&self, row: usize, col: usize) -> u32 {
        let bits = self.plane.elem.bits();
        read_bits(self.row(row), col / self.plane.tile_cols * bits, bits)
    }
}

struct Viewed {
    graph: Arc<Graph>,
    source: Arc<dyn Weights>,
    views: Vec<Option<View>>,
}

impl Viewed {
    fn read_head(&self, id: MatrixId, view: &View, head: usize, number: usize) -> Result<HeadPlane<'_>, WeightError> {
        let (plane, first_row) =
            (&self.source.format(id).planes[number], head * view.place.head_rows + view.place.first_row);
        let (rows, row_bytes) =
            (first_row / plane.tile_rows..plane.rows(first_row + view.used_rows), plane.row_bytes(view.stored_cols));
        let mut bytes = vec![0; rows.len() * row_bytes];
        self.source.read_plane(id, 0, number, rows, &mut bytes)?;
        Ok(HeadPlane { plane, first_row, row_bytes, bytes })
    }
}

/// Fills `out`, which is zero, with a plane's elements at row `row` of a head of the view.
fn fill_row(view: &View, plane: &Plane, stored_value: &Formula, stored: &[HeadPlane], row: usize, out: &mut [u8]) {
    if view.is_decoded {
        let mut inputs = vec![0.0; stored.len()];
        let weights = (0..view.used_rows).map(|col| {
            inputs.iter_mut().zip(stored).for_each(|(input, own)| *input = own.plane.value(own.bits(col, row), row));
            stored_value.evaluate(&inputs)
        });
        narrow(plane.elem, false, &Vec::from_iter(weights), out);
    } else if view.place.transposed {
        for (at, col) in (0..view.used_rows).step_by(plane.tile_cols).enumerate() {
            write_bits(out, at * plane.elem.bits(), stored[0].bits(col, row));
        }
    } else {
        out.copy_from_slice(stored[0].row(row));
    }
}

impl Weights for Viewed {
    fn format(&self, id: MatrixId) -> &Format {
        self.views[id.0 as usize].as_ref().map_or_else(|| self.source.format(id), |view| &view.format)
    }

    fn read_plane(
        &self,
        id: MatrixId,
        expert: usize,
        number: usize,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> Result<(), WeightError> {
        let Some(view) = &self.views[id.0 as usize] else {
            return self.source.read_plane(id, expert, number, rows, out);
        };
        let (matrix, stored_format) = (self.graph.matrix(id), self.source.format(id));
        check_request(matrix, &view.format, expert, number, &rows, out)?;
        let plane = &view.format.planes[number];
        let needed = if view.is_decoded { 0..stored_format.planes.len() } else { number..number + 1 };
        let (mut last_head, mut stored) = (None, Vec::new());
        out.fill(0);
        for (row, out) in rows.map(|row| row * plane.tile_rows).zip(out.chunks_exact_mut(plane.row_bytes(matrix.cols)))
        {
            let head = row / view.head_rows;
            if last_head.replace(head) != Some(head) {
                stored =
                    needed.clone().map(|number| self.read_head(id, view, head, number)).collect::<Result<_, _>>()?;
            }
            fill_row(view, plane, &stored_format.value, &stored, row % view.head_rows, out);
        }
        Ok(())
    }

    /// No table is a view.
    fn read_rows(&self, table: MatrixId, plane: usize, rows: &[usize], out: &mut [u8]) -> Result<(), WeightError> {
        self.source.read_rows(table, plane, rows, out)
    }

    fn read_param(&self, param: ParamId) -> Result<Data, WeightError> {
        self.source.read_param(param)
    }

    fn content_key(&self, matrix: MatrixId, expert: usize) -> Option<u64> {
        self.source.content_key(matrix, expert)
    }
}
