//! Schedule constants that a measurement is about to fix.

pub(crate) fn tune(name: &str, default: usize) -> usize {
    std::env::var(format!("TUNE_{name}")).ok().and_then(|text| text.parse().ok()).unwrap_or(default)
}
