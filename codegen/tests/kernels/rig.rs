//! Runs an op's launches as an executor would.

use std::sync::{Arc, LazyLock};

pub use sinter_codegen::abi::SamplingParams;
use sinter_codegen::abi::{Row, Sampling, StepTables};
use sinter_codegen::{Arg, HEADERS, Kernel, TICKETS, emit_launches};
use sinter_device::{Argument, Cuda, Device, Emulator, KernelId, KernelSource, Launch};
use sinter_lowering::schedule::{Context, OpLaunches, Operand, WindowShape};

/// The largest relative error of rounding to bf16.
pub const BF16_ROUNDOFF: f64 = 1.0 / 256.0;

static GPU: LazyLock<Option<Arc<dyn Device>>> =
    LazyLock::new(|| Cuda::open().map(|gpu| Arc::new(gpu) as _).map_err(|error| skip("gpu", error)).ok());

pub fn skip(need: &str, why: impl std::fmt::Display) {
    let required = std::env::var("SINTER_REQUIRE").unwrap_or_default();
    assert!(!required.split(',').any(|name| name == need), "{need} is required: {why}");
    eprintln!("skipped what needs {need}: {why}");
}

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % end
    }

    /// From -1 to 1.
    pub fn signed(&mut self) -> f32 {
        self.below(1 << 24) as f32 / (1 << 23) as f32 - 1.0
    }

    /// Values that bf16 holds exactly.
    pub fn values(&mut self, count: usize, limit: f32) -> Vec<f32> {
        (0..count).map(|_| cut_to_bf16(self.signed() * limit)).collect()
    }

    pub fn permutation(&mut self, count: usize) -> Vec<usize> {
        let mut items: Vec<usize> = (0..count).collect();
        for last in 1..count {
            items.swap(last, self.below(last + 1));
        }
        items
    }
}

pub fn cut_to_bf16(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & 0xFFFF_0000)
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub fn bf16_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes()).collect()
}

pub fn f32_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn decode<const N: usize, T>(bytes: &[u8], convert: impl Fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().map(|&element| convert(element)).collect()
}

pub fn bf16_values(bytes: &[u8]) -> Vec<f64> {
    decode(bytes, |[low, high]| f32::from_le_bytes([0, 0, low, high]).into())
}

/// NaN in every float type.
pub fn poison(bytes: usize) -> Vec<u8> {
    vec![0xFF; bytes]
}

pub fn context(decode: bool, max_rows: usize, page_tokens: usize, tokens: usize) -> Context {
    let pages_per_sequence = tokens.div_ceil(page_tokens);
    Context { decode, max_rows, multiprocessors: 6, wgmma: false, task_limits: None, page_tokens, pages_per_sequence }
}

/// The description of a step, over shuffled pages.
pub struct Step {
    context: Context,
    /// The sequence and position of each row.
    pub rows: Vec<(usize, usize)>,
    pub samplings: Vec<SamplingParams>,
    pages: Vec<usize>,
}

impl Step {
    pub fn new(context: Context, rows: Vec<(usize, usize)>) -> Step {
        let sequences = rows.iter().map(|row| row.0 + 1).max().unwrap();
        Step { context, rows, samplings: vec![], pages: Random(1).permutation(sequences * context.pages_per_sequence) }
    }

    /// A row at each position, each in a sequence whose number is not the row's.
    pub fn decode(context: Context, positions: &[usize]) -> Step {
        Step::new(context, (0..positions.len()).rev().zip(positions.iter().copied()).collect())
    }

    pub fn span(context: Context, start: usize, rows: usize) -> Step {
        Step::new(context, (start..start + rows).map(|position| (1, position)).collect())
    }

    pub fn token(&self, sequence: usize, position: usize) -> usize {
        let Context { page_tokens, pages_per_sequence, .. } = self.context;
        self.pages[sequence * pages_per_sequence + position / page_tokens] * page_tokens + position % page_tokens
    }

    /// A KV cache with an entry for each complete `stride` tokens up to the step's rows, and NaN elsewhere.
    pub fn kv_cache(&self, stride: usize, size: usize, mut entry: impl FnMut(usize) -> Vec<f32>) -> Vec<f32> {
        let mut kv_cache = vec![f32::NAN; self.pages.len() * self.context.page_tokens / stride * size];
        let last_rows = if self.context.decode { &self.rows[..] } else { &self.rows[self.rows.len() - 1..] };
        for &(sequence, last) in last_rows {
            for position in (stride - 1..=last).step_by(stride) {
                kv_cache[self.token(sequence, position) / stride * size..][..size].copy_from_slice(&entry(position));
            }
        }
        kv_cache
    }

    /// Moves a KV cache of `size` elements a token into rings, which hold only what the step sees. A chunk's own rows
    /// are returned apart.
    pub fn in_rings(&self, kv_cache: &[f32], size: usize, window: WindowShape) -> [Vec<f32>; 2] {
        let entry = |sequence, position| &kv_cache[self.token(sequence, position) * size..][..size];
        let mut rings = vec![f32::NAN; self.pages.len() / self.context.pages_per_sequence * window.ring_entries * size];
        for &(sequence, first) in if self.context.decode { &self.rows[..] } else { &self.rows[..1] } {
            for position in (first + 1).saturating_sub(window.tokens)..first + usize::from(self.context.decode) {
                let place = sequence * window.ring_entries + position % window.ring_entries;
                rings[place * size..][..size].copy_from_slice(entry(sequence, position));
            }
        }
        [rings, self.rows.iter().flat_map(|&(sequence, position)| entry(sequence, position)).copied().collect()]
    }

    fn bytes(&self) -> Vec<u8> {
        let row = |(&(sequence, position), row): (&(usize, usize), i32)| Row {
            token: 0,
            position: position as i32,
            sequence: sequence as i32,
            span_first_row: if self.context.decode { row } else { 0 },
        };
        let rows = Vec::from_iter(self.rows.iter().zip(0..).map(row));
        let samplings =
            self.samplings.iter().zip(0..).map(|(&params, row)| Sampling { params, row, ..Default::default() });
        let mut bytes = vec![0; StepTables::bytes(rows.len(), 0, self.samplings.len())];
        StepTables { rows: &rows, samplings: &Vec::from_iter(samplings), ..Default::default() }.write(&mut bytes);
        bytes
    }
}

/// Stands for the buffers that `Rig::run` is given, in order.
pub fn operands<const N: usize>() -> [Operand; N] {
    std::array::from_fn(|index| Operand::Fixed(Arg::Static(index)))
}

pub fn sources(kernels: &[Kernel]) -> Vec<KernelSource> {
    kernels.iter().map(|kernel| KernelSource { name: kernel.name.clone(), text: kernel.text.clone() }).collect()
}

/// An op compiled for one device.
pub struct Rig {
    device: Arc<dyn Device>,
    op: OpLaunches,
    launches: Vec<sinter_codegen::Launch>,
    kernels: Vec<KernelId>,
}

pub fn rigs(op: Result<OpLaunches, String>) -> Vec<Rig> {
    rigs_for(op, false)
}

/// Only sm_90 has `wgmma`, and the emulator poses as one.
pub fn rigs_for(op: Result<OpLaunches, String>, wgmma: bool) -> Vec<Rig> {
    let op = op.unwrap();
    let (kernels, launches) = emit_launches(&op.launches);
    let rig = |device: Arc<dyn Device>| {
        let kernels = device.compile(HEADERS, &sources(&kernels)).unwrap_or_else(|error| panic!("{error}"));
        Rig { device, op: op.clone(), launches: launches.clone(), kernels }
    };
    // An emulator runs one launch at a time, so tests do not share one.
    let devices = [Arc::new(Emulator::new().posing_as(90)) as _].into_iter().chain(GPU.clone());
    devices.filter(|device| !wgmma || device.info().unwrap().sm == 90).map(rig).collect()
}

impl Rig {
    /// Returns the operands as the launches left them.
    pub fn run(&self, step: &Step, operands: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let pages = step.pages.iter().flat_map(|&page| (page as u32).to_le_bytes()).collect();
        let mut buffers = vec![step.bytes(), pages, poison(self.op.scratch_bytes.max(16)), vec![0; 4 * TICKETS]];
        buffers.extend_from_slice(operands);
        let placed: Vec<_> = buffers.iter().map(|bytes| self.device.alloc(bytes.len() as u64).unwrap()).collect();
        for (bytes, &buffer) in buffers.iter().zip(&placed) {
            self.device.upload(buffer, bytes).unwrap();
        }
        let field = |arg: &Arg| match *arg {
            Arg::Rows => Argument::number(step.rows.len()),
            Arg::Step => placed[0].into(),
            Arg::StepRows => placed[0].slice(StepTables::row_offset(0)..).into(),
            Arg::Pages => placed[1].into(),
            Arg::Arena(0) => placed[2].into(),
            Arg::Tickets => placed[3].into(),
            Arg::Static(index) => placed[4 + index].into(),
            other => panic!("the rig has no {other:?}"),
        };
        for (index, (scheduled, emitted)) in self.op.launches.iter().zip(&self.launches).enumerate() {
            let launch = Launch {
                kernel: self.kernels[emitted.kernel],
                grid: scheduled.grid.blocks(step.rows.len()),
                threads: scheduled.threads as u32,
                shared_bytes: scheduled.shared_bytes as u32,
                args: emitted.args.iter().map(field).collect(),
                dependent: index > 0,
                persistent: None,
            };
            self.device.launch(&launch).unwrap_or_else(|error| panic!("{}: {error}", scheduled.name));
        }
        for (bytes, &buffer) in buffers.iter_mut().zip(&placed) {
            self.device.download(bytes, buffer).unwrap();
            self.device.free(buffer).unwrap();
        }
        assert!(buffers[3].iter().all(|&byte| byte == 0), "a ticket was left set");
        buffers.split_off(4)
    }
}
