//! Downloads from a mock hub on the loopback interface, whose large files lie on a second server.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tempfile::TempDir;

use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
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
    flips_a_byte: bool,
    status: Option<u16>,
    etag: Option<&'static str>,
}

struct Mock {
    state: Arc<Mutex<State>>,
    settings: Settings,
    _cache: TempDir,
}

fn shard_bytes() -> Vec<u8> {
    (0..10_000u32).map(|i| (i * 7 % 251) as u8).collect()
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
    let mut state = state.lock().unwrap();
    state.requests.push((format!("{server} {method} {file}"), headers.clone()));
    let mut reply = |status: u16, headers: String, body: &[u8]| {
        let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}\r\n");
        let _ = stream.write_all(&[head.as_bytes(), if method == "HEAD" { &[] } else { body }].concat());
    };
    let (Some(mut bytes), None) = (state.files.get(&file).cloned(), state.status) else {
        return reply(state.status.unwrap_or(404), "content-length: 0\r\n".into(), b"");
    };
    let digest = ring::digest::digest(&ring::digest::SHA256, &bytes);
    let etag = state.etag.map_or(digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect(), String::from);
    let (size, commit) = (bytes.len(), format!("x-repo-commit: {COMMIT}\r\n"));
    if server == "hub" && file.ends_with(".safetensors") {
        let linked = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\ncontent-length: 0\r\n");
        reply(302, format!("{commit}{linked}location: {}{path}\r\n", state.store_url), b"");
    } else if server == "hub" && path.contains("/resolve/") {
        reply(307, format!("{commit}content-length: 0\r\nlocation: {}\r\n", path.replace("/resolve/", "/raw/")), b"");
    } else if server == "hub" {
        reply(200, format!("etag: W/\"{etag}\"\r\ncontent-length: {size}\r\n"), &bytes);
    } else {
        bytes[0] ^= u8::from(state.flips_a_byte);
        let range = headers.get("range").filter(|_| !state.ignores_ranges);
        let start = range.map_or(0, |range| range["bytes=".len()..].trim_end_matches('-').parse().unwrap());
        let end = state.cut_after.map_or(size, |cut| size.min(start + cut)).min(state.stop_at.unwrap_or(size));
        let head = format!("content-length: {}\r\ncontent-range: bytes {start}-{}/{size}\r\n", size - start, size - 1);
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
        Mock { state, settings: Settings { retry_pause: Duration::ZERO, ..settings(&variables) }, _cache: cache }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock().unwrap());
    }

    fn download(&self) -> Result<PathBuf> {
        self.change(|state| state.requests.clear());
        snapshot(&self.settings, ModelId::parse("owner/name").unwrap())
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

#[test]
fn needed_files_land_in_the_shared_cache_layout_once() {
    let mock = Mock::start();
    mock.change(|state| drop(state.files.insert("hf_quant_config.json".into(), b"{}".into())));
    let (folder, root) = (mock.download().unwrap(), mock.settings.cache.join("models--owner--name"));
    assert_eq!(folder, root.join("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), COMMIT);
    assert!(fs::read_link(folder.join(SHARD)).unwrap().starts_with("../../../blobs"));
    assert!(folder.join("hf_quant_config.json").exists() && !folder.join("x.bin").exists());
    mock.assert_downloads();
    assert_eq!(mock.sent("", "host").len(), mock.sent("hub HEAD config.json", "host").len());
}

#[test]
fn token_goes_to_the_endpoint_only() {
    let mock = Mock::start();
    mock.assert_downloads();
    assert!(mock.sent("hub", "authorization").iter().all(|value| value.as_deref() == Some("Bearer secret")));
    assert_eq!(mock.sent("store", "authorization"), [None]);
}

#[test]
fn broken_connections_are_resumed() {
    let mock = Mock::start();
    mock.change(|state| state.cut_after = Some(4000));
    mock.assert_downloads();
    assert_eq!(mock.sent("store", "range"), [None, Some("bytes=4000-".into()), Some("bytes=8000-".into())]);
}

#[test]
fn stalled_download_fails_and_the_next_run_carries_on() {
    for ignores_ranges in [false, true] {
        let mock = Mock::start();
        mock.change(|state| state.stop_at = Some(6000));
        mock.assert_fails("run again to resume");
        mock.change(|state| (state.stop_at, state.ignores_ranges) = (None, ignores_ranges));
        mock.assert_downloads();
        assert_eq!(mock.sent("store", "range"), [Some("bytes=6000-".into())]);
    }
}

#[test]
fn wrong_checksum_is_refused_and_not_kept() {
    let mock = Mock::start();
    mock.change(|state| state.flips_a_byte = true);
    mock.assert_fails("wrong checksum");
    mock.change(|state| state.flips_a_byte = false);
    mock.assert_downloads();
}

#[test]
fn cached_copy_serves_when_the_hub_is_down_or_offline() {
    let mut mock = Mock::start();
    mock.settings.offline = true;
    mock.assert_fails("HF_HUB_OFFLINE");
    mock.settings.offline = false;
    mock.assert_downloads();
    mock.change(|state| state.status = Some(503));
    mock.assert_downloads();
    mock.settings.offline = true;
    mock.assert_downloads();
    assert_eq!(mock.sent("", "host"), []);
}

#[test]
fn deleted_blob_is_fetched_again() {
    let mock = Mock::start();
    fs::remove_file(mock.download().unwrap().join(SHARD).canonicalize().unwrap()).unwrap();
    mock.assert_downloads();
}

#[test]
fn refusals_say_what_to_do() {
    let mock = Mock::start();
    mock.change(|state| state.status = Some(401));
    mock.assert_fails("HF_TOKEN");
    mock.change(|state| state.status = Some(404));
    mock.assert_fails("no config.json");
    mock.change(|state| (state.status, _) = (None, state.files.remove(INDEX_FILE)));
    mock.assert_fails("only safetensors");
}

#[test]
fn names_from_the_hub_cannot_leave_the_cache() {
    let mock = Mock::start();
    mock.change(|state| state.etag = Some("../../outside"));
    mock.assert_fails("valid commit, ETag or size");
    let index = br#"{"weight_map": {"w": "../outside"}}"#.to_vec();
    mock.change(|state| (state.etag, _) = (None, state.files.insert(INDEX_FILE.into(), index)));
    mock.assert_fails("not a relative path");
}

#[test]
fn paths_are_not_taken_for_hub_ids() {
    for path in ["name", "./name", "../name", "/owner/name", "a/b/c", "~/name", "owner/name@../x", "owner/na me"] {
        assert!(ModelId::parse(path).is_none(), "{path}");
    }
    assert_eq!(ModelId::parse("owner/name-1.5@refs/pr/3").unwrap().revision, "refs/pr/3");
}

#[test]
fn cache_folder_follows_the_variables() {
    let cache =
        |variables: &[(&str, &str)]| settings(&[variables, &[("HOME", "/u"), ("HF_TOKEN", "t")]].concat()).cache;
    assert_eq!(cache(&[]), Path::new("/u/.cache/huggingface/hub"));
    assert_eq!(cache(&[("XDG_CACHE_HOME", "/x")]), Path::new("/x/huggingface/hub"));
    assert_eq!(cache(&[("XDG_CACHE_HOME", "/x"), ("HF_HOME", "~/h")]), Path::new("/u/h/hub"));
    assert_eq!(cache(&[("HF_HOME", "/h"), ("HF_HUB_CACHE", "/c")]), Path::new("/c"));
}
