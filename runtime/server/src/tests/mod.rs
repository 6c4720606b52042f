//! The server's tests. Those over HTTP talk to a live server on loopback, whose executor follows a script.

mod chat_completions;
mod choices;
mod completions;
mod constraints;
mod families;
mod harness;
mod images;
mod infill;
mod messages;
mod operation;
mod parts;
mod responses;
mod several_models;
mod turns;

use std::path::{Path, PathBuf};

use serde_json::Value;

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// `path` if it exists. Otherwise the test is skipped, unless SINTER_REQUIRE names `need`.
fn available(need: &str, path: PathBuf) -> Option<PathBuf> {
    if path.exists() {
        return Some(path);
    }
    let required = std::env::var("SINTER_REQUIRE").unwrap_or_default();
    assert!(!required.split(',').any(|name| name == need), "{} is required but absent", path.display());
    eprintln!("skipped: {} is absent", path.display());
    None
}

fn shared_chat() -> Option<PathBuf> {
    available("shared", repository().join("../shared/chat"))
}
