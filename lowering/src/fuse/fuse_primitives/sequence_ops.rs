//! The launches of sequence ops, and those that store their operands.

use sinter_ir::ValueId;

use super::requests::{Request, Sink};
use super::{PlanBuilder, storing_to};
use crate::fuse::inline_epilogue::head_epilogue;
use crate::fuse::partition::SequenceOp;
use crate::plan::ops::{Place, planned};
use crate::{Storage, Work};

fn request((value, place): (ValueId, Place)) -> Request {
    let sink = match place {
        Place::Buffer(storage) => Sink::Buffer(storage),
        Place::Window(_) => Sink::Buffer(Storage::Bf16),
        Place::KvCache(kv_cache) => Sink::KvCache(kv_cache),
    };
    Request { value, sink }
}

impl PlanBuilder<'_> {
    pub(super) fn add_sequence_op(&mut self, launch: &SequenceOp) {
        let (graph, node) = (self.graph, launch.node);
        if launch.has_holes(graph, self.cx.bounds.phase) {
            return self.add_heads(launch);
        }
        let op = planned(graph, node).expect("`order_ops` lists no other op here");
        let operands = op.operands(self.cx.site(node));
        // A sequence op that reads this one can have its other operands from the same launch.
        let readers = self.cx.flow.users(node).filter_map(|user| Some((user, planned(graph, user)?)));
        let later =
            readers.filter(|(_, op)| !op.decodes_by_heads()).flat_map(|(user, op)| op.operands(self.cx.site(user)));
        let ready = later.filter(|&(value, _)| self.order.of(value) < self.wave);
        self.add_fusions(operands.iter().copied().chain(ready).map(request).collect());
        let (mut inputs, mut kv_caches, mut windows) = (Vec::new(), Vec::new(), Vec::new());
        for (value, place) in operands {
            inputs.extend(place.storage().map(|storage| self.operands([(value, storage)])[0]));
            match place {
                Place::KvCache(kv_cache) => kv_caches.push(kv_cache),
                Place::Window(ring) => windows.push(ring),
                Place::Buffer(_) => {}
            }
        }
        let output = self.allocate(node, op.result());
        self.push(node, Work::Sequence { node, inputs, kv_caches, windows, output }, Vec::new());
    }

    /// One block for each head gets that head's inputs, steps its state, and finishes its output.
    fn add_heads(&mut self, &SequenceOp { node, has_prologue, epilogue }: &SequenceOp) {
        let (graph, inputs) = (self.graph, self.graph.node(node).op.inputs());
        if !has_prologue {
            self.add_fusions(inputs.iter().map(|&value| request((value, Place::Buffer(Storage::F32)))).collect());
        }
        let by_head = inputs.iter().map(|&value| (value, graph.node(value).elements() / graph.node(value).shape[0]));
        let prologues = self.prologues(&Vec::from_iter(by_head));
        let fusions = self.fusions(Vec::new(), &inputs);
        // An epilogue that needs a value which turned out not to be stored is left to the next launch.
        let inlined = |value| Some((value, head_epilogue(graph, &self.stored, node, value)?));
        let (value, fusion) =
            epilogue.into_iter().chain([node]).find_map(inlined).expect("a head can always be copied");
        let epilogue = storing_to(fusion, self.allocate(value, self.cx.storage_for(value)));
        self.push(node, Work::Heads { node, prologues, epilogue }, fusions);
    }
}
