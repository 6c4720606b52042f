//! The parameters that the APIs share. One that would change the output is honoured or refused, never dropped.

use serde_json::Value;
use sinter_chat::{Conversation, Effort, Fields, RequestError, Settings, read_sampling, token_ids};

use super::constraints::read_format;

pub const MAX_ALTERNATIVES: usize = 20;
const MAX_SAMPLES: usize = 128;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;

/// Parameters of these APIs and of other servers that are not implemented, each with the JSON that switches it off.
const REFUSED: &[(&str, &[&str])] = &[
    ("use_beam_search", &["false"]),
    ("length_penalty", &["1"]),
    ("functions", &["[]"]),
    ("function_call", &[]),
    ("audio", &[]),
    ("modalities", &["[\"text\"]"]),
    ("web_search_options", &[]),
    ("mcp_servers", &["[]"]),
    ("conversation", &[]),
    ("background", &["false"]),
    ("truncation", &["\"disabled\""]),
    ("truncate_prompt_tokens", &[]),
    ("prompt_embeds", &[]),
    ("prompt_logprobs", &[]),
    ("guided_whitespace_pattern", &[]),
    ("structural_tag", &[]),
    ("grammar_lazy", &["false"]),
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("min_tokens", &["0"]),
    ("typical_p", &["1"]),
    ("top_a", &["0"]),
    ("tfs_z", &["1"]),
    ("mirostat", &["0"]),
    ("dry_multiplier", &["0"]),
    ("xtc_probability", &["0"]),
    ("dynatemp_range", &["0"]),
    ("top_n_sigma", &["-1", "0"]),
    ("no_repeat_ngram_size", &["0"]),
    ("logits_processors", &["[]"]),
    ("lora", &["[]"]),
    ("mm_processor_kwargs", &["{}"]),
    ("n_probs", &["0"]),
    ("include_stop_str_in_output", &["false"]),
    ("skip_special_tokens", &["true"]),
    ("chat_template", &[]),
    ("documents", &["[]"]),
];

/// Refuses `key` unless it is absent or one of the `harmless` JSON values.
pub fn refuse(fields: &Fields, key: &str, harmless: &[&str]) -> Result<(), RequestError> {
    let Some(value) = fields.get(key) else { return Ok(()) };
    let same = |off: Value| off == *value || off.is_number() && off.as_f64() == value.as_f64();
    match harmless {
        _ if harmless.iter().any(|off| serde_json::from_str(off).is_ok_and(same)) => Ok(()),
        [] => Err(fields.error(key, "is not supported; leave it out")),
        [off, ..] => Err(fields.error(key, format!("is not supported; leave it out or send {off}"))),
    }
}

/// For the APIs that answer one conversation once.
pub fn refuse_choices(fields: &Fields) -> Result<(), RequestError> {
    [("n", "1"), ("best_of", "1"), ("suffix", "\"\"")].iter().try_for_each(|(key, off)| refuse(fields, key, &[off]))
}

/// How many choices each prompt gets.
pub fn read_samples(fields: &Fields) -> Result<usize, RequestError> {
    let samples = fields.count("n", 1..=MAX_SAMPLES)?.or(fields.count("n_cmpl", 1..=MAX_SAMPLES)?).unwrap_or(1);
    refuse(fields, "best_of", &[&samples.to_string()]).map(|()| samples)
}

/// All but `logprobs` and `echo`, whose meaning depends on the API.
pub fn read_settings(fields: &Fields) -> Result<Settings, RequestError> {
    REFUSED.iter().try_for_each(|(key, harmless)| refuse(fields, key, harmless))?;
    refuse(fields, "repeat_penalty", &["1"]).map_err(|_| {
        fields.error("repeat_penalty", "is not supported; use `repetition_penalty`, which covers the whole context")
    })?;
    // Clients of other servers send -1 for no limit, and for no seed.
    let is_none = |key: &str| fields.get(key).and_then(Value::as_f64) == Some(-1.0);
    let limit = |key| if is_none(key) { Ok(None) } else { fields.count(key, 0..=usize::MAX) };
    let seed = |value: &Value| value.as_u64().or(value.as_i64().map(i64::cast_unsigned));
    let stop_tokens = |value| token_ids(value).filter(|ids| ids.len() <= MAX_STOPS);
    Ok(Settings {
        max_tokens: limit("max_completion_tokens")?
            .or(limit("max_output_tokens")?)
            .or(limit("max_tokens")?)
            .or(limit("n_predict")?)
            .or(limit("max_new_tokens")?),
        sampling: read_sampling(fields)?,
        seed: fields.read("seed", "a whole number", seed)?.filter(|_| !is_none("seed")),
        logit_bias: read_logit_bias(fields)?,
        format: read_format(fields)?,
        stop_strings: [read_stops(fields, "stop")?, read_stops(fields, "stop_sequences")?].concat(),
        stop_tokens: (fields.read(
            "stop_token_ids",
            format!("a list of at most {MAX_STOPS} token ids"),
            stop_tokens,
        )?)
        .unwrap_or_default(),
        ignore_eos: fields.flag("ignore_eos")?.unwrap_or(false),
        skips_cache: fields.flag("cache_prompt")? == Some(false),
        cache_salt: fields.text("cache_salt")?.map(Into::into),
        ..Settings::default()
    })
}

fn read_logit_bias(fields: &Fields) -> Result<Vec<(u32, f32)>, RequestError> {
    let entry = |(token, bias): (&String, &Value)| {
        Some((token.parse().ok()?, bias.as_f64().filter(|bias| bias.abs() <= 100.0)? as f32))
    };
    let expected = "an object from token ids to numbers between -100 and 100";
    Ok(fields.read("logit_bias", expected, |value| value.as_object()?.iter().map(entry).collect())?.unwrap_or_default())
}

fn read_stops(fields: &Fields, key: &str) -> Result<Vec<String>, RequestError> {
    let stops = |value: &Value| {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let stop =
            |item: &Value| item.as_str().filter(|stop| (1..=MAX_STOP_BYTES).contains(&stop.len())).map(Into::into);
        if items.len() <= MAX_STOPS { items.iter().map(stop).collect() } else { None }
    };
    let expected = format!("a string of 1 to {MAX_STOP_BYTES} bytes, or a list of at most {MAX_STOPS} of them");
    Ok(fields.read(key, expected, stops)?.unwrap_or_default())
}

/// A conversation with no messages yet: how to think, and the template's variables. Every API's spelling is read.
pub fn read_reasoning(fields: &Fields) -> Result<Conversation, RequestError> {
    let effort =
        |fields: &Fields, key| fields.text(key)?.map(|word| Effort::named(word, &fields.path(key))).transpose();
    let mut conversation = Conversation {
        effort: effort(fields, "reasoning_effort")?,
        thinking: fields.flag("enable_thinking")?,
        thinking_budget: fields.count("thinking_token_budget", 0..=usize::MAX)?,
        variables: fields.object("chat_template_kwargs")?.map(|given| given.map.clone()).unwrap_or_default(),
        ..Conversation::default()
    };
    if let Some(reasoning) = fields.object("reasoning")? {
        conversation.effort = conversation.effort.or(effort(&reasoning, "effort")?);
        conversation.thinking = conversation.thinking.or(reasoning.flag("enabled")?);
        conversation.thinking_budget = conversation.thinking_budget.or(reasoning.count("max_tokens", 0..=usize::MAX)?);
    }
    if let Some(output) = fields.object("output_config")? {
        conversation.effort = conversation.effort.or(effort(&output, "effort")?);
    }
    if let Some(thinking) = fields.object("thinking")? {
        conversation.thinking = conversation.thinking.or(Some(match thinking.required_text("type")? {
            "enabled" | "adaptive" | "between_tools" => true,
            "disabled" => false,
            other => return Err(thinking.unexpected("type", other, "enabled, adaptive, between_tools or disabled")),
        }));
        conversation.thinking_budget =
            conversation.thinking_budget.or(thinking.count("budget_tokens", 0..=usize::MAX)?);
    }
    Ok(conversation)
}
