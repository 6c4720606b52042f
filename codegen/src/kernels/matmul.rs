//! What the GEMV and GEMM families share.

use sinter_lowering::Index;
use sinter_lowering::schedule::Matmul;

use super::builder::KernelBuilder;
use crate::format;
use crate::writer::constants;

/// Defines the `Shape` of a matmul's skeleton, with the decoder of its weights as `Format`.
pub(super) fn define_shape(out: &mut KernelBuilder, matmul: &Matmul, sizes: &[(&str, usize)]) -> String {
    let scales_sums = sizes.contains(&("SCALES_SUMS", 1));
    let format = format::define(&mut out.writer, &matmul.layout, scales_sums);
    out.writer.define("Shape", format!("using Format = {format};\n{}", constants(sizes)))
}

/// The address of the matrix of one of a matmul's tiles. A routed one needs `expert` to be defined.
pub(super) fn matrix_of(out: &mut KernelBuilder, matmul: &Matmul, tile: usize) -> String {
    let matrix = matmul.tiles[tile].matrix;
    let Some(route) = &matmul.route else { return out.arg(out.bindings.matrices[&matrix], "const u8*", "matrix") };
    let offset = route.matrices[&matrix].start;
    if route.is_cached {
        format!("{}[expert] + {offset}", out.arg(route.bank, "const u8* const*", "experts"))
    } else {
        format!("{} + (u64)expert * {} + {offset}", out.arg(route.bank, "const u8*", "experts"), route.expert_bytes)
    }
}

/// An index that depends on loop variables alone.
pub(super) fn plain(index: &Index) -> String {
    index.render(&|_| unreachable!("lowering lets no tile depend on a value"))
}
