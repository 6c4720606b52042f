//! Reshapes a tidy conversation for the templates of one chat format.
//!
//! A message's shape depends only on the messages before it and on its own results, so a prompt keeps its prefix.

use crate::conversation::{Message, Role};
use crate::definitions::{CallIds, ChatFormat};

pub fn reshape(mut messages: Vec<Message>, format: &ChatFormat) -> Vec<Message> {
    if let Some(filler) = &format.prompt.alternate_with {
        messages = alternate(messages, filler);
    }
    if format.prompt.preamble_as_reasoning {
        messages.iter_mut().for_each(move_preamble);
    }
    if format.calls.single {
        messages = messages.chunk_by(|_, next| next.role == Role::Tool).flat_map(split_calls).collect();
    }
    if let Some(ids) = &format.prompt.call_ids {
        number_calls(&mut messages, ids);
    }
    messages
}

fn alternate(messages: Vec<Message>, filler: &str) -> Vec<Message> {
    let mut shaped: Vec<Message> = Vec::with_capacity(messages.len());
    for message in messages {
        match shaped.last_mut() {
            Some(last) if last.role == message.role && last.role != Role::Tool && last.calls.is_empty() => {
                if last.content.is_empty() || message.content.is_empty() {
                    last.append(&message);
                } else {
                    last.join(&message);
                }
                last.reasoning = joined(last.reasoning.take(), message.reasoning);
                last.calls = message.calls;
            }
            Some(last) if message.role == Role::User && (last.role == Role::Tool || !last.calls.is_empty()) => {
                shaped.extend([Message::new(Role::Assistant, filler), message]);
            }
            _ => shaped.push(message),
        }
    }
    shaped
}

fn joined(first: Option<String>, second: Option<String>) -> Option<String> {
    first.into_iter().chain(second).filter(|text| !text.trim().is_empty()).reduce(|all, more| all + "\n\n" + &more)
}

fn move_preamble(message: &mut Message) {
    if !message.calls.is_empty() && message.attachments.is_empty() {
        message.reasoning = joined(message.reasoning.take(), Some(std::mem::take(&mut message.content)));
    }
}

/// Gives each call of a turn a message of its own, followed by its result.
fn split_calls(turn: &[Message]) -> Vec<Message> {
    let [caller, results @ ..] = turn else { return Vec::new() };
    if caller.calls.len() < 2 || caller.calls.len() != results.len() {
        return turn.to_vec();
    }
    let mut first = Some(caller.clone());
    let pairs = caller.calls.iter().zip(results).flat_map(|(call, result)| {
        let message = first.take().unwrap_or_else(|| Message::new(Role::Assistant, ""));
        [Message { calls: vec![call.clone()], ..message }, result.clone()]
    });
    pairs.collect()
}

/// A result that names no call of its turn is taken to answer the call in its own place.
fn number_calls(messages: &mut [Message], ids: &CallIds) {
    let mut count = 0_usize;
    let mut next_id = |name: &str| {
        count += 1;
        ids.pattern.write(name, &format!("{:0digits$}", count - 1, digits = usize::from(ids.digits)))
    };
    for turn in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let [caller, results @ ..] = turn else { continue };
        let given = Vec::from_iter(caller.calls.iter().map(|call| call.id.clone()));
        caller.calls.iter_mut().for_each(|call| call.id = Some(next_id(&call.name)));
        for (at, result) in results.iter_mut().enumerate() {
            let is_answered = |id: &Option<String>| id.is_some() && *id == result.call_id;
            let place = if given.get(at).is_some_and(is_answered) { None } else { given.iter().position(is_answered) };
            result.call_id = match caller.calls.get(place.unwrap_or(at)) {
                Some(call) => call.id.clone(),
                None => Some(next_id(result.name.as_deref().unwrap_or_default())),
            };
        }
    }
}
