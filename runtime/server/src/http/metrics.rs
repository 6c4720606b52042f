//! Prometheus metrics. Those that mean what vLLM's do have its names, so that its dashboards work.

use std::collections::BTreeMap;
use std::time::Duration;

use sinter_engine::{PlanSummary, Stats};

const BUCKETS_S: [f64; 14] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, f64::INFINITY];

#[derive(Default)]
struct Histogram {
    at_most: [u64; BUCKETS_S.len()],
    sum_s: f64,
}

impl Histogram {
    fn record(&mut self, time: Duration) {
        self.sum_s += time.as_secs_f64();
        for (count, bound) in self.at_most.iter_mut().zip(BUCKETS_S) {
            *count += u64::from(time.as_secs_f64() <= bound);
        }
    }

    fn text(&self, name: &str, label: &str) -> String {
        let mut text = format!("# TYPE {name} histogram\n");
        for (count, bound) in self.at_most.iter().zip(BUCKETS_S) {
            let bound = if bound.is_finite() { format!("{bound:?}") } else { "+Inf".into() };
            text += &format!("{name}_bucket{{{label},le=\"{bound}\"}} {count}\n");
        }
        let count = self.at_most[BUCKETS_S.len() - 1];
        text + &format!("{name}_sum{{{label}}} {}\n{name}_count{{{label}}} {count}\n", self.sum_s)
    }
}

#[derive(Default)]
pub struct Metrics {
    outcomes: BTreeMap<&'static str, u64>,
    first_token: Histogram,
    total: Histogram,
}

impl Metrics {
    pub fn record(&mut self, outcome: &'static str, first_token: Option<Duration>, total: Duration) {
        *self.outcomes.entry(outcome).or_default() += 1;
        if let Some(time) = first_token {
            self.first_token.record(time);
        }
        self.total.record(total);
    }

    pub fn text(&self, model: &str, stats: &Stats, plan: Option<&PlanSummary>) -> String {
        let label = format!("model_name=\"{}\"", model.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"));
        let mut values = vec![
            ("vllm:num_requests_running", stats.running as f64),
            ("vllm:num_requests_waiting", stats.waiting as f64),
            ("vllm:kv_cache_usage_perc", stats.pages_used as f64 / stats.pages.max(1) as f64),
            ("vllm:prompt_tokens_total", stats.prompt_tokens as f64),
            ("vllm:generation_tokens_total", stats.generated_tokens as f64),
            ("vllm:prefix_cache_queries_total", stats.prompt_tokens as f64),
            ("vllm:prefix_cache_hits_total", stats.cached_tokens as f64),
            ("vllm:num_preemptions_total", stats.preemptions as f64),
            ("vllm:spec_decode_num_drafts_total", stats.rounds as f64),
            ("vllm:spec_decode_num_draft_tokens_total", stats.drafted_tokens as f64),
            ("vllm:spec_decode_num_accepted_tokens_total", stats.accepted_tokens as f64),
            ("sinter:pages", stats.pages as f64),
            ("sinter:pages_cached", stats.pages_cached as f64),
            ("sinter:pages_spilled", stats.pages_spilled as f64),
            ("sinter:snapshot_bytes", stats.snapshot_bytes as f64),
            ("sinter:steps_total", stats.steps as f64),
        ];
        if let Some(experts) = stats.experts {
            values.push(("sinter:expert_cache_hits_total", experts.hits as f64));
            values.push(("sinter:expert_cache_misses_total", experts.misses as f64));
        }
        let mut text = String::new();
        for (name, value) in values {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            text += &format!("# TYPE {name} {kind}\n{name}{{{label}}} {value}\n");
        }
        text += "# TYPE sinter:memory_bytes gauge\n";
        for (place, parts) in plan.into_iter().flat_map(|plan| [("device", &plan.device), ("host", &plan.host)]) {
            for (part, bytes) in &parts.0 {
                text += &format!("sinter:memory_bytes{{{label},place=\"{place}\",part=\"{part}\"}} {bytes}\n");
            }
        }
        text += "# TYPE vllm:request_success_total counter\n";
        for (outcome, count) in &self.outcomes {
            text += &format!("vllm:request_success_total{{{label},finished_reason=\"{outcome}\"}} {count}\n");
        }
        text += &self.first_token.text("vllm:time_to_first_token_seconds", &label);
        text + &self.total.text("vllm:e2e_request_latency_seconds", &label)
    }
}
