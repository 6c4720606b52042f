//! The interpreter against logits recorded from transformers.

use serde_json::from_value;
use sinter_ir::{Data, Interpreter, Pin, Roundoff};
use sinter_weights::Model;

use crate::fixtures::{GOLDENS, expected_floats, expected_ids, golden_dir, golden_model, read_json, shared_goldens};

fn start(model: &Model) -> Interpreter<'_> {
    Interpreter::new(&model.graph, &*model.weights, Roundoff::NONE).unwrap()
}

/// The goldens' own measure: the relative L2 error of the logits at each position.
fn assert_close(name: &str, found: &[Vec<f32>], expected: &[f32]) {
    assert_eq!(found.concat().len(), expected.len());
    let relative_error = |(found, expected): (&Vec<f32>, &[f32])| {
        let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        (error / expected.iter().map(|x| x * x).sum::<f32>()).sqrt()
    };
    let errors = found.iter().zip(expected.chunks(found[0].len())).map(relative_error);
    let worst = errors.map(f32::abs).max_by(f32::total_cmp).unwrap();
    eprintln!("{name}: the worst position is off by {worst:.1e}");
    assert!(worst <= 1e-4, "{name}: a position is off by {worst}");
}

#[test]
fn goldens_match_on_the_prompt_and_its_continuation() {
    for name in GOLDENS.into_iter().chain(shared_goldens().iter().copied().filter(|name| name.starts_with("gguf/"))) {
        let model = golden_model(name);
        let mut interpreter = start(&model);
        let prompt = interpreter.logits(&expected_ids(name, "input_ids")).unwrap();
        assert_close(name, &prompt, &expected_floats(name, "logits"));

        let mut continued = vec![prompt.last().unwrap().clone()];
        for &token in expected_ids(name, "greedy_ids").split_last().unwrap().1 {
            continued.extend(interpreter.logits(&[token]).unwrap());
        }
        assert_close(name, &continued, &expected_floats(name, "greedy_logits"));
    }
}

#[test]
fn neither_steps_nor_skipped_rows_change_the_logits() {
    let (model, tokens) = (golden_model(GOLDENS[0]), expected_ids(GOLDENS[0], "input_ids"));
    let whole = start(&model).logits(&tokens).unwrap();
    let mut interpreter =
        Interpreter::new(&model.graph, &*model.weights, Roundoff { narrow: 0.01, wide: 1e-6 }).unwrap();
    for (index, chunk) in tokens.chunks(7).enumerate() {
        let row = chunk.len() / 2;
        let found = interpreter.step(chunk, &[], &[(model.graph.output, row)]).unwrap();
        assert_eq!(found[0].floats(), whole[index * 7 + row]);
    }
}

#[test]
fn a_pin_feeds_later_values_but_is_itself_recomputed() {
    let ron = r#"Model(version: 1, main: {
        "x": Let("flat(float(token))"), "p": Past(x: "x", taps: "2", fill: "-1"), "y": Let("flat(p)") })"#;
    let model = Model::standalone_text(ron, 0, |_, _| 0).unwrap();
    let graph = &model.graph;
    let (x, y) = (graph.values().rfind(|&value| graph.node(value).path == "x").unwrap(), graph.output);
    let mut interpreter = start(&model);
    let pin = Pin { value: x, first_row: 1, is_narrow: false, data: &Data::F32(vec![50.0]) };
    let rows = interpreter.step(&[3, 4], &[pin], &[(y, 0), (y, 1), (x, 1)]).unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.floats())), [&[-1.0, 3.0][..], &[3.0, 50.0], &[4.0]]);
    assert_eq!(interpreter.logits(&[5]).unwrap(), [[50.0, 5.0]]);
    assert!(interpreter.step(&[6], &[pin], &[]).is_err());
    assert!(interpreter.step(&[6], &[], &[(y, 1)]).is_err());
}

#[test]
#[ignore = "downloads 3 GB, and takes minutes on a small machine"]
fn trained_models_give_the_recorded_log_probabilities() {
    for name in ["smollm2.json", "granite-moe.json"] {
        let recorded = read_json(&golden_dir("real").join(name));
        let source =
            sinter_weights::find_source(recorded["repo"].as_str().unwrap(), None, None, None, &|| None).unwrap();
        let model = Model::read(&source, &Default::default()).unwrap();
        let case = &recorded["cases"][0];
        let [prompt, reply] =
            ["prompt_ids", "greedy_ids"].map(|key| from_value::<Vec<u32>>(case[key].clone()).unwrap());
        let top_ids: Vec<Vec<usize>> = from_value(case["top5_ids"].clone()).unwrap();
        let top_logprobs: Vec<Vec<f64>> = from_value(case["top5_logprobs"].clone()).unwrap();
        let logits = start(&model).logits(&[&prompt[..], &reply].concat()).unwrap();
        for (logits, (ids, expected)) in logits[prompt.len() - 1..].iter().zip(top_ids.iter().zip(top_logprobs)) {
            let log_total = logits.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln();
            for (&id, expected) in ids.iter().zip(expected) {
                let found = f64::from(logits[id]) - log_total;
                assert!((found - expected).abs() < 1e-3, "{name}: token {id} has {found}, not {expected}");
            }
        }
    }
}
