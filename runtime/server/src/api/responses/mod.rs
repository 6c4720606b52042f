//! OpenAI's `/v1/responses`. This file gathers a request's items, those that it names in the `store` included.

mod items;
mod store;
mod writer;

use std::borrow::Cow;
use std::collections::HashMap;

use items::Reader;
use serde_json::{Value, json};
use sinter_chat::{Fields, Input, Job, MAX_JSON_VALUES, Message, RequestError, Role, Settings, count_values};
pub use store::Store;
use writer::ResponseWriter;

use super::parameters::{read_reasoning, read_settings, refuse, refuse_choices};
use super::tools::Toolbox;
use super::{Exchange, Served};

const LOGPROBS: &str = "message.output_text.logprobs";

/// How the client knows a tool that the prompt shows as a plain function.
pub struct Origin {
    name: String,
    namespace: Option<String>,
    shape: Shape,
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Function,
    Custom,
    /// The client's search for further tools.
    Search,
}

pub fn read(fields: &Fields, served: &Served) -> Result<Exchange, RequestError> {
    let settings = read_settings(fields)?;
    refuse_choices(fields)?;
    refuse(fields, "prompt", &[])?;
    refuse(fields, "top_logprobs", &["0"])?;
    if fields.get("include").and_then(Value::as_array).is_some_and(|all| all.contains(&LOGPROBS.into())) {
        return Err(fields.error("include", format!("has {LOGPROBS}, which only chat and completions give")));
    }
    let (conversation, format) = (read_reasoning(fields)?, settings.format.clone());
    let mut reader = Reader { conversation, format, toolbox: Toolbox::default(), origins: HashMap::new() };
    let instructions = fields.text("instructions")?.filter(|text| !text.is_empty());
    reader.conversation.messages.extend(instructions.map(|text| Message::new(Role::System, text)));
    reader.read_tools(fields, "tools", None)?;
    let items = gather_items(fields, &served.responses)?;
    for (path, item) in &items {
        let map = item.as_object().ok_or_else(|| RequestError::parameter(path, "must be an object"))?;
        reader.read_item(&Fields::at(map, path))?;
    }

    let Reader { mut conversation, format, toolbox, origins } = reader;
    if conversation.messages.is_empty() {
        return Err(fields.error("input", "must hold at least one item"));
    }
    if let Some((path, last)) = items.last() {
        if last["type"] == "compaction_trigger" {
            return Err(RequestError::parameter(path, "asks for a compaction, which this server does not do"));
        }
        // Agents also end their input with whole messages of earlier responses, which have parts and are finished.
        let is_unfinished = last["status"] == "in_progress" || last["status"] == "incomplete";
        conversation.continues = is_unfinished || last["status"].is_null() && last["content"].is_string();
    }
    toolbox.offer(fields, &mut conversation)?;
    let input =
        (fields.flag("store")? != Some(false)).then(|| items.iter().map(|(_, item)| item.to_string().into()).collect());
    Ok(Exchange {
        job: Job::new(Input::Chat(conversation), Settings { format, ..settings }),
        stream: fields.flag("stream")?.unwrap_or(false),
        writer: Box::new(ResponseWriter::new(fields, served, origins, input)),
    })
}

/// The items of the previous response and of the request, each with the path that an error gives it.
fn gather_items<'a>(fields: &Fields<'a>, store: &Store) -> Result<Vec<(String, Cow<'a, Value>)>, RequestError> {
    let (mut recalled_bytes, mut recalled_values) = (0, 0);
    let mut recall = |id: &str| {
        let Some(stored) = store.get(id) else { return Ok(None) };
        recalled_bytes += store::size(&stored);
        if recalled_bytes > store::MAX_BYTES {
            return Err(fields.error("input", format!("refers to over {} MiB of stored items", store::MAX_BYTES >> 20)));
        }
        recalled_values += stored.iter().map(|text| count_values(text.as_bytes())).sum::<Result<usize, _>>()?;
        if recalled_values > MAX_JSON_VALUES {
            return Err(fields.error("input", format!("refers to over {MAX_JSON_VALUES} stored JSON values")));
        }
        Ok(Some(Vec::from_iter(stored.iter().map(|text| Cow::Owned(serde_json::from_str(text).unwrap_or_default())))))
    };
    let mut items = Vec::new();
    if let Some(id) = fields.text("previous_response_id")? {
        let lost = fields.error("previous_response_id", "names no stored response; send the whole conversation");
        let earlier = recall(id)?.ok_or(RequestError { code: Some("previous_response_not_found"), ..lost })?;
        items.extend(earlier.into_iter().map(|item| ("previous_response_id".to_owned(), item)));
    }
    let given = match fields.get("input") {
        Some(Value::Array(given)) => given.as_slice(),
        Some(Value::String(text)) => {
            items.push(("input".into(), Cow::Owned(json!({"role": "user", "content": text}))));
            &[]
        }
        None if !items.is_empty() => &[],
        None => return Err(fields.missing("input")),
        Some(_) => return Err(fields.error("input", "must be a string or a list of items")),
    };
    for (at, item) in given.iter().enumerate() {
        let is_reference = item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
        let found = match item["id"].as_str().filter(|_| is_reference) {
            Some(id) => recall(id)?.unwrap_or_else(|| vec![Cow::Owned(json!({"type": "item_reference", "id": id}))]),
            None => vec![Cow::Borrowed(item)],
        };
        items.extend(found.into_iter().map(|item| (format!("input[{at}]"), item)));
    }
    Ok(items)
}
