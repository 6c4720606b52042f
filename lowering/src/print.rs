//! A plan as text, a launch at a time.

use std::fmt::Write;

use sinter_ir::{Graph, ValueId, Weights};

use crate::{BufferId, MatmulInput, Plan, Pool, Section, Target, Work};

impl Plan {
    pub fn describe(&self, graph: &Graph, weights: &dyn Weights) -> String {
        let path = |value: ValueId| graph.node(value).path.as_str();
        let buffer = |id: BufferId| {
            let buffer = self.buffer(id);
            let parts = if buffer.parts > 1 { format!(" in {} parts", buffer.parts) } else { String::new() };
            format!("{}: {:?}[{}]{parts}", path(buffer.value), buffer.storage, buffer.elements)
        };
        let section = |section: &Section| {
            let targets = section.stores.iter().map(|store| match store.target {
                Target::Buffer(id) => buffer(id),
                Target::Ring(node) => format!("ring of {}", path(node)),
                Target::Pool(Pool::Keys(node) | Pool::BlockKeys(node)) => format!("keys of {}", path(node)),
                Target::Pool(Pool::Values(node)) => format!("values of {}", path(node)),
                Target::Local => "shared memory".into(),
            });
            let mut targets: Vec<String> = targets.collect();
            targets.dedup();
            let (groups, lanes, size) = (section.groups(), section.lanes(), section.exprs.scalars.len());
            format!("{groups} x {lanes}, {size} expressions -> {}", targets.join(", "))
        };
        let mut text = format!("{:?}: {} launches\n", self.phase, self.launches.len());
        for (number, launch) in self.launches.iter().enumerate() {
            let mut lines = Vec::new();
            match &launch.work {
                Work::Matmul(segments) => {
                    for segment in segments {
                        let (matrix, strands) = (segment.strands[0].matrix, segment.strands.len());
                        let (name, scheme) = (&graph.matrix(matrix).name, &weights.format(matrix).scheme);
                        lines.push(format!("matmul {name} ({scheme}), {strands} strands, {} splits", segment.splits));
                        lines.push(match &segment.input {
                            MatmulInput::Buffer { buffer: input, .. } => format!("  input {}", buffer(*input)),
                            MatmulInput::Prologue(prologue) => format!("  prologue {}", section(prologue)),
                        });
                        lines.push(format!("  epilogue {}", section(&segment.epilogue)));
                        lines.extend(segment.tails.iter().map(|tail| format!("  tail {}", section(tail))));
                    }
                }
                Work::DeltaStep { inputs, epilogue, .. } => {
                    lines.push("delta rule step".into());
                    lines.extend(inputs.iter().map(|input| format!("  prologue {}", section(input))));
                    lines.push(format!("  epilogue {}", section(epilogue)));
                }
                Work::DeltaChunks { output, .. } => lines.push(format!("chunked delta rule -> {}", buffer(*output))),
                Work::Attention { output, .. } | Work::WholeAttention { output, .. } => {
                    lines.push(format!("attention -> {}", buffer(*output)))
                }
                Work::SelectBlocks { output, .. } => lines.push(format!("select blocks -> {}", buffer(*output))),
            }
            lines.extend(launch.sections.iter().map(|beside| format!("section {}", section(beside))));
            let _ = writeln!(text, "{number:4} {}\n       {}", path(launch.value), lines.join("\n       "));
        }
        text
    }
}
