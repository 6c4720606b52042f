//! Shares the time between a prompt and the requests that are decoding, by how long its chunks have taken.

use std::time::Duration;

/// While others decode, a chunk is cut so that it makes them pause for about this long.
const PAUSE: Duration = Duration::from_millis(85);
/// The rows of a GEMM's block. A step whose rows are a multiple of this wastes none.
const BLOCK_ROWS: usize = 128;
/// After a chunk, decoding runs for the chunk's time divided by this, and at least one step.
const PREFILL_TO_DECODE_TIME: u32 = 4;
/// The same where chunks can shrink. The prompt then pays for that already, and decoding rides with more chunks.
const SHRUNK_PREFILL_TO_DECODE_TIME: u32 = 24;

/// A chunk that has run.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub sequence: usize,
    pub end: usize,
    /// Of the whole step.
    pub rows: usize,
    pub elapsed: Duration,
}

pub(super) struct Pacing {
    min_tokens: usize,
    max_tokens: usize,
    last: Option<Chunk>,
    decode_credit: Duration,
}

impl Pacing {
    pub fn new(min_tokens: usize, max_tokens: usize) -> Pacing {
        Pacing { min_tokens, max_tokens, last: None, decode_credit: Duration::ZERO }
    }

    /// Whether decoding has used up its share of the time.
    pub fn is_prompts_turn(&self) -> bool {
        self.decode_credit.is_zero()
    }

    /// The most tokens of the next chunk of a sequence's tokens `start..stop`, in a step with `riders` decode rows.
    pub fn chunk_tokens(&self, sequence: usize, (start, stop): (usize, usize), riders: usize) -> usize {
        if riders == 0 || self.min_tokens >= self.max_tokens {
            return self.max_tokens;
        }
        // A token takes longer the later it comes, so only the prompt's own last chunk says what fits the pause.
        let last = self.last.filter(|last| (last.sequence, last.end) == (sequence, start));
        let fitting = last.map_or(0.0, |last| last.rows as f64 * PAUSE.div_duration_f64(last.elapsed)) as usize;
        let rows = fitting.clamp(self.min_tokens, self.max_tokens);
        let rows = if rows > BLOCK_ROWS + riders { rows - rows % BLOCK_ROWS } else { rows + riders };
        // Even chunks leave no short one at the end, which would cost a pass over the weights of its own.
        let (most, left) = (rows.saturating_sub(riders).max(1), stop - start);
        let even = left.div_ceil(left.div_ceil(most));
        most.min((even + riders).next_multiple_of(BLOCK_ROWS) - riders)
    }

    pub fn after_chunk(&mut self, chunk: Chunk) {
        let can_shrink = self.min_tokens < self.max_tokens;
        let share = if can_shrink { SHRUNK_PREFILL_TO_DECODE_TIME } else { PREFILL_TO_DECODE_TIME };
        (self.last, self.decode_credit) = (Some(chunk), (chunk.elapsed / share).max(Duration::from_nanos(1)));
    }

    /// For several chunks that ran together, with no riders.
    pub fn after_overlapped_chunks(&mut self, elapsed: Duration) {
        (self.last, self.decode_credit) = (None, (elapsed / PREFILL_TO_DECODE_TIME).max(Duration::from_nanos(1)));
    }

    pub fn after_decoding(&mut self, elapsed: Duration) {
        self.decode_credit = self.decode_credit.saturating_sub(elapsed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rows and the milliseconds of each step of a prompt of 30,000 tokens, where a step takes `fixed_ms`, and a
    /// row 15 microseconds at the start and twice that at the end.
    fn steps(mut pacing: Pacing, riders: usize, fixed_ms: f64) -> Vec<(usize, f64)> {
        let (mut start, mut steps) = (0, Vec::new());
        while start < 30_000 {
            let end = 30_000.min(start + pacing.chunk_tokens(3, (start, 30_000), riders));
            let rows = end - start + riders;
            let ms = fixed_ms + rows as f64 * 0.015 * (1.0 + (start + end) as f64 / 60_000.0);
            pacing.after_chunk(Chunk { sequence: 3, end, rows, elapsed: Duration::from_secs_f64(ms / 1e3) });
            steps.push((rows, ms));
            start = end;
        }
        steps
    }

    #[test]
    fn chunks_shrink_to_the_pause_only_while_others_decode() {
        let alone = Vec::from_iter(steps(Pacing::new(1024, 8192), 0, 10.0).iter().map(|step| step.0));
        assert_eq!(alone, [8192, 8192, 8192, 5424]);
        let shared = steps(Pacing::new(1024, 8192), 5, 10.0);
        assert!(shared.iter().all(|&(_, ms)| ms < 100.0), "{shared:?}");
        assert!(shared[1..].iter().all(|&(_, ms)| ms > 50.0), "{shared:?}");
        assert!(shared[..shared.len() - 1].iter().all(|&(rows, _)| rows % BLOCK_ROWS == 0), "{shared:?}");
    }

    #[test]
    fn chunks_stay_efficient_where_no_step_fits_the_pause() {
        let slow = steps(Pacing::new(2048, 8192), 5, 500.0);
        assert_eq!(slow.len(), 30_000usize.div_ceil(2048 - 5));
        assert_eq!(steps(Pacing::new(8192, 8192), 5, 500.0).len(), 4);
    }

    #[test]
    fn another_prompts_speed_is_not_trusted() {
        let mut pacing = Pacing::new(1024, 8192);
        pacing.after_chunk(Chunk { sequence: 0, end: 4096, rows: 4096, elapsed: Duration::from_millis(1) });
        assert_eq!([0, 1].map(|sequence| pacing.chunk_tokens(sequence, (4096, 1 << 20), 1)), [8191, 1023]);
    }
}
