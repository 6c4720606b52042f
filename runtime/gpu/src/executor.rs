//! `GpuExecutor`: the engine's traits over one stage, or over several when the layers are split.
//!
//! A step visits the stages in turn. The first has the vision tower, and the last has the sampler and the draft head.

use sinter_codegen::abi::Sampling;
use sinter_engine::{
    Benchmark, Captured, Drafter, EngineError, Executor, ExpertCounts, HostRoom, Image, ImageLimits, LaunchTime,
    Limits, LogitProcessors, PlacedImage, PlanSummary, Profiler, Sampled, Sampler, Span, StateCopies, Store, Tower,
    Tracer, Vision, check_commit, check_step,
};

use crate::loaded::Loaded;
use crate::logit_processors::LogitProcessorTables;
use crate::overlap::{Overlap, prepare};
use crate::pinned_store::PinnedStore;
use crate::plan::rows_for_picks;
use crate::stage::{Stage, no_head, with_drafts};
use crate::state::StateParts;
use crate::step::{StepRows, plain_samplings};
use crate::{bandwidth, images, watching};

/// A chunk with fewer rows, or fewer picks for each expert, spends too much of its time on reading the weights.
const MIN_CHUNK_TOKENS: usize = 512;
const MIN_CHUNK_PICKS: usize = 40;

pub struct GpuExecutor {
    plan: PlanSummary,
    host_room: HostRoom,
    /// What the plan leaves of `--pin-limit`.
    spare_pinned_bytes: u64,
    processors: LogitProcessorTables,
    /// How the last step sampled, in the order of its rows.
    samplings: Vec<Sampling>,
    /// The rows of each span of the last step that has drafts, until their commit.
    awaiting_commit: Vec<usize>,
    overlap: Option<Overlap>,
    stages: Vec<Stage>,
}

impl GpuExecutor {
    pub fn new(
        stages: Vec<Stage>,
        plan: PlanSummary,
        host_room: HostRoom,
        spare_pinned_bytes: u64,
    ) -> Result<GpuExecutor, EngineError> {
        let processors = LogitProcessorTables::new(&*stages[stages.len() - 1].loaded.device, &plan.limits)?;
        let (samplings, awaiting_commit, overlap) = Default::default();
        Ok(GpuExecutor { plan, host_room, spare_pinned_bytes, processors, samplings, awaiting_commit, overlap, stages })
    }

    fn last(&mut self) -> &mut Stage {
        self.stages.last_mut().expect("an executor has a stage")
    }

    fn loaded(&self) -> Vec<&Loaded> {
        self.stages.iter().map(|stage| &stage.loaded).collect()
    }

    fn begin(&mut self, spans: &[Span]) -> Result<(), EngineError> {
        check_step(spans, &self.plan.limits)?;
        self.samplings.clear();
        self.awaiting_commit.clear();
        Ok(())
    }

    /// Returns the drafts of each span that has any, and a token for each of `samplings`.
    fn run(&mut self, spans: &[Span], samplings: &[Sampling]) -> Result<(Vec<Vec<u32>>, Vec<u32>), EngineError> {
        if let Some(mut overlap) = self.overlap.take() {
            let tokens = overlap.step(&mut self.stages, spans, samplings)?;
            self.overlap = (!overlap.has_ended()).then_some(overlap);
            return Ok((Vec::new(), tokens));
        }
        if let [stage] = &mut self.stages[..]
            && stage.is_round(spans)
        {
            return stage.round(spans, samplings);
        }
        let (drafts, last) = (self.last().draft(spans, samplings)?, self.stages.len() - 1);
        let tokens = with_drafts(spans, &drafts, |spans| {
            for stage in 0..last {
                prepare(&mut self.stages, stage, spans, samplings)?;
                self.stages[stage].run_and_send(spans)?;
            }
            prepare(&mut self.stages, last, spans, samplings)?;
            self.stages[last].run_and_sample(spans, samplings)
        })?;
        Ok((drafts, tokens))
    }

    /// Prepares a step without drafts on each stage in turn, and lets `run` run it there.
    fn watch(
        &mut self,
        spans: &[Span],
        mut run: impl FnMut(&mut Stage) -> Result<(), EngineError>,
    ) -> Result<(), EngineError> {
        if spans.iter().any(|span| span.drafts.is_some()) {
            return Err(EngineError("a step with drafts cannot be traced".into()));
        }
        self.begin(spans)?;
        (0..self.stages.len()).try_for_each(|stage| {
            prepare(&mut self.stages, stage, spans, &plain_samplings(spans))?;
            run(&mut self.stages[stage])?;
            self.stages[stage].send()
        })
    }

    /// The tower overwrites the arena of the last prefill, whose results are then gone.
    fn borrow_tower(&mut self) -> Result<(&Loaded, &Tower), EngineError> {
        let Stage { loaded, images, step, .. } = &mut self.stages[0];
        *step = StepRows::default();
        Ok((loaded, &images.as_ref().ok_or_else(|| EngineError(sinter_engine::NO_TOWER.into()))?.tower))
    }
}

impl Executor for GpuExecutor {
    fn limits(&self) -> Limits {
        self.plan.limits
    }

    fn step(&mut self, spans: &[Span]) -> Result<Vec<Sampled>, EngineError> {
        self.begin(spans)?;
        let samplings = self.processors.samplings(&*self.stages[self.stages.len() - 1].loaded.device, spans)?;
        let (drafts, tokens) = self.run(spans, &samplings)?;
        self.samplings = samplings;
        self.awaiting_commit = drafts.iter().map(|drafts| drafts.len() + 1).collect();
        let (mut drafts, mut tokens) = (drafts.into_iter(), tokens.into_iter());
        let sampled = |span: &Span| Sampled {
            drafts: span.drafts.and_then(|_| drafts.next()).unwrap_or_default(),
            tokens: tokens.by_ref().take(span.sampled_rows()).collect(),
        };
        Ok(spans.iter().map(sampled).collect())
    }

    fn logits(&mut self, row: usize) -> Result<Vec<f32>, EngineError> {
        self.last().logits(row)
    }

    fn overlap_chunks(&mut self, span: &Span) -> bool {
        // The steps themselves will say what is wrong with a span that is refused here.
        let overlaps = self.stages.len() > 1 && self.overlap.is_none() && span.check(&self.plan.limits).is_ok();
        if overlaps {
            self.overlap = Some(Overlap::new(span, self.plan.limits.chunk_tokens));
        }
        overlaps
    }

    fn min_chunk_tokens(&self) -> usize {
        // Every chunk brings the absent experts over PCIe, however short it is.
        let for_experts = rows_for_picks(&self.stages[0].loaded.model.graph, MIN_CHUNK_PICKS).unwrap_or(0);
        let chunk_tokens = self.plan.limits.chunk_tokens;
        if self.plan.cache_slots.is_some() { chunk_tokens } else { for_experts.max(MIN_CHUNK_TOKENS).min(chunk_tokens) }
    }

    fn is_sound(&mut self) -> bool {
        self.overlap = None;
        self.stages.iter().all(|stage| stage.loaded.device.synchronize().is_ok())
    }

    fn plan(&self) -> Option<PlanSummary> {
        Some(self.plan.clone())
    }

    fn expert_counts(&mut self) -> Result<Option<ExpertCounts>, EngineError> {
        let counts = self.loaded().into_iter().filter_map(|own| Some(own.memory.cache.as_ref()?.counts(&*own.device)));
        Ok(counts.collect::<Result<Vec<_>, _>>()?.into_iter().reduce(|sum, own| sum.zip(own, |a, b| a + b)))
    }

    fn sampler(&mut self) -> Option<&mut dyn Sampler> {
        Some(self)
    }

    fn drafter(&mut self) -> Option<&mut dyn Drafter> {
        if self.last().head.is_some() { Some(self) } else { None }
    }

    fn vision(&mut self) -> Option<&mut dyn Vision> {
        if self.stages[0].images.is_some() { Some(self) } else { None }
    }
}

impl Sampler for GpuExecutor {
    fn set_logit_processors(&mut self, sequence: usize, processors: &LogitProcessors) -> Result<(), EngineError> {
        self.processors.set(&*self.stages[self.stages.len() - 1].loaded.device, sequence, processors)
    }

    fn set_token_mask(&mut self, sequence: usize, mask: &[u32]) -> Result<(), EngineError> {
        self.processors.set_token_mask(sequence, mask)
    }

    fn resample(&mut self, row: usize, mask: &[u32]) -> Result<u32, EngineError> {
        let sequence = self.last().step.rows.get(row).map(|row| row.sequence as usize);
        let sampling = self.samplings.iter().copied().find(|sampling| sampling.row as usize == row);
        let (mut sampling, sequence) =
            sampling.zip(sequence).ok_or_else(|| EngineError(format!("the last step sampled from no row {row}")))?;
        sampling.processors.mask = self.processors.place_mask(sequence, mask);
        self.last().resample(sampling)
    }
}

impl Drafter for GpuExecutor {
    fn absorb(&mut self, span: &Span) -> Result<(), EngineError> {
        self.last().absorb(span)
    }

    fn commit(&mut self, kept: &[usize]) -> Result<(), EngineError> {
        check_commit(kept, &self.awaiting_commit)?;
        self.awaiting_commit.clear();
        self.stages.iter().try_for_each(|stage| stage.commit(kept))
    }

    fn draft_logits(&mut self) -> Result<Vec<f32>, EngineError> {
        let Stage { head, loaded, .. } = self.last();
        head.as_ref().ok_or_else(no_head)?.logits(loaded)
    }
}

impl Vision for GpuExecutor {
    fn image_limits(&self) -> ImageLimits {
        self.stages[0].images.as_ref().expect("only an executor with a tower offers `Vision`").tower.limits
    }

    fn show_images(&mut self, sequence: usize, placed: &[PlacedImage]) {
        self.stages[0].images.iter_mut().for_each(|images| images.shown.show(sequence, placed));
    }

    fn encode_image(&mut self, image: &Image) -> Result<Vec<f32>, EngineError> {
        self.borrow_tower().and_then(|(loaded, tower)| images::encode(loaded, tower, image))
    }
}

impl StateCopies for GpuExecutor {
    fn snapshot(&mut self, sequence: usize) -> Result<Vec<u8>, EngineError> {
        StateParts::of_sequence(&self.loaded(), sequence)?.read()
    }

    fn restore(&mut self, sequence: usize, snapshot: &[u8]) -> Result<(), EngineError> {
        StateParts::of_sequence(&self.loaded(), sequence)?.write(snapshot)
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<(), EngineError> {
        StateParts::of_page(&self.loaded(), to)?.copy_from(&StateParts::of_page(&self.loaded(), from)?)
    }

    fn read_page(&mut self, page: u32) -> Result<Vec<u8>, EngineError> {
        StateParts::of_page(&self.loaded(), page)?.read()
    }

    fn write_page(&mut self, page: u32, bytes: &[u8]) -> Result<(), EngineError> {
        StateParts::of_page(&self.loaded(), page)?.write(bytes)
    }

    /// The skeletons' text decides the order of values within a state.
    fn layout(&self) -> String {
        let states = Vec::from_iter(self.stages.iter().map(|stage| &stage.loaded.program.states));
        format!("kernels {states:?} {:?}", sinter_codegen::HEADERS)
    }

    fn host_room(&self) -> HostRoom {
        self.host_room
    }

    fn open_store(&mut self, bytes: usize) -> Option<Box<dyn Store>> {
        // Past the limit on pinning, a whole store in ordinary memory serves better than a sliver of a pinned one.
        if bytes as u64 > self.spare_pinned_bytes { None } else { PinnedStore::open(&self.loaded(), bytes) }
    }
}

impl Tracer for GpuExecutor {
    fn trace(&mut self, spans: &[Span], sink: &mut dyn FnMut(Captured)) -> Result<(), EngineError> {
        self.watch(spans, |stage| stage.trace(spans, sink))
    }

    fn has_fp8_kv_cache(&self) -> bool {
        self.stages[0].loaded.has_fp8_kv_cache
    }
}

impl Profiler for GpuExecutor {
    fn profile(&mut self, spans: &[Span]) -> Result<Vec<LaunchTime>, EngineError> {
        let mut times = Vec::new();
        self.watch(spans, |stage| stage.profile(spans).map(|own| times.extend(own)))?;
        Ok(times)
    }

    fn profile_round(&mut self, spans: &[Span]) -> Result<[Vec<LaunchTime>; 3], EngineError> {
        if self.stages.len() > 1 || !self.stages[0].is_round(spans) {
            return Err(EngineError("a round can be profiled on one GPU only, if it fits one decode step".into()));
        }
        watching::check_profilable(&self.stages[0].loaded)?;
        // This leaves the table rows that the timed run reads.
        self.step(spans)?;
        self.awaiting_commit.clear();
        self.stages[0].profile_round()
    }

    fn profile_image(&mut self, image: &Image) -> Result<Vec<LaunchTime>, EngineError> {
        self.borrow_tower().and_then(|(loaded, tower)| images::profile(loaded, tower, image))
    }
}

fn bytes_per_token(loaded: &Loaded, position: usize) -> u64 {
    loaded.program.single.launches.iter().map(|launch| launch.traffic.bytes(position)).sum()
}

impl Benchmark for GpuExecutor {
    fn bytes_per_token(&self, position: usize) -> u64 {
        self.loaded().into_iter().map(|loaded| bytes_per_token(loaded, position)).sum()
    }

    /// With several stages, this is the rate that one token meets on its way through them all.
    fn measure_bandwidth(&mut self) -> Result<f64, EngineError> {
        let (mut all_bytes, mut seconds) = (0.0, 0.0);
        for loaded in self.loaded() {
            let bytes = bytes_per_token(loaded, 0).max(1) as f64;
            all_bytes += bytes;
            seconds += bytes / bandwidth::measure(&*loaded.device, loaded.memory.weights.largest)?;
        }
        Ok(all_bytes / seconds)
    }

    fn seek_routing(&mut self, first_row: usize) -> Result<(), EngineError> {
        let replaying =
            Vec::from_iter(self.loaded().into_iter().filter_map(|own| Some((own, own.memory.routing.as_ref()?))));
        if replaying.is_empty() {
            return Err(EngineError("no routing trace was loaded".into()));
        }
        replaying.into_iter().try_for_each(|(loaded, routing)| routing.seek(&*loaded.device, first_row))
    }

    fn detour_routing(&mut self, first_row: usize, offset: usize) {
        self.stages.iter_mut().for_each(|stage| stage.detour = (first_row, offset));
    }

    fn limit_link(&mut self, bytes_per_second: f64) -> Result<(), EngineError> {
        if self.plan.cache_slots.is_none() {
            return Err(EngineError("--pcie-limit needs offloaded experts, and all of them are on the GPU".into()));
        }
        self.stages.iter_mut().try_for_each(|Stage { loaded: Loaded { memory, device, .. }, .. }| {
            memory.cache.iter_mut().try_for_each(|cache| cache.limit_link(&**device, bytes_per_second))
        })
    }
}
