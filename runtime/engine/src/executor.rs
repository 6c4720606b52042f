//! What the scheduler asks of whatever runs the graph. `instruments.rs` has what only the tools ask.

use crate::{
    EngineError, Image, ImageLimits, Limits, LogitProcessors, PlacedImage, PlanSummary, Sampled, Span, StateCopies,
};

/// How often decoding has found an offloaded expert in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertCounts {
    pub hits: u64,
    pub misses: u64,
    /// What decoding has brought over the link, at once or beside later layers.
    pub missed_bytes: u64,
    /// The misses that the CPU computed.
    pub cpu_misses: u64,
    /// What prefills have copied to the device, and the experts that the CPU computed for them instead.
    pub streamed_bytes: u64,
    pub prompt_cpu_experts: u64,
    /// The experts that were read from the checkpoint since loading, and that were written back to host memory.
    pub disk_reads: u64,
    pub write_backs: u64,
}

impl ExpertCounts {
    /// Combines each count with the other's.
    pub fn zip(self, other: ExpertCounts, combine: fn(u64, u64) -> u64) -> ExpertCounts {
        ExpertCounts {
            hits: combine(self.hits, other.hits),
            misses: combine(self.misses, other.misses),
            missed_bytes: combine(self.missed_bytes, other.missed_bytes),
            cpu_misses: combine(self.cpu_misses, other.cpu_misses),
            streamed_bytes: combine(self.streamed_bytes, other.streamed_bytes),
            prompt_cpu_experts: combine(self.prompt_cpu_experts, other.prompt_cpu_experts),
            disk_reads: combine(self.disk_reads, other.disk_reads),
            write_backs: combine(self.write_backs, other.write_backs),
        }
    }
}

pub trait Executor: StateCopies + Send {
    fn limits(&self) -> Limits;

    /// Runs the spans in one pass over the weights, and samples what follows each. If any has drafts,
    /// `Drafter::commit` must come before that sequence's next step.
    fn step(&mut self, spans: &[Span]) -> Result<Vec<Sampled>, EngineError>;

    /// The logits of a row of the last step. Rows count the tokens of its spans in order.
    fn logits(&mut self, row: usize) -> Result<Vec<f32>, EngineError>;

    /// Offers a span of several chunks, so that the executor may work on more than one at a time. If it returns true,
    /// the next steps must be exactly those chunks. Until the last, only `logits` and `Drafter::absorb` see valid
    /// state.
    fn overlap_chunks(&mut self, _span: &Span) -> bool {
        false
    }

    /// The shortest chunk that still reads a prompt at close to full speed. Chunks shrink no further for the sake of
    /// the requests that are decoding.
    fn min_chunk_tokens(&self) -> usize {
        self.limits().chunk_tokens
    }

    /// After a failed step: whether the executor can go on. That step has then spoilt only its own sequences.
    fn is_sound(&mut self) -> bool {
        false
    }

    /// The memory that the executor took.
    fn plan(&self) -> Option<PlanSummary> {
        None
    }

    /// `None` when no expert is offloaded.
    fn expert_counts(&mut self) -> Result<Option<ExpertCounts>, EngineError> {
        Ok(None)
    }

    /// `None` if steps sample with `sampling::sample`. The scheduler then applies logit processors on the host.
    fn sampler(&mut self) -> Option<&mut dyn Sampler> {
        None
    }

    /// `None` without a draft head.
    fn drafter(&mut self) -> Option<&mut dyn Drafter> {
        None
    }

    /// `None` without a vision tower.
    fn vision(&mut self) -> Option<&mut dyn Vision> {
        None
    }
}

/// A sampler on the device. It makes other use of a seed than the host's does, so it must choose all of a reply.
pub trait Sampler {
    /// Sets what changes a sequence's logits before each sample, until the next call.
    fn set_logit_processors(&mut self, sequence: usize, processors: &LogitProcessors) -> Result<(), EngineError>;

    /// Restricts the first sample of the sequence's next step to a `Constraint::mask`.
    fn set_token_mask(&mut self, sequence: usize, mask: &[u32]) -> Result<(), EngineError>;

    /// What the last step would have sampled after `row`, had it known the row's mask.
    fn resample(&mut self, row: usize, mask: &[u32]) -> Result<u32, EngineError>;
}

/// A draft head. Its entry `i` comes from the model's hidden state at token `i`, and from token `i + 1`. Entries live
/// in the sequence's own pages, and the last hidden states in its fixed-size state.
pub trait Drafter {
    /// Adds the entries from `span.start` up to the one that takes the span's last token. They are either at most
    /// `MAX_BACKLOG` recent ones, or all from the last step.
    fn absorb(&mut self, span: &Span) -> Result<(), EngineError>;

    /// `kept` has an entry for each span of the last step that had drafts. Leaves its sequence as if only that many of
    /// its rows had run, which is at least one.
    fn commit(&mut self, kept: &[usize]) -> Result<(), EngineError>;

    /// The head's logits for the last draft of the last step that had any.
    fn draft_logits(&mut self) -> Result<Vec<f32>, EngineError>;
}

/// A vision tower.
pub trait Vision {
    fn image_limits(&self) -> ImageLimits;

    /// Sets the images among a sequence's tokens, in order, until the next call. Each is encoded when a step reaches
    /// it.
    fn show_images(&mut self, sequence: usize, images: &[PlacedImage]);

    /// What the tower gives in place of the embeddings of an image's tokens. It discards the last step's logits.
    fn encode_image(&mut self, image: &Image) -> Result<Vec<f32>, EngineError>;
}
