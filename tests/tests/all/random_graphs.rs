//! Random graphs, shapes and schemes, checked launch by launch on every device.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};
use sinter_engine::Device;
use sinter_ir::{Binary, Elem, Format, Formula};
use sinter_tools::{CheckOptions, check};
use sinter_weights::Model;

use crate::check::{devices, executor};

/// Maps `x[n]` to `y[n]`, or to `y[m]` if it is one of `RESIZING`. The other letters are sizes that are drawn for it.
const STAGES: [&str; 13] = [
    r#""y": Linear(x: "x", at: "w", out: "[m]", bias: "a == 1")"#,
    r#""gate": Linear(x: "rms(x, 1e-5)", at: "gate", out: "[m]"), "up": Linear(x: "rms(x, 1e-5)", at: "up", out: "[m]"),
       "y": Let("silu(gate) * up")"#,
    r#""window": Past(x: "token", taps: "a", fill: "b"),
       "rows": Gather(index: "((window * 0x9E3779B97F4A7C15 ^ b) >> 7 & 0xffff) % 50", at: "t", table: "[50, m]",
                      streamed: true),
       "h": Linear(x: "x", at: "w", out: "[m]"), "y": Let("h + flat(mean(transpose(rows, 0, 1)))")"#,
    r#""w": Weight(at: "w", shape: "[n]", dummy: (0.5, 1.5)), "y": Let("rms(x, 1e-5) * w")"#,
    r#""y": Let("a == 1 ? tanh(x) + softplus(x) : a == 2 ? (x > 0 ? sqrt(abs(x)) : exp(min(x, 0)) - 1)
                 : a == 3 ? sin(x * b + float(position)) : log(1 + x * x) / (2 + cos(x))")"#,
    r#""g": Let("reshape(x, n % b == 0 ? [b, n / b] : [1, n])"),
       "y": Let("flat(transpose(a > 2 ? softmax(g) : g - reduce_max(g, a - 1), 0, 1))")"#,
    r#""y": Let("concat([slice(x, b, n - b), -slice(x, 0, b)]) + take(x, (iota(n) * a + position) % n)")"#,
    r#""c": Call(block: "causal_conv", at: "conv", args: ["x", "a + 1", "b"]), "y": Let("x + silu(c)")"#,
    r#""h": Linear(x: "x", at: "in", out: "[m]"), "o": Linear(x: "sigmoid(h)", at: "out", out: "[n]"),
       "y": Let("x + o")"#,
    r#""scores": Linear(x: "x", at: "router", out: "[a + 3 * b]"), "ids": TopK(x: "scores", k: "a"),
       "up": Experts(x: "x", at: "{e}.up", out: "[m]", experts: "a + 3 * b", route: "ids"),
       "down": Experts(x: "silu(up)", at: "{e}.down", out: "[n]", experts: "a + 3 * b", route: "ids"),
       "y": Let("x + flat(sum(down * reshape(softmax(take(scores, ids)), [a, 1]), 0))")"#,
    r#""qkv": Linear(x: "x", at: "qkv", out: "[(a + 2) * b * d]"),
       "q, k, v": Split(x: "qkv", into: ["[a * b, d]", "[b, d]", "[b, d]"]),
       "o": Attention(query: "rms(q, 1e-5)", key: "rms(k, 1e-5)", value: "v", scale: "rsqrt(d)"),
       "y": Linear(x: "flat(o)", at: "out", out: "[n]")"#,
    r#""qkv": Linear(x: "rms(x, 1e-5)", at: "qkv", out: "[(a + 3 + b) * d]"),
       "q, k, v, iq, ik": Split(x: "qkv", into: ["[a, d]", "[1, d]", "[1, d]", "[b, d]", "[d]"]),
       "blocks": SelectBlocks(query: "iq", key: "ik", block_tokens: "b + 1", count: "a + 1", score: "max(dot, 0)"),
       "o": Attention(query: "q", key: "k", value: "v", scale: "rsqrt(d)", blocks: "blocks"),
       "y": Linear(x: "flat(o)", at: "out", out: "[n]")"#,
    r#""all": Linear(x: "rms(x, 1e-5)", at: "in", out: "[2 * b * d + a * b * (d + 2)]"),
       "q, k, v, beta, g": Split(x: "all", into: ["[b, d]", "[b, d]", "[a * b, d]", "[a * b]", "[a * b]"]),
       "o": DeltaRule(query: "l2norm(q)", key: "l2norm(k)", value: "v", beta: "sigmoid(beta)",
                      log_decay: "-softplus(g - 2)"),
       "y": Linear(x: "flat(o)", at: "out", out: "[n]")"#,
];
const RESIZING: std::ops::Range<usize> = 0..3;

#[derive(Clone, Debug)]
struct Stage {
    kind: usize,
    /// `m`, `a`, `b` and `d`.
    sizes: [usize; 4],
}

#[derive(Clone, Debug)]
struct Case {
    vocabulary: usize,
    width: usize,
    stages: Vec<Stage>,
    /// For each matrix in turn, which of the formats that fit it.
    formats: Vec<usize>,
    options: CheckOptions,
}

/// Mostly multiples of 32, which every scheme fits.
fn width() -> impl Strategy<Value = usize> {
    prop_oneof![3 => (1..6usize).prop_map(|n| 32 * n), 1 => 4..100usize]
}

fn case() -> impl Strategy<Value = Case> {
    let sizes = (width(), 1..5usize, 1..4usize, prop::sample::select(&[16, 32, 48, 64][..]));
    let stage = (0..STAGES.len(), sizes).prop_map(|(kind, sizes)| Stage { kind, sizes: sizes.into() });
    let options = (1..90usize, 1..80usize, any::<u64>()).prop_map(|(tokens, chunk, seed)| CheckOptions {
        tokens,
        chunk_tokens: chunk.max(tokens / 4),
        decode_steps: 4,
        sampled_rows: 12,
        seed,
    });
    let parts =
        (2..70usize, width(), prop::collection::vec(stage, 1..5), prop::collection::vec(0..60usize, 7), options);
    parts.prop_map(|(vocabulary, width, stages, formats, options)| Case { vocabulary, width, stages, formats, options })
}

impl Case {
    fn ron(&self) -> String {
        let Case { vocabulary, width: mut n, .. } = *self;
        let inputs = ["x", "n", "m", "a", "b", "d"].map(|name| format!(r#""{name}": "any""#)).join(", ");
        let mut blocks = String::new();
        let mut main = format!(r#""x0": Gather(index: "token", at: "embedding", table: "[{vocabulary}, {n}]"),"#);
        for (i, &Stage { kind, sizes: [m, a, b, d] }) in self.stages.iter().enumerate() {
            blocks += &format!("\n\"s{i}\": Block(inputs: {{ {inputs} }}, nodes: {{\n{} }}),", STAGES[kind]);
            let args = format!(r#"["x{i}", "{n}", "{m}", "{a}", "{b}", "{d}"]"#);
            main += &format!("\n\"x{}\": Call(block: \"s{i}\", at: \"s{i}\", args: {args}),", i + 1);
            n = if RESIZING.contains(&kind) { m } else { n };
        }
        main += &format!("\n\"logits\": Linear(x: \"x{}\", at: \"head\", out: \"[{vocabulary}]\")", self.stages.len());
        let imports = r#"["blocks/math.ron", "blocks/conv.ron"]"#;
        format!("Model(version: 1, imports: {imports}, blocks: {{{blocks}\n}}, main: {{\n{main}\n}})")
    }

    fn run(&self, device: Device) -> Result<(), Box<dyn std::error::Error>> {
        let mut formats = self.formats.iter().cycle();
        let model = Model::standalone_text(&self.ron(), self.options.seed, |_, _| *formats.next().unwrap())?;
        let load =
            if self.options.seed.is_multiple_of(2) { crate::check::executor_with_every_bucket } else { executor };
        let report = check(&model.graph, &*model.weights, &mut *load(&model, device)?, &self.options)?;
        if report.passed() { Ok(()) } else { Err(report.to_string().into()) }
    }
}

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen the search.
fn run_cases(device: Device, cases: u32) {
    let mut config = Config { failure_persistence: None, max_shrink_iters: cases, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(device as u64);
    }
    let test = |case: Case| case.run(device).map_err(|error| TestCaseError::fail(format!("{}\n{error}\n", case.ron())));
    if let Err(error) = TestRunner::new(config).run(&case(), test) {
        panic!("on {device:?}: {error}");
    }
}

#[test]
fn random_graphs_match_on_the_cpu() {
    run_cases(Device::Cpu, 100);
}

#[test]
fn random_graphs_match_on_the_emulator() {
    run_cases(Device::Emulator, 16);
}

#[test]
fn random_graphs_match_on_the_gpu() {
    if devices().contains(&Device::Cuda) {
        run_cases(Device::Cuda, 16);
    }
}

#[test]
fn an_offset_that_cancels_the_codes_keeps_its_precision() {
    let ron = r#"Model(version: 1, main: {
        "x": Gather(index: "token", at: "embedding", table: "[40, 128]"),
        "y": Linear(x: "sigmoid(x)", at: "head", out: "[512]") })"#;
    let has_f32_offset = |format: &Format| {
        let is_sum = matches!(format.value, Formula::Binary(Binary::Add, ..));
        is_sum
            && format.planes[0].elem.bits() == 4
            && format.planes[1..].iter().all(|p| p.elem == Elem::F32 && p.tile_cols == 128)
    };
    let model = Model::standalone_text(ron, 0, |_, formats| formats.iter().position(has_f32_offset).unwrap()).unwrap();
    for device in devices() {
        let mut executor = executor(&model, device).unwrap();
        let report = check(&model.graph, &*model.weights, &mut *executor, &CheckOptions::default()).unwrap();
        assert!(report.passed(), "on {device:?}:\n{report}");
    }
}
