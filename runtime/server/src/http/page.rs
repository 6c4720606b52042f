//! The chat page's files, which are built into the binary.

use axum::http::header;
use axum::response::{IntoResponse, Response};

/// The page loads nothing from outside and runs no script but its own, and the browser refuses to parse any string as
/// markup for it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

pub struct File {
    pub path: &'static str,
    content_type: &'static str,
    text: &'static str,
}

macro_rules! script {
    ($name:literal) => {
        File {
            path: concat!("/page/", $name),
            content_type: "text/javascript; charset=utf-8",
            text: include_str!(concat!("../../page/", $name)),
        }
    };
}

pub const FILES: &[File] = &[
    File { path: "/", content_type: "text/html; charset=utf-8", text: include_str!("../../page/index.html") },
    File { path: "/page/page.css", content_type: "text/css; charset=utf-8", text: include_str!("../../page/page.css") },
    script!("composer.js"),
    script!("conversation.js"),
    script!("dom.js"),
    script!("main.js"),
    script!("markdown.js"),
    script!("server.js"),
    script!("settings.js"),
    script!("status.js"),
    script!("store.js"),
    script!("transcript.js"),
];

impl File {
    pub fn response(&self) -> Response {
        let headers = [
            (header::CONTENT_TYPE, self.content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            // Looking up the host of a link that a model wrote would tell that host's owner whatever its name spells.
            (header::X_DNS_PREFETCH_CONTROL, "off"),
            (header::REFERRER_POLICY, "no-referrer"),
            // After an upgrade, old scripts must not meet new ones.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        (headers, self.text).into_response()
    }
}
