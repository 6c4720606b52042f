//! Binds a checkpoint's tensors to a graph's weights.
//!
//! In: a checkpoint folder, and the RON definitions of models, schemes and dialects. Out: a [`Model`], which is a
//! graph with weights that are read on demand. Read `model.rs` first, then `bind.rs`.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod bands;
mod bind;
mod binding;
mod blocks;
mod closest;
mod column_order;
mod config;
mod declared;
mod definitions;
mod draft_head;
mod draft_vocabulary;
mod elem;
mod error;
mod fit;
mod gguf;
mod inventory;
mod leftovers;
mod library;
mod manifest;
mod model;
mod names;
mod noise;
mod origin;
mod prepare;
mod prepared;
mod quantize;
mod random;
mod scale_range;
mod source;
mod stored;
mod ties;
mod views;

pub use draft_vocabulary::draft_vocabulary;
pub use error::Error;
pub use inventory::{Inventory, Tally};
pub use model::{Model, ModelOptions};
pub use quantize::Requantization;
pub use source::{find_source, open_source};
