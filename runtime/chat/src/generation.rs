//! Runs one job on the engine and reads its tokens into a reply. Dropping a generation cancels it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sinter_engine::{
    Engine, Event, Finish, FinishReason, Logprobs, Penalties, PlacedImage, Request, SamplingParams, SubmitError, Ticket,
};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::constraint::{Demand, ReasoningRule, TurnConstraint};
use crate::conversation::{Conversation, ToolChoice};
use crate::error::{RequestError, catch_panic};
use crate::ids;
use crate::job::{Cancellation, Input, Job, Settings};
use crate::model::TextModel;
use crate::output::{Parser, Piece, StopFilter, Tools, Utf8Stream};
use crate::prompt::Handover;
use crate::reply::{Ending, Reply, Score};

/// The engine takes only finite biases. No logit survives this one.
const FORBIDDING_BIAS: f32 = -1e30;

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
    single_call: bool,
    /// The next token starts a text, and so a space at its start is not printed.
    strips_space: bool,
    /// The model ended its turn inside the reasoning, and was made to go on.
    resumed: bool,
}

impl Generation {
    /// Renders and tokenises, which can take a while. Whatever is wrong with the job is reported here.
    pub fn start(
        model: &Arc<TextModel>,
        engine: &Engine,
        job: Job,
        cancellation: &Cancellation,
    ) -> Result<Generation, RequestError> {
        let started = Instant::now();
        let (Job { input, mut settings }, context_tokens) = (job, engine.limits().context_tokens);
        let prompt = model.prompter.prompt(&input, Some(context_tokens))?;
        settings.seed.get_or_insert_with(ids::random);
        let conversation = if let Input::Chat(conversation) = &input { Some(conversation) } else { None };
        let openers = Vec::from_iter(model.format.calls.open.iter().filter_map(|tag| model.tokenizer.id(tag)));
        let offering = conversation.filter(|chat| !chat.tools.is_empty());
        let calling = offering.filter(|chat| chat.tool_choice != ToolChoice::None);
        if offering.is_some() && calling.is_none() {
            settings.logit_bias.extend(openers.iter().map(|&token| (token, FORBIDDING_BIAS)));
        }

        let mut request = engine_request(model, &settings, prompt.tokens.clone(), &prompt.images);
        let demand = Demand::of(&model.format.calls, calling, settings.format.as_ref());
        let room = request.max_tokens.min(context_tokens.saturating_sub(prompt.tokens.len()));
        let constraint = constraint(model, conversation, demand.as_ref(), &prompt.handover, room, cancellation)?;
        request.constraint = constraint.map(|constraint| Box::new(constraint) as _);
        request.snapshot_at =
            conversation.map_or(Vec::new(), |chat| model.prompter.branch_points(chat, &prompt.tokens));
        request.snapshot_after = if calling.is_some() { openers } else { Vec::new() };
        let tools =
            calling.map(|chat| Arc::new(demand.map_or_else(|| Tools::new(&chat.tools), |demand| demand.tools())));
        let parser = conversation.map(|_| Parser::new(model.format.clone(), prompt.handover.reasoning, tools));
        let single_call = conversation.is_some_and(|chat| chat.single_call) || model.format.calls.single;
        let prefill = prompt.handover.prefill;
        let starts_text = conversation.is_some() && prefill.is_empty();

        let (ticket, events) = submit(engine, request)?;
        let mut generation = Generation {
            reply: Reply::default(),
            finished: false,
            started,
            first_token: None,
            finish: None,
            model: model.clone(),
            engine: engine.clone(),
            stops: StopFilter::new(settings.stop_strings.clone()),
            settings,
            tokens: prompt.tokens,
            images: prompt.images,
            ticket: Some(ticket),
            events,
            text: Utf8Stream::default(),
            printed_characters: 0,
            parser,
            single_call,
            strips_space: starts_text && model.tokenizer.strips_first_space,
            resumed: false,
        };
        generation.reply.usage.prompt_tokens = generation.tokens.len();
        if let Some(parser) = generation.parser.as_mut().filter(|_| !prefill.is_empty()) {
            let mut pieces = Vec::new();
            parser.prefill(&prefill, &mut pieces);
            generation.take_pieces(pieces);
        }
        if generation.settings.echo {
            generation.echo(input);
        }
        Ok(generation)
    }

    /// Waits for the engine's next event and adds it to the reply. Abandoning the wait loses nothing.
    pub async fn advance(&mut self) -> Result<(), RequestError> {
        let event = self.events.recv().await;
        catch_panic(|| self.take_event(event))
    }

    fn echo(&mut self, input: Input) {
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
        self.reply.add(Piece::Content(if let Input::Text { text, .. } = input { text } else { printed }));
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
        self.first_token.get_or_insert_with(|| self.started.elapsed());
        self.tokens.push(token);
        self.reply.usage.completion_tokens += 1;
        self.reply.usage.reasoning_tokens += usize::from(self.parser.as_ref().is_some_and(Parser::is_reasoning));
        if logprobs.is_some() {
            self.reply.scores.push(Score { token, logprobs, offset: self.printed_characters });
        }
        let model = self.model.clone();
        let mut bytes = model.tokenizer.bytes(token);
        if std::mem::take(&mut self.strips_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let parsed = self.parser.as_ref().is_some_and(|parser| parser.reads_tag(bytes));
        if parsed || !self.model.tokenizer.is_special(token) {
            let text = self.text.push(bytes);
            self.printed_characters += text.chars().count();
            self.take_text(text);
        } else if let Some(spelling) = str::from_utf8(bytes).ok().filter(|spelling| self.stops.mentions(spelling)) {
            self.take_control(spelling);
        }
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
            None => pieces.push(Piece::Content(text)),
        }
        self.take_pieces(pieces);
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
            let rest = self.text.finish();
            self.take_text(rest);
            let mut pieces = Vec::new();
            if let Some(parser) = &mut self.parser {
                parser.finish(by_end_token, &mut pieces);
            }
            self.take_pieces(pieces);
            self.reply.add(Piece::Content(self.stops.flush()));
        }
        let cut = !by_end_token || self.parser.as_ref().is_some_and(Parser::cut_call);
        let below_limit = self.settings.max_tokens.is_none_or(|limit| self.reply.usage.completion_tokens < limit);
        self.reply.ending = match self.stops.matched() {
            _ if self.ticket.is_some() && !by_end_token && below_limit => Ending::ContextFull,
            _ if self.ticket.is_some() && cut => Ending::Length,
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

/// What the engine has to enforce, if anything. `room` is the most tokens that the reply can have.
fn constraint(
    model: &TextModel,
    conversation: Option<&Conversation>,
    demand: Option<&Demand>,
    handover: &Handover,
    room: usize,
    cancellation: &Cancellation,
) -> Result<Option<TurnConstraint>, RequestError> {
    let mut budget =
        if handover.thinking_is_off { Some(0) } else { conversation.and_then(|chat| chat.thinking_budget) };
    // A call or a JSON value that the request demands must not be crowded out by the reasoning.
    if demand.is_some_and(Demand::is_mandatory) && budget.is_none_or(|budget| budget >= room) {
        budget = Some(room / 2);
    }
    let tags = model.format.reasoning.as_ref().filter(|_| handover.reasoning || handover.may_reason);
    if demand.is_none() && (budget.is_none() || tags.is_none()) {
        return Ok(None);
    }
    let unenforceable = |cause| RequestError::invalid(format!("the request's schema cannot be enforced: {cause}"));
    let compile = |demand: &Demand| model.compiler()?.compile(demand, &model.tokenizer, cancellation);
    let mut matcher = demand.map(compile).transpose().map_err(unenforceable)?;
    if let Some(matcher) = matcher.as_mut().filter(|_| !handover.reasoning && !handover.prefill.is_empty()) {
        let misfit = "ends with an assistant message that the request's schema or `tool_choice` does not allow";
        let tokens = model.compiler().map_err(unenforceable)?.spell(&handover.prefill);
        matcher.consume_tokens(&tokens).map_err(|_| RequestError::parameter("messages", misfit))?;
    }
    let reasoning = tags.map(|tags| ReasoningRule { tags: tags.clone(), is_open: handover.reasoning, budget });
    TurnConstraint::new(model.tokenizer.clone(), reasoning, matcher).map(Some).map_err(RequestError::internal)
}

fn engine_request(model: &TextModel, settings: &Settings, prompt: Vec<u32>, images: &[PlacedImage]) -> Request {
    let (asked, default) = (settings.sampling, model.sampling);
    let end_tokens = if settings.ignore_eos { &[][..] } else { &model.tokenizer.end_tokens };
    Request {
        sampling: SamplingParams {
            temperature: asked.temperature.or(default.temperature).unwrap_or(1.0),
            top_k: asked.top_k.or(default.top_k).unwrap_or(0),
            top_p: asked.top_p.or(default.top_p).unwrap_or(1.0),
            min_p: asked.min_p.or(default.min_p).unwrap_or(0.0),
            seed: settings.seed.unwrap_or(0),
        },
        penalties: Penalties {
            presence: asked.presence_penalty.or(default.presence_penalty).unwrap_or(0.0),
            frequency: asked.frequency_penalty.or(default.frequency_penalty).unwrap_or(0.0),
            repetition: asked.repetition_penalty.or(default.repetition_penalty).unwrap_or(1.0),
        },
        valid_tokens: model.tokenizer.size(),
        logit_bias: settings.logit_bias.clone(),
        stop_tokens: [end_tokens, &settings.stop_tokens].concat(),
        logprobs: settings.logprobs,
        prompt_logprobs: settings.echo && settings.logprobs.is_some(),
        images: images.into(),
        reuse_prefix: true,
        ..Request::new(prompt, settings.max_tokens.unwrap_or(usize::MAX).min(u32::MAX as usize))
    }
}

fn submit(engine: &Engine, request: Request) -> Result<(Ticket, UnboundedReceiver<Event>), RequestError> {
    // The engine must never wait for a slow client. The context bounds how many events can pile up.
    let (sender, events) = unbounded_channel();
    let room_for_output = request.max_tokens.min(1);
    match engine.submit(request, Box::new(move |event| sender.send(event).is_ok())) {
        Ok(ticket) => Ok((ticket, events)),
        Err(SubmitError::Invalid(cause)) => Err(RequestError::invalid(cause)),
        Err(SubmitError::ContextOverflow { prompt_tokens, context_tokens }) => {
            Err(RequestError::too_long(prompt_tokens, context_tokens.saturating_sub(room_for_output)))
        }
        Err(busy) => Err(RequestError::unavailable(busy.to_string())),
    }
}
