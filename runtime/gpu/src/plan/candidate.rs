//! One way to run the model, compiled, and the least memory that it needs.

use std::collections::HashSet;
use std::ops::Range;

use sinter_codegen::{Bank, CompileOptions, DECODE_ROWS, Program};
use sinter_cpu::Arithmetic;
use sinter_device::TRANSFER_LANES;
use sinter_engine::{Device, EngineError, EngineOptions, Limits, MoeStrategy, TableBackend, Tower, row_limits};
use sinter_ir::{DRAFT_ENTRY, Graph, Matrix, Op};
use sinter_weights::Model;

use super::Machine;
use super::needs::{Kind, Needs};
use crate::cpu_share::matrices_of;
use crate::prefill_streaming::streams;
use crate::size_classes::{bytes_of_slots, slots_within};
use crate::tower;

/// An expert of smaller matrices crosses the link in less time than a request takes to reach the CPU and return.
const MIN_SHARED_MATRIX_BYTES: u64 = 160 << 10;

/// The count of experts of each of the main graph's routed matrices, and the bytes of one expert's codes.
pub fn routed_matrices(model: &Model) -> impl Iterator<Item = (u64, u64)> {
    // The graph's list of matrices has those of its other entries too.
    let routed = model.graph.nodes.iter().filter_map(|node| match node.op {
        Op::Linear { matrix, route: Some(_), .. } => Some(matrix),
        _ => None,
    });
    routed.collect::<HashSet<_>>().into_iter().map(|id| {
        let Matrix { experts, rows, cols, .. } = *model.graph.matrix(id);
        (experts.unwrap_or(1) as u64, (rows * model.weights.format(id).planes[0].row_bytes(cols)) as u64)
    })
}

/// `auto` leaves the CPU out where it could not gain. The emulator's link is no guide to that.
fn wants_cpu(model: &Model, options: &EngineOptions) -> bool {
    let may_gain = || routed_matrices(model).any(|(_, bytes)| bytes >= MIN_SHARED_MATRIX_BYTES);
    options.moe_strategy.uses_cpu()
        || options.moe_strategy == MoeStrategy::Auto && options.device != Device::Emulator && may_gain()
}

/// The sizes that a program is compiled for, in tokens.
#[derive(Clone, Copy, PartialEq)]
pub struct Sizes {
    pub chunk: usize,
    pub long_chunk: Option<usize>,
    pub context: usize,
}

const GPU_SIZES: &[Sizes] = &[
    Sizes { chunk: 8192, long_chunk: None, context: 65536 },
    Sizes { chunk: 4096, long_chunk: None, context: 65536 },
    Sizes { chunk: 2048, long_chunk: None, context: 65536 },
    Sizes { chunk: 2048, long_chunk: None, context: 32768 },
    Sizes { chunk: 512, long_chunk: None, context: 8192 },
];
const EMULATOR_SIZES: &[Sizes] = &[Sizes { chunk: 128, long_chunk: None, context: 4096 }];
/// With more rows than this, GEMMs are faster than skinny ones.
const SHORT_CHUNK_TOKENS: usize = 256;

/// The sizes to try, in order of preference.
pub fn sizes_to_try(model: &Model, options: &EngineOptions) -> Vec<Sizes> {
    let trained = model.context_tokens.unwrap_or(usize::MAX).max(1);
    let EngineOptions { chunk_tokens, context_tokens, reserved_tokens, capacity_tokens, .. } = *options;
    let adjust = |defaults: &Sizes| {
        let default = capacity_tokens.or(reserved_tokens).unwrap_or(defaults.context).min(trained);
        let context = context_tokens.unwrap_or(default);
        Sizes { chunk: chunk_tokens.unwrap_or(defaults.chunk).min(context), long_chunk: None, context }
    };
    let defaults = if options.device == Device::Emulator { EMULATOR_SIZES } else { GPU_SIZES };
    let mut sizes: Vec<_> = defaults.iter().map(adjust).collect();
    sizes.dedup();
    sizes
}

/// The rows that give each expert `picks` on average. `None` if nothing is routed.
pub fn rows_for_picks(graph: &Graph, picks: usize) -> Option<usize> {
    let rows = graph.nodes.iter().filter_map(|node| match node.op {
        Op::Linear { matrix, route: Some(route), .. } => {
            Some(picks * graph.matrix(matrix).experts.unwrap_or(1) / graph.node(route).elements())
        }
        _ => None,
    });
    rows.min()
}

/// The most rows of a short prefill, if a program with chunks of this size gains enough by one to compile it.
pub fn short_chunk_tokens(graph: &Graph, chunk_tokens: usize) -> Option<usize> {
    // A grouped GEMV reads an expert again for every eight picks.
    let rows = rows_for_picks(graph, DECODE_ROWS).unwrap_or(usize::MAX).min(SHORT_CHUNK_TOKENS);
    (rows > DECODE_ROWS && chunk_tokens >= 4 * SHORT_CHUNK_TOKENS).then_some(rows)
}

/// The whole model, before it is shared out.
pub struct Compiled {
    program: Program,
    /// The limits, with the fewest pages that the model can run with.
    limits: Limits,
    tower: Option<Tower>,
    offload: bool,
    uses_cpu: bool,
}

/// What one GPU would run.
pub struct Candidate {
    pub program: Program,
    pub limits: Limits,
    pub needs: Needs,
    pub offload: bool,
    pub uses_cpu: bool,
    /// The stage's part of the cache that the options ask for.
    pub asked_slots: Option<usize>,
    pub layers: Range<usize>,
    /// How many of the model's banks are in earlier stages.
    pub first_bank: usize,
    pub usable_bytes: u64,
}

impl Compiled {
    pub fn new(
        model: &Model,
        options: &EngineOptions,
        machines: &[Machine],
        sizes: Sizes,
        offload: bool,
    ) -> Result<Compiled, EngineError> {
        // Any card can run the kernels that are not for sm_90.
        let machine = machines.iter().find(|machine| machine.sm != 90).unwrap_or(&machines[0]);
        let tower = Tower::of(model, options, sizes.context)?;
        let has_head = model.graph.entry(DRAFT_ENTRY).is_some();
        let (prefill_rows, draft_rows) = row_limits(options.sequences, sizes.chunk, has_head);
        let wide_rows = Some(options.sequences).filter(|&rows| rows > DECODE_ROWS);
        // The kernels for few rows fetch experts as decoding does, and a prompt would then flush the cache.
        let short_chunk_tokens = options.short_chunk_tokens.or(short_chunk_tokens(&model.graph, sizes.chunk));
        let short_chunk_tokens = short_chunk_tokens.filter(|_| !offload).map(|rows| rows.min(prefill_rows));
        let compile_options = CompileOptions {
            sm: machine.sm,
            multiprocessors: machine.multiprocessors,
            chunk_tokens: prefill_rows,
            draft_rows,
            context_tokens: sizes.context,
            entry_rows: tower.iter().flat_map(tower::entry_rows).collect(),
            long_chunk_tokens: sizes.long_chunk,
            short_chunk_tokens,
            wide_rows,
            offload_experts: offload,
            cpu_experts: false,
            stage_tables: options.table_backend == TableBackend::Disk,
            fp8_kv_cache: options.fp8_kv_cache,
            replay_routing: options.routing_trace.is_some(),
            cut_layers: machines.len() > 1,
            disabled_passes: options.disabled_passes.clone(),
            persistent: options.persistent,
            tuning: options.tuning.clone().unwrap_or_default(),
        };
        let compile = |cpu_experts| {
            let compile_options = CompileOptions { cpu_experts, ..compile_options.clone() };
            let program = sinter_codegen::compile(&model.graph, &*model.weights, &compile_options);
            let program = program.map_err(|error| EngineError(error.to_string()))?;
            for bank in program.banks.iter().filter(|_| cpu_experts) {
                matrices_of(model, bank, Arithmetic::of(options)?)?;
            }
            Ok::<_, EngineError>((program, cpu_experts))
        };
        let (program, uses_cpu) = match compile(offload && wants_cpu(model, options)) {
            Err(why) if offload && options.moe_strategy == MoeStrategy::Auto && wants_cpu(model, options) => {
                let (mut program, _) = compile(false)?;
                program.warnings.push(why.0.replace("Use --moe-strategy offload", "Every miss is fetched"));
                (program, false)
            }
            outcome => outcome?,
        };
        let paged_tokens = options.capacity_tokens.or(options.reserved_tokens).unwrap_or(0);
        let limits = Limits {
            vocabulary: model.graph.node(model.graph.output).elements(),
            sequences: options.sequences,
            chunk_tokens: sizes.long_chunk.unwrap_or(sizes.chunk),
            step_rows: prefill_rows.max(sizes.long_chunk.unwrap_or(0)),
            decode_rows: short_chunk_tokens.unwrap_or(0).max(DECODE_ROWS),
            draft_rows,
            context_tokens: sizes.context,
            page_tokens: program.page_tokens,
            pages: program.pages_per_sequence.max(paged_tokens.div_ceil(program.page_tokens)),
        };
        Ok(Compiled { program, limits, tower, offload, uses_cpu })
    }

    /// A stage for each count of layers, with no memory given to it yet.
    pub fn share_out(&self, model: &Model, options: &EngineOptions, layer_split: &[usize]) -> Vec<Candidate> {
        let (banks, mut stages) = (&self.program.banks, Vec::<Candidate>::new());
        let all_experts = experts_in(banks);
        let by_share = options.moe_cache_share.map(|share| (share * all_experts as f64).ceil() as usize);
        let by_bytes = options.moe_cache_bytes.map(|bytes| slots_within(banks, bytes));
        let asked = [options.moe_cache_slots, by_share, by_bytes].into_iter().flatten().min();
        for count in layer_split {
            let (first_layer, first_bank) =
                stages.last().map_or((0, 0), |last| (last.layers.end, last.first_bank + last.program.banks.len()));
            let layers = first_layer..first_layer + count;
            let mut program =
                if layer_split.len() == 1 { self.program.clone() } else { self.program.stage(layers.clone()) };
            self.tower.iter().for_each(|tower| tower::make_room(&mut program, tower));
            let before: usize = stages.iter().map(Candidate::experts).sum();
            let asked_slots = asked.map(|slots| {
                let slots_for = |experts: usize| slots.min(all_experts) * experts / all_experts.max(1);
                slots_for(before + experts_in(&program.banks)) - slots_for(before)
            });
            stages.push(Candidate {
                needs: Needs::new(model, options, &program, &self.limits),
                offload: self.offload && !program.banks.is_empty(),
                uses_cpu: self.uses_cpu && !program.banks.is_empty(),
                program,
                limits: self.limits,
                asked_slots,
                layers,
                first_bank,
                usable_bytes: 0,
            });
        }
        stages
    }
}

fn experts_in(banks: &[Bank]) -> usize {
    banks.iter().map(|bank| bank.experts).sum()
}

impl Candidate {
    pub fn experts(&self) -> usize {
        experts_in(&self.program.banks)
    }

    pub fn widest_bank(&self) -> usize {
        self.program.banks.iter().map(|bank| bank.experts).max().unwrap_or(0)
    }

    pub fn long_arena_bytes(&self) -> u64 {
        self.program.other_prefill.as_ref().map_or(0, |long| long.arena_bytes as u64)
    }

    /// The slots of the largest size that a prefill may need, so as to borrow none of the cache's `slots`.
    pub fn staging_slots(&self, slots: usize) -> usize {
        let lanes = if streams(&self.program.banks, self.limits.chunk_tokens) { TRANSFER_LANES } else { 1 };
        let arena_slots = self.long_arena_bytes().div_ceil(self.needs.slot_bytes.max(1)) as usize;
        lanes * self.widest_bank().min(self.experts() - slots) + arena_slots
    }

    /// The bytes of experts that must be on the device.
    pub fn expert_bytes(&self) -> u64 {
        match self.offload {
            true => bytes_of_slots(&self.program.banks, self.asked_slots.unwrap_or(0)),
            false => self.needs.expert_bytes,
        }
    }

    pub fn weight_bytes(&self) -> u64 {
        self.needs.bytes(Kind::Weights) + self.expert_bytes()
    }

    /// The device memory that is not weights.
    pub fn overhead_bytes(&self) -> u64 {
        self.needs.bytes(Kind::Working) + self.needs.page_bytes * self.limits.pages as u64
    }

    pub fn min_bytes(&self) -> u64 {
        self.weight_bytes() + self.overhead_bytes()
    }
}
