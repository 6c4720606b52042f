//! Decides whether the tensors of one module hold one plane of a scheme, from their names, dtypes and shapes.

use std::collections::HashMap;
use std::sync::Arc;

use sinter_checkpoint::Tensor;
use sinter_ir::{Codec, Cut, Origin, Scheme, StoredPlane};
use sinter_quant::{PackedPlane, Packing};

use crate::definitions::Definitions;
use crate::elem::{is_own_dtype, own_dtype};
use crate::names::{Names, TensorId, describe};

/// The suffix of a module's tensor of blocks.
const BLOCKS: &str = "weight";
/// Codecs run in memory, so a plane and its compressed parts are limited in size.
const MAX_CODED_PLANE_BYTES: usize = 1 << 30;
const MAX_PART_BYTES_PER_PLANE_BYTE: usize = 16;

/// The rows of one plane of one matrix, expert or shard.
#[derive(Clone, Debug)]
pub(crate) enum Piece {
    Packed {
        tensor: TensorId,
        start_byte: u64,
        plane: Arc<PackedPlane>,
    },
    /// Every `step`-th row of another piece, from its row `first` on.
    Rows {
        of: Box<Piece>,
        first: usize,
        step: usize,
    },
    Stored {
        tensor: TensorId,
        start_byte: u64,
    },
    Coded {
        codec: Arc<Codec>,
        parts: Vec<TensorId>,
    },
    /// `start_byte` counts the bytes of the plane, not of the blocks that it is cut out of.
    Cut {
        tensor: TensorId,
        start_byte: u64,
        cut: Arc<Cut>,
    },
}

impl Piece {
    pub fn tensors(&self) -> &[TensorId] {
        match self {
            Piece::Stored { tensor, .. } | Piece::Cut { tensor, .. } => std::slice::from_ref(tensor),
            Piece::Packed { tensor, .. } => std::slice::from_ref(tensor),
            Piece::Rows { of, .. } => of.tensors(),
            Piece::Coded { parts, .. } => parts,
        }
    }

    /// Every `step`-th row of one expert's `grid`, from row `first` on, unless a codec must decode the piece whole.
    pub fn part(&self, grid: Grid, expert: usize, mut first: usize, step: usize) -> Option<Piece> {
        let mut piece = self.clone();
        match &mut piece {
            Piece::Stored { start_byte, .. } | Piece::Cut { start_byte, .. } => {
                *start_byte += ((expert * grid.rows + std::mem::take(&mut first)) * grid.row_bytes) as u64;
            }
            Piece::Packed { start_byte, plane, .. } => *start_byte += (expert * plane.bytes()) as u64,
            Piece::Rows { .. } | Piece::Coded { .. } => return None,
        }
        Some(if (first, step) == (0, 1) { piece } else { Piece::Rows { of: piece.into(), first, step } })
    }
}

/// The size that a plane has in a module.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    /// The leading axis of a stack.
    pub experts: Option<usize>,
    pub rows: usize,
    /// The elements in a row.
    pub cols: usize,
    pub row_bytes: usize,
    /// The last two axes of the tensors are swapped.
    pub transposed: bool,
}

pub(crate) struct Misfit {
    /// 0 if the tensor is missing, 1 if its dtype is wrong, and 2 if only its shape is.
    pub closeness: usize,
    pub reason: String,
}

pub(crate) struct Fitter<'a> {
    pub names: &'a Names<'a>,
    pub definitions: &'a Definitions,
    /// The number of rows of each of the graph's matrices, by name.
    pub rows: HashMap<&'a str, usize>,
}

impl Fitter<'_> {
    /// A tensor of a module. The codes may also be a bare tensor that has the module's own name.
    pub fn find(&self, module: &str, suffix: &str, is_codes: bool) -> Option<TensorId> {
        self.names.find(&[module, suffix].join(".")).or_else(|| self.names.find(module).filter(|_| is_codes))
    }

    /// The tensor of codes, by which a module is known to exist.
    pub fn find_codes(&self, module: &str, scheme: &Scheme) -> Option<TensorId> {
        let block_type = |id: &TensorId| self.names.tensor(*id).block.as_ref().map(|block| block.id);
        if let Some(block) = scheme.block {
            return self.find(module, BLOCKS, true).filter(|id| block_type(id) == Some(block.type_id));
        }
        let codes = scheme.planes[0].from.iter().find_map(|origin| match origin {
            Origin::Tensor(suffix) => self.find(module, suffix, true),
            Origin::Packed { tensor, .. } => self.find(module, tensor, false),
            Origin::Codec(suffix, codec) => {
                self.find(module, &[suffix, &*self.definitions.codecs[codec].parts[0].tensor].join("."), false)
            }
        });
        codes.filter(|id| block_type(id).is_none())
    }

    /// The plane, from the first origin that exists. The tensors of any other are left unclaimed, which is an error.
    pub fn plane(&self, module: &str, scheme: &Scheme, number: usize, grid: Grid) -> Result<Piece, Misfit> {
        let (plane, is_codes) = (&scheme.planes[number], number == 0);
        if grid.transposed && !matches!(plane.from.first(), Some(Origin::Tensor(_))) {
            return Err(Misfit { closeness: 1, reason: "only a plane that is a `Tensor` can be transposed".into() });
        }
        if let Some((cut, block)) = plane.cut.clone().zip(scheme.block) {
            let missing = || Misfit { closeness: 0, reason: format!("tensor \"{module}.{BLOCKS}\" is missing") };
            let tensor = self.find_codes(module, scheme).ok_or_else(missing)?;
            check_shape(self.names.tensor(tensor), grid, grid.row_bytes / cut.plane_bytes() * block.cols, true)?;
            return Ok(Piece::Cut { tensor, start_byte: 0, cut });
        }
        for origin in &plane.from {
            let piece = match origin {
                Origin::Tensor(suffix) => self.find(module, suffix, is_codes).map(|tensor| {
                    if grid.transposed {
                        return self.packed(tensor, plane, &Packing { transposed: true, ..Packing::default() }, grid);
                    }
                    check_tensor(self.names.tensor(tensor), plane, grid)?;
                    Ok(Piece::Stored { tensor, start_byte: 0 })
                }),
                Origin::Packed { tensor, transposed, along, order, plus } => {
                    self.find(module, tensor, false).map(|tensor| {
                        let packing =
                            Packing { transposed: *transposed, along: *along, order: order.clone(), plus: *plus };
                        self.packed(tensor, plane, &packing, grid)
                    })
                }
                Origin::Codec(suffix, codec) => {
                    let piece = self.coded(&[module, suffix].join("."), codec, grid);
                    piece.map(|piece| piece.map_err(|reason| Misfit { closeness: 2, reason }))
                }
            };
            if let Some(piece) = piece {
                return piece;
            }
        }
        let (Origin::Tensor(suffix) | Origin::Codec(suffix, _) | Origin::Packed { tensor: suffix, .. }) =
            &plane.from[0];
        Err(Misfit { closeness: 0, reason: format!("tensor \"{module}.{suffix}\" is missing") })
    }

    fn packed(&self, tensor: TensorId, plane: &StoredPlane, packing: &Packing, grid: Grid) -> Result<Piece, Misfit> {
        let plane = Arc::new(check_packed(self.names.tensor(tensor), plane, packing, grid)?);
        Ok(Piece::Packed { tensor, start_byte: 0, plane })
    }

    fn coded(&self, stem: &str, codec: &str, grid: Grid) -> Option<Result<Piece, String>> {
        let codec = &self.definitions.codecs[codec];
        let found: Vec<_> = codec.parts.iter().map(|part| self.find(stem, &part.tensor, false)).collect();
        found.iter().any(Option::is_some).then(|| {
            let plane_bytes = grid.rows.saturating_mul(grid.row_bytes);
            if grid.experts.is_some() || plane_bytes > MAX_CODED_PLANE_BYTES {
                return Err(format!("{stem:?} is stacked or over 1 GiB, which a codec cannot decode"));
            }
            let mut parts = Vec::with_capacity(found.len());
            for ((part, id), shape) in codec.parts.iter().zip(found).zip(codec.shapes(grid.rows, grid.row_bytes)?) {
                let id = id.ok_or_else(|| format!("tensor \"{stem}.{}\" is missing", part.tensor))?;
                let tensor = self.names.tensor(id);
                let fits = shape.len() == tensor.shape.len()
                    && shape
                        .iter()
                        .zip(&tensor.shape)
                        .all(|(wanted, size)| wanted.is_none_or(|wanted| wanted == *size));
                if !fits || tensor.dtype.to_string() != part.dtype {
                    let sizes: Vec<_> = shape.iter().map(|size| size.map_or("_".into(), |s| s.to_string())).collect();
                    return Err(format!("{}, not {} [{}]", describe(tensor), part.dtype, sizes.join(", ")));
                }
                if tensor.bytes > (MAX_PART_BYTES_PER_PLANE_BYTE * plane_bytes) as u64 {
                    return Err(format!("{}, far more than the {plane_bytes} bytes it encodes", describe(tensor)));
                }
                parts.push(id);
            }
            Ok(Piece::Coded { codec: codec.clone(), parts })
        })
    }
}

fn check_packed(tensor: &Tensor, plane: &StoredPlane, packing: &Packing, grid: Grid) -> Result<PackedPlane, Misfit> {
    check_dtype(tensor, plane)?;
    let misfit = |why: String| Misfit { closeness: 2, reason: format!("{}, {why}", describe(tensor)) };
    let packed = PackedPlane::new(packing, [grid.rows, grid.cols], plane.elem.bits(), tensor.dtype.bitsize());
    let packed = packed.map_err(|why| misfit(format!("and {why}")))?;
    let shape = Vec::from_iter(grid.experts.into_iter().chain(packed.shape()));
    if tensor.shape == shape { Ok(packed) } else { Err(misfit(format!("not {shape:?}"))) }
}

fn check_dtype(tensor: &Tensor, plane: &StoredPlane) -> Result<(), Misfit> {
    let dtype_fits = match &plane.dtype {
        Some(dtype) => tensor.dtype.to_string() == *dtype,
        None => is_own_dtype(plane.elem, tensor.dtype),
    };
    if !dtype_fits || tensor.block.is_some() {
        let dtype = plane.dtype.clone().unwrap_or_else(|| own_dtype(plane.elem).to_string());
        return Err(Misfit { closeness: 1, reason: format!("{}, not {dtype}", describe(tensor)) });
    }
    Ok(())
}

fn check_tensor(tensor: &Tensor, plane: &StoredPlane, grid: Grid) -> Result<(), Misfit> {
    check_dtype(tensor, plane)?;
    let (row_bits, word_bits) = (grid.row_bytes.saturating_mul(8), tensor.dtype.bitsize());
    check_shape(tensor, grid, row_bits.div_ceil(word_bits), row_bits.is_multiple_of(word_bits))
}

/// `cols` counts the elements of the tensor's own type, and `is_exact` says that they hold a row with no bits to spare.
fn check_shape(tensor: &Tensor, grid: Grid, cols: usize, is_exact: bool) -> Result<(), Misfit> {
    let per_expert = match grid.experts {
        Some(experts) => tensor.shape.strip_prefix(&[experts]),
        None => Some(&tensor.shape[..]),
    };
    // Exporters drop and add axes of size 1.
    let found = match per_expert {
        Some([]) => Some((1, 1)),
        Some(&[cols]) if grid.rows == 1 => Some((1, cols)),
        Some(&[rows]) => Some((rows, 1)),
        Some(&([rows, cols] | [rows, 1, cols, 1])) => Some((rows, cols)),
        // A convolution that steps by its own size is a matrix.
        Some([rows, kernel @ ..]) if kernel.len() == 4 => Some((*rows, kernel.iter().product())),
        _ => None,
    };
    if found == Some((grid.rows, cols)) && is_exact {
        return Ok(());
    }
    let shape: Vec<usize> = grid.experts.into_iter().chain([grid.rows, cols]).collect();
    Err(Misfit { closeness: 2, reason: format!("{}, not {shape:?}", describe(tensor)) })
}
