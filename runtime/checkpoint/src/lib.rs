//! Checkpoint files, headers and downloads.
//!
//! In: a folder or a hub id. Out: a [`Checkpoint`], which lists checked tensors and reads their bytes. Nothing here
//! knows graphs or schemes. Read `tensors.rs` first.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod error;
mod ftw;
mod header;
mod hub;
mod index;
mod json;
mod manifest;
mod prepared;
mod scattered;
mod tensors;
pub mod web;

pub use error::Error;
pub use hub::resolve;
pub use json::{read_json, read_string};
pub use prepared::{PreparedTensor, PreparedWriter, refuse_unfinished};
pub use safetensors::Dtype;
pub use tensors::{Checkpoint, Tensor};
