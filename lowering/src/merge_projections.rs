//! Makes one launch of a wave's linears. Each becomes a segment with its own scheme, input and epilogue.
//!
//! Before: `q = Linear(x); k = Linear(x); v = Linear(x)`. After: one launch of three segments. In decode, the wave's
//! sections ride along as extra blocks.

use std::collections::BTreeMap;

use sinter_ir::{MatrixId, Op, ValueId};

use crate::fuse_primitives::{Request, Sink};
use crate::planner::Planner;
use crate::{MatmulInput, Pass, Phase, Segment, Storage, Work};

/// The operands of a `Linear` node.
#[derive(Clone, Copy)]
pub(crate) struct Linear {
    pub x: ValueId,
    pub matrix: MatrixId,
    pub route: Option<ValueId>,
}

impl Planner<'_> {
    pub fn linear(&self, node: ValueId) -> Linear {
        match self.graph.node(node).op {
            Op::Linear { x, matrix, route } => Linear { x, matrix, route },
            _ => unreachable!("only linears become segments"),
        }
    }

    pub fn matmuls(&mut self, linears: &[ValueId], beside: Vec<Request>) {
        let mut by_input: BTreeMap<ValueId, Vec<ValueId>> = BTreeMap::new();
        for &node in linears {
            by_input.entry(self.linear(node).x).or_default().push(node);
        }
        let (mut requests, mut prologues) = (Vec::new(), BTreeMap::new());
        for (&x, users) in &by_input {
            match self.prologue(x, users) {
                Some(section) => drop(prologues.insert(x, section)),
                None => requests.push(Request { value: x, sink: Sink::Buffer(Storage::Bf16) }),
            }
        }
        let routes = linears.iter().filter_map(|&node| self.linear(node).route);
        requests.extend(routes.map(|value| Request { value, sink: Sink::Buffer(Storage::I64) }));
        let rides_along = self.phase != Phase::Prefill && !linears.is_empty();
        let (before, beside) = if rides_along { (Vec::new(), beside) } else { (beside, Vec::new()) };
        self.run_sections([requests, before].concat());
        let inlined: Vec<ValueId> = prologues.keys().copied().collect();
        let mut sections = self.sections(beside, &inlined);

        let mut segments: Vec<Segment> = Vec::new();
        for (&x, users) in &by_input {
            let splits = self.splits(users);
            for &node in users {
                if segments.iter().any(|segment| segment.strands.iter().any(|strand| strand.linear == node)) {
                    continue;
                }
                let Linear { matrix, route, .. } = self.linear(node);
                let input = prologues.get(&x).cloned().map(MatmulInput::Prologue).unwrap_or_else(|| {
                    let per_pick = self.graph.node(x).elements() > self.graph.matrix(matrix).cols;
                    MatmulInput::Buffer { buffer: self.operands([(x, Storage::Bf16)])[0], per_pick }
                });
                let route = route.map(|route| (route, self.operands([(route, Storage::I64)])[0]));
                let (strands, epilogue, within) = self.epilogue(node, users, splits);
                let tails = self.tails(node, &epilogue);
                segments.push(Segment { strands, input, route, epilogue, within, splits, tails });
            }
        }

        // Dense weights can be on their way before the launch has its inputs, so their blocks go first.
        segments.sort_by_key(|segment| segment.route.is_some());
        let mut launches: Vec<Vec<Segment>> = Vec::new();
        for segment in segments {
            // A prefill grid is shaped by its route, so only segments with the same one can share it.
            let shares = |others: &&mut Vec<Segment>| self.phase != Phase::Prefill || others[0].route == segment.route;
            match launches.iter_mut().find(shares).filter(|_| self.options.runs(Pass::MergeProjections)) {
                Some(others) => others.push(segment),
                None => launches.push(vec![segment]),
            }
        }
        for segments in launches {
            let linears = segments.iter().map(|segment| segment.strands[0].linear);
            let largest = linears.max_by_key(|&node| self.graph.node(node).elements()).expect("a launch has segments");
            self.emit(largest, Work::Matmul(segments), std::mem::take(&mut sections));
        }
    }
}
