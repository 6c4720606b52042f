//! What every download starts from: a client that follows no redirect by itself, so that its caller can check each.

use std::sync::Arc;

use ureq::config::ConfigBuilder;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Body};

/// It trusts the system's certificates, and treats no status as an error.
pub fn agent_config() -> ConfigBuilder<AgentScope> {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds far faster than AWS-LC")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("sinter/", env!("CARGO_PKG_VERSION")))
        .accept_encoding("identity")
        .http_status_as_error(false)
        .max_redirects(0)
}

/// The scheme, host and port.
pub(crate) fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let port = uri.port_u16().map_or(String::new(), |port| format!(":{port}"));
    Some(format!("{}://{}{port}", uri.scheme_str()?, uri.host()?).to_ascii_lowercase())
}

pub(crate) fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// The URL to which the response to a request for `from` redirects, if it does.
pub fn redirect(from: &str, response: &Response<Body>) -> Option<String> {
    let location = header(response, "location").filter(|_| response.status().is_redirection())?;
    Some(if location.starts_with("http://") || location.starts_with("https://") {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{}:{location}", from.split_once(':')?.0)
    } else if location.starts_with('/') {
        origin(from)? + location
    } else {
        format!("{}/{location}", from.split('?').next()?.rsplit_once('/')?.0)
    })
}
