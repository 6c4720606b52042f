//! Keys and values in 8 bits.

use sinter_backend::load;
use sinter_engine::{Device, EngineOptions};
use sinter_ir::{Interpreter, Roundoff};
use sinter_tools::{CheckOptions, check};
use sinter_weights::Model;

use super::{in_steps, logits, machine, options};
use crate::kernels::devices;

fn attending(key: &str, value: &str) -> Model {
    let ron = format!(
        r#"Model(version: 1, main: {{
            "q": Let("reshape(float((iota(256) * 5 + token) % 9 - 4) / 8.0, [4, 64])"),
            "k": Let("reshape({key}, [2, 64])"),
            "v": Let("reshape({value}, [2, 64])"),
            "mixed": Attention(query: "q", key: "k", value: "v", scale: "0.125"),
            "logits": Let("flat(mixed)"),
        }})"#
    );
    Model::standalone_text(&ron, 0, |_, _| 0).unwrap()
}

fn narrow(device: Device) -> EngineOptions {
    EngineOptions { fp8_kv_cache: true, ..options(device) }
}

#[test]
fn what_fits_8_bits_changes_no_bit_and_takes_half_the_pages() {
    let model =
        attending("float((iota(128) * 7 + token) % 31 - 15) / 4.0", "float((iota(128) + token) % 23 - 11) / 512.0");
    for device in devices() {
        let [wide, narrow] = [options(device), narrow(device)].map(|options| {
            let pages = machine().plan(&model, &options).unwrap().device.0.into_iter().find(|part| part.0 == "pages");
            (pages.unwrap().1, logits(&mut *load(&model, &options).unwrap(), &[70, 71, 90, 91]))
        });
        assert!(wide.0 == 2 * narrow.0 && wide.1 == narrow.1);
    }
}

#[test]
fn values_round_to_the_nearest_and_stop_at_the_largest() {
    // The first token attends to itself alone, so its output is its own value.
    let model = attending(
        "float(iota(128) * token)",
        "float((iota(128) - 64) * (iota(128) - 61) * (iota(128) - 64) * (token + 1)) / 256.0",
    );
    let magnitudes =
        (0..127).map(|code: i32| (code % 8 + 8 * i32::from(code >= 8)) as f32 * 2f32.powi((code / 8).max(1) - 10));
    let nearest = |value: f32| {
        let distance = |&(code, magnitude): &(usize, f32)| ((magnitude - value.abs()).abs().to_bits(), code % 2);
        magnitudes.clone().enumerate().min_by_key(distance).unwrap().1.copysign(value)
    };
    let own = (0..128).map(|at: i32| nearest(((at - 64) * (at - 61) * (at - 64)) as f32 / 256.0)).collect::<Vec<_>>();
    for device in devices() {
        let executor = &mut *load(&model, &narrow(device)).unwrap();
        in_steps(&[1], |spans| executor.step(spans).unwrap());
        assert_eq!(executor.logits(0).unwrap()[64..192], own);
    }
    let mut interpreter = Interpreter::new(&model.graph, &*model.weights, Roundoff::NONE).unwrap().with_fp8_kv_cache(1);
    assert_eq!(interpreter.logits(&[0]).unwrap()[0][64..192], own);
}

#[test]
fn the_check_rounds_as_pages_rings_and_summaries_do() {
    let ron = r#"Model(version: 1, main: {
        "x": Gather(index: "token", at: "table", table: "[64, 256]"),
        "q, k, v": Split(x: "sin(x * 37 + float(position))", into: ["[4, 32]", "[2, 32]", "[2, 32]"]),
        "whole": Attention(query: "q", key: "k", value: "v", scale: "0.3"),
        "near": Attention(query: "q", key: "v", value: "k", scale: "0.3", window: "7"),
        "latent": Let("reshape(cos(slice(x, 0, 32) * 29), [1, 32])"),
        "summarised": Attention(query: "q", key: "latent", value: "latent", scale: "0.3", window: "5",
            summary: "latent * 0.7", block_tokens: "4"),
        "logits": Let("slice(flat(whole + near + summarised), 0, 64)"),
    })"#;
    let model = Model::standalone_text(ron, 0, |_, _| 0).unwrap();
    let sizes = CheckOptions { tokens: 40, chunk_tokens: 17, ..CheckOptions::default() };
    for device in devices() {
        let report =
            check(&model.graph, &*model.weights, &mut *load(&model, &narrow(device)).unwrap(), &sizes).unwrap();
        assert!(report.passed(), "on {device:?}:\n{report}");
    }
}
