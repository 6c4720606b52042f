//! Text in, text out: chat templates, tokenizers, grammars and output parsing, over an engine that knows only token ids
//! and pixels. There is no HTTP here.
//!
//! A request is a [`Job`]. A [`Batch`] has `prompt` turn it into token ids and `constraint` compile what it demands.
//! Each of its choices is a [`Generation`], which reads the engine's tokens through `output` into a [`Reply`]. How a
//! model writes reasoning and calls is data, which `definitions` loads. Read `job.rs` first, then `batch.rs`.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod batch;
mod chat;
mod constraint;
mod conversation;
mod definitions;
mod effort;
mod error;
mod fields;
mod files;
mod generation;
pub mod ids;
mod job;
mod model;
mod output;
mod prompt;
mod python;
mod reply;
mod shield;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use batch::Batch;
pub use chat::{Chat, ChatOptions, ChatPiece, ChatTurn};
pub use conversation::{Attachment, Call, Conversation, Message, Role, Source, ToolChoice};
pub use effort::Effort;
pub use error::{CONTEXT_LENGTH_EXCEEDED, Error, ErrorKind, RequestError, catch_panic, quoted};
pub use fields::{Fields, MAX_JSON_VALUES, count_values, parse_body, token_ids};
pub use generation::Generation;
pub use job::{Cancellation, Infill, Input, Job, OutputFormat, Sampling, Settings, read_sampling};
pub use model::TextModel;
pub use reply::{Block, Ending, Kind, Reply, Score, Update, Usage};
pub use tokenizer::Tokenizer;
