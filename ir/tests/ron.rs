//! RON in; a graph or a positioned error out.

use serde_json::{Value, json};
use sinter_ir::{DType, Data, ElaborateOptions, Graph, Library, Op, ValueId, verify};

fn build(text: &str, config: &Value, layers: Option<usize>) -> Result<Graph, String> {
    let mut library = Library::new();
    library.add("m.ron", text);
    let graph = library
        .elaborate(config, &ElaborateOptions { layers, graph: Some("m.ron".into()), entries: vec!["side".into()] });
    graph.inspect(|graph| verify(graph).unwrap()).map_err(|error| error.to_string())
}

/// A model whose third line is `nodes`, after an `x` of shape [4].
fn model(nodes: &str, definitions: &str) -> String {
    let x = r#""x": Gather(index: "token", at: "table", table: "[10, 4]"),"#;
    format!("Model(version: 1, main: {{\n{x}\n{nodes}\n}}, {definitions})")
}

fn error(nodes: &str, definitions: &str) -> String {
    build(&model(nodes, definitions), &json!({ "name": "other" }), None).unwrap_err()
}

fn constant(expression: &str, config: &Value) -> Vec<f32> {
    let graph = build(&model(&format!(r#""y": Let("flat(float({expression}))")"#), ""), config, None).unwrap();
    match &graph.nodes[..] {
        [sinter_ir::Node { op: Op::Const(Data::F32(values)), .. }] => values.clone(),
        _ => panic!("{expression} did not fold:\n{graph}"),
    }
}

#[test]
fn an_error_quotes_its_line_whatever_the_line_endings() {
    let expected = "m.ron:3:15: expected an input, an earlier node or a param, found `zed` (in y)\n \
                    3 | \"y\": Let(\"x + zed\")\n   |               ^^^";
    let text = model(r#""y": Let("x + zed")"#, "");
    for text in [text.clone(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        assert_eq!(build(&text, &Value::Null, None).unwrap_err(), expected);
    }
}

#[test]
fn errors_point_at_their_cause() {
    let cases = [
        (r#""y": Let("x +")"#, "3:14: expected a number, a name, `(` or `[`, found the end"),
        (r#""y": Let("x é")"#, "3:13: expected an operator"),
        (r#""y": Let("x + iota(3)")"#, "3:11: expected shapes that broadcast, found [4] and [3]"),
        (r#""y": Let("x * token")"#, "3:11: expected one dtype, found f32[4] and i64[]"),
        (r#""y": Let("x * config.scale")"#, "3:15: expected a number or a tensor, but `config.scale` is absent"),
        (r#""y": Let("sqrt(x, x)")"#, "3:11: expected `sqrt(x)`, found 2 arguments"),
        (r#""y": Let("slice(x, 3, 2)")"#, "3:11: the slice 3..5 is outside axis 0 of f32[4]"),
        (r#""y": Let("sum(x, 1)")"#, "3:18: f32[4] has no axis 1"),
        (r#""y": Let("x * (1 / 0)")"#, "3:16: division by zero"),
        (r#""y": Let("token")"#, "3:2: expected main to end in f32[n] logits"),
        (r#""y": TopK(x: "x", k: "5")"#, "3:2: expected k from 1 to 4, found 5"),
        (r#""y": Linear(x: "x", at: "w", out: "[-1]")"#, "3:37: expected a constant integer of at least 1, found -1"),
        (r#""y": Linear(x: "x", at: "table", out: "[3]")"#, "3:26: `table` was declared differently before"),
        (r#""y": Linear(x: "x", at: "w*/", out: "[3]")"#, "3:26: expected a path of letters"),
        (r#""a, b": Split(x: "x", into: ["[1]", "[2]"])"#, "3:19: expected a last axis of 3, found [4]"),
        (r#""y": Call(block: "lost", args: [])"#, "3:19: expected a defined or imported block, found `lost`"),
        (r#""y": Match(on: "config.name", cases: { "a | b": Let("x") })"#, "3:17: expected one of a, b, found the"),
        (r#""y": Experts(x: "x", at: "{e}", out: "[1]", experts: "2", route: "[7]")"#, "3:67: expected a TopK"),
        (r#""y": Linaer(x: "x")"#, "3:6: Unexpected variant named `Linaer`"),
        (r#""y": TopK(x: "x", n: "1")"#, "3:19: Unexpected field named `n`"),
        (r#""x": Let("x")"#, "the key `x` appears twice"),
        (r#""y": Let("x\n")"#, "a string without backslash escapes"),
    ];
    for (nodes, expected) in cases {
        let found = error(nodes, "");
        assert!(found.starts_with("m.ron:3:") && found.contains(expected), "{nodes}\n{found}");
    }
}

#[test]
fn a_file_needs_version_one_and_its_imports() {
    let error = |text: &str| build(text, &Value::Null, None).unwrap_err();
    assert!(error("Model(main: {})").contains("missing field named `version`"));
    assert!(error("Model(version: 2, main: {})").contains("version 2 needs a later release"));
    assert!(error("Blocks(version: 1)").contains("expected a `Model`"));
    assert!(error(r#"Model(version: 1, imports: ["a.ron"], main: {})"#).starts_with("m.ron:1:30: there is no file"));
}

#[test]
fn unbounded_definitions_are_refused() {
    let looping = r#"blocks: { "b": Block(inputs: { "x": "any", "i": "any" }, nodes: {
        "y": Repeat(block: "b", times: "2", at: "", carry: "x") }) }"#;
    let doubling: String = (0..40).map(|i| format!(r#""f{i}(x)": "f{0}(x) + f{0}(x)", "#, i + 1)).collect();
    let doubling = format!(r#"functions: {{ {doubling} "f40(x)": "x" }}"#);
    let cases = [
        (format!(r#"Let("{}x{}")"#, "(".repeat(9999), ")".repeat(9999)), "", "may nest at most 64 deep"),
        (format!(r#"Let("x{}")"#, " + x".repeat(9999)), "", "may nest at most 64 deep"),
        (r#"Let("f(x)")"#.into(), r#"functions: { "f(x)": "f(x)" }"#, "cannot recurse"),
        (r#"Let("p")"#.into(), r#"params: { "p": "q", "q": "p" }"#, "`p` is defined by itself"),
        (r#"Call(block: "b", args: ["x", "0"])"#.into(), looping, "cannot recurse"),
        (r#"Repeat(block: "b", times: "1 << 40", at: "", carry: "x")"#.into(), looping, "at most 4096 repeats"),
        (r#"Let("f0(x)")"#.into(), &doubling, "steps to unroll"),
        (r#"Let("iota(1 << 40)")"#.into(), "", "1 to 16777216 elements"),
        (r#"Let("primes(1 << 32, 4096)")"#.into(), "", "steps to unroll"),
        (r#"Past(x: "x", taps: "3", stride: "1 << 62")"#.into(), "", "1 to 4096 tokens back"),
    ];
    for (step, definitions, expected) in cases {
        let found = error(&format!(r#""y": {step}"#), definitions);
        assert!(found.contains(expected) && found.len() < 1000, "{found}");
    }
}

#[test]
fn damaged_files_never_panic() {
    let nodes = r#""a, b": Split(x: "x", into: ["[1, 2]", "[1, 2]"]), // é
        "s": SelectBlocks(query: "a", key: "flat(b)", block_tokens: "2", count: "3", score: "max(dot, 0)"),
        "o": Attention(query: "a", key: "b", value: "a > 0 ? a : -b", scale: "1e-1", blocks: "s"),
        "y": Linear(x: "concat([flat(o), take(x, [1, 0])], -1)", at: "w", out: "[3]", bias: "true")"#;
    let text: Vec<char> = model(nodes, "").chars().collect();
    let mut survivors = 0;
    for index in 0..text.len() {
        for replacement in ["", "0", "9", "-", "\"", "[", "é"] {
            let damaged = String::from_iter(&text[..index]) + replacement + &String::from_iter(&text[index + 1..]);
            survivors += usize::from(build(&damaged, &Value::Null, None).is_ok());
        }
    }
    assert!((1..text.len() * 3).contains(&survivors), "{survivors}");
}

#[test]
fn constants_fold_with_the_documented_precedence() {
    let config = json!({ "a": 1, "b": 2, "c": null, "text_config": { "b": 3, "list": [5, 7], "kind": "k" } });
    let cases: [(&str, &[f32]); 11] = [
        ("1 + 2 * 3 - 7 / 2 % 2", &[6.0]),
        ("1 << 2 + 1 | 1 ^ 3 & 2", &[11.0]),
        ("[2 > 1, 2 >= 3, 1 != 1 || 2 && 4, !3, false && lost]", &[1.0, 0.0, 1.0, 0.0, 0.0]),
        ("[config.a, config.b, config.c ?? 1 + 3, config.d.e[2] ?? 9]", &[1.0, 3.0, 4.0, 9.0]),
        ("config.kind == 'k' ? find(config.list, 7) : lost", &[1.0]),
        ("1e-30 * 1e-30 * 1e30 * 1e30", &[1.0]),
        ("0x7fffffffffffffff + 1 < 0", &[1.0]),
        ("primes(90, 3)", &[97.0, 101.0, 103.0]),
        ("transpose(reshape(iota(6), [2, 3]), 0, 1)", &[0.0, 3.0, 1.0, 4.0, 2.0, 5.0]),
        ("concat([sum(reshape(iota(6), [2, 3]), 0), full([1, 1], 0.5)])", &[3.0, 5.0, 7.0, 0.5]),
        ("take([4, 5, 6], [-1, 1, 9])", &[4.0, 5.0, 6.0]),
    ];
    for (expression, expected) in cases {
        assert_eq!(constant(expression, &config), expected, "{expression}");
    }
}

#[test]
fn equal_nodes_are_shared_and_dead_ones_dropped() {
    let nodes = r#""dead": Linear(x: "x", at: "dead", out: "[3]"), "unused": Weight(at: "unused", shape: "[1]"),
        "y": Linear(x: "exp(x) * 1 + exp(flat(x))", at: "table", out: "[10]")"#;
    let graph = build(&model(nodes, ""), &Value::Null, None).unwrap();
    let expected = "%0: i64[] = Token  // x\n%1: f32[4] = Gather(table, 10 x 4) %0  // x\n%2: f32[4] = Exp %1  // y\n\
                    %3: f32[4] = Add %2 %2  // y\n%4: f32[10] = Linear(table, 10 x 4) %3  // y\noutput %4\n";
    assert_eq!(graph.to_string(), expected);
    assert_eq!((graph.matrices.len(), graph.params.len()), (1, 0));
}

#[test]
fn repeat_numbers_its_layers_and_obeys_the_cap() {
    let block = r#"blocks: { "b": Block(inputs: { "x": "[4]", "i": "any" }, nodes: {
        "y": Linear(x: "x", at: "w", out: "[4]") }) }"#;
    let text = model(r#""y": Repeat(block: "b", times: "5", at: "layers.{i}", carry: "x")"#, block);
    let graph = build(&text, &Value::Null, Some(2)).unwrap();
    assert_eq!(Vec::from_iter(graph.matrices.iter().map(|m| &m.name)), ["table", "layers.0.w", "layers.1.w"]);
    assert_eq!(graph.node(graph.output).path, "layers.1.y");
}

#[test]
fn the_last_matching_model_wins_and_an_unknown_type_lists_the_known() {
    let mut library = Library::new();
    for (path, name, size) in [("a.ron", "one", 1), ("b.ron", "one", 2), ("c.ron", "old", 3), ("c.ron", "two", 4)] {
        library.add(path, &model(&format!(r#""y": Let("slice(x, 0, {size})")"#), &format!(r#"matches: ["{name}"]"#)));
    }
    let elaborate = |name| library.elaborate(&json!({ "model_type": name }), &ElaborateOptions::default());
    assert_eq!(elaborate("one").map(|graph| graph.node(graph.output).elements()), Ok(2));
    assert_eq!(elaborate("old").unwrap_err().to_string(), "unknown model_type \"old\"; the known ones are one, two");
}

#[test]
fn verify_refuses_a_damaged_graph() {
    let graph = build(&model(r#""y": Let("exp(x)")"#, ""), &Value::Null, None).unwrap();
    let error = |damage: fn(&mut Graph)| {
        let mut graph = graph.clone();
        damage(&mut graph);
        verify(&graph).unwrap_err().to_string()
    };
    assert_eq!(error(|graph| graph.nodes[2].dtype = DType::I64), "%2 (y): expected f32[4], found i64[4]");
    assert!(error(|graph| graph.nodes[2].op = Op::Reshape(ValueId(7))).contains("does not come before"));
    assert!(error(|graph| graph.output = ValueId(1)).contains("nothing uses it"));
    assert!(error(|graph| graph.matrices.clear()).contains("no such matrix"));
}

#[test]
fn an_entry_shares_weights_and_changes_main_only_when_it_is_built() {
    let main = r#""kept": Export(name: "kept", x: "has_entry('side') ? 2 * x : absent"),
                  "y": Linear(x: "x", at: "head", out: "[3]")"#;
    let side = r#"entries: { "side": Entry(when: "config.side", nodes: {
        "given": Input(name: "given", shape: "[2, 4]"),
        "rows": Linear(x: "given", at: "own", out: "[4]"),
        "y": Linear(x: "flat(sum(rows, 0))", at: "head", out: "[3]") }) }"#;
    let [without, with] = [false, true].map(|on| build(&model(main, side), &json!({ "side": on }), None).unwrap());
    assert!(without.entries.is_empty() && without.exports.is_empty() && without.matrices.len() == 2);
    let entry = with.entry("side").unwrap();
    assert!(with.export("kept").is_some() && entry.input("given").is_some() && entry.exports.is_empty());
    let names = |graph: &Graph| Vec::from_iter(graph.used_matrices().iter().map(|&id| graph.matrix(id).name.clone()));
    assert_eq!([names(&with), names(entry)], [["table", "head"], ["head", "own"]]);
    assert!(error(r#""a": Export(name: "n", x: "x"), "b": Export(name: "n", x: "x")"#, "").contains("exported twice"));
}

#[test]
fn main_may_not_see_later_tokens() {
    let main = r#""h": Let("reshape(x, [1, 4])"), "o": WholeAttention(query: "h", key: "h", value: "h", scale: "1"),
                  "y": Let("flat(o)")"#;
    assert!(error(main, "").contains("only an entry"));
}
