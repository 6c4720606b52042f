//! Typed access to a request's JSON, with errors that give the field's path. `null` means absent.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::error::{ErrorKind, RequestError, quoted};

const MAX_JSON_DEPTH: usize = 64;
/// A parsed value takes about 100 bytes, however short its text is.
pub const MAX_JSON_VALUES: usize = 2_000_000;

/// About how many values a JSON text holds, without parsing it.
pub fn count_values(body: &[u8]) -> Result<usize, RequestError> {
    let (mut depth, mut in_string, mut escaped) = (0_usize, false, false);
    let mut values = 0_usize;
    for &byte in body {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => (depth, values) = (depth + 1, values + 1),
            b',' if !in_string => values += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_JSON_DEPTH {
            return Err(RequestError::invalid(format!("the body's JSON is nested more than {MAX_JSON_DEPTH} deep")));
        }
    }
    Ok(values)
}

pub fn parse_body(body: &[u8]) -> Result<Value, RequestError> {
    if count_values(body)? > MAX_JSON_VALUES {
        let message = format!("the body's JSON has more than the limit of {MAX_JSON_VALUES} values");
        return Err(RequestError::new(ErrorKind::TooLarge, message));
    }
    serde_json::from_slice(body).map_err(|error| RequestError::invalid(format!("the body is not valid JSON: {error}")))
}

pub struct Fields<'a> {
    pub map: &'a Map<String, Value>,
    /// Empty, or a path and a dot.
    prefix: String,
}

impl<'a> Fields<'a> {
    pub fn of_body(body: &'a Value) -> Result<Self, RequestError> {
        let map = body.as_object().ok_or_else(|| RequestError::invalid("the body must be a JSON object"))?;
        Ok(Fields { map, prefix: String::new() })
    }

    /// Reads `map` as though it stood at `path` in the body.
    pub fn at(map: &'a Map<String, Value>, path: &str) -> Self {
        Fields { map, prefix: format!("{path}.") }
    }

    pub fn path(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub fn error(&self, key: &str, problem: impl Display) -> RequestError {
        RequestError::parameter(&self.path(key), problem)
    }

    pub fn missing(&self, key: &str) -> RequestError {
        self.error(key, "is required")
    }

    /// For a word that is not one of those listed in `expected`.
    pub fn unexpected(&self, key: &str, found: &str, expected: &str) -> RequestError {
        self.error(key, format!("is {}; this server takes {expected}", quoted(found)))
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.map.get(key).filter(|value| !value.is_null())
    }

    pub fn read<T>(
        &self,
        key: &str,
        expected: impl Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, RequestError> {
        self.get(key)
            .map(|value| convert(value).ok_or_else(|| self.error(key, format!("must be {expected}"))))
            .transpose()
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>, RequestError> {
        self.read(key, "true or false", Value::as_bool)
    }

    pub fn text(&self, key: &str) -> Result<Option<&'a str>, RequestError> {
        self.read(key, "a string", Value::as_str)
    }

    pub fn required_text(&self, key: &str) -> Result<&'a str, RequestError> {
        self.text(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn number(&self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f32>, RequestError> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.read(key, expected, |value| value.as_f64().filter(|number| range.contains(number)).map(|n| n as f32))
    }

    /// A whole number. An `usize::MAX` ends a range that has no upper limit.
    pub fn count(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, RequestError> {
        let expected = match *range.end() {
            usize::MAX => format!("a whole number, {} or more", range.start()),
            end => format!("a whole number from {} to {end}", range.start()),
        };
        self.read(key, expected, |value| whole_number(value).filter(|count| range.contains(count)))
    }

    pub fn object(&self, key: &str) -> Result<Option<Fields<'a>>, RequestError> {
        Ok(self.read(key, "an object", Value::as_object)?.map(|map| Fields { map, prefix: self.path(key) + "." }))
    }

    pub fn required_object(&self, key: &str) -> Result<Fields<'a>, RequestError> {
        self.object(key)?.ok_or_else(|| self.missing(key))
    }

    /// An absent list is empty.
    pub fn objects(&self, key: &str) -> Result<Vec<Fields<'a>>, RequestError> {
        let items = self.read(key, "a list", Value::as_array)?.into_iter().flatten();
        let fields = |(index, item): (usize, &'a Value)| {
            let key = format!("{key}[{index}]");
            let map = item.as_object().ok_or_else(|| self.error(&key, "must be an object"))?;
            Ok(Fields { map, prefix: self.path(&key) + "." })
        };
        items.enumerate().map(fields).collect()
    }

    /// A string, or a list of text parts, which are joined by `separator`.
    pub fn content(&self, key: &str, separator: &str) -> Result<String, RequestError> {
        match self.get(key) {
            Some(Value::String(text)) => Ok(text.clone()),
            None | Some(Value::Array(_)) => {
                Ok(self.objects(key)?.iter().map(Fields::text_part).collect::<Result<Vec<_>, _>>()?.join(separator))
            }
            Some(_) => Err(self.error(key, "must be a string or a list of parts")),
        }
    }

    pub fn text_part(&self) -> Result<&'a str, RequestError> {
        match self.required_text("type")? {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => self.required_text("text"),
            "refusal" => self.required_text("refusal"),
            other => Err(self.unexpected("type", other, "text here")),
        }
    }
}

/// Some clients write every number as a float.
pub fn whole_number(value: &Value) -> Option<usize> {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as usize)
}

pub fn token_ids(value: &Value) -> Option<Vec<u32>> {
    value.as_array()?.iter().map(|id| u32::try_from(id.as_u64()?).ok()).collect()
}
