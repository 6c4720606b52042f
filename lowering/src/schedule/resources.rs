//! Gives weights, banks and state their place in `Memory`, each the first time that a launch names it.

use std::collections::HashMap;

use sinter_ir::{Cache, CacheKind, DType, Graph, MatrixId, Op, ParamId, ValueId, Weights};
use sinter_quant::Layout;

use super::kernel::Route;
use super::memory::{
    Arg, Bank, Bindings, BoundCache, Input, Memory, Paging, Ring, StagedRows, State, Static, Table, TablePlace,
};
use crate::{Buffer, BufferId, CompileOptions, Expr, HostIndex, KvCache, LoweringError, Source, TableRow, Target};

/// Short enough that a sequence wastes little, and long enough that a page table stays small.
const PAGE_TOKENS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Param(ParamId),
    Const(ValueId),
    Packed(MatrixId),
    Plane(MatrixId, usize),
    /// A ring or a recurrent state.
    Node(ValueId),
    KvCache(KvCache),
}

/// Where a graph's experts go.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Experts {
    /// Into `Memory::banks`, which may be offloaded.
    Banks,
    /// Into `Memory::statics`, which are always resident.
    Statics,
}

pub(crate) struct Resources<'a> {
    graph: &'a Graph,
    pub weights: &'a dyn Weights,
    pub memory: Memory,
    pub warnings: Vec<String>,
    layouts: HashMap<MatrixId, Layout>,
    known: HashMap<Key, Arg>,
    /// The bank of each route, and the entry in `Memory::staged` of each `Gather`.
    routes: HashMap<ValueId, Arg>,
    gathers: HashMap<ValueId, usize>,
    /// The most rows of one sequence that decode together. A ring holds that many beyond its reach.
    span_rows: usize,
    context_tokens: usize,
    fp8_kv_cache: bool,
    offload_experts: bool,
    decode_rows: usize,
}

impl<'a> Resources<'a> {
    /// Starts in the main graph.
    pub fn new(
        graph: &'a Graph,
        weights: &'a dyn Weights,
        options: &CompileOptions,
        span_rows: usize,
    ) -> Result<Self, LoweringError> {
        // A block of selected tokens never straddles two pages.
        let states = graph.with_entries().flat_map(|graph| graph.nodes.iter().map(|node| graph.sequence_state(node)));
        let page_tokens =
            states.flat_map(|state| state.caches).fold(PAGE_TOKENS, |page, Cache { entry_tokens, .. }| {
                (1..=entry_tokens).map(|times| times * page).find(|tokens| tokens % entry_tokens == 0).unwrap_or(1)
            });
        let paging = Paging { page_tokens, pages_per_sequence: options.context_tokens.div_ceil(page_tokens) };
        let mut resources = Resources {
            graph,
            weights,
            memory: Memory { paging, ..Memory::default() },
            warnings: Vec::new(),
            layouts: HashMap::new(),
            known: HashMap::new(),
            routes: HashMap::new(),
            gathers: HashMap::new(),
            span_rows,
            context_tokens: options.context_tokens,
            fp8_kv_cache: options.fp8_kv_cache,
            offload_experts: options.offload_experts,
            decode_rows: options.wide_rows.unwrap_or(crate::DECODE_ROWS),
        };
        resources.enter(graph, Experts::Banks)?;
        for value in graph.values().filter(|_| options.stage_tables) {
            if let Op::Gather { table, .. } = graph.node(value).op
                && graph.matrix(table).streamed
            {
                resources.gathers.insert(value, resources.memory.staged.len());
                resources.memory.staged.push(StagedRows { table, index: HostIndex::new(graph, weights, value)? });
            }
        }
        Ok(resources)
    }

    pub fn graph(&self) -> &'a Graph {
        self.graph
    }

    /// Turns to another graph of the model. Weights stay known, and whatever is named by a node is forgotten.
    pub fn enter(&mut self, graph: &'a Graph, experts: Experts) -> Result<(), LoweringError> {
        self.graph = graph;
        self.known.retain(|key, _| matches!(key, Key::Param(_) | Key::Packed(_) | Key::Plane(..)));
        (self.routes, self.gathers) = Default::default();
        let mut banks: Vec<(ValueId, Bank)> = Vec::new();
        for node in &graph.nodes {
            let Op::Linear { matrix: id, route, .. } = node.op else { continue };
            let (matrix, layout) = (graph.matrix(id), self.add_layout(id)?);
            let Some(route) = route else { continue };
            let (experts, chosen) = (matrix.experts.unwrap_or(1), graph.node(route).elements());
            let at = banks.iter().position(|known| known.0 == route).unwrap_or_else(|| {
                banks.push((
                    route,
                    Bank {
                        experts,
                        expert_bytes: 0,
                        matrices: Vec::new(),
                        first_expert: 0,
                        chosen,
                        decode_rows: self.decode_rows,
                    },
                ));
                banks.len() - 1
            });
            let bank = &mut banks[at].1;
            if bank.experts != experts {
                return Err(LoweringError(format!("{}: banks on one route must have as many experts", matrix.name)));
            } else if bank.matrices.iter().all(|(known, ..)| *known != id) {
                bank.matrices.push((id, layout.clone(), bank.expert_bytes));
                bank.expert_bytes += layout.bytes();
            }
        }
        for (route, bank) in banks {
            let Memory { banks, statics, .. } = &mut self.memory;
            let place = if experts == Experts::Banks {
                banks.push(Bank { first_expert: banks.iter().map(|bank| bank.experts).sum(), ..bank });
                Arg::Bank(banks.len() - 1)
            } else {
                statics.push(Static::Experts(bank));
                Arg::Static(statics.len() - 1)
            };
            self.routes.insert(route, place);
        }
        Ok(())
    }

    fn add_layout(&mut self, id: MatrixId) -> Result<Layout, LoweringError> {
        let (matrix, format) = (self.graph.matrix(id), self.weights.format(id));
        let named = |why| LoweringError(format!("{}: {why}", matrix.name));
        let layout = Layout::new(matrix.rows, matrix.cols, format).map_err(named)?;
        let warning = format!("scheme {} is not linear in its codes, so it is decoded slowly", format.scheme);
        if !layout.is_affine() && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
        self.layouts.insert(id, layout.clone());
        Ok(layout)
    }

    pub fn layout(&self, matrix: MatrixId) -> &Layout {
        &self.layouts[&matrix]
    }

    pub fn bank(&self, route: ValueId) -> &Bank {
        match self.routes[&route] {
            Arg::Bank(at) => &self.memory.banks[at],
            Arg::Static(at) if let Static::Experts(bank) = &self.memory.statics[at] => bank,
            _ => unreachable!("`enter` gives every route a bank"),
        }
    }

    pub fn route(&self, (value, buffer): (ValueId, BufferId)) -> Route {
        let (bank, &Bank { experts, chosen, expert_bytes, ref matrices, .. }) = (self.routes[&value], self.bank(value));
        let matrices = matrices.iter().map(|(id, layout, offset)| (*id, *offset..offset + layout.bytes())).collect();
        let is_cached = self.offload_experts && matches!(bank, Arg::Bank(_));
        Route { value, buffer, bank, experts, chosen, expert_bytes, matrices, is_cached }
    }

    /// Binds the weights and state of a plan's launch. Its buffers wait until the arena is laid out.
    pub fn bind(&mut self, launch: &crate::Launch) -> Bindings {
        let mut bindings = Bindings::default();
        for tile in launch.matmuls().iter().filter(|matmul| matmul.route.is_none()).flat_map(|matmul| &matmul.tiles) {
            let packed = Static::Packed(tile.matrix, self.layout(tile.matrix).clone());
            bindings.matrices.insert(tile.matrix, self.add_static(Key::Packed(tile.matrix), || packed));
        }
        bindings.recurrent = launch.sequence_op().and_then(|node| self.recurrent(node));
        let (mut rings, mut kv_caches) = (Vec::new(), [&launch.kv_caches_read(), launch.windows()].concat());
        for expr in launch.exprs() {
            match *expr {
                Expr::Load(source, _) => bindings.arrays.extend(self.array(source).map(|arg| (source, arg))),
                Expr::Past { ref history, .. } => rings.push(history.ring),
                Expr::Table { table, ref row, .. } => {
                    let gather = if let TableRow::Staged { gather, .. } = *row { Some(gather) } else { None };
                    bindings.tables.insert((table, gather), self.table(table, gather));
                }
                _ => {}
            }
        }
        for store in launch.stores() {
            match store.target {
                Target::Ring(past) => rings.push(past),
                Target::KvCache(kv_cache) => kv_caches.push(kv_cache),
                Target::Buffer(_) | Target::Local => {}
            }
        }
        bindings.rings = rings.into_iter().map(|past| (past, self.ring(past))).collect();
        bindings.kv_caches = kv_caches.into_iter().map(|kv_cache| (kv_cache, self.kv_cache(kv_cache))).collect();
        bindings
    }

    /// The place of a buffer that the caller feeds.
    pub fn input(&mut self, buffer: &Buffer, rows: usize) -> Arg {
        let Op::Input { name, .. } = &self.graph.node(buffer.value).op else { unreachable!("only inputs are fed") };
        let (inputs, row_bytes) = (&mut self.memory.inputs, buffer.row_bytes());
        let known = inputs.iter().position(|input| input.name == *name && input.row_bytes == row_bytes);
        let at = known.unwrap_or_else(|| {
            inputs.push(Input { name: name.clone(), row_bytes, rows });
            inputs.len() - 1
        });
        inputs[at].rows = inputs[at].rows.max(rows);
        Arg::Input(at)
    }

    fn add_static(&mut self, key: Key, make: impl FnOnce() -> Static) -> Arg {
        *self.known.entry(key).or_insert_with(|| {
            self.memory.statics.push(make());
            Arg::Static(self.memory.statics.len() - 1)
        })
    }

    fn add_state(&mut self, key: Key, state: State) -> Arg {
        *self.known.entry(key).or_insert_with(|| {
            self.memory.states.push(state);
            Arg::State(self.memory.states.len() - 1)
        })
    }

    fn array(&mut self, source: Source) -> Option<Arg> {
        match source {
            Source::Param(param) => Some(self.add_static(Key::Param(param), || Static::Param(param))),
            Source::Const(value) if let Op::Const(data) = &self.graph.node(value).op => {
                Some(self.add_static(Key::Const(value), || Static::Const(data.clone())))
            }
            _ => None,
        }
    }

    fn table(&mut self, table: MatrixId, staged_for: Option<ValueId>) -> Table {
        let (matrix, format) = (self.graph.matrix(table), self.weights.format(table));
        let rows = staged_for.map_or(matrix.rows, |gather| self.graph.node(gather).elements() / matrix.cols);
        let layout = self.layouts.get(&table).filter(|_| !matrix.streamed && matrix.experts.is_none()).cloned();
        let place = if let Some(layout) = layout {
            let packed = self.add_static(Key::Packed(table), || Static::Packed(table, layout.clone()));
            TablePlace::Packed(packed, layout.into())
        } else {
            let of_plane = |plane| match staged_for {
                Some(gather) => Arg::Staged { table: self.gathers[&gather], plane },
                None => self.add_static(Key::Plane(table, plane), || Static::Plane { table, plane }),
            };
            TablePlace::Planes((0..format.planes.len()).map(of_plane).collect())
        };
        Table { place, format: format.clone(), rows, cols: matrix.cols }
    }

    fn ring(&mut self, past: ValueId) -> Ring {
        let node = self.graph.node(past);
        let Op::Past { stride, .. } = node.op else { unreachable!("rings are named by `Past` nodes") };
        let (entries, elements) = ((node.shape[0] - 1) * stride + self.span_rows, node.elements() / node.shape[0]);
        let bytes = entries * elements * if node.dtype == DType::I64 { 8 } else { 4 };
        let state = self.add_state(Key::Node(past), State::PerSequence { bytes });
        Ring { state, dtype: node.dtype, entries, elements }
    }

    fn recurrent(&mut self, node: ValueId) -> Option<Arg> {
        let bytes = 4 * self.graph.sequence_state(self.graph.node(node)).fixed_elements;
        (bytes > 0).then(|| self.add_state(Key::Node(node), State::PerSequence { bytes }))
    }

    fn kv_cache(&mut self, kv_cache: KvCache) -> BoundCache {
        let caches = self.graph.sequence_state(self.graph.node(kv_cache.node)).caches;
        let cache =
            caches.into_iter().find(|cache| cache.kind == kv_cache.kind).expect("a plan names an op's own caches");
        // Block keys stay in bf16: they are few, and they decide which tokens attention sees.
        let is_fp8 = self.fp8_kv_cache && cache.kind != CacheKind::BlockKeys;
        let (paging, elements) = (self.memory.paging, self.graph.node(cache.operand).elements());
        let (entry_tokens, entry_bytes) = (cache.entry_tokens, elements * if is_fp8 { 1 } else { 2 });
        let ring_entries = cache.ring_tokens(self.context_tokens).map(|window| window - 1 + self.span_rows);
        let state = match ring_entries {
            Some(entries) => State::PerSequence { bytes: entries * entry_bytes },
            None => State::PerPage { bytes: paging.page_tokens / entry_tokens * entry_bytes },
        };
        let state = self.add_state(Key::KvCache(kv_cache), state);
        BoundCache { state, paging, ring_entries, entry_tokens, elements, is_fp8 }
    }
}
