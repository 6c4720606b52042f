//! Checkpoints' text files, and conversations written as JSON.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::definitions::{ChatFormat, Definitions};
use crate::{Attachment, Call, Conversation, Effort, Input, Message, RequestError, Role, Source, TextModel};

pub const XML: &str = "<function=";
pub const JSON: &str = "";
pub const JSON_LIST: &str = "<|tool_call|>";
pub const BARE_JSON: &str = r#"{"name": function name, "parameters":"#;

pub fn seeded(cases: u32) -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(cases) }
}

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// `path` if it exists. Otherwise the test is skipped, unless SINTER_REQUIRE names `need`.
pub fn available(need: &str, path: PathBuf) -> Option<PathBuf> {
    if path.exists() {
        return Some(path);
    }
    let required = std::env::var("SINTER_REQUIRE").unwrap_or_default();
    assert!(!required.split(',').any(|name| name == need), "{} is required but absent", path.display());
    eprintln!("skipped: {} is absent", path.display());
    None
}

pub fn shared_chat() -> Option<PathBuf> {
    available("shared", repository().join("../shared/chat"))
}

/// The built-in format of a template that holds this text.
pub fn format_of(template: &str) -> Arc<ChatFormat> {
    Arc::new(Definitions::load(&Default::default(), None).unwrap().format_of(template).unwrap())
}

/// A golden model's text files, with a template that has reasoning and tools.
pub struct Folder(pub TempDir);

impl Folder {
    pub fn new() -> Folder {
        let folder = Folder(tempfile::tempdir().unwrap());
        for name in ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "config.json"] {
            let golden = repository().join("tests/golden/flash-next-bf16").join(name);
            folder.write(name, &std::fs::read_to_string(golden).unwrap());
        }
        folder.write("chat_template.jinja", include_str!("template.jinja"));
        folder
    }

    pub fn write(&self, name: &str, text: &str) -> &Folder {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
        self
    }

    pub fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) -> &Folder {
        let mut json = read_json(&self.0.path().join(name));
        change(&mut json);
        self.write(name, &json.to_string())
    }

    /// Adds control tokens with these spellings, which spaces separate.
    pub fn with_controls(&self, spellings: &str) -> &Folder {
        self.edit("tokenizer_config.json", |config| {
            for (id, spelling) in (1000..).zip(spellings.split_whitespace()) {
                config["added_tokens_decoder"][format!("{id}")] = json!({
                    "content": spelling, "special": true, "normalized": false,
                    "single_word": false, "lstrip": false, "rstrip": false,
                });
            }
        })
    }

    pub fn remove(&self, name: &str) -> &Folder {
        std::fs::remove_file(self.0.path().join(name)).unwrap();
        self
    }

    pub fn open(&self) -> TextModel {
        TextModel::open(self.0.path(), None).unwrap()
    }

    pub fn error(&self) -> String {
        TextModel::open(self.0.path(), None).err().unwrap().0
    }
}

pub fn model() -> TextModel {
    Folder::new().open()
}

pub fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Reads the part of OpenAI's chat request that these tests use.
pub fn conversation(request: &Value) -> Conversation {
    let text = |value: &Value| value.as_str().map(String::from);
    let message = |given: &Value| {
        let call = |call: &Value| {
            Call::new(
                call["id"].as_str(),
                call["function"]["name"].as_str().unwrap(),
                call["function"].get("arguments"),
            )
        };
        let mut message = Message {
            reasoning: text(&given["reasoning_content"]).or(text(&given["reasoning"])),
            calls: list(&given["tool_calls"]).iter().map(call).collect(),
            call_id: text(&given["tool_call_id"]),
            ..Message::new(
                Role::named(given["role"].as_str().unwrap()).unwrap(),
                given["content"].as_str().unwrap_or(""),
            )
        };
        for part in list(&given["content"]) {
            let image =
                Attachment { offset: message.content.len(), name: "image".into(), source: Source::Url("".into()) };
            part["text"].as_str().map_or_else(|| message.attachments.push(image), |text| message.content += text);
        }
        message
    };
    Conversation {
        messages: list(&request["messages"]).iter().map(message).collect(),
        tools: list(&request["tools"]).to_vec(),
        effort: request["reasoning_effort"].as_str().map(|word| Effort::named(word, "effort").unwrap()),
        variables: request["chat_template_kwargs"].as_object().cloned().unwrap_or_default(),
        continues: request["continue_final_message"] == true,
        ..Conversation::default()
    }
}

pub fn tokens(model: &TextModel, request: &Value) -> Result<Vec<u32>, RequestError> {
    model.tokenize(&Input::Chat(conversation(request)))
}

pub fn text(model: &TextModel, request: &Value) -> String {
    model.tokenizer.decode(&tokens(model, request).unwrap()).unwrap()
}

/// The prompt, with `|` at the end of each turn.
pub fn turns(model: &TextModel, request: &Value) -> String {
    text(model, request).replace("<|im_start|>", "").replace("<|im_end|>\n", "|")
}
