//! Decides which of a graph's values are stored, and which launch computes each. All its passes are listed here.
//!
//! The optional passes regroup a `Partition`, which names graph nodes and nothing else. `fuse_primitives` then turns it
//! into a `Plan`, with buffers and scalar expressions. A verifier runs after every pass.

mod commit_rings;
mod context;
mod cut_layers;
mod forecast;
mod fuse_epilogues;
mod fuse_primitives;
mod fuse_prologues;
mod fuse_tails;
mod host_index;
mod inline;
mod inline_epilogue;
mod interleave_operands;
mod merge_projections;
mod order_ops;
mod partition;
mod split_k;
mod stored;
mod views;

use sinter_ir::{DRAFT_ENTRY, Graph, Weights};

pub use host_index::HostIndex;
pub use interleave_operands::interleaved_position;
pub use partition::{Bounds, Epilogue, Matmul, Partition, SequenceOp, Wave};

use crate::analysis::head_input;
use crate::{CompileOptions, DECODE_ROWS, DEPENDENT_LAUNCH, LoweringError, MatmulKind, Phase, Plan, Storage};
use context::Context;

type Pass<Ir> = (&'static str, fn(&Context, Ir) -> Ir);

/// These run in order, after `order_ops`. `--no-pass` switches any of them off.
const PARTITION_PASSES: [Pass<Partition>; 5] = [
    ("fuse_tails", fuse_tails::fuse_tails),
    ("split_k", split_k::split_k),
    ("fuse_epilogues", fuse_epilogues::fuse_epilogues),
    ("fuse_prologues", fuse_prologues::fuse_prologues),
    ("merge_projections", merge_projections::merge_projections),
];

/// These run in order, after `fuse_primitives`. `cut_layers` comes last, since it takes all of a model's plans at once.
const PLAN_PASSES: [Pass<Plan>; 2] =
    [("commit_rings", commit_rings::commit_rings), ("interleave_operands", interleave_operands::interleave_operands)];

/// The names of the passes that can be switched off.
pub fn optional_passes() -> Vec<&'static str> {
    PARTITION_PASSES.iter().map(|pass| pass.0).chain([crate::ONE_WAVE, crate::TUNED_TILES, DEPENDENT_LAUNCH]).collect()
}

/// What a pass has made.
#[derive(Clone, Copy)]
pub enum Ir<'a> {
    Partition(&'a Partition),
    Plan(&'a Plan),
}

/// What an observer of `lower_observed` is shown after each pass.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    /// The plan that is being made, by the name of its launch list.
    pub plan: &'a str,
    pub pass: &'static str,
    /// The model's main graph, or one of its entries.
    pub graph: &'a Graph,
    pub ir: Ir<'a>,
}

impl Snapshot<'_> {
    pub fn describe(&self, weights: &dyn Weights) -> String {
        match self.ir {
            Ir::Partition(partition) => partition.describe(self.graph),
            Ir::Plan(plan) => plan.describe(self.graph, weights),
        }
    }
}

fn lower_plan(cx: &Context, name: &str, observe: &mut dyn FnMut(Snapshot)) -> Result<Plan, LoweringError> {
    let mut check = |pass, ir: Ir| {
        observe(Snapshot { plan: name, pass, graph: cx.graph, ir });
        match ir {
            Ir::Partition(partition) => partition.verify_with(cx.graph, &cx.flow),
            Ir::Plan(plan) => plan.verify(cx.graph),
        }
    };
    let mut partition = order_ops::order_ops(cx, &[]);
    check("order_ops", Ir::Partition(&partition))?;
    for (name, pass) in PARTITION_PASSES.into_iter().filter(|pass| cx.options.runs(pass.0)) {
        partition = pass(cx, partition);
        check(name, Ir::Partition(&partition))?;
    }
    let mut plan = fuse_primitives::fuse_primitives(cx, &partition);
    check("fuse_primitives", Ir::Plan(&plan))?;
    for (name, pass) in PLAN_PASSES {
        plan = pass(cx, plan);
        check(name, Ir::Plan(&plan))?;
    }
    Ok(plan)
}

/// All the plans of one model.
#[derive(Clone, Debug)]
pub struct Plans {
    pub single: Plan,
    pub batch: Plan,
    pub wide: Option<Plan>,
    pub short_prefill: Option<Plan>,
    /// Stops at the head's input, since few of a prompt's rows need logits.
    pub prefill: Plan,
    pub head: Plan,
    pub draft: Option<DraftPlans>,
    /// A prefill plan for each of the graph's other entries.
    pub entries: Vec<(String, Plan)>,
}

/// The plans of the draft head, each up to its logits.
#[derive(Clone, Debug)]
pub struct DraftPlans {
    pub single: Plan,
    pub batch: Plan,
    pub prefill: Plan,
}

pub fn lower(graph: &Graph, weights: &dyn Weights, options: &CompileOptions) -> Result<Plans, LoweringError> {
    lower_observed(graph, weights, options, &mut |_| {})
}

/// As `lower`, for dumps and tests of single passes.
pub fn lower_observed(
    graph: &Graph,
    weights: &dyn Weights,
    options: &CompileOptions,
    observe: &mut dyn FnMut(Snapshot),
) -> Result<Plans, LoweringError> {
    let known = optional_passes();
    if let Some(name) = options.disabled_passes.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(LoweringError(format!("no optional pass is called {name:?}; there are {}", known.join(", "))));
    }
    let whole = |graph: &Graph, phase| {
        let matmuls = if phase == Phase::Prefill { MatmulKind::Gemm } else { MatmulKind::Gemv };
        Bounds { phase, matmuls, given: None, root: (graph.output, Storage::F32) }
    };
    let mut plan = |name: &str, graph: &Graph, options: &CompileOptions, bounds| {
        lower_plan(&Context::new(graph, weights, options, bounds), name, observe)
    };
    let cut = head_input(graph).map_or((graph.output, Storage::F32), |value| (value, Storage::Bf16));
    let (batch, prefill) = (whole(graph, Phase::Batch), Bounds { root: cut, ..whole(graph, Phase::Prefill) });
    let skinny = |bounds| Bounds { matmuls: MatmulKind::SkinnyGemm, ..bounds };
    let head = Bounds { given: Some(cut), ..if options.head_rows() > DECODE_ROWS { skinny(batch) } else { batch } };
    let mut plans = Plans {
        single: plan("single", graph, options, whole(graph, Phase::Single))?,
        batch: plan("batch", graph, options, batch)?,
        wide: options.wide_rows.map(|_| plan("wide", graph, options, skinny(batch))).transpose()?,
        short_prefill: options
            .short_chunk_tokens
            .map(|_| plan("short prefill", graph, options, skinny(prefill)))
            .transpose()?,
        prefill: plan("prefill", graph, options, prefill)?,
        head: plan("head", graph, options, head)?,
        draft: None,
        entries: Vec::new(),
    };
    // The host stages table rows only for the main graph.
    let entry_options = &CompileOptions { stage_tables: false, ..options.clone() };
    for (name, entry) in &graph.entries {
        let mut plan = |name: &str, phase| plan(name, entry, entry_options, whole(entry, phase));
        if name == DRAFT_ENTRY {
            let (single, batch) = (plan("draft single", Phase::Single)?, plan("draft batch", Phase::Batch)?);
            plans.draft = Some(DraftPlans { single, batch, prefill: plan("draft absorb", Phase::Prefill)? });
        } else {
            plans.entries.push((name.clone(), plan(name, Phase::Prefill)?));
        }
    }
    if options.cut_layers {
        let Plans { single, batch, wide, short_prefill, prefill, .. } = &mut plans;
        let always = [("single", single), ("batch", batch), ("prefill", prefill)];
        let optional = [("wide", wide), ("short prefill", short_prefill)];
        let optional = optional.into_iter().filter_map(|(name, plan)| Some((name, plan.as_mut()?)));
        let (names, mut all): (Vec<_>, Vec<_>) = always.into_iter().chain(optional).unzip();
        cut_layers::cut_layers(graph, &mut all);
        for (name, plan) in names.into_iter().zip(all) {
            observe(Snapshot { plan: name, pass: "cut_layers", graph, ir: Ir::Plan(plan) });
            plan.verify(graph)?;
        }
    }
    Ok(plans)
}
