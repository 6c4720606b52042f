//! What a request demands of its content, in the words of every API and of other servers.

use serde_json::{Value, json};
use sinter_chat::{Fields, OutputFormat, RequestError, parse_body};

use super::tools::{MAX_SCHEMA_BYTES, read_schema};

type Read = fn(&Fields, &str) -> Result<Option<OutputFormat>, RequestError>;

const IN_BODY: [(&str, Read); 8] = [
    ("guided_json", read_json),
    ("json_schema", read_json),
    ("guided_regex", read_regex),
    ("regex", read_regex),
    ("guided_choice", read_choice),
    ("guided_grammar", read_grammar),
    ("grammar", read_grammar),
    ("ebnf", read_grammar),
];
const IN_STRUCTURED_OUTPUTS: [(&str, Read); 5] = [
    ("json", read_json),
    ("json_object", read_any_object),
    ("regex", read_regex),
    ("choice", read_choice),
    ("grammar", read_grammar),
];

pub fn read_format(fields: &Fields) -> Result<Option<OutputFormat>, RequestError> {
    let within =
        |key| Ok::<_, RequestError>(fields.object(key)?.map(|parent| parent.object("format")).transpose()?.flatten());
    let spellings =
        [fields.object("response_format")?, within("text")?, within("output_config")?, fields.object("output_format")?];
    let mut found = Vec::new();
    if let Some(format) = spellings.into_iter().flatten().next() {
        let path = format.path("").trim_end_matches('.').to_owned();
        found.extend(read_response_format(format)?.map(|format| (path, format)));
    }
    let structured = fields.object("structured_outputs")?;
    let nested = structured.iter().map(|holder| (holder, &IN_STRUCTURED_OUTPUTS[..]));
    for (holder, names) in [(fields, &IN_BODY[..])].into_iter().chain(nested) {
        for (key, read) in names.iter().filter(|(key, _)| holder.get(key).is_some()) {
            if holder.map[*key].to_string().len() > MAX_SCHEMA_BYTES {
                return Err(holder.error(key, format!("is over the limit of {} KiB", MAX_SCHEMA_BYTES >> 10)));
            }
            found.extend(read(holder, key)?.map(|format| (holder.path(key), format)));
        }
    }
    if let Some(holder) = &structured {
        let is_unread = |key: &&String| IN_STRUCTURED_OUTPUTS.iter().all(|(known, _)| known != key);
        let is_set = |key: &&String| holder.get(key).is_some_and(|value| value != false);
        if let Some(key) = holder.map.keys().filter(is_unread).find(is_set) {
            return Err(fields.unexpected("structured_outputs", key, "json, json_object, regex, choice or grammar"));
        }
    }
    if let [(first, _), (second, _), ..] = &found[..] {
        return Err(RequestError::parameter(second, format!("cannot be used together with `{first}`")));
    }
    Ok(found.pop().map(|(_, format)| format))
}

pub fn read_response_format(format: Fields) -> Result<Option<OutputFormat>, RequestError> {
    Ok(Some(OutputFormat::Json(match format.required_text("type")? {
        "text" => return Ok(None),
        "json_object" => read_schema(&format, "schema")?.map_or(json!({"type": "object"}), Value::clone),
        "json_schema" => {
            let holder = format.object("json_schema")?.unwrap_or(format);
            read_schema(&holder, "schema")?.ok_or_else(|| holder.missing("schema"))?.clone()
        }
        other => return Err(format.unexpected("type", other, "text, json_object or json_schema")),
    })))
}

fn read_json(fields: &Fields, key: &str) -> Result<Option<OutputFormat>, RequestError> {
    let schema = |value: &Value| value.as_str().map_or(Some(value.clone()), |text| parse_body(text.as_bytes()).ok());
    let read = |value| schema(value).filter(Value::is_object).map(OutputFormat::Json);
    fields.read(key, "a JSON Schema, as an object or as its text", read)
}

fn read_any_object(fields: &Fields, key: &str) -> Result<Option<OutputFormat>, RequestError> {
    Ok((fields.flag(key)? == Some(true)).then(|| OutputFormat::Json(json!({"type": "object"}))))
}

fn read_regex(fields: &Fields, key: &str) -> Result<Option<OutputFormat>, RequestError> {
    Ok(fields.text(key)?.map(|source| OutputFormat::Regex(source.into())))
}

fn read_choice(fields: &Fields, key: &str) -> Result<Option<OutputFormat>, RequestError> {
    let texts =
        |value: &Value| value.as_array()?.iter().map(|text| text.as_str().map(String::from)).collect::<Option<_>>();
    let read = |value| texts(value).filter(|texts: &Vec<_>| !texts.is_empty()).map(OutputFormat::Choice);
    fields.read(key, "a list of one or more strings", read)
}

/// Clients send an empty grammar for none.
fn read_grammar(fields: &Fields, key: &str) -> Result<Option<OutputFormat>, RequestError> {
    Ok(fields.text(key)?.filter(|source| !source.is_empty()).map(|source| OutputFormat::Grammar(source.into())))
}
