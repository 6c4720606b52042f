//! The kernels on packed records, with every instruction set and both widths of activations.

use std::sync::Arc;

use sinter_cpu::{Arithmetic, Isa, Prepared, RecordMatrix};
use sinter_ir::{Elem, Format, Op, Plane, Weights, parse_formula};
use sinter_quant::{Layout, Table};

use crate::fixture::{Fixture, plane, run};

/// The last tile is partial.
const ROWS: usize = 40;

fn named(name: &str, cols: usize) -> Plane {
    plane(Elem::named(name).unwrap(), 1, cols)
}

fn with_table(name: &str, width: usize, value: impl Fn(usize) -> f32) -> Plane {
    let plane = named(name, width);
    let values = (0..width << plane.elem.bits()).map(value).collect();
    Plane { table: Some(Arc::new(Table { width, values })), ..plane }
}

/// A table of so many distinct values, from 1 up in steps, whose entries have no period.
fn grid(name: &str, width: usize, values: usize, step: usize) -> Plane {
    with_table(name, width, |at| {
        (1 + (at as u32).wrapping_pow(3).wrapping_mul(0x9E37_79B9) as usize / 65_521 % values * step) as f32
    })
}

/// Each format, and whether its codes suit dot products of bytes.
fn formats() -> Vec<(Format, bool)> {
    let signs = |bits| Plane { table: Some(Arc::new(Table::signs(bits))), ..named(&format!("u{bits}"), 8) };
    let (codes, d) = (|name: &str| named(name, 1), || named("f16", 256));
    let cases = vec![
        (vec![codes("u4"), named("u6", 32), named("u6", 32), d(), d()], "d * a * q - c * b", true),
        (vec![codes("u6"), named("i8", 16), d()], "b * a * (q - 32)", true),
        (vec![codes("i8"), named("f16", 32)], "q * a", true),
        (vec![codes("e2m1"), named("e4m3", 16), named("f32", 1 << 20)], "q * a * b", true),
        (vec![codes("e2m1"), named("e8m0", 32)], "q * a", true),
        (vec![codes("u4"), named("u4", 128), named("bf16", 128)], "(q - (a + 1)) * b", true),
        (vec![codes("u3"), named("f32", 64), named("e5m2", 16), named("u2", 32)], "q * (a - 2 * b) / (c + 1)", true),
        (vec![codes("u2"), Plane { tile_cols: 32, ..with_table("u3", 1, |at| at as f32 / 3.0) }], "q * a", true),
        (vec![with_table("u4", 1, |at| at as f32 * 17.0 - 127.0), named("f16", 32)], "q * a", true),
        (vec![with_table("u4", 1, |at| (at * at % 13) as f32 / 4.0 - 1.0), named("f16", 32)], "q * a", true),
        (vec![grid("u9", 4, 8, 2), signs(8), named("u4", 32), d()], "c * (1 + 2 * b) * q * a", true),
        (vec![grid("u8", 4, 8, 9), signs(7), named("u4", 32), d()], "c * (0.5 + b) * q * a", true),
        (vec![grid("u12", 4, 5, 1), signs(8), d()], "b * q * a", true),
        (vec![grid("u3", 4, 16, 8), d()], "q * a", true),
        (vec![grid("u9", 8, 3, 21), signs(7), named("u4", 16), d()], "c * (0.5 + b) * q * a", true),
        (vec![grid("u10", 8, 4, 21), signs(8), named("u4", 16), d()], "c * (0.5 + b) * q * a", true),
        (vec![grid("u16", 8, 4, 42), d()], "q * a", true),
        (
            vec![with_table("u11", 8, |at| (at * at % 7 % 3) as f32 - 1.0), named("u1", 8), named("u3", 16), d()],
            "c * (2 * b + 1) * (q + 0.125 - a / 4)",
            true,
        ),
        (vec![with_table("u8", 8, |at| (at * at % 7 % 3) as f32 - 2.0), signs(7), d()], "b * (q + 2) * a", true),
        // Shifts that no palette holds stay an offset.
        (vec![grid("u8", 8, 3, 1), named("u1", 8), d()], "b * (q + a * 0.3)", true),
        (vec![grid("u8", 4, 9, 1), named("u1", 8), d()], "b * (q + a * 0.5)", true),
        (vec![grid("u8", 4, 8, 1), named("u1", 8), d()], "b * (q - a * 0.5)", true),
        (vec![grid("u9", 4, 9, 1), signs(8), d()], "b * q * a", false),
        (vec![grid("u9", 8, 5, 1), signs(7), d()], "b * q * a", false),
        (vec![grid("u9", 8, 2, 64), signs(7), d()], "b * q * a", false),
        (vec![grid("u13", 8, 251, 1), d()], "q * a", false),
        (vec![with_table("u4", 1, |at| (at as f32).sin()), named("f16", 64)], "q * a", false),
        (vec![with_table("u8", 1, |at| (at as f32).sin()), named("f16", 64)], "q * a", false),
        (vec![codes("u4"), named("f16", 8), named("f16", 8)], "q * a + b", false),
        (vec![codes("u4"), named("f16", 32)], "(q - 7.5) * a", false),
        (vec![codes("e4m3"), named("e8m0", 32)], "q * a", false),
        (vec![codes("bf16")], "q", false),
        (vec![codes("f16")], "q", false),
    ];
    let integers =
        (1..=8).map(|bits| (vec![codes(&format!("u{bits}")), named("bf16", 64), named("f16", 64)], "q * a + b", true));
    let format = |(planes, value, is_integer): (Vec<Plane>, &str, bool)| {
        let value_of = parse_formula(value, &["q", "a", "b", "c", "d"]).unwrap();
        (Format { scheme: format!("{value} on {:?}", planes[0].elem), planes, value: value_of }, is_integer)
    };
    cases.into_iter().chain(integers).map(format).collect()
}

fn packed(format: &Format, cols: usize) -> (Layout, Vec<u8>) {
    let mut fixture = Fixture::default();
    let (id, layout) = (fixture.matrix(None, [ROWS, cols], format.clone()), Layout::new(ROWS, cols, format).unwrap());
    let mut bytes = vec![0; layout.bytes()];
    layout.pack(&|plane, rows, out| fixture.read_plane(id, 0, plane, rows, out), &mut bytes).unwrap();
    (layout, bytes)
}

fn prepared(matrix: &RecordMatrix, x: &[f32]) -> Prepared {
    let mut input = Prepared::default();
    matrix.prepare(x, &mut input);
    input
}

fn product(matrix: &RecordMatrix, bytes: &[u8], x: &[f32]) -> Vec<f32> {
    let mut sums = vec![0.0; matrix.rows()];
    matrix.multiply(bytes, 0..matrix.tiles(), &[&prepared(matrix, x)], &mut sums);
    sums
}

fn arithmetics() -> impl Iterator<Item = Arithmetic> {
    Isa::available().into_iter().flat_map(|isa| [false, true].map(|int8| Arithmetic { isa, int8 }))
}

/// Each 16 inputs are whole multiples of a step of their own, and one of them is 127 steps, so 8 bits lose nothing.
/// Their sizes reach the largest that the dot products can meet.
fn inputs_on_the_grid(cols: usize, token: usize) -> Vec<f32> {
    let steps = |col: usize| match (col / 16 + token) % 5 {
        0 => 127,
        1 => -127,
        _ if col.is_multiple_of(16) => 127,
        _ => ((col * 89 + token * 31) % 255) as i32 - 127,
    };
    (0..cols).map(|col| steps(col) as f32 * 0.5f32.powi((col / 16 % 7) as i32)).collect()
}

#[test]
fn products_are_within_the_rounding_of_their_inputs() {
    // A partial record, and a partial block of whole spans.
    for (cols, (format, is_integer)) in
        [104, 768].into_iter().flat_map(|cols| formats().into_iter().map(move |case| (cols, case)))
    {
        let (layout, bytes) = packed(&format, cols);
        let any = Vec::from_iter((0..cols).map(|col| (col as f32).sin() * (1 + col % 23) as f32));
        for (arithmetic, (x, is_on_grid)) in arithmetics()
            .flat_map(|each| [(inputs_on_the_grid(cols, 0), true), (any.clone(), false)].map(|x| (each, x)))
        {
            let (matrix, case) =
                (RecordMatrix::new(&layout, arithmetic).expect(&format.scheme), (&format.scheme, cols, arithmetic));
            assert_eq!(
                matrix.rounds_inputs(),
                is_integer && arithmetic.int8 && arithmetic.isa.name() != "portable",
                "{case:?}"
            );
            let half_step = |col: usize| match matrix.rounds_inputs() && !is_on_grid {
                true => x.chunks(16).nth(col / 16).unwrap().iter().fold(0f32, |range, x| range.max(x.abs())) / 254.0,
                false => 0.0,
            };
            let (errors, mut weights) = (Vec::from_iter((0..cols).map(half_step)), vec![0.0; cols]);
            for (row, &found) in product(&matrix, &bytes, &x)[..ROWS].iter().enumerate() {
                layout.unpack_row(&bytes, row, &mut weights);
                let sum = |term: &dyn Fn(usize) -> f32| (0..cols).map(|col| f64::from(term(col))).sum::<f64>();
                let (expected, size) = (sum(&|col| weights[col] * x[col]), sum(&|col| (weights[col] * x[col]).abs()));
                let bound = 32.0 * f64::from(f32::EPSILON) * size + sum(&|col| weights[col].abs() * errors[col]);
                assert!((f64::from(found) - expected).abs() <= bound, "{case:?}, row {row}: {found} for {expected}");
            }
        }
    }
}

#[test]
fn a_sum_depends_neither_on_its_batch_nor_on_its_range() {
    for (format, _) in formats() {
        let (layout, bytes) = packed(&format, 768);
        for arithmetic in arithmetics() {
            let (matrix, tokens) = (RecordMatrix::new(&layout, arithmetic).unwrap(), 19);
            let inputs = Vec::from_iter((0..tokens).map(|token| prepared(&matrix, &inputs_on_the_grid(768, token))));
            let mut together = vec![0.0; tokens * 32];
            matrix.multiply(&bytes, 1..3, &Vec::from_iter(&inputs), &mut together);
            for (token, sums) in together.chunks(32).enumerate() {
                let alone = product(&matrix, &bytes, &inputs_on_the_grid(768, token));
                assert_eq!(sums, &alone[16..], "{}, {arithmetic:?}", format.scheme);
            }
        }
    }
}

#[test]
fn rounding_keeps_zeros_and_does_not_hide_inputs_that_are_not_finite() {
    let (layout, bytes) = packed(&formats()[0].0, 256);
    for arithmetic in arithmetics() {
        let matrix = RecordMatrix::new(&layout, arithmetic).unwrap();
        assert!(product(&matrix, &bytes, &[0.0; 256]).iter().all(|&sum| sum == 0.0));
        assert!(product(&matrix, &bytes, &[1e-42; 256]).iter().all(|sum| sum.abs() < 1e-30));
        for bad in [f32::NAN, f32::INFINITY] {
            let x = Vec::from_iter((0..256).map(|col| if col == 37 { bad } else { 1.0 }));
            assert!(product(&matrix, &bytes, &x).iter().all(|sum| !sum.is_finite()), "{arithmetic:?}");
        }
    }
}

#[test]
fn bf16_inputs_give_the_sums_of_their_values() {
    let (layout, bytes) = packed(&formats()[3].0, 256);
    let matrix = RecordMatrix::new(&layout, Arithmetic { isa: Isa::widest(), int8: true }).unwrap();
    let (x, mut input, mut sums) = (inputs_on_the_grid(256, 0), Prepared::default(), vec![0.0; matrix.rows()]);
    matrix.prepare_bf16(&Vec::from_iter(x.iter().flat_map(|x| ((x.to_bits() >> 16) as u16).to_le_bytes())), &mut input);
    matrix.multiply(&bytes, 0..matrix.tiles(), &[&input], &mut sums);
    assert_eq!(sums, product(&matrix, &bytes, &x));
}

#[test]
fn the_executor_rounds_inputs_only_when_asked_and_alike_in_every_chunk() {
    let mut f = Fixture::default();
    let (x, scores) = (f.input(&[512]), f.input(&[3]));
    let (route, matrix) =
        (Some(f.integer(Op::TopK { x: scores }, &[2])), f.matrix(Some(3), [200, 512], formats().remove(0).0));
    let sums = f.float(Op::Linear { x, matrix, route }, &[2, 200]);
    let (graph, tokens, isa) = (f.graph(&[sums]), f.tokens(37), Isa::widest());
    let logits =
        |int8, chunk| run(&mut f.machine_with(&graph, Arithmetic { isa, int8 }), 0, &tokens, 0, chunk).concat();
    let (exact, rounded) = (logits(false, 37), logits(true, 37));
    assert_eq!(logits(true, 1), rounded);
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
    let error = norm(&mut exact.iter().zip(&rounded).map(|(a, b)| a - b)) / norm(&mut exact.iter().copied());
    // No input is below an eighth of the largest, so none moves by more than 8 half-steps of its own size.
    assert!(error < 8.0 / 254.0 && (error > 0.0) == (isa.name() != "portable"), "{error}");
}
