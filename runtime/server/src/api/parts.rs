//! The content of a message, as any of the APIs spells it. A part gives its text where it has any. One that has none
//! is no error here, because an agent would send it again with every turn: the prompt says that it was left out.

use base64::Engine;
use serde_json::{Map, Value};
use sinter_chat::{Attachment, Fields, Message, RequestError, Role, Source};

/// Fields that only the server which wrote them can use.
const OPAQUE_KEYS: [&str; 9] =
    ["id", "call_id", "tool_use_id", "cache_control", "caller", "signature", "fingerprint", "citations", "data"];
/// A longer string without whitespace is encoded data, and no text.
const MAX_WORD_BYTES: usize = 2048;
const MAX_TITLE_BYTES: usize = 200;

/// A message whose content is the string, the part or the parts under `key`.
pub fn read_content(fields: &Fields, key: &str, role: Role) -> Result<Message, RequestError> {
    let mut message = Message::new(role, "");
    add_content(fields, key, &mut message).map(|()| message)
}

fn add_content(fields: &Fields, key: &str, message: &mut Message) -> Result<(), RequestError> {
    match fields.get(key) {
        Some(Value::Array(_)) => fields.objects(key)?.iter().try_for_each(|part| add_part(part, message)),
        Some(Value::Object(_)) => add_part(&fields.required_object(key)?, message),
        _ => fields.content(key, "").map(|text| message.content += &text),
    }
}

pub fn add_part(part: &Fields, message: &mut Message) -> Result<(), RequestError> {
    // The output of a shell call is a list of objects without a type.
    let kind =
        if message.role == Role::Tool { part.text("type")?.unwrap_or("output") } else { part.required_text("type")? };
    match kind {
        "text" | "input_text" | "output_text" | "refusal" => message.content += part.text_part()?,
        "image" | "image_url" | "input_image" | "computer_screenshot" => {
            let can_show = matches!(message.role, Role::User | Role::Tool);
            let source = image_url(part)?.filter(|_| can_show).map(|url| Source::Url(url.into()));
            let what = if can_show { "an image that is stored elsewhere" } else { "an image outside a user's message" };
            attach(part, source.unwrap_or_else(|| Source::Unreadable(what.into())), message);
        }
        "document" => {
            let source = part.required_object("source")?;
            match source.required_text("type")? {
                "text" => add_titled(part, &source, "data", message)?,
                "content" => add_titled(part, &source, "content", message)?,
                _ => leave_out(part, "a document", part.text("title")?, message),
            }
        }
        "search_result" => add_titled(part, part, "content", message)?,
        "file" | "input_file" => {
            let nested = part.object("file")?;
            let file = nested.as_ref().unwrap_or(part);
            match file.text("file_data")?.and_then(text_of_file) {
                Some(text) => {
                    file.text("filename")?.into_iter().chain([&*text]).for_each(|text| add_lines(text, message))
                }
                None => leave_out(part, "a file that is not UTF-8 text", file.text("filename")?, message),
            }
        }
        "tool_reference" => add_lines(&format!("The tool {} is available.", part.required_text("tool_name")?), message),
        "compaction" => match part.text("content")? {
            Some(summary) => add_lines(summary, message),
            None => leave_out(part, "an encrypted summary of the conversation so far", None, message),
        },
        "input_audio" | "audio_url" => leave_out(part, "audio", None, message),
        "video" | "video_url" | "input_video" | "input_video_reference" => leave_out(part, "a video", None, message),
        "container_upload" => leave_out(part, "a file", None, message),
        "redacted_thinking" | "fallback" => {}
        _ => add_described(kind, part, message),
    }
    Ok(())
}

/// Shows the fields of a part that has no form of its own here, such as the result of another server's web search.
pub fn add_described(kind: &str, part: &Fields, message: &mut Message) {
    let fields = readable_fields(part);
    if fields.is_empty() {
        return leave_out(part, "a part of the type", Some(kind), message);
    }
    add_lines(&format!("[{kind}: {}]", Value::Object(fields)), message);
}

/// A part's fields without its type, and without what only another server can read.
pub fn readable_fields(part: &Fields) -> Map<String, Value> {
    fn readable(value: &Value) -> Option<Value> {
        match value {
            Value::Null => None,
            Value::String(text) if text.len() > MAX_WORD_BYTES && !text.contains(char::is_whitespace) => None,
            Value::Array(items) => Some(items.iter().filter_map(readable).collect()),
            Value::Object(map) => Some(entries(map).collect()),
            _ => Some(value.clone()),
        }
    }
    fn entries(map: &Map<String, Value>) -> impl Iterator<Item = (String, Value)> {
        let shown =
            map.iter().filter(|(key, _)| !OPAQUE_KEYS.contains(&key.as_str()) && !key.starts_with("encrypted_"));
        shown.filter_map(|(key, value)| Some((key.clone(), readable(value)?)))
    }
    entries(part.map).filter(|(key, _)| key != "type").collect()
}

/// `None` for an image that is named by the id of an uploaded file.
fn image_url(part: &Fields) -> Result<Option<String>, RequestError> {
    if part.required_text("type")? == "image" {
        let source = part.required_object("source")?;
        return Ok(match source.required_text("type")? {
            "base64" => Some(format!("data:;base64,{}", source.required_text("data")?)),
            "url" => Some(source.required_text("url")?.into()),
            _ => None,
        });
    }
    Ok(match part.get("image_url") {
        Some(Value::Object(_)) => Some(part.required_object("image_url")?.required_text("url")?.into()),
        None if part.get("file_id").is_some() => None,
        _ => Some(part.required_text("image_url")?.into()),
    })
}

/// The text of a file that is given in base64, alone or as a data URL, if it is a text file.
fn text_of_file(data: &str) -> Option<String> {
    let encoded = data.split_once(";base64,").map_or(data, |(_, encoded)| encoded);
    let text = String::from_utf8(base64::engine::general_purpose::STANDARD.decode(encoded).ok()?).ok()?;
    (!text.starts_with("%PDF") && !text.contains('\0')).then(|| text.trim_start_matches('\u{feff}').into())
}

/// Adds what `part` says about a text, and then the text, which `holder` has under `key`.
fn add_titled(part: &Fields, holder: &Fields, key: &str, message: &mut Message) -> Result<(), RequestError> {
    let about = ["title", "source", "context"].into_iter().filter_map(|key| part.get(key)?.as_str());
    about.chain([""]).for_each(|line| add_lines(line, message));
    add_content(holder, key, message)?;
    add_lines("", message);
    Ok(())
}

/// Adds text on lines of its own.
fn add_lines(text: &str, message: &mut Message) {
    for text in ["", text] {
        message.content += text;
        if !message.content.is_empty() && !message.content.ends_with('\n') {
            message.content.push('\n');
        }
    }
}

fn leave_out(part: &Fields, what: &str, title: Option<&str>, message: &mut Message) {
    let title =
        title.map_or(String::new(), |title| format!(" {}", &title[..title.floor_char_boundary(MAX_TITLE_BYTES)]));
    attach(part, Source::Unreadable(format!("{what}{title}")), message);
}

fn attach(part: &Fields, source: Source, message: &mut Message) {
    let name = part.path("").trim_end_matches('.').into();
    message.attachments.push(Attachment { offset: message.content.len(), name, source });
}
