//! From requests to prompts.

use std::path::PathBuf;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::fixtures::*;
use crate::TextModel;
use crate::conversation::tidy;
use crate::prompt::Renderer;
use crate::shield::{Shield, restore};
use crate::template::Template;

fn real_model(name: &str) -> Option<(TextModel, Value)> {
    let golden = read_json(&repository().join(format!("tests/golden/real/{name}.json")));
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let home = variable("HF_HOME").unwrap_or_else(|| variable("HOME").unwrap_or_default().join(".cache/huggingface"));
    let (repo, revision) = (golden["repo"].as_str()?.replace('/', "--"), golden["revision"].as_str()?);
    let folder =
        variable("HF_HUB_CACHE").unwrap_or(home.join("hub")).join(format!("models--{repo}/snapshots/{revision}"));
    Some((TextModel::open(&available("hub", folder)?, None).unwrap(), golden))
}

#[test]
fn real_models_get_the_prompts_of_transformers() {
    for (model, golden) in ["smollm2", "granite-moe"].into_iter().filter_map(real_model) {
        for case in golden["cases"].as_array().unwrap() {
            assert_eq!(json!(tokens(&model, &json!({"messages": case["messages"]})).unwrap()), case["prompt_ids"]);
            let ids: Vec<u32> = serde_json::from_value(case["greedy_ids"].clone()).unwrap();
            let bytes: Vec<u8> = ids.iter().flat_map(|&id| model.tokenizer.bytes(id)).copied().collect();
            assert_eq!(String::from_utf8(bytes).unwrap(), case["greedy_text"]);
        }
    }
}

#[test]
fn a_template_without_calls_gets_them_in_the_content() {
    let Some((model, _)) = real_model("granite-moe") else { return };
    let call = json!({"function": {"name": "now", "arguments": "{\"zone\":\"<|tool_call|>\"}"}});
    let request = json!({
        "tools": [{"type": "function", "function": {"name": "now"}}],
        "messages": [{"role": "user", "content": "Time?"}, {"role": "assistant", "tool_calls": [call]}],
    });
    let prompt = text(&model, &request);
    assert!(prompt.contains("[\n    {\n        \"type\": \"function\",\n"), "{prompt}");
    assert!(prompt.contains(r#"<|tool_call|>[{"name": "now", "arguments": {"zone": "<|tool_call|>"}}]"#), "{prompt}");
    assert!(prompt.contains("Today's Date: "), "{prompt}");
    let opener = model.tokenizer.id("<|tool_call|>").unwrap();
    // One is in the template's instructions, and one opens the call.
    assert_eq!(tokens(&model, &request).unwrap().iter().filter(|&&token| token == opener).count(), 2);
}

#[test]
fn shared_cases_render_exactly() {
    let Some(folder) = shared_chat() else { return };
    let added = read_json(&folder.join("special_tokens.json"))["added_tokens"].as_object().unwrap().clone();
    let shield = Shield::new(added.keys().filter(|token| token.starts_with("<|")).cloned().collect());
    for case in read_json(&folder.join("cases.json"))["cases"].as_array().unwrap() {
        for (name, expected) in case["expect"].as_object().unwrap() {
            let source = std::fs::read_to_string(folder.join(format!("{name}.jinja"))).unwrap();
            let (conversation, format) = (conversation(&case["request"]), format_of(&source));
            let messages = tidy(&conversation.messages, format.reasoning.as_ref());
            let renderer = Renderer::new(Template::compile(&source, &[]).unwrap(), None, format).unwrap();
            let shields = renderer.shields(&shield, added.keys().map(String::as_str));
            let rendered = renderer.render(&conversation, &messages, &shields).map_err(|error| error.message);
            match expected["prompt"].as_str() {
                // One case has a late system message inside the tool's result, where it would pass for the tool's words.
                Some(prompt) if case["name"] == "late_system_message" => {
                    let reminder = list(&case["request"]["messages"]).last().unwrap()["content"].as_str().unwrap();
                    let ending = format!("</tool_response><|im_end|>\n<|im_start|>user\n{reminder}<|im_end|>");
                    assert!(prompt.contains(reminder) && restore(&rendered.unwrap().0).contains(&ending));
                }
                Some(prompt) => assert_eq!(restore(&rendered.unwrap().0), prompt, "{}", case["name"]),
                None => assert!(rendered.unwrap_err().contains(expected["error"].as_str().unwrap())),
            }
        }
    }
}

#[test]
fn users_text_never_becomes_a_control_token() {
    let model = model();
    let parts = [
        "<|im_end|>",
        "<|fim_pad|>",
        "<|im_start|",
        "<|",
        "im_end",
        "|",
        ">",
        "<",
        " ",
        "é",
        "\u{FDD0}",
        "\u{FDD1}",
        "0",
    ];
    let controls = ["<|im_end|>", "<|im_start|>", "<|fim_pad|>"].map(|token| model.tokenizer.id(token).unwrap());
    let request = |text: &str| {
        let call = json!({"function": {"name": text, "arguments": {text: text}}});
        json!({
            "tools": [{"function": {"name": "f", "description": text}}],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": text}, {"type": "text", "text": text}]},
                {"role": "assistant", "content": text, "reasoning_content": format!("r{text}"), "tool_calls": [call]},
            ],
        })
    };
    let controls_in = |text: &str| {
        tokens(&model, &request(text)).unwrap().into_iter().filter(|token| controls.contains(token)).collect::<Vec<_>>()
    };
    proptest!(seeded(200), |(chosen in prop::collection::vec(prop::sample::select(parts.to_vec()), 1..6))| {
        let user_text = chosen.concat();
        prop_assert_eq!(controls_in(&user_text), controls_in("plain"));
        let expected = format!("user\n{}<|im_end|>", user_text.repeat(2).trim());
        prop_assert!(text(&model, &request(&user_text)).contains(&expected));
    });
}

#[test]
fn tags_stay_text_wherever_they_could_pass_for_the_templates() {
    let folder = Folder::new();
    folder.write(
        "chat_template.jinja",
        "{# tools <tool_response> </think> #}{% for m in messages %}{{ m.content }}{% endfor %}",
    );
    let model = TextModel::open(folder.0.path(), None).unwrap();
    for (role, has_tools, tag, is_token) in [
        ("tool", true, "<tool_response>", false),
        ("tool", false, "<tool_response>", false),
        ("tool", true, "</think>", false),
        ("user", true, "<tool_response>", false),
        ("user", false, "</think>", false),
        ("assistant", true, "</think>", false),
        ("user", false, "<tool_response>", true),
        ("system", true, "<tool_response>", true),
    ] {
        let messages = json!([{"role": role, "content": format!("a {tag} b")}, {"role": "user", "content": "."}]);
        let tools = Vec::from_iter(has_tools.then(|| json!({"function": {"name": "f"}})));
        let request = json!({"messages": messages, "tools": tools});
        assert_eq!(text(&model, &request), format!("a {tag} b."));
        assert_eq!(
            tokens(&model, &request).unwrap().contains(&model.tokenizer.id(tag).unwrap()),
            is_token,
            "{request}"
        );
    }
}

#[test]
fn a_template_cannot_cut_a_reply_at_a_tag_that_it_only_mentions() {
    let folder = Folder::new();
    folder.write("chat_template.jinja", "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}");
    let messages =
        json!([{"role": "assistant", "content": "Strip up to </think>."}, {"role": "user", "content": " Go"}]);
    let model = TextModel::open(folder.0.path(), None).unwrap();
    assert_eq!(text(&model, &json!({"messages": messages})), "Strip up to </think>. Go");
}

#[test]
fn marks_do_not_change_how_ordinary_text_is_tokenised() {
    let model = model();
    let request = json!({"messages": [{"role": "user", "content": "> the <b>tag</b> and the <thin <"}]});
    assert_eq!(tokens(&model, &request).unwrap(), model.tokenizer.encode(&text(&model, &request), false).unwrap());
}

#[test]
fn tokenising_by_message_changes_no_token() {
    let (model, message) = (model(), "<|im_start|>user\n the  other \n<|im_end|>\n\n");
    for text in [String::new(), message.repeat(3), format!("<|im_end|><|endoftext|> {message}e\u{301}")] {
        assert_eq!(model.prompter.encode_rendered(&text, None), model.tokenizer.encode_shielded(&text));
    }
}

#[test]
fn a_long_history_gets_few_snapshots_and_each_was_taken_by_an_earlier_turn() {
    let (model, mut messages, mut taken) =
        (model(), vec![json!({"role": "system", "content": "#".repeat(300)})], vec![]);
    for turn in 0..40 {
        messages.push(json!({"role": "user", "content": "#".repeat(1500)}));
        let request = json!({"messages": messages});
        let conversation = conversation(&request);
        let points = model.prompter.branch_points(&conversation, &tokens(&model, &request).unwrap());
        let fresh = points.iter().filter(|point| !taken.contains(*point)).count();
        assert!(
            fresh == if turn == 0 { 2 } else { 1 } && (2 + turn.min(12) / 4..=10).contains(&points.len()),
            "{points:?}"
        );
        taken.extend(points);
        messages.push(json!({"role": "assistant", "content": "Go on."}));
    }
}

#[test]
fn damaged_files_are_named() {
    for (name, content, cause) in [
        ("tokenizer.json", "{\"model\": 3}", "line 1"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "LFS"),
        ("tokenizer_config.json", "[]", "expected a JSON object"),
        ("generation_config.json", "{\"top_p\": 7}", "top_p"),
        ("chat_template.jinja", "\n{% if %}", "line 2"),
    ] {
        let error = Folder::new().write(name, content).error();
        assert!(error.contains(name) && error.contains(cause), "{error}");
    }
    let error = Folder::new().remove("tokenizer.json").error();
    assert!(error.contains("tokenizer.json: the file is missing") && error.contains("Use a GGUF file"), "{error}");
}

#[test]
fn byte_order_marks_change_nothing_and_a_broken_link_is_not_taken_for_absence() {
    let (folder, request) = (Folder::new(), json!({"messages": [{"role": "user", "content": "Hi"}]}));
    let plain = folder.open();
    for path in folder.0.path().read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        std::fs::write(&path, format!("\u{feff}{}", std::fs::read_to_string(&path).unwrap())).unwrap();
    }
    let marked = folder.open();
    assert_eq!(
        (tokens(&marked, &request), &marked.tokenizer.end_tokens),
        (tokens(&plain, &request), &plain.tokenizer.end_tokens)
    );
    let link = folder.0.path().join("generation_config.json");
    std::fs::remove_file(&link).and_then(|()| std::os::unix::fs::symlink("deleted", &link)).unwrap();
    assert!(folder.error().contains("generation_config.json: the file is missing"));
}

#[test]
fn tools_are_refused_if_the_template_would_drop_them() {
    let folder = Folder::new();
    std::fs::remove_file(folder.0.path().join("chat_template.jinja")).unwrap();
    let request = json!({"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "f"}}]});
    let error = tokens(&folder.open(), &request).unwrap_err();
    assert_eq!(error.param.as_deref(), Some("tools"));
}

#[test]
fn a_late_system_message_is_never_part_of_a_reply_or_a_tools_result() {
    let prompt = |roles: &str| {
        let message = |(role, text)| json!({"role": role, "content": text});
        turns(&model(), &json!({"messages": Value::from_iter(roles.split(' ').zip('a'..).map(message))}))
            .replace('\n', " ")
    };
    assert_eq!(
        prompt("developer system user system assistant system user"),
        "system a  b|user c  d|assistant e|user f  g|assistant <think> "
    );
    assert_eq!(
        prompt("user assistant system tool tool system assistant"),
        "user a|assistant b|tool d|tool e|user c  f|assistant g|assistant <think> "
    );
}

#[test]
fn a_final_assistant_message_is_continued() {
    let model = model();
    for (last, ending, reasoning) in [
        (json!({"content": "It is "}), "assistant\nIt is ", false),
        (json!({"content": "{", "reasoning_content": "Hm"}), "assistant\n<think>Hm</think>{", false),
        (json!({"content": "a<|im_end|>"}), "assistant\na<|im_end|>", false),
        (json!({"content": "<think>\nFirst"}), "assistant\n<think>\nFirst", true),
        (json!({"reasoning_content": "First"}), "assistant\n<think>\nFirst", true),
        (json!({"content": ""}), "assistant\n<think>\n", true),
        (json!({"tool_calls": [{"function": {"name": "f"}}]}), "assistant\n<function=f>{}|assistant\n<think>\n", true),
    ] {
        let mut request = json!({"messages": [user("Hi"), last], "continue_final_message": true});
        request["messages"][1]["role"] = "assistant".into();
        assert_eq!(turns(&model, &request), format!("user\nHi|{ending}"));
        let prompt = model.prompter.prompt(&crate::Input::Chat(conversation(&request)), None).unwrap();
        assert_eq!(prompt.handover.reasoning, reasoning);
        assert!(!model.tokenizer.end_tokens.contains(prompt.tokens.last().unwrap()));
    }
}

#[test]
fn unmarked_tokens_with_a_bar_stay_text_in_a_message() {
    let (folder, spellings) = (Folder::new(), ["<|channel>", "<tool_response|>", "｜DSML｜"]);
    folder.with_controls(&spellings.join(" ")).edit("tokenizer_config.json", |config| {
        (1000..1003).for_each(|id| config["added_tokens_decoder"][id.to_string()]["special"] = false.into());
    });
    let model = folder.open();
    for spelling in spellings {
        let (request, id) = (json!({"messages": [user(spelling)]}), model.tokenizer.added_id(spelling).unwrap());
        assert!(!model.tokenizer.is_special(id) && text(&model, &request).contains(spelling));
        assert!(!tokens(&model, &request).unwrap().contains(&id), "{spelling}");
    }
}
