//! Sinter's built-in definitions: the RON files beside this crate's manifest go in, and `FILES` comes out.
//!
//! Read `docs/ron.md` first, then a model file and the blocks that it imports.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

/// Each file's path below `models/`, with its text, in order of path.
pub const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/files.rs"));
