//! OpenAI's `/v1/completions`, and the envelope that chat completions share with it.

use serde_json::{Value, json};
use sinter_chat::{
    Ending, Fields, Infill, Input, Job, Kind, Reply, RequestError, Score, Update, Usage, ids, token_ids,
};

use super::parameters::{MAX_ALTERNATIVES, read_samples, read_settings, refuse};
use super::{Events, Exchange, Served, Writer, raw_list, with_raw_field, write_data};

const OBJECT: &str = "text_completion";
/// This API's own default, which its clients count on.
const DEFAULT_MAX_TOKENS: usize = 16;
const MAX_CHOICES: usize = 2048;
const MAX_SUFFIX_BYTES: usize = 8 << 20;

pub fn read(fields: &Fields, served: &Served) -> Result<Exchange, RequestError> {
    let mut settings = read_settings(fields)?;
    refuse(fields, "tools", &["[]"])?;
    refuse(fields, "previous_response_id", &[])?;
    if fields.get("max_tokens").is_none() && fields.get("n_predict").is_none() {
        settings.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    }
    settings.logprobs = fields.count("logprobs", 0..=MAX_ALTERNATIVES)?;
    settings.echo = fields.flag("echo")?.unwrap_or(false);
    let mut job = Job { inputs: read_prompts(fields)?, samples: read_samples(fields)?, settings };
    if job.inputs.len() * job.samples > MAX_CHOICES {
        return Err(fields.error("prompt", format!("and `n` ask for over the limit of {MAX_CHOICES} choices")));
    }
    if let Some(suffix) = fields.text("suffix")?.filter(|suffix| !suffix.is_empty()) {
        if suffix.len() * job.inputs.len() > MAX_SUFFIX_BYTES {
            let problem = format!("is over the limit of {} MiB, counted once for each prompt", MAX_SUFFIX_BYTES >> 20);
            return Err(fields.error("suffix", problem));
        }
        let gap = |input| match input {
            Input::Text { text, .. } if !job.settings.echo => {
                Ok(Input::Infill(Infill { prefix: text, suffix: suffix.into(), ..Infill::default() }))
            }
            _ => Err(fields.error("suffix", "needs a `prompt` of text, and no `echo`")),
        };
        job.inputs = job.inputs.into_iter().map(gap).collect::<Result<_, _>>()?;
    }
    let writer = Box::new(CompletionWriter(Envelope::new("cmpl-", fields, served, &job)?));
    Ok(Exchange { job, stream: fields.flag("stream")?.unwrap_or(false), writer })
}

/// At least one prompt.
pub fn read_prompts(fields: &Fields) -> Result<Vec<Input>, RequestError> {
    let given = fields.get("prompt").ok_or_else(|| fields.missing("prompt"))?;
    let prompts = match given.as_array().map(Vec::as_slice) {
        Some(several @ [Value::String(_) | Value::Array(_), ..]) => several,
        _ => std::slice::from_ref(given),
    };
    if prompts.len() > MAX_CHOICES {
        return Err(fields.error("prompt", format!("holds over the limit of {MAX_CHOICES} prompts")));
    }
    let add_special_tokens = fields.flag("add_special_tokens")?.unwrap_or(true);
    let read = |prompt: &Value| {
        let text = prompt.as_str().map(|text| Input::Text { text: text.into(), add_special_tokens });
        text.or_else(|| token_ids(prompt).map(Input::Tokens))
    };
    let inputs: Option<_> = prompts.iter().map(read).collect();
    inputs.ok_or_else(|| fields.error("prompt", "must be a string or a list of token ids, or a list of those"))
}

pub fn finish_reason(reply: &Reply) -> &'static str {
    match reply.ending {
        Ending::EndOfTurn | Ending::StopString(_) => "stop",
        Ending::Calls => "tool_calls",
        Ending::Length | Ending::ContextFull => "length",
    }
}

/// JSON has no minus infinity, and this API writes -9999 for it.
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

pub struct Envelope {
    pub served: Served,
    id: String,
    created: u64,
    stream_usage: bool,
    samples: usize,
    /// For each choice. Empty if the request wants no scores.
    scores_sent: Vec<usize>,
}

impl Envelope {
    pub fn new(id_prefix: &str, fields: &Fields, served: &Served, job: &Job) -> Result<Self, RequestError> {
        let stream_usage = fields.object("stream_options")?.map(|options| options.flag("include_usage")).transpose()?;
        Ok(Envelope {
            served: served.clone(),
            id: ids::unique(id_prefix),
            created: ids::unix_seconds(),
            stream_usage: stream_usage == Some(Some(true)),
            samples: job.samples,
            scores_sent: vec![0; job.settings.logprobs.map_or(0, |_| job.inputs.len() * job.samples)],
        })
    }

    pub fn unsent_scores<'a>(&mut self, reply: &'a Reply) -> Option<&'a [Score]> {
        Some(&reply.scores[std::mem::replace(self.scores_sent.get_mut(reply.choice)?, reply.scores.len())..])
    }

    /// Each choice is JSON text. The usage is that of `counted`, where a prompt counts once for all its samples.
    pub fn wrap(&self, object: &str, choices: impl IntoIterator<Item = String>, counted: &[Reply]) -> String {
        let mut wrapped = json!({"id": self.id, "object": object, "created": self.created, "model": self.served.name});
        if !counted.is_empty() {
            let sum = |step, count: fn(&Usage) -> usize| {
                counted.iter().step_by(step).map(|reply| count(&reply.usage)).sum::<usize>()
            };
            let prompt = sum(self.samples, |usage| usage.prompt_tokens);
            let completion = sum(1, |usage| usage.completion_tokens);
            wrapped["usage"] = json!({
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": {"cached_tokens": sum(self.samples, |usage| usage.cached_tokens)},
                "completion_tokens_details": {"reasoning_tokens": sum(1, |usage| usage.reasoning_tokens)},
            });
        }
        with_raw_field(wrapped, "choices", &raw_list(choices))
    }

    pub fn close_stream(&self, object: &str, replies: &[Reply], out: &mut Events) {
        if self.stream_usage {
            write_data(self.wrap(object, None, replies), out);
        }
        write_data("[DONE]", out);
    }
}

struct CompletionWriter(Envelope);

impl CompletionWriter {
    /// Spellings are keys, so tokens that are no whole text must still differ.
    fn spelling(&self, token: u32) -> String {
        let bytes = self.0.served.model.tokenizer.bytes(token);
        match std::str::from_utf8(bytes) {
            Ok("") => format!("token_id:{token}"),
            Ok(text) => text.into(),
            Err(_) => bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
        }
    }

    /// The likeliest tokens, and the chosen one even if it is not among them.
    fn alternatives(&self, score: &Score) -> Value {
        let Some(logprobs) = &score.logprobs else { return Value::Null };
        let entries = logprobs.top.iter().copied().chain([(score.token, logprobs.chosen)]);
        entries.map(|(token, logprob)| (self.spelling(token), finite(logprob))).collect()
    }

    fn choice(&mut self, reply: &Reply, text: &str, finish: Option<&str>) -> String {
        let logprobs = self.0.unsent_scores(reply).map(|scores| {
            let column = |cell: &dyn Fn(&Score) -> Value| scores.iter().map(cell).collect::<Value>();
            let columns = json!({
                "tokens": column(&|score| self.spelling(score.token).into()),
                "token_logprobs": column(&|score| score.logprobs.as_ref().map(|found| finite(found.chosen)).into()),
                "text_offset": column(&|score| score.offset.into()),
            });
            with_raw_field(columns, "top_logprobs", &raw_list(scores.iter().map(|score| self.alternatives(score))))
        });
        with_raw_field(
            json!({"index": reply.choice, "text": text, "finish_reason": finish}),
            "logprobs",
            logprobs.as_deref().unwrap_or("null"),
        )
    }
}

impl Writer for CompletionWriter {
    fn whole(&mut self, replies: &[Reply]) -> String {
        let choice = |reply: &Reply| self.choice(reply, &reply.joined(&Kind::Text), Some(finish_reason(reply)));
        let choices = Vec::from_iter(replies.iter().map(choice));
        self.0.wrap(OBJECT, choices, replies)
    }

    fn update(&mut self, reply: &Reply, update: &Update, out: &mut Events) {
        if let Update::Delta(_, text) = update {
            let choice = self.choice(reply, text, None);
            write_data(self.0.wrap(OBJECT, Some(choice), &[]), out);
        }
    }

    fn end(&mut self, reply: &Reply, out: &mut Events) {
        let choice = self.choice(reply, "", Some(finish_reason(reply)));
        write_data(self.0.wrap(OBJECT, Some(choice), &[]), out);
    }

    fn close(&mut self, replies: &[Reply], out: &mut Events) {
        self.0.close_stream(OBJECT, replies, out);
    }
}
