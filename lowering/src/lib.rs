//! Lowers a graph, with the formats of its weights, to a schedule of kernel launches.
//!
//! ```text
//! Graph ──fuse──▶ Partition ──fuse──▶ Plan ──schedule──▶ Schedule
//! ```
//!
//! Each of these is plain data that prints and has a verifier. Read `plan/` first, and then `fuse/mod.rs` and
//! `schedule/launch_list.rs`, which list the passes. The graph itself is never rewritten: the passes decide which of its
//! values get a buffer and which launch computes them, so every buffer can be compared with the interpreter.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod analysis;
mod fuse;
mod options;
mod plan;
pub mod schedule;
mod tuning;

pub use fuse::*;
pub use options::*;
pub use plan::*;
pub use sinter_quant::{RECORD_COLS, TILE_ROWS};
pub use tuning::*;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoweringError(pub String);
