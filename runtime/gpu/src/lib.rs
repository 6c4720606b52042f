//! Runs a compiled program on a GPU, or on the emulator.
//!
//! `plan` decides what goes where, and `loaded` holds a stage's memory and turns its launches into commands. Read
//! `executor.rs` and then `stage.rs`, which runs a step in the smallest bucket of rows that holds it: decode steps are
//! replayed from the CUDA graphs of `graph_segments`, and `prefill` launches larger ones kernel by kernel. Offloaded
//! experts live in `host_experts`, behind `expert_cache`, and `miss_server` does the host's part while a step runs.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod allocation;
mod bandwidth;
mod cpu_share;
mod drafting;
mod executor;
mod expert_cache;
mod expert_memory;
mod graph_segments;
mod host_experts;
mod images;
mod load;
mod loaded;
mod logit_processors;
mod mailbox;
mod memory;
mod miss_costs;
mod miss_server;
mod overlap;
mod pinned_store;
mod pipeline_transfer;
mod plan;
mod prefill;
mod prefill_streaming;
mod projection;
mod prompt_share;
mod read_ahead;
mod regions;
mod routing;
mod routing_record;
mod server_thread;
mod size_classes;
mod stage;
mod state;
mod step;
mod tables;
mod tower;
mod upload;
mod watching;

pub use load::{compile_ahead, load};
pub use loaded::kernel_sources;
pub use plan::{Machine, plan_for_gpus, short_chunk_tokens};
pub use projection::{Assumed, plan_and_project};
