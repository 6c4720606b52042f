//! Fills the holes of `gemm.cuh`, and calls `group_picks.cuh`.

use sinter_lowering::schedule::{Arg, Gemm, GemmPart, GemmTiling, GroupPicks, Matmul, Route};
use sinter_lowering::{TILE_ROWS, WARP};

use super::builder::KernelBuilder;
use super::experts;
use super::fusion::{FusionWriter, Holes};
use super::matmul::{define_shape, matrix_of, plain};
use crate::arithmetic::scalar_type;

fn batches(out: &mut KernelBuilder) -> String {
    out.include("group_picks.cuh");
    out.arg(Arg::Arena(out.bindings.route_scratch_offset), "Batch*", "batches")
}

pub(super) fn write_group_picks(out: &mut KernelBuilder, GroupPicks { route, tokens, max_batches }: &GroupPicks) {
    let (Route { experts, chosen, .. }, threads) = (route, out.launch.threads);
    let (ids, rows, batches) = (out.buffer(route.buffer), out.rows(), batches(out));
    let sizes = format!("{threads}, {experts}, {}, {tokens}, {max_batches}", experts.div_ceil(out.launch.grid.x));
    out.line(format!("group_picks<{sizes}>({ids}, {rows} * {chosen}, {batches});"));
}

pub(super) fn write(out: &mut KernelBuilder, gemm: &Gemm) {
    out.include("gemm.cuh");
    if let Some(GroupPicks { max_batches, .. }) = gemm.batches {
        let batches = batches(out);
        out.wait_for_inputs();
        out.line(format!("const Batch batch = {batches}[block_y()];"));
        out.line("const int expert = batch.expert, tokens = batch.tokens;\nif (tokens == 0) return;");
        out.line(format!("const int* picks = sorted_picks<{max_batches}>({batches}) + batch.first;"));
    } else {
        let (rows, tokens) = (out.rows(), gemm.tokens);
        out.line(format!("const int share = tokens_per_block<{tokens}>({rows}), first_row = block_y() * share;"));
        out.line(format!("const int tokens = lesser({rows} - first_row, share);\nif (tokens <= 0) return;"));
        out.wait_for_inputs();
    }
    for part in &gemm.matmuls {
        out.part(part.part, |out| {
            let (heads, blocks) = (part.matmul.heads, part.part.blocks / part.matmul.heads);
            if heads > 1 {
                out.line(format!("const int head = block / {blocks}, head_block = block % {blocks};"));
                out.line("{\nconst int block = head_block;");
            }
            multiply(out, gemm, part);
            write_epilogue(out, part);
            if heads > 1 {
                out.line("}");
            }
        });
    }
}

/// The term that counts the groups of the heads before a block's own.
fn earlier_heads(matmul: &Matmul, groups: usize) -> String {
    if matmul.heads > 1 { format!("head * {groups} + ") } else { String::new() }
}

fn multiply(out: &mut KernelBuilder, gemm: &Gemm, GemmPart { matmul, input, per_pick, tiling, .. }: &GemmPart) {
    let sizes = [
        ("COLS", matmul.layout.cols),
        ("WARPS", out.launch.warps()),
        ("WARP_TILES", tiling.warp_tiles),
        ("TOKENS", gemm.tokens),
        ("PIPELINE_BYTES", tiling.pipeline_bytes),
        ("INTERLEAVED", out.buffer_type(*input).interleaved.into()),
        ("WGMMA", gemm.wgmma.into()),
    ];
    let shape = define_shape(out, matmul, &sizes);
    out.line(format!("Gemm<{shape}> gemm;"));
    let (group_tiles, GemmTiling { groups, block_groups, warp_tiles, .. }) = (matmul.tiles.len(), *tiling);
    for own in 0..warp_tiles {
        let group =
            format!("block * {block_groups} + warp_index() * {} + {}", warp_tiles / group_tiles, own / group_tiles);
        let (matrix, tile) = (matrix_of(out, matmul, own % group_tiles), plain(&matmul.tiles[own % group_tiles].tile));
        out.line(format!("{{\nconst int group = {}lesser({group}, {});", earlier_heads(matmul, groups), groups - 1));
        out.line(format!("gemm.set_tile({own}, {matrix}, {tile});\n}}"));
    }
    let vector = match &matmul.route {
        None if matmul.heads > 1 => format!("(first_row + token) * {} + head", matmul.heads),
        None => "first_row + token".into(),
        Some(route) => format!("picks[token] / {}", if *per_pick { 1 } else { route.chosen }),
    };
    let run = format!("gemm.run({}, tokens, [&](int token) {{ return {vector}; }});", out.buffer(*input));
    let Some((route, cpu)) = matmul.route.as_ref().zip(matmul.cpu.as_ref()) else { return out.line(run) };
    let (is_on_cpu, cache) = (experts::is_on_cpu(out, route, cpu, "expert"), experts::cache(out));
    let first_sums = Vec::from_iter(experts::first_sums(matmul, cpu).iter().map(usize::to_string)).join(", ");
    out.include("cpu_sums.cuh");
    out.line(format!("if ({is_on_cpu}) {{\nconst int first_sums[] = {{{first_sums}}};"));
    out.line(format!("load_cpu_sums<{}>({cache}, gemm, picks, tokens, first_sums);", cpu.pick_sums));
    out.line(format!("}} else {{\n{run}\n}}"));
}

/// A warp takes a few tokens at a time across all the block's columns, and stores only after all their loads.
fn write_epilogue(out: &mut KernelBuilder, GemmPart { matmul, tiling, .. }: &GemmPart) {
    let GemmTiling { groups, block_groups, epilogue_tokens: batch, run, .. } = *tiling;
    let (fusion, warps, (within, bound)) = (&matmul.epilogue.fusion, out.launch.warps(), &matmul.within);
    let tile_sum = format!("gemm.total(own * {} + GROUP_TILE, token, lane)", matmul.tiles.len());
    let writer = FusionWriter::new(&matmul.epilogue, Holes { tile_sum: &tile_sum, run, ..Holes::default() });
    let each = block_groups * TILE_ROWS / WARP;
    let (row, first_group) = match &matmul.route {
        None => ("first_row + token".into(), earlier_heads(matmul, groups)),
        Some(Route { chosen, .. }) => {
            (format!("own_picks[i / {each}] / {chosen}"), format!("own_picks[i / {each}] % {chosen} * {groups} + "))
        }
    };
    let is_whole = groups.is_multiple_of(block_groups) && within.max_value() < *bound as i64;
    let exists = if is_whole { "true".into() } else { format!("tile < {groups} && {} < {bound}", plain(within)) };
    let locate = format!(
        "const int own = result_group<{run}>(i % {each}), tile = block * {block_groups} + own;\n\
         const int row = {row};\nint group = {first_group}tile, lane = result_lane<{run}>(i);"
    );
    out.line(format!("FOR_TOKEN_BATCHES(first, tokens, {}) {{", batch * warps));
    for (number, store) in fusion.stores.iter().enumerate() {
        out.line(format!("{} result{number}[{}];", scalar_type(fusion.exprs.get(store.value).dtype), batch * each));
    }
    if matmul.route.is_some() {
        out.line(format!("u32 own_picks[{batch}];\nFOR_ITEMS({batch}) {{"));
        out.line(format!("own_picks[i] = picks[lesser(first + i * {warps}, tokens - 1)];\n}}"));
    }
    writer.declare_runs(out);
    let each_result = format!("FOR_ITEMS({}) {{", batch * each);
    out.line(format!("{each_result}\nconst int token = lesser(first + i / {each} * {warps}, tokens - 1);\n{locate}"));
    out.line(format!("if (!({exists})) group = 0, lane = i % {run};"));
    writer.write_levels(out, ..);
    for (number, store) in fusion.stores.iter().enumerate() {
        out.line(format!("result{number}[i] = {};", writer.name(store.value)));
    }
    out.line(format!("}}\n{each_result}\nconst int token = first + i / {each} * {warps};"));
    out.line(format!("if (token >= tokens) break;\n{locate}\nif (!({exists})) continue;"));
    for (number, store) in fusion.stores.iter().enumerate() {
        writer.write_store_of_run(out, store, &format!("result{number}[i]"));
    }
    out.line("}\n}");
}
