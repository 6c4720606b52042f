//! The configs, tokenizer and chat template that travel with a model's weights.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::json::{MAX_TEXT_BYTES, is_present, read_json, read_text};

pub(crate) const CONFIG_FILE: &str = "config.json";
/// For a model that has no `tokenizer.json`.
pub const TOKENIZER_REMEDY: &str = "Sinter reads no other tokenizer file, such as tiktoken.model or tokenizer.model. Use a \
                                    GGUF file of this model, or add a converted tokenizer.json to its folder";
/// Where exporters declare a quantisation, apart from the config. A download fetches them too.
pub const DECLARATION_FILES: [&str; 2] = ["hf_quant_config.json", "quantize_config.json"];
/// The small files that a download fetches and a prepared checkpoint copies.
pub(crate) const NAMES: [&str; 13] = [
    CONFIG_FILE,
    "generation_config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "LICENSE",
    "NOTICE",
];

/// A model's small files, by the names that they have in a Hugging Face folder.
#[derive(Debug)]
pub enum SmallFiles {
    Folder(PathBuf),
    /// Texts made from the metadata of the file at `path`. One that could not be made fails only when it is read.
    Derived {
        path: PathBuf,
        texts: BTreeMap<String, Result<String>>,
    },
}

impl SmallFiles {
    /// What an error calls the file.
    pub fn describe(&self, name: &str) -> String {
        match self {
            SmallFiles::Folder(dir) => dir.join(name).display().to_string(),
            SmallFiles::Derived { path, .. } => format!("{} (its metadata, as {name})", path.display()),
        }
    }

    /// A file's JSON object, or `None` if there is no such file.
    pub fn read_json(&self, name: &str) -> Result<Option<Value>> {
        if let SmallFiles::Folder(dir) = self {
            return read_json(&dir.join(name));
        }
        let parse = |text: Vec<u8>| serde_json::from_slice(&text).map_err(|cause| self.damaged(name, cause));
        self.read_bytes(name)?.map(parse).transpose()
    }

    /// A file's text without its byte-order mark, or `None` if there is no such file.
    pub fn read_string(&self, name: &str) -> Result<Option<String>> {
        self.read_bytes(name)?
            .map(|text| String::from_utf8(text).map_err(|cause| self.damaged(name, cause)))
            .transpose()
    }

    pub(crate) fn read_bytes(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match self {
            SmallFiles::Folder(dir) => {
                Some(dir.join(name)).filter(|path| is_present(path)).map(|path| read_text(&path, MAX_TEXT_BYTES))
            }
            SmallFiles::Derived { texts, .. } => texts.get(name).map(|text| text.clone().map(String::into_bytes)),
        }
        .transpose()
    }

    fn damaged(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        Error(format!("{}: {cause}", self.describe(name)))
    }
}
