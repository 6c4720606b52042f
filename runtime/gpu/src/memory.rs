//! The memory of one stage of a loaded program.

use sinter_codegen::{DECODE_ROWS, LaunchList, MAX_DRAFTS, MAX_WIDE_ROWS, Region, State, TICKETS};
use sinter_device::{Buffer, Device, HostMemory};
use sinter_engine::{EngineError, EngineOptions, Limits};
use sinter_weights::Model;

use crate::allocation::{allocate, allocate_zeroed};
use crate::expert_cache::ExpertCache;
use crate::mailbox::Mailbox;
use crate::plan::MemoryPlan;
use crate::prefill_streaming::PrefillStreaming;
use crate::routing::ReplayedRouting;
use crate::routing_record::RoutingRecorder;
use crate::step::{InputLayout, Mode, outbox_bytes};
use crate::upload::{PlacedWeights, place_weights};

/// The most rows in a step of `StepRows::write_for_sampler`.
pub const HEAD_STEP_ROWS: usize = MAX_WIDE_ROWS + MAX_DRAFTS;

/// A step's inputs. The host writes them, and the first command of a launch list copies them to the device.
pub struct Inputs {
    pub host: HostMemory,
    pub device: Buffer,
}

pub struct Memory {
    pub weights: PlacedWeights,
    pub cache: Option<ExpertCache>,
    /// How experts reach the prefill that was prepared last.
    pub streaming: Option<PrefillStreaming>,
    pub routing: Option<ReplayedRouting>,
    pub recorder: Option<RoutingRecorder>,
    /// One for each of `Program::states`.
    pub states: Vec<Buffer>,
    /// `[sequence][pages_per_sequence]`.
    pub page_table: Buffer<u32>,
    /// One for each of `Program::inputs`. They start as zeros.
    pub fed: Vec<Buffer>,
    /// The head has inputs of its own, which the host may write while a prefill is running.
    inputs: [Inputs; 2],
    /// The sampler writes its tokens straight to the host, which spares a copy.
    pub sampled: HostMemory,
    /// What the stage leaves for the next one.
    pub outbox: Option<HostMemory>,
    /// By mode.
    arenas: Vec<Buffer>,
    pub tickets: Buffer<u32>,
}

pub fn state_bytes(state: State, limits: &Limits) -> usize {
    match state {
        State::PerSequence { bytes } => bytes * limits.sequences,
        State::PerPage { bytes } => bytes * limits.pages,
    }
}

impl Memory {
    /// Everything large is allocated before a weight is read, so that a refusal comes before the long wait.
    pub fn new(
        device: &dyn Device,
        model: &Model,
        options: &EngineOptions,
        plan: &MemoryPlan,
    ) -> Result<Memory, EngineError> {
        let MemoryPlan { program, limits, cache, host, .. } = plan;
        let inputs = |rows: usize| {
            let bytes = InputLayout::new(model, &program.staged, rows).bytes;
            Ok::<_, EngineError>(Inputs { host: device.alloc_host(bytes as u64)?, device: allocate(device, bytes)? })
        };
        let arena = |mode: &Mode| match mode.find(program) {
            Some(LaunchList { arena_bytes, .. }) if *mode != Mode::LongPrefill => allocate(device, *arena_bytes),
            _ => Ok(Buffer::EMPTY),
        };
        let trace = options.routing_trace.as_ref().filter(|_| plan.summary.experts == 0 || !program.banks.is_empty());
        let routing = trace.map(|trace| ReplayedRouting::new(device, trace, &program.banks, plan.first_bank));
        let max_rows = limits.step_rows.max(DECODE_ROWS);
        let recorder = options.routing_record.as_ref();
        if recorder.is_some() && program.drafting.is_some() {
            return Err(EngineError("--record-routing would miss drafted tokens. Add --speculate off".into()));
        }
        let recorder = recorder.map(|path| RoutingRecorder::new(device, path, &program.banks, max_rows)).transpose()?;
        let mailbox = cache.map(|_| Mailbox::new(device, program)).transpose()?;
        let inputs = [inputs(max_rows)?, inputs(HEAD_STEP_ROWS)?];
        let sampled = device.alloc_host(size_of::<[u32; MAX_WIDE_ROWS]>() as u64)?;
        let outbox = Some(outbox_bytes(program) as u64).filter(|&bytes| bytes > 0);
        let outbox = outbox.map(|bytes| device.alloc_host(bytes)).transpose()?;
        let states = program.states.iter().map(|&state| allocate(device, state_bytes(state, limits)));
        let states = states.collect::<Result<_, _>>()?;
        let fed = program.inputs.iter().map(|input| allocate_zeroed(device, input.rows * input.row_bytes));
        let (fed, arenas) = (fed.collect::<Result<_, _>>()?, Mode::ALL.iter().map(arena).collect::<Result<_, _>>()?);
        let (routing, tickets) = (routing.transpose()?, allocate_zeroed(device, TICKETS)?);
        let page_table = allocate_zeroed(device, limits.sequences * program.pages_per_sequence)?;
        let pool = cache.map(|size| ExpertCache::allocate_pool(device, &program.banks, size)).transpose()?;
        let (weights, host_experts) = place_weights(device, model, options, program, cache.map(|_| host.host_experts))?;
        let mut memory = Memory {
            recorder,
            streaming: None,
            routing,
            states,
            page_table,
            fed,
            inputs,
            sampled,
            outbox,
            arenas,
            tickets,
            weights,
            cache: None,
        };
        if let Some((pool, host)) = cache.zip(pool).zip(host_experts.zip(mailbox)) {
            let cache = ExpertCache::new(device, model, host, pool, plan.cpu.clone())?;
            if let Some(long) = &program.other_prefill {
                memory.arenas[Mode::LongPrefill as usize] = cache.tail(long.arena_bytes);
            }
            memory.cache = Some(cache);
        }
        Ok(memory)
    }

    pub fn inputs(&self, mode: Mode) -> &Inputs {
        &self.inputs[usize::from(mode == Mode::Head)]
    }

    pub fn inputs_mut(&mut self, mode: Mode) -> &mut [u8] {
        self.inputs[usize::from(mode == Mode::Head)].host.bytes_mut()
    }

    pub fn arena(&self, mode: Mode) -> Buffer {
        self.arenas[mode as usize]
    }

    /// Some rows of a region of a mode's arena.
    pub fn rows(&self, mode: Mode, region: &Region, first: usize, count: usize) -> Buffer {
        self.arena(mode).part(region.offset + first * region.row_bytes(), count * region.row_bytes())
    }

    /// What the last run of the sampler wrote for its first rows.
    pub fn sampled_tokens(&self, rows: usize) -> &[u32] {
        &bytemuck::cast_slice(self.sampled.bytes())[..rows]
    }
}
