//! Reading a model's output, however it is cut into pieces.

use std::sync::Arc;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::fixtures::*;
use crate::constraint::Demand;
use crate::definitions::ChatFormat;
use crate::output::{Parser, Piece, StopFilter, Tools, Utf8Stream};
use crate::reply::{Kind, Reply};
use crate::{Conversation, TextModel};

pub struct Case<'a> {
    pub format: Arc<ChatFormat>,
    pub request: &'a Value,
    pub thinking: bool,
    pub by_end_token: bool,
}

#[derive(Debug, PartialEq)]
pub struct Parsed {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<(String, String)>,
    cut_call: bool,
}

impl Case<'_> {
    /// Feeds the output in pieces of these lengths in bytes, over and over.
    pub fn parse(&self, output: &str, lengths: &[usize]) -> Parsed {
        self.parse_with(self.request["tools"].as_array().map(|tools| Tools::new(tools)), output, lengths)
    }

    fn parse_with(&self, tools: Option<Tools>, output: &str, lengths: &[usize]) -> Parsed {
        let (mut parser, mut text, mut pieces) =
            (Parser::new(self.format.clone(), self.thinking, tools.map(Arc::new)), Utf8Stream::default(), Vec::new());
        let (mut rest, mut lengths) = (output.as_bytes(), lengths.iter().cycle());
        while let Some(piece) =
            rest.split_off(..rest.len().min(*lengths.next().unwrap())).filter(|piece| !piece.is_empty())
        {
            let mut new = Vec::new();
            parser.push(&text.push(piece), &mut new);
            pieces.extend(new);
        }
        parser.finish(self.by_end_token, &mut pieces);
        let mut stops = StopFilter::new(serde_json::from_value(self.request["stop"].clone()).unwrap_or_default());
        let mut reply = Reply::default();
        for piece in pieces {
            reply.add(if let Piece::Content(text) = &piece { Piece::Content(stops.push(text)) } else { piece });
        }
        reply.add(Piece::Content(stops.flush()));
        let mut calls = Vec::new();
        for block in &reply.blocks {
            if let Kind::Call { name } = &block.kind {
                assert_eq!(serde_json::from_str::<Value>(&block.text).is_ok(), block.usable, "{}", block.text);
                calls.extend(block.usable.then(|| (name.clone(), block.text.clone())));
            }
        }
        let (reasoning, content) = (reply.joined(&Kind::Reasoning), reply.joined(&Kind::Text));
        Parsed { reasoning, content, calls, cut_call: parser.cut_call() }
    }
}

/// Reads output that the grammar of this conversation's calls has allowed.
pub fn parse_constrained(model: &TextModel, chat: &Conversation, output: &str) -> Parsed {
    let case = Case { format: model.format.clone(), request: &Value::Null, thinking: false, by_end_token: true };
    case.parse_with(Demand::of(&model.format, Some(chat), None).map(|demand| demand.tools()), output, WHOLE)
}

pub const WHOLE: &[usize] = &[usize::MAX];

fn calls_of(message: &Value) -> Vec<(String, String)> {
    let text = |call: &Value, key| call["function"][key].as_str().unwrap().to_owned();
    message["tool_calls"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|call| (text(call, "name"), text(call, "arguments")))
        .collect()
}

#[test]
fn shared_cases_parse_alike_for_any_split() {
    let Some(folder) = shared_chat() else { return };
    for case in read_json(&folder.join("parse_cases.json"))["cases"].as_array().unwrap() {
        let (output, expected) = (case["output"].as_str().unwrap(), &case["expect"]);
        let (thinking, by_end_token) = (case["thinking"] == true, case["ended_by"] == "eos");
        let setup = Case { format: format_of(XML), request: &case["request"], thinking, by_end_token };
        let whole = setup.parse(output, WHOLE);
        assert_eq!(whole.reasoning, expected["reasoning_content"].as_str().unwrap_or(""), "{}", case["name"]);
        assert_eq!(whole.content, expected["content"].as_str().unwrap_or(""), "{}", case["name"]);
        assert_eq!(whole.calls, calls_of(expected), "{}", case["name"]);
        for first in 1..output.len() {
            assert_eq!(setup.parse(output, &[first, usize::MAX]), whole);
        }
        proptest!(seeded(32), |(lengths in prop::collection::vec(1..12_usize, 1..20))| {
            prop_assert_eq!(&setup.parse(output, &lengths), &whole);
        });
    }
}

fn tools() -> Value {
    let properties = json!({"s": {"type": "string"}, "n": {"$ref": "#/$defs/N"}, "any": {}});
    let cyclic = json!({"N": {"oneOf": [{"$ref": "#/$defs/N"}, {"type": "integer"}]}});
    json!({"tools": [{"function": {"name": "f", "parameters": {"properties": properties, "$defs": cyclic}}}]})
}

#[test]
fn any_mixture_of_markup_parses_alike_for_any_split() {
    let parts = "<tool_call>¦</tool_call>¦<function=f>¦</function>¦<parameter=s>¦<parameter=n>¦</parameter>¦</think>¦<think>¦'¦\
        <tool_call>\n<function=f>\n<parameter=s>\n¦\n</parameter>\n</function>\n</tool_call>¦<|tool_call|>¦\
        {\"name\": \"f\", \"arguments\": {\"s\": \"}\"}}¦[¦]¦{¦\"¦\\¦\n¦\n¦ ¦`¦```¦<¦7¦字¦ab¦b";
    let parts = prop::collection::vec(prop::sample::select(parts.split('¦').collect::<Vec<_>>()), 0..14);
    let request = json!({"tools": tools()["tools"], "stop": ["ab7", "b字"]});
    let formats = [XML, XML, JSON, JSON_LIST, BARE_JSON].map(format_of);
    proptest!(seeded(4000), |(parts in parts, lengths in prop::collection::vec(1..9_usize, 1..9), format in 0..5_usize, flags: [bool; 2])| {
        let case = Case { format: formats[format].clone(), request: &request, thinking: flags[0], by_end_token: flags[1] };
        prop_assert_eq!(case.parse(&parts.concat(), &lengths), case.parse(&parts.concat(), WHOLE));
    });
}

/// Each row is the output, then its reasoning, its content, and the arguments of its calls joined by `;`, with a
/// final `!` if a call was cut off.
#[track_caller]
fn check(template: &str, thinking: bool, rows: &[[&str; 4]]) {
    let case = Case { format: format_of(template), request: &tools(), thinking, by_end_token: true };
    for [output, expected @ ..] in rows {
        for lengths in [WHOLE, &[1]] {
            let parsed = case.parse(output, lengths);
            let calls: Vec<_> = parsed.calls.into_iter().map(|(_, arguments)| arguments).collect();
            let calls = calls.join(";") + if parsed.cut_call { "!" } else { "" };
            assert_eq!(&[&parsed.reasoning, &parsed.content, &calls], expected, "{output}");
        }
    }
}

#[test]
fn xml_calls_keep_their_bytes_and_take_their_types() {
    let rows = [
        ["<function=f><parameter=n>1</parameter><parameter=n>2</parameter></function>", "", "", r#"{"n": 1}"#],
        [
            "<function=f><parameter=n>1.5</parameter><parameter=any>None</parameter>",
            "",
            "",
            r#"{"n": "1.5", "any": null}"#,
        ],
        [
            "<function=f><parameter=s>\n\n</parameter> x\n\n</parameter></function>",
            "",
            "",
            r#"{"s": "\n</parameter> x\n"}"#,
        ],
        ["a \n<tool_call><function=f></function></tool_call>\n b\n", "", "a\n\nb\n", "{}"],
        ["`<tool_call><function=f></function>`", "", "`<tool_call><function=f></function>`", ""],
        ["```a```\n<function=f></function>", "", "```a```", "{}"],
        ["````\n```\n<function=f></function>", "", "````\n```\n<function=f></function>", ""],
        ["<function=g></function> <function=f></function>", "", "<function=g></function> <function=f></function>", ""],
        ["<tool_call><function=f> prose", "", "<tool_call><function=f> prose", ""],
        ["a\n<tool_call>\n<function=f", "", "a", "!"],
        ["<function=f><parameter=s>x</parameter></func", "", "", "!"],
        ["\n\n  indented <tool_", "", "  indented <tool_", ""],
    ];
    check(XML, false, &rows);
}

#[test]
fn calls_in_reasoning_are_real_only_at_the_end() {
    let rows = [
        ["a\n<function=f></function>\n</think>\n", "a", "", "{}"],
        ["a\n<function=f></function>\n</think>\nb", "a\n<function=f></function>", "b", ""],
        ["<function=f></function></think>\n<function=f></function>", "<function=f></function>", "", "{}"],
        ["<function=f><parameter=s>a</think>b", "<function=f><parameter=s>a", "b", ""],
    ];
    check(XML, true, &rows);
}

#[test]
fn json_calls_are_read_with_or_without_a_tag() {
    let rows = [
        [r#"<|tool_call|>[{"arguments": {"s":"]\""}, "name": "f"}, {"name": "g"}]"#, "", "", r#"{"s": "]\""};{}"#],
        ["a\n<tool_call>\n{\"name\": \"f\", \"arguments\": \"{}\"}\n</tool_call>\nb", "", "a\n\nb", "{}"],
        [r#"[{"name": "f", "parameters": {"n": 1}}]"#, "", "", r#"{"n": 1}"#],
        [r#"[{"name": "Ada"}]"#, "", r#"[{"name": "Ada"}]"#, ""],
        ["<tool_call>[not json] b", "", "<tool_call>[not json] b", ""],
        [r#"<tool_call>[{"name": "f", "argu"#, "", "", "!"],
    ];
    check(JSON, false, &rows);
}

#[test]
fn bytes_become_the_same_text_for_any_split() {
    let bytes = prop::collection::vec(prop::sample::select(&b"a\xC3\xA9\xE4\xB8\xF0\x9F\xFF"[..]), 0..12);
    proptest!(seeded(500), |(bytes in bytes, length in 1..4_usize)| {
        let mut stream = Utf8Stream::default();
        let text: String = bytes.chunks(length).map(|piece| stream.push(piece)).collect();
        prop_assert_eq!(text + &stream.finish(), String::from_utf8_lossy(&bytes));
    });
}

#[test]
fn a_value_ends_without_its_closing_tag_where_the_call_goes_on() {
    let rows = [
        ["<tool_call>\n<function=f>\n<parameter=s>\na\n</function>\n</tool_call>", "", "", r#"{"s": "a"}"#],
        ["<function=f><parameter=n>1</function>", "", "", r#"{"n": 1}"#],
        ["<function=f>\n<parameter=s>\na\n<parameter=n>\n1\n</function>", "", "", r#"{"s": "a", "n": 1}"#],
        ["<function=f>\n<parameter=s>\n<parameter=n>\n1\n</function>", "", "", r#"{"s": "", "n": 1}"#],
        [
            "<function=f><parameter=s>a</function> b <parameter=n>\n<parameter=x>\n<parameter=s></parameter>",
            "",
            "",
            r#"{"s": "a</function> b <parameter=n>\n<parameter=x>\n<parameter=s>"}"#,
        ],
        ["<function=f><parameter=s>half", "", "", "!"],
    ];
    check(XML, false, &rows);
}

#[test]
fn python_literals_are_read_as_json() {
    let rows = [
        [
            r#"<function=f><parameter=any>[{'a': True, 'b\'': (None, "\d\x41"),}]</parameter>"#,
            "",
            "",
            r#"{"any": [{"a": true, "b'": [null, "\\dA"]}]}"#,
        ],
        [
            "<function=f><parameter=s>['a']</parameter><parameter=any>'b'</parameter>",
            "",
            "",
            r#"{"s": "['a']", "any": "'b'"}"#,
        ],
    ];
    check(XML, false, &rows);
    let call = "<tool_call>{'name': 'f', 'arguments': {'s': '}\"', 'n': 123456789012345678901234567890, 'any': False}}";
    check(JSON, false, &[[call, "", "", r#"{"s": "}\"", "n": 123456789012345678901234567890, "any": false}"#]]);
}

#[test]
fn a_bare_object_is_a_call_only_if_it_starts_the_reply_and_names_a_tool() {
    let rows = [
        ["\n{\"type\": \"function\", \"name\": \"f\", \"parameters\": {\"n\": 1}}", "", "", r#"{"n": 1}"#],
        [r#"{"name": "Ada", "parameters": {}}"#, "", r#"{"name": "Ada", "parameters": {}}"#, ""],
        [r#"{"name": "f"}"#, "", r#"{"name": "f"}"#, ""],
        [r#"Send {"name": "f", "parameters": {}}"#, "", r#"Send {"name": "f", "parameters": {}}"#, ""],
    ];
    check(BARE_JSON, false, &rows);
}

#[test]
fn a_model_may_open_its_own_reasoning_but_only_at_the_start() {
    let rows = [
        ["\n<think>\na\n</think>\n\nb", "a", "b", ""],
        ["a<think>b</think>", "", "a<think>b</think>", ""],
        ["<thin", "", "<thin", ""],
    ];
    check(XML, false, &rows);
}

#[test]
fn a_prefill_is_not_sent_back_but_a_call_that_it_opens_is() {
    let continued = |prefill: &str, output: &str| {
        let tools = Arc::new(Tools::new(list(&tools()["tools"])));
        let (mut parser, mut pieces, mut reply) =
            (Parser::new(format_of(XML), false, Some(tools)), Vec::new(), Reply::default());
        parser.prefill(prefill, &mut pieces);
        parser.push(output, &mut pieces);
        parser.finish(true, &mut pieces);
        pieces.into_iter().for_each(|piece| reply.add(piece));
        String::from_iter(reply.usable_blocks().map(|block| block.text.as_str()))
    };
    assert_eq!([continued("a ", "\nb"), continued("a <", "b>"), continued("<", "b")], ["\nb", "b>", "b"]);
    assert_eq!(continued("<tool_call>\n<function=", "f></function>"), "{}");
    assert_eq!(continued("<function=f><parameter=s>a", "b</parameter>"), r#"{"s": "ab"}"#);
}
