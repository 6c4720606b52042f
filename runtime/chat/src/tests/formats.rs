//! Chat formats as data: one description drives the parser and the grammar, and a user's folder adds to them.

use serde_json::json;

use super::fixtures::*;
use super::parsing::{Case, WHOLE};
use super::schemas::{Checker, forced};
use crate::TextModel;

const OWN: &str = r#"ChatFormat(
    version: 1,
    template_has: ["[[fn:"],
    reasoning: (open: "[[hm]]", close: "[[/hm]]"),
    calls: (
        open: ["[[do]]"],
        close: "[[/do]]",
        syntax: Xml(
            function: (open: "[[fn:", name_end: "]]", close: "[[/fn]]"),
            parameter: (open: "[[arg:", name_end: "]]", close: "[[/arg]]"),
        ),
    ),
)"#;

#[test]
fn a_forced_call_in_each_format_is_one_that_its_parser_reads() {
    let folder = Folder::new();
    folder.write("own/chat/brackets.ron", OWN);
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/chat-formats.md")).unwrap();
    folder.write("own/chat/manual.ron", page.split("```ron\n").nth(1).unwrap().split_once("```").unwrap().0);
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let request = json!({"tools": [{"function": {"name": "f", "parameters": schema}}]});
    for (template, call) in [
        (XML, "<tool_call>\n<function=f>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>"),
        (JSON, "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 7}}\n</tool_call>"),
        (JSON_LIST, r#"<|tool_call|>[{"name": "f", "arguments": {"n": 7}}]"#),
        (BARE_JSON, r#"{"name": "f", "parameters": {"n": 7}}"#),
        (BARE_JSON, r#"<|python_tag|>{"name": "f", "parameters": {"n": 7}}"#),
        ("<ask ", r#"<calls><ask f>{"n": 7}</ask></calls>"#),
        ("[[fn:", "[[do]][[fn:f]]\n[[arg:n]]\n7\n[[/arg]]\n[[/fn]][[/do]]"),
    ] {
        folder.write("chat_template.jinja", template);
        let model = TextModel::open(folder.0.path(), Some(&folder.0.path().join("own"))).unwrap();
        let checker = Checker::of_calls(&model, &forced(&schema, false)).unwrap();
        assert!(checker.accepts(call) && !checker.accepts(&call.replace('7', "true")), "{call}");
        let tags = model.format.reasoning.clone().unwrap();
        let case = Case { format: model.format.clone(), request: &request, thinking: false, by_end_token: true };
        for lengths in [WHOLE, &[1]] {
            let parsed = case.parse(&format!("{}Plan.{}\n{call}", tags.open, tags.close), lengths);
            assert_eq!((&*parsed.reasoning, &*parsed.content), ("Plan.", ""));
            assert_eq!(parsed.calls, [("f".into(), r#"{"n": 7}"#.into())]);
        }
    }
}

#[test]
fn a_users_file_replaces_the_built_in_one_and_its_faults_are_named() {
    let folder = Folder::new();
    let open = |text: &str| {
        folder.write("own/chat/xml.ron", text);
        TextModel::open(folder.0.path(), Some(&folder.0.path().join("own")))
    };
    assert_eq!(open(&OWN.replace(r#"["[[fn:"]"#, r#"["<function="]"#)).unwrap().format.calls.open, ["[[do]]"]);
    for (from, to, cause) in [
        ("version: 1", "version: 2", "`version` is 2"),
        ("close: \"[[/do]]\"", "clos: \"\"", "chat/xml.ron:7:"),
        ("[[/hm]]", "", "may not be empty"),
        ("[\"[[do]]\"]", "[]", "at least one tag"),
    ] {
        let error = open(&OWN.replace(from, to)).err().unwrap().0;
        assert!(error.contains("chat/xml.ron") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_users_format_keeps_its_templates_although_a_built_in_one_lists_more_text() {
    let folder = Folder::new();
    folder.write("own/chat/mine.ron", &OWN.replace(r#"["[[fn:"]"#, r#"["[ARGS]"]"#));
    folder.write("own/chat/other.ron", &OWN.replace(r#"["[[fn:"]"#, "[]").replace("[[do]]", "[[else]]"));
    for (template, open) in [("[TOOL_CALLS][ARGS]", "[[do]]"), ("[TOOL_CALLS]", "[TOOL_CALLS]"), ("", "[[else]]")] {
        folder.write("chat_template.jinja", template);
        let model = TextModel::open(folder.0.path(), Some(&folder.0.path().join("own"))).unwrap();
        assert_eq!(model.format.calls.open, [open]);
    }
}

#[test]
fn a_format_that_cannot_be_read_or_written_is_refused() {
    let folder = Folder::new();
    folder.write("chat_template.jinja", "<minimax:tool_call>");
    let sound = sinter_models::FILES.iter().find(|file| file.0 == "chat/minimax.ron").unwrap().1;
    for (from, to, cause) in [
        (r#"invoke name=\"{name}"#, "invoke", "one `{name}`"),
        (r#"parameter name=\"{name}\">"#, "parameter {name}", "text after `{name}`"),
        ("<parameter name=\\\"", "", "may not be empty"),
        ("</invoke>", "", "must be one tag"),
        ("grouped: true", r#"separator: ",""#, "unless the calls are `grouped`"),
        ("calls: (", r#"content: (open: [], close: "a"), calls: ("#, "`content.open`"),
        ("calls: (", r#"prompt: (efforts: ["hard"]), calls: ("#, "`prompt.efforts` has \"hard\""),
        ("calls: (", r#"prompt: (tools: "{% if"), calls: ("#, "`prompt.tools` does not compile"),
    ] {
        folder.write("own/chat/minimax.ron", &sound.replace(from, to));
        let error = TextModel::open(folder.0.path(), Some(&folder.0.path().join("own"))).err().unwrap().0;
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_strict_bare_call_cannot_pass_as_text() {
    let model = Folder::new().write("chat_template.jinja", BARE_JSON).open();
    let mut chat = forced(&json!({"properties": {"n": {"type": "integer"}}}), true);
    chat.tool_choice = crate::ToolChoice::Auto;
    let checker = Checker::of_calls(&model, &chat).unwrap();
    assert!(checker.accepts("Just {text}.") && checker.accepts("\n{\"name\": \"f\", \"parameters\": {\"n\": 1}}"));
    assert!(!checker.accepts(r#"{"name": "f", "parameters": {"n": "x"}}"#) && !checker.accepts(" {\"parameters\": 1}"));
}
