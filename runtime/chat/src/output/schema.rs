//! Gives a raw argument the type that its tool's JSON Schema declares.

use std::collections::HashSet;

use serde_json::Value;

use crate::python::Literal;

/// The JSON types that a parameter may take besides a string, which any text can be.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Types(u8);

const NAMES: [&str; 6] = ["null", "boolean", "integer", "number", "array", "object"];

impl Types {
    pub const ALL: Types = Types(u8::MAX);

    /// `None` if the parameter is not declared. One that is declared with no type may be anything.
    pub fn of_parameter(parameters: &Value, key: &str) -> Option<Types> {
        let declared = alternatives(parameters, parameters).into_iter();
        let schemas = declared.filter_map(|object| object.get("properties")?.get(key));
        schemas.map(|schema| Types::of_schema(parameters, schema).0).reduce(|all, more| all | more).map(Types)
    }

    fn of_schema(root: &Value, schema: &Value) -> Types {
        let mut names = Vec::new();
        for schema in alternatives(root, schema) {
            names.extend(schema["type"].as_str());
            names.extend(list(&schema["type"]).iter().filter_map(Value::as_str));
            names.extend(list(&schema["enum"]).iter().chain(schema.get("const")).map(type_name));
        }
        if names.is_empty() { Types::ALL } else { Types(names.into_iter().fold(0, |all, name| all | bit(name))) }
    }

    pub fn is_only_string(self) -> bool {
        self == Types::default()
    }

    pub fn allows(self, name: &str) -> bool {
        self.0 & bit(name) != 0
    }

    /// The JSON text of a value. The model's own digits are kept, since a number may fit no machine type.
    pub fn to_json(self, raw: &str) -> String {
        let typed = |json: String| {
            let value = serde_json::from_str(&json).ok()?;
            let name = type_name(&value);
            (self.allows(name) || name == "integer" && self.allows("number")).then_some(json)
        };
        let as_python = || typed(Literal::parse(raw)?.to_json());
        typed(raw.trim().into()).or_else(as_python).unwrap_or_else(|| Value::from(raw).to_string())
    }
}

fn bit(name: &str) -> u8 {
    NAMES.iter().position(|known| *known == name).map_or(0, |place| 1 << place)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn type_name(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => "integer",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// `schema` and all that it reaches through unions and local references, each once, since references may be cyclic.
fn alternatives<'a>(root: &'a Value, schema: &'a Value) -> Vec<&'a Value> {
    let (mut found, mut waiting, mut seen) = (Vec::new(), vec![schema], HashSet::new());
    while let Some(schema) = waiting.pop() {
        if seen.insert(std::ptr::from_ref(schema)) {
            found.push(schema);
            waiting.extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|union| list(&schema[union])));
            waiting.extend(schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?)));
        }
    }
    found
}
