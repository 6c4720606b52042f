//! The launches of a wave's matmuls, and of the fusions that go before or beside them.

use std::collections::BTreeMap;

use sinter_ir::{Op, ValueId};

use super::requests::{Request, Sink};
use super::{PlanBuilder, storing_to};
use crate::analysis::Linear;
use crate::fuse::inline::{Enclosing, Inliner};
use crate::fuse::inline_epilogue::{InlinedEpilogue, matmul_epilogue, plain_epilogue};
use crate::fuse::partition::{Matmul, Wave};
use crate::{BufferId, Fusion, MatmulGroup, MatmulInput, Storage, Store, Target, Work};

/// Rounding a narrower result to bf16 would save too little traffic to be worth any error.
const WIDE_ELEMENTS: usize = 2048;

impl PlanBuilder<'_> {
    pub(super) fn add_matmuls(&mut self, wave: &Wave) {
        let graph = self.graph;
        let top_ks = wave.top_ks.iter().filter_map(|&node| match graph.node(node).op {
            Op::TopK { x } => Some(Request { value: x, sink: Sink::TopK(node) }),
            _ => None,
        });
        let small = self.cx.small_values_for_later(&self.stored, self.order, self.wave);
        let side: Vec<Request> = top_ks.chain(small.into_iter().map(|value| self.keep(value))).collect();

        // Buffers are numbered by input and then by linear, however the matmuls are shared out among launches.
        let mut matmuls = Vec::from_iter(wave.matmuls());
        matmuls.sort_by_key(|matmul| matmul.linears[0]);
        let routes = matmuls.iter().filter_map(|matmul| matmul.operands(graph).route);
        let routes = Vec::from_iter(routes.map(|value| Request { value, sink: Sink::Buffer(Storage::I64) }));
        matmuls.sort_by_key(|matmul| matmul.operands(graph).x);
        let (mut requests, mut prologues) = (Vec::new(), BTreeMap::new());
        for matmul in &matmuls {
            let Linear { x, cols, .. } = matmul.operands(graph);
            if matmul.has_prologue {
                prologues.entry(x).or_insert_with(|| self.prologues(&[(x, cols / matmul.splits)]).remove(0));
            } else {
                requests.push(Request { value: x, sink: Sink::Buffer(Storage::Bf16) });
            }
        }
        // In decode, the side fusions ride along as extra blocks of the first launch.
        let rides_along = !self.cx.has_gemms() && !matmuls.is_empty();
        let (before, beside) = if rides_along { (Vec::new(), side) } else { (side, Vec::new()) };
        self.add_fusions([requests, routes, before].concat());
        let mut fusions = self.fusions(beside, &Vec::from_iter(prologues.keys().copied()));

        let groups = matmuls.iter().map(|matmul| (matmul.linears[0], self.groups(matmul, &prologues)));
        let mut groups: BTreeMap<ValueId, Vec<MatmulGroup>> = groups.collect();
        for launch in &wave.launches {
            let groups = Vec::from_iter(launch.iter().filter_map(|matmul| groups.remove(&matmul.linears[0])).flatten());
            let linears = groups.iter().map(|group| group.tiles[0].linear);
            let largest = linears.max_by_key(|&node| graph.node(node).elements()).expect("a launch has a matmul");
            self.push(largest, Work::Matmul(groups), std::mem::take(&mut fusions));
        }
    }

    /// One group. But if the epilogue needs a value which turned out not to be stored, it is left to the next launch, and
    /// each linear becomes a group of its own.
    fn groups(&mut self, matmul: &Matmul, prologues: &BTreeMap<ValueId, Fusion>) -> Vec<MatmulGroup> {
        let (graph, Linear { x, route, cols, .. }) = (self.graph, matmul.operands(self.graph));
        let input = prologues.get(&x).cloned().map(MatmulInput::Prologue).unwrap_or_else(|| {
            let [buffer] = self.operands([(x, Storage::Bf16)]);
            MatmulInput::Buffer { buffer, per_pick: graph.node(x).elements() > cols }
        });
        let route = route.map(|route| (route, self.operands([(route, Storage::I64)])[0]));
        let fused = matmul.epilogue.and_then(|epilogue| {
            Some(vec![(epilogue.value, matmul_epilogue(graph, &self.stored, &matmul.linears, epilogue)?)])
        });
        let plain = || matmul.linears.iter().map(|&node| (node, plain_epilogue(graph, &self.stored, node))).collect();
        let epilogues = fused.unwrap_or_else(plain);
        let group = |(value, InlinedEpilogue { tiles, fusion, within })| {
            let (splits, storage) = (matmul.splits, self.result_storage(matmul, value));
            let buffer = self.stored.allocate(graph, value, storage, splits);
            let tails = matmul.tails.iter().map(|&node| self.tail(node, buffer)).collect();
            MatmulGroup {
                tiles,
                input: input.clone(),
                route,
                epilogue: storing_to(fusion, buffer),
                within,
                splits,
                tails,
            }
        };
        epilogues.into_iter().map(group).collect()
    }

    fn result_storage(&self, matmul: &Matmul, value: ValueId) -> Storage {
        // Wide projections make most of a prefill's traffic.
        let is_worth_rounding = self.cx.has_gemms() && self.graph.node(value).elements() >= WIDE_ELEMENTS;
        match self.cx.storage_for(value) {
            _ if matmul.splits > 1 => Storage::F32,
            Storage::F32 if is_worth_rounding && self.graph.is_roundable(value) => Storage::Bf16,
            storage => storage,
        }
    }

    /// No epilogue reaches past a top k, so `result` lies on the way from the linear to the scores.
    fn tail(&mut self, node: ValueId, result: BufferId) -> Fusion {
        let (scores, elements) =
            (self.graph.node(node).op.inputs()[0], self.stored.buffers[result.0 as usize].elements);
        let target = Target::Buffer(self.allocate(node, Storage::I64));
        let mut inliner = Inliner::new(self.graph, &self.stored, Enclosing::Finished(result), 1, elements);
        let index = inliner.position();
        let value = inliner.element(scores, &index).expect("the scores follow from the result and parameters");
        Fusion { exprs: inliner.exprs, stores: vec![Store { target, index, value, top_k: true }] }
    }
}
