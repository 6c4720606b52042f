//! `WholeAttention`, which keeps no state.

use crate::Isa;
use crate::attention::Attention;
use crate::pool::Pool;
use crate::tensor::View;
use crate::vector::{add_rows, dot_rows, exponentiate};

impl Attention<'_> {
    /// Every row sees all the rows of the step.
    pub fn run_whole(&self, isa: Isa, pool: &Pool, out: &mut [f32]) {
        let (rows, size) = (out.len() / self.query.width, self.key.width / self.kv_heads);
        let by_head = |x: View<f32>| -> Vec<Vec<f32>> {
            let head = |head| (0..rows).flat_map(|row| &x.row(row)[head * size..][..size]).copied().collect();
            (0..self.kv_heads).map(head).collect()
        };
        let (keys, values, heads) = (by_head(self.key), by_head(self.value), self.query.width / size);
        pool.fill(out, size, rows * size, |slot, out| {
            let (row, head) = (slot / heads, slot % heads);
            let (mut scores, kv_head) = (vec![0.0; rows], head / (heads / self.kv_heads));
            dot_rows(isa, &self.query.row(row)[head * size..][..size], &keys[kv_head], &mut scores);
            let total = exponentiate(isa, &mut scores, self.scale);
            out.fill(0.0);
            add_rows(isa, &scores, &values[kv_head], out);
            out.iter_mut().for_each(|value| *value /= total);
        });
    }
}
