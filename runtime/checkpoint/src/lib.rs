//! Checkpoint files, headers and downloads.
//!
//! In: a folder or a hub id. Out: a [`ModelSource`], with a model's small files and a [`Checkpoint`] that lists
//! checked tensors and reads their bytes. Nothing here knows graphs or schemes. Read `source.rs`, then `tensors.rs`.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod checksums;
mod error;
mod ftw;
mod gguf;
mod header;
mod hub;
mod index;
mod json;
mod large_reads;
mod locate;
mod manifest;
mod prepared;
mod rearrange;
mod scattered;
mod small_files;
mod source;
mod tensors;
pub mod web;

pub use error::Error;
pub use gguf::{ARCHITECTURE_KEY, Gguf, GgufType, Memory, float_value};
pub use hub::{CachedModel, Holds, HubCache, Support};
pub use json::read_json;
pub use locate::{find_gguf, local_path, resolve};
pub use manifest::{ManifestRules, RowPart};
pub use prepared::{PreparedTensor, PreparedWriter, carried_definitions};
pub use rearrange::Rearrangement;
pub use safetensors::Dtype;
pub use small_files::{DECLARATION_FILES, SmallFiles, TOKENIZER_REMEDY};
pub use source::ModelSource;
pub use tensors::{BlockType, Checkpoint, Tensor};
