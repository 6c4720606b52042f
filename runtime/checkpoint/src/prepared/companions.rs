//! The small files that travel with a model's weights.

use std::path::Path;

use serde_json::Value;

use crate::error::Result;
use crate::json::{MAX_TEXT_BYTES, is_present, read_json, read_text};

pub(super) const NAMES: [&str; 12] = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "LICENSE",
    "NOTICE",
];

/// Those that `source` has, without the notes that exporters leave of where files lay on their machine.
pub(super) fn read(source: &Path) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let mut files = Vec::new();
    for name in NAMES.into_iter().filter(|name| is_present(&source.join(name))) {
        let path = source.join(name);
        let mut bytes = read_text(&path, MAX_TEXT_BYTES)?;
        if name.ends_with("config.json")
            && let Some(mut config) = read_json(&path)?
            && drop_absolute_paths(&mut config)
        {
            bytes = format!("{config:#}\n").into();
        }
        files.push((name, bytes));
    }
    Ok(files)
}

/// Whether there were any.
fn drop_absolute_paths(value: &mut Value) -> bool {
    let Value::Object(entries) = value else { return false };
    let names_a_place = |key: &str| ["path", "file", "dir", "root", "manifest"].iter().any(|end| key.ends_with(end));
    let is_absolute = |text: &str| text.starts_with(['/', '\\']) || matches!(text.get(1..3), Some(":\\" | ":/"));
    let before = entries.len();
    entries.retain(|key, value| !(names_a_place(key) && value.as_str().is_some_and(is_absolute)));
    let dropped = entries.len() < before;
    entries.values_mut().fold(dropped, |dropped, value| drop_absolute_paths(value) | dropped)
}
