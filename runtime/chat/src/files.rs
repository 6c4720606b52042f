//! Reads a checkpoint's text files. Nothing else in this crate opens the checkpoint.

use std::path::Path;

use serde_json::{Map, Value};
use sinter_checkpoint::{SmallFiles, TOKENIZER_REMEDY};

use crate::error::Error;

pub const TOKENIZER: &str = "tokenizer.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// A JSON file that is absent is an empty object.
pub struct TextFiles {
    pub tokenizer: String,
    pub config: Value,
    pub generation_config: Value,
    pub tokenizer_config: Value,
    pub template: Option<TemplateFile>,
    /// The template for requests that have tools, if that is another one.
    pub tool_template: Option<TemplateFile>,
}

pub struct TemplateFile {
    /// What an error calls the file.
    pub path: String,
    pub source: String,
}

impl TemplateFile {
    pub fn read(path: &Path) -> Result<TemplateFile, Error> {
        let (folder, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default().to_string_lossy());
        let source = SmallFiles::Folder(folder.into()).read_string(&name).map_err(|bad| Error(bad.0))?;
        let path = path.display().to_string();
        let source =
            source.ok_or_else(|| Error(format!("the chat template {path} does not exist; name a Jinja file")))?;
        // Templates are also passed around as a config that holds one, or as the quoted string from it.
        let source: String = match serde_json::from_str::<Value>(&source) {
            Ok(json) => {
                named_template(json.get("chat_template").unwrap_or(&json), "default").unwrap_or_default().into()
            }
            Err(_) => source,
        };
        match source.contains("{{") || source.contains("{%") {
            true => Ok(TemplateFile { path, source }),
            false => Err(Error(format!("{path} is no chat template: it has no Jinja in it"))),
        }
    }
}

impl TextFiles {
    pub fn read(files: &SmallFiles) -> Result<TextFiles, Error> {
        let text = |name: &str| files.read_string(name).map_err(|bad| Error(bad.0));
        let json = |name: &str| match files.read_json(name) {
            Ok(json) => Ok(json.unwrap_or(Value::Object(Map::new()))),
            Err(bad) => Err(Error(bad.0)),
        };
        let missing = || damaged(files, TOKENIZER, format!("the file is missing. {TOKENIZER_REMEDY}"));
        let tokenizer = text(TOKENIZER)?.ok_or_else(missing)?;
        let mut tokenizer_config = json(TOKENIZER_CONFIG)?;
        // Older checkpoints name their special tokens in a file of their own.
        for (name, token) in json("special_tokens_map.json")?.as_object().into_iter().flatten() {
            if tokenizer_config.get(name).is_none() {
                tokenizer_config[name] = token.clone();
            }
        }
        let processor = json("chat_template.json")?;
        let configs = [(TOKENIZER_CONFIG, &tokenizer_config), ("chat_template.json", &processor)];
        let in_configs = |key: &str| {
            configs.iter().find_map(|&(name, config)| {
                Some(TemplateFile {
                    path: files.describe(name),
                    source: named_template(&config["chat_template"], key)?.into(),
                })
            })
        };
        let in_file =
            |name| Ok::<_, Error>(text(name)?.map(|source| TemplateFile { path: files.describe(name), source }));
        let in_files = (in_file("chat_template.jinja")?, in_file("additional_chat_templates/tool_use.jinja")?);
        let (template, tool_template) = match in_files {
            (None, None) => (in_configs("default"), in_configs("tool_use")),
            found => found,
        };
        // Some files hold only the name of a template that another engine has built in.
        let is_name = |file: &TemplateFile| file.source.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let [template, tool_template] =
            [template, tool_template].map(|file| file.filter(|file| file.source.is_empty() || !is_name(file)));
        let (config, generation_config) = (json("config.json")?, json(GENERATION_CONFIG)?);
        Ok(TextFiles { tokenizer, config, generation_config, tokenizer_config, template, tool_template })
    }

    /// Each `*_token` of the tokenizer's config, such as `bos_token`, with its spelling.
    pub fn special_tokens(&self) -> Vec<(String, String)> {
        let entries = self.tokenizer_config.as_object().into_iter().flatten();
        let spelled = |(name, token): (&String, &Value)| {
            Some((name.clone(), token.as_str().or(token["content"].as_str())?.to_owned()))
        };
        entries.filter(|(name, _)| name.ends_with("_token")).filter_map(spelled).collect()
    }
}

pub fn damaged(files: &SmallFiles, name: &str, cause: impl std::fmt::Display) -> Error {
    Error(format!("{}: {cause}", files.describe(name)))
}

/// The field holds the default template, or several with their names.
fn named_template<'a>(field: &'a Value, name: &str) -> Option<&'a str> {
    match field {
        Value::String(source) => (name == "default").then_some(source.as_str()),
        Value::Array(entries) => entries.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        _ => field[name].as_str(),
    }
}
