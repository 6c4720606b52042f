//! Turns primitive ops into scalar expressions, by following an element's index back to stored values.
//!
//! Requires that every structured op on the way is stored or belongs to the enclosing skeleton. Guarantees that each
//! long reduction can be shared by a whole team; where one cannot, it says which value to store first.

use foldhash::HashMap;
use sinter_ir::{Binary, DType, Data, Graph, Op, Reduction, ValueId};

use super::stored::Stored;
use super::views::through_view;
use crate::{
    Atom, BufferId, Expr, ExprId, Exprs, Fusion, History, Index, MatmulTile, Scalar, Source, Store, TILE_ROWS,
    TableRow, Target, Var,
};

/// Reductions up to this long become plain sums, which any thread can work out alone.
const UNROLLED_EXTENT: usize = 16;
/// From this length a reduction over the lanes is shared all the same, or each thread would hold every lane's operands.
const SHARED_EXTENT: usize = 12;
/// Bounds the size of a kernel, and the recursion that builds it.
const MAX_EXPRS: usize = 4096;
const MAX_DEPTH: usize = 96;

/// The expression cannot be built until this value is in a buffer.
#[derive(Clone, Copy, Debug)]
pub(super) struct NeedsStored(pub ValueId);

type Built = Result<ExprId, NeedsStored>;

/// What the skeleton around the expressions provides.
pub(super) enum Enclosing<'a> {
    Nothing,
    /// These linears, a tile at a time.
    Matmul(&'a [ValueId]),
    /// This value, a group at a time.
    Local(ValueId),
    /// A buffer that other blocks of the same launch have finished writing.
    Finished(BufferId),
}

pub(super) struct Inliner<'a> {
    graph: &'a Graph,
    stored: &'a Stored,
    enclosing: Enclosing<'a>,
    pub exprs: Exprs,
    pub tiles: Vec<MatmulTile>,
    interned: HashMap<Expr, ExprId>,
    elements: HashMap<(ValueId, Index), ExprId>,
    depth: usize,
}

impl<'a> Inliner<'a> {
    pub fn new(graph: &'a Graph, stored: &'a Stored, enclosing: Enclosing<'a>, groups: usize, lanes: usize) -> Self {
        let exprs = Exprs { scalars: Vec::new(), extents: vec![groups, lanes] };
        let (interned, elements) = Default::default();
        Inliner { graph, stored, enclosing, exprs, tiles: Vec::new(), interned, elements, depth: 0 }
    }

    /// `group * lanes + lane`.
    pub fn position(&self) -> Index {
        let [groups, lanes] = [Var::GROUP, Var::LANE].map(|var| self.exprs.extent(var));
        Index::var(Var::GROUP, groups).times(lanes).plus(&Index::var(Var::LANE, lanes))
    }

    pub fn element(&mut self, value: ValueId, index: &Index) -> Built {
        let key = (value, index.clone());
        if let Some(&known) = self.elements.get(&key) {
            return Ok(known);
        }
        let too_big = self.depth > MAX_DEPTH || (self.depth > 1 && self.exprs.scalars.len() > MAX_EXPRS);
        if too_big && !self.stored.is_view(self.graph, value) && !self.graph.node(value).op.inputs().is_empty() {
            return Err(NeedsStored(value));
        }
        self.depth += 1;
        let built = self.build(value, index)?;
        self.depth -= 1;
        self.elements.insert(key, built);
        Ok(built)
    }

    pub fn push(&mut self, expr: Expr, dtype: DType) -> ExprId {
        if let Some(&known) = self.interned.get(&expr) {
            return known;
        }
        let mut vars = expr.operands().iter().fold(0, |vars, &operand| vars | self.exprs.get(operand).vars);
        match &expr {
            Expr::Index(index) | Expr::Load(_, index) => vars |= index.vars(),
            Expr::MatmulTile(_) => vars |= Var::GROUP.bit() | Var::LANE.bit(),
            Expr::Past { index, tap, .. } => vars |= index.vars() | tap.vars(),
            Expr::Table { row: TableRow::Staged { index, .. }, col, .. } => vars |= index.vars() | col.vars(),
            Expr::Table { col, .. } => vars |= col.vars(),
            Expr::Reduce { var, .. } => vars &= !var.bit(),
            _ => {}
        }
        let id = ExprId(self.exprs.scalars.len() as u32);
        self.exprs.scalars.push(Scalar { expr: expr.clone(), dtype, vars });
        self.interned.insert(expr, id);
        id
    }

    fn number(&mut self, value: f64, dtype: DType) -> ExprId {
        match dtype {
            DType::F32 => self.push(Expr::Float((value as f32).to_bits()), dtype),
            DType::I64 => self.push(Expr::Int(value as i64), dtype),
        }
    }

    /// An element of a buffer: the sum of its parts.
    pub fn load(&mut self, id: BufferId, index: &Index) -> ExprId {
        let buffer = self.stored.buffers[id.0 as usize];
        let dtype = self.graph.node(buffer.value).dtype;
        let part = |part| Expr::Load(Source::Buffer(id), index.shifted((part * buffer.elements) as i64));
        let parts: Vec<_> = (0..buffer.parts).map(|number| self.push(part(number), dtype)).collect();
        self.fold(Binary::Add, &parts)
    }

    fn build(&mut self, value: ValueId, index: &Index) -> Built {
        let graph = self.graph;
        let node = graph.node(value);
        if let Some(buffer) = self.stored.best(value) {
            return Ok(self.load(buffer, index));
        }
        if let Enclosing::Finished(buffer) = self.enclosing
            && self.stored.buffers[buffer.0 as usize].value == value
        {
            return Ok(self.load(buffer, index));
        }
        let expr = match &node.op {
            Op::Token => Expr::Token,
            Op::Position => Expr::Position,
            Op::Input { .. } => return Err(NeedsStored(value)),
            Op::Const(data) => match (data, index.as_constant()) {
                (Data::F32(values), Some(at)) => Expr::Float(values[at as usize].to_bits()),
                (Data::I64(values), Some(at)) => Expr::Int(values[at as usize]),
                (_, None) => Expr::Load(Source::Const(value), index.clone()),
            },
            Op::Param(param) => Expr::Load(Source::Param(*param), index.clone()),
            Op::Iota => Expr::Index(index.clone()),
            Op::Unary(op, x) => Expr::Unary(*op, self.element(*x, index)?),
            Op::Binary(op, a, b) => Expr::Binary(*op, self.operand(*a, value, index)?, self.operand(*b, value, index)?),
            Op::Where { condition, then, otherwise } => Expr::Where(
                self.operand(*condition, value, index)?,
                self.operand(*then, value, index)?,
                self.operand(*otherwise, value, index)?,
            ),
            Op::Reshape(_) | Op::Slice { .. } | Op::Transpose { .. } => {
                let (x, index) = through_view(graph, value, index).ok_or(NeedsStored(value))?;
                return self.element(x, &index);
            }
            Op::Reduce { kind, x, axis } => return self.reduce(value, *kind, *x, *axis, index),
            Op::Concat { parts, axis } => return self.concat(value, parts, *axis, index),
            Op::Take { x, index: positions } => {
                let (rows, width) = (graph.node(*x).shape[0], graph.node(*x).elements() / graph.node(*x).shape[0]);
                let (which, within) = index.div_rem(width);
                let expr = self.element(*positions, &which)?;
                let row = Index::atom(Atom::Value { expr, extent: rows as i64, vars: self.exprs.get(expr).vars });
                return self.element(*x, &row.times(width).plus(&within));
            }
            Op::Gather { index: rows, table } => {
                let (which, col) = index.div_rem(graph.matrix(*table).cols);
                let row = match self.stored.is_staged(graph, value) {
                    true => TableRow::Staged { gather: value, index: which },
                    false => TableRow::Direct(self.element(*rows, &which)?),
                };
                Expr::Table { table: *table, row, col }
            }
            Op::Past { x, stride, fill } => {
                let (tap, index) = index.div_rem(graph.node(*x).elements());
                let rows = self.stored.rows_of(graph, *x, &index).ok_or(NeedsStored(*x))?;
                if tap.as_constant() == Some(node.shape[0] as i64 - 1) {
                    return self.element(*x, &index);
                }
                let (reach, fill) = ((node.shape[0] - 1) * stride, self.number(*fill, node.dtype));
                Expr::Past { history: History { ring: value, rows }, index, tap, stride: *stride, reach, fill }
            }
            Op::Linear { .. } | Op::TopK { .. } | Op::Sequence(_) => {
                self.provided(value, index).ok_or(NeedsStored(value))?
            }
        };
        Ok(self.push(expr, node.dtype))
    }

    /// A structured op's element, if the enclosing skeleton has it at hand for this group and lane.
    fn provided(&mut self, value: ValueId, index: &Index) -> Option<Expr> {
        let [group, lane] = [Var::GROUP, Var::LANE].map(|var| Index::var(var, self.exprs.extent(var)));
        match (&self.enclosing, &self.graph.node(value).op) {
            (Enclosing::Local(local), _) if *local == value => {
                let (owner, within) = index.div_rem(self.exprs.extent(Var::LANE));
                (owner == group).then_some(Expr::Load(Source::Local, within))
            }
            (Enclosing::Matmul(linears), &Op::Linear { matrix, route, .. }) if linears.contains(&value) => {
                let rows = self.graph.matrix(matrix).rows;
                let (tile, row) = index.div_rem(TILE_ROWS);
                let whole = row == lane && tile.vars() & !Var::GROUP.bit() == 0 && tile.values().is_empty();
                if !whole || (route.is_some() && !rows.is_multiple_of(TILE_ROWS)) {
                    return None;
                }
                let (pick, tile) = tile.div_rem(rows.div_ceil(TILE_ROWS));
                let wanted = MatmulTile { linear: value, matrix, tile, pick };
                let known = self.tiles.iter().position(|other| *other == wanted);
                Some(Expr::MatmulTile(known.unwrap_or_else(|| {
                    self.tiles.push(wanted);
                    self.tiles.len() - 1
                })))
            }
            _ => None,
        }
    }

    /// The element of `x` that broadcasts to `index` of `result`.
    fn operand(&mut self, x: ValueId, result: ValueId, index: &Index) -> Built {
        let (from, to) = (&self.graph.node(x).shape, &self.graph.node(result).shape);
        let size = |axis: usize| (axis + from.len()).checked_sub(to.len()).map_or(1, |axis| from[axis]);
        let (mut source, mut rest, mut stride, mut axis) = (Index::default(), index.clone(), 1, to.len());
        // Whole runs of kept or of broadcast axes are peeled at once, which keeps the index simple.
        while axis > 0 {
            let kept = size(axis - 1) == to[axis - 1];
            let mut run = 1;
            while axis > 0 && (to[axis - 1] == 1 || (size(axis - 1) == to[axis - 1]) == kept) {
                axis -= 1;
                run *= to[axis];
            }
            let (outer, within) = if axis == 0 { (Index::default(), rest) } else { rest.div_rem(run) };
            if kept {
                source = source.plus(&within.times(stride));
                stride *= run;
            }
            rest = outer;
        }
        self.element(x, &source)
    }

    fn fold(&mut self, op: Binary, items: &[ExprId]) -> ExprId {
        let dtype = self.exprs.get(items[0]).dtype;
        items[1..].iter().fold(items[0], |total, &item| self.push(Expr::Binary(op, total, item), dtype))
    }

    fn reduce(&mut self, value: ValueId, kind: Reduction, x: ValueId, axis: usize, index: &Index) -> Built {
        let shape = &self.graph.node(x).shape;
        let (extent, inner) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
        let (outer, within) = index.div_rem(inner);
        let first = outer.times(extent * inner).plus(&within);
        let can_share = first.vars() & !Var::GROUP.bit() == 0 && !matches!(self.enclosing, Enclosing::Matmul(_));
        let repeats_lanes = can_share && extent >= SHARED_EXTENT && extent == self.exprs.extent(Var::LANE);
        if extent <= UNROLLED_EXTENT && !repeats_lanes {
            let items: Result<Vec<_>, _> =
                (0..extent).map(|step| self.element(x, &first.shifted((step * inner) as i64))).collect();
            let op = match kind {
                Reduction::Sum => Binary::Add,
                Reduction::Max => Binary::Max,
                Reduction::Xor => Binary::Xor,
            };
            return Ok(self.fold(op, &items?));
        }
        if !can_share {
            return Err(NeedsStored(value));
        }
        // Sharing a variable with loops of the same extent lets them share their loads too.
        let extents = &mut self.exprs.extents;
        let var = (1..extents.len()).find(|&var| extents[var] == extent).unwrap_or(extents.len());
        if var >= u64::BITS as usize {
            return Err(NeedsStored(value));
        } else if var == extents.len() {
            extents.push(extent);
        }
        let var = Var(var as u8);
        let body = self.element(x, &first.plus(&Index::var(var, extent).times(inner)))?;
        Ok(self.push(Expr::Reduce { kind, var, body }, self.graph.node(value).dtype))
    }

    /// Reads every part that the index might fall in, at a clamped position, and then selects.
    fn concat(&mut self, value: ValueId, parts: &[ValueId], axis: usize, index: &Index) -> Built {
        let node = self.graph.node(value);
        let (outer, along) = index.div_rem(node.shape[axis..].iter().product());
        let (mut result, mut start) = (None, 0);
        for &part in parts {
            let length = self.graph.node(part).shape[axis..].iter().product::<usize>();
            if along.max_value() >= start && along.constant < start + length as i64 {
                let element = self.element(part, &outer.times(length).plus(&along.shifted(-start).clamped(length)))?;
                result = Some(result.map_or(element, |earlier| {
                    let at = self.push(Expr::Index(along.clone()), DType::I64);
                    let bound = self.push(Expr::Int(start), DType::I64);
                    let before = self.push(Expr::Binary(Binary::Less, at, bound), DType::I64);
                    self.push(Expr::Where(before, earlier, element), node.dtype)
                }));
            }
            start += length as i64;
        }
        result.ok_or(NeedsStored(value))
    }
}

/// A fusion over values of one size, which stores each to `Target::Local` until its caller says otherwise.
pub(super) fn inline_values(
    graph: &Graph,
    stored: &Stored,
    values: &[ValueId],
    lanes: usize,
    enclosing: Enclosing,
) -> Result<Fusion, NeedsStored> {
    let mut inliner = Inliner::new(graph, stored, enclosing, graph.node(values[0]).elements() / lanes, lanes);
    let index = inliner.position();
    let store = |&value: &ValueId| {
        Ok(Store { target: Target::Local, index: index.clone(), value: inliner.element(value, &index)?, top_k: false })
    };
    let stores = values.iter().map(store).collect::<Result<_, _>>()?;
    Ok(Fusion { exprs: inliner.exprs, stores })
}
