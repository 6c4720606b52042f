//! The HTTP server, with the OpenAI and Anthropic APIs.
//!
//! Bind a [`Server`] before loading weights, so that a taken port fails at once, and then hand the engine to
//! [`Server::serve`]. Every API in `api` reads its request into a `sinter_chat::Job`, and writes the reply back.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod api;
mod http;
#[cfg(test)]
mod tests;

pub use http::{Offer, Server, ServerOptions};
