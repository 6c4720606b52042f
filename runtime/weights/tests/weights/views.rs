//! Matrices that are some rows of each head of a stored one.

use sinter_checkpoint::SmallFiles;
use sinter_ir::{Elem, MatrixId};
use sinter_weights::{Model, ModelOptions};
use tempfile::TempDir;

use crate::fixture::*;

/// Each of 2 heads has 192 stored rows of 256 columns, so the second starts in the middle of a block of scales.
const MAIN: &str = r#""x": Let("reshape(cos(float(iota(128) * token)), [2, 64])"),
    "a": GroupedLinear(x: "x", at: "w", out: "[256]", stored_rows: "192", transposed: true),
    "b": GroupedLinear(x: "a", at: "w", out: "[128]", stored_rows: "192", first_row: "64"),
    "whole": Linear(x: "flat(b)", at: "w", out: "[384]")"#;

fn assert_views_match(model: &Model, rounding: f32) {
    let [transposed, sliced, whole] = [0, 1, 2].map(|id| weights(model, id, 0));
    for (at, &expected) in whole.iter().enumerate() {
        let (head, row, col) = (at / 256 / 192, at / 256 % 192, at % 256);
        let (found, rounding) = match row.checked_sub(64) {
            None => (transposed[(head * 256 + col) * 64 + row], rounding),
            Some(row) => (sliced[(head * 128 + row) * 256 + col], 0.0),
        };
        assert!((found - expected).abs() <= rounding * expected.abs(), "head {head}, row {row}, column {col}");
    }
}

#[test]
fn views_have_the_stored_weights_and_keep_their_scheme_where_kernels_can_read_it() {
    let ramp = Vec::from_iter((1..400).map(|at| at as f32 / 97.0));
    let codes = tensor("w.weight", "F8_E4M3", &[384, 256], &Vec::from_iter(0..=0x7e));
    let e4m3 = Elem::named("e4m3").unwrap();
    for (tensors, elem, rounding) in [
        (vec![bf16s("w.weight", &[384, 256], &ramp)], Elem::BF16, 0.0),
        (vec![codes.clone(), floats("w.weight_scale", &[], &ramp)], e4m3, 0.0),
        (vec![codes.clone(), floats("w.weight_scale_inv", &[3, 2], &ramp)], e4m3, 0.0),
        (vec![codes.clone(), floats("w.weight_scale", &[384, 1], &ramp)], Elem::BF16, 1.0 / 256.0),
    ] {
        let (fixture, out) = (Fixture::new(MAIN, &tensors), TempDir::new().unwrap());
        let model = fixture.open();
        assert_eq!(model.weights.format(MatrixId(0)).planes[0].elem, elem);
        assert_views_match(&model, rounding);
        model.write_prepared(&SmallFiles::Folder(fixture.dir.path().into()), out.path(), 1 << 20).unwrap();
        assert_views_match(&Model::open(out.path(), &fixture.options).unwrap(), rounding);
        let dummy = ModelOptions { dummy_weight: true, ..fixture.options.clone() };
        assert_views_match(&Model::open(fixture.dir.path(), &dummy).unwrap(), rounding);
    }
}

#[test]
fn a_view_beyond_the_stored_rows_is_refused() {
    let tensors = [bf16s("w.weight", &[384, 256], &[1.0])];
    Fixture::new(&MAIN.replace(r#"first_row: "64""#, r#"first_row: "65""#), &tensors)
        .assert_refused(&["stored_rows", "193"]);
    Fixture::new(&MAIN.replace("192", "200"), &tensors).assert_refused(&["\"w\"", "[400, 256]"]);
}
