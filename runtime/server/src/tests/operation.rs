//! Starting, guarding, losing clients and stopping.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use super::harness::*;
use crate::{Server, ServerOptions};

const CHAT: &str = "/v1/chat/completions";

/// A request that any of the three chat APIs takes.
fn hello(stream: bool) -> Value {
    json!({"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "enable_thinking": false, "stream": stream})
}

#[test]
fn the_port_is_held_while_the_weights_load() {
    let server = Server::bind(model(), options()).unwrap();
    let client = Client(server.address());
    for answer in [client.get("/health"), client.post(CHAT, &hello(true))] {
        answer.assert_error(503, "loading");
        assert!(answer.head.contains("retry-after"));
    }
    let taken = Server::bind(model(), ServerOptions { port: client.0.port(), ..options() }).err().unwrap();
    assert!(taken.0.contains(&format!("cannot listen on {}", client.0)), "{taken}");
}

#[test]
fn the_model_its_metrics_and_the_page_are_served() {
    let live = Live::with(ServerOptions { served_model_name: "a\"\nb".into(), ..options() }, UNCACHED);
    let card = &live.client.get("/v1/models").json()["data"][0];
    assert_eq!(json!([card["id"], card["max_model_len"]]), json!(["a\"\nb", CONTEXT_TOKENS]));
    live.whole(CHAT, &hello(false), "12");
    let label = r#"model_name="a\"\nb""#;
    let lines = [
        format!("vllm:generation_tokens_total{{{label}}} 3\n"),
        format!("vllm:request_success_total{{{label},finished_reason=\"stop\"}} 1\n"),
        format!("vllm:time_to_first_token_seconds_bucket{{{label},le=\"+Inf\"}} 1\n"),
        format!("vllm:time_to_first_token_seconds_bucket{{{label},le=\"300.0\"}} 1\n"),
        "# TYPE vllm:generation_tokens_total counter\n".into(),
    ];
    wait_until(|| lines.iter().all(|line| live.client.get("/metrics").body.contains(line)));
    for file in super::repository().join("runtime/server/page").read_dir().unwrap() {
        let page =
            live.client.get(&format!("/page/{}", file.unwrap().file_name().display()).replace("page/index.html", ""));
        assert!(page.head.contains("content-security-policy: default-src 'none'"));
        assert!(!page.body.contains("://") && !page.body.contains("innerHTML"));
    }
    let parse = |text: &str| live.client.post("/page/markdown", &json!({"text": text}));
    assert_eq!(parse("a").json(), json!({"blocks": [[{"tag": "p"}, "a", null]]}));
    parse(&"a".repeat(300 << 10)).assert_error(400, "262144 bytes");
}

#[test]
fn malformed_and_oversized_requests_are_refused() {
    let live = Live::with(ServerOptions { max_body_bytes: 8 << 20, ..options() }, UNCACHED);
    let post = |headers, body: &[u8]| live.client.open(&format!("POST {CHAT}"), headers, body).answer();
    post("", b"{\"messages\": ").assert_error(400, "not valid JSON");
    post("", b"\"\xFF\"").assert_error(400, "not valid JSON");
    post("", b"[]").assert_error(400, "must be a JSON object");
    post("", &[b'['; 10_000]).assert_error(400, "nested more than 64");
    post("Content-Length: 100000000\r\n", b"").assert_error(413, "8 MiB");
    let size = (8 << 20) + 1;
    let undeclared = [format!("{size:x}\r\n").into_bytes(), vec![b' '; size]].concat();
    post("Transfer-Encoding: chunked\r\n", &undeclared).assert_error(413, "8 MiB");
    // This client, like most, sends all of a body before it reads.
    post("", &vec![b' '; 3 * size]).assert_error(413, "8 MiB");
    post("", format!("[{}0]", "0,".repeat(2_000_000)).as_bytes()).assert_error(413, "2000000 values");
    live.client.get("/v2").assert_error(404, "/v2");
    live.client.get(CHAT).assert_error(405, "takes POST");
    let brackets = json!({"messages": [{"role": "user", "content": format!("\\\"{}", "[".repeat(100))}]});
    live.whole(CHAT, &brackets, "");
}

#[test]
fn large_bodies_wait_for_memory_and_small_ones_do_not() {
    const BYTES: usize = 2 << 20;
    let live = Live::with(ServerOptions { max_body_bytes: BYTES, ..options() }, UNCACHED);
    // The server asks for a body only once it has room for it.
    let announce =
        || live.client.open("POST /tokenize", &format!("Expect: 100-continue\r\nContent-Length: {BYTES}\r\n"), b"");
    let [mut first, _second] = [(); 2].map(|()| {
        let mut connection = announce();
        connection.read_until("100 Continue", 1);
        connection
    });
    let mut third = announce();
    live.whole(CHAT, &hello(false), "12");
    assert!(third.is_silent());
    first.write(format!("{{\"prompt\": \"a\"}}{}", " ".repeat(BYTES - 15)).as_bytes());
    first.read_until("\"count\":1", 1);
    third.read_until("100 Continue", 1);
}

#[test]
fn the_key_guards_all_but_health_and_the_page() {
    let live = Live::with(ServerOptions { api_key: Some("secret".into()), ..options() }, UNCACHED);
    let status = |headers| live.client.open("GET /v1/models", headers, b"").answer().status;
    assert_eq!(["Authorization: Bearer secret\r\n", "x-api-key: secret\r\n"].map(status), [200; 2]);
    assert_eq!(
        ["", "Authorization: Bearer secre\r\n", "x-api-key: secrets\r\n", "x-api-key: \r\n"].map(status),
        [401; 4]
    );
    assert_eq!(["/health", "/", "/metrics", "/nowhere"].map(|path| live.client.get(path).status), [200, 200, 401, 401]);
    live.client.post("/v1/messages", &hello(false)).assert_error(401, "API key");
    live.client.post("/page/markdown", &json!({"text": ""})).assert_error(401, "API key");
    assert!(Server::bind(model(), ServerOptions { api_key: Some(String::new()), ..options() }).is_err());
}

#[test]
fn only_listed_origins_may_call() {
    let live = Live::with(ServerOptions { cors_origins: vec!["https://Listed.test".into()], ..options() }, UNCACHED);
    let from = |line, origin: &str| {
        let headers = format!("Origin: {origin}\r\nAccess-Control-Request-Headers: x-api-key\r\n");
        live.client.open(line, &headers, b"").answer()
    };
    let preflight = from("OPTIONS /v1/messages", "https://listed.test");
    assert!(preflight.head.contains("access-control-allow-origin: https://listed.test"));
    assert!(preflight.head.contains("access-control-allow-headers: x-api-key"));
    let other = from("POST /v1/completions", "https://other.test");
    other.assert_error(403, "--cors-origins");
    assert!(!other.head.contains("access-control"));
    assert_eq!(from("GET /v1/models", &format!("http://{}", live.client.0)).status, 200);
}

#[test]
fn a_connection_that_never_ends_its_headers_is_closed() {
    let server =
        Server::bind(model(), ServerOptions { header_timeout: Duration::from_millis(50), ..options() }).unwrap();
    let mut stream = TcpStream::connect(server.address()).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    stream.write_all(b"POST /v1/messages HTTP/1.1\r\nHost: a").unwrap();
    stream.read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn padding_rows_are_never_sampled() {
    let (live, padding) = (Live::start(), (VOCABULARY - 1).to_string());
    let request = json!({"prompt": "Hi", "temperature": 0, "logit_bias": {padding: 100}});
    assert_eq!(live.whole("/v1/completions", &request, "fine")["choices"][0]["text"], "fine");
}

#[test]
fn a_client_that_leaves_stops_costing() {
    for stream in [false, true] {
        let live = Live::start();
        live.script(&"7".repeat(1000));
        live.stage.allow(Some(3));
        let connection = live.client.send(CHAT, &hello(stream));
        wait_until(|| live.stage.script().steps == 4);
        drop(connection);
        wait_until(|| live.client.get("/metrics").body.contains("finished_reason=\"abort\"} 1"));
        live.stage.allow(None);
        wait_until(|| live.engine.stats().running == 0);
        assert_eq!((live.stage.script().steps, live.engine.stats().pages_used), (4, 0));
    }
}

#[test]
fn streams_are_kept_alive_while_the_engine_is_busy() {
    let live = Live::with(ServerOptions { keep_alive: Duration::from_millis(5), ..options() }, UNCACHED);
    for (path, sign) in
        [(CHAT, ": ping"), ("/v1/messages", "event: ping"), ("/v1/responses", "event: response.in_progress")]
    {
        live.stage.allow(Some(0));
        let mut connection = live.client.send(path, &hello(true));
        connection.read_until(sign, 3);
        live.stage.allow(None);
        assert_eq!(connection.answer().status, 200);
    }
}

#[test]
fn a_full_queue_asks_for_a_retry() {
    let live = Live::start();
    live.stage.allow(Some(0));
    let accepted = [(); 2].map(|()| {
        let mut connection = live.client.send(CHAT, &hello(true));
        connection.read_until("assistant", 1);
        connection
    });
    let refused = live.client.post(CHAT, &hello(true));
    refused.assert_error(503, "waiting");
    assert!(refused.head.contains("retry-after"));
    live.stage.allow(None);
    assert!(accepted.into_iter().all(|connection| connection.answer().body.ends_with("data: [DONE]\n\n")));
}

#[test]
fn a_failed_engine_fails_its_streams_and_the_server() {
    let causes =
        [(CHAT, "/error/message"), ("/v1/messages", "/error/message"), ("/v1/responses", "/response/error/message")];
    for (path, cause) in causes {
        let mut live = Live::start();
        live.stage.script().broken = true;
        let last = live.client.post(path, &hello(true)).events().pop().unwrap();
        assert!(joined([&last], cause).contains("the device is lost"), "{last}");
        assert!(live.join().unwrap_err().0.contains("the device is lost"));
    }
}

#[test]
fn stopping_closes_the_port_and_lets_requests_finish() {
    let mut live = Live::with(ServerOptions { shutdown_grace: Duration::from_secs(600), ..options() }, UNCACHED);
    live.script("123");
    live.stage.allow(Some(0));
    let mut connection = live.client.send(CHAT, &hello(true));
    connection.read_until("assistant", 1);
    live.stopper.stop();
    wait_until(|| TcpStream::connect(live.client.0).is_err());
    live.stage.allow(None);
    assert_eq!(joined(&connection.answer().events(), "/choices/0/delta/content"), "123");
    live.join().unwrap();
}
