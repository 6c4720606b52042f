//! The server's life: listening while the weights load, serving, and stopping.

mod access;
mod body;
mod choices;
mod connections;
mod exchange;
mod heap;
mod markdown;
mod metrics;
mod models;
mod page;
mod prepare;
mod refusal;
mod routes;

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use body::Bodies;
use models::Models;
pub use models::Offer;
use sinter_chat::{Error, TextModel, ids};
use sinter_engine::{Engine, Health};
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Semaphore, oneshot, watch};

/// Tokenising takes many times a prompt's size in memory, so only this many requests do it at once.
const PREPARING_REQUESTS: usize = 4;
/// For the threads that prepare requests. A stack overflow would end the process, and templates recurse.
const STACK_BYTES: usize = 32 << 20;
/// How long the errors of requests that were cut short get to reach their clients.
const FLUSH: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct ServerOptions {
    pub host: String,
    /// 0 takes any free port.
    pub port: u16,
    /// The id in `/v1/models` and in replies. Requests may name any model, unless others are offered.
    pub served_model_name: String,
    /// For the card of each model, by which `sinter launch` knows it under any name.
    pub source_digests: Vec<String>,
    /// For each model that has one, the hub id, which a request may give in place of its name.
    pub hub_ids: Vec<Option<String>>,
    /// Without it, the first model is the only one, and stays loaded.
    pub offer: Option<Offer>,
    pub api_key: Option<String>,
    /// The web origins that may call, such as `https://example.com`, or `*` for all.
    pub cors_origins: Vec<String>,
    /// The limit for chat requests that set none.
    pub max_output_tokens: usize,
    /// The limit on reasoning for requests that set none.
    pub thinking_budget: Option<usize>,
    /// Whether the log gets each request's parameters and rendered prompt.
    pub log_requests: bool,
    /// The limit on one request's body. All bodies together may take twice as much.
    pub max_body_bytes: usize,
    /// The longest silence in a stream.
    pub keep_alive: Duration,
    /// How long a connection may take to send the headers of its next request.
    pub header_timeout: Duration,
    /// How long running requests may go on after the server is told to stop.
    pub shutdown_grace: Duration,
}

impl Default for ServerOptions {
    fn default() -> Self {
        ServerOptions {
            host: "127.0.0.1".into(),
            port: 1919,
            served_model_name: "model".into(),
            source_digests: Vec::new(),
            hub_ids: Vec::new(),
            offer: None,
            api_key: None,
            cors_origins: Vec::new(),
            max_output_tokens: 32_768,
            thinking_budget: None,
            log_requests: false,
            max_body_bytes: 256 << 20,
            keep_alive: Duration::from_secs(5),
            header_timeout: Duration::from_secs(60),
            shutdown_grace: Duration::from_secs(10),
        }
    }
}

struct State {
    options: ServerOptions,
    models: Arc<Models>,
    created: u64,
    is_loopback: bool,
    preparing: Arc<Semaphore>,
    /// Large bodies take turns among themselves, and leave the others alone.
    preparing_large: Arc<Semaphore>,
    bodies: Bodies,
    /// Whether a request has come since the heap was trimmed.
    heap_is_dirty: AtomicBool,
}

fn json_response(text: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}

/// Stops a server from another thread, as an interrupt does.
#[derive(Clone)]
pub(crate) struct Stopper(watch::Sender<bool>);

impl Stopper {
    pub fn stop(&self) {
        self.0.send_replace(true);
    }

    async fn stopped(self) {
        let _ = self.0.subscribe().wait_for(|stop| *stop).await;
    }
}

/// A listening server. Until `serve` gives it an engine, it answers 503 to whatever needs one.
pub struct Server {
    state: Arc<State>,
    address: SocketAddr,
    stopper: Stopper,
    runtime: Arc<Runtime>,
    /// Closes when the last connection has.
    open: watch::Receiver<()>,
}

impl Server {
    pub fn bind(model: TextModel, options: ServerOptions) -> Result<Server, Error> {
        access::check_options(&options)?;
        let failed = |error| Error(format!("cannot listen on {}:{}: {error}", options.host, options.port));
        let listener = TcpListener::bind((options.host.trim_matches(['[', ']']), options.port));
        let listener = listener.map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => Error(format!("{}. Stop the program that holds it, or give --port", failed(error))),
            _ => failed(error),
        })?;
        let address = listener.local_addr().map_err(failed)?;
        let runtime = Arc::new(
            tokio::runtime::Builder::new_current_thread()
                .thread_stack_size(STACK_BYTES)
                .enable_all()
                .build()
                .map_err(failed)?,
        );
        listener.set_nonblocking(true).map_err(failed)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) }).map_err(failed)?;
        if !address.ip().is_loopback() && options.api_key.is_none() {
            tracing::warn!("anyone who can reach {address} can use this server; set --api-key to require a key");
        }
        let state = Arc::new(State {
            models: Arc::new(Models::new(model, &options)),
            options: options.clone(),
            is_loopback: address.ip().is_loopback(),
            created: ids::unix_seconds(),
            preparing: Arc::new(Semaphore::new(PREPARING_REQUESTS)),
            preparing_large: Arc::new(Semaphore::new(1)),
            bodies: Bodies::new(options.max_body_bytes),
            heap_is_dirty: AtomicBool::new(true),
        });

        let stopper = Stopper(watch::Sender::new(false));
        let (closing, open) = watch::channel(());
        let serving = connections::accept(listener, state.clone(), stopper.clone());
        let for_thread = runtime.clone();
        let drive = move || {
            for_thread.block_on(serving);
            drop(closing);
        };
        std::thread::Builder::new().name("http".into()).spawn(drive).map_err(failed)?;
        Ok(Server { state, address, stopper, runtime, open })
    }

    #[cfg(test)]
    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Logs `API server is ready`, and blocks until SIGINT or SIGTERM. The engine's failure is an error.
    ///
    /// On stopping, the port closes and running requests get `shutdown_grace` to finish; a second signal ends it. A
    /// third does not wait for the engine's step.
    pub fn serve(self, engine: Engine) -> Result<(), Error> {
        if let Health::Failed(cause) = engine.health() {
            return Err(Error(format!("the engine cannot start: {cause}")));
        }
        let (context, models) = (engine.limits().context_tokens, self.state.models.clone());
        models.start(engine);
        self.runtime.block_on(async {
            let mut signals = Signals::new().map_err(|error| Error(format!("cannot handle signals: {error}")))?;
            tracing::info!("API server is ready at http://{} with a context of {context} tokens", self.address);
            let outcome = tokio::select! {
                () = signals.next() => Ok(()),
                () = self.stopper().stopped() => Ok(()),
                outcome = models.engine_ended() => outcome,
                never = models.unload_when_idle() => match never {},
                never = heap::trim_when_idle(&self.state) => match never {},
            };
            tracing::info!("stopping");
            self.stopper.stop();
            tokio::select! {
                () = signals.next() => {}
                () = self.closed(self.state.options.shutdown_grace) => {}
            }
            // The engine first ends its step, which may be long.
            let (sender, has_ended) = oneshot::channel();
            let end = move || {
                models.shut_down();
                sender.send(())
            };
            std::thread::Builder::new().spawn(end).map_err(|error| Error(format!("cannot stop: {error}")))?;
            tokio::select! {
                () = signals.next() => {}
                _ = has_ended => self.closed(FLUSH).await,
            }
            outcome
        })
    }

    async fn closed(&self, patience: Duration) {
        let _ = tokio::time::timeout(patience, self.open.clone().changed()).await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopper.stop();
    }
}

struct Signals([Signal; 2]);

impl Signals {
    fn new() -> std::io::Result<Self> {
        Ok(Signals([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
