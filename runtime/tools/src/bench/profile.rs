//! Where the time of a step goes, kernel by kernel.

use std::fmt;
use std::time::Instant;

use sinter_engine::sampling::random_bits;
use sinter_engine::{Backend, EngineError, ExpertCounts, LaunchTime, Span, median};

/// Each figure is the median of this many steps.
const RUNS: usize = 9;
/// An executor with more sequences is profiled with only this many too.
const FEWER_STREAMS: [usize; 2] = [4, 16];

#[derive(Clone, Debug)]
pub struct StepProfile {
    pub title: String,
    /// The whole step as the host sees it.
    pub seconds: f64,
    /// In the order in which they ran.
    pub launches: Vec<LaunchTime>,
}

impl StepProfile {
    /// Each kernel's count of launches, and their sum under the name of the first.
    fn kernels(&self) -> Vec<(usize, LaunchTime)> {
        let mut kernels: Vec<(usize, LaunchTime)> = Vec::new();
        for time in &self.launches {
            match kernels.iter_mut().find(|(_, sum)| sum.kernel == time.kernel) {
                Some((count, sum)) => {
                    (*count, sum.seconds, sum.bytes) = (*count + 1, sum.seconds + time.seconds, sum.bytes + time.bytes);
                }
                None => kernels.push((1, time.clone())),
            }
        }
        kernels
    }
}

/// Its `Display` is a table for each step, with the largest loss against the bandwidth first.
#[derive(Clone, Debug)]
pub struct Profile {
    pub bandwidth_bytes_per_second: f64,
    pub steps: Vec<StepProfile>,
    pub experts: Option<ExpertCounts>,
}

/// Profiles the last chunk of a random prompt, one stream decoding after it, and all sequences decoding together.
pub fn profile(executor: &mut dyn Backend, prompt_tokens: usize) -> Result<Profile, EngineError> {
    let limits = executor.limits();
    let (bandwidth, total_tokens) = (executor.measure_bandwidth()?, prompt_tokens.saturating_add(4 * RUNS));
    let short_pages = (2 * RUNS).div_ceil(limits.page_tokens);
    let long_pages = total_tokens.div_ceil(limits.page_tokens);
    if prompt_tokens == 0 || total_tokens > limits.context_tokens {
        let most = limits.context_tokens.saturating_sub(4 * RUNS);
        return Err(EngineError(format!(
            "this context can profile a prompt of 1 to {most} tokens, not {prompt_tokens}"
        )));
    }
    // The sequences after the first are short, and start with the batch.
    let streams = limits.sequences.min(1 + limits.pages.saturating_sub(long_pages) / short_pages);
    let pages: Vec<u32> = (0..(long_pages + (streams - 1) * short_pages) as u32).collect();
    let pages: Vec<&[u32]> =
        std::iter::once(&pages[..long_pages]).chain(pages[long_pages..].chunks(short_pages)).collect();
    let token =
        |sequence: usize, at: usize| (random_bits(sequence as u64, at as u64) % limits.vocabulary as u64) as u32;
    let tokens: Vec<Vec<u32>> =
        (0..streams).map(|sequence| (0..total_tokens).map(|at| token(sequence, at)).collect()).collect();
    let span = |sequence: usize, start: usize, end: usize| {
        Span::new(sequence, &tokens[sequence][..end], start, pages[sequence])
    };

    let last_chunk = (prompt_tokens - 1) / limits.chunk_tokens * limits.chunk_tokens;
    let title = format!("prefill of tokens {last_chunk}..{prompt_tokens}");
    for start in (0..last_chunk).step_by(limits.chunk_tokens) {
        executor.step(&[span(0, start, start + limits.chunk_tokens)])?;
    }
    // Running the chunk again spoils the sequence's state, which changes no timing.
    let mut steps = vec![measure(executor, title, 2, |_| vec![span(0, last_chunk, prompt_tokens)])?];
    let title = format!("one stream, decoding at position {prompt_tokens}");
    steps.push(measure(executor, title, RUNS, |step| vec![span(0, prompt_tokens + step, prompt_tokens + step + 1)])?);
    for streams in FEWER_STREAMS.into_iter().filter(|&fewer| fewer < streams).chain((streams > 1).then_some(streams)) {
        steps.push(measure(executor, format!("{streams} streams, decoding"), RUNS, |step| {
            let position = |sequence| if sequence == 0 { prompt_tokens + 2 * RUNS + step } else { step };
            (0..streams).map(|sequence| span(sequence, position(sequence), position(sequence) + 1)).collect()
        })?);
    }
    Ok(Profile { bandwidth_bytes_per_second: bandwidth, steps, experts: executor.expert_counts()? })
}

/// Profiles one stream, and then all sequences, decoding from their start.
pub(crate) fn profile_decoding(executor: &mut dyn Backend) -> Result<Vec<StepProfile>, EngineError> {
    let limits = executor.limits();
    let (steps, own_pages) = (2 * RUNS, (2 * RUNS).div_ceil(limits.page_tokens));
    let pages = Vec::from_iter(0..(limits.sequences * own_pages) as u32);
    let tokens = (0..limits.sequences * steps).map(|at| (random_bits(0, at as u64) % limits.vocabulary as u64) as u32);
    let tokens = Vec::from_iter(tokens);
    let span = |sequence: usize, step: usize| {
        Span::new(sequence, &tokens[sequence * steps..][..=step], step, &pages[sequence * own_pages..][..own_pages])
    };
    let one = measure(executor, "one stream".into(), RUNS, |step| vec![span(0, step)])?;
    let all = |step| (0..limits.sequences).map(|sequence| span(sequence, step)).collect();
    Ok(vec![one, measure(executor, format!("{} streams", limits.sequences), RUNS, all)?])
}

/// Runs `runs` plain steps and as many profiled ones, on the spans that `spans_of` gives for each.
fn measure<'a>(
    executor: &mut dyn Backend,
    title: String,
    runs: usize,
    spans_of: impl Fn(usize) -> Vec<Span<'a>>,
) -> Result<StepProfile, EngineError> {
    let (mut wholes, mut profiles) = (Vec::new(), Vec::new());
    for step in 0..2 * runs {
        let spans = spans_of(step);
        if step < runs {
            let start = Instant::now();
            executor.step(&spans)?;
            wholes.push(start.elapsed().as_secs_f64());
        } else {
            profiles.push(executor.profile(&spans)?);
        }
    }
    Ok(StepProfile { title, seconds: median(&mut wholes), launches: typical_times(&profiles) })
}

/// Each launch with the median of its times in several runs.
pub(crate) fn typical_times(runs: &[Vec<LaunchTime>]) -> Vec<LaunchTime> {
    let typical = |(index, time): (usize, &LaunchTime)| LaunchTime {
        seconds: median(&mut Vec::from_iter(runs.iter().map(|run| run[index].seconds))),
        ..time.clone()
    };
    runs[0].iter().enumerate().map(typical).collect()
}

impl fmt::Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let bandwidth = self.bandwidth_bytes_per_second;
        writeln!(out, "Measured bandwidth: {:.1} GB/s. Bytes are those of one row.", bandwidth / 1e9)?;
        let loss = |time: &LaunchTime| time.seconds - time.bytes as f64 / bandwidth;
        for step @ StepProfile { title, seconds, .. } in &self.steps {
            let (launches, mut kernels) = (step.launches.len(), step.kernels());
            kernels.sort_by(|a, b| loss(&b.1).total_cmp(&loss(&a.1)));
            let device_ms = step.launches.iter().map(|time| 1e3 * time.seconds).sum::<f64>();
            writeln!(
                out,
                "\n{title}: {:.3} ms; its {launches} launches on the device: {device_ms:.3} ms",
                1e3 * seconds
            )?;
            writeln!(out, "  loss µs   total µs  launches   µs each   MB each  bandwidth  kernel (first launch)")?;
            for (launches, LaunchTime { kernel, launch, seconds, bytes, .. }) in &kernels {
                let (ideal, count) = (*bytes as f64 / bandwidth, *launches as f64);
                writeln!(
                    out,
                    "{:9.0} {:10.0} {launches:9} {:9.1} {:9.2} {:9.0}%  {kernel} ({launch})",
                    1e6 * (seconds - ideal),
                    1e6 * seconds,
                    1e6 * seconds / count,
                    *bytes as f64 / 1e6 / count,
                    100.0 * ideal / seconds,
                )?;
            }
        }
        match self.experts {
            Some(ExpertCounts { hits, misses, .. }) => writeln!(out, "\nExpert cache: {hits} hits, {misses} misses"),
            None => Ok(()),
        }
    }
}
