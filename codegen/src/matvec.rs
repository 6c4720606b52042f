//! Fills the holes of `matvec.cuh` and `routed_matvec.cuh`, for a decode launch of segments.

use sinter_lowering::{BufferId, MatmulInput, RECORD_COLS, Section, Segment, TILE_ROWS, WARP};

use crate::emitter::{Emitter, choose, plain};
use crate::matvec_schedule::{LaunchSchedule, Schedule};
use crate::section::{BEFORE_SKELETON, Holes, SectionWriter, reduction_bytes};
use crate::writer::{Emitted, constants};
use crate::{Arg, format};

/// A larger block of several rows has no registers left for the epilogue's operands while it multiplies.
const MOST_EARLY_THREADS: usize = 256;

impl Emitter<'_, '_> {
    /// `settled` are the buffers that are safe to read before the wait.
    pub fn matvec_kernel(
        &mut self,
        segments: &[Segment],
        sections: &[Section],
        settled: &dyn Fn(BufferId) -> bool,
    ) -> Emitted {
        let LaunchSchedule { warps, resident_blocks, segments: schedules } = self.matvec_schedule(segments);
        self.begin(false);
        self.move_experts(warps * WARP);
        // Sections are short, and later launches wait for them, so their blocks go first.
        self.sections(sections, warps * WARP);
        for (number, (segment, schedule)) in segments.iter().zip(&schedules).enumerate() {
            self.open_part(schedule.blocks, self.max_rows() == 1);
            self.segment(segment, schedule, warps * WARP, segment.route.is_none_or(|(_, route)| settled(route)));
            self.tails(&segment.tails, number, schedule.blocks, warps);
            self.close_part();
        }
        let takes_turns = schedules.iter().any(|schedule| schedule.takes_turns);
        self.finish(
            "matvec",
            if takes_turns { "routed_matvec.cuh" } else { "matvec.cuh" },
            warps * WARP,
            resident_blocks,
        )
    }

    fn tails(&mut self, tails: &[Section], ticket: usize, blocks: usize, warps: usize) {
        if tails.is_empty() {
            return;
        }
        let (tickets, rows) = (self.fixed(Arg::Tickets, "u32*", "tickets"), self.writer.rows());
        self.line(format!("if (!last_block::arrive({tickets} + {ticket}, {blocks}, *(u32*)shared_memory())) return;"));
        for tail in tails {
            self.line(format!("for (int row = warp_index(); row < {rows}; row += {warps}) {{"));
            let writer = SectionWriter::new(self.plan, tail, WARP, Holes::default());
            writer.write_levels(self, ..);
            writer.write_stores(self);
            self.line("}");
        }
    }

    fn segment(&mut self, segment: &Segment, schedule: &Schedule, threads: usize, starts_early: bool) {
        let layout = self.resources.layout(segment.strands[0].matrix);
        let (cols, format) = (layout.cols, format::define(&mut self.writer, layout));
        let sums_at = if let MatmulInput::Prologue(prologue) = &segment.input { reduction_bytes(prologue) } else { 0 };
        let input_at = sums_at + threads / WARP * schedule.rows * TILE_ROWS * 4;
        self.writer.need_shared(input_at + schedule.staged * cols.next_multiple_of(RECORD_COLS) / segment.splits * 2);
        let members = constants(&[
            ("COLS", cols),
            ("GROUPS", segment.epilogue.groups()),
            ("BLOCK_GROUPS", schedule.block_groups),
            ("STRANDS", segment.strands.len()),
            ("SLICES", schedule.slices),
            ("SPLITS", segment.splits),
            ("ROWS", schedule.rows),
            ("THREADS", threads),
            ("DEPTH", schedule.depth),
            ("PREFETCH", schedule.prefetch),
            ("SUMS_AT", sums_at),
            ("INPUT_AT", input_at),
        ]);
        let blocks = if schedule.takes_turns { constants(&[("BLOCKS", schedule.blocks)]) } else { String::new() };
        let shape = self.writer.define("Shape", format!("using Format = {format};\n{members}{blocks}"));
        if schedule.takes_turns {
            let list = self.rows_that_matter();
            self.line(format!("RoutedMatvec<{shape}> matvec(block, {list});\nif (matvec.turns <= 0) return;"));
        } else {
            self.line(format!("Matvec<{shape}> matvec(block);"));
        }
        self.start_weights(segment, schedule, starts_early);
        let run = self.input(segment, schedule, threads, cols);
        self.epilogue(segment, schedule, threads, &run);
    }

    /// A `RowList`.
    fn rows_that_matter(&mut self) -> String {
        let rows = self.writer.rows();
        match self.only_last_rows {
            true => format!("last_rows_of_spans({}, {rows})", self.fixed(Arg::Step, "const Step*", "step")),
            false => format!("every_row({rows})"),
        }
    }

    fn start_weights(&mut self, segment: &Segment, schedule: &Schedule, starts_early: bool) {
        let by_strand = |options: Vec<String>| choose("matvec.strand", &options);
        if !starts_early {
            self.await_inputs();
        }
        self.line("int pick = 0;\n{\nconst int group = matvec.group;");
        if let Some((route, buffer)) = segment.route {
            let row = if schedule.takes_turns { "matvec.row_of(lane_index())" } else { "row" };
            let (experts, ids) = (self.resources.banks[self.resources.bank(route)].experts, self.row_of(buffer, row));
            self.line(format!(
                "pick = {};",
                by_strand(segment.strands.iter().map(|strand| plain(&strand.pick)).collect())
            ));
            self.line(format!("const int expert = clamp_index({ids}[pick], {experts});"));
        }
        let matrix = by_strand((0..segment.strands.len()).map(|strand| self.matrix(segment, strand)).collect());
        let tile = by_strand(segment.strands.iter().map(|strand| plain(&strand.tile)).collect());
        self.line(format!("matvec.start({matrix}, {tile});\n}}"));
    }

    /// Waits for the input and brings it within reach. Returns the statement that multiplies by it.
    fn input(&mut self, segment: &Segment, schedule: &Schedule, threads: usize, cols: usize) -> String {
        match &segment.input {
            MatmulInput::Prologue(prologue) => {
                let holes = Holes { local: "matvec.staged()", ..Holes::default() };
                self.line("{\nconst int group = matvec.split;");
                SectionWriter::new(self.plan, prologue, threads, holes).write_all(self);
                self.line("matvec.pad_staged();\n}");
                "matvec.run<true>(matvec.staged(), 1);".into()
            }
            &MatmulInput::Buffer { buffer, per_pick } => {
                self.await_inputs();
                let (first, vector) = (self.buffer(buffer), if per_pick { "pick" } else { "0" });
                if schedule.takes_turns {
                    let elements = self.plan.buffer(buffer).elements;
                    format!("matvec.run({first}, matvec.row_of(lane_index()) * {elements} + {vector} * {cols});")
                } else if schedule.staged == 0 {
                    format!("matvec.run<false>({first} + {vector} * {cols}, {});", self.writer.rows())
                } else {
                    self.line(format!("matvec.stage<{}>({first});", schedule.staged));
                    format!("matvec.run<true>(matvec.staged({vector}), 1);")
                }
            }
        }
    }

    /// A thread that finishes at most one output can have that output's other operands on the way.
    fn epilogue(&mut self, segment: &Segment, schedule: &Schedule, threads: usize, run: &str) {
        let outputs = schedule.block_groups * TILE_ROWS;
        let (turns, row, first_group) = match (schedule.takes_turns, schedule.rows) {
            (true, _) => ("matvec.turns".into(), "matvec.row_of(turn)", "matvec.first_group_of(turn)"),
            (false, 1) => ("1".into(), "0", "matvec.first_group"),
            (false, _) => (self.writer.rows(), "turn", "matvec.first_group"),
        };
        let turn = if schedule.rows == 1 { "0".into() } else { format!("item / {outputs}") };
        let place = format!(
            "int turn = {turn}, own = item % {outputs} / TILE_ROWS, lane = item % TILE_ROWS;\n\
             int row = {row}, group = {first_group} + own;"
        );
        let exists =
            format!("group < {} && {} < {}", segment.epilogue.groups(), plain(&segment.within.0), segment.within.1);
        let is_early = self.max_rows() == 1 || (schedule.rows * outputs <= threads && threads <= MOST_EARLY_THREADS);
        if is_early {
            self.line(format!("{{\nconst int item = thread_index();\n{place}"));
            self.line(format!("const bool finishes = item < {turns} * {outputs} && {exists};"));
            self.line("if (!finishes) row = own = group = lane = 0;");
        } else {
            self.line(format!(
                "{run}\nfor (int item = thread_index(); item < {turns} * {outputs}; item += {threads}) {{"
            ));
            self.line(format!("{place}\nif (!({exists})) continue;"));
        }
        let strand = self.or_from_cpu(segment, "matvec.total(own, STRAND, turn, lane)".into());
        let part = if segment.splits > 1 { format!(" + matvec.split * {}", segment.within.1) } else { String::new() };
        let holes = Holes { strand: &strand, store_offset: &part, ..Holes::default() };
        let writer = SectionWriter::new(self.plan, &segment.epilogue, 1, holes);
        writer.write_levels(self, ..=BEFORE_SKELETON);
        if is_early {
            self.line(format!("{run}\nif (finishes) {{"));
        }
        writer.write_levels(self, BEFORE_SKELETON + 1..);
        writer.write_stores(self);
        self.line(if is_early { "}\n}" } else { "}" });
    }
}
