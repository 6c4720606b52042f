//! Fills the holes of `gemv.cuh`, `routed_gemv.cuh`, `grouped_gemv.cuh`, `skinny_gemm.cuh` and `streamed_gemv.cuh`.

use sinter_lowering::schedule::{
    Arg, BEFORE_SKELETON, Gemv, GemvInput, GemvPart, GemvSkeleton, GemvTiling, Matmul, Route, Rows, ScaledSums,
};
use sinter_lowering::{Index, MatmulTile, TILE_ROWS};

use super::builder::KernelBuilder;
use super::experts;
use super::fusion::{self, FusionWriter, Holes};
use super::matmul::{define_shape, matrix_of, plain};
use crate::arithmetic::scalar_type;

/// A thread with many outputs has this many stores under way at once.
const BATCH_STORES: usize = 8;

/// The expressions for a block's first row, and for how many it has.
struct OwnRows {
    first: &'static str,
    count: String,
}

pub(super) fn write(out: &mut KernelBuilder, gemv: &Gemv) {
    if gemv.awaits_copies {
        let cache = experts::cache(out);
        out.line(format!("if (late_copy_count({cache}) > 0) pdl_wait();"));
    }
    if let Some(copy) = &gemv.copy {
        out.part(copy.part(), |out| {
            if gemv.group_rows.is_some() {
                out.line("if (block_y() > 0) return;");
            }
            experts::write_copy(out, copy, "block");
        });
    }
    // Fusions are short, and later launches wait for them, so their blocks go first.
    fusion::write_parts(out, &gemv.fusions);
    for (number, part) in gemv.matmuls.iter().enumerate() {
        out.part(part.part, |out| {
            let (rows, ticket) = match gemv.group_rows {
                Some(most) => {
                    let all = out.rows();
                    out.line(format!(
                        "const int first_row = block_y() * {most}, own_rows = lesser({all} - first_row, {most});"
                    ));
                    let ticket = format!("block_y() * {} + {number}", gemv.matmuls.len());
                    (OwnRows { first: "first_row", count: "own_rows".into() }, ticket)
                }
                None if part.part.rows == Rows::One => (OwnRows { first: "0", count: "1".into() }, number.to_string()),
                None => (OwnRows { first: "0", count: out.rows() }, number.to_string()),
            };
            declare(out, part);
            request_weights(out, part);
            let mut multiply = fetch_input(out, part, &rows);
            experts::write_send_to_cpu(out, &part.matmul);
            multiply.extend(take_cpu_sums(out, part, &rows));
            multiply_and_finish(out, part, &rows, &multiply);
            write_tails(out, part, &rows, &ticket);
        });
    }
}

/// What the producer of a persistent kernel does for a block: it requests the weights, once it knows where they are.
pub(super) fn feed(out: &mut KernelBuilder, gemv: &Gemv) {
    let others = gemv.copy.iter().map(|copy| copy.part()).chain(gemv.fusions.iter().map(|own| own.part));
    others.for_each(|part| out.part(part, |_| ()));
    for part in gemv.matmuls.iter().take_while(|part| part.tiling.skeleton == GemvSkeleton::Streamed) {
        out.part(part.part, |out| {
            let shape = define_shape(out, &part.matmul, &sizes(out.launch.threads, part));
            out.line(format!("GemvFeed<{shape}> gemv(block, producer);"));
            if part.matmul.route.is_some() {
                out.line(format!("producer.await_tasks({});", usize::from(part.early_weights)));
                if gemv.awaits_copies && part.early_weights {
                    let cache = experts::cache(out);
                    out.line(format!("if (late_copy_count({cache}) > 0) producer.await_tasks(0);"));
                }
            }
            start_tile(out, part);
        });
    }
}

/// The route of a grouped GEMV, whose blocks serve one pick's groups of the epilogue at a time.
fn grouped_route(part: &GemvPart) -> Option<&Route> {
    part.matmul.route.as_ref().filter(|_| matches!(part.tiling.skeleton, GemvSkeleton::Grouped { .. }))
}

/// The groups that the skeleton shares out among its blocks.
fn groups(part: &GemvPart) -> usize {
    part.matmul.epilogue.fusion.groups() / grouped_route(part).map_or(1, |route| route.chosen)
}

/// The members of `Shape` that all skeletons have.
fn sizes(threads: usize, part: &GemvPart) -> Vec<(&'static str, usize)> {
    let GemvPart { matmul, tiling, .. } = part;
    let mut sizes = vec![
        ("COLS", matmul.layout.cols),
        ("GROUPS", groups(part)),
        ("BLOCK_GROUPS", tiling.block_groups),
        ("GROUP_TILES", matmul.tiles.len()),
        ("SLICES", tiling.slices),
        ("SPLITS", tiling.splits),
        ("ROWS", tiling.rows),
        ("THREADS", threads),
        ("DEPTH", tiling.depth),
        ("PREFETCH", tiling.prefetch),
        ("ROLLS", tiling.rolls.into()),
        ("SUMS_AT", part.sums_offset),
        ("INPUT_AT", part.input_offset),
    ];
    if let Some(ScaledSums { table_offset, table_copies }) = part.scaled_sums {
        sizes.extend([("SCALES_SUMS", 1), ("TABLE_AT", table_offset), ("TABLE_COPIES", table_copies)]);
    }
    sizes
}

/// Defines `gemv`, the skeleton's object.
fn declare(out: &mut KernelBuilder, part: &GemvPart) {
    let (GemvPart { matmul, tiling, .. }, mut sizes) = (part, sizes(out.launch.threads, part));
    let (header, class, rest) = match tiling.skeleton {
        GemvSkeleton::Streamed => ("streamed_gemv.cuh", "StreamedGemv", ");".into()),
        GemvSkeleton::Plain => ("gemv.cuh", "Gemv", ");".into()),
        GemvSkeleton::Skinny { stages } => {
            sizes.push(("STAGES", stages));
            ("skinny_gemm.cuh", "SkinnyGemm", ");".into())
        }
        GemvSkeleton::Turns => {
            sizes.push(("BLOCKS", part.part.blocks));
            let list = match part.only_last_rows {
                true => format!("last_rows_of_spans({})", out.step()),
                false => format!("every_row({})", out.rows()),
            };
            ("routed_gemv.cuh", "RoutedGemv", format!(", {list});\nif (gemv.turns <= 0) return;"))
        }
        GemvSkeleton::Grouped { warp_tiles } => {
            let &Route { experts, chosen, .. } = grouped_route(part).expect("only experts are grouped");
            let per_pick = matches!(part.input, GemvInput::Buffer { per_pick: true, .. });
            sizes.extend([("WARP_TILES", warp_tiles), ("EXPERTS", experts), ("CHOSEN", chosen)]);
            sizes.extend([("PICKS_PER_VECTOR", if per_pick { 1 } else { chosen }), ("STAGED", tiling.staged.min(1))]);
            let rest = format!(", first_row, {});\nif (gemv.pick >= gemv.all_picks) return;", out.rows());
            ("grouped_gemv.cuh", "GroupedGemv", rest)
        }
    };
    let shape = define_shape(out, matmul, &sizes);
    out.include(header);
    out.line(format!("{class}<{shape}> gemv(block{rest}"));
}

/// A table is staged before any wait for inputs, but does not hold up weights that can be asked for at once.
fn request_weights(out: &mut KernelBuilder, part: &GemvPart) {
    let stages_table = part.scaled_sums.is_some_and(|sums| sums.table_copies > 0);
    if !part.early_weights {
        if stages_table {
            out.line("gemv.stage_table();");
        }
        out.wait_for_inputs();
    }
    if let Some(route) = grouped_route(part) {
        let (ids, matrices) = (out.buffer(route.buffer), matrices(out, &part.matmul).join(", "));
        out.line(format!("if (!gemv.leads({ids})) return pdl_wait();\nconst int expert = gemv.expert;"));
        return out.line(format!("const u8* const matrices[] = {{{matrices}}};\ngemv.start(matrices);"));
    }
    start_tile(out, part);
    if stages_table && part.early_weights {
        out.line("gemv.stage_table();");
    }
}

fn matrices(out: &mut KernelBuilder, matmul: &Matmul) -> Vec<String> {
    (0..matmul.tiles.len()).map(|tile| matrix_of(out, matmul, tile)).collect()
}

/// Tells the skeleton where the thread's tile lies, and defines `pick` as the number of its input vector.
fn start_tile(out: &mut KernelBuilder, GemvPart { matmul, tiling, .. }: &GemvPart) {
    let of_own_tile = |index: fn(&MatmulTile) -> &Index| {
        choose("gemv.group_tile", &Vec::from_iter(matmul.tiles.iter().map(index).map(plain)))
    };
    out.line("int pick = 0;\n{\nconst int group = gemv.group;");
    if let Some(route) = &matmul.route {
        let row = if tiling.skeleton == GemvSkeleton::Turns { "gemv.row_of(lane_index())" } else { "row" };
        let ids = out.row_of(route.buffer, row);
        out.line(format!("pick = {};", of_own_tile(|tile| &tile.pick)));
        out.line(format!("const int expert = clamp_index({ids}[pick], {});", route.experts));
    }
    if matmul.heads > 1 {
        out.line(format!("pick = ({}) / {};", of_own_tile(|tile| &tile.tile), matmul.layout.tiles() / matmul.heads));
    }
    let matrix = choose("gemv.group_tile", &matrices(out, matmul));
    out.line(format!("gemv.start({matrix}, {});\n}}", of_own_tile(|tile| &tile.tile)));
}

/// Waits for the input and brings it within reach. Returns the statement that multiplies by it.
fn fetch_input(out: &mut KernelBuilder, part: &GemvPart, rows: &OwnRows) -> String {
    let GemvPart { matmul, input, tiling, scaled_sums, .. } = part;
    let run_staged = |vector: &str| match scaled_sums {
        Some(_) => format!("gemv.run_scaling_sums(gemv.staged({vector}));"),
        None => format!("gemv.run<true>(gemv.staged({vector}), 1);"),
    };
    let (buffer, per_pick) = match *input {
        GemvInput::Buffer { buffer, per_pick } => (buffer, per_pick),
        GemvInput::Prologue(ref prologue) => {
            out.line("{\nconst int group = gemv.split;");
            FusionWriter::new(prologue, Holes { local: "gemv.staged()", ..Holes::default() }).write_all(out);
            out.line("gemv.pad_staged();\n}");
            return run_staged("");
        }
    };
    out.wait_for_inputs();
    let (all, vector, cols) = (out.buffer(buffer), if per_pick { "pick" } else { "0" }, matmul.layout.cols);
    let (own, count) = (out.row_of(buffer, rows.first), &rows.count);
    match tiling.skeleton {
        GemvSkeleton::Turns => {
            let elements = out.buffer_type(buffer).elements;
            format!("gemv.run({all}, gemv.row_of(lane_index()) * {elements} + {vector} * {cols});")
        }
        GemvSkeleton::Grouped { .. } => format!("gemv.run({all});"),
        GemvSkeleton::Skinny { .. } => format!("gemv.run({own}, {count});"),
        GemvSkeleton::Plain if matmul.heads > 1 => {
            format!("gemv.run<false, {}>({own} + pick * {cols}, {count});", matmul.heads)
        }
        GemvSkeleton::Plain if tiling.staged == 0 => format!("gemv.run<false>({own} + {vector} * {cols}, {count});"),
        GemvSkeleton::Plain | GemvSkeleton::Streamed => {
            out.line(format!("gemv.stage<{}>({all});", tiling.staged));
            run_staged(vector)
        }
    }
}

/// The expressions for how many turns, or rows, a block has sums for, and for the row and the first group of `turn`.
fn turns_of_block(part: &GemvPart, OwnRows { first, count }: &OwnRows) -> [String; 3] {
    match (part.tiling.skeleton, grouped_route(part)) {
        (_, Some(Route { chosen, .. })) => [
            "gemv.batch().count".into(),
            format!("gemv.batch().picks[turn] / {chosen}"),
            format!("gemv.batch().picks[turn] % {chosen} * {} + gemv.first_group", groups(part)),
        ],
        (GemvSkeleton::Turns, _) => ["gemv.turns", "gemv.row_of(turn)", "gemv.first_group_of(turn)"].map(String::from),
        _ if part.tiling.rows == 1 => ["1", "0", "gemv.first_group"].map(String::from),
        _ => [count.clone(), format!("{first} + turn"), "gemv.first_group".into()],
    }
}

/// Runs the statement `multiply`, and the epilogue around or after it.
fn multiply_and_finish(out: &mut KernelBuilder, part: &GemvPart, own_rows: &OwnRows, multiply: &str) {
    let (matmul, GemvTiling { block_groups, skeleton, rows, splits, .. }) = (&part.matmul, part.tiling);
    let (outputs, (within, bound), groups) = (block_groups * TILE_ROWS, &matmul.within, groups(part));
    let [turns, row, group] = turns_of_block(part, own_rows);
    let turn = if rows == 1 { "0".into() } else { format!("item / {outputs}") };
    let locate = format!(
        "int turn = {turn}, own = item % {outputs} / TILE_ROWS, lane = item % TILE_ROWS;\n\
         int row = {row}, group = {group} + own;"
    );
    let among_groups = if grouped_route(part).is_some() { "gemv.first_group + own" } else { "group" };
    let (exists, count) =
        (format!("{among_groups} < {groups} && {} < {bound}", plain(within)), format!("{turns} * {outputs}"));
    let tile_sum = "gemv.total(own, GROUP_TILE, turn, lane)";
    let store_offset = if splits > 1 { format!(" + gemv.split * {bound}") } else { String::new() };
    let writer =
        FusionWriter::new(&matmul.epilogue, Holes { tile_sum, store_offset: &store_offset, ..Holes::default() });
    let (fusion, threads) = (&matmul.epilogue.fusion, out.launch.threads);
    if matches!(skeleton, GemvSkeleton::Skinny { .. } | GemvSkeleton::Grouped { .. }) {
        // A grouped GEMV has few of its columns as a rule.
        let expected_rows = if grouped_route(part).is_some() { 2 } else { rows };
        let batch = (BATCH_STORES / fusion.stores.len()).min(expected_rows * outputs / threads).max(1);
        out.line(format!("{multiply}\nFOR_OUTPUT_BATCHES(first, {count}, {}) {{", batch * threads));
        for (number, store) in fusion.stores.iter().enumerate() {
            out.line(format!("{} result{number}[{batch}];", scalar_type(fusion.exprs.get(store.value).dtype)));
        }
        out.line(format!("FOR_ITEMS({batch}) {{\nconst int item = lesser(first + i * {threads}, {count} - 1);"));
        out.line(format!("{locate}\nif (!({exists})) group = lane = 0;"));
        writer.write_levels(out, ..=BEFORE_SKELETON);
        writer.write_levels(out, BEFORE_SKELETON + 1..);
        for (number, store) in fusion.stores.iter().enumerate() {
            out.line(format!("result{number}[i] = {};", writer.name(store.value)));
        }
        out.line(format!("}}\nFOR_ITEMS({batch}) {{\nconst int item = first + i * {threads};"));
        out.line(format!("if (item >= {count}) break;\n{locate}\nif (!({exists})) continue;"));
        for (number, store) in fusion.stores.iter().enumerate() {
            writer.write_store(out, store, &format!("result{number}[i]"));
        }
        return out.line("}\n}");
    }
    if part.early_epilogue {
        out.line(format!("{{\nconst int item = thread_index();\n{locate}"));
        out.line(format!("const bool finishes = item < {count} && {exists};"));
        out.line("if (!finishes) row = own = group = lane = 0;");
    } else {
        out.line(format!("{multiply}\nFOR_OUTPUTS(item, {count}, {threads}) {{"));
        out.line(format!("{locate}\nif (!({exists})) continue;"));
    }
    writer.write_levels(out, ..=BEFORE_SKELETON);
    if part.early_epilogue {
        out.line(format!("{multiply}\nif (finishes) {{"));
    }
    writer.write_levels(out, BEFORE_SKELETON + 1..);
    writer.write_stores(out);
    out.line(if part.early_epilogue { "}\n}" } else { "}" });
}

/// The statement that puts the CPU's sums in place of those of the tiles whose experts it took.
fn take_cpu_sums(out: &mut KernelBuilder, part @ GemvPart { matmul, .. }: &GemvPart, rows: &OwnRows) -> Option<String> {
    let (route, cpu) = matmul.route.as_ref().zip(matmul.cpu.as_ref())?;
    let [turns, row, first_group] = turns_of_block(part, rows);
    let place = |(tile, first): (&MatmulTile, _)| format!("{first} + ({}) * TILE_ROWS", plain(&tile.tile));
    let places = Vec::from_iter(matmul.tiles.iter().zip(experts::first_sums(matmul, cpu)).map(place));
    let pick = choose("group_tile", &Vec::from_iter(matmul.tiles.iter().map(|tile| plain(&tile.pick))));
    let expert = format!("clamp_index({}[pick], {})", out.row_of(route.buffer, "row"), route.experts);
    let (is_on_cpu, cache) = (experts::is_on_cpu(out, route, cpu, &expert), experts::cache(out));
    let (groups, place) = (matmul.epilogue.fusion.groups(), choose("group_tile", &places));
    Some(format!(
        "\nif (cpu_picks > 0) take_cpu_sums<{}>({cache}, gemv, {turns}, [&](int turn, int own, int group_tile) {{\n\
         const int row = {row}, group = lesser({first_group} + own, {groups} - 1), pick = {pick};\n\
         return {is_on_cpu} ? (row * {} + pick) * {} + (int)({place}) : -1;\n}});",
        cpu.turn, route.chosen, cpu.pick_sums
    ))
}

/// The last of the part's blocks to finish runs them, a warp to a row.
fn write_tails(out: &mut KernelBuilder, part: &GemvPart, OwnRows { first, count }: &OwnRows, ticket: &str) {
    if part.tails.is_empty() {
        return;
    }
    let (tickets, blocks) = (out.arg(Arg::Tickets, "u32*", "tickets"), part.part.blocks);
    out.line(format!("if (!last_block::arrive({tickets} + {ticket}, {blocks}, *(u32*)shared_memory())) return;"));
    for tail in &part.tails {
        out.line(format!("FOR_TAIL_ROWS(row, {first}, {count}, {}) {{", out.launch.warps()));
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
