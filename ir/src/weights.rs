//! How a matrix is stored, and where its bytes come from.

use std::ops::Range;

use crate::{Data, Formula, MatrixId, ParamId};

/// An element type. Elements narrower than a byte fill it from the low bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
pub enum Elem {
    /// A sign, `exp` exponent bits with the usual bias, and `man` mantissa bits, with subnormals: 4, 8, 16 or 32 bits.
    Float { exp: u8, man: u8 },
    /// An unsigned integer of 2, 4 or 8 bits.
    UInt { bits: u8 },
    /// A byte `b` that stands for `2^(b - 127)`.
    PowerOfTwo,
}

impl Elem {
    pub const BF16: Elem = Elem::Float { exp: 8, man: 7 };
    pub const F16: Elem = Elem::Float { exp: 5, man: 10 };
    pub const F32: Elem = Elem::Float { exp: 8, man: 23 };

    pub fn bits(self) -> usize {
        match self {
            Elem::Float { exp, man } => 1 + exp as usize + man as usize,
            Elem::UInt { bits } => bits as usize,
            Elem::PowerOfTwo => 8,
        }
    }
}

/// A row-major grid with one element per tile of the matrix. Edge tiles may be partial; rows are whole bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plane {
    pub name: String,
    pub elem: Elem,
    /// An axis along which the plane does not vary has the matrix's own size here.
    pub tile_rows: usize,
    pub tile_cols: usize,
}

impl Plane {
    pub fn row_bytes(&self, matrix_cols: usize) -> usize {
        (matrix_cols.div_ceil(self.tile_cols) * self.elem.bits()).div_ceil(8)
    }

    pub fn rows(&self, matrix_rows: usize) -> usize {
        matrix_rows.div_ceil(self.tile_rows)
    }
}

/// A scheme, resolved for one matrix. Plane 0 holds the codes: one element per weight.
#[derive(Clone, Debug, PartialEq)]
pub struct Format {
    pub scheme: String,
    pub planes: Vec<Plane>,
    /// A weight, from its element of each plane: `Formula::Input(i)` is plane `i`.
    pub value: Formula,
}

impl Format {
    pub const MAX_PLANES: usize = 8;
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct WeightError(pub String);

/// The weights of one graph, with every codec already undone.
pub trait Weights: Send + Sync {
    fn format(&self, matrix: MatrixId) -> &Format;

    /// Fills `out` with rows `rows` of a plane's own grid. `expert` is 0 outside a bank.
    fn read_plane(
        &self,
        matrix: MatrixId,
        expert: usize,
        plane: usize,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> Result<(), WeightError>;

    /// Fills equal parts of `out` with scattered rows of a table's plane. Those on a disk are awaited together.
    fn read_rows(&self, table: MatrixId, plane: usize, rows: &[usize], out: &mut [u8]) -> Result<(), WeightError> {
        let parts = out.chunks_mut(out.len().checked_div(rows.len()).unwrap_or(0).max(1));
        rows.iter().zip(parts).try_for_each(|(&row, out)| self.read_plane(table, 0, plane, row..row + 1, out))
    }

    fn read_param(&self, param: ParamId) -> Result<Data, WeightError>;

    /// Experts with equal shapes, formats and keys hold equal bytes, so a loader may copy one instead of reading it.
    fn content_key(&self, _matrix: MatrixId, _expert: usize) -> Option<u64> {
        None
    }
}
