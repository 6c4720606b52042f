//! Enqueues a prefill, with what crosses PCIe overlapped: table rows are read while the first layers run, and in a long
//! span the absent experts of the next layers arrive while this one computes.

use sinter_codegen::{Arg, Bank, Program};
use sinter_device::{Command, TRANSFER_LANES, Transfer};

use super::GpuExecutor;
use super::memory::{Call, Stage};
use crate::{EngineError, Span};

/// With fewer picks than this for each expert, so many go unpicked that it pays to leave the kernels to read the
/// others from host memory. Nearly all of those are then read once, since their tokens make one batch.
const STREAMING_PICKS: usize = 16;

pub fn streams(banks: &[Bank], rows: usize) -> bool {
    let picks = rows * banks.iter().map(|bank| bank.chosen).sum::<usize>();
    picks >= STREAMING_PICKS * banks.iter().map(|bank| bank.experts).sum::<usize>()
}

/// When a bank has a lane's buffer, counted in launches.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Turn {
    lane: usize,
    free_from: usize,
    needed_at: usize,
}

/// `uses` has the first and last launch of each bank. A bank gets no turn if every buffer is still in use.
fn take_turns(uses: &[Option<(usize, usize)>]) -> Vec<Option<Turn>> {
    let mut order: Vec<_> = uses.iter().enumerate().filter_map(|(bank, &uses)| Some((uses?, bank))).collect();
    order.sort_unstable();
    let (mut turns, mut free_from) = (vec![None; uses.len()], [0; TRANSFER_LANES]);
    for ((first, last), bank) in order {
        let lanes = (0..TRANSFER_LANES).filter(|&lane| free_from[lane] <= first);
        if let Some(lane) = lanes.min_by_key(|&lane| free_from[lane]) {
            turns[bank] = Some(Turn { lane, free_from: free_from[lane], needed_at: first });
            free_from[lane] = last + 1;
        }
    }
    turns
}

fn uses_of_banks(program: &Program) -> Vec<Option<(usize, usize)>> {
    let mut uses = vec![None; program.banks.len()];
    for (at, launch) in program.prefill.launches.iter().enumerate() {
        for arg in &launch.args {
            if let Arg::Bank(bank) = *arg {
                uses[bank].get_or_insert((at, at)).1 = at;
            }
        }
    }
    uses
}

impl GpuExecutor {
    /// After a failure the device is idle, so the next step may write its inputs.
    pub(super) fn enqueue_prefill(&mut self, spans: &[Span], rows: usize) -> Result<(), EngineError> {
        let enqueued = self.plan_transfers(rows).and_then(|transfers| self.enqueue_between(spans, rows, &transfers));
        if enqueued.is_err() {
            _ = (0..TRANSFER_LANES).try_for_each(|lane| self.device.await_transfers(lane));
            _ = self.device.synchronize();
        }
        enqueued
    }

    /// In the order in which they are needed.
    fn plan_transfers(&mut self, rows: usize) -> Result<Vec<(Turn, Vec<Transfer>)>, EngineError> {
        let banks = &self.program.banks;
        let Some(cache) = self.memory.cache.as_mut().filter(|_| streams(banks, rows)) else { return Ok(Vec::new()) };
        let turns = take_turns(&uses_of_banks(&self.program));
        let lanes: Vec<_> = turns.iter().map(|turn| turn.map(|turn| turn.lane)).collect();
        let transfers = turns.into_iter().zip(cache.prepare_streaming(&*self.device, banks, &lanes)?);
        let mut transfers: Vec<_> = transfers.filter_map(|(turn, transfers)| Some((turn?, transfers))).collect();
        transfers.sort_by_key(|(turn, _)| turn.needed_at);
        Ok(transfers)
    }

    fn enqueue_between(
        &mut self,
        spans: &[Span],
        rows: usize,
        transfers: &[(Turn, Vec<Transfer>)],
    ) -> Result<(), EngineError> {
        let call = Call { streams: !transfers.is_empty(), ..self.call(Stage::Prefill, rows) };
        let tables_at = self.first_reader_of_tables(Stage::Prefill);
        self.device.run(&self.memory.upload(Stage::Prefill, 0..call.layout.step_bytes))?;
        for at in 0..self.program.prefill.launches.len() {
            let mut launch = self.memory.launch(&self.program, &self.kernels, &call, at);
            for (turn, transfers) in transfers.iter().filter(|(turn, _)| turn.free_from == at) {
                self.device.start_transfers(turn.lane, transfers)?;
                launch.dependent = false;
            }
            if tables_at == Some(at) {
                self.read_tables(spans, Stage::Prefill, rows)?;
                self.device.run(&self.memory.upload(Stage::Prefill, call.layout.step_bytes..call.layout.bytes))?;
                launch.dependent = false;
            }
            for (turn, _) in transfers.iter().filter(|(turn, _)| turn.needed_at == at) {
                self.device.await_transfers(turn.lane)?;
                launch.dependent = false;
            }
            self.device.run(&Command::Launch(launch))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_refilled_only_after_its_last_reader() {
        let turn = |lane, free_from, needed_at| Some(Turn { lane, free_from, needed_at });
        let uses = [Some((9, 12)), Some((2, 4)), None, Some((6, 11)), Some((10, 13)), Some((14, 15))];
        assert_eq!(take_turns(&uses), [turn(0, 5, 9), turn(0, 0, 2), None, turn(1, 0, 6), None, turn(1, 12, 14)]);
    }
}
