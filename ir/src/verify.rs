//! Checks a graph. The typing rules of primitives and of ops on weights are here; a sequence op has its own.

use crate::graph::typing::{MAX_ELEMENTS, MAX_WINDOW_TOKENS, Type, require};
pub(crate) use crate::graph::typing::{count_elements, type_of};
use crate::{Binary, DType, Data, Diagnostic, Graph, Matrix, MatrixId, Node, Op, Reduction, Unary, ValueId};
use crate::{DRAFT_ENTRY, HIDDEN};

pub(crate) const MAX_NODES: usize = 1 << 18;
const MAX_EXPERTS: usize = 1 << 16;
const MAX_MATRIX_ROWS: usize = u32::MAX as usize;

/// Checks that every node refers only to earlier ones, has the type that its op gives, and contributes to a result.
pub fn verify(graph: &Graph) -> Result<(), Diagnostic> {
    if graph.nodes.len() > MAX_NODES || graph.results().any(|result| result.0 as usize >= graph.nodes.len()) {
        return Err(Diagnostic::new(format!("a graph has at most {MAX_NODES} nodes, and its output is one of them")));
    }
    for (name, entry) in &graph.entries {
        if !entry.entries.is_empty() || entry.matrices != graph.matrices || entry.params != graph.params {
            return Err(Diagnostic::new(format!("entry `{name}` must share the model's weights, and have no entries")));
        }
        verify(entry)?;
    }
    check_draft_entry(graph).map_err(Diagnostic::new)?;
    let fail = |value: ValueId, message: &str| {
        Err(Diagnostic::new(format!("%{} ({}): {message}", value.0, graph.node(value).path)))
    };
    let mut used = vec![false; graph.nodes.len()];
    graph.results().for_each(|result| used[result.0 as usize] = true);
    for value in graph.values() {
        let node = graph.node(value);
        for input in node.op.inputs() {
            if input >= value {
                return fail(value, &format!("its input %{} does not come before it", input.0));
            }
            used[input.0 as usize] = true;
        }
        match infer(graph, &node.op, &node.shape) {
            Ok((dtype, shape)) if dtype == node.dtype && shape == node.shape => {}
            Ok((dtype, shape)) => return fail(value, &format!("expected {dtype}{shape:?}, found {}", type_of(node))),
            Err(message) => return fail(value, &message),
        }
    }
    if let Some(value) = graph.values().find(|value| !used[value.0 as usize]) {
        return fail(value, "nothing uses it");
    }
    if let Some(&(_, value)) = graph.exports.iter().find(|export| graph.node(export.1).dtype != DType::F32) {
        return fail(value, "an export must be f32");
    }
    vector("the output", graph.node(graph.output), DType::F32).map(drop).or_else(|text| fail(graph.output, &text))
}

pub(crate) fn check_draft_entry(main: &Graph) -> Result<(), String> {
    let Some(head) = main.entry(DRAFT_ENTRY) else { return Ok(()) };
    let places = [(main, main.export(HIDDEN)), (head, head.input(HIDDEN)), (head, head.export(HIDDEN))];
    let [exported, read, passed_on] = places.map(|(graph, value)| value.map(|value| type_of(graph.node(value))));
    require!(
        exported.is_some() && exported == read && read == passed_on,
        "main must export `{HIDDEN}`, and the entry `{DRAFT_ENTRY}` must read and export it, all in one shape"
    );
    let logits = |graph: &Graph| type_of(graph.node(graph.output));
    require!(logits(head) == logits(main), "the entry `{DRAFT_ENTRY}` must end in {}, as main does", logits(main));
    let is_recurrent = head.nodes.iter().any(|node| head.sequence_state(node).fixed_elements > 0);
    require!(!is_recurrent, "the entry `{DRAFT_ENTRY}` cannot have a DeltaRule, since drafts are taken back");
    Ok(())
}

/// The type of `op`, whose inputs are in `graph`. `declared` gives the sizes that the inputs leave open.
pub(crate) fn infer(graph: &Graph, op: &Op, declared: &[usize]) -> Result<Type, String> {
    let result = match *op {
        Op::Linear { .. } | Op::Gather { .. } => infer_weighted(graph, op)?,
        Op::Sequence(ref op) => op.infer(graph, declared)?,
        _ => infer_primitive(graph, op, declared)?,
    };
    count_elements(&result.1)?;
    Ok(result)
}

fn infer_primitive(graph: &Graph, op: &Op, declared: &[usize]) -> Result<Type, String> {
    let node = |value| graph.node(value);
    let leading = declared.first().copied().unwrap_or(0);
    Ok(match *op {
        Op::Token | Op::Position => (DType::I64, vec![]),
        Op::Input { dtype, .. } => (dtype, declared.to_vec()),
        Op::Iota => (DType::I64, vec![leading]),
        Op::Const(ref data) => {
            let (dtype, length) = match data {
                Data::F32(values) => (DType::F32, values.len()),
                Data::I64(values) => (DType::I64, values.len()),
            };
            require!(count_elements(declared)? == length, "{length} constants do not fill the shape {declared:?}");
            (dtype, declared.to_vec())
        }
        Op::Param(param) => {
            let param = graph.params.get(param.0 as usize).ok_or("there is no such param")?;
            (param.dtype, param.shape.clone())
        }
        Op::Unary(kind, x) => {
            let x = node(x);
            let (takes, gives) = match kind {
                Unary::Neg | Unary::Abs => (x.dtype, x.dtype),
                Unary::ToFloat => (DType::I64, DType::F32),
                Unary::ToInt => (DType::F32, DType::I64),
                _ => (DType::F32, DType::F32),
            };
            require!(x.dtype == takes, "expected an {takes} operand for {kind:?}, found {}", type_of(x));
            (gives, x.shape.clone())
        }
        Op::Binary(kind, a, b) => {
            let (a, b) = (node(a), node(b));
            same_dtype(a, b)?;
            let (takes, gives) = match kind {
                Binary::Pow => (DType::F32, DType::F32),
                Binary::Rem | Binary::And | Binary::Or | Binary::Xor | Binary::Shl | Binary::Shr => {
                    (DType::I64, DType::I64)
                }
                Binary::Less | Binary::LessEqual | Binary::Equal | Binary::NotEqual => (a.dtype, DType::I64),
                _ => (a.dtype, a.dtype),
            };
            require!(a.dtype == takes, "expected {takes} operands for {kind:?}, found {}", type_of(a));
            (gives, broadcast(&a.shape, &b.shape)?)
        }
        Op::Where { condition, then, otherwise } => {
            let (condition, then, otherwise) = (node(condition), node(then), node(otherwise));
            require!(condition.dtype == DType::I64, "expected an i64 condition, found {}", type_of(condition));
            same_dtype(then, otherwise)?;
            (then.dtype, broadcast(&condition.shape, &broadcast(&then.shape, &otherwise.shape)?)?)
        }
        Op::Reduce { kind, x, axis } => {
            let x = node(x);
            require!(kind != Reduction::Xor || x.dtype == DType::I64, "expected i64 for Xor, found {}", type_of(x));
            (x.dtype, with_size(x, axis, 1)?)
        }
        Op::Reshape(x) => {
            let x = node(x);
            require!(count_elements(declared)? == x.elements(), "cannot reshape {} to {declared:?}", type_of(x));
            (x.dtype, declared.to_vec())
        }
        Op::Transpose { x, axes: (first, second) } => {
            let x = node(x);
            require!(first.max(second) < x.shape.len(), "{} has no axis {}", type_of(x), first.max(second));
            let mut shape = x.shape.clone();
            shape.swap(first, second);
            (x.dtype, shape)
        }
        Op::Slice { x, axis, start } => {
            let (x, length) = (node(x), declared.get(axis).copied().unwrap_or(0));
            let (shape, end) = (with_size(x, axis, length)?, start.saturating_add(length));
            require!(end <= x.shape[axis], "the slice {start}..{end} is outside axis {axis} of {}", type_of(x));
            (x.dtype, shape)
        }
        Op::Concat { ref parts, axis } => {
            let first = node(*parts.first().ok_or("expected at least one part")?);
            let mut total = 0;
            for part in parts.iter().map(|&part| node(part)) {
                same_dtype(first, part)?;
                let agree = with_size(part, axis, 1)? == with_size(first, axis, 1)?;
                require!(agree, "{} and {} differ outside axis {axis}", type_of(first), type_of(part));
                total += part.shape[axis];
            }
            (first.dtype, with_size(first, axis, total)?)
        }
        Op::Take { x, index } => {
            let (x, index) = (node(x), node(index));
            require!(!x.shape.is_empty(), "expected the source to have an axis, found {}", type_of(x));
            require!(index.dtype == DType::I64, "expected an i64 index, found {}", type_of(index));
            (x.dtype, [&index.shape[..], &x.shape[1..]].concat())
        }
        Op::TopK { x } => {
            let n = vector("x", node(x), DType::F32)?;
            require!((1..=n).contains(&leading), "expected k from 1 to {n}, found {leading}");
            (DType::I64, vec![leading])
        }
        Op::Past { x, stride, fill } => {
            let (x, reach) = (node(x), leading.saturating_sub(1).max(1).saturating_mul(stride));
            require!((1..=MAX_WINDOW_TOKENS).contains(&reach), "Past looks 1 to {MAX_WINDOW_TOKENS} tokens back");
            require!(x.dtype == DType::F32 || fill.fract() == 0.0, "expected an integer fill, found {fill}");
            (x.dtype, [&[leading], &x.shape[..]].concat())
        }
        _ => return Err("not a primitive".to_owned()),
    })
}

fn infer_weighted(graph: &Graph, op: &Op) -> Result<Type, String> {
    match *op {
        Op::Linear { x, matrix, route } => {
            let (x, matrix) = (graph.node(x), checked_matrix(graph, matrix)?);
            require!(!matrix.streamed, "`{}` is streamed, so only a Gather can read it", matrix.name);
            let mut shape = vec![matrix.rows];
            let mut fits = x.shape == [matrix.cols];
            match (route, matrix.experts) {
                (None, None) => {
                    fits |= matches!(x.shape[..], [heads, cols] if cols == matrix.cols && matrix.rows % heads == 0)
                }
                (Some(route), Some(experts)) => {
                    let k = vector("the route", graph.node(route), DType::I64)?;
                    require!(k <= experts, "a route of {k} distinct experts needs more than {experts}");
                    fits |= x.shape == [k, matrix.cols];
                    shape.insert(0, k);
                }
                _ => return Err(format!("`{}` needs a route exactly if it is a bank of experts", matrix.name)),
            }
            let per_expert = if route.is_some() { " or one per routed expert" } else { "" };
            require!(fits && x.dtype == DType::F32, "expected x to be an f32 vector{per_expert}, found {}", type_of(x));
            Ok((DType::F32, shape))
        }
        Op::Gather { index, table } => {
            let (index, table) = (graph.node(index), checked_matrix(graph, table)?);
            require!(table.experts.is_none(), "`{}` is a bank of experts, not a table", table.name);
            require!(index.dtype == DType::I64, "expected an i64 index, found {}", type_of(index));
            Ok((DType::F32, [&index.shape[..], &[table.cols]].concat()))
        }
        _ => Err("not an op on weights".to_owned()),
    }
}

fn checked_matrix(graph: &Graph, matrix: MatrixId) -> Result<&Matrix, String> {
    let matrix = graph.matrices.get(matrix.0 as usize).ok_or("there is no such matrix")?;
    let Matrix { name, experts, rows, cols, .. } = matrix;
    let fits = (1..=MAX_MATRIX_ROWS).contains(rows) && (1..=MAX_ELEMENTS).contains(cols);
    require!(fits, "`{name}` is {rows} x {cols}; the limit is {MAX_MATRIX_ROWS} x {MAX_ELEMENTS}");
    require!(experts.is_none_or(|n| (1..=MAX_EXPERTS).contains(&n)), "a bank has 1 to {MAX_EXPERTS} experts");
    require!(experts.is_some() == name.contains("{e}"), "expected `{{e}}` in `{name}` exactly if it is a bank");
    Ok(matrix)
}

fn vector(what: &str, node: &Node, dtype: DType) -> Result<usize, String> {
    match node.shape[..] {
        [length] if node.dtype == dtype => Ok(length),
        _ => Err(format!("expected {what} to be {dtype}[n], found {}", type_of(node))),
    }
}

fn same_dtype(a: &Node, b: &Node) -> Result<(), String> {
    require!(a.dtype == b.dtype, "expected one dtype, found {} and {}; use float() or int()", type_of(a), type_of(b));
    Ok(())
}

fn with_size(node: &Node, axis: usize, size: usize) -> Result<Vec<usize>, String> {
    let mut shape = node.shape.clone();
    *shape.get_mut(axis).ok_or_else(|| format!("{} has no axis {axis}", type_of(node)))? = size;
    Ok(shape)
}

fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>, String> {
    let (mut shape, shorter) = if a.len() >= b.len() { (a.to_vec(), b) } else { (b.to_vec(), a) };
    for (size, &other) in shape.iter_mut().rev().zip(shorter.iter().rev()) {
        require!(*size == other || *size == 1 || other == 1, "expected shapes that broadcast, found {a:?} and {b:?}");
        *size = other.max(*size);
    }
    Ok(shape)
}
