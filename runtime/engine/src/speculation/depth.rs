//! Chooses the depth that gives the most tokens per second, from the acceptance and the times of recent steps.

use std::collections::VecDeque;

use super::Speculation;
use crate::{Limits, MAX_DRAFTS};

/// What is known of acceptance fades by this share with each step, since it follows the text.
const FADING: f64 = 1.0 / 64.0;
/// One step in this many tries another depth, so that no estimate stays stale. These probes are all that `auto`
/// costs when no draft is accepted.
const PROBE_STEPS: u64 = 48;
const KEPT_TIMES: usize = 16;
/// The first steps at a depth also capture its graphs, so fewer times than this say little.
const TRUSTED_TIMES: usize = 4;
/// The share of a plain step that a draft is hoped to cost until it has been timed.
const HOPED_DRAFT_COST: f64 = 0.1;

#[derive(Clone, Default)]
struct Times(VecDeque<f64>);

impl Times {
    /// The mean of the middle half.
    fn typical(&self) -> Option<f64> {
        let mut sorted = Vec::from_iter(self.0.iter().copied());
        sorted.sort_by(f64::total_cmp);
        let middle = &sorted[sorted.len() / 4..sorted.len() - sorted.len() / 4];
        (sorted.len() >= TRUSTED_TIMES).then(|| middle.iter().sum::<f64>() / middle.len() as f64)
    }
}

pub(crate) struct DepthChooser {
    mode: Speculation,
    /// Fading counts of the drafts that were accepted, and of those whose predecessors all were.
    accepted: f64,
    judged: f64,
    /// Indexed by the count of sequences less one, and then by depth.
    times: Vec<Vec<Times>>,
    steps: u64,
}

impl DepthChooser {
    /// Drafts do not take a step beyond `Limits::decode_rows`, which would cost more than they can save.
    pub fn new(mode: Speculation, limits: &Limits) -> DepthChooser {
        let depths = |sequences: usize| {
            let rows = if sequences <= limits.decode_rows { limits.decode_rows } else { usize::MAX };
            (rows.min(limits.draft_rows) / sequences).clamp(1, MAX_DRAFTS + 1)
        };
        let times = (1..=limits.sequences).map(|sequences| vec![Times::default(); depths(sequences)]).collect();
        DepthChooser { mode, accepted: 2.0, judged: 3.0, times, steps: 0 }
    }

    pub fn choose(&self, sequences: usize) -> usize {
        let times = &self.times[sequences - 1];
        let deepest = times.len() - 1;
        match self.mode {
            Speculation::Off => 0,
            Speculation::Depth(depth) => depth.min(deepest),
            Speculation::Auto => {
                let Some(plain) = times[0].typical() else { return 0 };
                let best = self.best(times, plain);
                match (self.steps % PROBE_STEPS, self.steps / PROBE_STEPS % 3) {
                    (1.., _) => best,
                    (_, 0) if best > 0 => 0,
                    (_, 1) if best > 0 => best - 1,
                    _ => deepest.min(best + 1),
                }
            }
        }
    }

    /// Looks no further than the first depth that has not been timed.
    fn best(&self, times: &[Times], plain: f64) -> usize {
        let acceptance = self.accepted / self.judged;
        let (mut best, mut tokens, mut seconds) = ((0, 1.0 / plain), 1.0, plain);
        for (depth, times) in times.iter().enumerate().skip(1) {
            let timed = times.typical();
            tokens += acceptance.powi(depth as i32);
            seconds = timed.unwrap_or(seconds + HOPED_DRAFT_COST * plain);
            if tokens / seconds > best.1 {
                best = (depth, tokens / seconds);
            }
            if timed.is_none() {
                break;
            }
        }
        best.0
    }

    /// `kept` has the rows that each sequence kept of a step with `depth` drafts.
    pub fn observe(&mut self, depth: usize, kept: &[usize], seconds: f64) {
        self.steps += 1;
        let times = &mut self.times[kept.len() - 1][depth].0;
        times.truncate(KEPT_TIMES - 1);
        times.push_front(seconds);
        // A batch too large to draft learns nothing, and must not fade the counts to zero.
        if self.judged > 1.0 {
            self.accepted *= 1.0 - FADING;
            self.judged *= 1.0 - FADING;
        }
        self.accepted += kept.iter().map(|kept| kept - 1).sum::<usize>() as f64;
        self.judged += kept.iter().map(|&kept| kept.min(depth)).sum::<usize>() as f64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampling::random_bits;

    const LIMITS: Limits = Limits {
        vocabulary: 1,
        sequences: 12,
        chunk_tokens: 64,
        step_rows: 64,
        decode_rows: 8,
        draft_rows: 48,
        context_tokens: 1,
        page_tokens: 1,
        pages: 1,
    };

    /// Tokens per plain step's time, where a draft costs `cost` of one, and is accepted with the chance `acceptance`.
    fn speed(chooser: &mut DepthChooser, acceptance: f64, cost: f64, steps: u64) -> f64 {
        let (mut tokens, mut seconds) = (0, 0.0);
        for step in 0..steps {
            let depth = chooser.choose(1);
            let is_accepted = |&draft: &u64| (random_bits(step, draft) as f64) < acceptance * u64::MAX as f64;
            let kept = 1 + (0..depth as u64).take_while(is_accepted).count();
            let time = (1.0 + cost * depth as f64) * (0.95 + 0.1 * (random_bits(step, 99) % 100) as f64 / 100.0);
            chooser.observe(depth, &[kept], time);
            (tokens, seconds) = (tokens + kept, seconds + time);
        }
        tokens as f64 / seconds
    }

    #[test]
    fn auto_costs_little_when_no_draft_is_accepted_and_recovers_when_they_are() {
        for cost in [0.2, 0.6] {
            let mut chooser = DepthChooser::new(Speculation::Auto, &LIMITS);
            assert!(speed(&mut chooser, 0.0, cost, 1000) > 0.975);
            assert!(speed(&mut chooser, 0.95, cost, 1000) > 1.2);
            speed(&mut chooser, 0.0, cost, 300);
            assert!(speed(&mut chooser, 0.0, cost, 1000) > 0.975);
        }
    }

    #[test]
    fn auto_comes_close_to_the_best_fixed_depth() {
        for (acceptance, cost) in [(0.4, 0.2), (0.7, 0.2), (0.9, 0.1), (0.5, 0.7)] {
            let run = |mode| speed(&mut DepthChooser::new(mode, &LIMITS), acceptance, cost, 4000);
            let best = (0..=MAX_DRAFTS).map(|depth| run(Speculation::Depth(depth))).fold(0.0, f64::max);
            assert!(run(Speculation::Auto) > 0.95 * best, "{acceptance}, {cost}");
        }
    }

    #[test]
    fn drafts_fill_the_rows_that_a_batch_leaves_in_its_bucket() {
        let chooser = DepthChooser::new(Speculation::Depth(5), &LIMITS);
        assert_eq!([1, 2, 3, 4, 5, 8, 9, 12].map(|sequences| chooser.choose(sequences)), [5, 3, 1, 1, 0, 0, 4, 3]);
    }
}
