//! Schedules a decode launch of segments, and fills the holes of `matvec.cuh`.

use sinter_lowering::{BufferId, MatmulInput, Phase, RECORD_COLS, Section, Segment, TILE_ROWS, WARP};

use crate::emitter::{Emitter, choose, plain};
use crate::section::{BEFORE_SKELETON, Holes, SectionWriter, reduction_bytes};
use crate::writer::{Emitted, constants};
use crate::{Arg, DECODE_ROWS, format};

const BLOCK_WARPS: usize = 8;
/// Rows are sliced until each multiprocessor has this many warps. Two resident blocks then make one round.
const WARPS_EACH: usize = 12;
/// A batch's experts take several rounds of blocks in any case, and shorter rounds waste less of the last.
const ROUTED_WARPS_EACH: usize = 24;
/// The most records in flight. An input that is not staged takes 8 more registers for each.
const MOST_DEPTH: usize = 5;
const MOST_UNSTAGED_DEPTH: usize = 4;
/// The registers in which a thread keeps weights that are on their way.
const RING_WORDS: usize = 32;
/// What a launch asks into L2 beyond those. On an H100, 0 and twice this are both about 1% slower.
const PREFETCH_BYTES: usize = 16 << 20;
/// Inputs up to this size are staged in shared memory.
const MOST_STAGED_BYTES: usize = 48 * 1024;

/// How one segment spreads over the card.
struct Schedule {
    block_groups: usize,
    slices: usize,
    depth: usize,
    prefetch: usize,
    /// Each row has blocks of its own, because it has experts of its own.
    per_row: bool,
    rows: usize,
    /// The input vectors that a block stages; 0 if it reads them from global memory.
    staged: usize,
}

impl Emitter<'_, '_> {
    /// `settled` are the buffers that are safe to read before the wait.
    pub fn matvec_kernel(
        &mut self,
        segments: &[Segment],
        sections: &[Section],
        settled: &dyn Fn(BufferId) -> bool,
    ) -> Emitted {
        let warps = segments.iter().map(|segment| segment.strands.len()).fold(BLOCK_WARPS, usize::max);
        let tiles =
            segments.iter().map(|segment| segment.epilogue.groups() * segment.strands.len() * segment.splits).sum();
        self.begin(segments.iter().any(|segment| segment.route.is_some()));
        self.move_experts(warps * WARP);
        // Sections are short, and later launches wait for them, so their blocks go first.
        self.sections(sections, warps * WARP);
        for (number, segment) in segments.iter().enumerate() {
            let schedule = self.schedule(segment, warps, tiles, segments.len());
            let blocks = segment.epilogue.groups().div_ceil(schedule.block_groups) * segment.splits;
            self.open_part(blocks, schedule.rows == 1);
            self.segment(segment, &schedule, warps * WARP, segment.route.is_none_or(|(_, route)| settled(route)));
            self.tails(&segment.tails, number, blocks, warps);
            self.close_part();
        }
        // Measured on an H100: squeezing registers for a third or fourth resident block costs 13% to 25% of a step.
        self.finish("matvec", "matvec.cuh", warps * WARP, if warps > 10 { 1 } else { 2 })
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

    fn schedule(&self, segment: &Segment, warps: usize, launch_tiles: usize, segments: usize) -> Schedule {
        let layout = self.resources.layout(segment.strands[0].matrix);
        let records = layout.cols.div_ceil(RECORD_COLS) / segment.splits;
        let per_row = segment.route.is_some();
        let warps_each = if per_row && self.plan.phase == Phase::Batch { ROUTED_WARPS_EACH } else { WARPS_EACH };
        let (each, wanted_warps) = (warps / segment.strands.len(), warps_each * self.options.multiprocessors);
        let choices = (1..=each).filter(|&slices| each.is_multiple_of(slices) && slices <= records);
        let slices =
            choices.clone().find(|slices| launch_tiles * slices >= wanted_warps).or(choices.max()).unwrap_or(1);
        let rows = if per_row || self.plan.phase == Phase::Single { 1 } else { DECODE_ROWS };
        let vectors = match (&segment.input, segment.route) {
            (MatmulInput::Buffer { per_pick: true, .. }, Some((route, _))) => self.graph.node(route).elements(),
            _ => 1,
        };
        let fits = rows == 1 && vectors * records * RECORD_COLS * 2 <= MOST_STAGED_BYTES;
        // A larger block leaves each thread fewer registers, and a launch of many segments spills sooner.
        let is_tight = warps > BLOCK_WARPS || (segments > 3 && fits);
        let ring_words = if is_tight { RING_WORDS / 4 * 3 } else { RING_WORDS };
        let most = ring_words.div_ceil(layout.planes[0].elem.bits());
        let most = most.min(if fits { MOST_DEPTH } else { MOST_UNSTAGED_DEPTH });
        let whole_rounds = (most / 2 + 1..=most).rev().find(|depth| records.is_multiple_of(slices * depth));
        let depth = whole_rounds.unwrap_or(most);
        let prefetch = PREFETCH_BYTES / (launch_tiles * slices * layout.record_bytes);
        Schedule {
            block_groups: each / slices,
            slices,
            depth: depth.min(records.div_ceil(slices)),
            prefetch: prefetch.min(records),
            per_row,
            rows,
            staged: if fits { vectors } else { 0 },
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
        let shape = self.writer.define("Shape", format!("using Format = {format};\n{members}"));
        self.line(format!("Matvec<{shape}> matvec(block);"));
        self.start_weights(segment, starts_early);
        let input = self.input(segment, schedule, threads, cols);
        let run = match (schedule.staged, schedule.rows) {
            (0, 1) => format!("matvec.run<false>({input}, 1);"),
            (0, _) => format!("matvec.run<false>({input}, {});", self.writer.rows()),
            _ => format!("matvec.run<true>({input}, 1);"),
        };
        self.epilogue(segment, schedule, threads, &run);
    }

    fn start_weights(&mut self, segment: &Segment, starts_early: bool) {
        let by_strand = |options: Vec<String>| choose("matvec.strand", &options);
        if !starts_early {
            self.await_inputs();
        }
        self.line("int pick = 0;\n{\nconst int group = matvec.group;");
        if let Some((route, buffer)) = segment.route {
            let (experts, ids) = (self.resources.banks[self.resources.bank(route)].experts, self.row_of(buffer, "row"));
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

    /// Waits for the input and brings it within reach. Returns its address.
    fn input(&mut self, segment: &Segment, schedule: &Schedule, threads: usize, cols: usize) -> String {
        match &segment.input {
            MatmulInput::Prologue(prologue) => {
                let holes = Holes { local: "matvec.staged()", ..Holes::default() };
                self.line("{\nconst int group = matvec.split;");
                SectionWriter::new(self.plan, prologue, threads, holes).write_all(self);
                self.line("matvec.pad_staged();\n}");
                "matvec.staged()".into()
            }
            &MatmulInput::Buffer { buffer, per_pick } => {
                self.await_inputs();
                let first = if schedule.per_row { self.row_of(buffer, "row") } else { self.buffer(buffer) };
                let vector = if per_pick { "pick" } else { "0" };
                if schedule.staged == 0 {
                    return format!("{first} + {vector} * {cols}");
                }
                self.line(format!("matvec.stage<{}>({first});", schedule.staged));
                format!("matvec.staged({vector})")
            }
        }
    }

    /// With one row, a thread finishes at most one output, and can have that output's other operands on the way.
    fn epilogue(&mut self, segment: &Segment, schedule: &Schedule, threads: usize, run: &str) {
        let outputs = schedule.block_groups * TILE_ROWS;
        let strand = format!("matvec.total(own, STRAND, {}, lane)", if schedule.rows == 1 { "0" } else { "row" });
        let strand = self.or_from_cpu(segment, strand);
        let part = if segment.splits > 1 { format!(" + matvec.split * {}", segment.within.1) } else { String::new() };
        let holes = Holes { strand: &strand, store_offset: &part, ..Holes::default() };
        let writer = SectionWriter::new(self.plan, &segment.epilogue, 1, holes);
        let exists =
            format!("group < {} && {} < {}", segment.epilogue.groups(), plain(&segment.within.0), segment.within.1);
        if schedule.rows == 1 {
            self.line("int own = thread_index() / TILE_ROWS, group = matvec.first_group + own, lane = thread_index() % TILE_ROWS;");
            self.line(format!("const bool finishes = thread_index() < {outputs} && {exists};"));
            self.line("if (!finishes) own = group = lane = 0;");
            writer.write_levels(self, ..=BEFORE_SKELETON);
            self.line(format!("{run}\nif (finishes) {{"));
            writer.write_levels(self, BEFORE_SKELETON + 1..);
        } else {
            let rows = self.writer.rows();
            self.line(format!(
                "{run}\nfor (int item = thread_index(); item < {rows} * {outputs}; item += {threads}) {{"
            ));
            self.line(format!(
                "const int row = item / {outputs}, own = item % {outputs} / TILE_ROWS, lane = item % TILE_ROWS;"
            ));
            self.line(format!("const int group = matvec.first_group + own;\nif (!({exists})) continue;"));
            writer.write_levels(self, ..);
        }
        writer.write_stores(self);
        self.line("}");
    }
}
