//! `sinter compile`.

use std::path::{Path, PathBuf};

use sinter_codegen::{CompileOptions, HEADERS, Program, Tuning};
use sinter_device::{Cubin, Nvrtc};
use sinter_engine::{MAX_SEQUENCES, MoeStrategy, Speculation, TableBackend};
use sinter_progress::Progress;

use crate::flags::{ModelFlags, PlanFlags, count, one_of};
use crate::images::TowerFlags;
use crate::speculation::SpeculationFlags;
use crate::{Result, terminal};

#[derive(Clone, Copy)]
struct Target {
    sm: u32,
    multiprocessors: usize,
}

/// The targets have the multiprocessors of an RTX 3080, an RTX 4090, an H100 and an RTX 5090.
const TARGETS: &[(&str, Target)] = &[
    ("sm_86", Target { sm: 86, multiprocessors: 68 }),
    ("sm_89", Target { sm: 89, multiprocessors: 128 }),
    ("sm_90", Target { sm: 90, multiprocessors: 132 }),
    ("sm_120", Target { sm: 120, multiprocessors: 170 }),
];
const DEFAULT_CHUNK_TOKENS: usize = 4096;
const DEFAULT_CONTEXT_TOKENS: usize = 65536;

#[derive(clap::Args)]
#[command(next_help_heading = "Compiling")]
pub struct Flags {
    /// The GPU architecture
    #[arg(long, value_name = "SM", value_parser = one_of(TARGETS))]
    target: Target,
    /// Write the graph, the plans after each pass, the schedule and each kernel's source here
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
    /// Plan for a card with this many [default: a typical card of the target]
    #[arg(long, value_name = "N", value_parser = count(1, 1024))]
    multiprocessors: Option<usize>,
    /// Stop at the source text, which needs no NVRTC
    #[arg(long)]
    source_only: bool,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    tower: TowerFlags,
    #[command(flatten)]
    plan: PlanFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
}

/// Returns false if a kernel spills.
pub fn run(flags: Flags) -> Result<bool> {
    let drafts = flags.speculation.or(Speculation::Off);
    let (model, plan) =
        (drafts.open(&flags.model.definitions, &flags.model.source()?, flags.tower.entries())?, flags.plan);
    let trained_tokens = model.context_tokens.unwrap_or(usize::MAX).max(1);
    let context_tokens = plan.max_context.unwrap_or(DEFAULT_CONTEXT_TOKENS.min(trained_tokens));
    model.check_context(context_tokens)?;
    let chunk_tokens = plan.prefill_chunk.unwrap_or(DEFAULT_CHUNK_TOKENS).min(context_tokens);
    let has_head = model.graph.entry(sinter_ir::DRAFT_ENTRY).is_some();
    let (chunk_tokens, draft_rows) = sinter_engine::row_limits(MAX_SEQUENCES, chunk_tokens, has_head);
    let offload_experts = !matches!(plan.moe_strategy, MoeStrategy::Auto | MoeStrategy::Fused);
    let options = CompileOptions {
        sm: flags.target.sm,
        multiprocessors: flags.multiprocessors.unwrap_or(flags.target.multiprocessors),
        chunk_tokens,
        draft_rows,
        context_tokens,
        entry_rows: Vec::new(),
        long_chunk_tokens: None,
        short_chunk_tokens: sinter_gpu::short_chunk_tokens(&model.graph, chunk_tokens).filter(|_| !offload_experts),
        wide_rows: Some(MAX_SEQUENCES),
        offload_experts,
        cpu_experts: plan.moe_strategy.uses_cpu(),
        stage_tables: plan.ple_backend == TableBackend::Disk,
        fp8_kv_cache: plan.kv_cache_dtype,
        replay_routing: false,
        cut_layers: false,
        disabled_passes: plan.no_pass,
        persistent: plan.persistent_kernel.0,
        tuning: Tuning::default(),
    };
    let planning = Progress::waiting("planning");
    let program = sinter_codegen::compile(&model.graph, model.weights.as_ref(), &options)?;
    program.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    if let Some(folder) = &flags.dump {
        dump(&program, &sinter_codegen::dumps(&model.graph, model.weights.as_ref(), &options)?, folder)?;
    }
    drop(planning);
    let mut cubins = Vec::new();
    if !flags.source_only {
        let sources = sinter_gpu::kernel_sources(&program);
        cubins = Nvrtc::find_or_install(flags.target.sm)?.compile(HEADERS, &sources, flags.target.sm)?;
        let table = resources(&program, &cubins);
        flags.dump.iter().try_for_each(|folder| write(folder, "resources.txt", &table))?;
        terminal::result(table)?;
    }
    let bytes: u64 = program.single.launches.iter().map(|launch| launch.traffic.bytes(0)).sum();
    terminal::result(format!("kernels: {} for sm_{}", program.kernels.len(), flags.target.sm))?;
    terminal::result(format!("launches per decode step: {}", program.single.launches.len()))?;
    terminal::result(format!("launches per batched decode step: {}", program.batch.launches.len()))?;
    terminal::result(format!(
        "launches per prefill step: {}",
        program.prefill.launches.len() + program.head.launches.len()
    ))?;
    if let Some((drafting, verifying)) = program.drafting.as_ref().zip(program.verifying.as_ref()) {
        let [draft, verify] = [&drafting.single, verifying].map(|launch_list| launch_list.launches.len());
        terminal::result(format!("launches per draft: {draft}, and to verify: {verify}"))?;
    }
    terminal::result(format!("bytes per token: {bytes} ({:.2} GB)", bytes as f64 / 1e9))?;

    let spilling = program.kernels.iter().zip(&cubins).filter(|(_, cubin)| cubin.spill_bytes > 0);
    let spilling = spilling.map(|(kernel, cubin)| format!("{} spills {} bytes", kernel.name, cubin.spill_bytes));
    let faults: Vec<String> = spilling.collect();
    faults.iter().try_for_each(|fault| terminal::result(format!("FAILED: {fault}")))?;
    Ok(faults.is_empty())
}

fn resources(program: &Program, cubins: &[Cubin]) -> String {
    let mut table = String::from("threads  registers  spill bytes  stack bytes  shared bytes  kernel\n");
    for (kernel, Cubin { registers, spill_bytes, stack_bytes, .. }) in program.kernels.iter().zip(cubins) {
        let (threads, shared_bytes, name) = (kernel.threads, kernel.shared_bytes, &kernel.name);
        table +=
            &format!("{threads:7}  {registers:9}  {spill_bytes:11}  {stack_bytes:11}  {shared_bytes:12}  {name}\n");
    }
    table
}

fn write(folder: &Path, name: &str, text: &str) -> Result<()> {
    let path = folder.join(name);
    let written = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&path, text));
    Ok(written.map_err(|error| format!("cannot write {}: {error}", path.display()))?)
}

/// The headers go beside the kernels, so that each kernel can be compiled in that folder.
fn dump(program: &Program, plans: &[(String, String)], folder: &Path) -> Result<()> {
    let kernels = folder.join("kernels");
    plans.iter().try_for_each(|(name, text)| write(folder, name, text))?;
    write(folder, "launches.txt", &program.launch_table())?;
    HEADERS.iter().try_for_each(|(name, text)| write(&kernels, name, text))?;
    program.kernels.iter().try_for_each(|kernel| write(&kernels, &format!("{}.cu", kernel.name), &kernel.text))
}
