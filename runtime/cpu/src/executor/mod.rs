//! `Machine` as an `Executor`, sized to the host's memory.

mod drafting;
mod images;

use std::sync::Arc;

use sinter_engine::{
    Benchmark, Captured, Drafter, EngineError, EngineOptions, Executor, HostRoom, Image, ImageLimits, Limits, NO_TOWER,
    Parts, PlacedImage, PlanSummary, Profiler, Sampled, Span, StateCopies, TableBackend, Tower, Tracer, Vision,
    available_host_bytes, check_commit, check_step, row_limits, sampling, size,
};
use sinter_ir::{DRAFT_ENTRY, Data, Graph, ValueId};
use sinter_weights::Model;

use self::drafting::Head;
use self::images::CpuImages;
use crate::{Arithmetic, Footprint, Machine, Options, Run};

const PAGE_TOKENS: usize = 64;
/// Enough tokens to reuse each decoded weight, and few enough that their activations stay in cache.
const DEFAULT_CHUNK_TOKENS: usize = 256;
const DEFAULT_CONTEXT_TOKENS: usize = 32768;
/// Someone who reads the logits of one row of a prompt reads them all, so the head runs on this many at once.
const HEAD_ROWS: usize = 32;
/// Beyond about this many rows, a step is bound by arithmetic, and drafts no longer come cheap.
const DECODE_ROWS: usize = 8;

impl From<crate::Error> for EngineError {
    fn from(error: crate::Error) -> EngineError {
        EngineError(error.to_string())
    }
}

pub struct CpuExecutor {
    machine: Machine,
    head: Option<Head>,
    graph: Arc<Graph>,
    plan: PlanSummary,
    /// Half of the memory that the plan leaves. Activations take from the other half.
    prefix_cache_bytes: usize,
    limits: Limits,
    images: Option<CpuImages>,
    /// The rows whose logits were computed last, and those logits.
    computed: (Vec<usize>, Vec<f32>),
    /// The rows of each span of the last step that has drafts, until their commit.
    awaiting_commit: Vec<usize>,
}

/// Returns the context's length and the number of pages. Unless the options ask for more, the pages take at most half
/// of what the weights leave.
fn plan_pages(
    model: &Model,
    options: &EngineOptions,
    footprint: Footprint,
    available: u64,
) -> Result<(usize, usize), EngineError> {
    model.check_context(options.context_tokens.unwrap_or(0)).map_err(|error| EngineError(error.0))?;
    let fixed = footprint.weight_bytes.saturating_add(footprint.sequence_bytes * options.sequences as u64);
    let affordable = available.checked_sub(fixed).map_or(0, |spare| spare / footprint.page_bytes.max(1));
    let affordable = affordable.min(u32::MAX.into()) as usize;
    let asked_tokens = options.capacity_tokens.or(options.reserved_tokens);
    let preferred = asked_tokens.unwrap_or(DEFAULT_CONTEXT_TOKENS.min((affordable / 2).max(1) * PAGE_TOKENS));
    let context_tokens = options.context_tokens.unwrap_or(preferred.min(model.context_tokens.unwrap_or(usize::MAX)));
    let min_tokens = context_tokens.max(asked_tokens.unwrap_or(0));
    let min_pages = min_tokens.div_ceil(PAGE_TOKENS);
    if min_pages > affordable {
        let lower = if asked_tokens.is_some() { "--num-tokens or --kv-reserve-tokens" } else { "--max-context" };
        let raise = if options.host_bytes == Some(available) { "raise --ram-limit, " } else { "" };
        return Err(EngineError(format!(
            "the CPU needs {} for the weights and {} for a KV cache of {min_tokens} tokens, but {} of memory is \
             available; {raise}lower {lower}, shrink the weights with --quantize, or use a smaller model",
            size(fixed),
            size(footprint.page_bytes.saturating_mul(min_pages as u64)),
            size(available),
        )));
    }
    if options.capacity_tokens.is_some() {
        return Ok((context_tokens, min_pages));
    }
    let context_pages = context_tokens.div_ceil(PAGE_TOKENS);
    let shared_pages =
        (context_pages * options.sequences).min(DEFAULT_CONTEXT_TOKENS / PAGE_TOKENS).min(affordable / 2);
    Ok((context_tokens, min_pages.max(shared_pages)))
}

fn usable_bytes(options: &EngineOptions, host_bytes: Option<u64>) -> u64 {
    host_bytes.into_iter().chain(options.host_bytes).fold(u64::MAX, u64::min)
}

fn machine_options(model: &Model, options: &EngineOptions) -> Result<Options, EngineError> {
    let asked_tokens = options.context_tokens.or(options.capacity_tokens).or(options.reserved_tokens);
    Ok(Options {
        sequences: options.sequences,
        page_tokens: PAGE_TOKENS,
        context_tokens: asked_tokens.unwrap_or(DEFAULT_CONTEXT_TOKENS.min(model.context_tokens.unwrap_or(usize::MAX))),
        pages: 0,
        holds_tables: options.table_backend == TableBackend::Pinned,
        threads: options.threads(),
        arithmetic: Arithmetic::of(options)?,
    })
}

/// The plan that loading the model on the CPU would follow with this much memory, or the error that it would give.
pub fn plan_for_cpu(
    model: &Model,
    options: &EngineOptions,
    host_bytes: Option<u64>,
) -> Result<PlanSummary, EngineError> {
    options.validate()?;
    let footprint = Footprint::of(&model.graph, model.weights.as_ref(), &machine_options(model, options)?);
    let (context_tokens, pages) = plan_pages(model, options, footprint, usable_bytes(options, host_bytes))?;
    let chunk_tokens = options.chunk_tokens.unwrap_or(DEFAULT_CHUNK_TOKENS);
    let (step_rows, draft_rows) = row_limits(options.sequences, chunk_tokens, model.graph.entry(DRAFT_ENTRY).is_some());
    let limits = Limits {
        vocabulary: model.graph.node(model.graph.output).elements(),
        sequences: options.sequences,
        chunk_tokens,
        step_rows,
        decode_rows: DECODE_ROWS,
        draft_rows,
        context_tokens,
        page_tokens: PAGE_TOKENS,
        pages,
    };
    let host = Parts::from_iter([
        ("weights", footprint.weight_bytes),
        ("pages", footprint.page_bytes * pages as u64),
        ("state", footprint.sequence_bytes * options.sequences as u64),
    ]);
    Ok(PlanSummary {
        device: Parts::default(),
        host,
        limits,
        experts: 0,
        cache_slots: None,
        stages: Vec::new(),
        warnings: Vec::new(),
    })
}

impl CpuExecutor {
    pub fn load(model: &Model, options: &EngineOptions) -> Result<CpuExecutor, EngineError> {
        let host_bytes = available_host_bytes();
        let plan = plan_for_cpu(model, options, host_bytes)?;
        let prefix_cache_bytes = (usable_bytes(options, host_bytes).saturating_sub(plan.host.bytes()) / 2) as usize;
        let (limits, host) = (plan.limits, &plan.host);
        let machine_options = Options { pages: limits.pages, ..machine_options(model, options)? };
        tracing::info!(
            "CPU: {} threads with {}, {host} of memory, a context of {} tokens",
            machine_options.threads,
            machine_options.arithmetic,
            limits.context_tokens,
        );
        let images = Tower::of(model, options, limits.context_tokens)?.map(CpuImages::new);
        let machine = Machine::load(&model.graph, model.weights.clone(), machine_options)?;
        if let slow @ [first, ..] = machine.slow_matrices().as_slice() {
            tracing::warn!("{} matrices, such as {first}, need the CPU's slow general decoder", slow.len());
        }
        let head = Head::new(&model.graph, &machine, options.sequences)?;
        Ok(CpuExecutor {
            machine,
            head,
            images,
            graph: model.graph.clone(),
            plan,
            prefix_cache_bytes,
            limits,
            computed: Default::default(),
            awaiting_commit: Vec::new(),
        })
    }

    /// Checks a step, and gives the model the features of its images.
    fn begin(&mut self, spans: &[Span]) -> Result<(), EngineError> {
        check_step(spans, &self.limits)?;
        self.computed.0.clear();
        self.awaiting_commit.clear();
        self.images.iter_mut().try_for_each(|images| images.feed(&mut self.machine, spans))
    }

    fn page_parts(&mut self, page: u32) -> Result<Vec<&mut [f32]>, EngineError> {
        let mut parts = self.machine.page_parts(page)?;
        if let Some(head) = &mut self.head {
            parts.extend(head.machine.page_parts(page)?);
        }
        Ok(parts)
    }

    fn compute_logits(&mut self, rows: Vec<usize>) -> Result<(), EngineError> {
        let logits = self.machine.logits(&rows, None)?;
        self.computed = (rows, logits);
        Ok(())
    }
}

fn run_of<'a>(span: &Span<'a>, tokens: &'a [u32]) -> Run<'a> {
    Run { sequence: span.sequence, start: span.start, tokens, pages: span.pages }
}

fn with_head(head: &mut Option<Head>) -> Result<&mut Head, EngineError> {
    head.as_mut().ok_or_else(|| EngineError("the model has no draft head".into()))
}

impl Executor for CpuExecutor {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn step(&mut self, spans: &[Span]) -> Result<Vec<Sampled>, EngineError> {
        self.begin(spans)?;
        let tokens = spans.iter().map(|span| match span.drafts {
            Some(_) => with_head(&mut self.head)?.draft(&self.machine, span),
            None => Ok(span.tokens[span.start..].to_vec()),
        });
        let tokens = tokens.collect::<Result<Vec<_>, _>>()?;
        let runs = Vec::from_iter(spans.iter().zip(&tokens).map(|(span, tokens)| run_of(span, tokens)));
        let drafted = Vec::from_iter((0..spans.len()).filter(|&span| spans[span].drafts.is_some()));
        if drafted.is_empty() { self.machine.step(&runs, None) } else { self.machine.step_on_trial(&runs, &drafted) }?;
        self.head.iter_mut().try_for_each(|head| head.keep(&self.machine, &runs))?;
        self.awaiting_commit = drafted.iter().map(|&span| spans[span].rows()).collect();

        let mut end_row = 0;
        let sampled_rows = spans.iter().flat_map(|span| {
            end_row += span.rows();
            end_row - span.sampled_rows()..end_row
        });
        self.compute_logits(sampled_rows.collect())?;
        let mut logits = self.computed.1.chunks_exact(self.limits.vocabulary);
        let sampled = spans.iter().zip(&tokens).map(|(span, tokens)| {
            let sample = |(position, logits)| sampling::sample(logits, span.sampling, position).unwrap_or(u32::MAX);
            let positions = span.tokens.len() - span.sampled_rows()..span.tokens.len();
            Sampled {
                drafts: tokens[1..span.sampled_rows()].to_vec(),
                tokens: positions.zip(&mut logits).map(sample).collect(),
            }
        });
        Ok(sampled.collect())
    }

    fn logits(&mut self, row: usize) -> Result<Vec<f32>, EngineError> {
        if !self.computed.0.contains(&row) {
            self.compute_logits(Vec::from_iter(row..self.machine.rows().min(row.saturating_add(HEAD_ROWS))))?;
        }
        let (rows, logits) = &self.computed;
        let place = rows.partition_point(|&earlier| earlier < row);
        Ok(logits[place * self.limits.vocabulary..][..self.limits.vocabulary].to_vec())
    }

    fn is_sound(&mut self) -> bool {
        true
    }

    fn plan(&self) -> Option<PlanSummary> {
        Some(self.plan.clone())
    }

    fn drafter(&mut self) -> Option<&mut dyn Drafter> {
        if self.head.is_some() { Some(self) } else { None }
    }

    fn vision(&mut self) -> Option<&mut dyn Vision> {
        if self.images.is_some() { Some(self) } else { None }
    }
}

impl Drafter for CpuExecutor {
    fn absorb(&mut self, span: &Span) -> Result<(), EngineError> {
        if span.rows() > 1 { with_head(&mut self.head)?.absorb(&self.machine, span) } else { Ok(()) }
    }

    fn commit(&mut self, kept: &[usize]) -> Result<(), EngineError> {
        check_commit(kept, &self.awaiting_commit)?;
        self.awaiting_commit.clear();
        Ok(self.machine.keep(kept)?)
    }

    fn draft_logits(&mut self) -> Result<Vec<f32>, EngineError> {
        Ok(with_head(&mut self.head)?.logits.clone())
    }
}

impl Vision for CpuExecutor {
    fn image_limits(&self) -> ImageLimits {
        self.images.as_ref().expect("only an executor with a tower offers `Vision`").tower.limits
    }

    fn show_images(&mut self, sequence: usize, placed: &[PlacedImage]) {
        self.images.iter_mut().for_each(|images| images.shown.show(sequence, placed));
    }

    fn encode_image(&mut self, image: &Image) -> Result<Vec<f32>, EngineError> {
        self.images.as_ref().ok_or_else(|| EngineError(NO_TOWER.into()))?.encode(&self.machine, image)
    }
}

/// The draft head's part of a snapshot or of a page follows the model's.
impl StateCopies for CpuExecutor {
    fn layout(&self) -> String {
        format!("cpu {}", env!("CARGO_PKG_VERSION"))
    }

    fn host_room(&self) -> HostRoom {
        HostRoom { max_bytes: self.prefix_cache_bytes, default_bytes: usize::MAX }
    }

    fn snapshot(&mut self, sequence: usize) -> Result<Vec<u8>, EngineError> {
        let own = self.machine.snapshot(sequence)?;
        Ok([own, self.head.as_ref().map_or(Ok(Vec::new()), |head| head.snapshot(sequence))?].concat())
    }

    fn restore(&mut self, sequence: usize, snapshot: &[u8]) -> Result<(), EngineError> {
        let own = self.head.as_mut().map_or(Ok(snapshot), |head| head.restore(sequence, snapshot))?;
        Ok(self.machine.restore(sequence, own)?)
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<(), EngineError> {
        self.head.iter_mut().try_for_each(|head| head.machine.copy_page(from, to))?;
        Ok(self.machine.copy_page(from, to)?)
    }

    fn read_page(&mut self, page: u32) -> Result<Vec<u8>, EngineError> {
        Ok(self.page_parts(page)?.iter().flat_map(|part| part.iter().flat_map(|value| value.to_le_bytes())).collect())
    }

    fn write_page(&mut self, page: u32, bytes: &[u8]) -> Result<(), EngineError> {
        let parts = self.page_parts(page)?;
        let expected: usize = parts.iter().map(|part| size_of_val(*part)).sum();
        if bytes.len() != expected {
            return Err(EngineError(format!("a page has {expected} bytes, not {}", bytes.len())));
        }
        parts.into_iter().flatten().zip(bytes.as_chunks().0).for_each(|(to, &word)| *to = f32::from_le_bytes(word));
        Ok(())
    }
}

impl Tracer for CpuExecutor {
    fn trace(&mut self, spans: &[Span], sink: &mut dyn FnMut(Captured)) -> Result<(), EngineError> {
        if spans.iter().any(|span| span.drafts.is_some()) {
            return Err(EngineError("a step with drafts cannot be traced".into()));
        }
        self.begin(spans)?;
        let runs = Vec::from_iter(spans.iter().map(|span| run_of(span, &span.tokens[span.start..])));
        let graph = &self.graph;
        let mut observe = |value: ValueId, data: &Data| {
            sink(Captured { launch: graph.node(value).path.clone(), value, is_narrow: false, data: data.clone() });
        };
        self.machine.step(&runs, Some(&mut observe))?;
        let rows = Vec::from_iter(0..self.machine.rows());
        let logits = self.machine.logits(&rows, Some(&mut observe))?;
        self.computed = (rows, logits);
        Ok(())
    }
}

impl Profiler for CpuExecutor {}

impl Benchmark for CpuExecutor {
    fn bytes_per_token(&self, position: usize) -> u64 {
        self.machine.bytes_per_token(position)
    }

    fn measure_bandwidth(&mut self) -> Result<f64, EngineError> {
        Ok(self.machine.measure_bandwidth())
    }
}
