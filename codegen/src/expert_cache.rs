//! The two launches that bring a decode step's missing experts into the cache.

use sinter_ir::ValueId;
use sinter_lowering::{BufferId, WARP};

use crate::Arg;
use crate::emitter::Emitter;
use crate::recipes::Grid;
use crate::writer::{Emitted, Operand};

/// Also the most experts that one launch can bring in.
const ASSIGN_THREADS: usize = 256;
const FETCH_THREADS: usize = 256;
/// 32 blocks already reach the speed of PCIe 5 on an H100.
const FETCH_BLOCKS: usize = 48;

impl Emitter<'_, '_> {
    /// The kernels, and the scratch that they share.
    pub fn fetch_kernels(&mut self, route: ValueId, buffer: BufferId, replays: bool) -> (Vec<Emitted>, usize) {
        let number = self.resources.bank(route);
        let bank = &self.resources.banks[number];
        let (experts, chosen, expert_bytes) = (bank.experts, bank.chosen, bank.expert_bytes);
        let most_picks = self.max_rows() * chosen;

        let cache = self.fixed(Arg::ExpertCache, "ExpertCache*", "cache");
        let addresses = self.fixed(Arg::Bank(number), "const u64*", "experts");
        let rows = self.writer.rows();
        let pick = if replays { self.replayed_pick(route, buffer) } else { format!("{}[pick]", self.buffer(buffer)) };
        let copies = self.writer.arg(Operand::Scratch, "ExpertCopies*", "copies");
        self.line(format!("const auto route = [&](int pick) {{ return {pick}; }};"));
        self.line(format!(
            "assign_slots<{ASSIGN_THREADS}, {experts}, {expert_bytes}>({cache}, {addresses}, route, {rows} * {chosen}, {copies});"
        ));
        self.writer.need_shared(4 * (2 * ASSIGN_THREADS + WARP + 1 + 2 * experts + most_picks));
        let assign = std::mem::take(&mut self.writer).finish(
            "assign_slots",
            "expert_cache.cuh",
            ASSIGN_THREADS,
            1,
            Grid::fixed(1, 1),
        );

        let copies = self.writer.arg(Operand::Scratch, "ExpertCopies*", "copies");
        self.line(format!("fetch_experts<{FETCH_THREADS}, {expert_bytes}>({copies});"));
        let grid = Grid::fixed(FETCH_BLOCKS.min(expert_bytes.div_ceil(16 * FETCH_THREADS)), 1);
        let fetch =
            std::mem::take(&mut self.writer).finish("fetch_experts", "expert_cache.cuh", FETCH_THREADS, 1, grid);
        (vec![assign, fetch], 16 * (1 + most_picks))
    }
}
