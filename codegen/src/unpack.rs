//! Writes a function that reads one weight of a packed matrix, with `unpack.cuh`.

use sinter_quant::{CodeOrder, Field, Layout, Section};

use crate::format::{inner_weight, times_outer, value};
use crate::writer::Writer;

/// Returns the name of a function of the matrix's address, a row and a column.
pub(crate) fn define(writer: &mut Writer, layout: &Layout) -> String {
    let mut values = vec![String::new(); layout.planes.len()];
    if let (Some(order), codes) = (layout.code_order, &layout.planes[0]) {
        let stored = match order {
            CodeOrder::Paired => format!("paired_code<{}>()", codes.elem.bits()),
            CodeOrder::Scattered => "scattered_code()".into(),
            CodeOrder::Consecutive => "consecutive_code()".into(),
        };
        values[0] = value(writer, codes, &format!("(at.{stored} ^ {:#X}u)", codes.elem.code_bias()), "col");
    }
    for &Section { is_shared, offset, groups, entry_bits, ref fields } in &layout.sections {
        for &Field { plane, first_bit, stride_bits, count } in fields {
            let (part, bits) = (if is_shared { "shared" } else { "own" }, layout.planes[plane].elem.bits());
            let sizes = format!("{groups}, {entry_bits}, {first_bit}, {stride_bits}, {count}, {bits}");
            let element = format!("at.field<{sizes}>(at.{part} + {offset})");
            values[plane] = value(writer, &layout.planes[plane], &element, "col");
        }
    }
    let text = format!(
        "static DEVICE float weight(const u8* matrix, int row, int col) {{\n\
         const PackedWeight<{}, {}, {}> at(matrix, row, col);\nreturn ({}){};\n}}\n",
        layout.tile_bytes(),
        layout.own_bytes,
        layout.record_bytes,
        inner_weight(layout, &values),
        times_outer(layout),
    );
    format!("{}::weight", writer.define("Unpacked", text))
}
