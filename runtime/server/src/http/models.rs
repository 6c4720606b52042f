//! The models on offer, of which one at a time is in memory.
//!
//! Requests take turns, in the order of their arrival, at getting a `Lease`. One that names another model than the
//! loaded one keeps its turn until every lease has ended and its own model has loaded, so it cannot be starved. A request
//! only ever chooses an index among the offered names: its text reaches no path and no hub.

use std::convert::Infallible;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sinter_chat::{Error, ErrorKind, RequestError, TextModel, quoted};
use sinter_engine::{Engine, Health};
use tokio::sync::{OwnedMutexGuard, Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::metrics::Metrics;
use super::{STACK_BYTES, ServerOptions};
use crate::api::{Served, responses};

const POLL: Duration = Duration::from_millis(200);
/// A client that stops reading its stream keeps its lease. The model goes anyway once its engine has been idle so long.
const STALLED: Duration = Duration::from_secs(30);

type Load = dyn Fn(usize) -> Result<(TextModel, Engine), String> + Send + Sync;

/// What a server needs in order to unload its first model, and to load that or another.
#[derive(Clone)]
pub struct Offer {
    pub other_names: Vec<String>,
    pub unload_after: Option<Duration>,
    /// How many requests may wait behind the one whose model is being loaded.
    pub waiting_requests: usize,
    /// Takes 0 for the first model, and counts on through `other_names`.
    pub load: Arc<Load>,
}

impl fmt::Debug for Offer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Offer").field("other_names", &self.other_names).finish_non_exhaustive()
    }
}

/// A request's hold on the loaded model.
pub struct Lease {
    pub served: Served,
    pub metrics: Arc<Metrics>,
    engine: Result<Engine, RequestError>,
    _hold: watch::Receiver<()>,
}

impl Lease {
    pub fn ready_engine(&self) -> Result<&Engine, RequestError> {
        let engine = self.engine.as_ref().map_err(Clone::clone)?;
        check_engine(engine).map(|()| engine)
    }
}

fn check_engine(engine: &Engine) -> Result<(), RequestError> {
    match engine.health() {
        Health::Ready => Ok(()),
        Health::Stopped => Err(stopping()),
        Health::Failed(cause) => Err(RequestError::unavailable(format!("the engine failed: {cause}"))),
    }
}

fn stopping() -> RequestError {
    RequestError::unavailable("the server is stopping")
}

enum Phase {
    /// The first model's weights are loading, and its tokenizer works already.
    Starting(Served),
    Loading,
    Loaded(Served, Engine),
    Unloaded,
}

/// What loading a model has shown about it.
#[derive(Clone, Copy)]
struct Abilities {
    context_tokens: usize,
    sees_images: bool,
}

struct Status {
    /// The model that `phase` is about.
    index: usize,
    phase: Phase,
    abilities: Vec<Option<Abilities>>,
    last_used: Instant,
    is_stopping: bool,
}

pub struct Models {
    names: Vec<String>,
    source_digests: Vec<String>,
    hub_ids: Vec<Option<String>>,
    offer: Option<Offer>,
    status: Mutex<Status>,
    turn: Arc<tokio::sync::Mutex<()>>,
    waiting: Semaphore,
    /// Each lease holds a receiver.
    leases: watch::Sender<()>,
    metrics: Vec<Arc<Metrics>>,
    /// Shared by all models, so that a conversation can go on with another.
    responses: Arc<responses::Store>,
    started: Instant,
}

impl Models {
    pub fn new(first: TextModel, options: &ServerOptions) -> Models {
        let (first_name, offer) = (&options.served_model_name, options.offer.clone());
        let others = offer.iter().flat_map(|offer| offer.other_names.iter().cloned());
        let names = Vec::from_iter([first_name.to_owned()].into_iter().chain(others));
        let (responses, now) = (Arc::<responses::Store>::default(), Instant::now());
        let phase =
            Phase::Starting(Served { name: first_name.into(), model: Arc::new(first), responses: responses.clone() });
        let abilities = vec![None; names.len()];
        Models {
            status: Mutex::new(Status { index: 0, phase, abilities, last_used: now, is_stopping: false }),
            turn: Arc::default(),
            waiting: Semaphore::new(offer.as_ref().map_or(0, |offer| offer.waiting_requests)),
            leases: watch::Sender::new(()),
            metrics: names.iter().map(|_| Arc::new(Metrics::new())).collect(),
            started: now,
            source_digests: options.source_digests.clone(),
            hub_ids: options.hub_ids.clone(),
            names,
            offer,
            responses,
        }
    }

    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// A server with one model answers to any name.
    pub fn find(&self, name: &str) -> Result<usize, RequestError> {
        let index = self.names.iter().position(|offered| offered == name || self.names.len() == 1);
        let index = index.or_else(|| self.hub_ids.iter().position(|id| id.as_deref() == Some(name)));
        index.ok_or_else(|| {
            let message = format!("the model {} is not offered; name one of {}", quoted(name), self.names.join(", "));
            let error = RequestError::new(ErrorKind::NotFound, message);
            RequestError { code: Some("model_not_found"), param: Some("model".into()), ..error }
        })
    }

    /// Gives the first model its engine.
    pub fn start(&self, engine: Engine) {
        let mut status = self.status();
        if let Phase::Starting(served) = std::mem::replace(&mut status.phase, Phase::Loading) {
            status.install(served, engine);
        }
    }

    pub fn engine(&self) -> Option<Engine> {
        if let Phase::Loaded(_, engine) = &self.status().phase { Some(engine.clone()) } else { None }
    }

    fn still_starting(&self) -> RequestError {
        RequestError::unavailable(format!("the model is loading ({} s so far)", self.started.elapsed().as_secs()))
    }

    /// A server between models is healthy, since a request would wait and then be served.
    pub fn check_health(&self) -> Result<(), RequestError> {
        let status = self.status();
        match &status.phase {
            Phase::Starting(_) => Err(self.still_starting()),
            Phase::Loaded(_, engine) => check_engine(engine),
            _ if status.is_stopping => Err(stopping()),
            Phase::Loading | Phase::Unloaded => Ok(()),
        }
    }

    /// The limits of a model that has never been loaded are null.
    pub fn card(&self, index: usize, created: u64) -> Result<Value, RequestError> {
        self.check_health()?;
        let status = self.status();
        let abilities = status.abilities[index];
        let context = abilities.map(|abilities| abilities.context_tokens);
        Ok(json!({
            "id": self.names[index],
            "object": "model",
            "created": created,
            "owned_by": "sinter",
            "source_digest": self.source_digests.get(index),
            "max_model_len": context,
            "context_length": context,
            "input_modalities": abilities.map(|can| if can.sees_images { &["text", "image"][..] } else { &["text"] }),
            "status": match status.phase {
                Phase::Loaded(..) if status.index == index => "loaded",
                Phase::Loading if status.index == index => "loading",
                _ => "unloaded",
            },
        }))
    }

    /// The figures of the model that is loaded, or was last.
    pub fn metrics_text(&self) -> String {
        let (engine, index) = (self.engine(), self.status().index);
        let stats = engine.as_ref().map(Engine::stats).unwrap_or_default();
        self.metrics[index].text(&self.names[index], &stats, engine.as_ref().and_then(Engine::plan))
    }

    /// Waits until the model is loaded. `None` stands for the one that is, or was last.
    pub async fn lease(self: &Arc<Self>, index: Option<usize>) -> Result<Lease, RequestError> {
        let turn = match self.turn.clone().try_lock_owned() {
            Ok(turn) => turn,
            Err(_) => {
                let full = |_| RequestError::unavailable("too many requests are waiting for a model to load");
                let _place = self.waiting.try_acquire().map_err(full)?;
                self.turn.clone().lock_owned().await
            }
        };
        let index = index.unwrap_or(self.status().index);
        if let Some(lease) = self.try_lease(index) {
            return lease;
        }
        self.leases_ended().await;
        let change = move |models: &Models| {
            models.unload()?;
            models.load(index)?;
            models.try_lease(index).unwrap_or_else(|| Err(stopping()))
        };
        self.on_own_thread(turn, change).await
    }

    /// `None` means that the model has to be loaded first.
    fn try_lease(&self, index: usize) -> Option<Result<Lease, RequestError>> {
        let mut status = self.status();
        status.last_used = Instant::now();
        let (served, engine) = match &status.phase {
            Phase::Starting(_) if status.index != index => return Some(Err(self.still_starting())),
            Phase::Starting(served) => (served.clone(), Err(self.still_starting())),
            Phase::Loaded(served, engine) if status.index == index => (served.clone(), Ok(engine.clone())),
            _ => return None,
        };
        Some(Ok(Lease { served, metrics: self.metrics[index].clone(), engine, _hold: self.leases.subscribe() }))
    }

    async fn leases_ended(&self) {
        let activity = || self.engine().map(|engine| engine.stats()).map(|now| (now.running + now.waiting, now.steps));
        loop {
            let before = activity();
            let has_ended = timeout(STALLED, self.leases.closed()).await.is_ok();
            if has_ended || before.is_none_or(|(requests, _)| requests == 0) && activity() == before {
                return;
            }
        }
    }

    /// The work keeps the turn until it is done, even if the client leaves meanwhile.
    async fn on_own_thread<T: Send + 'static>(
        self: &Arc<Self>,
        turn: OwnedMutexGuard<()>,
        work: impl FnOnce(&Models) -> Result<T, RequestError> + Send + 'static,
    ) -> Result<T, RequestError> {
        let (models, (sender, outcome)) = (self.clone(), oneshot::channel());
        let run = move || {
            let outcome = work(&models);
            drop(turn);
            _ = sender.send(outcome);
        };
        let thread = std::thread::Builder::new().name("loader".into()).stack_size(STACK_BYTES).spawn(run);
        thread.map_err(|error| RequestError::unavailable(format!("cannot start a thread: {error}")))?;
        outcome.await.unwrap_or_else(|_| Err(RequestError::internal("loading met a bug in the server; see its log")))
    }

    /// Returns once the model's memory is free, so that the next plan can count on it.
    fn unload(&self) -> Result<(), RequestError> {
        let mut status = self.status();
        if status.is_stopping {
            return Err(stopping());
        }
        let phase = std::mem::replace(&mut status.phase, Phase::Unloaded);
        drop(status);
        if let Phase::Loaded(served, engine) = phase {
            engine.shutdown();
            let name = served.name.clone();
            drop((served, engine));
            super::heap::trim();
            tracing::info!("unloaded {name}");
        }
        Ok(())
    }

    fn load(&self, index: usize) -> Result<(), RequestError> {
        let (name, offer) = (&self.names[index], self.offer.as_ref().ok_or_else(stopping)?);
        tracing::info!("loading {name}");
        let previous = std::mem::replace(&mut self.status().index, index);
        self.status().phase = Phase::Loading;
        let loaded = sinter_chat::catch_panic(|| {
            let failed = |cause| RequestError::internal(format!("{name} cannot be loaded: {cause}"));
            let (model, engine) = (offer.load)(index).map_err(failed)?;
            if let Health::Failed(cause) = engine.health() { Err(failed(cause)) } else { Ok((model, engine)) }
        });
        let mut status = self.status();
        let (model, engine) = loaded.inspect_err(|_| (status.index, status.phase) = (previous, Phase::Unloaded))?;
        tracing::info!("loaded {name} with a context of {} tokens", engine.limits().context_tokens);
        status
            .install(Served { name: name.clone(), model: Arc::new(model), responses: self.responses.clone() }, engine);
        Ok(())
    }

    pub async fn unload_when_idle(self: &Arc<Self>) -> Infallible {
        let Some(patience) = self.offer.as_ref().and_then(|offer| offer.unload_after) else {
            return std::future::pending().await;
        };
        loop {
            sleep(POLL).await;
            let Ok(turn) = self.turn.clone().try_lock_owned() else { continue };
            if !self.leases.is_closed() {
                self.status().last_used = Instant::now();
            } else if self.engine().is_some() && self.status().last_used.elapsed() >= patience {
                _ = self.on_own_thread(turn, Models::unload).await;
            }
        }
    }

    /// Returns when the loaded model's engine fails, or is stopped by something other than unloading.
    pub async fn engine_ended(&self) -> Result<(), Error> {
        loop {
            let health =
                if let Phase::Loaded(_, engine) = &self.status().phase { engine.health() } else { Health::Ready };
            match health {
                Health::Ready => sleep(POLL).await,
                Health::Stopped => return Ok(()),
                Health::Failed(cause) => return Err(Error(format!("the engine failed: {cause}"))),
            }
        }
    }

    /// Stops the engine, and lets no other model start to load.
    pub fn shut_down(&self) {
        self.status().is_stopping = true;
        self.engine().iter().for_each(Engine::shutdown);
    }
}

impl Status {
    fn install(&mut self, served: Served, engine: Engine) {
        served.model.attach(&engine);
        let (context_tokens, sees_images) = (engine.limits().context_tokens, engine.image_limits().is_some());
        self.abilities[self.index] = Some(Abilities { context_tokens, sees_images });
        (self.phase, self.last_used) = (Phase::Loaded(served, engine), Instant::now());
    }
}
