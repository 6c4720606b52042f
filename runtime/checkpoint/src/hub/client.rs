//! The hub's HTTP interface. Redirects are followed here, so that the token goes to the endpoint and nowhere else.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use serde::Deserialize;
use ureq::http::{Method, Request, Response};
use ureq::{Agent, Body};

use super::failure::{Failure, Fetched};
use super::settings::Settings;
use crate::index::stays_inside;
use crate::web::{agent_config, header, origin, redirect};

const MAX_REDIRECTS: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a request is repeated after failures that may pass.
pub(super) const MAX_RETRIES: u32 = 4;
/// The longest `Retry-After` that is waited for. The hub's rate limits run in windows of five minutes.
const MAX_WAIT: Duration = Duration::from_secs(600);
const MAX_LISTING_BYTES: u64 = 64 << 20;

/// A file on the hub. Its commit and tag are alphanumeric, so they are safe as file names.
pub(super) struct Remote {
    pub commit: String,
    pub etag: String,
    pub bytes: u64,
}

/// The files of a repository at one commit.
#[derive(Deserialize)]
pub(super) struct Listing {
    #[serde(rename = "sha")]
    pub commit: String,
    #[serde(rename = "siblings")]
    pub files: Vec<Listed>,
}

#[derive(Deserialize)]
pub(super) struct Listed {
    #[serde(rename = "rfilename")]
    pub name: String,
    #[serde(rename = "size", default)]
    pub bytes: u64,
}

pub(super) struct Client<'a> {
    pub settings: &'a Settings,
    pub repository: &'a str,
    agent: Agent,
    /// The hub has refused the token and answered without it.
    token_expired: AtomicBool,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repository: &'a str) -> Client<'a> {
        let config = agent_config()
            .proxy(settings.proxy.clone())
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_write(Some(settings.download_timeout));
        Client { settings, repository, agent: config.build().new_agent(), token_expired: AtomicBool::new(false) }
    }

    /// Repeats `attempt` while the hub is busy, and while it is silent too if `waits_for_silence`.
    pub fn retrying<T>(&self, waits_for_silence: bool, attempt: impl Fn() -> Fetched<T>) -> Fetched<T> {
        let mut retries = 0;
        loop {
            match attempt() {
                Err(failure @ Failure::Silent(_)) if !waits_for_silence => return Err(failure),
                Err(failure) if failure.may_pass() && retries < MAX_RETRIES => self.pause(failure, retries)?,
                result => return result,
            }
            retries += 1;
        }
    }

    /// Waits before the next attempt, for as long as the hub asked if that is longer than the usual pause.
    pub fn pause(&self, failure: Failure, retries: u32) -> Fetched<()> {
        let mut pause = self.settings.retry_pause * (1 << retries);
        if let Failure::Busy { cause, retry_after: Some(asked) } = &failure {
            let cause = format!("{cause}, and asks for a wait of {} s", asked.as_secs());
            if *asked > MAX_WAIT {
                return Err(Failure::Busy { cause, retry_after: None });
            }
            tracing::info!("{cause}");
            pause = pause.max(*asked);
        }
        (self.settings.sleep)(pause);
        Ok(())
    }

    pub fn list(&self, revision: &str) -> Fetched<Listing> {
        let (endpoint, what) = (&self.settings.endpoint, "the list of files");
        let url = format!("{endpoint}/api/models/{}/revision/{}?blobs=true", self.repository, escape(revision));
        let (mut body, mut text) = (self.get(url, what, None)?.into_body().into_reader(), Vec::new());
        let read = body.by_ref().take(MAX_LISTING_BYTES).read_to_end(&mut text);
        read.map_err(|cause| Failure::Silent(format!("{what} broke off: {cause}")))?;
        let listing = serde_json::from_slice::<Listing>(&text).ok().filter(|listing| is_name(&listing.commit));
        let mut listing = listing.ok_or_else(|| Failure::Final(format!("the hub's answer for {what} is not valid")))?;
        listing.files.retain(|file| stays_inside(&file.name));
        Ok(listing)
    }

    /// Asks for a file's commit, tag and size, and gives `None` if the hub has no such file.
    pub fn describe(&self, revision: &str, file: &str) -> Fetched<Option<Remote>> {
        let (mut url, mut commit) = (self.url(revision, file), None);
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(Method::HEAD, &url, None)?;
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
                None => self.expect_success(&response, file)?,
            }
            let names = if is_linked { ["x-linked-etag", "x-linked-size"] } else { ["etag", "content-length"] };
            let etag =
                header(&response, names[0]).map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned());
            let is_name = |text: &String| is_name(text);
            return match (commit.filter(is_name), etag.filter(is_name), header(&response, names[1]).map(str::parse)) {
                (Some(commit), Some(etag), Some(Ok(bytes))) => Ok(Some(Remote { commit, etag, bytes })),
                _ => Err(Failure::Final(format!("the answer for {file} lacks a valid commit, ETag or size"))),
            };
        }
        Err(Failure::Final(format!("too many redirects for {file}")))
    }

    /// Asks for a file's bytes from `start` on. Returns where they do start, which is 0 if the server takes no ranges.
    pub fn open(&self, commit: &str, file: &str, start: u64) -> Fetched<(u64, impl Read + use<>)> {
        self.open_range(commit, file, start, (start > 0).then(|| format!("bytes={start}-")))
    }

    /// The bytes of a range that is not empty, and lies inside the file.
    pub fn read_range(&self, commit: &str, file: &str, range: &Range<u64>) -> Fetched<Vec<u8>> {
        let asked = format!("bytes={}-{}", range.start, range.end - 1);
        let (start, mut body) = self.open_range(commit, file, range.start, Some(asked))?;
        if start != range.start {
            let cause = format!("the hub takes no range requests for {file}; get all of it with `sinter pull`");
            return Err(Failure::Final(cause));
        }
        let mut bytes = vec![0; (range.end - start) as usize];
        body.read_exact(&mut bytes)
            .map_err(|cause| Failure::Silent(format!("the header of {file} broke off: {cause}")))?;
        Ok(bytes)
    }

    fn open_range(
        &self,
        commit: &str,
        file: &str,
        start: u64,
        asked: Option<String>,
    ) -> Fetched<(u64, impl Read + use<>)> {
        let response = self.get(self.url(commit, file), file, asked.as_deref())?;
        let is_partial = response.status() == 206;
        let range = header(&response, "content-range").unwrap_or("");
        if is_partial && !range.starts_with(&format!("bytes {start}-")) {
            return Err(Failure::Final(format!("asked for {file} from byte {start}, but got {range:?}")));
        }
        Ok((if is_partial { start } else { 0 }, response.into_body().into_reader()))
    }

    fn get(&self, mut url: String, what: &str, range: Option<&str>) -> Fetched<Response<Body>> {
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(Method::GET, &url, range)?;
            match redirect(&url, &response) {
                Some(next) => url = next,
                None => return self.expect_success(&response, what).map(|()| response),
            }
        }
        Err(Failure::Final(format!("too many redirects for {what}")))
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let file: Vec<String> = file.split('/').map(escape).collect();
        format!("{}/{}/resolve/{}/{}", self.settings.endpoint, self.repository, escape(revision), file.join("/"))
    }

    fn send(&self, method: Method, url: &str, range: Option<&str>) -> Fetched<Response<Body>> {
        let (target, endpoint) = (origin(url), origin(&self.settings.endpoint));
        let invalid = || Failure::Final("the hub's address is not a valid URL".into());
        let target = target.ok_or_else(invalid)?;
        if self.settings.endpoint.starts_with("https:") && !target.starts_with("https:") {
            return Err(Failure::Final(format!("refusing a redirect from HTTPS to {target}")));
        }
        let timeout =
            if method == Method::HEAD { self.settings.describe_timeout } else { self.settings.download_timeout };
        let call = |token: Option<&String>| {
            let mut request = Request::builder().method(&method).uri(url);
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", range);
            }
            let request = self.agent.configure_request(request.body(()).map_err(|_| invalid())?);
            let response = self.agent.run(request.timeout_per_read(Some(timeout)).build());
            response.map_err(|cause| Failure::Silent(format!("cannot reach {target}: {cause}")))
        };
        let takes_token = endpoint.as_ref() == Some(&target) && !self.token_expired.load(Ordering::Relaxed);
        let token = self.settings.token.as_ref().filter(|_| takes_token);
        let response = call(token)?;
        if token.is_none() || response.status() != 401 {
            return Ok(response);
        }
        // The hub refuses a token that has expired even where it needs none.
        let anonymous = call(None)?;
        if anonymous.status() != 401 && !self.token_expired.swap(true, Ordering::Relaxed) {
            tracing::warn!("the hub refuses your token, which may have expired; going on without it");
        }
        Ok(anonymous)
    }

    fn expect_success(&self, response: &Response<Body>, what: &str) -> Fetched<()> {
        let cause = format!("the hub answers {} for {what}", response.status());
        let advice = match (response.status().as_u16(), &self.settings.token) {
            (200 | 206, _) => return Ok(()),
            (408 | 429 | 500.., _) => return Err(Failure::Busy { cause, retry_after: retry_after(response) }),
            (401 | 403, Some(_)) => "; check the name, and that HF_TOKEN is current and may read this model",
            (401 | 403, None) => {
                "; check the name, and if the model is private or gated, set HF_TOKEN and unset \
                 HF_HUB_DISABLE_IMPLICIT_TOKEN"
            }
            (404, _) => "; check the name and the revision",
            _ => "",
        };
        Err(Failure::Final(cause + advice))
    }
}

/// `Retry-After` holds seconds or a date.
fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let text = header(response, "retry-after")?.trim();
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

fn is_name(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric())
}

fn escape(segment: &str) -> String {
    let escape = |byte: u8| match byte {
        b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' | b'.' | b'~' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    segment.bytes().map(escape).collect()
}
