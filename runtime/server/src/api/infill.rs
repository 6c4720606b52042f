//! `/infill`, the route on which editors' plug-ins ask for fill-in-the-middle.

use std::time::Duration;

use serde_json::{Value, json};
use sinter_chat::{Ending, Fields, Infill, Input, Job, Kind, Reply, RequestError, Update};

use super::parameters::{read_samples, read_settings, refuse};
use super::{Events, Exchange, Served, Writer, write_data};

pub fn read(fields: &Fields, served: &Served) -> Result<Exchange, RequestError> {
    let mut settings = read_settings(fields)?;
    refuse(fields, "logprobs", &["false"])?;
    refuse(fields, "suffix", &["\"\""])?;
    settings.min_indent = fields.count("n_indent", 0..=usize::MAX)?.unwrap_or(0);
    let limit_ms = fields.read("t_max_predict_ms", "a whole number", Value::as_i64)?.filter(|limit| *limit > 0);
    settings.time_limit = limit_ms.map(|limit| Duration::from_millis(limit.unsigned_abs()));
    let file = |file: &Fields| Ok((file.text("filename")?.unwrap_or("").into(), file.required_text("text")?.into()));
    let gap = Infill {
        prefix: fields.required_text("input_prefix")?.into(),
        suffix: fields.required_text("input_suffix")?.into(),
        begun: fields.text("prompt")?.unwrap_or_default().into(),
        files: fields.objects("input_extra")?.iter().map(file).collect::<Result<_, RequestError>>()?,
    };
    Ok(Exchange {
        job: Job { samples: read_samples(fields)?, ..Job::new(Input::Infill(gap), settings) },
        stream: fields.flag("stream")?.unwrap_or(false),
        writer: Box::new(InfillWriter { model: served.name.clone() }),
    })
}

struct InfillWriter {
    model: String,
}

impl InfillWriter {
    fn finished(&self, reply: &Reply, content: &str) -> Value {
        let (stop_type, word) = match &reply.ending {
            Ending::StopString(word) => ("word", word.as_str()),
            ending => (if ending.is_cut_off() { "limit" } else { "eos" }, ""),
        };
        json!({
            "index": reply.choice,
            "content": content,
            "model": self.model,
            "stop": true,
            "stop_type": stop_type,
            "stopping_word": word,
            "truncated": false,
            "tokens_evaluated": reply.usage.prompt_tokens,
            "tokens_cached": reply.usage.cached_tokens,
            "tokens_predicted": reply.usage.completion_tokens,
        })
    }
}

impl Writer for InfillWriter {
    fn whole(&mut self, replies: &[Reply]) -> String {
        let whole = |reply: &Reply| self.finished(reply, &reply.joined(&Kind::Text));
        let body = if let [only] = replies { whole(only) } else { replies.iter().map(whole).collect() };
        body.to_string()
    }

    fn update(&mut self, reply: &Reply, update: &Update, out: &mut Events) {
        if let Update::Delta(_, text) = update {
            write_data(json!({"index": reply.choice, "content": text, "stop": false}), out);
        }
    }

    fn end(&mut self, reply: &Reply, out: &mut Events) {
        write_data(self.finished(reply, ""), out);
    }
}
