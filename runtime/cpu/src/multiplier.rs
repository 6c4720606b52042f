//! Shares the tiles of several products among a pool's threads.

use sinter_quant::TILE_ROWS;

use crate::pool::{Disjoint, Pool};
use crate::records::{Prepared, RecordMatrix};

/// A few microseconds of work.
const TASK_BYTES: usize = 32 << 10;

/// One matrix, or one expert's, times one vector.
pub struct RecordProduct<'a> {
    pub matrix: &'a RecordMatrix,
    pub bytes: &'a [u8],
    pub x: &'a [f32],
}

pub struct RecordMultiplier(Pool);

impl RecordMultiplier {
    pub fn new(threads: usize) -> RecordMultiplier {
        RecordMultiplier(Pool::new(threads))
    }

    /// The rows of each product in turn. Results do not depend on the threads.
    pub fn multiply(&self, products: &[RecordProduct]) -> Vec<f32> {
        let (mut inputs, mut tasks, mut rows) = (vec![Prepared::default(); products.len()], Vec::new(), 0);
        for (product @ &RecordProduct { matrix, x, .. }, input) in products.iter().zip(&mut inputs) {
            matrix.prepare(x, input);
            let (input, each) = (&*input, TASK_BYTES.div_ceil(matrix.layout().tile_bytes()));
            let firsts = (0..matrix.tiles()).step_by(each);
            tasks.extend(firsts.map(|first| (product, input, rows, first..matrix.tiles().min(first + each))));
            rows += matrix.rows();
        }
        let mut all = vec![0.0; rows];
        let out = Disjoint::new(&mut all);
        self.0.run(tasks.len(), &|task| {
            let (&RecordProduct { matrix, bytes, .. }, input, first_row, ref tiles) = tasks[task];
            // SAFETY: each tile of each product belongs to one task.
            let out = unsafe { out.part(first_row + tiles.start * TILE_ROWS, tiles.len() * TILE_ROWS) };
            matrix.multiply(bytes, tiles.clone(), &[input], out);
        });
        all
    }
}
