//! A job that has been checked, tokenised and compiled. Its choices start one by one, as the engine has room.

use std::sync::Arc;
use std::time::Instant;

use sinter_engine::Engine;

use crate::constraint::{Demand, ReasoningRule, TurnConstraint};
use crate::conversation::{Conversation, ToolChoice};
use crate::error::RequestError;
use crate::generation::{Generation, Reading, engine_request, refusal};
use crate::ids;
use crate::job::{Cancellation, Input, Job, OutputFormat, Settings};
use crate::model::TextModel;
use crate::output::{Parser, Tools};
use crate::prompt::{Handover, Prompt};

/// The engine takes only finite biases. No logit survives this one.
const FORBIDDING_BIAS: f32 = -1e30;
/// The limit on the prompts of several choices together, since their tokens and their scores are all held at once.
const MAX_BATCH_TOKENS: usize = 1 << 20;

pub struct Batch {
    model: Arc<TextModel>,
    engine: Engine,
    settings: Settings,
    arrived: Instant,
    /// Each with the client's own text, if that is to be echoed.
    prompts: Vec<(Prompt, Option<String>)>,
    samples: usize,
    constraint: Option<TurnConstraint>,
    /// `None` for plain completions.
    turn: Option<Turn>,
}

/// What a conversation says about its reply.
struct Turn {
    tools: Option<Arc<Tools>>,
    /// The tokens that open a call, if calls are allowed.
    openers: Vec<u32>,
    single_call: bool,
    is_verbatim: bool,
}

impl Batch {
    /// Renders and tokenises, which can take a while. Whatever is wrong with the job is reported here.
    pub fn prepare(
        model: &Arc<TextModel>,
        engine: &Engine,
        job: Job,
        cancellation: &Cancellation,
    ) -> Result<Batch, RequestError> {
        let arrived = Instant::now();
        let mut prompts = read_prompts(model, engine, &job, cancellation)?;
        let Job { inputs, samples, mut settings } = job;
        let conversation = if let [Input::Chat(conversation)] = &inputs[..] { Some(conversation) } else { None };
        if let Some(Input::Infill(_)) = inputs.first() {
            settings.stop_tokens.extend(model.prompter.infill_end_tokens());
        }
        let mut openers = opening_tokens(model);
        let has_opening_token = !openers.is_empty() || model.format.calls.is_bare();
        let offering = conversation.filter(|chat| !chat.tools.is_empty());
        let calling = offering.filter(|chat| chat.tool_choice != ToolChoice::None);
        if calling.is_none() {
            settings
                .logit_bias
                .extend(openers.drain(..).filter(|_| offering.is_some()).map(|id| (id, FORBIDDING_BIAS)));
        } else if !matches!(settings.format, None | Some(OutputFormat::Json(_))) {
            let problem = "cannot be called under a regex, a choice or a grammar; set `tool_choice` to none";
            return Err(RequestError::parameter("tools", problem));
        }

        let first = prompts.first_mut().ok_or_else(|| RequestError::invalid("the request has no prompt"))?;
        let needs_ban = offering.is_some() && calling.is_none() && !has_opening_token;
        let demand = Demand::of(&model.format, calling, settings.format.as_ref())
            .or_else(|| needs_ban.then(|| Demand::without_calls(&model.format)));
        if settings.ignore_eos && demand.as_ref().is_some_and(Demand::is_mandatory) {
            return Err(RequestError::parameter(
                "ignore_eos",
                "would let the reply run on past its constraint; leave it out",
            ));
        }
        let room = engine.limits().context_tokens.saturating_sub(first.tokens.len());
        let room = settings.max_tokens.map_or(room, |limit| limit.min(room));
        let constraint = constraint(model, conversation, demand.as_ref(), &first.handover, room, cancellation)?;
        let turn = conversation.map(|chat| {
            first.branch_points = model.prompter.branch_points(chat, &first.tokens);
            let tools = |chat: &Conversation| demand.as_ref().map_or_else(|| Tools::new(&chat.tools), Demand::tools);
            Turn {
                tools: calling.map(tools).map(Arc::new),
                openers,
                single_call: chat.single_call || model.format.calls.single,
                is_verbatim: demand.as_ref().is_some_and(Demand::is_verbatim),
            }
        });
        let echoed = |input| if let Input::Text { text, .. } = input { settings.echo.then_some(text) } else { None };
        let prompts = prompts.into_iter().zip(inputs.into_iter().map(echoed)).collect();
        Ok(Batch {
            model: model.clone(),
            engine: engine.clone(),
            settings,
            arrived,
            prompts,
            samples,
            constraint,
            turn,
        })
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.samples
    }

    /// The first choice that has the same prompt as this one.
    pub fn first_sample(&self, choice: usize) -> usize {
        choice - choice % self.samples
    }

    /// Each prompt as the model sees it, with its control tokens spelled out.
    pub fn rendered_prompts(&self) -> impl Iterator<Item = String> {
        self.prompts.iter().map(|(prompt, _)| self.model.tokenizer.decode(&prompt.tokens).unwrap_or_default())
    }

    /// Fails only if the engine is full or has stopped.
    pub fn start(&self, choice: usize) -> Result<Generation, RequestError> {
        let ((prompt, text), sample) = (&self.prompts[choice / self.samples], choice % self.samples);
        let seed = self.settings.seed.map_or_else(ids::random, |seed| seed.wrapping_add(sample as u64));
        let settings = Settings { seed: Some(seed), ..self.settings.clone() };
        let mut request = engine_request(&self.model, &settings, prompt.tokens.clone(), &prompt.images);
        request.constraint = self.constraint.clone().map(|constraint| Box::new(constraint) as _);
        request.snapshot_at = prompt.branch_points.clone();
        if self.samples > 1 && self.turn.is_none() {
            request.snapshot_at.push(prompt.tokens.len() - 1);
        }
        let reading = self.turn.as_ref().map(|turn| {
            request.snapshot_after = turn.openers.clone();
            let mut parser = Parser::new(self.model.format.clone(), prompt.handover.reasoning, turn.tools.clone());
            parser.is_verbatim = turn.is_verbatim;
            // The constraint may itself spell the reasoning's tags.
            if turn.is_verbatim && !prompt.handover.reasoning && !prompt.handover.may_reason {
                parser = parser.for_content();
            }
            Reading {
                parser,
                single_call: turn.single_call,
                prefill: [prompt.handover.markup.as_str(), &prompt.handover.prefill].concat(),
            }
        });
        let mut generation = Generation::start(&self.model, &self.engine, settings, request, reading)?;
        (generation.reply.choice, generation.started) = (choice, self.arrived);
        if self.settings.echo {
            generation.echo(text.as_deref());
        }
        Ok(generation)
    }
}

/// The tokens that start a call and nothing else.
fn opening_tokens(model: &TextModel) -> Vec<u32> {
    let format = &model.format;
    let is_shared = format.content.is_some() || format.calls.leading;
    format.calls.open.iter().filter(|_| !is_shared).filter_map(|tag| model.tokenizer.first_of_tag(tag)).collect()
}

/// The prompt of each input, if the engine would take them all.
fn read_prompts(
    model: &TextModel,
    engine: &Engine,
    job: &Job,
    cancellation: &Cancellation,
) -> Result<Vec<Prompt>, RequestError> {
    let (limits, mut prompts, mut held_tokens) = (engine.limits(), Vec::new(), 0);
    let copies = if job.settings.echo { job.samples } else { 1 };
    for (at, input) in job.inputs.iter().enumerate() {
        cancellation.check().map_err(RequestError::invalid)?;
        let checked = model.prompter.prompt(input, Some(limits.context_tokens)).and_then(|prompt| {
            let request = engine_request(model, &job.settings, prompt.tokens.clone(), &[]);
            let valid = request.validate(limits.vocabulary, limits.context_tokens);
            valid.map(|()| prompt).map_err(|error| refusal(error, request.max_tokens))
        });
        let prompt = checked.map_err(|error| match job.inputs.len() {
            1 => error,
            _ => RequestError { message: format!("`prompt[{at}]`: {}", error.message), ..error },
        })?;
        held_tokens += prompt.tokens.len() * copies;
        if held_tokens > MAX_BATCH_TOKENS && job.inputs.len() * copies > 1 {
            let problem = format!("has over the limit of {MAX_BATCH_TOKENS} tokens in all; send smaller batches");
            return Err(RequestError::parameter("prompt", problem));
        }
        prompts.push(prompt);
    }
    Ok(prompts)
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
    let what = demand.map_or("schema", Demand::noun);
    let unenforceable = |cause| RequestError::invalid(format!("the request's {what} cannot be enforced: {cause}"));
    let compile = |demand: &Demand| model.compiler()?.compile(demand, &model.tokenizer, cancellation);
    let mut matcher = demand.map(compile).transpose().map_err(unenforceable)?;
    if let Some(matcher) = matcher.as_mut().filter(|_| !handover.reasoning && !handover.prefill.is_empty()) {
        let misfit =
            format!("ends with an assistant message that the request's {what} or `tool_choice` does not allow");
        let mut tokens = model.tokenizer.encode(&handover.markup, false).map_err(RequestError::internal)?;
        tokens.extend(model.compiler().map_err(unenforceable)?.spell(&handover.prefill));
        matcher.consume_tokens(&tokens).map_err(|_| RequestError::parameter("messages", misfit))?;
    }
    let is_verbatim = demand.is_some_and(Demand::is_verbatim);
    let reasoning =
        tags.map(|tags| ReasoningRule { tags: tags.clone(), is_open: handover.reasoning, budget, is_verbatim });
    TurnConstraint::new(model.tokenizer.clone(), reasoning, matcher).map(Some).map_err(RequestError::internal)
}
