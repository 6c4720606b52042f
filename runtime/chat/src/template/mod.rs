//! Runs a checkpoint's Jinja chat template as transformers does.

mod builtins;
mod queues;
mod source;

#[cfg(test)]
pub use builtins::strftime;
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::{Map, Value as Json, json};

use crate::shield;

/// One unit pays for an instruction or for 64 bytes of text, so this bounds both the time and the memory of a render.
const FUEL: u64 = 5_000_000;
const NAME: &str = "chat template";

pub struct Template {
    environment: Environment<'static>,
    source: String,
}

impl Template {
    /// `constants` are the special tokens' spellings: `bos_token` and the like.
    pub fn compile(source: &str, constants: &[(String, String)]) -> Result<Self, String> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(describe)?;
        environment.set_syntax(syntax);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        builtins::install(&mut environment);
        queues::install(&mut environment);
        for (name, spelling) in constants {
            environment.add_global(name.clone(), spelling.clone());
        }
        environment.add_template_owned(NAME, source::translate(source)).map_err(describe)?;
        Ok(Template { environment, source: source.into() })
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.source.contains(word)
    }

    pub fn render(&self, variables: &Map<String, Json>) -> Result<String, String> {
        let context = Value::from_pairs(variables.iter().map(|(name, value)| (name.as_str(), from_json(value))));
        self.environment.get_template(NAME).and_then(|template| template.render(context)).map_err(|error| {
            let is_own_text = error.detail().is_none_or(|detail| self.source.contains(detail));
            // Any other message may repeat the conversation. The log leaves out what is in quotes.
            if is_own_text { describe(error) } else { format!("{:?}", describe(error)) }
        })
    }

    /// Whether a one-line conversation renders with the variable set.
    pub fn accepts(&self, name: &str, value: &str) -> bool {
        let messages = json!([{"role": "user", "content": "Hello"}]);
        self.render(&Map::from_iter([("messages".into(), messages), (name.into(), value.into())])).is_ok()
    }
}

fn describe(error: Error) -> String {
    let cause = match error.kind() {
        ErrorKind::OutOfFuel => format!("it needs more than the limit of {FUEL} steps"),
        kind => error.detail().map_or_else(|| kind.to_string(), shield::restore),
    };
    let cause = &cause[..cause.floor_char_boundary(512)];
    error.line().map_or_else(|| cause.to_owned(), |line| format!("{cause} (line {line})"))
}

fn from_json(json: &Json) -> Value {
    match json {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(number) => (number.as_i64().map(Value::from))
            .or_else(|| number.as_u64().map(Value::from))
            .unwrap_or_else(|| builtins::float(number.as_f64().unwrap_or_default())),
        Json::String(text) => Value::from(text.as_str()),
        Json::Array(items) => items.iter().map(from_json).collect(),
        Json::Object(map) => Value::from_pairs(map.iter().map(|(key, item)| (key.as_str(), from_json(item)))),
    }
}
