//! Who may call: the API key, and the origins of web pages.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, header};
use sinter_chat::{Error, ErrorKind, RequestError, quoted};

use super::ServerOptions;

pub fn check_options(options: &ServerOptions) -> Result<(), Error> {
    if options.api_key.as_ref().is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err(Error("the API key must be one or more printable ASCII characters, without spaces".into()));
    }
    let is_origin = |origin: &str| origin.split_once("://").is_some_and(|(_, host)| !host.contains('/'));
    match options.cors_origins.iter().find(|origin| *origin != "*" && !is_origin(origin)) {
        Some(bad) => Err(Error(format!("the CORS origin {} must be * or scheme://host[:port]", quoted(bad)))),
        None => Ok(()),
    }
}

pub fn check_key(options: &ServerOptions, headers: &HeaderMap) -> Result<(), RequestError> {
    let Some(key) = &options.api_key else { return Ok(()) };
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let bearer = text("authorization").and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    if [bearer, text("x-api-key")].into_iter().flatten().any(|given| same_secret(given, key)) {
        return Ok(());
    }
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
    Err(RequestError { code: Some("invalid_api_key"), ..RequestError::new(ErrorKind::Unauthorized, message) })
}

/// Takes the same time wherever the first difference is.
fn same_secret(given: &str, key: &str) -> bool {
    let differences = given.bytes().zip(key.bytes()).fold(0, |all, (a, b)| std::hint::black_box(all | (a ^ b)));
    given.len() == key.len() && differences == 0
}

/// Any site can point its own name at loopback, and its pages would then pass for the server's.
fn names_loopback(authority: &str) -> bool {
    let Ok(authority) = authority.parse::<Authority>() else { return false };
    authority.host() == "localhost" || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}

/// The headers that let a listed origin read the response. Other origins are refused outright, because a browser
/// sends a plain POST from any page without asking first.
pub fn cors_headers(
    options: &ServerOptions,
    is_loopback: bool,
    request: &HeaderMap,
) -> Result<HeaderMap, RequestError> {
    let mut headers = HeaderMap::new();
    let Some(origin) = request.get(header::ORIGIN) else { return Ok(headers) };
    if options
        .cors_origins
        .iter()
        .any(|listed| listed == "*" || origin.as_bytes().eq_ignore_ascii_case(listed.as_bytes()))
    {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
        headers.insert(header::VARY, HeaderValue::from_static("Origin, Access-Control-Request-Headers"));
        if let Some(asked) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
            headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
        }
        return Ok(headers);
    }
    let origin = origin.to_str().unwrap_or_default();
    let own_host = origin.split_once("://").map(|(_, host)| host);
    let own_host = own_host.filter(|host| request.get(header::HOST).is_some_and(|own| own == host));
    if own_host.is_some_and(|host| !is_loopback || options.api_key.is_some() || names_loopback(host)) {
        return Ok(headers);
    }
    let message = format!("pages from {} may not call this server; allow them with --cors-origins", quoted(origin));
    Err(RequestError::new(ErrorKind::Forbidden, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_foreign_name_for_loopback_is_not_the_servers_own_origin() {
        let admits = |host: &str, is_loopback, api_key: Option<&str>| {
            let headers = [(header::HOST, host.to_owned()), (header::ORIGIN, format!("http://{host}"))];
            let headers = HeaderMap::from_iter(headers.map(|(name, value)| (name, value.parse().unwrap())));
            let options = ServerOptions { api_key: api_key.map(Into::into), ..ServerOptions::default() };
            cors_headers(&options, is_loopback, &headers).is_ok()
        };
        assert!(["localhost:1919", "127.0.0.1:1919", "[::1]:1919"].iter().all(|host| admits(host, true, None)));
        assert!(!admits("other.test:1919", true, None) && !admits("localhost.other.test", true, None));
        assert!(admits("machine.test:1919", false, None) && admits("proxy.test", true, Some("key")));
    }
}
