//! Times what a long prompt and a decoding stream cost each other.

use std::sync::mpsc;
use std::time::Instant;

use sinter_engine::{Engine, EngineError, Event, Request, Ticket};

pub(crate) const PROMPT_TOKENS: usize = 30_000;
const STREAM_PROMPT_TOKENS: usize = 128;
/// The stream has had this many tokens when the prompt arrives.
const SETTLING_TOKENS: usize = 16;

/// When each of a request's tokens came.
struct Arrivals {
    times: mpsc::Receiver<Result<Instant, String>>,
    _ticket: Ticket,
}

impl Arrivals {
    fn submit(engine: &Engine, prompt: Vec<u32>, new_tokens: usize) -> Result<Arrivals, EngineError> {
        let (sender, times) = mpsc::channel();
        let sink = move |event| match event {
            Event::Finished(_) => true,
            Event::Failed(cause) => sender.send(Err(cause)).is_ok(),
            _ => sender.send(Ok(Instant::now())).is_ok(),
        };
        let request = Request::new(prompt, new_tokens);
        let ticket = engine.submit(request, Box::new(sink)).map_err(|error| EngineError(error.to_string()))?;
        Ok(Arrivals { times, _ticket: ticket })
    }

    fn next(&self) -> Result<Instant, EngineError> {
        self.times.recv().unwrap_or(Err("the stream ended before the prompt was read".into())).map_err(EngineError)
    }
}

/// The longest pause of a stream while a prompt is read, in milliseconds, and the percentage of its speed that the
/// prompt loses to the stream. `prompt` makes one of a given length.
pub(crate) fn measure(engine: &Engine, prompt: impl Fn(usize) -> Vec<u32>) -> Result<[f64; 2], EngineError> {
    let read = || {
        let (prompt, started) = (prompt(PROMPT_TOKENS), Instant::now());
        Ok::<_, EngineError>(started..Arrivals::submit(engine, prompt, 1)?.next()?)
    };
    let alone = read()?;
    let stream =
        Arrivals::submit(engine, prompt(STREAM_PROMPT_TOKENS), engine.limits().context_tokens - STREAM_PROMPT_TOKENS)?;
    let mut last = stream.next()?;
    for _ in 1..SETTLING_TOKENS {
        last = stream.next()?;
    }
    let (shared, mut longest) = (read()?, 0f64);
    while last < shared.end {
        let next = stream.next()?;
        (longest, last) = (longest.max((next - last).as_secs_f64()), next);
    }
    Ok([1e3 * longest, 100.0 * (1.0 - (alone.end - alone.start).div_duration_f64(shared.end - shared.start))])
}
