//! `WholeAttention`, which keeps no state.

use sinter_ir::WholeAttention;

use super::Call;
use crate::tensor::View;
use crate::vector::{add_rows, dot_rows, exponentiate};

/// Every row sees all the rows of the step.
pub(super) fn run(call: Call, op: &WholeAttention, out: &mut [f32]) {
    let (Call { isa, pool, .. }, kv_heads) = (call, call.graph.node(op.key).shape[0]);
    let [query, key, value] = [op.query, op.key, op.value].map(|operand| call.view::<f32>(operand));
    let (rows, size) = (out.len() / query.width, key.width / kv_heads);
    let by_head = |x: View<f32>| -> Vec<Vec<f32>> {
        let head = |head| (0..rows).flat_map(|row| &x.row(row)[head * size..][..size]).copied().collect();
        (0..kv_heads).map(head).collect()
    };
    let (keys, values, heads) = (by_head(key), by_head(value), query.width / size);
    pool.fill(out, size, rows * size, |slot, out| {
        let (row, head) = (slot / heads, slot % heads);
        let (mut scores, kv_head) = (vec![0.0; rows], head / (heads / kv_heads));
        dot_rows(isa, &query.row(row)[head * size..][..size], &keys[kv_head], &mut scores);
        let total = exponentiate(isa, &mut scores, op.scale);
        out.fill(0.0);
        add_rows(isa, &scores, &values[kv_head], out);
        out.iter_mut().for_each(|value| *value /= total);
    });
}
