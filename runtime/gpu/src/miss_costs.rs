//! What the misses of the expert cache are expected to add to a step. The costs are those of `share_misses.cuh`.

use sinter_codegen::Bank;

use crate::miss_server::TRIP_SECONDS;

/// The share of picks that miss an LRU cache of a share of the experts, in published measurements of real routing.
const MISSES_BY_CACHED: [(f64, f64); 6] =
    [(0.0, 1.0), (0.1, 0.322), (0.22, 0.16), (0.33, 0.096), (0.5, 0.063), (1.0, 0.0)];
/// The further misses of an expert that the CPU took, as it stays out of the cache. This is under synthetic routing.
const LATER_MISSES: f64 = 0.25;
/// On an H100, a kernel's reads over PCIe hardly overlap its writes of the evicted expert.
const WRITE_BACK_COST: f64 = 2.0;

pub fn miss_share(cached: f64) -> f64 {
    let around = MISSES_BY_CACHED.array_windows().find(|[_, above]| cached <= above.0);
    around.map_or(0.0, |[below, above]| below.1 + (above.1 - below.1) * (cached - below.0) / (above.0 - below.0))
}

/// The binomial distribution, without its far tails.
fn likely_misses(picks: usize, share: f64) -> impl Iterator<Item = (usize, f64)> {
    let log_power = |base: f64, count: usize| if count == 0 { 0.0 } else { count as f64 * base.ln() };
    let chances = (0..=picks).scan(0.0, move |log_ways: &mut f64, misses| {
        let chance = (*log_ways + log_power(share, misses) + log_power(1.0 - share, picks - misses)).exp();
        *log_ways += ((picks - misses) as f64 / (misses + 1) as f64).ln();
        Some((misses, chance))
    });
    chances.filter(|&(_, chance)| chance > 1e-9)
}

/// In bytes a second.
#[derive(Clone, Copy)]
pub struct MissRates {
    pub link: f64,
    pub cpu: Option<f64>,
    pub may_fetch: bool,
    /// Host memory holds only what the GPU lacks, so the GPU must also ask where each miss lies.
    pub writes_back: bool,
}

impl MissRates {
    /// A layer's mean time for the misses of some rows, whose picks each miss on their own with a chance of `share`.
    /// The first launch reads `first_bytes` of an expert.
    pub fn seconds(&self, bank: &Bank, first_bytes: usize, rows: usize, share: f64) -> f64 {
        let picks = rows * bank.chosen;
        let mean = |share: f64, of: fn((f64, usize)) -> f64| {
            likely_misses(picks, share)
                .map(|(misses, chance)| chance * of(self.best(bank, first_bytes, misses)))
                .sum::<f64>()
        };
        let on_cpu = if self.may_fetch { mean(share, |best| best.1 as f64) / picks as f64 } else { 0.0 };
        mean((share + LATER_MISSES * on_cpu).min(1.0), |best| best.0)
    }

    /// The least time for so many misses, and how many of them then stay out of the cache.
    fn best(&self, bank: &Bank, first_bytes: usize, misses: usize) -> (f64, usize) {
        let (link, later_bytes) = (self.may_fetch.then_some(self.link), bank.expert_bytes - first_bytes);
        let (fetch_cost, asking) = if self.writes_back { (WRITE_BACK_COST, TRIP_SECONDS) } else { (1.0, 0.0) };
        let time = |bytes: f64, rate: Option<f64>, fixed: f64| match bytes {
            0.0 => 0.0,
            _ => rate.map_or(f64::INFINITY, |rate| fixed + bytes / rate),
        };
        let shared = |(fetches, divided): (usize, usize)| {
            let crossing = fetch_cost * (fetches * bank.expert_bytes) as f64 + (divided * later_bytes) as f64;
            let on_cpu = |bytes: usize| time(bytes as f64, self.cpu, TRIP_SECONDS);
            let first = time(crossing, link, asking).max(on_cpu((misses - fetches) * first_bytes));
            (first + on_cpu((misses - fetches - divided) * later_bytes), misses - fetches)
        };
        let shares = (0..=misses).flat_map(|fetches| (0..=misses - fetches).map(move |divided| (fetches, divided)));
        let charged = |&(seconds, on_cpu): &(f64, usize)| {
            seconds + LATER_MISSES * (on_cpu * bank.expert_bytes) as f64 / self.link
        };
        shares.map(shared).min_by(|a, b| charged(a).total_cmp(&charged(b))).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misses_cost_their_bytes_over_the_link_and_half_as_much_beside_an_equal_cpu() {
        let bank =
            Bank { experts: 64, expert_bytes: 1000, matrices: vec![], first_expert: 0, chosen: 4, decode_rows: 8 };
        let link = MissRates { link: 100.0, cpu: None, may_fetch: true, writes_back: false };
        let (both, lone) = (MissRates { cpu: Some(100.0), ..link }, Bank { chosen: 1, ..bank.clone() });
        let cases = [
            (link.seconds(&bank, 600, 1, 0.25), 10.0),
            (link.seconds(&bank, 600, 3, 0.25), 30.0),
            (MissRates { writes_back: true, ..link }.seconds(&bank, 600, 1, 0.25), 20.0),
            (link.seconds(&Bank { chosen: 256, ..bank.clone() }, 600, 8, 0.125) / 256.0, 10.0),
            (both.seconds(&bank, 1000, 1, 1.0), 20.0),
            (MissRates { may_fetch: false, ..both }.seconds(&bank, 600, 1, 1.0), 40.0),
            // A lone miss is divided, and then comes back now and then.
            (both.seconds(&lone, 600, 1, 1.0), 6.0),
            (both.seconds(&lone, 600, 1, 0.4), 3.0),
        ];
        assert!(cases.iter().all(|(seconds, expected)| (seconds - expected).abs() < 1e-3), "{cases:?}");
        assert_eq!([0.0, 0.22, 1.0].map(|cached| (100.0 * miss_share(cached)).round()), [100.0, 16.0, 0.0]);
    }
}
