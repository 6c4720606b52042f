//! `sinter bench`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sinter_engine::{EngineOptions, IMAGE_ENTRIES, MoeStrategy, RoutingTrace, Speculation};
use sinter_progress::Progress;
use sinter_tools::reports::bench::{
    agent_figures, as_json, as_table, replayed, rounds, sweep_json, sweep_table, trace_figures, with_pcie_limit,
};
use sinter_tools::reports::perfetto;
use sinter_tools::{BenchReport, Column};

use crate::flags::{BatchFlags, EngineFlags, MAX_TOKENS, ModelFlags, count, one_of, rate};
use crate::images::ImageFlags;
use crate::speculation::SpeculationFlags;
use crate::{Result, cpu_kernels, freetoken, images, terminal};

const COLUMNS: &[(&str, Column)] = &[
    ("decode", Column::Decode),
    ("decode-8k", Column::DecodeLong),
    ("streams", Column::DecodeStreams),
    ("prefill", Column::Prefill),
    ("ttft", Column::FirstToken),
    ("pause", Column::Pause),
];

#[derive(clap::Args)]
#[command(next_help_heading = "Measuring")]
pub struct Flags {
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    /// What to measure, separated by commas [default: all but pause, or nothing beside --profile]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = one_of(COLUMNS))]
    columns: Vec<Column>,
    /// Also time each of these counts of streams, which are at most --max-running-requests
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = count(2, 64))]
    #[arg(conflicts_with_all = ["context_sweep", "routing_trace", "image"])]
    streams: Vec<usize>,
    /// Each figure is the median of this many runs
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count(1, 1000))]
    runs: usize,
    /// Print the time of each kernel, in prefill and in decoding after a prompt of each of these lengths
    #[arg(long, value_name = "TOKENS", num_args = 0..=1, default_missing_value = "128", value_delimiter = ',')]
    #[arg(value_parser = count(1, MAX_TOKENS))]
    profile: Vec<usize>,
    /// Also write the profile as a trace that Perfetto opens
    #[arg(long, value_name = "FILE.json", requires = "profile")]
    profile_trace: Option<PathBuf>,
    /// Fill the whole context with one sequence, and time prefill and decoding each time that its length doubles
    #[arg(long, conflicts_with_all = ["columns", "routing_trace"])]
    context_sweep: bool,
    /// Choose experts by this trace (uint16; tokens, layers, top-k), and report how the expert cache fares
    #[arg(long, value_name = "FILE.npy", conflicts_with = "columns")]
    routing_trace: Option<PathBuf>,
    /// Instead, time this many agents together as they replay the trace, for each of these counts
    #[arg(long, value_name = "N", value_delimiter = ',', requires = "routing_trace", value_parser = count(1, 8))]
    #[arg(conflicts_with = "runs")]
    agents: Vec<usize>,
    /// Time the vision tower, which is otherwise left out, on an image of this size
    #[arg(long, value_name = "WIDTHxHEIGHT", value_parser = images::image_size)]
    #[arg(conflicts_with_all = ["profile", "context_sweep", "routing_trace"])]
    image: Option<[usize; 2]>,
    /// Instead, time the CPU's kernel for each of the model's schemes, beside merely reading the same memory
    #[arg(long, conflicts_with_all = ["columns", "runs", "profile", "context_sweep", "routing_trace", "image", "speculate"])]
    cpu_kernels: bool,
    /// With --speculate N, which times rounds: the tokens that a round is taken to give [default: 1]
    #[arg(long, value_name = "TOKENS")]
    assumed_tokens: Option<f64>,
    /// Emulate a slower link: offloaded experts cross PCIe no faster than this, as in 25GB/s
    #[arg(long, value_name = "RATE", value_parser = rate, conflicts_with_all = ["profile", "image"])]
    pcie_limit: Option<u64>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    batch: BatchFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
    #[command(flatten)]
    images: ImageFlags,
}

pub fn run(flags: Flags) -> Result<()> {
    // FreeToken's `bench bw` reads as the name of a model.
    if flags.model.first() == "bw" && !Path::new("bw").exists() {
        return Err(freetoken::remedy_for("bw").unwrap_or_default().into());
    }
    let routing_trace = flags.routing_trace.as_deref().map(RoutingTrace::read).transpose()?.map(Arc::new);
    let drafts = flags.speculation.or(Speculation::Off);
    let most_streams = flags.streams.iter().copied().max();
    let sequences = flags.batch.max_running_requests.or(most_streams).unwrap_or(EngineOptions::default().sequences);
    if most_streams.is_some() && matches!(drafts.mode, Speculation::Depth(_)) {
        return Err("--speculate N times the rounds of one stream, so it cannot go with --streams".into());
    }
    let options = EngineOptions { routing_trace, sequences, ..flags.engine.options() };
    let options = flags.images.options(drafts.options(options));
    let entries = if flags.image.is_some() { &IMAGE_ENTRIES[..] } else { &[] };
    let opened = drafts.open(&flags.model.definitions, &flags.model.source()?, entries)?;
    if flags.cpu_kernels {
        return cpu_kernels::run(&opened, &options, flags.json);
    }
    let mut executor = sinter_backend::load(&opened, &options)?;
    flags.pcie_limit.map(|rate| executor.limit_link(rate as f64)).transpose()?;
    let print = |report| terminal::result(with_pcie_limit(report, flags.pcie_limit));
    let _measuring = Progress::waiting("measuring");
    if let Some(size) = flags.image {
        images::bench(executor.as_mut(), size, flags.runs, flags.json)?;
        if flags.columns.is_empty() {
            return Ok(());
        }
    }
    if let Speculation::Depth(depth) = drafts.mode {
        if !flags.profile.is_empty() {
            terminal::note(sinter_tools::profile_round(executor.as_mut(), depth)?);
        }
        let report = rounds(executor.as_mut(), &options, (depth, flags.assumed_tokens), flags.runs, flags.json)?;
        return Ok(print(report)?);
    }
    let mut profiles = Vec::new();
    for &prompt_tokens in &flags.profile {
        let profile = sinter_tools::profile(executor.as_mut(), prompt_tokens)?;
        if flags.json {
            terminal::note(&profile)
        } else {
            terminal::result(&profile)?
        }
        profiles.push(profile);
    }
    if let Some(path) = &flags.profile_trace {
        std::fs::write(path, perfetto::trace(&profiles).to_string())
            .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    if flags.context_sweep {
        let rates = sinter_tools::sweep_context(executor.as_mut())?;
        return Ok(print(if flags.json { sweep_json(&rates) } else { sweep_table(&rates) })?);
    } else if !profiles.is_empty()
        && flags.columns.is_empty()
        && flags.streams.is_empty()
        && !flags.json
        && flags.routing_trace.is_none()
    {
        return Ok(());
    }
    let model = flags.model.name();
    let strategy = match options.moe_strategy {
        _ if executor.expert_counts()?.is_none() => "fused",
        MoeStrategy::Hybrid => "hybrid",
        MoeStrategy::Cpu => "cpu",
        _ => "offload",
    };
    if let Some(trace) = &options.routing_trace {
        let figures = match flags.agents.is_empty() {
            true => trace_figures(&sinter_tools::bench_trace(executor.as_mut(), trace.tokens(), flags.runs)?),
            false => agent_figures(executor.as_mut(), trace.tokens(), &flags.agents)?,
        };
        let shares = executor.expert_counts()?.is_some_and(|counts| counts.cpu_misses > 0);
        let strategy = if shares && strategy == "offload" { "hybrid" } else { strategy };
        return Ok(print(replayed(&model, strategy, figures, flags.json))?);
    }
    let is_wanted = |column: &Column| flags.columns.is_empty() || flags.columns.contains(column);
    let mut columns: Vec<Column> = Column::ALL.into_iter().filter(is_wanted).collect();
    let is_new = |&&streams: &&usize| streams != sequences || !is_wanted(&Column::DecodeStreams);
    columns.extend(flags.streams.iter().filter(is_new).map(|&streams| Column::FewerStreams(streams)));
    columns.extend(flags.columns.contains(&Column::Pause).then_some(Column::Pause));
    let mut distinct_experts = None;
    if columns.contains(&Column::DecodeStreams) || most_streams.is_some() {
        distinct_experts = sinter_tools::distinct_experts(executor.as_mut(), &opened.graph)?;
    }
    let report = BenchReport { distinct_experts, ..sinter_tools::bench(executor, &columns, flags.runs)? };
    Ok(print(if flags.json { as_json(&model, strategy, &report) } else { as_table(&model, strategy, &report) })?)
}
