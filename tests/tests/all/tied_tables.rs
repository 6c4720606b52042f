//! A table that a matmul reads too, as a tied embedding is.

use sinter_codegen::{CompileOptions, Static};
use sinter_ir::{Format, Matrix};
use sinter_tools::{CheckOptions, check};
use sinter_weights::Model;

use crate::check::{devices, executor};

/// Between them, they have every order of codes, codes in pieces, a grid, shared sections and both kinds of outer factor.
const SCHEMES: [&str; 8] =
    ["plain", "ggml/f32", "nvfp4", "fp8_channel", "ggml/q8_0", "ggml/q3_k", "ggml/iq4_xs", "ggml/iq3_s"];

#[test]
fn it_is_held_once_and_its_rows_are_those_of_the_interpreter() {
    let nodes = String::from_iter((0..SCHEMES.len()).map(|at| {
        format!(
            r#""row{at}": Gather(index: "token", at: "m{at}", table: "[40, 512]"),
            "y{at}": Linear(x: "row0", at: "m{at}", out: "[40]"),"#
        )
    }));
    let outputs = Vec::from_iter((0..SCHEMES.len()).map(|at| format!("row{at}, y{at}"))).join(", ");
    let ron = format!(r#"Model(version: 1, main: {{ {nodes} "logits": Let("concat([{outputs}])") }})"#);
    let choose = |matrix: &Matrix, formats: &[Format]| {
        let scheme = SCHEMES[matrix.name[1..].parse::<usize>().unwrap()];
        formats.iter().position(|format| format.scheme == scheme).unwrap()
    };
    let model = Model::standalone_text(&ron, 0, choose).unwrap();
    let sizes = CompileOptions { multiprocessors: 4, chunk_tokens: 8, context_tokens: 8, ..Default::default() };
    let statics = sinter_codegen::compile(&model.graph, &*model.weights, &sizes).unwrap().statics;
    assert!(statics.len() == SCHEMES.len() && statics.iter().all(|own| matches!(own, Static::Packed(..))));
    for device in devices() {
        let executor = &mut *executor(&model, device).unwrap();
        let report = check(&model.graph, &*model.weights, executor, &CheckOptions::default()).unwrap();
        assert!(report.passed(), "on {device:?}:\n{report}");
    }
}
