//! Executors, the scheduler and sampling.

mod executor;
mod options;
mod request;
mod sampling;
mod scheduler;

pub use executor::*;
pub use options::*;
pub use request::*;
pub use scheduler::{Engine, Health, SchedulerOptions, Stats, Ticket};
