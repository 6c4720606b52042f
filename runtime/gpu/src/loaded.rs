//! One stage of a program on its device, and the commands that its symbolic launches become.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use sinter_codegen::abi::{SpanRows, StepTables};
use sinter_codegen::{Arg, Covers, HEADERS, Join, Kernel, LaunchList, PERSISTENT_WORDS, Program, TICKETS};
use sinter_device::{Argument, Buffer, Command, Device, KernelId, KernelSource, Launch, Persistent};
use sinter_engine::{EngineError, EngineOptions, Limits, Span};
use sinter_weights::Model;

use crate::memory::{HEAD_STEP_ROWS, Memory};
use crate::plan::MemoryPlan;
use crate::step::{InputLayout, Mode, covered};
use crate::tables::TableReader;

pub struct Loaded {
    pub model: Model,
    pub program: Program,
    pub limits: Limits,
    pub has_fp8_kv_cache: bool,
    kernels: Vec<KernelId>,
    multiprocessors: u32,
    tables: Option<TableReader>,
    /// What the device's page table holds.
    page_table: Vec<u32>,
    pub memory: Memory,
    pub device: Arc<dyn Device>,
}

/// One run of a launch list.
pub struct Call {
    pub mode: Mode,
    pub rows: usize,
    /// Only the launches of a prefill depend on how the rows are divided.
    pub spans: Vec<SpanRows>,
    pub layout: InputLayout,
}

/// Gives some of a launch's arguments in place of those of its `Call`.
pub type Overrides<'a> = &'a dyn Fn(Arg) -> Option<Override>;

#[derive(Clone, Copy)]
pub enum Override {
    Buffer(Buffer),
    Number(usize),
}

impl From<Buffer> for Override {
    fn from(buffer: Buffer) -> Override {
        Override::Buffer(buffer)
    }
}

pub fn kernel_sources(program: &Program) -> Vec<KernelSource> {
    let source = |kernel: &Kernel| KernelSource { name: kernel.name.clone(), text: kernel.text.clone() };
    program.kernels.iter().map(source).collect()
}

impl Loaded {
    pub fn new(
        device: Box<dyn Device>,
        model: &Model,
        options: &EngineOptions,
        plan: MemoryPlan,
    ) -> Result<Loaded, EngineError> {
        let start = Instant::now();
        let sources = kernel_sources(&plan.program);
        let compile = || Ok::<_, EngineError>((device.compile(HEADERS, &sources)?, start.elapsed()));
        let (compiled, memory, loaded) = std::thread::scope(|scope| {
            let (compiling, memory) = (scope.spawn(compile), Memory::new(&*device, model, options, &plan));
            let loaded = start.elapsed();
            (compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), memory, loaded)
        });
        // Under WSL2 no kernel can be loaded while pinning is at its limit, from which the experts have since backed off.
        let (memory, (kernels, compiled)) = (memory?, compiled.or_else(|_| compile())?);
        let tables = (!plan.program.staged.is_empty()).then(|| TableReader::holding(model, &plan.host.held_planes));
        tracing::info!(
            "compiled {} kernels in {compiled:.1?}, and meanwhile loaded the weights in {loaded:.1?}",
            kernels.len()
        );
        Ok(Loaded {
            model: model.clone(),
            program: plan.program,
            limits: plan.limits,
            has_fp8_kv_cache: options.fp8_kv_cache,
            kernels,
            multiprocessors: device.info()?.multiprocessors,
            tables: tables.transpose()?,
            page_table: vec![0; memory.page_table.len()],
            memory,
            device: device.into(),
        })
    }

    pub fn launch_list(&self, mode: Mode) -> &LaunchList {
        mode.launch_list(&self.program)
    }

    /// A call on one span without drafts.
    pub fn call(&self, mode: Mode, rows: usize) -> Call {
        let layout = match mode {
            Mode::Head => InputLayout::new(&self.model, &[], HEAD_STEP_ROWS),
            _ => InputLayout::new(&self.model, &self.program.staged, rows),
        };
        Call {
            mode,
            rows,
            spans: vec![SpanRows { first_row: 0, rows: rows as i32, first_log_row: -1, padding: 0 }],
            layout,
        }
    }

    /// The memory that an argument names, from there to the end of its allocation.
    pub fn buffer(&self, call: &Call, arg: Arg) -> Buffer {
        let (memory, inputs) = (&self.memory, self.memory.inputs(call.mode).device);
        match arg {
            Arg::Rows | Arg::LastSpanRow | Arg::StepRows | Arg::Round(_) => {
                unreachable!("these name no memory of their own")
            }
            Arg::Step => inputs,
            Arg::Pages => memory.page_table.bytes(),
            Arg::Tickets => memory.tickets.bytes(),
            Arg::Sampled => memory.sampled.buffer(),
            Arg::Arena(offset) => memory.arena(call.mode).slice(offset..),
            Arg::Input(index) => memory.fed[index],
            Arg::Static(index) => memory.weights.statics[index],
            Arg::State(index) => memory.states[index],
            Arg::Bank(index) => match &memory.cache {
                Some(cache) => {
                    let table = if call.mode.is_prefill() { cache.prefill_addresses } else { cache.addresses };
                    table.slice(self.program.banks[index].first_expert..).bytes()
                }
                None => memory.weights.banks[index],
            },
            Arg::ExpertCache => memory.cache.as_ref().map_or(Buffer::EMPTY, |cache| cache.header.bytes()),
            Arg::RoutingTrace(bank) => memory.routing.as_ref().map_or(Buffer::EMPTY, |routing| routing.of_bank(bank)),
            Arg::Staged { table, plane } => inputs.slice(call.layout.staged[table][plane]..),
        }
    }

    /// The commands that run in the turn of `launches[at]`: one for each part of the step that it covers. With
    /// `follows_launch`, the first may overlap the command before it.
    pub fn commands_of(
        &self,
        call: &Call,
        launches: &[sinter_codegen::Launch],
        at: usize,
        follows_launch: bool,
        overrides: Overrides,
    ) -> Vec<Command> {
        let parts = covered(launches[at].covers, call.rows, &call.spans);
        let on_chunks = |launch: &sinter_codegen::Launch| launch.covers == Covers::EachChunk;
        let mut runs = Vec::from_iter(parts.iter().map(|&part| (&launches[at], part)));
        // An op's launches pass results through its scratch, so it must finish one chunk before it starts the next.
        // Later chunks therefore run whole in the turn of its last launch.
        if on_chunks(&launches[at]) && parts.len() > 1 {
            runs.truncate(1);
            if !launches.get(at + 1).is_some_and(on_chunks) {
                let first = launches[..at].iter().rposition(|launch| !on_chunks(launch)).map_or(0, |before| before + 1);
                runs.extend(
                    parts[1..].iter().flat_map(|&part| launches[first..=at].iter().map(move |own| (own, part))),
                );
            }
        }
        let command =
            |(number, (launch, part))| self.command(call, launch, part, follows_launch || number > 0, overrides);
        runs.into_iter().enumerate().map(command).collect()
    }

    fn command(
        &self,
        call: &Call,
        launch: &sinter_codegen::Launch,
        (first_row, rows): (usize, usize),
        follows_launch: bool,
        overrides: Overrides,
    ) -> Command {
        let kernel = &self.program.kernels[launch.kernel];
        let buffer =
            |arg| if let Some(Override::Buffer(given)) = overrides(arg) { given } else { self.buffer(call, arg) };
        let argument = |(&arg, &row_bytes): (&Arg, &usize)| match (overrides(arg), arg) {
            (Some(Override::Number(value)), _) => Argument::number(value),
            (_, Arg::Rows) => Argument::number(rows),
            (_, Arg::LastSpanRow) => Argument::number(call.spans.last().map_or(0, |span| span.first_row as usize)),
            (_, Arg::StepRows) => buffer(Arg::Step).slice(StepTables::row_offset(first_row)..).into(),
            _ => buffer(arg).slice(first_row * row_bytes..).into(),
        };
        let header = launch.task.as_ref().map(|task| Argument::number(task.header as usize));
        // No list with tasks has enough rows to take the last ticket.
        let persistent =
            header.map(|_| Persistent { words: PERSISTENT_WORDS, counter: self.memory.tickets.slice(TICKETS - 1..) });
        Command::Launch(Launch {
            kernel: self.kernels[launch.kernel],
            grid: if persistent.is_some() { [self.multiprocessors, 1] } else { launch.grid.blocks(rows) },
            threads: kernel.threads as u32,
            shared_bytes: kernel.shared_bytes as u32,
            args: header.into_iter().chain(launch.args.iter().zip(&launch.row_bytes).map(argument)).collect(),
            dependent: launch.join == Join::Pdl && follows_launch,
            persistent,
        })
    }

    /// The commands of launches in a row, each with the launch in whose turn it runs.
    pub fn commands<'a>(
        &self,
        call: &Call,
        launches: &'a [sinter_codegen::Launch],
        overrides: Overrides,
    ) -> Vec<(Command, &'a sinter_codegen::Launch)> {
        let mut all = Vec::new();
        for (at, launch) in launches.iter().enumerate() {
            let commands = self.commands_of(call, launches, at, !all.is_empty(), overrides);
            all.extend(commands.into_iter().map(|command| (command, launch)));
        }
        all
    }

    pub fn run(&self, commands: &[(Command, &sinter_codegen::Launch)]) -> Result<(), EngineError> {
        Ok(commands.iter().try_for_each(|(command, _)| self.device.run(command))?)
    }

    /// Goes before each step.
    pub fn begin_step(&mut self) -> Result<(), EngineError> {
        let Some(cache) = &mut self.memory.cache else { return Ok(()) };
        cache.repair(&*self.device).inspect(|()| cache.server.wake())
    }

    /// Waits for the commands so far, and fails if the host could not do its part in them.
    pub fn synchronize(&self) -> Result<(), EngineError> {
        self.device.synchronize()?;
        let failed = self.memory.cache.as_ref().filter(|cache| cache.server.has_failed());
        failed.map_or(Ok(()), |cache| Err(cache.server.failure()))
    }

    /// Copies part of a mode's inputs to the device.
    pub fn upload(&self, mode: Mode, part: Range<usize>) -> Command {
        let inputs = self.memory.inputs(mode);
        Command::Copy { to: inputs.device.slice(part.clone()), from: inputs.host.buffer().slice(part) }
    }

    pub fn first_reader_of_tables(&self, mode: Mode) -> Option<usize> {
        let is_staged = |arg: &Arg| matches!(arg, Arg::Staged { .. });
        self.launch_list(mode).launches.iter().position(|launch| launch.args.iter().any(is_staged))
    }

    /// Puts the rows of streamed tables that the spans need among the host's inputs.
    pub fn read_tables(&mut self, call: &Call, spans: &[Span]) -> Result<(), EngineError> {
        let Some(tables) = &self.tables else { return Ok(()) };
        tables.stage(&self.model, &self.program.staged, spans, &call.layout, self.memory.inputs_mut(call.mode))
    }

    pub fn update_pages(&mut self, span: &Span) -> Result<(), EngineError> {
        let pages = &span.pages[..span.tokens.len().div_ceil(self.limits.page_tokens)];
        let first = span.sequence * self.program.pages_per_sequence;
        let known = &mut self.page_table[first..][..pages.len()];
        if known != pages {
            self.memory.page_table.slice(first..).write(&*self.device, pages)?;
            known.copy_from_slice(pages);
        }
        Ok(())
    }
}
