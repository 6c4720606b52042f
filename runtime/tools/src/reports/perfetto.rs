//! Writes profiles in the Trace Event format, with a track for each step.

use serde_json::{Value, json};
use sinter_engine::LaunchTime;

use crate::bench::Profile;

pub fn trace(profiles: &[Profile]) -> Value {
    let mut events = Vec::new();
    for (track, step) in (1..).zip(profiles.iter().flat_map(|profile| &profile.steps)) {
        events
            .push(json!({ "ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": { "name": step.title } }));
        // Times are whole nanoseconds, so that rounding makes no launch overlap the next.
        let mut start_ns = 0.0;
        for LaunchTime { kernel, launch, seconds, bytes, .. } in &step.launches {
            let length_ns = (1e9 * seconds).round();
            events.push(json!({
                "ph": "X", "pid": 1, "tid": track, "name": launch, "ts": start_ns / 1e3, "dur": length_ns / 1e3,
                "args": { "kernel": kernel, "bytes": bytes },
            }));
            start_ns += length_ns;
        }
    }
    json!({ "traceEvents": events })
}
