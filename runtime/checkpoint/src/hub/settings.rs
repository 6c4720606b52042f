//! The environment variables that Hugging Face clients share.

use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result};

pub(super) struct Settings {
    /// The hub's address, with no trailing slash.
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    /// With this, a model that `cache` lacks comes here, without its weights. Other clients would take it for whole.
    pub hollow_cache: Option<PathBuf>,
    pub offline: bool,
    pub proxy: Option<ureq::Proxy>,
    /// How long the hub may stay silent when asked about a file, and when sending one.
    pub describe_timeout: Duration,
    pub download_timeout: Duration,
    /// The wait before the first retry, which doubles with each further one.
    pub retry_pause: Duration,
    pub sleep: Box<dyn Fn(Duration) + Sync>,
}

impl Settings {
    pub fn read(lookup: impl Fn(&str) -> Option<String>) -> Result<Settings> {
        let variable = |name: &str| lookup(name).filter(|value| !value.trim().is_empty());
        let user_home = variable("HOME").or_else(|| variable("USERPROFILE")).map(PathBuf::from);
        let path = |name: &str| {
            let text = variable(name)?;
            Some(
                text.strip_prefix("~/")
                    .zip(user_home.as_ref())
                    .map_or(text.clone().into(), |(rest, home)| home.join(rest)),
            )
        };
        let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let cache =
            path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home.as_ref()?.join("hub")));
        let saved_token =
            || std::fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")))?).ok();
        let is_on =
            |name: &str| variable(name).is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase()));
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let token = token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")).map(|token| token.trim().to_owned());
        if token.as_ref().is_some_and(|token| !token.chars().all(|c| c.is_ascii_graphic())) {
            return Err(Error("the Hugging Face token holds spaces or characters outside ASCII".into()));
        }
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        if !endpoint.starts_with("https://") && !endpoint.starts_with("http://") {
            return Err(Error(format!("HF_ENDPOINT must start with https:// or http://, but is {endpoint:?}")));
        }
        let seconds = |name: &str, default: u64| {
            Duration::from_secs(variable(name).and_then(|text| text.parse().ok()).unwrap_or(default).clamp(1, 86_400))
        };
        Ok(Settings {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.filter(|token| !token.is_empty()),
            cache: cache.ok_or_else(|| Error("there is no home folder to download into; set HF_HOME".into()))?,
            hollow_cache: None,
            offline: is_on("HF_HUB_OFFLINE"),
            proxy: None,
            describe_timeout: seconds("HF_HUB_ETAG_TIMEOUT", 10),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30),
            retry_pause: Duration::from_millis(500),
            sleep: Box::new(std::thread::sleep),
        })
    }
}
