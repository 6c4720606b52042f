//! How much host memory this process can still take.

use std::fs::read_to_string;

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// The least of the system's figure and the control group's. `None` where the system does not say.
pub fn available_bytes() -> Option<u64> {
    let system = field(&read_to_string("/proc/meminfo").ok()?, "MemAvailable:")? * 1024;
    let group = || {
        let limit: u64 = read_to_string("/sys/fs/cgroup/memory.max").ok()?.trim().parse().ok()?;
        // Cached files count towards the limit too, but the kernel drops them on demand.
        Some(limit.saturating_sub(field(&read_to_string("/sys/fs/cgroup/memory.stat").ok()?, "anon ")?))
    };
    Some(group().map_or(system, |group| group.min(system)))
}
