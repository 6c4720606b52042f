//! The other forms of the delta rule, a bias for each expert, a matrix for each head, and large constants.

use serde_json::Value;
use sinter_backend::load;
use sinter_codegen::{CompileOptions, HEADERS};
use sinter_device::{KernelSource, Nvrtc};
use sinter_engine::{Device, EngineOptions, MoeStrategy, Span};
use sinter_ir::{ElaborateOptions, Elem, Format, Interpreter, Library, Matrix, Roundoff};
use sinter_tools::{CheckOptions, check};
use sinter_weights::Model;

use crate::check::{devices, executor, executor_with_every_bucket};
use crate::speculation::distance;

const OPTIONS: CheckOptions = CheckOptions { tokens: 50, chunk_tokens: 37, decode_steps: 4, sampled_rows: 8, seed: 1 };

/// `nodes` go from the embedding `x[width]` to `y[width]`. The model has a draft head.
fn model(width: usize, nodes: &str, choose: impl FnMut(&Matrix, &[Format]) -> usize) -> Model {
    let text = format!(
        r#"Model(version: 1, imports: ["blocks/math.ron"], main: {{
            "x": Gather(index: "token", at: "embedding", table: "[40, {width}]"), {nodes},
            "hidden": Export(name: "hidden", x: "x"),
            "logits": Linear(x: "y", at: "head", out: "[40]"),
        }}, entries: {{ "draft": Entry(nodes: {{
            "hidden": Input(name: "hidden", shape: "[{width}]"),
            "next": Export(name: "hidden", x: "hidden * 0.5"),
            "logits": Linear(x: "hidden", at: "head", out: "[40]"),
        }}) }})"#
    );
    with_random_weights(&text, &Value::Null, choose)
}

/// The model in `text`, which may import the built-in blocks.
pub fn with_random_weights(text: &str, config: &Value, choose: impl FnMut(&Matrix, &[Format]) -> usize) -> Model {
    let mut library = Library::new();
    sinter_models::FILES.iter().for_each(|(path, text)| library.add(path, text));
    library.add("test.ron", text);
    let wanted = ElaborateOptions { graph: Some("test.ron".into()), entries: vec!["*".into()], ..Default::default() };
    let graph = library.elaborate(config, &wanted).unwrap_or_else(|error| panic!("{error}"));
    Model::with_random_weights(graph, 3, choose).unwrap()
}

pub fn interpret(model: &Model, tokens: &[u32]) -> Vec<Vec<f32>> {
    Interpreter::new(&model.graph, &*model.weights, Roundoff::NONE).unwrap().logits(tokens).unwrap()
}

/// Two ways to write one computation, on the same weights.
fn assert_same(width: usize, nodes: [&str; 2]) {
    let [found, expected] = nodes.map(|nodes| interpret(&model(width, nodes, |_, _| 0), &[3, 17, 8]).concat());
    assert!(distance(&found, &expected) < 1e-5, "{found:?} against {expected:?}");
}

pub fn assert_passes(model: &Model) {
    for device in devices() {
        let executor = &mut *executor_with_every_bucket(model, device).unwrap();
        let report = check(&model.graph, &*model.weights, executor, &OPTIONS).unwrap();
        assert!(report.passed(), "on {device:?}:\n{report}");
    }
}

const RECURRENCES: &str = r#"
    "all": Linear(x: "x", at: "in", out: "[32 + 32 + 64 + 2 + 64]"),
    "q, k, v, b, g": Split(x: "all", into: ["[1, 32]", "[1, 32]", "[2, 32]", "[2]", "[2, 32]"]),
    "channels": DeltaRule(query: "l2norm(q)", key: "l2norm(k)", value: "v", beta: "sigmoid(b)", log_decay: "-softplus(3 * g - 2)"),
    "state_space": DeltaRule(query: "q / 8", key: "k / 4", value: "v", beta: "softplus(b)", log_decay: "-softplus(b) / 4", delta: "false"),
    "y": Let("flat(channels + state_space)")"#;

#[test]
fn recurrences_are_their_sums_over_earlier_tokens() {
    // With one head, a key of 4 and a value of 1, the first three tokens can be written out.
    let inputs = r#""q, k, g, v, b": Split(x: "x", into: ["[1, 4]", "[1, 4]", "[1, 4]", "[1, 1]", "[1]"]),
        "keys": Past(x: "k", taps: "3"), "decays": Past(x: "exp(-abs(g))", taps: "3"),
        "values": Past(x: "v", taps: "3"), "betas": Past(x: "b", taps: "3")"#;
    for delta in [0, 1] {
        let op = format!(
            r#"{inputs}, "o": DeltaRule(query: "q", key: "k", value: "v", beta: "b", log_decay: "-abs(g)", delta: "{delta}"),
            "y": Let("x * flat(o)")"#
        );
        let token = |at: usize| {
            let [k, decay, v, b] = ["keys", "decays", "values", "betas"].map(|all| format!("flat(take({all}, {at}))"));
            format!(
                r#""s{}": Let("s{at} * {decay} + {k} * {b} * ({v} - {delta} * sum(s{at} * {decay} * {k}))")"#,
                at + 1
            )
        };
        let written_out = format!(
            r#"{inputs}, "s0": Let("0.0"), {}, "y": Let("x * sum(s3 * flat(q))")"#,
            [0, 1, 2].map(token).join(", ")
        );
        assert_same(14, [&op, &written_out]);
    }
}

#[test]
fn recurrences_pass_on_every_device() {
    assert_passes(&model(64, RECURRENCES, |_, _| 0));
}

/// The first round decodes alone, and the second shares its step with a prompt.
#[test]
fn recurrences_take_back_rejected_drafts() {
    let (model, text) = (model(64, RECURRENCES, |_, _| 0), Vec::from_iter((0..30).map(|at| at * 7 % 40)));
    let expected = interpret(&model, &text[..11]).remove(10);
    for device in devices() {
        let executor = &mut *executor(&model, device).unwrap();
        let [found, other] = [1, 2].map(|wrong| {
            let prompt = Span::new(0, &text[..5], 0, &[0]);
            executor.step(std::slice::from_ref(&prompt)).unwrap();
            executor.drafter().unwrap().absorb(&prompt).unwrap();
            for (absorbed, start, kept, beside) in [(4, 5, 2, None), (5, 7, 3, Some(Span::new(1, &text, 0, &[1])))] {
                let mut tokens = text[..start + kept].to_vec();
                tokens.resize(start + 4, wrong);
                let round = Span::new(0, &tokens, start, &[0]).with_drafts(absorbed);
                executor.step(&Vec::from_iter([round].into_iter().chain(beside))).unwrap();
                executor.drafter().unwrap().commit(&[kept]).unwrap();
            }
            executor.step(&[Span::new(0, &text[..11], 10, &[0])]).unwrap();
            executor.logits(0).unwrap()
        });
        assert_eq!(found, other, "a rejected draft left a trace on {device:?}");
        // On its way to the logits a value is rounded to bf16 up to eight times.
        let tolerance = if device == Device::Cpu { 1e-5 } else { 8.0 / 512.0 };
        assert!(distance(&found, &expected) < tolerance, "{device:?}: {}", distance(&found, &expected));
    }
}

/// Gate and up share one tensor of biases, in turns.
fn biased_experts(width: usize, experts: usize, chosen: usize) -> String {
    let bank = format!(r#"out: "[{width}]", experts: "{experts}", route: "ids""#);
    format!(
        r#""scores": Linear(x: "x", at: "router", out: "[{experts}]"), "ids": TopK(x: "scores", k: "{chosen}"),
        "both": Weight(at: "both_bias", shape: "[{experts}, {width}, 2]"), "last": Weight(at: "down_bias", shape: "[{experts}, {width}]"),
        "gate": Experts(x: "x", at: "{{e}}.gate", {bank}), "up": Experts(x: "x", at: "{{e}}.up", {bank}),
        "g": Let("min(gate + take(reshape(slice(both, 0, 1), [{experts}, {width}]), ids), 7)"),
        "u": Let("clamp(up + take(reshape(slice(both, 1, 1), [{experts}, {width}]), ids), -7, 7)"),
        "down": Experts(x: "(u + 1) * g * sigmoid(1.702 * g)", at: "{{e}}.down", {bank}),
        "y": Let("x + flat(sum((down + take(last, ids)) * reshape(softmax(take(scores, ids)), [{chosen}, 1]), 0))")"#
    )
}

#[test]
fn take_gives_whole_rows() {
    let table = r#""t": Weight(at: "t", shape: "[5, 2, 2]"), "i": Let("token / 3 + [-2, 1]")"#;
    let elements = "take(flat(t), reshape(min(max(i, 0), 4), [2, 1]) * 4 + iota(4))";
    let [rows, elements] = ["take(t, i)", elements].map(|taken| format!(r#"{table}, "y": Let("x * flat({taken})")"#));
    assert_same(8, [&rows, &elements]);
}

#[test]
fn expert_biases_pass_on_every_device_and_offloaded() {
    let model = model(64, &biased_experts(64, 6, 2), |_, _| 0);
    assert_passes(&model);
    for device in devices().into_iter().filter(|&device| device != Device::Cpu) {
        let sizes =
            EngineOptions { sequences: 5, chunk_tokens: Some(80), context_tokens: Some(256), ..Default::default() };
        let offloaded = EngineOptions { device, moe_strategy: MoeStrategy::Cpu, moe_cache_slots: Some(4), ..sizes };
        let report = check(&model.graph, &*model.weights, &mut *load(&model, &offloaded).unwrap(), &OPTIONS).unwrap();
        assert!(report.passed(), "offloaded on {device:?}:\n{report}");
    }
}

#[test]
fn expert_biases_take_no_launch_and_do_not_spill_at_full_size() {
    let is_narrow = |format: &Format| matches!(&format.planes[..], [codes, scales] if (codes.elem, scales.elem) == (Elem::E2M1, Elem::PowerOfTwo));
    let choose =
        |matrix: &Matrix, formats: &[Format]| matrix.experts.and(formats.iter().position(is_narrow)).unwrap_or(0);
    let nodes = biased_experts(2880, 128, 4);
    let unbiased = nodes
        .replace("+ take(", "+ 0 * (false ? take(")
        .replace("]), ids)", "]), ids) : 0)")
        .replace("last, ids)", "last, ids) : 0)");
    let options = CompileOptions {
        sm: 90,
        multiprocessors: 132,
        chunk_tokens: 4096,
        context_tokens: 4096,
        draft_rows: 8,
        ..Default::default()
    };
    let [program, plain] = [nodes, unbiased].map(|nodes| {
        let model = model(2880, &nodes, choose);
        sinter_codegen::compile(&model.graph, &*model.weights, &options).unwrap()
    });
    let launches = |program: &sinter_codegen::Program| {
        [&program.single, &program.batch, &program.prefill].map(|list| list.launches.len())
    };
    assert_eq!(launches(&program), launches(&plain));

    let nvrtc = match Nvrtc::find() {
        Ok(nvrtc) => nvrtc,
        Err(error) => return crate::skip("nvrtc", error),
    };
    let all = [&program.single, &program.batch, &program.prefill].into_iter().flat_map(|list| &list.launches);
    let biased = all.map(|launch| &program.kernels[launch.kernel]).filter(|kernel| kernel.text.contains("param"));
    let sources =
        Vec::from_iter(biased.map(|kernel| KernelSource { name: kernel.name.clone(), text: kernel.text.clone() }));
    assert_eq!(sources.len(), 6);
    for (source, cubin) in sources.iter().zip(nvrtc.compile(HEADERS, &sources, options.sm).unwrap()) {
        assert_eq!(cubin.spill_bytes, 0, "{}", source.name);
    }
}

#[test]
fn each_head_has_its_own_rows() {
    // The heads do not fill whole tiles, which only the kernels need.
    let grouped = r#""o": GroupedLinear(x: "reshape(x, [3, 5])", at: "w", out: "[5]"), "y": Let("flat(o)")"#;
    let diagonal = r#""o": Linear(x: "reshape(x, [3, 5])", at: "w", out: "[3, 5]"), "y": Let("flat(take(reshape(o, [9, 5]), [0, 4, 8]))")"#;
    assert_same(15, [grouped, diagonal]);
    let model = model(15, grouped, |_, _| 0);
    let report = check(&model.graph, &*model.weights, &mut *executor(&model, Device::Cpu).unwrap(), &OPTIONS).unwrap();
    assert!(report.passed(), "{report}");
    let refusal = executor(&model, Device::Emulator).err().unwrap().0;
    assert!(refusal.contains("the outputs of each head to be a multiple of 16"), "{refusal}");
}

/// The first matrix has more than a block of tiles for each head, and the second less. Both have an epilogue.
#[test]
fn a_matrix_for_each_head_passes_on_every_device() {
    let nodes = r#""wide": GroupedLinear(x: "reshape(x, [3, 32])", at: "wide", out: "[192]"),
        "narrow": GroupedLinear(x: "silu(wide)", at: "narrow", out: "[32]"), "y": Let("x + flat(narrow)")"#;
    let four_bits = |formats: &[Format]| formats.iter().position(|format| format.planes[0].elem.bits() == 4).unwrap();
    assert_passes(&model(96, nodes, |matrix, formats| if matrix.name == "narrow" { four_bits(formats) } else { 0 }));
}

#[test]
fn full_takes_sizes_beyond_those_that_are_folded() {
    let large = r#""y": Let("x * flat(sum(full([3, 2000], 0.25) * full([3, 2000], 2) * x * x, 0))")"#;
    assert_same(2000, [large, r#""y": Let("x * x * x * 1.5")"#]);
    let model = model(2000, large, |_, _| 0);
    let report = check(&model.graph, &*model.weights, &mut *executor(&model, Device::Cpu).unwrap(), &OPTIONS).unwrap();
    assert!(report.passed(), "{report}");
}
