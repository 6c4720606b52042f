//! The two entries of a model that turn an image into tokens: one runs on its patches, and one on each cell of them.

use sinter_ir::{DType, Graph, Op, Role};
use sinter_weights::Model;

use super::{FEATURES, Image, ImageLimits, LAYOUT};
use crate::{EngineError, EngineOptions};

/// What `ModelOptions::entries` must hold for a model to see images.
pub const IMAGE_ENTRIES: [&str; 2] = [Role::ImagePatches.key(), Role::ImageCells.key()];

const PIXELS: &str = "pixels";
const PLACE: &str = "place";
pub const PATCHES: &str = "patches";

/// Each patch is one block along the y axis of a CUDA grid, which holds at most this many.
const MAX_PATCHES: usize = 65_535;
/// By default an image takes at most the context divided by this, so that a small plan has a small tower too.
const IMAGES_IN_CONTEXT: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Tower {
    pub limits: ImageLimits,
    patch_pixels: usize,
    /// The patches along one side of a cell.
    cell_patches: usize,
}

impl Tower {
    /// `None` if the model was opened without a tower.
    pub fn of(model: &Model, options: &EngineOptions, context_tokens: usize) -> Result<Option<Tower>, EngineError> {
        let [Some(patches), Some(cells)] = IMAGE_ENTRIES.map(|name| model.graph.entry(name)) else { return Ok(None) };
        let (patch_pixels, cell_patches) = sizes(&model.graph, patches, cells).ok_or_else(|| {
            EngineError(format!(
                "the entries {IMAGE_ENTRIES:?} do not have the inputs and ops that docs/images.md lists"
            ))
        })?;
        let vocabulary = model.graph.node(model.graph.output).elements();
        let no_token =
            || EngineError("the model has no image token in its vocabulary; --text-model-only needs none".into());
        let settings = model.settings.images.ok_or_else(no_token)?;
        let placeholder = settings.token.filter(|&token| token < vocabulary).ok_or_else(no_token)? as u32;

        let (cell_pixels, most) = (patch_pixels * cell_patches, MAX_PATCHES / cell_patches.pow(2));
        let (cell_area, least) = (cell_pixels.pow(2), options.image_min_tokens.unwrap_or(1));
        let default_max = settings.max_pixels.min(context_tokens / IMAGES_IN_CONTEXT * cell_area);
        let max_pixels =
            options.image_max_tokens.map_or(default_max.max(least * cell_area), |tokens| tokens * cell_area);
        let max_pixels = max_pixels.min(most.min(context_tokens) * cell_area);
        let max_tokens = max_pixels / cell_area;
        if !(1..=max_tokens).contains(&least) {
            let range = format!("between 1 and {max_tokens}, the most that --image-max-tokens and the context allow");
            return Err(EngineError(format!("--image-min-tokens must be {range}, not {least}")));
        }
        let min_pixels =
            options.image_min_tokens.map_or(settings.min_pixels, |tokens| tokens * cell_area).min(max_pixels);
        let max_aspect_ratio = settings.max_aspect_ratio;
        let limits = ImageLimits { placeholder, cell_pixels, max_tokens, min_pixels, max_pixels, max_aspect_ratio };
        Ok(Some(Tower { limits, patch_pixels, cell_patches }))
    }

    /// The rows of each of `IMAGE_ENTRIES` for an image of so many tokens.
    pub fn rows(&self, tokens: usize) -> [usize; 2] {
        [tokens * self.cell_patches.pow(2), tokens]
    }

    /// The first entry's inputs, by name. Patches go cell by cell, and row by row within each.
    pub fn inputs(&self, image: &Image) -> Result<[(&'static str, Vec<i64>); 2], EngineError> {
        image.check(Some(self.limits)).map_err(EngineError)?;
        let Tower { patch_pixels, cell_patches: side, .. } = *self;
        let (line_bytes, [rows, columns]) = (3 * patch_pixels, image.cells.map(|cells| cells * side));
        let mut pixels = vec![0i64; rows * columns * patch_pixels * line_bytes.div_ceil(8)];
        let mut places = Vec::with_capacity(4 * rows * columns);
        let mut lines = bytemuck::cast_slice_mut::<_, u8>(&mut pixels).chunks_exact_mut(line_bytes.next_multiple_of(8));
        for patch in 0..rows * columns {
            let (cell, within) = (patch / side.pow(2), patch % side.pow(2));
            let (row, column) =
                (cell / image.cells[1] * side + within / side, cell % image.cells[1] * side + within % side);
            places.extend([row, column, rows, columns].map(|number| number as i64));
            for (y, line) in (row * patch_pixels..(row + 1) * patch_pixels).zip(&mut lines) {
                line[..line_bytes].copy_from_slice(&image.rgb[(y * columns + column) * line_bytes..][..line_bytes]);
            }
        }
        Ok([(PIXELS, pixels), (PLACE, places)])
    }
}

/// The pixels along a patch and the patches along a cell, if the three graphs fit together.
fn sizes(main: &Graph, patches: &Graph, cells: &Graph) -> Option<(usize, usize)> {
    let shape = |graph: &Graph, name: &str| Some(graph.node(graph.input(name)?).shape.clone());
    let (patch_pixels, cell_patches) = (*shape(patches, PIXELS)?.first()?, *shape(cells, PATCHES)?.first()?);
    let width = |graph: &Graph| graph.node(graph.output).elements();
    let inputs = [
        (PIXELS, DType::I64, vec![patch_pixels, (3 * patch_pixels).div_ceil(8)]),
        (PLACE, DType::I64, vec![4]),
        (PATCHES, DType::F32, vec![cell_patches, cell_patches, width(patches)]),
        (LAYOUT, DType::I64, vec![4]),
        (FEATURES, DType::F32, vec![width(cells)]),
    ];
    let fits = |graph: &Graph, own: &[(&str, DType, Vec<usize>)]| {
        graph.nodes.iter().all(|node| match &node.op {
            Op::Input { name, dtype } => own.contains(&(name, *dtype, node.shape.clone())),
            // An image is no sequence: it has neither tokens nor state, and no part in the cache of experts.
            Op::Token | Op::Position | Op::Linear { route: Some(_), .. } => std::ptr::eq(graph, main),
            _ => !graph.has_history(node) || std::ptr::eq(graph, main),
        })
    };
    let fit = fits(patches, &inputs[..2]) && fits(cells, &inputs[2..3]) && fits(main, &inputs[3..]);
    (fit && main.input(FEATURES).is_some() && cell_patches.pow(2) <= MAX_PATCHES)
        .then_some((patch_pixels, cell_patches))
}
