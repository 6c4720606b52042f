//! The order in which a server with several models answers, loads and unloads.

use std::sync::{Arc, Mutex};

use serde_json::json;
use sinter_engine::Health;

use super::harness::*;
use crate::{Offer, ServerOptions};

#[test]
fn a_switch_waits_for_running_requests_and_later_ones_wait_for_it() {
    let loaded = Arc::new(Mutex::new(Vec::new()));
    let for_loader = loaded.clone();
    let load = move |index| {
        for_loader.lock().unwrap().push(index);
        if index == 2 { Err("no room".into()) } else { Ok((model(), Arc::new(Stage::default()).engine(UNCACHED))) }
    };
    let other_names = vec!["second".into(), "broken".into()];
    let offer = Offer { other_names, unload_after: None, waiting_requests: 1, load: Arc::new(load) };
    let live = Live::with(
        ServerOptions { offer: Some(offer), hub_ids: vec![None, Some("owner/second".into())], ..options() },
        UNCACHED,
    );
    let client = live.client;
    let ask = move |name: &str| client.post("/v1/completions", &json!({"model": name, "prompt": "Hi"}));
    let ask_aside = |name: &'static str| std::thread::spawn(move || ask(name));

    live.script("12");
    live.stage.allow(Some(0));
    let running = ask_aside("scripted");
    wait_until(|| live.engine.stats().running + live.engine.stats().waiting == 1);
    // One of these has the turn, one waits for it, and one finds the queue full.
    let mut switching = Vec::from(["second"; 3].map(ask_aside));
    wait_until(|| switching.iter().any(|thread| thread.is_finished()));
    let refused = switching.swap_remove(switching.iter().position(|thread| thread.is_finished()).unwrap());
    refused.join().unwrap().assert_error(503, "waiting for a model");
    ask("scripted").assert_error(503, "waiting for a model");
    assert!(loaded.lock().unwrap().is_empty() && client.get("/health").status == 200);

    live.stage.allow(None);
    assert_eq!(running.join().unwrap().json()["choices"][0]["text"], "12");
    switching.into_iter().for_each(|thread| assert_eq!(thread.join().unwrap().json()["model"], "second"));
    assert_eq!(live.engine.health(), Health::Stopped);

    ask("broken").assert_error(500, "broken cannot be loaded: no room");
    ask("unknown").assert_error(404, "name one of scripted, second, broken");
    assert_eq!(ask("").json()["model"], "second");
    assert_eq!(ask("owner/second").json()["model"], "second");
    assert_eq!(*loaded.lock().unwrap(), [1, 2, 1]);
}
