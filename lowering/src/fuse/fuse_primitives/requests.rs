//! Builds the fusions that store requested values, along with whatever later launches need of the same work.

use std::collections::BTreeSet;

use sinter_ir::{Op, ValueId};

use super::PlanBuilder;
use crate::analysis::is_structured;
use crate::fuse::inline::{Enclosing, NeedsStored, inline_values};
use crate::plan::ops::{Place, planned};
use crate::{BufferId, Expr, Fusion, KvCache, Scalar, Storage, Target, Var, Work};

/// With no reduction to keep together, a team covers at most this many elements, so that many blocks share the work.
const PLAIN_LANES: usize = 1024;
/// A team has all of its loads in flight at once, and a multiprocessor has this many registers.
const MAX_HELD_LOADS: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Request {
    pub value: ValueId,
    pub sink: Sink,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sink {
    Buffer(Storage),
    KvCache(KvCache),
    /// The value is the operand of this `TopK` node.
    TopK(ValueId),
}

/// The elements that a team loads for its lanes, and holds through its reductions because they feed none.
fn held_loads(Fusion { exprs, .. }: &Fusion) -> usize {
    let (mut reduced, mut loads) = (BTreeSet::new(), 0);
    for (id, Scalar { expr, .. }) in Vec::from_iter(exprs.iter()).into_iter().rev() {
        match expr {
            _ if reduced.contains(&id) => reduced.extend(expr.operands()),
            Expr::Reduce { body, .. } => _ = reduced.insert(*body),
            Expr::Load(..) | Expr::Past { .. } | Expr::Table { .. } => {
                loads += usize::from(exprs.lane_var(id).is_some())
            }
            _ => {}
        }
    }
    loads * exprs.extent(Var::LANE)
}

impl PlanBuilder<'_> {
    /// Buffers that hold these values in these types, stored now if need be.
    pub(super) fn operands<const N: usize>(&mut self, wanted: [(ValueId, Storage); N]) -> [BufferId; N] {
        self.add_fusions(wanted.map(|(value, storage)| Request { value, sink: Sink::Buffer(storage) }).into());
        wanted.map(|(value, storage)| self.stored.exact(self.graph, value, storage).expect("it was just stored"))
    }

    /// A fusion for each value, with that many lanes to a group, that leaves it in a kernel's shared memory.
    pub(super) fn prologues(&mut self, wanted: &[(ValueId, usize)]) -> Vec<Fusion> {
        loop {
            let inline = |&(value, lanes)| inline_values(self.graph, &self.stored, &[value], lanes, Enclosing::Nothing);
            match wanted.iter().map(inline).collect() {
                Ok(fusions) => return fusions,
                Err(needed) => self.store_first(needed),
            }
        }
    }

    /// Meets the requests with one launch, after any that it depends on.
    pub(super) fn add_fusions(&mut self, requests: Vec<Request>) {
        let Some(first) = requests.iter().find(|request| !self.is_met(request)) else { return };
        let name = if let Sink::TopK(node) = first.sink { node } else { first.value };
        let fusions = self.fusions(requests, &[]);
        if !fusions.is_empty() {
            self.push(name, Work::Fusions, fusions);
        }
    }

    /// Stores a value that some expression cannot inline.
    fn store_first(&mut self, NeedsStored(value): NeedsStored) {
        let storage = match self.cx.storage_for(value) {
            Storage::Bf16 => Storage::F32,
            exact => exact,
        };
        self.add_fusions(vec![Request { value, sink: Sink::Buffer(storage) }]);
    }

    /// Fusions for the requests, and for what later launches need of them or of the `inlined` values.
    pub(super) fn fusions(&mut self, mut requests: Vec<Request>, inlined: &[ValueId]) -> Vec<Fusion> {
        loop {
            requests.retain(|request| !self.is_met(request));
            let mut all: Vec<Request> = Vec::new();
            let roots: Vec<ValueId> = requests.iter().map(|request| request.value).chain(inlined.to_vec()).collect();
            if let Some(sum) = self.broadcast_sum(&roots) {
                self.store_first(NeedsStored(sum));
                continue;
            }
            for request in requests.iter().copied().chain(self.needed_later(&roots)) {
                let request = self.without_reshapes(request);
                if !all.contains(&request) {
                    all.push(request);
                }
            }
            match self.try_fusions(&all) {
                Ok(fusions) => return fusions,
                Err(needed) => self.store_first(needed),
            }
        }
    }

    /// Finds a wide sum that would be worked out again for each copy of a broadcast. In prefill, that costs more than a
    /// launch that stores it.
    fn broadcast_sum(&self, roots: &[ValueId]) -> Option<ValueId> {
        let elements = |value| self.graph.node(value).elements();
        let is_sum =
            |&value: &ValueId| matches!(self.graph.node(value).op, Op::Reduce { .. }) && elements(value) >= PLAIN_LANES;
        let cone = if self.cx.is_prefill() { self.cone(roots) } else { BTreeSet::new() };
        cone.iter().copied().find(|&value| {
            let is_broadcast = |user| cone.contains(&user) && elements(user) >= 2 * elements(value);
            elements(value) >= PLAIN_LANES
                && !roots.contains(&value)
                && self.cx.flow.users(value).any(is_broadcast)
                && self.cone(&[value]).iter().any(is_sum)
        })
    }

    /// One buffer serves a value and all its reshapes. But where an epilogue has stored the reshape, the value beneath
    /// it can no longer be computed.
    fn without_reshapes(&self, request: Request) -> Request {
        match (request.sink, &self.graph.node(request.value).op) {
            (Sink::Buffer(_), &Op::Reshape(value)) if self.takes_work(request.value) && self.takes_work(value) => {
                self.without_reshapes(Request { value, ..request })
            }
            _ => request,
        }
    }

    pub(super) fn keep(&self, value: ValueId) -> Request {
        Request { value, sink: Sink::Buffer(self.cx.storage_for(value)) }
    }

    fn is_met(&self, request: &Request) -> bool {
        match request.sink {
            Sink::Buffer(storage) => self.stored.exact(self.graph, request.value, storage).is_some(),
            Sink::KvCache(kv_cache) => self.filled_kv_caches.contains(&kv_cache),
            Sink::TopK(node) => self.stored.best(node).is_some(),
        }
    }

    fn takes_work(&self, value: ValueId) -> bool {
        self.cx.takes_work(&self.stored, value)
    }

    /// The roots and the primitives that would be inlined into them.
    fn cone(&self, roots: &[ValueId]) -> BTreeSet<ValueId> {
        // The host works out the rows of a staged table, so the device never sees their index.
        let hosted = |value| self.cx.flow.users(value).all(|user| self.stored.is_staged(self.graph, user));
        self.cx.flow.cone(roots, |value| !self.takes_work(value) || (!roots.contains(&value) && hosted(value)))
    }

    /// Requests for the values in the cone of `roots` that something outside it uses.
    fn needed_later(&self, roots: &[ValueId]) -> Vec<Request> {
        let cone = self.cone(roots);
        let later = |user: ValueId| match is_structured(&self.graph.node(user).op) {
            true => self.order.of(user) > self.wave,
            false => !cone.contains(&user) && self.stored.best(user).is_none(),
        };
        let for_kv_cache = |value, user| roots.contains(&value) && self.goes_to_kv_cache(user, value);
        let escapes =
            |&value: &ValueId| self.cx.flow.users(value).any(|user| later(user) && !for_kv_cache(value, user));
        let exported = cone.iter().filter(|&&value| self.cx.flow.is_exported(value));
        let exported = exported.map(|&value| Request { value, sink: Sink::Buffer(Storage::F32) });
        cone.iter().copied().filter(escapes).map(|value| self.keep(value)).chain(exported).collect()
    }

    fn goes_to_kv_cache(&self, user: ValueId, operand: ValueId) -> bool {
        let operands = planned(self.graph, user).map(|op| op.operands(self.cx.site(user))).unwrap_or_default();
        operands.iter().any(|&(value, place)| value == operand && matches!(place, Place::KvCache(_)))
    }

    fn try_fusions(&mut self, requests: &[Request]) -> Result<Vec<Fusion>, NeedsStored> {
        // Requests of one geometry share a fusion if one is computed from the other.
        let mut merged: Vec<(usize, Vec<Request>)> = Vec::new();
        for request in requests {
            let lanes = self.lanes_for(request)?;
            let elements = self.graph.node(request.value).elements();
            let feeds = |a: &Request, b: &Request| self.cone(&[b.value]).contains(&a.value);
            let related = |other: &Request| {
                self.graph.node(other.value).elements() == elements && (feeds(request, other) || feeds(other, request))
            };
            let joins = |(width, members): &(usize, Vec<Request>)| {
                members.iter().any(related) && self.inline(&[&members[..], &[*request]].concat(), *width).is_ok()
            };
            match merged.iter().position(joins).filter(|_| !matches!(request.sink, Sink::TopK(_))) {
                Some(at) => merged[at].1.push(*request),
                None => merged.push((lanes, vec![*request])),
            }
        }
        let built: Result<Vec<_>, _> = merged.iter().map(|(lanes, members)| self.inline(members, *lanes)).collect();
        let mut fusions = built?;
        let stores = fusions.iter_mut().flat_map(|fusion| &mut fusion.stores);
        for (store, request) in stores.zip(merged.iter().flat_map(|(_, members)| members)) {
            store.target = match request.sink {
                Sink::Buffer(storage) => Target::Buffer(self.allocate(request.value, storage)),
                Sink::TopK(node) => Target::Buffer(self.allocate(node, Storage::I64)),
                Sink::KvCache(kv_cache) => {
                    self.filled_kv_caches.insert(kv_cache);
                    Target::KvCache(kv_cache)
                }
            };
        }
        Ok(fusions)
    }

    /// The widest team under which no reduction depends on the lane, and whose loads fit a block. Where several
    /// teams then share a row, each repeats its reductions.
    fn lanes_for(&self, request: &Request) -> Result<usize, NeedsStored> {
        let elements = self.graph.node(request.value).elements();
        if matches!(request.sink, Sink::TopK(_)) {
            return Ok(elements);
        }
        let narrowest = self.inline(&[*request], 1)?;
        let longest_reduction = narrowest.exprs.extents[2..].iter().copied().max();
        let limit = longest_reduction.unwrap_or(if self.cx.is_prefill() { PLAIN_LANES } else { PLAIN_LANES / 2 });
        let mut widths = (2..=limit.min(elements)).rev().filter(|&lanes| elements.is_multiple_of(lanes));
        let fits = |fusion: Fusion| fusion.lanes() <= PLAIN_LANES || held_loads(&fusion) <= MAX_HELD_LOADS;
        Ok(widths.find(|&lanes| self.inline(&[*request], lanes).is_ok_and(fits)).unwrap_or(1))
    }

    fn inline(&self, requests: &[Request], lanes: usize) -> Result<Fusion, NeedsStored> {
        let values: Vec<ValueId> = requests.iter().map(|request| request.value).collect();
        let mut fusion = inline_values(self.graph, &self.stored, &values, lanes, Enclosing::Nothing)?;
        for (store, request) in fusion.stores.iter_mut().zip(requests) {
            store.top_k = matches!(request.sink, Sink::TopK(_));
        }
        Ok(fusion)
    }
}
