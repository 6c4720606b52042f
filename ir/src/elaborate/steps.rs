//! Runs the entries of a block: the structured ops, and the calls, loops and choices that arrange them.

use super::value::{Kind, Value};
use super::{At, Elaborator, Locals, Outcome, plain_name};
use crate::source::{Fault, Text};
use crate::spelling::hint;
use crate::syntax::Step;
use crate::{Binary, DType, Matrix, MatrixView, Op, Param, ValueId};

const MAX_REPEATS: usize = 4096;
/// A `Linear` of several rows becomes a node for each.
const MAX_LINEAR_ROWS: usize = 16;
const MAX_HEAD_ROWS: usize = 1 << 24;
const MAX_NAME_BYTES: usize = 512;
const DEFAULT_DUMMY_RANGE: (f32, f32) = (-1.0, 1.0);
const BIAS_DUMMY_RANGE: (f32, f32) = (-0.1, 0.1);

/// Where a block runs.
#[derive(Clone, Default)]
pub(super) struct Place {
    /// The prefix of its weights' names.
    module: String,
    /// The prefix of its nodes' paths. Unlike `module`, it also grows in a call without `at`.
    path: String,
}

/// One entry of a block, as it runs.
#[derive(Clone, Copy)]
struct Site<'s, 'a> {
    key: &'a str,
    locals: &'s Locals<'a>,
    place: &'s Place,
}

fn join<'a>(prefix: &str, name: &str, at: &'a str) -> Outcome<'a, String> {
    let joined = if prefix.is_empty() || name.is_empty() { [prefix, name].concat() } else { [prefix, name].join(".") };
    if joined.len() > MAX_NAME_BYTES || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-{}".contains(c)) {
        let message = format!("expected a path of letters, digits, `_`, `-` and `.`, at most {MAX_NAME_BYTES} in all");
        return Err(Fault::new(at, message));
    }
    Ok(joined)
}

/// A view has a name of its own, unless it is the whole of the stored matrix.
fn matrix_of_view(view: MatrixView, rows: usize, cols: usize) -> Result<Matrix, String> {
    let MatrixView { ref stored_name, heads, head_rows, first_row, transposed } = view;
    let end_row = first_row.saturating_add(if transposed { cols } else { rows / heads });
    if end_row > head_rows || head_rows > MAX_HEAD_ROWS {
        return Err(format!("expected `stored_rows` to be from {end_row} to {MAX_HEAD_ROWS}, found {head_rows}"));
    } else if !transposed && (first_row, end_row) == (0, head_rows) {
        return Ok(Matrix::new(view.stored_name, rows, cols));
    }
    let name = format!("{stored_name}.rows_{first_row}_to_{end_row}{}", if transposed { "_transposed" } else { "" });
    Ok(Matrix { view: Some(view), ..Matrix::new(name, rows, cols) })
}

impl Place {
    fn name<'a>(&self, at: Text<'a>) -> Outcome<'a, String> {
        join(&self.module, at.0, at.0)
    }

    fn enter<'a>(&self, name: &str, at: &'a str) -> Outcome<'a, Place> {
        Ok(Place { module: join(&self.module, name, at)?, path: join(&self.path, name, at)? })
    }
}

impl<'a> Elaborator<'a> {
    /// Runs the nodes of a block in order, and gives the value of the last.
    pub fn run(
        &mut self,
        steps: &'a [(&'a str, Step<'a>)],
        mut locals: Locals<'a>,
        place: &Place,
        at: &'a str,
    ) -> Outcome<'a, Value<'a>> {
        let mut last = None;
        for (key, step) in steps {
            let names: Vec<&str> = key.split(',').map(plain_name).collect::<Outcome<_>>()?;
            self.builder.path = join(&place.path, &names.join("_"), key)?;
            let value = self.step(step, Site { key, locals: &locals, place })?;
            let value = Value { at: key, ..value };
            match &value.kind {
                _ if names.len() == 1 => locals.extend([(names[0], value.clone())]),
                Kind::List(items) if items.len() == names.len() => locals.extend(names.into_iter().zip(items.to_vec())),
                _ => return Err(self.mismatch(&value, &format!("a list of {} to name", names.len()))),
            }
            last = Some(value);
        }
        last.ok_or_else(|| Fault::new(at, "expected a block with at least one node"))
    }

    fn step(&mut self, step: &'a Step<'a>, site: Site<'_, 'a>) -> Outcome<'a, Value<'a>> {
        let Site { key, locals, place } = site;
        self.nested(key, |this| match step {
            Step::Let(text) => this.text(*text, locals),
            Step::Call { block, at, args, params } => {
                let args = args.iter().map(|arg| this.text(*arg, locals)).collect::<Outcome<_>>()?;
                let inner = match at {
                    Some(at) => place.enter(at.0, at.0)?,
                    None => Place { module: place.module.clone(), path: this.builder.path.clone() },
                };
                this.with_params(&params.0, locals, |this| this.call_block(*block, args, &inner))
            }
            Step::Repeat { block, times, at, carry } => {
                let count = this.text(*times, locals)?;
                // Turns that have no module of their own are an iteration, not layers.
                let are_layers = !at.0.is_empty();
                let count = this.at_least(0, &count)?.min(this.layers.filter(|_| are_layers).unwrap_or(usize::MAX));
                if count > MAX_REPEATS {
                    return Err(Fault::new(times.0, format!("expected at most {MAX_REPEATS} repeats, found {count}")));
                }
                let mut carry = this.text(*carry, locals)?;
                let mut layer_starts = std::mem::take(&mut this.layer_starts);
                for index in 0..count {
                    layer_starts.extend(are_layers.then(|| this.builder.next_value()));
                    let inner = place.enter(&at.0.replace("{i}", &index.to_string()), at.0)?;
                    let args = vec![carry, this.int_value(index as i64, times.0)?];
                    carry = this.call_block(*block, args, &inner)?;
                }
                // Only the outermost `Repeat` marks layers, so the starts that a nested one recorded are dropped.
                this.layer_starts = layer_starts;
                Ok(carry)
            }
            Step::If { condition, then, otherwise } => {
                let condition = this.text(*condition, locals)?;
                this.step(if this.truth(&condition)? { then } else { otherwise }, site)
            }
            Step::Match { on, cases } => {
                let on = this.text(*on, locals)?;
                let labels = |case: &'a str| case.split('|').map(str::trim);
                this.builder.charge(cases.0.iter().map(|case| case.0.len()).sum()).at(key)?;
                let chosen = |case: &'a str| matches!(on.kind, Kind::Str(text) if labels(case).any(|l| l == text));
                let Some((_, step)) = cases.0.iter().find(|case| chosen(case.0)) else {
                    let known: Vec<&str> = cases.0.iter().flat_map(|case| labels(case.0)).collect();
                    return Err(this.mismatch(&on, &format!("one of {}", known.join(", "))));
                };
                this.step(step, site)
            }
            _ => this.op(step, site),
        })
    }

    /// Runs `body` with other values for some params. Those that depend on them are evaluated anew.
    fn with_params(
        &mut self,
        params: &[(&'a str, Text<'a>)],
        locals: &Locals<'a>,
        body: impl FnOnce(&mut Self) -> Outcome<'a, Value<'a>>,
    ) -> Outcome<'a, Value<'a>> {
        if params.is_empty() {
            return body(self);
        }
        let mut set = self.set_params.clone();
        for &(name, text) in params {
            if !self.definitions.params.contains_key(name) {
                let hint = hint(name, self.definitions.params.keys().copied());
                return Err(Fault::new(name, format!("expected a param, found `{name}`{hint}")));
            }
            set.insert(name, self.text(text, locals)?);
        }
        self.builder.charge(set.len()).at(params[0].0)?;
        let outer = (std::mem::replace(&mut self.set_params, set), std::mem::take(&mut self.params));
        let result = body(self);
        (self.set_params, self.params) = outer;
        result
    }

    fn call_block(&mut self, name: Text<'a>, args: Vec<Value<'a>>, place: &Place) -> Outcome<'a, Value<'a>> {
        let Some(block) = self.definitions.blocks.get(name.0) else {
            let hint = hint(name.0, self.definitions.blocks.keys().copied());
            return Err(Fault::new(name.0, format!("expected a defined or imported block, found `{}`{hint}", name.0)));
        };
        if args.len() != block.inputs.0.len() {
            let inputs: Vec<&str> = block.inputs.0.iter().map(|input| input.0).collect();
            let message = format!("expected `{}({})`, found {} arguments", name.0, inputs.join(", "), args.len());
            return Err(Fault::new(name.0, message));
        }
        let mut locals = Locals::new();
        for (&(input, shape), arg) in block.inputs.0.iter().zip(args) {
            if shape.0 != "any" {
                let (shape, node) = (self.shape_of(shape, &locals)?, self.tensor(&arg)?);
                if self.builder.node(node).shape != shape {
                    return Err(self.mismatch(&arg, &format!("the shape {shape:?} for `{input}`")));
                }
            }
            locals.insert(plain_name(input)?, arg);
        }
        let outer = self.builder.path.clone();
        let result = self.run(&block.nodes.0, locals, place, name.0)?;
        self.builder.path = outer;
        Ok(result)
    }

    pub fn tensor_of(&mut self, text: Text<'a>, locals: &Locals<'a>) -> Outcome<'a, ValueId> {
        let value = self.text(text, locals)?;
        self.tensor(&value)
    }

    pub fn size_of(&mut self, text: Text<'a>, locals: &Locals<'a>) -> Outcome<'a, usize> {
        let value = self.text(text, locals)?;
        self.at_least(1, &value)
    }

    pub fn number_of(&mut self, text: Text<'a>, locals: &Locals<'a>) -> Outcome<'a, f64> {
        let value = self.text(text, locals)?;
        self.number(&value)
    }

    /// `None` if the field is left out, or its value is absent.
    pub fn optional_tensor_of(&mut self, text: Option<Text<'a>>, locals: &Locals<'a>) -> Outcome<'a, Option<ValueId>> {
        match text.map(|text| self.text(text, locals)).transpose()? {
            None | Some(Value { kind: Kind::Absent(_), .. }) => Ok(None),
            Some(value) => self.tensor(&value).map(Some),
        }
    }

    /// `None` if the field is left out.
    pub fn flag_of(&mut self, text: Option<Text<'a>>, locals: &Locals<'a>) -> Outcome<'a, Option<bool>> {
        text.map(|text| self.text(text, locals).and_then(|value| self.truth(&value))).transpose()
    }

    fn shape_of(&mut self, text: Text<'a>, locals: &Locals<'a>) -> Outcome<'a, Vec<usize>> {
        let value = self.text(text, locals)?;
        self.shape(&value)
    }

    fn op(&mut self, step: &'a Step<'a>, site: Site<'_, 'a>) -> Outcome<'a, Value<'a>> {
        let Site { key, locals, place } = site;
        let (op, declared) = match *step {
            Step::Input { name, shape, integer } => {
                let (name, dtype) = (plain_name(name.0)?.to_owned(), if integer { DType::I64 } else { DType::F32 });
                (Op::Input { name, dtype }, self.shape_of(shape, locals)?)
            }
            Step::Export { name, x } => return self.export(plain_name(name.0)?, x, locals),
            Step::Weight { at, shape, integer, dummy } => {
                let dummy_range @ (low, high) = dummy.unwrap_or(DEFAULT_DUMMY_RANGE);
                if !(low <= high && (high - low).is_finite()) {
                    return Err(Fault::new(key, "expected `dummy` to be a finite (low, high) range"));
                }
                let dtype = if integer { DType::I64 } else { DType::F32 };
                let param = Param { name: place.name(at)?, dtype, shape: self.shape_of(shape, locals)?, dummy_range };
                return Ok(Value { kind: Kind::Node(self.builder.param(param).at(at.0)?), at: key });
            }
            Step::Linear { x, at, out, bias } => {
                let shape = self.shape_of(out, locals)?;
                let x = self.tensor_of(x, locals)?;
                let mut y = self.linear_of_rows(x, at, &shape, site)?;
                if let Some(bias) = bias.map(|bias| self.text(bias, locals)).transpose()?
                    && self.truth(&bias)?
                {
                    let (name, shape) = (join(&place.name(at)?, "bias", at.0)?, vec![shape.iter().product()]);
                    let param = Param { name, dtype: DType::F32, shape, dummy_range: BIAS_DUMMY_RANGE };
                    let bias = self.builder.param(param).at(at.0)?;
                    y = self.builder.add(Op::Binary(Binary::Add, y, bias), &[]).at(key)?;
                }
                let rows = &self.builder.node(y).shape;
                (Op::Reshape(y), [&rows[..rows.len() - 1], &shape].concat())
            }
            Step::GroupedLinear { x, at, out, stored_rows, first_row, transposed } => {
                let (x, shape) = (self.text(x, locals)?, self.shape_of(out, locals)?);
                let node = self.tensor(&x)?;
                let [heads, cols] = self.builder.node(node).shape[..] else {
                    return Err(self.mismatch(&x, "f32[heads, n]"));
                };
                let first_row = first_row.map(|first| self.text(first, locals)).transpose()?;
                let first_row = first_row.map_or(Ok(0), |first| self.at_least(0, &first))?;
                let outputs: usize = shape.iter().product();
                let used_rows = if transposed { cols } else { outputs };
                let head_rows = stored_rows.map_or(Ok(used_rows), |rows| self.size_of(rows, locals))?;
                let view = MatrixView { stored_name: place.name(at)?, heads, head_rows, first_row, transposed };
                let matrix = matrix_of_view(view, heads * outputs, cols).at(key)?;
                let matrix = self.builder.matrix(matrix).at(at.0)?;
                let y = self.builder.add(Op::Linear { x: node, matrix, route: None }, &[]).at(key)?;
                (Op::Reshape(y), [&[heads], &shape[..]].concat())
            }
            Step::Experts { x, at, out, experts, route } => {
                let shape = self.shape_of(out, locals)?;
                let bank = (self.size_of(experts, locals)?, self.tensor_of(route, locals)?);
                // Kernels index the bank without a bounds check, and a TopK's ids are distinct and in range.
                if !matches!(self.builder.node(bank.1).op, Op::TopK { x } if self.builder.node(x).elements() <= bank.0)
                {
                    return Err(Fault::new(route.0, format!("expected a TopK of at most {} scores", bank.0)));
                }
                let x = self.tensor_of(x, locals)?;
                let y = self.linear(x, at, &shape, Some(bank), site)?;
                (Op::Reshape(y), [&self.builder.node(y).shape[..1], &shape].concat())
            }
            Step::Gather { index, at, table, streamed } => {
                let (index, table) = (self.tensor_of(index, locals)?, self.text(table, locals)?);
                let [rows, cols] = self.sizes(&table)?[..] else {
                    return Err(self.mismatch(&table, "[rows, columns]"));
                };
                let matrix = Matrix { streamed, ..Matrix::new(place.name(at)?, rows, cols) };
                (Op::Gather { index, table: self.builder.matrix(matrix).at(at.0)? }, vec![])
            }
            Step::Split { x, ref into } => return self.split(x, into, site),
            Step::TopK { x, k } => (Op::TopK { x: self.tensor_of(x, locals)? }, vec![self.size_of(k, locals)?]),
            Step::Past { x, taps, stride, fill } => {
                let stride = stride.map_or(Ok(1), |stride| self.size_of(stride, locals))?;
                let fill = fill.map_or(Ok(0.0), |fill| self.number_of(fill, locals))?;
                (Op::Past { x: self.tensor_of(x, locals)?, stride, fill }, vec![self.size_of(taps, locals)?])
            }
            Step::Let(_) | Step::Call { .. } | Step::Repeat { .. } | Step::If { .. } | Step::Match { .. } => {
                return self.step(step, site);
            }
            _ => self.sequence_op(step, locals)?,
        };
        self.emit(op, &declared, key)
    }

    /// An absent value is not exported.
    fn export(&mut self, name: &'a str, x: Text<'a>, locals: &Locals<'a>) -> Outcome<'a, Value<'a>> {
        let value = self.text(x, locals)?;
        if self.exports.iter().any(|export| export.0 == name) {
            return Err(Fault::new(name, format!("`{name}` is exported twice")));
        } else if !matches!(value.kind, Kind::Absent(_)) {
            let node = self.float_tensor(&value)?;
            self.exports.push((name.to_owned(), node));
        }
        Ok(value)
    }

    /// One matrix times a vector, or times each row of `[rows, n]`.
    fn linear_of_rows(&mut self, x: ValueId, at: Text<'a>, out: &[usize], site: Site<'_, 'a>) -> Outcome<'a, ValueId> {
        let [rows, cols] = self.builder.node(x).shape[..] else {
            return self.linear(x, at, out, None, site);
        };
        if rows > MAX_LINEAR_ROWS {
            let message = format!("expected x to be an f32 vector, or at most {MAX_LINEAR_ROWS} rows, found {rows}");
            return Err(Fault::new(site.key, message));
        }
        let mut parts = Vec::new();
        for start in 0..rows {
            let row = self.builder.add(Op::Slice { x, axis: 0, start }, &[1, cols]).at(site.key)?;
            let row = self.builder.add(Op::Reshape(row), &[cols]).at(site.key)?;
            parts.push(self.linear(row, at, out, None, site)?);
        }
        let joined = self.builder.add(Op::Concat { parts, axis: 0 }, &[]).at(site.key)?;
        self.builder.add(Op::Reshape(joined), &[rows, out.iter().product()]).at(site.key)
    }

    /// `bank` is the number of experts and the route.
    fn linear(
        &mut self,
        x: ValueId,
        at: Text<'a>,
        out: &[usize],
        bank: Option<(usize, ValueId)>,
        site: Site<'_, 'a>,
    ) -> Outcome<'a, ValueId> {
        let (experts, route) = bank.unzip();
        let (rows, cols) = (out.iter().product(), self.builder.node(x).shape.last().copied().unwrap_or(1));
        let matrix = Matrix { experts, ..Matrix::new(site.place.name(at)?, rows, cols) };
        let matrix = self.builder.matrix(matrix).at(at.0)?;
        self.builder.add(Op::Linear { x, matrix, route }, &[]).at(site.key)
    }

    /// Cuts the last axis into consecutive parts, and gives each its shape.
    fn split(&mut self, input: Text<'a>, into: &[Text<'a>], site: Site<'_, 'a>) -> Outcome<'a, Value<'a>> {
        let x = self.tensor_of(input, site.locals)?;
        let axis = self.axis(x, None, input.0)?;
        let whole = self.builder.node(x).shape.clone();
        let (mut parts, mut start) = (Vec::new(), 0);
        for &text in into {
            let shape = self.shape_of(text, site.locals)?;
            let length: usize = shape.iter().product();
            let part = self.builder.add(Op::Slice { x, axis, start }, &[&whole[..axis], &[length]].concat());
            parts.push(self.emit(Op::Reshape(part.at(text.0)?), &[&whole[..axis], &shape].concat(), text.0)?);
            start += length;
        }
        if start != whole[axis] {
            return Err(Fault::new(input.0, format!("expected a last axis of {start}, found {whole:?}")));
        }
        self.list_value(parts, site.key)
    }
}
