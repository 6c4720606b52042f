//! A streamed conversation without HTTP, for a terminal.

use std::sync::Arc;
use std::time::Duration;

use sinter_engine::Engine;

use crate::batch::Batch;
use crate::conversation::{Attachment, Conversation, Message, Role, Source};
use crate::error::Error;
use crate::job::{Cancellation, Input, Job, Settings};
use crate::model::TextModel;
use crate::reply::{Kind, Update};

/// How often a wait for the next token asks whether to stop.
const STOP_POLL: Duration = Duration::from_millis(50);

/// A field that is `None` comes from the checkpoint and its template.
#[derive(Clone, Debug, Default)]
pub struct ChatOptions {
    pub system: Option<String>,
    /// Without it, a reply may fill the context.
    pub max_tokens: Option<usize>,
    pub seed: Option<u64>,
    pub thinking: Option<bool>,
}

/// Whole characters of a reply, exactly as the model wrote them: they may include a terminal's control codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChatPiece<'a> {
    Reasoning(&'a str),
    Content(&'a str),
}

#[derive(Clone, Copy, Debug)]
pub struct ChatTurn {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// The reply ran into `max_tokens` or the end of the context.
    pub cut_off: bool,
    pub first_token: Option<Duration>,
    pub total: Duration,
}

pub struct Chat {
    model: Arc<TextModel>,
    engine: Engine,
    options: ChatOptions,
    history: Vec<Message>,
    attached: Vec<Attachment>,
    should_stop: fn() -> bool,
}

impl Chat {
    pub fn new(model: TextModel, engine: Engine, options: ChatOptions) -> Chat {
        model.attach(&engine);
        Chat {
            model: Arc::new(model),
            engine,
            options,
            history: Vec::new(),
            attached: Vec::new(),
            should_stop: || false,
        }
    }

    /// Ends a reply early once `should_stop` says so, even while its prompt is being read.
    pub fn stop_when(&mut self, should_stop: fn() -> bool) {
        self.should_stop = should_stop;
    }

    /// Forgets everything but the system message.
    pub fn clear(&mut self) {
        self.history.clear();
        self.attached.clear();
    }

    /// Puts the bytes of an image's file ahead of the next message. Errors call it `name`.
    pub fn attach(&mut self, name: &str, file: Vec<u8>) {
        self.attached.push(Attachment { offset: 0, name: name.into(), source: Source::File(file.into()) });
    }

    /// Blocks while the reply streams to `print`, which ends it early by returning `false`.
    /// The exchange joins the history unless it fails, or is stopped before its first token.
    pub fn send(&mut self, text: &str, mut print: impl FnMut(ChatPiece) -> bool) -> Result<ChatTurn, Error> {
        let ChatOptions { max_tokens, seed, thinking, .. } = self.options;
        let question = Message { attachments: std::mem::take(&mut self.attached), ..Message::new(Role::User, text) };
        let system = self.options.system.iter().map(|text| Message::new(Role::System, text));
        let messages = system.chain(self.history.iter().cloned()).chain([question.clone()]).collect();
        let input = Input::Chat(Conversation { messages, thinking, ..Conversation::default() });
        let settings = Settings { max_tokens, seed, ..Settings::default() };

        let mut generation =
            Batch::prepare(&self.model, &self.engine, Job::new(input, settings), &Cancellation::default())?.start(0)?;
        let timer = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let timer = timer.map_err(|error| Error(format!("cannot start a timer: {error}")))?;
        let mut wanted = true;
        while wanted && !generation.finished && !(self.should_stop)() {
            let advance = std::future::poll_fn(|context| generation.poll_advance(context));
            timer.block_on(async { tokio::time::timeout(STOP_POLL, advance).await }).unwrap_or(Ok(()))?;
            for update in generation.reply.take_updates() {
                if let Update::Delta(block, text) = update {
                    let reasoning = generation.reply.blocks[block].kind == Kind::Reasoning;
                    wanted = wanted
                        && print(if reasoning { ChatPiece::Reasoning(&text) } else { ChatPiece::Content(&text) });
                }
            }
        }
        let reply = &generation.reply;
        let reasoning = Some(reply.joined(&Kind::Reasoning)).filter(|text| !text.is_empty());
        let answer = Message { reasoning, ..Message::new(Role::Assistant, reply.joined(&Kind::Text)) };
        if generation.finished || reply.usage.completion_tokens > 0 {
            self.history.extend([question, answer]);
        }
        Ok(ChatTurn {
            prompt_tokens: reply.usage.prompt_tokens,
            cached_tokens: reply.usage.cached_tokens,
            completion_tokens: reply.usage.completion_tokens,
            cut_off: reply.ending.is_cut_off(),
            first_token: generation.first_token,
            total: generation.started.elapsed(),
        })
    }
}
