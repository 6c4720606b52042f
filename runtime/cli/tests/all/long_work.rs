//! Progress, and Ctrl-C. Each command is given work that outlasts the test, and is stopped once it says that it is at
//! it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::os::fd::FromRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::ExitStatus;
use std::ptr::{null, null_mut};

use serde_json::json;
use tempfile::TempDir;

use crate::server::{Running, serve};
use crate::*;

/// In a process group of its own, with the default action for SIGINT, as a shell starts a command.
fn start(command: &mut Command) -> Running {
    let restore = || {
        // SAFETY: `signal` may be called between fork and exec.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        Ok(())
    };
    // SAFETY: as above.
    Running(unsafe { command.pre_exec(restore) }.process_group(0).spawn().unwrap())
}

fn read_until(stream: &mut impl Read, words: &str) -> String {
    let (mut seen, mut byte) = (Vec::new(), [0]);
    while !seen.ends_with(words.as_bytes()) {
        assert!(matches!(stream.read(&mut byte), Ok(1)), "no {words:?} in {}", String::from_utf8_lossy(&seen));
        seen.push(byte[0]);
    }
    String::from_utf8_lossy(&seen).into()
}

/// A negative id names a group.
fn interrupt(running: &mut Running, id: i32) -> ExitStatus {
    // SAFETY: the id is that of a child that has not been waited for, or of its group.
    assert_eq!(unsafe { libc::kill(id, libc::SIGINT) }, 0);
    running.0.wait().unwrap()
}

fn interrupt_group(mut running: Running) -> ExitStatus {
    let group = -(running.0.id() as i32);
    interrupt(&mut running, group)
}

#[track_caller]
fn interrupt_at(command: &mut Command, words: &str) {
    let mut running = start(command);
    let log = read_until(running.0.stderr.as_mut().unwrap(), words);
    assert!(!log.contains(['\r', '\u{1b}']), "{log:?}");
    assert_eq!(interrupt_group(running).signal(), Some(libc::SIGINT));
}

fn files_below(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

/// A `chat` whose hub sends a tenth of the weights, and then falls silent.
fn stalled_download(binary: &str, first_args: &[&str], home: &Path) -> Command {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut chat = command(binary, &[first_args, &["chat", "--model", "owner/name"]].concat());
    chat.env_clear().env("PATH", std::env::var("PATH").unwrap()).env("TERM", "xterm").env("HF_HOME", home);
    chat.env("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()));
    let (mut stalled, config) = (Vec::new(), fs::read_to_string(golden("qwen3.6-bf16/config.json")).unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(|line| line.ok().filter(|line| !line.is_empty()));
            let request = String::from_iter(lines);
            let (status, etag, bytes, body) = match () {
                _ if request.contains("/config.json ") => (200, "small", config.len(), config.clone()),
                _ if request.contains("/model.safetensors ") => (200, "large", 1000, "x".repeat(100)),
                _ => (404, "none", 0, String::new()),
            };
            let headers = format!("connection: close\r\nx-repo-commit: abc\r\netag: {etag}\r\ncontent-length: {bytes}");
            let body = if request.starts_with("HEAD") { "" } else { &body };
            let _ = write!(stream, "HTTP/1.1 {status} X\r\n{headers}\r\n\r\n{body}");
            stalled.push(stream);
        }
    });
    chat
}

#[test]
fn download_logs_plain_lines_and_an_interrupted_one_is_no_model() {
    let home = TempDir::new().unwrap();
    interrupt_at(&mut stalled_download(SINTER, &[], home.path()), "downloading: 100 B of 1000 B");
    let blobs = home.path().join("hub/models--owner--name/blobs");
    assert_eq!((fs::read(blobs.join("large.incomplete")).unwrap().len(), blobs.join("large").exists()), (100, false));
    let mut offline = command(SINTER, &["chat", "--model", "owner/name@abc"]);
    let outcome = offline.env("HF_HUB_CACHE", home.path().join("hub")).output().unwrap();
    assert!(String::from_utf8(outcome.stderr).unwrap().contains("has no whole owner/name"));
}

/// What the user sees and types at, and the end that a program gets.
fn open_terminal() -> [File; 2] {
    let mut ends = [0; 2];
    let size = libc::winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the call fills both descriptors, which nothing else then owns.
    unsafe {
        assert_eq!(libc::openpty(&mut ends[0], &mut ends[1], null_mut(), null(), &size), 0);
        ends.map(|end| File::from_raw_fd(end))
    }
}

/// A `chat` that has a terminal to itself, so that a typed Ctrl-C becomes its SIGINT.
fn chat_in_terminal(home: &Path, flags: &[&str]) -> (Running, File) {
    let [screen, terminal] = open_terminal();
    let mut chat = command(SINTER, &[&["chat", &golden("qwen3.6-bf16"), "--cpu-threads", "1"], flags].concat());
    chat.env("TERM", "xterm").env("XDG_STATE_HOME", home);
    chat.stdin(terminal.try_clone().unwrap()).stdout(terminal.try_clone().unwrap()).stderr(terminal);
    let take_terminal = || {
        // SAFETY: these system calls take no pointer, and may be made between fork and exec.
        unsafe { (libc::signal(libc::SIGINT, libc::SIG_DFL), libc::setsid(), libc::ioctl(0, libc::TIOCSCTTY, 0)) };
        Ok(())
    };
    // SAFETY: as above.
    (Running(unsafe { chat.pre_exec(take_terminal) }.spawn().unwrap()), screen)
}

#[test]
fn ctrl_c_stops_a_reply_even_before_its_first_token_and_the_chat_goes_on() {
    let (home, long) = (TempDir::new().unwrap(), "word ".repeat(20_000));
    let flags = ["--system", &long, "-c", "128k", "--prefill-chunk", "16"];
    let (mut running, mut screen) = chat_in_terminal(home.path(), &flags);
    read_until(&mut screen, "> ");
    screen.write_all(b"Hello\r").unwrap();
    read_until(&mut screen, "reading the prompt");
    screen.write_all(b"\x03").unwrap();
    read_until(&mut screen, "[stopped after 0 tokens]");
    read_until(&mut screen, "> ");
    screen.write_all(b"/exit\r").unwrap();
    assert!(running.0.wait().unwrap().success());
}

#[test]
fn a_paste_and_an_edited_line_are_messages_that_a_later_chat_recalls() {
    let home = TempDir::new().unwrap();
    // Types each of `keys` at a fresh prompt, and gives the length of each prompt that the model got.
    let session = |keys: &[&str]| {
        let (mut running, mut screen) = chat_in_terminal(home.path(), &["--max-tokens", "1"]);
        let mut lengths = Vec::new();
        for keys in keys.iter().flat_map(|keys| [keys, "/clear\r"]).chain(["\x04"]) {
            read_until(&mut screen, "\x1b[?2004h");
            screen.write_all(keys.as_bytes()).unwrap();
            if !["/clear\r", "\x04", "dropped\x03"].contains(&keys) {
                let shown = read_until(&mut screen, " prompt tokens");
                lengths.push(shown.rsplit('[').next().unwrap().to_owned());
            }
        }
        assert!(running.0.wait().unwrap().success());
        lengths
    };
    let typed = session(&["\x1b[200~one\rtwo\rthree\x1b[201~\r", "dropped\x03", "b\x1b[Da\r", " secret\r"]);
    let once = succeed(SINTER, &["chat", &golden("qwen3.6-bf16"), "--max-tokens", "1", "--prompt", "one\ntwo\nthree"]);
    assert!(once.log.contains(&format!("[{}", typed[0])), "{typed:?} {once:?}");

    let history = home.path().join("sinter/chat_history");
    assert_eq!(fs::read_to_string(&history).unwrap(), "#V2\none\\ntwo\\nthree\n/clear\nab\n/clear\n");
    assert_eq!([&history, history.parent().unwrap()].map(|path| path.metadata().unwrap().mode() & 0o077), [0, 0]);
    assert_eq!(session(&[&("\x1b[A".repeat(4) + "\r")]), typed[..1]);
}

#[test]
fn lines_that_arrive_together_are_all_sent_and_a_bad_byte_ends_no_chat() {
    let home = TempDir::new().unwrap();
    let (mut running, mut screen) = chat_in_terminal(home.path(), &["--max-tokens", "1"]);
    read_until(&mut screen, "> ");
    screen.write_all(b"\xff").unwrap();
    read_until(&mut screen, "not UTF-8");
    read_until(&mut screen, "> ");
    screen.write_all(b"one\rtwo\r/exit\r").unwrap();
    read_until(&mut screen, "/exit");
    assert!(running.0.wait().unwrap().success());
    assert_eq!(fs::read_to_string(home.path().join("sinter/chat_history")).unwrap(), "#V2\none\ntwo\n/exit\n");
}

#[test]
fn terminal_gets_a_bar() {
    let (home, [mut screen, terminal]) = (TempDir::new().unwrap(), open_terminal());
    let running = start(stalled_download(SINTER, &[], home.path()).stderr(terminal));
    read_until(&mut screen, "[=>              ] downloading: 100 B of 1000 B");
    assert_eq!(interrupt_group(running).signal(), Some(libc::SIGINT));
}

#[test]
fn first_process_of_a_container_can_be_interrupted() {
    let flags = ["--user", "--map-root-user", "--pid", "--fork", "--kill-child"];
    if !command("unshare", &flags).arg("true").output().is_ok_and(|outcome| outcome.status.success()) {
        return eprintln!("skipped: this system gives no process a namespace of its own");
    }
    let home = TempDir::new().unwrap();
    let mut running = start(&mut stalled_download("unshare", &[&flags[..], &[SINTER]].concat(), home.path()));
    read_until(running.0.stderr.as_mut().unwrap(), "downloading: ");
    assert_eq!(interrupt_group(running).code(), Some(128 + libc::SIGINT));
}

#[test]
fn interrupted_compiler_leaves_no_kernel_in_the_cache() {
    let (cache, tools) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let compiler = tools.path().join("slow");
    fs::write(&compiler, "#!/bin/sh\necho half > batch.so\nexec sleep 600\n").unwrap();
    fs::set_permissions(&compiler, fs::Permissions::from_mode(0o755)).unwrap();
    let mut check = command(IR_CHECK, &["--model", &golden("qwen3.6-bf16"), "--layers", "1", "--device", "emulator"]);
    interrupt_at(check.env("SINTER_CACHE_DIR", cache.path()).env("CXX", &compiler), "compiling kernels: 0 of");
    let left = files_below(cache.path());
    assert!(left.iter().any(|file| file.ends_with("batch.so")), "{left:?}");
    assert!(left.iter().all(|file| !file.parent().unwrap().ends_with("emulator")), "{left:?}");
}

/// A checkpoint of one large matrix, in a sparse file. Making up its weights and encoding them takes many seconds.
fn hollow_model() -> TempDir {
    let (folder, bytes) = (TempDir::new().unwrap(), 2u64 << 28);
    let graph = r#"Model(version: 1, main: { "x": Gather(index: "token", at: "m", table: "[1 << 20, 256]") })"#;
    let header = json!({ "m.weight": { "dtype": "BF16", "shape": [1 << 20, 256], "data_offsets": [0, bytes] } });
    let header = header.to_string().into_bytes();
    let mut file = File::create(folder.path().join("model.safetensors")).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + bytes).unwrap();
    fs::write(folder.path().join("graph.ron"), graph).unwrap();
    fs::write(folder.path().join("config.json"), "{}").unwrap();
    fs::copy(golden("qwen3.6-bf16/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    folder
}

#[test]
fn interrupted_checkpoint_is_no_model_and_loading_can_be_interrupted() {
    let model = hollow_model();
    let slowly = |args: &[&str]| {
        let mut command = command(SINTER, args);
        command.args(["--model", ".", "--graph", "graph.ron", "--dummy-weight", "--quantize", "dense=nvfp4"]);
        command.current_dir(model.path()).env("RAYON_NUM_THREADS", "1");
        command
    };
    interrupt_at(&mut slowly(&["checkpoint", "--out", "out"]), " to out\n");
    fail(SINTER, &["inspect", "--model", &text(&model.path().join("out"))], "run it again");
    interrupt_at(&mut slowly(&["serve", "--port", "0"]), "CPU: ");
}

#[test]
fn measuring_and_checking_say_how_far_they_are() {
    let (model, scratch) = (golden("qwen3.6-bf16"), TempDir::new().unwrap());
    let story = text(&scratch.path().join("story.txt"));
    fs::write(&story, "The river runs past the mill. ".repeat(4000)).unwrap();
    let eval = ["eval", "--text", &story, "--quantize", "head=bf16", "--max-tokens", "60000", "--window", "60000"];
    let cases = [
        (SINTER, &["bench", "--columns", "decode", "--runs", "1000"][..], "timing runs of Decode: "),
        (SINTER, &["bench", "--context-sweep", "--max-context", "200000"], "filling the context: "),
        (SINTER, &["chat", "--prompt", &"a b ".repeat(25_000), "--max-context", "120000"], "reading the prompt: "),
        (SINTER, &eval, "predicting tokens: "),
        (IR_CHECK, &["--decode-steps", "100000"], "checking steps: "),
    ];
    // Each has to run for seconds before it says anything.
    std::thread::scope(|scope| {
        for (binary, args, words) in cases {
            let flags = ["--model", &model, "--cpu-threads", "1"];
            scope.spawn(move || interrupt_at(command(binary, args).args(flags), words));
        }
    });
}

#[test]
fn server_stops_cleanly_once_it_is_ready() {
    let (mut server, exchange) = serve(&["serve", "--model", &golden("qwen3.6-bf16"), "--port", "0"]);
    assert!(
        exchange("POST /v1/completions", json!({ "prompt": [5], "max_tokens": 1 }).to_string())["usage"].is_object()
    );
    let id = server.0.id() as i32;
    assert_eq!(interrupt(&mut server, id).code(), Some(0));
}

#[test]
fn repeated_interrupts_do_not_wait_for_a_long_step() {
    let flags = ["--port", "0", "--max-context", "32768", "--prefill-chunk", "32768", "--cpu-threads", "1"];
    let (mut server, exchange) = serve(&[&["serve", "--model", &golden("qwen3.6-bf16")], &flags[..]].concat());
    let (exchange, id) = (&exchange, server.0.id() as i32);
    std::thread::scope(|scope| {
        let request = json!({ "prompt": vec![5; 32_000], "max_tokens": 1 }).to_string();
        let reply = scope.spawn(move || exchange("POST /v1/completions", request));
        let running = "vllm:num_requests_running{model_name=\"qwen3.6-bf16\"} 1";
        while !reply.is_finished() && !exchange("GET /metrics", String::new()).as_str().unwrap().contains(running) {
            std::thread::yield_now();
        }
        while server.0.try_wait().unwrap().is_none() {
            // SAFETY: the id is that of a child that has not been waited for.
            unsafe { libc::kill(id, libc::SIGINT) };
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        // Had the step ended, the request would have had an answer or an error.
        assert_eq!(reply.join().unwrap(), "");
    });
}

#[test]
fn a_missing_tokenizer_is_reported_before_the_weights_are_downloaded() {
    let home = TempDir::new().unwrap();
    interrupt_at(&mut stalled_download(SINTER, &[], home.path()), "owner/name has no tokenizer.json");
}
