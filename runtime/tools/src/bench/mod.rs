//! The measurements of `sinter bench`, one to a file.

mod context_sweep;
mod image;
mod pause;
mod profile;
mod routing_spread;
mod speculation;
mod throughput;
mod trace;

pub use context_sweep::{ContextRates, sweep_context};
pub use image::{ImageReport, bench_image};
pub(crate) use profile::profile_decoding;
pub use profile::{Profile, StepProfile, profile};
pub use routing_spread::distinct_experts;
pub use speculation::{RoundReport, bench_rounds, profile_round};
pub use throughput::{BenchReport, Column, bench};
pub use trace::{Timed, TraceReport, bench_agents, bench_trace};
