//! Text in, text out: chat templates, output parsing and the HTTP APIs, over an engine that knows only token ids
//! and pixels.
//!
//! Open a [`TextModel`] and bind a [`Server`] before loading weights, so that a damaged tokenizer or a taken port
//! fails at once. Then hand the engine to [`Server::serve`], or hold a conversation in a [`Chat`].
//!
//! Every API in `api` reads its request into one `job::Job`. `prompt` turns that into token ids, `generation` runs it
//! and reads the tokens through `output` into a `reply::Reply`, and the API writes that back. Read `job.rs` first.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod api;
mod chat;
mod constraint;
mod error;
mod generation;
mod http;
mod ids;
mod job;
mod output;
mod prompt;
mod reply;
#[cfg(test)]
mod tests;

pub use chat::{Chat, ChatOptions, ChatPiece, ChatTurn};
pub use error::ServerError;
pub use http::{Server, ServerOptions};
pub use prompt::TextModel;
