//! Writes calls as the model does, for a template that expects them in the content.

use serde_json::{Map, Value, json};

use crate::conversation::Call;
use crate::definitions::{Arguments, Calls, Elements, Syntax};
use crate::python::{self, is_bare_key};
use crate::shield::Shield;

pub fn write(format: &Calls, calls: &[Call], shield: &Shield) -> String {
    let body = |(at, call): (usize, &Call)| {
        let name = shield.text(&call.name);
        let arguments =
            Map::from_iter(call.arguments.iter().map(|(key, value)| (shield.text(key), shield.json(value))));
        let function = match &format.syntax {
            Syntax::Json { arguments_key, .. } => {
                return python::dumps(&json!({"name": name, arguments_key: arguments}));
            }
            Syntax::Named(function) => function,
        };
        let arguments = match &function.arguments {
            Arguments::Json => python::dumps(&arguments.into()),
            Arguments::Python => {
                let keyword = |(key, value): (&String, &Value)| {
                    let key = if is_bare_key(key) { key.clone() } else { Value::from(key.as_str()).to_string() };
                    format!("{key}={}", as_python(value))
                };
                format!("({})", Vec::from_iter(arguments.iter().map(keyword)).join(", "))
            }
            Arguments::Quoted { quote, sorted } => with_raw_strings(&arguments.into(), quote, *sorted),
            Arguments::Elements(elements) => as_elements(&arguments, elements),
        };
        [function.header[0].write(&name, &at.to_string()), arguments, function.close.write("", "")].concat()
    };
    let tagged = |body: String| {
        let close = format.close.as_ref().map_or(String::new(), |close| format!("{}{close}", format.padding));
        format!("{}{}{body}{close}", format.open[0], format.padding)
    };
    let bodies = Vec::from_iter(calls.iter().enumerate().map(body));
    match format.syntax {
        Syntax::Json { list: true, .. } => tagged(format!("[{}]", bodies.join(", "))),
        Syntax::Json { bare: true, .. } => bodies.join(format.separator()),
        _ if format.grouped => tagged(bodies.join(format.separator())),
        _ => Vec::from_iter(bodies.into_iter().map(tagged)).join(format.separator()),
    }
}

fn as_python(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(flag) => if *flag { "True" } else { "False" }.into(),
        other => python::dumps(other),
    }
}

fn with_raw_strings(value: &Value, quote: &str, sorted: bool) -> String {
    let nested = |value: &Value| with_raw_strings(value, quote, sorted);
    match value {
        Value::String(text) => [quote, text, quote].concat(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(nested)).join(",")),
        Value::Object(map) => {
            let mut entries = Vec::from_iter(map);
            entries.sort_by_cached_key(|(key, _)| sorted.then(|| key.to_lowercase()));
            let entry = |(key, value): (&String, &Value)| {
                let quote = if is_bare_key(key) { "" } else { quote };
                format!("{quote}{key}{quote}:{}", nested(value))
            };
            format!("{{{}}}", Vec::from_iter(entries.into_iter().map(entry)).join(","))
        }
        scalar => python::dumps(scalar),
    }
}

fn as_elements(arguments: &Map<String, Value>, elements: &Elements) -> String {
    let (Elements { close, padding, .. }, margin) = (elements, elements.margin());
    let element = |(key, value): (&String, &Value)| {
        let header = elements.json_header.as_ref().filter(|_| !value.is_string()).unwrap_or(&elements.header[0]);
        let value = value.as_str().map_or_else(|| python::dumps(value), Into::into);
        format!("{}{margin}{value}{margin}{close}{padding}", header.write(key, "0"))
    };
    [padding.clone()].into_iter().chain(arguments.iter().map(element)).collect()
}
