//! `Past`, whose state is a ring for each sequence.

use crate::pool::Pool;
use crate::state::Step;
use crate::tensor::View;

/// `rings` is `[sequence, reach, width]`, indexed by position modulo the reach.
pub(crate) fn past<T: Copy + Send + Sync>(
    pool: &Pool,
    step: Step,
    x: View<T>,
    (stride, fill): (usize, T),
    rings: &mut [T],
    out: &mut [T],
) {
    let taps = out.len() / step.rows.len() / x.width;
    let reach = (taps - 1) * stride;
    let place = |sequence: usize, position: usize| (sequence * reach + position % reach) * x.width;
    pool.fill(out, x.width, x.width, |slot, out| {
        let (index, ago) = (slot / taps, (taps - 1 - slot % taps) * stride);
        let row = step.rows[index];
        let run = &step.runs[row.run];
        match row.position.checked_sub(ago) {
            None => out.fill(fill),
            Some(position) if position >= run.start => out.copy_from_slice(x.row(index - ago)),
            Some(position) => out.copy_from_slice(&rings[place(run.sequence, position)..][..x.width]),
        }
    });
    for (index, row) in step.rows.iter().enumerate() {
        let run = &step.runs[row.run];
        if row.position + reach >= run.start + run.tokens.len() {
            rings[place(run.sequence, row.position)..][..x.width].copy_from_slice(x.row(index));
        }
    }
}
