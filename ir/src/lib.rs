//! Sinter's typed graph IR, its RON syntax and its reference interpreter.

mod graph;
mod weights;

pub use graph::*;
pub use weights::*;
