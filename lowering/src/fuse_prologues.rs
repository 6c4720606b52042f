//! Moves the primitives before a skeleton into its own blocks, where repeating them costs less than a launch.
//!
//! Before: a launch that normalises `x`, then a matvec. After: each matvec block normalises its slice of `x` into
//! shared memory while its first weights are in flight.

use sinter_ir::ValueId;

use crate::inline::Enclosing;
use crate::planner::Planner;
use crate::{Expr, Pass, Phase, Section, Storage, Work};

/// A block of 256 threads holds its slice in registers, 16 elements to a thread.
const MOST_LANES: usize = 4096;
/// What each block may load. Beyond it, the repeats through L2 cost more than a launch.
const MOST_LOADS: usize = 3 * MOST_LANES;
/// With more tiles than this for each multiprocessor, blocks run in several rounds, and each round waits for its own.
const MOST_TILES_EACH: usize = 16;

impl Planner<'_> {
    /// The section that gives `x` to its linears, if every block can afford it.
    pub fn prologue(&self, x: ValueId, linears: &[ValueId]) -> Option<Section> {
        let cols = self.graph.matrix(self.linear(linears[0]).matrix).cols;
        let applies = self.phase == Phase::Single
            && self.options.runs(Pass::FusePrologues)
            && self.stored.exact(self.graph, x, Storage::Bf16).is_none()
            && self.graph.node(x).elements() == cols
            && self.tiles(linears) <= MOST_TILES_EACH * self.options.multiprocessors;
        let section =
            applies.then(|| self.local_section(&[x], cols / self.splits(linears), Enclosing::Nothing))?.ok()?;
        let exprs = &section.exprs;
        let loads = exprs.iter().map(|(id, scalar)| match scalar.expr {
            Expr::Load(..) | Expr::Past { .. } => exprs.lane_var(id).map_or(1, |var| exprs.extent(var)),
            // A table may be in host memory, which every block would then read.
            Expr::Table { .. } => MOST_LOADS + 1,
            _ => 0,
        });
        let fits = loads.sum::<usize>() <= MOST_LOADS && exprs.extents[1..].iter().all(|&extent| extent <= MOST_LANES);
        fits.then_some(section)
    }

    /// One block for each head works out that head's inputs, steps its state, and finishes its output.
    pub fn delta_step(&mut self, node: ValueId, inputs: [ValueId; 5]) {
        if !self.options.runs(Pass::FusePrologues) {
            self.operands(inputs.map(|value| (value, Storage::F32)));
        }
        let prologues = loop {
            let section = |value: ValueId| {
                let node = self.graph.node(value);
                self.local_section(&[value], node.elements() / node.shape[0], Enclosing::Nothing)
            };
            match inputs.into_iter().map(section).collect::<Result<Vec<_>, _>>() {
                Ok(sections) => break sections,
                Err(needed) => self.store_first(needed),
            }
        };
        let sections = self.sections(Vec::new(), &inputs);
        let epilogue = self.head_epilogue(node);
        let inputs = prologues.try_into().expect("there is a section for each input");
        self.emit(node, Work::DeltaStep { node, inputs, epilogue }, sections);
    }
}
