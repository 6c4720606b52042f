//! Schedules a prefill launch of segments, and fills the holes of `matmul.cuh`.

use sinter_ir::ValueId;
use sinter_lowering::{BufferId, MatmulInput, RECORD_COLS, Segment, TILE_ROWS, WARP};

use crate::arithmetic::scalar_type;
use crate::emitter::{Emitter, plain};
use crate::recipes::Grid;
use crate::section::{Holes, SectionWriter};
use crate::tune::tune;
use crate::writer::{Emitted, Operand, constants};
use crate::{MOST_SHARED_BYTES, format};

/// `TOKEN_RUN` of `matmul.cuh`.
const TOKEN_RUN: usize = 32;
/// Rows with fewer records than this spend much of their time outside the main loop, so two small blocks that overlap
/// beat one large block.
const LONG_RECORDS: usize = 16;
/// Tokens whose epilogue loads are in flight together.
const EPILOGUE_TOKENS: usize = 8;
const GROUPING_THREADS: usize = 1024;

/// What the segments of a launch have in common.
#[derive(Clone, Copy)]
struct Schedule {
    warps: usize,
    tokens: usize,
    warp_groups: bool,
    shared_bytes: usize,
}

fn warp_tiles(segment: &Segment) -> usize {
    segment.strands.len().max(2)
}

impl Emitter<'_, '_> {
    /// The kernels, and the scratch that they share.
    pub fn matmul_kernels(&mut self, segments: &[Segment]) -> (Vec<Emitted>, usize) {
        let route = segments[0].route;
        let schedule = self.matmul_schedule(segments);
        let tokens = schedule.tokens;
        let mut kernels = Vec::new();
        let (mut grid, mut scratch_bytes) = (Grid { x: 0, y_per_row: 1, y_rows_per_block: tokens, y_extra: 0 }, 0);
        if let Some((route, buffer)) = route {
            let bank = &self.resources.banks[self.resources.bank(route)];
            (grid.y_per_row, grid.y_extra) = (bank.chosen, bank.experts);
            let most_batches = grid.blocks(self.max_rows())[1] as usize;
            scratch_bytes = 16 * most_batches + 4 * self.max_rows() * grid.y_per_row;
            kernels.push(self.grouping_kernel(route, buffer, tokens, most_batches));
            self.begin(true);
            let batches = self.writer.arg(Operand::Scratch, "Batch*", "batches");
            self.line(format!("await_inputs();\nconst Batch batch = {batches}[block_y()];"));
            self.line("const int expert = batch.expert, tokens = batch.tokens;\nif (tokens == 0) return;");
            self.line(format!("const int* picks = sorted_picks<{most_batches}>({batches}) + batch.first;"));
        } else {
            self.begin(true);
            let rows = self.writer.rows();
            self.line(format!("const int share = tokens_per_block<{tokens}>({rows}), first_row = block_y() * share;"));
            self.line(format!("const int tokens = lesser({rows} - first_row, share);\nif (tokens <= 0) return;"));
            self.await_inputs();
        }
        for segment in segments {
            self.matmul_segment(segment, schedule);
        }
        let resident = if schedule.warps > 4 { 1 } else { 2 };
        let mut kernel = self.finish("matmul", "matmul.cuh", schedule.warps * WARP, resident);
        if route.is_none() {
            grid.y_extra =
                (resident * self.options.multiprocessors / kernel.grid.x).clamp(1, 2 * tokens / TOKEN_RUN) - 1;
        }
        kernel.headers.push("group_picks.cuh");
        kernels.push(Emitted { grid: Grid { x: kernel.grid.x, ..grid }, ..kernel });
        (kernels, scratch_bytes)
    }

    /// A thread has registers for the sums of 256 tile-tokens, or of 192 when it loads the activations too.
    fn matmul_schedule(&self, segments: &[Segment]) -> Schedule {
        let wide = segments.iter().any(|segment| warp_tiles(segment) > 2);
        let cols = segments.iter().map(|segment| self.resources.layout(segment.strands[0].matrix).cols);
        let long = cols.max().unwrap_or(0) >= tune("LONG", LONG_RECORDS) * RECORD_COLS;
        // The driver keeps a KiB of shared memory for each block.
        let most_bytes = self.options.most_shared_bytes();
        let (warps, shared_bytes) = if long { (8, most_bytes) } else { (4, most_bytes / 2 - 1024) };
        let in_groups = Schedule { warps, tokens: if wide { 64 } else { 128 }, warp_groups: true, shared_bytes };
        let tokens = if wide || segments[0].route.is_some() { 64 } else { 96 };
        let portable = |warps| Schedule { warps, tokens, warp_groups: false, shared_bytes: MOST_SHARED_BYTES };
        let fits = |schedule: &Schedule| {
            let stages = if schedule.warp_groups { 3 } else { 2 };
            segments.iter().all(|segment| stages * self.stage_bytes(segment, *schedule) <= schedule.shared_bytes)
        };
        let choices = self
            .options
            .has_warp_groups()
            .then_some(in_groups)
            .filter(|_| tune("GROUPS", 1) == 1)
            .into_iter()
            .chain([portable(4)]);
        choices.into_iter().find(fits).unwrap_or(portable(2))
    }

    fn grouping_kernel(&mut self, route: ValueId, buffer: BufferId, tokens: usize, most_batches: usize) -> Emitted {
        let bank = &self.resources.banks[self.resources.bank(route)];
        let (experts, chosen) = (bank.experts, bank.chosen);
        let (ids, rows) = (self.buffer(buffer), self.writer.rows());
        let batches = self.writer.arg(Operand::Scratch, "Batch*", "batches");
        self.line(format!(
            "group_picks<{GROUPING_THREADS}, {experts}, {tokens}, {most_batches}>({ids}, {rows} * {chosen}, {batches});"
        ));
        self.writer.need_shared(8 * experts);
        std::mem::take(&mut self.writer).finish(
            "group_picks",
            "group_picks.cuh",
            GROUPING_THREADS,
            1,
            Grid::fixed(1, 1),
        )
    }

    /// A warp group's operand must start on a multiple of 1,024 bytes.
    fn stage_bytes(&self, segment: &Segment, schedule: Schedule) -> usize {
        let record_bytes = self.resources.layout(segment.strands[0].matrix).record_bytes;
        (schedule.tokens * 2 * RECORD_COLS + schedule.warps * warp_tiles(segment) * record_bytes).next_multiple_of(1024)
    }

    fn matmul_segment(&mut self, segment: &Segment, schedule: Schedule) {
        let MatmulInput::Buffer { buffer, per_pick } = segment.input else { unreachable!("prefill has no prologues") };
        let (strands, tiles, stage_bytes) =
            (segment.strands.len(), warp_tiles(segment), self.stage_bytes(segment, schedule));
        let stages = (schedule.shared_bytes / stage_bytes).clamp(2, if schedule.warp_groups { 6 } else { 4 });
        self.writer
            .need_shared((stages * stage_bytes).max(schedule.tokens * (schedule.warps * tiles * TILE_ROWS + 4) * 4));
        let layout = self.resources.layout(segment.strands[0].matrix);
        let chosen = segment.route.map_or(1, |(route, _)| self.graph.node(route).elements());
        let (groups, block_groups) = (segment.epilogue.groups() / chosen, schedule.warps * tiles / strands);
        let members = constants(&[
            ("COLS", layout.cols),
            ("WARPS", schedule.warps),
            ("WARP_TILES", tiles),
            ("TOKENS", schedule.tokens),
            ("STAGES", stages),
            ("STAGE_BYTES", stage_bytes),
            ("WARP_GROUPS", schedule.warp_groups.into()),
        ]);
        let format = format::define(&mut self.writer, layout);
        let shape = self.writer.define("Shape", format!("using Format = {format};\n{members}"));

        self.open_part(groups.div_ceil(block_groups), false);
        self.line(format!("Matmul<{shape}> matmul;"));
        for own in 0..tiles {
            let group = format!("block * {block_groups} + warp_index() * {} + {}", tiles / strands, own / strands);
            let (matrix, tile) = (self.matrix(segment, own % strands), plain(&segment.strands[own % strands].tile));
            self.line(format!("{{\nconst int group = lesser({group}, {});", groups - 1));
            self.line(format!("matmul.set_tile({own}, {matrix}, {tile});\n}}"));
        }
        let vector = match segment.route {
            None => "first_row + token".into(),
            Some(_) => format!("picks[token] / {}", if per_pick { 1 } else { chosen }),
        };
        let x = self.buffer(buffer);
        self.line(format!("matmul.run({x}, tokens, [&](int token) {{ return {vector}; }});"));
        self.matmul_epilogue(segment, schedule, groups, block_groups, chosen);
        self.close_part();
    }

    /// A thread keeps one output column and walks down the tokens, storing only after each batch of loads.
    fn matmul_epilogue(
        &mut self,
        segment: &Segment,
        schedule: Schedule,
        groups: usize,
        block_groups: usize,
        chosen: usize,
    ) {
        let (columns, stores) = (block_groups * TILE_ROWS, &segment.epilogue.stores);
        let stride = schedule.warps * WARP / columns;
        let strand = format!("matmul.total(own * {} + STRAND, token, lane)", segment.strands.len());
        let writer =
            SectionWriter::new(self.plan.phase, &segment.epilogue, 1, Holes { strand: &strand, ..Holes::default() });
        let batch = (EPILOGUE_TOKENS / stores.len().div_ceil(4)).max(1);
        let locate = match segment.route {
            None => "const int row = first_row + token, group = tile;".into(),
            Some(_) => {
                format!("const int row = own_picks[i] / {chosen}, group = own_picks[i] % {chosen} * {groups} + tile;")
            }
        };
        self.line(format!(
            "const int own = thread_index() % {columns} / TILE_ROWS, lane = thread_index() % TILE_ROWS;"
        ));
        self.line(format!("const int tile = block * {block_groups} + own;\n{{\nconst int group = tile;"));
        self.line(format!("if (tile >= {groups} || {} >= {}) return;\n}}", plain(&segment.within.0), segment.within.1));
        self.line(format!(
            "NO_UNROLL for (int first = thread_index() / {columns}; first < tokens; first += {}) {{",
            batch * stride
        ));
        for (number, store) in stores.iter().enumerate() {
            self.line(format!(
                "{} result{number}[{batch}];",
                scalar_type(segment.epilogue.exprs.get(store.value).dtype)
            ));
        }
        if segment.route.is_some() {
            self.line(format!("int own_picks[{batch}];"));
            self.line(format!("UNROLL for (int i = 0; i < {batch}; i++) own_picks[i] = picks[lesser(first + i * {stride}, tokens - 1)];"));
        }
        self.line(format!("UNROLL for (int i = 0; i < {batch}; i++) {{"));
        self.line(format!("const int token = lesser(first + i * {stride}, tokens - 1);\n{locate}"));
        writer.write_levels(self, ..);
        for (number, store) in stores.iter().enumerate() {
            self.line(format!("result{number}[i] = {};", writer.name(store.value)));
        }
        self.line(format!("}}\nUNROLL for (int i = 0; i < {batch}; i++) {{"));
        self.line(format!("const int token = first + i * {stride};\nif (token >= tokens) break;\n{locate}"));
        for (number, store) in stores.iter().enumerate() {
            writer.write_store(self, store, &format!("result{number}[i]"));
        }
        self.line("}\n}");
    }
}
