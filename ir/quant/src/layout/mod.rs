//! The order of a matrix's bytes in memory. One `Layout` drives the packer, the GPU's kernels and the CPU's.
//!
//! A *tile* is 16 rows, and a *record* is 64 columns of one tile. Tiles follow one another, each with its records in
//! order, and then come the outer factors as `f32`. In a record, lane `4g + t` of a warp owns columns `16t..16t + 16`
//! of rows `g` and `g + 8`, which are its two *halves*.
//!
//! A record begins with its codes (`codes.rs`), and `Section`s hold the other planes. A plane that changes only every
//! 256 columns is stored once for a *span* of four records, after them: a copy in each would widen a matrix by up to 14%.

mod codes;
mod pack;
mod sections;
mod unpack;

pub use self::codes::{CodeOrder, code_piece};
pub use self::pack::PlaneSource;
pub use self::sections::{Field, Section};
use crate::{Elem, Format, Inner, NormalForm, Plane};

/// The rows of one `mma` weight fragment.
pub const TILE_ROWS: usize = 16;
/// The columns that a warp decodes at once: 16 for each of the four lanes that share a row.
pub const RECORD_COLS: usize = 64;
pub const RECORD_LANES: usize = 32;
pub const LANE_COLS: usize = 16;
pub const SPAN_RECORDS: usize = 4;
/// Kernels copy records in pieces of this size.
const PIECE_BYTES: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub rows: usize,
    pub cols: usize,
    pub planes: Vec<Plane>,
    pub form: NormalForm,
    /// `None` if the codes are not one to a weight, or have an odd size above a byte. Then section 0 holds them.
    pub code_order: Option<CodeOrder>,
    pub sections: Vec<Section>,
    /// The bytes of a record alone.
    pub own_bytes: usize,
    /// What a kernel reads for one record: its own bytes, and those that its span shares.
    pub record_bytes: usize,
    pub outer_per_row: bool,
}

impl Layout {
    pub fn new(rows: usize, cols: usize, format: &Format) -> Result<Layout, String> {
        let (form, planes) = (NormalForm::new(format, cols), format.planes.clone());
        let code_order = CodeOrder::of(&planes[0], &form);
        let beside = code_order.is_none().then_some(0).into_iter().chain(form.inner_planes());
        let mut sections = sections::arrange(&planes, beside, cols)?;
        let code_bytes = code_order.map_or(0, |_| 4 * RECORD_LANES * planes[0].elem.bits());
        let [own_bytes, shared_bytes] = [(false, code_bytes), (true, 0)].map(|(is_shared, mut end)| {
            for section in sections.iter_mut().filter(|section| section.is_shared == is_shared) {
                section.offset = end;
                end += section.bytes();
            }
            end.next_multiple_of(PIECE_BYTES)
        });
        let outer_per_row = form.outer_planes().iter().any(|&plane| planes[plane].tile_rows < rows);
        let record_bytes = own_bytes + shared_bytes;
        Ok(Layout { rows, cols, planes, form, code_order, sections, own_bytes, record_bytes, outer_per_row })
    }

    /// Whether weights are linear in their codes, which the fast decoders need.
    pub fn is_affine(&self) -> bool {
        matches!(self.form.inner, Inner::Affine(_))
    }

    /// Whether a row is a sum of groups of byte-sized integers, each with a scale and perhaps an offset.
    pub fn has_integer_codes(&self) -> bool {
        let (Inner::Affine(affine), codes) = (&self.form.inner, &self.planes[0]) else { return false };
        let bias = match (&codes.table, codes.elem) {
            (Some(table), _) if self.lookup_table().is_some() => table.bytes().map(|(_, bias)| bias),
            (None, Elem::UInt { bits: ..=8 }) if self.code_order.is_some() => Some(0.0),
            (None, Elem::Int8) if self.code_order.is_some() => Some(128.0),
            _ => None,
        };
        // Signs can move to the codes only if nothing is added to those.
        bias.is_some_and(|bias| affine.signs.is_none() || (affine.zero + bias == 0.0 && affine.offset.is_none()))
    }

    /// The entries, and the bytes of each, of a table that gives two or more weights a lookup. Consecutive codes are
    /// looked up in pairs.
    pub fn lookup_table(&self) -> Option<(usize, usize)> {
        let table = self.planes[0].table.as_ref()?;
        match self.code_order {
            Some(CodeOrder::Consecutive) => Some((256, 4)),
            None if table.width >= 4 => Some((table.values.len() / table.width, table.width)),
            _ => None,
        }
    }

    /// The registers in which a lane holds a record's codes.
    pub fn code_words(&self) -> usize {
        self.code_order.map_or_else(|| self.sections[0].lane_words(), |_| self.planes[0].elem.bits())
    }

    /// The registers in which a lane holds the rest of a record.
    pub fn scale_words(&self) -> usize {
        self.sections.iter().skip(self.code_order.is_none().into()).map(Section::lane_words).sum()
    }

    /// The number of the section that holds an inner plane, and the plane's place in it.
    pub fn field(&self, plane: usize) -> Option<(usize, Field)> {
        let mut sections = self.sections.iter().enumerate();
        sections.find_map(|(at, section)| Some((at, *section.fields.iter().find(|field| field.plane == plane)?)))
    }

    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    pub fn tile_records(&self) -> usize {
        self.cols.div_ceil(RECORD_COLS)
    }

    pub fn shared_bytes(&self) -> usize {
        self.record_bytes - self.own_bytes
    }

    /// Where a record starts in its tile.
    #[inline(always)]
    pub fn record_offset(&self, record: usize) -> usize {
        record * self.own_bytes + record / SPAN_RECORDS * self.shared_bytes()
    }

    /// Where a record finds one of the sections, counted from the start of the tile.
    #[inline(always)]
    pub fn section_offset(&self, section: &Section, record: usize) -> usize {
        let last_of_span = record | (SPAN_RECORDS - 1);
        section.offset
            + if section.is_shared {
                self.record_offset(last_of_span) + self.own_bytes
            } else {
                self.record_offset(record)
            }
    }

    pub fn tile_bytes(&self) -> usize {
        self.record_offset(self.tile_records())
    }

    pub fn outer_offset(&self) -> usize {
        self.tiles() * self.tile_bytes()
    }

    /// How many `f32` follow the tiles: none, one, or one for each of their rows.
    pub fn outer_count(&self) -> usize {
        match (&self.form.outer, self.outer_per_row) {
            (None, _) => 0,
            (Some(_), false) => 1,
            (Some(_), true) => self.tiles() * TILE_ROWS,
        }
    }

    pub fn bytes(&self) -> usize {
        (self.outer_offset() + 4 * self.outer_count()).next_multiple_of(256)
    }
}
