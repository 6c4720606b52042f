//! Writes a fusion's expressions and stores, for `fusion.cuh`. The other families fill their holes with it too.
//!
//! Expressions are written level by level, so that a kernel can put its waits between them. The surrounding code
//! defines `row` and `group`, and `lane` too for a team of one thread.

mod state;

use std::ops::RangeBounds;

use sinter_ir::{DType, Reduction};
use sinter_lowering::schedule::{Arg, BEFORE_INPUTS, BEFORE_SKELETON, FusionPart, FusionSchedule, Rows, TapSource};
use sinter_lowering::{BufferId, Expr, ExprId, Exprs, Index, Source, Store, TableRow, Target, Var};

use super::builder::KernelBuilder;
use crate::arithmetic::{self, scalar_type};

/// Fusions that have blocks of their own.
pub(super) fn write_parts(out: &mut KernelBuilder, parts: &[FusionPart]) {
    for FusionPart { part, schedule, ringless_from } in parts {
        out.part(*part, |out| {
            let (groups, block_groups) = (schedule.fusion.groups(), out.launch.threads / schedule.team);
            out.line(format!("const int group = block * {block_groups} + thread_index() / {};", schedule.team));
            if !groups.is_multiple_of(block_groups) {
                out.line(format!("if (group >= {groups}) return;"));
            }
            let writer = FusionWriter::new(schedule, Holes::default());
            let ringless = FusionWriter { is_ringless: ringless_from.is_some(), ..writer };
            let last_span = |out: &mut KernelBuilder| out.arg(Arg::LastSpanRow, "u64", "last_span_row");
            let near_ring = ringless_from.map(|row| format!("< (int){} + {row}", last_span(out)));
            if let Rows::RunsAlongY(run) = part.rows {
                let (rows, near_ring) = (out.rows(), near_ring.map(|near| format!(" || first_row {near}")));
                out.line(format!("if (first_row + {run} > {rows}{}) {{", near_ring.unwrap_or_default()));
                out.line(format!("FOR_ROWS_IN_TURN(row, first_row, lesser(first_row + {run}, {rows})) {{"));
                writer.write_all(out);
                out.line("}\nreturn;\n}");
                return ringless.write_run(out, run);
            }
            if let Some(near) = near_ring {
                out.line(format!("if (row {near}) {{"));
                writer.write_all(out);
                out.line("return;\n}");
            }
            ringless.write_all(out);
        });
    }
}

/// How the enclosing skeleton spells what it provides.
#[derive(Clone, Copy, Default)]
pub(super) struct Holes<'a> {
    /// The array behind `Source::Local` or `Target::Local`, indexed from the group's first element.
    pub local: &'a str,
    /// The sum of one of a matmul's tiles, with `GROUP_TILE` for its number.
    pub tile_sum: &'a str,
    /// Added to the index of each store.
    pub store_offset: &'a str,
    /// Above 1, the skeleton's own loop over `i` gives a thread runs of this many neighbouring lanes.
    pub run: usize,
}

#[derive(Clone, Copy)]
pub(super) struct FusionWriter<'a> {
    schedule: &'a FusionSchedule,
    exprs: &'a Exprs,
    holes: Holes<'a>,
    /// The row is far enough into its span that no tap reaches a ring.
    is_ringless: bool,
}

impl<'a> FusionWriter<'a> {
    pub fn new(schedule: &'a FusionSchedule, holes: Holes<'a>) -> Self {
        FusionWriter { schedule, exprs: &schedule.fusion.exprs, holes, is_ringless: false }
    }

    /// The whole fusion, with the wait for its inputs in the right place.
    pub fn write_all(&self, out: &mut KernelBuilder) {
        self.write_levels(out, ..=BEFORE_INPUTS);
        out.wait_for_inputs();
        self.write_levels(out, BEFORE_SKELETON..);
        self.write_stores(out);
    }

    /// The whole fusion for `rows` rows from `first_row`. With no store between them, the compiler merges their equal loads.
    fn write_run(&self, out: &mut KernelBuilder, rows: usize) {
        let (stores, items) = (&self.schedule.fusion.stores, self.items(Var::LANE));
        out.wait_for_inputs();
        for (number, store) in stores.iter().enumerate() {
            out.line(format!("{} result{number}[{rows}][{items}];", scalar_type(self.exprs.get(store.value).dtype)));
        }
        out.line(format!("FOR_ROWS_AT_ONCE(row, first_row, {rows}) {{"));
        self.write_levels(out, ..);
        for (number, store) in stores.iter().enumerate() {
            out.line(format!("FOR_ITEMS({items}) result{number}[r][i] = {};", self.name(store.value)));
        }
        out.line(format!("}}\nFOR_ROWS_AT_ONCE(row, first_row, {rows}) {{"));
        for (number, store) in stores.iter().enumerate() {
            self.write_lanes(out, store, &format!("result{number}[r][i]"));
        }
        out.line("}");
    }

    pub fn write_levels(&self, out: &mut KernelBuilder, range: impl RangeBounds<usize>) {
        if range.contains(&BEFORE_INPUTS) {
            out.include("fusion.cuh");
            self.describe_row(out);
            self.write_early_taps(out);
        }
        let last = self.schedule.levels.iter().copied().max().unwrap_or(0);
        (0..=last).filter(|level| range.contains(level)).for_each(|level| self.write_level(out, level));
    }

    /// First the expressions that are the same for the whole team, and then one loop for each variable.
    fn write_level(&self, out: &mut KernelBuilder, level: usize) {
        let exprs = self.exprs;
        let in_level =
            exprs.iter().filter(|(id, own)| self.schedule.levels[id.0 as usize] == level && !own.expr.is_literal());
        let in_level = Vec::from_iter(in_level.map(|(id, _)| id));
        let members = |var| Vec::from_iter(in_level.iter().copied().filter(|&id| self.loop_var(id) == var));
        for id in members(None) {
            if let Expr::Reduce { kind, var, body } = exprs.get(id).expr {
                self.write_reduction(out, id, kind, var, body);
            } else {
                let value = self.expression(out, id);
                out.line(format!("const {} {} = {value};", scalar_type(exprs.get(id).dtype), self.name(id)));
            }
        }
        for var in (1..exprs.extents.len()).map(|var| Var(var as u8)) {
            let ids = members(Some(var));
            for dtype in [DType::F32, DType::I64] {
                let arrays = ids.iter().filter(|&&id| exprs.get(id).dtype == dtype);
                let arrays: Vec<String> = arrays.map(|id| format!("e{}[{}]", id.0, self.items(var))).collect();
                if !arrays.is_empty() {
                    out.line(format!("{} {};", scalar_type(dtype), arrays.join(", ")));
                }
            }
            if !ids.is_empty() {
                self.for_lanes(out, var, Excess::Repeat, |out| {
                    ids.iter().for_each(|&id| self.write_in_loop(out, var, id))
                });
            }
        }
    }

    /// Defines `at` if anything needs it.
    fn describe_row(&self, out: &mut KernelBuilder) {
        let reads = |expr: &Expr| matches!(expr, Expr::Token | Expr::Position | Expr::Past { .. });
        let writes = |store: &Store| matches!(store.target, Target::Ring(_) | Target::KvCache(_));
        if self.exprs.iter().any(|(_, scalar)| reads(&scalar.expr)) || self.schedule.fusion.stores.iter().any(writes) {
            let step = out.step();
            out.line(format!("const Row at = step_row({step}, row);"));
        }
    }

    fn write_early_taps(&self, out: &mut KernelBuilder) {
        for (&id, _) in self.schedule.taps.iter().filter(|(_, source)| **source == TapSource::StepOrEarlyRing) {
            let (scalar, var) = (self.exprs.get(id), self.loop_var(id).expect("an early tap varies with a lane"));
            let Expr::Past { history, index, tap, stride, reach, fill } = &scalar.expr else { continue };
            // The entries of this step's own rows are being written.
            let distance = format!("greater({reach} - ({}) * {stride}, row - at.span_first_row + 1)", self.index(tap));
            let element = state::from_ring(out, history.ring, &distance, &self.index(index), &self.name(*fill));
            out.line(format!("{} ring{}[{}];", scalar_type(scalar.dtype), id.0, self.items(var)));
            self.for_lanes(out, var, Excess::Repeat, |out| out.line(format!("ring{}[i] = {element};", id.0)));
        }
    }

    pub fn write_stores(&self, out: &mut KernelBuilder) {
        for store in &self.schedule.fusion.stores {
            let value = self.name(store.value);
            match store.target {
                Target::Buffer(buffer) if store.top_k => {
                    let (items, k) = (self.items(Var::LANE), out.buffer_type(buffer).elements);
                    let to = out.row_of(buffer, "row");
                    out.line(format!("float scores[{items}];"));
                    out.line(format!("FOR_ITEMS({items}) scores[i] = (float){value};"));
                    out.line(format!("store_top_k<{}, {k}>({to}, scores);", self.schedule.fusion.lanes()));
                }
                _ if self.schedule.team == 1 => self.write_store(out, store, &value),
                _ => self.write_lanes(out, store, &value),
            }
        }
    }

    fn write_lanes(&self, out: &mut KernelBuilder, store: &Store, value: &str) {
        self.for_lanes(out, Var::LANE, Excess::Skip, |out| match store.target {
            Target::Buffer(buffer) if self.run(Var::LANE) > 1 && self.loop_var(store.value).is_some() => {
                self.write_run_store(out, buffer, &store.index, value);
            }
            _ => self.write_store(out, store, value),
        });
    }

    pub fn write_store(&self, out: &mut KernelBuilder, store: &Store, value: &str) {
        let index = format!("{}{}", self.index(&store.index), self.holes.store_offset);
        let (guard, address) = match store.target {
            Target::Buffer(buffer) => (String::new(), format!("&{}", out.element_of(buffer, "row", &index))),
            Target::Local => (String::new(), format!("{} + lane", self.holes.local)),
            Target::Ring(past) => (String::new(), state::ring_element(out, past, &index)),
            Target::KvCache(kv_cache) => state::kv_cache_element(out, kv_cache, &index),
        };
        out.line(format!("{guard}store({address}, {value});"));
    }

    /// The buffer that an expression loads, if `Holes::run` applies to it.
    fn loaded_in_runs(&self, id: ExprId) -> Option<BufferId> {
        let Expr::Load(Source::Buffer(buffer), _) = self.exprs.get(id).expr else { return None };
        (self.holes.run > 1 && self.exprs.lane_var(id) == Some(Var::LANE)).then_some(buffer)
    }

    /// Goes before the loop of `Holes::run`.
    pub fn declare_runs(&self, out: &mut KernelBuilder) {
        for (id, buffer) in self.exprs.iter().filter_map(|(id, _)| Some((id, self.loaded_in_runs(id)?))) {
            let run = self.access_run(out, Var::LANE, buffer);
            out.line(format!("{} run{}[{run}];", scalar_type(self.exprs.get(id).dtype), id.0));
        }
    }

    /// As `write_store`, for `Holes::run`. `value` is element `i` of an array.
    pub fn write_store_of_run(&self, out: &mut KernelBuilder, store: &Store, value: &str) {
        match store.target {
            Target::Buffer(buffer) if self.holes.run > 1 => self.write_run_store(out, buffer, &store.index, value),
            _ => self.write_store(out, store, value),
        }
    }

    fn write_run_store(&self, out: &mut KernelBuilder, buffer: BufferId, index: &Index, value: &str) {
        let (run, memory) = self.run_at(out, Var::LANE, buffer, "row", index);
        out.line(format!("if (i % {run} == 0) store_lanes<{run}>(&{memory}, &{value});"));
    }

    fn loop_var(&self, id: ExprId) -> Option<Var> {
        self.exprs.lane_var(id).filter(|_| self.schedule.team > 1)
    }

    fn run(&self, var: Var) -> usize {
        self.schedule.runs[var.0 as usize].max(self.holes.run)
    }

    /// The lanes that one thread holds.
    fn items(&self, var: Var) -> usize {
        self.exprs.extent(var).div_ceil(self.schedule.team * self.run(var)) * self.run(var)
    }

    /// The elements that move as one access. Interleaving keeps only pairs together.
    fn access_run(&self, out: &KernelBuilder, var: Var, buffer: BufferId) -> usize {
        if out.buffer_type(buffer).interleaved { 2 } else { self.run(var) }
    }

    /// The same, and the first of them.
    fn run_at(&self, out: &mut KernelBuilder, var: Var, buffer: BufferId, row: &str, index: &Index) -> (usize, String) {
        (self.access_run(out, var, buffer), out.element_of(buffer, row, &self.index(index)))
    }

    /// Runs `body` for each of the thread's lanes, with `i` as their count and `var` as the lane.
    fn for_lanes(&self, out: &mut KernelBuilder, var: Var, excess: Excess, body: impl FnOnce(&mut KernelBuilder)) {
        let (extent, team, run) = (self.exprs.extent(var), self.schedule.team, self.run(var));
        let each = match excess {
            Excess::Repeat => "FOR_LANES",
            Excess::Skip => "FOR_LANES_ONCE",
        };
        out.line(format!("{each}({var}, {extent}, {team}, {run}) {{"));
        body(out);
        out.line("}");
    }

    fn write_in_loop(&self, out: &mut KernelBuilder, var: Var, id: ExprId) {
        let (expr, name) = (&self.exprs.get(id).expr, self.name(id));
        let row = match expr {
            Expr::Load(..) => Some("row".into()),
            Expr::Past { tap, stride, reach, .. } if self.is_ringless => {
                tap.as_constant().map(|tap| format!("row - {}", reach - tap as usize * stride))
            }
            _ => None,
        };
        if let (Some((buffer, index)), Some(row), 2..) = (expr.buffer_read(), row, self.run(var)) {
            let (run, memory) = self.run_at(out, var, buffer, &row, index);
            out.line(format!("if (i % {run} == 0) load_lanes<{run}>(&{name}, &{memory});"));
        } else {
            let value = self.expression(out, id);
            out.line(format!("{name} = {value};"));
        }
    }

    fn write_reduction(&self, out: &mut KernelBuilder, id: ExprId, kind: Reduction, var: Var, body: ExprId) {
        let (name, c_type) = (self.name(id), scalar_type(self.exprs.get(id).dtype));
        let earlier = self.exprs.iter().take(id.0 as usize);
        let number = earlier.filter(|(_, scalar)| matches!(scalar.expr, Expr::Reduce { .. })).count();
        out.line(format!("{c_type} {name} = {kind:?}::identity<{c_type}>();"));
        let join = format!("{name} = {kind:?}::join({name}, {});", self.name(body));
        self.for_lanes(out, var, Excess::Skip, |out| out.line(join));
        out.line(format!("{name} = team_reduce<{kind:?}, {}, {number}>({name});", self.schedule.team));
    }

    pub fn name(&self, id: ExprId) -> String {
        match self.exprs.get(id).expr {
            Expr::Float(bits) => arithmetic::float(f32::from_bits(bits)),
            Expr::Int(value) => arithmetic::int(value),
            _ => format!("e{}{}", id.0, if self.loop_var(id).is_some() { "[i]" } else { "" }),
        }
    }

    fn index(&self, index: &Index) -> String {
        index.render(&|id| self.name(id))
    }

    fn expression(&self, out: &mut KernelBuilder, id: ExprId) -> String {
        let dtype = |id: ExprId| self.exprs.get(id).dtype;
        match &self.exprs.get(id).expr {
            Expr::Float(_) | Expr::Int(_) | Expr::Reduce { .. } => self.name(id),
            Expr::Token => "at.token".into(),
            Expr::Position => "at.position".into(),
            Expr::Index(index) => self.index(index),
            Expr::MatmulTile(tile) => self.holes.tile_sum.replace("GROUP_TILE", &tile.to_string()),
            Expr::Load(source, index) if self.loaded_in_runs(id).is_some() => {
                format!("of_run(run{}, &{}, i)", id.0, self.load(out, *source, dtype(id), &self.index(index)))
            }
            Expr::Load(source, index) => format!("widen({})", self.load(out, *source, dtype(id), &self.index(index))),
            Expr::Past { history, index, tap, stride, reach, fill } => {
                let distance = format!("({reach} - ({}) * {stride})", self.index(tap));
                let from_ring = state::from_ring(out, history.ring, &distance, &self.index(index), &self.name(*fill));
                let from_ring = match self.schedule.taps[&id] {
                    TapSource::Ring => return from_ring,
                    TapSource::StepOrRing => from_ring,
                    TapSource::StepOrEarlyRing => format!("ring{}[i]", id.0),
                };
                let then = format!("row - {distance}");
                let from_step = match &history.rows {
                    Some((buffer, index)) => format!("widen({})", out.element_of(*buffer, &then, &self.index(index))),
                    None => format!("(i64)step_row({}, {then}).token", out.step()),
                };
                if self.is_ringless {
                    from_step
                } else {
                    format!("{then} >= at.span_first_row ? {from_step} : {from_ring}")
                }
            }
            Expr::Table { table, row: TableRow::Direct(row), col } => {
                state::table_element(out, *table, None, &self.name(*row), &self.index(col))
            }
            Expr::Table { table, row: TableRow::Staged { gather, index }, col } => {
                state::table_element(out, *table, Some(*gather), &self.index(index), &self.index(col))
            }
            Expr::Unary(op, x) => arithmetic::unary(*op, dtype(*x), &self.name(*x)),
            Expr::Binary(op, a, b) => arithmetic::binary(*op, dtype(*a), &self.name(*a), &self.name(*b)),
            Expr::Where(condition, then, otherwise) => {
                format!("{} != 0 ? {} : {}", self.name(*condition), self.name(*then), self.name(*otherwise))
            }
        }
    }

    fn load(&self, out: &mut KernelBuilder, source: Source, dtype: DType, index: &str) -> String {
        let mut array = |stem| out.arg(out.bindings.arrays[&source], &format!("const {}*", scalar_type(dtype)), stem);
        match source {
            Source::Param(_) => format!("aligned({})[{index}]", array("param")),
            Source::Const(_) => format!("{}[{index}]", array("constant")),
            Source::Buffer(buffer) => out.element_of(buffer, "row", index),
            Source::Local => format!("{}[{index}]", self.holes.local),
        }
    }
}

/// What a thread does for the lanes that it would hold beyond a loop's extent.
#[derive(Clone, Copy, Debug)]
enum Excess {
    /// It repeats the last run.
    Repeat,
    Skip,
}
