//! Executors, the scheduler and sampling.
//!
//! In go a model and requests; out come tokens. [`load`] puts the model on a device as an [`Executor`], which runs one
//! step at a time, and an [`Engine`] schedules requests over it. Read `executor.rs` first, then `request.rs`.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod bench;
mod check;
mod context_sweep;
mod cpu;
mod cpu_drafting;
mod doctor;
mod executor;
mod gpu;
mod host_memory;
mod images;
mod load;
mod options;
mod profile;
mod quality;
mod request;
mod routing_spread;
mod routing_trace;
mod sampling;
mod scheduler;
mod speculation;
mod steering;
mod store;
mod trace_bench;

pub use bench::{BenchReport, Column, bench};
pub use check::{CheckOptions, CheckReport, check};
pub use context_sweep::{ContextRates, sweep_context};
pub use cpu::plan_for_cpu;
pub use doctor::{Finding, examine};
pub use executor::*;
pub use gpu::{DEPENDENT_LAUNCH, Machine, Parts, PlanSummary, StageSummary, plan_for_gpus, size};
pub use host_memory::available_bytes as available_host_bytes;
pub use images::{IMAGE_ENTRIES, Image, ImageLimits, ImageReport, PlacedImage, bench_image};
pub use load::{gpu_index, load, load_on, machines_for};
pub use options::*;
pub use profile::{Profile, StepProfile, profile};
pub use quality::{Quality, Reference};
pub use request::*;
pub use routing_spread::distinct_experts;
pub use routing_trace::RoutingTrace;
pub use scheduler::{Engine, Health, SchedulerOptions, Stats, Ticket};
pub use speculation::{
    Chain, Drafter, MOST_BACKLOG, OPEN_DRAFT, RoundReport, Speculation, Verified, bench_rounds, profile_round,
};
pub use steering::Steering;
pub use store::{Direction, Store, StoreSize};
pub use trace_bench::{Timed, TraceReport, bench_agents, bench_trace};
