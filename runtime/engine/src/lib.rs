//! Executors, the scheduler and sampling.
//!
//! In go a model and requests; out come tokens. [`load`] puts the model on a device as an [`Executor`], which runs one
//! step at a time, and an [`Engine`] schedules requests over it. Read `executor.rs` first, then `request.rs`.

mod bench;
mod cpu;
mod executor;
mod host_memory;
mod load;
mod options;
mod request;
mod sampling;
mod scheduler;

pub use bench::{BenchReport, Column, bench};
pub use executor::*;
pub use load::load;
pub use options::*;
pub use request::*;
pub use scheduler::{Engine, Health, SchedulerOptions, Stats, Ticket};
