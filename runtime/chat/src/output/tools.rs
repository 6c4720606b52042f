//! What the parser knows of a request's tools.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

/// Where text that looks like a call is one. A grammar vouches for calls only in some places.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallPlaces {
    /// Wherever it is not quoted: in the reasoning too, and without its opening tag.
    Anywhere,
    /// After any opening tag in the content.
    Tagged,
    /// Where no content precedes it.
    Leading,
}

pub struct Tools {
    pub places: CallPlaces,
    schemas: HashMap<String, Arc<Value>>,
}

impl Tools {
    pub fn new(tools: &[Value]) -> Self {
        let entry =
            |function: &Value| Some((function["name"].as_str()?.to_owned(), Arc::new(function["parameters"].clone())));
        let schemas = tools.iter().filter_map(|tool| entry(&tool["function"])).collect();
        Tools { places: CallPlaces::Anywhere, schemas }
    }

    pub(super) fn offers(&self, name: &str) -> bool {
        self.schemas.contains_key(name)
    }

    /// Whether `text` starts with a tool's name, or with a part of one.
    pub(super) fn may_start(&self, text: &str) -> bool {
        !text.is_empty() && self.schemas.keys().any(|name| name.starts_with(text) || text.starts_with(name))
    }

    pub(super) fn parameters(&self, name: &str) -> Arc<Value> {
        self.schemas.get(name).cloned().unwrap_or_default()
    }
}
