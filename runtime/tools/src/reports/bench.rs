//! The results of `sinter bench`.

use serde_json::{Value, json};
use sinter_engine::{Backend, EngineError, EngineOptions};

use crate::bench::{BenchReport, Column, ContextRates, RoundReport, TraceReport, bench_agents, bench_rounds};

pub fn sweep_json(rates: &[ContextRates]) -> String {
    let entry = |&ContextRates { tokens, prefill, prefill_at_end, decode }| json!({ "tokens": tokens, "prefill": prefill, "prefill_at_end": prefill_at_end, "decode": decode });
    json!({ "context_sweep": Value::from_iter(rates.iter().map(entry)) }).to_string()
}

pub fn sweep_table(rates: &[ContextRates]) -> String {
    let line = |&ContextRates { tokens, prefill, prefill_at_end, decode }| {
        format!("\n{tokens:>9}{prefill:>15.1}{prefill_at_end:>12.1}{decode:>14.1}")
    };
    "   tokens  prefill tok/s  at its end  decode tok/s".to_owned() + &String::from_iter(rates.iter().map(line))
}

/// A figure's key in JSON, its title, its value and its unit.
pub type Figure = (String, String, Option<f64>, &'static str);

pub fn agent_figures(
    executor: &mut dyn Backend,
    trace_tokens: usize,
    counts: &[usize],
) -> Result<Vec<Figure>, EngineError> {
    let mut figures = Vec::new();
    for &agents in counts {
        let totals =
            |executor: &mut dyn Backend| executor.expert_counts().map(|all| all.map(|all| (all.hits, all.misses)));
        let (before, seconds) = (totals(executor)?, bench_agents(executor, trace_tokens, agents)?);
        let rate =
            before.zip(totals(executor)?).map(|(a, b)| 100.0 * (b.0 - a.0) as f64 / (b.0 + b.1 - a.0 - a.1) as f64);
        figures.push((format!("agents_{agents}_s"), format!("Agents, {agents} at once"), Some(seconds), "s"));
        figures.push((format!("agents_{agents}_hit_percent"), "  Hit rate".into(), rate, "%"));
    }
    Ok(figures)
}

pub fn trace_figures(report: &TraceReport) -> Vec<Figure> {
    let TraceReport { decode, turn, prefill, long_prefill } = *report;
    let on_cpu = decode.experts.map(|counts| counts.cpu_misses as f64 / decode.tokens as f64);
    let hit_rate = decode.experts.map(|counts| 100.0 * counts.hits as f64 / (counts.hits + counts.misses) as f64);
    let misses = decode.experts.map(|counts| counts.misses as f64 / decode.tokens as f64);
    let fetched = decode.experts.map(|counts| counts.missed_bytes as f64 / decode.seconds / 1e9);
    let streamed = prefill.and_then(|run| Some(run.experts?.streamed_bytes as f64 / run.seconds / 1e9));
    let runs = [Some(decode), Some(turn), prefill, long_prefill].into_iter().flatten().filter_map(|run| run.experts);
    let disk_reads = runs.map(|counts| counts.disk_reads as f64).reduce(|sum, own| sum + own);
    let turn_streamed = turn.experts.map(|counts| counts.streamed_bytes as f64 / turn.seconds / 1e9);
    let figures = [
        ("decode_trace", "Decode, 1 stream", Some(decode.tokens as f64 / decode.seconds), "tok/s"),
        ("hit_percent", "  Hit rate", hit_rate, "%"),
        ("misses_per_token", "  Misses", misses, "a token"),
        ("cpu_misses_per_token", "  Of which on the CPU", on_cpu, "a token"),
        ("decode_pcie_gb_s", "  Experts over PCIe", fetched, "GB/s"),
        ("prefill_8k", "Prefill 8K", prefill.map(|run| run.tokens as f64 / run.seconds), "tok/s"),
        ("prefill_pcie_gb_s", "  Experts over PCIe", streamed, "GB/s"),
        ("prefill_32k", "Prefill 32K", long_prefill.map(|run| run.tokens as f64 / run.seconds), "tok/s"),
        ("ttft_128_ms", "First token, 128-token turn", Some(1e3 * turn.seconds), "ms"),
        ("ttft_pcie_gb_s", "  Experts over PCIe", turn_streamed, "GB/s"),
        ("ttft_cpu_experts", "  Experts on the CPU", turn.experts.map(|counts| counts.prompt_cpu_experts as f64), ""),
        ("disk_reads", "Read from the checkpoint", disk_reads, "experts"),
    ];
    figures.map(|(key, title, figure, unit)| (key.into(), title.into(), figure, unit)).into()
}

/// Marks a report, in either form, as that of an emulated link.
pub fn with_pcie_limit(report: String, bytes_per_second: Option<u64>) -> String {
    let Some(gb_s) = bytes_per_second.map(|rate| rate as f64 / 1e9) else { return report };
    let Ok(Value::Object(mut object)) = serde_json::from_str(&report) else {
        return format!("{report}\nEmulated: experts crossed PCIe at no more than {gb_s} GB/s");
    };
    object.insert("emulated_pcie_gb_s".into(), gb_s.into());
    Value::Object(object).to_string()
}

/// The figures of a run on replayed routing.
pub fn replayed(model: &str, strategy: &str, figures: Vec<Figure>, as_json: bool) -> String {
    let mut object = json!({ "model": model, "strategy": strategy });
    let mut lines = vec![format!("{model} ({strategy}, replayed routing)")];
    for (key, title, figure, unit) in figures {
        object[key] = Value::from(figure);
        lines.extend(figure.map(|figure| table_line(&title, figure, unit)));
    }
    if as_json { object.to_string() } else { lines.join("\n") }
}

fn table_line(title: &str, figure: f64, unit: &str) -> String {
    format!("{title:<32}{figure:>10.1} {unit}").trim_end().into()
}

/// A column's key in JSON, its title and its unit.
fn names(column: Column, streams: usize) -> (String, String, &'static str) {
    match column {
        Column::Decode => ("decode_1".into(), "Decode, 1 stream".into(), "tok/s"),
        Column::DecodeLong => ("decode_1_at_8k".into(), "Decode at 8K context".into(), "tok/s"),
        Column::DecodeStreams => (format!("decode_{streams}"), format!("Decode, {streams} streams, summed"), "tok/s"),
        Column::FewerStreams(fewer) => names(Column::DecodeStreams, fewer),
        Column::Pause => ("pause_ms".into(), "Longest pause in a 30K prompt".into(), "ms"),
        Column::PromptLoss => ("prompt_loss_percent".into(), "  That prompt's loss".into(), "%"),
        Column::Prefill => ("prefill_8k".into(), "Prefill 8K".into(), "tok/s"),
        Column::FirstToken => ("ttft_128_ms".into(), "First token, 128-token prompt".into(), "ms"),
    }
}

fn distinct_experts(report: &BenchReport, streams: usize) -> Option<f64> {
    report.distinct_experts.as_ref()?.get(streams - 1).copied()
}

pub fn as_json(model: &str, strategy: &str, report: &BenchReport) -> String {
    let mut object = json!({ "model": model, "strategy": strategy });
    for &(column, figure) in &report.columns {
        object[names(column, report.streams).0] = json!(figure);
        if let Column::FewerStreams(streams) = column {
            object[format!("distinct_experts_{streams}")] = json!(distinct_experts(report, streams));
        }
    }
    object["distinct_experts"] = json!(distinct_experts(report, report.streams));
    object["bytes_per_token"] = json!(report.bytes_per_token);
    object["bandwidth_gb_s"] = json!(report.bandwidth_bytes_per_second / 1e9);
    object["bandwidth_share"] = json!(report.bandwidth_share());
    object.to_string()
}

pub fn as_table(model: &str, strategy: &str, report: &BenchReport) -> String {
    let mut lines = vec![format!("{model} ({strategy})")];
    let mut line = |title: &str, figure: f64, unit: &str| lines.push(table_line(title, figure, unit));
    for &(column, figure) in &report.columns {
        let (_, title, unit) = names(column, report.streams);
        figure.into_iter().for_each(|figure| line(&title, figure, unit));
        if let Column::FewerStreams(streams) = column {
            distinct_experts(report, streams)
                .into_iter()
                .for_each(|count| line("  Distinct experts", count, "a layer"));
        }
    }
    distinct_experts(report, report.streams)
        .into_iter()
        .for_each(|count| line("Distinct experts in a batch", count, "a layer"));
    line("Bytes per token", report.bytes_per_token as f64 / 1e6, "MB");
    line("Measured bandwidth", report.bandwidth_bytes_per_second / 1e9, "GB/s");
    line("Limit for 1 stream", report.bandwidth_bytes_per_second / report.bytes_per_token as f64, "tok/s");
    report.bandwidth_share().into_iter().for_each(|share| line("Share of bandwidth", 100.0 * share, "%"));
    lines.join("\n")
}

/// Times rounds of `depth` drafts. The rate in tokens rests on `assumed`, so it comes last, and only on request.
pub fn rounds(
    executor: &mut dyn Backend,
    options: &EngineOptions,
    (depth, assumed): (usize, Option<f64>),
    runs: usize,
    as_json: bool,
) -> Result<String, EngineError> {
    let (trace_tokens, kept) = (options.routing_trace.as_ref().map(|trace| trace.tokens()), assumed.unwrap_or(1.0));
    let RoundReport { step_seconds, round_seconds, misses_per_step, misses_per_round } =
        bench_rounds(executor, depth, kept, trace_tokens, runs)?;
    let at_assumed = format!("At an assumed {kept} tokens a round");
    let figures = [
        ("round_ms", format!("Round of {depth} drafts"), Some(1e3 * round_seconds), "ms"),
        ("step_ms", "Plain step".into(), Some(1e3 * step_seconds), "ms"),
        ("round_in_steps", "Round in plain steps".into(), Some(round_seconds / step_seconds), ""),
        ("misses_per_round", "Misses in a round".into(), misses_per_round, ""),
        ("misses_per_step", "Misses in a plain step".into(), misses_per_step, ""),
        ("tok_s_at_assumed_tokens", at_assumed, assumed.map(|tokens| tokens / round_seconds), "tok/s"),
    ];
    let (mut object, mut lines) = (json!({ "drafts": depth, "assumed_tokens": kept }), Vec::new());
    for (key, title, figure, unit) in figures {
        object[key] = Value::from(figure);
        lines.extend(figure.map(|figure| format!("{title:<36}{figure:>10.3} {unit}").trim_end().to_owned()));
    }
    Ok(if as_json { object.to_string() } else { lines.join("\n") })
}
