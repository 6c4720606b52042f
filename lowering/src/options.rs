//! What the compiler is told about the card and the way of serving.

use crate::Tuning;

/// The rows of `Schedule::batch`, which are the columns of one `mma`.
pub const DECODE_ROWS: usize = 8;
/// The most rows of `Schedule::wide`, and the most that one launch samples from.
pub const MAX_WIDE_ROWS: usize = 64;

/// The name of the pass that joins launches by PDL.
pub const DEPENDENT_LAUNCH: &str = "dependent_launch";
/// The name of the pass that fits the blocks of decoding matmuls to the card, and has a GEMV's prefetch as they go.
pub const ONE_WAVE: &str = "one_wave";

#[derive(Clone, Debug, Default)]
pub struct CompileOptions {
    /// The compute capability times ten. Only 90 gets kernels of its own.
    pub sm: u32,
    /// Decides tile sizes and split-K.
    pub multiprocessors: usize,
    /// The most rows of a prefill step. It sizes the prefill arena, and is at most 32,768.
    pub chunk_tokens: usize,
    /// The same for `Schedule::long_prefill`.
    pub long_chunk_tokens: Option<usize>,
    /// The same for `Schedule::short_prefill`.
    pub short_chunk_tokens: Option<usize>,
    /// The most rows of `Schedule::wide`, from above `DECODE_ROWS` to `MAX_WIDE_ROWS`.
    pub wide_rows: Option<usize>,
    /// With a draft head: the most rows with drafts in a prefill step. It sizes the rollback log.
    pub draft_rows: usize,
    /// The most rows of each entry's launch list, for those that do not take `chunk_tokens`. They are at most 65,535.
    pub entry_rows: Vec<(String, usize)>,
    /// The longest sequence. It fixes the width of the page table.
    pub context_tokens: usize,
    /// Experts live in host memory behind a cache, instead of all on the device.
    pub offload_experts: bool,
    /// With `offload_experts`: a launch may take the sums of a missing expert from the host.
    pub cpu_experts: bool,
    /// The host fetches the rows of streamed tables for each step, instead of holding the whole table.
    pub stage_tables: bool,
    /// Attention keeps its keys and values in 8 bits.
    pub fp8_kv_cache: bool,
    /// Routers still run, but experts are chosen by `Arg::RoutingTrace`.
    pub replay_routing: bool,
    /// The program will be cut by `Program::stage`.
    pub cut_layers: bool,
    /// Names from `optional_passes`.
    pub disabled_passes: Vec<String>,
    /// Whether a step of one row runs in a persistent kernel. `None` leaves that to `tuning`.
    pub persistent: Option<bool>,
    pub tuning: Tuning,
}

impl CompileOptions {
    /// The rows of `Schedule::head`. It reads its weights once for all that a step with few rows samples from.
    pub(crate) fn head_rows(&self) -> usize {
        let verified = self.short_chunk_tokens.map_or(0, |rows| rows.min(self.draft_rows));
        verified.max(self.wide_rows.unwrap_or(0)).clamp(DECODE_ROWS, MAX_WIDE_ROWS)
    }

    pub(crate) fn runs(&self, pass: &str) -> bool {
        self.disabled_passes.iter().all(|name| name != pass)
    }
}
