//! Requests that need only the tokenizer.

use serde_json::{Value, json};
use sinter_chat::{Fields, Input, RequestError, TextModel, token_ids};

use super::{chat_completions, completions, messages};

/// Takes a completion's `prompt` or a chat completion's `messages`.
pub fn tokenize(fields: &Fields, model: &TextModel) -> Result<Value, RequestError> {
    let inputs = match fields.get("messages") {
        Some(_) => vec![Input::Chat(chat_completions::read_conversation(fields)?)],
        None => completions::read_prompts(fields)?,
    };
    let [input] = &inputs[..] else {
        return Err(fields.error("prompt", "holds several prompts; send each in a request of its own"));
    };
    let tokens = model.tokenize(input)?;
    Ok(json!({"count": tokens.len(), "tokens": tokens}))
}

pub fn detokenize(fields: &Fields, model: &TextModel) -> Result<Value, RequestError> {
    let tokens = fields.read("tokens", "a list of token ids", token_ids)?.ok_or_else(|| fields.missing("tokens"))?;
    let size = model.tokenizer.size();
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= size) {
        return Err(fields.error("tokens", format!("has token {token}; the vocabulary has {size}")));
    }
    Ok(json!({"prompt": model.tokenizer.decode(&tokens).map_err(RequestError::invalid)?}))
}

pub fn count_message_tokens(fields: &Fields, model: &TextModel) -> Result<Value, RequestError> {
    let tokens = model.tokenize(&Input::Chat(messages::read_conversation(fields)?))?;
    Ok(json!({"input_tokens": tokens.len()}))
}
