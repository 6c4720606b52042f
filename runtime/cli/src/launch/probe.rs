//! Asks a port whether Sinter holds it, and for a model's limits.

use std::io::ErrorKind;
use std::time::Duration;

use serde_json::{Value, json};
use sinter_progress::Progress;
use ureq::http::{Method, Request};

use super::agents::Target;
use crate::Result;
use crate::flags::source_digest;

/// Sinter lists its models at once, whatever else it is doing.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(250);

pub struct Probe {
    pub url: String,
    key: Option<String>,
    /// Whether this process started the server, which may then have the key at once.
    pub is_own: bool,
    agent: ureq::Agent,
}

impl Probe {
    /// `host` is what the server listens on.
    pub fn new(host: &str, port: u16, key: Option<String>) -> Probe {
        let url = match host.trim_matches(['[', ']']) {
            "0.0.0.0" => format!("http://127.0.0.1:{port}"),
            "::" => format!("http://[::1]:{port}"),
            host if host.contains(':') => format!("http://[{host}]:{port}"),
            host => format!("http://{host}:{port}"),
        };
        Probe { url, key, is_own: false, agent: sinter_checkpoint::web::agent_config().proxy(None).build().new_agent() }
    }

    /// Gives the status, and the reply or null. Only a request without a body has a time limit.
    fn call(
        &self,
        path: &str,
        body: Option<Value>,
        key: Option<&str>,
    ) -> std::result::Result<(u16, Value), ureq::Error> {
        let (method, patience) = if body.is_some() { (Method::POST, None) } else { (Method::GET, Some(PATIENCE)) };
        let mut request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        if let Some(key) = key {
            request = request.header("x-api-key", key);
        }
        let request = request.body(body.map_or(String::new(), |body| body.to_string()))?;
        let mut reply = self.agent.run(self.agent.configure_request(request).timeout_global(patience).build())?;
        Ok((reply.status().as_u16(), serde_json::from_slice(&reply.body_mut().read_to_vec()?).unwrap_or_default()))
    }

    /// The cards of the server's models once it is ready, or `None` if the port is free. A stranger gets the key only
    /// after an answer in Sinter's own words.
    pub fn models(&self) -> Result<Option<Vec<Value>>> {
        let (url, mut key, mut waiting) = (&self.url, self.key.as_deref().filter(|_| self.is_own), None);
        let foreign = || format!("another program holds {url}. Stop it, or give --port, where 0 takes any free one");
        loop {
            let (status, reply) = match self.call("/v1/models", None, key) {
                Ok(answer) => answer,
                Err(ureq::Error::Io(error)) if error.kind() == ErrorKind::ConnectionRefused => return Ok(None),
                Err(error) => return Err(format!("{} ({error})", foreign()).into()),
            };
            let message = reply["error"]["message"].as_str().unwrap_or_default();
            match status {
                200 if reply["data"][0]["owned_by"] == "sinter" => return Ok(reply["data"].as_array().cloned()),
                401 if message.starts_with("the API key is missing or wrong") => {
                    let refusal = || format!("the server at {url} needs its key: set SINTER_API_KEY to it");
                    key = Some(self.key.as_deref().filter(|_| key.is_none()).ok_or_else(refusal)?);
                }
                503 if reply["error"]["type"] == "overloaded_error" => {
                    waiting.get_or_insert_with(|| Progress::waiting(format!("waiting for the server at {url}")));
                    std::thread::sleep(POLL);
                }
                _ => return Err(foreign().into()),
            }
        }
    }

    /// Every model that is `wanted` must be offered, under that name or from that source. The first is used, or else the loaded one.
    pub fn target(&self, cards: &[Value], wanted: &[String]) -> Result<Target> {
        let find = |model: &String| {
            let with = |key: &str, value: &str| cards.iter().find(|card| card[key] == value);
            with("source_digest", &source_digest(model)).or_else(|| with("id", model)).ok_or_else(|| {
                let offered = Vec::from_iter(cards.iter().filter_map(|card| card["id"].as_str())).join(", ");
                let advice = "Name one that it has, or start a second server with another --port";
                format!("the server at {} offers {offered}, and not {model}. {advice}", self.url)
            })
        };
        let named = wanted.iter().map(find).collect::<std::result::Result<Vec<_>, _>>()?;
        let loaded = cards.iter().find(|card| card["status"] != "unloaded").or(cards.first());
        let mut card = named.first().copied().or(loaded).cloned().unwrap_or_default();
        let model = card["id"].as_str().unwrap_or_default().to_owned();
        if card["max_model_len"].is_null() {
            // The limits are known once the model has been loaded, which any request for it brings about.
            let _loading = Progress::waiting(format!("loading {model}"));
            let (status, reply) =
                self.call("/detokenize", Some(json!({"model": model, "tokens": []})), self.key.as_deref())?;
            if status != 200 {
                return Err(reply["error"]["message"].as_str().unwrap_or("the server cannot load the model").into());
            }
            card = self.models()?.into_iter().flatten().find(|card| card["id"] == *model).unwrap_or_default();
        }
        let context_tokens = card["max_model_len"].as_u64().ok_or("the server does not give the model's context")?;
        let sees_images = card["input_modalities"].as_array().is_some_and(|kinds| kinds.contains(&json!("image")));
        Ok(Target {
            url: self.url.clone(),
            key: self.key.clone(),
            model,
            context_tokens: context_tokens as usize,
            sees_images,
        })
    }
}
