//! The ggml types: against what llama.cpp's `gguf` package decodes, in size, and in every kernel.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use sinter_checkpoint::SmallFiles;
use sinter_cpu::{Arithmetic, Isa, RecordMatrix};
use sinter_engine::Device;
use sinter_ir::{
    Data, Format, Interpreter, Matrix, MatrixId, ParamId, Roundoff, Scheme, Source, WeightError, Weights, parse_table,
};
use sinter_quant::Layout;
use sinter_tools::{CheckOptions, check};
use sinter_weights::{Model, ModelOptions};

use crate::check::{devices, executor};
use crate::fixtures::{golden_dir, read_json};

/// In each recording, as two rows.
const COLS: usize = 256;

fn files_in(folder: &str) -> impl Iterator<Item = (&str, Source)> {
    let files = sinter_models::FILES.iter();
    files.filter_map(move |(path, text)| {
        Some((path.strip_prefix(folder)?.strip_suffix(".ron")?, Source::new(path, text)))
    })
}

/// Those whose planes all lie in their blocks.
fn schemes() -> Vec<Scheme> {
    let table = |(name, source)| (name, Arc::new(parse_table(&source).unwrap()));
    let tables: HashMap<_, _> = files_in("schemes/tables/").map(table).collect();
    let parse = |(name, source)| Scheme::parse(name, &source, &|table| tables.get(table).cloned()).unwrap();
    let all = files_in("schemes/ggml/").flat_map(parse);
    let schemes: Vec<Scheme> = all.filter(|scheme| scheme.planes.iter().all(|plane| plane.cut.is_some())).collect();
    assert_eq!(schemes.len(), 26);
    schemes
}

struct Recorded {
    scheme: Scheme,
    format: Format,
    blocks: Vec<u8>,
    weights: Vec<u32>,
}

impl Recorded {
    fn open(scheme: Scheme) -> Recorded {
        let mut blocks = std::fs::read(golden_dir("ggml-types").join(format!("{}.bin", scheme.name))).unwrap();
        let block = scheme.block.unwrap();
        let weights = blocks.split_off(2 * COLS / block.cols * block.bytes);
        let weights = weights.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        Recorded { format: scheme.format(2, COLS).unwrap(), scheme, blocks, weights }
    }
}

impl Weights for Recorded {
    fn format(&self, _: MatrixId) -> &Format {
        &self.format
    }

    fn read_plane(
        &self,
        _: MatrixId,
        _: usize,
        plane: usize,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> Result<(), WeightError> {
        let row_bytes = self.blocks.len() / 2;
        self.scheme.planes[plane]
            .cut
            .as_ref()
            .unwrap()
            .fill(&self.blocks[rows.start * row_bytes..rows.end * row_bytes], out);
        Ok(())
    }

    fn read_param(&self, _: ParamId) -> Result<Data, WeightError> {
        unreachable!("the graph has no parameters")
    }
}

#[test]
fn the_interpreter_decodes_every_type_bit_for_bit() {
    let ron = r#"Model(version: 1, main: { "row": Gather(index: "token", at: "table", table: "[2, 256]") })"#;
    let graph = Model::standalone_text(ron, 0, |_, _| 0).unwrap().graph;
    for recorded in schemes().into_iter().map(Recorded::open) {
        let rows = Interpreter::new(&graph, &recorded, Roundoff::NONE).unwrap().logits(&[0, 1]).unwrap();
        let found: Vec<u32> = rows.concat().into_iter().map(f32::to_bits).collect();
        assert_eq!(found, recorded.weights, "{}", recorded.scheme.name);
    }
}

#[test]
fn packing_loses_nothing() {
    for recorded in schemes().into_iter().map(Recorded::open) {
        let layout = Layout::new(2, COLS, &recorded.format).unwrap();
        let (mut bytes, mut found) = (vec![0xFF; layout.bytes()], [0.0; COLS]);
        layout.pack(&|plane, rows, out| recorded.read_plane(MatrixId(0), 0, plane, rows, out), &mut bytes).unwrap();
        for (row, expected) in recorded.weights.chunks(COLS).enumerate() {
            layout.unpack_row(&bytes, row, &mut found);
            assert!(found.into_iter().eq(expected.iter().copied().map(f32::from_bits)), "{}", recorded.scheme.name);
        }
    }
}

#[test]
fn a_prepared_checkpoint_keeps_its_tables() {
    let dir = tempfile::TempDir::new().unwrap();
    let (graph, out) = (dir.path().join("model.ron"), dir.path().join("prepared"));
    let ron = r#"Model(version: 1, main: {
        "x": Gather(index: "token", at: "iq4_xs", table: "[4, 256]"), "y": Linear(x: "x", at: "iq2_xs", out: "[3]") })"#;
    std::fs::write(&graph, ron).unwrap();
    std::fs::write(dir.path().join("config.json"), "{}").unwrap();
    let choose =
        |matrix: &Matrix, formats: &[Format]| formats.iter().position(|f| f.scheme.ends_with(&matrix.name)).unwrap();
    let model = Model::standalone(&graph, None, 0, choose).unwrap();
    model.write_prepared(&SmallFiles::Folder(dir.path().into()), &out, 1 << 20).unwrap();
    let prepared = Model::open(&out, &ModelOptions { graph: Some(graph), ..ModelOptions::default() }).unwrap();
    let logits = |model: &Model| {
        Interpreter::new(&model.graph, &*model.weights, Roundoff::NONE).unwrap().logits(&[0, 3]).unwrap()
    };
    assert_eq!(logits(&prepared), logits(&model));
}

#[test]
fn a_faulty_block_scheme_is_refused_with_its_cause() {
    let table = Arc::new(parse_table(&Source::new("t", "Table(version: 1, values: [1, 2, 3])")).unwrap());
    let cases = [
        (r#"elem: "u4", cut: [Bits(byte: "i")]"#, "element 18 lies outside the block's 18 bytes"),
        (r#"elem: "u4", cut: [Bits(byte: "-1")]"#, "element 0 lies outside"),
        (r#"elem: "u5", cut: [Bits(count: 4, byte: "0")]"#, "add up to the element's 5 bits"),
        (r#"elem: "u4", from: [Tensor("weight")]"#, "the codes need a `cut`"),
        (r#"elem: "u2", table: File("three"), cut: [Bits(byte: "0")]"#, "a table of 4 entries"),
        (r#"elem: "u2", table: File("other"), cut: [Bits(byte: "0")]"#, "there is no schemes/tables/other.ron"),
        (r#"elem: "u8", table: Signs, cut: [Bits(byte: "0")]"#, "need `per: \"[1, 8]\"`"),
    ];
    for (plane, cause) in cases {
        let text = format!(
            r#"Scheme(version: 1, block: Block(type: 99, cols: 32, bytes: 18), planes: {{ "q": Plane({plane}) }}, value: "q")"#
        );
        let tables = |name: &str| (name == "three").then(|| table.clone());
        let error = Scheme::parse("faulty", &Source::new("faulty", &text), &tables).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let error = parse_table(&Source::new("t", r#"Table(version: 1, values: [1, 2], entries: "01 21")"#)).unwrap_err();
    assert!(error.to_string().contains("2 hexadecimal digits below 2"), "{error}");
}

#[test]
fn every_grid_is_the_published_one() {
    let (schemes, published) = (schemes(), read_json(&golden_dir("ggml-types").join("grids.json")));
    assert_eq!(published.as_object().unwrap().len(), 7);
    for (name, crc) in published.as_object().unwrap() {
        let format = schemes.iter().find(|scheme| scheme.name == *name).unwrap().format(2, COLS).unwrap();
        let bytes: Vec<u8> =
            format.planes[0].table.as_ref().unwrap().values.iter().flat_map(|x| x.to_le_bytes()).collect();
        assert_eq!(crc32fast::hash(&bytes), crc.as_u64().unwrap() as u32, "{name}");
    }
}

#[test]
fn no_type_takes_a_twentieth_more_than_in_its_file_or_lacks_a_fast_kernel() {
    for scheme in schemes() {
        // The shapes of small experts, in which padding counts most.
        for (rows, cols) in [(512, 2048), (2048, 512), (2560, 640)] {
            let (block, Ok(format)) = (scheme.block.unwrap(), scheme.format(rows, cols)) else { continue };
            let (layout, in_file) = (Layout::new(rows, cols, &format).unwrap(), rows * cols / block.cols * block.bytes);
            assert_eq!(format.bytes(rows, cols), in_file, "{}", scheme.name);
            assert!(100 * layout.bytes() <= 105 * in_file, "{}: {} for {in_file}", scheme.name, layout.bytes());
            let arithmetic = Arithmetic::float32(Isa::widest());
            assert!(layout.is_affine() && RecordMatrix::new(&layout, arithmetic).is_some(), "{}", scheme.name);
        }
    }
}

#[test]
fn every_quantised_type_meets_rounded_inputs_exactly_on_each_instruction_set() {
    const SIZE: [usize; 2] = [16, 768];
    // Each 16 are whole numbers that reach 127, so 8 bits lose nothing.
    let x = Vec::from_iter((0..SIZE[1]).map(|col| if col % 16 == 0 { 127.0 } else { (col * 89 % 255) as f32 - 127.0 }));
    for scheme in schemes().into_iter().filter(|scheme| scheme.block.unwrap().cols > 1) {
        let ron =
            format!(r#"Model(version: 1, main: {{ "logits": Gather(index: "token", at: "w", table: "{SIZE:?}") }})"#);
        let choose = |_: &Matrix, formats: &[Format]| {
            formats.iter().position(|own| own.scheme == format!("ggml/{}", scheme.name)).unwrap()
        };
        let (model, id) = (Model::standalone_text(&ron, 0, choose).unwrap(), MatrixId(0));
        let layout = Layout::new(SIZE[0], SIZE[1], model.weights.format(id)).unwrap();
        let mut bytes = vec![0; layout.bytes()];
        layout.pack(&|plane, rows, out| model.weights.read_plane(id, 0, plane, rows, out), &mut bytes).unwrap();
        let tokens = Vec::from_iter(0..SIZE[0] as u32);
        let rows = Interpreter::new(&model.graph, &*model.weights, Roundoff::NONE).unwrap().logits(&tokens).unwrap();
        for isa in Isa::available() {
            let (matrix, mut input) =
                (RecordMatrix::new(&layout, Arithmetic { isa, int8: true }).unwrap(), Default::default());
            assert_eq!(matrix.rounds_inputs(), isa.name() != "portable", "{}", scheme.name);
            let mut sums = [0.0; SIZE[0]];
            matrix.prepare(&x, &mut input);
            matrix.multiply(&bytes, 0..1, &[&input], &mut sums);
            for (row, found) in rows.iter().zip(sums) {
                let terms = row.iter().zip(&x).map(|(&weight, &x)| f64::from(weight) * f64::from(x));
                let (error, size) = (f64::from(found) - terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
                assert!(
                    error.abs() < 32.0 * f64::from(f32::EPSILON) * size,
                    "{} on {isa:?}: {error} of {size}",
                    scheme.name
                );
            }
        }
    }
}

/// Each type is the weights of the nodes that `nodes` writes for it, which sum to `NAME_y`. 768 columns are three spans,
/// which slices of a row cut.
fn assert_agrees(names: &[String], nodes: &str, devices: impl IntoIterator<Item = Device>) {
    let body: String = names.iter().map(|name| nodes.replace("NAME", name)).collect();
    let sum: Vec<String> = names.iter().map(|name| format!("{name}_y")).collect();
    let ron = format!(
        r#"Model(version: 1, main: {{
            "x": Gather(index: "token", at: "embedding", table: "[40, 768]"),
            "route": TopK(x: "slice(x, 0, 4)", k: "2"),
            {body}
            "logits": Let("concat([{}])") }})"#,
        sum.join(", ")
    );
    let choose = |matrix: &Matrix, formats: &[Format]| match matrix.name.split_once('.') {
        Some((name, _)) => formats.iter().position(|format| format.scheme == format!("ggml/{name}")).unwrap(),
        None => 0,
    };
    let model = Model::standalone_text(&ron, 0, choose).unwrap_or_else(|error| panic!("{error}"));
    for device in devices {
        let mut executor = executor(&model, device).unwrap();
        let report = check(&model.graph, &*model.weights, &mut *executor, &CheckOptions::default()).unwrap();
        assert!(report.passed(), "on {device:?}:\n{report}");
    }
}

const DENSE: &str = r#"
    "NAME_row": Gather(index: "token", at: "NAME.table", table: "[40, 768]"),
    "NAME_y": Linear(x: "NAME_row", at: "NAME.matrix", out: "[40]"),"#;
const ROUTED: &str = r#"
    "NAME_all": Experts(x: "x", route: "route", at: "NAME.{e}.matrix", experts: "4", out: "[32]"),
    "NAME_y": Let("flat(NAME_all)"),"#;

fn names() -> Vec<String> {
    schemes().into_iter().map(|scheme| scheme.name).collect()
}

#[test]
fn every_type_gathers_and_multiplies() {
    assert_agrees(&names(), DENSE, devices());
}

#[test]
fn every_type_serves_as_experts() {
    assert_agrees(&names(), ROUTED, devices().into_iter().filter(|&device| device != Device::Emulator));
    // Routing changes only how records are addressed, so the emulator, which compiles slowly, takes one of each kind.
    assert_agrees(&["q4_k", "q6_k", "iq3_s", "q5_0"].map(String::from), ROUTED, [Device::Emulator]);
}
