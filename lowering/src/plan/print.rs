//! A plan as text, a launch at a time.

use std::fmt::Write;

use sinter_ir::{CacheKind, Graph, ValueId, Weights};

use super::ops::planned;
use super::{BufferId, Fusion, KvCache, MatmulInput, Plan, Target, Work};

impl Plan {
    pub fn describe(&self, graph: &Graph, weights: &dyn Weights) -> String {
        let path = |value: ValueId| graph.node(value).path.as_str();
        let label = |node| planned(graph, node).map_or("", |op| op.label(self.phase));
        let buffer = |id: BufferId| {
            let buffer = self.buffer(id);
            let parts = if buffer.parts > 1 { format!(" in {} parts", buffer.parts) } else { String::new() };
            let order = if buffer.interleaved { " interleaved" } else { "" };
            format!("{}: {:?}[{}]{parts}{order}", path(buffer.value), buffer.storage, buffer.elements)
        };
        let fusion = |fusion: &Fusion| {
            let targets = fusion.stores.iter().map(|store| match store.target {
                Target::Buffer(id) => buffer(id),
                Target::Ring(node) => format!("ring of {}", path(node)),
                Target::KvCache(KvCache { node, kind }) => match kind {
                    CacheKind::Keys | CacheKind::BlockKeys => format!("keys of {}", path(node)),
                    CacheKind::Values => format!("values of {}", path(node)),
                    CacheKind::Summaries => format!("summaries of {}", path(node)),
                },
                Target::Local => "shared memory".into(),
            });
            let mut targets: Vec<String> = targets.collect();
            targets.dedup();
            let (groups, lanes, size) = (fusion.groups(), fusion.lanes(), fusion.exprs.scalars.len());
            format!("{groups} x {lanes}, {size} expressions -> {}", targets.join(", "))
        };
        let mut text = format!("{:?}: {} launches\n", self.phase, self.launches.len());
        for (number, launch) in self.launches.iter().enumerate() {
            for cut in self.cuts.iter().filter(|cut| cut.launch == number) {
                _ = writeln!(
                    text,
                    "     cut, carrying {}",
                    Vec::from_iter(cut.live.iter().copied().map(buffer)).join(", ")
                );
            }
            let mut lines = Vec::new();
            match &launch.work {
                Work::Fusions => {}
                Work::Matmul(groups) => {
                    for group in groups {
                        let (matrix, tiles) = (group.tiles[0].matrix, group.tiles.len());
                        let (name, scheme) = (&graph.matrix(matrix).name, &weights.format(matrix).scheme);
                        lines.push(format!("matmul {name} ({scheme}), {tiles} tiles, {} splits", group.splits));
                        lines.push(match &group.input {
                            MatmulInput::Buffer { buffer: input, .. } => format!("  input {}", buffer(*input)),
                            MatmulInput::Prologue(prologue) => format!("  prologue {}", fusion(prologue)),
                        });
                        lines.push(format!("  epilogue {}", fusion(&group.epilogue)));
                        lines.extend(group.tails.iter().map(|tail| format!("  tail {}", fusion(tail))));
                    }
                }
                Work::Sequence { node, output, .. } => {
                    lines.push(format!("{} -> {}", label(*node), buffer(*output)));
                }
                Work::Heads { node, prologues, epilogue } => {
                    lines.push(label(*node).into());
                    lines.extend(prologues.iter().map(|prologue| format!("  prologue {}", fusion(prologue))));
                    lines.push(format!("  epilogue {}", fusion(epilogue)));
                }
            }
            lines.extend(launch.fusions.iter().map(|beside| format!("fusion {}", fusion(beside))));
            let _ = writeln!(text, "{number:4} {}\n       {}", path(launch.value), lines.join("\n       "));
        }
        text
    }
}
