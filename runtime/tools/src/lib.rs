//! What measures or checks an executor: `bench`, `tune`, `ir-check`, `compare`, `eval` and `doctor`.
//!
//! In goes an executor; out comes a report, which the command line prints. Each has a module, and `reports` lays their
//! results out.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod bench;
mod check;
mod compare;
mod doctor;
mod quality;
pub mod reports;
mod tune;

pub use bench::*;
pub use check::{CheckOptions, CheckReport, check, check_entry};
pub use compare::{Comparison, Recording, compare};
pub use doctor::{Finding, examine};
pub use quality::{Quality, Reference};
pub use tune::{Trial, Tuned, tune};
