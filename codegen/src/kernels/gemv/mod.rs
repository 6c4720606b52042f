//! Fills the holes of `gemv.cuh` and `routed_gemv.cuh`.

use sinter_lowering::schedule::{Arg, BEFORE_SKELETON, Gemv, GemvInput, GemvPart, GemvTiling};
use sinter_lowering::{Index, MatmulTile, TILE_ROWS};

use super::builder::KernelBuilder;
use super::experts;
use super::fusion::{self, FusionWriter, Holes};
use super::matmul::{define_shape, matrix_of, plain};

pub(super) fn write(out: &mut KernelBuilder, gemv: &Gemv) {
    if gemv.awaits_copies {
        let cache = experts::cache(out);
        out.line(format!("if (copy_count({cache}) > 0) pdl_wait();"));
    }
    if let Some(copy) = &gemv.copy {
        out.part(copy.part(), |out| experts::write_copy(out, copy, "block"));
    }
    // Fusions are short, and later launches wait for them, so their blocks go first.
    fusion::write_parts(out, &gemv.fusions);
    for (ticket, part) in gemv.matmuls.iter().enumerate() {
        out.part(part.part, |out| {
            declare(out, part);
            request_weights(out, part);
            let mut multiply = fetch_input(out, part);
            experts::write_send_to_cpu(out, &part.matmul);
            multiply.extend(take_cpu_sums(out, part));
            multiply_and_finish(out, part, &multiply);
            write_tails(out, part, ticket);
        });
    }
}

/// Defines `gemv`, the skeleton's object.
fn declare(out: &mut KernelBuilder, part: &GemvPart) {
    let GemvPart { matmul, tiling, .. } = part;
    let mut sizes = vec![
        ("COLS", matmul.layout.cols),
        ("GROUPS", matmul.epilogue.fusion.groups()),
        ("BLOCK_GROUPS", tiling.block_groups),
        ("GROUP_TILES", matmul.tiles.len()),
        ("SLICES", tiling.slices),
        ("SPLITS", tiling.splits),
        ("ROWS", tiling.rows),
        ("THREADS", out.launch.threads),
        ("DEPTH", tiling.depth),
        ("PREFETCH", tiling.prefetch),
        ("SUMS_AT", part.sums_offset),
        ("INPUT_AT", part.input_offset),
    ];
    sizes.extend(tiling.takes_turns.then_some(("BLOCKS", part.part.blocks)));
    let shape = define_shape(out, matmul, &sizes);
    if !tiling.takes_turns {
        out.include("gemv.cuh");
        return out.line(format!("Gemv<{shape}> gemv(block);"));
    }
    out.include("routed_gemv.cuh");
    let list = if part.only_last_rows {
        format!("last_rows_of_spans({})", out.step())
    } else {
        format!("every_row({})", out.rows())
    };
    out.line(format!("RoutedGemv<{shape}> gemv(block, {list});\nif (gemv.turns <= 0) return;"));
}

fn request_weights(out: &mut KernelBuilder, GemvPart { matmul, tiling, early_weights, .. }: &GemvPart) {
    let of_own_tile = |index: fn(&MatmulTile) -> &Index| {
        choose("gemv.group_tile", &Vec::from_iter(matmul.tiles.iter().map(index).map(plain)))
    };
    if !early_weights {
        out.wait_for_inputs();
    }
    out.line("int pick = 0;\n{\nconst int group = gemv.group;");
    if let Some(route) = &matmul.route {
        let ids = out.row_of(route.buffer, if tiling.takes_turns { "gemv.row_of(lane_index())" } else { "row" });
        out.line(format!("pick = {};", of_own_tile(|tile| &tile.pick)));
        out.line(format!("const int expert = clamp_index({ids}[pick], {});", route.experts));
    }
    if matmul.heads > 1 {
        out.line(format!("pick = ({}) / {};", of_own_tile(|tile| &tile.tile), matmul.layout.tiles() / matmul.heads));
    }
    let matrices = Vec::from_iter((0..matmul.tiles.len()).map(|tile| matrix_of(out, matmul, tile)));
    out.line(format!("gemv.start({}, {});\n}}", choose("gemv.group_tile", &matrices), of_own_tile(|tile| &tile.tile)));
}

/// Waits for the input and brings it within reach. Returns the statement that multiplies by it.
fn fetch_input(out: &mut KernelBuilder, GemvPart { matmul, input, tiling, .. }: &GemvPart) -> String {
    match *input {
        GemvInput::Prologue(ref prologue) => {
            out.line("{\nconst int group = gemv.split;");
            FusionWriter::new(prologue, Holes { local: "gemv.staged()", ..Holes::default() }).write_all(out);
            out.line("gemv.pad_staged();\n}");
            "gemv.run<true>(gemv.staged(), 1);".into()
        }
        GemvInput::Buffer { buffer, per_pick } => {
            out.wait_for_inputs();
            let (first, vector, cols) = (out.buffer(buffer), if per_pick { "pick" } else { "0" }, matmul.layout.cols);
            if tiling.takes_turns {
                let elements = out.buffer_type(buffer).elements;
                format!("gemv.run({first}, gemv.row_of(lane_index()) * {elements} + {vector} * {cols});")
            } else if matmul.heads > 1 {
                format!("gemv.run<false, {}>({first} + pick * {cols}, {});", matmul.heads, out.rows())
            } else if tiling.staged == 0 {
                format!("gemv.run<false>({first} + {vector} * {cols}, {});", out.rows())
            } else {
                out.line(format!("gemv.stage<{}>({first});", tiling.staged));
                format!("gemv.run<true>(gemv.staged({vector}), 1);")
            }
        }
    }
}

/// Runs the statement `multiply`, and the epilogue around or after it.
fn multiply_and_finish(out: &mut KernelBuilder, part: &GemvPart, multiply: &str) {
    let (matmul, GemvTiling { block_groups, takes_turns, rows, splits, .. }) = (&part.matmul, part.tiling);
    let (outputs, (within, bound)) = (block_groups * TILE_ROWS, &matmul.within);
    let (turns, row, first_group) = match (takes_turns, rows) {
        (true, _) => ("gemv.turns".into(), "gemv.row_of(turn)", "gemv.first_group_of(turn)"),
        (false, 1) => ("1".into(), "0", "gemv.first_group"),
        (false, _) => (out.rows(), "turn", "gemv.first_group"),
    };
    let turn = if rows == 1 { "0".into() } else { format!("item / {outputs}") };
    let locate = format!(
        "int turn = {turn}, own = item % {outputs} / TILE_ROWS, lane = item % TILE_ROWS;\n\
         int row = {row}, group = {first_group} + own;"
    );
    let exists = format!("group < {} && {} < {bound}", matmul.epilogue.fusion.groups(), plain(within));
    if part.early_epilogue {
        out.line(format!("{{\nconst int item = thread_index();\n{locate}"));
        out.line(format!("const bool finishes = item < {turns} * {outputs} && {exists};"));
        out.line("if (!finishes) row = own = group = lane = 0;");
    } else {
        let threads = out.launch.threads;
        out.line(format!("{multiply}\nFOR_OUTPUTS(item, {turns} * {outputs}, {threads}) {{"));
        out.line(format!("{locate}\nif (!({exists})) continue;"));
    }
    let store_offset = if splits > 1 { format!(" + gemv.split * {bound}") } else { String::new() };
    let holes = Holes { tile_sum: "gemv.total(own, GROUP_TILE, turn, lane)", store_offset: &store_offset, ..Holes::default() };
    let writer = FusionWriter::new(&matmul.epilogue, holes);
    writer.write_levels(out, ..=BEFORE_SKELETON);
    if part.early_epilogue {
        out.line(format!("{multiply}\nif (finishes) {{"));
    }
    writer.write_levels(out, BEFORE_SKELETON + 1..);
    writer.write_stores(out);
    out.line(if part.early_epilogue { "}\n}" } else { "}" });
}

/// The statement that puts the CPU's sums in place of those of the tiles whose experts it took.
fn take_cpu_sums(out: &mut KernelBuilder, GemvPart { matmul, tiling, .. }: &GemvPart) -> Option<String> {
    let (route, cpu) = matmul.route.as_ref().zip(matmul.cpu.as_ref())?;
    let (turns, row, first_group) = match tiling.takes_turns {
        true => ("gemv.turns", "gemv.row_of(turn)", "gemv.first_group_of(turn)"),
        false => ("1", "0", "gemv.first_group"),
    };
    let place = |(tile, first): (&MatmulTile, _)| format!("{first} + ({}) * TILE_ROWS", plain(&tile.tile));
    let places = Vec::from_iter(matmul.tiles.iter().zip(experts::first_sums(matmul, cpu)).map(place));
    let pick = choose("group_tile", &Vec::from_iter(matmul.tiles.iter().map(|tile| plain(&tile.pick))));
    let expert = format!("clamp_index({}[pick], {})", out.row_of(route.buffer, "row"), route.experts);
    let (is_on_cpu, cache) = (experts::is_on_cpu(out, route, &expert), experts::cache(out));
    let (groups, place) = (matmul.epilogue.fusion.groups(), choose("group_tile", &places));
    Some(format!(
        "\nif (cpu_picks > 0) take_cpu_sums<{}>({cache}, gemv, {turns}, [&](int turn, int own, int group_tile) {{\n\
         const int row = {row}, group = lesser({first_group} + own, {groups} - 1), pick = {pick};\n\
         return {is_on_cpu} ? (row * {} + pick) * {} + (int)({place}) : -1;\n}});",
        cpu.turn, route.chosen, cpu.pick_sums
    ))
}

/// The last of the part's blocks to finish runs them, a warp to a row.
fn write_tails(out: &mut KernelBuilder, part: &GemvPart, ticket: usize) {
    if part.tails.is_empty() {
        return;
    }
    let (tickets, rows, blocks) = (out.arg(Arg::Tickets, "u32*", "tickets"), out.rows(), part.part.blocks);
    out.line(format!("if (!last_block::arrive({tickets} + {ticket}, {blocks}, *(u32*)shared_memory())) return;"));
    for tail in &part.tails {
        out.line(format!("FOR_TAIL_ROWS(row, {rows}, {}) {{", out.launch.warps()));
        let writer = FusionWriter::new(tail, Holes::default());
        writer.write_levels(out, ..);
        writer.write_stores(out);
        out.line("}");
    }
}

/// The choice among `options` by the variable `by`, or the one option if they are all alike.
fn choose(by: &str, options: &[String]) -> String {
    match options {
        [_, _, ..] if options.iter().enumerate().all(|(at, option)| *option == at.to_string()) => by.into(),
        [first, rest @ ..] if rest.iter().any(|other| other != first) => {
            let earlier =
                options[..rest.len()].iter().enumerate().map(|(at, option)| format!("{by} == {at} ? {option} : "));
            earlier.chain(options.last().cloned()).collect()
        }
        _ => options[0].clone(),
    }
}
