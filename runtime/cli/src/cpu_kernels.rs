//! `sinter bench --cpu-kernels`.

use serde_json::json;
use sinter_cpu::{Arithmetic, KernelRate, measure_kernels};
use sinter_engine::EngineOptions;
use sinter_progress::Progress;
use sinter_weights::Model;

use crate::{Result, terminal};

pub fn run(model: &Model, options: &EngineOptions, as_json: bool) -> Result<()> {
    let (arithmetic, threads) = (Arithmetic::of(options)?, options.threads());
    let measuring = Progress::waiting("measuring");
    let rates = measure_kernels(&model.graph, &*model.weights, arithmetic, threads)?;
    drop(measuring);
    let activations = |rate: &KernelRate| if rate.rounds_inputs { "int8" } else { "f32" };
    if as_json {
        let kernels = Vec::from_iter(rates.iter().map(|rate| {
            json!({
                "scheme": rate.scheme, "rows": rate.rows, "cols": rate.cols, "activations": activations(rate),
                "read_gb_s": rate.read / 1e9, "tokens": KernelRate::TOKENS, "gb_s": rate.multiply.map(|rate| rate / 1e9),
            })
        }));
        return Ok(terminal::result(json!({ "threads": threads, "isa": arithmetic.isa.name(), "kernels": kernels }))?);
    }
    let [few, more] = KernelRate::TOKENS;
    let mut table = format!("GB/s of weights, on {threads} threads with {}\n", arithmetic.isa.name());
    table +=
        &format!("{:<24} {:>11} {:>6} {:>6} {few:>8} token {more:>7} tokens", "scheme", "matrix", "inputs", "read");
    for rate in &rates {
        let shape = format!("{}x{}", rate.rows, rate.cols);
        table += &format!("\n{:<24} {shape:>11} {:>6} {:>6.1}", rate.scheme, activations(rate), rate.read / 1e9);
        for multiply in rate.multiply {
            table += &format!(" {:>7.1} ({:>3.0}%)", multiply / 1e9, 100.0 * multiply / rate.read);
        }
    }
    Ok(terminal::result(table)?)
}
