//! How a fusion reaches what lies outside the arena: rings, KV caches and tables. `at` is the `Row` of the step.

use sinter_ir::{MatrixId, ValueId};
use sinter_lowering::KvCache;
use sinter_lowering::schedule::{Arg, BoundCache, Paging, Ring, TablePlace};

use crate::arithmetic::{formula, scalar_type};
use crate::kernels::builder::KernelBuilder;
use crate::{format, unpack};

/// The template arguments and the argument that describe a ring.
fn ring(out: &mut KernelBuilder, past: ValueId) -> (String, String) {
    let Ring { state, dtype, entries, elements } = out.bindings.rings[&past];
    (format!("<{entries}, {elements}>"), out.arg(state, &format!("{}*", scalar_type(dtype)), "ring"))
}

/// An element as it was `distance` tokens ago, or `fill` before the sequence.
pub(super) fn from_ring(out: &mut KernelBuilder, past: ValueId, distance: &str, index: &str, fill: &str) -> String {
    let ((shape, ring), c_type) = (ring(out, past), scalar_type(out.bindings.rings[&past].dtype));
    format!("from_ring{shape}({ring}, at, {distance}, {index}, ({c_type}){fill})")
}

/// The address of an element of this token's entry.
pub(super) fn ring_element(out: &mut KernelBuilder, past: ValueId, index: &str) -> String {
    let (shape, ring) = ring(out, past);
    format!("ring_entry{shape}({ring}, at, 0) + ({index})")
}

/// The guard of a store, which passes only the last token of those that share an entry, and the element's address.
pub(super) fn kv_cache_element(out: &mut KernelBuilder, kv_cache: KvCache, index: &str) -> (String, String) {
    let BoundCache { state, paging, ring_entries, entry_tokens, elements, is_fp8 } = out.bindings.kv_caches[&kv_cache];
    let Paging { page_tokens, pages_per_sequence } = paging;
    if is_fp8 {
        out.include("fp8_kv_cache.cuh");
    }
    let cache = out.arg(state, if is_fp8 { "fp8*" } else { "bf16*" }, "kv_cache");
    let token = match ring_entries {
        Some(entries) => format!("ring_token<{entries}>(at.sequence, at.position)"),
        None => {
            let pages = out.arg(Arg::Pages, "const u32*", "pages");
            format!("paged_token<{page_tokens}, {pages_per_sequence}>({pages}, at.sequence, at.position)")
        }
    };
    let guard = if entry_tokens > 1 { format!("if ((at.position + 1) % {entry_tokens} == 0) ") } else { String::new() };
    (guard, format!("{cache} + (u64)({token} / {entry_tokens}) * {elements} + ({index})"))
}

/// A weight of a table. `row` counts the table's rows, or those that the host has staged for this token and `gather`.
pub(super) fn table_element(
    out: &mut KernelBuilder,
    matrix: MatrixId,
    gather: Option<ValueId>,
    row: &str,
    col: &str,
) -> String {
    out.include("decode.cuh");
    let table = &out.bindings.tables[&(matrix, gather)];
    let places = match table.place {
        TablePlace::Planes(ref places) => places,
        TablePlace::Packed(arg, ref layout) => {
            out.include("unpack.cuh");
            let (weight, matrix) = (unpack::define(&mut out.writer, layout), out.arg(arg, "const u8*", "matrix"));
            return format!("{weight}({matrix}, (int)clamp_index<i64>({row}, {}), {col})", table.rows);
        }
    };
    let planes = table.format.planes.iter().zip(places).map(|(plane, &arg)| {
        let row = match gather {
            None => format!("clamp_index<i64>({row}, {}) / {}", table.rows, plane.tile_rows),
            Some(_) => format!("row * {} + {row}", table.rows),
        };
        let start = format!("{} + (u64)({row}) * {}", out.arg(arg, "const u8*", "plane"), plane.row_bytes(table.cols));
        format::element(&mut out.writer, plane, &start, col)
    });
    let planes: Vec<String> = planes.collect();
    formula(&table.format.value, &|plane| planes[plane].clone())
}
