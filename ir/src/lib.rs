//! Sinter's typed graph IR, its RON syntax and its reference interpreter.
//!
//! RON files and a `config.json` go into a `Library`, and a `Graph` comes out. With `Weights`, an `Interpreter` runs
//! it. Read `graph/mod.rs` first, then `docs/ron.md` and `elaborate/`.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod dialect;
mod elaborate;
mod expr;
mod gguf;
mod graph;
mod interpreter;
mod library;
mod lifts;
mod primitive;
mod print;
mod scheme;
mod settings;
mod source;
mod spelling;
mod syntax;
mod verify;
mod weights;

pub use dialect::{
    Dialect, Facts, Layout, ManifestFormat, ManifestPart, Matching, ModuleList, Recipe, StackOrder, TableManifest, Tie,
    Trust,
};
pub use elaborate::ElaborateOptions;
pub use gguf::{GGUF_DIALECTS, GgufDialect, TensorChange, TensorTable, TokenizerKind, TokenizerRules};
pub use graph::*;
pub use interpreter::{Candidate, InterpretError, Interpreter, Pin, Roundoff, Row};
pub use library::{Library, Sketch};
pub use scheme::{
    Codec, CodecPart, EncoderInput, EncoderStep, Origin, Scheme, StoredPlane, parse_formula, parse_table,
};
pub use settings::{ContextLimit, ImageSettings, Settings};
pub use sinter_quant::{Binary, Block, Cut, Elem, Format, Formula, Plane, Table, Unary, ValidValues};
pub use source::{Diagnostic, Source};
pub use verify::verify;
pub use weights::*;
