//! Holds a reply to what its request demands: a thinking budget, a JSON Schema, a regex, a grammar, a call.
//!
//! `demand` writes the request as a `grammar`: `json` for a JSON value, and `calls` for a call. Both read a JSON Schema
//! through `schema`, and get the regular expressions of its scalars from `strings` and `numbers`. `markup` writes a
//! chat format's tags, and `gbnf` reads a client's own grammar.
//! `matcher` hands the grammar to llguidance, and `turn` follows the tokens on the engine's thread, each within a
//! `deadline`.
//!
//! llguidance's own schema compiler is not used. It rounds integers to doubles, overflows its stack on the smallest
//! one, takes quadratic time in an object's properties, and cannot be cancelled.

mod calls;
pub(crate) mod deadline;
mod demand;
mod gbnf;
mod grammar;
mod json;
mod markup;
mod matcher;
mod numbers;
mod schema;
mod strings;
mod turn;

pub use demand::Demand;
pub use matcher::Compiler;
pub use turn::{ReasoningRule, TurnConstraint};
