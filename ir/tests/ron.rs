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
fn a_repeat_without_modules_is_not_capped() {
    let block = r#"blocks: { "b": Block(inputs: { "x": "[4]", "i": "any" }, nodes: { "y": Let("exp(x)") }) }"#;
    let text = model(r#""y": Repeat(block: "b", times: "5", at: "", carry: "x")"#, block);
    let graph = build(&text, &Value::Null, Some(2)).unwrap();
    assert_eq!(graph.to_string().matches("Exp").count(), 5);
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

#[test]
fn an_integer_division_that_drops_a_wanted_fraction_is_refused() {
    for expression in ["pow(x, -1 / 2)", "x * float(3 / -2)", "pow(x, -2 * iota(4) / 8)"] {
        assert!(
            error(&format!(r#""y": Let("{expression}")"#), "").contains("drops a negative fraction"),
            "{expression}"
        );
    }
    for expression in ["x * (1 / 2)", "pow(x, -(1 / 2))", "x * half", "x * sqrt(7 / 2)", "pow(x, 2 * iota(4) / 8)"] {
        let found = error(&format!(r#""y": Let("{expression}")"#), r#"params: { "half": "1 / 2" }"#);
        assert!(found.contains("drops its fraction"), "{expression}: {found}");
    }
    let cases: [(&str, &[f32]); 3] = [
        ("[1 / 2, -4 / 2, int(-1.0 / 2), size(iota(7 / 2))]", &[0.0, -2.0, 0.0, 3.0]),
        ("[-1.0 / 2, 0.5 * int(7 / 2), 0.5 * (6 / 2)]", &[-0.5, 1.5, 1.5]),
        ("0.5 * (iota(4) / 2)", &[0.0, 0.0, 0.5, 0.5]),
    ];
    for (expression, expected) in cases {
        assert_eq!(constant(expression, &Value::Null), expected, "{expression}");
    }
}

/// Builds a model that has `fields` and imports a whole one, with all their entries.
fn derived(fields: &str, config: &Value) -> Result<Graph, String> {
    let base = r#"Model(version: 1,
        config_keys: ConfigKeys(honours: ["hidden_size"], neutral: { "is_causal": "config.is_causal ?? true" }),
        params: { "attention_scale": "1.0", "D": "config.hidden_size ?? 4" }, functions: { "activate(x)": "exp(x)" },
        blocks: { "feed_forward": Block(inputs: { "x": "any" }, nodes: { "y": Let("activate(x) * attention_scale") }) },
        main: { "x": Gather(index: "token", at: "table", table: "[10, D]"),
                "h": Export(name: "hidden", x: "has_entry('draft') ? x : absent"),
                "y": Call(block: "feed_forward", args: ["x"]) })"#;
    let mut library = Library::new();
    library.add("base.ron", base);
    library.add("m.ron", &format!(r#"Model(version: 1, imports: ["base.ron"], {fields})"#));
    let options = ElaborateOptions { graph: Some("m.ron".into()), entries: vec!["draft".into()], layers: None };
    library.elaborate(config, &options).map_err(|error| error.to_string())
}

#[test]
fn a_misspelt_override_or_config_key_is_refused_with_the_nearest_name() {
    let config = json!({ "hidden_size": 4, "multiplier": 2, "rope": { "factor": 2 }, "q_rank": null, "k_rank": 1 });
    for (fields, nearest) in [
        (r#"params: { "atention_scale": "2" }"#, "the param `attention_scale`"),
        (r#"params: { "attn_scale": "2" }"#, "the param `attention_scale`"),
        (r#"params: { "d": "2" }"#, "the param `D`"),
        (r#"params: { "activate": "2" }"#, "the function `activate`"),
        (r#"functions: { "activat(x)": "x" }"#, "the function `activate`"),
        (r#"blocks: { "feedforward": Block(inputs: {}, nodes: {}) }"#, "the block `feed_forward`"),
        (r#"entries: { "drafts": Entry(nodes: {}) }"#, "the entry `draft`"),
        (r#"config_keys: ConfigKeys(), params: { "anything": "2" }"#, "nothing uses it"),
        (r#"params: { "D": "config.hiden_size ?? 4" }"#, "the nearest is `hidden_size`"),
        (r#"params: { "attention_scale": "config.multiplyer ?? 1" }"#, "the nearest is `multiplier`"),
        (r#"params: { "r": "config.rope", "attention_scale": "r.factro ?? 1" }"#, "the nearest is `factor`"),
        (r#"config_keys: ConfigKeys(), params: { "D": "config.width ?? 4" }"#, "`width` is not among"),
        (r#"config_keys: ConfigKeys(honours: ["is_causal"])"#, "never reads it"),
    ] {
        let found = derived(fields, &config).unwrap_err();
        assert!(found.starts_with("m.ron:1:") && found.contains(nearest), "{fields}\n{found}");
    }
    for fields in [
        r#"params: { "spare": "2", "H": "3" }"#,
        r#"params: { "attention_scales": "2", "attention_scale": "attention_scales" }"#,
        r#"params: { "attention_scale": "config.multipliers ?? config.multiplier" }"#,
        r#"params: { "attention_scale": "config.q_rank ?? config.softness ?? 1" }"#,
        r#"config_keys: ConfigKeys(honours: ["multipliers"]), params: { "attention_scale": "config.multipliers ?? 1" }"#,
    ] {
        derived(fields, &config).unwrap();
    }
}

#[test]
fn a_key_that_is_not_neutral_stops_only_a_model_that_states_its_keys_without_it() {
    let config = json!({ "is_causal": false });
    assert!(derived("config_keys: ConfigKeys()", &config).unwrap_err().contains("`is_causal` changes the arithmetic"));
    derived("config_keys: ConfigKeys()", &json!({ "is_causal": true, "unknown": 1 })).unwrap();
    derived(r#"config_keys: ConfigKeys(ignores: ["is_causal"])"#, &config).unwrap();
    derived("", &config).unwrap();

    let mut library = Library::new();
    library.add("old.ron", r#"Blocks(version: 1, params: { "sign": "config.is_causal ? 1 : -1" })"#);
    let keys = r#"config_keys: ConfigKeys(neutral: { "is_causal": "config.is_causal" })"#;
    library.add("m.ron", &model(r#""y": Let("x * sign")"#, &format!(r#"imports: ["old.ron"], {keys}"#)));
    library.elaborate(&config, &ElaborateOptions { graph: Some("m.ron".into()), ..Default::default() }).unwrap();
}

#[test]
fn an_entry_drafts_by_its_role_or_else_by_its_name() {
    let nodes = r#"nodes: { "x": Input(name: "hidden", shape: "[D]"), "y": Export(name: "hidden", x: "2 * x") }"#;
    let [by_role, by_name] =
        [r#""guess": Entry(role: Draft,"#, r#""draft": Entry("#].map(|head| format!("{head} {nodes})"));
    let build = |entries: &str| derived(&format!("entries: {{ {entries} }}"), &Value::Null);
    assert!(build(&by_role).unwrap().entry(sinter_ir::DRAFT_ENTRY).is_some());
    assert_eq!(build(&by_role), build(&by_name));
    assert!(build(&format!("{by_role}, {by_name}")).unwrap_err().contains("the same role"));
}

#[test]
fn lists_strings_and_objects_of_a_config_can_be_indexed_and_sliced() {
    let config = json!({ "sizes": [3, 5, 7], "pattern": "M*é-", "layers": { "05": { "width": 9 } },
        "limit": { "__float__": "Infinity" } });
    for (expression, expected) in [
        ("config.sizes[-1]", &[7.0][..]),
        ("slice(config.sizes, 1, 2)", &[5.0, 7.0]),
        ("slice(config.sizes, 1, 2)[0] + size(slice(config.sizes, 3, 0))", &[5.0]),
        ("[size(config.pattern), config.pattern[2] == 'é', find(slice(config.pattern, 1, 3), '-')]", &[4.0, 1.0, 2.0]),
        ("[config.layers[5]['width'], config.layers[4]['width'] ?? -1]", &[9.0, -1.0]),
        ("config.limit > 1e38", &[1.0]),
    ] {
        assert_eq!(constant(expression, &config), expected, "{expression}");
    }
    for (expression, cause) in [
        ("[1, 2][-3]", "an index below 2"),
        ("slice([1, 2], 1, 2)", "do not lie within 2"),
        ("config.name == 'other' ? refuse('no others') : x", "this config is not supported: no others"),
    ] {
        assert!(error(&format!(r#""y": Let("{expression}")"#), "").contains(cause), "{expression}");
    }
}

#[test]
fn a_call_sets_params_for_its_own_duration() {
    let definitions = r#"params: { "n": "1", "twice": "2.0 * n" }, blocks: {
        "inner": Block(inputs: {}, nodes: { "y": Let("twice") }),
        "outer": Block(inputs: {}, nodes: { "y": Call(block: "inner", args: []) }) }"#;
    let nodes = r#""a": Let("twice"), "b": Call(block: "outer", args: [], with: { "n": "n + 4" }),
        "c": Call(block: "outer", args: []), "y": Let("flat([a, b, c])")"#;
    let graph = build(&model(nodes, definitions), &Value::Null, None).unwrap();
    assert_eq!(graph.node(graph.output).op, Op::Const(Data::F32(vec![2.0, 10.0, 2.0])));
    let error = error(&nodes.replace(r#"{ "n":"#, r#"{ "twise":"#), definitions);
    assert!(error.contains("expected a param, found `twise`; the nearest is `twice`"), "{error}");
}

#[test]
fn an_importer_lifts_only_the_conditions_that_it_names() {
    let elaborate = |lifts: &str| {
        let mut library = Library::new();
        let base = r#"Blocks(version: 1, requires: { "1 == 2": "one is odd", "2 == 3": "two is even" })"#;
        library.add("base.ron", base);
        library.add("m.ron", &model("", &format!(r#"imports: ["base.ron"], lifts: [{lifts}]"#)));
        let options = ElaborateOptions { graph: Some("m.ron".into()), ..ElaborateOptions::default() };
        library.elaborate(&Value::Null, &options).map_err(|error| error.to_string())
    };
    assert!(elaborate(r#""one is""#).unwrap_err().contains("not supported: two is even"));
    assert!(elaborate(r#""one is", "two is even""#).is_ok());
    assert!(elaborate(r#""one iz""#).unwrap_err().contains("starts with this; the nearest is `one is`"));
}

#[test]
fn unknown_names_get_the_nearest_known_one() {
    let definitions = r#"params: { "width": "4" }, blocks: { "layer": Block(inputs: {}, nodes: { "y": Let("1") }) }"#;
    for (node, meant) in [
        (r#"Let("x * widht")"#, "width"),
        (r#"Let("sigmiod(x)")"#, "sigmoid"),
        (r#"Call(block: "layers", args: [])"#, "layer"),
    ] {
        let error = error(&format!(r#""y": {node}"#), definitions);
        assert!(error.contains(&format!("; the nearest is `{meant}`")), "{error}");
    }
}

#[test]
fn a_setting_that_a_replaced_import_no_longer_reads_is_reported() {
    let (mut library, options) =
        (Library::new(), ElaborateOptions { graph: Some("m.ron".into()), ..Default::default() });
    let current = r#"Blocks(version: 1, params: { "gain": "1" }, functions: { "f(x)": "x * gain" })"#;
    library.add("m.ron", &model(r#""y": Let("f(x)")"#, r#"imports: ["b.ron"], params: { "gain": "2" }"#));
    (0..2).for_each(|_| library.add("b.ron", current));
    assert_eq!(library.lost_settings(&Value::Null, &options).unwrap(), [""; 0]);
    library.add("b.ron", r#"Blocks(version: 1, functions: { "f(x)": "x" })"#);
    let lost = library.lost_settings(&Value::Null, &options).unwrap().concat();
    assert!(lost.starts_with("m.ron sets `gain`, which your b.ron does not read"), "{lost}");
}

#[test]
fn a_config_key_that_a_replaced_import_no_longer_reads_is_reported() {
    let (mut library, options) =
        (Library::new(), ElaborateOptions { graph: Some("m.ron".into()), ..Default::default() });
    library.add("m.ron", &model(r#""y": Let("f(x)")"#, r#"imports: ["b.ron"]"#));
    library.add("b.ron", r#"Blocks(version: 1, functions: { "f(x)": "x * (config.gain ?? 1)" })"#);
    library.add("b.ron", r#"Blocks(version: 1, functions: { "f(x)": "x" })"#);
    assert_eq!(library.lost_settings(&serde_json::json!({"other": 2}), &options).unwrap(), [""; 0]);
    let lost = library.lost_settings(&serde_json::json!({"gain": 2}), &options).unwrap().concat();
    assert!(lost.starts_with("the config sets `gain`, which your b.ron does not read"), "{lost}");
}
