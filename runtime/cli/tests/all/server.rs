//! Commands that run until they are stopped.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Child;

use serde_json::Value;

use crate::*;

pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Gives a way to send the server a request, once it is ready. A reply that is no JSON comes as a string.
pub fn serve(args: &[&str]) -> (Running, impl Fn(&str, String) -> Value + use<>) {
    serve_as(&mut command(SINTER, args))
}

pub fn serve_as(command: &mut Command) -> (Running, impl Fn(&str, String) -> Value + use<>) {
    let mut server = Running(command.spawn().unwrap());
    let mut log = BufReader::new(server.0.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    let ready = log.find(|line| line.contains("API server is ready")).unwrap();
    let address = ready.split("http://").nth(1).unwrap().split(' ').next().unwrap().to_owned();
    let exchange = move |route: &str, body: String| {
        let (mut stream, mut reply) = (TcpStream::connect(&address).unwrap(), String::new());
        let headers = format!("Host: {address}\r\nConnection: close\r\nContent-Type: application/json");
        write!(stream, "{route} HTTP/1.1\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream.read_to_string(&mut reply).unwrap();
        match reply.find('{').zip(reply.rfind('}')).filter(|_| reply.contains("application/json")) {
            Some((first, last)) => serde_json::from_str(&reply[first..=last]).unwrap(),
            None => reply.into(),
        }
    };
    (server, exchange)
}

#[test]
fn the_log_gives_the_reason_for_a_refusal_even_in_a_stream() {
    let model = golden("qwen3.6-bf16");
    let (mut server, exchange) = serve(&["serve", "--model", &model, "--port", "0", "--max-context", "64"]);
    exchange("POST /v1/completions", r#"{"prompt": "Hi", "temperature": -1}"#.into());
    exchange("POST /v1/responses", format!(r#"{{"input": "{}", "stream": true}}"#, "word ".repeat(80)));
    let (mut stderr, mut log) = (server.0.stderr.take().unwrap(), String::new());
    drop(server);
    stderr.read_to_string(&mut log).unwrap();
    let refusals = Vec::from_iter(log.lines().filter(|line| line.contains("request refused")));
    assert!(refusals.len() == 2 && refusals[0].contains("`temperature` must be"), "{log}");
    assert!(refusals[1].contains("/v1/responses") && refusals[1].contains("prompt is too long"), "{log}");
}

#[test]
fn the_operator_sets_the_template_and_the_sampling_and_may_log_prompts() {
    let (model, folder) = (golden("qwen3.6-bf16"), tempfile::tempdir().unwrap());
    let template = folder.path().join("own.jinja");
    std::fs::write(&template, "\u{feff}Q:\r\n{{ messages[0].content }}").unwrap();
    let chat =
        |more: &str| format!(r#"{{"messages": [{{"role": "user", "content": "Hi\u001b"}}], "max_tokens": 8{more}}}"#);
    for logs in [false, true] {
        let mut flags = vec!["serve", "--model", &model, "--port", "0", "--max-context", "64", "--temperature", "0"];
        flags.extend(
            ["--chat-template", template.to_str().unwrap()].into_iter().chain(logs.then_some("--log-requests")),
        );
        let (mut server, exchange) = serve(&flags);
        let answer = |more| exchange("POST /v1/chat/completions", chat(more))["choices"][0]["message"].clone();
        assert_eq!(answer(""), answer(r#", "temperature": 0"#));
        assert_ne!(answer(""), answer(r#", "temperature": 100, "seed": 1"#));
        exchange("POST /v1/completions", r#"{"prompt": ["a", "b"], "max_tokens": 1, "user": "batcher"}"#.into());
        let (mut stderr, mut log) = (server.0.stderr.take().unwrap(), String::new());
        drop(server);
        stderr.read_to_string(&mut log).unwrap();
        assert_eq!(log.contains(r#"parameters={"max_tokens":8} prompt="Q:\nHi\u{1b}""#), logs, "{log}");
        assert_eq!(log.contains("Hi"), logs, "{log}");
        assert_eq!((log.matches("batcher").count(), log.contains(r#"prompt="b""#)), (logs.into(), logs), "{log}");
    }
}

#[test]
fn a_prefix_on_disk_serves_only_the_arithmetic_that_computed_it() {
    let (model, folder) = (golden("qwen3.6-bf16"), tempfile::tempdir().unwrap());
    let request = serde_json::json!({"prompt": Vec::from_iter(1..=60), "max_tokens": 1}).to_string();
    let is_saved = || {
        let mut files = folder.path().join("prefixes-v1").read_dir().unwrap();
        files.any(|file| file.unwrap().path().extension().is_some_and(|extension| extension == "end"))
    };
    let is_hit = |activations| {
        let flags = ["serve", "--model", &model, "--port", "0", "--max-context", "64", "--device", "cpu"];
        let own = ["--cpu-activations", activations, "--prefix-cache-dir", folder.path().to_str().unwrap()];
        let (_server, exchange) = serve(&[&flags[..], &own].concat());
        let reply = exchange("POST /v1/completions", request.clone());
        let started = std::time::Instant::now();
        while !is_saved() {
            assert!(started.elapsed().as_secs() < 60, "nothing was saved after {reply}");
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 0
    };
    assert_eq!(["int8", "f32", "int8"].map(is_hit), [false, false, true]);
}
