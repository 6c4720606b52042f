//! Schedules requests over an executor: batching, the KV and prefix caches, sampling and speculation.
//!
//! In go requests; out come tokens. An [`Executor`] runs one step at a time, and an [`Engine`] decides what each step
//! holds. The executors are in `sinter-gpu` and `sinter-cpu`. Read `step.rs` and `executor.rs` first, then
//! `scheduler/worker.rs`.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod disk_cache;
mod error;
mod executor;
mod host_memory;
mod images;
mod instruments;
mod logit_processors;
mod median;
mod options;
mod plan_summary;
mod request;
mod routing_trace;
pub mod sampling;
mod scheduler;
mod speculation;
mod step;
mod store;

pub use disk_cache::{CacheFolder, DiskCache};
pub use error::{EngineError, SubmitError};
pub use executor::*;
pub use host_memory::available_bytes as available_host_bytes;
pub use images::{
    FEATURES, IMAGE_ENTRIES, Image, ImageLimits, LAYOUT, NO_TOWER, PATCHES, PlacedImage, ShownImages, Tower,
};
pub use instruments::*;
pub use logit_processors::LogitProcessors;
pub use median::median;
pub use options::*;
pub use plan_summary::{Parts, PlanSummary, ProjectedRound, Projection, StageSummary, size};
pub use request::*;
pub use routing_trace::{RoutingTrace, TraceWriter};
pub use scheduler::{Engine, Health, SchedulerOptions, Stats, Ticket};
pub use speculation::Speculation;
pub use step::*;
pub use store::{Direction, HostRoom, StateCopies, Store, StoreSize};
