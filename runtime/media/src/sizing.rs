//! The size to which an image is resized.

use crate::MediaError;

const MAX_ASPECT_RATIO: usize = 200;

/// An image becomes a grid of square cells, each of which is one token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizing {
    pub cell_pixels: usize,
    pub min_cells: usize,
    pub max_cells: usize,
}

impl Sizing {
    /// The rows and columns of cells for a height and width. They are what transformers chooses, except that its
    /// rounding may pass `max_cells`, which here is never exceeded.
    pub fn cells(&self, size: [usize; 2]) -> Result<[usize; 2], MediaError> {
        let [height, width] = size;
        if height.min(width) == 0 || height.max(width) > MAX_ASPECT_RATIO * height.min(width) {
            let rule = format!("one side may be at most {MAX_ASPECT_RATIO} times the other");
            return Err(MediaError(format!("it is {width} x {height} pixels, and {rule}")));
        }
        let (cell, area) = (self.cell_pixels as f64, (height * width) as f64);
        let area_of = |cells: usize| cells as f64 * cell * cell;
        let mut cells = size.map(|side| (side as f64 / cell).round_ties_even() as usize);
        if cells[0] * cells[1] < self.min_cells.max(1) {
            let growth = (area_of(self.min_cells.max(1)) / area).sqrt();
            cells = size.map(|side| (side as f64 * growth / cell).ceil() as usize);
        }
        if cells[0] * cells[1] > self.max_cells {
            let shrinkage = (area / area_of(self.max_cells)).sqrt();
            cells = size.map(|side| ((side as f64 / shrinkage / cell) as usize).min(self.max_cells).max(1));
        }
        Ok(cells)
    }
}
