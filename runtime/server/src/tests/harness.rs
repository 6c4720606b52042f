//! A scripted executor, a live server over it, and a small HTTP client.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sinter_chat::{Error, TextModel};
use sinter_engine::{
    Engine, EngineError, Executor, ImageLimits, Limits, PlacedImage, Sampled, SamplingParams, SchedulerOptions, Span,
    StateCopies, Vision,
};
use tempfile::TempDir;

use crate::http::Stopper;
use crate::{Server, ServerOptions};

pub const CONTEXT_TOKENS: usize = 4096;
pub const VOCABULARY: usize = 384;
pub const END_TOKEN: u32 = 354;
/// The logit of the token that the executor favours. All others are 0.
pub const FAVOURED_LOGIT: f32 = 8.0;
/// Only a hung test waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub const TWO_CALLS: &str = "Plan.\n</think>\n\nOn it.\n\n<tool_call>\n<function=read>\n\
    <parameter=path>\né \"a\"\n</parameter>\n\
    <parameter=limit>\n123456789012345678901234567890\n</parameter>\n</function>\n</tool_call>\n\
    <tool_call>\n<function=read>\n</function>\n</tool_call>";
pub const FIRST_ARGUMENTS: &str = r#"{"path": "é \"a\"", "limit": 123456789012345678901234567890}"#;
pub const CUT_CALL: &str = "Plan.\n</think>\n\n<tool_call>\n<function=read>\n<parameter=path>\nhalf";

pub fn read_schema() -> Value {
    json!({"type": "object", "properties": {"path": {"type": "string"}, "limit": {"type": "integer"}}})
}

/// A golden model's text files, with a template that has reasoning and tools.
pub fn model_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "config.json"] {
        let golden = super::repository().join("tests/golden/flash-next-bf16").join(name);
        std::fs::write(folder.path().join(name), std::fs::read(golden).unwrap()).unwrap();
    }
    let template = super::repository().join("runtime/chat/src/tests/template.jinja");
    std::fs::copy(template, folder.path().join("chat_template.jinja")).unwrap();
    folder
}

pub fn model() -> TextModel {
    TextModel::open(model_folder().path(), None).unwrap()
}

#[derive(Default)]
pub struct Script {
    /// One for each span of each step, and the end token after the last.
    pub tokens: VecDeque<u32>,
    pub prompt: Vec<u32>,
    pub images: Vec<PlacedImage>,
    pub sampling: Option<SamplingParams>,
    pub steps: usize,
    pub broken: bool,
    /// Steps wait while this is `Some(0)`.
    pub allowance: Option<usize>,
}

#[derive(Default)]
pub struct Stage {
    script: Mutex<Script>,
    changed: Condvar,
    image_limits: Option<ImageLimits>,
}

impl Stage {
    pub fn with_tower() -> Stage {
        let image_limits = Some(ImageLimits {
            placeholder: 364,
            cell_pixels: 32,
            max_tokens: 16,
            min_pixels: 1 << 10,
            max_pixels: 16 << 10,
            max_aspect_ratio: 200,
        });
        Stage { image_limits, ..Stage::default() }
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub fn allow(&self, steps: Option<usize>) {
        self.script().allowance = steps;
        self.changed.notify_all();
    }

    pub fn engine(self: &Arc<Self>, options: SchedulerOptions) -> Engine {
        Engine::start(Box::new(Scripted { stage: self.clone(), favoured: Vec::new() }), options)
    }
}

/// Without the prefix cache a prompt is one step, so that each step takes one token of the script.
pub const UNCACHED: SchedulerOptions =
    SchedulerOptions { queue_requests: 1, prefix_cache_bytes: 0, speculation: sinter_engine::Speculation::Off };

struct Scripted {
    stage: Arc<Stage>,
    /// For each row of the last step. Inside a prompt, a row favours repeating its own token.
    favoured: Vec<u32>,
}

impl Executor for Scripted {
    fn limits(&self) -> Limits {
        let (chunk_tokens, context_tokens) = (CONTEXT_TOKENS, CONTEXT_TOKENS);
        Limits {
            vocabulary: VOCABULARY,
            sequences: 1,
            chunk_tokens,
            step_rows: chunk_tokens,
            decode_rows: 1,
            draft_rows: 0,
            context_tokens,
            page_tokens: 16,
            pages: 512,
        }
    }

    fn step(&mut self, spans: &[Span]) -> Result<Vec<Sampled>, EngineError> {
        let mut script = self.stage.script();
        script.steps += 1;
        script = self.stage.changed.wait_while(script, |script| script.allowance == Some(0)).unwrap();
        script.allowance = script.allowance.map(|steps| steps - 1);
        if script.broken {
            return Err(EngineError("the device is lost".into()));
        }
        let [span] = spans else { unreachable!() };
        if span.start == 0 {
            (script.prompt, script.sampling) = (span.tokens.to_vec(), Some(span.sampling));
        }
        let token = script.tokens.pop_front().unwrap_or(END_TOKEN);
        self.favoured = [&span.tokens[span.start..span.tokens.len() - 1], &[token]].concat();
        Ok(vec![token.into()])
    }

    fn vision(&mut self) -> Option<&mut dyn Vision> {
        if self.stage.image_limits.is_some() { Some(self) } else { None }
    }

    fn logits(&mut self, row: usize) -> Result<Vec<f32>, EngineError> {
        let mut logits = vec![0.0; VOCABULARY];
        logits[self.favoured[row] as usize] = FAVOURED_LOGIT;
        Ok(logits)
    }
}

impl Vision for Scripted {
    fn image_limits(&self) -> ImageLimits {
        self.stage.image_limits.unwrap()
    }

    fn show_images(&mut self, _: usize, images: &[PlacedImage]) {
        self.stage.script().images = images.into();
    }

    fn encode_image(&mut self, _: &sinter_engine::Image) -> Result<Vec<f32>, EngineError> {
        unreachable!()
    }
}

impl StateCopies for Scripted {
    fn layout(&self) -> String {
        "scripted".into()
    }

    fn snapshot(&mut self, _: usize) -> Result<Vec<u8>, EngineError> {
        Ok(vec![0])
    }

    fn restore(&mut self, _: usize, _: &[u8]) -> Result<(), EngineError> {
        Ok(())
    }

    fn copy_page(&mut self, _: u32, _: u32) -> Result<(), EngineError> {
        Ok(())
    }

    fn read_page(&mut self, _: u32) -> Result<Vec<u8>, EngineError> {
        Ok(Vec::new())
    }

    fn write_page(&mut self, _: u32, _: &[u8]) -> Result<(), EngineError> {
        Ok(())
    }
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE, "the condition never came true");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn options() -> ServerOptions {
    ServerOptions { port: 0, served_model_name: "scripted".into(), ..ServerOptions::default() }
}

pub struct Live {
    pub client: Client,
    pub stage: Arc<Stage>,
    pub engine: Engine,
    pub model: TextModel,
    pub stopper: Stopper,
    thread: Option<JoinHandle<Result<(), Error>>>,
}

impl Live {
    pub fn start() -> Live {
        Live::with(options(), UNCACHED)
    }

    pub fn with(options: ServerOptions, scheduling: SchedulerOptions) -> Live {
        Live::on(Stage::default(), options, scheduling)
    }

    pub fn on(stage: Stage, options: ServerOptions, scheduling: SchedulerOptions) -> Live {
        Live::serving(model(), stage, options, scheduling)
    }

    pub fn with_template(source: &str) -> Live {
        Live::with_controls(source, "")
    }

    /// Control tokens with these spellings, which spaces separate, take the place of unused ones.
    pub fn with_controls(source: &str, spellings: &str) -> Live {
        let folder = model_folder();
        std::fs::write(folder.path().join("chat_template.jinja"), source).unwrap();
        let unused = ["object_ref", "box", "quad"]
            .into_iter()
            .flat_map(|name| ["start", "end"].map(|side| format!("<|{name}_{side}|>")));
        for (old, new) in unused.zip(spellings.split_whitespace()) {
            for path in ["tokenizer.json", "tokenizer_config.json"].map(|name| folder.path().join(name)) {
                let text = std::fs::read_to_string(&path).unwrap();
                std::fs::write(path, text.replace(&json!(old).to_string(), &json!(new).to_string())).unwrap();
            }
        }
        let open = || TextModel::open(folder.path(), None).unwrap();
        let mut live = Live::serving(open(), Stage::default(), options(), UNCACHED);
        live.model = open();
        live
    }

    fn serving(text: TextModel, stage: Stage, options: ServerOptions, scheduling: SchedulerOptions) -> Live {
        let stage = Arc::new(stage);
        let engine = stage.engine(scheduling);
        let server = Server::bind(text, options).unwrap();
        let (client, stopper, served) = (Client(server.address()), server.stopper(), engine.clone());
        let thread = Some(std::thread::spawn(move || server.serve(served)));
        wait_until(|| client.get("/health").status == 200);
        Live { client, stage, engine, model: model(), stopper, thread }
    }

    /// Makes the executor write `output` and then end its turn. Returns the number of tokens in `output`.
    pub fn script(&self, output: &str) -> usize {
        let tokens = self.model.tokenizer.encode(output, false).unwrap();
        self.stage.script().tokens = tokens.iter().copied().collect();
        tokens.len()
    }

    pub fn whole(&self, path: &str, body: &Value, output: &str) -> Value {
        self.script(output);
        let answer = self.client.post(path, body);
        assert_eq!(answer.status, 200, "{}", answer.body);
        answer.json()
    }

    pub fn streamed(&self, path: &str, body: &Value, output: &str) -> Vec<Value> {
        self.script(output);
        self.client.post(path, &merged(body, json!({"stream": true}))).events()
    }

    /// The text of the last prompt that the executor ran.
    pub fn prompt(&self) -> String {
        self.model.tokenizer.decode(&self.stage.script().prompt).unwrap()
    }

    /// The last prompt, with `|` at the end of each turn.
    pub fn turns(&self) -> String {
        self.prompt().replace("<|im_start|>", "").replace("<|im_end|>\n", "|")
    }

    pub fn join(&mut self) -> Result<(), Error> {
        self.thread.take().map_or(Ok(()), |thread| thread.join().unwrap())
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        self.stage.allow(None);
        self.stopper.stop();
        let _ = self.join();
    }
}

pub fn merged(base: &Value, extra: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    merged
}

/// The strings at `pointer` in those of the events that have one, joined.
pub fn joined<'a>(events: impl IntoIterator<Item = &'a Value>, pointer: &str) -> String {
    events.into_iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[derive(Clone, Copy)]
pub struct Client(pub SocketAddr);

impl Client {
    /// `headers` are whole lines. They include the body's length, if they give one.
    pub fn open(&self, line: &str, headers: &str, body: &[u8]) -> Connection {
        let mut stream = TcpStream::connect(self.0).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let framed = headers.contains("Content-Length") || headers.contains("Transfer-Encoding");
        let length = if framed { String::new() } else { format!("Content-Length: {}\r\n", body.len()) };
        let head = format!("{line} HTTP/1.1\r\nHost: {}\r\nConnection: close\r\n{headers}{length}\r\n", self.0);
        stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        Connection { stream, received: Vec::new() }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.open(&format!("GET {path}"), "", b"").answer()
    }

    pub fn send(&self, path: &str, body: &Value) -> Connection {
        self.open(&format!("POST {path}"), "", body.to_string().as_bytes())
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.send(path, body).answer()
    }
}

pub struct Connection {
    stream: TcpStream,
    received: Vec<u8>,
}

impl Connection {
    pub fn write(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
    }

    pub fn is_silent(&self) -> bool {
        self.stream.set_nonblocking(true).unwrap();
        let is_silent = self.stream.peek(&mut [0]).is_err();
        self.stream.set_nonblocking(false).unwrap();
        is_silent
    }

    pub fn read_until(&mut self, text: &str, times: usize) {
        while String::from_utf8_lossy(&self.received).matches(text).count() < times {
            let mut buffer = [0; 4096];
            let length = self.stream.read(&mut buffer).unwrap();
            assert!(length > 0, "{text} never came in {}", String::from_utf8_lossy(&self.received));
            self.received.extend(&buffer[..length]);
        }
    }

    pub fn answer(mut self) -> Answer {
        self.stream.read_to_end(&mut self.received).unwrap();
        let text = String::from_utf8(self.received).unwrap();
        let (head, mut rest) = text.split_once("\r\n\r\n").unwrap();
        let mut body = String::new();
        while head.contains("transfer-encoding: chunked") && !rest.is_empty() {
            let (size, after) = rest.split_once("\r\n").unwrap();
            let size = usize::from_str_radix(size, 16).unwrap();
            body += &after[..size];
            rest = &after[size + 2..];
        }
        Answer { status: head[9..12].parse().unwrap(), head: head.into(), body: body + rest }
    }
}

pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Answer {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// The data of each event; `[DONE]` becomes a string. A named event must repeat its name.
    pub fn events(&self) -> Vec<Value> {
        assert!(self.head.contains("text/event-stream"), "{}", self.body);
        let read = |event: &str| {
            let (name, data) = event.split_once("data: ")?;
            let data = if data == "[DONE]" { data.into() } else { serde_json::from_str::<Value>(data).unwrap() };
            assert_eq!(name.strip_prefix("event: ").map(str::trim_end), data["type"].as_str());
            Some(data)
        };
        self.body.split("\n\n").filter_map(read).collect()
    }

    #[track_caller]
    pub fn assert_error(&self, status: u16, cause: &str) {
        assert_eq!(self.status, status, "{}", self.body);
        assert!(self.json()["error"]["message"].as_str().unwrap().contains(cause), "no {cause} in {}", self.body);
    }
}
