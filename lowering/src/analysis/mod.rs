//! Facts about a graph that the passes consult. Nothing here decides anything.

mod dataflow;
mod linears;
mod waves;

pub(crate) use dataflow::{Dataflow, head_input, is_structured};
pub(crate) use linears::{Linear, ranked_linear, tile_count};
pub use waves::Waves;
