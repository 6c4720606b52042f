//! `sinter inspect`.

use sinter_engine::{EngineOptions, Speculation, size};
use sinter_gpu::{Assumed, Machine};
use sinter_progress::Progress;
use sinter_tools::reports::inspect::{Plan, as_json, tables};
use sinter_weights::Model;

use crate::flags::{self, BatchFlags};
use crate::serving::ServingFlags;
use crate::{Result, terminal};

/// The architecture and multiprocessors that --vram stands for. They change only the working memory, and little.
const DESCRIBED_GPU: (u32, usize) = (120, 170);
/// The drafts of a projected round, unless --speculate gives their number.
const USUAL_DRAFTS: usize = 3;

#[derive(clap::Args)]
#[command(next_help_heading = "Report")]
pub struct Flags {
    /// Plan for a GPU with this much free memory, as in 32GiB, or for several, as in 24GiB,16GiB [default: this
    /// machine's]
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = flags::size)]
    vram: Vec<u64>,
    /// Plan for this much available host memory [default: this machine's]
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    ram: Option<u64>,
    /// Project the speed for a PCIe link no faster than this, as in 25GB/s
    #[arg(long, value_name = "RATE", value_parser = flags::rate, conflicts_with = "vram")]
    pcie_limit: Option<u64>,
    /// Also read every weight, and check its values and any checksums
    #[arg(long)]
    verify: bool,
    /// Print one JSON object instead of tables
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    serving: ServingFlags,
    #[command(flatten)]
    batch: BatchFlags,
}

/// Returns false if the model cannot run.
pub fn run(flags: Flags) -> Result<bool> {
    let source = flags.serving.model.source()?;
    let model = flags.serving.bind(&source)?;
    if flags.verify {
        model.verify()?;
    }
    let options = flags.serving.options(flags.batch.max_running_requests);
    let plan = plan(
        &flags.serving.drafts().apply(model.clone(), &flags.serving.model.definitions, &source)?,
        options,
        &flags,
    )?;
    terminal::result(if flags.json { as_json(&model, &plan).to_string() } else { tables(&model, &plan) })?;
    Ok(plan.1.inspect_err(|refusal| terminal::note(format_args!("error: {refusal}"))).is_ok())
}

fn plan(model: &Model, mut options: EngineOptions, flags: &Flags) -> Result<Plan> {
    let _planning = Progress::waiting("planning");
    let host_bytes = flags.ram.or_else(sinter_engine::available_host_bytes);
    let host = host_bytes.map_or(String::new(), |bytes| format!(", and {} of host memory", size(bytes)));
    if options.gpus.is_empty() && flags.vram.len() > 1 {
        options.gpus.extend(0..flags.vram.len());
    }
    let mut machines =
        if flags.vram.is_empty() { sinter_backend::machines_for(&options)? } else { described(&flags.vram, &options)? };
    let lacks_link = "--pcie-limit needs a GPU with offloaded experts";
    if machines.is_empty() {
        let plan = (format!("the CPU{host}"), sinter_cpu::plan_for_cpu(model, &options, host_bytes), None);
        return if flags.pcie_limit.is_some() { Err(lacks_link.into()) } else { Ok(plan) };
    }
    machines[0].host_bytes = host_bytes;
    let is_new = |&stage: &usize| stage == 0 || !options.gpus[..stage].contains(&options.gpus[stage]);
    let cards = (0..machines.len()).filter(is_new).map(|stage| &machines[stage]);
    let cards = Vec::from_iter(cards.map(|card| format!("{} with {} free", card.name, size(card.device_bytes))));
    let drafts = if let Speculation::Depth(depth) = flags.serving.drafts().mode { depth } else { USUAL_DRAFTS };
    let assumed = Assumed { drafts, max_link: flags.pcie_limit.map(|rate| rate as f64) };
    let planned = match flags.vram.is_empty() {
        true => sinter_backend::plan_and_project(model, &options, &machines, assumed),
        false => sinter_gpu::plan_for_gpus(model, &options, &machines).map(|plan| (plan, None)),
    };
    let (projection, plan) = (planned.as_ref().ok().and_then(|own| own.1), planned.map(|own| own.0));
    if plan.is_ok() && flags.pcie_limit.is_some() && projection.is_none_or(|own| own.link.is_none()) {
        return Err(lacks_link.into());
    }
    Ok((cards.join(", ") + &host, plan, projection))
}

/// A machine for each stage. One size stands for every GPU, and several are by index.
fn described(sizes: &[u64], options: &EngineOptions) -> Result<Vec<Machine>> {
    let (sm, multiprocessors) = (options.older_sm.unwrap_or(DESCRIBED_GPU.0), DESCRIBED_GPU.1);
    let machine = |stage| {
        let gpu = options.gpus.get(stage).copied().filter(|_| sizes.len() > 1).unwrap_or(0);
        let &device_bytes = sizes.get(gpu).ok_or(format!("--vram has no size for GPU {gpu}"))?;
        Ok(Machine { name: "a GPU".into(), sm, multiprocessors, device_bytes, host_bytes: None, is_integrated: false })
    };
    (0..options.gpus.len().max(1)).map(machine).collect()
}
