//! Prometheus metrics. Those that mean what vLLM's do have its names, so that its dashboards work.

use std::time::Duration;

use prometheus_client::encoding::prometheus_text;
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use sinter_engine::{PlanSummary, Stats};

const BUCKETS_S: [f64; 13] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];

/// What the server counts itself. The engine has the other figures.
pub struct Metrics {
    outcomes: Family<[(&'static str, &'static str); 1], Counter>,
    first_token: Histogram,
    total: Histogram,
}

impl Metrics {
    pub fn new() -> Metrics {
        Metrics {
            outcomes: Family::default(),
            first_token: Histogram::new(BUCKETS_S),
            total: Histogram::new(BUCKETS_S),
        }
    }

    pub fn record(&self, outcome: &'static str, first_token: Option<Duration>, total: Duration) {
        self.outcomes.get_or_create(&[("finished_reason", outcome)]).inc();
        first_token.iter().for_each(|time| self.first_token.observe(time.as_secs_f64()));
        self.total.observe(total.as_secs_f64());
    }

    pub fn text(&self, model: &str, stats: &Stats, plan: Option<&PlanSummary>) -> String {
        let mut registry = Registry::with_labels([("model_name".into(), model.to_owned().into())].into_iter());
        let gauges = [
            ("vllm:num_requests_running", "Requests that are running", stats.running as u64),
            ("vllm:num_requests_waiting", "Requests that wait for their turn", stats.waiting as u64),
            ("sinter:pages", "Pages of the KV cache", stats.pages as u64),
            ("sinter:pages_cached", "Pages that only the prefix cache holds", stats.pages_cached as u64),
            ("sinter:pages_spilled", "Pages of the prefix cache in host memory", stats.pages_spilled as u64),
            ("sinter:snapshot_bytes", "Snapshots of the prefix cache in host memory", stats.snapshot_bytes as u64),
            ("sinter:prefix_cache_disk_bytes", "The size of the prefix cache on disk", stats.disk_bytes),
        ];
        gauges.into_iter().for_each(|(name, help, value)| registry.register(name, help, ConstGauge::new(value)));
        let usage = ConstGauge::new(stats.pages_used as f64 / stats.pages.max(1) as f64);
        registry.register("vllm:kv_cache_usage_perc", "The share of pages that running requests hold", usage);

        // The library adds `_total` to a counter's name.
        let mut counters = vec![
            ("vllm:prompt_tokens", "Tokens of prompts", stats.prompt_tokens),
            ("vllm:generation_tokens", "Generated tokens", stats.generated_tokens),
            ("vllm:prefix_cache_queries", "Prompt tokens that were looked up", stats.prompt_tokens),
            ("vllm:prefix_cache_hits", "Prompt tokens that were not recomputed", stats.cached_tokens),
            ("sinter:prefix_cache_disk_hits", "Prompt tokens that were read from the disk", stats.disk_tokens),
            ("vllm:num_preemptions", "Times that a request gave its pages up", stats.preemptions),
            ("vllm:spec_decode_num_drafts", "Rounds of speculation", stats.rounds),
            ("vllm:spec_decode_num_draft_tokens", "Drafted tokens", stats.drafted_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were accepted", stats.accepted_tokens),
            ("sinter:steps", "Steps that the executor has run", stats.steps),
        ];
        if let Some(experts) = stats.experts {
            counters.push(("sinter:expert_cache_hits", "Experts that decoding found on the GPU", experts.hits));
            counters.push(("sinter:expert_cache_misses", "Experts that decoding did not find there", experts.misses));
        }
        counters.into_iter().for_each(|(name, help, value)| registry.register(name, help, ConstCounter::new(value)));

        let memory = Family::<[(&'static str, String); 2], Gauge>::default();
        for (place, parts) in plan.into_iter().flat_map(|plan| [("device", &plan.device), ("host", &plan.host)]) {
            for (part, bytes) in &parts.0 {
                memory.get_or_create(&[("place", place.into()), ("part", part.to_string())]).set(*bytes as i64);
            }
        }
        registry.register("sinter:memory_bytes", "The memory plan", memory);
        registry.register("vllm:request_success", "Requests that have ended", self.outcomes.clone());
        registry.register("vllm:time_to_first_token_seconds", "Time to the first token", self.first_token.clone());
        registry.register("vllm:e2e_request_latency_seconds", "Time to the last token", self.total.clone());
        let mut text = String::new();
        // Writing to a string cannot fail.
        _ = prometheus_text::encode(&mut text, &registry);
        // The library writes a bucket's whole bound without `.0`, which would rename its series.
        let whole_bounds = BUCKETS_S.iter().filter(|bound| bound.fract() == 0.0);
        whole_bounds.fold(text, |text, bound| text.replace(&format!(",le=\"{bound}\""), &format!(",le=\"{bound:?}\"")))
    }
}
