//! Turns a `Schedule` into CUDA source and the launches that run it. Read `program.rs` first: it is what comes out.
//!
//! The skeletons in `kernels/` say how bytes move, and the schedule has chosen their sizes. The Rust here only writes
//! what fills their holes: a scheme's decoder (`format.rs`) and fused primitives (`kernels/fusion/`). Nothing here needs
//! a GPU or a compiler.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

pub mod abi;
mod arithmetic;
mod emit;
mod format;
mod kernels;
mod program;
mod stage;
mod unpack;
mod writer;

use sinter_ir::{Graph, Weights};
use sinter_lowering::schedule::schedule;
use sinter_lowering::{LoweringError, lower, lower_observed};

pub use emit::{emit, emit_launches};
pub use program::*;
pub use sinter_lowering::schedule::{
    Arg, Bank, Covers, Cut, ExpertUse, Grid, HIDDEN_TOKENS, Input, Join, KEPT_BITS, LiveRows, MAX_COPIES, MAX_DRAFTS,
    Region, RoundArg, RoutedLinear, StagedRows, State, Static, TICKETS, Traffic,
};
pub use sinter_lowering::{CompileOptions, DECODE_ROWS, MAX_WIDE_ROWS, Tuning, Variant, interleaved_position};
pub use sinter_quant::Layout;

/// The name and text of every file that a kernel may include.
pub static HEADERS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/headers.rs"));

/// Of the weights, it reads only their formats and the integers that index streamed tables.
pub fn compile(graph: &Graph, weights: &dyn Weights, options: &CompileOptions) -> Result<Program, LoweringError> {
    let plans = lower(graph, weights, options)?;
    Ok(emit(&schedule(graph, weights, &plans, options)?))
}

/// File names and texts: the graph, what each pass made of it, and the schedule.
pub fn dumps(
    graph: &Graph,
    weights: &dyn Weights,
    options: &CompileOptions,
) -> Result<Vec<(String, String)>, LoweringError> {
    let mut stages = vec![("elaborate", graph.to_string())];
    let plans = lower_observed(graph, weights, options, &mut |snapshot| {
        let text = format!("# {}\n{}\n", snapshot.plan, snapshot.describe(weights));
        match stages.iter_mut().find(|stage| stage.0 == snapshot.pass) {
            Some(stage) => stage.1 += &text,
            None => stages.push((snapshot.pass, text)),
        }
    })?;
    stages.push(("schedule", schedule(graph, weights, &plans, options)?.to_string()));
    Ok(stages.into_iter().enumerate().map(|(number, (name, text))| (format!("{number}-{name}.txt"), text)).collect())
}
