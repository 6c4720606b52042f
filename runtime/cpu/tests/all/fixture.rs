//! Graphs built by hand, with random weights.

use std::ops::Range;
use std::sync::Arc;

use sinter_cpu::{Arithmetic, Isa, Machine, Options, Run};
use sinter_ir::*;

pub const PAGE_TOKENS: usize = 5;
pub const PAGES_PER_SEQUENCE: usize = 10;

#[derive(Clone, Default)]
pub struct Fixture {
    nodes: Vec<Node>,
    matrices: Vec<Matrix>,
    formats: Vec<Format>,
    /// By matrix, expert and plane.
    bytes: Vec<Vec<Vec<Vec<u8>>>>,
    random: u64,
}

pub fn plane(elem: Elem, tile_rows: usize, tile_cols: usize) -> Plane {
    Plane::new("plane", elem, tile_rows, tile_cols)
}

pub fn floats() -> Format {
    Format { scheme: "plain".into(), planes: vec![plane(Elem::BF16, 1, 1)], value: Formula::Input(0) }
}

impl Fixture {
    fn random(&mut self) -> u32 {
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.random >> 32) as u32
    }

    pub fn tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.random() % 50).collect()
    }

    /// Wide floats lie between 1/8 and 1 in size; narrow ones take every finite pattern.
    fn element(&mut self, elem: Elem) -> u32 {
        let bits = self.random();
        match elem {
            Elem::PowerOfTwo => 124 + bits % 6,
            Elem::Float { exp, man } if exp >= 5 => {
                (bits & (1 << (exp + man) | ((1 << man) - 1))) | ((1 << (exp - 1)) - 2 - self.random() % 3) << man
            }
            _ if elem.bits() == 8 && bits & 0x7F == 0x7F => 0,
            _ => bits & ((1 << elem.bits()) - 1),
        }
    }

    pub fn matrix(&mut self, experts: Option<usize>, [rows, cols]: [usize; 2], format: Format) -> MatrixId {
        let mut plane = |plane: &Plane| {
            let mut bytes = vec![0u8; plane.rows(rows) * plane.row_bytes(cols)];
            for at in (0..bytes.len() * 8).step_by(plane.elem.bits()) {
                let element = (self.element(plane.elem) << (at % 8)).to_le_bytes();
                bytes[at / 8..].iter_mut().zip(element).for_each(|(byte, part)| *byte |= part);
            }
            bytes
        };
        let bytes = (0..experts.unwrap_or(1)).map(|_| format.planes.iter().map(&mut plane).collect()).collect();
        let name = format!("m{}{}", self.matrices.len(), if experts.is_some() { ".{e}" } else { "" });
        self.bytes.push(bytes);
        self.formats.push(format);
        self.matrices.push(Matrix { experts, ..Matrix::new(name, rows, cols) });
        MatrixId(self.matrices.len() as u32 - 1)
    }

    pub fn stream(&mut self, table: MatrixId) {
        self.matrices[table.0 as usize].streamed = true;
    }

    fn node(&mut self, op: Op, dtype: DType, shape: &[usize]) -> ValueId {
        self.nodes.push(Node {
            op,
            dtype,
            shape: shape.into(),
            path: format!("n{}", self.nodes.len()),
            roundable: false,
        });
        ValueId(self.nodes.len() as u32 - 1)
    }

    pub fn float(&mut self, op: Op, shape: &[usize]) -> ValueId {
        self.node(op, DType::F32, shape)
    }

    pub fn integer(&mut self, op: Op, shape: &[usize]) -> ValueId {
        self.node(op, DType::I64, shape)
    }

    /// A random value of this shape for each token id.
    pub fn input(&mut self, shape: &[usize]) -> ValueId {
        let (index, cols) = (self.integer(Op::Token, &[]), shape.iter().product());
        let format = Format { planes: vec![plane(Elem::F32, 1, 1)], ..floats() };
        let table = self.matrix(None, [50, cols], format);
        let row = self.float(Op::Gather { index, table }, &[cols]);
        self.float(Op::Reshape(row), shape)
    }

    /// The output is all of `results`, end to end.
    pub fn graph(&mut self, results: &[ValueId]) -> Graph {
        let mut parts = Vec::new();
        for &result in results {
            let node = self.nodes[result.0 as usize].clone();
            let is_float = node.dtype == DType::F32;
            let result = if is_float { result } else { self.float(Op::Unary(Unary::ToFloat, result), &node.shape) };
            parts.push(self.float(Op::Reshape(result), &[node.elements()]));
        }
        let width = parts.iter().map(|part| self.nodes[part.0 as usize].elements()).sum();
        let output = self.float(Op::Concat { parts, axis: 0 }, &[width]);
        let (params, exports, entries, layer_starts) = Default::default();
        Graph {
            nodes: self.nodes.clone(),
            matrices: self.matrices.clone(),
            params,
            output,
            exports,
            entries,
            layer_starts,
        }
    }

    pub fn machine(&self, graph: &Graph, isa: Isa) -> Machine {
        self.machine_with(graph, Arithmetic::float32(isa))
    }

    pub fn machine_with(&self, graph: &Graph, arithmetic: Arithmetic) -> Machine {
        let pages = 3 * PAGES_PER_SEQUENCE;
        let options = Options {
            sequences: 3,
            page_tokens: PAGE_TOKENS,
            context_tokens: 1000,
            pages,
            holds_tables: false,
            threads: 3,
            arithmetic,
        };
        Machine::load(graph, Arc::new(self.clone()), options).unwrap()
    }

    /// Every chunk size must give the same bits, and those must be the interpreter's answer to f32's accuracy.
    pub fn assert_agrees(&mut self, results: &[ValueId], what: &str) {
        let (graph, tokens) = (self.graph(results), self.tokens(37));
        let expected = Interpreter::new(&graph, self, Roundoff::NONE).unwrap().logits(&tokens).unwrap();
        for isa in Isa::available() {
            let mut machine = self.machine(&graph, isa);
            let found = run(&mut machine, 0, &tokens, 0, 37);
            for chunk in [1, 3, 7, 15] {
                assert_eq!(run(&mut machine, 1, &tokens, 0, chunk), found, "{what}, {isa:?}, chunks of {chunk}");
            }
            for (position, (found, expected)) in found.iter().zip(&expected).enumerate() {
                let mut at = 0;
                for result in results {
                    let range = at..at + graph.node(*result).elements();
                    at = range.end;
                    let (found, expected) = (&found[range.clone()], &expected[range]);
                    let limit = 1e-5 * expected.iter().fold(1f32, |largest, value| largest.max(value.abs()));
                    let is_close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= limit);
                    assert!(
                        is_close,
                        "{what}, {isa:?}, {:?} at {position}: {found:?} {expected:?}",
                        graph.node(*result)
                    );
                }
            }
        }
    }
}

/// Out of order, and apart from those of other sequences.
pub fn pages(sequence: usize) -> Vec<u32> {
    (0..PAGES_PER_SEQUENCE).rev().map(|page| (3 * page + sequence) as u32).collect()
}

/// The logits of `tokens[from..]`.
pub fn run(machine: &mut Machine, sequence: usize, tokens: &[u32], from: usize, chunk: usize) -> Vec<Vec<f32>> {
    let mut rows = Vec::new();
    for (start, tokens) in (from..).step_by(chunk).zip(tokens[from..].chunks(chunk)) {
        machine.step(&[Run { sequence, start, tokens, pages: &pages(sequence) }], None).unwrap();
        let logits = machine.logits(&Vec::from_iter(0..tokens.len()), None).unwrap();
        rows.extend(logits.chunks(logits.len() / tokens.len()).map(<[f32]>::to_vec));
    }
    rows
}

impl Weights for Fixture {
    fn format(&self, matrix: MatrixId) -> &Format {
        &self.formats[matrix.0 as usize]
    }

    fn read_plane(
        &self,
        id: MatrixId,
        expert: usize,
        plane: usize,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> Result<(), WeightError> {
        let row_bytes = self.format(id).planes[plane].row_bytes(self.matrices[id.0 as usize].cols);
        out.copy_from_slice(&self.bytes[id.0 as usize][expert][plane][rows.start * row_bytes..rows.end * row_bytes]);
        Ok(())
    }

    fn read_param(&self, _: ParamId) -> Result<Data, WeightError> {
        Err(WeightError("these graphs have no parameters".into()))
    }
}
