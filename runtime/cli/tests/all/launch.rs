//! `sinter launch`, with shell scripts for agents. `tests/e2e/agents.py` runs the real ones.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;
use tempfile::TempDir;

use crate::server::Running;
use crate::*;

/// Runs `sinter launch` in a home of its own, where `script` is each agent.
fn launch(script: Option<&str>, args: &[&str]) -> Outcome {
    launch_in(&TempDir::new().unwrap(), script, args)
}

fn launch_in(home: &TempDir, script: Option<&str>, args: &[&str]) -> Outcome {
    for (name, script) in ["claude", "codex", "opencode"].into_iter().filter_map(|name| Some((name, script?))) {
        // A shell writes the file, as one that another test's child inherited open could not be run.
        let write = ["-c", r#"printf '#!/bin/sh\n%s\n' "$1" > "$0""#, &text(&home.path().join(name)), script];
        succeed("sh", &write);
        fs::set_permissions(home.path().join(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let mut launch = command(SINTER, &[&["launch"], args].concat());
    launch
        .env("CLAUDE_CONFIG_DIR", home.path())
        .env("CODEX_HOME", home.path())
        .env_remove("no_proxy")
        .env_remove("NO_PROXY");
    let output = launch.env("PATH", home.path()).env("XDG_STATE_HOME", home.path()).output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let server_logs = home.path().join("sinter").read_dir().into_iter().flatten();
    let server_log = String::from_iter(server_logs.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()));
    Outcome { status: output.status.code(), out, log: log + &server_log }
}

#[track_caller]
fn refuse(args: &[&str], words: &str) {
    let outcome = launch(Some("echo ran"), args);
    assert!(outcome.status == Some(2) && outcome.log.contains(words) && outcome.out.is_empty(), "{outcome:?}");
}

const PRINT_CONFIG: &str = r#"printf '%s\n' "$OPENCODE_CONFIG_CONTENT" "$@"; exit 7"#;

fn provider(outcome: &Outcome) -> Value {
    assert_eq!(outcome.status, Some(7), "{outcome:?}");
    serde_json::from_str::<Value>(outcome.out.lines().next().unwrap()).unwrap()["provider"]["sinter"].take()
}

#[test]
fn a_server_is_started_with_the_flags_and_stops_with_the_agent() {
    let model = golden("qwen3.6-bf16");
    let flags = ["--port", "0", "-c", "2k", "--served-model-name", "a \"b\"", "--text-model-only", "--api-key", "hush"];
    let outcome =
        launch(Some(PRINT_CONFIG), &[&["opencode", &model], &flags[..], &["--", "run", "-t", "x y"]].concat());
    let provider = provider(&outcome);
    let served = &provider["models"]["a \"b\""];
    assert!(served["limit"]["context"] == 2048 && served["limit"]["output"] == 512 && served["attachment"] == false);
    assert!(provider["options"]["apiKey"] == "hush" && outcome.out.ends_with("\nrun\n-t\nx y\n"), "{outcome:?}");
    assert!(outcome.log.contains("--prefix-cache-dir") && outcome.log.contains("-c 64k"), "{outcome:?}");
    assert!(outcome.log.contains("stopping") && !outcome.log.contains("refused"), "{outcome:?}");
    let url = provider["options"]["baseURL"].as_str().unwrap();
    assert!(TcpStream::connect(&url["http://".len()..url.len() - "/v1".len()]).is_err());

    refuse(&[&["codex", &model, "--dry-run"], &flags[..]].concat(), "a --port other than 0");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    for agent in ["claude", "codex", "opencode"] {
        let shown = launch(None, &[&[agent, &model, "--dry-run", "--port", &port], &flags[2..]].concat());
        assert!(shown.out.starts_with("SINTER_API_KEY=YOUR_KEY sinter serve "), "{shown:?}");
        assert!(
            shown.out.contains("/health") && shown.out.replace(&port, "").matches("2048").count() == 1,
            "{shown:?}"
        );
        assert!(!shown.out.contains("hush") && !shown.log.contains("API server"), "{shown:?}");
    }
}

#[test]
fn a_running_server_is_found_and_left_running() {
    let models = [golden("flash-next-bf16"), golden("qwen3.6-bf16")];
    let args = ["serve", &models[0], &models[1], "--port", "0", "-c", "256", "--api-key", "hush"];
    let mut server = Running(command(SINTER, &args).spawn().unwrap());
    let mut log = BufReader::new(server.0.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    let ready = log.find(|line| line.contains("API server is ready")).unwrap();
    let port = ready.rsplit(':').next().unwrap().split(' ').next().unwrap();
    let start = ["opencode", "--port", port, "--api-key", "hush"];

    for (named, name) in [(&[][..], "flash-next-bf16"), (&[&*models[1]], "qwen3.6-bf16"), (&[], "qwen3.6-bf16")] {
        let provider = provider(&launch(Some(PRINT_CONFIG), &[&start[..], named].concat()));
        assert_eq!(provider["models"][name]["limit"]["context"], 256, "{provider}");
    }
    refuse(&[&start[..], &["other"]].concat(), "offers flash-next-bf16, qwen3.6-bf16, and not other");
    refuse(&[&start[..], &["other/qwen3.6-bf16"]].concat(), "and not other/qwen3.6-bf16");
    let stopped = launch(
        Some(r#"printf %s "$2"; /bin/sleep 0.2; kill -TERM $PPID; exec /bin/sleep 9"#),
        &[&["claude"], &start[1..]].concat(),
    );
    assert!(stopped.status == Some(143) && stopped.out.ends_with(".json"), "{stopped:?}");
    assert!(!Path::new(&stopped.out).exists(), "the file with the key was left behind");
    refuse(&[&start[..], &["-c", "1k"]].concat(), "--max-context=1k cannot apply");
    refuse(&start[..3], "set SINTER_API_KEY");
    refuse(&[&start[..4], &["wrong"]].concat(), "set SINTER_API_KEY");
}

#[test]
fn each_obstacle_comes_with_its_remedy() {
    let missing = launch(None, &["codex", "--port", "0", &golden("qwen3.6-bf16")]);
    assert!(missing.status == Some(2) && missing.log.contains("npm install -g @openai/codex"), "{missing:?}");
    refuse(&["codex", "--port", "0"], "sinter launch codex MODEL");
    refuse(&["claude", "--port", "0", "--", "-p", "a", "--settings=mine.json"], "settings.local.json");
    refuse(&["codex", "--port", "0", "absent"], "sinter list");
    refuse(&["codex", "--port", "0", &golden("qwen3.6-bf16"), "--ram-limit", "1KiB"], "raise --ram-limit");

    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port().to_string();
    let other = std::thread::spawn(move || {
        let mut stream = holder.accept().unwrap().0;
        let request =
            String::from_iter(BufReader::new(&stream).lines().map_while(|l| l.ok().filter(|l| !l.is_empty())));
        stream.write_all(b"HTTP/1.1 401 X\r\ncontent-length: 2\r\n\r\n{}").unwrap();
        request
    });
    refuse(&["claude", "--port", &port, "--api-key", "hush"], "another program holds");
    assert!(!other.join().unwrap().contains("hush"));
}

#[test]
fn the_agents_own_settings_cannot_send_the_conversation_elsewhere() {
    let (home, model) = (TempDir::new().unwrap(), golden("qwen3.6-bf16"));
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let show = |agent: &str, more: &[&str]| {
        launch_in(&home, None, &[&[agent, &model, "--dry-run", "--port", &port], more].concat())
    };
    fs::write(home.path().join("settings.json"), r#"{"env": {"no_proxy": ".own.test"}}"#).unwrap();
    let claude = show("claude", &[]).out;
    for name in ["no_proxy", "NO_PROXY"] {
        assert!(claude.contains(&format!(r#""{name}": ".own.test,127.0.0.1""#)), "{claude}");
    }
    for (list, status) in [("localhost", 2), ("'localhost, 127.0.0.1'", 0), ("127.0.0.0/8", 0)] {
        fs::write(home.path().join(".env"), format!("HTTP_PROXY=http://proxy.test\nNO_PROXY={list}\n")).unwrap();
        let codex = show("codex", &[]);
        assert_eq!((codex.status, codex.log.contains("Add 127.0.0.1")), (Some(status), status == 2), "{codex:?}");
        assert_eq!(codex.out.contains("review_model"), status == 0);
    }
    assert!(show("opencode", &[]).out.contains(r#""build":{"model":"sinter/qwen3.6-bf16"}"#));

    assert!(show("claude", &["--chat-template", "absent.jinja"]).log.contains("does not exist"));
    let waiting = Vec::from_iter(claude.lines().skip(1).take(1)).concat();
    assert_eq!(command("sh", &["-c", &format!("false & wait; {waiting}")]).output().unwrap().status.code(), Some(0));
}
