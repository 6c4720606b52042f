//! A mock hub on the loopback interface, whose large files lie on a second server.

mod cache;
mod gguf;
mod hollow;
mod safetensors;

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use tempfile::TempDir;

use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const NEXT_COMMIT: &str = "89abcdef0123456789abcdef0123456789abcdef";
const SHARD: &str = "tensors/part one.safetensors";

#[derive(Default)]
struct State {
    files: HashMap<String, Vec<u8>>,
    store_url: String,
    /// Each request, as `SERVER METHOD FILE`, with its headers.
    requests: Vec<(String, HashMap<String, String>)>,
    /// The store hangs up after this many bytes of a body, and sends nothing at or past `stop_at`.
    cut_after: Option<usize>,
    stop_at: Option<usize>,
    ignores_ranges: bool,
    flips_a_byte_of: Option<&'static str>,
    status: Option<u16>,
    etag: Option<&'static str>,
    commit: Option<&'static str>,
    /// Each answers one request that starts with its text, with its status and headers.
    faults: Vec<(&'static str, u16, String)>,
    refuses_tokens: bool,
    pauses: Vec<Duration>,
}

/// Runs any model that is not an abacus.
struct NoAbacus;

impl Support for NoAbacus {
    fn check_config(&self, config: &Value) -> Result<()> {
        if config["model_type"] == "abacus" { Err(Error("unknown model_type".into())) } else { Ok(()) }
    }

    fn check_architecture(&self, architecture: &str) -> Result<()> {
        if architecture == "abacus" { Err(Error("unknown architecture".into())) } else { Ok(()) }
    }

    fn memory(&self) -> Option<Memory> {
        Some(Memory { vram_bytes: None, ram_bytes: 2000 })
    }
}

struct Mock {
    state: Arc<Mutex<State>>,
    settings: Settings,
    _cache: TempDir,
}

fn shard_bytes() -> Vec<u8> {
    let header = br#"{"w": {"dtype": "U8", "shape": [10000], "data_offsets": [0, 10000]}}"#;
    let data = (0..10_000u32).map(|i| (i * 7 % 251) as u8);
    (header.len() as u64).to_le_bytes().into_iter().chain(*header).chain(data).collect()
}

fn serve(name: &'static str, state: &Arc<Mutex<State>>) -> String {
    let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| answer(name, stream, &state)));
    url
}

fn answer(server: &str, mut stream: TcpStream, state: &Mutex<State>) {
    let lines: Vec<String> = BufReader::new(&stream).lines().map_while(|l| l.ok().filter(|l| !l.is_empty())).collect();
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
    let headers = lines[1..].iter().filter_map(|line| line.split_once(": "));
    let headers: HashMap<_, _> = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let file = path.splitn(6, '/').last().unwrap().replace("%20", " ");
    let (is_listing, request) = (path.starts_with("/api/"), format!("{server} {method} {file}"));
    let mut state = state.lock().unwrap();
    state.requests.push((request.clone(), headers.clone()));
    let mut reply = |status: u16, headers: String, body: &[u8]| {
        let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}\r\n");
        let _ = stream.write_all(&[head.as_bytes(), if method == "HEAD" { &[] } else { body }].concat());
    };
    let commit = state.commit.unwrap_or(COMMIT);
    if let Some(fault) = state.faults.iter().position(|fault| request.starts_with(fault.0)) {
        let (_, status, headers) = state.faults.remove(fault);
        return reply(status, headers + "content-length: 0\r\n", b"");
    } else if state.refuses_tokens && headers.contains_key("authorization") {
        return reply(401, "content-length: 0\r\n".into(), b"");
    } else if is_listing && state.status.is_none() {
        let files = Vec::from_iter(state.files.iter().map(|(name, b)| json!({"rfilename": name, "size": b.len()})));
        let listing = json!({"sha": commit, "siblings": files}).to_string();
        return reply(200, format!("content-length: {}\r\n", listing.len()), listing.as_bytes());
    }
    let (Some(mut bytes), None) = (state.files.get(&file).cloned(), state.status) else {
        return reply(state.status.unwrap_or(404), "content-length: 0\r\n".into(), b"");
    };
    let (size, is_large) = (bytes.len(), file.ends_with(".safetensors") || file.ends_with(".gguf"));
    let digest = match is_large {
        true => digest(&SHA256, &bytes),
        false => digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {size}\0").as_bytes(), &bytes].concat()),
    };
    let etag = state.etag.map_or(digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect(), String::from);
    let commit = format!("x-repo-commit: {commit}\r\n");
    bytes[size - 1] ^= u8::from(state.flips_a_byte_of == Some(&file));
    if server == "hub" && is_large {
        let linked = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\ncontent-length: 0\r\n");
        reply(302, format!("{commit}{linked}location: {}{path}\r\n", state.store_url), b"");
    } else if server == "hub" && path.contains("/resolve/") {
        reply(307, format!("{commit}content-length: 0\r\nlocation: {}\r\n", path.replace("/resolve/", "/raw/")), b"");
    } else if server == "hub" {
        reply(200, format!("etag: W/\"{etag}\"\r\ncontent-length: {size}\r\n"), &bytes);
    } else {
        let range = headers.get("range").filter(|_| !state.ignores_ranges);
        let (start, last) = range.map_or(("0", ""), |range| range["bytes=".len()..].split_once('-').unwrap());
        let (start, last): (usize, usize) = (start.parse().unwrap(), last.parse().unwrap_or(size - 1));
        let end = state.cut_after.map_or(size, |cut| start + cut).min(state.stop_at.unwrap_or(size)).min(last + 1);
        let head = format!("content-length: {}\r\ncontent-range: bytes {start}-{last}/{size}\r\n", last + 1 - start);
        reply(if range.is_some() { 206 } else { 200 }, head, &bytes[start..end]);
    }
}

impl Mock {
    fn start() -> Mock {
        let index = format!(r#"{{"weight_map": {{"w": "{SHARD}"}}}}"#);
        let files =
            [(CONFIG_FILE, b"{}".to_vec()), (INDEX_FILE, index.into()), (SHARD, shard_bytes()), ("x.bin", vec![1])];
        let files = files.into_iter().map(|(name, bytes)| (name.to_owned(), bytes)).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        state.lock().unwrap().store_url = serve("store", &state);
        let (endpoint, cache) = (serve("hub", &state), TempDir::new().unwrap());
        let variables =
            [("HF_ENDPOINT", &*endpoint), ("HF_HOME", cache.path().to_str().unwrap()), ("HF_TOKEN", "secret")];
        let sleeper = state.clone();
        let sleep = Box::new(move |pause| sleeper.lock().unwrap().pauses.push(pause));
        Mock { state, settings: Settings { sleep, ..settings(&variables) }, _cache: cache }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock().unwrap());
    }

    fn download(&self) -> Result<PathBuf> {
        self.download_id("owner/name")
    }

    fn download_id(&self, id: &str) -> Result<PathBuf> {
        self.change(|state| state.requests.clear());
        download(&self.settings, ModelId::parse(id).unwrap(), &NoAbacus)
    }

    fn upload(&self, name: &str, bytes: impl Into<Vec<u8>>) {
        self.change(|state| drop(state.files.insert(name.into(), bytes.into())));
    }

    /// The value of one header in each request that starts with `prefix`.
    fn sent(&self, prefix: &str, header: &str) -> Vec<Option<String>> {
        let requests = &self.state.lock().unwrap().requests;
        requests.iter().filter(|(line, _)| line.starts_with(prefix)).map(|(_, all)| all.get(header).cloned()).collect()
    }

    fn assert_downloads(&self) {
        assert_eq!(fs::read(self.download().unwrap().join(SHARD)).unwrap(), shard_bytes());
    }

    fn assert_fails(&self, naming: &str) {
        let error = self.download().unwrap_err().0;
        assert!(error.contains(naming), "{error}");
    }
}

fn settings(variables: &[(&str, &str)]) -> Settings {
    Settings::read(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())).unwrap()
}
