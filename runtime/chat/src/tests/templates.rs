//! Templates render as in Python's Jinja. `tests/e2e/templates.py` compares a folder of them with transformers.

use proptest::prelude::*;
use serde_json::{Map, Value, json};

use super::fixtures::*;
use crate::python::{Literal, dumps};
use crate::template::{Template, strftime};

fn render(source: &str, variables: Value) -> Result<String, String> {
    Template::compile(source, &[])?.render(variables.as_object().unwrap())
}

/// The results in the file are Jinja's, which the script checks.
#[test]
fn the_corners_of_the_language_render_as_in_python() {
    let file = read_json(&repository().join("tests/golden/jinja.json"));
    let rendered = list(&file["cases"])
        .iter()
        .map(|case| (render(case[0].as_str().unwrap(), file["variables"].clone()), &case[1]));
    assert_eq!(Vec::from_iter(rendered.filter(|(found, expected)| found.as_deref().ok() != expected.as_str())), []);
}

#[test]
fn line_ends_change_nothing_and_no_source_panics() {
    let parts = "{{ a }}¦{%- if a %}\n x\n{% endif -%}¦{{ '%d%%\n' % a }}¦{{ a % 4 }}¦{# {{ ' % #}¦ {% set a = 2 %}\n¦\n¦ ¦é¦%¦'¦\
        {% raw %}{{ a % b }}{% endraw %}¦{{¦}}¦{%¦%}¦(¦)¦{¦\\¦|¦-";
    let parts = prop::collection::vec(prop::sample::select(parts.split('¦').collect::<Vec<_>>()), 0..7);
    proptest!(seeded(600), |(parts in parts)| {
        let rendered = ["\n", "\r\n", "\r"].map(|end| render(&parts.concat().replace('\n', end), json!({"a": 7})).ok());
        prop_assert!(rendered[1] == rendered[0] && rendered[2] == rendered[0]);
    });
}

#[test]
fn arithmetic_keeps_its_precedence_around_a_percent_sign() {
    let operands = prop::collection::vec((prop::sample::select(vec!["+", "-", "*", "%", "%"]), 1..30_i64), 1..6);
    proptest!(seeded(300), |(first in -20..20_i64, rest in operands)| {
        let (mut source, mut sum, mut sign, mut product) = (first.to_string(), 0, 1, first);
        for (operator, operand) in rest {
            source += &format!(" {operator} [{operand}][0] | abs");
            match operator {
                "*" => product *= operand,
                "%" => product = product.rem_euclid(operand),
                _ => (sum, sign, product) = (sum + sign * product, if operator == "+" { 1 } else { -1 }, operand),
            }
        }
        prop_assert_eq!(render(&format!("{{{{ {source} }}}}"), json!({})), Ok((sum + sign * product).to_string()));
    });
}

#[test]
fn what_a_template_prints_of_a_value_reads_back_as_that_value() {
    let text = || "[a'\"\\\\\n\t\u{1}\u{7f}é😀]{0,4}";
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        text().prop_map(Value::from)
    ];
    let value = scalar.prop_recursive(3, 12, 3, move |inner| {
        let map = prop::collection::vec((text(), inner.clone()), 0..3).prop_map(Value::from_iter);
        prop_oneof![prop::collection::vec(inner, 0..3).prop_map(Value::from), map]
    });
    proptest!(seeded(200), |(value in value)| {
        for source in ["{{ [v] }}", "{{ [v] | tojson }}", "{{ [v] | tojson(indent=2, ensure_ascii=true) }}"] {
            let printed = render(source, json!({"v": value})).unwrap();
            prop_assert_eq!(Literal::parse(&printed).map(|read| read.to_json()), Some(dumps(&json!([value]))), "{}", printed);
        }
    });
}

#[test]
fn tools_choose_the_template_named_tool_use() {
    let (folder, tools) = (Folder::new(), json!([{"function": {"name": "f"}}]));
    let prompts = |folder: &Folder| {
        let model = folder.open();
        [json!([]), tools.clone()].map(|tools| text(&model, &json!({"messages": [user("Hi")], "tools": tools})))
    };
    let named =
        json!([{"name": "tool_use", "template": "{{ tools | length }}"}, {"name": "default", "template": "plain!"}]);
    folder.remove("chat_template.jinja").edit("tokenizer_config.json", |config| config["chat_template"] = named);
    assert_eq!(prompts(&folder), ["plain!", "1"]);
    folder.write("chat_template.jinja", "file!").write("additional_chat_templates/tool_use.jinja", "tools!");
    assert_eq!(prompts(&folder), ["file!", "tools!"]);
}

#[test]
fn the_log_gets_a_templates_own_words_but_not_the_conversations() {
    let model =
        Folder::new().write("chat_template.jinja", "{{ raise_exception(messages[0].content or 'No text.') }}").open();
    let logged = |text| tokens(&model, &json!({"messages": [user(text)]})).unwrap_err().for_log();
    assert!(logged("").contains("No text.") && !logged("my \" secret").contains("secret"));
}

#[test]
fn json_is_written_as_python_writes_it() {
    let value = json!({"z": [30.0, 1e-7, 1e16, 1e15, 0.0001, -2.5e100, 7], "a": "<é&'\n\u{1}>", "e": {}});
    let expected =
        r#"{"z": [30.0, 1e-07, 1e+16, 1000000000000000.0, 0.0001, -2.5e+100, 7], "a": "<é&'\n\u0001>", "e": {}}"#;
    assert_eq!(dumps(&value), expected);
    assert_eq!(render("{{ v | tojson }}", json!({"v": value})).unwrap(), expected);
    let styled = "{{ v | tojson(separators=(',', ':'), sort_keys=true, ensure_ascii=true) }}";
    assert_eq!(render(styled, json!({"v": {"b": "😀", "a": [1, 2]}})).unwrap(), r#"{"a":[1,2],"b":"\ud83d\ude00"}"#);
    assert_eq!(render("{{ v | trim }}", json!({"v": "\u{1c}\u{3000}a\u{a0}"})).unwrap(), "a");
}

#[test]
fn dates_follow_the_calendar() {
    assert_eq!(strftime("%a %B %d, %Y %H:%M:%S", 1_709_210_096).unwrap(), "Thu February 29, 2024 12:34:56");
    assert_eq!(strftime("%-d %b %y, %m", 4_107_542_400).unwrap(), "1 Mar 00, 03");
    assert!(strftime("%Q", 0).unwrap_err().contains("%Q"));
}

#[test]
fn template_work_is_limited() {
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{{ b }}{% endfor %}{% endfor %}";
    assert!(render(endless, Map::new().into()).unwrap_err().contains("limit"));
    assert!(render("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", Map::new().into()).is_err());
}

#[test]
fn a_list_in_a_namespace_is_a_queue_unless_something_else_holds_it() {
    let queue = "{% set q = namespace(ids=[]) %}{% for x in xs %}{%- set _ = q.ids.append('%d' % (x + 1)) -%}{% endfor %}\
        {% set a = q.ids.pop(0) %}{% set b = q.ids.pop() %}{{ a }}{{ b }}{% if q.ids %}+{% endif %}";
    assert_eq!(render(queue, json!({"xs": [1, 2, 3]})).unwrap(), "24+");
    assert_eq!(render(queue, json!({"xs": [1, 2]})).unwrap(), "23");
    assert!(render(queue, json!({"xs": [1]})).unwrap_err().contains("pop index out of range"));
    assert!(render(queue, json!({"xs": vec![1; 1025]})).unwrap_err().contains("over 1024 items"));
    for holder in ["{% set same = q.ids %}", "{% set same = q['ids'] %}", "{% set q.ids = xs %}"] {
        let error = render(&queue.replacen("{% for", &format!("{holder}{{% for"), 1), json!({"xs": [1, 2]}));
        assert!(error.unwrap_err().contains("append"), "{holder}");
    }
}

#[test]
fn a_template_is_taken_out_of_json_and_a_bare_name_is_none() {
    let (folder, source) = (Folder::new(), "{{ messages[0].content }}\n\"!\"");
    let files = sinter_checkpoint::SmallFiles::Folder(folder.0.path().into());
    let read = |saved: Value| {
        let path = folder.write("mine", &saved.to_string()).0.path().join("mine");
        crate::TextModel::read_with_template(&files, None, Some(&path))
    };
    for saved in [json!(source), json!({"chat_template": source})] {
        assert_eq!(text(&read(saved).unwrap(), &json!({"messages": [user("Hi")]})), "Hi\n\"!\"");
    }
    assert!(read(json!({"other": source})).err().unwrap().0.contains("no Jinja"));
    assert!(!folder.write("chat_template.jinja", "chatml").open().has_chat_template());
}

#[test]
fn a_chat_from_gguf_has_one_bos_whether_or_not_its_template_writes_it() {
    let (folder, bos) = (Folder::new(), "<|endoftext|>");
    let id = folder.open().tokenizer.id(bos).unwrap();
    let pieces = json!([{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    folder.edit("tokenizer.json", |tokenizer| {
        tokenizer["post_processor"] = json!({"type": "TemplateProcessing", "single": pieces, "pair": pieces,
            "special_tokens": {bos: {"id": bos, "ids": [id], "tokens": [bos]}}});
    });
    for (is_gguf, start, expected) in [(false, "", ""), (true, "", bos), (true, bos, bos)] {
        folder.edit("tokenizer_config.json", |config| config["chat_has_leading_tokens"] = is_gguf.into());
        let model = folder.write("chat_template.jinja", &(start.to_owned() + "{{ messages[0].content }}")).open();
        assert_eq!(text(&model, &json!({"messages": [user("Hi")]})), expected.to_owned() + "Hi");
    }
}

#[test]
fn calls_that_no_format_reads_are_noticed() {
    let shown = |tag: &str| format!("{{% for m in messages %}}{tag}{{{{ m.tool_calls }}}}{{% endfor %}}");
    for (template, is_foreign) in [(shown("<tool_call>"), false), (shown("<act>"), true), ("{{ 1 }}".into(), false)] {
        let model = Folder::new().write("chat_template.jinja", &template).open();
        assert_eq!((model.prompter.has_foreign_calls(), &*model.format.path), (is_foreign, "chat/json.ron"));
    }
}
