//! Tests that need neither an engine nor HTTP. The server's tests run whole requests.

mod families;
mod fixtures;
mod formats;
mod gbnf;
mod parsing;
mod prompts;
mod schemas;
mod templates;
mod tokenizers;
