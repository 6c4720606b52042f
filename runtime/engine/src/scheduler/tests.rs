use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use super::mock::{FAILS, Mock, PANICS, POISONS, Steps, VOCABULARY, logits_after};
use crate::sampling::{logprobs, random_bits, sample};
use crate::*;

mod disk;

/// Turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(120);

struct Client {
    ticket: Option<Ticket>,
    events: Receiver<Event>,
}

impl Client {
    fn submit(engine: &Engine, request: Request) -> Result<Client, SubmitError> {
        let (sender, events) = channel();
        let ticket = engine.submit(request, Box::new(move |event| sender.send(event).is_ok()))?;
        Ok(Client { ticket: Some(ticket), events })
    }

    fn next(&self) -> Event {
        self.events.recv_timeout(PATIENCE).unwrap()
    }

    fn wait(&self) -> Result<(Vec<u32>, Finish), String> {
        let mut tokens = Vec::new();
        loop {
            match self.next() {
                Event::Token { token, .. } => tokens.push(token),
                Event::Finished(finish) => return Ok((tokens, finish)),
                Event::Failed(cause) => return Err(cause),
                Event::PromptLogprobs(_) => {}
            }
        }
    }
}

fn start(mock: Mock) -> Engine {
    Engine::start(Box::new(mock), SchedulerOptions::default())
}

fn start_gated(mut mock: Mock, options: SchedulerOptions) -> (Engine, Steps, Sender<()>) {
    let (gate, receiver) = channel();
    mock.gate = Some(receiver);
    let steps = mock.steps.clone();
    (Engine::start(Box::new(mock), options), steps, gate)
}

fn run(engine: &Engine, request: Request) -> Result<(Vec<u32>, Finish), String> {
    Client::submit(engine, request).unwrap().wait()
}

fn prompt(seed: u64, len: usize) -> Vec<u32> {
    (0..len as u64).map(|at| (random_bits(seed, at) % u64::from(FAILS)) as u32).collect()
}

fn expected(prompt: &[u32], count: usize, how: SamplingParams) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..count {
        tokens.push(sample(&logits_after(&tokens), how, tokens.len() - 1).unwrap());
    }
    tokens.split_off(prompt.len())
}

fn reusing(prompt: &[u32], max_tokens: usize) -> Request {
    Request { reuse_prefix: true, ..Request::new(prompt.to_vec(), max_tokens) }
}

#[test]
fn tokens_do_not_depend_on_batching_preemption_or_the_cache() {
    let (mut preemptions, mut cached_tokens) = (0, 0);
    for seed in 0..300 {
        let mut picks = (0..).map(|at| random_bits(seed, at) as usize);
        let mut pick = |below: usize| picks.next().unwrap() % below;
        let pages = 1 + pick(40);
        let mut mock = Mock::new(1 + pick(24), 1 + pick(20), pages, seed % 2 == 0);
        mock.spill_pages = pick(3) * pick(40);
        let options = SchedulerOptions { prefix_cache_bytes: 4 + 8 * pick(20), ..SchedulerOptions::default() };
        let (engine, _, gate) = start_gated(mock, options);
        let mut clients = Vec::new();
        for index in 0..40 {
            let mut tokens = prompt(pick(3) as u64, 1 + pick(4 * pages - 1));
            *tokens.last_mut().unwrap() = pick(3) as u32;
            let how = SamplingParams { temperature: pick(2) as f32, seed: index, ..SamplingParams::GREEDY };
            let max_tokens = pick(60);
            let wanted = expected(&tokens, max_tokens.min(4 * pages - tokens.len()), how);
            let snapshot_at = vec![32, 35, pick(100)];
            let request =
                Request { sampling: how, reuse_prefix: pick(4) > 0, snapshot_at, ..Request::new(tokens, max_tokens) };
            clients.push((Client::submit(&engine, request).unwrap(), wanted, pick(8) == 0));
        }
        drop(gate);
        for (mut client, wanted, cancels) in clients {
            client.ticket.take_if(|_| cancels);
            let (tokens, finish) = client.wait().unwrap();
            assert!(if cancels { wanted.starts_with(&tokens) } else { wanted == tokens }, "seed {seed}");
            assert_eq!(finish.completion_tokens, tokens.len());
        }
        let stats = engine.stats();
        assert_eq!((stats.running, stats.waiting, stats.pages_used), (0, 0, 0));
        (preemptions, cached_tokens) = (preemptions + stats.preemptions, cached_tokens + stats.cached_tokens);
        // A leaked page would make a request for the whole KV cache fail.
        assert_eq!(run(&engine, Request::new(prompt(9, 4 * pages - 1), 5)).unwrap().0.len(), 1);
        assert_eq!(engine.stats().pages_cached, 0);
    }
    assert!(preemptions > 0 && cached_tokens > 0);
}

#[test]
fn decode_rows_ride_with_chunks_and_have_steps_of_their_own_between_them() {
    let (engine, steps, gate) = start_gated(Mock::new(2, 8, 1024, false), SchedulerOptions::default());
    let decoder = Client::submit(&engine, Request::new(prompt(1, 8), 4000)).unwrap();
    let long = Client::submit(&engine, Request::new(prompt(2, 35), 3)).unwrap();
    drop(gate);
    assert_eq!(long.wait().unwrap().0, expected(&prompt(2, 35), 3, SamplingParams::GREEDY));
    drop(decoder);
    let rows = |step: &Vec<(usize, usize, usize)>| Vec::from_iter(step.iter().map(|span| span.2 - span.1));
    let steps = Vec::from_iter(steps.lock().unwrap().iter().map(rows));
    assert_eq!(steps.iter().filter(|step| **step == [1, 7]).count(), 5);
    assert!(steps.windows(2).all(|pair| pair != [[1, 7], [1, 7]]));
    assert_eq!(steps.iter().filter(|step| **step == [1, 1]).count(), 2);
}

#[test]
fn short_prompts_share_a_step_and_never_wait_for_a_long_one() {
    let (engine, steps, gate) = start_gated(Mock::new(4, 1024, 1024, false), SchedulerOptions::default());
    let first = Client::submit(&engine, Request::new(prompt(0, 2), 1)).unwrap();
    while steps.lock().unwrap().is_empty() {
        std::thread::yield_now();
    }
    let clients = [10, 20, 600].map(|length| Client::submit(&engine, Request::new(prompt(1, length), 1)).unwrap());
    drop(gate);
    clients.iter().chain([&first]).for_each(|client| drop(client.wait().unwrap()));
    assert_eq!(steps.lock().unwrap()[1..], [vec![(0, 0, 10), (1, 0, 20)], vec![(2, 0, 600)]]);
}

#[test]
fn cancelled_request_stops_within_a_step() {
    for prompt_tokens in [2, 100] {
        let (engine, steps, gate) = start_gated(Mock::new(1, 8, 100, false), SchedulerOptions::default());
        let mut running = Client::submit(&engine, Request::new(prompt(1, prompt_tokens), 100)).unwrap();
        let mut queued = Client::submit(&engine, Request::new(prompt(2, 2), 100)).unwrap();
        (0..2).for_each(|_| gate.send(()).unwrap());
        while steps.lock().unwrap().len() < 3 {
            std::thread::yield_now();
        }
        (queued.ticket, running.ticket) = (None, None);
        drop(gate);
        assert_eq!(running.wait().unwrap().1.reason, FinishReason::Cancelled);
        assert_eq!(queued.wait().unwrap().1.completion_tokens, 0);
        assert_eq!(steps.lock().unwrap().len(), 3);
    }
}

#[test]
fn retry_resumes_where_the_cancelled_prefill_stopped() {
    let (engine, steps, gate) = start_gated(Mock::new(1, 8, 100, true), SchedulerOptions::default());
    let mut leaving = Client::submit(&engine, reusing(&prompt(1, 100), 1)).unwrap();
    gate.send(()).unwrap();
    while steps.lock().unwrap().len() < 2 {
        std::thread::yield_now();
    }
    leaving.ticket = None;
    drop(gate);
    assert_eq!(run(&engine, reusing(&prompt(1, 100), 1)).unwrap().1.cached_tokens, 16);
}

#[test]
fn sink_that_refuses_a_token_cancels() {
    let (engine, (sender, events)) = (start(Mock::new(1, 8, 100, false)), channel());
    let _ticket = engine.submit(Request::new(vec![1], 50), Box::new(move |event| sender.send(event).is_err())).unwrap();
    let events: Vec<Event> = events.iter().collect();
    assert!(matches!(
        events[..],
        [Event::Token { .. }, Event::Finished(Finish { reason: FinishReason::Cancelled, .. })]
    ));
}

#[test]
fn queue_is_bounded() {
    let options = SchedulerOptions { queue_requests: 2, ..SchedulerOptions::default() };
    let (engine, _, gate) = start_gated(Mock::new(1, 8, 100, false), options);
    let submit = || Client::submit(&engine, Request::new(vec![1], 2));
    let clients = [submit(), submit(), submit()].map(Result::unwrap);
    assert!(matches!(submit(), Err(SubmitError::QueueFull(_))));
    drop(gate);
    clients.iter().for_each(|client| assert_eq!(client.wait().unwrap().0.len(), 2));
    assert!(submit().is_ok());
}

#[test]
fn bad_requests_are_refused_by_name() {
    let engine = start(Mock::new(1, 8, 4, false));
    let plain = || Request::new(vec![1], 1);
    let cases = [
        (Request::new(vec![], 1), "empty"),
        (Request::new(vec![1; 16], 1), "context of 16"),
        (Request::new(vec![40], 1), "token 40"),
        (Request { logit_bias: vec![(99, 1.0)], ..plain() }, "logit_bias has token 99"),
        (Request { logit_bias: vec![(1, f32::NAN)], ..plain() }, "logit_bias"),
        (Request { logprobs: Some(101), ..plain() }, "logprobs"),
        (
            Request { sampling: SamplingParams { temperature: -1.0, ..SamplingParams::GREEDY }, ..plain() },
            "temperature",
        ),
        (Request { sampling: SamplingParams { top_p: f32::NAN, ..SamplingParams::GREEDY }, ..plain() }, "top_p"),
        (Request { penalties: Penalties { repetition: 0.0, ..Penalties::NONE }, ..plain() }, "repetition"),
    ];
    for (request, words) in cases {
        let error = Client::submit(&engine, request).err().unwrap().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn stop_token_ends_the_request_and_is_counted() {
    let wanted = expected(&[5], 3, SamplingParams::GREEDY);
    let request = Request { stop_tokens: vec![wanted[2]], ..Request::new(vec![5], 9) };
    let (tokens, finish) = run(&start(Mock::new(1, 8, 8, false)), request).unwrap();
    assert_eq!(
        (&tokens[..], finish.reason, finish.completion_tokens),
        (&wanted[..2], FinishReason::Stop(wanted[2]), 3)
    );
}

#[test]
fn prompt_is_scored_across_chunks_and_never_from_the_cache() {
    let (engine, tokens) = (start(Mock::new(1, 4, 100, false)), prompt(3, 11));
    run(&engine, reusing(&tokens, 1)).unwrap();
    let request =
        Request { prompt_logprobs: true, logprobs: Some(2), logit_bias: vec![(7, 99.0)], ..reusing(&tokens, 1) };
    let client = Client::submit(&engine, request).unwrap();
    let scores = (1..11).map(|at| logprobs(&logits_after(&tokens[..at]), tokens[at], 2)).collect();
    assert_eq!(client.next(), Event::PromptLogprobs(scores));
    assert_eq!(client.next(), Event::Token { token: 7, logprobs: Some(logprobs(&logits_after(&tokens), 7, 2)) });
    assert_eq!(client.wait().unwrap().1.cached_tokens, 0);
}

/// Allows only the successor of the last token, up to a limit.
struct Counting(u32, u32);

impl Constraint for Counting {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, String> {
        Ok(Some(if self.0 < self.1 { vec![1 << self.0] } else { vec![] }))
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.0 = token + 1;
        Ok(())
    }
}

#[test]
fn masks_and_penalties_change_sampling() {
    let engine = start(Mock::new(1, 8, 100, false));
    let counting = |count| Request { constraint: Some(Box::new(Counting(3, 7))), ..Request::new(vec![1], count) };
    assert_eq!(run(&engine, counting(4)).unwrap().0, [3, 4, 5, 6]);
    assert!(run(&engine, counting(5)).unwrap_err().contains("allow no token"));
    let penalties = Penalties { presence: 50.0, ..Penalties::NONE };
    let mut tokens = run(&engine, Request { penalties, ..Request::new(vec![1], FAILS as usize) }).unwrap().0;
    tokens.sort_unstable();
    assert_eq!(tokens, Vec::from_iter(0..FAILS));
    assert_eq!(engine.limits().vocabulary, VOCABULARY);
}

#[test]
fn logits_that_are_not_numbers_fail_one_request() {
    let engine = start(Mock::new(2, 8, 100, false));
    assert!(run(&engine, Request::new(vec![POISONS], 5)).unwrap_err().contains("not finite"));
    assert_eq!((run(&engine, Request::new(vec![1], 5)).unwrap().0.len(), engine.health()), (5, Health::Ready));
}

#[test]
fn broken_executor_fails_everyone_and_health_says_so() {
    for (token, cause) in [(FAILS, "the device is lost"), (PANICS, "a bug in the executor")] {
        let (engine, _, gate) = start_gated(Mock::new(1, 8, 100, false), SchedulerOptions::default());
        let clients = [token, 1].map(|token| Client::submit(&engine, Request::new(vec![token], 5)).unwrap());
        drop(gate);
        clients.iter().for_each(|client| assert!(client.wait().unwrap_err().contains(cause)));
        assert!(matches!(engine.health(), Health::Failed(said) if said.contains(cause)));
        assert!(matches!(Client::submit(&engine, Request::new(vec![1], 1)), Err(SubmitError::Unavailable(_))));
    }
}

#[test]
fn shutdown_ends_the_requests_that_remain() {
    let (engine, _, gate) = start_gated(Mock::new(1, 8, 100, false), SchedulerOptions::default());
    let client = Client::submit(&engine, Request::new(vec![1], 50)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| engine.shutdown());
        while engine.health() != Health::Stopped {
            std::thread::yield_now();
        }
        drop(gate);
    });
    assert!(client.wait().unwrap_err().contains("shut down"));
}

#[test]
fn next_turn_resumes_whether_or_not_the_reply_is_echoed() {
    for has_fixed_state in [false, true] {
        let mock = Mock::new(2, 16, 400, has_fixed_state);
        let steps = mock.steps.clone();
        let (engine, mut history) = (start(mock), prompt(1, 50));
        let mut reply = run(&engine, reusing(&history, 6)).unwrap().0;
        for turn in 0..10 {
            run(&engine, reusing(&prompt(100 + turn, 40), 3)).unwrap();
            let previous = history.len();
            let echoes = turn % 2 == 0;
            if echoes {
                history.extend(&reply)
            } else {
                history[previous - 1] = (history[previous - 1] + 1) % FAILS
            }
            history.extend(prompt(200 + turn, 15));
            steps.lock().unwrap().clear();
            let finish;
            (reply, finish) = run(&engine, reusing(&history, 6)).unwrap();
            assert_eq!(reply, expected(&history, 6, SamplingParams::GREEDY));
            assert_eq!(finish.cached_tokens, steps.lock().unwrap()[0][0].1);
            let resumed = if echoes {
                previous + 5
            } else if has_fixed_state {
                previous - 8
            } else {
                previous - 1
            };
            assert_eq!(finish.cached_tokens, resumed);
        }
    }
}

#[test]
fn only_requests_with_the_same_salt_share_prefixes() {
    for has_fixed_state in [false, true] {
        let (engine, tokens) = (start(Mock::new(2, 16, 400, has_fixed_state)), prompt(1, 50));
        for is_known in [false, true] {
            for salt in [None, Some(""), Some("ours"), Some("theirs")] {
                let request = Request { cache_salt: salt.map(Into::into), ..reusing(&tokens, 6) };
                let (reply, finish) = run(&engine, request).unwrap();
                assert_eq!(reply, expected(&tokens, 6, SamplingParams::GREEDY));
                assert_eq!((finish.cached_tokens > 0, finish.matched_tokens > 0), (is_known, is_known), "{salt:?}");
            }
        }
    }
}

#[test]
fn snapshot_of_the_system_turn_outlasts_a_long_conversation() {
    let options = SchedulerOptions { prefix_cache_bytes: 6 * size_of::<u64>(), ..SchedulerOptions::default() };
    let engine = Engine::start(Box::new(Mock::new(1, 16, 400, true)), options);
    let turn = |tokens: &[u32]| run(&engine, Request { snapshot_at: vec![40, tokens.len() - 2], ..reusing(tokens, 2) });
    (5..20).for_each(|turns| drop(turn(&prompt(1, 10 * turns)).unwrap()));
    assert_eq!(turn(&[prompt(1, 40), prompt(2, 10)].concat()).unwrap().1.cached_tokens, 40);
}

#[test]
fn conversation_outlasts_side_requests_that_fill_the_kv_cache_and_the_snapshots() {
    for has_fixed_state in [false, true] {
        let mut mock = Mock::new(1, 64, 130, has_fixed_state);
        mock.spill_pages = 300;
        let options = SchedulerOptions { prefix_cache_bytes: 12 * size_of::<u64>(), ..SchedulerOptions::default() };
        let (engine, main) = (Engine::start(Box::new(mock), options), prompt(1, 500));
        run(&engine, reusing(&main, 1)).unwrap();
        (2..14).for_each(|seed| drop(run(&engine, reusing(&prompt(seed, 40), 3)).unwrap()));
        assert!(engine.stats().pages_spilled > 30);
        let next = [main, prompt(20, 10)].concat();
        let (tokens, finish) = run(&engine, reusing(&next, 4)).unwrap();
        assert_eq!((tokens, finish.cached_tokens), (expected(&next, 4, SamplingParams::GREEDY), 500));
    }
}

#[test]
fn place_where_prompts_part_gets_a_snapshot() {
    let engine = start(Mock::new(1, 256, 1000, true));
    let turn = |ending| run(&engine, reusing(&[prompt(1, 601), vec![ending; 50]].concat(), 1)).unwrap().1;
    let found = [1, 2, 3].map(turn).map(|finish| (finish.matched_tokens, finish.cached_tokens));
    assert_eq!(found, [(0, 0), (601, 0), (601, 601)]);
}

#[test]
fn reply_that_comes_back_changed_resumes_after_its_marker() {
    let (engine, tokens) = (start(Mock::new(1, 16, 100, true)), prompt(1, 10));
    let reply = expected(&tokens, 60, SamplingParams::GREEDY);
    run(&engine, Request { snapshot_after: vec![reply[31]], ..reusing(&tokens, 60) }).unwrap();
    let changed = [&tokens, &reply[..40], &[(reply[40] + 1) % FAILS; 9][..]].concat();
    assert_eq!(run(&engine, reusing(&changed, 1)).unwrap().1.cached_tokens, 42);
}

#[test]
fn padding_is_never_sampled() {
    let request = Request {
        valid_tokens: 3,
        sampling: SamplingParams { temperature: 9.0, ..SamplingParams::GREEDY },
        ..Request::new(vec![1], 50)
    };
    let tokens = run(&start(Mock::new(1, 8, 100, false)), request).unwrap().0;
    assert_eq!((tokens.iter().min(), tokens.iter().max()), (Some(&0), Some(&2)));
}

#[test]
fn snapshots_stay_within_their_budget() {
    for (prefix_cache_bytes, held) in [(20, 16), (0, 0)] {
        let options = SchedulerOptions { prefix_cache_bytes, ..SchedulerOptions::default() };
        let engine = Engine::start(Box::new(Mock::new(1, 16, 400, true)), options);
        (0..5).for_each(|seed| drop(run(&engine, reusing(&prompt(seed, 50), 2)).unwrap()));
        assert_eq!(engine.stats().snapshot_bytes, held);
    }
}

#[test]
fn overlapped_chunks_end_at_snapshots_and_are_few_beside_other_requests() {
    let (mut mock, overlaps) = (Mock::new(2, 8, 200, true), std::sync::Arc::default());
    mock.overlaps = Some(std::sync::Arc::clone(&overlaps));
    let ((engine, _, gate), tokens) = (start_gated(mock, SchedulerOptions::default()), prompt(1, 150));
    let started = std::time::Instant::now();
    let first = Client::submit(&engine, Request { snapshot_at: vec![100], ..reusing(&tokens, 40) }).unwrap();
    (0..20).for_each(|_| gate.send(()).unwrap());
    assert!(matches!(first.next(), Event::Token { .. }));
    let second = Client::submit(&engine, Request::new(prompt(2, 48), 2)).unwrap();
    // The step at the gate uses up decoding's share of the time, however long the prompt took.
    std::thread::sleep(started.elapsed());
    drop(gate);
    assert_eq!(second.wait().unwrap().0, expected(&prompt(2, 48), 2, SamplingParams::GREEDY));
    assert_eq!(first.wait().unwrap().0, expected(&tokens, 40, SamplingParams::GREEDY)[1..]);
    assert_eq!(overlaps.lock().unwrap()[..4], [8, 5, 7, 3]);
    assert_eq!(run(&engine, reusing(&tokens[..120], 1)).unwrap().1.cached_tokens, 100);
}
