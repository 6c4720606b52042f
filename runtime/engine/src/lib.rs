//! Executors, the scheduler and sampling.

mod executor;

pub use executor::*;
