//! The hub's HTTP interface. Redirects are followed here, so that the token goes to the endpoint and nowhere else.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use ureq::http::Response;
use ureq::{Agent, Body};

use super::Fetched;
use super::settings::Settings;
use crate::web::{agent_config, header, origin, redirect};

const MAX_REDIRECTS: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// Trying again may help.
    #[error("{0}")]
    Passing(String),
    #[error("{0}")]
    Final(String),
}

impl Failure {
    pub fn disk(path: &Path, cause: std::io::Error) -> Failure {
        Failure::Final(format!("{}: {cause}", path.display()))
    }
}

/// A file on the hub. Its commit and tag are alphanumeric, so they are safe as file names.
pub(super) struct Remote {
    pub commit: String,
    pub etag: String,
    pub bytes: u64,
}

pub(super) struct Client<'a> {
    pub settings: &'a Settings,
    pub repository: &'a str,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repository: &'a str) -> Client<'a> {
        let config = agent_config()
            .proxy(settings.proxy.clone())
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(settings.download_timeout))
            .timeout_per_write(Some(settings.download_timeout));
        Client { settings, repository, agent: config.build().new_agent() }
    }

    /// `None` if the hub has no such file.
    pub fn describe(&self, revision: &str, file: &str) -> Fetched<Option<Remote>> {
        let (mut url, mut commit) = (self.url(revision, file), None);
        for _ in 0..MAX_REDIRECTS {
            let request = self.agent.head(&url).config().timeout_per_read(Some(self.settings.describe_timeout)).build();
            let response = self.send(request, &url)?;
            commit = commit.or_else(|| header(&response, "x-repo-commit").map(String::from));
            // A large file lies elsewhere, and is described by the redirect itself.
            let is_linked = header(&response, "x-linked-etag").and(header(&response, "x-linked-size")).is_some();
            match redirect(&url, &response) {
                Some(next) if !is_linked => {
                    url = next;
                    continue;
                }
                Some(_) => {}
                None if response.status() == 404 => return Ok(None),
                None => expect_success(&response, file)?,
            }
            let names = if is_linked { ["x-linked-etag", "x-linked-size"] } else { ["etag", "content-length"] };
            let etag =
                header(&response, names[0]).map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned());
            let is_name =
                |text: &String| (1..=128).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric());
            return match (commit.filter(is_name), etag.filter(is_name), header(&response, names[1]).map(str::parse)) {
                (Some(commit), Some(etag), Some(Ok(bytes))) => Ok(Some(Remote { commit, etag, bytes })),
                _ => Err(Failure::Final(format!("the answer for {file} lacks a valid commit, ETag or size"))),
            };
        }
        Err(Failure::Final(format!("too many redirects for {file}")))
    }

    /// The file's bytes from `start` on, or from 0 if the server takes no ranges; with where they start.
    pub fn open(&self, commit: &str, file: &str, start: u64) -> Fetched<(u64, impl Read + use<>)> {
        let mut url = self.url(commit, file);
        for _ in 0..MAX_REDIRECTS {
            let request = self.agent.get(&url);
            let request = if start > 0 { request.header("range", format!("bytes={start}-")) } else { request };
            let response = self.send(request, &url)?;
            if let Some(next) = redirect(&url, &response) {
                url = next;
                continue;
            }
            expect_success(&response, file)?;
            let is_partial = response.status() == 206;
            let range = header(&response, "content-range").unwrap_or("");
            if is_partial && !range.starts_with(&format!("bytes {start}-")) {
                return Err(Failure::Final(format!("asked for {file} from byte {start}, but got {range:?}")));
            }
            return Ok((if is_partial { start } else { 0 }, response.into_body().into_reader()));
        }
        Err(Failure::Final(format!("too many redirects for {file}")))
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let file: Vec<String> = file.split('/').map(escape).collect();
        format!("{}/{}/resolve/{}/{}", self.settings.endpoint, self.repository, escape(revision), file.join("/"))
    }

    fn send(&self, request: ureq::RequestBuilder<ureq::typestate::WithoutBody>, url: &str) -> Fetched<Response<Body>> {
        let (target, endpoint) = (origin(url), origin(&self.settings.endpoint));
        let Some(target) = target else { return Err(Failure::Final("the hub's address is not a valid URL".into())) };
        if self.settings.endpoint.starts_with("https:") && !target.starts_with("https:") {
            return Err(Failure::Final(format!("refusing a redirect from HTTPS to {target}")));
        }
        let request = match &self.settings.token {
            Some(token) if endpoint.as_ref() == Some(&target) => {
                request.header("authorization", format!("Bearer {token}"))
            }
            _ => request,
        };
        request.call().map_err(|cause| Failure::Passing(format!("cannot reach {target}: {cause}")))
    }
}

fn expect_success(response: &Response<Body>, file: &str) -> Fetched<()> {
    let status = response.status();
    match status.as_u16() {
        200 | 206 => Ok(()),
        401 | 403 => Err(Failure::Final(format!(
            "the hub answers {status} for {file}; check the name, and set HF_TOKEN if the model is private or gated"
        ))),
        408 | 429 | 500.. => Err(Failure::Passing(format!("the hub answers {status} for {file}"))),
        _ => Err(Failure::Final(format!("the hub answers {status} for {file}"))),
    }
}

fn escape(segment: &str) -> String {
    let escape = |byte: u8| match byte {
        b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' | b'.' | b'~' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    segment.bytes().map(escape).collect()
}
