//! Multiplies vectors by matrices in the packed `Layout`, in place, so that offloaded experts need no second copy.
//!
//! The kernels follow the scheme's normal form. `tiles` walks the records, `factors` evaluates the scale and the offset,
//! and `integers` or `floats` takes the dot products of the codes alone and applies both to those. Nothing here starts a
//! thread: callers share out the tiles.

mod block;
#[cfg_attr(not(target_arch = "x86_64"), allow(unused))]
mod eights;
mod entries;
mod factors;
mod fields;
mod floats;
mod grid;
#[cfg_attr(not(target_arch = "x86_64"), allow(unused))]
mod integers;
#[cfg_attr(not(target_arch = "x86_64"), allow(unused))]
mod palette;
mod prefetch;
mod rounding;
#[cfg_attr(not(target_arch = "x86_64"), allow(unused))]
mod single;
mod tiles;

use std::ops::Range;

use sinter_quant::{Elem, Formula, Inner, Layout, TILE_ROWS};

use self::factors::{Factor, Spread};
use self::tiles::{Decoder, Tiles};
use crate::Arithmetic;
use crate::simd::Line;

/// The kernel for one matrix, or for every expert of one. It holds no weights.
pub struct RecordMatrix {
    tiles: Tiles,
    form: InputForm,
}

#[derive(Clone, Copy, PartialEq)]
enum Arrangement {
    Integers(rounding::Arrangement),
    Floats(floats::Arrangement),
}

/// All that a prepared input depends on.
#[derive(Clone, Copy, PartialEq)]
struct InputForm {
    arrangement: Arrangement,
    cols: usize,
    /// The runs and the groups of the offsets, if there are any.
    offsets: Option<(usize, usize)>,
}

/// One input vector, in the form that a matrix's kernel reads. Preparing it again allocates nothing.
#[derive(Clone, Default)]
pub struct Prepared {
    lines: Vec<Line>,
    form: Option<InputForm>,
    widened: Vec<f32>,
}

impl RecordMatrix {
    /// `None` if there is no kernel for such a format, which does not depend on the arithmetic.
    pub fn new(layout: &Layout, Arithmetic { isa, int8 }: Arithmetic) -> Option<RecordMatrix> {
        let Inner::Affine(affine) = &layout.form.inner else { return None };
        let (decoder, arrangement, ref affine) =
            match int8.then(|| integers::Decoder::new(layout, affine, isa)).flatten() {
                Some((decoder, arrangement, left)) => {
                    (Decoder::Integers(decoder), Arrangement::Integers(arrangement), left)
                }
                None => {
                    let (decoder, arrangement) = floats::Decoder::new(layout, affine, isa)?;
                    (Decoder::Floats(decoder), Arrangement::Floats(arrangement), affine.clone())
                }
            };
        let spread = Spread::new(layout, affine, isa.lanes());
        let factor = |formula| Factor::new(layout, &spread, isa.lanes(), formula);
        let scale = factor(affine.scale.as_ref().unwrap_or(&Formula::Const(1.0)))?;
        let offset = if let Some(offset) = &affine.offset { Some(factor(offset)?) } else { None };
        let form = InputForm {
            arrangement,
            cols: layout.cols,
            offsets: offset.is_some().then_some((spread.runs, spread.groups)),
        };
        let input_lines =
            if matches!(decoder, Decoder::Integers(_)) { rounding::INPUT_LINES } else { floats::INPUT_LINES };
        Some(RecordMatrix {
            tiles: Tiles { isa, layout: layout.clone(), decoder, spread, scale, offset, input_lines },
            form,
        })
    }

    pub fn layout(&self) -> &Layout {
        &self.tiles.layout
    }

    pub fn tiles(&self) -> usize {
        self.layout().tiles()
    }

    /// With those that pad the last tile.
    pub fn rows(&self) -> usize {
        self.tiles() * TILE_ROWS
    }

    pub fn cols(&self) -> usize {
        self.layout().cols
    }

    /// Whether inputs are rounded to 8 bits. Codes that are wide floats keep f32 inputs with any arithmetic.
    pub fn rounds_inputs(&self) -> bool {
        matches!(self.tiles.decoder, Decoder::Integers(_))
    }

    /// Whether an input that was prepared for one serves the other.
    pub fn shares_inputs_with(&self, other: &RecordMatrix) -> bool {
        self.form == other.form
    }

    pub fn prepare(&self, x: &[f32], out: &mut Prepared) {
        assert_eq!(x.len(), self.cols());
        let Tiles { isa, layout, spread, input_lines, .. } = &self.tiles;
        out.lines.resize(layout.tile_records() * input_lines, Line::default());
        out.form = Some(self.form);
        match &self.form.arrangement {
            Arrangement::Integers(arrangement) => rounding::arrange(*isa, arrangement, spread, x, &mut out.lines),
            Arrangement::Floats(arrangement) => arrangement.arrange(spread, x, &mut out.lines),
        }
    }

    /// As `prepare`, from little-endian bf16.
    pub fn prepare_bf16(&self, x: &[u8], out: &mut Prepared) {
        let mut widened = std::mem::take(&mut out.widened);
        widened.clear();
        widened.extend(x.as_chunks().0.iter().map(|&half| Elem::BF16.value(u16::from_le_bytes(half).into())));
        self.prepare(&widened, out);
        out.widened = widened;
    }

    /// Starts on the pages of a range that `multiply` will soon be given.
    pub fn prefetch(&self, bytes: &[u8], tiles: Range<usize>) {
        prefetch::open_pages(self.tiles.bytes_of(bytes, &tiles));
    }

    /// Fills `out[input][row]` for the rows of these tiles. `bytes` starts with the whole packed matrix.
    pub fn multiply(&self, bytes: &[u8], tiles: Range<usize>, inputs: &[&Prepared], out: &mut [f32]) {
        assert!(inputs.iter().all(|input| input.form == Some(self.form)));
        self.tiles.multiply((bytes, tiles), (inputs.len(), |token| &inputs[token].lines), out);
    }
}
