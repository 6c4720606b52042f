//! The gated delta rule, one token at a time.

use sinter_ir::DeltaRule;

use super::Call;
use crate::pool::Disjoint;
use crate::state::State;
use crate::tensor::Element;
use crate::vector::{add_rows, decay_and_add_outer, exp};

/// The state is `[sequence, head, dk, dv]`. A task takes one head through a whole run, so its matrix stays in cache.
pub(super) fn run(call: Call, op: &DeltaRule, state: &mut State, out: &mut [f32]) {
    let (Call { isa, pool, step, .. }, key_heads) = (call, call.graph.node(op.key).shape[0]);
    let [query, key, value, beta, log_decay] =
        [op.query, op.key, op.value, op.beta, op.log_decay].map(|x| call.view::<f32>(x));
    let heads = beta.width;
    let (key_dim, value_dim, decay_dim) = (key.width / key_heads, value.width / heads, log_decay.width / heads);
    let (states, out) = (Disjoint::new(f32::of_mut(&mut state.fixed)), Disjoint::new(out));
    pool.run(step.runs.len() * heads, &|task| {
        let (run, head) = (&step.runs[task / heads], task % heads);
        // SAFETY: the runs of a step have different sequences, so no other task has this sequence and head.
        let state = unsafe { states.part((run.sequence * heads + head) * key_dim * value_dim, key_dim * value_dim) };
        if run.start == 0 {
            state.fill(0.0);
        }
        let key_at = key_dim * if op.tiled { head % key_heads } else { head / (heads / key_heads) };
        let [mut correction, mut decays, mut decayed_key] = [value_dim, key_dim, key_dim].map(|len| vec![0.0; len]);
        for row in (step.first_row(task / heads)..).take(run.tokens.len()) {
            let key = &key.row(row)[key_at..][..key_dim];
            let (beta, logs) = (beta.row(row)[head], &log_decay.row(row)[head * decay_dim..][..decay_dim]);
            match logs {
                &[only] => decays.fill(exp(only)),
                _ => decays.iter_mut().zip(logs).for_each(|(decay, &log)| *decay = exp(log)),
            }
            correction.fill(0.0);
            if op.has_delta {
                // The state has yet to decay, so the key does instead.
                decayed_key.iter_mut().zip(key.iter().zip(&decays)).for_each(|(out, (key, decay))| *out = key * decay);
                add_rows(isa, &decayed_key, state, &mut correction);
            }
            for (recalled, value) in correction.iter_mut().zip(&value.row(row)[head * value_dim..]) {
                *recalled = beta * (value - *recalled);
            }
            decay_and_add_outer(isa, state, &decays, key, &correction);
            // SAFETY: no other task has this row and head.
            let out = unsafe { out.part((row * heads + head) * value_dim, value_dim) };
            out.fill(0.0);
            add_rows(isa, &query.row(row)[key_at..][..key_dim], state, out);
        }
    });
}
