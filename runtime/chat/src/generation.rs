//! Runs one choice on the engine and reads its tokens into a reply. Dropping a generation cancels it.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use sinter_engine::{
    Engine, Event, Finish, FinishReason, Logprobs, Penalties, PlacedImage, Request, SamplingParams, SubmitError, Ticket,
};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::error::{RequestError, catch_panic};
use crate::job::Settings;
use crate::model::TextModel;
use crate::output::{IndentFilter, Parser, Piece, StopFilter, Utf8Stream};
use crate::reply::{Ending, Reply, Score};

/// How the tokens of a conversation's reply are read.
pub(crate) struct Reading {
    pub parser: Parser,
    pub single_call: bool,
    /// The start of the reply, which the client wrote.
    pub prefill: String,
}

pub struct Generation {
    pub reply: Reply,
    pub finished: bool,
    pub started: Instant,
    pub first_token: Option<Duration>,
    /// The engine's account, once it has given one.
    pub finish: Option<Finish>,
    model: Arc<TextModel>,
    engine: Engine,
    settings: Settings,
    /// The prompt and all that has followed it.
    tokens: Vec<u32>,
    images: Vec<PlacedImage>,
    /// Gone once the reply has ended on a stop string or a call, and only the engine's last word is awaited.
    ticket: Option<Ticket>,
    events: UnboundedReceiver<Event>,
    text: Utf8Stream,
    printed_characters: usize,
    parser: Option<Parser>,
    stops: StopFilter,
    indent: IndentFilter,
    single_call: bool,
    /// The next token starts a text, and so a space at its start is not printed.
    strips_space: bool,
    /// The model ended its turn inside the reasoning, and was made to go on.
    resumed: bool,
    is_out_of_time: bool,
}

impl Generation {
    /// Without `reading`, the output is plain text.
    pub(crate) fn start(
        model: &Arc<TextModel>,
        engine: &Engine,
        settings: Settings,
        request: Request,
        reading: Option<Reading>,
    ) -> Result<Generation, RequestError> {
        let (tokens, images) = (request.prompt.clone(), request.images.clone());
        let (ticket, events) = submit(engine, request)?;
        let mut generation = Generation {
            reply: Reply::default(),
            finished: false,
            started: Instant::now(),
            first_token: None,
            finish: None,
            model: model.clone(),
            engine: engine.clone(),
            stops: StopFilter::new(settings.stop_strings.clone()),
            indent: IndentFilter::new(settings.min_indent),
            settings,
            tokens,
            images,
            ticket: Some(ticket),
            events,
            text: Utf8Stream::default(),
            printed_characters: 0,
            parser: None,
            single_call: false,
            strips_space: false,
            resumed: false,
            is_out_of_time: false,
        };
        generation.reply.usage.prompt_tokens = generation.tokens.len();
        if let Some(Reading { mut parser, single_call, prefill }) = reading {
            let mut pieces = Vec::new();
            if !prefill.is_empty() {
                parser.prefill(&prefill, &mut pieces);
            }
            generation.strips_space = prefill.is_empty() && model.tokenizer.strips_first_space;
            (generation.parser, generation.single_call) = (Some(parser), single_call);
            generation.take_pieces(pieces);
        }
        Ok(generation)
    }

    /// Adds the engine's next event to the reply, if there is one.
    pub fn poll_advance(&mut self, context: &mut Context) -> Poll<Result<(), RequestError>> {
        self.events.poll_recv(context).map(|event| catch_panic(|| self.take_event(event)))
    }

    /// Starts the reply with the prompt: `text` if the client wrote one, or else what its tokens print.
    pub(crate) fn echo(&mut self, text: Option<&str>) {
        let mut printed = String::new();
        for (at, &token) in self.tokens.iter().enumerate() {
            if self.settings.logprobs.is_some() {
                self.reply.scores.push(Score { token, logprobs: None, offset: self.printed_characters });
            }
            let (tokenizer, bytes) = (&self.model.tokenizer, self.model.tokenizer.bytes(token));
            let text = self
                .text
                .push(bytes.strip_prefix(b" ").filter(|_| at == 0 && tokenizer.strips_first_space).unwrap_or(bytes));
            self.printed_characters += text.chars().count();
            printed.push_str(&text);
        }
        self.reply.add(Piece::Content(text.map_or(printed, Into::into)));
    }

    fn take_event(&mut self, event: Option<Event>) -> Result<(), RequestError> {
        match event.ok_or_else(|| RequestError::internal("the engine stopped"))? {
            Event::Failed(cause) => return Err(RequestError::internal(format!("generation failed: {cause}"))),
            Event::Finished(finish) => self.take_finish(finish)?,
            Event::PromptLogprobs(all) => {
                self.reply.scores.iter_mut().skip(1).zip(all).for_each(|(score, found)| score.logprobs = Some(found));
            }
            Event::Token { token, logprobs } if self.ticket.is_some() => self.take_token(token, logprobs),
            Event::Token { .. } => {}
        }
        Ok(())
    }

    fn take_token(&mut self, token: u32, logprobs: Option<Logprobs>) {
        let first_token = *self.first_token.get_or_insert_with(|| self.started.elapsed());
        self.tokens.push(token);
        self.reply.usage.completion_tokens += 1;
        self.reply.usage.reasoning_tokens += usize::from(self.parser.as_ref().is_some_and(Parser::is_reasoning));
        if logprobs.is_some() {
            self.reply.scores.push(Score { token, logprobs, offset: self.printed_characters });
        }
        let model = self.model.clone();
        if scores_stop_tokens(&self.settings) && stop_tokens(&model, &self.settings).contains(&token) {
            return self.end_here();
        }
        let mut bytes = model.tokenizer.bytes(token);
        if std::mem::take(&mut self.strips_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        if !model.tokenizer.is_special(token) || self.parser.as_ref().is_some_and(|parser| parser.reads_tag(bytes)) {
            let text = self.text.push(bytes);
            self.printed_characters += text.chars().count();
            self.take_text(text);
        } else if let Some(spelling) = str::from_utf8(bytes).ok().filter(|spelling| self.stops.mentions(spelling)) {
            self.take_control(spelling);
        }
        let is_late = self.settings.time_limit.is_some_and(|limit| self.started.elapsed() - first_token >= limit);
        if is_late && bytes.contains(&b'\n') && self.ticket.is_some() {
            self.is_out_of_time = true;
            self.end_here();
        }
    }

    /// Ends the reply before the engine does.
    fn end_here(&mut self) {
        self.flush(true);
        self.ticket = None;
    }

    /// Gives up all the text that is held back.
    fn flush(&mut self, by_end_token: bool) {
        let rest = self.text.finish();
        self.take_text(rest);
        let mut pieces = vec![Piece::Content(self.indent.flush())];
        if let Some(parser) = &mut self.parser {
            pieces.clear();
            parser.finish(by_end_token, &mut pieces);
        }
        self.take_pieces(pieces);
        self.reply.add(Piece::Content(self.stops.flush()));
    }

    /// Shows the stop strings a control token, which prints nothing.
    fn take_control(&mut self, spelling: &str) {
        let mut pieces = Vec::new();
        if self.parser.as_mut().is_none_or(|parser| parser.release_content(&mut pieces)) {
            self.take_pieces(pieces);
            self.reply.add(Piece::Content(self.stops.push_control(spelling)));
            if self.stops.matched().is_some() {
                self.ticket = None;
            }
        }
    }

    fn take_text(&mut self, text: String) {
        let mut pieces = Vec::new();
        match &mut self.parser {
            Some(parser) => parser.push(&text, &mut pieces),
            None => pieces.push(Piece::Content(self.indent.push(&text))),
        }
        self.take_pieces(pieces);
        if self.indent.has_ended() {
            self.reply.add(Piece::Content(self.stops.flush()));
            self.ticket = None;
        }
    }

    fn take_pieces(&mut self, pieces: Vec<Piece>) {
        for piece in pieces {
            if self.ticket.is_none() {
                return;
            }
            let ends_turn = self.single_call && piece == Piece::CallEnd;
            if let Piece::Content(text) = piece {
                self.reply.add(Piece::Content(self.stops.push(&text)));
            } else {
                self.reply.add(Piece::Content(self.stops.flush()));
                self.reply.add(piece);
            }
            if ends_turn || self.stops.matched().is_some() {
                self.ticket = None;
            }
        }
    }

    fn take_finish(&mut self, finish: Finish) -> Result<(), RequestError> {
        if !self.resumed {
            (self.reply.usage.cached_tokens, self.finish) = (finish.cached_tokens, Some(finish));
        }
        let by_end_token = matches!(finish.reason, FinishReason::Stop(_));
        if self.ticket.is_some() {
            match finish.reason {
                FinishReason::Stop(token) if self.model.tokenizer.end_tokens.contains(&token) && self.resume()? => {
                    return Ok(());
                }
                FinishReason::Stop(_) => self.reply.usage.completion_tokens += 1,
                FinishReason::Cancelled => return Err(RequestError::internal("the engine cancelled the request")),
                FinishReason::Length => {}
            }
            self.flush(by_end_token);
        }
        let cut = !by_end_token || self.parser.as_ref().is_some_and(Parser::cut_call);
        let below_limit = self.settings.max_tokens.is_none_or(|limit| self.reply.usage.completion_tokens < limit);
        self.reply.ending = match self.stops.matched() {
            _ if self.ticket.is_some() && !by_end_token && below_limit => Ending::ContextFull,
            _ if self.ticket.is_some() && cut || self.is_out_of_time => Ending::Length,
            _ if self.reply.has_calls() => Ending::Calls,
            Some(stop) => Ending::StopString(stop.into()),
            None => Ending::EndOfTurn,
        };
        self.reply.close();
        self.finished = true;
        Ok(())
    }

    /// An end token inside the reasoning would leave an empty turn. Once, the reasoning is closed in its place.
    fn resume(&mut self) -> Result<bool, RequestError> {
        let unanswered = self.parser.as_ref().is_some_and(|parser| parser.is_reasoning() && !parser.is_trying_call());
        let Some(tags) = self.model.format.reasoning.as_ref().filter(|_| unanswered && !self.resumed) else {
            return Ok(false);
        };
        let closing = self.model.tokenizer.encode(&tags.close, false).map_err(RequestError::internal)?;
        let mut request =
            engine_request(&self.model, &self.settings, [&self.tokens[..], &closing].concat(), &self.images);
        request.max_tokens = request.max_tokens.saturating_sub(self.reply.usage.completion_tokens + closing.len());
        if request.max_tokens == 0 || request.prompt.len() >= self.engine.limits().context_tokens {
            return Ok(false);
        }
        let (ticket, events) = submit(&self.engine, request)?;
        (self.ticket, self.events, self.resumed) = (Some(ticket), events, true);
        closing.into_iter().for_each(|token| self.take_token(token, None));
        Ok(true)
    }
}

/// The engine gives its stop tokens no score. A client that scores a prompt drops the last score, as that of the one
/// token that it had to ask for, so there the generation stops by itself.
fn scores_stop_tokens(settings: &Settings) -> bool {
    settings.echo && settings.logprobs.is_some()
}

fn stop_tokens(model: &TextModel, settings: &Settings) -> Vec<u32> {
    let end_tokens = if settings.ignore_eos { &[][..] } else { &model.tokenizer.end_tokens };
    [end_tokens, &settings.stop_tokens].concat()
}

pub(crate) fn engine_request(
    model: &TextModel,
    settings: &Settings,
    prompt: Vec<u32>,
    images: &[PlacedImage],
) -> Request {
    let asked = settings.sampling.or(model.sampling);
    Request {
        sampling: SamplingParams {
            temperature: asked.temperature.unwrap_or(1.0),
            top_k: asked.top_k.unwrap_or(0),
            top_p: asked.top_p.unwrap_or(1.0),
            min_p: asked.min_p.unwrap_or(0.0),
            seed: settings.seed.unwrap_or(0),
        },
        penalties: Penalties {
            presence: asked.presence_penalty.unwrap_or(0.0),
            frequency: asked.frequency_penalty.unwrap_or(0.0),
            repetition: asked.repetition_penalty.unwrap_or(1.0),
        },
        valid_tokens: model.tokenizer.size(),
        logit_bias: settings.logit_bias.clone(),
        stop_tokens: if scores_stop_tokens(settings) { Vec::new() } else { stop_tokens(model, settings) },
        logprobs: settings.logprobs,
        prompt_logprobs: settings.echo && settings.logprobs.is_some(),
        images: images.into(),
        reuse_prefix: !settings.skips_cache,
        cache_salt: settings.cache_salt.clone(),
        ..Request::new(prompt, settings.max_tokens.unwrap_or(usize::MAX).min(u32::MAX as usize))
    }
}

fn submit(engine: &Engine, request: Request) -> Result<(Ticket, UnboundedReceiver<Event>), RequestError> {
    // The engine must never wait for a slow client. The context bounds how many events can pile up.
    let (sender, events) = unbounded_channel();
    let max_tokens = request.max_tokens;
    let ticket = engine.submit(request, Box::new(move |event| sender.send(event).is_ok()));
    Ok((ticket.map_err(|error| refusal(error, max_tokens))?, events))
}

pub(crate) fn refusal(error: SubmitError, max_tokens: usize) -> RequestError {
    match error {
        SubmitError::Invalid(cause) => RequestError::invalid(cause),
        SubmitError::ContextOverflow { prompt_tokens, context_tokens } => {
            RequestError::too_long(prompt_tokens, context_tokens.saturating_sub(max_tokens.min(1)))
        }
        busy => RequestError::unavailable(busy.to_string()),
    }
}
