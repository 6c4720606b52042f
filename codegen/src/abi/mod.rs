//! The structs and constants that both host and device read. The build script turns them into `abi.cuh`.

mod declare;

pub use declare::{Pointer, PointerMut};

/// A step carries this many changed counts, which is what a round adds. For more, the host uploads the whole table.
pub const MAX_COUNT_EDITS: usize = 8;
/// The most routed linears in one launch whose experts the CPU may share.
pub const MAX_CPU_PRODUCTS: usize = 4;

declare::shared! {
    constants {
        /// In a token's count, marks a token of the prompt. The other bits say how often it was generated.
        IN_PROMPT: u32 = 1 << 31;
        /// What the sampler gives for logits that are not numbers.
        NO_TOKEN: u32 = u32::MAX;
        /// Requests to the host are numbered in steps of this. The launches that the CPU shares take the numbers between.
        REQUEST_STEP: u32 = 16;
        /// The device waits this long for the host, and then fails the step.
        HOST_WAIT_SECONDS: u32 = 5;
    }

    /// The header of a step. Its `Row`s follow it directly. Offsets are in bytes from the header's start.
    #[repr(align(16))]
    struct Step {
        spans: i32,
        /// Of a `SpanRows` for each span.
        spans_offset: u32,
        /// Of a `Sampling` for each row of logits.
        samplings_offset: u32,
        /// For timing rejected drafts: rows from this one on take the routing trace's row `detour` further on.
        first_detoured_row: i32,
        detour: u32,
        padding: [u32; 3],
    }

    /// One token of a step.
    #[repr(align(16))]
    struct Row {
        /// -1 for a draft that the head has yet to sample.
        token: i32,
        position: i32,
        sequence: i32,
        span_first_row: i32,
    }

    /// The rows of a step that belong to one sequence.
    #[repr(align(16))]
    struct SpanRows {
        first_row: i32,
        rows: i32,
        /// Where a span with drafts starts in the log of recurrent updates. -1 for a span whose rows are all kept.
        first_log_row: i32,
        padding: i32,
    }

    /// How to choose a token: temperature, then top-k, top-p and min-p. A temperature of 0 takes the largest logit.
    struct SamplingParams {
        temperature: f32,
        /// 0 keeps every token.
        top_k: u32,
        top_p: f32,
        min_p: f32,
        /// With the position, this fixes the random choice.
        seed: u64,
    }

    /// A new value for an entry of `LogitProcessors::counts`.
    #[repr(align(8))]
    struct CountEdit {
        token: i32,
        count: u32,
    }

    /// What changes a row's logits before sampling. All zeros change nothing.
    struct LogitProcessors {
        /// A bit for each token that is allowed.
        mask: Pointer<u32>,
        /// This table and the next have an entry for each token.
        biases: Pointer<f32>,
        counts: PointerMut<u32>,
        presence: f32,
        frequency: f32,
        repetition: f32,
        /// The last ids of the vocabulary, which are never sampled.
        padding_tokens: i32,
        /// How many of `edits` the sampler stores in `counts`.
        edit_count: i32,
        padding: u32,
        edits: [CountEdit; MAX_COUNT_EDITS],
    }

    /// How the token after one row is sampled.
    struct Sampling {
        processors: LogitProcessors,
        params: SamplingParams,
        /// An index into the step's rows.
        row: i32,
        padding: u32,
    }

    /// An expert that a layer lacks.
    #[repr(align(8))]
    struct Miss {
        /// Within its bank.
        expert: i32,
        /// The expert whose slot it takes, or -1.
        evicted: i32,
    }

    /// A pick whose expert the CPU multiplies by.
    #[repr(align(8))]
    struct CpuPick {
        /// `row * chosen + rank`.
        pick: i32,
        /// An index into the request's `Miss`es.
        miss: i32,
    }

    /// One routed linear of a launch.
    struct CpuProduct {
        /// An index into the bank's matrices.
        matrix: u32,
        /// Where `bf16[row][vectors][cols]` starts in `ExpertCache::cpu_inputs`, in bytes.
        input_offset: u32,
        /// 1, or one for each pick of a row.
        vectors: u32,
    }

    /// What the device asks of the host, in host memory. The first `fetches` misses join the cache, the next `divided`
    /// are as `expert_cache.cuh` describes, and the CPU takes the others whole.
    #[repr(align(16))]
    struct HostRequest {
        /// Written last. A multiple of `REQUEST_STEP`, plus the launch's turn if the request has products.
        number: u32,
        /// 1 once a wait for the host has failed.
        gave_up: u32,
        /// The bank's first expert.
        first_expert: u32,
        misses: u32,
        fetches: u32,
        divided: u32,
        cpu_picks: u32,
        product_count: u32,
        products: [CpuProduct; MAX_CPU_PRODUCTS],
    }

    /// The host's answer, in host memory. The device reads it whole.
    #[repr(align(16))]
    struct HostReply {
        /// Written last: the latest `HostRequest::number` that is done.
        number: u32,
        failed: u32,
        /// As the field of `ExpertCache`.
        cpu_cost: f32,
        padding: u32,
    }

    /// An expert on its way into a slot of the cache.
    struct ExpertCopy {
        from: Pointer<u8>,
        to: PointerMut<u8>,
        /// Where the slot's old contents go, or 0. It may be `from`.
        write_back: PointerMut<u8>,
    }

    /// The slots of one size.
    #[repr(align(8))]
    struct SlotRange {
        first: i32,
        end: i32,
    }

    /// The cache of offloaded experts, which are numbered across all banks. Its `ExpertCopy`s follow it directly.
    struct ExpertCache {
        /// By expert: where kernels read it.
        addresses: PointerMut<u64>,
        /// By expert: its pinned host copy, or 0 if the host has to be asked.
        host_addresses: Pointer<u64>,
        /// By expert: the slots that fit it.
        size_class: Pointer<SlotRange>,
        /// By expert: its slot, or -1.
        slot_of: PointerMut<i32>,
        /// By slot: its expert, or -1.
        owner: PointerMut<i32>,
        /// By slot: a reading of `clock`.
        last_used: PointerMut<u32>,
        slot_addresses: Pointer<u64>,
        /// The address of an expert that the CPU multiplies by.
        stand_in: Pointer<u8>,
        /// The device's own copy of `host_picks`.
        cpu_picks: PointerMut<CpuPick>,

        /// From here to `cpu_sums`, everything is in host memory.
        request: PointerMut<HostRequest>,
        reply: Pointer<HostReply>,
        host_misses: PointerMut<Miss>,
        host_picks: PointerMut<CpuPick>,
        /// By miss: `from` and `write_back`, where the host had to be asked.
        sources: Pointer<ExpertCopy>,
        cpu_inputs: PointerMut<u8>,
        /// `[pick][product][row of its tiles]`.
        cpu_sums: Pointer<f32>,

        hits: u64,
        misses: u64,
        cpu_misses: u64,
        /// What kernels have read over the link.
        fetched_bytes: u64,
        /// For benchmarks: 0, or the least time that a byte takes on the link, in femtoseconds.
        limit_fs: u64,
        /// The layer's copies count their time from then, and as those of this many whole experts and the divided ones.
        held_since_ns: u64,
        held_experts: u32,

        /// Counts launches of `assign_slots`. Wrapping only blurs the order of eviction for a while.
        clock: u32,
        copy_count: u32,
        /// The copies of divided experts, which follow the others in the list.
        divided_count: u32,
        /// The copies that a failed step may not have made.
        doubtful_copies: u32,
        /// The CPU's picks in a route's first launch, and in its later ones: the same, or 0 if all are divided.
        cpu_pick_count: u32,
        later_pick_count: u32,
        /// 1 if the CPU takes every miss, but for those that find an empty slot.
        is_frozen: u32,
        /// The CPU's time for a byte, over the link's.
        cpu_cost: f32,
        /// The bytes that the link moves in the time that a request to the CPU takes by itself.
        trip_bytes: f32,
        /// Request numbers: the last layer's, and the latest that a block has posted, polled for, and seen answered.
        number: u32,
        posted: u32,
        polled: u32,
        answered: u32,
        /// 1 from a failed wait until the host has repaired the cache.
        failed: u32,
        padding: u32,
    }
}

impl SamplingParams {
    pub const GREEDY: SamplingParams = SamplingParams { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };
}

/// A step as kernels read it: the header, and its three tables one after another.
#[derive(Clone, Copy, Default)]
pub struct StepTables<'a> {
    pub rows: &'a [Row],
    pub spans: &'a [SpanRows],
    pub samplings: &'a [Sampling],
    /// `Step::first_detoured_row` and `Step::detour`.
    pub detour: (usize, usize),
}

impl StepTables<'_> {
    /// In bytes from the step's start.
    pub const fn row_offset(row: usize) -> usize {
        size_of::<Step>() + row * size_of::<Row>()
    }

    pub const fn bytes(rows: usize, spans: usize, samplings: usize) -> usize {
        StepTables::row_offset(rows) + spans * size_of::<SpanRows>() + samplings * size_of::<Sampling>()
    }

    /// Fills the start of `out`.
    pub fn write(&self, mut out: &mut [u8]) {
        let header = Step {
            spans: self.spans.len() as i32,
            spans_offset: StepTables::bytes(self.rows.len(), 0, 0) as u32,
            samplings_offset: StepTables::bytes(self.rows.len(), self.spans.len(), 0) as u32,
            first_detoured_row: self.detour.0 as i32,
            detour: self.detour.1 as u32,
            padding: [0; 3],
        };
        use bytemuck::{bytes_of, cast_slice};
        for part in [bytes_of(&header), cast_slice(self.rows), cast_slice(self.spans), cast_slice(self.samplings)] {
            let (own, rest) = out.split_at_mut(part.len());
            own.copy_from_slice(part);
            out = rest;
        }
    }
}
