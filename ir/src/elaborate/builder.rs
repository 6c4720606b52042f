//! Adds nodes to a graph: checks their types, folds constants, shares equal nodes, and at the end drops dead ones.

use std::collections::{BTreeMap, HashMap};

use crate::primitive::{self, Operand, Wide};
use crate::verify::{MAX_NODES, infer};
use crate::{Binary, DType, Graph, Matrix, MatrixId, Node, Op, Param, ParamId, ValueId};

/// Larger values are computed by the kernels even if all their inputs are constant.
pub(super) const MAX_FOLDED_ELEMENTS: usize = 4096;
/// Bounds the time and memory of elaboration. A unit is about one byte of text read or one constant computed.
const MAX_WORK: usize = 1 << 25;

pub(super) struct Builder {
    graph: Graph,
    /// The unrounded elements of each node that is known now.
    known: Vec<Option<Wide>>,
    shared: HashMap<String, ValueId>,
    matrices: HashMap<String, MatrixId>,
    params: HashMap<String, ParamId>,
    work: usize,
    /// The RON path that new nodes get.
    pub path: String,
}

/// Where one of a model's graphs ends.
pub(super) struct Results {
    pub output: ValueId,
    pub exports: Vec<(String, ValueId)>,
    pub layer_starts: Vec<ValueId>,
}

fn empty_graph() -> Graph {
    let (nodes, matrices, params, exports, entries, layer_starts) = Default::default();
    Graph { nodes, matrices, params, output: ValueId(0), exports, entries, layer_starts }
}

/// The old ids of the weights that are kept, each with its new one.
#[derive(Default)]
struct Kept {
    matrices: HashMap<MatrixId, MatrixId>,
    params: HashMap<ParamId, ParamId>,
}

impl Builder {
    pub fn new() -> Builder {
        Builder {
            graph: empty_graph(),
            known: Vec::new(),
            shared: HashMap::new(),
            matrices: HashMap::new(),
            params: HashMap::new(),
            work: 0,
            path: String::new(),
        }
    }

    pub fn next_value(&self) -> ValueId {
        ValueId(self.graph.nodes.len() as u32)
    }

    pub fn node(&self, value: ValueId) -> &Node {
        self.graph.node(value)
    }

    pub fn allow_rounding(&mut self, value: ValueId) {
        let value = self.graph.without_reshapes(value);
        self.graph.nodes[value.0 as usize].roundable = true;
    }

    pub fn known(&self, value: ValueId) -> Option<&Wide> {
        self.known[value.0 as usize].as_ref()
    }

    /// Whether it repeats one known integer too often to be folded, as a large `full` does.
    pub fn is_large_integer_constant(&self, value: ValueId) -> bool {
        let op = &self.node(self.graph.without_reshapes(value)).op;
        matches!(*op, Op::Take { x, .. } if matches!(self.known(x), Some(Wide::Int(only)) if only.len() == 1))
    }

    pub fn charge(&mut self, work: usize) -> Result<(), String> {
        self.work = self.work.saturating_add(work);
        if self.work > MAX_WORK { Err(format!("the model takes more than {MAX_WORK} steps to unroll")) } else { Ok(()) }
    }

    pub fn constant(&mut self, data: Wide, shape: &[usize]) -> Result<ValueId, String> {
        if let Wide::Float(values) = &data
            && values.iter().any(|value| value.is_nan())
        {
            return Err("this constant is not a number".to_owned());
        }
        let op = Op::Const(data.to_data());
        let (dtype, shape) = infer(&self.graph, &op, shape)?;
        self.share(format!("{data:?}{shape:?}"), op, dtype, shape, Some(data))
    }

    /// `declared` gives the sizes that the op's inputs leave open.
    pub fn add(&mut self, op: Op, declared: &[usize]) -> Result<ValueId, String> {
        let (dtype, shape) = infer(&self.graph, &op, declared)?;
        if let Some(same) = self.identity(&op, &shape) {
            return Ok(same);
        }
        if let Op::Reshape(x) = op
            && let Op::Reshape(inner) = self.node(x).op
        {
            return self.add(Op::Reshape(inner), &shape);
        }
        match self.fold(&op, &shape)? {
            // An iota stays an op, since kernels compute it more cheaply than they load it.
            Some(data) if op != Op::Iota => self.constant(data, &shape),
            known => self.share(format!("{op:?}{shape:?}"), op, dtype, shape, known),
        }
    }

    fn fold(&mut self, op: &Op, shape: &[usize]) -> Result<Option<Wide>, String> {
        if let Op::Binary(Binary::Div | Binary::Rem, _, divisor) = *op
            && matches!(self.known(divisor), Some(Wide::Int(values)) if values.contains(&0))
        {
            return Err("division by zero".to_owned());
        }
        let inputs = op.inputs();
        self.charge(inputs.iter().filter(|&&x| self.known(x).is_some()).map(|&x| self.node(x).elements()).sum())?;
        let operands: Option<Vec<Operand>> =
            inputs.iter().map(|&x| Some(Operand { data: self.known(x)?, shape: &self.node(x).shape })).collect();
        let small = shape.iter().product::<usize>() <= MAX_FOLDED_ELEMENTS;
        Ok(operands.filter(|_| small).and_then(|operands| primitive::evaluate(op, shape, &operands)))
    }

    /// The input that `op` would give back unchanged.
    fn identity(&self, op: &Op, shape: &[usize]) -> Option<ValueId> {
        let is = |x, number| self.node(x).elements() == 1 && self.known(x).is_some_and(|x| x.float(0) == number);
        let same = match *op {
            Op::Reshape(x) | Op::Slice { x, .. } | Op::Reduce { x, .. } => x,
            Op::Transpose { x, axes } if axes.0 == axes.1 => x,
            Op::Concat { ref parts, .. } if parts.len() == 1 => parts[0],
            Op::Binary(Binary::Mul | Binary::Div, x, one) if is(one, 1.0) => x,
            Op::Binary(Binary::Mul, one, x) if is(one, 1.0) => x,
            Op::Binary(Binary::Add | Binary::Sub, x, zero) if is(zero, 0.0) => x,
            Op::Binary(Binary::Add, zero, x) if is(zero, 0.0) => x,
            _ => return None,
        };
        (self.node(same).shape == shape).then_some(same)
    }

    fn share(
        &mut self,
        key: String,
        op: Op,
        dtype: DType,
        shape: Vec<usize>,
        known: Option<Wide>,
    ) -> Result<ValueId, String> {
        self.charge(key.len())?;
        if let Some(&value) = self.shared.get(&key) {
            return Ok(value);
        }
        if self.graph.nodes.len() >= MAX_NODES {
            return Err(format!("a graph has at most {MAX_NODES} nodes"));
        }
        self.charge(self.path.len())?;
        let value = ValueId(self.graph.nodes.len() as u32);
        self.graph.nodes.push(Node { op, dtype, shape, path: self.path.clone(), roundable: false });
        self.known.push(known);
        self.shared.insert(key, value);
        Ok(value)
    }

    pub fn matrix(&mut self, matrix: Matrix) -> Result<MatrixId, String> {
        let next = MatrixId(self.graph.matrices.len() as u32);
        let id = *self.matrices.entry(matrix.name.clone()).or_insert(next);
        if id == next {
            self.graph.matrices.push(matrix);
        } else if *self.graph.matrix(id) != matrix {
            let Matrix { name, rows, cols, .. } = self.graph.matrix(id);
            return Err(format!("`{name}` was declared differently before, as {rows} x {cols}"));
        }
        Ok(id)
    }

    pub fn param(&mut self, param: Param) -> Result<ValueId, String> {
        let next = ParamId(self.graph.params.len() as u32);
        let id = *self.params.entry(param.name.clone()).or_insert(next);
        if id == next {
            self.graph.params.push(param);
        } else if *self.graph.param(id) != param {
            let Param { name, dtype, shape, .. } = self.graph.param(id);
            return Err(format!("`{name}` was declared differently before, as {dtype}{shape:?}"));
        }
        self.add(Op::Param(id), &[])
    }

    /// The main graph with its entries. They hold the weights that any of them needs, in the order of their first use.
    pub fn finish(self, main: Results, entries: Vec<(String, Results)>) -> Graph {
        let mut kept = Kept::default();
        let mut graph = self.extract(main, &mut kept);
        graph.entries = entries.into_iter().map(|(name, results)| (name, self.extract(results, &mut kept))).collect();
        let matrices: BTreeMap<_, _> = kept.matrices.iter().map(|(&old, new)| (new, self.graph.matrix(old))).collect();
        let params: BTreeMap<_, _> = kept.params.iter().map(|(&old, new)| (new, self.graph.param(old))).collect();
        graph.matrices = matrices.into_values().cloned().collect();
        graph.params = params.into_values().cloned().collect();
        for (_, entry) in &mut graph.entries {
            (entry.matrices, entry.params) = (graph.matrices.clone(), graph.params.clone());
        }
        graph
    }

    /// The nodes that the results need.
    fn extract(&self, Results { output, exports, layer_starts }: Results, kept: &mut Kept) -> Graph {
        let old = &self.graph;
        let mut graph = Graph { output, exports, ..empty_graph() };
        let mut live = vec![false; old.nodes.len()];
        graph.results().for_each(|result| live[result.0 as usize] = true);
        for value in old.values().rev() {
            if live[value.0 as usize] {
                old.node(value).op.inputs().iter().for_each(|input| live[input.0 as usize] = true);
            }
        }
        let mut renamed = vec![ValueId(0); old.nodes.len()];
        for value in old.values().filter(|value| live[value.0 as usize]) {
            let mut node = old.node(value).clone();
            node.op.inputs_mut().into_iter().for_each(|input| *input = renamed[input.0 as usize]);
            let (next_matrix, next_param) = (MatrixId(kept.matrices.len() as u32), ParamId(kept.params.len() as u32));
            match &mut node.op {
                Op::Linear { matrix: id, .. } | Op::Gather { table: id, .. } => {
                    *id = *kept.matrices.entry(*id).or_insert(next_matrix);
                }
                Op::Param(id) => *id = *kept.params.entry(*id).or_insert(next_param),
                _ => {}
            }
            renamed[value.0 as usize] = ValueId(graph.nodes.len() as u32);
            graph.nodes.push(node);
        }
        let kept_values = Vec::from_iter(old.values().filter(|value| live[value.0 as usize]));
        let first_kept = |start| ValueId(kept_values.partition_point(|&value| value < start) as u32);
        graph.layer_starts = layer_starts.into_iter().map(first_kept).collect();
        graph.output = renamed[output.0 as usize];
        graph.exports.iter_mut().for_each(|(_, value)| *value = renamed[value.0 as usize]);
        graph
    }
}
