//! Instantiates `delta_factor.cuh`, `delta_scan.cuh` and `delta_rows.cuh`, and fills the holes of `delta_step.cuh` and
//! `delta_span.cuh`.

use sinter_lowering::MAX_WIDE_ROWS;
use sinter_lowering::schedule::{
    Arg, BEFORE_SKELETON, DeltaChunks, DeltaCommit, DeltaRows, DeltaShape, DeltaStep, DeltaUpdate, KEPT_BITS, RoundArg,
    StatePlace,
};

use super::builder::KernelBuilder;
use super::fusion::{self, FusionWriter, Holes};
use crate::writer::constants;

/// The skeletons' names for `DeltaStep::inputs`.
const INPUTS: [&str; 5] = ["query", "key", "value", "beta", "log_decay"];

/// What every skeleton knows of one head.
fn head_sizes(shape: DeltaShape) -> Vec<(&'static str, usize)> {
    let form = [("DECAYS", shape.decays()), ("HAS_DELTA", shape.has_delta.into())];
    [[("KEY_SIZE", shape.key_size), ("VALUE_SIZE", shape.value_size)], form].concat()
}

fn sizes_of(shape: DeltaShape) -> Vec<(&'static str, usize)> {
    let heads = vec![("KEY_HEADS", shape.key_heads), ("HEADS", shape.heads), ("TILED", shape.tiled.into())];
    [heads, head_sizes(shape)].concat()
}

pub(super) fn write_chunks(out: &mut KernelBuilder, &DeltaChunks { shape, scan, operands }: &DeltaChunks) {
    let mut sizes = sizes_of(shape);
    sizes.extend(scan.into_iter().flat_map(|scan| [("COLUMNS", scan.columns), ("DEPTH", scan.depth)]));
    out.run_skeleton(&sizes, "", &[Arg::Rows, Arg::StepRows, out.scratch()], &operands);
}

pub(super) fn write_rows(out: &mut KernelBuilder, rows: &DeltaRows) {
    let sizes = [sizes_of(rows.shape), vec![("COLUMNS", rows.columns)]].concat();
    let log = Arg::Arena(out.bindings.log_offset + rows.log_offset);
    out.run_skeleton(&sizes, "", &[Arg::Step, log], &rows.operands);
}

/// The heads have few blocks, which are bound by the latency of their loads. Those would queue behind the next kernel's
/// weights, so the heads release that kernel only once their inputs have arrived.
pub(super) fn write_step(out: &mut KernelBuilder, step: &DeltaStep) {
    out.part(step.heads, |out| match step.update {
        DeltaUpdate::InPlace { place } => write_token(out, step, place),
        DeltaUpdate::Logged { offset, row_warps, max_rows } => write_span(out, step, offset, row_warps, max_rows),
    });
    fusion::write_parts(out, &step.fusions);
}

/// The offset of the block's head in the state.
fn head_offset(shape: DeltaShape) -> String {
    format!("((u64)own_row.sequence * {} + block) * {}", shape.heads, shape.key_size * shape.value_size)
}

/// Works out the inputs of `row` into the members of `token`. `warp` is a warp's number among those of its row.
fn write_inputs(out: &mut KernelBuilder, step: &DeltaStep, token: &str, warp: &str) {
    for ((input, own_warp), name) in step.inputs.iter().zip(INPUTS) {
        let (local, heads) = (format!("{token}.{name}"), input.fusion.groups());
        let head =
            if step.shape.tiled { format!("block % {heads}") } else { format!("block / {}", step.shape.heads / heads) };
        out.line(format!("if ({warp} == {own_warp}) {{\nconst int group = {head};"));
        FusionWriter::new(input, Holes { local: &local, ..Holes::default() }).write_all(out);
        out.line("}");
    }
}

/// Defines `own_row`. Returns the skeleton's type, and the address of the head's state.
fn locate_head(out: &mut KernelBuilder, step: &DeltaStep, place: StatePlace) -> (String, String) {
    out.include("delta_step.cuh");
    let [staged, held] = [StatePlace::Shared, StatePlace::Registers].map(|own| usize::from(own == place));
    let sizes = [head_sizes(step.shape), vec![("THREADS", out.launch.threads), ("STAGED", staged), ("HELD", held)]];
    let shape = out.writer.define("Shape", constants(&sizes.concat()));
    let (state, description) = (out.arg(step.state, "float*", "state"), out.step());
    out.line(format!("const Row own_row = step_row({description}, row);"));
    (format!("DeltaStep<{shape}>"), format!("{state} + {}", head_offset(step.shape)))
}

/// A task starts too late to hide the whole way of its state from memory, so the producer asks that into L2.
pub(super) fn feed_step(out: &mut KernelBuilder, step: &DeltaStep) {
    let DeltaUpdate::InPlace { place } = step.update else { return };
    out.part(step.heads, |out| {
        let (skeleton, state) = locate_head(out, step, place);
        out.line(format!("{skeleton}::prefetch({state});"));
    });
}

fn write_token(out: &mut KernelBuilder, step: &DeltaStep, place: StatePlace) {
    let (skeleton, state) = locate_head(out, step, place);
    out.line(format!("{skeleton} delta({state}, own_row);"));
    write_inputs(out, step, "delta.shared", "warp_index()");
    let writer = FusionWriter::new(&step.epilogue, Holes { local: "delta.shared.output", ..Holes::default() });
    out.line("const int group = block;");
    out.wait_for_inputs();
    out.line("pdl_launch_dependents();");
    writer.write_levels(out, ..=BEFORE_SKELETON);
    out.line("delta.read();\nif (warp_index() == 0) {");
    writer.write_levels(out, BEFORE_SKELETON + 1..);
    writer.write_stores(out);
    out.line("}\npublish_outputs();\ndelta.write();");
}

fn define_span_shape(out: &mut KernelBuilder, shape: DeltaShape) -> String {
    out.include("delta_span.cuh");
    out.writer.define("Shape", constants(&[head_sizes(shape), vec![("HEADS", shape.heads)]].concat()))
}

fn write_span(out: &mut KernelBuilder, step: &DeltaStep, log_offset: usize, row_warps: usize, max_rows: usize) {
    let (shape, warps) = (define_span_shape(out, step.shape), out.launch.warps());
    let log = out.arg(Arg::Arena(out.bindings.log_offset + log_offset), "u8*", "log");
    let (state, description, rows) = (out.arg(step.state, "const float*", "state"), out.step(), out.rows());
    out.line(format!("const Row own_row = step_row({description}, row);\nif (own_row.span_first_row != row) return;"));
    out.line(format!("const int first_row = row, end_row = span_end<{max_rows}>({description}, row, {rows});"));
    out.line(format!("DeltaSpan<{shape}> delta({state} + {}, own_row);", head_offset(step.shape)));
    let (first, stride) = (format!("first_row + warp_index() / {row_warps}"), warps / row_warps);
    out.line(format!("FOR_SPAN_ROWS(row, {first}, end_row, {stride}) {{"));
    write_inputs(out, step, "delta.tokens[row]", &format!("warp_index() % {row_warps}"));
    out.line("}\n{");
    // There may be fewer warps than rows, and only a warp's first row can load ahead of the recurrence.
    let writer = FusionWriter::new(&step.epilogue, Holes { local: "delta.tokens[row].output", ..Holes::default() });
    out.line("const int group = block;");
    out.wait_for_inputs();
    out.line("pdl_launch_dependents();");
    out.line(format!("FOR_SPAN_ROWS(next, first_row, end_row, {warps}) {{"));
    out.line("const int row = lesser(next + warp_index(), end_row - 1);");
    writer.write_levels(out, ..=BEFORE_SKELETON);
    out.line(format!(
        "if (next == first_row) delta.advance(first_row, end_row, (DeltaUpdate<{shape}>*){log} + block);"
    ));
    out.line("if (next + warp_index() < end_row) {");
    writer.write_levels(out, BEFORE_SKELETON + 1..);
    writer.write_stores(out);
    out.line("}\n}\n}");
}

pub(super) fn write_commit(out: &mut KernelBuilder, commit: &DeltaCommit) {
    let DeltaCommit { shape, ref states, logs_every_row, blocks_per_state: blocks, items } = *commit;
    let (shape, step, threads) = (define_span_shape(out, shape), out.step(), out.launch.threads);
    let word_spans = u64::BITS as usize / KEPT_BITS;
    out.line("u64 word = 0;");
    for word in 0..MAX_WIDE_ROWS / word_spans {
        let kept = out.arg(Arg::Round(RoundArg::Kept(word)), "u64", "kept");
        out.line(format!("if (block_y() / {word_spans} == {word}) word = {kept};"));
    }
    out.line(format!("const int kept = word >> block_y() % {word_spans} * {KEPT_BITS} & {};", (1 << KEPT_BITS) - 1));
    out.line(format!("const SpanRows span = step_spans({step})[block_y()];"));
    let log_row = if logs_every_row { "span.first_row" } else { "span.first_log_row" };
    out.line("float* state = nullptr;\nconst u8* log = nullptr;");
    for (number, &(state, offset)) in states.iter().enumerate() {
        let state = out.arg(state, "float*", "state");
        let log = out.arg(Arg::Arena(out.bindings.log_offset + offset), "const u8*", "log");
        out.line(format!("if (block_x() / {blocks} == {number}) state = {state}, log = {log};"));
    }
    out.wait_for_inputs();
    out.line("if (kept == 0) return;");
    out.line(format!("const auto* updates = (const DeltaUpdate<{shape}>*)log + {log_row} * {shape}::HEADS;"));
    out.line(format!(
        "commit_updates<{shape}, {threads}, {items}>(state, updates, {step}, span.first_row, kept, \
         block_x() % {blocks});"
    ));
}
